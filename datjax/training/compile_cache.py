"""Compiled programs on disk, shared by the workers of a study and kept for the next one."""

import contextlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import jax

from datjax.data.options import default_cache_dir
from datjax.support.files import Lock, NoLocks, replacing

LIMIT = 2 * 2**30  # bytes
LOCKS = 256  # keys share this many files, since a lock's file cannot safely be deleted


def keep_compilations(cache_dir: Path | None, scratch: Path | None = None) -> None:
    """Turn on JAX's persistent cache for this process, unless the user has placed it already.

    With `scratch`, the cache is only read, and new programs go to that folder.
    """
    # JAX lets process 0 write XLA's autotuning results beside the cache, and every worker is a
    # process 0. A compilation can fail on reading what another is writing.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = (cache_dir or default_cache_dir()) / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(scratch or folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        if not _install_store(fallback=folder):
            # JAX's own store has no limit on its size, so it is given only the slow programs.
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 1)


def _install_store(fallback: Path) -> bool:
    """Make JAX use `Store`, and return whether this version of JAX lets us.

    JAX has no setting for the store. Its own never replaces a damaged entry, and with a size
    limit it reads the whole folder at each write, under a lock that readers wait for.
    """
    try:
        from jax._src import compilation_cache
    except ImportError:
        return False
    if not hasattr(compilation_cache, "get_file_cache"):
        return False
    compilation_cache.get_file_cache = lambda path: (Store(Path(path), fallback), path)  # type: ignore[assignment,return-value]
    return True


@contextlib.contextmanager
def compiling(key: str) -> Iterator[None]:
    """Let one process at a time compile for a key, so the others find its program in the cache.

    The key must be the same text in every process. Do not nest these: two keys may share a lock.
    """
    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    with contextlib.ExitStack() as held:
        if folder and "://" not in folder:
            lock = Lock(Path(folder, "locks", str(zlib.crc32(key.encode()) % LOCKS)))
            with contextlib.suppress(OSError, NoLocks):  # at worst, a program is compiled twice
                held.enter_context(lock.acquire(poll_interval=0.01))
        yield


class Store:
    """Keep JAX's compiled programs in a folder, through JAX's `CacheInterface`.

    An entry that is damaged, or cannot be written, is only a miss.
    """

    def __init__(self, folder: Path, *others: Path) -> None:
        """Keep entries in `folder`, and look for them in the `others` too."""
        self._path = folder  # JAX reads this name
        self._folders = list(dict.fromkeys([folder, *others]))
        self._until_trim = 0  # bytes

    def get(self, key: str) -> bytes | None:
        return next(filter(None, (_read(folder / key) for folder in self._folders)), None)

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            self._path.mkdir(parents=True, exist_ok=True)
            with replacing(self._path / key) as temporary:
                temporary.write_bytes(_checksum(value) + value)
            self._until_trim -= len(value)
            if self._until_trim < 0:
                self._until_trim = LIMIT // 100
                _trim(self._path, LIMIT - self._until_trim)


def _read(path: Path) -> bytes | None:
    """Return an entry's program if it is whole, and mark the entry as used."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    checksum, program = entry[:4], entry[4:]
    return program if program and checksum == _checksum(program) else None


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _trim(folder: Path, room: int) -> None:
    """Keep the files that were used last. Locks are empty, and all stay."""
    files = []
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):  # another process is trimming too
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, str(path)))
    for _, size, name in sorted(files, reverse=True):
        room -= size
        if room < 0 < size:
            Path(name).unlink(missing_ok=True)
