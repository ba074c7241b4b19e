import chex
import numpy as np
import pytest

from datjax.models.layers import convolve
from datjax.training.averaging import Segments, find_valley, shares
from datjax.training.flatten import to_arrays
from datjax.training.loop import Hooks, Training
from datjax.training.settings import RunSettings
from tests.training.jobs import X, job, train


def trajectory(made):
    """The weights after each step of a run without averaging."""
    weights = []
    training = Training(
        made, Hooks(on_step=lambda done: weights.append(to_arrays(training.carry.weights)))
    )
    training.run()
    return weights


def mean(parts):
    return {name: np.mean([part[name] for part in parts], axis=0) for name in parts[0]}


def test_ema_is_a_plain_mean_and_then_decays_at_0_999():
    found = shares(RunSettings(average="ema"), np.array([0, 1, 9, 999, 5000]))
    np.testing.assert_allclose(found, [1, 0.5, 0.1, 0.001, 0.001])


@pytest.mark.slow
def test_ema_averages_weights_and_batch_norm_statistics():
    expected = mean(trajectory(job("erm", normed=True, lr=0.05)))
    found = train(job("erm", normed=True, lr=0.05, average="ema")).best
    assert any(name.startswith("stats/") for name in found)
    chex.assert_trees_all_close(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("losses", "segments", "ended"),
    [
        # The window 1, 1.1, 1.2 starts it, so the threshold is 1.3 × 1.1 = 1.43.
        ([3, 2, 1, 1.1, 1.2, 1.4, 1.5, 1.5, 1.5, 1.5, 1.5, 1.5], range(2, 6), True),
        ([3, 2, 1, 1.1, 1.2, 1.5, 1.5, 1.5, 1.5, 1.5, 1.4, 1.5], range(2, 12), False),
        ([2, 2.1, 1.9, 2, 2], range(2, 5), False),
    ],
)
def test_the_valley(losses, segments, ended):
    assert find_valley(losses, 0.3) == (segments, ended)


def test_without_a_valley_the_last_segment_is_used():
    memory = Segments(0.3)
    for number in range(9):
        memory.add({"w": np.array(float(number))}, loss=10 - number)
    assert memory.mean() == {"w": 8}


@pytest.mark.parametrize("seed", range(20))
def test_six_segments_of_memory_give_the_mean_of_the_whole_valley(seed):
    random, memory, values = np.random.default_rng(seed), Segments(0.3), []
    for number in range(30):
        values.append(random.normal())
        memory.add({"w": np.array(values[-1])}, 1 + (number - 12) ** 2 / 99 + random.random() / 4)
        assert len(memory.recent) <= 6
        assert memory.mean()["w"] == pytest.approx(np.mean([values[i] for i in memory.valley[0]]))
        if memory.valley.ended:
            break


@pytest.mark.slow
def test_swad_reports_the_mean_of_its_segments_once():
    settings = {"steps": 21, "lr": 0.05, "steps_per_call": 1}
    weights = trajectory(job("erm", **settings))
    segments = [weights[0], *(mean(weights[first : first + 4]) for first in range(1, 21, 4))]
    training = train(job("erm", average="swad", **settings))
    inside = training.segments.valley.segments
    assert len(inside) > 1
    chex.assert_trees_all_close(training.best, mean([segments[i] for i in inside]), atol=1e-6)
    assert [record["step"] for record in training.progress.records] == [20]


@pytest.mark.slow
def test_swad_estimates_batch_norm_statistics_for_the_averaged_weights():
    made = job(normed=True, average="swad", steps=300, eval_every=100, lr=0.1, eps=0.0)
    training = train(made)
    kernel, name = (
        training.best["params/featurizer/Conv_0/kernel"],
        "stats/featurizer/BatchNorm_0/var",
    )
    activations = np.asarray(convolve(X / np.float32(255), kernel, 1, (1, 1)))
    batches = activations[made.sampler.batches(range(2000), stream=9)]
    variance = batches.reshape(2000, -1, 4).var(axis=1, ddof=1).mean(axis=0)
    np.testing.assert_allclose(training.best[name], variance, rtol=0.02)
    assert not np.allclose(training.segments.mean()[name], variance, rtol=0.02)
