"""Every way in which a study was run otherwise than the paper.

No setting is picked out by name. Each one that either side has is compared, so a setting that is
added later is compared too.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from datjax.reporting.published import Published, paper, paper_columns, paper_tests, protocol_of
from datjax.reporting.scores import Leaderboard, Row
from datjax.study.results.selection import search_of
from datjax.study.store.records import FINAL, Result
from datjax.study.store.spec import Method
from datjax.support.settings import Range

USUAL_STEPS = 5000


def departures(board: Leaderboard, row: Row, figure: Published) -> list[str]:
    """Return a phrase for each count and each setting in which `row` differs from `figure`."""
    finished = [result for result in row.average.results if result.status == "done"]
    if not (finished and row.method):
        return []
    facts = [*_data(board), *_domains(board), *_search(board, row, figure)]
    phrases = [_phrase(name, ours, theirs) for name, ours, theirs in facts if ours != theirs]
    return [*phrases, *_settings(board, row.method, figure, finished[0])]


def _data(board: Leaderboard) -> Iterator[tuple[str, str, str]]:
    """Yield the number of examples and of classes, ours and the paper's, where ours are known."""
    from datjax.data.sources import BENCHMARKS  # it loads the readers, which other reports spare

    dataset, source = board.dataset, BENCHMARKS[board.name]
    ours, theirs = dataset.counts, protocol_of(board).get("examples") or source.counts or ()
    if ours and sum(ours) != sum(theirs):
        yield "examples", f"{sum(ours):,}", f"{sum(theirs):,}"
    elif ours:
        yield "examples by domain", _listed(map(str, ours)), _listed(map(str, theirs))
    if dataset.classes:
        yield "classes", str(len(dataset.classes)), str(source.num_classes)


def _domains(board: Leaderboard) -> Iterator[tuple[str, str, str]]:
    """Yield the domains in each role, ours and the paper's."""
    from datjax.data.sources import BENCHMARKS

    def named(envs: Iterable[int]) -> str:
        return _listed(board.dataset.domains[env] for env in envs)

    is_single = board.protocol.by_source
    role = "training domains" if is_single else "test domains"
    yield role, _listed(board.columns), _listed(paper_columns(board))
    validation = sorted({env for run in board.columns.values() for env in run.val_envs})
    yield "validation domain", named(validation), BENCHMARKS[board.name].validation_domain or "none"
    for column, run in board.columns.items():
        if is_single:
            yield (
                f"tested from {column} on",
                named(run.test_envs),
                _listed(paper_tests(board, column)),
            )
        else:
            yield f"unused when testing on {column}", named(run.idle), "none"


def _search(board: Leaderboard, row: Row, figure: Published) -> Iterator[tuple[str, str, str]]:
    """Yield how models were searched for and chosen. Only runs that have ended count."""
    ended = [r for r in row.average.results if r.status in FINAL and not r.run.is_pair]
    draws = Counter(search_of(result.run) for result in ended).values()
    trials = [len(cell.scores) for cell in row.cells]
    is_halved = any(result.status == "pruned" for result in ended)
    yield "rule", board.rule, figure.rule
    yield "metric", board.dataset.metric, "accuracy"
    yield "draws", _span(draws), str(paper()["draws"])
    yield "strategy", "halving" if is_halved else "random", "random"
    yield "trials", _span(trials), str(paper()["trials"])


def _settings(board: Leaderboard, method: Method, figure: Published, ran: Result) -> Iterator[str]:
    """Yield a phrase for each setting that differs. `ran` is one of the method's finished runs."""
    by_algorithm = {} if board.protocol.by_source else protocol_of(board).get("steps", {})
    steps = by_algorithm.get(method.algorithm, USUAL_STEPS)
    ours = _as_run(method, ran.hparams)
    ours.setdefault("steps", Range(ran.records[-1]["step"] + 1))
    if ours["steps"] == Range(steps + 1):  # DomainBed counts the step numbered 0 as well
        ours["steps"] = Range(steps)

    theirs: dict[str, Range] = {}
    if method.space:  # a sweep of DomainBed's does not say what its settings and ranges were
        from datjax.reporting.paper_settings import paper_settings

        reference = paper_settings(board, method.algorithm, figure)
        theirs = dict(reference.ranges)
        absent = theirs.keys() - ours.keys()
        if any(ours.get(name) != theirs[name] for name in ("model", "frozen")):
            absent -= reference.of_network  # another network is named, and has no such settings
        ours |= {name: Range(reference.when_absent[name]) for name in absent}
    theirs["steps"] = Range(steps)

    grid = method.grid | {name: method.grid[leader] for name, leader in method.follows.items()}
    for name in (name for name in theirs if name in ours):
        yield from _compared(name, ours[name], grid.get(name, ()), theirs[name])
    if unknown := [name for name in ours if name not in theirs]:
        values = (f"{name} {_spelt_range(ours[name], grid.get(name, ()))}" for name in unknown)
        yield f"{', '.join(values)} (paper: no such setting)"


def _as_run(method: Method, recorded: Mapping[str, Any]) -> dict[str, Range]:
    """Return the method's ranges, with each `auto` replaced by what it meant when a run trained."""
    return {
        name: Range(recorded.get(name, "auto")) if values == Range("auto") else values
        for name, values in method.ranges.items()
    }


def _compared(name: str, ours: Range, grid: Collection[Any], theirs: Range) -> Iterator[str]:
    """Yield a phrase for each way in which one setting differs from the paper's."""
    if len(grid) > 1 or ours.search != theirs.search:
        is_fixed = not (ours.search or len(grid) > 1)
        label = f"{name} fixed at" if is_fixed else name
        yield _phrase(label, _spelt_range(ours, grid), _spelt_range(theirs))
    elif not ours.search and ours.default != theirs.default:
        yield _phrase(name, _spelt(ours.default), _spelt(theirs.default))
    # The paper gives no value for draw 0, so that is the preset's own.
    if ours.search and theirs.search and ours.default != theirs.default:
        yield f"{name} {_spelt(ours.default)} in draw 0 (preset: {_spelt(theirs.default)})"


def _phrase(name: str, ours: str, theirs: str) -> str:
    return f"{name} {ours} (paper: {theirs})"


def _spelt_range(values: Range, grid: Collection[Any] = ()) -> str:
    """Return a setting's grid, search range or fixed value as text."""
    if len(grid) > 1:
        return f"grid [{_listed(map(_spelt, grid))}]"
    if values.search:
        return f"{values.search.kind} [{_listed(map(_spelt, values.search.values))}]"
    return _spelt(values.default)


def _spelt(value: object) -> str:
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _span(counts: Collection[int]) -> str:
    return str(max(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
