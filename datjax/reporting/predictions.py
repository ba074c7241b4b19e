"""A model's predictions as text. Each format comes a line at a time, however many there are."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from datjax.reporting.document import csv_line, printable

DIGITS = 6  # of a probability, or of a target's deviation; float32 holds no more


class ClassColumns(NamedTuple):
    """The columns in which a row of probabilities is shown."""

    names: Sequence[str]

    def headings(self, brief: bool) -> list[str]:
        return ["prediction", *(["probability"] if brief else (f"p({n})" for n in self.names))]

    def cells(self, row: np.ndarray, brief: bool) -> list[Any]:
        shares = [float(f"{p:.{DIGITS}g}") for p in row]
        return [self.names[int(row.argmax())], *([f"{max(shares):11.3f}"] if brief else shares)]

    def entry(self, row: np.ndarray) -> dict[str, Any]:
        label, *shares = self.cells(row, brief=False)
        return {"prediction": label, "probabilities": dict(zip(self.names, shares, strict=True))}


class TargetColumns(NamedTuple):
    """The columns in which a row of quantities is shown. A lone target is the `prediction`."""

    names: Sequence[str]
    std: Sequence[float]

    def headings(self, brief: bool) -> list[str]:
        return list(self.names) if len(self.names) > 1 else ["prediction"]

    def cells(self, row: np.ndarray, brief: bool) -> list[Any]:
        decimals = (3 if brief else DIGITS) - np.floor(np.log10(self.std)).astype(int)
        return list(map(round, row.tolist(), decimals.tolist()))

    def entry(self, row: np.ndarray) -> dict[str, Any]:
        first, *rest = values = self.cells(row, brief=False)
        return {"prediction": dict(zip(self.names, values, strict=True)) if rest else first}


class Predictions(NamedTuple):
    """A model's outputs, with the names of their inputs."""

    model: dict[str, Any]  # where it comes from
    columns: ClassColumns | TargetColumns
    inputs: Sequence[str]
    values: np.ndarray  # [input, class or target]
    id_column: str | None = None
    ids: Sequence[str] = ()

    def names(self) -> Iterator[dict[str, str]]:
        """Yield each input's names: ours, and any of the user's."""
        for index, name in enumerate(self.inputs):
            yield {"input": name} | ({"id": self.ids[index]} if self.id_column else {})

    def lines(self, brief: bool) -> Iterator[list[Any]]:
        """Yield the headings, and then each input's cells. `brief` is for a terminal."""
        headings = self.columns.headings(brief)
        own = "id" if self.id_column in ("input", *headings) else self.id_column
        yield ["input", *filter(None, [own]), *headings]
        for names, row in zip(self.names(), self.values, strict=True):
            yield [*names.values(), *self.columns.cells(row, brief)]


def as_table(predictions: Predictions) -> Iterator[str]:
    lines = [[printable(str(cell)) for cell in line] for line in predictions.lines(brief=True)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(set_cell_size, line, widths)).rstrip() + "\n"


def as_csv(predictions: Predictions) -> Iterator[str]:
    return map(csv_line, predictions.lines(brief=False))


def as_json(predictions: Predictions) -> Iterator[str]:
    yield f'{{\n  "model": {json.dumps(predictions.model)},\n  "predictions": ['
    for index, (names, row) in enumerate(zip(predictions.names(), predictions.values, strict=True)):
        comma = "," if index else ""
        yield f"{comma}\n    {json.dumps(names | predictions.columns.entry(row))}"
    yield "\n  ]\n}\n"
