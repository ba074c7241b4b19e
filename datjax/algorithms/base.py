"""What the functions of an algorithm take and return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax import struct
from jax import Array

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
    whole_gradient: bool = False  # whether the input gradient reaches a table's other inputs too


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
