"""Naming the Python objects in a request, so that the rest of planning sees only names."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import optax

from datjax.algorithms import ALGORITHMS, Algorithm
from datjax.errors import UserError
from datjax.study.baselines import Labelled
from datjax.study.planning.config import Config, Key, L, Variant
from datjax.study.store.spec import CODE_SETTINGS
from datjax.support.names import normalise_name
from datjax.support.plugins import Object, is_code
from datjax.support.plugins.digests import digest
from datjax.support.plugins.installed import is_library
from datjax.support.settings import Distribution
from datjax.training.model_spec import as_object
from datjax.training.optimising import as_transformation


class Objects:
    """The Python objects that a request holds, by the names that stand for them."""

    def __init__(self) -> None:
        self.by_name: dict[str, Object] = {}
        self._algorithms: dict[int, str] = {}
        self._taken = {"all", *map(normalise_name, ALGORITHMS)}

    def named(self, layer: L) -> L:
        """Return `layer` with a name in the place of each object."""
        changed: dict[str, Any] = {
            "set": self._settings(layer.set),
            "default": self._settings(layer.default),
            "grid": {key: self._each(key, values) for key, values in layer.grid.items()},
            "search": {
                key: Distribution(search.kind, self._each(key, search.values))
                for key, search in layer.search.items()
            },
            "on": {tag: self.named(inner) for tag, inner in layer.on.items()},
        }
        if isinstance(layer, Variant):
            changed["algorithm"] = self._algorithm(layer.algorithm)
        if isinstance(layer, Config):
            listed = layer.algorithm or ()
            own_names = [a.name for a in listed if isinstance(a, Algorithm)]
            own_names += [a.rpartition(":")[2] for a in listed if isinstance(a, str) and is_code(a)]
            self._taken.update(normalise_name(name) for name in own_names if name)
            changed["algorithm"] = layer.algorithm and tuple(map(self._algorithm, listed))
            changed["baselines"] = layer.baselines and tuple(map(self._baseline, layer.baselines))
            changed["variant"] = {label: self.named(v) for label, v in layer.variant.items()}
        return layer.model_copy(update=changed)

    def _settings(self, values: dict[Key, Any]) -> dict[Key, Any]:
        return {key: self._each(key, [value])[0] for key, value in values.items()}

    def _each(self, key: Key, values: Sequence[Any]) -> tuple[Any, ...]:
        """Return one setting's `values`, with a name in the place of any network or optimiser."""

        def is_object(value: Any) -> bool:
            runs = callable(value) or isinstance(value, optax.GradientTransformation)
            return runs and normalise_name(key[1]) in CODE_SETTINGS

        values = list(map(as_transformation, values))
        return tuple(self._add(as_object(value)) if is_object(value) else value for value in values)

    def _algorithm(self, algorithm: str | Algorithm) -> str:
        if isinstance(algorithm, str):
            return algorithm
        for name, built_in in ALGORITHMS.items():
            if algorithm == built_in:
                return name
        if id(algorithm) not in self._algorithms:
            if normalise_name(algorithm.name or "") in map(normalise_name, ALGORITHMS):
                raise UserError(f"Two algorithms are both called {algorithm.name!r}. Rename yours.")
            name = algorithm.name or self._free(_suggested_name(algorithm))
            self._algorithms[id(algorithm)] = self._add(as_object(algorithm._replace(name=name)))
        return self._algorithms[id(algorithm)]

    def _baseline(self, baseline: str | Labelled) -> str:
        """Return a baseline's name. An estimator is known by its class and its parameters."""
        if isinstance(baseline, str):
            return baseline
        estimator, label = baseline.estimator, baseline.label
        name = self._free(label or type(estimator).__name__)
        if label not in (None, name):
            raise UserError(f"A baseline cannot be called {label!r}: that name is taken.")
        identity = digest((type(estimator), estimator.get_params(deep=False)))
        return self._add(Object(name, identity, estimator))

    def _free(self, wanted: str) -> str:
        """Take the name `wanted`, with a number after it if it is taken already."""
        names = itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if normalise_name(name) not in self._taken)
        self._taken.add(normalise_name(name))
        return name

    def _add(self, code: Object) -> str:
        self.by_name[code.stored] = code
        return code.stored


def _suggested_name(algorithm: Algorithm) -> str:
    """Return the name of the variable that holds an algorithm, like the NAME of FILE.py:NAME.

    If none does, return the name of its penalty, its step or its settings.
    """
    functions = [f for f in _functions(algorithm) if not is_library(f.__module__ or "__main__")]
    for scope in (*(f.__globals__ for f in functions), vars(sys.modules["__main__"])):
        names = [key for key, value in scope.items() if value is algorithm and key[0] != "_"]
        if names:  # in `for method in (Spread, Gap)`, two variables hold it
            return min(names, key=str.islower)
    telling = (f.__name__ for f in functions if f.__name__ not in ("<lambda>", *Algorithm._fields))
    settings = getattr(algorithm.hparams, "__name__", "").removesuffix("HParams")
    return next(telling, settings.removesuffix("Params") or "own")


def _functions(value: Any) -> Iterator[FunctionType]:
    """Yield the functions within a value, through partials, dictionaries and tuples."""
    match value:
        case FunctionType():
            yield value
        case functools.partial():
            yield from _functions((value.func, *value.args))
        case dict():
            yield from _functions(tuple(value.values()))
        case tuple():
            for part in value:
                yield from _functions(part)
