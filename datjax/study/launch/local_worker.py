"""The process of a worker on this machine, which reads its assignment from standard input."""

import os
import signal
import sys
import threading

from datjax.support.allocator import claim_allocator


def _stop_with_parent() -> None:
    """Stop this process when standard input closes, as it does however the parent ends."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # The engine holds either signal back until it has saved. The parent does the talking.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    claim_allocator()
    if line := sys.stdin.readline():
        threading.Thread(target=_stop_with_parent, daemon=True).start()
        from datjax.study.launch.assignment import carry_out

        carry_out(line)
        os._exit(0)  # all is on disk, and unloading the libraries would keep the parent waiting
