"""One saved model from those of a search's draws: their ensemble, or their soup.

The first of the models lends the result all but its weights, so they must share their training
rows and preprocessing.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from datjax.algorithms.record import predict_logits
from datjax.inference.saved import SavedModel
from datjax.models.ensemble import members_of
from datjax.training.ensembles import MEMBER
from datjax.training.flatten import Arrays, branch
from datjax.training.model_spec import find_algorithm
from datjax.training.step import Weights

PLAIN_PARTS = "featurizer", "classifier"  # all that ERM's way of predicting reads


def ensemble(models: Sequence[SavedModel]) -> SavedModel:
    """Return the model whose outputs are the mean of these models' (Arpit et al., 2022).

    It is an `Ensemble` like any other, whose members are the models' networks, or their members.
    """
    first = models[0]
    weights: Arrays = {}
    for number, member in enumerate(member for model in models for member in _members(model)):
        for name, array in member.items():
            kind, _, rest = name.partition("/")
            weights[f"{kind}/{MEMBER.format(number)}/{rest}"] = array
    # No δ belongs to the whole.
    others = (
        name for name in first.arrays if name.split("/")[0] not in (*Weights._fields, "deltas")
    )
    changes = {"draws": tuple(model.spec.settings for model in models)}
    whole = first.with_spec(**changes, **({"algorithm": "erm"} if _is_plain(first) else {}))
    return dataclasses.replace(
        whole, arrays=weights | {name: first.arrays[name] for name in others}
    )


def soup(models: Sequence[SavedModel]) -> SavedModel:
    """Return the model whose weights are the mean of these models' (Ramé et al., 2022)."""
    first = models[0]
    names = [name for name in first.arrays if _is_read(first, name) or name == "deltas"]
    means = {
        name: np.asarray(
            np.mean([model.arrays[name] for model in models], axis=0, dtype=np.float64),
            first.arrays[name].dtype,
        )
        for name in names
    }
    return dataclasses.replace(first, arrays=first.arrays | means)


def can_share_a_soup(one: SavedModel, other: SavedModel) -> bool:
    """Return whether the weights with which two models predict have the same shapes."""

    def shapes(model: SavedModel) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in model.arrays.items() if _is_read(model, name)}

    return shapes(one) == shapes(other)


def can_share_an_ensemble(one: SavedModel, other: SavedModel) -> bool:
    """Return whether one algorithm's settings serve both, as those of an ensemble must."""
    return _is_plain(one) or can_share_a_soup(one, other)


def _is_plain(model: SavedModel) -> bool:
    """Return whether the model predicts as ERM's does, whatever else its algorithm trained."""
    return find_algorithm(model.spec.algorithm).predict is predict_logits


def _is_read(model: SavedModel, name: str) -> bool:
    """Return whether predicting reads this array. It does not read a discriminator, for one."""
    kind, *path = name.split("/")
    is_other_network = _is_plain(model) and set(path[:2]).isdisjoint(PLAIN_PARTS)
    return kind in Weights._fields and not is_other_network


def _members(model: SavedModel) -> list[Arrays]:
    """Return the weights of the model's one network, or of each of its members."""
    read = {name: array for name, array in model.arrays.items() if _is_read(model, name)}
    if not (count := len(members_of(model.spec.featurizer()))):
        return [read]
    return [
        {
            f"{kind}/{name}": array
            for kind in Weights._fields
            for name, array in branch(read, f"{kind}/{MEMBER.format(number)}").items()
        }
        for number in range(count)
    ]
