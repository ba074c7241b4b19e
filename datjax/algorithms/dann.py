"""Domain-adversarial networks (Ganin et al., 2016): features that hide their domain."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from datjax.algorithms.base import Batch, HParams, Loss, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import feature_count, forward, init_network, mean_risk
from datjax.algorithms.optimiser import adam_init, update
from datjax.algorithms.record import Algorithm, start_state
from datjax.algorithms.requirements import needs
from datjax.core.losses import over_domains
from datjax.models.mlp import MLP
from datjax.objectives import cross_entropy, input_gradients
from datjax.support.settings import Choice, LogUniform, hparam

GENERATOR = ("featurizer", "classifier")  # all other parameters are the discriminator's
BETA2 = 0.9


class DANNParams(HParams):
    lambda_: float = hparam(1.0, LogUniform(-2, 2))
    d_steps_per_g_step: int = hparam(1, LogUniform(0, 3, base=2), low=1, high=1000)
    grad_penalty: float = hparam(0.0, LogUniform(-2, 1))
    beta1: float = hparam(0.5, Choice(0.0, 0.5), high=0.999)
    lr_g: float = hparam(1e-3, like="lr")
    lr_d: float = hparam(1e-3, like="lr")
    weight_decay_g: float = hparam(0.0, like="weight_decay")
    weight_decay_d: float = hparam(0.0, LogUniform(-6, -2))
    mlp_width: int = hparam(256, LogUniform(6, 10, base=2), static=True, low=1)
    mlp_depth: int = hparam(3, Choice(3, 4, 5), static=True, low=1)
    mlp_dropout: float = hparam(0.0, Choice(0.0, 0.1, 0.5), static=True, high=0.99)


def discriminator(hp: DANNParams, domains: int) -> MLP:
    return MLP(hp.mlp_width, hp.mlp_depth, domains, hp.mlp_dropout, final_relu=False)


def players(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Divide a tree like the parameters into the generator's part and the discriminator's."""
    ours = {name: tree[name] for name in GENERATOR}
    return ours, {name: part for name, part in tree.items() if name not in ours}


def init(task: Task, hp: DANNParams, key: Array, conditional: bool = False) -> TrainState:
    network_key, mlp_key, embedding_key = jax.random.split(key, 3)
    params, stats = init_network(task, network_key)
    features = jnp.zeros((task.num_classes, feature_count(params)))
    variables = discriminator(hp, task.num_domains).init(mlp_key, features, False)
    params["discriminator"] = variables["params"]
    if conditional:
        params["class_embedding"] = jax.random.normal(embedding_key, features.shape)
    # A step on sampled domains gets their part of `extra`, which so tells it their numbers.
    numbers = jnp.arange(task.num_domains) if task.domains_per_step else ()
    adams = tuple(map(adam_init, players(params)))
    return start_state(params, stats, numbers).replace(opt_state=adams)


def discriminator_loss(
    task: Task, hp: DANNParams, params: PyTree, features: Array, batch: Batch, numbers: Array
) -> Array:
    """Return the loss of guessing each example's domain, whose `numbers` are the batch's."""
    domains = jnp.broadcast_to(numbers[:, None], features.shape[:2])
    weights = jnp.full(domains.shape, 1 / domains.size)
    if "class_embedding" in params:  # CDANN, in which every class weighs the same
        features += params["class_embedding"][batch.y]
        counts = jax.nn.one_hot(batch.y, task.num_classes).sum(axis=(0, 1))
        weights = 1 / (task.num_classes * counts[batch.y])

    def guess(rows: Array) -> Any:
        variables = {"params": params["discriminator"]}
        last = params["discriminator"][f"layer{hp.mlp_depth - 1}"]
        return discriminator(hp, len(last["bias"])).apply(
            variables, rows, True, rngs=jax.random.fold_in(batch.key, len(domains))
        )

    losses = cross_entropy(over_domains(guess, features)[0], domains)
    steepness = jnp.square(input_gradients(guess, features, domains)).sum(axis=-1).mean()
    return (weights * losses).sum() + hp.grad_penalty * steepness


def step(
    task: Task, hp: DANNParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    discriminating = (state.step + 1) % (1 + hp.d_steps_per_g_step) < hp.d_steps_per_g_step
    numbers = state.extra if task.domains_per_step else jnp.arange(task.num_domains)

    def loss(params: PyTree) -> Loss:
        output = forward(task, params, state.stats, batch)
        nll = mean_risk(output.logits, batch.y)
        disc_loss = discriminator_loss(task, hp, params, output.features, batch, numbers)
        metrics = {"loss": nll - hp.lambda_ * disc_loss, "nll": nll, "disc_loss": disc_loss}
        return jnp.where(discriminating, disc_loss, metrics["loss"]), (output.stats, metrics)

    gradient, (stats, metrics) = jax.grad(loss, has_aux=True)(state.params)

    # Both players compute a move and one keeps it: `cond` is slow around convolutions on a CPU.
    def play(index: int, turn: Array, lr: float, decay: float) -> tuple[PyTree, PyTree]:
        own, opt_state = players(state.params)[index], state.opt_state[index]
        slope = players(gradient)[index]
        moved = update(own, slope, opt_state, state.step, lr, decay, (hp.beta1, BETA2))
        return optax.tree.where(turn, moved, (own, opt_state))

    ours, our_adam = play(0, ~discriminating, hp.lr_g, hp.weight_decay_g)
    theirs, their_adam = play(1, discriminating, hp.lr_d, hp.weight_decay_d)
    state = state.replace(params=ours | theirs, stats=stats, opt_state=(our_adam, their_adam))
    return state, metrics


DANN = Algorithm(
    DANNParams,
    step,
    init,
    by_domain=True,
    check=needs(domains=2, why="it learns to tell them apart"),
)
