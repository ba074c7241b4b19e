"""One way to call a network, be it a function or a module of Linen, NNX or Equinox.

None of those libraries is imported here: whoever has such a module has imported its library.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from datjax.core.meshes import is_split, split_like

PyTree = Any
# The arguments by which a module's `__call__` may ask for its mode, with their values in training
MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
    "inference": False,
}


class Network(NamedTuple):
    """A network as two pure functions."""

    # (what a user has of it, a model state or None) -> (params, model state)
    split: Callable[[Any, Any], tuple[PyTree, PyTree]]
    # (params, model state, key, rows) -> (outputs, model state). With no key, it evaluates.
    apply: Callable[[PyTree, PyTree, Array | None, PyTree], tuple[Any, PyTree]]


def as_network(model: Any, stateful: bool = False, axis_name: Hashable | None = None) -> Network:
    """Return a module, or a function of the parameters and the inputs, as a `Network`.

    A `stateful` function is called as `Network.apply` is. `axis_name` is that of any replicas.
    """
    if network := module_network(model, axis_name):
        return network
    if not callable(model):
        raise TypeError(
            "The network must be a function apply(params, x), or a module of Linen, NNX or "
            f"Equinox, and not a {type(model).__name__}."
        )
    if stateful:
        return Network(lambda params, state: (params, () if state is None else state), model)

    def split(params: PyTree, model_state: PyTree) -> tuple[PyTree, PyTree]:
        if model_state is not None:
            raise ValueError(
                "apply(params, x) cannot use a model_state. Pass stateful=True, and write "
                "apply(params, model_state, key, x) -> (logits, model_state)."
            )
        if module_network(params) and not all(map(_is_floating, jax.tree.leaves(params))):
            raise TypeError(
                "This module holds more than parameters. Pass the module itself in place of the "
                "function, as in steps.dat(model, optimiser, ...)."
            )
        return params, None

    return Network(split, lambda params, model_state, key, x: (model(params, x), None))


def module_network(model: Any, axis_name: Hashable | None = None) -> Network | None:
    """Return the `Network` of a module, or None for anything else."""
    if getattr(model, "__name__", None) == "apply" and is_linen(getattr(model, "__self__", None)):
        model = model.__self__
    if is_linen(model):
        return _from_linen(model)
    if _is_instance(model, "flax.nnx", "Module"):
        return _from_nnx(model)
    # Equinox's wrappers of functions, such as `filter_jit`, are modules too.
    is_wrapper = hasattr(model, "__wrapped__") or _is_instance(model, "equinox", "Partial")
    if _is_instance(model, "equinox", "Module") and not is_wrapper:
        return _from_equinox(model, axis_name)
    return None


def is_linen(model: Any) -> bool:
    return _is_instance(model, "flax.linen", "Module")


def call_network(f: Callable[[PyTree], Any], rows: PyTree) -> Any:
    """Return `f(rows)`, where `f` may be an NNX module that changes itself in training.

    NNX forbids that change inside a transformation that was not given the module, such as the
    gradient in δ. There a copy is called, so that an ascent leaves the module's state alone.
    """
    try:
        return f(rows)
    except Exception as error:
        if not _is_instance(error, "flax.errors", "TraceContextError"):
            raise
        if not _is_instance(f, "flax.nnx", "Module"):
            raise TypeError(
                "f calls an NNX module that changes itself in training, as batch norm and dropout "
                "do. Pass the module itself as f, or call nnx.clone(model) inside f, or train "
                "with datjax.steps."
            ) from error
    return sys.modules["flax.nnx"].clone(f)(rows)


def _from_linen(module: Any) -> Network:
    def split(variables: Any, model_state: Any) -> tuple[PyTree, PyTree]:
        if not isinstance(variables, Mapping):
            raise TypeError(
                "A Linen module needs the variables that model.init returns. "
                "Pass them to `init` as the parameters, or to `check` as state."
            )
        if "params" not in variables:  # the content of that collection alone
            return variables, dict(model_state or {})
        others = {name: part for name, part in variables.items() if name != "params"}
        return {"params": variables["params"]}, others | dict(model_state or {})

    def apply(params: PyTree, model_state: PyTree, key: Array | None, x: PyTree) -> Any:
        variables = {**(params if "params" in params else {"params": params}), **model_state}
        mode = _mode(module, training=key is not None)
        if key is None:
            return module.apply(variables, x, **mode), model_state
        # A stream of any other name draws from that of `params`.
        rngs = dict(zip(("dropout", "params"), jax.random.split(key), strict=True))
        with sys.modules["flax.linen"].intercept_methods(_dropout_on_any_mesh):
            outputs, changed = module.apply(
                variables, x, **mode, rngs=rngs, mutable=list(model_state)
            )
        return outputs, dict(changed)

    return Network(split, apply)


def _dropout_on_any_mesh(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Call a Linen method. `Dropout` fails on explicit mesh axes, so it gets automatic ones."""
    is_dropout = _is_instance(context.module, "flax.linen", "Dropout")
    if not (is_dropout and context.method_name == "__call__" and args and is_split(args[0])):
        return call(*args, **kwargs)
    arguments = dict(zip(("inputs", "deterministic", "rng"), args, strict=False)) | kwargs
    x, key = arguments.pop("inputs"), arguments.pop("rng", None)
    key = context.module.make_rng(context.module.rng_collection) if key is None else key
    return split_like(x, lambda x, key: call(x, rng=key, **arguments), x, key)


