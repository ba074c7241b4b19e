"""The engine's programs for networks of given sizes, built without data or a study."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from jax import Array

from datjax.algorithms import ALGORITHMS
from datjax.algorithms.base import HParams, Task
from datjax.data.augment import AUGMENTATIONS
from datjax.data.domains import IMAGENET, Pixels
from datjax.models.layers import BatchNorm, Conv, GlobalPool, place
from datjax.models.shapes import Backbone
from datjax.study.execution.precision import DTYPES
from datjax.support.settings import declared, fill
from datjax.training.networks import as_network, variable_shapes
from datjax.training.placement import Placement
from datjax.training.precision import arithmetic_for
from datjax.training.step import Program


class SmallNetwork(nn.Module):
    """One convolution with batch norm, on which every algorithm works and soon compiles."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        x = nn.relu(BatchNorm()(Conv(16, 3, use_bias=False)(x), train))
        return GlobalPool()(place("block1", x))


class Network(NamedTuple):
    """A network, with the batches that it is trained on."""

    model: str | Backbone  # as a study names it, or "small"
    input_shape: tuple[int, ...]
    domains: int
    batch_size: int  # examples of each domain
    settings: Mapping[str, Any] = {}  # of the network, the run and the algorithm
    classes: int = 7
    rows: int = 10_000  # in the whole of the data


def program_for(
    algorithm_name: str, network: Network, precision: str, placement: Placement
) -> tuple[Program, HParams]:
    """Build the program that a run with the default settings would, with TF32 as in a preset."""
    algorithm, shape, settings = ALGORITHMS[algorithm_name], network.input_shape, network.settings
    own = declared(algorithm.hparams)
    defaults = {name: own[one.like or name].default for name, one in own.items()}
    # ARM's batch size is part of the method.
    batch_size = {} if algorithm_name == "arm" else {"batch_size": network.batch_size}
    hp = fill(algorithm.hparams, defaults | batch_size | dict(settings))

    if network.model == "small":
        featurizer: nn.Module = SmallNetwork()
    else:
        featurizer = as_network(network.model).build(settings, DTYPES[precision])
    pixels = None if len(shape) < 3 else IMAGENET if shape[-1] == 3 else Pixels()
    has_statistics = "batch_stats" in variable_shapes(featurizer, shape)
    task = Task(
        featurizer,
        shape,
        network.classes,
        network.domains,
        domain_size=network.rows // network.domains,
        bounds=pixels.bounds if pixels else None,
        live_batch_norm=has_statistics and settings.get("batch_norm") != "frozen",
        numeric=settings.get("numeric"),
        by_channel=network.model == "conv1d",
    )
    program = Program(
        algorithm,
        task,
        placement.for_batch(hp.batch_size),
        pixels,
        AUGMENTATIONS[settings.get("augment", "none")],
        arithmetic=arithmetic_for(placement.devices[0], float32=precision == "float32", tf32=True),
        work_shape=settings.get("work_shape"),
    )
    return program, jax.tree.map(np.asarray, hp)
