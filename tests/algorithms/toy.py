"""A task small enough to run every algorithm on, and a training loop without the engine."""

import collections
import dataclasses
import functools

import flax.linen as nn
import jax
import numpy as np

from datjax.algorithms import ALGORITHMS, Batch, Task
from datjax.algorithms.record import take_step
from datjax.algorithms.sampling import of_a_step
from datjax.models.layers import BatchNorm, Conv, cast, place, widen
from datjax.models.mlp import MLP
from datjax.support.settings import fill
from tests.uncompiled import op_by_op


class ConvNet(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, x, train):
        self.variable("batch_stats", "passes", jax.numpy.zeros, ()).value += float(train)
        x = Conv(4, 3, use_bias=False)(cast(x, self.dtype))
        x = place("block1", nn.tanh(BatchNorm(name="norm")(x, train)))
        return widen(nn.Dropout(0.1, deterministic=not train)(x)).reshape(x.shape[0], -1)


TASK = Task(MLP(12, 1), (3, 2, 2), 3, 3, domain_size=16, bounds=((-1.0, -2.0), (3.0, 2.0)))
LIVE_TASK = dataclasses.replace(TASK, featurizer=ConvNet(), num_domains=2, live_batch_norm=True)

# Small networks and loops, mild penalties, and schedules that switch within the first steps.
SETTINGS = {
    "batch_size": 8,
    "lr": 0.02,
    **dict.fromkeys(["lr_g", "lr_d", "eqrm_lr"], 0.01),
    **dict.fromkeys(["weight_decay", "weight_decay_g", "weight_decay_d"], 1e-3),
    **dict.fromkeys(["irm_lambda", "vrex_lambda", "ib_lambda", "lambda", "grad_penalty"], 0.1),
    **dict.fromkeys(["eps", "at_eps"], 0.3),
    **{f"{prefix}penalty_anneal_iters": 2 for prefix in ("", "irm_", "vrex_", "ib_")},
    **dict.fromkeys(["eqrm_burnin_iters", "ada_interval", "ada_rounds"], 2),
    **dict.fromkeys(["pgd_steps", "wrm_steps", "ada_steps", "mlp_depth", "context_width"], 2),
    "mlp_width": 8,
    "mlp_dropout": 0.1,
}

KEY = jax.random.key(0)
TRACES = collections.Counter()


def settings(name, **changes):
    return fill(ALGORITHMS[name].hparams, SETTINGS | changes)


def as_arrays(hp):
    return jax.tree.map(lambda value: (np.int32 if type(value) is int else np.float32)(value), hp)


def examples(task, count, seed=0, classes=None):
    """Class c lights up row c. Each domain has a brightness of its own."""
    random = np.random.default_rng(seed)
    y = random.integers(classes or task.num_classes, size=(task.num_domains, count), dtype=np.int32)
    x = 1.5 * np.eye(3)[y][..., None] + random.normal(0, 0.2, (*y.shape, 3, 4))
    x += 0.1 * np.arange(task.num_domains)[:, None, None, None]
    return x.reshape(*y.shape, *task.input_shape).astype(np.float32), y


@functools.partial(op_by_op, static=2)
def start(name, task, hp):
    return ALGORITHMS[name].init(task, hp, KEY)


def shapes(name, task, hp):
    return jax.eval_shape(lambda: ALGORITHMS[name].init(task, hp, KEY))


@jax.jit
def keys(number=0):
    """For a step's batch and for its draws."""
    return tuple(jax.random.split(jax.random.fold_in(KEY, number)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(name, task, hp, state, x, y, keys, domains=None):
    TRACES[name, task, jax.tree.structure(hp)] += 1
    algorithm = ALGORITHMS[name]
    draws = algorithm.draw(of_a_step(task), hp, keys[1])
    return take_step(algorithm, task, hp, state, Batch(x, y, keys[0]), draws, domains)


@functools.partial(jax.jit, static_argnums=(0, 1))
def refresh(name, task, hp, state, x, y, call):
    TRACES[name, task, jax.tree.structure(hp)] += 1
    batch = Batch(x, y, jax.random.fold_in(KEY, call))
    return ALGORITHMS[name].refresh.update(task, hp, state, batch, call)


@functools.partial(op_by_op, static=2)
def predict(name, task, hp, state, x):
    return ALGORITHMS[name].predict(task, hp, state.params, state.stats, x)


uncompiled_step = op_by_op(step.__wrapped__, static=2)


def train(name, task, hp, steps, data=examples, place=lambda arrays: arrays, state=None, step=step):
    """The last state, and the metrics of every step."""
    between = ALGORITHMS[name].refresh
    traced = as_arrays(hp)
    state, history = state or start(name, task, traced), []
    for done in range(1, steps + 1):
        batch = place(data(task, hp.batch_size, seed=done))
        state, metrics = step(name, task, traced, state, *batch, keys(done - 1))
        history.append(metrics)
        if between and done in between.after(hp):
            for call in range(between.batches(task, hp, task.num_domains * task.domain_size)):
                state = refresh(name, task, traced, state, *batch, call)
    return jax.device_get((state, history))


train_briefly = functools.partial(train, step=uncompiled_step)
