"""A model's predictions as text. Each format comes a line at a time, however many there are."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from datjax.reporting.document import inert, printable

DIGITS = 6  # of a probability; float32 holds no more


class Predictions(NamedTuple):
    model: dict[str, Any]  # where it comes from
    classes: Sequence[str]
    inputs: Sequence[str]
    probabilities: np.ndarray  # [input, class]

    def rows(self) -> Iterator[tuple[str, str, list[float]]]:
        for name, row in zip(self.inputs, self.probabilities, strict=True):
            yield name, self.classes[row.argmax()], [float(f"{p:.{DIGITS}g}") for p in row]


def as_table(found: Predictions) -> Iterator[str]:
    lines = [("input", "prediction", "probability")]
    lines += [(printable(n), printable(label), f"{max(p):.3f}") for n, label, p in found.rows()]
    names, labels = (max(cell_len(line[column]) for line in lines) for column in (0, 1))
    for name, label, share in lines:
        yield f"{set_cell_size(name, names)}  {set_cell_size(label, labels)}  {share:>11}\n"


def as_csv(found: Predictions) -> Iterator[str]:
    def line(cells: Iterable[Any]) -> str:
        csv.writer(text := io.StringIO()).writerow(map(inert, cells))
        return text.getvalue().removesuffix("\r\n") + "\n"

    yield line(["input", "prediction", *(f"p({name})" for name in found.classes)])
    for name, label, shares in found.rows():
        yield line([name, label, *shares])


def as_json(found: Predictions) -> Iterator[str]:
    yield f'{{\n  "model": {json.dumps(found.model)},\n  "predictions": ['
    for index, (name, label, shares) in enumerate(found.rows()):
        by_class = dict(zip(found.classes, shares, strict=True))
        entry = {"input": name, "prediction": label, "probabilities": by_class}
        yield f"{',' * bool(index)}\n    {json.dumps(entry)}"
    yield "\n  ]\n}\n"
