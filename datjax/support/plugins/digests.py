"""A hash of what an object does, which is the same in every process that defines it alike.

It follows the user's functions into their bytecode, defaults and closures, and into the globals
and modules that they use. What a library exports counts by its name alone. File names, line
numbers and addresses never count. A pickle would hold those, and name a function without its code.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from datjax.support.plugins.installed import is_library
from datjax.support.plugins.neighbours import absolute

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
# Stored studies know these by the names that they had when the studies began.
STORED_NAMES = {
    "datjax.core.losses.cross_entropy": "datjax.losses.cross_entropy",
    **{
        f"datjax.support.settings.{name}": f"datjax.settings.{name}"
        for name in ("Choice", "Distribution", "LogUniform", "Uniform", "hparam")
    },
}


def digest(value: Any) -> str:
    return Hasher().of(value)


class Hasher:
    """The hash of a value and all its parts. Each is visited once, so cycles end."""

    def __init__(self) -> None:
        # Holding each value keeps its id from being given to another.
        self.seen: dict[int, tuple[Any, str]] = {}
        self.is_library = functools.cache(is_library)

    def of(self, value: Any) -> str:
        if type(value) in PLAIN:
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, f"within {getattr(value, '__qualname__', '')}"
            parts = [self.of(part) for part in self._parts(value)]
            self.seen[id(value)] = value, hashlib.sha256(repr(parts).encode()).hexdigest()
        return self.seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """Return all that tells `value` from another."""
        if name := self._exported(value):
            return [STORED_NAMES.get(name, name)]
        match value:
            case ModuleType():
                return [_public(vars(value), unless="__")]
            case FunctionType():
                return self._function(value)
            case CodeType():
                counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
                names = value.co_names, value.co_varnames, value.co_freevars
                return [value.co_code, value.co_exceptiontable, value.co_consts, counts, names]
            case type():
                return [value.__name__, value.__bases__, _members(value)]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget, value.fset]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case jax.Array() if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                return [str(value.dtype), jax.random.key_data(value)]
            case jax.Array() | np.ndarray() | np.generic():
                array = np.asarray(value)
                if array.dtype.hasobject:
                    return [array.tolist()]
                return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()]
        return [type(value), *self._content(value)]

    def _content(self, value: Any) -> list[Any]:
        """Return what an instance holds: its fields, its items, or what a pickle would store."""
        if isinstance(value, tuple) and hasattr(value, "_field_defaults"):
            # Without its defaults, so that a record can gain a field.
            defaults = {name: self.of(v) for name, v in value._field_defaults.items()}
            fields = zip(value._fields, value, strict=True)  # type: ignore[attr-defined]
            return [(name, v) for name, v in fields if self.of(v) != defaults.get(name)]
        if isinstance(value, tuple | list):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, Mapping):
            return [*value.items(), *_public(attributes).items()]
        if dataclasses.is_dataclass(value):
            named = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
            return [_public(attributes) | named]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None) and value.__wrapped__:
            return [wrapped, _public(attributes)]  # the rest is a cache, as `jax.jit` keeps
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:  # such as a lock or an open file
            return [attributes]
        return [list(part) if isinstance(part, Iterator) else part for part in recipe]

    def _exported(self, value: Any) -> str | None:
        """Return the name under which a library has `value`, if one has."""
        if isinstance(value, ModuleType):
            return value.__name__ if self.is_library(value.__name__) else None
        if not callable(value):
            return None
        module = getattr(value, "__module__", None)
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        if not (isinstance(module, str) and isinstance(name, str) and self.is_library(module)):
            return None
        member: Any = sys.modules.get(module)
        for part in name.split("."):
            member = getattr(member, part, None)
        built_in = isinstance(value, type) and module == "builtins"
        return f"{module}.{name}" if member is value or built_in else None

    def _function(self, function: FunctionType) -> list[Any]:
        """Return a function's code, its defaults and the values that it uses."""
        code, scope = function.__code__, function.__globals__
        enclosed = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != type(cell)():  # not yet assigned
                enclosed[name] = cell.cell_contents
        extras = [function.__defaults__, function.__kwdefaults__, _public(vars(function))]
        if self.is_library(scope.get("__name__", "__main__")):  # such as a decorator's wrapper
            return [code.co_qualname, code.co_name == "<lambda>" and code, enclosed, *extras]
        used = enclosed | dict(self._globals(code, scope))
        names = {name for inner in _nested(code) for name in inner.co_names}
        return [code, {key: self._narrowed(value, names) for key, value in used.items()}, *extras]

    def _globals(self, code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the globals that `code` reads, and the user's own modules that it imports."""
        for inner in _nested(code):
            steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
            for index, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in scope:
                    yield step.argval, scope[step.argval]
                elif step.opname == "IMPORT_NAME":
                    level, items = (before.argval for before in steps[index - 2 : index])
                    name = absolute(step.argval, scope.get("__package__") or "", level)
                    if not self.is_library(name) and importlib.util.find_spec(name.split(".")[0]):
                        yield f"import {name}", importlib.__import__(name, fromlist=items or ())

    def _narrowed(self, value: Any, names: set[str]) -> Any:
        """Cut a user's module down to the members that a function names, if it names any."""
        if not isinstance(value, ModuleType) or self._exported(value):
            return value
        named = sorted(names & vars(value).keys())
        return {key: self._narrowed(vars(value)[key], names - {key}) for key in named} or value


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and that of every function and class defined within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _public(members: Mapping[str, Any], unless: str = "_") -> dict[str, Any]:
    """Return the members whose names do not start with `unless`."""
    return {name: value for name, value in members.items() if not name.startswith(unless)}


def _members(kind: type) -> dict[str, Any]:
    """Return a class's methods, constants and fields, without Python's notes on its origin."""
    methods = {name: v for name, v in vars(kind).items() if isinstance(v, FunctionType)}
    fields = {"__dataclass_fields__": vars(kind).get("__dataclass_fields__")}
    return dict(sorted((_public(vars(kind), unless="__") | methods | fields).items()))
