"""Stored files: the version of their format, locks, and writes that are never half done."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from datjax import __version__
from datjax.errors import UserError

FORMAT = 2  # of studies, with their checkpoints, and of saved models


def check_format(found: object, what: object) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise UserError(
            f"{what} has format {found}, and datjax {__version__} reads up to format {FORMAT}. "
            "Upgrade datjax."
        )


def user_path(text: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` expanded. One that no file could have is refused."""
    try:
        path = Path(text).expanduser()
        path.resolve()  # fails on a loop of links, and the next on too long a name
        path.exists()
    except (OSError, RuntimeError, ValueError) as error:
        raise UserError(
            f"{str(text)[:200]!r} is no usable path: {str(error)[:60].rstrip('.')}."
        ) from None
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary file name. What is written there becomes `path` if the block succeeds."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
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
