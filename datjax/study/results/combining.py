"""Several studies of the same data, read as one."""

import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from datjax.errors import UserError
from datjax.study.results.selection import search_of, select
from datjax.study.store.records import FINAL, Result, StoredStudy
from datjax.study.store.spec import Dataset, Method, Run
from datjax.support.former_rules import of_reading
from datjax.support.metrics import METRICS

log = logging.getLogger(__name__)
SAME_DATA = {"domains", "classes", "targets", "counts", "fingerprint", "metric"}


def combined(studies: Sequence[StoredStudy]) -> StoredStudy:
    """Merge studies. A method that is the same in several is one row, with all their runs."""
    if len(studies) == 1:
        return studies[0]
    datasets: dict[str, Dataset] = {}
    names = [_dataset_names(study, datasets, studies[0]) for study in studies]
    labels = _labels(studies, names)
    methods: dict[str, dict[str, Method]] = defaultdict(dict)
    by_run: dict[Run, list[Result]] = defaultdict(list)
    for number, study in enumerate(studies):
        for result in study.results:
            name = names[number][result.run.dataset]
            label = labels[number, name, result.run.method]
            method = study.spec.method(result.run)
            source = method.source and labels.get((number, name, method.source), method.source)
            methods[name].setdefault(label, method.model_copy(update={"source": source}))
            run = result.run.model_copy(update={"dataset": name, "method": label})
            by_run[run].append(dataclasses.replace(result, run=run))
    halved = any(study.spec.strategy == "halving" for study in studies)
    merged = {"datasets": datasets, "methods": dict(methods), "runs": tuple(by_run)}
    spec = studies[0].spec.model_copy(
        update=merged | {"strategy": "halving" if halved else "random"}
    )
    unread = tuple(folder for study in studies for folder in study.unread)
    others = tuple(study.folder for study in studies[1:])
    results = [next((r for r in same if r.status in FINAL), same[-1]) for same in by_run.values()]
    whole = StoredStudy(studies[0].folder, spec, results, unread, others)
    is_adapted = any(spec.method(run).is_adapted for run in by_run)
    return _with_fitting_adaptations(whole, by_run) if is_adapted else whole


def _with_fitting_adaptations(study: StoredStudy, by_run: dict[Run, list[Result]]) -> StoredStudy:
    """Keep an adapted run only if it adapts the model that is chosen from all the draws."""
    chosen = {search_of(winner.result.run): winner for winner in select(study)}

    def fitting(result: Result) -> Result:
        run, method = result.run, study.spec.method(result.run)
        best = chosen.get(run.model_copy(update={"method": method.source}))
        if not (method.is_adapted and result.status == "done" and best):
            return result
        ending = f"_draw{best.result.run.draw}_trial{run.trial}"
        for candidate in by_run[run]:
            if candidate.status != "done":
                continue
            name, step = candidate.outcome["source"]
            if name.endswith(ending) and step == best.record["step"]:
                return candidate
        log.warning("Left out %s: a draw of another study beats its model.", study.spec.title(run))
        return Result(run, result.folder, "waiting", [])

    return dataclasses.replace(study, results=list(map(fitting, study.results)))


def _dataset_names(
    study: StoredStudy, known: dict[str, Dataset], first: StoredStudy
) -> dict[str, str]:
    """Return the name among the `known` of each of the study's data sets, and add any new ones.

    The same table may have had another file name. Benchmarks that are made from the same files
    differ only by name.
    """
    names, earlier, both = {}, dict(known), f"{first.folder} and {study.folder}"
    for name, dataset in study.spec.datasets.items():
        alike = (
            other
            for other in earlier
            if not dataset.benchmark and not _differences(earlier[other], dataset)
        )
        names[name] = name if name in earlier else next(alike, name)
        if differences := _differences(known.setdefault(names[name], dataset), dataset):
            raise UserError(
                f"{both} differ in the {' and '.join(differences)} of {name}. Report them apart."
            )
        known[names[name]] = known[names[name]].with_doubts_of(dataset)
    if earlier and not any(name in earlier or known[name].benchmark for name in names.values()):
        raise UserError(f"{both} are not of the same data and metric. Report them apart.")
    return names


def _differences(first: Dataset, second: Dataset) -> list[str]:
    """Name the facts that differ, of those that both have. DomainBed's records lack some."""
    # Other rules of reading make other digits of the same file.
    are_read_alike = of_reading(first.former_rules) == of_reading(second.former_rules)
    facts = SAME_DATA | {"fine_fingerprint"} if are_read_alike else SAME_DATA
    ours, theirs = first.model_dump(include=facts), second.model_dump(include=facts)
    differences = ["validation domains"] if first.val_domains != second.val_domains else []
    if METRICS[first.metric].of_positive and first.positive_class != second.positive_class:
        differences.append("positive class")
    for key in ours:
        if ours[key] and theirs[key] and ours[key] != theirs[key]:
            differences.append("content" if key.endswith("fingerprint") else key)
    return list(dict.fromkeys(differences))


def _labels(
    studies: Sequence[StoredStudy], names: Sequence[dict[str, str]]
) -> dict[tuple[int, str, str], str]:
    """Return each method's label in the merged study, by study number, data set and old label.

    Where unlike methods share a label, each gets its folder's name too.
    """
    versions: dict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
    for number, study in enumerate(studies):
        for name, methods in study.spec.methods.items():
            dataset = study.spec.datasets[name]
            rules = (
                dataset.seed_name,
                dataset.former_rules,
                bool(dataset.options.get("keep_copies")),
            )
            for label, method in methods.items():
                made = method.model_dump(exclude={"given"}), study.spec.strategy, rules
                # A sweep of DomainBed's does not say what its methods were.
                versions[names[number][name], label][number] = made if method.space else number
    paths = [study.folder.resolve() for study in studies]
    places = [
        os.path.relpath(path, os.path.commonpath([p.parent for p in paths])) for path in paths
    ]
    labels = {}
    for (name, label), by_study in versions.items():
        firsts = {
            n: next(first for first in by_study if by_study[first] == by_study[n]) for n in by_study
        }
        for number, first in firsts.items():
            alone = len(set(firsts.values())) == 1
            labels[number, name, label] = label if alone else f"{label} ({places[first]})"
    return labels
