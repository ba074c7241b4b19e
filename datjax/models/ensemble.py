"""Several networks that are trained side by side, and whose logits are averaged."""

import dataclasses

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike


class Ensemble(nn.Module):
    """A model made of several Linen featurizers, which may be alike or not.

    Any algorithm trains each member on the same batches, with its own classifier, optimiser and
    random numbers. The model's logits are the mean of the members'.

    Attributes:
        members: The featurizers, each of whose `__call__(x, train)` returns `[example, feature]`.
        dtype: The run's precision, which is passed on to each member that has such a field.
    """

    members: tuple[nn.Module, ...]
    dtype: DTypeLike | None = None

    def __call__(self, x: Array, train: bool) -> Array:
        """Return the members' features side by side, as a frozen ensemble gives them."""
        return jnp.hstack([member(x, train) for member in self.members])


def members_of(featurizer: nn.Module) -> tuple[nn.Module, ...]:
    """Return the members of an ensemble in its precision, and none for any other featurizer."""
    if not isinstance(featurizer, Ensemble):
        return ()

    def in_precision(member: nn.Module) -> nn.Module:
        has_dtype = any(field.name == "dtype" for field in dataclasses.fields(member))
        return member.clone(dtype=featurizer.dtype) if has_dtype and featurizer.dtype else member

    return tuple(map(in_precision, featurizer.members))
