"""A saved model, adapted to rows of a new domain, of which a few may have labels."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from datjax import adaptation
from datjax.adaptation import MOST_CHANGED, Adaptation, Verdict
from datjax.algorithms.base import HParams, Task
from datjax.core.prior_widths import FOLDS, STEP_LENGTHS
from datjax.data.decisions import Threshold
from datjax.data.labelled_examples import has_label
from datjax.errors import UserError
from datjax.inference import adapted_decisions, prediction
from datjax.inference.adapted_decisions import with_adaptation, without_adaptation
from datjax.inference.adapting_recipe import METHODS, Method, Recipe, checked
from datjax.inference.cut_network import CutNetwork, compiled_logits
from datjax.inference.saved import SavedModel
from datjax.support.messages import abbreviate_list, counted, flags_to_keywords, in_python
from datjax.support.metrics import (
    METRICS,
    RowWeights,
    log_loss,
    log_probabilities,
    weights_of,
    weights_or_ones,
)
from datjax.support.progress import counting
from datjax.training.step import Weights

# More rows add time and little else: there are two numbers to fit for each input.
MOST_ROWS, MOST_ROWS_A_CLASS = 4096, 32
MOST_NUMBERS = 2**29  # that a fit holds at once, which is 2 GB
NUMBERS_A_TIME = 400  # that a network's gradient holds for each time of a signal
MOST_BETWEEN = 0.05  # of the variance of a regression's targets
MOST_ROWS_TO_START = 512  # where labels follow, and correct the start
BATCH, FEW = 256, 32  # rows, and labelled rows, are padded to this times a power of two
LESS_EFFORT = {
    "xla_backend_optimization_level": 1
}  # for a program that compiles longer than it runs
FEWEST_TO_DECLINE, FEWEST_TO_DOUBT = 10, 20  # labels that are all of one class
RARE = 0.3  # a class with a smaller share is not expected to make up a whole domain
LARGE_CHANGE = 0.1  # of the rows' classes: the user is told if the guard has held it back
REMEDIES = {
    Verdict.FEW_ROWS: "Give it more rows.",
    Verdict.SKEWED: "If you know the shares there, give them with --shares.",
    Verdict.SAME_SHARES: "If you know that they differ, give them with --shares.",
    Verdict.OTHER_RANGE: "Give it rows from the whole range of the domain.",
}


class Attempt(NamedTuple):
    """The adapted model, or the guard's reason for declining."""

    model: SavedModel  # the one that was given, if it declined
    declined: str | None = None
    remedy: str = ""  # sentences on what would help
    notes: tuple[str, ...] = ()  # warnings about the adapted model

    def __str__(self) -> str:
        if self.declined:
            earlier = self.model.adapted_to and f"The model is still {self.model.adapted_to}."
            sentences = f"Not adapted, because {self.declined}.", self.remedy, earlier
            return flags_to_keywords(" ".join(filter(None, sentences)))
        adapted, is_regression = self.model.origin["adapted"], bool(self.model.spec.quantities)
        change = f"{adapted['changed']:.1%} of their predictions"
        if is_regression:
            change = f"their predictions by {adapted['changed']:.2f} standard deviations"
        rows = counted(adapted["rows"], "row")
        if not METHODS[adapted["method"]].reads_labels:
            return f"Adapted by {adapted['method']} to {rows}. That changes {change}."
        loss = "mean absolute error" if is_regression else "log loss"
        unlabelled = " The unlabelled rows helped." if adapted["used_unlabelled"] else ""
        no_gain = ", which is no gain" if adapted["loss_after"] >= adapted["loss_before"] else ""
        return (
            f"Adapted to {rows}, with labels for {adapted['labelled']:,}. That changes {change}. "
            f"In cross-validation on the labelled rows, the {loss} goes from "
            f"{adapted['loss_before']:.3g} to {adapted['loss_after']:.3g}{no_gain}.{unlabelled}"
        )


