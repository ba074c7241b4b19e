"""A model's predictions as text. Each format comes a line at a time, however many there are."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len, set_cell_size

from datjax.inference.decision_scores import interval_ends
from datjax.reporting.document import csv_line, inert, printable
from datjax.support.messages import abbreviate_list, counted
from datjax.support.metrics import log_probabilities
from datjax.training.model_spec import ModelSpec

DIGITS = 6  # of a probability, or of a target's deviation; float32 holds no more


class ClassColumns:
    """The columns in which each row's class, probabilities and any set are shown."""

    def __init__(self, spec: ModelSpec, logits: np.ndarray) -> None:
        decisions, self.names = spec.decisions, spec.classes
        self.probabilities, self.labels = (
            np.exp(log_probabilities(logits)),
            decisions.labels(logits),
        )
        self.sets = decisions.sets.members(logits, np) if decisions.sets else None
        # Under a threshold, a terminal shows the probability that is compared with it.
        self.watched = decisions.threshold.positive if decisions.threshold else None
        self.decisions = decisions

    def headings(self, brief: bool) -> list[str]:
        shares = [f"p({name})" for name in self.names]
        if brief:
            shares = ["probability" if self.watched is None else shares[self.watched]]
        sets = ["set"] if brief else [f"set({name})" for name in self.names]
        return ["prediction", *shares, *([] if self.sets is None else sets)]

    def cells(self, row: int, brief: bool) -> list[Any]:
        label, shares = self.names[self.labels[row]], self._shares(row)
        if not brief:
            return [label, *shares, *([] if self.sets is None else map(int, self.sets[row]))]
        share = f"{max(shares):11.3f}" if self.watched is None else f"{shares[self.watched]:.3f}"
        return [label, share, *([] if self.sets is None else [f"{{{', '.join(self._set(row))}}}"])]

    def entry(self, row: int) -> dict[str, Any]:
        shares = dict(zip(self.names, self._shares(row), strict=True))
        entry = {"prediction": self.names[self.labels[row]], "probabilities": shares}
        return entry if self.sets is None else entry | {"set": self._set(row)}

    def _shares(self, row: int) -> list[float]:
        return [float(f"{p:.{DIGITS}g}") for p in self.probabilities[row]]

    def _set(self, row: int) -> list[str]:
        assert self.sets is not None
        return [self.names[number] for number in np.flatnonzero(self.sets[row])]


class TargetColumns:
    """The columns in which each row's quantities and any intervals are shown.

    A lone target is the `prediction`, and its interval goes from `low` to `high`.
    """

    def __init__(self, spec: ModelSpec, predicted: np.ndarray) -> None:
        assert spec.quantities
        self.names, self.decisions = spec.quantities.names, spec.decisions
        self.magnitudes = np.floor(np.log10(spec.quantities.std)).astype(int)
        self.values = {"prediction": predicted}
        if spec.decisions.intervals:
            self.values["low"], self.values["high"] = interval_ends(spec, predicted)

    def headings(self, brief: bool) -> list[str]:
        if len(self.names) == 1:
            return list(self.values)
        ends = [f"{end}({name})" for end in list(self.values)[1:] for name in self.names]
        return [*self.names, *ends]

    def cells(self, row: int, brief: bool) -> list[Any]:
        return [cell for part in self.values for cell in self._rounded(part, row, brief)]

    def entry(self, row: int) -> dict[str, Any]:
        def named(values: list[float]) -> Any:
            return dict(zip(self.names, values, strict=True)) if values[1:] else values[0]

        return {part: named(self._rounded(part, row, brief=False)) for part in self.values}

    def _rounded(self, part: str, row: int, brief: bool) -> list[float]:
        decimals = (3 if brief else DIGITS) - self.magnitudes
        return list(map(round, self.values[part][row].tolist(), decimals.tolist()))


class Predictions(NamedTuple):
    """A model's outputs, with the names of their inputs."""

    model: dict[str, Any]  # where it comes from
    columns: ClassColumns | TargetColumns
    inputs: Sequence[str]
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
        for row, names in enumerate(self.names()):
            yield [*names.values(), *self.columns.cells(row, brief)]


def as_table(predictions: Predictions) -> Iterator[str]:
    lines = [[printable(str(cell)) for cell in line] for line in predictions.lines(brief=True)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(set_cell_size, line, widths)).rstrip() + "\n"


def as_csv(predictions: Predictions) -> Iterator[str]:
    return map(csv_line, predictions.lines(brief=False))


def quoting_note(predictions: Predictions) -> str | None:
    """Return a warning if CSV changes any of the user's own names for the rows."""
    if not (changed := [repr(name) for name in predictions.ids if inert(name) != name]):
        return None
    return (
        f"A spreadsheet would run {counted(len(changed), 'value')} of {predictions.id_column!r} as "
        f"a formula, so the CSV puts an apostrophe before each: {abbreviate_list(changed, 3)}. "
        "Remove it before a join, or use --format json, which keeps them as they are."
    )


def as_json(predictions: Predictions) -> Iterator[str]:
    yield f'{{\n  "model": {json.dumps(predictions.model)},\n'
    if rules := predictions.columns.decisions.described():
        yield f'  "decisions": {json.dumps(rules)},\n'
    yield '  "predictions": ['
    for row, names in enumerate(predictions.names()):
        comma = "," if row else ""
        yield f"{comma}\n    {json.dumps(names | predictions.columns.entry(row))}"
    yield "\n  ]\n}\n"
