"""JAX's primitives in ONNX's operators.

A rule takes the graph, then the primitive's inputs and parameters, and names its output.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datjax.inference.onnx.graph import Graph, Shape, Tensor, Value

Rule = Callable[..., Any]
Axes = Sequence[int]

SAME = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "copy": "Identity",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "stop_gradient": "Identity",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _same_operator(kind: str) -> Rule:
    """Return the rule of a primitive that is exactly the operator `kind`."""
    return lambda g, *inputs, **_: g.op(kind, *inputs)


def _reduction(kind: str) -> Rule:
    """Return the rule of a primitive that reduces over axes, as the operator `kind` does."""
    return lambda g, x, axes, **_: g.op(kind, x, list(axes), keepdims=0, noop_with_empty_axes=1)


def _constant_like(x: Value, number: float) -> np.ndarray:
    """Return `number` as a constant of the type of `x`."""
    return np.array(number, x.dtype)


def _transpose(g: Graph, x: str | Value, permutation: Axes) -> str:
    return g.op("Transpose", x, perm=list(map(int, permutation)))


def _squeeze(g: Graph, x: str | Value, dimensions: Axes) -> str:
    return g.op("Squeeze", x, list(dimensions)) if dimensions else g.op("Identity", x)


def _reshape(g: Graph, x: Value, new_sizes: Shape, dimensions: Axes | None, **_: Any) -> str:
    ordered = _transpose(g, x, dimensions) if dimensions else x
    return g.op("Reshape", ordered, g.sizes(new_sizes), allowzero=1)


def _broadcast(g: Graph, x: Value, shape: Shape, broadcast_dimensions: Axes, **_: Any) -> str:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    of_rank = g.op("Unsqueeze", x, new) if new else g.op("Identity", x)
    grows = math.prod(shape) != math.prod(x.shape)
    return g.op("Expand", of_rank, g.sizes(shape)) if grows else of_rank


def _concatenate(g: Graph, *parts: Value, dimension: int) -> str:
    filled = [part for part in parts if part.shape[dimension] != 0]  # a table may lack a kind
    return g.op("Concat", *filled, axis=dimension)


def _slice(
    g: Graph, x: Value, start_indices: Shape, limit_indices: Shape, strides: Axes | None = None
) -> str:
    axes, steps = list(range(len(x.shape))), list(strides or [1] * len(x.shape))
    return g.op("Slice", x, g.sizes(start_indices), g.sizes(limit_indices), axes, steps)


def _split(g: Graph, x: Value, sizes: Shape, axis: int) -> list[str]:
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [g.op("Slice", x, g.sizes([start]), g.sizes([end]), [axis]) for start, end in spans]


def _dynamic_slice(g: Graph, x: Value, *starts: Any, slice_sizes: Shape) -> str:
    if any(isinstance(start, Tensor) for start in starts):
        raise NotImplementedError("dynamic_slice, at a place that depends on the input")
    ends = [int(start) + size for start, size in zip(starts, slice_sizes, strict=True)]
    return _slice(g, x, starts, ends)


def _gather(
    g: Graph, x: Value, indices: Value, dimension_numbers: Any, slice_sizes: Shape, **_: Any
) -> str:
    """Translate a slice at a fixed place, or a choice of single places along some axes."""
    kept, collapsed, indexed = dimension_numbers[:3]
    if len(indices.shape) == 1 and not isinstance(indices, Tensor):
        place = dict(zip(indexed, np.asarray(indices), strict=True))
        starts = [place.get(axis, 0) for axis in range(len(x.shape))]
        return _squeeze(g, _dynamic_slice(g, x, *starts, slice_sizes=slice_sizes), collapsed)
    whole = tuple(1 if axis in indexed else size for axis, size in enumerate(x.shape))
    if sorted(indexed) != sorted(collapsed) or tuple(slice_sizes) != whole:
        raise NotImplementedError("gather, of parts of an axis")
    of_indices = [i for i in range(len(kept) + len(indices.shape) - 1) if i not in kept]
    if len(indexed) == 1:
        (axis,) = indexed
        taken = g.op("Gather", x, _squeeze(g, indices, [-1]), axis=axis)
        return _transpose(g, taken, np.argsort([*kept[:axis], *of_indices, *kept[axis:]]).tolist())
    others = [axis for axis in range(len(x.shape)) if axis not in indexed]
    taken = g.op("GatherND", _transpose(g, x, [*indexed, *others]), g.cast(indices, np.int64))
    return _transpose(g, taken, np.argsort([*of_indices, *kept]).tolist())


def _pad(g: Graph, x: Value, fill: Value, padding_config: Sequence[Axes]) -> str:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise NotImplementedError("pad, between entries")
    return g.op("Pad", x, [*before, *after], fill)


def _dot(g: Graph, x: Value, y: Value, dimension_numbers: Any, **_: Any) -> str:
    """Translate a product to MatMul, which more runtimes have than Einsum, and compute faster."""
    (x_summed, y_summed), (x_shared, y_shared) = (map(list, pair) for pair in dimension_numbers)
    if (x_summed, y_summed, x_shared, len(y.shape)) == ([len(x.shape) - 1], [0], [], 2):
        return g.op("MatMul", x, y)  # a dense layer
    x_free = [axis for axis in range(len(x.shape)) if axis not in x_summed + x_shared]
    y_free = [axis for axis in range(len(y.shape)) if axis not in y_summed + y_shared]
    left = _as_matrices(g, x, x_shared, rows=x_free, columns=x_summed)
    right = _as_matrices(g, y, y_shared, rows=y_summed, columns=y_free)
    shape = [*(x.shape[axis] for axis in x_shared + x_free), *(y.shape[axis] for axis in y_free)]
    return g.op("Reshape", g.op("MatMul", left, right), g.sizes(shape), allowzero=1)


def _as_matrices(g: Graph, x: Value, stacked: Axes, rows: Axes, columns: Axes) -> str:
    """Rearrange `x` as a stack of matrices, with these axes along each matrix's two sides."""
    sides = [math.prod(x.shape[axis] for axis in side) for side in (rows, columns)]
    shape = [*(x.shape[axis] for axis in stacked), *sides]
    return _reshape(g, x, shape, [*stacked, *rows, *columns])