def adapt(
    model: SavedModel,
    raw: np.ndarray,
    recipe: Recipe,
    y: np.ndarray | None = None,
    weights: RowWeights = None,
) -> Attempt:
    """Adapt a model to raw rows. An adapted one starts again from its trained state.

    `y` holds any labels, as `LabelledExamples` does, with gaps for the rows that have none. Of the
    rows' `weights`, only those of the labelled ones count.
    """
    recipe = checked(model, recipe, has_labels=y is not None)
    if not len(raw):
        raise UserError("There are no rows to adapt to.")
    is_labelled = np.zeros(len(raw), bool) if y is None else has_label(y)
    labelled, others = np.flatnonzero(is_labelled), np.flatnonzero(~is_labelled)
    if y is not None and not len(labelled):
        raise UserError(
            f"None of the {counted(len(y), 'row')} has a label. Fill some in, or leave out "
            f"{'labels=' if in_python() else '--label'}."
        )
    used = labelled[sample(model, len(labelled), are_labelled=True)]
    rows = at_cut(model, raw[np.concatenate([used, others[sample(model, len(others))]])])
    trained, notes = without_adaptation(model, lambda one: logits_from_cut(one, rows))
    if y is None:
        attempt = adapt_at_cut(trained, rows, recipe)
    else:
        labels = model.spec.target.encode(y[used])
        if not recipe.force and (objection := _objection_to_labels(trained, rows, labels)):
            return Attempt(model, *objection)
        attempt = adapt_to_labels(trained, rows, labels, recipe, weights_of(weights, used))
    if attempt.declined:
        return attempt._replace(model=model)
    if len(used) < len(labelled):
        notes.append(
            f"Adapting has read {len(used):,} of the {len(labelled):,} labelled rows, drawn at "
            "random. To learn from all of them, add them to the training data as one more domain."
        )
    return attempt._replace(notes=(*notes, *attempt.notes))


def sample(model: SavedModel, count: int, are_labelled: bool = False) -> np.ndarray:
    """Return which of `count` rows to adapt to. They are the same ones every time."""
    task = model.trained.task
    most = most_rows(None if model.spec.adapts_features else task, task.num_classes, are_labelled)
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def most_rows(task: Task | None, outputs: int, are_labelled: bool) -> int:
    """Return how many rows a fit may have. There is no `task` where it sees only last features."""
    numbers = outputs * len(STEP_LENGTHS) if are_labelled else outputs
    if task:
        times = math.prod(task.input_shape[:-1]) if task.by_channel else 0
        numbers += math.prod(task.input_shape) + NUMBERS_A_TIME * times
    fits = FOLDS + 1 if are_labelled else 1
    # A power of two, since the rows are padded to one.
    affordable = 2 ** math.floor(math.log2(MOST_NUMBERS / (fits * numbers)))
    needed = max(adaptation.FEWEST_ROWS, adaptation.ROWS_A_CLASS * outputs)  # by the guard
    wanted = max(MOST_ROWS, MOST_ROWS_A_CLASS * outputs)
    return min(wanted, max(int(affordable), FEW if are_labelled else needed))


def at_cut(model: SavedModel, raw: np.ndarray, prepared: bool = False) -> np.ndarray:
    """Return what an adaptation acts on: prepared rows, or the features of images and texts."""
    form = model.spec.preprocessing
    if not (model.spec.adapts_features or model.spec.feature_scaling):
        return np.asarray(form.apply(raw, np))

    def of_batch(variables: dict[str, Any], raw: Array) -> Array:
        inputs = model.trained_inputs(variables, raw if prepared else form.apply(raw))
        return model.trained.up_to_cut(model.spec.hparams(), model.weights, inputs)

    with counting("Features", len(raw)) as on_rows:
        return prediction.in_batches(model, jax.jit(of_batch), raw, on_rows)


@jax.enable_x64(False)
def adapt_at_cut(model: SavedModel, rows: np.ndarray, recipe: Recipe) -> Attempt:
    """Adapt a model that has no adaptation to rows from `at_cut`, as a `checked` recipe asks."""
    spec, method = model.spec, METHODS[str(recipe.method)]
    if objection := _objection(model, method, recipe):
        return _declined(model, *objection)
    size = _padded_size(len(rows), BATCH)
    options: dict[str, Any] = {"weights": np.arange(size) < len(rows), "guard": not recipe.force}
    if spec.quantities:
        options["explained"] = model.origin["r2"] or 0.0
    else:
        shares = np.array(spec.class_shares or recipe.shares, "f4")
        options |= {"shares": shares, "new_shares": recipe.shares}
    if method.moves_inputs:
        options["movable"] = _movable(model)
        options |= {"accuracy": model.origin.get("accuracy") or 0.0} if spec.classes else {}
    # The limits of the guards on moving are for the logits as they were trained.
    temperature = 1.0 if method.moves_inputs else spec.temperature
    fit = method.for_quantities if spec.quantities else method.for_classes
    hp, padded = spec.hparams(), np.resize(rows, (size, *rows.shape[1:]))
    fitted = _fit(fit, model.trained, hp, model.weights, temperature, padded, options)
    if fitted.declined:
        return _declined(model, fitted.declined, REMEDIES.get(Verdict(int(fitted.verdict)), ""))
    if threshold := spec.decisions.threshold:
        if not recipe.force:
            fitted = _held_back_at(threshold, model, fitted, rows, recipe)
        threshold = adapted_decisions.for_bias(threshold, fitted)
    adapted = with_adaptation(model, fitted, _about(recipe, rows)).with_threshold(threshold)
    before, after = (_logits_with(model, one, rows) for one in (None, fitted))
    return _finished(model, before, adapted, after, *_notes_on_guard(fitted))


