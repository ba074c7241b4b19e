"""What a study's held-out runs say of a model that was trained like them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datjax.data.options import spellings
from datjax.data.tabular.cells import key
from datjax.data.tabular.domain_columns import TEST
from datjax.data.targets import LEAST_PROBABILITY
from datjax.errors import UserError
from datjax.inference.calibrating import Evidence
from datjax.inference.rule_fitting import HeldOut
from datjax.inference.saved import SavedModel, read_model_spec
from datjax.inference.temperature import RECORDED_EXPONENTS, LossCurve
from datjax.study.store import archives
from datjax.study.store.predictions import DomainPredictions, read_predictions
from datjax.study.store.records import MODEL, Result, StoredStudy
from datjax.study.store.spec import FILE_NAME, Dataset
from datjax.support.messages import abbreviate_list
from datjax.support.metrics import weights_or_ones
from datjax.support.names import normalise_name
from datjax.training.model_spec import ModelSpec

log = logging.getLogger(__name__)
LOSSES = "losses_by_temperature"  # in a run's `done`, by test domain
MAY_DIFFER = {"run_seed", "precision", "backbone_precision"}
RULED_OUT = -1e4  # a logit that no temperature brings back


def is_study(path: Path) -> bool:
    return archives.is_archive(path) or (path / FILE_NAME).exists()


def held_out_evidence(study: StoredStudy, model: SavedModel, needs_predictions: bool) -> Evidence:
    """Return what the runs like this model's have shown of each domain that they held out.

    The model's own test domains are left out, so that it can still be scored on them. So are the
    test rows of an official split, which a final model has not trained on either.
    """
    runs = _runs_like(study, model)
    dataset = study.dataset(runs[0])
    if dataset.options.get("split") and TEST not in model.spec.training_domains:
        raise UserError(
            f"{study.folder} holds out only the official test rows, and a model that is calibrated "
            "on those can no longer be scored on them. In place of the study, give labelled rows "
            "that the model has not trained on, such as the validation rows without the column of "
            "their domains."
        )
    if all(name in model.origin["test_domains"] for r in runs for name in _tested(study, r)):
        raise UserError(f"{study.folder} holds out no domain but the model's own test domain.")
    if dataset.has_random_folds:
        log.warning("The study held out random rows, which say nothing of a new domain.")
    if predictions := _predictions(study, runs, model):
        return Evidence(predictions, {})
    if needs_predictions:
        archives.check_unpacked(study.folder, "a threshold or a coverage")
    elif curves := _recorded_curves(study, runs, model):
        return Evidence({}, curves)
    what = "keep their predictions" if needs_predictions else "record their confidence"
    raise UserError(
        f"An earlier release trained the runs of {study.folder}, and did not {what}. Train them "
        "again with --redo, or give labelled data of a new domain."
    )


def _runs_like(study: StoredStudy, model: SavedModel) -> list[Result]:
    """Return the finished runs that held a domain out, with the model's algorithm and settings."""
    if model.adaptation:
        raise UserError(
            "A study's runs say nothing of the confidence of an adapted model. Calibrate it on "
            "labelled data of its new domain."
        )
    runs = [
        result
        for result in study.results
        if result.status == "done" and result.run.is_estimate
        if not (method := study.spec.method(result.run)).derived or method.is_combined
    ]
    if not runs:
        raise UserError(f"{study.folder} has no finished run that held a domain out.")
    if not (runs := [result for result in runs if _is_of(study.dataset(result), model)]):
        raise UserError(f"{study.folder} has other classes, targets or domains than the model.")
    if other := _other_columns(study, runs, model):
        raise UserError(
            f"{study.folder} is of other data: {other}. Give the study that the model was made "
            "from, or labelled data of a new domain."
        )
    differences = {result: _differences(study, result, model) for result in runs}
    if nearest := min(differences.values(), key=len):
        raise UserError(
            f"No run of {study.folder} was trained like this model, and a calibration holds only "
            f"for like models. The nearest has {abbreviate_list(nearest)}. Train the model with "
            "--from."
        )
    return [result for result in runs if not differences[result]]


def _tested(study: StoredStudy, result: Result) -> list[str]:
    return [study.dataset(result).domains[env] for env in result.run.test_envs]


def _predictions(
    study: StoredStudy, runs: Sequence[Result], model: SavedModel
) -> dict[str, HeldOut]:
    """Return each domain's predictions in the model's terms, with those of all trials together."""
    by_domain = defaultdict(list)
    for result in runs:
        if not (stored := read_predictions(result.folder)):
            continue
        for env, part in stored.by_domain.items():
            name, own = (
                study.dataset(result).domains[env],
                _for_model(part, stored.names, model.spec),
            )
            if len(own.y) and name not in model.origin["test_domains"]:
                by_domain[env, name].append(own)

    def joined(trials: Sequence[HeldOut]) -> HeldOut:
        y, outputs, weights, _ = zip(*trials, strict=True)
        return HeldOut(np.concatenate(y), np.concatenate(outputs), np.concatenate(weights), len(y))

    return {name: joined(by_domain[env, name]) for env, name in sorted(by_domain)}


