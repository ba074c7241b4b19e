"""Which of two classes is looked for. Sensitivity, precision and a threshold are about that one."""

from collections.abc import Sequence

import numpy as np

from datjax.data.tabular.cells import key
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list

NEARLY_EVEN = 0.4  # the share of the rarer class
DENIALS = "0", "-1", "false", "no", "n", "negative", "neg"  # each sorts before its opposite


def named_class(positive: object, classes: Sequence[str]) -> str:
    """Return the one of two classes that the user has named."""
    listed = abbreviate_list(list(map(repr, classes)))
    if len(classes) != 2:
        raise UserError(
            f"--positive needs two classes, and there are {len(classes):,}: {listed}. To merge "
            "them into two, use --negative."
        )
    if (number := _find(positive, classes)) is None:
        raise UserError(
            f"There is no class {positive!r} for --positive. The classes are: {listed}."
        )
    return classes[number]


def rarer_class(classes: Sequence[str], y: np.ndarray) -> str:
    """Return the rarer of two classes, or the second if they are as common.

    Where they are nearly as common, chance should not make 0 or "no" the class that is looked for.
    """
    first, second = np.bincount(y, minlength=2).tolist()
    if _are_nearly_even(first, second) and key(classes[0]) in DENIALS:
        return classes[1]
    return classes[int(second <= first)]


def is_in_doubt(classes: Sequence[str], shares: Sequence[float]) -> bool:
    """Return whether neither two classes' shares nor their names tell which one is looked for."""
    return _are_nearly_even(*shares) and key(classes[0]) not in DENIALS


def _are_nearly_even(first: float, second: float) -> bool:
    return bool(min(first, second) >= NEARLY_EVEN * (first + second))


def positive_number(classes: Sequence[str], positive: str | None) -> int:
    """Return the number of the positive class, which is 1 unless the first is named."""
    return 0 if positive is not None and _find(positive, classes) == 0 else 1


def _find(label: object, classes: Sequence[str]) -> int | None:
    """Return the number of the class with this name, or else with another spelling of it."""
    if isinstance(label, str) and label in classes:
        return classes.index(label)
    return next((number for number, name in enumerate(classes) if key(name) == key(label)), None)
