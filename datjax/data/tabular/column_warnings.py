"""A table's doubtful columns: those that flatter a score, and those that differ by site."""

import re
from collections.abc import Callable, Iterator
from itertools import compress

import numpy as np

from datjax.data.domains import Column, DomainData, strata
from datjax.data.tabular.cells import lookalikes
from datjax.data.tabular.codes import are_alleles
from datjax.data.tabular.identifiers import ID_NAME
from datjax.support.messages import abbreviate_list

FEWEST_ROWS = 10  # fewer show any pattern by chance
GIVES_AWAY = 0.9  # of `_foretells`; about 97% accuracy on two even classes
# Only a warning, since an index may also be that of body mass.
SUSPECT_NAME = re.compile(rf"{ID_NAME.pattern}|(?i:(^|[\W_])index$|^unnamed: )")


def column_warnings(data: DomainData, x: np.ndarray) -> Iterator[str]:
    """Yield a warning for each kind of doubtful column in a table.

    `x` holds the numbers as the table has them: not rounded, and with any offset.
    """
    columns = data.columns or ()
    ties = np.random.RandomState(0).permutation(len(x))  # files are often sorted by label
    classes = strata(data.y)
    identifiers, texts = list[str](), list[str]()
    labels, domains, slips = [], [], []
    for column, values in zip(columns, x.T, strict=True):
        name = repr(column.name)
        order = ties[np.argsort(values[ties], kind="stable")]
        if _is_identifier(column, values):
            (texts if _is_prose(column) else identifiers).append(name)
        if _foretells(classes[order]) >= GIVES_AWAY:
            labels.append(name)
        if _foretells(data.domain[order]) >= GIVES_AWAY:
            domains.append(name)
        if not are_alleles(column.categories) and (pairs := lookalikes(column.categories or ())):
            slips.append(f"{name} ({abbreviate_list(pairs, 3)})")

    def by_domain(test: Callable[[np.ndarray], np.ndarray]) -> list[str]:
        holds = np.array([test(x[data.rows(i)]) for i in range(len(data.domains))])
        return [
            f"{column.name!r} ({abbreviate_list(list(compress(data.domains, where)), 3)})"
            for column, where in zip(columns, holds.T, strict=True)
            if where.any()
        ]

    constant, missing = by_domain(_is_constant), by_domain(lambda x: np.isnan(x).mean(0) > 0.5)
    for finding, names, remedy in [
        ("Looks like an identifier", identifiers, "Pass it to --ignore, or to --group."),
        ("Looks like free text", texts, "Pass it to --text, or to --ignore."),
        ("Gives the label away", labels, "If it is known only afterwards, pass it to --ignore."),
        ("Gives the domain away", domains, "It may mean nothing in a new one; see --ignore."),
        ("Constant in a domain", constant, "If the value means 'not measured', empty the cells."),
        ("Mostly missing in a domain", missing, ""),
        ("Categories look alike", slips, "If they are one, spell them the same."),
    ]:
        if names:
            yield f"{finding}: column {abbreviate_list(names, 8)}. {remedy}".strip()


def _is_prose(column: Column) -> bool:
    """Return whether most texts have three words, or are long in a script without spaces."""
    texts = column.categories or ()
    long = sum(text.count(" ") >= 2 or (len(text) >= 10 and not text.isascii()) for text in texts)
    return 2 * long > len(texts)


def _is_identifier(column: Column, values: np.ndarray) -> bool:
    """Return whether a column looks like an identifier, by its name or its distinct values."""
    present = values[~np.isnan(values)]
    if len(present) < FEWEST_ROWS or column.time:
        return False
    distinct = len(np.unique(present))
    if SUSPECT_NAME.search(column.name) and distinct >= FEWEST_ROWS and (present % 1 == 0).all():
        return True
    if column.categories is not None:
        return distinct > max(FEWEST_ROWS, len(present) / 2)
    counts_up = (present % 1 == 0).all() and np.ptp(present) < 2 * distinct
    return bool(counts_up and distinct == len(present))


def _foretells(target: np.ndarray) -> float:
    """Return how often neighbours agree, from 0 (chance) to 1, in a target sorted by a column."""
    counts = np.bincount(target)
    chance = 1 - np.square(counts / len(target)).sum()  # that two rows disagree
    if chance * len(target) < FEWEST_ROWS:
        return 0.0
    needless = np.count_nonzero(np.diff(target)) - (np.count_nonzero(counts) - 1)
    return 1 - needless / (chance * len(target))


def _is_constant(x: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that have enough values, and all of them equal."""
    return ((~np.isnan(x)).sum(0) >= FEWEST_ROWS) & (np.fmin.reduce(x) == np.fmax.reduce(x))
