"""Starting a study's folder, or adding to the study that is there.

A study keeps the defaults and ranges that it began with. Only what the user changes is a change.
"""

import dataclasses
import importlib.metadata
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datjax import __version__
from datjax.data.memory import ROLES
from datjax.data.sources import IN_MEMORY
from datjax.errors import UserError
from datjax.files import Lock
from datjax.former_rules import Former
from datjax.phrases import counted, some
from datjax.plugins import Plugin, read_stored, write_stored
from datjax.settings import Range, Value
from datjax.study.discarding import discard_run
from datjax.study.planning.plan import Plan
from datjax.study.records import read_status
from datjax.study.spec import FILE_NAME, Method, StudySpec, read_spec, write_spec
from datjax.terms import in_python, option

log = logging.getLogger(__name__)
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


def existing(folder: Path) -> StudySpec | None:
    """The study in `folder`. A folder that holds anything else is refused."""
    if any(path.is_file() for path in (folder, *folder.parents)):
        raise UserError(f"{folder} is a file, or lies below one. Choose a folder for --out.")
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if FILE_NAME in names:
        return read_spec(folder)
    if others := [name for name in names if name != ".lock" and not name.endswith(".partial")]:
        raise UserError(
            f"{folder} holds other files ({min(others)}, for one), and no study. "
            "Choose a new or empty folder for --out."
        )
    return None


def continued(folder: Path | None, plan: Plan) -> Plan:
    """`plan` in the terms of the study in `folder`, unless it changes that. Nothing is written."""
    old = existing(folder) if folder else None
    for name, objection in plan.objections.items():
        if not (old and name in old.datasets):
            raise UserError(objection)
    if not (folder and old):
        return plan
    plan = _with_limited_redo(folder, old, plan)
    old = _without(old, plan.redo)
    if old.follows(Former.PLUGINS_ALONE) and plan.plugins:
        plan = _with_first_names(folder, old, plan)
    asked = plan.spec
    changes = list(_study_differences(old, asked))
    datasets, methods, changed = dict(asked.datasets), {}, []
    of_methods_alone = not changes
    for name, wanted in asked.methods.items():
        known = {label: m for label, m in old.methods.get(name, {}).items() if label in wanted}
        # Where today's defaults are not the study's, a new method joins it on the study's.
        former: dict[tuple[str, Range], Range] = {}
        for label, was in known.items():
            now, lacking = wanted[label], plan.declared[name, label]
            if found := list(_differences(was, now, lacking)):
                changes += (f"{label} on {name}: {text}" for text in found)
                changed.append(label)
            for key, values in now.space.items():
                if (before := was.space.get(key, Range(lacking[key]))) != values:
                    former[key, values] = before
        methods[name] = {
            label: known.get(label) or _joining(method, former, old)
            for label, method in wanted.items()
        }
        if former and not changes:
            kept = dict.fromkeys(f"{key} = {before}" for (key, _), before in former.items())
            log.info("The study keeps what it began with: %s.", some(list(kept), 6, "; "))
        if name in old.datasets:
            seeds = {"seed_name": old.datasets[name].seed_name}
            datasets[name] = datasets[name].model_copy(update=seeds)
    for label, method in (item for by_label in methods.values() for item in by_label.items()):
        if label not in changed and (unnamed := set(method.code) - plan.plugins.keys()):
            changes.append(f"{label} uses the code {min(unnamed)}, which is not named now")
    _refuse(folder, changes, redo=[*sorted(plan.redo), *changed] if of_methods_alone else ())
    inherited: dict[str, Any] = {"auto_precision": old.auto_precision}
    inherited |= {"data_dir": asked.data_dir or old.data_dir}
    spec = asked.model_copy(update=inherited | {"datasets": datasets, "methods": methods})
    return dataclasses.replace(plan, spec=spec)


def _with_limited_redo(folder: Path, old: StudySpec, plan: Plan) -> Plan:
    """Let `--redo` delete only what the plan trains again.

    A method's other runs can stay if it has not changed. Otherwise one cell of the report would
    hold two experiments, and so that is refused.
    """
    whole, in_part, planned = set[str](), set(plan.redo_in_part), set(plan.spec.runs)
    for label in sorted(plan.redo):
        labels = _with_dependants(old, frozenset([label]))
        others = (run for run in old.runs if run.method in labels and run not in planned)
        if not (lost := [run for run in others if read_status(folder / run.name)[0] != "waiting"]):
            whole |= labels
        elif not _has_changed(label, old, plan):
            in_part |= labels
        else:
            raise UserError(
                f"{label} has changed, so {option('redo', label)} would have to delete "
                f"{counted(len(lost), 'run')} that this command does not train again, such as "
                f"{old.title(lost[0])}. Ask for all the test domains, draws, trials and "
                "adaptations that the study has, or choose another folder with --out."
            )
    return dataclasses.replace(plan, redo=frozenset(whole), redo_in_part=frozenset(in_part - whole))


