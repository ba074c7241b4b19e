"""From a raw row to the network's input: fitted on training rows, and stored with the model.

`read` and `convert` give raw rows. `apply(raw)` is pure, for JAX to trace, and `apply(raw, np)`
computes the same on the host, with nothing to compile.
"""

from typing import Annotated

import numpy as np
import pydantic

from datjax.data.audio.decoding import AudioData
from datjax.data.domains import DomainData
from datjax.data.options import DataOptions
from datjax.data.preprocessing.arrays import ArrayPreprocessing, fit_arrays
from datjax.data.preprocessing.audio import AudioPreprocessing
from datjax.data.preprocessing.images import ImagePreprocessing
from datjax.data.preprocessing.tables import TablePreprocessing, fit_table
from datjax.data.preprocessing.text import TextPreprocessing, fit_text
from datjax.data.text.columns import TextData
from datjax.former_rules import of_reading

Preprocessing = Annotated[
    ImagePreprocessing
    | TablePreprocessing
    | ArrayPreprocessing
    | TextPreprocessing
    | AudioPreprocessing,
    pydantic.Field(discriminator="kind"),
]


def fit_preprocessing(
    data: DomainData, options: DataOptions, training_rows: np.ndarray
) -> Preprocessing:
    if data.x.dtype == np.uint8:
        return ImagePreprocessing(
            raw_shape=data.x.shape[1:],
            pixels=data.pixels,
            center_crop=options.center_crop and data.files is not None,
            value_range=data.value_range,
            former_rules=of_reading(options.former_rules),
        )
    rows = np.sort(training_rows)  # sums depend on their order
    if isinstance(data, TextData):
        return fit_text(data, rows, options)
    if data.columns is not None:
        return fit_table(data, data.x[rows], options)
    found = fit_arrays(data.x[rows], 0 if options.scale == "none" else None)
    if isinstance(data, AudioData):
        return AudioPreprocessing(**found.model_dump(exclude={"kind"}), rate=data.rate)
    return found.model_copy(update={"offset": data.offset})
