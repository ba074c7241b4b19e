"""How much a model relies on each of the user's columns: what it loses when one is shuffled."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from datjax.data.inputs import Warn
from datjax.data.labelled_examples import WHOLE, LabelledExamples
from datjax.errors import UserError
from datjax.inference import scoring
from datjax.inference.saved import SavedModel
from datjax.support.messages import abbreviate_list, disambiguate
from datjax.support.metrics import METRICS, OF_SEVERAL_TARGETS, Metric
from datjax.support.names import choose
from datjax.support.progress import counting

# Unlike accuracy, the log loss sees a change in risk that leaves the likeliest class as it is.
DEFAULT_METRICS = {"classification": "log-loss", "regression": "mae"}
HEADINGS = "column", "importance", "spread"


@dataclass(frozen=True)
class Shuffling:
    """How importance is measured."""

    metric: str | None = None
    repeats: int = 5
    seed: int = 0
    across_domains: bool = False  # a row may get another domain's value

    def __post_init__(self) -> None:
        for flag, value, least in [("--repeats", self.repeats, 1), ("--seed", self.seed, 0)]:
            if not isinstance(value, int | np.integer) or value < least:
                raise UserError(f"{flag} must be a whole number from {least}, not {value!r}.")


class Importance(NamedTuple):
    """How much worse a model scores when each column is shuffled. The most important is first."""

    model: SavedModel
    metric: str
    shuffling: Shuffling
    columns: list[str]
    domains: list[str]
    trained_on: list[str]  # those of the domains
    scores: np.ndarray  # [domain], with nothing shuffled, and NaN where the metric is undefined
    losses: np.ndarray  # [column, repeat, domain], in the reports' unit; above 0 is worse

    @property
    def scale(self) -> Metric:
        return METRICS[self.metric]

    @property
    def by_domain(self) -> np.ndarray:
        """The importances as `[column, domain]`."""
        return self.losses.mean(axis=1)

    @property
    def overall(self) -> np.ndarray:
        """Each column's importance, in which every domain counts alike."""
        return mean_over_domains(self.by_domain)

    def rows(self) -> list[dict[str, Any]]:
        """Return a record for each column, with None for what is undefined."""
        named = [] if self.domains == [WHOLE] else self.domains
        headings = [*HEADINGS, *(disambiguate(name, "domain", HEADINGS, named) for name in named)]
        spreads = [_spread(repeats) for repeats in mean_over_domains(self.losses)]
        figures = np.column_stack([self.overall, spreads, self.by_domain[:, : len(named)]])
        return [
            dict(zip(headings, [column, *map(defined, numbers)], strict=True))
            for column, numbers in zip(self.columns, figures, strict=True)
        ]


def require_columns(model: SavedModel) -> None:
    """Refuse a model whose inputs have no columns to shuffle."""
    if not model.spec.preprocessing.column_places:
        raise UserError(
            "A model of images has no columns to shuffle. `datjax explain` draws where it looks."
        )


def importance(
    model: SavedModel, examples: LabelledExamples, shuffling: Shuffling, warn: Warn
) -> Importance:
    """Shuffle each column in turn, and score the model on each domain."""
    intact = scoring.scored(model, examples, warn)
    usual = DEFAULT_METRICS[model.spec.target.task]
    asked = shuffling.metric or (
        OF_SEVERAL_TARGETS if OF_SEVERAL_TARGETS in intact.units else usual
    )
    metric = choose(asked, [name for name in intact.units if name in METRICS], "metric")
    domains = list(examples.domain.names)
    members = [np.flatnonzero(examples.domain.codes == number) for number in range(len(domains))]
    pools = [np.arange(len(examples.y))] if shuffling.across_domains else members

    def scores_of(scored: scoring.Scored) -> np.ndarray:
        return np.array([scored.score(metric, rows) for rows in members], float)

    scores = scores_of(intact)
    if not shuffling.across_domains:  # a lone row has no other to swap with
        scores[[len(rows) < 2 for rows in members]] = np.nan
    if len(examples.y) < 2 or np.isnan(scores).all():
        raise UserError(
            f"No domain has rows enough to measure a loss of {METRICS[metric].title}. Give more "
            "rows, or choose another --metric."
        )

    places = model.spec.preprocessing.column_places
    fixed = [name for name, place in places.items() if _is_fixed(examples.raw[..., place], pools)]
    if hidden := [n for n in fixed if not _is_fixed(examples.raw[..., places[n]], [slice(None)])]:
        warn(
            "These columns differ only between domains, so shuffling them within one changes "
            f"nothing: {abbreviate_list(list(map(repr, hidden)))}. To measure them, pass "
            "--across-domains."
        )
    # All columns get the same shuffles, so that their differences owe less to chance.
    orders = list(_orders(pools, shuffling))
    shuffled_scores = np.tile(scores, (len(places), len(orders), 1))
    raw = np.array(examples.raw)
    with counting("Shuffling columns", len(places)) as on_columns:
        for index, (name, place) in enumerate(places.items()):
            column = examples.raw[..., place]
            for repeat, order in enumerate([] if name in fixed else orders):
                raw[..., place] = column[order]
                outputs = scoring.outputs_of(model, raw, examples.domain)
                shuffled_scores[index, repeat] = scores_of(intact._replace(logits=outputs))
            raw[..., place] = column
            on_columns(index + 1)

    is_loss = METRICS[metric].lower_is_better
    losses = shuffled_scores - scores if is_loss else scores - shuffled_scores
    ranking = np.argsort(-mean_over_domains(losses.mean(axis=1)), kind="stable")
    names, trained_on = list(places), list(filter(intact.trained_on, domains))
    columns = [names[index] for index in ranking]
    return Importance(
        model, metric, shuffling, columns, domains, trained_on, scores, losses[ranking]
    )


def mean_over_domains(values: np.ndarray) -> np.ndarray:
    """Average the last axis over the domains that have a value, or give NaN if none has."""
    return np.ma.masked_invalid(values).mean(axis=-1, keepdims=True).filled(np.nan)[..., 0]


def defined(value: float) -> float | None:
    """Return the number, or None for NaN."""
    return None if np.isnan(value) else float(value)


def _spread(repeats: np.ndarray) -> float:
    """Return the standard deviation of one column's importance over the shuffles."""
    return statistics.stdev(repeats) if len(repeats) > 1 and np.isfinite(repeats).all() else np.nan


def _orders(pools: list[np.ndarray], shuffling: Shuffling) -> Iterator[np.ndarray]:
    """Yield, for each repeat, the row of its own pool from which each row takes its value.

    A pool's rows form one random ring, so none keeps its own value. That would make every column
    seem less important in a small domain.
    """
    random = np.random.default_rng(shuffling.seed)
    for _ in range(shuffling.repeats):
        order = np.empty(sum(map(len, pools)), int)
        for rows in pools:
            ring = random.permutation(rows)
            order[ring] = np.roll(ring, 1)
        yield order


def _is_fixed(column: np.ndarray, pools: list[Any]) -> bool:
    """Return whether the rows of each pool all have one value, which may be a missing one."""
    parts = (column[rows] for rows in pools)
    return all(np.array_equal(part[1:], part[:-1], equal_nan=True) for part in parts)
