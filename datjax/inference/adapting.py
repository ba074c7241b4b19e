"""A saved model, adapted to rows of a new domain, of which a few may have labels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from datjax import adaptation
from datjax.adaptation import Adaptation, Verdict
from datjax.algorithms.base import HParams, Task
from datjax.data.labelled_examples import has_label
from datjax.errors import UserError
from datjax.inference import prediction
from datjax.inference.adapted_decisions import with_fitting_decisions
from datjax.inference.cut_network import CutNetwork, compiled_logits
from datjax.inference.saved import ADAPTATION, BY_LABELS, SavedModel
from datjax.support.messages import abbreviate_list, counted, flags_to_keywords, in_python
from datjax.support.metrics import METRICS, log_loss
from datjax.support.names import choose
from datjax.support.progress import counting
from datjax.training.flatten import to_arrays
from datjax.training.step import Weights

METHODS: dict[str, Callable[..., Adaptation]] = {
    method.__name__: method for method in (adaptation.infomax, adaptation.centre, adaptation.prior)
}
# More rows add time and little else: there are two numbers to fit for each input.
MOST_ROWS, MOST_ROWS_A_CLASS = 4096, 32
MOST_BETWEEN = 0.05  # of the variance of a regression's targets
MOST_ROWS_TO_START = 512  # where labels follow, and correct the start
BATCH, FEW = 256, 32  # rows, and labelled rows, are padded to this times a power of two
LESS_EFFORT = {
    "xla_backend_optimization_level": 1
}  # for a program that compiles longer than it runs
FEWEST_TO_DOUBT = 20  # labels that are all of one class
REMEDIES = {
    Verdict.FEW_ROWS: "Give it more rows.",
    Verdict.SKEWED: "If you know the shares there, give them with --shares.",
    Verdict.SAME_SHARES: "If you know that they differ, give them with --shares.",
    Verdict.OTHER_RANGE: "Give it rows from the whole range of the domain.",
}


class Recipe(NamedTuple):
    """How a model is to be adapted."""

    method: str | None = None  # by default `centre` for a model that was trained for it
    shares: Any = None  # of the classes in the new domain: by name, or in the classes' order
    force: bool = False
    source: str | None = None  # what the rows are called


class Attempt(NamedTuple):
    """The adapted model, or the guard's reason for declining."""

    model: SavedModel  # the one that was given, if it declined
    declined: str | None = None
    remedy: str = ""  # a sentence on what would help, besides labels
    notes: tuple[str, ...] = ()  # warnings about the adapted model

    def __str__(self) -> str:
        if self.declined:
            labels = "labels=" if in_python() else "--label COLUMN"
            label_some = f"About 30 labelled rows would do instead: pass them with {labels}."
            sentences = f"Not adapted, because {self.declined}.", self.remedy, label_some
            return flags_to_keywords(" ".join(filter(None, sentences)))
        adapted, is_regression = self.model.origin["adapted"], bool(self.model.spec.quantities)
        change = f"{adapted['changed']:.1%} of their predictions"
        if is_regression:
            change = f"their predictions by {adapted['changed']:.2f} standard deviations"
        rows = counted(adapted["rows"], "row")
        if adapted["method"] != BY_LABELS:
            return f"Adapted by {adapted['method']} to {rows}. That changes {change}."
        loss = "mean absolute error" if is_regression else "log loss"
        unlabelled = " The unlabelled rows helped." if adapted["used_unlabelled"] else ""
        return (
            f"Adapted to {rows}, with labels for {adapted['labelled']:,}. That changes {change}. "
            f"In cross-validation on the labelled rows, the {loss} goes from "
            f"{adapted['loss_before']:.3g} to {adapted['loss_after']:.3g}.{unlabelled}"
        )


