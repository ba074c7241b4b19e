import subprocess
import sys

import numpy as np
import pytest

from datjax import UserError, fit, load
from tests.shipping import COLUMNS, SMALL, patients

SETTINGS = {"model": "mlp", "steps": 20, "width": 8, "eval_every": 10, "lr": 0.02, "devices": 1}
FRAME = patients()
X = FRAME[["weight", "pain", "age"]]


def test_fit_gives_the_model_of_the_command(datjax, tmp_path):
    model = fit(X, FRAME.y, FRAME.site, groups=FRAME.index // 6, eps=0.3, **SETTINGS)
    FRAME.assign(ward=FRAME.index // 6).to_csv(tmp_path / "data.csv", index=False)
    flags = "--algorithm", "dat", "--test-domain", "none", "--group", "ward"
    out = tmp_path / "study"
    datjax(
        "run", "--data", tmp_path / "data.csv", *COLUMNS, *SMALL, "eps=0.3", *flags, "--out", out
    )
    np.testing.assert_array_equal(model.predict_proba(X), load(out).predict_proba(X))
    assert np.mean(model.predict(X) == FRAME.y) > 0.65


@pytest.mark.parametrize("labels", [(10, 9), (True, False), (1.0, 2.5), ("1", "0")])
def test_labels_keep_their_type_through_a_file(tmp_path, labels):
    y = patients(classes=labels).y.to_numpy()
    model = fit(X, y, FRAME.site, "erm", out=tmp_path / "study", **SETTINGS)
    model.save(tmp_path / "new" / "model")
    for found in (model, load(tmp_path / "new" / "model"), load(tmp_path / "study")):
        assert sorted(found.classes) == sorted(labels)
        assert {type(label) for label in found.predict(X).tolist()} == {type(labels[0])}
        assert np.mean(found.predict(X) == y) > 0.65
    assert model.predict_proba(X[:0]).shape == (0, 2)


def test_a_kept_study_is_not_trained_again(tmp_path):
    def records():
        fit(X, FRAME.y, FRAME.site, "erm", out=tmp_path, seed=3, **SETTINGS)
        return [(path, path.stat().st_mtime_ns) for path in tmp_path.glob("*trial3/results.jsonl")]

    assert records() == records() != []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"algorithm": "dat", "epss": 1}, "Did you mean 'eps'"),
        ({"algorithm": "all"}, "one algorithm"),
        ({"y": FRAME.y[:9]}, "each of the 150 rows"),
        ({"domains": FRAME.site.replace("a", "none")}, "Rename it"),
        ({"algorithm": "erm", "lr": 1e30}, "diverged"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(UserError, match=message):
        fit(**{"x": X, "y": FRAME.y, "domains": FRAME.site} | SETTINGS | change)


def test_the_package_loads_its_parts_on_use():
    code = "import datjax, sys; assert 'fit' in dir(datjax) and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_fit_changes_no_setting_of_jax_and_leaves_no_file(tmp_path):
    code = """
import sys, jax, numpy as np, datjax.objectives
assert "flax" not in sys.modules
before = dict(jax.config.values)
x = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype=np.uint8)
model = datjax.fit(x, np.arange(20) % 2, np.arange(20) // 10, steps=2)
assert isinstance(model, datjax.Model) and model.predict(x).shape == (20,)
assert before.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert not any(tmp_path.iterdir())
