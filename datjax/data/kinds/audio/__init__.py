"""Recordings, as standardised log-mel features."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from datjax.data.arrays import as_array
from datjax.data.domains import DomainData
from datjax.data.inputs import Inputs, Warn
from datjax.data.kinds.arrays import Standardised, fit_arrays
from datjax.data.kinds.audio import mel
from datjax.data.kinds.audio.decoding import (
    AudioData,
    Recordings,
    decode_for_training,
    features_of,
)
from datjax.data.kinds.base import InputKind
from datjax.data.listings.media import Medium, extensions
from datjax.data.options import DataOptions
from datjax.errors import UserError

SOUNDS = Medium(
    "audio",
    "recording",
    extensions("aif aiff au caf flac mp3 oga ogg opus w64 wav wave"),
    lambda paths, options, origin: decode_for_training(paths, options),
)


class AudioPreprocessing(Standardised, frozen=True):
    """The preprocessing of recordings, whose raw rows are `[time, band]`, in decibels."""

    kind: Literal["audio"] = "audio"
    rate: int

    medium: ClassVar[Medium] = SOUNDS
    onnx_usage: ClassVar[str] = (
        "The inputs are a batch of waveforms of one channel, and their rate in hertz, which may be "
        "any. Pad the ends of the shorter ones with NaN."
    )

    def decode(self, files: Sequence[Path], options: DataOptions, warn: Warn) -> Inputs:
        frames = self.raw_shape[0]
        recordings = Recordings(files, options.skip_corrupt, frames)
        rows = recordings.rows(self.rate, frames)
        for note in recordings.notes(self.rate, frames):
            warn(note)
        return Inputs([str(files[i]) for i in recordings.decoded(self.rate)], rows)

    def convert(self, x: Any) -> np.ndarray:
        """Take paths, or pairs of samples and their rate, as `soundfile.read` returns them."""
        is_one = isinstance(x, str | os.PathLike) or _is_pair(x) or hasattr(x, "columns")
        items = list(x) if isinstance(x, Iterable) and not is_one else [x]
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            return self.read(items).raw
        if not all(map(_is_pair, items)):
            raise UserError("The model takes a list of sound files, or of pairs (samples, rate).")
        rows = np.empty((len(items), *self.raw_shape), np.float32)
        for row, (samples, rate) in enumerate(items):
            try:
                features = features_of(as_array(samples).astype(float), int(rate), self.rate)
            except ValueError as error:
                raise UserError(f"Cannot use recording {row}: {error}.") from None
            rows[row] = mel.cut_or_pad(features, self.raw_shape[0])
        return rows

    @property
    def measured_names(self) -> dict[int, str]:
        middles = mel.corners(self.rate)[1:-1]
        return {band: f"band at {hertz:.0f} Hz" for band, hertz in enumerate(middles)}

    def described(self) -> dict[str, Any]:
        return {
            "rate": self.rate,
            "hop_seconds": mel.HOP,
            "padding": -mel.FLOOR,
            "band_corners_hertz": mel.corners(self.rate).tolist(),
        }


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], int | np.integer)


def _fit(data: DomainData, rows: np.ndarray, options: DataOptions) -> AudioPreprocessing:
    assert isinstance(data, AudioData)
    scaling = fit_arrays(data.x[rows])
    return AudioPreprocessing(**scaling.model_dump(exclude={"kind"}), rate=data.rate)


KIND = InputKind("audio", _fit, settings=("seconds",), medium=SOUNDS)
