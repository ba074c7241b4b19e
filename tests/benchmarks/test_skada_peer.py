import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from datjax import run
from datjax.data.splits import split_domains
from tests.sources import load_data

pytest.importorskip("skada", reason="needs skada (see CONTRIBUTING.md)")

SCRIPT = Path(__file__).parents[2] / "benchmarks/skada_peer.py"


@pytest.mark.slow
def test_the_peer_works_on_the_studys_splits_and_undoes_a_shift(tmp_path, monkeypatch, capsys):
    random = np.random.default_rng(0)
    y, site = random.integers(2, size=300), np.repeat([0, 1, 2], 100)
    x = (y + np.array([0, 0, 3])[site])[:, None] + 0.3 * random.normal(size=(300, 4))
    file, folder, out = tmp_path / "sites.npz", tmp_path / "study", tmp_path / "skada.json"
    np.savez(file, x=x, y=y, domains=np.array(list("abc"))[site])
    study = run(file, algorithm="erm", test_domain="c", trials=2, steps=2, width=4, out=folder)

    def printed():
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, str(folder), "--out", str(out)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        lines = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()]
        return {line[0].strip(): float(line[-1]) for line in [*filter(None, lines)][2:]}

    means, data = printed(), load_data(file)
    expected = []
    for trial in (0, 1):
        *training, tested = (split_domains(data, 0.2, trial)[env].in_rows for env in range(3))
        model, rows = make_pipeline(StandardScaler(), LogisticRegression()), np.hstack(training)
        expected.append(model.fit(x[rows], y[rows]).score(x[tested], y[tested]))
    stored = json.loads(out.read_text()).values()
    assert [one["scores"]["logistic regression"] for one in stored] == expected
    assert means["logistic regression"] == pytest.approx(100 * np.mean(expected), abs=0.051)
    assert means["erm"] == pytest.approx(study.scores()["mean"].iloc[-1], abs=0.051)
    assert means["logistic regression"] < 60
    assert [mean > 95 for name, mean in means.items() if "skada" in name] == [True] * 3

    monkeypatch.setitem(sys.modules, "skada", None)  # a second table comes from the file
    assert printed() == means
