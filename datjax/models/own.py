"""A user's own network, in Linen or NNX, as the engine's featurizer."""

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any

from flax import linen as nn
from jax.typing import DTypeLike

from datjax.errors import UserError
from datjax.support.plugins import Code
from datjax.support.settings import LARGEST, Setting


def own_featurizer(
    code: Code, dtype: DTypeLike | None, values: Mapping[str, Any] = {}
) -> nn.Module:
    """Build a user's network with these `own_settings`. Any `dtype` gets the run's precision."""
    network = code.load()
    if is_nnx_network(network):
        from datjax.models.from_nnx import FromNNX

        return FromNNX(code, dtype, tuple(values.items()), parent=None, name=code.stored)
    try:
        module = (
            network() if isinstance(network, type) and issubclass(network, nn.Module) else network
        )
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
    module = module.clone(**values, name=code.stored)
    try:
        hash(module)
    except TypeError:
        raise UserError(
            f"The fields of {code.name} must be hashable. Use tuples in place of lists and arrays."
        ) from None
    return module


def is_network(network: Any) -> bool:
    """Return whether this is a Linen or NNX module, or what makes one."""
    return is_nnx_network(network) or issubclass(
        network if isinstance(network, type) else type(network), nn.Module
    )


def own_settings(network: Any) -> dict[str, Setting]:
    """Return the arguments of a Linen module, or of any maker, that are numbers, flags or words.

    A Linen field that `hparam` declares brings its limits and its search.
    """
    values = {p.name: p.default for p in _parameters(network) if p.default is not p.empty}
    notes, about = {p.name: p.annotation for p in _parameters(network)}, {}
    if isinstance(network, nn.Module) or (
        isinstance(network, type) and issubclass(network, nn.Module)
    ):
        fields = dataclasses.fields(network)
        values = {field.name: getattr(network, field.name, None) for field in fields}
        notes, about = {f.name: f.type for f in fields}, {f.name: f.metadata for f in fields}
    elif not callable(network) or is_built(network):
        return {}

    def setting(name: str, value: Any) -> Setting:
        kind = float if type(value) is int and notes[name] in (float, "float") else type(value)
        declared: Mapping[str, Any] = about.get(name, {})
        limits = declared.get("limits", (-math.inf, math.inf))
        return Setting(name, kind, kind(value), declared.get("search"), limits, static=True)

    return {
        name: setting(name, value)
        for name, value in values.items()
        if name not in ("name", "dtype") and _is_plain(value)
    }


def is_built(network: Any) -> bool:
    """Return whether this is an NNX module, which holds its weights and has used its arguments."""
    nnx = sys.modules.get("flax.nnx")  # whoever has such a module has imported NNX
    return bool(nnx) and isinstance(network, nnx.Module)  # type: ignore[union-attr]


def _is_plain(value: Any) -> bool:
    """Return whether a setting can hold this value."""
    if type(value) in LARGEST:
        return bool(abs(value) <= LARGEST[type(value)])
    return type(value) in (bool, str)


def _parameters(maker: Any) -> list[inspect.Parameter]:
    """Return the parameters of a function, a class or a partial application of either."""
    if isinstance(maker, functools.partial) and isinstance(maker.func, type):
        maker = functools.partial(maker.func.__init__, None, *maker.args, **maker.keywords)  # type: ignore[misc]
    try:
        function = maker.__init__ if isinstance(maker, type) else maker  # type: ignore[misc]
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # it cannot be called, or is built into Python
        return []


def is_nnx_network(network: Any) -> bool:
    """Return whether this is an NNX module, or makes one from `rngs`."""
    takes_rngs = any(p.name == "rngs" for p in _parameters(network))
    return is_built(network) or (takes_rngs and not isinstance(network, nn.Module))
