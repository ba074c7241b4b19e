"""A file that carries its own checksum, whether it is JSON, safetensors or MessagePack.

Its first entry is written as `BLANK`, whose zeros then give way to the CRC-32 of the whole file.
"""

import re
import zlib
from pathlib import Path

from datjax.files import replacing

BLANK = {"checksum": "crc32:00000000"}
HEAD = 80  # bytes, which end before any text of a user's
_DIGITS = re.compile(rb"crc32:([0-9a-f]{8})")


def checksum(*parts: bytes | memoryview) -> str:
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return f"{total:08x}"


def write_checked(path: Path, content: bytes) -> None:
    blank = _DIGITS.search(content[:HEAD])
    assert blank
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.seek(blank.start(1))
        file.write(checksum(content).encode())


def is_altered(content: bytes) -> bool:
    """Return whether the checksum fails. A file without any trace of one counts as whole."""
    head = content[:HEAD]
    if not (found := _DIGITS.search(head)):
        return b"checksum" in head or b"crc32" in head
    rest = memoryview(content)[found.end(1) :]
    return checksum(head[: found.start(1)], b"0" * 8, rest) != found[1].decode()
