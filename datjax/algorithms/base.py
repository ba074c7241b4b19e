"""The `Algorithm` record, and the pieces that most algorithms are made of."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import struct
from jax import Array
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from datjax.errors import UserError
from datjax.models.layers import Dense, per_channel
from datjax.objectives import erm_loss, over_domains
from datjax.settings import LogUniform, hparam

PyTree = Any
Metrics = dict[str, Array]
# The value, and beside it (stats, metrics), or (stats, metrics, extra) where `extra` changes too
Loss = tuple[Array, tuple[PyTree, Metrics] | tuple[PyTree, Metrics, PyTree]]


class HParams(struct.PyTreeNode):
    """The settings of every algorithm. Subclass it to add an algorithm's own."""

    lr: float = hparam(1e-3, LogUniform(-4.5, -2.5))
    weight_decay: float = hparam(0.0)
    batch_size: int = hparam(64, LogUniform(3, 9, base=2), static=True, low=1)  # per domain


@dataclass(frozen=True)
class Task:
    """What is fixed when a step is compiled."""

    featurizer: nn.Module
    input_shape: tuple[int, ...]
    num_classes: int
    num_domains: int  # those trained on
    domain_size: int = 0  # examples in the largest domain
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # of an input, per channel
    live_batch_norm: bool = False
    numeric: int | None = None  # of a table, only the first so many inputs may be perturbed


class TrainState(struct.PyTreeNode):
    step: Array  # updates made so far; the engine counts them
    params: PyTree  # {"featurizer": ..., "classifier": ...}, and any further networks
    stats: PyTree  # batch-norm statistics, under the same names
    opt_state: PyTree
    extra: PyTree = ()  # the algorithm's own, such as DAT's deltas


class Batch(NamedTuple):
    x: Array  # [domain, example, ...]
    y: Array  # [domain, example]
    key: Array  # for dropout

    def domain(self, index: int | Array) -> "Batch":
        """One domain's examples, as a batch of one domain."""
        return Batch(self.x[index][None], self.y[index][None], jax.random.fold_in(self.key, index))


class Output(NamedTuple):
    logits: Array  # [domain, example, class]
    features: Array  # [domain, example, feature]
    stats: PyTree


# The network: a featurizer, then a linear classifier


def init_head(key: Array, features: int, classes: int) -> PyTree:
    return Dense(classes).init(key, jnp.zeros((1, features)))["params"]


def classify(head: PyTree, features: Array) -> Array:
    logits = jnp.matmul(features, head["kernel"])
    return logits + per_channel(head["bias"], logits)


def feature_count(params: PyTree) -> int:
    return params["classifier"]["kernel"].shape[0]


def init_network(task: Task, key: Array) -> tuple[PyTree, PyTree]:
    """Fresh parameters and statistics."""
    body_key, head_key = jax.random.split(key)
    x = jnp.zeros((1, *task.input_shape))
    features, variables = task.featurizer.init_with_output(body_key, x, train=False)
    head = init_head(head_key, features.shape[-1], task.num_classes)
    params = {"featurizer": variables.get("params", {}), "classifier": head}
    return params, {"featurizer": variables.get("batch_stats", {})}


def run_module(
    module: nn.Module, name: str, params: PyTree, stats: PyTree, rows: Array, key: Array | None
) -> tuple[Array, PyTree]:
    """The output of the network stored under `name`, and new statistics. No key is evaluation."""
    variables = {"params": params[name], "batch_stats": stats[name]}
    rngs = None if key is None else {"dropout": key}
    output, changed = module.apply(
        variables, rows, train=key is not None, rngs=rngs, mutable=["batch_stats"]
    )
    return output, {**stats, name: changed["batch_stats"]}


def encode(
    task: Task, params: PyTree, stats: PyTree, rows: Array, key: Array | None = None
) -> tuple[Array, PyTree]:
    """Features of `[n, ...]` inputs, and new statistics."""
    if task.numeric is not None:
        # No gradient reaches a category or a flag, so no ascent moves one.
        rows = jnp.where(jnp.arange(rows.shape[-1])[None] < task.numeric, rows, stop_gradient(rows))
    return run_module(task.featurizer, "featurizer", params, stats, rows, key)


def network(
    task: Task, params: PyTree, stats: PyTree, key: Array | None
) -> Callable[[Array], tuple[Array, PyTree]]:
    """The `f` of `datjax.objectives`, with the new statistics as its `aux`."""

    def f(rows: Array) -> tuple[Array, PyTree]:
        features, new_stats = encode(task, params, stats, rows, key)
        return classify(params["classifier"], features), new_stats

    return f


def featurize(
    task: Task, params: PyTree, stats: PyTree, batch: Batch, separately: bool = False
) -> tuple[Array, PyTree]:
    """`forward` without the classifier."""
    if not (separately and task.live_batch_norm):
        return over_domains(
            lambda rows: encode(task, params, stats, rows, batch.key), batch.x, True
        )
    parts = []
    for index in range(len(batch.x)):
        features, stats = featurize(task, params, stats, batch.domain(index))
        parts.append(features)
    return jnp.concatenate(parts), stats


def forward(
    task: Task, params: PyTree, stats: PyTree, batch: Batch, separately: bool = False
) -> Output:
    """The network in training. With `separately`, live batch norm sees one domain at a time."""
    features, stats = featurize(task, params, stats, batch, separately)
    return Output(classify(params["classifier"], features), features, stats)


