"""A regression's targets as they are read, and labels that look as if they were such."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datjax.data.tabular.cells import MISSING, read_numbers
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, option

MAX_TARGETS = 1000
MOST_GRADES = 20  # more different numbers than these are seldom classes
FEWEST_VALUES = 8  # that are a quantity if hardly any of them repeats
FEWEST_ROWS_EACH = 5  # on average, for many whole numbers to pass as classes


def check_targets(count: int, origin: str) -> None:
    if count > MAX_TARGETS:
        raise UserError(f"The limit is {MAX_TARGETS:,} targets, and {origin} has {count:,}.")


class Measured(NamedTuple):
    """The names and values of a regression's targets."""

    names: tuple[str, ...]
    values: np.ndarray  # float64 [row, target]

    def checked(self, origin: str) -> "Measured":
        """Return these targets, unless one is constant."""
        if constant := np.compress(np.ptp(self.values, axis=0) == 0, self.names).tolist():
            raise UserError(
                f"The target {abbreviate_list(list(map(repr, constant)))} of {origin} has one "
                f"value in all of its {len(self.values):,} samples, so there is nothing to learn."
            )
        return self


class Doubt(NamedTuple):
    """A warning that labels look like a quantity, and whether it stops a study."""

    message: str
    stops: bool


def doubt_about(classes: Sequence[str], rows: int, origin: str) -> Doubt | None:
    """Return a doubt if the classes look like a quantity.

    Fractions stop a study. Classes are often numbered, so whole numbers only warn, unless there are
    too few rows to learn so many classes.
    """
    numbers = read_numbers(np.array([c for c in classes if c.casefold() not in MISSING], object))
    values = np.fmin(*numbers.numbers.values())
    many = len(values) > MOST_GRADES or len(values) >= max(FEWEST_VALUES, rows / 2)
    if not (many and numbers.numeric):
        return None
    return Doubt(
        f"The labels of {origin} look like a quantity: they are {len(values):,} different numbers "
        f"({abbreviate_list(classes)}). To predict a number, pass {option('task', 'regression')}. "
        f"If each is a class, pass {option('task', 'classification')}.",
        stops=bool((values % 1 > 0).any()) or rows < FEWEST_ROWS_EACH * len(values),
    )