def _for_model(part: DomainPredictions, names: Sequence[str], spec: ModelSpec) -> HeldOut:
    """Put a run's predictions in the model's order and units.

    Rows of a class that the run or the model lacks are left out, since no rule could find it.
    """
    exact = {name: number for number, name in enumerate(names)}
    loose = {key(name): number for name, number in exact.items()}
    columns = [exact.get(name, loose[key(name)]) for name in spec.target.names]
    outputs = part.outputs[:, columns].astype(np.float64)
    weights = weights_or_ones(part.weights, len(outputs))
    if spec.quantities:
        y, outputs = (spec.quantities.standardise(each) for each in (part.y[:, columns], outputs))
        return HeldOut(y.astype(np.float64), outputs.astype(np.float64), weights)
    below_the_top = outputs - part.outputs.max(axis=1, keepdims=True)
    is_lacking = np.isclose(below_the_top, np.log(LEAST_PROBABILITY)).all(axis=0)
    outputs[:, is_lacking] = RULED_OUT
    numbers = np.full(len(names), -1)
    numbers[columns] = np.where(is_lacking, -1, np.arange(len(columns)))
    return HeldOut(numbers[part.y], outputs, weights).where(numbers[part.y] >= 0)


def _recorded_curves(
    study: StoredStudy, runs: Sequence[Result], model: SavedModel
) -> dict[str, LossCurve]:
    """Return each domain's mean losses, as the runs' endings have them."""
    by_domain, rows = defaultdict(list), dict[str, int]()
    for result in runs:
        dataset = study.dataset(result)
        rows |= dict(zip(dataset.domains, dataset.counts, strict=False))
        rows |= result.outcome.get("rows", {})
        for domain, losses in result.outcome.get(LOSSES, {}).items():
            if domain not in model.origin["test_domains"]:
                by_domain[domain].append((losses, rows[domain]))
    return {
        domain: LossCurve(RECORDED_EXPONENTS, np.mean([t[0] for t in trials], axis=0), trials[0][1])
        for domain, trials in by_domain.items()
    }


def _is_of(dataset: Dataset, model: SavedModel) -> bool:
    """Return whether the model can have been trained on this data set."""
    spec = model.spec
    names = dataset.targets if spec.quantities else dataset.classes
    has_outputs = {*map(key, spec.target.names)} <= {*map(key, names)}
    is_unread = not (dataset.classes or dataset.targets)
    return (has_outputs or is_unread) and not set(spec.training_domains).isdisjoint(dataset.domains)


def _other_columns(study: StoredStudy, runs: Sequence[Result], model: SavedModel) -> str | None:
    """Return, in words, how the runs' label or inputs differ from the model's, if that is known."""
    ours, theirs = model.roles or {}, study.dataset(runs[0]).options
    compared = {}
    if ours.get("label") and theirs.get("label"):
        for role, what in {"label": "as its label", "negative": "as negative"}.items():
            compared[what] = [spellings(roles.get(role))[-1] for roles in (theirs, ours)]
    if file := next(filter(Path.is_file, (result.folder / MODEL for result in runs)), None):
        specs = read_model_spec(file), model.spec
        compared["among its inputs"] = [spec.preprocessing.header for spec in specs]
    for what, (of_study, of_model) in compared.items():
        if lacking := _without(of_model, of_study):
            return f"the model has {lacking} {what}, and the study does not"
        if further := _without(of_study, of_model):
            return f"the study has {further} {what}, and the model does not"
    return None


def _without(names: Sequence[str], others: Sequence[str]) -> str:
    """List those of `names` that are not among the `others`, however they are spelled."""
    known = set(map(key, others))
    return abbreviate_list([repr(name) for name in names if key(name) not in known])


def _differences(study: StoredStudy, result: Result, model: SavedModel) -> list[str]:
    """Return, in words, how a run's algorithm and settings differ from the model's."""
    method, label = study.spec.method(result.run), model.origin["method"]
    # By name, since a user's algorithm that predicts as ERM does is stored as ERM.
    names, draws = [result.run.method, method.algorithm.rpartition(":")[2]], [result]
    if method.is_combined:  # which has no settings but those of its draws
        names, place = names[:1], (result.run.dataset, method.source, result.run.test_envs)
        draws = [
            r for r in study.results if (r.run.dataset, r.run.method, r.run.test_envs) == place
        ]
    by_draw = (_unlike_settings(study, draw, model) for draw in draws if draw.hparams)
    differing = min(by_draw, key=len, default=list[str]())
    if normalise_name(label) not in map(normalise_name, names):
        return [f"the algorithm {result.run.method}, not {label}", *differing]
    return differing


def _unlike_settings(study: StoredStudy, result: Result, model: SavedModel) -> list[str]:
    settings = model.spec.settings | model.spec.algorithm_settings | model.spec.as_asked
    method = study.spec.method(result.run)
    # A default that follows the size is alike if it is the one for the model's own domains.
    dataset = study.dataset(result)
    envs = [env for env, name in enumerate(dataset.domains) if name in model.spec.training_domains]
    sized = method.sized_values(
        result.run.draw, [dataset.counts[env] for env in envs if dataset.counts]
    )
    alike = MAY_DIFFER | {name for name, value in sized.items() if settings.get(name) == value}
    return [
        f"{name} {value}, not {settings[name]}"
        for name, value in result.hparams.items()
        if name not in alike
        if settings.get(name, value) not in (value, method.pinned(value))
    ]