def _has_changed(label: str, old: StudySpec, plan: Plan) -> bool:
    return any(
        list(_differences(old.methods[name][label], asked[label], plan.declared[name, label]))
        for name, asked in plan.spec.methods.items()
        if label in asked and label in old.methods.get(name, {})
    )


def _with_first_names(folder: Path, old: StudySpec, plan: Plan) -> Plan:
    """Name each plug-in without its neighbours, which count once the study has copies."""
    known = [method for by_label in old.methods.values() for method in by_label.values()]
    used = {name for m in known for name in (m.algorithm, m.space["model"].default)}
    first = {}
    for name, code in plan.plugins.items():
        if isinstance(code, Plugin) and code.neighbours:
            alone = dataclasses.replace(code, neighbours=()).stored
            if alone in used and read_stored(alone, folder).neighbours in ((), code.neighbours):
                first[name] = alone

    def renamed(method: Method) -> Method:
        model = str(method.space["model"].default)
        space = method.space | {"model": Range(first.get(model, model))}
        algorithm = first.get(method.algorithm, method.algorithm)
        return method.model_copy(update={"algorithm": algorithm, "space": space})

    methods = {
        name: {label: renamed(method) for label, method in by_label.items()}
        for name, by_label in plan.spec.methods.items()
    }
    plugins = {first.get(name, name): code for name, code in plan.plugins.items()}
    spec = plan.spec.model_copy(update={"methods": methods})
    return dataclasses.replace(plan, spec=spec, plugins=plugins)


def _joining(method: Method, former: Mapping[tuple[str, Range], Range], old: StudySpec) -> Method:
    chosen = {part.partition(".")[0] for part in method.given}
    space = {
        key: values if key in chosen else former.get((key, values), values)
        for key, values in method.space.items()
    }
    few = {key: values for key, values in method.few.items() if space[key] == method.space[key]}
    others = (other for by_label in old.methods.values() for other in by_label.values())
    pins = method.pretrained or tuple(dict(pin for one in others for pin in one.pretrained).items())
    changed = {
        "space": space,
        "few": {} if old.follows(Former.WHOLE_RANGES) else few,
        "pretrained": pins,
    }
    return method.model_copy(update=changed)


def _with_dependants(spec: StudySpec, labels: frozenset[str]) -> frozenset[str]:
    """What was adapted from a method goes with it."""
    methods = (item for by_label in spec.methods.values() for item in by_label.items())
    more = {label for label, method in methods if method.source in labels} - labels
    return _with_dependants(spec, labels | more) if more else labels


def _without(spec: StudySpec, labels: Collection[str]) -> StudySpec:
    methods = {
        name: {label: method for label, method in by_label.items() if label not in labels}
        for name, by_label in spec.methods.items()
    }
    runs = tuple(run for run in spec.runs if run.method not in labels)
    return spec.model_copy(update={"methods": methods, "runs": runs})


def _discard(folder: Path, plan: Plan) -> None:
    """Delete the runs that are to be redone. Until then, the study stays the old one."""
    old = existing(folder) if plan.redo or plan.redo_in_part else None
    runs = old.runs if old else ()
    # Any process that is at work would go on to train those methods as they were.
    if busy := [run.name for run in runs if read_status(folder / run.name)[0] == "running"]:
        raise UserError(f"Another process is training {busy[0]}. Stop it before you use --redo.")
    for run in plan.discarded(runs):
        discard_run(folder / run.name)


def _merged(folder: Path, asked: StudySpec, redo: Collection[str]) -> StudySpec:
    """The study in `folder` with what is `asked` added, which `continued` has put in its terms."""
    old = existing(folder)
    if old is None:
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        return asked.model_copy(update={"versions": {"datjax": __version__, **versions}})
    old = _without(old, redo)
    # Another command may have begun the study meanwhile.
    raced = (
        f"{label} on {name}: {text}"
        for name, methods in asked.methods.items()
        for label, method in methods.items()
        for text in _differences(old.methods.get(name, {}).get(label, method), method, {})
    )
    _refuse(folder, [*_study_differences(old, asked), *raced])
    # The saved models were chosen by the first rule, so that one stays.
    datasets = old.datasets | {
        name: dataset.with_doubts_of(was).model_copy(
            update={"rule": was.rule, "folds": was.folds or dataset.folds}
        )
        for name, dataset in asked.datasets.items()
        for was in [old.datasets.get(name, dataset)]
    }
    changed = {
        "data_dir": asked.data_dir or old.data_dir,
        "datasets": datasets,
        "methods": {d: old.methods.get(d, {}) | asked.methods.get(d, {}) for d in datasets},
        "runs": tuple(dict.fromkeys(old.runs + asked.runs)),
    }
    return old.model_copy(update=changed)


