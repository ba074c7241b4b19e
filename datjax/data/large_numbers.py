"""Numbers as float32 rows, less an offset wherever rounding would blur how they differ.

Near 1,700,000,000 float32 counts in steps of 128. Standardising cancels any offset, so taking one
off changes nothing else. It stays with the data, then with the model, which takes it off new rows.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from datjax.data.domains import DomainData
from datjax.support.former_rules import Former, FormerRules

TAIL = 0.01  # the share of a column's values, at each end, that may be outliers
BLUR = 1e-3  # the share of a column's spread by which rounding may move a value


def with_offset(data: DomainData, exact: np.ndarray, former_rules: FormerRules) -> DomainData:
    """Return `data`, whose `x` is `exact` rounded, less the offset that it needs, if any."""
    if Former.NO_OFFSET in former_rules or np.can_cast(exact.dtype, np.float32):
        return data
    if np.array_equal(exact, data.x, equal_nan=True):  # nothing was lost, so `exact` need not stay
        return data
    of_all = _needed_offset(exact)

    def relearn(rows: np.ndarray) -> dict[str, Any]:
        offset = _needed_offset(exact[rows])
        return {} if offset == of_all else {"x": rounded(exact, offset), "offset": offset}

    x = rounded(exact, of_all) if of_all else data.x
    return replace(data, x=x, offset=of_all, relearn=relearn)


def rounded(exact: np.ndarray, offset: tuple[float, ...] = ()) -> np.ndarray:
    """Return `exact`, less any offset, as float32."""
    return (exact - np.array(offset) if offset else exact).astype(np.float32, copy=False)


def _needed_offset(x: np.ndarray) -> tuple[float, ...]:
    """Return for each column 0, or else its least value that is no outlier; or none at all."""
    x = x.reshape(-1, x.shape[-1])
    offset = np.zeros(x.shape[1])
    for i in np.flatnonzero(((x != x.astype(np.float32)) & ~np.isnan(x)).any(axis=0)):
        values = np.sort(x[:, i].astype(np.float64))
        values = values[~np.isnan(values)]
        tail = int(TAIL * len(values))
        bulk = values[tail : len(values) - tail]
        bulk = values if bulk[0] == bulk[-1] else bulk
        spread = bulk[-1] - bulk[0]
        # Values that differ in float64's last digits alone, as 0.1 + 0.2 and 0.3 do, are one.
        varies = spread > 4 * np.spacing(abs(bulk[0]))
        if varies and np.abs(bulk - bulk.astype(np.float32)).max() > BLUR * spread:
            offset[i] = values[values >= bulk[0] - spread][0]
    return tuple(offset.tolist()) if offset.any() else ()
