import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from datjax.models.layers import BatchNorm
from datjax.models.resnet import ResNet, conv_norm
from datjax.models.stem import StemConv, max_pool
from tests.models import textbook
from tests.models.probes import random_variables, shapes

X = np.random.default_rng(0).normal(size=(4, 33, 18, 3))


def assert_same_values_and_gradients(network, plain):
    variables = random_variables(network, X)
    stats = variables["batch_stats"]

    def tuned(params, stats, x):
        return network.apply({"params": params, "batch_stats": stats}, x, True, mutable=True)[0]

    def measure(function):
        def loss(params, x):
            features = function(params, stats, x)
            return (features**2).mean(), features

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables["params"], X)

    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-6, 1e-9), measure(tuned), measure(plain))


class Entrance(nn.Module):
    live: bool

    @nn.compact
    def __call__(self, x, train):
        conv = StemConv(8, use_bias=False, name="conv1")
        return nn.relu(conv_norm(x, conv, BatchNorm(name="bn1"), self.live, max_pool)).mean((1, 2))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("live", [False, True])
def test_folding_the_norm_around_the_pool_changes_nothing(live):
    assert_same_values_and_gradients(Entrance(live), lambda *args: textbook.resnet(*args, live))


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("live", [False, True])
def test_the_whole_network_equals_the_textbook_one(live):
    network = ResNet(18, frozen_bn=not live)
    assert_same_values_and_gradients(network, lambda *args: textbook.resnet(*args, live))


@pytest.mark.parametrize(("depth", "count"), [(18, 11_176_512), (50, 23_508_032)])
def test_the_parameter_count_is_torchvisions_without_its_classifier(depth, count):
    params = shapes(ResNet(depth, frozen_bn=True), X)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_only_live_batch_norm_in_training_writes_statistics():
    variables = shapes(ResNet(18, frozen_bn=False), X)

    def apply(frozen_bn, train):
        return jax.eval_shape(lambda v: ResNet(18, frozen_bn).apply(v, X, train), variables)

    assert apply(frozen_bn=True, train=True).shape == (4, 512)
    assert apply(frozen_bn=False, train=False).shape == (4, 512)
    with pytest.raises(Exception, match=r'"batch_stats" is immutable'):
        apply(frozen_bn=False, train=True)
