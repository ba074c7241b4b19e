"""A user's NNX module as a Linen one, so that the engine knows one kind of network."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from datjax.support.plugins import Code


class FromNNX(nn.Module):
    """Wrap an NNX module as a Linen one.

    Its `nnx.Param`s are the `params`. All its other arrays but keys are the `batch_stats`.
    """

    code: Code
    dtype: DTypeLike | None = None
    arguments: tuple[tuple[str, Any], ...] = ()

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        fresh = self.is_initializing()
        key = self.make_rng("params") if fresh else jax.random.key(0)
        graph, params, streams, stats = _split(self._built(key, x.shape[1:]))
        for collection, state in {"params": params, "batch_stats": stats}.items():
            if fresh:
                self._store(collection, state)
            else:
                nnx.replace_by_pure_dict(state, dict(self.variables.get(collection, {})))

        stream_key, call_key = jax.random.split(self.make_rng("dropout") if train else key)
        module = nnx.merge(graph, params, _reseeded(streams, stream_key), stats, copy=True)
        (module.train if train else module.eval)()
        features = module(x, **_accepted_arguments(module, train=train, rngs=nnx.Rngs(call_key)))
        if train and self.is_mutable_collection("batch_stats"):
            self._store("batch_stats", _split(module)[-1])
        return features

    @nn.nowrap
    def _built(self, key: Array, input_shape: tuple[int, ...]) -> nnx.Module:
        """Build the user's module. Under `jit`, initial weights are computed only if used."""
        loaded = self.code.load()
        if isinstance(loaded, nnx.Module):
            return loaded
        precision = {} if self.dtype is None else {"dtype": self.dtype}
        optional = _accepted_arguments(loaded, input_shape=input_shape, **precision)
        built = loaded(rngs=nnx.Rngs(key), **(dict(self.arguments) | optional))
        if not isinstance(built, nnx.Module):
            raise TypeError(f"it returns a {type(built).__name__}, not a flax.nnx.Module")
        return built

    @nn.nowrap
    def _store(self, collection: str, state: nnx.State) -> None:
        for name, value in nnx.to_pure_dict(state).items():
            self.put_variable(collection, name, value)


def _split(module: nnx.Module) -> tuple[Any, ...]:
    """Return the graph, and copies of the parameters, the random streams and the rest."""
    graph, *states = nnx.split(module, nnx.Param, nnx.RngState, nnx.Intermediate, ...)
    params, streams, sown, stats = jax.tree.map(lambda leaf: leaf, states)
    return graph, params, nnx.merge_state(streams, sown), stats


def _reseeded(streams: nnx.State, key: Array) -> nnx.State:
    """Derive the streams from `key`, so that dropout follows the run's seed and the step."""

    def reseed(index: int, leaf: Array) -> Array:
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        return jax.random.split(jax.random.fold_in(key, index), leaf.shape)

    leaves, structure = jax.tree.flatten(streams)
    return jax.tree.unflatten(structure, [reseed(*pair) for pair in enumerate(leaves)])


def _accepted_arguments(function: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Return those of the `offered` arguments that `function` takes."""
    parameters = inspect.signature(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    return {name: value for name, value in offered.items() if name in parameters.parameters}
