"""A list of sound files, as log-mel features of one length."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from datjax.data.audio import mel
from datjax.data.domains import DomainData
from datjax.errors import UserError, optional
from datjax.phrases import counted, some
from datjax.progress import counting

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
    rate: int = WIDE


class Decoded(NamedTuple):
    x: np.ndarray  # float32 [row, time, band]
    kept: np.ndarray  # [row], an index into the paths
    digests: np.ndarray  # uint8 [row, 32]: SHA-256 of the file
    rate: int
    notes: tuple[str, ...]


def decode(
    paths: Sequence[Path], skip_corrupt: bool, frames: int | None, rate: int | None = None
) -> Decoded:
    """Without a model's `frames` and `rate`, the files decide them.

    All get the bandwidth of the narrowest, which would otherwise tell the domains apart.
    """
    sound, faults = optional("soundfile", "audio"), dict[int, str]()

    def each(read: Callable[[Path], T], indices: Sequence[int], title: str) -> dict[int, T]:
        found = {}
        with counting(title, len(indices)) as on_rows:
            for done, index in enumerate(indices, 1):
                try:
                    found[index] = read(paths[index])
                except (OSError, ValueError, sound.SoundFileError) as error:
                    faults[index] = _fault(paths[index], error)
                on_rows(done)
        if faults and not (skip_corrupt and found):
            raise UserError(
                f"Cannot use {_listed(paths, faults)} Mend or remove such files"
                + (", or pass --skip-corrupt." if found else ".")
            )
        return found

    headers = each(lambda path: _header(sound, path), range(len(paths)), "Reading")
    rates, seconds = np.array(list(headers.values())).T
    rate = rate or (WIDE if rates.min() >= WIDE else NARROW)
    most = frames or mel.frames_in(min(LONGEST, np.quantile(seconds, COVERED)))
    if len(headers) * most * mel.BANDS > MAX_NUMBERS:
        raise UserError(
            f"{len(headers):,} recordings of {most * mel.HOP:.1f} s are above the limit of "
            f"{MAX_NUMBERS // mel.BANDS * mel.HOP / 3600:.0f} hours. Use fewer, or fewer seconds."
        )
    found = each(lambda path: _read(sound, path, rate, most), list(headers), "Decoding")
    features, digests = zip(*found.values(), strict=True)
    counts = np.array(list(map(len, features)))
    frames = frames or min(most, int(np.quantile(counts, COVERED, method="higher")))

    notes = [f"Skipped {_listed(paths, faults)}"] if faults else []
    if cut := int((counts > frames).sum()):
        notes.append(f"Cut {counted(cut, 'recording')} to the first {frames * mel.HOP:.2f} s.")
    if narrow := int((rates < rate).sum()):
        notes.append(f"The high bands are empty in {counted(narrow, 'recording')} below {rate} Hz.")
    x = np.stack([mel.fitted(one, frames) for one in features])
    return Decoded(x, np.array(list(found)), np.stack(digests), rate, tuple(notes))


def features_of(samples: np.ndarray, given_rate: int, rate: int) -> np.ndarray:
    """`samples` are `[time]` or `[time, channel]`, from −1 to 1. Raises ValueError with a fault."""
    if samples.ndim not in (1, 2) or samples[:1].size > len(samples) > 0:
        raise ValueError(f"its samples have the shape {samples.shape}, and not [time, channel]")
    _check(len(samples), given_rate)
    channels = samples[: READ * given_rate].reshape(min(len(samples), READ * given_rate), -1)
    if not np.isfinite(channels).all():
        raise ValueError("it has samples that are no numbers")
    spans, mixed = np.ptp(channels, axis=0), channels.mean(axis=1)
    if spans.max() < SILENT:
        raise ValueError("it is silent" + f" for {READ} s" * (len(samples) >= READ * given_rate))
    # A channel that was wired the wrong way round cancels the other.
    mono = mixed if np.ptp(mixed) > spans.max() / (4 * len(spans)) else channels[:, spans.argmax()]
    return mel.log_mel(mono, given_rate, rate)


def _check(samples: int, rate: int) -> None:
    if not samples:
        raise ValueError("it is empty")
    if not RATES[0] <= rate <= RATES[1]:
        raise ValueError(f"its rate, {rate} Hz, is not from {RATES[0]:,} to {RATES[1]:,}")


def _is_cut(log: str) -> bool:
    """libsndfile reads what there is of a file, and says only in its log that more was promised."""
    sizes = SIZES.findall(log)
    return any(int(found) / WHOLE < int(promised) < OPEN_ENDED for promised, found in sizes)


def _declares_length(mp3: BinaryIO) -> bool:
    """In its first frame, after any ID3 tag. If not, the length is only a guess."""
    mp3.seek(0)
    tag = mp3.read(10)
    size = sum(byte << 7 * place for place, byte in enumerate(tag[:5:-1]))
    mp3.seek(10 + size if tag.startswith(b"ID3") else 0)
    return bool(re.search(b"Xing|Info", mp3.read(64)))


def _header(sound: Any, path: Path) -> tuple[int, float]:
    """The rate and the duration."""
    with path.open("rb") as file, sound.SoundFile(file) as opened:
        if _is_cut(opened.extra_info) or (opened.format == "OGG" and not opened.frames):
            raise ValueError(CUT)
        _check(opened.frames, opened.samplerate)
        return opened.samplerate, opened.frames / opened.samplerate


def _read(sound: Any, path: Path, rate: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The features, with one frame above `most` if there are more; and the digest."""
    with path.open("rb") as file:
        with sound.SoundFile(file) as opened:
            given_rate, promised = opened.samplerate, min(opened.frames, READ * opened.samplerate)
            samples = opened.read(promised, "float32")
        if len(samples) < WHOLE * promised and _declares_length(file):
            raise ValueError(CUT)
        file.seek(0)
        digest = np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)
    return features_of(samples, given_rate, rate)[: most + 1].copy(), digest


def _fault(path: Path, error: Exception) -> str:
    if isinstance(error, OSError):
        return str(error.strerror).lower()
    if isinstance(error, ValueError):
        return str(error)
    return (
        "it is corrupt, or in a format that cannot be read"
        if path.stat().st_size
        else "it is empty"
    )


def _listed(paths: Sequence[Path], faults: dict[int, str]) -> str:
    named = [f"{paths[index]} ({fault})" for index, fault in sorted(faults.items())]
    return f"{counted(len(faults), 'recording')}: {some(named, 10)}."
