"""From the arguments of `datjax run` to the two configurations that a study is planned from."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from datjax.cli.flags import given, listed
from datjax.errors import UserError
from datjax.files import user_path
from datjax.study import archives
from datjax.study.planning.config import SHORTCUTS, Config, parse, read_config
from datjax.study.planning.final import best_settings, check_code, final_config
from datjax.study.planning.plan import DEFAULTS, Plan
from datjax.study.records import read_study
from datjax.study.spec import slug

log = logging.getLogger(__name__)
DEMO = DEFAULTS.with_name("demo.toml")


class Request(NamedTuple):
    file: Config
    flags: Config
    name: str | None = None  # of the study's folder, where that is not the data's
    studied: str | None = None  # with --from, the fingerprint of the data that were scored

    def default_folder(self, plan: Plan) -> Path:
        names = "+".join(plan.spec.datasets)
        return Path("runs") / (self.name or (names if names.strip(".") else slug(names)))

    def about(self) -> str | None:
        """The file's remark, unless flags have changed the task that it speaks of."""
        changed = self.flags.data or self.flags.keys()
        return None if changed else self.file.about


def read_request(
    words: Sequence[str], assignments: Sequence[str], source: Path | None, flags: Mapping[str, Any]
) -> Request:
    """`words` are the study file, and the further assignments in `--set a=1 b=2`."""
    files = [Path(w) for w in words if not (assignments and "=" in w) or w.endswith(".toml")]
    assignments = [*assignments, *(word for word in words if Path(word) not in files)]
    said = _from_flags(flags, assignments)
    if len(files) + bool(source) > 1:
        named = ", ".join(map(str, [*files, *filter(None, [source])]))
        raise UserError(f"Give one study file or --from, not {named}. Lists take commas: erm,dat.")
    if source:
        return _final(user_path(source), said, flags["trust"])
    if files:
        return Request(read_config(user_path(files[0])), said, files[0].stem)
    return Request(Config() if said.data else read_config(DEMO), said)


def _from_flags(flags: Mapping[str, Any], assignments: Sequence[str]) -> Config:
    table = given(flags, [*Config.model_fields, *SHORTCUTS])
    table |= {name: listed(table[name]) for name in ("data", "algorithm") if name in table}
    table["set"] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set takes KEY=VALUE, such as lr=1e-4, not {assignment!r}.")
        table["set"][key.strip()] = value.strip()
    return parse(Config, table, "the flags")


def _final(source: Path, flags: Config, trust: bool) -> Request:
    study = read_study(source)
    result, score, candidates = best_settings(study, flags.algorithm)
    check_code(study, result, trust)
    run = result.run
    log.info(
        "%s, draw %d of trial %d, has the best mean held-out %s in %s: %.1f%%.%s",
        *(run.method, run.draw, run.trial, study.dataset(result).metric, source, 100 * score),
        f" As the best of {candidates}, that is an optimistic estimate." * (candidates > 1),
    )
    flags = flags.model_copy(update={"algorithm": None})
    name = f"{source.resolve().name.removesuffix(archives.SUFFIX)}-final"
    return Request(final_config(study, result), flags, name, study.dataset(result).fingerprint)
