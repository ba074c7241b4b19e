"""Named places, and MixStyle and DSU on them."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from datjax.algorithms import ALGORITHMS, Batch, Task, dsu, forward, mixstyle
from datjax.algorithms.restyled import Restyling
from datjax.errors import UserError
from datjax.models import MODELS
from tests.algorithms import toy
from tests.algorithms.toy import KEY, TASK, settings

X = np.random.default_rng(0).normal(np.arange(3).reshape(3, 1, 1, 1, 1), size=(3, 500, 4, 4, 2))
X = X.astype(np.float32)


def restyled(name, module, chance=1.0):
    hp = settings(name, style_chance=chance, mixstyle_alpha=0.3)
    return np.asarray(jax.jit(Restyling(module.exchange, list).restyled)(hp, X, KEY))


def style(x):
    return np.stack([x.mean(axis=(2, 3)), x.std(axis=(2, 3), ddof=1)])


def content(x):
    mean, deviation = style(x)[:, :, :, None, None]
    return (x - mean) / deviation


@pytest.mark.parametrize(
    ("model", "count", "first"),
    [("mlp", 2, (128,)), ("mnist-cnn", 4, (28, 28, 64)), ("resnet18", 4, (7, 7, 64))],
)
def test_every_network_names_its_places_alike(model, count, first):
    places = Task(MODELS[model]().build(None), (28, 28, 3), 2, 2).places
    assert list(places) == ["input", *(f"block{n + 1}" for n in range(count)), "features"]
    assert places["block1"] == first


@pytest.mark.slow
def test_an_edit_sees_each_domain_and_the_network_goes_on_from_it():
    state, (x, y), seen = toy.start("erm", TASK, settings("erm")), toy.examples(TASK, 5), {}

    def edit(name, activations):
        seen[name] = activations
        return activations.at[1].set(0) if name == "block1" else activations

    logits = forward(TASK, state.params, state.stats, Batch(x, y, KEY), edit=edit).logits
    layer, head = jax.device_get((state.params["featurizer"]["layer0"], state.params["classifier"]))
    hidden = np.maximum(x.reshape(3, 5, -1) @ layer["kernel"] + layer["bias"], 0)
    assert_allclose(seen["input"], x)
    assert_allclose(seen["block1"], hidden, atol=1e-6)
    hidden[1] = 0
    assert_allclose(logits, hidden @ head["kernel"] + head["bias"], atol=1e-6)


@pytest.mark.slow
def test_mixstyle_blends_styles_with_another_domains_by_a_beta_share():
    mixed = restyled("mixstyle", mixstyle)
    assert_allclose(content(mixed), content(X), atol=1e-4)

    def shares_with(shift):
        partner = np.roll(style(X), shift, axis=1)
        own, found = style(X) - partner, style(mixed) - partner
        shares = (own * found).sum(axis=(0, 3)) / (own * own).sum(axis=(0, 3))
        return shares if np.allclose(shares[..., None] * own, found, atol=1e-4) else None

    (shares,) = (found for shift in (1, 2) if (found := shares_with(shift)) is not None)
    assert_allclose([shares.mean(), shares.var()], [0.5, 1 / (4 * (2 * 0.3 + 1))], rtol=0.07)
    assert_allclose(restyled("mixstyle", mixstyle, chance=0.0), X)


def test_dsu_adds_noise_as_large_as_the_batchs_spread():
    noisy = restyled("dsu", dsu)
    assert_allclose(abs(content(noisy)), abs(content(X)), atol=1e-2)
    assert_allclose(
        (style(noisy) - style(X)).std(axis=(1, 2)), style(X).std(axis=(1, 2)), rtol=0.07
    )


def test_a_network_without_places_or_a_wrong_name_is_refused():
    class Plain(nn.Module):
        def __call__(self, x, train):
            return x.reshape(len(x), -1)

    check, task = ALGORITHMS["dsu"].check, dataclasses.replace(TASK, featurizer=Plain())
    with pytest.raises(UserError, match="marks no such place"):
        check(task, settings("dsu"))
    assert check(task, settings("dsu", places="features")) is None
    with pytest.raises(UserError, match="Choose from: input, block1, features"):
        check(TASK, settings("dsu", places="block2"))
    with pytest.raises(UserError, match="Choose from: block1, features"):
        check(dataclasses.replace(TASK, has_tokens=True), settings("dsu", places="input"))
