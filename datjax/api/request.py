"""Turning the keywords of `run`, which are also the command's flags, into a plan and a machine."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from datjax.api.study import Study
from datjax.data.in_memory import Weighted
from datjax.data.sources import UNNAMED, locate
from datjax.errors import UserError
from datjax.study.options import FLAGGED_SETTINGS, CallOptions, Hosts, Machine
from datjax.study.planning.config import Config, checked_fields, parse, read_config
from datjax.study.planning.final import best_settings, final_config
from datjax.study.planning.plan import DEFAULTS, Plan, for_every_dataset, plan_study
from datjax.study.store import archives
from datjax.study.store.spec import StudySpec, read_spec, slug
from datjax.support.declarations import declared_options
from datjax.support.files import check_writable, user_path
from datjax.support.messages import in_shell, option
from datjax.support.metrics import METRICS

log = logging.getLogger(__name__)
DEMO = DEFAULTS.with_name("demo.toml")

OF_STUDY = {*Config.model_fields, *FLAGGED_SETTINGS}
OF_THE_CALL = {
    name for holder in (CallOptions, Machine, Hosts) for name in declared_options(holder)
}
KEYWORDS = {"file", *OF_STUDY, *OF_THE_CALL}  # any other is a setting
Holder = TypeVar("Holder", Machine, Hosts)


@dataclasses.dataclass(frozen=True)
class Request:
    """All that one call of `run` asks for, checked."""

    plan: Plan
    machine: Machine
    hosts: Hosts | None
    folder: Path | None  # None is one that goes with the `Study`
    data: Any  # if they are in memory
    about: str | None  # the study file's remark
    studied: str | None  # with `from_`, the fingerprint of the data that were scored
    began: float
    dry_run: bool
    estimate: bool
    details: bool


def read_request(keywords: Mapping[str, Any], began: float | None = None) -> Request:
    """Check the keywords and plan their study. None means "not given", except for a setting."""
    began = began or time.time()
    arguments = {key: value for key, value in keywords.items() if value is not None}
    settings = {key: value for key, value in keywords.items() if key not in KEYWORDS}
    in_memory = None if _is_named(arguments.get("data", "")) else arguments.pop("data")
    if not isinstance(arguments.get("sample_weight", ""), str | int):
        if in_memory is None:
            raise UserError("With data in a file, sample_weight is the name of a column.")
        in_memory = Weighted(in_memory, arguments.pop("sample_weight"))
    if (
        isinstance(arguments.get("data"), str | os.PathLike)
        and Path(arguments["data"]).suffix == ".toml"
    ):
        arguments.setdefault("file", arguments.pop("data"))
    table = {key: _plain(value) for key, value in arguments.items() if key in OF_STUDY}
    if isinstance(table.get("set", {}), Mapping):
        table["set"] = {**table.get("set", {}), **_plain(settings)}
    if "weights" in keywords:  # None is a value of this one
        table["weights"] = _plain(keywords["weights"])
    overrides = parse(Config, table, "the flags" if in_shell() else "the arguments")

    name = studied = None
    trust = bool(arguments.get("trust"))
    if "from_" in arguments and "file" in arguments:
        raise UserError("Give a study file or --from, not both.")
    if source := arguments.get("from_"):
        source = source if isinstance(source, Study) else Study(source)
        file, studied = _final(source, overrides)
        trust |= bool(source._made)  # its code was named in this process
        overrides = overrides.model_copy(update={"algorithm": None})
        name = f"{source.folder.resolve().name.removesuffix(archives.SUFFIX)}-final"
        if source._made and in_memory is None and not overrides.data:
            in_memory = source._made.data
    elif "file" in arguments:
        file, name = read_config(user_path(arguments["file"])), Path(arguments["file"]).stem
    else:
        file = Config() if overrides.data or in_memory is not None else read_config(DEMO)

    hosts = _hosts(arguments)
    machine = _machine(arguments, hosts)
    named = () if in_memory is not None else overrides.data or file.data or ()
    located = for_every_dataset(named, locate)
    if (out := arguments.get("out")) is True:
        out = Path("runs") / (name or _folder_name([own for own, _ in located.values()]))
    folder = user_path(out) if out else None
    if folder and source and folder.resolve() == source.folder.resolve():
        raise UserError(
            f"{folder} is the study that --from chooses by. The final model needs a folder of its "
            "own, so give another --out."
        )
    plan = plan_study(file, overrides, machine.cache_dir, in_memory, trust, _begun(folder))
    plan = plan.redoing(arguments.get("redo", ()))
    # The remark is left out where flags have changed the task that it speaks of.
    about = None if overrides.data or overrides.keys() else file.about
    switches = (bool(arguments.get(name)) for name in ("dry_run", "estimate", "details"))
    return Request(plan, machine, hosts, folder, in_memory, about, studied, began, *switches)


def _folder_name(datasets: Sequence[str]) -> str:
    """Name a study after its data, which stay unopened: the study may say how to read them."""
    name = "+".join(dict.fromkeys(datasets)) or UNNAMED
    return name if name.strip(".") else slug(name)


def _begun(folder: Path | None) -> StudySpec | None:
    """Return any study that `folder` holds."""
    try:
        return read_spec(folder) if folder else None
    except (UserError, OSError):  # there is none, or opening it will say what is wrong
        return None


def _is_named(data: Any) -> bool:
    """Return whether `data` are names or paths, and not the data themselves."""
    several = isinstance(data, list | tuple)
    return all(isinstance(item, str | os.PathLike) for item in (data if several else [data]))


def _plain(value: Any) -> Any:
    """Return `value` with paths as text, and NumPy's values as Python's."""
    if type(value) in (list, tuple):
        return list(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _machine(arguments: Mapping[str, Any], hosts: Hosts | None) -> Machine:
    """Return how this call is to use its machine."""
    # A call from Python stays in its own process unless it asks for more.
    is_auto = arguments.get("workers") == "auto"
    machine = _checked(Machine, {**arguments, "workers": None} if is_auto else arguments)
    if "workers" not in arguments:
        is_auto = in_shell() or machine.launcher == "slurm"
    if machine.slurm and machine.launcher != "slurm":
        raise UserError(f"--slurm needs {option('launcher', 'slurm')}.")
    if machine.cache_dir and not machine.cache_dir.is_dir():
        check_writable(machine.cache_dir / "compiled")
    if hosts and (machine.launcher != "local" or machine.workers != 1 or machine.devices):
        raise UserError(
            "--distributed gives each run every device of every host. "
            "Leave out --launcher, --workers and --devices."
        )
    return dataclasses.replace(
        machine,
        workers=None if is_auto and not hosts else machine.workers,
        distributed=bool(hosts),
        dedicated=in_shell(),
    )


def _hosts(arguments: Mapping[str, Any]) -> Hosts | None:
    """Return where the processes meet, if runs are split over several."""
    hosts = _checked(Hosts, arguments)
    return hosts if arguments.get("distributed") or hosts != Hosts() else None


def _checked(holder: type[Holder], arguments: Mapping[str, Any]) -> Holder:
    """Return `holder` with the options that it declares, checked as it declares them."""
    fields = checked_fields(holder)
    values = {name: _plain(arguments[name]) for name in fields if name in arguments}
    if "cache_dir" in values:
        values["cache_dir"] = user_path(values["cache_dir"])
    try:
        checked = pydantic.create_model(holder.__name__, **fields).model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), UserError):
            raise cause from None
        raise UserError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}.") from None
    return holder(**{name: value for name, value in checked if value is not None})


def _final(source: Study, overrides: Config) -> tuple[Config, str]:
    """Return a study file that trains the best of `source` on all domains, and the data's hash."""
    study = source._stored
    result, score, candidates, baselines = best_settings(study, overrides.algorithm)
    run, dataset = result.run, study.dataset(result)
    metric = METRICS[dataset.metric]
    is_combined = study.spec.method(run).is_combined
    caveat = f" As the best of {candidates}, that is an optimistic estimate."
    log.info(
        "%s has the best mean held-out %s%s in %s: %s.%s",
        run.method if is_combined else f"{run.method}, draw {run.draw} of trial {run.trial},",
        dataset.metric,
        " of the networks" if baselines else "",
        study.folder,
        metric.phrase(score),
        caveat if candidates > 1 else "",
    )
    for label, mean in baselines.items():
        log.warning(
            "The baseline %s did better, by %s: it scored %s. A baseline cannot be a final model.",
            label,
            metric.unit.text(metric.unit.scale * abs(mean - score)),
            metric.phrase(mean),
        )
    objects = source._made.objects if source._made else ()
    return final_config(study, result, objects), dataset.fingerprint
