"""An ONNX graph, written one node at a time."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

(BATCH,) = jax.export.symbolic_shape("batch")
Shape = Sequence[Any]  # of integers, and of expressions in `BATCH`


class Tensor(NamedTuple):
    """A tensor is a value that depends on the graph's inputs. Any other value is an array."""

    name: str
    shape: Shape
    dtype: np.dtype


Value = Tensor | np.ndarray


class Graph:
    """A graph collects nodes and constants, and gives each a name of its own."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        """The first axis of the first input is the batch."""
        self._inputs, self._taken = inputs, {tensor.name for tensor in inputs}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[bytes, onnx.TensorProto] = {}
        self._batch = self.op("Shape", inputs[0], end=1)

    def op(
        self, kind: str, *inputs: str | Value | list[int], outputs: int = 1, **attributes: Any
    ) -> str:
        """Add a node, and return the name of its first output. A list is a constant of int64."""
        output, *unused = (self._claim_name(f"{kind}_{len(self._nodes)}") for _ in range(outputs))
        names = [self._input_name(value) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [output, *unused], **attributes))
        return output

    def cast(self, x: str | Value, dtype: Any) -> str:
        return self.op("Cast", x, to=_element_type(dtype))

    def sizes(self, shape: Shape) -> str | list[int]:
        """Return `shape` as an operator's input, for whatever batch the graph is given."""
        parts = [divmod(n, BATCH) if jax.export.is_symbolic_dim(n) else (0, n) for n in shape]
        per_row, fixed = ([int(part[i]) for part in parts] for i in range(2))
        if not any(per_row):
            return fixed
        return self.op("Add", self.op("Mul", self._batch, per_row), fixed)

    def finished(self, outputs: dict[str, Tensor]) -> onnx.GraphProto:
        """Return the graph with only what the outputs need. A name that is taken gains a `_`."""
        named = [tensor._replace(name=self._claim_name(name)) for name, tensor in outputs.items()]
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
            nodes[::-1], "datjax", _value_infos(self._inputs), _value_infos(named), constants
        )

    def _input_name(self, value: str | Value | list[int]) -> str:
        """Return the name of a node's input. An array becomes a constant, which is stored once."""
        if isinstance(value, str | Tensor):
            return value.name if isinstance(value, Tensor) else value
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        constant = numpy_helper.from_array(array)
        if (content := constant.SerializeToString()) not in self._constants:
            constant.name = self._claim_name(f"constant_{len(self._constants)}")
            self._constants[content] = constant
        return self._constants[content].name

    def _claim_name(self, name: str) -> str:
        """Claim a free name. Inputs have the names of a user's columns, which may be any."""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _value_infos(tensors: Iterable[Tensor]) -> list[onnx.ValueInfoProto]:
    """Describe inputs or outputs to ONNX, where an axis of any size has a name."""
    return [
        helper.make_tensor_value_info(
            name, _element_type(dtype), [n if isinstance(n, int) else str(n) for n in shape]
        )
        for name, shape, dtype in tensors
    ]


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
