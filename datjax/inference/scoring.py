"""A saved model's scores on labelled examples, by domain."""

import statistics
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datjax.data.inputs import Warn
from datjax.data.labelled_examples import LabelledExamples, Reader
from datjax.data.tabular.cells import Coded, key
from datjax.inference import drift, prediction
from datjax.inference.decision_scores import decision_scores, decision_units
from datjax.inference.saved import SavedModel
from datjax.support.messages import disambiguate
from datjax.support.metrics import (
    METRICS,
    OF_SEVERAL_TARGETS,
    PER_CENT,
    WORST_GROUP,
    Unit,
    metrics_of,
    reliability,
    score,
    weights_of,
)
from datjax.support.progress import counting

AVERAGE = "average"
# The metrics that read only the predicted class, and so follow a threshold
OF_PREDICTED_CLASSES = "accuracy", "balanced-accuracy", "macro-f1", WORST_GROUP


class Scored(NamedTuple):
    """A model's outputs beside the true labels, from which any score follows."""

    model: SavedModel
    logits: np.ndarray  # or a regression's predictions
    y: np.ndarray
    domain: Coded
    subgroup: Coded | None = None
    weights: np.ndarray | None = None
    pooled: Sequence[str] = ()  # as in `LabelledExamples`

    def of_rows(self, rows: np.ndarray) -> "Scored":
        """Return some of the rows, which are still coded among all the domains."""
        domain, subgroup = self.domain.of_rows(rows), self.subgroup and self.subgroup.of_rows(rows)
        weights = weights_of(self.weights, rows)
        logits, y = self.logits[rows], self.y[rows]
        return Scored(self.model, logits, y, domain, subgroup, weights, self.pooled)

    def by_domain(self) -> Iterator[tuple[str, "Scored"]]:
        """Yield each domain's name and its rows."""
        for number, name in enumerate(self.domain.names):
            yield name, self.of_rows(self.domain.codes == number)

    def trained_on(self, domain: str) -> bool:
        """Return whether the model trained on this domain, or on one that is pooled in it."""
        return bool(self._seen_among([domain, *self.pooled]))

    @property
    def seen(self) -> list[str]:
        """The domains of these rows that the model trained on."""
        return self._seen_among([*self.domain.names, *self.pooled])

    def _seen_among(self, domains: Sequence[str]) -> list[str]:
        trained = set(map(key, self.model.spec.training_domains))
        return [name for name in domains if key(name) in trained]

    @property
    def units(self) -> dict[str, Unit]:
        """The unit of each score, by its name."""
        units = {name: m.unit for name, m in metrics_of(self.model.spec.target.task).items()}
        if self.y.ndim == 2 and self.y.shape[1] > 1:
            units[OF_SEVERAL_TARGETS] = METRICS[OF_SEVERAL_TARGETS].unit
        units |= {} if self.subgroup is None else {WORST_GROUP: PER_CENT}
        return units | {"confidence": PER_CENT} if self.model.spec.classes else units

    def score(self, name: str, rows: np.ndarray) -> float | None:
        """Return one score of these rows, in the reports' unit."""
        y, logits, weights = self.y[rows], self.logits[rows], weights_of(self.weights, rows)
        if name == "confidence":
            return _confidence(y, logits, weights)
        if name == WORST_GROUP and self.subgroup is not None:
            y = self.subgroup.codes[rows] * logits.shape[1] + y
        spec = self.model.spec
        if spec.decisions.threshold and name in OF_PREDICTED_CLASSES:
            logits = np.eye(2)[spec.decisions.labels(logits)]
        return METRICS[name].shown(score(name, y, logits, weights, spec.positive_number))

    def _scores(self, rows: np.ndarray) -> dict[str, float | None]:
        weights = weights_of(self.weights, rows)
        of_decisions = decision_scores(self.model.spec, self.y[rows], self.logits[rows], weights)
        return {name: self.score(name, rows) for name in self.units} | of_decisions

    @property
    def score_names(self) -> list[str]:
        """The metrics, and then the scores of the model's decisions."""
        return [*self.units, *decision_units(self.model.spec)]

    def rows(self) -> list[dict[str, Any]]:
        """Return each domain's scores in the reports' units, and then the mean of several."""
        parts = {n: np.flatnonzero(self.domain.codes == i) for i, n in enumerate(self.domain.names)}
        rows = [
            {"domain": name, "rows": len(part), "trained_on": self.trained_on(name)}
            | self._scores(part)
            for name, part in parts.items()
        ]
        return with_average(rows, self.score_names)

    def by_subgroup(self) -> list[dict[str, Any]]:
        """Return the rows and the accuracy of each class in each subgroup, over all domains."""
        if not self.subgroup:
            return []
        classes = self.model.spec.classes
        cells = self.subgroup.codes * len(classes) + self.y
        return [
            {
                "subgroup": self.subgroup.names[cell // len(classes)],
                "class": classes[cell % len(classes)],
                "rows": int(rows),
                "accuracy": self.score("accuracy", cells == cell),
            }
            for cell, rows in zip(*np.unique(cells, return_counts=True), strict=True)
        ]

    def confusion(self) -> np.ndarray:
        """Return the counts of rows, as `[true class, predicted class]`."""
        classes = self.logits.shape[1]
        cells = self.y * classes + self.model.spec.decisions.labels(self.logits)
        return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def with_average(rows: Sequence[dict[str, Any]], scores: Container[str]) -> list[dict[str, Any]]:
    """Return the domains' rows and, of several, one with their mean scores and total counts."""

    def merged(column: str) -> Any:
        values = [row[column] for row in rows]
        if column in scores:
            return _mean(values)
        return any(values) if isinstance(values[0], bool) else sum(values)

    names = [row["domain"] for row in rows]
    own = [r | {"domain": disambiguate(r["domain"], "domain", [AVERAGE], names)} for r in rows]
    average = {column: AVERAGE if column == "domain" else merged(column) for column in rows[0]}
    return [*own, average] if len(rows) > 1 else own


def reader(model: SavedModel, warn: Warn) -> Reader:
    """Return a reader of labelled data in the form that the model trained on."""
    spec = model.spec
    targets = spec.quantities.names if spec.quantities else ()
    return Reader(spec.preprocessing, spec.classes, model.roles or {}, warn, targets)


def scored(model: SavedModel, examples: LabelledExamples, warn: Warn) -> Scored:
    """Run the model on labelled examples, and warn if they have drifted."""
    raw, y, domain, subgroup, weights, pooled = examples
    if message := drift.warning(model, raw):
        warn(message)
    with counting("Predicting", len(raw)) as on_rows:
        outputs = outputs_of(model, raw, domain, on_rows)
    return Scored(model, outputs, y, domain, subgroup, weights, pooled)


def outputs_of(
    model: SavedModel,
    raw: np.ndarray,
    domain: Coded,
    on_rows: Callable[[int], object] = lambda done: None,
) -> np.ndarray:
    """Return the logits or the quantities of rows from any number of domains."""
    if not model.algorithm.eval_batch:
        return prediction.logits(model, raw, on_rows)
    # Its examples affect each other, so it sees one domain at a time, as in evaluation.
    logits = np.empty((len(raw), len(model.spec.target.names)))
    for number in range(len(domain.names)):
        logits[domain.codes == number] = prediction.logits(model, raw[domain.codes == number])
        on_rows(int(np.count_nonzero(domain.codes <= number)))
    return logits


def _confidence(y: np.ndarray, logits: np.ndarray, weights: np.ndarray | None) -> float:
    rows, confidence, _ = reliability(y, logits, weights)
    return PER_CENT.scale * float(confidence.sum() / rows.sum())


def _mean(scores: Sequence[float | None]) -> float | None:
    defined = [score for score in scores if score is not None]
    return statistics.fmean(defined) if defined else None