def adapt(
    model: SavedModel, raw: np.ndarray, recipe: Recipe, y: np.ndarray | None = None
) -> Attempt:
    """Adapt a model to raw rows. An adapted one starts again from its trained state.

    `y` holds any labels, as `LabelledExamples` does, with gaps for the rows that have none.
    """
    recipe = checked(model, recipe, has_labels=y is not None)
    if not len(raw):
        raise UserError("There are no rows to adapt to.")
    if y is None:
        return adapt_at_cut(model, at_cut(model, raw[sample(model, len(raw))]), recipe)
    labelled, others = np.flatnonzero(has_label(y)), np.flatnonzero(~has_label(y))
    if not len(labelled):
        raise UserError(
            f"None of the {counted(len(y), 'row')} has a label. Fill some in, or leave out "
            f"{'labels=' if in_python() else '--label'}."
        )
    used, others = (own[sample(model, len(own))] for own in (labelled, others))
    rows = at_cut(model, raw[np.concatenate([used, others])])
    attempt = adapt_to_labels(model, rows, model.spec.target.encode(y[used]), recipe)
    if len(used) == len(labelled):
        return attempt
    too_many = (
        f"Adapting has read {len(used):,} of the {len(labelled):,} labelled rows, drawn at random. "
        "To learn from all of them, add them to the training data as one more domain."
    )
    return attempt._replace(notes=(too_many, *attempt.notes))


def checked(model: SavedModel, recipe: Recipe, has_labels: bool = False) -> Recipe:
    """Return the recipe with its method chosen and its shares as an array, or refuse it."""
    centred = model.spec.settings.get("centre", False)
    default = "centre" if centred or model.spec.quantities else "infomax"
    method = recipe.method or (BY_LABELS if has_labels else default)
    method = choose(str(method), [*METHODS, BY_LABELS], "method of adapting")
    if has_labels or method == BY_LABELS:
        _check_use_of_labels(recipe._replace(method=method), has_labels)
        return recipe._replace(method=method)
    if method != "centre" or recipe.shares is not None:
        model.spec.require_classes("--shares" if method == "centre" else method)
    if method == "centre" and not centred:
        labels = "labels=" if in_python() else "--label COLUMN"
        by_infomax = "by infomax, or " if model.spec.classes else ""
        raise UserError(
            "centre needs a model that was trained on centred domains, and this one was not. "
            f"Train it with {'centre=True' if in_python() else '--adapt centre'}. Or adapt it "
            f"{by_infomax}with a few labelled rows and {labels}."
        )
    shares = None if recipe.shares is None else _in_order(model, recipe.shares)
    return recipe._replace(method=method, shares=shares)


def _check_use_of_labels(recipe: Recipe, has_labels: bool) -> None:
    """Refuse labels beside what would ignore them, and the method that needs them without any."""
    if not has_labels:
        how = "labels=y" if in_python() else "datjax adapt MODEL DATA --label COLUMN"
        raise UserError(f"The method labels needs some. Give them as in {how}.")
    if recipe.method != BY_LABELS:
        raise UserError(f"{recipe.method} reads no labels. Leave out the method, or the labels.")
    if recipe.shares is not None or recipe.force:
        raise UserError(
            "--shares and --force are for adapting without labels. With labels, those tell the "
            "classes' shares, and there is no guard."
        )


def sample(model: SavedModel, count: int) -> np.ndarray:
    """Return which of `count` rows to adapt to. They are the same ones every time."""
    most = max(MOST_ROWS, MOST_ROWS_A_CLASS * len(model.spec.classes))
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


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
    """Adapt a model to rows from `at_cut`, as a `checked` recipe asks."""
    spec, method = model.spec, recipe.method
    if objection := _objection(model, recipe):
        return Attempt(model, *objection)
    size = _padded_size(len(rows), BATCH)
    options: dict[str, Any] = {"weights": np.arange(size) < len(rows), "guard": not recipe.force}
    if method != "prior":
        options["movable"] = _movable(model)
    if spec.quantities:
        fit: Callable[..., Adaptation] = adaptation.centre_quantities
        options["explained"] = model.origin["r2"] or 0.0
    else:
        fit, shares = METHODS[str(method)], np.array(spec.class_shares or recipe.shares, "f4")
        options |= {"shares": shares, "new_shares": recipe.shares}
        options |= {} if method == "prior" else {"accuracy": model.origin.get("accuracy") or 0.0}
    # The other guards' limits are for the logits as they were trained.
    temperature = spec.temperature if method == "prior" else 1.0
    hp, padded = spec.hparams(), np.resize(rows, (size, *rows.shape[1:]))
    fitted, changed = _fit(fit, model.trained, hp, model.weights, temperature, padded, options)
    if fitted.declined:
        return Attempt(model, fitted.declined, REMEDIES.get(Verdict(int(fitted.verdict)), ""))
    about: dict[str, Any] = {"method": method, "rows": len(rows), "source": recipe.source}
    about |= {"shares": None if recipe.shares is None else recipe.shares.tolist()}
    about |= {"forced": recipe.force, "changed": float(changed)}
    return _finished(model, _with_adaptation(model, fitted, about), rows)


