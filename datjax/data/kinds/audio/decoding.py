"""A list of sound files, as log-mel features of one length."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from datjax.data.copies import digest
from datjax.data.domains import DecodedFiles, DomainData
from datjax.data.kinds.audio import files
from datjax.data.kinds.audio.files import Header
from datjax.data.kinds.audio.mel import HOP, LONGEST, LogMel
from datjax.data.kinds.audio.scaling import fit_scalings
from datjax.data.memory_limit import require_room
from datjax.data.options import DataOptions
from datjax.errors import UserError, optional
from datjax.support.messages import abbreviate_list, counted
from datjax.support.progress import counting

MAX_HOURS = 75  # of all rows to train on, with their padding
USUAL, MUCH_LONGER = 0.95, 4  # a share of the recordings, and a multiple of their length
FEWER = "Use fewer recordings, or keep less of each with the setting seconds."
IN_PARTS = "Give the model fewer recordings at a time."

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AudioData(DomainData):
    """Data whose rows are the log-mel features of recordings."""

    mel: LogMel = LogMel(16_000)  # noqa: RUF009, since it is frozen


class _Recording(NamedTuple):
    """One decoded file."""

    features: np.ndarray  # [time, column]
    frames: int  # before it was cut
    channels_differ: bool
    file_hash: np.ndarray  # uint8 [32]
    digest: int  # of its samples, however they were saved


class Recordings:
    """Sound files whose headers have been read. Their features are computed once for each rate.

    A file is known by its place among the paths. A `rate` or a length in `seconds` that is not
    given is the one that loses nothing of the files in question.
    """

    Mel = LogMel
    SILENT = 1e-7  # of full scale: less than one step of 24 bits
    LOUDEST: float = 32  # times full scale, which even a recorder of floats stays below

    def __init__(
        self,
        paths: Sequence[Path],
        skip_corrupt: bool,
        rate: int | None,
        seconds: float | None,
        to_train: bool = True,
    ) -> None:
        self._library, self._paths = optional("soundfile", "audio"), paths
        self._skip_corrupt, self._rate, self._seconds = skip_corrupt, rate, seconds
        self._to_train = to_train
        self._faults: dict[int, str] = {}
        self._by_rate: dict[LogMel, dict[int, _Recording]] = {}
        self.headers = self._each(self._header, range(len(paths)), "Reading")

    def suited(self, chosen: Iterable[int]) -> tuple[LogMel, int]:
        """Return the features and the number of frames for a model of the chosen files."""
        rates, durations, *_ = zip(*(self.headers[file] for file in chosen), strict=True)
        mel = self.Mel(self._rate or max(rates))
        return mel, mel.frames_in(self._seconds or min(LONGEST, max(durations)))

    def decoded(self, mel: LogMel) -> dict[int, _Recording]:
        """Return each readable file's features."""
        if mel not in self._by_rate:
            self._check_room(mel)
            read = self._each(partial(self._read, mel), list(self.headers), "Decoding")
            self._by_rate[mel], self.headers = read, {file: self.headers[file] for file in read}
        return self._by_rate[mel]

    def rows(self, mel: LogMel, frames: int) -> np.ndarray:
        """Return the readable files as float32 `[row, time, column]`, all of one length."""
        decoded = self.decoded(mel).values()
        self._check_hours(len(decoded), (frames - 1) * HOP)
        rows = np.empty((len(decoded), frames, len(mel.columns)), np.float32)
        for row, recording in zip(rows, decoded, strict=True):
            row[:] = mel.row(recording.features, frames)
        return rows

    def notes(self, mel: LogMel, frames: int) -> Iterator[str]:
        """Say which files are skipped or in doubt, and what is lost of the others."""
        if self._faults:
            yield f"Skipped {self._listed_faults()}"
        if unended := [self._paths[i] for i, header in self.headers.items() if header.may_be_cut]:
            yield (
                f"No end is marked in {counted(len(unended), 'recording')}, which may be cut "
                f"short: {abbreviate_list(unended)}."
            )
        yield from self.losses(mel, frames, self.headers)

    def losses(self, mel: LogMel, frames: int, chosen: Iterable[int]) -> Iterator[str]:
        """Say what a model does not get of the chosen files."""
        return self.losses_by_header([self.headers[file] for file in chosen], mel, frames)

    @staticmethod
    def losses_by_header(headers: Sequence[Header], mel: LogMel, frames: int) -> Iterator[str]:
        """Say what a model with these features and this length does not get of some recordings."""
        if long := [header.seconds for header in headers if mel.frames_in(header.seconds) > frames]:
            kept = min(LONGEST, frames * mel.hop / mel.rate)
            part = f"loudest {kept:.3g} s"
            if max(long) > LONGEST:
                part = (
                    f"first {LONGEST} s" if kept == LONGEST else f"{part} of the first {LONGEST} s"
                )
            yield (
                f"Cut {counted(len(long), 'recording')} to the {part}, which leaves out "
                f"{sum(long) - kept * len(long):,.2f} s of {sum(long):,.2f} s."
            )
        if wide := [header.rate for header in headers if header.rate > mel.rate]:
            yield (
                f"At a rate of {mel.rate:,} Hz, frequencies from {mel.rate // 2:,} to "
                f"{max(wide) // 2:,} Hz are left out of {counted(len(wide), 'recording')}."
            )
        if narrow := [header.rate for header in headers if header.rate < mel.rate]:
            yield (
                f"At a rate of {mel.rate:,} Hz, the highest bands are empty in "
                f"{counted(len(narrow), 'recording')} of a lower rate. A model that is trained "
                f"with the setting sample_rate={min(narrow)} hears all alike."
            )

    def advice(self, mel: LogMel) -> Iterator[str]:
        """Say what somebody who trains on these files would not expect."""
        if several := sum(recording.channels_differ for recording in self.decoded(mel).values()):
            yield (
                f"The channels of {counted(several, 'recording')} are combined, so the model "
                "hears every channel, but not which one a sound is in."
            )
        durations = {file: min(LONGEST, header.seconds) for file, header in self.headers.items()}
        longest = max(durations, key=durations.__getitem__)
        usual = max(0.1, np.quantile(list(durations.values()), USUAL))
        if not self._seconds and durations[longest] > MUCH_LONGER * usual:
            yield (
                f"All recordings are padded to the {durations[longest]:.3g} s of "
                f"{self._paths[longest]}, though {USUAL:.0%} last at most {usual:.2g} s. Training "
                f"is faster with the setting seconds={usual:.2g}, which cuts longer ones."
            )

    @classmethod
    def features(cls, mel: LogMel, channels: np.ndarray, rate: int) -> np.ndarray:
        """Return the features of samples `[time, channel]`, or raise ValueError with the fault."""
        if not np.isfinite(channels).all():
            raise ValueError("it has samples that are no numbers")
        if (peak := np.abs(channels).max()) > cls.LOUDEST:
            raise ValueError(f"its samples reach {peak:,.0f}: scale them to lie from -1 to 1")
        if np.ptp(channels, axis=0).max() < cls.SILENT:
            is_long = len(channels) >= LONGEST * rate
            raise ValueError(f"it is silent for {LONGEST} s" if is_long else "it is silent")
        return mel.features(channels, rate)

    @staticmethod
    def scalings(x: np.ndarray, y: np.ndarray) -> list[tuple[float, float]]:
        """Return the mean and the spread of each column, for these training rows."""
        return fit_scalings(x, y)

    def _header(self, file: int) -> Header:
        """Read a header, and stop at the first that makes the rows too long."""
        header = files.read_header(self._paths[file])
        self._check_hours(len(self._paths), self._seconds or min(LONGEST, header.seconds))
        return header

    def _samples(self, file: int) -> np.ndarray:
        return files.read_samples(self._paths[file], self.headers[file])

    def _check_room(self, mel: LogMel) -> None:
        _, frames = self.suited(self.headers)
        check_room(len(self.headers), mel, frames, FEWER if self._to_train else IN_PARTS)

    def _check_hours(self, count: int, seconds: float) -> None:
        """Refuse to train on so many rows of this length if they are above the limit."""
        if self._to_train and count * seconds > MAX_HOURS * 3600:
            raise UserError(
                f"{count:,} recordings, each padded to {seconds:.1f} s, are above the limit of "
                f"{MAX_HOURS} hours. {FEWER}"
            )

    def _read(self, mel: LogMel, file: int) -> _Recording:
        samples = self._samples(file)
        features = self.features(mel, samples, self.headers[file].rate)
        with self._paths[file].open("rb") as opened:
            file_hash = np.frombuffer(hashlib.file_digest(opened, "sha256").digest(), np.uint8)
        kept = mel.cut(features, mel.frames_in(self._seconds or LONGEST))
        differ = bool((samples != samples[:, :1]).any())
        return _Recording(kept, len(features), differ, file_hash, digest(samples.tobytes()))

    def _each(self, read: Callable[[int], T], chosen: Sequence[int], title: str) -> dict[int, T]:
        """Return `read` of each file. Refuse any that fail, or else skip them."""
        results = {}
        with counting(title, len(chosen)) as on_rows:
            for done, file in enumerate(chosen, 1):
                try:
                    results[file] = read(file)
                except UserError:
                    raise
                except (OSError, ValueError, self._library.SoundFileError) as error:
                    self._faults[file] = _fault(self._paths[file], error)
                on_rows(done)
        if self._faults and not (self._skip_corrupt and results):
            raise UserError(
                f"Cannot use {self._listed_faults()} Mend or remove such files"
                + (", or pass --skip-corrupt." if results else ".")
            )
        return results

    def _listed_faults(self) -> str:
        named = [f"{self._paths[file]} ({fault})" for file, fault in sorted(self._faults.items())]
        return f"{counted(len(named), 'recording')}: {abbreviate_list(named, 10)}."


