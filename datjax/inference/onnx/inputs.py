"""What an ONNX file takes: an array `x`, or each of a table's columns under its name."""

import numpy as np

from datjax.data.kinds.base import Preprocessing
from datjax.data.kinds.table import Categorical, Numeric, TablePreprocessing
from datjax.inference.onnx.graph import BATCH, Graph, Tensor
from datjax.inference.onnx.spellings import patterns
from datjax.support.former_rules import Former


def declared(form: Preprocessing) -> list[Tensor]:
    """List the file's inputs.

    A table's numbers are float64, as a frame has them. An array's are only if they must be.
    """
    if isinstance(form, TablePreprocessing):
        return [
            Tensor(c.name, (BATCH,), np.dtype(float if c.categories is None else object))
            for c in form.columns
        ]
    return [
        Tensor("x", (BATCH, *form.raw_shape), np.dtype(float if form.offset else form.raw_dtype))
    ]


def raw_rows(graph: Graph, form: Preprocessing) -> Tensor:
    """Add the nodes that do to the inputs what `form.convert` does."""
    inputs = declared(form)
    exact = inputs[0].name
    if isinstance(form, TablePreprocessing):
        pairs = zip(inputs, form.columns, strict=True)
        guesses = Former.GUESSED_CELLS in form.former_rules
        exact = graph.op("Concat", *(_column(graph, x, c, guesses) for x, c in pairs), axis=1)
    if form.offset:
        exact = graph.op("Sub", exact, np.array(form.offset))
    return Tensor(graph.cast(exact, form.raw_dtype), (BATCH, *form.raw_shape), form.raw_dtype)


def feed(form: Preprocessing, raw: np.ndarray) -> dict[str, np.ndarray]:
    """Return the inputs that `raw` rows stand for."""
    exact = raw + np.array(form.offset or 0.0)
    parts = [exact]
    if isinstance(form, TablePreprocessing):
        parts = [_as_user_input(cells, c) for cells, c in zip(exact.T, form.columns, strict=True)]
    return {x.name: part.astype(x.dtype) for x, part in zip(declared(form), parts, strict=True)}


def _as_user_input(cells: np.ndarray, column: Numeric | Categorical) -> np.ndarray:
    """Return a column as a user would pass it, with names in place of the categories' indices."""
    if column.categories is None:
        return cells
    return np.array([*column.categories, ""], object)[np.nan_to_num(cells, nan=-1).astype(int)]


def _column(graph: Graph, tensor: Tensor, column: Numeric | Categorical, guesses: bool) -> str:
    """Return `[row, 1]`: the numbers, or each cell's index among the categories, or else -1.

    Cells are matched to patterns, because ONNX looks up only exact strings, and lowers their case
    only with a locale that a server may lack. One pattern for many would outgrow RE2's memory.
    """
    cells = graph.op("Unsqueeze", tensor, [1])
    if column.categories is None:
        return cells
    known = patterns(("", *column.known), column.verbatim, guesses)
    matches = [graph.op("RegexFullMatch", cells, pattern=pattern) for pattern in known]
    first = graph.op("ArgMax", graph.cast(graph.op("Concat", *matches, axis=1), np.uint8), axis=1)
    return graph.cast(graph.op("Sub", first, [1]), float)
