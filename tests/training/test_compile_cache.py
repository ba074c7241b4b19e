"""JAX's own compiler reads and writes through our store, so these fail if it stops asking us."""

import os
import sys
import threading

import filelock
import jax
import numpy as np
import pytest
from jax._src import compilation_cache, compiler

from datjax.training import compile_cache
from datjax.training.compile_cache import Store, compiling, keep_compilations

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    before = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    monkeypatch.setattr(compilation_cache, "get_file_cache", compilation_cache.get_file_cache)
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    keep_compilations(tmp_path)
    yield tmp_path / "compiled"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def was_cached():
    events = []

    def note(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(note)
    try:
        assert jax.jit(lambda x: 3 * x + 1)(np.float32(2)) == 7
    finally:
        jax.monitoring.unregister_event_listener(note)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[:-9], lambda whole: whole[:99] + bytes(9) + whole[108:]],
    ids=["emptied", "cut", "overwritten"],
)
def test_a_damaged_entry_is_replaced_without_a_warning(folder, damage):
    assert [was_cached(), was_cached()] == [False, True]
    (entry,) = folder.glob("*lambda*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_a_cache_that_cannot_be_written_stops_nothing(folder):
    folder.write_text("a file in the folder's place")
    with compiling("step"):
        assert [was_cached(), was_cached()] == [False, False]


def test_the_users_own_cache_stays_where_it_is(folder, tmp_path):
    keep_compilations(tmp_path / "other")
    assert jax.config.values["jax_compilation_cache_dir"] == str(folder)


@pytest.mark.parametrize("asked", [None, "all"])
def test_workers_share_no_autotuning_results_unless_the_user_asks(folder, monkeypatch, asked):
    jax.config.update("jax_persistent_cache_enable_xla_caches", "all")
    if asked:
        monkeypatch.setenv("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", asked)
    keep_compilations(folder)
    options = compiler.get_compile_options(1, 1)  # which must outlive its parts
    debugging = options.executable_build_options.debug_options
    assert bool(debugging.xla_gpu_per_fusion_autotune_cache_dir) == bool(asked)


def test_the_entries_unused_for_longest_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "LIMIT", 3500)
    store = Store(tmp_path)
    (tmp_path / "lock").touch()
    for age, key in enumerate(["lock", "a", "b", "c"]):
        if key != "lock":
            store.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    assert store.get("a") == bytes(1000)
    store.put("d", bytes(1000))
    assert {path.name for path in tmp_path.iterdir()} == {"lock", "a", "c", "d"}


def test_whoever_waits_for_a_key_finds_the_program_compiled(folder):
    found = []

    def second():
        with compiling("step"):
            found.append(was_cached())

    waiting = threading.Thread(target=second)
    with compiling("step"):
        waiting.start()
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(next(folder.glob("locks/*"))).acquire(blocking=False)
        found.append(was_cached())
    waiting.join()
    assert found == [False, True]


def test_locks_are_few_and_none_without_a_cache(folder, monkeypatch):
    monkeypatch.setattr(compile_cache, "LOCKS", 4)
    jax.config.update("jax_enable_compilation_cache", False)
    with compiling("step"):
        assert not folder.exists()
    jax.config.update("jax_enable_compilation_cache", True)
    for key in range(40):
        with compiling(str(key)):
            pass
    assert len(list(folder.glob("locks/*"))) == 4


@pytest.mark.parametrize("gone", ["function", "module"])
def test_a_jax_without_the_private_name_keeps_its_own_store(folder, monkeypatch, gone):
    jax.config.update("jax_compilation_cache_dir", None)
    with monkeypatch.context() as patch:
        if gone == "function":
            patch.delattr(compilation_cache, "get_file_cache")
        else:
            patch.delattr(jax._src, "compilation_cache")
            patch.setitem(sys.modules, "jax._src.compilation_cache", None)
        keep_compilations(folder.parent)
    assert jax.config.values["jax_compilation_cache_dir"] == str(folder)
    assert jax.config.values["jax_persistent_cache_min_compile_time_secs"] == 1
