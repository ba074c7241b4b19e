import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from datjax.models.stem import StemConv, max_pool
from tests.models import textbook

pytestmark = pytest.mark.usefixtures("x64", "strict")


def assert_same_values_and_gradients(tuned, plain, *inputs):
    weights = np.random.default_rng(1).normal(size=jax.eval_shape(plain, *inputs).shape)

    def measure(function, inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, *pull_back(weights)

    results = jax.jit(lambda inputs: (measure(tuned, inputs), measure(plain, inputs)))(inputs)
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("shape", [(8, 11, 3), (9, 6, 2), (1, 1, 1)])
def test_the_stem_is_a_7x7_convolution_of_stride_2(shape):
    rng = np.random.default_rng(0)
    assert_same_values_and_gradients(
        lambda x, kernel: StemConv(5, use_bias=False).apply({"params": {"kernel": kernel}}, x),
        lambda x, kernel: textbook.conv(x, kernel, stride=2),
        rng.normal(size=(2, *shape)),
        rng.normal(size=(7, 7, shape[-1], 5)),
    )


@pytest.mark.parametrize("sides", [(6, 7), (7, 4), (1, 1)])
def test_the_pool_sends_its_gradient_to_the_first_maximum(sides):
    """Three negative levels: most windows have a tie, and padding with zeros would win."""
    x = np.random.default_rng(0).choice([-3.0, -2.0, -1.0], size=(2, *sides, 8))
    assert_same_values_and_gradients(max_pool, textbook.max_pool, x)


def test_the_pool_has_second_derivatives():
    """Penalties on the input gradient need them."""

    def gradient(pool):
        return jax.grad(lambda x: (pool(x) ** 3).sum())

    x = np.random.default_rng(0).normal(size=(1, 4, 5, 2))
    assert_same_values_and_gradients(gradient(max_pool), gradient(textbook.max_pool), x)
