"""Model selection: which draw and which checkpoint stand for a method on a test domain."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from datjax.study.rules import RULES, mean_score
from datjax.study.store.records import Record, Result, StoredStudy
from datjax.study.store.spec import Dataset, Run, StudySpec
from datjax.support.metrics import MARGINS_ROWS, METRICS, PROPER_LOSS, chooses_by_loss, record_key

NOISES = 1.0  # by which a draw must beat the default
WORST_LOSS = 2  # of a record whose outputs are not finite
TIE_BREAK = 1e-9  # the weight of the loss beside a metric: less than one row's worth of any score


class Chosen(NamedTuple):
    """A run, and the checkpoint of it that a rule has picked."""

    result: Result
    record: Record
    validation: float  # what the rule chose by
    score: float | None  # on the test domains, if there are any and the metric is defined there


def ranker(
    rule: str, dataset: Dataset, run: Run, pairs: Sequence[Result] = ()
) -> Callable[[Record], float | None]:
    """Return the function that ranks one run's records, highest first. None is no candidate."""
    if RULES[rule].at_the_end:
        return lambda record: record["step"]
    score, merit = RULES[rule].score(dataset, run, pairs), METRICS[dataset.metric].merit
    loss = RULES[rule].score(dataset.model_copy(update={"metric": PROPER_LOSS}), run, pairs)

    def rank(record: Record) -> float | None:
        if _is_too_early(record) or (own := score(record)) is None:
            return None
        if not chooses_by_loss(record.get("hparams", {}).get("select_by_loss"), dataset.metric):
            return merit(own)
        own_loss = WORST_LOSS if (measured := loss(record)) is None else measured
        # Accuracy is blind to a rare class, and to a model that is right but has no confidence yet.
        return -own_loss if dataset.metric == "accuracy" else merit(own) - TIE_BREAK * own_loss

    return rank


def _is_too_early(record: Record) -> bool:
    """Return whether this is the untrained network, in a run that has other records."""
    settings = record.get("hparams", {})
    return record["step"] == 0 and settings.get("select_step0") is False and settings["steps"] > 1


def best_record(
    rule: str, dataset: Dataset, run: Run, records: Sequence[Record], pairs: Sequence[Result] = ()
) -> tuple[Record, float] | None:
    """Return the record that `rule` picks, and its score. Ties go to the earliest step."""
    rank = ranker(rule, dataset, run, pairs)
    eligible = records[-1:] if RULES[rule].at_the_end else records
    ranked = [(record, place) for record in eligible if (place := rank(record)) is not None]
    if not ranked:
        return None
    best, _ = max(ranked, key=lambda candidate: candidate[1])
    score = RULES[rule].score(dataset, run, pairs)(best)
    return None if score is None else (best, score)


def best_checkpoint(
    rule: str, dataset: Dataset, result: Result, pairs: Iterable[Result] = ()
) -> Chosen | None:
    """Return the checkpoint that `rule` picks of one run, once that is finished."""
    run, finished = result.run, [pair for pair in pairs if pair.status == "done"]
    if result.status != "done":
        return None
    if "validation" in result.outcome:  # a derived run, whose model was chosen before it began
        holds = result.outcome.get("rule", rule) == rule
        best = (result.records[-1], result.outcome["validation"]) if holds else None
    else:
        best = best_record(rule, dataset, run, result.records, finished)
    if not best:
        return None
    return Chosen(result, *best, mean_score(best[0], run.test_envs, "in", dataset.metric))


def best_checkpoints(study: StoredStudy, rule: str | None = None) -> list[Chosen]:
    """Return each finished run's best checkpoint, under `rule` or else its data set's own."""
    pairs, best = defaultdict(list), []
    for result in study.results:
        if result.run.is_pair:
            pairs[result.run.draw_key].append(result)
    for result in study.results:
        if not result.run.is_pair:
            dataset, own_pairs = study.dataset(result), pairs[result.run.draw_key]
            best.append(best_checkpoint(rule or dataset.rule, dataset, result, own_pairs))
    return [chosen for chosen in best if chosen]


def select(study: StoredStudy, rule: str | None = None) -> list[Chosen]:
    """Choose one model for each data set, method, test domain and trial.

    The best validation score wins, and ties go to the highest draw. Where the default is
    preferred, only the draws that clearly beat it compete with it.
    """
    searches = defaultdict(list)
    for chosen in best_checkpoints(study, rule):
        run = chosen.result.run
        if run.draw == 0 or RULES[rule or study.dataset(chosen.result).rule].chooses:
            searches[search_of(run)].append(chosen)
    return [_winner(draws, study.spec, rule) for draws in searches.values()]


def search_of(run: Run) -> Run:
    """Return a key that is the same for all the draws that compete for one place."""
    return run.model_copy(update={"draw": 0})


def prefers_default(
    spec: StudySpec, run: Run, settings: Mapping[str, Any], rule: str | None = None
) -> bool:
    """Return whether the default draw of this run's search stays unless it is clearly beaten.

    A grid has no default, and on random folds the held-back rows are like the tested ones.
    """
    dataset = spec.datasets[run.dataset]
    may_mislead = RULES[rule or dataset.rule].in_domain and not dataset.has_random_folds
    return bool(settings.get("prefer_default")) and may_mislead and not spec.method(run).grid


def clearly_beats(other: Chosen, default: Chosen, dataset: Dataset, noises: float = NOISES) -> bool:
    """Return whether `other` leads by so many times the noise, and in most training domains."""
    metric, envs = METRICS[dataset.metric], default.result.run.train_envs(dataset)
    keys = [record_key(env, "out", dataset.metric) for env in envs]
    pairs = [(other.record.get(key), default.record.get(key)) for key in keys]
    leads = [metric.merit(own - base) for own, base in pairs if None not in (own, base)]  # type: ignore[operator]
    # Domains count alike, so the small ones decide how noisy the mean is.
    held_back = [dataset.counts[env] * default.result.hparams["holdout"] for env in envs]
    rows = len(envs) * statistics.harmonic_mean(held_back)
    noise = metric.unit.margin_at(default.validation) * math.sqrt(MARGINS_ROWS / max(rows, 1))
    is_ahead = metric.merit(other.validation - default.validation) > noises * noise
    return is_ahead and sum(lead > 0 for lead in leads) > len(leads) / 2


def _winner(candidates: Sequence[Chosen], spec: StudySpec, rule: str | None) -> Chosen:
    dataset = spec.datasets[candidates[0].result.run.dataset]
    default = next((chosen for chosen in candidates if chosen.result.run.draw == 0), None)
    if default and prefers_default(spec, default.result.run, default.result.hparams, rule):
        candidates = [c for c in candidates if c is default or clearly_beats(c, default, dataset)]
    merit = METRICS[dataset.metric].merit
    return max(candidates, key=lambda chosen: (merit(chosen.validation), chosen.result.run.draw))
