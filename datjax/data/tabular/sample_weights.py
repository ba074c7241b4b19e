"""The weight of each row, from a table's column or from an array."""

from typing import Any

import numpy as np

from datjax.data.tabular.numbers import column_values
from datjax.data.tabular.sheets import Sheet, row_numbers
from datjax.errors import UserError

RULE = "A weight is a number, 0 or more, and 0 leaves its row out."


def weights_in_column(sheet: Sheet, name: str, decimal: str | None) -> np.ndarray:
    """Return the weights in a table's column, as float64 `[row]`."""
    weights = column_values(sheet, [name], decimal, RULE)[:, 0].astype(np.float64)
    if (wrong := _are_wrong(weights)).any():
        where = row_numbers(sheet.rows[wrong].tolist())
        raise UserError(f"Column {name!r} of {sheet.origin} has no weight in {where}. {RULE}")
    return _not_all_zero(weights, f"column {name!r} of {sheet.origin}")


def weights_in_array(cells: Any) -> np.ndarray:
    """Return a flat array of weights as a float64 copy."""
    try:
        weights = np.array(cells, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"sample_weight must hold numbers. {RULE}") from None
    if (wrong := np.flatnonzero(_are_wrong(weights))).size:
        raise UserError(f"sample_weight[{wrong[0]}] is {weights[wrong[0]]}. {RULE}")
    return _not_all_zero(weights, "sample_weight")


def _are_wrong(weights: np.ndarray) -> np.ndarray:
    return ~np.isfinite(weights) | (weights < 0)


def _not_all_zero(weights: np.ndarray, origin: str) -> np.ndarray:
    if not weights.any():
        raise UserError(f"Every weight in {origin} is zero, which leaves no row.")
    return weights
