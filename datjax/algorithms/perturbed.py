"""Training against a perturbation that persists between steps, whatever its shape."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_network, loss_for
from datjax.algorithms.optimiser import apply_gradient
from datjax.algorithms.record import Algorithm, init_state
from datjax.algorithms.requirements import require_numeric
from datjax.core import orders
from datjax.core.batches import Model
from datjax.core.loops import in_turn, member
from datjax.errors import UserError
from datjax.models.layers import per_channel
from datjax.objectives import dat_loss
from datjax.perturbations import Bounds, Norm, ascent_step, init_deltas
from datjax.support.settings import Choice, LogUniform, hparam


class ClipParams(HParams):
    clip: bool = hparam(True, static=True)  # keep the perturbed input in its legal range

    def bounds(self, task: Task) -> Bounds | None:
        if not self.clip or task.bounds is None:
            return None
        return jnp.asarray(task.bounds[0]), jnp.asarray(task.bounds[1])


class BallParams(ClipParams):
    """The settings of an additive δ. ε and α are in the units of the network's own input."""

    eps: float = hparam(1.0, LogUniform(-1, 2))
    alpha: float = hparam(0.1, LogUniform(-2, 1))
    norm: Norm = hparam("l2", static=True)


class AscentParams(ClipParams):
    loss_clamp: float | None = hparam(None)  # an example's largest loss, in the ascent only
    order: orders.Order = hparam("joint", static=True)


class DATParams(AscentParams, BallParams):
    pass


class PixelParams(AscentParams):
    """The settings of MAT and LDAT, whose ε and α are in pixel units: black is 0 and white 1."""

    at_eps: float = hparam(1.0, Choice(0.1))
    at_alpha: float = hparam(0.1, LogUniform(-2, 1))
    loss_clamp: float | None = hparam(2.0)


def pixel_units(task: Task, like: Array) -> tuple[Array, Array]:
    """Return black, and the span to white, in the network's units and the rank of `like`."""
    low, high = (per_channel(jnp.asarray(end), like) for end in task.bounds or ((0.0,), (1.0,)))
    return low, high - low


def random_deltas(task: Task, key: Array, count: int, eps: float, norm: Norm = "l2") -> Array:
    """Draw `count` additive δs from the ball. A table's are 0 except on its numeric columns."""
    if task.numeric is None:
        return init_deltas(key, (count, *task.delta_shape), eps, norm)
    deltas = init_deltas(key, (count, task.numeric), eps, norm)
    return jnp.pad(deltas, ((0, 0), (0, task.input_shape[0] - task.numeric)))


def move_in_ball(hp: BallParams, deltas: PyTree, gradient: PyTree, batch_dims: int = 1) -> PyTree:
    return ascent_step(
        deltas, gradient, eps=hp.eps, alpha=hp.alpha, norm=hp.norm, batch_dims=batch_dims
    )


def shifted_loss(
    shift: Callable[[Task, Any, PyTree, Array], Array],
) -> Callable[[Task, Any], Callable[..., Any]]:
    """Return DAT's loss for a δ that moves the inputs by `shift(task, hp, deltas, x)`."""

    def loss(
        task: Task, hp: Any, f: Model, x: Array, y: Array, deltas: PyTree, **options: Any
    ) -> Any:
        return dat_loss(f, x + shift(task, hp, deltas, x), y, jnp.zeros_like(x[:, 0]), **options)

    return lambda task, hp: functools.partial(loss, task, hp)


class Perturbation(NamedTuple):
    """A form of δ: how it starts, how it enters the loss, and how it moves.

    δ is kept in `state.extra`. The sequential order needs it as `[domain, ...]`.
    """

    start: Callable[[Task, Any, Array], PyTree]
    # (task, hp) -> a loss that is called as `objectives.dat_loss` is
    loss: Callable[[Task, Any], Callable[..., Any]]
    # (hp, deltas, gradient) -> deltas
    move: Callable[[Any, PyTree, PyTree], PyTree] = move_in_ball

    def init(self, task: Task, hp: AscentParams, key: Array) -> TrainState:
        network_key, delta_key = jax.random.split(key)
        return init_state(task, hp, network_key).replace(extra=self.start(task, hp, delta_key))

    def step(
        self, task: Task, hp: AscentParams, state: TrainState, batch: Batch, draws: PyTree
    ) -> tuple[TrainState, Metrics]:
        take = sequential if hp.order == "sequential" else at_once
        return take(self, task, hp, state, batch)

    def algorithm(self, hparams: type[AscentParams], **rest: Any) -> Algorithm:
        usual = Algorithm(hparams, self.step, self.init, check=check_order, by_domain=True)
        return usual._replace(**rest)


def at_once(
    shape: Perturbation, task: Task, hp: AscentParams, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """Take one ascent and one descent, on all the domains of `batch`."""

    def loss(params: PyTree, deltas: PyTree, clamp: ArrayLike | None) -> tuple[Array, PyTree]:
        f = bind_network(task, params, state.stats, batch.key)
        options = {"clip": hp.bounds(task), "clamp": clamp, "loss": loss_for(batch.y)}
        return shape.loss(task, hp)(f, batch.x, batch.y, deltas, has_aux=True, **options)

    def move(gradient: PyTree) -> tuple[PyTree, None]:
        return shape.move(hp, state.extra, gradient), None

    if hp.order == "simultaneous":
        outcome = orders.simultaneous(loss, move, state.params, state.extra)
    else:
        outcome = orders.joint(loss, move, state.params, state.extra, hp.loss_clamp)
    after = apply_gradient(hp, state, outcome.gradient, stats=outcome.aux)
    return after.replace(extra=outcome.deltas), {"loss": outcome.value}


def sequential(
    shape: Perturbation, task: Task, hp: AscentParams, state: TrainState, batch: Batch
) -> tuple[TrainState, Metrics]:
    """Take an ascent and a descent for each domain in turn, as the paper's Algorithm 1 does."""

    def one_domain(inner: TrainState, index: int) -> tuple[TrainState, PyTree]:
        own = jax.tree.map(lambda leaf: leaf[index][None], state.extra)
        inner, metrics = at_once(shape, task, hp, inner.replace(extra=own), batch.domain(index))
        return inner.replace(extra=()), (member(inner.extra, 0), metrics["loss"])

    after, (deltas, losses) = in_turn(one_domain, state.replace(extra=()), len(batch.x))
    return after.replace(extra=deltas), {"loss": losses.mean()}


def check_order(task: Task, hp: AscentParams) -> str | None:
    """Refuse settings with which an order cannot work, or return a warning about them."""
    require_numeric(task, hp)
    if hp.order == "simultaneous" and hp.loss_clamp is not None:
        raise UserError(
            "the simultaneous order has one backward pass, so it cannot clamp the loss for the "
            "ascent alone. Set loss_clamp=none or order=joint."
        )
    if hp.order == "sequential" and task.live_batch_norm:
        return (
            "the sequential order shows live batch norm one domain at a time, which cancels much "
            "of a δ that all its examples share. Prefer order=joint or batch_norm=frozen."
        )
    return None
