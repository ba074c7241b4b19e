"""Files that import the user's other modules."""

import hashlib
import json
import shutil
import sys

import numpy as np
import pytest

from datjax import UserError, fit, load
from datjax.support.plugins import Plugin, importing, read_plugin, read_stored, write_stored

X = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
DATA = X, (X[:, 0] > 0).astype(int), np.arange(60) % 3
NET = """
from flax import linen as nn
import sizes

class Net(nn.Module):
    depth: int = 1

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(sizes.WIDTH)(x)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_every_form_of_import_is_followed_and_runs_from_the_copies(tmp_path, monkeypatch):
    main = """
import numpy, kit.deep.leaf, loose.part as part
from kit import *
from . import relative
BASE = 1
def total():
    from lazy import late
    return kit.deep.leaf.N + part.N + starred.N + relative.N + late() + numpy.int32(0)
"""
    needed = {
        "kit/__init__.py": "__all__ = ['starred']",
        "kit/starred.py": "N = 10",
        "kit/deep/__init__.py": "",
        "kit/deep/leaf.py": "from ..shared import N",
        "kit/shared.py": "N = 100",
        "loose/part.py": "N = 1000",
        "relative.py": "N = 10000",
        "lazy.py": "import main, far\ndef late():\n    return main.BASE + far.N",
    }
    unused = {"kit/unused.py": "1 / 0", "numpy.py": "1 / 0", "other.py": "1 / 0"}
    write(tmp_path / "code", {"main.py": main} | needed | unused)
    write(tmp_path / "path", {"far.py": "N = 100000", "relative.py": "N = 0"})
    monkeypatch.syspath_prepend(tmp_path / "path")
    plugin, path = read_plugin(f"{tmp_path}/code/main.py:total"), list(sys.path)
    assert set(plugin.files) == {"main.py", "far.py", *needed}

    write_stored(plugin.stored, plugin, tmp_path / "study")
    shutil.rmtree(tmp_path / "code"), shutil.rmtree(tmp_path / "path")
    assert read_stored(plugin.stored, tmp_path / "study").load()() == 111111
    assert read_plugin(f"{tmp_path}/study/{plugin.stored}") == plugin
    assert sys.path == path
    assert not {"main", "kit", "loose", "lazy", "far", "relative"} & sys.modules.keys()

    next(tmp_path.glob("study/plugins/*/far.py")).write_text("N = 0")
    with pytest.raises(UserError, match="has changed"):
        read_stored(plugin.stored, tmp_path / "study")


def test_neighbours_of_one_name_stay_apart_and_an_edit_is_seen(tmp_path):
    found = []
    for folder, weight in [("a", 1), ("b", 2), ("a", 1000)]:
        main = "def weight():\n    import terms\n    return terms.WEIGHT"
        write(tmp_path / folder, {"main.py": main, "terms.py": f"WEIGHT = {weight}"})
        plugin = read_plugin(f"{tmp_path / folder}/main.py:weight")
        found.append((plugin.stored, plugin.load()))
    assert len(dict(found)) == 3
    assert [weight() for _, weight in found] == [1, 2, 1000]


def test_installed_libraries_are_not_neighbours(tmp_path, monkeypatch):
    source = "import optax, json, vendored\nfrom datjax.models.layers import GlobalPool\n"
    source += "Own = optax.adam"
    write(tmp_path, {"optax.py": source, "libs/vendored.py": "", "libs/v-1.dist-info/RECORD": ""})
    monkeypatch.syspath_prepend(tmp_path / "libs")
    plugin = read_plugin(f"{tmp_path}/optax.py:Own")
    assert (
        plugin.stored == f"plugins/{hashlib.sha256(source.encode()).hexdigest()[:16]}/optax.py:Own"
    )
    assert plugin.load().__name__ == "adam"
    del sys.modules["vendored"]


def test_a_mistake_in_a_neighbour_is_placed(tmp_path):
    write(tmp_path, {"main.py": "import terms", "terms.py": "\n1 / 0"})
    with pytest.raises(UserError, match=r"main\.py, in terms\.py, line 2, fails with Zero"):
        read_plugin(f"{tmp_path}/main.py:Own").load()


def test_a_stored_name_stays_within_its_study(tmp_path):
    plugin, study = Plugin("own.py", "Own", "Own = 1"), tmp_path / "study"
    write(tmp_path, {"outside/own.py": plugin.source, "study/plugins/.keep": ""})
    for name in ("../outside/own.py", f"{tmp_path}/outside/own.py", "plugins/0/../../own.py"):
        with pytest.raises(UserError, match="damaged"):
            read_stored(f"{name}:Own", study)
    (study / plugin.stored).parent.symlink_to(tmp_path / "outside")
    with pytest.raises(UserError, match="leads out"):
        read_stored(plugin.stored, study)
    with pytest.raises(UserError, match="leads out"):
        write_stored(plugin.stored, plugin, study)


@pytest.mark.slow
def test_a_model_carries_its_neighbours_and_format_1_resumes(tmp_path, monkeypatch):
    write(tmp_path, {"net.py": NET, "path/sizes.py": "WIDTH = 5"})
    monkeypatch.syspath_prepend(tmp_path / "path")
    spec, out = f"{tmp_path}/net.py:Net", tmp_path / "study"

    def train(**more):
        return fit(*DATA, "erm", model=spec, steps=2, batch_size=8, out=out, **more)

    # As format 1 has it: no neighbours in the study or the model, which import through the path.
    with monkeypatch.context() as patch:
        patch.setattr("datjax.support.plugins.find_neighbours", lambda file, source: ())
        first = train().predict_proba(X)
    study = json.loads((out / "study.json").read_text())
    del study["checksum"]
    (out / "study.json").write_text(json.dumps(study | {"format": 1}))
    np.testing.assert_array_equal(train().predict_proba(X), first)
    del sys.modules["sizes"]
    assert len(list(out.glob("plugins/*/*.py"))) == 2

    write(tmp_path, {"path/sizes.py": "WIDTH = 6"})
    with pytest.raises(UserError, match="model was plugins/"):
        train()
    shutil.rmtree(out)
    second = train().predict_proba(X)
    shutil.rmtree(tmp_path / "path"), shutil.rmtree(out / "plugins"), importing.run.cache_clear()
    np.testing.assert_array_equal(load(out, trust=True).predict_proba(X), second)


def test_list_shows_an_algorithms_settings_and_a_models_arguments(datjax, tmp_path):
    own = """
from flax import nnx
from datjax.algorithms import ALGORITHMS
Own = ALGORITHMS["vrex"]
def make(rngs, width=7):
    return nnx.Linear(3, width, rngs=rngs)
"""
    write(tmp_path, {"net.py": NET + own, "sizes.py": ""})

    def shown(name, status=0):
        return " ".join("".join(datjax("list", f"{tmp_path}/net.py:{name}", status=status)).split())

    assert "vrex_lambda 10.0" in shown("Own")
    assert "depth 1" in shown("Net")
    assert "width 7" in shown("make")
    assert "net.py sizes.py" in shown("Own")
    assert "neither" in shown("sizes", status=2)
