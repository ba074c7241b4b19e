"""The chosen models' scores by algorithm, domain and trial, in the unit that reports show."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from datjax.study.protocols import PROTOCOLS, DomainColumn, Protocol
from datjax.study.results.selection import Chosen, search_of, select
from datjax.study.rules import RULES, Rule, default_rule, mean_score
from datjax.study.store.records import Result, StoredStudy
from datjax.study.store.spec import Dataset, Method, Run
from datjax.support.messages import disambiguate
from datjax.support.metrics import METRICS, Metric, record_key

AVERAGE = "average"

WIDE = 12  # domains, above which tables and figures show their distribution


class Estimate(NamedTuple):
    """A mean over trials, with its standard error."""

    mean: float | None
    stderr: float | None
    trials: int


def estimate(scores: Mapping[int, float], ddof: int = 0) -> Estimate:
    """Return the mean and its standard error, whose σ divides by n − ddof. One trial has none."""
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
    envs: tuple[int, ...] = ()  # the test domains that it scores; its runs may have more

    @property
    def mean(self) -> float | None:
        return estimate(self.scores).mean


@dataclass(frozen=True, eq=False)
class Row:
    """One method's cells on a board."""

    label: str
    average: Cell
    method: Method | None = None  # a trivial baseline has none

    @property
    def reads_labels(self) -> bool:
        """Whether its models were adapted with labels, and scored without those rows."""
        return bool(self.method and self.method.reads_labels)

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
    kind: str  # the name of its protocol
    rule: str
    columns: dict[str, Run]  # for each domain, a run that shows the roles of all the domains
    rows: list[Row]
    trivial: Row | None  # the majority class, the mean, or else chance
    adapted: bool = False  # its methods have seen the test domain's inputs, so they stand apart

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.kind]

    @property
    def chosen_by(self) -> Rule:
        return RULES[self.rule]

    @property
    def metric(self) -> Metric:
        return METRICS[self.dataset.metric]

    @property
    def is_wide(self) -> bool:
        return len(self.columns) > WIDE

    def ranked(self, row: Row) -> list[Cell]:
        """Return the row's domains from the worst mean to the best, once the row is whole."""
        scored = [cell for cell in row.cells if cell.scores and row.average.scores]
        return sorted(
            scored, key=lambda cell: self.metric.merit(statistics.fmean(cell.scores.values()))
        )

    def worst(self, row: Row) -> Cell | None:
        return next(iter(self.ranked(row)), None)

    def tenth_percentile(self, row: Row) -> float | None:
        """Return the score that a tenth of the domains do worse than, by interpolation."""
        means = [self.metric.merit(statistics.fmean(c.scores.values())) for c in self.ranked(row)]
        if len(means) < 2:
            return None
        return self.metric.merit(statistics.quantiles(means, n=10, method="inclusive")[0])

    def equal_rows(self, cell: Cell) -> int:
        """Return how many rows of the cell's test domains equal a row of its training domains."""
        if cell.parts:
            return sum(map(self.equal_rows, cell.parts))
        if not (cell.chosen and self.dataset.overlaps):
            return 0
        trained = cell.chosen[0].result.run.train_envs(self.dataset)
        overlaps = (overlap for overlap in self.dataset.overlaps if overlap.train_envs == trained)
        return sum(overlap.rows for overlap in overlaps if overlap.test_env in cell.envs)

    def rows_scored(self, cell: Cell) -> int | None:
        """Return the rows of one trial. If a run did not note them, the holdout tells."""
        if cell.parts:
            counts = list(map(self.rows_scored, cell.parts))
            return None if None in counts else sum(filter(None, counts))
        if not (cell.chosen and cell.envs):
            return None
        result, dataset = cell.chosen[0].result, self.dataset
        if noted := result.outcome.get("rows"):
            return sum(noted[dataset.domains[env]] for env in cell.envs)
        if not dataset.counts or "holdout" not in result.hparams:
            return None
        holdout = 0 if result.run.val_envs else result.hparams["holdout"]
        sizes = (
            n - max(holdout > 0, int(n * holdout)) for n in (dataset.counts[e] for e in cell.envs)
        )
        return sum(min(size, result.hparams.get("eval_limit") or size) for size in sizes)


def boards(study: StoredStudy, rule: str | None = None) -> list[Leaderboard]:
    """Return the study's boards under `rule`, or else under each data set's own."""
    by_board = defaultdict(list)
    for result in study.results:
        run, method = result.run, study.spec.method(result.run)
        if not run.is_pair and not (method.is_auxiliary and run.test_envs):
            kind = run.kind if run.test_envs else "final"
            by_board[run.dataset, kind, method.is_adapted].append(result)
    return [
        _board(study, name, kind, rule, by_board[name, kind, adapted])
        for kind in PROTOCOLS
        for name in study.spec.datasets
        for adapted in (False, True)
        if (name, kind, adapted) in by_board
    ]


