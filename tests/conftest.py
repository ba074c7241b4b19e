import gc
import itertools
import os
import signal
from pathlib import Path

import jax
import pytest

from datjax.cli import main
from datjax.study.planning import plan
from datjax.training.compile_cache import keep_compilations
from datjax.training.compiled import _compile

TESTS = itertools.count()

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
os.environ["DATJAX_DEVICES"] = "1"  # commands use one device unless a test asks for more
os.environ["DATJAX_WORKERS"] = "1"  # and one process
os.environ["OMP_NUM_THREADS"] = "1"  # boosting's threads spin while the other worker has their core
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C

# The tests' programs are tiny, so compiling is most of their cost. Unoptimised, it is far quicker.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_traceback_in_locations_limit", 0)  # source lines, in each lowered operation
gc.set_threshold(50_000)  # tracing makes many objects that live on


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """CI has real data only where it runs the slow tests."""
    for item in items:
        if "real_data" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """In place of the user's own. All workers and their children share each compiled program."""
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["DATJAX_CACHE_DIR"] = str(path)
    keep_compilations(path)
    gc.freeze()  # the imported modules
    return path


REAL_DEFAULTS = plan.DEFAULTS


@pytest.fixture(scope="session", autouse=True)
def mlp_for_tables(tmp_path_factory):
    """Most tests train on a table only to have a study, and an MLP compiles far more quickly."""
    plan.DEFAULTS = tmp_path_factory.mktemp("defaults") / "defaults.toml"
    text = REAL_DEFAULTS.read_text("utf-8")
    plan.DEFAULTS.write_text(text.replace('model = "table"', 'model = "mlp"'), "utf-8")


@pytest.fixture(autouse=True)
def table_model(request, monkeypatch):
    if request.node.get_closest_marker("table_model"):
        monkeypatch.setattr(plan, "DEFAULTS", REAL_DEFAULTS)


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled kernel is mapped into memory, and Linux allows a process 65,530 maps."""
    maps = Path("/proc/self/maps")
    if next(TESTS) % 5 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        _compile.cache_clear()
        gc.collect()


@pytest.fixture(scope="session")
def real_data():
    """A folder with mnist/, pacs_sample/ and exif/, which the repository does not hold."""
    if not os.environ.get("DATJAX_TEST_DATA"):
        pytest.skip("needs real data: set DATJAX_TEST_DATA (see CONTRIBUTING.md)")
    return Path(os.environ["DATJAX_TEST_DATA"]).resolve()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def strict():
    """(n,) against (n, 1), or float32 against float64, would still give a plausible loss."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def datjax(capsys):
    """Runs a command in this process, checks its exit status, and returns `.out` and `.err`."""

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed

    return command
