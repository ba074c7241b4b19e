"""Files: paths as users type them, locks, writes that are never half done, and checksums.

A file carries its own checksum, whether it is JSON, safetensors or MessagePack. Its first entry is
written as `BLANK`, whose zeros then give way to the CRC-32 of the whole file.
"""

import errno
import os
import re
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from datjax.errors import UserError
from datjax.support.stopping import on_stop


def user_path(text: str | os.PathLike[str]) -> Path:
    """Return a path as a user typed it, with `~` expanded. Refuse one that no file could have."""
    try:
        path = Path(text).expanduser()
        path.resolve()  # fails on a loop of links, and the next on too long a name
        path.exists()
    except TypeError:
        raise UserError(f"A path is a str or a Path, not {type(text).__name__}.") from None
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{str(text)[:200]!r} is no usable path: {str(error)[:60].rstrip('.')}."
        ) from None
    return path


def check_writable(file: Path) -> None:
    """Refuse a file that cannot be written, before any work. Its folder need not exist yet."""
    nearest = next(folder for folder in file.absolute().parents if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write {file}: {nearest}: {error.strerror}.") from None
    if file.exists() and not os.access(file, os.W_OK):
        raise UserError(f"Cannot write {file}: it is read-only.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file name. What is written there becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{checksum(os.fsencode(path.name))}-{uuid.uuid4().hex}.partial")
    try:
        with on_stop(temporary.unlink):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, name: str | None = None) -> None:
    """Delete what killed writers left of one file, or of all below `folder`. Hold their lock."""
    pattern = f".{checksum(os.fsencode(name))}-*.partial" if name else "**/.*.partial"
    for leftover in list(folder.glob(pattern)):
        leftover.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write a file whole, or not at all."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


class NoLocks(UserError):
    """The file system has no `flock`."""


class Lock(filelock.FileLock):
    """A lock that the system releases when its process dies. A marker file would stay for ever."""

    def __init__(self, lock_file: Path) -> None:
        super().__init__(lock_file, fallback_to_soft=False)

    def acquire(self, *args: Any, **kwargs: Any) -> filelock.AcquireReturnProxy:
        try:
            return super().acquire(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise NoLocks(
                f"The disk of {Path(self.lock_file).parent} cannot lock files ({error.strerror}), "
                "which datjax needs to keep its processes apart. Choose a folder on another disk "
                "(--out, --cache-dir, --data-dir), or have this one mounted with flock."
            ) from None


BLANK = {"checksum": "crc32:00000000"}
HEAD = 80  # bytes, which end before any text of a user's
_DIGITS = re.compile(rb"crc32:([0-9a-f]{8})")


def checksum(*parts: bytes | memoryview) -> str:
    """Return the CRC-32 of the joined `parts`, in eight hexadecimal digits."""
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return f"{total:08x}"


def write_checked(path: Path, content: bytes) -> None:
    """Write `content`, whose first entry is `BLANK`, with its checksum in place of the zeros."""
    blank = _DIGITS.search(content[:HEAD])
    assert blank
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(content)
        file.seek(blank.start(1))
        file.write(checksum(content).encode())


def is_altered(content: bytes) -> bool:
    """Return whether the checksum fails. A file without any trace of one counts as whole."""
    head = content[:HEAD]
    if not (digits := _DIGITS.search(head)):
        return b"checksum" in head or b"crc32" in head
    rest = memoryview(content)[digits.end(1) :]
    return checksum(head[: digits.start(1)], b"0" * 8, rest) != digits[1].decode()
