"""The terms of Proposition 1 on each training domain, which `watch_penalties` records.

The rows pass through the network in batches. Each batch gives sums, and the square and the norm are
taken of the whole domain's mean, so the figures do not depend on the batch size.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from datjax.algorithms.base import HParams
from datjax.algorithms.network import loss_for
from datjax.algorithms.sampling import of_a_step
from datjax.core.batches import leading
from datjax.core.jacobians import jacobian_times
from datjax.core.losses import Targets
from datjax.objectives import input_gradients
from datjax.support.metrics import record_key
from datjax.training.compiled import call
from datjax.training.evaluation import Predictor, Scores, settings_for_prediction
from datjax.training.loader import Examples, Loader, receive
from datjax.training.step import Program, Weights, network_inputs


class Sums(NamedTuple):
    """Sums over examples, from which a domain's terms follow."""

    slope: Any  # of d/dw ℓ(w·f(x)) at w = 1
    gradient: Any  # of ∇_x ℓ, which is −L
    gradient_dot_x: Any
    squared_remainder: Any  # of ‖f(x) − J·x‖²
    squared_output: Any


def measure_penalties(
    program: Program,
    loader: Loader,
    hp: HParams,
    weights: Weights,
    rows_by_domain: Mapping[int, np.ndarray],
    pause: Callable[[], None],
) -> Scores:
    """Return each domain's terms, under their keys in a record. `pause` follows each batch."""
    # A training step has as many rows, so a backward pass of this size fits in memory.
    size = program.algorithm.eval_batch or hp.batch_size * of_a_step(program.task).num_domains
    predictor = Predictor.of(program, size)
    placement, table = predictor.placement, loader.table(predictor.placement)
    model = jax.device_put((settings_for_prediction(program, hp), weights), placement.sharding())
    entries: Scores = {}
    for domain, rows in rows_by_domain.items():
        starts = range(0, len(rows), size)
        batches = np.resize(rows, (len(starts), size))  # the last is filled up with the first rows
        total = Sums(*np.zeros(len(Sums._fields)))
        for start, sent in zip(starts, loader.send(batches, placement, axis=0), strict=True):
            count = np.int32(len(rows) - start)
            sums = jax.device_get(call(batch_sums, predictor, *model, table, sent, count))
            total = jax.tree.map(np.add, total, sums)
            pause()
        for name, value in _terms(total, len(rows)).items():
            entries[record_key(domain, "in", name)] = value if math.isfinite(value) else None
    return entries


def batch_sums(
    predictor: Predictor,
    hp: HParams | None,
    weights: Weights,
    table: Examples | None,
    sent: Any,
    count: Array,
) -> Sums:
    """Return the sums over a batch's first `count` examples, with the network in evaluation."""
    examples = receive(table, sent)
    x, y = network_inputs(examples, predictor.pixels), examples.y[None]
    is_counted = jnp.arange(len(x)) < count

    def f(rows: Array) -> Array:
        return predictor.predict(predictor.task, hp, *weights, rows)

    def total(values: Array) -> Array:
        return jnp.where(leading(is_counted, values), values, 0).sum(axis=0)

    with predictor.arithmetic.applied():
        outputs, loss = f(x), loss_for(y)
        gradients = input_gradients(f, x[None], y, weights=is_counted[None], loss=loss)[0]
        sums = Sums(
            slope=total(Targets(y, loss).slopes(outputs[None])[0]),
            gradient=total(gradients),
            gradient_dot_x=total(gradients * x).sum(),
            squared_remainder=total(jnp.square(outputs - jacobian_times(f, x, x))).sum(),
            squared_output=total(jnp.square(outputs)).sum(),
        )
    return predictor.placement.constrain(sums)


def _terms(sums: Sums, count: int) -> dict[str, float]:
    """Turn a domain's sums into the figures that `identities.Check` has under the same names."""
    squared_output = float(sums.squared_output) or math.nan
    return {
        "irm_penalty": float(sums.slope / count) ** 2,
        "dat_penalty": float(np.linalg.norm(np.ravel(sums.gradient))) / count,
        "l_dot_x": -float(sums.gradient_dot_x) / count,
        "remainder": math.sqrt(sums.squared_remainder / squared_output),
    }
