"""A saved model, adapted to unlabelled rows of a new domain."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from datjax import adaptation
from datjax.adaptation import Adaptation
from datjax.algorithms.base import HParams, Task
from datjax.errors import UserError
from datjax.inference import prediction
from datjax.inference.cut_network import CutNetwork
from datjax.inference.saved import ADAPTATION, SavedModel
from datjax.support.messages import abbreviate_list, counted, flags_to_keywords, in_python
from datjax.support.metrics import METRICS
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
BATCH = 256  # rows are padded to this times a power of two, so that few shapes are compiled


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

    def __str__(self) -> str:
        if self.declined:
            return flags_to_keywords(
                f"Not adapted, because {self.declined}. The model is unchanged."
            )
        adapted = self.model.origin["adapted"]
        change = f"{adapted['changed']:.1%} of their predictions"
        if self.model.spec.quantities:
            change = f"their predictions by {adapted['changed']:.2f} standard deviations"
        rows = counted(adapted["rows"], "row")
        return f"Adapted by {adapted['method']} to {rows}. That changes {change}."


def adapt(model: SavedModel, raw: np.ndarray, recipe: Recipe) -> Attempt:
    """Adapt a model to raw rows. An adapted one starts again from its trained state."""
    recipe = checked(model, recipe)
    if not len(raw):
        raise UserError("There are no rows to adapt to.")
    return adapt_at_cut(model, at_cut(model, raw[sample(model, len(raw))]), recipe)


def checked(model: SavedModel, recipe: Recipe) -> Recipe:
    """Return the recipe with its method chosen and its shares as an array, or refuse it."""
    centred = model.spec.settings.get("centre", False)
    method = recipe.method or ("centre" if centred or model.spec.quantities else "infomax")
    method = choose(str(method), METHODS, "method of adapting")
    if method != "centre" or recipe.shares is not None:
        model.spec.require_classes("--shares" if method == "centre" else method)
    if method == "centre" and not centred:
        other_way = " Or adapt it by infomax." if model.spec.classes else ""
        raise UserError(
            "centre needs a model that was trained on centred domains, and this one was not. "
            f"Train it with {'centre=True' if in_python() else '--adapt centre'}.{other_way}"
        )
    shares = None if recipe.shares is None else _in_order(model, recipe.shares)
    return recipe._replace(method=method, shares=shares)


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
    if reason := _objection(model, recipe):
        return Attempt(model, reason)
    size = BATCH << (math.ceil(len(rows) / BATCH) - 1).bit_length()
    options: dict[str, Any] = {"weights": np.arange(size) < len(rows), "guard": not recipe.force}
    if method != "prior":
        options["movable"] = spec.adapts_features or movable(model.trained.task)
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
    if int(fitted.verdict) == adaptation.Verdict.SKEWED:
        return Attempt(model, f"{fitted.declined}. If you know those, give them with --shares")
    if fitted.declined:
        return Attempt(model, fitted.declined)
    about: dict[str, Any] = {"method": method, "rows": len(rows), "source": recipe.source}
    about |= {"shares": None if recipe.shares is None else recipe.shares.tolist()}
    about |= {"forced": recipe.force, "changed": float(changed)}
    arrays = model.arrays | to_arrays({ADAPTATION: fitted._asdict()})
    return Attempt(
        dataclasses.replace(model, arrays=arrays, origin=model.origin | {"adapted": about})
    )


def logits_from_cut(model: SavedModel, rows: np.ndarray) -> np.ndarray:
    """Return the logits of a model, adapted or not, for any number of rows from `at_cut`."""
    batches = np.resize(rows, (math.ceil(len(rows) / BATCH), BATCH, *rows.shape[1:]))
    trained, hp = model.trained, model.spec.hparams()
    logits = [_logits(trained, hp, model.weights, model.adaptation, batch) for batch in batches]
    return np.concatenate(logits)[: len(rows)]


def movable(task: Task) -> np.ndarray:
    """Return which inputs may move. Categories and flags stay, and a signal's times move alike."""
    if task.by_channel:
        return np.ones(task.delta_shape, bool)
    return np.array(task.numeric is None or np.arange(task.input_shape[0]) < task.numeric)


def _objection(model: SavedModel, recipe: Recipe) -> str | None:
    """Return a reason to decline that needs no look at the rows, if there is one."""
    quantities, lacks_shares = model.spec.quantities, recipe.shares is None
    if quantities and quantities.between > MOST_BETWEEN and not recipe.force:
        return (
            "centring gives a new domain the targets' mean in training, and the training domains "
            f"differ in theirs: that is {quantities.between:.0%} of their variance"
        )
    if not (quantities or model.spec.class_shares) and (lacks_shares or recipe.method == "prior"):
        reason = "this model is too old to record its classes' shares in training. Train it again"
        if recipe.method == "prior":
            return reason
        return f"{reason}, or give the new domain's with --shares"
    if recipe.method != "prior" and model.trained.task.numeric == 0:
        return f"{recipe.method} moves numbers, and this table has only categories"
    tried = model.origin.get("rehearsal")
    if tried and recipe.method == "infomax" and not recipe.force:
        metric, gain = METRICS[tried["metric"]], float(np.mean(list(tried["gains"].values())))
        if gain <= 0:
            return (
                "it did not help on the held-out training domains "
                f"{abbreviate_list(list(tried['gains']))}: their {metric.title} changed by "
                f"{metric.phrase(metric.merit(gain))}"
            )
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
    moved, flipped = abs(after - before).mean(axis=-1), after.argmax(-1) != before.argmax(-1)
    changed = moved if trained.task.regression else flipped
    return fitted, changed.mean(where=options["weights"])


@functools.partial(jax.jit, static_argnums=0)
def _logits(
    trained: CutNetwork, hp: HParams, weights: Weights, fitted: Adaptation | None, rows: Array
) -> Array:
    f = functools.partial(trained.from_cut, hp, weights)
    return fitted.apply(f, rows) if fitted else f(rows)


def _in_order(model: SavedModel, shares: Any) -> np.ndarray:
    """Return `--shares` in the classes' order. Counts serve too, and an unnamed class has 0."""
    classes = model.spec.classes
    if isinstance(shares, Mapping) or hasattr(shares, "keys"):
        labels = dict(zip(model.labels or classes, classes, strict=True))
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
