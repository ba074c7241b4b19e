"""A JAX function as ONNX nodes: its jaxpr, one primitive at a time.

So preprocessing, networks, algorithms and adaptations each keep their one definition.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from datjax.inference.onnx.graph import Graph, Tensor, Value
from datjax.inference.onnx.primitives import RULES

# Primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def traced(graph: Graph, function: Callable[..., Any], x: Tensor) -> Any:
    """Add `function(x)` to the graph, and return its result with tensors in place of arrays.

    A primitive without a rule raises `NotImplementedError` with its name.
    """
    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(like)
    return jax.tree.unflatten(jax.tree.structure(result), _call(graph, jaxpr, [x]))


def _call(graph: Graph, called: Any, inputs: Sequence[Value]) -> list[Any]:
    """Add a jaxpr's equations to the graph, and return its outputs."""
    jaxpr, constants = getattr(called, "jaxpr", called), getattr(called, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Value:
        like = atom.aval
        return np.asarray(atom.val, like.dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = _apply(graph, equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _apply(graph: Graph, equation: JaxprEqn, inputs: Sequence[Value]) -> Sequence[Value]:
    """Add one equation to the graph, or compute it now if it depends on no input."""
    primitive, params = equation.primitive, equation.params
    if primitive.name in CALLS:
        return _call(graph, params[CALLS[primitive.name]], inputs)
    if primitive.name == "cond" and None in (params.get("branches_platforms") or ()):
        # Of `lax.platform_dependent`, whose default suits a runtime that is not XLA.
        default = params["branches"][params["branches_platforms"].index(None)]
        return _call(graph, default, inputs[1:])
    types: list[Any] = [variable.aval for variable in equation.outvars]
    has_batch = any(jax.export.is_symbolic_dim(size) for like in types for size in like.shape)
    has_batch |= primitive.name == "dim_as_value"
    if not has_batch and not any(isinstance(x, Tensor) for x in inputs):
        result = primitive.bind(*inputs, **params)  # of the weights alone, so it is computed now
        return result if primitive.multiple_results else [result]
    if primitive.name not in RULES:
        raise NotImplementedError(primitive.name)
    result = RULES[primitive.name](graph, *inputs, **params)
    names = result if primitive.multiple_results else [result]
    return [Tensor(name, like.shape, like.dtype) for name, like in zip(names, types, strict=True)]
