"""From the keywords of `run`, which are also the command's flags, to a plan and a machine."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import pydantic

from datjax.api.study import Study
from datjax.data.sources import UNNAMED, locate
from datjax.errors import UserError, choose
from datjax.files import check_writable, user_path
from datjax.former_rules import FormerRules
from datjax.metrics import METRICS
from datjax.study import archives
from datjax.study.execution.launch_hosts import Hosts
from datjax.study.execution.machine import Machine
from datjax.study.planning.config import SHORTCUTS, Config, parse, read_config
from datjax.study.planning.final import best_settings, final_config
from datjax.study.planning.plan import DEFAULTS, Plan, plan_study
from datjax.study.planning.problems import for_every_dataset
from datjax.study.records import Keep
from datjax.study.spec import read_spec, slug
from datjax.terms import in_shell, option

log = logging.getLogger(__name__)
DEMO = DEFAULTS.with_name("demo.toml")

OF_MACHINE = {field.name for field in dataclasses.fields(Machine)} - {"dedicated", "distributed"}
OF_HOSTS = {"distributed", *Hosts._fields}
OF_STUDY = {*Config.model_fields, *SHORTCUTS}
OTHERS = {"file", "from_", "trust", "out", "redo", "dry_run", "estimate", "details"}
KEYWORDS = OF_MACHINE | OF_HOSTS | OF_STUDY | OTHERS  # any other is a setting


@dataclasses.dataclass(frozen=True)
class Request:
    plan: Plan
    machine: Machine
    hosts: Hosts | None
    folder: Path | None  # None is one that goes with the `Study`
    data: Any  # if they are in memory
    about: str | None  # the study file's remark
    studied: str | None  # with `from_`, the fingerprint of the data that were scored
    began: float


def read_request(keywords: Mapping[str, Any], began: float | None = None) -> Request:
    """A keyword that is None is not given, though a setting can be."""
    began = began or time.time()
    given = {key: value for key, value in keywords.items() if value is not None}
    settings = {key: value for key, value in keywords.items() if key not in KEYWORDS}
    in_memory = None if _is_named(given.get("data", "")) else given.pop("data")
    if isinstance(given.get("data"), str | os.PathLike) and Path(given["data"]).suffix == ".toml":
        given.setdefault("file", given.pop("data"))
    table = {key: _plain(value) for key, value in given.items() if key in OF_STUDY}
    if isinstance(table.get("set", {}), Mapping):
        table["set"] = {**table.get("set", {}), **_plain(settings)}
    if "weights" in keywords:  # None is a value of this one
        table["weights"] = _plain(keywords["weights"])
    said = parse(Config, table, "the flags" if in_shell() else "the arguments")

    name = studied = None
    trust = bool(given.get("trust"))
    if "from_" in given and "file" in given:
        raise UserError("Give a study file or --from, not both.")
    if source := given.get("from_"):
        source = source if isinstance(source, Study) else Study(source)
        file, studied = _final(source, said)
        trust |= bool(source._made)  # its code was named in this process
        said = said.model_copy(update={"algorithm": None})
        name = f"{source.folder.resolve().name.removesuffix(archives.SUFFIX)}-final"
        if source._made and in_memory is None and not said.data:
            in_memory = source._made.data
    elif "file" in given:
        file, name = read_config(user_path(given["file"])), Path(given["file"]).stem
    else:
        file = Config() if said.data or in_memory is not None else read_config(DEMO)

    machine, hosts = _machine(given), _hosts(given)
    named = () if in_memory is not None else said.data or file.data or ()
    located = for_every_dataset(named, locate)
    if (out := given.get("out")) is True:
        out = Path("runs") / (name or _folder_name([own for own, _ in located.values()]))
    folder = user_path(out) if out else None
    if folder and source and folder.resolve() == source.folder.resolve():
        raise UserError(
            f"{folder} is the study that --from chooses by. The final model needs a folder of its "
            "own, so give another --out."
        )
    plan = plan_study(file, said, machine.cache_dir, in_memory, trust, _former_rules(folder))
    plan = plan.redoing(given.get("redo", ()))
    # The remark is left out where flags have changed the task that it speaks of.
    about = None if said.data or said.keys() else file.about
    return Request(plan, machine, hosts, folder, in_memory, about, studied, began)


def _folder_name(datasets: Sequence[str]) -> str:
    """Name a study after its data, which stay unopened: the study may say how to read them."""
    name = "+".join(dict.fromkeys(datasets)) or UNNAMED
    return name if name.strip(".") else slug(name)


def _former_rules(folder: Path | None) -> dict[str, FormerRules]:
    """Return, by data set, the former rules that any study in `folder` began with."""
    try:
        datasets = read_spec(folder).datasets if folder else {}
    except (UserError, OSError):  # there is none, or opening it will say what is wrong
        return {}
    return {name: dataset.former_rules for name, dataset in datasets.items()}


def _is_named(data: Any) -> bool:
    several = isinstance(data, list | tuple)
    return all(isinstance(one, str | os.PathLike) for one in (data if several else [data]))


def _plain(value: Any) -> Any:
    """Paths as text, and NumPy's values as Python's."""
    if type(value) in (list, tuple):
        return list(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _machine(given: Mapping[str, Any]) -> Machine:
    said = {key: _plain(value) for key, value in given.items() if key in OF_MACHINE}
    said["launcher"] = choose(str(said.get("launcher", "local")), ("local", "slurm"), "launcher")
    said["keep"] = choose(str(said.get("keep", "best")), get_args(Keep), "value of --keep")
    if isinstance(slurm := said.get("slurm"), Mapping):
        said["slurm"] = [key if value is True else f"{key}={value}" for key, value in slurm.items()]
    if slurm and said["launcher"] != "slurm":
        raise UserError(f"--slurm needs {option('launcher', 'slurm')}.")
    if "cache_dir" in said:
        said["cache_dir"] = user_path(said["cache_dir"])
        if not said["cache_dir"].is_dir():
            check_writable(said["cache_dir"] / "compiled")
    # A call from Python stays in its own process unless it asks for more.
    workers = said.get("workers", "auto" if in_shell() or said["launcher"] == "slurm" else 1)
    if _hosts(given):
        if said["launcher"] != "local" or workers not in ("auto", 1) or "devices" in said:
            raise UserError(
                "--distributed gives each run every device of every host. "
                "Leave out --launcher, --workers and --devices."
            )
        workers, said["distributed"] = 1, True
    said |= {"workers": None if workers == "auto" else workers, "dedicated": in_shell()}
    try:
        return pydantic.TypeAdapter(Machine).validate_python(said)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}.") from None


def _hosts(given: Mapping[str, Any]) -> Hosts | None:
    hosts = Hosts(*map(given.get, Hosts._fields))
    hosts.check()
    return hosts if given.get("distributed") or hosts != Hosts() else None


def _final(source: Study, said: Config) -> tuple[Config, str]:
    """What trains the best settings of `source` on all domains, and its data's fingerprint."""
    study = source._stored
    result, score, candidates = best_settings(study, said.algorithm)
    run, dataset = result.run, study.dataset(result)
    log.info(
        "%s, draw %d of trial %d, has the best mean held-out %s in %s: %s.%s",
        *(run.method, run.draw, run.trial, dataset.metric, study.folder),
        METRICS[dataset.metric].phrase(score),
        f" As the best of {candidates}, that is an optimistic estimate." * (candidates > 1),
    )
    return final_config(
        study, result, source._made.objects if source._made else ()
    ), dataset.fingerprint
