"""A network may be an ensemble of unlike members, and may bring its own preprocessing."""

from dataclasses import dataclass
from typing import Literal

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import datjax
from datjax.algorithms import ALGORITHMS
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.models import MODELS, Ensemble, Perceptron


class Narrow(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.Dense(3)(x.reshape(len(x), -1)))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x.reshape(x.shape[0], -1)))
        return nn.Dropout(0.1, deterministic=not train)(nn.tanh(x))


PAIR = Ensemble((Narrow(), Normalised()))
X = np.random.default_rng(0).normal(size=(240, 4))
Y, DOMAINS = X[:, 0] > X[:, 1], np.arange(240) % 3
QUICK = {"steps": 150, "lr": 0.03, "average": "none"}


def test_each_member_learns_alone_and_the_logits_are_their_mean(tmp_path):
    model = datjax.fit(X, Y, DOMAINS, "dat", model=PAIR, eps=0.05, **QUICK)
    features, params = np.split(model.features(X), [3], axis=1), model.params
    heads = [params[name]["classifier"] for name in ("member0", "member1")]
    each = [own @ head["kernel"] + head["bias"] for own, head in zip(features, heads, strict=True)]
    assert_allclose(model.logits(X), np.mean(each, axis=0), atol=1e-5)
    assert all((np.argmax(logits, axis=1) == Y).mean() > 0.9 for logits in each)
    assert model.deltas.keys() == {"0", "1", "2"}

    model.save(tmp_path / "model.safetensors")
    again = datjax.load(tmp_path / "model.safetensors", code=PAIR)
    assert_allclose(again.logits(X), model.logits(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_that_takes_the_members_takes_the_ensemble(name):
    """The checks before training trace a whole step of a user's network."""

    def is_accepted(network):
        try:
            asked = {"model": network, "optimizer": "sgd", "test_domain": "none", "dry_run": True}
            return bool(datjax.run((X, Y, DOMAINS), algorithm=name, **asked))
        except datjax.UserError:
            return False

    assert is_accepted(PAIR) or not (is_accepted(Narrow()) and is_accepted(Normalised()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "asked",
    [
        {"algorithm": "ada", "ada_rounds": 1, "ada_interval": 20},
        {"algorithm": "dann", "optimizer": "adamw"},
        {"algorithm": "groupdro", "domains_per_step": 2},
    ],
    ids=lambda asked: asked["algorithm"],
)
def test_an_ensemble_trains_with_further_state(asked):
    model = datjax.fit(X, Y, DOMAINS, model=PAIR, **QUICK, **asked)
    assert (model.predict(X) == Y).mean() > 0.85


@pytest.mark.slow
def test_an_ensemble_of_images_adapts_at_its_members_features():
    x = (128 + 30 * X).clip(0, 255).astype(np.uint8).reshape(-1, 2, 2)
    model = datjax.fit(x, Y, DOMAINS, "erm", model=PAIR, **QUICK)
    adapted = model.adapt(x, "prior", shares=[1, 9], force=True)
    odds, before = (np.diff(one.logits(x), axis=1) for one in (adapted, model))
    assert np.ptp(odds - before) < 1e-4 and (odds - before).min() > 1


class Cubed(ArrayPreprocessing, frozen=True):
    kind: Literal["cubed"] = "cubed"

    def transform(self, rows, xp):
        return rows**3


@dataclass(frozen=True)
class OnCubes(Perceptron):
    @classmethod
    def fit_preprocessing(cls, kind, data, rows, options):
        return Cubed(**kind.fit(data, rows, options).model_dump(exclude={"kind"}))


def test_a_network_brings_its_own_preprocessing_which_its_file_restores(monkeypatch, tmp_path):
    monkeypatch.setitem(MODELS, "on-cubes", OnCubes)
    datjax.fit(X, Y, DOMAINS, "erm", model="on-cubes", steps=2, width=4).save(tmp_path / "m")
    prepared = datjax.load(tmp_path / "m").prepare(X)
    assert_allclose(jax.device_get(prepared), X**3, rtol=1e-5)
