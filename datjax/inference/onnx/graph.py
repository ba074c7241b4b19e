"""An ONNX graph, written one node at a time."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

(BATCH,) = jax.export.symbolic_shape("batch")
Shape = Sequence[Any]  # of integers, and of expressions in `BATCH`


class Tensor(NamedTuple):
    """A value that depends on the graph's inputs. Any other is an array."""

    name: str
    shape: Shape
    dtype: np.dtype


Value = Tensor | np.ndarray


class Graph:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        """The first axis of each input is the batch."""
        self._inputs, self._taken = inputs, {tensor.name for tensor in inputs}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[bytes, onnx.TensorProto] = {}
        self._batch = self.op("Shape", inputs[0], end=1)

    def op(self, kind: str, *inputs: str | Value | list[int], **attributes: Any) -> str:
        """Adds a node, and returns the name of its output. A list is a constant of int64."""
        output = self._fresh(f"{kind}_{len(self._nodes)}")
        names = [self._name(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [output], **attributes))
        return output

    def cast(self, x: str | Value, dtype: Any) -> str:
        return self.op("Cast", x, to=_element_type(dtype))

    def sizes(self, shape: Shape) -> str | list[int]:
        """`shape` as an operator's input, for whatever batch the graph is given."""
        parts = [divmod(n, BATCH) if jax.export.is_symbolic_dim(n) else (0, n) for n in shape]
        per_row, fixed = ([int(part[i]) for part in parts] for i in range(2))
        if not any(per_row):
            return fixed
        return self.op("Add", self.op("Mul", self._batch, per_row), fixed)

    def finished(self, outputs: dict[str, Tensor]) -> onnx.GraphProto:
        """With only what the outputs need. One that has an input's name gains a `_`."""
        named = [tensor._replace(name=self._fresh(name)) for name, tensor in outputs.items()]
        last = [
            helper.make_node("Identity", [old.name], [new.name])
            for old, new in zip(outputs.values(), named, strict=True)
        ]
        needed, nodes = {tensor.name for tensor in named}, []
        for node in reversed(self._nodes + last):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        constants = [constant for constant in self._constants.values() if constant.name in needed]
        return helper.make_graph(
            nodes[::-1], "datjax", _declared(self._inputs), _declared(named), constants
        )

    def _name(self, value: str | Value | list[int]) -> str:
        if isinstance(value, str | Tensor):
            return value.name if isinstance(value, Tensor) else value
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        constant = numpy_helper.from_array(array)
        if (content := constant.SerializeToString()) not in self._constants:
            constant.name = self._fresh(f"constant_{len(self._constants)}")
            self._constants[content] = constant
        return self._constants[content].name

    def _fresh(self, name: str) -> str:
        """Inputs have the names of a user's columns, which may be any."""
        name = next(new for n in itertools.count() if (new := name + "_" * n) not in self._taken)
        self._taken.add(name)
        return name


def _declared(tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, _element_type(dtype), [str(BATCH), *shape[1:]])
        for name, shape, dtype in tensors
    ]


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
