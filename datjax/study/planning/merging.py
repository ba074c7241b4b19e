"""Starting a study's folder, or adding to the study that is there."""

import importlib.metadata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from datjax import __version__
from datjax.data.memory import ROLES
from datjax.data.sources import IN_MEMORY
from datjax.errors import UserError
from datjax.files import Lock, write_text
from datjax.plugins import Plugin
from datjax.study.spec import FILE_NAME, Method, StudySpec, read_spec, write_spec

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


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


def merged(folder: Path, asked: StudySpec) -> StudySpec:
    """The study in `folder` with what is `asked` added. Nothing is written."""
    old = existing(folder)
    if old is None:
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        return asked.model_copy(update={"versions": {"datjax": __version__, **versions}})
    if differences := list(dict.fromkeys(_differences(old, asked))):
        shown = differences[:12] + ["…"] * (len(differences) > 12)
        raise UserError(
            f"{folder} holds a study that differs from this one:\n  " + "\n  ".join(shown) + "\n"
            "Choose another folder with --out, or ask for what it was made with."
        )
    # The saved models were chosen by the first rule, so that one stays.
    datasets = old.datasets | {
        name: dataset.model_copy(update={"rule": old.datasets.get(name, dataset).rule})
        for name, dataset in asked.datasets.items()
    }
    changed = {
        "data_dir": asked.data_dir or old.data_dir,
        "datasets": datasets,
        "methods": {d: old.methods.get(d, {}) | asked.methods.get(d, {}) for d in datasets},
        "runs": tuple(dict.fromkeys(old.runs + asked.runs)),
    }
    return old.model_copy(update=changed)


def open_study(folder: Path, asked: StudySpec, plugins: Mapping[str, Plugin]) -> StudySpec:
    folder.mkdir(parents=True, exist_ok=True)
    with Lock(folder / ".lock"):
        spec = merged(folder, asked)
        write_spec(folder, spec)
        for plugin in plugins.values():
            (folder / plugin.stored_file).parent.mkdir(parents=True, exist_ok=True)
            write_text(folder / plugin.stored_file, plugin.source)
    return spec


def _differences(old: StudySpec, new: StudySpec) -> Iterator[str]:
    yield from _changes("", {"seed": old.seed}, {"seed": new.seed})
    for name in (name for name in new.datasets if name in old.datasets):
        before, after = old.datasets[name], new.datasets[name]
        facts = {"domains", "metric"}
        if after.fingerprint:  # the data have been read
            facts |= {"classes", "counts", "fingerprint"}
        if before.fine_fingerprint and before.fingerprint == after.fingerprint:
            facts |= {"fine_fingerprint"}
        found = before.model_dump(include=facts), after.model_dump(include=facts)
        yield from _changes(f"the data {name}: ", *found)
        # Format 1 passed (x, y, domains) through a table, and stored the names of those columns.
        stale = set(ROLES) - after.options.keys() if after.location == IN_MEMORY else set()
        options = {key: value for key, value in before.options.items() if key not in stale}
        yield from _changes(f"the data {name}: ", options, after.options)
        for label, method in new.methods[name].items():
            was = old.methods[name].get(label, method)
            yield from _changes(f"{label} on {name}: ", _settings(was), _settings(method))
            if was.grid == method.grid and list(was.grid) != list(method.grid):
                yield f"{label} on {name}: the grid's order was {', '.join(was.grid)}"


def _settings(method: Method) -> dict[str, Any]:
    grid = {name: list(values) for name, values in method.grid.items()}
    follows = {name: f"as {leader}" for name, leader in method.follows.items()}
    return {"algorithm": method.algorithm, **method.space, **grid, **follows}


def _changes(where: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in {**before, **after}:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        if was != now and key.endswith("fingerprint"):
            yield f"{where}the content has changed (fingerprint {was[:8]}, now {now[:8]})"
        elif was != now:
            yield f"{where}{key} was {was}, and is now {now}"
