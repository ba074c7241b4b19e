"""A metric of which less is better, and whose unit is not per cent. `Builder` takes hundredths."""

import numpy as np
import pytest

from datjax import Study
from datjax.data.splits import Split
from datjax.data.targets import Classes
from datjax.training.evaluation import score_splits
from tests.reporting.studies import Builder, dataset, read_cells, words
from tests.studies import TINY, chosen_runs, final_choice, write_blobs

LOSS = {"key": "log_loss", "majority": 90}


@pytest.fixture
def study(tmp_path):
    return Builder(tmp_path, toy=dataset(metric="log-loss"))


@pytest.fixture
def filled(study):
    study.fill("erm", [[40, 60, 50], [42, 62, 52]], **LOSS)
    return study.fill("dat", [[30, 80, 25], [34, 84, 29]], **LOSS).write()


@pytest.mark.parametrize(
    ("rule", "draw", "step"), [("training-domain", 0, 100), ("oracle", 1, 200)]
)
def test_the_least_loss_is_selected(study, rule, draw, step):
    study.add("erm", (2,), [60, 60, 10], [30, 30, 70], [50, 50, 80], **LOSS)
    study.add("erm", (2,), [70, 70, 10], [40, 40, 90], [45, 45, 60], draw=1, **LOSS)
    (chosen,) = chosen_runs(study.write(), rule)
    assert (chosen.result.run.draw, chosen.record["step"]) == (draw, step)


def test_the_final_model_takes_the_least_mean_loss(filled):
    winner = final_choice(filled)
    assert (winner.result.run.method, winner.score) == ("dat", pytest.approx(0.47))


def test_the_report_follows_direction_and_unit(datjax, filled):
    cells = read_cells(datjax, filled, "--baseline", "erm")
    assert cells["dat", "a"]["mean"] == pytest.approx(0.32)
    assert cells["dat", "a"]["difference"]["mean"] == pytest.approx(-0.09)
    assert cells["dat", "average"]["worst"] == {"domain": "b", "mean": pytest.approx(0.82)}
    assert cells["dat", "average"]["warnings"] == []
    printed = words(datjax("report", filled, "--format", "markdown", "--baseline", "erm").out)
    assert "log loss (nats, lower is better)" in printed and "below 0 is better" in printed
    assert "**0.320" in printed and "**0.610" in printed and "**0.410" not in printed
    assert Study(filled).runs().test.max() == pytest.approx(0.84)


@pytest.mark.parametrize(("loss", "flagged"), [(75, True), (68.5, True), (60, False)])
def test_a_loss_no_lower_than_the_majoritys_is_flagged(datjax, study, loss, flagged):
    study.add("erm", (2,), [loss, loss, 10], key="log_loss", majority=69)
    assert bool(read_cells(datjax, study.write())["erm", "c"]["warnings"]) == flagged


@pytest.mark.slow
def test_training_keeps_the_weights_of_the_least_loss(datjax, tmp_path):
    data, folder = write_blobs(tmp_path / "blobs.npz"), tmp_path / "study"
    flags = "--algorithm", "erm", "--test-domain", "c", "--metric", "log_loss", "--out", folder
    datjax("run", "--data", data, *flags, *TINY)
    history = Study(folder).model().history
    losses = history["a_out_log_loss"] + history["b_out_log_loss"]
    assert history.attrs["step"] == history.step[losses.idxmin()] != history.step[losses.idxmax()]


def test_the_majority_answers_with_the_training_shares():
    """Each class counts one more row, so the shares are 4, 2 and 1 in 7."""
    y, rows = np.array([0, 2]), np.arange(2)
    answer = Classes(names=("a", "b", "c")).trivial(np.array([0, 0, 0, 1]))
    scores = score_splits([np.tile(answer, (2, 1))], y, {0: Split(rows, rows)}, "log-loss")
    assert scores["env0_in_acc"] == 0.5
    assert scores["env0_in_log_loss"] == pytest.approx(-np.log([4 / 7, 1 / 7]).mean())
