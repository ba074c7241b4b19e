"""The `Algorithm` record, and what its optional functions do by default."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_network, init_network
from datjax.algorithms.optimiser import adam_init
from datjax.algorithms.sampling import of_a_step, on_sample
from datjax.core.loops import member


def start_state(params: PyTree, stats: PyTree, extra: PyTree = ()) -> TrainState:
    """Return the state at step 0, with fresh moments of Adam for all of `params`.

    Args:
        params: The parameters of `init_state`, with any further networks under names of their own.
        stats: Batch-norm statistics, under the same names.
        extra: What else the algorithm carries from step to step.
    """
    return TrainState(jnp.zeros((), jnp.int32), params, stats, adam_init(params), extra)


def init_state(task: Task, hp: Any, key: Array) -> TrainState:
    """Return a fresh featurizer and classifier, and no `extra`: the default `Algorithm.init`."""
    return start_state(*init_network(task, key))


def predict_logits(task: Task, hp: Any, params: PyTree, stats: PyTree, x: Array) -> Array:
    return bind_network(task, params, stats, None)(x)[0]


def member_logits(task: Task, hp: Any, params: PyTree, stats: PyTree, x: Array) -> Array:
    """Return the logits of networks whose weights are stacked, as `[member, example, class]`."""
    count = len(params["classifier"]["bias"])
    members = ((member(params, index), member(stats, index)) for index in range(count))
    return jnp.stack([predict_logits(task, hp, *weights, x) for weights in members])


# Named, unlike lambdas, so that an algorithm can be pickled.
def no_draws(task: Task, hp: Any, key: Array) -> PyTree:
    return ()


def no_objection(task: Task, hp: Any) -> str | None:
    return None


def no_starts(hp: Any) -> Sequence[int]:
    return ()


class Refresh(NamedTuple):
    """Work between steps that is too rare and too large to be part of one, so is compiled apart."""

    after: Callable[[Any], Sequence[int]]  # hp -> the numbers of steps after which it runs
    batches: Callable[[Task, Any, int], int]  # (task, hp, training examples) -> calls each time
    # (task, hp, state, batch, call) -> state, where `call` counts from 0 each time
    update: Callable[..., TrainState]


class Algorithm(NamedTuple):
    """A record of pure functions, like an Optax optimiser. Only the first two are required.

    Below, `hp` is an instance of `hparams`. `_replace` gives a copy with other fields.

    Attributes:
        hparams: `HParams`, or the subclass of it that declares the algorithm's settings.
        step: `(task, hp, state, batch, draws) -> (state, metrics)`. The state keeps its shapes and
            dtypes. The metrics are a dictionary of scalars that includes `loss`.
        init: `(task, hp, key) -> TrainState`.
        draw: `(task, hp, key) -> draws`: the step's randomness, apart so that a test can pass
            its own.
        predict: `(task, hp, params, stats, x) -> logits`, from `[example, ...]` in evaluation.
        eval_batch: The size of an evaluation's batches, each of one domain. Set it where a
            prediction depends on its batch.
        refresh: Rare work between steps, as `ada` has. Its form is internal.
        check: `(task, hp)`, before training: raises `datjax.UserError` where the algorithm cannot
            work, or returns a warning as text.
        deltas: `(task, hp, extra) ->` each domain's additive δ as `[domain, *task.delta_shape]`,
            which is saved with the model.
        penalty_starts: `hp ->` the steps at which its penalties start. Successive halving cuts no
            draw before one of them that falls within the run.
        name: Its label in a study, where it is passed as an object.
        by_domain: True if each array of `extra` has a first axis of domains, and False if all are
            shared; or a tuple of those for a tuple. Any `extra` needs it for sampling domains.
        pools: Whether it never tells domains apart, and so can train with `balance=rows`.
    """

    hparams: type[HParams]
    step: Callable[..., tuple[TrainState, Metrics]]
    init: Callable[[Task, Any, Array], TrainState] = init_state
    draw: Callable[[Task, Any, Array], PyTree] = no_draws
    predict: Callable[..., Array] = predict_logits
    eval_batch: int | None = None
    refresh: Refresh | None = None
    check: Callable[[Task, Any], str | None] = no_objection
    deltas: Callable[[Task, Any, PyTree], Array] | None = None
    penalty_starts: Callable[[Any], Sequence[int]] = no_starts
    name: str | None = None
    by_domain: PyTree = None
    pools: bool = False


def check_deltas(algorithm: Algorithm, task: Task, hp: HParams, extra: PyTree) -> None:
    """Refuse an algorithm whose `deltas` are not one additive δ for each training domain."""
    deltas = algorithm.deltas and algorithm.deltas(task, hp, extra)
    if deltas is None:
        return
    shapes = [(task.num_domains, *shape) for shape in (task.delta_shape, task.input_shape)]
    if getattr(deltas, "shape", None) not in shapes:
        raise ValueError(
            f"deltas must return one array with each domain's δ, of the shape {shapes[0]}, but it "
            f"returned {jax.tree.map(jnp.shape, deltas)}"
        )


def take_step(
    algorithm: Algorithm,
    task: Task,
    hp: HParams,
    state: TrainState,
    batch: Batch,
    draws: PyTree,
    domains: Array | None = None,
) -> tuple[TrainState, Metrics]:
    """Take an algorithm's step, and count it. `domains` are the batch's, if they were sampled."""

    def step(state: TrainState) -> tuple[TrainState, Metrics]:
        return algorithm.step(of_a_step(task), hp, state, batch, draws)

    state, metrics = (
        step(state) if domains is None else on_sample(step, algorithm.by_domain, state, domains)
    )
    return state.replace(step=state.step + 1), metrics