def _from_nnx(module: Any) -> Network:
    nnx = sys.modules["flax.nnx"]
    kinds = nnx.Param, nnx.RngState, ...
    graph, _, streams, _ = nnx.split(nnx.clone(module), *kinds)

    def split(model: Any, model_state: Any) -> tuple[PyTree, PyTree]:
        if isinstance(model, nnx.State):
            params, rest = nnx.split_state(model, *kinds)[0], nnx.state(module, *kinds)[2]
        elif isinstance(model, nnx.Module):
            params, _, rest = nnx.state(model, *kinds)
        else:
            raise TypeError("For an NNX module, pass the module itself as the parameters.")
        return params, rest if model_state is None else model_state

    def apply(params: PyTree, model_state: PyTree, key: Array | None, x: PyTree) -> Any:
        own_streams = streams if key is None else _reseeded(streams, key)
        model = nnx.merge(graph, params, own_streams, model_state, copy=True)
        arguments = _mode(module, training=key is not None)
        if key is None:
            model.eval()
        if "rngs" in _parameters(module):
            arguments["rngs"] = nnx.Rngs(0 if key is None else key)
        return model(x, **arguments), nnx.state(model, *kinds)[2]

    return Network(split, apply)


def _reseeded(streams: PyTree, key: Array) -> PyTree:
    """Replace each key of an NNX module's random streams with one that derives from `key`."""
    leaves, structure = jax.tree.flatten(streams)
    for index, leaf in enumerate(leaves):
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaves[index] = jax.random.split(jax.random.fold_in(key, index), leaf.shape)
    return jax.tree.unflatten(structure, leaves)


def _from_equinox(module: Any, replica_axis: Hashable | None) -> Network:
    eqx = sys.modules["equinox"]
    fixed = eqx.filter(eqx.nn.delete_init_state(module), eqx.is_inexact_array, inverse=True)
    is_stateful = bool(_parts(module, eqx.nn.StateIndex))
    # Batch norm finds the other examples by the name of the axis that `vmap` maps over.
    names = [norm.axis_name for norm in _parts(module, eqx.nn.BatchNorm)]
    batch_axis = next((name for name in jax.tree.leaves(names) if name != replica_axis), "batch")

    def split(model: Any, model_state: Any) -> tuple[PyTree, PyTree]:
        if isinstance(model, tuple) and model_state is None:  # as `make_with_state` returns them
            model, model_state = model
        if not isinstance(model, eqx.Module):
            raise TypeError("For an Equinox module, pass the module itself as the parameters.")
        if is_stateful and model_state is None:
            try:
                model_state = eqx.nn.State(model)
            except ValueError:
                raise ValueError(
                    "This module has state. Pass the one that eqx.nn.make_with_state returned."
                ) from None
        return eqx.filter(eqx.nn.delete_init_state(model), eqx.is_inexact_array), model_state

    def call(params: PyTree, model_state: PyTree, key: Array | None, x: PyTree) -> Any:
        model, arguments = eqx.combine(params, fixed), _mode(module, training=key is not None)
        if key is None:
            model = eqx.nn.inference_mode(model)
        if "key" in _parameters(module):  # it may split its key even where nothing reads it
            arguments["key"] = jax.random.key(0) if key is None else key
        if is_stateful:  # a `State` can be used only once, so the module gets a copy
            return model(x, jax.tree.map(lambda leaf: leaf, model_state), **arguments)
        return model(x, **arguments), None

    def call_on_each(params: PyTree, model_state: PyTree, key: Array | None, x: PyTree) -> Any:
        keys = None if key is None else jax.random.split(key, len(jax.tree.leaves(x)[0]))
        on_one = functools.partial(call, params, model_state)
        return jax.vmap(on_one, out_axes=(0, None), axis_name=batch_axis)(keys, x)

    def apply(params: PyTree, model_state: PyTree, key: Array | None, x: PyTree) -> Any:
        rows = jax.tree.leaves(x)[0]
        try:
            return split_like(rows, call_on_each, params, model_state, key, x, has_aux=True)
        except AssertionError as error:
            if replica_axis is None or not names:
                raise
            raise TypeError(
                "Under shard_map, JAX can run Equinox's batch norm only with check_vma=False."
            ) from error
        except (TypeError, ValueError) as for_one_example:
            try:  # Equinox's layers take one example, but a user's module may take a batch
                return call(params, model_state, key, x)
            except Exception:
                raise for_one_example from None

    return Network(split, apply)


def _is_floating(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jnp.inexact)


def _parts(tree: PyTree, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _mode(module: Any, training: bool) -> dict[str, Any]:
    """Return the keywords that put a module's `__call__` into training or evaluation."""
    flags = MODE_FLAGS.keys() & _parameters(module)
    return {name: MODE_FLAGS[name] if training else not MODE_FLAGS[name] for name in flags}


def _parameters(module: Any) -> set[str]:
    return set(inspect.signature(type(module).__call__).parameters)


def _is_instance(value: Any, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name))
