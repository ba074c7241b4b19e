"""Read data as a study would, without training. Tests reach the readers' internals only here."""

import os

import numpy as np

from datjax.data.kinds import KINDS
from datjax.data.options import DataOptions
from datjax.data.sources import find_source, memory_source


def data_options(**options):
    """Return the record of options that a single reader, such as `decode`, takes."""
    return DataOptions(**options)


def open_source(data, **options):
    """Open a name or a path, or else a frame or (x, y, domains) in memory."""
    if isinstance(data, str | os.PathLike):
        return find_source(os.fspath(data), DataOptions(**options))
    return memory_source(data, DataOptions(**options))


def load_source(source, **options):
    """Return an open source's `DomainData`, as the first trial has them."""
    return source.load(DataOptions(**options), 0)


def load_data(data, **options):
    return load_source(open_source(data, **options), **options)


def fitted_preprocessing(data, rows=None, **options):
    """Fit the preprocessing to some rows of a `DomainData`, or to all."""
    rows = np.arange(len(data.x)) if rows is None else np.array(rows)
    is_table = data.columns is not None
    kind = "text" if hasattr(data, "texts") else "table" if is_table else "arrays"
    return KINDS["audio" if hasattr(data, "rate") else kind].fit(data, rows, DataOptions(**options))
