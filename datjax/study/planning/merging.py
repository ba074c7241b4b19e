"""Starting a study's folder, or adding a plan to the study that is there."""

import importlib.metadata
from collections.abc import Collection
from pathlib import Path

from datjax import __version__
from datjax.errors import UserError
from datjax.study.planning.continuing import existing, without_methods
from datjax.study.planning.differences import (
    method_differences,
    refuse_differences,
    study_differences,
)
from datjax.study.planning.plan import Plan
from datjax.study.store.discarding import discard_run
from datjax.study.store.records import read_status
from datjax.study.store.spec import FILE_NAME, StudySpec, write_spec
from datjax.support.files import Lock, remove_leftovers
from datjax.support.plugins import write_stored

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy")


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
    """Return the study in `folder` with `asked` added, which `continued` has put in its terms."""
    old = existing(folder)
    if old is None:
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        return asked.model_copy(update={"versions": {"datjax": __version__, **versions}})
    old = without_methods(old, redo)
    # Another command may have begun the study meanwhile.
    raced = (
        f"{label} on {name}: {text}"
        for name, methods in asked.methods.items()
        for label, method in methods.items()
        for text in method_differences(old.methods.get(name, {}).get(label, method), method, {})
    )
    refuse_differences(folder, [*study_differences(old, asked), *raced])
    # The saved models were chosen by the first rule, so that one stays.
    datasets = dict(old.datasets)
    for name, dataset in asked.datasets.items():
        was = old.datasets.get(name, dataset)
        kept = {"rule": was.rule, "folds": was.folds or dataset.folds, "positive": was.positive}
        datasets[name] = dataset.with_doubts_of(was).model_copy(update=kept)
    changed = {
        "data_dir": asked.data_dir or old.data_dir,
        "datasets": datasets,
        "methods": {d: old.methods.get(d, {}) | asked.methods.get(d, {}) for d in datasets},
        "runs": tuple(dict.fromkeys(old.runs + asked.runs)),
    }
    return old.model_copy(update=changed)


def open_study(folder: Path, plan: Plan) -> StudySpec:
    """Start the study in `folder` or add the plan to it, and return the spec that is stored."""
    folder.mkdir(parents=True, exist_ok=True)
    with Lock(folder / ".lock"):
        spec = _merged(folder, plan.spec, plan.redo)
        _discard(folder, plan)
        remove_leftovers(folder, FILE_NAME)
        write_spec(folder, spec)
        for name, code in plan.plugins.items():
            write_stored(name, code, folder)
    return spec
