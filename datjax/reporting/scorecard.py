"""One model's scores on labelled data: by domain, by class and by confidence."""

import json
from typing import Any

import numpy as np

from datjax.data.decisions import Decisions
from datjax.inference.decision_scores import decision_units
from datjax.inference.scoring import AVERAGE, Scored
from datjax.reporting import terminal
from datjax.reporting.audits import FEW_ROWS, OF_FEW_ROWS
from datjax.reporting.decision_tables import decision_table
from datjax.reporting.document import MISSING, Entry, Line, Table, csv_line
from datjax.reporting.risk_curves import risk_bins, roc_curve
from datjax.support.messages import abbreviate_list
from datjax.support.metrics import BINS, METRICS, PER_CENT, reliability

MOST_CLASSES = 20  # with more, the commonest mistakes stand for the confusion matrix
MISTAKES = 10
RISKS = "predicted", "observed"


def as_table(scored: Scored) -> str:
    spec, rows = scored.model.spec, scored.rows()
    tables = [_scores(scored, rows)]
    if decision_units(spec):
        tables.append(decision_table(spec, rows, "Decisions"))
    if scored.subgroup:
        tables.append(_subgroups(scored))
    if classes := spec.classes:
        tables.append(_confusion(scored) if len(classes) <= MOST_CLASSES else _mistakes(scored))
        tables.append(_risk(scored) if len(classes) == 2 else _reliability(scored))
    elif scored.y.shape[1] > 1:
        tables.append(_by_target(scored))
    return terminal.as_text(tables, styled=True)


def as_json(scored: Scored) -> str:
    content: dict[str, Any] = {"model": scored.model.origin, "scores": scored.rows()}
    if classes := scored.model.spec.classes:
        content |= {"classes": classes, "confusion": scored.confusion().tolist()}
        content |= {"reliability": bins(scored)}
    else:
        content["targets"] = _of_targets(scored)
    if scored.subgroup:
        content["subgroups"] = scored.by_subgroup()
    if positive := scored.model.spec.positive_class:
        content |= {"positive": positive, "risk": risk_bins(scored)}
        content["roc"] = {name: roc_curve(part) for name, part in scored.by_domain()}
    content["decisions"] = scored.model.spec.decisions.described()
    return json.dumps(content, indent=2) + "\n"


def as_csv(scored: Scored) -> str:
    rows = scored.rows()
    return csv_line(rows[0].keys()) + "".join(csv_line(row.values()) for row in rows)


def bins(scored: Scored) -> list[dict[str, Any]]:
    """Return the confidence and accuracy, in per cent, of each reliability bin that holds a row."""
    y, logits, scale = scored.y, scored.logits, PER_CENT.scale
    parts = reliability(y, logits)[0], *reliability(y, logits, scored.weights)
    totals = zip(*(part.tolist() for part in parts), strict=True)
    return [
        {"from": scale * index / BINS, "to": scale * (index + 1) / BINS, "rows": rows}
        | {"confidence": scale * confidence / weight, "accuracy": scale * hits / weight}
        for index, (rows, weight, confidence, hits) in enumerate(totals)
        if rows
    ]


def _scores(scored: Scored, rows: list[dict[str, Any]]) -> Table:
    units, lines = scored.units, []
    for row in rows:
        entries = _entries(scored, row)
        count = Entry(f"{row['rows']:,}", flagged=row["trained_on"])
        lines.append(Line(row["domain"], [count, *entries]))
    seen = list(map(repr, scored.seen))
    warning = (
        f"The model trained on {abbreviate_list(seen)}, so these scores overrate it for a new "
        "domain."
    )
    lower = [name for name, metric in METRICS.items() if name in units and metric.lower_is_better]
    plain = [name for name, unit in units.items() if unit != PER_CENT]
    kind = f"in per cent, except {', '.join(plain)}"
    if not scored.model.spec.classes:
        kind = f"of {abbreviate_list(scored.model.spec.target.names)}"
    if positive := scored.model.spec.positive_class:
        kind += f" · positive class {positive!r}"
    if scored.weights is not None:
        kind += " · weighted rows"
    notes = {
        f"In the {AVERAGE}, every domain counts alike.": len(lines) > 1,
        "Confidence is the mean probability of the likeliest class.": "confidence" in units,
        "If the model was adapted with the labels of some of these rows, the scores overrate it.": (
            scored.model.labelled_rows
        ),
    }
    return Table(
        "Scores",
        f"{kind} · lower is better for {', '.join(lower)}",
        ["domain", "rows", *units],
        lines,
        warnings=[warning] if seen else [],
        notes=[note for note, applies in notes.items() if applies],
    )


