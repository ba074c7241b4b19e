"""Completing a plan with what only its data and its files can tell, once every check has passed."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from datjax.data.domains import MOST_NOTES, DomainData
from datjax.data.options import DataOptions
from datjax.data.positive_class import named_class, rarer_class
from datjax.data.scaling import absurd_targets
from datjax.errors import UserError
from datjax.models import hub
from datjax.models.pins import find_pin
from datjax.study.execution.checks import check_method, check_rows, check_settings
from datjax.study.execution.overlaps import find_overlaps
from datjax.study.execution.rows import TRAINING, usable_rows
from datjax.study.execution.workspace import Workspace
from datjax.study.planning.plan import Plan, for_every_dataset
from datjax.study.store.spec import Dataset, Method, Run, StudySpec
from datjax.support.former_rules import Former
from datjax.support.messages import abbreviate_list, counted, flags_to_keywords

log = logging.getLogger(__name__)


def completed_spec(plan: Plan, workspace: Workspace) -> StudySpec:
    """Return the plan's spec with the facts of its data, less optional methods that cannot work."""
    spec, warnings = _without_early_tests(plan.spec, workspace)
    methods = {name: dict(by_label) for name, by_label in spec.methods.items()}

    def settle_dataset(name: str) -> Dataset:
        runs = [run for run in spec.runs if run.dataset == name]
        dataset = _described(workspace, runs)
        check_rows(workspace, runs)
        methods[name] = {label: _pinned(method, dataset) for label, method in methods[name].items()}
        pinned = workspace.spec.methods | {name: dict(methods[name])}
        workspace.spec = workspace.spec.model_copy(update={"methods": pinned})
        if doubt := plan.sources[name].doubt:
            warnings.append(doubt.message)
        warnings.extend(dataset.notes)
        if dataset.has_random_folds and any(run.test_envs for run in runs):
            warnings.append(
                f"No domain is named, so {len(dataset.domains)} random folds are held out in turn. "
                "For an estimate at a new site, name the sites with --domain."
            )
        for label in dict.fromkeys(run.method for run in runs):
            own = [run for run in runs if run.method == label]
            model_spec = workspace.model_spec(own[0])
            warnings.extend(workspace.run_data(own[0]).data.notes)  # its network may be another
            warnings.extend(check_settings(workspace.resolve(own[0]), model_spec))
            try:
                warnings.extend(check_method(workspace, own, model_spec))
            except UserError as reason:
                if label not in plan.optional:
                    raise UserError(f"Cannot train {label} on {name}: {reason}") from None
                warnings.append(f"{label} is left out on {name}: {reason}")
                del methods[name][label]
        return dataset

    datasets = for_every_dataset(dict.fromkeys(run.dataset for run in spec.runs), settle_dataset)
    for warning in dict.fromkeys(warnings):
        log.warning("%s", flags_to_keywords(warning))
    kept = tuple(run for run in spec.runs if run.method in methods[run.dataset])
    return spec.model_copy(update={"datasets": datasets, "methods": methods, "runs": kept})


def _described(workspace: Workspace, runs: Sequence[Run]) -> Dataset:
    """Return the runs' data set with what reading it has shown."""
    dataset, run_data = workspace.spec.datasets[runs[0].dataset], workspace.run_data(runs[0])
    whole = run_data.whole
    facts: dict[str, Any] = {
        "classes": whole.classes,
        "positive": _positive(dataset, whole, run_data.options, runs),
        "targets": whole.targets,
        "counts": tuple(np.bincount(whole.domain).tolist()),
        "fingerprint": whole.fingerprint,
        "fine_fingerprint": whole.fine_fingerprint,
        "notes": run_data.data.notes,
        "weighted": whole.weights is not None,
    }
    if not dataset.benchmark:
        overlaps, notes = find_overlaps(whole, run_data.options, dataset, runs)
        notes += _held_out_losses(whole, run_data.options, runs)
        if whole.targets and Former.PLAIN_TABLES not in dataset.former_rules:
            notes += _absurd_target_notes(whole.y)
        facts |= {"overlaps": overlaps, "notes": run_data.data.notes + notes}
    return dataset.model_copy(update=facts)


def _absurd_target_notes(y: np.ndarray) -> tuple[str, ...]:
    if not len(absurd := y[absurd_targets(y)]):
        return ()
    return (
        f"In {counted(len(absurd), 'row')}, the target lies over 100 times further out than in all "
        f"the others, as {absurd[0]:g} does. Training damps such values as slips, but scores count "
        "them in full.",
    )


def _positive(
    dataset: Dataset, data: DomainData, options: DataOptions, runs: Sequence[Run]
) -> str | None:
    """Return the class that was named, or the study's own, or else the rarer of two.

    One class serves all runs, so that a column of the report means one thing. A domain that no
    run trains on has no say in it.
    """
    if options.positive:
        return named_class(options.positive, data.classes)
    if dataset.positive or dataset.benchmark or len(data.classes) != 2:
        return dataset.positive
    if options.negative:
        return data.classes[1]
    trained = {env for run in runs for env in run.train_envs(dataset)}
    return rarer_class(data.classes, data.y[np.isin(data.domain, list(trained))])


def _held_out_losses(
    data: DomainData, options: DataOptions, runs: Sequence[Run]
) -> tuple[str, ...]:
    """Say what scored domains lose by being read as the training domains call for."""
    if not data.losses or options.learns_from_all:
        return ()
    notes = []
    for roles in dict.fromkeys(run.roles for run in runs):
        rank, usable = usable_rows(data, roles, options)
        known, scored = np.flatnonzero(usable & (rank == TRAINING)), np.flatnonzero(rank > TRAINING)
        names = abbreviate_list([data.domains[env] for env in (*roles.test_envs, *roles.val_envs)])
        notes += [f"With {names} held out: {note}" for note in data.losses(known, scored)]
    notes = list(dict.fromkeys(notes))
    more = [f"Other runs have {counted(len(notes) - MOST_NOTES, 'such note')} too."]
    return tuple(notes if len(notes) <= MOST_NOTES else notes[:MOST_NOTES] + more)


def _pinned(method: Method, dataset: Dataset) -> Method:
    """Pin the method's pretrained files. It keeps any commit that it has been given."""
    on_hub = (name for name in method.texts("model") if name.startswith(hub.PREFIX))
    sources, known = dict.fromkeys([*on_hub, *method.texts("weights")]), dict(method.pretrained)
    is_plain = Former.PLAIN_PRETRAINED in dataset.former_rules
    pins = tuple((source, find_pin(source, known.get(source), is_plain)) for source in sources)
    return method.model_copy(update={"pretrained": pins})


def _without_early_tests(spec: StudySpec, workspace: Workspace) -> tuple[StudySpec, list[str]]:
    """Drop the first test in time if an algorithm cannot train on its one domain, and say so."""
    if not any(run.protocol.in_time for run in spec.runs):
        return spec, []
    lone = [run for run in spec.runs if len(run.train_envs(spec.datasets[run.dataset])) == 1]
    early = {(run.dataset, run.idle) for run in lone}  # which a test shares with its pair runs
    for run in {run.method: run for run in lone}.values():
        try:
            model_spec = workspace.model_spec(run)
            task = model_spec.task_without_features()
            model_spec.trained_algorithm().check(task, model_spec.hparams())
        except UserError:
            later = tuple(other for other in spec.runs if (other.dataset, other.idle) not in early)
            if later:
                note = f"{run.method} cannot train on one domain, so the tests begin one later."
                return spec.model_copy(update={"runs": later}), [note]
    return spec, []
