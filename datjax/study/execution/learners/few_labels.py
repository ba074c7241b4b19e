"""Adapting a model to a few labelled rows of its test domain, and scoring it on the others."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.splits import Split
from datjax.inference import adapting
from datjax.inference.adapting_recipe import Recipe
from datjax.inference.saved import SavedModel
from datjax.study.execution.learners.rehearsal import inputs_at_cut
from datjax.support.metrics import record_key
from datjax.training.loop import Job

ALL_ALIKE = "all of the domain's rows are of one group, so none would be left to score"


class Measured(NamedTuple):
    """What labelling some rows of one domain has gained on its other rows."""

    attempt: adapting.Attempt  # with the most labels
    job: Job  # which scores only those other rows of the domain
    outputs: np.ndarray | None = None  # of the attempt's model, unless it has declined
    curve: Sequence[tuple[int, float | None]] = ()  # each number of labels, from 0, and its score


def adapted_to_labels(
    model: SavedModel, job: Job, data: DomainData, env: int, recipe: Recipe, wanted: int
) -> Measured:
    """Adapt with up to `wanted` labels, and with fewer, and score each model on the same rows."""
    identities = [own for own in (data.groups, data.digests) if own is not None]
    labelled, scored = divide(job.splits[env].in_rows, wanted, identities)
    if not (len(labelled) and len(scored)):
        return Measured(adapting.Attempt(model, ALL_ALIKE), job)
    job = dataclasses.replace(job, splits={**job.splits, env: Split(scored, scored)})
    x, new_x = (inputs_at_cut(model, job, rows) for rows in (labelled, scored))
    y, unlabelled = job.loader.examples.y[labelled], new_x[adapting.sample(model, len(new_x))]
    # Nothing can be learnt from a row of a class that the model lacks.
    is_usable = y < len(model.spec.classes) if model.spec.classes else np.ones(len(y), bool)

    attempt, curve = adapting.Attempt(model), []
    for count in counts_to_try(len(labelled)):
        if len(used := np.flatnonzero(is_usable[:count])):
            rows = np.concatenate([x[used], unlabelled])
            weights = job.row_weights(labelled[used])
            attempt = adapting.adapt_to_labels(model, rows, y[used], recipe, weights)
        outputs = adapting.logits_from_cut(attempt.model, new_x)
        curve.append((count, job.scores([outputs], [env])[record_key(env, "in", job.metric)]))
    return Measured(attempt, job, outputs, curve)


def divide(
    rows: np.ndarray, wanted: int, identities: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to label, and the rows to score, which share no identity with those.

    Args:
        rows: A domain's rows, in random order.
        wanted: How many to label. They come from half of the groups, so the others are left whole.
        identities: Arrays with a value for each row of the data, such as its group, and a digest
            that its copies share. The first stands for the groups.
    """
    groups = identities[0][rows] if identities else rows
    _, firsts = np.unique(groups, return_index=True)
    offered = groups[np.sort(firsts)[: len(firsts) // 2]]
    labelled = rows[np.isin(groups, offered)][:wanted]
    is_related = np.isin(rows, labelled)
    for identity in identities:
        is_related |= np.isin(identity[rows], identity[labelled])
    return labelled, rows[~is_related]


def counts_to_try(most: int) -> list[int]:
    """Return the numbers of labels to try: 0, 3, 10, 30, 100, … up to `most`, and then that."""
    ladder = (step * 10**power for power in itertools.count() for step in (3, 10))
    return [0, *itertools.takewhile(lambda count: count < most, ladder), most]
