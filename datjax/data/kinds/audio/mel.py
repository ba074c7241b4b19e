"""A recording as log-mel features, `[time, band]`."""

import functools
import math

import numpy as np

BANDS = 32
HOP = 0.016  # seconds; a window is twice as long
LOWEST = 50  # hertz
FLOOR = 60  # decibels below the loudest band, under which all is alike
QUIET = 35  # decibels below the loudest frame, under which the ends are trimmed


def frames_in(seconds: float) -> int:
    return 1 + int(seconds / HOP + 0.01)  # resampling may add a sample


def hop_in_samples(rate: int) -> int:
    return round(HOP * rate)


def power_ratio(decibels: float) -> float:
    return 10 ** (decibels / 10)


def spectrum(windows: np.ndarray) -> np.ndarray:
    """Return the Fourier transform of each row, under a Hann window."""
    return np.fft.rfft(windows * np.hanning(windows.shape[-1]))


def log_mel(samples: np.ndarray, source_rate: int, rate: int) -> np.ndarray:
    """Return features in decibels below the loudest band, so that loudness has no part.

    `samples` are of one channel, and not all equal. The quiet start and end are left out.
    """
    from scipy.signal import resample_poly

    samples = samples - samples.mean()
    samples = resample_poly(samples / np.abs(samples).max(), rate, source_rate)
    hop = hop_in_samples(rate)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, hop), 2 * hop)[::hop]
    power = np.abs(spectrum(windows)) ** 2 @ filters(rate, 2 * hop)
    loud = np.flatnonzero(power.sum(axis=1) >= power.sum(axis=1).max() * power_ratio(-QUIET))
    relative = power[loud[0] : loud[-1] + 1] / max(power.max(), np.finfo(float).tiny)
    return (10 * np.log10(relative + power_ratio(-FLOOR))).astype(np.float32)


def cut_or_pad(features: np.ndarray, frames: int) -> np.ndarray:
    """Cut `features` to this many frames, or pad them with silence."""
    padding = (0, max(0, frames - len(features))), (0, 0)
    return np.pad(features[:frames], padding, constant_values=-FLOOR)


def corners(rate: int) -> np.ndarray:
    """Return the bands' corners in hertz, at equal steps of the mel scale.

    They end where resampling begins to roll off.
    """
    low, high = (math.log1p(hertz / 700) for hertz in (LOWEST, 0.45 * rate))
    return 700 * np.expm1(np.linspace(low, high, BANDS + 2))


@functools.cache
def filters(rate: int, window: int) -> np.ndarray:
    """Return the weights `[frequency, band]`: a triangle on each three `corners`."""
    frequencies, at = np.fft.rfftfreq(window, 1 / rate), corners(rate)
    return np.stack([np.interp(frequencies, at[i : i + 3], [0, 1, 0]) for i in range(BANDS)], 1)
