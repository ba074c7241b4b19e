"""Sound under the former rule `trimmed-sound`, which studies and models of format 2 keep."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from datjax.data.kinds.audio import files
from datjax.data.kinds.audio.decoding import Recordings
from datjax.data.kinds.audio.mel import HOP, LONGEST, LogMel, power_ratio
from datjax.data.kinds.base import present
from datjax.data.scaling import moments
from datjax.support.messages import counted

NARROW, WIDE = 8000, 16_000  # the only rates
BANDS, LOWEST = 32, 50  # the bands begin at so many hertz
QUIET = 35  # decibels below the loudest frame, under which the ends are trimmed
LONGEST_ROW = 30  # seconds
COVERED = 0.95  # the share of the recordings that by default are whole


class TrimmedLogMel(LogMel):
    """Features of the mixed channels, without the loudness and the quiet ends."""

    FLOOR: ClassVar[int] = 60
    EXTRA_COLUMNS: ClassVar[tuple[str, ...]] = ()

    @property
    def corners(self) -> np.ndarray:
        low, high = (math.log1p(hertz / 700) for hertz in (LOWEST, 0.45 * self.rate))
        return 700 * np.expm1(np.linspace(low, high, BANDS + 2))

    @functools.cached_property
    def filters(self) -> np.ndarray:
        frequencies, at = np.fft.rfftfreq(self.transform_size, 1 / self.rate), self.corners
        return np.stack([np.interp(frequencies, at[i : i + 3], [0, 1, 0]) for i in range(BANDS)], 1)

    def frames_in(self, seconds: float) -> int:
        return 1 + int(seconds / HOP + 0.01)

    def tapered(self, frames: np.ndarray) -> np.ndarray:
        return frames * self.window

    def features(self, channels: np.ndarray, source_rate: int) -> np.ndarray:
        spans, wave = np.ptp(channels, axis=0), channels.mean(axis=1)
        if np.ptp(wave) <= spans.max() / (4 * len(spans)):
            wave = channels[:, spans.argmax()]
        wave = wave - wave.mean()
        power = self.band_power(wave / np.abs(wave).max(), source_rate)
        loud = np.flatnonzero(power.sum(axis=1) >= power.sum(axis=1).max() * power_ratio(-QUIET))
        relative = power[loud[0] : loud[-1] + 1] / max(power.max(), np.finfo(float).tiny)
        return (10 * np.log10(relative + power_ratio(-self.FLOOR))).astype(np.float32)

    def cut(self, features: np.ndarray, frames: int) -> np.ndarray:
        return features[:frames].copy()


class TrimmedRecordings(Recordings):
    """Files that are read as far as libsndfile believes them to go."""

    Mel = TrimmedLogMel
    SILENT = 1e-4
    LOUDEST = math.inf  # since the level is divided out

    def suited(self, chosen: Iterable[int]) -> tuple[LogMel, int]:
        headers = {file: self.headers[file] for file in chosen}
        is_wide = min(header.rate for header in headers.values()) >= WIDE
        mel = self.Mel(self._rate or (WIDE if is_wide else NARROW))
        if self._seconds:
            return mel, mel.frames_in(self._seconds)
        counts = [one.frames for file, one in self.decoded(mel).items() if file in headers]
        usual = np.quantile([header.seconds for header in headers.values()], COVERED)
        trimmed = int(np.quantile(counts, COVERED, method="higher"))
        return mel, min(mel.frames_in(min(LONGEST_ROW, usual)), trimmed)

    def losses(self, mel: LogMel, frames: int, chosen: Iterable[int]) -> Iterator[str]:
        decoded = self.decoded(mel)
        if cut := sum(decoded[file].frames > frames for file in chosen):
            yield f"Cut {counted(cut, 'recording')} to the first {frames * HOP:.2f} s."

    @staticmethod
    def losses_by_header(
        headers: Sequence[files.Header], mel: LogMel, frames: int
    ) -> Iterator[str]:
        return iter(())  # a header does not tell what is left once the ends are trimmed

    @staticmethod
    def scalings(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
        return [moments(present(band)) for band in np.moveaxis(x, -1, 0)]

    def advice(self, mel: LogMel) -> Iterator[str]:
        return iter(())

    def _header(self, file: int) -> files.Header:
        with self._paths[file].open("rb") as opened, self._library.SoundFile(opened) as sound:
            files.check_declared(sound)
            files.check_extent(sound.frames, sound.samplerate, sound.channels)
            return files.Header(sound.samplerate, sound.frames / sound.samplerate, sound.channels)

    def _samples(self, file: int) -> np.ndarray:
        with self._paths[file].open("rb") as opened:
            with self._library.SoundFile(opened) as sound:
                promised = min(sound.frames, LONGEST * sound.samplerate)
                samples = sound.read(promised, "float32", always_2d=True)
            if len(samples) < files.WHOLE * promised and files.declares_length(opened):
                raise ValueError(files.CUT)
        return samples

    def _check_room(self, mel: LogMel) -> None:
        durations = [min(LONGEST_ROW, header.seconds) for header in self.headers.values()]
        self._check_hours(len(durations), self._seconds or sum(durations) / len(durations))
        if self._seconds:  # or else only decoding will tell the length
            super()._check_room(mel)
