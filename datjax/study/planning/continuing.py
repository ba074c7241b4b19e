"""Putting a plan in the terms of the study that its folder holds. Nothing is written here.

A study keeps the defaults and ranges that it began with. Only what the user changes is a change.
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from datjax.errors import UserError
from datjax.study.planning.differences import (
    method_differences,
    refuse_differences,
    study_differences,
)
from datjax.study.planning.plan import Plan
from datjax.study.store.records import read_status
from datjax.study.store.spec import FILE_NAME, Method, StudySpec, read_spec
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted, option
from datjax.support.plugins import Plugin, read_stored
from datjax.support.settings import Range

log = logging.getLogger(__name__)


def existing(folder: Path) -> StudySpec | None:
    """Return the study in `folder`, if any. Refuse a folder that holds anything else."""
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
    """Return `plan` in the terms of the study in `folder`, or refuse it if it changes that."""
    old = existing(folder) if folder else None
    for name, objection in plan.objections.items():
        if not (old and name in old.datasets):
            raise UserError(objection)
    if not (folder and old):
        return plan
    plan = _with_limited_redo(folder, old, plan)
    old = without_methods(old, plan.redo)
    if old.follows(Former.PLUGINS_ALONE) and plan.plugins:
        plan = _with_first_names(folder, old, plan)
    asked = plan.spec
    changes = list(study_differences(old, asked))
    datasets, methods, changed = dict(asked.datasets), {}, []
    of_methods_alone = not changes
    for name, wanted in asked.methods.items():
        known = {label: m for label, m in old.methods.get(name, {}).items() if label in wanted}
        # Where today's defaults are not the study's, a new method joins it on the study's.
        former: dict[tuple[str, Range], Range] = {}
        for label, was in known.items():
            now, lacking = wanted[label], plan.declared[name, label]
            if differences := list(method_differences(was, now, lacking)):
                changes += (f"{label} on {name}: {text}" for text in differences)
                changed.append(label)
            for key, values in now.space.items():
                if (before := was.space.get(key) or Range(lacking[key])) != values:
                    former[key, values] = before
        methods[name] = {
            label: known.get(label) or _joining(method, former, old)
            for label, method in wanted.items()
        }
        if former and not changes:
            kept = dict.fromkeys(f"{key} = {before}" for (key, _), before in former.items())
            log.info(
                "The study keeps what it began with: %s.", abbreviate_list(list(kept), 6, "; ")
            )
        if name in old.datasets:
            begun = old.datasets[name]
            facts = {"seed_name": begun.seed_name, "positive": begun.positive_class}
            datasets[name] = datasets[name].model_copy(update=facts)
    for label, method in (item for by_label in methods.values() for item in by_label.items()):
        if label not in changed and (unnamed := set(method.code) - plan.plugins.keys()):
            changes.append(f"{label} uses the code {min(unnamed)}, which is not named now")
    refuse_differences(
        folder, changes, redo=[*sorted(plan.redo), *changed] if of_methods_alone else ()
    )
    inherited = {"auto_precision": old.auto_precision, "data_dir": asked.data_dir or old.data_dir}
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
    """Return whether the plan's method differs from the study's, on any data set."""
    return any(
        list(method_differences(old.methods[name][label], asked[label], plan.declared[name, label]))
        or asked[label].shares_start > old.methods[name][label].shares_start  # as a soup needs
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
    """Return a new method with the study's `former` ranges and pins, unless it has its own."""
    chosen = {part.partition(".")[0] for part in method.given}
    space = {
        key: values if key in chosen else former.get((key, values), values)
        for key, values in method.space.items()
    }
    few = {key: values for key, values in method.few.items() if space[key] == method.space[key]}
    others = (other for by_label in old.methods.values() for other in by_label.values())
    pins = method.pretrained or tuple(
        dict(pin for member in others for pin in member.pretrained).items()
    )
    changed = {
        "space": space,
        "few": {} if old.follows(Former.WHOLE_RANGES) else few,
        "pretrained": pins,
    }
    return method.model_copy(update=changed)


def _with_dependants(spec: StudySpec, labels: frozenset[str]) -> frozenset[str]:
    """Return `labels`, and those of all the methods that were adapted from them."""
    methods = (item for by_label in spec.methods.values() for item in by_label.items())
    more = {label for label, method in methods if method.source in labels} - labels
    return _with_dependants(spec, labels | more) if more else labels


def without_methods(spec: StudySpec, labels: Collection[str]) -> StudySpec:
    methods = {
        name: {label: method for label, method in by_label.items() if label not in labels}
        for name, by_label in spec.methods.items()
    }
    runs = tuple(run for run in spec.runs if run.method not in labels)
    return spec.model_copy(update={"methods": methods, "runs": runs})
