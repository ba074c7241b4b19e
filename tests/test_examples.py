import re
import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, capsys):
    """Runs an example, checks that it learns, and returns its variables."""
    variables = runpy.run_path(str(EXAMPLES / f"dat_{name}.py"), run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"DAT loss (\S+)", output)]
    assert losses[-1] < 0.6 * losses[0]
    # The classes are 4 deviations apart, so the best possible accuracy is 97.7%.
    assert float(re.search(r"unseen domain (\S+)%", output)[1]) > 93
    lengths = np.linalg.norm(variables["deltas"], axis=-1)
    assert (lengths > 0.5 * variables["EPS"]).all()
    assert (lengths < variables["EPS"] + 1e-5).all()
    return variables


def test_linen_learns_and_keeps_its_batch_statistics(capsys):
    stats = run("linen", capsys)["stats"]["batch_stats"]["BatchNorm_0"]
    assert np.all(stats["mean"] != 0)


def test_nnx_learns_and_keeps_its_batch_statistics(capsys):
    assert np.all(run("nnx", capsys)["model"].layers[1].mean[...] != 0)


def test_equinox_learns(capsys):
    assert run("equinox", capsys)["deltas"].shape == (3, 8)


def test_pmap_learns_and_its_replicas_agree(capsys):
    variables = run("pmap", capsys)
    for replicas in map(np.asarray, (variables["deltas"], variables["params"]["out"])):
        np.testing.assert_array_equal(replicas, np.stack([replicas[0]] * 4))
