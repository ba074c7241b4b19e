"""Tiny jobs for the engine, built without a study."""

import signal

import numpy as np
from flax import linen as nn

from datjax.algorithms import ALGORITHMS
from datjax.algorithms.base import Task
from datjax.data.augment import AUGMENTATIONS
from datjax.data.domains import Pixels
from datjax.data.sampling import make_sampler
from datjax.data.splits import Split
from datjax.data.targets import Classes
from datjax.models.layers import BatchNorm, Conv
from datjax.models.mlp import MLP
from datjax.support.settings import declared, fill
from datjax.training.loader import Examples, Loader
from datjax.training.loop import Hooks, Job, Training
from datjax.training.placement import on_devices
from datjax.training.settings import RunSettings
from datjax.training.step import Program

RANDOM = np.random.default_rng(0)
Y = RANDOM.integers(2, size=90).astype(np.int32)
X = (RANDOM.integers(200, size=(90, 4, 4, 3)) + 50 * Y[:, None, None, None]).astype(np.uint8)
SPLITS = {env: Split(*np.split(np.arange(30) + 30 * env, [22])) for env in range(3)}
# Every switch of an algorithm falls inside a run of a few steps.
EARLY = {"ada_interval": 2, "ada_rounds": 2, "ada_steps": 1, "pgd_steps": 2, "wrm_steps": 2}
SWITCHES = {k: 3 for one in ALGORITHMS.values() for k in declared(one.hparams) if "_iters" in k}
# The tests that train every algorithm on the demo's data use these, and so share their programs.
ON_DEMO = {"width": 8, "depth": 1, "dropout": 0.1, "batch_size": 4, "ada_pool_mib": 0.1}
ON_DEMO |= {"eval_every": 4, "eval_limit": 16} | EARLY | SWITCHES


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = BatchNorm()(Conv(4, 3, 1, use_bias=False)(x), train)
        return nn.Dropout(0.1, deterministic=not train)(nn.relu(x).mean((1, 2)))


def job(name="dat", devices=1, normed=False, steps_per_call=None, stream=False, **values):
    algorithm, placement = ALGORITHMS[name], on_devices(devices)
    own = declared(algorithm.hparams)
    defaults = {key: own[s.like].default if s.like else s.default for key, s in own.items()}
    values = defaults | SWITCHES | EARLY | {"batch_size": 4, "steps": 9, "eval_every": 4} | values
    hp, settings = fill(algorithm.hparams, values), fill(RunSettings, values)
    featurizer = Normed() if normed else MLP(8, 1, dropout=0.1)
    task = Task(featurizer, X.shape[1:], 2, 2, 30, Pixels().bounds, live_batch_norm=normed)
    program = Program(
        algorithm,
        task,
        placement.for_batch(hp.batch_size),
        Pixels(),
        AUGMENTATIONS[settings.augment],
        averaging=settings.average != "none",
    )
    loader = Loader(Examples(X, Y, np.ones(len(X), np.float32)), placement, stream)
    rows = [SPLITS[env].in_rows for env in (0, 1)]
    sampler = make_sampler(rows, hp.batch_size, seed=7)
    return Job(
        program,
        hp,
        settings,
        loader,
        sampler,
        SPLITS,
        (0, 1),
        Classes(names=tuple(map(str, range(program.task.num_classes)))),
        steps_per_call=steps_per_call,
    )


def train(job, **hooks):
    training = Training(job, Hooks(**{"rank": lambda record: record["step"]} | hooks))
    training.run()
    return training


def stop_at(number):
    return lambda done: done == number and signal.raise_signal(signal.SIGINT)


def untimed(training):
    return [record | {"step_time": 0} for record in training.progress.records]
