"""Tables of how a model's threshold, sets or intervals fare in each domain."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datjax.inference.calibrating import CALIBRATION
from datjax.inference.decision_scores import decision_units
from datjax.inference.saved import SavedModel
from datjax.inference.scoring import with_average
from datjax.reporting import terminal
from datjax.reporting.document import MISSING, Entry, Line, Table
from datjax.training.model_spec import ModelSpec

COUNTS = "rows", "positives"


def decision_table(
    spec: ModelSpec, rows: Sequence[Mapping[str, Any]], title: str, notes: Sequence[str] = ()
) -> Table:
    """Return a line for each of `rows`, which have a `domain`, counts and the decisions' scores."""
    units, counts = decision_units(spec), [name for name in COUNTS if name in rows[0]]

    def line(row: Mapping[str, Any]) -> Line:
        scores = [MISSING if row[n] is None else Entry(u.text(row[n])) for n, u in units.items()]
        return Line(row["domain"], [*(Entry(f"{row[name]:,}") for name in counts), *scores])

    header = ["domain", *counts, *units]
    notes = [*_meanings(spec), *notes]
    return Table(title, _caption(spec), header, list(map(line, rows)), notes=notes)


def calibration_text(model: SavedModel) -> str:
    """Return what `calibrate` prints, which is nothing for a temperature alone."""
    if not (stored := model.origin.get(CALIBRATION)):
        return ""
    rows = with_average(stored, decision_units(model.spec))
    note = (
        "Each line is from a model that did not train on that domain. Their average meets the "
        "goal, with a margin. A new domain may differ from it as much as these do, or more."
    )
    table = decision_table(model.spec, rows, "Held-out domains", [note])
    return terminal.as_text([table], styled=True) + "\n"


def _meanings(spec: ModelSpec) -> Iterator[str]:
    """Yield a sentence that explains the columns of each of the model's rules."""
    if positive := spec.positive_class:
        yield (
            f"Sensitivity is the share of {positive!r} rows that are flagged, specificity that of "
            f"the others that are not, and precision that of flagged rows that are {positive!r}."
        )
    if spec.decisions.sets:
        yield "Coverage is the share of rows whose set holds the true class."
    if spec.decisions.intervals:
        yield "Coverage is the share of targets that lie in their interval."


def _caption(spec: ModelSpec) -> str:
    decisions, parts = spec.decisions, []
    if positive := spec.positive_class:
        parts.append(f"positive class {positive!r}")
        if threshold := decisions.threshold:
            watched = spec.classes[threshold.positive]
            parts.append(f"threshold p({watched}) ≥ {threshold.probability:.3g}")
        else:
            parts.append("threshold 0.5")
    if conformal := decisions.conformal:
        parts.append(f"{100 * conformal.coverage:g}% {conformal.noun}")
    return " · ".join([*parts, "shares in %"])
