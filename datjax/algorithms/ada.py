"""Adversarial data augmentation (Volpi et al., 2018): grow the data by hard copies of it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms import erm
from datjax.algorithms.base import Batch, HParams, Metrics, Output, PyTree, Task, TrainState
from datjax.algorithms.network import forward, init_network, mean_risk
from datjax.algorithms.record import Algorithm, Refresh, start_state
from datjax.algorithms.requirements import require_numeric
from datjax.core.batches import leading
from datjax.core.loops import iterate
from datjax.errors import UserError
from datjax.support.settings import Choice, LogUniform, Uniform, hparam


class ADAParams(HParams):
    ada_gamma: float = hparam(1.0, Uniform(0.5, 1.5))
    ada_lr: float = hparam(1.0, LogUniform(-1, 0.5))
    ada_steps: int = hparam(10, Choice(10), static=True, low=1, high=100)  # T_adv
    ada_interval: int = hparam(100, LogUniform(0.5, 2.5), low=1)  # T_min
    ada_rounds: int = hparam(4, LogUniform(0.5, 2), static=True, low=1, high=10_000)  # k
    ada_pool_mib: float = hparam(1024.0, static=True)


class Pool(NamedTuple):
    """A ring of the newest copies, for each domain."""

    x: Array  # [domain, slot, ...]
    y: Array
    written: Array  # copies ever made of each domain
    rounds: Array  # each round copies the data once


def batches_that_fit(task: Task, hp: ADAParams) -> int:
    batch_bytes = 4 * task.num_domains * hp.batch_size * math.prod(task.input_shape)
    return int(hp.ada_pool_mib * 2**20 / batch_bytes)


def batches_per_round(task: Task, hp: ADAParams, examples: int) -> int:
    """Count the batches that copy the data once, or fill the pool if that is fewer."""
    return min(math.ceil(examples / (task.num_domains * hp.batch_size)), batches_that_fit(task, hp))


def init(task: Task, hp: ADAParams, key: Array) -> TrainState:
    ever = hp.ada_rounds * batches_per_round(task, hp, task.num_domains * max(task.domain_size, 1))
    slots = (task.num_domains, min(ever, batches_that_fit(task, hp)) * hp.batch_size)
    pool = Pool(
        x=jnp.zeros((*slots, *task.input_shape)),
        y=task.blank_targets(*slots),
        written=jnp.zeros((), jnp.int32),
        rounds=jnp.zeros((), jnp.int32),
    )
    return start_state(*init_network(task, key), pool)


def mix_in(pool: Pool, batch: Batch) -> Batch:
    """Draw a batch from the grown data, of which r / (r + 1) are copies after r rounds."""
    source_key, slot_key, key = jax.random.split(batch.key, 3)
    copied = jax.random.randint(source_key, batch.x.shape[:2], 0, pool.rounds + 1) > 0
    filled = jnp.minimum(pool.written, pool.y.shape[1])
    slots = jnp.arange(len(pool.y))[:, None], jax.random.randint(slot_key, copied.shape, 0, filled)
    x = jnp.where(leading(copied, batch.x), pool.x[slots], batch.x)
    y = jnp.where(leading(copied, batch.y), pool.y[slots], batch.y)
    return Batch(x, y, key)


def step(
    task: Task, hp: ADAParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    return erm.step(task, hp, state, mix_in(state.extra, batch))


def harden(task: Task, hp: ADAParams, state: TrainState, batch: Batch) -> Array:
    """Move the inputs to where the loss is higher and the features are nearly the same."""

    def run(x: Array) -> Output:
        return forward(task, state.params, state.stats, batch._replace(x=x))

    anchor = run(batch.x).features

    def objective(x: Array) -> Array:
        logits, features, _ = run(x)
        return mean_risk(logits, batch.y) - hp.ada_gamma * jnp.square(features - anchor).mean()

    return iterate(lambda x: x + hp.ada_lr * jax.grad(objective)(x), batch.x, hp.ada_steps)


def add_copies(
    task: Task, hp: ADAParams, state: TrainState, batch: Batch, call: Array
) -> TrainState:
    """Harden a batch of the data as they were before this round, and write it to the pool."""
    pool = state.extra
    rounds = jnp.where(call == 0, pool.rounds + 1, pool.rounds)
    before_round = pool._replace(written=pool.written - call * hp.batch_size, rounds=rounds - 1)
    batch = mix_in(before_round, batch)

    def written(ring: Array, new: Array) -> Array:
        slot = pool.written % ring.shape[1]
        return jax.lax.dynamic_update_slice_in_dim(ring, new.astype(ring.dtype), slot, axis=1)

    x, y = written(pool.x, harden(task, hp, state, batch)), written(pool.y, batch.y)
    return state.replace(extra=Pool(x, y, pool.written + hp.batch_size, rounds))


def round_steps(hp: ADAParams) -> list[int]:
    return [int(hp.ada_interval) * number for number in range(1, hp.ada_rounds + 1)]


def check(task: Task, hp: ADAParams) -> None:
    require_numeric(task, hp)
    if task.domains_per_step:
        raise UserError(
            "its pool of copies is filled for all domains at once. Unset domains_per_step."
        )
    if not batches_that_fit(task, hp):
        raise UserError("its pool of copies cannot hold one batch. Raise ada_pool_mib.")


ADA = Algorithm(
    ADAParams,
    step,
    init,
    refresh=Refresh(round_steps, batches_per_round, add_copies),
    check=check,
    pools=True,
    penalty_starts=lambda hp: [hp.ada_interval],
)
