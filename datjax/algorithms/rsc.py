"""Representation self-challenging (Huang et al., 2020): mute the most telling features."""

import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import classify, featurize, mean_risk
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import require_classes
from datjax.objectives import cross_entropy
from datjax.support.settings import Uniform, hparam


class RSCParams(HParams):
    rsc_f_drop_factor: float = hparam(1 / 3, Uniform(0, 0.5), high=1)  # share of the features
    rsc_b_drop_factor: float = hparam(1 / 3, Uniform(0, 0.5), high=1)  # share of the examples


def kept_features(hp: RSCParams, head: PyTree, features: Array, y: Array) -> Array:
    """Tell which features stay: the weak ones, and all of the examples that muting hurts least."""

    def true_probability(features: Array) -> Array:
        return jnp.exp(-cross_entropy(classify(head, features), y))

    slopes = head["kernel"].T  # of each class's logit in the features, as the head is linear
    weak = (slopes < jnp.quantile(slopes, 1 - hp.rsc_f_drop_factor, axis=1, keepdims=True))[y]
    fall = true_probability(features) - true_probability(jnp.where(weak, features, 0))
    spared = fall < jnp.quantile(fall, 1 - hp.rsc_b_drop_factor)
    return weak | spared[..., None]


def step(
    task: Task, hp: RSCParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        head = params["classifier"]
        features, stats = featurize(task, params, state.stats, batch)
        muted = jnp.where(kept_features(hp, head, features, batch.y), features, 0)
        return mean_risk(classify(head, muted), batch.y), (stats, {})

    return descend(hp, state, loss)


def check(task: Task, hp: RSCParams) -> None:
    require_classes(task, why="it mutes the features that speak for the true class")


RSC = Algorithm(RSCParams, step, check=check, pools=True)
