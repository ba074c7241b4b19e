"""A data frame of any library as one of pandas, which settles what its columns' types mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from datjax.errors import UserError

ORIGIN = "The data frame"  # for messages


def as_frame(x: Any) -> Any | None:
    """Return `x` as a pandas frame, or None if it is no frame. A lazy one is computed."""
    if isinstance(x, np.ndarray):
        return from_rows(x) if x.dtype.names and x.ndim == 1 else None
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
    if not isinstance(frame, nw.DataFrame):
        return None
    foreign = [name for name, dtype in frame.schema.items() if _is_beyond_arrow(dtype)]
    converted = from_arrow(frame.with_columns(**dict.fromkeys(foreign, nw.lit(0))).to_arrow())
    for name in foreign:
        is_opaque = frame.schema[name] == nw.Object
        converted[name] = np.array(
            [object()] * len(frame) if is_opaque else frame[name].to_list(), object
        )
    return converted


def _is_beyond_arrow(dtype: object) -> bool:
    """Return whether a type is one of Polars' that Arrow and NumPy lack."""
    return str(dtype) in ("Int128", "UInt128", "Object")


def from_series(x: Any) -> Any:
    """Return `x` in a form that NumPy converts without loss."""
    if hasattr(x, "combine_chunks"):  # Arrow's own conversion gives a null a category
        return x.to_pandas()
    return np.array(x.to_list()) if _is_beyond_arrow(getattr(x, "dtype", None)) else x


def structure_in(cells: np.ndarray) -> str | None:
    """Return the name of a type among `cells` that is no single value, or that has no text."""
    return min(
        (
            kind.__name__
            for kind in set(map(type, cells))
            if issubclass(kind, list | dict | set | np.ndarray | complex)
            or (kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__)
        ),
        default=None,
    )


def from_arrow(table: Any) -> Any:
    """Return an Arrow table as a pandas frame.

    Whole numbers with gaps stay whole: as floats, long identifiers would merge.
    """
    return table.to_pandas(integer_object_nulls=True)


def from_rows(x: np.ndarray, names: Sequence[str] | None = None) -> Any:
    import pandas as pd

    return pd.DataFrame(x, columns=names, copy=False)
