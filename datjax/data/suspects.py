"""Warnings about a table's columns: those that flatter a score, and those that differ by site."""

import re
from collections.abc import Iterator

import numpy as np

from datjax.data.domains import Column, DomainData
from datjax.data.messages import some

__all__: list[str] = []

FEWEST_ROWS = 10  # fewer show any pattern by chance
GIVES_AWAY = 0.9  # of `_foretells`; about 97% accuracy on two even classes
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|mrn|index)$|^unnamed: )|[a-z]I[Dd]$")


def suspects(data: DomainData) -> Iterator[str]:
    rows = [data.rows(domain) for domain in range(len(data.domains))]
    ties = np.random.RandomState(0).permutation(len(data.x))  # files are often sorted by label
    identifiers, labels, domains, constant, missing = [], [], [], [], []
    for column, values in zip(data.columns or (), data.x.T, strict=True):
        name = repr(column.name)
        order = ties[np.argsort(values[ties], kind="stable")]
        if _identifies(column, values):
            identifiers.append(name)
        if _foretells(data.y[order]) >= GIVES_AWAY:
            labels.append(name)
        if _foretells(data.domain[order]) >= GIVES_AWAY:
            domains.append(name)
        parts = {domain: values[own] for domain, own in zip(data.domains, rows, strict=True)}
        if where := [domain for domain, part in parts.items() if _is_constant(part)]:
            constant.append(f"{name} ({some(where, 3)})")
        if where := [domain for domain, part in parts.items() if np.isnan(part).mean() > 0.5]:
            missing.append(f"{name} ({some(where, 3)})")

    for finding, names, remedy in [
        ("Looks like an identifier", identifiers, "Pass it to --ignore, or to --group."),
        ("Gives the label away", labels, "If it is known only afterwards, pass it to --ignore."),
        ("Gives the domain away", domains, "It may mean nothing in a new one; see --ignore."),
        ("Constant in a domain", constant, "If the value means 'not measured', empty the cells."),
        ("Mostly missing in a domain", missing, ""),
    ]:
        if names:
            yield f"{finding}: column {some(names, 8)}. {remedy}".strip()


def _identifies(column: Column, values: np.ndarray) -> bool:
    present = values[~np.isnan(values)]
    if len(present) < FEWEST_ROWS:
        return False
    distinct = len(np.unique(present))
    if ID_NAME.search(column.name) and distinct >= FEWEST_ROWS and (present % 1 == 0).all():
        return True
    if column.categories is not None:
        return distinct > max(FEWEST_ROWS, len(present) / 2)
    counts_up = (present % 1 == 0).all() and np.ptp(present) < 2 * distinct
    return bool(counts_up and distinct == len(present))


def _foretells(target: np.ndarray) -> float:
    """How often neighbours agree, from 0 (chance) to 1, in a target sorted by some column."""
    counts = np.bincount(target)
    chance = 1 - np.square(counts / len(target)).sum()  # that two rows disagree
    if chance * len(target) < FEWEST_ROWS:
        return 0.0
    needless = np.count_nonzero(np.diff(target)) - (np.count_nonzero(counts) - 1)
    return 1 - needless / (chance * len(target))


def _is_constant(values: np.ndarray) -> bool:
    present = values[~np.isnan(values)]
    return len(present) >= FEWEST_ROWS and present.min() == present.max()
