"""Keeping freed memory in datjax's own processes, so that a step on a CPU pays no page faults.

XLA allocates a step's working memory anew at each call. By default glibc hands so large a block
back to the system when it is freed, and the next step must have all its pages cleared again.
"""

import ctypes
import os
import platform

# The parameters of glibc's `mallopt`
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
NEVER = -1  # as a threshold, which glibc reads as the largest size

_is_claimed = False


def claim_allocator() -> None:
    """Declare this process to be datjax's own. Call it before any thread starts.

    Only glibc's main arena can hold blocks above 64 MB, so all threads are made to share that one.
    A user who tunes the allocator through the environment keeps those settings.
    """
    global _is_claimed
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        _is_claimed = bool(ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1))


def keep_freed_memory() -> None:
    """Stop returning memory to the system. In a caller's process, this does nothing.

    It is called once the data are read, so that what reading them took is still returned.
    """
    if _is_claimed:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)
