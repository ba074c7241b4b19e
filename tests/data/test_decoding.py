"""The cache of decoded images, and what can go wrong with it."""

import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from datjax.data.kinds.images import formats
from datjax.data.kinds.images.decoding import decode
from datjax.errors import UserError
from tests.layouts import write_image
from tests.sources import data_options

COUNT = 70  # more than one chunk


@pytest.fixture
def paths(tmp_path):
    return [write_image(tmp_path / "images" / f"{i:02}.bmp") for i in range(COUNT)]


@pytest.fixture
def options(tmp_path):
    return data_options(cache_dir=tmp_path / "cache", image_size=16)


@pytest.fixture
def reads(monkeypatch):
    """The files that were decoded."""
    seen, read = [], formats.read
    monkeypatch.setattr(formats, "read", lambda path, **kw: seen.append(path) or read(path, **kw))
    return seen


def assert_loads(paths, options):
    x = decode(paths, options, paths[0].parent).x
    assert isinstance(x, np.memmap)
    assert not x.flags.writeable
    assert_array_equal(x, [np.asarray(Image.open(path)) for path in paths])


def cached_files(options):
    files = options.cache_root.glob("images/*/*")
    return sorted(file for file in files if file.name != "lock")


def test_images_are_decoded_once_for_each_size(paths, options, reads):
    assert_loads(paths, options)
    assert decode(paths, replace(options, image_size=8), paths[0].parent).x.shape[1] == 8
    assert_loads(paths, options)
    assert sorted(reads) == sorted(2 * paths)


def test_an_edit_replaces_the_entry_even_if_size_and_date_are_kept(paths, options):
    earlier = decode(paths, options, paths[0].parent).x
    first, status = np.array(earlier[0]), paths[0].stat()
    paths[0].write_bytes(paths[1].read_bytes())
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_loads(paths, options)
    assert_loads(paths[::-2], options)
    assert len(cached_files(options)) == 2
    assert_array_equal(earlier[0], first)  # a run that is under way keeps its data


def test_a_passing_fault_of_the_disk_is_not_remembered(paths, options, monkeypatch):
    def fail(path, rules):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Input/output error"):
        patch.setattr(formats, "survey", fail)
        assert_loads(paths, options)
    assert_loads(paths, options)


@pytest.mark.parametrize("which", [0, 1], ids=["index", "pixels"])
def test_a_damaged_cache_is_rebuilt(paths, options, which):
    paths, rng = paths[:2], np.random.default_rng(0)
    assert_loads(paths, options)
    file = cached_files(options)[which]
    file.unlink()
    assert_loads(paths, options)
    for _ in range(30):
        content = bytearray(file.read_bytes())
        place = rng.integers(len(content))
        content[place] ^= rng.integers(1, 256)
        file.write_bytes(content[:place] if rng.random() < 0.2 else content)
        assert_loads(paths, options)


def test_memory_does_not_grow_with_the_pixels(paths, options, monkeypatch):
    monkeypatch.setattr("datjax.data.kinds.images.decoding.CHUNK", 4)  # threads hold one or two

    def peak(count):
        tracemalloc.start()
        try:
            decode(paths[:1] * count, replace(options, image_size=512), Path(str(count)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(20)
    assert peak(200) - few < 0.1 * (200 - 20) * 512 * 512 * 3


def test_too_little_space_is_refused_before_any_decoding(paths, options, reads, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**8))
    with pytest.raises(UserError, match=r"70 images.*needs 220 MB.*100 MB free.*--cache-dir"):
        decode(paths, replace(options, image_size=1024), paths[0].parent)
    assert not reads


# In other processes

SCRIPT = """
import os, resource, signal, sys
from pathlib import Path
from datjax.data.kinds.images import formats
from datjax.data.kinds.images.decoding import decode
from datjax.data.options import DataOptions
from datjax.errors import UserError

paths = sorted(Path("images").iterdir())
{fault}
try:
    x = decode(paths, DataOptions(cache_dir=Path("cache"), image_size=16), Path("images")).x
    print(x.sum(), os.stat(x.filename).st_mtime_ns)
except UserError as error:
    sys.exit(str(error))
"""


def start(folder, fault):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", SCRIPT.format(fault=fault)]
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


@pytest.mark.parametrize("nth", [1, 2], ids=["pixels", "index"])
def test_a_kill_during_a_write_leaves_nothing_that_is_trusted(paths, options, tmp_path, nth):
    kill = f"left = [signal.SIGKILL] + [0] * {nth - 1}\n"
    kill += "os.fsync = lambda _: os.kill(os.getpid(), left.pop())"
    process = start(tmp_path, kill)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert ".partial" in {file.suffix for file in cached_files(options)}
    assert_loads(paths, options)
    assert [file.name for file in cached_files(options)] == ["index.npz", "pixels"]


def test_two_processes_share_one_decoding(paths, tmp_path):
    processes = [start(tmp_path, "print(flush=True); input()") for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    first, second = (process.communicate()[0] for process in processes)
    assert first == second
    assert int(first.split()[0]) == sum(np.asarray(Image.open(path)).sum() for path in paths)


def test_a_disk_that_fills_up_is_named_and_keeps_no_part(paths, options, tmp_path):
    _, error = start(
        tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    ).communicate()
    assert error.startswith("Cannot write the image cache in cache")
    assert cached_files(options) == []
    assert_loads(paths, options)


def test_a_read_only_cache_is_named(paths, options, tmp_path):
    tmp_path.chmod(0o755)
    options.cache_root.mkdir(0o555)
    _, error = start(tmp_path, "os.getuid() or os.setuid(65534)  # root may write").communicate()
    assert error.startswith("Cannot write the image cache in cache: [Errno 13]")
    assert "--cache-dir" in error
