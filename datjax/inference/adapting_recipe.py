"""The ways to adapt a model, and the checks of what a user asks of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from datjax import adaptation
from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.support.messages import abbreviate_list, in_python
from datjax.support.names import choose

ROUNDING = 1e-6  # of shares that are meant to add up to 1


class Method(NamedTuple):
    """A way to adapt. One that reads no labels has functions with the arguments of `infomax`."""

    for_classes: Callable[..., Any]
    for_quantities: Callable[..., Any] | None = None
    reads_labels: bool = False
    moves_inputs: bool = True  # or else it only weighs the classes' probabilities anew
    needs_centring: bool = False  # of the domains on which the model was trained
    is_rehearsed: bool = False  # by `rehearse`, which finds out whether it helps the model


METHODS = {
    "infomax": Method(adaptation.infomax, is_rehearsed=True),
    "centre": Method(adaptation.centre, adaptation.centre_quantities, needs_centring=True),
    "prior": Method(adaptation.prior, moves_inputs=False),
    "labels": Method(adaptation.from_labels, adaptation.from_labels, reads_labels=True),
}


class Recipe(NamedTuple):
    """How a model is to be adapted."""

    method: str | None = None  # a key of `METHODS`, by default the one that suits the model
    shares: Any = None  # of the classes in the new domain: by name, or in the classes' order
    force: bool = False
    source: str | None = None  # what the rows are called


def method_name(text: str) -> str:
    """Return the key of `METHODS` that a user means, or refuse the text."""
    return choose(text, list(METHODS), "method of adapting")


def checked(model: SavedModel, recipe: Recipe, has_labels: bool = False) -> Recipe:
    """Return the recipe with its method chosen and its shares as an array, or refuse it."""
    spec, is_centred = model.spec, model.spec.settings.get("centre", False)
    default = "labels" if has_labels else "centre" if is_centred or spec.quantities else "infomax"
    name = method_name(recipe.method or default)
    method = METHODS[name]
    if method.reads_labels and not has_labels:
        how = "labels=y" if in_python() else "datjax adapt MODEL DATA --label COLUMN"
        raise UserError(f"The method {name} needs some. Give them as in {how}.")
    if has_labels and not method.reads_labels:
        raise UserError(f"{name} reads no labels. Leave out the method, or the labels.")
    if not method.for_quantities:
        spec.require_classes(name)
    if recipe.shares is not None:
        spec.require_classes("--shares")
        if has_labels:
            raise UserError(
                "--shares is for adapting without labels, since labels tell the shares."
            )
    if method.needs_centring and not is_centred:
        labels = "labels=" if in_python() else "--label COLUMN"
        by_infomax = "by infomax, or " if spec.classes else ""
        raise UserError(
            f"{name} needs a model that was trained on centred domains, and this one was not. "
            f"Train it with {'centre=True' if in_python() else '--adapt centre'}. Or adapt it "
            f"{by_infomax}with a few labelled rows and {labels}."
        )
    shares = None if recipe.shares is None else _in_order(model, recipe.shares)
    return recipe._replace(method=name, shares=shares)


def _in_order(model: SavedModel, shares: Any) -> np.ndarray:
    """Return `--shares`, which may be counts, as fractions in the classes' order."""
    classes, unnamed = model.spec.classes, []
    if isinstance(shares, Mapping) or hasattr(shares, "keys"):
        labels = dict(zip(model.output_names, classes, strict=True))
        named = {
            labels.get(name) or choose(str(name), classes, "class"): share
            for name, share in shares.items()
        }
        shares = [named.get(name, 0) for name in classes]
        unnamed = [name for name in classes if name not in named]
    try:
        array = np.array(shares, np.float32)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    is_valid = array.shape == (len(classes),) and array.min() >= 0 and array.sum() < np.inf
    if is_valid and unnamed:
        is_partial = array.sum() < 1 - ROUNDING
        if is_partial and len(unnamed) == 1:
            array[classes.index(unnamed[0])] = 1 - array.sum()
        elif is_partial or np.count_nonzero(array) == 1:  # a lone count would take all the rows
            raise UserError(
                f"--shares does not say how common the classes {abbreviate_list(unnamed)} are. "
                "Give each a number too, which is 0 if it does not occur."
            )
    if not (is_valid and array.any()):
        raise UserError(
            "--shares takes a number, 0 or more, for each of the classes "
            f"{abbreviate_list(classes)}."
        )
    return array / array.sum()
