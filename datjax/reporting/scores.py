"""The chosen models' scores by algorithm, domain and trial, in the unit that reports show."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from datjax.errors import UserError
from datjax.metrics import METRICS, Metric, record_key
from datjax.study.records import Result, StoredStudy
from datjax.study.selection import Chosen, mean_score, pair_runs, search_of, select
from datjax.study.spec import Dataset, Method, Rule, Run
from datjax.terms import option

AVERAGE = "average"

# A final model trains on every domain, so it has only a validation score.
Kind = Literal["held-out", "single-source", "final"]
KINDS: tuple[Kind, ...] = ("held-out", "single-source", "final")


class Estimate(NamedTuple):
    mean: float | None
    stderr: float | None
    trials: int


def estimate(scores: Mapping[int, float], ddof: int = 0) -> Estimate:
    """The mean and its standard error, whose σ has the divisor n − ddof. One trial has no error."""
    values = list(scores.values())
    if len(values) < 2:
        return Estimate(values[0] if values else None, None, len(values))
    deviation = statistics.stdev(values) if ddof else statistics.pstdev(values)
    return Estimate(statistics.fmean(values), deviation / math.sqrt(len(values)), len(values))


@dataclass(frozen=True, eq=False)
class Cell:
    """One method on one domain, or its average over the domains, which are then its `parts`."""

    method: str
    domain: str  # the test domain, or a single source's training domain
    scores: dict[int, float]  # by trial
    results: Sequence[Result] = ()  # all that the choice should have drawn on
    chosen: Sequence[Chosen] = ()
    parts: Sequence["Cell"] = ()


@dataclass(frozen=True, eq=False)
class Row:
    label: str
    average: Cell
    method: Method | None = None  # a trivial baseline has none

    @property
    def cells(self) -> Sequence[Cell]:
        return self.average.parts

    @property
    def shown(self) -> list[Cell]:
        """The domains, and their average if there are several."""
        return [*self.cells, self.average] if len(self.cells) > 1 else list(self.cells)


@dataclass(frozen=True, eq=False)
class Leaderboard:
    """The methods that ran on one data set in one way, side by side."""

    name: str
    dataset: Dataset
    kind: Kind
    rule: Rule
    columns: dict[str, Run]  # for each domain, a run that shows the roles of all the domains
    rows: list[Row]
    trivial: Row | None  # the majority class, the mean, or else chance
    adapted: bool = False  # its methods have seen the test domain's inputs, so they stand apart

    @property
    def metric(self) -> Metric:
        return METRICS[self.dataset.metric]

    def worst(self, row: Row) -> Cell | None:
        """The domain with the worst mean, once the row is whole."""
        scored = [cell for cell in row.cells if cell.scores and row.average.scores]
        means = {cell: statistics.fmean(cell.scores.values()) for cell in scored}
        return min(scored, key=lambda cell: self.metric.merit(means[cell]), default=None)


def boards(study: StoredStudy, rule: Rule | None = None) -> list[Leaderboard]:
    """Under `rule`, or else each data set's own."""
    by_board = defaultdict(list)
    for result in study.results:
        run, method = result.run, study.spec.method(result.run)
        if run.kind != "pair" and not (method.is_auxiliary and run.test_envs):
            by_board[run.dataset, kind_of(run), method.is_adapted].append(result)
    return [
        _board(study, name, kind, rule, by_board[name, kind, adapted])
        for kind in KINDS
        for name in study.spec.datasets
        for adapted in (False, True)
        if (name, kind, adapted) in by_board
    ]


def kind_of(run: Run) -> Kind:
    if not run.test_envs:
        return "final"
    return "single-source" if run.kind == "single-source" else "held-out"


def names(dataset: Dataset, envs: Iterable[int]) -> str:
    return " + ".join(dataset.domains[env] for env in envs)


def trivial_score(result: Result, envs: Iterable[int], split: str, metric: str) -> float | None:
    """Of always predicting the training shares or mean, or of chance where those are unknown."""
    if "baseline" in result.outcome:
        return mean_score(result.outcome["baseline"], envs, split, metric)
    return result.outcome.get("chance")


def trivial_label(result: Result, metric: str) -> str:
    if "baseline" not in result.outcome:  # DomainBed does not record it
        return "chance"
    return {"classification": "majority", "regression": "mean"}[METRICS[metric].task]


def scored_on(run: Run, dataset: Dataset, rule: Rule) -> tuple[tuple[int, ...], str]:
    """The domains and the split of a run's reported score."""
    if run.test_envs:
        return run.test_envs, "in"
    return run.val_envs if rule == "ood-validation" else run.train_envs(dataset), "out"


def unusable(rule: Rule, runs: Sequence[Run]) -> str | None:
    """Why `rule` cannot choose among these runs of one data set, if it cannot."""
    if rule == "ood-validation" and not any(run.val_envs for run in runs):
        return "it has no validation domain"
    if rule == "leave-one-out" and not any(run.kind == "pair" for run in runs):
        return f"no run holds out two domains (running with {option('select', rule)} adds them)"
    return None


