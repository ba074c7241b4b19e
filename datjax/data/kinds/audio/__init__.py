"""Recordings, as standardised log-mel features."""

import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from datjax.data.arrays import as_array
from datjax.data.domains import DomainData
from datjax.data.inputs import Inputs, Warn
from datjax.data.kinds.arrays import Standardised
from datjax.data.kinds.audio.decoding import (
    IN_PARTS,
    AudioData,
    Recordings,
    check_room,
    decode_for_training,
)
from datjax.data.kinds.audio.files import Header, check_extent
from datjax.data.kinds.audio.mel import LONGEST, LogMel
from datjax.data.kinds.audio.trimmed import TrimmedRecordings
from datjax.data.kinds.base import InputKind
from datjax.data.listings.media import Medium, extensions
from datjax.data.options import DataOptions
from datjax.errors import UserError
from datjax.support import messages
from datjax.support.former_rules import Former, FormerRules


def _reader(former_rules: FormerRules) -> type[Recordings]:
    return TrimmedRecordings if Former.TRIMMED_SOUND in former_rules else Recordings


SOUNDS = Medium(
    "audio",
    "recording",
    extensions("aif aiff au caf flac mp3 oga ogg opus w64 wav wave"),
    lambda paths, options, _: decode_for_training(paths, options, _reader(options.former_rules)),
)


class AudioPreprocessing(Standardised, frozen=True):
    """The preprocessing of recordings, whose raw rows are `[time, column]`, in decibels."""

    kind: Literal["audio"] = "audio"
    rate: int

    medium: ClassVar[Medium] = SOUNDS
    onnx_usage: ClassVar[str] = (
        "The inputs are a batch of waveforms from -1 to 1, as [recording, sample, channel], and "
        "their rate in hertz, which may be any. Pad the ends of the shorter ones with NaN."
    )

    @property
    def mel(self) -> LogMel:
        return _reader(self.former_rules).Mel(self.rate)

    def decode(self, files: Sequence[Path], options: DataOptions, warn: Warn) -> Inputs:
        mel, frames = self.mel, self.raw_shape[0]
        seconds = (frames - 0.5) * mel.hop / mel.rate  # which has exactly so many frames
        reader = _reader(self.former_rules)
        recordings = reader(files, options.skip_corrupt, self.rate, seconds, to_train=False)
        rows = recordings.rows(mel, frames)
        for note in recordings.notes(mel, frames):
            warn(note)
        return Inputs([str(files[i]) for i in recordings.headers], rows)

    def convert(self, x: Any, warn: Warn = messages.warn) -> np.ndarray:
        """Take paths, or pairs of samples and their rate, as `soundfile.read` returns them."""
        is_one = isinstance(x, str | os.PathLike) or _is_pair(x) or hasattr(x, "columns")
        items = list(x) if isinstance(x, Iterable) and not is_one else [x]
        if items and all(isinstance(item, str | os.PathLike) for item in items):
            return self.read(items, warn=warn).raw
        if not all(map(_is_pair, items)):
            raise UserError("The model takes a list of sound files, or of pairs (samples, rate).")
        reader, mel, frames, headers = _reader(self.former_rules), self.mel, self.raw_shape[0], []
        check_room(len(items), mel, frames, IN_PARTS)
        rows = np.empty((len(items), *self.raw_shape), np.float32)
        for row, (samples, rate) in enumerate(items):
            try:
                header, channels = _as_channels(as_array(samples), int(rate))
                features = reader.features(mel, channels, header.rate)
            except ValueError as error:
                raise UserError(f"Cannot use recording {row}: {error}.") from None
            rows[row] = mel.row(features, frames)
            headers.append(header)
        for note in reader.losses_by_header(headers, mel, frames):
            warn(note)
        return rows

    @property
    def measured_names(self) -> dict[int, str]:
        return dict(enumerate(self.mel.columns))

    def described(self) -> dict[str, Any]:
        return {
            "rate": self.rate,
            "hop_seconds": self.mel.hop / self.rate,
            "padding": -self.mel.FLOOR,
            "band_corners_hertz": self.mel.corners.tolist(),
            "extra_columns": list(self.mel.EXTRA_COLUMNS),
        }


def _is_pair(item: Any) -> bool:
    if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], numbers.Real)):
        return False
    return float(item[1]).is_integer()


def _as_channels(samples: np.ndarray, rate: int) -> tuple[Header, np.ndarray]:
    """Return samples in memory as a file of them would be read, or raise ValueError."""
    if samples.ndim not in (1, 2) or samples[:1].size > len(samples) > 0:
        raise ValueError(f"its samples have the shape {samples.shape}, and not [time, channel]")
    check_extent(len(samples), rate, count := samples[:1].size)
    channels = samples[: LONGEST * rate].reshape(-1, count).astype(float)
    if samples.dtype.kind in "iu":
        if samples.itemsize > 4:
            raise ValueError(f"{samples.dtype} has no full scale: scale the samples from -1 to 1")
        channels /= 2 ** (8 * samples.itemsize - 1)
    return Header(rate, len(samples) / rate, count), channels


def _fit(data: DomainData, rows: np.ndarray, options: DataOptions) -> AudioPreprocessing:
    assert isinstance(data, AudioData)
    x = data.x[rows]
    scalings = _reader(options.former_rules).scalings(x, data.y[rows])
    mean, std = zip(*scalings, strict=True)
    return AudioPreprocessing(raw_shape=x.shape[1:], mean=mean, std=std, rate=data.mel.rate)


KIND = InputKind("audio", _fit, settings=("seconds", "sample_rate"), medium=SOUNDS)
