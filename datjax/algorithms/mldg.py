"""Meta-learning (Li et al., 2018): a step on one domain should help on another."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from datjax.algorithms.base import Batch, HParams, Metrics, PyTree, Task, TrainState
from datjax.algorithms.network import bind_risk
from datjax.algorithms.optimiser import apply_gradient, restarted, update
from datjax.algorithms.record import Algorithm
from datjax.algorithms.requirements import require
from datjax.core.loops import in_turn
from datjax.support.settings import LogUniform, hparam


class MLDGParams(HParams):
    mldg_beta: float = hparam(1.0, LogUniform(-1, 1))
    n_meta_test: int | None = hparam(None, static=True, low=1)  # None: each domain, in a cycle


def draw(task: Task, hp: MLDGParams, key: Array) -> PyTree:
    return {"domain_order": jax.random.permutation(key, task.num_domains)}


def pairs(domains: int, tests: int | None) -> list[tuple[int, int]]:
    """Pair each meta-train domain with a meta-test domain, by their places in the drawn order."""
    if tests is None:
        return [(place, (place + 1) % domains) for place in range(domains)]
    return [(place, domains - tests + place % tests) for place in range(domains - tests)]


def step(
    task: Task, hp: MLDGParams, state: TrainState, batch: Batch, draws: PyTree
) -> tuple[TrainState, Metrics]:
    places = jnp.array(pairs(task.num_domains, hp.n_meta_test))
    domains = jnp.asarray(draws["domain_order"])[places]
    fresh = restarted(state.opt_state, state.params)

    def risk_and_gradient(params: PyTree, stats: PyTree, domain: Array) -> tuple[PyTree, PyTree]:
        risk = bind_risk(task, stats, batch.domain(domain))
        (value, stats), gradient = jax.value_and_grad(risk, has_aux=True)(params)
        return (value, gradient), stats

    def add_pair(carry: PyTree, index: int) -> tuple[PyTree, None]:
        total, stats = carry  # `total`, `here` and `there` are each a risk and its gradient
        train, test = domains[index]
        here, stats = risk_and_gradient(state.params, stats, train)
        ahead, _ = update(state.params, here[1], fresh, state.step, hp.lr, hp.weight_decay)
        there, stats = risk_and_gradient(ahead, stats, test)
        return (optax.tree.add(total, optax.tree.add_scale(here, hp.mldg_beta, there)), stats), None

    zero = 0.0, optax.tree.zeros_like(state.params)
    (total, stats), _ = in_turn(add_pair, (zero, state.stats), len(places))
    loss, gradient = jax.tree.map(lambda part: part / task.num_domains, total)
    return apply_gradient(hp, state, gradient, stats), {"loss": loss}


def check(task: Task, hp: MLDGParams) -> None:
    tests = hp.n_meta_test or 1
    why = f"each step sets {tests} aside (n_meta_test) to test on"
    require(task, hp, domains=tests + 1, why=why)


MLDG = Algorithm(MLDGParams, step, draw=draw, check=check)
