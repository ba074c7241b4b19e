"""From recordings to standardised log-mel features."""

import os
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from datjax.data import arrays, inputs
from datjax.data.audio import mel
from datjax.data.audio.decoding import Recordings, features_of
from datjax.data.inputs import Paths, Warn
from datjax.data.listings.manifests import named_files
from datjax.data.listings.media import SOUNDS
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.preprocessing.arrays import Standardised
from datjax.errors import UserError
from datjax.files import user_path


class AudioPreprocessing(Standardised, frozen=True):
    """A raw row is `[time, band]`, in decibels."""

    kind: Literal["audio"] = "audio"
    rate: int

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        """Sound files, folders or manifests."""
        given = inputs.existing(paths)
        files = [file for path in given for file in named_files(path, SOUNDS, options, warn)]
        frames = self.raw_shape[0]
        recordings = Recordings(files, options.skip_corrupt, frames)
        rows = recordings.rows(self.rate, frames)
        for note in recordings.notes(self.rate, frames):
            warn(note)
        return inputs.Inputs([str(files[i]) for i in recordings.decoded(self.rate)], rows)

    def convert(self, x: Any) -> np.ndarray:
        """Paths, or pairs of samples and their rate, as `soundfile.read` returns them."""
        is_one = isinstance(x, str | os.PathLike) or _is_pair(x) or hasattr(x, "columns")
        items = list(x) if isinstance(x, Iterable) and not is_one else [x]
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            return self.read(list(map(user_path, items))).raw
        if not all(map(_is_pair, items)):
            raise UserError("The model takes a list of sound files, or of pairs (samples, rate).")
        found = np.empty((len(items), *self.raw_shape), np.float32)
        for row, (samples, rate) in enumerate(items):
            try:
                features = features_of(arrays.as_array(samples).astype(float), int(rate), self.rate)
            except ValueError as error:
                raise UserError(f"Cannot use recording {row}: {error}.") from None
            found[row] = mel.fitted(features, self.raw_shape[0])
        return found


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | np.integer)
