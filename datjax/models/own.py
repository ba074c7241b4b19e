"""A user's own network, in Linen or NNX, as the engine's featurizer."""

import dataclasses
import inspect
import sys
from typing import Any

from flax import linen as nn
from jax.typing import DTypeLike

from datjax.errors import UserError
from datjax.plugins import Code


def own_featurizer(code: Code, dtype: DTypeLike | None) -> nn.Module:
    """One with a `dtype` field or argument gets the run's precision."""
    found = code.load()
    if _is_nnx(found):
        from datjax.models.from_nnx import FromNNX

        return FromNNX(code, dtype, parent=None, name=code.stored)
    try:
        module = found() if isinstance(found, type) and issubclass(found, nn.Module) else found
    except TypeError as error:
        raise UserError(f"{code.name} needs a default for each of its fields: {error}") from None
    if not isinstance(module, nn.Module):
        raise UserError(
            f"The model {code.name} must be a flax.linen.Module whose __call__(x, train) returns "
            "[example, feature], or its class; or a flax.nnx.Module, or a class or function that "
            "makes one from `rngs`."
        )
    has_dtype = any(field.name == "dtype" for field in dataclasses.fields(module))
    if has_dtype and dtype is not None:
        module = module.clone(dtype=dtype)
    # The name keeps apart, among compiled programs, the versions of a class whose globals changed.
    module = module.clone(name=code.stored)
    try:
        hash(module)
    except TypeError:
        raise UserError(
            f"The fields of {code.name} must be hashable. Use tuples in place of lists and arrays."
        ) from None
    return module


def is_network(found: Any) -> bool:
    return _is_nnx(found) or issubclass(
        found if isinstance(found, type) else type(found), nn.Module
    )


def own_fields(found: Any) -> dict[str, str]:
    """The values that a Linen module, or the maker of any module, gives its arguments."""
    if isinstance(found, nn.Module):
        values = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
    else:
        values = {p.name: p.default for p in _parameters(found) if p.default is not p.empty}
    return {name: repr(value) for name, value in values.items() if name not in ("parent", "name")}


def _parameters(maker: Any) -> list[inspect.Parameter]:
    try:
        function = maker.__init__ if isinstance(maker, type) else maker  # type: ignore[misc]
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # it cannot be called, or is built into Python
        return []


def _is_nnx(found: Any) -> bool:
    """Whoever has an NNX module has imported NNX, and nobody else should wait for that."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(found, nnx.Module):
        return True
    return not isinstance(found, nn.Module) and any(p.name == "rngs" for p in _parameters(found))