def check_rule(study: StoredStudy, rule: Rule) -> None:
    """Refuses a rule that suits none of the data sets."""
    reasons = {
        name: unusable(rule, [run for run in study.spec.runs if run.dataset == name])
        for name in study.spec.datasets
    }
    if reasons and all(reasons.values()):
        name, reason = next(iter(reasons.items()))
        raise UserError(
            f"The rule {rule} cannot choose a model on {name}: {reason}. "
            f"The study's own rule is {study.spec.datasets[name].rule}."
        )


def _board(
    study: StoredStudy, name: str, kind: Kind, asked: Rule | None, results: Sequence[Result]
) -> Leaderboard:
    dataset = study.spec.datasets[name]
    rule, metric = asked or dataset.rule, dataset.metric
    if kind == "final" and rule in ("oracle", "leave-one-out"):  # both need a test domain
        rule = "ood-validation" if results[0].run.val_envs else "training-domain"
    pairs = {result.run: result for result in study.results if result.run.kind == "pair"}
    only_these = StoredStudy(study.folder, study.spec, [*results, *pairs.values()])
    winners = {search_of(chosen.result.run): chosen for chosen in select(only_these, rule)}

    def envs(run: Run) -> tuple[int, ...]:
        return run.train_envs(dataset) if kind == "single-source" else run.test_envs

    places = dict(sorted({envs(result.run): result.run for result in results}.items()))
    titles = {place: names(dataset, place) or "validation" for place in places}
    candidates = defaultdict(list)
    for result in sorted(results, key=lambda result: (result.run.trial, result.run.draw)):
        if rule != "last" or result.run.draw == 0:
            candidates[result.run.method, envs(result.run)].append(result)

    def cell(label: str, place: tuple[int, ...]) -> Cell:
        own = candidates[label, place]
        searches = dict.fromkeys(search_of(result.run) for result in own)
        chosen = [winners[run] for run in searches if run in winners]
        helpers = [
            pairs[run]
            for result in (own if rule == "leave-one-out" else ())
            for run in pair_runs(dataset, result.run).values()
            if run in pairs
        ]
        scores = _by_trial(chosen, lambda one: mean_score(one.record, *where(one), metric), metric)
        return Cell(label, titles[place], scores, [*own, *helpers], chosen)

    def where(chosen: Chosen) -> tuple[tuple[int, ...], str]:
        return scored_on(chosen.result.run, dataset, rule)

    present = {result.run.method for result in results}
    rows = [
        Row(label, _average([cell(label, place) for place in places]), method)
        for label, method in study.spec.methods[name].items()
        if label in present
    ]
    trivial = _trivial_row(rows, lambda one: trivial_score(one.result, *where(one), metric), metric)
    columns = {titles[place]: run for place, run in places.items()}
    adapted = study.spec.method(results[0].run).is_adapted
    return Leaderboard(name, dataset, kind, rule, columns, rows, trivial, adapted)


def on_other_rows(cell: Cell, metric: str) -> dict[int, float]:
    """An adapted cell's scores on the rows of its test domains that it was not adapted to."""
    if cell.parts:
        parts = [replace(part, scores=on_other_rows(part, metric)) for part in cell.parts]
        return _average(parts).scores
    split = [one for one in cell.chosen if not one.result.run.val_envs]
    return _by_trial(
        split, lambda one: mean_score(one.record, one.result.run.test_envs, "out", metric), metric
    )


def declined(cell: Cell) -> list[str]:
    """The guard's reason, each time that it left a model of an adapted cell unchanged."""
    return [why for one in cell.chosen for why in one.result.outcome["declined"].values()]


def on_one_domain(cell: Cell, env: int, metric: str) -> dict[int, float]:
    """A single source's scores on one of its test domains."""
    return _by_trial(cell.chosen, lambda one: one.record.get(record_key(env, "in", metric)), metric)


def _by_trial(
    chosen: Iterable[Chosen], score: Callable[[Chosen], float | None], metric: str
) -> dict[int, float]:
    scores = {one.result.run.trial: METRICS[metric].shown(score(one)) for one in chosen}
    return {trial: value for trial, value in scores.items() if value is not None}


def _average(cells: Sequence[Cell]) -> Cell:
    """Within each trial that has a model for every domain, over the domains with a score."""
    whole = set.intersection(*({one.result.run.trial for one in cell.chosen} for cell in cells))
    scores = {
        trial: statistics.fmean(found)
        for trial in sorted(whole)
        if (found := [cell.scores[trial] for cell in cells if trial in cell.scores])
    }
    results = dict.fromkeys(result for cell in cells for result in cell.results)
    chosen = [one for cell in cells for one in cell.chosen]
    return Cell(cells[0].method, AVERAGE, scores, list(results), chosen, cells)


def _trivial_row(
    rows: Sequence[Row], score: Callable[[Chosen], float | None], metric: str
) -> Row | None:
    known = [one for row in rows for one in row.average.chosen if score(one) is not None]
    if not known:
        return None
    label, cells = trivial_label(known[0].result, metric), []
    for column in zip(*(row.cells for row in rows), strict=True):
        chosen = [one for cell in column for one in cell.chosen]
        cells.append(Cell(label, column[0].domain, _by_trial(chosen, score, metric), chosen=chosen))
    return Row(label, _average(cells))