def _maximum(g: Graph, x: Value, y: Value) -> str:
    """Translate a maximum, and name a ReLU as such, which a runtime joins to the layer before."""
    is_relu = not isinstance(y, Tensor) and y.shape == () and y == 0 and x.dtype == np.float32
    return g.op("Relu", x) if is_relu else g.op("Max", x, y)


def _convolve(g: Graph, x: Value, kernel: Value, **params: Any) -> str:
    if max(*params["lhs_dilation"], params["batch_group_count"]) > 1:
        raise NotImplementedError("conv_general_dilated, transposed")
    x_axes, kernel_axes, out_axes = params["dimension_numbers"]  # each in ONNX's order
    before, after = zip(*params["padding"], strict=True)
    convolved = g.op(
        "Conv",
        _transpose(g, x, x_axes),
        _transpose(g, kernel, kernel_axes),
        strides=params["window_strides"],
        pads=[*before, *after],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return _transpose(g, convolved, np.argsort(out_axes).tolist())


def _pool(g: Graph, kind: str, x: Value, fill: float, params: dict[str, Any]) -> str:
    """Translate a pool, whose axes follow the second in ONNX and the first in Flax."""
    window, strides = params["window_dimensions"], params["window_strides"]
    ends = window[0], window[-1], strides[0], strides[-1]
    if len(window) < 3 or max(*ends, *params["base_dilation"], *params["window_dilation"]) > 1:
        raise NotImplementedError("reduce_window, dilated or across channels")
    padded = _pad(g, x, _constant_like(x, fill), [(*sides, 0) for sides in params["padding"]])
    axes = [0, len(window) - 1, *range(1, len(window) - 1)]
    pooled = g.op(
        kind, _transpose(g, padded, axes), kernel_shape=window[1:-1], strides=strides[1:-1]
    )
    return _transpose(g, pooled, np.argsort(axes).tolist())


def _sum_pool(g: Graph, x: Value, **params: Any) -> str:
    """Translate a sum over windows, which ONNX lacks, to their mean times their size."""
    count = _constant_like(x, math.prod(params["window_dimensions"]))
    return g.op("Mul", _pool(g, "AveragePool", x, 0, params), count)


RULES: dict[str, Rule] = {name: _same_operator(kind) for name, kind in SAME.items()} | {
    "argmax": lambda g, x, axes, index_dtype: g.cast(
        g.op("ArgMax", x, axis=axes[0], keepdims=0), index_dtype
    ),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": lambda g, x, new_dtype, **_: g.cast(x, new_dtype),
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda g, x, **_: g.op("Sub", _constant_like(x, 1), g.op("Erf", x)),
    "expm1": lambda g, x, **_: g.op("Sub", g.op("Exp", x), _constant_like(x, 1)),
    "gather": _gather,
    "integer_pow": lambda g, x, y: g.op("Pow", x, _constant_like(x, y)),
    "is_finite": lambda g, x: g.op("Less", g.op("Abs", x), _constant_like(x, np.inf)),
    "log1p": lambda g, x, **_: g.op("Log", g.op("Add", x, _constant_like(x, 1))),
    "max": _maximum,
    "ne": lambda g, x, y: g.op("Not", g.op("Equal", x, y)),
    "pad": _pad,
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_window_max": lambda g, x, **params: _pool(g, "MaxPool", x, -np.inf, params),
    "reduce_window_sum": _sum_pool,
    "reshape": _reshape,
    "rsqrt": lambda g, x, **_: g.op("Reciprocal", g.op("Sqrt", x)),
    "select_n": lambda g, which, if_not, if_so: g.op("Where", which, if_so, if_not),
    "slice": _slice,
    "split": _split,
    "square": lambda g, x, **_: g.op("Mul", x, x),
    "squeeze": _squeeze,
    "stack": lambda g, *parts, axis: g.op(
        "Concat", *(g.op("Unsqueeze", part, [axis]) for part in parts), axis=axis
    ),
    "tile": lambda g, x, reps: g.op("Tile", x, g.sizes(reps)),
    "transpose": _transpose,
    "unstack": lambda g, x, axis: [
        g.op("Gather", x, np.array(i), axis=axis) for i in range(x.shape[axis])
    ],
}
