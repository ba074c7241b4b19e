"""The rules that choose a draw and a checkpoint. All that differs between them is in `RULES`."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

from datjax.support.metrics import record_key
from datjax.support.settings import fill
from datjax.training.settings import RunSettings

if TYPE_CHECKING:
    from datjax.study.store.records import Record, Result
    from datjax.study.store.spec import Dataset, Run

    # From one of a run's records to the score that chooses. None is no candidate.
    Score = Callable[[Record], float | None]


class Rule(NamedTuple):
    """A way of choosing. `score` takes the data set, the run and any results of its pair runs."""

    about: str
    caption: str  # completes "models …" above a table of scores
    score: Callable[[Dataset, Run, Iterable[Result]], Score]
    reads: Literal["training", "validation", "test", "nothing"]  # the domains that it chooses on
    needs: str = ""  # in words, if a run's domains may not suffice
    at_the_end: bool = False  # only a run's last checkpoint is a candidate
    uses_pairs: bool = False  # each run needs those that hold out one of its training domains too
    for_final_model: str | None = None  # the rule that takes its place where nothing is tested
    caveat: str | None = None
    in_domain: bool = False  # it sees no new domain, so a small lead may not carry over to one
    # What it chooses on where a validation domain leaves the other domains unsplit
    when_unsplit: str | None = None

    @property
    def chooses(self) -> bool:
        """Whether the rule compares anything. If not, only the default draw counts."""
        return self.reads != "nothing"

    @property
    def needs_holdout(self) -> bool:
        """Whether it reads the `out` rows of a domain that is split."""
        return self.reads in ("training", "test") and not self.uses_pairs

    def can_choose(self, training: int, validation: int, test: int) -> bool:
        """Return whether a run with so many domains in each role has what it needs."""
        if self.uses_pairs:
            return training > 1 and test > 0
        return {"validation": validation, "test": test}.get(self.reads, training) > 0


def mean_score(record: Record, envs: Iterable[int], split: str, metric: str) -> float | None:
    """Return the unweighted mean over those domains on which the metric is defined."""
    scores = [record.get(record_key(env, split, metric)) for env in envs]
    defined = [score for score in scores if score is not None and math.isfinite(score)]
    return statistics.fmean(defined) if defined else None


def _on_training_domains(dataset: Dataset, run: Run, pairs: Iterable[Result]) -> Score:
    envs = run.train_envs(dataset)
    return lambda record: mean_score(record, envs, "out", dataset.metric)


def _on_validation_domains(dataset: Dataset, run: Run, pairs: Iterable[Result]) -> Score:
    return lambda record: mean_score(record, run.val_envs, "out", dataset.metric)


def _on_test_domains(dataset: Dataset, run: Run, pairs: Iterable[Result]) -> Score:
    return lambda record: mean_score(record, run.test_envs, "out", dataset.metric)


def _all_alike(dataset: Dataset, run: Run, pairs: Iterable[Result]) -> Score:
    return lambda record: 0.0


def _on_each_left_out(dataset: Dataset, run: Run, pairs: Iterable[Result]) -> Score:
    """Score each training domain by the pair run that held it out, and take the mean."""
    results = {pair.run: pair for pair in pairs}
    needed = {env: results.get(pair) for env, pair in run.pair_runs(dataset).items()}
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


RULES = {
    "training-domain": Rule(
        about="The best score on held-out parts of the training domains",
        caption="chosen on the training domains",
        score=_on_training_domains,
        reads="training",
        in_domain=True,
        when_unsplit="examples that the model was trained on",
    ),
    "leave-one-out": Rule(
        about="The best score on each training domain when it is held out too",
        caption="chosen by leave-one-out",
        score=_on_each_left_out,
        reads="training",
        needs="a test and two training domains",
        uses_pairs=True,
        for_final_model="training-domain",
    ),
    "oracle": Rule(
        about="The draw whose last checkpoint scores best on the test domain",
        caption="chosen on the test domain (oracle)",
        score=_on_test_domains,
        reads="test",
        needs="a test domain",
        at_the_end=True,
        for_final_model="last",
        caveat="The oracle chooses on the test domain, so its scores are optimistic.",
        when_unsplit="the very examples that it reports",
    ),
    "ood-validation": Rule(
        about="The best score on a validation domain",
        caption="chosen on a validation domain",
        score=_on_validation_domains,
        reads="validation",
        needs="a validation domain, which {data} lacks",
    ),
    "last": Rule(
        about="The last checkpoint of the default draw: nothing is chosen",
        caption="from the last checkpoint",
        score=_all_alike,
        reads="nothing",
        at_the_end=True,
    ),
}


def default_rule(has_validation_domain: bool) -> str:
    """Return the name of the rule of a study that names none."""
    return "ood-validation" if has_validation_domain else "training-domain"