def _entries(scored: Scored, row: dict[str, Any]) -> list[Entry]:
    return [MISSING if row[n] is None else Entry(u.text(row[n])) for n, u in scored.units.items()]


def _of_targets(scored: Scored) -> dict[str, dict[str, Any]]:
    """Return each target's own scores, as the mean over the domains."""
    by_target, plain = {}, scored.model.with_spec(decisions=Decisions())
    for i, name in enumerate(scored.model.spec.target.names):
        alone = scored._replace(model=plain, y=scored.y[:, [i]], logits=scored.logits[:, [i]])
        mean = alone.rows()[-1]
        by_target[name] = {key: mean[key] for key in alone.units}
    return by_target


def _by_target(scored: Scored) -> Table:
    one = scored._replace(y=scored.y[:, :1])  # which has the units of any single target
    lines = [Line(name, _entries(one, row)) for name, row in _of_targets(scored).items()]
    return Table("Targets", "the mean over the domains", ["target", *one.units], lines)


def _subgroups(scored: Scored) -> Table:
    """Return the accuracy on each class within each subgroup, from the worst."""
    cells = sorted(scored.by_subgroup(), key=lambda cell: cell["accuracy"])
    lines = [
        Line(
            f"{cell['subgroup']}, {cell['class']}",
            [
                Entry(f"{cell['rows']:,}", flagged=cell["rows"] < FEW_ROWS),
                Entry(PER_CENT.text(cell["accuracy"])),
            ],
        )
        for cell in cells[:MOST_CLASSES]
    ]
    caption = "the share of each class's rows that are predicted rightly (%), from the worst"
    warnings = [OF_FEW_ROWS] if any(line.entries[0].flagged for line in lines) else []
    header = ["subgroup and class", "rows", "accuracy"]
    return Table("Subgroups", caption, header, lines, warnings=warnings)


def _confusion(scored: Scored) -> Table:
    classes = scored.model.spec.classes
    lines = [
        Line(classes[true], [Entry(f"{n:,}", best=guess == true) for guess, n in enumerate(row)])
        for true, row in enumerate(scored.confusion())
    ]
    return Table("Confusion", "rows of each true class, by prediction", ["true", *classes], lines)


def _mistakes(scored: Scored) -> Table:
    """Return the commonest mistakes, which stand for a confusion matrix that is too large."""
    classes, counts = scored.model.spec.classes, scored.confusion()
    np.fill_diagonal(counts, 0)
    order = np.unravel_index(np.argsort(-counts, axis=None, stable=True)[:MISTAKES], counts.shape)
    lines = [
        Line(classes[true], [Entry(classes[guess]), Entry(f"{counts[true, guess]:,}")])
        for true, guess in zip(*order, strict=True)
        if counts[true, guess]
    ]
    caption = "the commonest mistakes; the format json has the matrix" if lines else "no mistakes"
    return Table("Confusion", caption, ["true", "predicted", "rows"], lines)


def _risk(scored: Scored) -> Table:
    lines = [
        Line(
            f"{bin_['from']:.1f} to {bin_['to']:.1f}",
            [Entry(f"{bin_['rows']:,}"), *(Entry(PER_CENT.text(bin_[n])) for n in RISKS)],
        )
        for bin_ in risk_bins(scored)
    ]
    caption = f"by the predicted probability of {scored.model.spec.positive_class!r} (%)"
    return Table("Risk", caption, ["bin", "rows", *RISKS], lines)


def _reliability(scored: Scored) -> Table:
    shares = "confidence", "accuracy"
    lines = [
        Line(
            f"{bin_['from']:.0f} to {bin_['to']:.0f}",
            [Entry(f"{bin_['rows']:,}"), *(Entry(PER_CENT.text(bin_[name])) for name in shares)],
        )
        for bin_ in bins(scored)
    ]
    caption = "by the probability of the predicted class (%)"
    return Table("Reliability", caption, ["bin", "rows", *shares], lines)
