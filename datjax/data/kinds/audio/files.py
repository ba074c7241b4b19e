"""One sound file: what its header says, its samples, and what is wrong with it.

libsndfile reads what it can of a file that is cut, joined or of unknown length, and raises no
error. So each of those is looked for here.
"""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from datjax.data.kinds.audio.mel import LONGEST
from datjax.errors import optional

RATES = 1000, 384_000
MAX_SAMPLES = 2**27  # of all channels, which take 512 MB
BLOCK = 2**16  # samples of each channel that are read at once
WHOLE = 0.95  # the least share of its declared length that a file must have
OPEN_ENDED = 0x7F000000  # a larger size is what a program declares when it writes to a pipe
UNKNOWN = 2**63 - 1  # the length that libsndfile gives where a header has none
SIZES = re.compile(r"(?im)^ *(?:data|ssnd|riff)(?: size)? +: (\d+) \(should be (\d+)\)")
MP3_BYTES = 45_000 * LONGEST  # more than the highest bit rate needs
OGG_FIRST, OGG_LAST = 2, 4  # flags of a stream's pages
CUT = "it is cut short"
GOES_ON = "it holds more sound than its header says, as joined files do: convert it anew"


class Header(NamedTuple):
    """What is known of a recording before its features are computed."""

    rate: int
    seconds: float
    channels: int
    may_be_cut: bool = False


def check_extent(samples: int, rate: int, channels: int) -> None:
    """Raise ValueError if a recording is empty, or past a limit."""
    if not samples:
        raise ValueError("it is empty")
    if not RATES[0] <= rate <= RATES[1]:
        raise ValueError(f"its rate, {rate} Hz, is not from {RATES[0]:,} to {RATES[1]:,}")
    if min(samples, LONGEST * rate) * channels > MAX_SAMPLES:
        raise ValueError(f"its {channels} channels hold more than {MAX_SAMPLES:,} samples")


