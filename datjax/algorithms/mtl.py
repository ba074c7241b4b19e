"""Marginal transfer learning (Blanchard et al., 2021): also read the domain's mean features."""

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import (
    classify,
    domain_risks,
    encode,
    feature_count,
    featurize,
    init_head,
    init_network,
)
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm, start_state
from datjax.support.settings import Choice, hparam


class MTLParams(HParams):
    mtl_ema: float = hparam(0.99, Choice(0.5, 0.9, 0.99, 1.0), high=1)  # the new batch's weight


def init(task: Task, hp: MTLParams, key: Array) -> TrainState:
    network_key, head_key = jax.random.split(key)
    params, stats = init_network(task, network_key)
    width = feature_count(params)
    params["classifier"] = init_head(head_key, 2 * width, task.num_classes)
    return start_state(params, stats, jnp.zeros((task.num_domains, width)))


def classify_beside(params: PyTree, features: Array, embedding: Array) -> Array:
    repeated = jnp.broadcast_to(embedding[..., None, :], features.shape)
    return classify(params["classifier"], jnp.concatenate([features, repeated], axis=-1))


def step(
    task: Task, hp: MTLParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        features, stats = featurize(task, params, state.stats, batch, separately=True)
        embeddings = hp.mtl_ema * features.mean(axis=1) + (1 - hp.mtl_ema) * state.extra
        logits = classify_beside(params, features, embeddings)
        return domain_risks(logits, batch.y).sum(), (stats, {}, embeddings)

    return descend(hp, state, loss)


def predict(task: Task, hp: MTLParams, params: PyTree, stats: PyTree, x: Array) -> Array:
    features, _ = encode(task, params, stats, x)
    return classify_beside(params, features, features.mean(axis=0))


MTL = Algorithm(MTLParams, step, init, predict=predict, eval_batch=64, by_domain=True)
