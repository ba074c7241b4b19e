"""Adaptive risk minimisation (Zhang et al., 2021): the batch's context is one more channel."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_risk, init_network, run_module
from datjax.algorithms.optimiser import descend
from datjax.algorithms.record import Algorithm, predict_logits, start_state
from datjax.algorithms.requirements import require_images
from datjax.core.losses import over_domains
from datjax.models.layers import BatchNorm, Conv, cast, widen
from datjax.support.settings import hparam


class ARMParams(HParams):
    batch_size: int = hparam(8, static=True, low=1)  # also the examples that share a context
    context_width: int = hparam(64, static=True, low=1)


class ContextNet(nn.Module):
    width: int
    dtype: DTypeLike | None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = cast(x, self.dtype)
        for index in range(2):
            x = Conv(self.width, 5, name=f"conv{index}")(x)
            x = nn.relu(BatchNorm(name=f"norm{index}")(x, train))
        return widen(Conv(1, 5, name="conv2")(x))


def context_net(task: Task, hp: ARMParams) -> ContextNet:
    return ContextNet(hp.context_width, getattr(task.featurizer, "dtype", None))


def init(task: Task, hp: ARMParams, key: Array) -> TrainState:
    network_key, context_key = jax.random.split(key)
    *size, channels = task.input_shape
    wider = dataclasses.replace(task, input_shape=(*size, channels + 1))
    params, stats = init_network(wider, network_key)
    context = context_net(task, hp).init(context_key, jnp.zeros((1, *task.input_shape)), False)
    return start_state(
        params | {"context": context["params"]}, stats | {"context": context["batch_stats"]}
    )


def with_context(x: Array, contexts: Array) -> Array:
    """Append the mean of a group's contexts to each of its images `[group, example, ...]`."""
    shared = jnp.broadcast_to(contexts.mean(axis=1, keepdims=True), contexts.shape)
    return jnp.concatenate([x, shared], axis=-1)


def step(
    task: Task, hp: ARMParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    def loss(params: PyTree) -> Loss:
        def contexts_of(rows: Array) -> tuple[Array, PyTree]:
            module = context_net(task, hp)
            return run_module(module, "context", params, state.stats, rows, batch.key)

        contexts, stats = over_domains(contexts_of, batch.x, has_aux=True)
        x = with_context(batch.x, contexts)
        value, stats = bind_risk(task, stats, batch._replace(x=x))(params)
        return value, (stats, {})

    return descend(hp, state, loss)


def predict(task: Task, hp: ARMParams, params: PyTree, stats: PyTree, x: Array) -> Array:
    """Return logits, with a context for each `batch_size` rows, or else one for all the rows."""
    group = len(x) if len(x) % hp.batch_size else hp.batch_size
    contexts, _ = run_module(context_net(task, hp), "context", params, stats, x, key=None)
    x, contexts = (rows.reshape(-1, group, *rows.shape[1:]) for rows in (x, contexts))
    groups = with_context(x, contexts)
    return predict_logits(task, hp, params, stats, groups.reshape(-1, *groups.shape[2:]))


def check(task: Task, hp: ARMParams) -> None:
    require_images(task, why="a convolutional network computes its context")


ARM = Algorithm(ARMParams, step, init, predict=predict, eval_batch=64, check=check)
