import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")

BLOCK = 2**27
# Prints the bytes that stay in the process after a thread has filled a large block and freed it.
PROGRAM = f"""
import resource, sys, threading
from datjax.support import allocator

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()

if sys.argv[1] == "own":
    allocator.claim_allocator()
allocator.keep_freed_memory()
before = resident()
thread = threading.Thread(target=lambda: b"x" * {BLOCK})
thread.start()
thread.join()
print(resident() - before)
"""


@pytest.mark.parametrize(
    ("process", "environment", "kept"),
    [("own", {}, BLOCK), ("caller's", {}, 0), ("own", {"MALLOC_ARENA_MAX": "2"}, 0)],
)
def test_only_datjaxs_own_untuned_process_keeps_freed_memory(process, environment, kept):
    untuned = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", PROGRAM, process]
    printed = subprocess.check_output(command, env=untuned | environment)
    assert int(printed) == pytest.approx(kept, abs=BLOCK / 10)
