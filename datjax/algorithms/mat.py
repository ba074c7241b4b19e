"""Multi-perturbation DAT (Wang et al., 2022): each example mixes several of its domain's δ."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, Metrics, PyTree, Task, TrainState
from datjax.algorithms.perturbed import (
    Perturbation,
    PixelParams,
    pixel_units,
    random_deltas,
    shifted_loss,
)
from datjax.perturbations import ascent_step, project
from datjax.support.settings import LogUniform, Uniform, hparam


class MATParams(PixelParams):
    at_delta_num: int = hparam(8, Uniform(4, 8), static=True, low=1)
    kat_alpha_step: float = hparam(1.0, LogUniform(-2, 1))  # the step size of the scores


class Mixture(NamedTuple):
    deltas: Array  # [domain, k, ...]; only these persist
    scores: Array  # [domain, example, k], whose softmax is an example's share of each δ


def start(task: Task, hp: MATParams, key: Array) -> Array:
    deltas = random_deltas(task, key, task.num_domains * hp.at_delta_num, hp.at_eps)
    shared = (1,) * (len(task.input_shape) - len(task.delta_shape))
    return deltas.reshape(task.num_domains, hp.at_delta_num, *shared, *task.delta_shape)


def draw(task: Task, hp: MATParams, key: Array) -> Array:
    scores = jax.random.normal(key, (task.num_domains, hp.batch_size, hp.at_delta_num))
    # For a GPU, XLA would else spend most of its time on fusing the generator into the softmax.
    return jax.lax.optimization_barrier(scores)


def shift(task: Task, hp: MATParams, mixture: Mixture, x: Array) -> Array:
    _, span = pixel_units(task, x)
    return span * jnp.einsum("eik,ek...->ei...", jax.nn.softmax(mixture.scores), mixture.deltas)


def move(hp: MATParams, mixture: Mixture, gradient: Mixture) -> Mixture:
    # A domain's δs share one step of length α, and then each returns to its own ball.
    deltas = ascent_step(mixture.deltas, gradient.deltas, eps=jnp.inf, alpha=hp.at_alpha)
    # The scores climb their own domain's risk, not the mean over domains.
    scores = mixture.scores + hp.kat_alpha_step * len(deltas) * gradient.scores
    return Mixture(project(deltas, hp.at_eps, batch_dims=2), scores)


MIXED = Perturbation(start, shifted_loss(shift), move)


def step(
    task: Task, hp: MATParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    state = state.replace(extra=Mixture(state.extra, draws))
    state, metrics = MIXED.step(task, hp, state, batch, ())
    return state.replace(extra=state.extra.deltas), metrics


MAT = MIXED.algorithm(MATParams, step=step, draw=draw)
