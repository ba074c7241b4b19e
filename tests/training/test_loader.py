import re
import sys
import threading
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from datjax.training.flatten import to_arrays
from datjax.training.loader import receive
from tests.training.jobs import X, Y, job, train, untimed


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("stream", [False, True])
def test_the_rows_that_were_asked_for_arrive_in_order(devices, stream):
    made = job(devices=devices, stream=stream)
    placement, requests = made.program.placement, [made.sampler.batches([n]) for n in range(7)]
    table = made.loader.table(placement)
    assert (table is None) == stream
    for rows, sent in zip(requests, made.loader.send(requests, placement, axis=1), strict=True):
        examples = jax.jit(receive)(table, sent)
        chex.assert_trees_all_equal((examples.x, examples.y), (X[rows], Y[rows]))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"name": "ada"}])
def test_streaming_gives_the_same_run(settings):
    resident, streamed = (train(job(stream=stream, **settings)) for stream in (False, True))
    assert untimed(streamed) == untimed(resident)
    chex.assert_trees_all_equal(to_arrays(streamed.carry), to_arrays(resident.carry))


def peak_anonymous_bytes(work):
    """Leaves out the pages of mapped files, which the system can drop at any time."""
    found, finished = [], threading.Event()

    def watch():
        while not finished.wait(0.005):
            status = Path("/proc/self/status").read_text()
            found.append(1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        finished.set()
        watcher.join()
    return max(found)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_host_memory_is_flat_as_streamed_data_grow_tenfold(datjax, tmp_path):
    def peak(images, name):
        random = np.random.default_rng(0)
        for number in range(images):
            path = tmp_path / name / f"domain{number % 3}" / f"class{number % 2}" / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
        flags = "--model", "mlp", "--algorithm", "erm", "--test-domain", "domain0", "--steps", 2
        flags += "--augment", "none", "--set", "depth=0", "batch_size=4", "--stream"
        flags += "--cache-dir", tmp_path / f"{name}-cache"
        out = tmp_path / f"{name}-study"
        return peak_anonymous_bytes(
            lambda: datjax("run", "--data", tmp_path / name, *flags, "--out", out)
        )

    peak(168, "warm-small"), peak(1680, "warm-large")  # compiling takes memory too
    small, large = peak(168, "small"), peak(1680, "large")
    added = (1680 - 168) * 224 * 224 * 3
    assert large - small < added / 4