def unfinished(results: Iterable[Result]) -> list[Result]:
    return [result for result in results if result.status not in ("done", "pruned")]


def names(dataset: Dataset, envs: Iterable[int]) -> str:
    """Return the names of these domains as one heading."""
    return " + ".join(dataset.domains[env] for env in envs)


def trivial_score(result: Result, envs: Iterable[int], split: str, metric: str) -> float | None:
    """Return the score of always predicting the training shares or mean, or else of chance."""
    if "baseline" in result.outcome:
        return mean_score(result.outcome["baseline"], envs, split, metric)
    return result.outcome.get("chance")


def trivial_label(result: Result, metric: str) -> str:
    if "baseline" not in result.outcome:  # DomainBed does not record it
        return "chance"
    return {"classification": "majority", "regression": "mean"}[METRICS[metric].task]


def scored_on(run: Run, dataset: Dataset, rule: str) -> tuple[tuple[int, ...], str]:
    """Return the domains and the split of a run's reported score."""
    if run.test_envs:
        return run.test_envs, "in"
    return run.val_envs if RULES[rule].reads == "validation" else run.train_envs(dataset), "out"


def _titles(columns: Iterable[DomainColumn], dataset: Dataset) -> dict[DomainColumn, str]:
    """Head each column by its domains, and by those trained on too if that tells two apart."""
    titles = {
        column: disambiguate(names(dataset, column.named), "domain", [AVERAGE], dataset.domains)
        or "validation"
        for column in columns
    }
    uses = Counter(titles.values())
    for column, title in titles.items():
        if uses[title] > 1 and column.sources:
            titles[column] = f"{title} from {names(dataset, column.sources)}"
    return titles


def _board(
    study: StoredStudy, name: str, kind: str, asked: str | None, results: Sequence[Result]
) -> Leaderboard:
    """Choose the models among `results`, and set their scores out by method and domain."""
    dataset = study.spec.datasets[name]
    rule, metric, protocol = asked or dataset.rule, dataset.metric, PROTOCOLS[kind]
    if not protocol.is_tested and RULES[rule].for_final_model:  # the rule needs a test domain
        rule = default_rule(bool(results[0].run.val_envs))
    pairs = {result.run: result for result in study.results if result.run.is_pair}
    only_these = StoredStudy(study.folder, study.spec, [*results, *pairs.values()])
    winners = {search_of(chosen.result.run): chosen for chosen in select(only_these, rule)}

    places = {
        place: result.run for result in results for place in protocol.columns(result.run, dataset)
    }
    places = dict(sorted(places.items()))
    if protocol.in_time:  # an algorithm that needs two training domains begins later
        firsts = {r.run.method: r.run for r in sorted(results, key=lambda r: len(r.run.idle))}
        latest = min(len(run.idle) for run in firsts.values())
        places = {place: run for place, run in places.items() if len(run.idle) <= latest}
    titles = _titles(places, dataset)
    candidates = defaultdict(list)
    for result in sorted(results, key=lambda result: (result.run.trial, result.run.draw)):
        if RULES[rule].chooses or result.run.draw == 0:
            for place in protocol.columns(result.run, dataset):
                candidates[result.run.method, place].append(result)

    def cell(label: str, place: DomainColumn) -> Cell:
        own = candidates[label, place]
        searches = dict.fromkeys(search_of(result.run) for result in own)
        chosen = [winners[run] for run in searches if run in winners]
        helpers = [
            pairs[run]
            for result in own
            for run in result.run.chosen_by_runs(dataset, rule)
            if run in pairs
        ]
        unscored = Cell(label, titles[place], {}, [*own, *helpers], chosen, envs=place.envs)
        scores = _by_trial(
            chosen,
            lambda winner: mean_score(winner.record, *where(unscored, winner), metric),
            metric,
        )
        return replace(unscored, scores=scores)

    def where(cell: Cell, chosen: Chosen) -> tuple[tuple[int, ...], str]:
        return (cell.envs, "in") if cell.envs else scored_on(chosen.result.run, dataset, rule)

    present = {result.run.method for result in results}
    rows = [
        Row(label, _average([cell(label, place) for place in places]), method)
        for label, method in study.spec.methods[name].items()
        if label in present
    ]
    trivial = _trivial_row(
        rows,
        lambda cell, winner: trivial_score(winner.result, *where(cell, winner), metric),
        metric,
    )
    columns = {titles[place]: run for place, run in places.items()}
    adapted = study.spec.method(results[0].run).is_adapted
    return Leaderboard(name, dataset, kind, rule, columns, rows, trivial, adapted)


def on_other_rows(cell: Cell, dataset: Dataset) -> dict[int, float]:
    """Return an adapted cell's scores on the test rows that it was not adapted to."""
    if cell.parts:
        parts = [replace(part, scores=on_other_rows(part, dataset)) for part in cell.parts]
        return _average(parts).scores
    split = [
        chosen
        for chosen in cell.chosen
        if not (chosen.result.run.val_envs or dataset.options.get("split"))
    ]
    metric = dataset.metric
    return _by_trial(
        split, lambda chosen: mean_score(chosen.record, cell.envs, "out", metric), metric
    )