@jax.enable_x64(False)
def adapt_to_labels(
    model: SavedModel, rows: np.ndarray, y: np.ndarray, recipe: Recipe, weights: RowWeights = None
) -> Attempt:
    """Adapt a model that has no adaptation to rows from `at_cut`.

    The first of them have the encoded labels `y`, and any `weights`.
    """
    spec, count, method = model.spec, len(y), METHODS[str(recipe.method)]
    # Unequal weights tell as much as fewer rows would, whatever their unit (Kish, 1965).
    weights = weights_or_ones(weights, count)
    weights = weights * (weights.sum() / (weights @ weights))
    # Shuffled, or rows that come sorted in a cycle of five would give each fold one kind.
    order = np.resize(np.random.default_rng(0).permutation(count), _padded_size(count, FEW))
    padded = np.where(np.arange(len(order)) < count, weights[order], 0).astype(np.float32)
    options: dict[str, Any] = {"weights": padded, "movable": _movable(model)}
    options["start"] = _start_without_labels(model, rows) if len(rows) > count else None
    fit = method.for_quantities if spec.quantities else method.for_classes
    network = model.trained, spec.hparams(), model.weights, spec.temperature
    labels = y[order].astype(np.float32 if spec.quantities else np.int32)
    fitted, choice = _fit_to_labels(fit, *network, rows[order], labels, options)

    before, after = (_logits_with(model, one, rows) for one in (None, fitted))
    first, held_out = order[:count], np.asarray(choice.held_out)[:count]
    about = _about(recipe, rows) | {
        "labelled": count,
        "width": float(choice.width),
        "used_unlabelled": bool(choice.used_start),
        "loss_before": _loss(model, y[first], before[first], weights[first]),
        "loss_after": _loss(model, y[first], held_out, weights[first]),
    }
    adapted, notes = with_adaptation(model, fitted, about), list[str]()
    if threshold := spec.decisions.threshold:
        threshold, notes = adapted_decisions.for_labels(threshold, before, after, y, weights)
        adapted = adapted.with_threshold(threshold)
    return _finished(model, before, adapted, after, *_notes_on_labels(model, y), *notes)


def _about(recipe: Recipe, rows: np.ndarray) -> dict[str, Any]:
    """Return what an adapted model's origin says of every adaptation."""
    shares = None if recipe.shares is None else recipe.shares.tolist()
    about = {"method": recipe.method, "rows": len(rows), "source": recipe.source}
    return about | {"shares": shares, "forced": recipe.force}


def _finished(
    trained: SavedModel, before: np.ndarray, adapted: SavedModel, after: np.ndarray, *notes: str
) -> Attempt:
    """Return the attempt that has given `adapted`, from both models' outputs for the new rows."""
    if trained.spec.quantities:
        changes = abs(after - before)
    else:
        changes = trained.spec.decisions.labels(before) != adapted.spec.decisions.labels(after)
    adapted.origin["adapted"]["changed"] = float(changes.mean())
    return Attempt(adapted, notes=(*notes, *adapted_decisions.notes_on_rules(trained, adapted)))


def _declined(model: SavedModel, reason: str, remedy: str) -> Attempt:
    """Return an attempt without labels that has declined."""
    labels = "labels=" if in_python() else "--label COLUMN"
    label_some = f"About 30 labelled rows would do instead: pass them with {labels}."
    return Attempt(model, reason, f"{remedy} {label_some}".strip())


