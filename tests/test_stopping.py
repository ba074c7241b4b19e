"""A command ends with 128 + the signal's number, whatever code the signal finds running."""

import signal
import subprocess
import sys

import pytest

from datjax.training.signals import Interruptible

PROGRAM = """
import gc, signal, sys
from pathlib import Path
from datjax.__main__ import main

def stop(*_):
    signal.raise_signal(int(number))

def in_the_collector():
    gc.callbacks.append(stop)
    gc.collect()

def in_an_import():
    try:
        stop()
    except BaseException:
        raise ImportError("initialization failed")

def command():
    from datjax.cli.run import resumable
    from datjax.support.files import replacing
    with resumable(), replacing(Path(folder, "file")) as temporary:
        temporary.touch()
        globals()[moment]()

_, number, moment, folder = sys.argv
signal.signal(signal.SIGINT, signal.default_int_handler)
import datjax.cli
datjax.cli.app = lambda **_: command()
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "moment"), [(signal.SIGINT, "in_the_collector"), (signal.SIGTERM, "in_an_import")]
)
def test_a_signal_is_never_lost(tmp_path, number, moment):
    command = [sys.executable, "-c", PROGRAM, str(int(number)), moment, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 128 + number
    assert ended.stderr.startswith("\nStopped, and saved. To resume:")
    assert not list(tmp_path.iterdir())


def test_a_launcher_unwinds_before_the_signal_takes_effect():
    events = []
    before = signal.signal(signal.SIGTERM, lambda *_: events.append("ended"))
    try:
        with pytest.raises(KeyboardInterrupt), Interruptible():
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                events.append("workers stopped")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["workers stopped", "ended"]
