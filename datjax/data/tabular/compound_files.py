"""The container of an .xls file, in which each stream is a chain of sectors."""

import struct
from collections.abc import Collection
from pathlib import Path

import numpy as np

SIGNATURE = bytes.fromhex("d0cf11e0a1b11ae1")
ENTRY = struct.Struct("<64s52xiI4x")  # of the directory: a name, a first sector and a size
SMALL_SECTOR, SMALL_STREAM = 64, 4096  # bytes; small streams lie within the root's stream


def read_stream(path: Path, names: Collection[str]) -> bytes:
    """Return the first stream with one of `names`, or nothing for any other kind of file."""
    with path.open("rb") as file:
        if file.read(len(SIGNATURE)) != SIGNATURE:
            return b""
    content = path.read_bytes()
    shift, directory, small_table, more = struct.unpack_from("<30xH16xi8xi4xi", content)
    size, sectors = 2**shift, content[2**shift :]

    def numbers(part: bytes) -> list[int]:
        return np.frombuffer(part, "<i4").tolist()

    def sector(number: int) -> bytes:
        return sectors[number * size : (number + 1) * size]

    # The header lists the first sectors of the table of links, and a chain lists any others.
    listed = numbers(content[76:512])
    while more >= 0 and len(listed) * size < len(sectors):
        *others, more = numbers(sector(more))
        listed += others
    links = numbers(b"".join(sector(number) for number in listed if number >= 0))
    entries = list(ENTRY.iter_unpack(_chain(sectors, size, links, directory)))
    for name, first, length in entries:
        if name.decode("utf-16-le", "replace").partition("\0")[0] not in names:
            continue
        if length >= SMALL_STREAM:
            return _chain(sectors, size, links, first)[:length]
        root, small_links = (_chain(sectors, size, links, i) for i in (entries[0][1], small_table))
        return _chain(root, SMALL_SECTOR, numbers(small_links), first)[:length]
    return b""


def _chain(sectors: bytes, size: int, links: list[int], number: int) -> bytes:
    """Join the sectors that follow each other from this `number`. A damaged chain may loop."""
    parts: list[bytes] = []
    while number >= 0 and len(parts) < len(links):
        parts.append(sectors[number * size : (number + 1) * size])
        number = links[number]
    return b"".join(parts)