@jax.enable_x64(False)
def adapt_to_labels(model: SavedModel, rows: np.ndarray, y: np.ndarray, recipe: Recipe) -> Attempt:
    """Adapt a model to rows from `at_cut`, of which the first have the encoded labels `y`."""
    spec, count = model.spec, len(y)
    # Shuffled, or rows that come sorted in a cycle of five would give each fold one kind.
    order = np.resize(np.random.default_rng(0).permutation(count), _padded_size(count, FEW))
    options = {"weights": np.arange(len(order)) < count, "movable": _movable(model)}
    start = _start_without_labels(model, rows) if len(rows) > count else None
    network = model.trained, spec.hparams(), model.weights, spec.temperature
    labels = y[order].astype(np.float32 if spec.quantities else np.int32)
    fitted, choice = _fit_to_labels(*network, rows[order], labels, options | {"start": start})

    about = {"method": BY_LABELS, "rows": len(rows), "source": recipe.source}
    adapted = _with_adaptation(model, fitted, about | {"shares": None, "forced": False})
    # In this form, the trained model shares the adapted one's compiled program.
    unchanged = Adaptation(*map(np.full_like, fitted, (1, 0, 0, 0, 1, 0)))
    trained = _with_adaptation(model, unchanged, about)
    before, after = logits_from_cut(trained, rows), logits_from_cut(adapted, rows)
    first = order[:count]
    adapted.origin["adapted"] |= {
        "changed": float(_change(before, after, bool(spec.quantities)).mean()),
        "labelled": count,
        "width": float(choice.width),
        "used_unlabelled": bool(choice.used_start),
        "loss_before": _loss(model, y[first], before[first]),
        "loss_after": _loss(model, y[first], np.asarray(choice.held_out)[:count]),
    }
    attempt = _finished(model, adapted, rows, y)
    return attempt._replace(notes=(*_notes_on_labels(model, y), *attempt.notes))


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


def _loss(model: SavedModel, y: np.ndarray, outputs: np.ndarray) -> float:
    """Return the log loss, or the mean absolute error in the user's units."""
    if quantities := model.spec.quantities:
        return float(abs(quantities.decode(outputs) - quantities.decode_labels(y)).mean())
    return log_loss(y, outputs)


def _notes_on_labels(model: SavedModel, y: np.ndarray) -> Iterator[str]:
    """Yield a warning if the labelled rows look as if they were picked for their class."""
    if model.spec.classes and len(y) >= FEWEST_TO_DOUBT and len(set(y.tolist())) == 1:
        yield (
            f"All {len(y):,} labelled rows are of the class {model.spec.classes[y[0]]!r}, so the "
            "model now expects little else. If they were picked for their class, label rows "
            "drawn at random instead."
        )


def _with_adaptation(model: SavedModel, fitted: Adaptation, about: dict[str, Any]) -> SavedModel:
    """Return the model with this adaptation in the place of any other."""
    arrays = {name: a for name, a in model.arrays.items() if not name.startswith(f"{ADAPTATION}/")}
    arrays |= to_arrays({ADAPTATION: fitted._asdict()})
    return dataclasses.replace(model, arrays=arrays, origin=model.origin | {"adapted": about})


def _finished(before: SavedModel, adapted: SavedModel, rows: np.ndarray, y: Any = ()) -> Attempt:
    """Return the attempt that has given this model, once its threshold suits it."""
    model, notes = with_fitting_decisions(
        before, adapted, lambda one: logits_from_cut(one, rows), y
    )
    return Attempt(model, notes=tuple(notes))


def _padded_size(count: int, least: int) -> int:
    """Return `least` times the power of two that holds `count`, so that few shapes are compiled."""
    return least << (math.ceil(count / least) - 1).bit_length()


