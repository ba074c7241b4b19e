"""What an ONNX file takes: an array `x`, or each of a table's columns under its name."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from datjax.data.preprocessing import Preprocessing
from datjax.data.preprocessing.tables import TablePreprocessing
from datjax.data.tabular.cells import key
from datjax.inference.onnx.graph import BATCH, Graph, Tensor

SPACE = r"[\s\pZ]"  # in RE2's syntax, which is ONNX's


def declared(form: Preprocessing) -> list[Tensor]:
    """A table's numbers are float64, as a frame has them. An array's are only if they must be."""
    if isinstance(form, TablePreprocessing):
        return [
            Tensor(c.name, (BATCH,), np.dtype(float if c.categories is None else object))
            for c in form.columns
        ]
    return [Tensor("x", (BATCH, *form.raw_shape), np.dtype(float if form.offset else np.float32))]


def raw_rows(graph: Graph, form: Preprocessing) -> Tensor:
    """What `form.convert` makes of the inputs."""
    inputs = declared(form)
    exact = inputs[0].name
    if isinstance(form, TablePreprocessing):
        columns = [
            cells if column.categories is None else _codes(graph, cells, column.categories)
            for cells, column in zip(inputs, form.columns, strict=True)
        ]
        exact = graph.op("Concat", *(graph.op("Unsqueeze", c, [1]) for c in columns), axis=1)
    if form.offset:
        exact = graph.op("Sub", exact, np.array(form.offset))
    return Tensor(graph.cast(exact, form.raw_dtype), (BATCH, *form.raw_shape), form.raw_dtype)


def feed(form: Preprocessing, raw: np.ndarray) -> dict[str, np.ndarray]:
    """The inputs that `raw` rows stand for."""
    exact = raw + np.array(form.offset or 0.0)
    parts = [exact]
    if isinstance(form, TablePreprocessing):
        parts = [
            cells
            if column.categories is None
            else np.array([*column.categories, ""], object)[
                np.nan_to_num(cells, nan=-1).astype(int)
            ]
            for cells, column in zip(exact.T, form.columns, strict=True)
        ]
    return {x.name: part.astype(x.dtype) for x, part in zip(declared(form), parts, strict=True)}


def _codes(graph: Graph, cells: Tensor, categories: Sequence[str]) -> str:
    """Each cell's index in `categories`, or -1.

    ONNX can only look up exact strings, and lower their case only with a locale that a server may
    lack. So cells are matched, with one pattern for each bit of the index plus one.
    """
    patterns, terms = [_spellings(category) for category in categories], []
    for bit in (1 << place for place in range(len(categories).bit_length())):
        either = "|".join(one for number, one in enumerate(patterns, 1) if number & bit)
        matches = graph.op("RegexFullMatch", cells, pattern=f"(?i){SPACE}*(?:{either}){SPACE}*")
        terms.append(graph.op("Where", matches, np.array(float(bit)), np.array(0.0)))
    return graph.op("Sum", graph.op("Expand", np.array(-1.0), graph.sizes([BATCH])), *terms)


def _spellings(category: str) -> str:
    """A pattern for the texts that have its `key`, but for case and the spaces around them."""
    forms = {category, key(category), *(category + end for end in (".0", ".00", ",0", ",00"))}
    forms |= {unicodedata.normalize("NFD", category)}
    same = sorted(form for form in forms if key(form) == key(category))
    return "|".join(f"{SPACE}+".join(map(re.escape, form.split())) for form in same)
