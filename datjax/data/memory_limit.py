"""Refusing what cannot fit in memory: before it is read, where a file tells its size."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from datjax.errors import UserError

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
REMEDY = "Tables and arrays are held whole. Keep fewer rows or columns, or allow more memory."


def available_bytes() -> int:
    """Return the bytes that this process could still take, under its own or a container's limit."""
    import psutil

    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        limits.append(int(CONTAINER_LIMIT.read_text()))
    used = psutil.Process().memory_info()
    left = [limit - used.rss for limit in limits]
    if sys.platform == "linux":
        import resource

        for kind, taken in [(resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)]:
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                left.append(limit - taken)
    return max(0, min(left))


def require_room(needed: float, origin: object, remedy: str = REMEDY) -> None:
    """Refuse data that cannot fit. `needed` is a lower bound, so that whatever fits is accepted."""
    if needed > (left := available_bytes()):
        raise UserError(
            f"{origin} needs at least {needed / 1e9:,.1f} GB of memory, and there is room for "
            f"{left / 1e9:,.1f} GB. {remedy}"
        )


@contextmanager
def within_memory(origin: object) -> Iterator[None]:
    """Turn a MemoryError in the block into an error that names `origin` and a remedy."""
    try:
        yield
    except MemoryError:
        raise UserError(f"{origin} does not fit in memory. {REMEDY}") from None
