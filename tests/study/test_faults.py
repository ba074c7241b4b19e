"""Real processes, killed, stopped and starved of disk."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.layouts import write_folder
from tests.stored.archives import VISITS
from tests.studies import records, start, statuses

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

STUDY = ("--model", "mlp", "--image-size", 8, "--augment", "none", "--algorithm", "dat")
STUDY += ("--steps", 100, "--trials", 2, "--set", "eval_every=25", "width=8", "batch_size=4")


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    images = tmp_path_factory.mktemp("faults") / "images"
    write_folder(images, domains=("a", "b", "c"), per_class=20)
    return "run", "--data", images, *STUDY


def scores_in(report):
    """The report, without its last table: that of training times, which depend on the clock."""
    scores, heading, _ = report.partition("images, training time")
    assert heading
    return scores


def finish(*arguments, **environment):
    process = start(*arguments, **environment)
    out, err = process.communicate()
    assert process.returncode == 0, err
    return scores_in(out), err


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return finish(*command, "--out", folder)[0], records(folder)


def wait_for(process, folder, pattern):
    """Until a file that matches appears, or the process ends."""

    def matches():
        try:
            return set(folder.glob(pattern))
        except OSError:  # a folder was renamed under the search
            return set()

    before = matches()
    while process.poll() is None and not matches() - before:
        time.sleep(0.001)


def test_kills_at_twenty_moments_lose_nothing(command, unbroken, tmp_path):
    chooser, killed = random.Random(0), 0
    cache = {"DATJAX_CACHE_DIR": str(tmp_path / "cache")}
    # The first kills fall among the caches' writes, and the rest in or soon after the study's.
    moments = ["cache/images/*", "cache/compiled/*", "cache/compiled/*"]
    saving = [
        "study/*/checkpoints/*-tmp",
        "study/*/checkpoints/[0-9]",
        "study/*/results.jsonl",
    ]
    moments += chooser.choices([*saving, "study/*/.*.partial"], weights=(5, 3, 1, 2), k=17)
    again = (*command, "--out", tmp_path / "study")
    for pattern in moments:
        process = start(*again, "--checkpoint-every", 0, "--steps-per-call", 25, **cache)
        wait_for(process, tmp_path, pattern)
        time.sleep(chooser.choice([0, 0, 0.01, 0.05]))
        process.kill()
        process.communicate()
        killed += process.returncode == -signal.SIGKILL
    assert killed == 20
    assert (finish(*again, **cache)[0], records(tmp_path / "study")) == unbroken
    for path in tmp_path.glob("study/*/results.jsonl"):
        assert len(path.read_text().splitlines()) == 5


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_the_command_that_resumes(command, tmp_path, number):
    out = tmp_path / "my study"
    process = start(*command, "--steps", 10**8, "--out", out)
    wait_for(process, out, "*/results.jsonl")
    process.send_signal(number)
    err = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert f"--out '{out}'" in err and "Traceback" not in err
    assert list(out.glob("*/checkpoints/1"))
    assert next(iter(statuses(out).values())) == "interrupted"


def test_two_commands_share_a_study_and_a_cache(command, unbroken, tmp_path):
    cache = {"DATJAX_CACHE_DIR": str(tmp_path / "cache")}
    both = [start(*command, "--out", tmp_path / "study", **cache) for _ in range(2)]
    printed = [process.communicate() for process in both]
    assert [(scores_in(out), records(tmp_path / "study")) for out, _ in printed] == [unbroken] * 2
    assert sum(err.count("done in") for _, err in printed) == 6


@pytest.mark.parametrize("flags", [(), ("--checkpoint-every", 0)])
def test_a_write_that_fails_is_named_and_earlier_results_stay(command, unbroken, tmp_path, flags):
    again = (*command, "--out", tmp_path)
    finish(*again, "--trials", 1)
    earlier = records(tmp_path)
    # A limit on a file's size fails a write midway as a full disk does, and needs no privileges.
    full = start(*again, *flags, within=["prlimit", "--fsize=5000"])
    err = full.communicate()[1]
    assert full.returncode == 1
    assert f"File too large: '{tmp_path}/" in err.splitlines()[-1] and "Traceback" not in err
    assert records(tmp_path).items() >= earlier.items()
    assert (finish(*again)[0], records(tmp_path)) == unbroken


def test_a_read_only_study_can_be_reported_and_not_extended(command, tmp_path):
    # Root writes anywhere, unless it gives up the capability.
    limited = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    out = tmp_path / "study"
    table = start(*command, "--trials", 1, "--out", out).communicate()[0]
    assert scores_in(table)
    subprocess.run(["chmod", "-R", "a-w", out], check=True)
    report, extend = (
        start("report", out, within=limited),
        start(*command, "--out", out, within=limited),
    )
    reported, err = report.communicate()[0], extend.communicate()[1]
    subprocess.run(["chmod", "-R", "u+w", out], check=True)
    assert reported == table
    assert extend.returncode == 2
    assert "Permission denied" in err and "Traceback" not in err


def test_damaged_caches_are_made_again(command, unbroken, tmp_path):
    cache = {"DATJAX_CACHE_DIR": str(tmp_path / "cache")}
    finish(*command, "--trials", 1, "--test-domain", "a", "--out", tmp_path / "first", **cache)
    for path in (path for path in (tmp_path / "cache").rglob("*") if path.is_file()):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    out, _ = finish(*command, "--out", tmp_path / "second", **cache)
    assert (out, records(tmp_path / "second")) == unbroken


DAMAGED_FORMAT_1 = """
import gc, sys, time
from pathlib import Path
from datjax.support.logs import log_to_standard_error
from datjax.training.checkpoints import restore

class Unrelated:
    def __del__(self):
        raise RuntimeError("unrelated")

log_to_standard_error()
for attempt in range(10):
    print(restore(Path(sys.argv[1])))
    time.sleep(0.1)  # lets the abandoned reads end
    gc.collect()
Unrelated()
"""


def test_reads_that_orbax_abandons_are_quiet_and_other_faults_are_not(tmp_path):
    (stored,) = VISITS[1].glob("study/*/checkpoints")
    folder = shutil.copytree(stored, tmp_path / "checkpoints")
    for path in folder.glob("1/arrays/**/d/*"):
        path.write_bytes(b"")
    script = [sys.executable, "-c", DAMAGED_FORMAT_1, folder]
    ended = subprocess.run(script, capture_output=True, text=True, check=True)
    assert ended.stdout.split() == ["None"] * 10
    assert ended.stderr.count("Traceback") == 1
    assert ended.stderr.endswith("RuntimeError: unrelated\n")
