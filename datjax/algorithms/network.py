"""The network that algorithms train: a featurizer, then a linear classifier."""

import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.lax import stop_gradient

from datjax.algorithms.base import Batch, Output, PyTree, Task
from datjax.core.batches import Layout, lay_out
from datjax.core.loops import in_turn
from datjax.core.losses import ExampleLoss, over_domains
from datjax.models.layers import Dense, per_channel, widen
from datjax.models.places import Edit, editing, place
from datjax.objectives import cross_entropy, erm_loss, risks


def loss_for(y: Array) -> ExampleLoss:
    """Return the `loss=` for a batch's `y`: the cross-entropy, or for numbers the squared error."""
    return squared_error if jnp.issubdtype(y.dtype, jnp.floating) else cross_entropy


def squared_error(outputs: Array, y: Array) -> Array:
    return jnp.square(outputs - y).mean(axis=-1)


def domain_risks(outputs: Array, y: Array) -> Array:
    return risks(outputs, y, loss=loss_for(y))


def mean_risk(outputs: Array, y: Array) -> Array:
    return domain_risks(outputs, y).mean()


def init_head(key: Array, features: int, classes: int) -> PyTree:
    return Dense(classes).init(key, jnp.zeros((1, features)))["params"]


def classify(head: PyTree, features: Array) -> Array:
    logits = jnp.matmul(features, head["kernel"])
    return logits + per_channel(head["bias"], logits)


def feature_count(params: PyTree) -> int:
    return params["classifier"]["kernel"].shape[0]


def init_network(task: Task, key: Array) -> tuple[PyTree, PyTree]:
    """Return fresh parameters and batch-norm statistics."""
    body_key, head_key = jax.random.split(key)
    x = jnp.zeros((1, *task.input_shape))
    features, variables = task.featurizer.init_with_output(body_key, x, train=False)
    head = init_head(head_key, features.shape[-1], task.num_classes)
    params = {"featurizer": variables.get("params", {}), "classifier": head}
    return params, {"featurizer": variables.get("batch_stats", {})}


def run_module(
    module: nn.Module, name: str, params: PyTree, stats: PyTree, rows: Array, key: Array | None
) -> tuple[Array, PyTree]:
    """Return the output of the network stored under `name`, and the new statistics.

    Without a key, the network is in evaluation.
    """
    variables = {"params": params[name], "batch_stats": stats[name]}
    rngs = None if key is None else {"dropout": key}
    output, changed = module.apply(
        variables, rows, train=key is not None, rngs=rngs, mutable=["batch_stats"]
    )
    return output, {**stats, name: changed["batch_stats"]}


def encode(
    task: Task, params: PyTree, stats: PyTree, rows: Array, key: Array | None = None
) -> tuple[Array, PyTree]:
    """Return the features of `[n, ...]` inputs, and the new statistics."""
    if task.numeric is not None and not task.whole_gradient:
        # No gradient reaches a category or a flag, so no ascent moves one.
        rows = jnp.where(jnp.arange(rows.shape[-1])[None] < task.numeric, rows, stop_gradient(rows))
    rows = place("input", rows)
    features, stats = run_module(task.featurizer, "featurizer", params, stats, rows, key)
    return place("features", features), stats


def bind_network(
    task: Task, params: PyTree, stats: PyTree, key: Array | None
) -> Callable[[Array], tuple[Array, PyTree]]:
    """Return the network as the `f` that `datjax.objectives` takes with `has_aux=True`.

    Args:
        task: The task that the step was given.
        params: The parameters, as in `TrainState`.
        stats: The batch-norm statistics, as in `TrainState`.
        key: The key for dropout, such as `batch.key`. With None, the network is in evaluation.

    Returns:
        A function from inputs `[example, ...]` to logits `[example, class]` and new statistics.
    """

    def f(rows: Array) -> tuple[Array, PyTree]:
        features, new_stats = encode(task, params, stats, rows, key)
        return classify(params["classifier"], features), new_stats

    return f


def featurize(
    task: Task, params: PyTree, stats: PyTree, batch: Batch, separately: bool = False
) -> tuple[Array, PyTree]:
    """Return the features and the new statistics, as `forward` computes them."""
    if not (separately and task.live_batch_norm):
        return over_domains(
            lambda rows: encode(task, params, stats, rows, batch.key), batch.x, True
        )

    def one_domain(stats: PyTree, index: int) -> tuple[PyTree, Array]:
        features, stats = featurize(task, params, stats, batch.domain(index))
        return stats, features[0]

    stats, features = in_turn(one_domain, stats, len(batch.x))
    return features, stats


def forward(
    task: Task,
    params: PyTree,
    stats: PyTree,
    batch: Batch,
    separately: bool = False,
    edit: Edit | None = None,
) -> Output:
    """Run the network in training, on every domain of a batch.

    Args:
        task: The task that the step was given.
        params: The parameters, as in `TrainState`.
        stats: The batch-norm statistics, as in `TrainState`.
        batch: The step's batch, or one with other inputs: `batch._replace(x=...)`.
        separately: Whether live batch norm sees one domain at a time.
        edit: `(name, x) -> x`, called at each of `task.places` with the activations there, as
            `[domain, example, ...]` in at least float32. The network goes on with what it returns.
    """
    if edit and separately:
        raise ValueError("edit sees all domains at once, so it cannot be used with separately.")
    with editing(edit and functools.partial(_on_rows, edit, lay_out(batch.x))):
        features, stats = featurize(task, params, stats, batch, separately)
    return Output(classify(params["classifier"], features), features, stats)


def _on_rows(edit: Edit, layout: Layout, name: str, rows: Array) -> Array:
    x = widen(layout.examples(rows))
    edited = edit(name, x)
    chex.assert_equal_shape([x, edited], custom_message="edit must keep the activations' shape")
    return layout.rows(edited)


def bind_risk(task: Task, stats: PyTree, batch: Batch) -> Callable[[PyTree], tuple[Array, PyTree]]:
    """Return the function from parameters to the mean risk on `batch` and the new statistics."""
    x, y, key = batch
    return lambda params: erm_loss(
        bind_network(task, params, stats, key), x, y, has_aux=True, loss=loss_for(y)
    )