def decode_for_training(
    paths: Sequence[Path], options: DataOptions, reader: type[Recordings] = Recordings
) -> DecodedFiles:
    """Decode a data set's recordings. Each run takes the rate and the length from its own."""
    recordings = reader(paths, options.skip_corrupt, options.sample_rate, options.seconds)
    of_all = recordings.suited(recordings.headers)
    decoded = recordings.decoded(of_all[0])
    kept = np.array(list(decoded))

    def relearn(rows: np.ndarray) -> dict[str, Any]:
        own = recordings.suited(kept[rows])
        return {} if own == of_all else {"x": recordings.rows(*own), "mel": own[0]}

    def losses(known: np.ndarray, scored: np.ndarray) -> Iterator[str]:
        own = recordings.suited(kept[known])
        return iter(()) if own == of_all else recordings.losses(*own, kept[scored])

    *_, file_hashes, digests = zip(*decoded.values(), strict=True)
    make_data = partial(
        AudioData,
        x=recordings.rows(*of_all),
        mel=of_all[0],
        digests=np.array(digests, np.uint64),
        relearn=relearn,
        losses=losses,
    )
    notes = (*recordings.notes(*of_all), *recordings.advice(of_all[0]))
    return DecodedFiles(kept, np.stack(file_hashes), notes, make_data)


def check_room(count: int, mel: LogMel, frames: int, remedy: str) -> None:
    """Refuse so many rows of this length if they cannot fit in memory."""
    needed = 4 * count * frames * len(mel.columns)
    require_room(needed, f"Reading {count:,} recordings of {frames * HOP:.1f} s", remedy)


def _fault(path: Path, error: Exception) -> str:
    """Return why a file could not be read, in a few words."""
    if isinstance(error, OSError):
        return str(error.strerror).lower()
    if isinstance(error, ValueError):
        return str(error)
    if not path.stat().st_size:
        return "it is empty"
    return "it is corrupt, or in a format that cannot be read"