def _held_back_at(
    threshold: Threshold, model: SavedModel, fitted: Adaptation, rows: np.ndarray, recipe: Recipe
) -> Adaptation:
    """Return the longest part of an adaptation that takes few enough rows across the threshold.

    A method's own guard sees only the likeliest class, and so does its evidence for going further.
    """
    # As in that guard, the bias for shares that the user has given is taken on trust.
    bias = 0 * fitted.bias if recipe.shares is None else fitted.bias
    start = fitted._replace(gain=fitted.gain**0, shift=0 * fitted.shift, bias=bias)

    def changed(part: Adaptation) -> float:
        return float(np.mean(decided(part) != at_start))

    def decided(part: Adaptation) -> np.ndarray:
        logits = _logits_with(model, part, rows)
        return adapted_decisions.for_bias(threshold, part).predict(logits, np)

    at_start = decided(start)
    if (whole := changed(fitted)) <= MOST_CHANGED:
        return fitted
    parts = (adaptation.part_way(start, fitted, step / 20) for step in range(19, 0, -1))
    allowed = next((part for part in parts if changed(part) <= MOST_CHANGED), start)
    return allowed._replace(withheld=np.float32(whole))  # type: ignore[arg-type]


def _notes_on_guard(fitted: Adaptation) -> Iterator[str]:
    """Yield a warning if the guard has held back a large change."""
    if fitted.withheld is not None and fitted.withheld > LARGE_CHANGE:
        yield (
            f"Adapting would have changed at least {fitted.withheld:.0%} of the predictions. "
            f"These rows cannot show that this is right, so it was held to {MOST_CHANGED:.0%}. "
            "About 30 labelled rows may gain more, and --force makes the whole change."
        )


def _start_without_labels(model: SavedModel, rows: np.ndarray) -> Adaptation | None:
    """Return the δ that the rows suggest with no guard, for the labels to accept or reject."""
    spec, task = model.spec, model.trained.task
    if len(rows) < adaptation.FEWEST_ROWS or task.numeric == 0:
        return None
    most = max(MOST_ROWS_TO_START, MOST_ROWS_A_CLASS * len(spec.classes))
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:most]]
    size = _padded_size(len(rows), BATCH)
    padded, is_row = np.resize(rows, (size, *rows.shape[1:])), np.arange(size) < len(rows)
    # With two classes, infomax does little but move the boundary, which the labels do better.
    if len(spec.class_shares or ()) <= 2 or spec.settings.get("centre"):
        gain, shift = jax.jit(adaptation.standardising)(padded, is_row, _movable(model))
    else:
        options = {"weights": is_row, "movable": _movable(model)}
        options["shares"] = np.array(spec.class_shares, np.float32)
        gain, shift = _infomax(model.trained, spec.hparams(), model.weights, padded, options)
    return Adaptation(gain, shift, np.float32(0), np.int32(0))  # type: ignore[arg-type]


def _loss(model: SavedModel, y: np.ndarray, outputs: np.ndarray, weights: np.ndarray) -> float:
    """Return the log loss, or the mean absolute error in the user's units."""
    if quantities := model.spec.quantities:
        errors = abs(quantities.decode(outputs) - quantities.decode_labels(y))
        return float(np.average(errors.mean(axis=1), weights=weights))
    return log_loss(y, outputs, weights)


def _objection_to_labels(
    model: SavedModel, rows: np.ndarray, y: np.ndarray
) -> tuple[str, str] | None:
    """Return a reason to decline, with its remedy, if the rows must have been picked by class.

    They are all of one class, which was rare in training or to which the model gives little chance.
    """
    spec = model.spec
    if not (spec.classes and len(y) >= FEWEST_TO_DECLINE and len(set(y.tolist())) == 1):
        return None
    chances = np.exp(log_probabilities(logits_from_cut(model, rows[: len(y)]))[:, y[0]])
    if (
        expected := min(chances.mean(), spec.class_shares[y[0]] if spec.class_shares else 1)
    ) >= RARE:
        return None
    return (
        f"all {len(y):,} labelled rows are of the class {spec.classes[y[0]]!r}, which the model "
        f"expects in {expected:.0%} of rows, and it would learn to predict little else"
    ), "Label rows that are drawn at random. If these were, pass --force."


