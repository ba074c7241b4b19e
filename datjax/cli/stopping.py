"""What a command says when it is told to stop."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import typer


class Terminated(KeyboardInterrupt):
    pass


@contextmanager
def resumable() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does. By the time either arrives here, the engine has saved."""

    def terminate(number: int, frame: FrameType | None) -> None:
        raise Terminated

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt as stop:
        as_script = Path(sys.argv[0]).name == "datjax"
        command = shlex.join(_once(["datjax", *sys.argv[1:]] if as_script else sys.orig_argv))
        typer.echo(f"\nStopped, and saved. To resume:\n  {command}", err=True)
        number = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _once(words: list[str]) -> Iterator[str]:
    """Without `--redo`, which would discard the saved runs again."""
    for before, word in zip(["", *words], words, strict=False):
        if "--redo" not in (before, word.partition("=")[0]):
            yield word