def bind_risk(task: Task, stats: PyTree, batch: Batch) -> Callable[[PyTree], tuple[Array, PyTree]]:
    """params -> the mean risk on `batch`, and new statistics."""
    return lambda params: erm_loss(
        network(task, params, stats, batch.key), batch.x, batch.y, has_aux=True
    )


# The optimiser


def adam_init(params: PyTree) -> PyTree:
    return optax.scale_by_adam().init(params)


def adam_step(
    params: PyTree,
    gradient: PyTree,
    opt_state: PyTree,
    lr: ArrayLike,
    weight_decay: ArrayLike,
    betas: tuple[Any, Any] = (0.9, 0.999),
) -> tuple[PyTree, PyTree]:
    """PyTorch's Adam: the decay joins the gradient before the moments, unlike in AdamW."""
    gradient = optax.tree.add_scale(gradient, weight_decay, params)
    direction, opt_state = optax.scale_by_adam(*betas).update(gradient, opt_state)
    return optax.tree.add_scale(params, jnp.negative(lr), direction), opt_state


def apply_gradient(hp: HParams, state: TrainState, gradient: PyTree, stats: PyTree) -> TrainState:
    params, opt_state = adam_step(state.params, gradient, state.opt_state, hp.lr, hp.weight_decay)
    return state.replace(params=params, stats=stats, opt_state=opt_state)


def descend(
    hp: HParams, state: TrainState, loss: Callable[[PyTree], Loss]
) -> tuple[TrainState, Metrics]:
    """One Adam step on `loss(params) -> (value, (stats, metrics))`.

    A third entry after the metrics becomes the state's `extra`.
    """
    (value, (stats, metrics, *extra)), gradient = jax.value_and_grad(loss, has_aux=True)(
        state.params
    )
    state = state.replace(extra=extra[0]) if extra else state
    return apply_gradient(hp, state, gradient, stats), {"loss": value, **metrics}


def restart_adam(state: TrainState, at: ArrayLike) -> TrainState:
    """Fresh moments before the update of step `at`, where the loss changes its scale."""
    fresh = adam_init(state.params)
    return state.replace(opt_state=optax.tree.where(state.step == at, fresh, state.opt_state))


# The record


def start_state(params: PyTree, stats: PyTree, extra: PyTree = ()) -> TrainState:
    return TrainState(jnp.zeros((), jnp.int32), params, stats, adam_init(params), extra)


def init_state(task: Task, hp: Any, key: Array) -> TrainState:
    return start_state(*init_network(task, key))


def predict_logits(task: Task, hp: Any, params: PyTree, stats: PyTree, x: Array) -> Array:
    return network(task, params, stats, None)(x)[0]


def require(task: Task, hp: HParams, *, domains: int = 1, examples: int = 1, why: str) -> None:
    """Refuses fewer training domains, or fewer examples of each in a batch, than are needed."""
    if task.num_domains < domains:
        raise UserError(f"it needs at least {domains} training domains, because {why}.")
    if hp.batch_size < examples:
        raise UserError(f"it needs a batch_size of at least {examples}, because {why}.")


def needs(*, domains: int = 1, examples: int = 1, why: str) -> Callable[[Task, Any], None]:
    """The `check` of an algorithm that only has something to `require`."""
    return functools.partial(require, domains=domains, examples=examples, why=why)


def require_images(task: Task, why: str) -> None:
    if len(task.input_shape) != 3:
        raise UserError(f"it needs images, because {why}.")


def require_numeric(task: Task, hp: HParams) -> None:
    if task.numeric == 0:
        raise UserError("it perturbs numeric columns, and this table has none.")


class Refresh(NamedTuple):
    """Work between steps that is too rare and too large to be part of one. Compiled apart."""

    after: Callable[[Any], Sequence[int]]  # hp -> the numbers of steps after which it runs
    batches: Callable[[Task, Any, int], int]  # (task, hp, training examples) -> calls each time
    # (task, hp, state, batch, call) -> state, where `call` counts from 0 each time
    update: Callable[..., TrainState]


class Algorithm(NamedTuple):
    """A record of pure functions, like an Optax optimiser. Only the first two are required."""

    hparams: type[HParams]
    # (task, hp, state, batch, draws) -> state, scalar metrics
    step: Callable[..., tuple[TrainState, Metrics]]
    init: Callable[[Task, Any, Array], TrainState] = init_state
    # (task, hp, key) -> the step's randomness, kept apart so that a test can pass its own
    draw: Callable[[Task, Any, Array], PyTree] = lambda task, hp, key: ()
    # (task, hp, params, stats, x) -> logits
    predict: Callable[..., Array] = predict_logits
    # Where a prediction depends on its batch: evaluate one domain at a time in batches of this size
    eval_batch: int | None = None
    refresh: Refresh | None = None
    # Before training: raises UserError where the algorithm cannot work, or returns a warning
    check: Callable[[Task, Any], str | None] = lambda task, hp: None
    # (task, hp, extra) -> each domain's additive δ as `[domain, ...]`, saved with the model
    deltas: Callable[[Task, Any, PyTree], Array] | None = None


def take_step(
    algorithm: Algorithm, task: Task, hp: HParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    state, metrics = algorithm.step(task, hp, state, batch, draws)
    return state.replace(step=state.step + 1), metrics