def _notes_on_labels(model: SavedModel, y: np.ndarray) -> Iterator[str]:
    """Yield a warning if the labelled rows look as if they were picked for their class."""
    if model.spec.classes and len(y) >= FEWEST_TO_DOUBT and len(set(y.tolist())) == 1:
        yield (
            f"All {len(y):,} labelled rows are of the class {model.spec.classes[y[0]]!r}, so the "
            "model now expects little else. If they were picked for their class, label rows "
            "drawn at random instead."
        )


def _padded_size(count: int, least: int) -> int:
    """Return `least` times the power of two that holds `count`, so that few shapes are compiled."""
    return least << (math.ceil(count / least) - 1).bit_length()


def logits_from_cut(model: SavedModel, rows: np.ndarray) -> np.ndarray:
    """Return the logits of a model, adapted or not, for any number of rows from `at_cut`."""
    return _logits_with(model, model.adaptation, rows)


def _logits_with(model: SavedModel, fitted: Adaptation | None, rows: np.ndarray) -> np.ndarray:
    """Return the logits of rows from `at_cut`, with this adaptation in place of the model's."""
    batches = np.resize(rows, (math.ceil(len(rows) / BATCH), BATCH, *rows.shape[1:]))
    network = model.trained, model.spec.hparams(), model.weights, model.spec.temperature
    # In a saved model's form, so that one compiled program serves both.
    fitted = fitted and jax.device_get(fitted._replace(withheld=None))
    logits = [compiled_logits(*network, fitted, batch) for batch in batches]
    return np.concatenate(logits)[: len(rows)]


def movable(task: Task) -> np.ndarray:
    """Return which inputs may move. Categories and flags stay, and a signal's times move alike."""
    if task.by_channel:
        return np.ones(task.delta_shape, bool)
    return np.array(task.numeric is None or np.arange(task.input_shape[0]) < task.numeric)


def _movable(model: SavedModel) -> np.ndarray | bool:
    return model.spec.adapts_features or movable(model.trained.task)


def _objection(model: SavedModel, method: Method, recipe: Recipe) -> tuple[str, str] | None:
    """Return a reason to decline that needs no look at the rows, with its remedy, or None."""
    quantities, lacks_shares = model.spec.quantities, recipe.shares is None
    if quantities and quantities.between > MOST_BETWEEN and not recipe.force:
        return (
            "centring gives a new domain the targets' mean in training, and the training domains "
            f"differ in theirs: that is {quantities.between:.0%} of their variance"
        ), ""
    if not (quantities or model.spec.class_shares) and (lacks_shares or not method.moves_inputs):
        reason = "this model is too old to record its classes' shares in training"
        if not method.moves_inputs:
            return reason, "Train it again."
        return reason, "Train it again, or give the new domain's shares with --shares."
    if method.moves_inputs and model.trained.task.numeric == 0:
        return f"{recipe.method} moves numbers, and this table has only categories", ""
    tried = model.origin.get("rehearsal")
    if tried and method.is_rehearsed and not recipe.force:
        metric, gain = METRICS[tried["metric"]], float(np.mean(list(tried["gains"].values())))
        if gain <= 0:
            return (
                "it did not help on the held-out training domains "
                f"{abbreviate_list(list(tried['gains']))}: their {metric.title} changed by "
                f"{metric.phrase(metric.merit(gain))}"
            ), ""
    return None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _fit(
    method: Callable[..., Adaptation],
    trained: CutNetwork,
    hp: HParams,
    weights: Weights,
    temperature: float,
    rows: Array,
    options: dict[str, Any],
) -> Adaptation:
    f = functools.partial(trained.final_logits, hp, weights, temperature, None)
    return method(f, rows, **options)


@functools.partial(jax.jit, static_argnums=0)
def _infomax(
    trained: CutNetwork, hp: HParams, weights: Weights, rows: Array, options: dict[str, Any]
) -> tuple[Array, Array]:
    """Return only the gain and the shift, so that the guard is not compiled."""
    f = functools.partial(trained.from_cut, hp, weights)
    return adaptation.infomax(f, rows, guard=False, **options)[:2]


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=LESS_EFFORT)
def _fit_to_labels(
    method: Callable[..., tuple[Adaptation, adaptation.Choice]],
    trained: CutNetwork,
    hp: HParams,
    weights: Weights,
    temperature: float,
    rows: Array,
    y: Array,
    options: dict[str, Any],
) -> tuple[Adaptation, adaptation.Choice]:
    f = functools.partial(trained.with_features, hp, weights, temperature)
    return method(f, rows, y, **options)
