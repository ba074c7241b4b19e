"""The types that the functions of an algorithm take and return."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct
from jax import Array

from datjax.models.places import editing
from datjax.support.settings import LogUniform, hparam

PyTree = Any
Metrics = dict[str, Array]
# The value, and beside it (stats, metrics), or (stats, metrics, extra) where `extra` changes too
Loss = tuple[Array, tuple[PyTree, Metrics] | tuple[PyTree, Metrics, PyTree]]


class HParams(struct.PyTreeNode):
    """The settings of every algorithm. Subclass it to add an algorithm's own, with `hparam`.

    Attributes:
        lr: The learning rate.
        weight_decay: As in PyTorch: it joins the gradient, except under `adamw`.
        batch_size: The number of examples of each domain in a batch.
    """

    lr: float = hparam(1e-3, LogUniform(-4.5, -2.5))
    weight_decay: float = hparam(0.0)
    batch_size: int = hparam(64, LogUniform(3, 9, base=2), static=True, low=1)


@dataclass(frozen=True)
class Task:
    """The facts that are fixed when a step is compiled, and so can steer branches and shapes.

    Attributes:
        featurizer: The Linen module from inputs to features. An NNX model is wrapped as one.
        input_shape: The shape of one example, after preprocessing. Images are channels-last.
        num_classes: The number of logits, or of a regression's targets.
        num_domains: The number of domains that are trained on.
        domain_size: The number of examples in the largest domain.
        bounds: The lowest and highest legal input of each channel, or None if there are none.
        live_batch_norm: Whether the featurizer has statistics that training updates.
        numeric: How many of a table's inputs are numbers. They come first, and no gradient reaches
            the others. None for other data.
        whole_gradient: The gradient reaches those others too, as in a trained `Model`.
        regression: The targets are numbers, which training has standardised.
        domains_per_step: If domains are sampled, how many. That is then a step's `num_domains`.
        by_channel: A δ has one value for each entry of the last axis, as for a signal.
        has_tokens: After the numbers and any categories, the inputs are a text's token ids.
    """

    featurizer: nn.Module
    input_shape: tuple[int, ...]
    num_classes: int
    num_domains: int
    domain_size: int = 0
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    live_batch_norm: bool = False
    numeric: int | None = None
    whole_gradient: bool = False
    regression: bool = False
    domains_per_step: int | None = None
    by_channel: bool = False
    has_tokens: bool = False

    @property
    def delta_shape(self) -> tuple[int, ...]:
        """Return the shape of one additive δ, which broadcasts against an example."""
        return self.input_shape[-1:] if self.by_channel else self.input_shape

    @property
    def places(self) -> dict[str, tuple[int, ...]]:
        """Return the places at which `forward` can read or change activations, in order.

        Each name has the shape of one example there. The first is `input` and the last is
        `features`. A network marks those between.
        """
        return dict(_places(self.featurizer, self.input_shape))

    def blank_targets(self, *examples: int) -> Array:
        """Return zeros in the form of `Batch.y`."""
        if self.regression:
            return jnp.zeros((*examples, self.num_classes))
        return jnp.zeros(examples, jnp.int32)


@functools.lru_cache(maxsize=64)
def _places(featurizer: nn.Module, input_shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    shapes = {"input": input_shape}

    def note(name: str, x: Array) -> Array:
        shapes[name] = x.shape[1:]
        return x

    def run() -> Any:
        return featurizer.init_with_output(
            jax.random.key(0), jnp.zeros((2, *input_shape)), train=False
        )

    with editing(note):
        features, _ = jax.eval_shape(run)
    return shapes | {"features": features.shape[1:]}


class TrainState(struct.PyTreeNode):
    """All that lasts from step to step, and that a checkpoint holds. `replace` changes a field.

    Attributes:
        step: Updates made so far. The engine counts them.
        params: `{"featurizer": ..., "classifier": {"kernel": [feature, class], "bias": [class]}}`,
            and any further networks under names of their own.
        stats: Batch-norm statistics, as `{"featurizer": ...}`.
        opt_state: The optimiser's state, for `descend`. By default it is Adam's moments.
        extra: The algorithm's own pytree, such as DAT's δs.
    """

    step: Array
    params: PyTree
    stats: PyTree
    opt_state: PyTree
    extra: PyTree = ()


class Batch(NamedTuple):
    """The data of one step: `batch_size` examples of each training domain.

    Attributes:
        x: Inputs after preprocessing and augmentation, as float32 `[domain, example, ...]`.
        y: Indices of classes, as `[domain, example]`; in a regression, standardised numbers as
            `[domain, example, target]`.
        key: The key for dropout.
    """

    x: Array
    y: Array
    key: Array

    def domain(self, index: int | Array) -> "Batch":
        """Return one domain's examples, as a batch of one domain."""
        return Batch(self.x[index][None], self.y[index][None], jax.random.fold_in(self.key, index))


class Output(NamedTuple):
    """The result of `forward`, which a penalty receives.

    Attributes:
        logits: `[domain, example, class]`.
        features: `[domain, example, feature]`.
        stats: The batch-norm statistics after this pass.
    """

    logits: Array
    features: Array
    stats: PyTree
