"""A study as one .tar.xz, read in memory. A path leads into it as if it were the study's folder.

Runs repeat each other, and a zip, which compresses each file alone, would be several times larger.
"""

import functools
import lzma
import os
import shlex
import tarfile
from pathlib import Path, PurePosixPath

from datjax.errors import UserError

SUFFIX = ".tar.xz"
MARK = "study.json"  # lies in the study's own folder, which may be anywhere in the archive
RUN_FILES = ("results.jsonl", "done", "stopped.json")
LIMIT = 2 * 2**30  # bytes that are read into memory


def is_archive(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and path.is_file()


def exists(path: Path) -> bool:
    """Return whether `path` exists, on disk or in the archive that it leads into."""
    files, name = _locate(path)
    return path.exists() if files is None else name in files


def read_bytes(path: Path) -> bytes:
    """Read a file from disk, or from the archive that `path` leads into."""
    files, name = _locate(path)
    if files is None:
        return path.read_bytes()
    if name not in files:
        raise FileNotFoundError(path)
    return files[name]


def check_unpacked(study: Path, needed: str) -> None:
    """Refuse an archive, since what is `needed` lies only in a study's folder."""
    if is_archive(study):
        raise UserError(
            f"{study} is an archive, of which only the records are read. For {needed}, give the "
            f"study's folder. To unpack it: tar -xf {shlex.quote(str(study))}"
        )


def _locate(path: Path) -> tuple[dict[str, bytes] | None, str]:
    """Return the content of the archive that `path` leads into, if any, and its name in there."""
    outside, separator, name = str(path).rpartition(SUFFIX + os.sep)
    archive = Path(outside + SUFFIX)
    if not separator or not archive.is_file():
        return None, ""
    facts = archive.stat()
    version = facts.st_ino, facts.st_size, facts.st_mtime_ns
    return _content(archive, version), name.replace(os.sep, "/")


@functools.lru_cache(maxsize=1)
def _content(archive: Path, version: object) -> dict[str, bytes]:
    """Return an archive's files by their names within the study, and each run's folder as b"".

    `version` only serves as the cache's key.
    """
    try:
        files = _read(archive)
    except (tarfile.TarError, lzma.LZMAError, EOFError) as error:
        raise UserError(
            f"{archive} is damaged, or is no {SUFFIX} ({error}). Restore it from a copy."
        ) from None
    studies = [name.parent for name in files if name.name == MARK]
    if len(studies) != 1:
        raise UserError(
            f"{archive} must hold one study, and has {len(studies)} files called {MARK}. "
            "Pack one study's folder, or unpack this archive."
        )
    content = {MARK: files[studies[0] / MARK]}
    for name, file in files.items():
        if name.parent.parent == studies[0]:
            content |= {name.parent.name: b"", f"{name.parent.name}/{name.name}": file}
    return content


def _read(archive: Path) -> dict[PurePosixPath, bytes]:
    """Read the study's files into memory. No link is followed, so a member's name does no harm."""
    files = {}
    with _Limited(archive) as stream, tarfile.TarFile(fileobj=stream) as tar:
        for member in tar:
            if (name := PurePosixPath(member.name)).name in (MARK, *RUN_FILES):
                plain = member.isfile() and not member.issparse()
                if not plain or not (file := tar.extractfile(member)):
                    raise UserError(f"In {archive}, {member.name!r} is no plain file. Unpack it.")
                files[name] = file.read()
        stream.seek(0, os.SEEK_END)  # the checksum comes last
    return files


class _Limited(lzma.LZMAFile):
    """A stream that stops at `LIMIT`, since a small archive can declare a file of any size."""

    def __init__(self, archive: Path) -> None:
        super().__init__(archive)
        self.archive, self.room = archive, LIMIT

    def read(self, size: int | None = -1) -> bytes:
        self.room -= LIMIT + 1 if size is None or size < 0 else size
        if self.room < 0:
            raise UserError(f"{self.archive} has over {LIMIT >> 30} GiB of records. Unpack it.")
        return super().read(size)