def read_header(path: Path) -> Header:
    """Return a file's header. If that gives no length, the file is decoded to find it."""
    with path.open("rb") as file:
        has_end = _ogg_has_end(file)
        stream, lead = _with_generous_length(file)
        with _opened(stream) as sound:
            samples, rate = sound.frames, sound.samplerate
            check_declared(sound)
            if lead or samples == UNKNOWN:
                samples = sum(map(len, _blocks(sound, LONGEST * rate + lead))) - lead
                if samples == LONGEST * rate:  # the rest is judged by its bytes
                    samples = max(samples, samples * path.stat().st_size // stream.tell())
            check_extent(samples, rate, sound.channels)
            return Header(rate, samples / rate, sound.channels, may_be_cut=not has_end)


def read_samples(path: Path, header: Header) -> np.ndarray:
    """Return a file's first `LONGEST` seconds, as float32 `[time, channel]`."""
    with path.open("rb") as file:
        stream, lead = _with_generous_length(file)
        with _opened(stream) as sound:
            blocks = _blocks(sound, LONGEST * header.rate + lead)
            samples = np.vstack([np.empty((0, header.channels), np.float32), *blocks])[lead:]
            end = _declared_end(file, sound.format) if stream is file else None
        if len(samples) < WHOLE * min(LONGEST, header.seconds) * header.rate:
            raise ValueError(CUT)
        if end and header.seconds < LONGEST and _goes_on(file, end):
            raise ValueError(GOES_ON)
    return samples


def check_declared(sound: Any) -> None:
    """Raise ValueError if an open file is shorter than it promises, as libsndfile's log says."""
    sizes = SIZES.findall(sound.extra_info)
    is_short = any(int(actual) / WHOLE < int(promised) < OPEN_ENDED for promised, actual in sizes)
    if is_short or (sound.format == "OGG" and not sound.frames):
        raise ValueError(CUT)


def declares_length(mp3: BinaryIO) -> bool:
    """Return whether an MP3's first frame gives its length."""
    mp3.seek(_after_tags(mp3, 0))
    return bool(re.search(b"Xing|Info", mp3.read(64)))


@contextmanager
def _opened(stream: BinaryIO) -> Iterator[Any]:
    """Open a sound to be read straight through."""
    stream.seek(0)
    with optional("soundfile", "audio").SoundFile(stream) as sound:
        # Otherwise soundfile seeks after each read, which fails at the end of an unknown length.
        sound.seekable = lambda: False
        yield sound


def _blocks(sound: Any, most: int) -> Iterator[np.ndarray]:
    """Yield up to `most` samples in blocks, so that a false length takes no memory."""
    while len(block := sound.read(min(most, BLOCK), "float32", always_2d=True)):
        most -= len(block)
        yield block


def _with_generous_length(file: BinaryIO) -> tuple[BinaryIO, int]:
    """Return a stream that can be read to its end, and how many samples were put in front.

    Where an MP3 gives no length, libsndfile takes all frames to be as large as the first, and stops
    at the length that follows from that. So a silent frame of the lowest bit rate goes first.
    """
    file.seek(start := _after_tags(file, 0))
    sync, kind, rates, mode = file.read(4).ljust(4)
    is_layer_3, version, rate = (sync, kind & 0xE6) == (0xFF, 0xE2), kind >> 3 & 3, rates >> 2 & 3
    if not is_layer_3 or version == 1 or rate == 3 or declares_length(file):
        return file, 0
    hertz = (44_100, 48_000, 32_000)[rate] // {3: 1, 2: 2, 0: 4}[version]
    samples, bits_a_second = (1152, 32_000) if version == 3 else (576, 8000)
    head = bytes([sync, kind | 1, 0x10 | rate << 2, mode])  # no checksum, and bit rate number 1
    file.seek(start)
    silent = head.ljust(samples * bits_a_second // 8 // hertz, b"\0")
    return io.BytesIO(silent + file.read(MP3_BYTES)), samples


def _after_tags(file: BinaryIO, place: int) -> int:
    """Return the first place from `place` on that is outside any ID3 tag."""
    while True:
        file.seek(place)
        if not (tag := file.read(10)).startswith(b"ID3"):
            return place
        place += 10 + sum(byte << 7 * digit for digit, byte in enumerate(tag[:5:-1]))


def _declared_end(file: BinaryIO, format: str) -> int | None:
    """Return the place where an MP3 or a WAV that has just been read says that it ends."""
    if format == "MP3":
        return file.tell()
    file.seek(0)
    name, size = file.read(4), int.from_bytes(file.read(4), "little")
    return 8 + size if name == b"RIFF" and size > 36 else None  # a smaller size was never filled in


def _goes_on(file: BinaryIO, end: int) -> bool:
    """Return whether a good part of a file lies after `end`, and is neither a tag nor zeros."""
    file.seek(end := _after_tags(file, end))
    following, size = file.read(4096), file.seek(0, io.SEEK_END)
    is_tag = re.search(b"APETAGEX|LYRICSBEGIN|^(LIST|id3 )", following[:256])
    return end < WHOLE * size - 128 and any(following) and not is_tag  # ID3v1 has 128 bytes


def _ogg_has_end(file: BinaryIO) -> bool:
    """Return False for an Ogg file with whole pages and no last one. Raise if it is cut or joined.

    Some recorders never mark the last page, so that alone is no fault.
    """
    size, place, has_ended = file.seek(0, io.SEEK_END), file.seek(0), False
    while (page := file.read(27)).startswith(b"OggS"):
        parts = page[26] if len(page) == 27 else 0
        place = file.seek(place + 27 + parts + sum(file.read(parts)))
        if place > size:
            raise ValueError(CUT)
        if has_ended and page[5] & OGG_FIRST:
            raise ValueError(GOES_ON)
        has_ended = bool(page[5] & OGG_LAST)
    return has_ended or not place