def with_labels(cell: Cell, dataset: Dataset, count: int) -> dict[int, float]:
    """Return the scores of a cell that read labels, as they were with this many.

    A domain that was too small for so many counts with the most that it had.
    """
    if cell.parts:
        parts = [replace(part, scores=with_labels(part, dataset, count)) for part in cell.parts]
        return _average(parts).scores

    def score(chosen: Chosen) -> float | None:
        scores = dict(chosen.record)  # which stand where it has declined
        for env in cell.envs:
            for labels, value in chosen.result.outcome["by_labels"][dataset.domains[env]]:
                if labels <= count:
                    scores[record_key(env, "in", dataset.metric)] = value
        return mean_score(scores, cell.envs, "in", dataset.metric)

    return _by_trial(cell.chosen, score, dataset.metric)


def label_counts(cell: Cell, dataset: Dataset) -> list[int]:
    """Return the numbers of labels with which any of the cell's models was scored, from 0 up."""
    return sorted({count for curve in _noted(cell, dataset, "by_labels") for count, _ in curve})


def declined(cell: Cell, dataset: Dataset) -> list[str]:
    """Return the guard's reason, each time that it left a model of an adapted cell unchanged."""
    return _noted(cell, dataset, "declined")


def by_subgroup(board: Leaderboard, cell: Cell) -> dict[str, tuple[float, float]]:
    """Return each subgroup's accuracy over the cell's domains and trials, and rows per trial."""
    if board.rule != board.dataset.rule:  # they are noted of the weights that were kept
        return {}
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for noted in _noted(cell, board.dataset, "subgroups"):
        for name, (hits, rows) in noted.items():
            totals[name] = [totals[name][0] + hits, totals[name][1] + rows]
    trials = len({chosen.result.run.trial for chosen in cell.chosen})
    return {
        name: (100 * hits / rows, rows / trials) for name, (hits, rows) in sorted(totals.items())
    }


def ranking_scores(board: Leaderboard, cell: Cell) -> list[dict[str, Any]]:
    """Return the AUROC and the rarest class's hits, for each of the cell's domains and trials."""
    return _noted(cell, board.dataset, "ranking") if board.rule == board.dataset.rule else []


def _noted(cell: Cell, dataset: Dataset, key: str) -> list[Any]:
    """Return what the chosen runs' outcomes hold under `key`, for each of the cell's domains."""
    return [
        noted
        for part in cell.parts or [cell]
        for chosen in part.chosen
        for env in part.envs
        if (noted := chosen.result.outcome.get(key, {}).get(dataset.domains[env]))
    ]


def on_one_domain(cell: Cell, env: int, metric: str) -> dict[int, float]:
    """Return a single source's scores on one of its test domains."""
    return _by_trial(
        cell.chosen, lambda chosen: chosen.record.get(record_key(env, "in", metric)), metric
    )


def _by_trial(
    chosen: Iterable[Chosen], score: Callable[[Chosen], float | None], metric: str
) -> dict[int, float]:
    """Return each chosen model's score by its trial, in the unit of reports, if it is defined."""
    scores = {winner.result.run.trial: METRICS[metric].shown(score(winner)) for winner in chosen}
    return {trial: value for trial, value in scores.items() if value is not None}


def _average(cells: Sequence[Cell]) -> Cell:
    """Average the domains that have a score, within each trial that has a model for all."""
    whole = set.intersection(
        *({winner.result.run.trial for winner in cell.chosen} for cell in cells)
    )
    scores = {
        trial: statistics.fmean(by_domain)
        for trial in sorted(whole)
        if (by_domain := [cell.scores[trial] for cell in cells if trial in cell.scores])
    }
    results = dict.fromkeys(result for cell in cells for result in cell.results)
    chosen = {winner.result: winner for cell in cells for winner in cell.chosen}
    return Cell(cells[0].method, AVERAGE, scores, list(results), list(chosen.values()), cells)


def _trivial_row(
    rows: Sequence[Row], score: Callable[[Cell, Chosen], float | None], metric: str
) -> Row | None:
    """Return the row of a model that reads no input, or None if no run recorded its score."""
    winners = ((cell, winner) for row in rows for cell in row.cells for winner in cell.chosen)
    known = [winner for cell, winner in winners if score(cell, winner) is not None]
    if not known:
        return None
    label, cells = trivial_label(known[0].result, metric), []
    for column in zip(*(row.cells for row in rows), strict=True):
        chosen = [winner for cell in column for winner in cell.chosen]
        scores = _by_trial(chosen, functools.partial(score, column[0]), metric)
        cells.append(Cell(label, column[0].domain, scores, chosen=chosen))
    return Row(label, _average(cells))
