"""What a command says when it is told to stop."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from datjax.stopping import on_stop


def resumable() -> AbstractContextManager[None]:
    """By the time that a signal ends the command, the engine has saved."""
    as_script = Path(sys.argv[0]).name == "datjax"
    command = shlex.join(_once(["datjax", *sys.argv[1:]] if as_script else sys.orig_argv))
    message = os.fsencode(f"\nStopped, and saved. To resume:\n  {command}\n")
    return on_stop(lambda: os.write(2, message))


def _once(words: list[str]) -> Iterator[str]:
    """Without `--redo`, which would discard the saved runs again."""
    for before, word in zip(["", *words], words, strict=False):
        if "--redo" not in (before, word.partition("=")[0]):
            yield word
