import re
import runpy
from pathlib import Path

import chex
import numpy as np
import pytest
from scipy.special import expit

from tests.layouts import write_mnist

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def beside_the_examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)  # as when Python runs one of them


def run(name, capsys):
    """Runs an example, checks that it learns, and returns its variables."""
    variables = runpy.run_path(str(EXAMPLES / f"dat_{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"DAT loss (\S+)", output)]
    assert losses[-1] < 0.6 * losses[0]
    # The classes are 4 deviations apart, so the best possible accuracy is 97.7%.
    assert float(re.search(r"unseen domain (\S+)%", output)[1]) > 93
    lengths = np.linalg.norm(variables["state"].deltas, axis=-1)
    assert ((lengths > 0.5) & (lengths < 1 + 1e-5)).all()  # ε is 1
    return variables


def test_linen_learns_and_keeps_its_batch_statistics(capsys):
    stats = run("linen", capsys)["variables"]["batch_stats"]["BatchNorm_0"]
    assert np.all(stats["mean"] != 0)


def test_nnx_learns_and_keeps_its_batch_statistics(capsys):
    assert np.all(run("nnx", capsys)["model"].layers[1].mean[...] != 0)


def test_the_regression_on_flat_batches_nears_the_noise_in_an_unseen_domain(capsys):
    variables = runpy.run_path(str(EXAMPLES / "dat_regression.py"), run_name="__main__")
    # The noise alone gives 0.08, and predicting 0 gives 0.8.
    assert float(re.search(r"unseen domain (\S+)", capsys.readouterr().out)[1]) < 0.2
    assert (np.linalg.norm(variables["state"].deltas["readings"], axis=-1) > 0.05).all()


def test_equinox_learns(capsys):
    assert run("equinox", capsys)["state"].deltas.shape == (3, 8)


def test_pmap_learns_and_its_replicas_agree(capsys):
    state = run("pmap", capsys)["state"]
    for replicas in map(np.asarray, (state.deltas, state.params["out"])):
        np.testing.assert_array_equal(replicas, np.stack([replicas[0]] * 4))


def test_a_run_resumed_on_four_devices_matches_an_unbroken_one_on_one(capsys):
    variables = run("resume", capsys)
    assert (variables["four"].size, variables["one"].size, variables["state"].step) == (4, 1, 101)
    chex.assert_trees_all_close(variables["state"], variables["unbroken"], atol=1e-4)


def test_the_notebook_finds_its_algorithm_better_plots_it_and_checks_it(tmp_path):
    nbclient = pytest.importorskip("nbclient", reason="needs the dependency group docs")
    import nbformat

    notebook = nbformat.read(EXAMPLES / "new_algorithm.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    code = "\n".join(cell.source for cell in cells)
    assert not re.search(r"^\s*[!%]|\._|import _|subprocess", code, re.MULTILINE)
    nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in cells for output in cell.outputs]
    shown = [output.data for output in outputs if "data" in output]
    assert any("image/png" in data for data in shown)
    assert any("Agree" in data.get("text/html", "") for data in shown)
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    # The marker alone allows 84%, and a model that leans on the habit falls below chance.
    assert float(re.search(r"Agree wins, and scores (\S+)%", printed)[1]) > 75
    assert "offset" in printed  # the printed statement fails on a network with biases
    assert list(tmp_path.iterdir()) == []


def test_the_irm_script_learns_the_colour_first_and_has_its_papers_loss(
    capsys, monkeypatch, tmp_path
):
    write_mnist(tmp_path, train=1200)
    monkeypatch.setattr("sys.argv", ["", f"--data-dir={tmp_path}", "--seeds=0", "--steps=10"])
    variables = runpy.run_path(str(EXAMPLES / "irm_colored_mnist.py"), run_name="__main__")
    scores = re.findall(r"(\w+) seed 0: train (\S+)%, test (\S+)%", capsys.readouterr().out)
    assert [name for name, _, _ in scores] == ["ERM", "IRM"]
    assert all(float(train) > 80 and float(test) < 30 for _, train, test in scores)

    rng = np.random.default_rng(0)
    x, y, w = rng.normal(size=(2, 5, 3)), rng.integers(2, size=(2, 5)), rng.normal(size=(3, 1))
    margins = (2 * y - 1) * (x @ w)[..., 0]
    penalty = np.mean((expit(-margins) * margins).mean(axis=1) ** 2)
    expected = (np.logaddexp(0, -margins).mean() + 0.1 * (w**2).sum() + 7 * penalty) / 7
    loss = variables["objective"]([(w, np.zeros(1))], x, y, l2=0.1, weight=7.0)
    assert float(loss) == pytest.approx(expected, rel=1e-5)
