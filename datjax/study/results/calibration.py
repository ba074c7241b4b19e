"""What a study's held-out runs say of the confidence of a model that was trained like them."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from datjax.data.tabular.cells import key
from datjax.errors import UserError
from datjax.inference.saved import SavedModel
from datjax.inference.temperature import Losses
from datjax.study.store import archives
from datjax.study.store.records import Result, StoredStudy
from datjax.study.store.spec import FILE_NAME, Dataset
from datjax.support.messages import abbreviate_list
from datjax.support.names import normalise_name

LOSSES = "losses_by_temperature"  # in a run's `done`, by test domain
MAY_DIFFER = {"run_seed", "precision", "backbone_precision"}


def is_study(path: Path) -> bool:
    return archives.is_archive(path) or (path / FILE_NAME).exists()


def held_out_losses(study: StoredStudy, model: SavedModel) -> dict[str, Losses]:
    """Return each domain's mean losses, over the runs like this model's that held it out.

    Such runs have its algorithm and settings. The model's own test domains are left out, so that
    it can still be scored on them.
    """
    model.spec.require_classes("A temperature")
    if model.adaptation:
        raise UserError(
            "A study's runs say nothing of the confidence of an adapted model. Calibrate it on "
            "labelled data of its new domain."
        )
    runs = [
        result
        for result in study.results
        if result.status == "done" and result.run.is_estimate
        if not study.spec.method(result.run).derived
    ]
    if not runs:
        raise UserError(f"{study.folder} has no finished run that held a domain out.")
    if not (runs := [result for result in runs if _is_of(study.dataset(result), model)]):
        raise UserError(f"{study.folder} has other classes or domains than the model trained on.")
    differences = {result: _differences(study, result, model) for result in runs}
    if nearest := min(differences.values(), key=len):
        raise UserError(
            f"No run of {study.folder} was trained like this model, and a temperature holds only "
            f"for like models. The nearest has {abbreviate_list(nearest)}. Train the model with "
            "--from."
        )
    alike = [result for result in runs if not differences[result]]
    if not any(LOSSES in result.outcome for result in alike):
        raise UserError(
            f"An earlier release trained the runs of {study.folder}, and did not record their "
            "confidence. Train them again with --redo, or give labelled data of a new domain."
        )
    by_domain = defaultdict(list)
    for result in alike:
        for domain, losses in result.outcome.get(LOSSES, {}).items():
            if domain not in model.origin["test_domains"]:
                by_domain[domain].append(losses)
    if not by_domain:
        raise UserError(f"{study.folder} holds out no domain but the model's own test domain.")
    return {domain: np.mean(trials, axis=0) for domain, trials in by_domain.items()}


def _is_of(dataset: Dataset, model: SavedModel) -> bool:
    """Return whether the model can have been trained on this data set."""
    has_classes = not dataset.classes or {*map(key, model.spec.classes)} <= {
        *map(key, dataset.classes)
    }
    return has_classes and not set(model.spec.training_domains).isdisjoint(dataset.domains)


def _differences(study: StoredStudy, result: Result, model: SavedModel) -> list[str]:
    """Return, in words, how a run's algorithm and settings differ from the model's."""
    settings = model.spec.settings | model.spec.algorithm_settings
    method = study.spec.method(result.run)
    # A default that follows the size is alike if it is the one for the model's own domains.
    dataset = study.dataset(result)
    envs = [env for env, name in enumerate(dataset.domains) if name in model.spec.training_domains]
    sized = method.sized_values(
        result.run.draw, [dataset.counts[env] for env in envs if dataset.counts]
    )
    alike = MAY_DIFFER | {name for name, value in sized.items() if settings.get(name) == value}
    differing = [
        f"{name} {value}, not {settings[name]}"
        for name, value in result.hparams.items()
        if name not in alike
        if settings.get(name, value) not in (value, method.pinned(value))
    ]
    # By name, since a user's algorithm that predicts as ERM does is stored as ERM.
    label, names = model.origin["method"], (result.run.method, method.algorithm.rpartition(":")[2])
    if normalise_name(label) not in map(normalise_name, names):
        return [f"the algorithm {result.run.method}, not {label}", *differing]
    return differing