def open_study(folder: Path, asked: StudySpec, plan: Plan) -> StudySpec:
    """`asked` is the plan's spec, with the facts of its data."""
    folder.mkdir(parents=True, exist_ok=True)
    with Lock(folder / ".lock"):
        spec = _merged(folder, asked, plan.redo)
        _discard(folder, plan)
        write_spec(folder, spec)
        for name, code in plan.plugins.items():
            write_stored(name, code, folder)
    return spec


def _refuse(folder: Path, differences: Sequence[str], redo: Sequence[str] = ()) -> None:
    if differences := list(dict.fromkeys(differences)):
        shown = differences[:12] + ["…"] * (len(differences) > 12)
        labels = list(dict.fromkeys(redo))
        again = option("redo", labels if in_python() else ",".join(labels))
        raise UserError(
            f"{folder} holds a study that differs from this one:\n  " + "\n  ".join(shown) + "\n"
            "Choose another folder with --out, or ask for what it was made with."
            + f" To discard those methods' runs and train them again, pass {again}."
            * bool(redo)
        )


def _study_differences(old: StudySpec, new: StudySpec) -> Iterator[str]:
    yield from _changes("", *(spec.model_dump(include={"seed", "strategy"}) for spec in (old, new)))
    for name in (name for name in new.datasets if name in old.datasets):
        before, after = old.datasets[name], new.datasets[name]
        facts = {"domains", "metric", "val_domains"}
        if before.folds and after.folds:
            facts |= {"folds"}
        if after.fingerprint:  # the data have been read
            facts |= {"classes", "targets", "counts", "fingerprint"}
        if before.fine_fingerprint and before.fingerprint == after.fingerprint:
            facts |= {"fine_fingerprint"}
        found = before.model_dump(include=facts), after.model_dump(include=facts)
        yield from _changes(f"the data {name}: ", *found)
        if added := [rule for rule in after.former_rules if rule not in before.former_rules]:
            yield f"the data {name}: the study did not begin with the rules {', '.join(added)}"
        # A frame's columns may have been named at first, and be passed as (x, y, domains) now.
        stale = set(ROLES) - after.options.keys() if after.location == IN_MEMORY else set()
        stale.add("task")  # the metric tells whether that has changed
        was, now = (
            {k: v for k, v in one.options.items() if k not in stale} for one in (before, after)
        )
        yield from _changes(f"the data {name}: ", was, now)


def _differences(was: Method, now: Method, lacking: Mapping[str, Value]) -> Iterator[str]:
    """In what the user says now, or said then. `lacking` has the settings that `was` lacks."""
    before = {key: Range(value) for key, value in lacking.items()} | was.space
    for key in was.sized(draw=0):
        if f"{key}.default" in now.given:  # even the value that is shown would change most runs
            yield f"{key} followed the size of the training domains, and is now {now.space[key]}"
    changed = [
        key
        for key, part in (given.split(".") for given in (*now.given, *was.given))
        if key in now.space
        and getattr(before.get(key), part, "not set") != getattr(now.space[key], part)
    ]
    yield from _changes("", _settings(was, before, changed), _settings(now, now.space, changed))
    pinned = dict(was.pretrained)
    for source, pin in now.pretrained:
        if pinned.get(source, pin) != pin:
            yield f"the pretrained files of {source} have changed"
    if was.grid == now.grid and list(was.grid) != list(now.grid):
        yield f"the grid's order was {', '.join(was.grid)}"


def _settings(method: Method, space: Mapping[str, Range], keys: Sequence[str]) -> dict[str, Any]:
    ranges = {key: space[key] for key in keys if key in space}
    grid = {name: list(values) for name, values in method.grid.items()}
    follows = {name: f"as {leader}" for name, leader in method.follows.items()}
    return {"algorithm": method.derived or method.algorithm, **ranges, **grid, **follows}


def _changes(where: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in {**before, **after}:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        if was != now and key.endswith("fingerprint"):
            yield f"{where}the content has changed (fingerprint {was[:8]}, now {now[:8]})"
        elif was != now:
            yield f"{where}{key} was {was}, and is now {now}"
