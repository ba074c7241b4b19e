"""A data frame of any library as one of pandas, which settles what its columns' types mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datjax.errors import UserError

ORIGIN = "The data frame"  # for messages


def as_frame(x: Any) -> Any | None:
    """Return `x` as a pandas frame, or None if it is no frame. A lazy one is computed."""
    if isinstance(x, np.ndarray):
        return None
    import narwhals as nw

    if nw.dependencies.is_pandas_dataframe(x):
        return x
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(x, arrow.RecordBatch):
        x = arrow.table(x)
    try:
        frame = nw.from_native(x, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise UserError(f"{ORIGIN} has several columns of one name. Rename all but one.") from None
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return from_arrow(frame.to_arrow()) if isinstance(frame, nw.DataFrame) else None


def from_arrow(table: Any) -> Any:
    """Return an Arrow table as a pandas frame.

    Whole numbers with gaps stay whole: as floats, long identifiers would merge.
    """
    return table.to_pandas(integer_object_nulls=True)


def from_rows(x: np.ndarray, names: Sequence[str] | None = None) -> Any:
    import pandas as pd

    return pd.DataFrame(x, columns=names, copy=False)