def logits_from_cut(model: SavedModel, rows: np.ndarray) -> np.ndarray:
    """Return the logits of a model, adapted or not, for any number of rows from `at_cut`."""
    batches = np.resize(rows, (math.ceil(len(rows) / BATCH), BATCH, *rows.shape[1:]))
    network = model.trained, model.spec.hparams(), model.weights, model.spec.temperature
    logits = [compiled_logits(*network, model.adaptation, batch) for batch in batches]
    return np.concatenate(logits)[: len(rows)]


def movable(task: Task) -> np.ndarray:
    """Return which inputs may move. Categories and flags stay, and a signal's times move alike."""
    if task.by_channel:
        return np.ones(task.delta_shape, bool)
    return np.array(task.numeric is None or np.arange(task.input_shape[0]) < task.numeric)


def _movable(model: SavedModel) -> np.ndarray | bool:
    return model.spec.adapts_features or movable(model.trained.task)


def _objection(model: SavedModel, recipe: Recipe) -> tuple[str, str] | None:
    """Return a reason to decline that needs no look at the rows, with its remedy, or None."""
    quantities, lacks_shares = model.spec.quantities, recipe.shares is None
    if quantities and quantities.between > MOST_BETWEEN and not recipe.force:
        return (
            "centring gives a new domain the targets' mean in training, and the training domains "
            f"differ in theirs: that is {quantities.between:.0%} of their variance"
        ), ""
    if not (quantities or model.spec.class_shares) and (lacks_shares or recipe.method == "prior"):
        reason = "this model is too old to record its classes' shares in training"
        if recipe.method == "prior":
            return reason, "Train it again."
        return reason, "Train it again, or give the new domain's shares with --shares."
    if recipe.method != "prior" and model.trained.task.numeric == 0:
        return f"{recipe.method} moves numbers, and this table has only categories", ""
    tried = model.origin.get("rehearsal")
    if tried and recipe.method == "infomax" and not recipe.force:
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
) -> tuple[Adaptation, Array]:
    """Return the adaptation, and the share of predictions that it changes or their mean change."""

    def f(rows: Array) -> Array:
        return trained.from_cut(hp, weights, rows) / temperature

    fitted = method(f, rows, **options)
    before, after = f(rows), fitted.apply(f, rows)
    return fitted, _change(before, after, trained.task.regression).mean(where=options["weights"])


def _change(before: Any, after: Any, is_regression: bool) -> Any:
    """Return how far each row's prediction has moved, or whether its class has changed."""
    if is_regression:
        return abs(after - before).mean(axis=-1)
    return after.argmax(axis=-1) != before.argmax(axis=-1)


@functools.partial(jax.jit, static_argnums=0)
def _infomax(
    trained: CutNetwork, hp: HParams, weights: Weights, rows: Array, options: dict[str, Any]
) -> tuple[Array, Array]:
    """Return only the gain and the shift, so that the guard is not compiled."""
    f = functools.partial(trained.from_cut, hp, weights)
    return adaptation.infomax(f, rows, guard=False, **options)[:2]


@functools.partial(jax.jit, static_argnums=0, compiler_options=LESS_EFFORT)
def _fit_to_labels(
    trained: CutNetwork,
    hp: HParams,
    weights: Weights,
    temperature: float,
    rows: Array,
    y: Array,
    options: dict[str, Any],
) -> tuple[Adaptation, adaptation.Choice]:
    f = functools.partial(trained.with_features, hp, weights, temperature)
    return adaptation.from_labels(f, rows, y, **options)


def _in_order(model: SavedModel, shares: Any) -> np.ndarray:
    """Return `--shares` in the classes' order. Counts serve too, and an unnamed class has 0."""
    classes = model.spec.classes
    if isinstance(shares, Mapping) or hasattr(shares, "keys"):
        labels = dict(zip(model.output_names, classes, strict=True))
        named = {
            labels.get(name) or choose(str(name), classes, "class"): share
            for name, share in shares.items()
        }
        shares = [named.get(name, 0) for name in classes]
    try:
        array = np.array(shares, np.float32)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.shape != (len(classes),) or not (array.min() >= 0 and 0 < array.sum() < np.inf):
        raise UserError(
            "--shares takes a number, 0 or more, for each of the classes "
            f"{abbreviate_list(classes)}."
        )
    return array / array.sum()
