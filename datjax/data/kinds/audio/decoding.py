"""A list of sound files, as log-mel features of one length."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from datjax.data.copies import digest
from datjax.data.domains import DecodedFiles, DomainData
from datjax.data.kinds.audio import mel
from datjax.data.options import DataOptions
from datjax.errors import UserError, optional
from datjax.support.messages import abbreviate_list, counted
from datjax.support.progress import counting

NARROW, WIDE = 8000, 16_000  # the rates to which files are resampled
RATES = 1000, 384_000  # of a file
LONGEST = 30  # seconds of a row
READ = 60  # seconds of a file, in which its quiet start must end
COVERED = 0.95  # the share of the recordings that by default are whole
MAX_NUMBERS = 2**29  # of all rows, which take 2 GB
SILENT = 1e-4  # of full scale: three steps of 16 bits
WHOLE = 0.95  # the least share of its declared length that a file must have
OPEN_ENDED = 0x7F000000  # a larger size is what a program declares when it writes to a pipe
SIZES = re.compile(r"(?im)^ *(?:data|ssnd|riff)(?: size)? +: (\d+) \(should be (\d+)\)")
CUT = "it is cut short"

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class AudioData(DomainData):
    """Data whose rows are the log-mel features of recordings, resampled to `rate`."""

    rate: int = WIDE


class Recordings:
    """Sound files whose headers have been read. Their features are computed once for each rate."""

    def __init__(self, paths: Sequence[Path], skip_corrupt: bool, most_frames: int | None) -> None:
        self._sound, self._paths = optional("soundfile", "audio"), paths
        self._skip_corrupt, self._most_frames = skip_corrupt, most_frames
        self._faults: dict[int, str] = {}
        self._headers = self._each(partial(_header, self._sound), range(len(paths)), "Reading")
        self._by_rate: dict[int, dict[int, _Recording]] = {}

    def suited_rate(self, files: Iterable[int] | None = None) -> int:
        """Return the rate of the narrowest file, whose empty bands could tell domains apart."""
        chosen = self._headers if files is None else files
        return WIDE if min(self._headers[file][0] for file in chosen) >= WIDE else NARROW

    def suited_frames(self, rate: int, files: Iterable[int] | None = None) -> int:
        """Return the length that was asked for, or else one that leaves most files whole."""
        if self._most_frames:
            return self._most_frames
        decoded = self.decoded(rate)
        seconds = [self._headers[file][1] for file in (self._headers if files is None else files)]
        counts = [len(decoded[file].features) for file in (decoded if files is None else files)]
        untrimmed = mel.frames_in(min(LONGEST, np.quantile(seconds, COVERED)))
        return min(untrimmed, int(np.quantile(counts, COVERED, method="higher")))

    def decoded(self, rate: int) -> dict[int, "_Recording"]:
        """Return each readable file's features at this rate, by its place among the paths."""
        if rate not in self._by_rate:
            most = self._most_frames or mel.frames_in(LONGEST)
            lengths = [min(most, mel.frames_in(seconds)) for _, seconds in self._headers.values()]
            _check_size(len(lengths), self._most_frames or sum(lengths) // len(lengths))
            read = partial(_read, self._sound, rate=rate, most=most)
            self._by_rate[rate] = self._each(read, list(self._headers), "Decoding")
        return self._by_rate[rate]

    def rows(self, rate: int, frames: int) -> np.ndarray:
        """Return the readable files as float32 `[row, time, band]`, cut or padded to one length."""
        decoded = self.decoded(rate).values()
        _check_size(len(decoded), frames)
        return np.stack([mel.cut_or_pad(recording.features, frames) for recording in decoded])

    def notes(self, rate: int, frames: int) -> Iterator[str]:
        """Say what is lost at this rate and length."""
        if self._faults:
            yield f"Skipped {_list_faults(self._paths, self._faults)}"
        if cut := sum(
            len(recording.features) > frames for recording in self.decoded(rate).values()
        ):
            yield f"Cut {counted(cut, 'recording')} to the first {frames * mel.HOP:.2f} s."
        if narrow := sum(own_rate < rate for own_rate, _ in self._headers.values()):
            yield f"The high bands are empty in {counted(narrow, 'recording')} below {rate} Hz."

    def _each(self, read: Callable[[Path], T], files: Sequence[int], title: str) -> dict[int, T]:
        """Return `read` of each file, by its number. Refuse any that fail, or else skip them."""
        results = {}
        with counting(title, len(files)) as on_rows:
            for done, file in enumerate(files, 1):
                try:
                    results[file] = read(self._paths[file])
                except (OSError, ValueError, self._sound.SoundFileError) as error:
                    self._faults[file] = _fault(self._paths[file], error)
                on_rows(done)
        if self._faults and not (self._skip_corrupt and results):
            raise UserError(
                f"Cannot use {_list_faults(self._paths, self._faults)} Mend or remove such files"
                + (", or pass --skip-corrupt." if results else ".")
            )
        return results


class _Recording(NamedTuple):
    """One decoded file."""

    features: np.ndarray  # [time, band], with one frame too many if it goes on
    file_hash: np.ndarray  # uint8 [32]
    digest: int  # of its samples, however they were saved


def decode_for_training(paths: Sequence[Path], options: DataOptions) -> DecodedFiles:
    """Decode a data set's recordings. Each run takes the rate and the length from its own."""
    most_frames = mel.frames_in(options.seconds) if options.seconds else None
    recordings = Recordings(paths, options.skip_corrupt, most_frames)
    rate = recordings.suited_rate()
    frames, decoded = recordings.suited_frames(rate), recordings.decoded(rate)
    kept = np.array(list(decoded))

    def relearn(rows: np.ndarray) -> dict[str, Any]:
        own_rate = recordings.suited_rate(kept[rows])
        own_frames = recordings.suited_frames(own_rate, kept[rows])
        if (own_rate, own_frames) == (rate, frames):
            return {}
        return {"x": recordings.rows(own_rate, own_frames), "rate": own_rate}

    _, file_hashes, digests = zip(*decoded.values(), strict=True)
    make_data = partial(
        AudioData,
        x=recordings.rows(rate, frames),
        rate=rate,
        digests=np.array(digests, np.uint64),
        relearn=relearn,
    )
    notes = tuple(recordings.notes(rate, frames))
    return DecodedFiles(kept, np.stack(file_hashes), notes, make_data)


def _check_size(count: int, frames: int) -> None:
    if count * frames * mel.BANDS > MAX_NUMBERS:
        raise UserError(
            f"{count:,} recordings of {frames * mel.HOP:.1f} s are above the limit of "
            f"{MAX_NUMBERS // mel.BANDS * mel.HOP / 3600:.0f} hours. Use fewer, or fewer seconds."
        )


def features_of(samples: np.ndarray, source_rate: int, rate: int) -> np.ndarray:
    """Return the log-mel features of a recording, or raise ValueError with its fault.

    `samples` are `[time]` or `[time, channel]`, from −1 to 1.
    """
    if samples.ndim not in (1, 2) or samples[:1].size > len(samples) > 0:
        raise ValueError(f"its samples have the shape {samples.shape}, and not [time, channel]")
    _check_length_and_rate(len(samples), source_rate)
    channels = samples[: READ * source_rate].reshape(min(len(samples), READ * source_rate), -1)
    if not np.isfinite(channels).all():
        raise ValueError("it has samples that are no numbers")
    spans, mixed = np.ptp(channels, axis=0), channels.mean(axis=1)
    if spans.max() < SILENT:
        is_long = len(samples) >= READ * source_rate
        raise ValueError(f"it is silent for {READ} s" if is_long else "it is silent")
    # A channel that was wired the wrong way round cancels the other.
    mono = mixed if np.ptp(mixed) > spans.max() / (4 * len(spans)) else channels[:, spans.argmax()]
    return mel.log_mel(mono, source_rate, rate)


def _check_length_and_rate(samples: int, rate: int) -> None:
    if not samples:
        raise ValueError("it is empty")
    if not RATES[0] <= rate <= RATES[1]:
        raise ValueError(f"its rate, {rate} Hz, is not from {RATES[0]:,} to {RATES[1]:,}")


def _is_cut(log: str) -> bool:
    """Return whether a file is shorter than its header promises.

    libsndfile reads what there is of such a file, and says so only in its log.
    """
    sizes = SIZES.findall(log)
    return any(int(actual) / WHOLE < int(promised) < OPEN_ENDED for promised, actual in sizes)


def _declares_length(mp3: BinaryIO) -> bool:
    """Return whether an MP3's first frame gives its length, which is otherwise only a guess."""
    mp3.seek(0)
    tag = mp3.read(10)
    # An ID3 tag may come first. Its size is in four bytes of seven bits.
    size = sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    mp3.seek(10 + size if tag.startswith(b"ID3") else 0)
    return bool(re.search(b"Xing|Info", mp3.read(64)))


def _header(sound: Any, path: Path) -> tuple[int, float]:
    """Return a file's rate, and its duration in seconds."""
    with path.open("rb") as file, sound.SoundFile(file) as opened:
        if _is_cut(opened.extra_info) or (opened.format == "OGG" and not opened.frames):
            raise ValueError(CUT)
        _check_length_and_rate(opened.frames, opened.samplerate)
        return opened.samplerate, opened.frames / opened.samplerate


def _read(sound: Any, path: Path, rate: int, most: int) -> _Recording:
    """Decode one file, and keep at most one frame more than `most`."""
    with path.open("rb") as file:
        with sound.SoundFile(file) as opened:
            source_rate, promised = opened.samplerate, min(opened.frames, READ * opened.samplerate)
            samples = opened.read(promised, "float32")
        if len(samples) < WHOLE * promised and _declares_length(file):
            raise ValueError(CUT)
        file.seek(0)
        file_hash = np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
    features = features_of(samples, source_rate, rate)[: most + 1].copy()
    return _Recording(features, file_hash, digest(samples.tobytes()))


def _fault(path: Path, error: Exception) -> str:
    """Return why a file could not be read, in a few words."""
    if isinstance(error, OSError):
        return str(error.strerror).lower()
    if isinstance(error, ValueError):
        return str(error)
    if not path.stat().st_size:
        return "it is empty"
    return "it is corrupt, or in a format that cannot be read"


def _list_faults(paths: Sequence[Path], faults: dict[int, str]) -> str:
    named = [f"{paths[index]} ({fault})" for index, fault in sorted(faults.items())]
    return f"{counted(len(faults), 'recording')}: {abbreviate_list(named, 10)}."
