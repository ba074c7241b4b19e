"""Recordings, as standardised log-mel features."""

import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from datjax.data.arrays import as_array
from datjax.data.domains import DomainData, strata
from datjax.data.inputs import Inputs, Warn
from datjax.data.kinds.arrays import Standardised
from datjax.data.kinds.audio.decoding import AudioData, Recordings, decode_for_training, loss_notes
from datjax.data.kinds.audio.files import Header, check_extent
from datjax.data.kinds.audio.mel import LONGEST, LogMel
from datjax.data.kinds.audio.trimmed import TrimmedRecordings
from datjax.data.kinds.base import InputKind, present
from datjax.data.listings.media import Medium, extensions
from datjax.data.options import DataOptions
from datjax.data.scaling import moments
from datjax.errors import UserError
from datjax.support import messages
from datjax.support.former_rules import Former, FormerRules

# In decibels. A band that is empty in training must not swamp the rest when it is not.
LEAST_SPREAD = 5
GAIN_JITTER = 2  # decibels, by which the loudness of new recordings may differ for no reason
# The loudness's spread as an input grows with what it tells of the label, and at last steeply.
LOUDNESS_WEIGHTS, DECISIVE_WEIGHT = (0.01, 3), 10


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
        recordings = _reader(self.former_rules)(files, options.skip_corrupt, self.rate, seconds)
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
        mel, frames, headers = self.mel, self.raw_shape[0], []
        rows = np.empty((len(items), *self.raw_shape), np.float32)
        for row, (samples, rate) in enumerate(items):
            try:
                header, channels = _as_channels(as_array(samples), int(rate))
                features = _reader(self.former_rules).features(mel, channels, header.rate)
            except ValueError as error:
                raise UserError(f"Cannot use recording {row}: {error}.") from None
            rows[row] = mel.row(features, frames)
            headers.append(header)
        for note in loss_notes(headers, mel, frames) if mel.EXTRA_COLUMNS else ():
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


def _loudness_scale(loudness: np.ndarray, y: np.ndarray) -> float:
    """Return the decibels that count as one unit: the fewer, the more loudness tells of the label.

    Where it mostly tells speakers or microphones apart, a network that hears it does worse on new
    ones. Each class counts alike here, so that a rare fault is not drowned.
    """
    groups = strata(y)
    by_class = [loudness[groups == label] for label in np.unique(groups)]
    between = np.var([values.mean() for values in by_class])
    total = between + np.mean([values.var() for values in by_class]) + GAIN_JITTER**2
    told = between / total
    # Where it tells much, the classes must lie well beyond the reach of DAT's δ.
    spread = max(np.interp(told, [0, 1], LOUDNESS_WEIGHTS), DECISIVE_WEIGHT * told**2)
    return float(np.sqrt(total) / spread)


def _fit(data: DomainData, rows: np.ndarray, options: DataOptions) -> AudioPreprocessing:
    """Scale each band by the frames that are not silent, so that padding has no part."""
    assert isinstance(data, AudioData)
    x = data.x[rows]
    if Former.TRIMMED_SOUND in options.former_rules:
        scalings = [moments(present(band)) for band in np.moveaxis(x, -1, 0)]
    else:
        loudness, is_heard = present(x[:, 0, -1]), x[..., :-1].max(axis=2) > -data.mel.FLOOR
        bands = (moments(present(band[is_heard])) for band in np.moveaxis(x, -1, 0)[:-1])
        scalings = [(mean, max(std, LEAST_SPREAD)) for mean, std in bands]
        scalings.append((float(loudness.mean()), _loudness_scale(loudness, data.y[rows])))
    mean, std = zip(*scalings, strict=True)
    return AudioPreprocessing(raw_shape=x.shape[1:], mean=mean, std=std, rate=data.mel.rate)


KIND = InputKind("audio", _fit, settings=("seconds", "sample_rate"), medium=SOUNDS)
