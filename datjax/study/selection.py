"""Model selection: which draw and which checkpoint stand for a method on a test domain."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from datjax.metrics import METRICS, record_key
from datjax.settings import fill
from datjax.study.records import Record, Result, StoredStudy
from datjax.study.spec import Dataset, Rule, Run
from datjax.training.settings import RunSettings

RULES = {
    "training-domain": "The best score on held-out parts of the training domains",
    "leave-one-out": "The best score on each training domain when it is held out too",
    "oracle": "The draw whose last checkpoint scores best on the test domain",
    "ood-validation": "The best score on a validation domain",
    "last": "The last checkpoint of the default draw: nothing is chosen",
}
# The rules that look only at a run's last checkpoint.
AT_THE_END = ("oracle", "last")


class Chosen(NamedTuple):
    result: Result
    record: Record
    validation: float  # what the rule chose by
    score: float | None  # on the test domains, if there are any and the metric is defined there


def mean_score(record: Record, envs: Iterable[int], split: str, metric: str) -> float | None:
    """The unweighted mean over the domains on which the metric is defined."""
    scores = [record.get(record_key(env, split, metric)) for env in envs]
    defined = [score for score in scores if score is not None and math.isfinite(score)]
    return statistics.fmean(defined) if defined else None


def validator(
    rule: Rule, dataset: Dataset, run: Run, pairs: Iterable[Result] = ()
) -> Callable[[Record], float | None]:
    """The score that `rule` chooses by, from one of `run`'s records. None is no candidate."""
    if rule == "last":
        return lambda record: 0.0
    if rule == "leave-one-out":
        left_out = _left_out_score(dataset, run, pairs)
        return lambda record: None if _is_too_early(record) else left_out(record)
    envs = {
        "training-domain": run.train_envs(dataset),
        "ood-validation": run.val_envs,
        "oracle": run.test_envs,
    }[rule]
    return lambda record: (
        None if _is_too_early(record) else mean_score(record, envs, "out", dataset.metric)
    )


def _is_too_early(record: Record) -> bool:
    """A run of one step has no other record."""
    settings = record.get("hparams", {})
    return record["step"] == 0 and settings.get("select_step0") is False and settings["steps"] > 1


def pair_runs(dataset: Dataset, run: Run) -> dict[int, Run]:
    """For each of `run`'s training domains, the run that holds it out as well."""
    return {
        env: run.model_copy(
            update={"kind": "pair", "test_envs": tuple(sorted((*run.test_envs, env)))}
        )
        for env in run.train_envs(dataset)
    }


def _left_out_score(
    dataset: Dataset, run: Run, pairs: Iterable[Result]
) -> Callable[[Record], float | None]:
    """Return the mean score on each training domain, of the pair run that held it out."""
    results = {pair.run: pair for pair in pairs}
    needed = {env: results.get(pair) for env, pair in pair_runs(dataset, run).items()}
    by_step = {
        env: {record["step"]: record for record in pair.records}
        for env, pair in needed.items()
        if pair
    }

    def score(record: Record) -> float | None:
        scores = []
        for env, pair in needed.items():
            alike = by_step[env].get(_as_far(record, pair.hparams), {}) if pair else {}
            if (own := mean_score(alike, [env], "in", dataset.metric)) is None:
                return None
            scores.append(own)
        return statistics.fmean(scores) if scores else None

    return score


def _as_far(record: Record, other: Record) -> int:
    """Return the step at which a run with the `other` settings has come as far as `record`.

    The default steps follow the size of the training domains, of which a pair run has one less.
    """
    step, steps = record["step"], record.get("hparams", {}).get("steps")
    if not steps or other.get("steps", steps) == steps:
        return step
    interval, last = fill(RunSettings, other).interval, other["steps"] - 1
    nearest = interval * round(step / steps * other["steps"] / interval)
    return last if step == steps - 1 else min(nearest, last)


def best_record(
    rule: Rule, dataset: Dataset, run: Run, records: Sequence[Record], pairs: Iterable[Result] = ()
) -> tuple[Record, float] | None:
    """And the score that `rule` chose it by. Ties go to the earliest step."""
    validate = validator(rule, dataset, run, pairs)
    scored = ((one, validate(one)) for one in (records[-1:] if rule in AT_THE_END else records))
    candidates = [(record, score) for record, score in scored if score is not None]
    merit = METRICS[dataset.metric].merit
    return max(candidates, key=lambda candidate: merit(candidate[1]), default=None)


def best_checkpoint(
    rule: Rule, dataset: Dataset, result: Result, pairs: Iterable[Result] = ()
) -> Chosen | None:
    """Of one finished run."""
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


def best_checkpoints(study: StoredStudy, rule: Rule | None = None) -> list[Chosen]:
    """Of each finished run, under `rule` or else each data set's own."""
    pairs = defaultdict(list)
    for result in study.results:
        if result.run.kind == "pair":
            pairs[_siblings(result.run)].append(result)
    found = (
        best_checkpoint(rule or dataset.rule, dataset, result, pairs[_siblings(result.run)])
        for result in study.results
        for dataset in [study.dataset(result)]
        if result.run.kind != "pair"
    )
    return [chosen for chosen in found if chosen]


def select(study: StoredStudy, rule: Rule | None = None) -> list[Chosen]:
    """One model for each data set, method, test domain and trial. Ties go to the highest draw."""
    candidates = defaultdict(list)
    for chosen in best_checkpoints(study, rule):
        run = chosen.result.run
        if run.draw == 0 or (rule or study.dataset(chosen.result).rule) != "last":
            candidates[search_of(run)].append(chosen)
    return [_winner(found, study.dataset(found[0].result)) for found in candidates.values()]


def search_of(run: Run) -> Run:
    """The same for all the draws that compete for one place."""
    return run.model_copy(update={"draw": 0})


def _siblings(run: Run) -> tuple[str, str, int, int]:
    return run.dataset, run.method, run.draw, run.trial


def _winner(candidates: Sequence[Chosen], dataset: Dataset) -> Chosen:
    merit = METRICS[dataset.metric].merit
    return max(candidates, key=lambda chosen: (merit(chosen.validation), chosen.result.run.draw))
