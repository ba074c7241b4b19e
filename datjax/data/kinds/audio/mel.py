"""A recording as log-mel features, `[time, band]`, with its loudness as a last column."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

HOP = 0.016  # seconds; a window is twice as long
LONGEST = 60  # seconds of a recording that are read
BAND_STEP = math.log1p(4000 / 700) / 33  # on the mel scale, so that a rate of 8 kHz has 32 bands
SUSTAINED = 8  # frames that must reach a power for it to be the loudness. A knock has three or four
BURST = 60  # decibels by which the loudest frame may exceed the loudness
ALMOST = 0.9999  # of the loudest stretch, so that rounding does not choose among equal ones
CHUNK = 256  # frames that are transformed at once
TINY = float(np.finfo(np.float32).tiny)


def power_ratio(decibels: float) -> float:
    return 10 ** (decibels / 10)


@dataclass(frozen=True)
class LogMel:
    """The features of recordings that are resampled to `rate`."""

    rate: int

    FLOOR: ClassVar[int] = 70  # decibels below the loudness, under which all is alike
    EXTRA_COLUMNS: ClassVar[tuple[str, ...]] = ("loudness",)

    @property
    def hop(self) -> int:
        """The number of samples from one frame to the next."""
        return round(HOP * self.rate)

    @property
    def window(self) -> np.ndarray:
        return np.hanning(2 * self.hop)

    @property
    def transform_size(self) -> int:
        """The power of two to which a window is padded."""
        return 1 << (2 * self.hop - 1).bit_length()

    @property
    def corners(self) -> np.ndarray:
        """The bands' corners in hertz, at equal steps of the mel scale up to half the rate."""
        top = math.log1p(self.rate / 2 / 700)
        return 700 * np.expm1(np.linspace(0, top, round(top / BAND_STEP) + 1))

    @property
    def columns(self) -> list[str]:
        bands = (f"band at {hertz:.0f} Hz" for hertz in self.corners[1:-1])
        return [*bands, *self.EXTRA_COLUMNS]

    @functools.cached_property
    def filters(self) -> np.ndarray:
        """The weights `[frequency, band]`, by which a frame's bands add up to its mean square."""
        frequencies, middles = (
            np.fft.rfftfreq(self.transform_size, 1 / self.rate),
            self.corners[1:-1],
        )
        triangles = [np.interp(frequencies, middles, peak) for peak in np.eye(len(middles))]
        gain = self.transform_size * np.sum(self.window**2) / 2
        return np.stack(triangles, axis=1) / gain

    def frames_in(self, seconds: float) -> int:
        return 1 + math.ceil(round(seconds * self.rate, 6)) // self.hop

    def tapered(self, frames: np.ndarray) -> np.ndarray:
        """Window each frame, less its own mean, since one thump shifts the mean of the whole."""
        means = np.average(frames, axis=1, weights=self.window, keepdims=True)
        return (frames - means) * self.window

    def band_power(self, centred: np.ndarray, source_rate: int) -> np.ndarray:
        """Return the power `[time, band]` of one channel."""
        from scipy.signal import resample_poly

        padded = np.pad(resample_poly(centred, self.rate, source_rate), self.hop)
        windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * self.hop)[:: self.hop]
        spectra = (
            np.fft.rfft(self.tapered(chunk), self.transform_size)
            for chunk in np.split(windows, range(CHUNK, len(windows), CHUNK))
        )
        return np.vstack([np.abs(spectrum) ** 2 @ self.filters for spectrum in spectra])

    def features(self, channels: np.ndarray, source_rate: int) -> np.ndarray:
        """Return the bands in decibels above the loudness, and that in decibels above full scale.

        `channels` are `[time, channel]`. Their powers are averaged, since waves could cancel.
        """
        centred = (wave - wave.mean() for wave in map(np.float64, channels.T))
        power = sum(self.band_power(wave, source_rate) for wave in centred) / channels.shape[1]
        totals = np.sort(np.sum(power, axis=1))[::-1]
        sustained = totals[min(SUSTAINED - 1, len(totals) // 2)]
        loudness = max(sustained, totals[0] * power_ratio(-BURST), TINY)
        columns = power / loudness + power_ratio(-self.FLOOR), np.full(len(totals), loudness)
        return (10 * np.log10(np.column_stack(columns))).astype(np.float32)

    def cut(self, features: np.ndarray, frames: int) -> np.ndarray:
        """Return the loudest stretch of so many frames, or all if there are no more."""
        if len(features) <= frames:
            return features
        amplitudes = np.sum(10 ** (features[:, :-1].astype(float) / 20), axis=1)
        running = np.cumsum(np.append(0, amplitudes))
        stretches = running[frames:] - running[:-frames]
        start = np.argmax(stretches >= ALMOST * stretches.max())
        return features[start : start + frames].copy()

    def row(self, features: np.ndarray, frames: int) -> np.ndarray:
        """Cut `features` to this many frames, or pad them with silence."""
        features, bands = self.cut(features, frames), len(self.corners) - 2
        padded = np.pad(features, ((0, frames - len(features)), (0, 0)), "edge")
        padded[len(features) :, :bands] = -self.FLOOR
        return padded
