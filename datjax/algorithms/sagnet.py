"""Style-agnostic networks (Nam et al., 2021): ignore the mean and variance of features."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import classify, feature_count, featurize, init_head, init_network
from datjax.algorithms.optimiser import adam_init, update
from datjax.algorithms.record import Algorithm, start_state
from datjax.algorithms.requirements import require_classes
from datjax.errors import UserError
from datjax.objectives import cross_entropy
from datjax.support.settings import LogUniform, hparam

EPS = 1e-5
PERMUTATIONS = ("style_perm", "content_perm_style", "content_perm_adversary")


class SagNetParams(HParams):
    sag_w_adv: float = hparam(0.1, LogUniform(-2, 1))


def init(task: Task, hp: SagNetParams, key: Array) -> TrainState:
    network_key, head_key = jax.random.split(key)
    params, stats = init_network(task, network_key)
    params["style_classifier"] = init_head(head_key, feature_count(params), task.num_classes)
    adams = {name: adam_init(part) for name, part in params.items()}
    return start_state(params, stats).replace(opt_state=adams)


def draw(task: Task, hp: SagNetParams, key: Array) -> PyTree:
    rows = task.num_domains * hp.batch_size
    mix_key, order_key = jax.random.split(key)
    each = jnp.tile(jnp.arange(rows), (len(PERMUTATIONS), 1))
    orders = jax.random.permutation(order_key, each, axis=1, independent=True)
    return dict(
        zip(PERMUTATIONS, orders, strict=True), style_mix=jax.random.uniform(mix_key, (rows,))
    )


def take_apart(rows: Array) -> tuple[Array, Array]:
    """Divide rows into their content and their style: the mean and variance, as `[2, row, 1]`."""
    mean, var = rows.mean(axis=1, keepdims=True), rows.var(axis=1, ddof=1, keepdims=True)
    return (rows - mean) / jnp.sqrt(var + EPS), jnp.stack([mean, var])


def put_together(content: Array, style: Array) -> Array:
    return content * jnp.sqrt(style[1] + EPS) + style[0]


def step(
    task: Task, hp: SagNetParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    y, own = batch.y.ravel(), draws["style_mix"][None, :, None]

    def content_loss(params: PyTree, content: Array, style: Array) -> Array:
        mixed = put_together(content, own * style + (1 - own) * style[:, draws["style_perm"]])
        return cross_entropy(classify(params["classifier"], mixed), y).mean()

    def style_logits(order: str, params: PyTree, content: Array, style: Array) -> Array:
        swapped = put_together(stop_gradient(content[draws[order]]), style)
        return classify(params["style_classifier"], swapped)

    def style_loss(params: PyTree, content: Array, style: Array) -> Array:
        return cross_entropy(style_logits("content_perm_style", params, content, style), y).mean()

    def adversarial_loss(params: PyTree, content: Array, style: Array) -> Array:
        logits = style_logits("content_perm_adversary", params, content, style)
        return -hp.sag_w_adv * jax.nn.log_softmax(logits).mean()

    def train(
        state: TrainState, key: Array, loss: Callable[..., Array], *names: str
    ) -> tuple[TrainState, Array]:
        """Make a forward pass, and update each network in `names`."""

        def of_params(params: PyTree) -> tuple[Array, PyTree]:
            features, stats = featurize(task, params, state.stats, batch._replace(key=key))
            return loss(params, *take_apart(features.reshape(len(y), -1))), stats

        (value, stats), gradient = jax.value_and_grad(of_params, has_aux=True)(state.params)
        params, adams = dict(state.params), dict(state.opt_state)
        for name in names:
            params[name], adams[name] = update(
                params[name], gradient[name], adams[name], state.step, hp.lr, hp.weight_decay
            )
        return state.replace(params=params, stats=stats, opt_state=adams), value

    keys = jax.random.split(batch.key, 3)
    state, loss = train(state, keys[0], content_loss, "featurizer", "classifier")
    state, loss_s = train(state, keys[1], style_loss, "style_classifier")
    state, loss_adv = train(state, keys[2], adversarial_loss, "featurizer")
    return state, {"loss": loss, "loss_s": loss_s, "loss_adv": loss_adv}


def check(task: Task, hp: SagNetParams) -> None:
    require_classes(task, why="it trains the styles to make every class equally likely")
    if task.places["features"][-1] < 2:
        raise UserError(
            "it needs a model with at least 2 features, because a style is their variance."
        )


SagNet = Algorithm(SagNetParams, step, init, draw, check=check, pools=True)
