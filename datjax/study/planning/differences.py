"""How a request differs from the study in its folder, in words for the user."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datjax.data.in_memory import ROLES
from datjax.data.sources import IN_MEMORY
from datjax.data.tabular import cells
from datjax.errors import UserError
from datjax.study.store.spec import Method, StudySpec
from datjax.support.messages import in_python, option
from datjax.support.settings import Range, Value

MOST_SHOWN = 12


def refuse_differences(folder: Path, differences: Sequence[str], redo: Sequence[str] = ()) -> None:
    """Raise if there are any differences. Training the methods `redo` again would resolve them."""
    if not (differences := list(dict.fromkeys(differences))):
        return
    shown = [*differences[:MOST_SHOWN], "…"] if len(differences) > MOST_SHOWN else differences
    remedy = "Choose another folder with --out, or ask for what it was made with."
    if labels := list(dict.fromkeys(redo)):
        again = option("redo", labels if in_python() else ",".join(labels))
        remedy += f" To discard those methods' runs and train them again, pass {again}."
    lines = "".join(f"  {line}\n" for line in shown)
    raise UserError(f"{folder} holds a study that differs from this one:\n{lines}{remedy}")


def study_differences(old: StudySpec, new: StudySpec) -> Iterator[str]:
    """Yield what differs in the seed, the strategy and the data sets that both have."""
    of_study = {"seed", "strategy"}
    yield from _changes("", old.model_dump(include=of_study), new.model_dump(include=of_study))
    for name in new.datasets:
        if name not in old.datasets:
            continue
        before, after = old.datasets[name], new.datasets[name]
        facts = {"domains", "metric", "val_domains"}
        if before.folds and after.folds:
            facts |= {"folds"}
        if after.fingerprint:  # the data have been read
            facts |= {"classes", "targets", "counts", "fingerprint"}
        if before.fine_fingerprint and before.fingerprint == after.fingerprint:
            facts |= {"fine_fingerprint"}
        where = f"the data {name}: "
        yield from _changes(
            where, before.model_dump(include=facts), after.model_dump(include=facts)
        )
        if added := [rule for rule in after.former_rules if rule not in before.former_rules]:
            yield f"{where}the study did not begin with the rules {', '.join(added)}"
        # A frame's columns may have been named at first, and be passed as (x, y, domains) now.
        stale = set(ROLES.values()) - after.options.keys() if after.location == IN_MEMORY else set()
        stale.add("task")  # the metric tells whether that has changed
        stale.add("positive")  # which may have been the default before it was named
        if (asked := after.options.get("positive")) and cells.key(asked) != cells.key(
            before.positive_class
        ):
            yield f"{where}the positive class was {before.positive_class}, and is now {asked}"
        was = {name: value for name, value in before.options.items() if name not in stale}
        now = {name: value for name, value in after.options.items() if name not in stale}
        yield from _changes(where, was, now)


def method_differences(was: Method, now: Method, lacking: Mapping[str, Value]) -> Iterator[str]:
    """Yield what differs in the settings that the user gives now, or gave then.

    `lacking` has the values of any settings that `was` is too old to have.
    """
    before = {key: Range(value) for key, value in lacking.items()} | was.space
    now_fixed = sorted(key for key in was.sized(draw=0) if f"{key}.default" in now.given)
    for key in now_fixed:
        yield f"{key} followed the size of the training domains, and is now {now.space[key]}"
    changed = [
        key
        for key, part in (entry.split(".") for entry in (*now.given, *was.given))
        if key in now.space
        and key not in now_fixed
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
    """Return what is compared of a method: its algorithm, its grid and the ranges of `keys`."""
    ranges = {key: space[key] for key in keys if key in space}
    grid = {name: list(values) for name, values in method.grid.items()}
    follows = {name: f"as {leader}" for name, leader in method.follows.items()}
    return {"algorithm": method.derived or method.algorithm, **ranges, **grid, **follows}


def _changes(where: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    """Yield a line that begins with `where` for each key whose value differs."""
    for key in {**before, **after}:
        was, now = before.get(key, "not set"), after.get(key, "not set")
        if was != now and key.endswith("fingerprint"):
            yield f"{where}the content has changed (fingerprint {was[:8]}, now {now[:8]})"
        elif was != now:
            yield f"{where}{key} was {was}, and is now {now}"
