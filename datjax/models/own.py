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
    """`values` are of its `own_settings`. A `dtype` field or argument gets the run's precision."""
    found = code.load()
    if is_nnx_network(found):
        from datjax.models.from_nnx import FromNNX

        return FromNNX(code, dtype, tuple(values.items()), parent=None, name=code.stored)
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
    module = module.clone(**values, name=code.stored)
    try:
        hash(module)
    except TypeError:
        raise UserError(
            f"The fields of {code.name} must be hashable. Use tuples in place of lists and arrays."
        ) from None
    return module


def is_network(found: Any) -> bool:
    return is_nnx_network(found) or issubclass(
        found if isinstance(found, type) else type(found), nn.Module
    )


def own_settings(found: Any) -> dict[str, Setting]:
    """Those arguments of a Linen module, or of the maker of any, that are numbers, flags or words.

    A Linen field that `hparam` declares brings its limits and its search.
    """
    values = {p.name: p.default for p in _parameters(found) if p.default is not p.empty}
    notes, about = {p.name: p.annotation for p in _parameters(found)}, {}
    if isinstance(found, nn.Module) or (isinstance(found, type) and issubclass(found, nn.Module)):
        fields = dataclasses.fields(found)
        values = {field.name: getattr(found, field.name, None) for field in fields}
        notes, about = {f.name: f.type for f in fields}, {f.name: f.metadata for f in fields}
    elif not callable(found) or is_built(found):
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


def is_built(found: Any) -> bool:
    """An NNX module holds its weights, and its arguments have been used."""
    nnx = sys.modules.get("flax.nnx")  # whoever has such a module has imported NNX
    return bool(nnx) and isinstance(found, nnx.Module)  # type: ignore[union-attr]


def _is_plain(value: Any) -> bool:
    if type(value) in LARGEST:
        return bool(abs(value) <= LARGEST[type(value)])
    return type(value) in (bool, str)


def _parameters(maker: Any) -> list[inspect.Parameter]:
    if isinstance(maker, functools.partial) and isinstance(maker.func, type):
        maker = functools.partial(maker.func.__init__, None, *maker.args, **maker.keywords)  # type: ignore[misc]
    try:
        function = maker.__init__ if isinstance(maker, type) else maker  # type: ignore[misc]
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # it cannot be called, or is built into Python
        return []


def is_nnx_network(found: Any) -> bool:
    takes_rngs = any(p.name == "rngs" for p in _parameters(found))
    return is_built(found) or (takes_rngs and not isinstance(found, nn.Module))
