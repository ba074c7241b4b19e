import colorsys
import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageEnhance

from datjax.data.augment import AUGMENTATIONS, Box, Draws, augment, draw, normalise, transform
from datjax.data.domains import IMAGENET

IMAGE = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
IMAGE[0, :3] = [[0, 0, 0], [255, 255, 255], [90, 90, 90]]  # these have no hue
LUMA = np.array([0.299, 0.587, 0.114])
KEY = jax.random.key(0)
compiled_transform = jax.jit(transform)


def transformed(box=(0, 0, 1, 1), flip=False, amounts=(1, 1, 1, 0), order=range(4), grey=False):
    draws = Draws(Box(*np.float32(box)), flip, np.float32(amounts), np.int32(order), grey)
    return np.asarray(compiled_transform(IMAGE, draws))


def test_neutral_draws_change_nothing():
    assert_allclose(transformed(), IMAGE / 255, atol=1e-5)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("top", "left", "height", "width"), [(1, 3, 9, 11), (4, 0, 8, 16)])
def test_the_crop_is_pillows_crop_and_resize(top, left, height, width, flip):
    crop = Image.fromarray(IMAGE).crop((left, top, left + width, top + height))
    expected = np.asarray(crop.resize((16, 12), Image.Resampling.BILINEAR))
    actual = transformed(np.array([top, left, height, width]) / [12, 16, 12, 16], flip)
    assert_allclose(255 * actual, expected[:, ::-1] if flip else expected, atol=1.01)


@pytest.mark.parametrize("factor", [0.6, 1.4])
@pytest.mark.parametrize(("place", "name"), [(0, "Brightness"), (1, "Contrast"), (2, "Color")])
def test_each_blend_is_pillows(place, name, factor):
    amounts = [1, 1, 1, 0]
    amounts[place] = factor
    expected = getattr(ImageEnhance, name)(Image.fromarray(IMAGE)).enhance(factor)
    assert_allclose(255 * transformed(amounts=amounts), np.asarray(expected), atol=1.5)


def turn_hue(x, turns):
    def turn(rgb):
        hue, saturation, value = colorsys.rgb_to_hsv(*rgb)
        return colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value)

    return np.apply_along_axis(turn, -1, x)


@pytest.mark.parametrize("amounts", [(1.3, 0.7, 1.4, 0.35), (0.8, 1.4, 0.6, -0.2)])
def test_the_jitter_follows_its_formulas_in_every_order(amounts):
    changes = [
        lambda x, factor: factor * x,
        lambda x, factor: factor * x + (1 - factor) * (x @ LUMA).mean(),
        lambda x, factor: factor * x + (1 - factor) * (x @ LUMA)[..., None],
        turn_hue,
    ]
    for order in itertools.permutations(range(4)):
        x = IMAGE / 255
        for kind in order:
            x = changes[kind](x, amounts[kind]).clip(0, 1)
        assert_allclose(transformed(amounts=amounts, order=order), x, atol=1e-5)


def test_grey_is_the_luma_in_all_channels():
    assert_allclose(transformed(grey=True), np.dstack([IMAGE @ LUMA / 255] * 3), atol=1e-5)


N = 4000


@pytest.fixture(scope="module")
def draws():
    """N each for originals that are square, half as wide again, and five times as wide."""
    aspect = np.repeat(np.float32([1, 1.5, 5]), N)
    return jax.device_get(jax.jit(draw, static_argnums=2)(KEY, aspect, AUGMENTATIONS["domainbed"]))


def crop_by_rejection(rng, aspect):
    """A crop of an image of height 1, drawn the plain way."""
    for _ in range(10):
        area, ratio = aspect * rng.uniform(0.7, 1), np.exp(rng.uniform(-1, 1) * np.log(4 / 3))
        height, width = np.sqrt(area / ratio), np.sqrt(area * ratio) / aspect
        if height <= 1 and width <= 1:
            return rng.uniform(0, 1 - height), rng.uniform(0, 1 - width), height, width
    width = min(1, 4 / 3 / aspect)
    return 0, (1 - width) / 2, 1, width


@pytest.mark.parametrize(("part", "aspect"), [(0, 1), (1, 1.5), (2, 5)])
def test_crops_are_distributed_as_by_rejection(draws, part, aspect):
    rng = np.random.default_rng(0)
    expected = np.transpose([crop_by_rejection(rng, aspect) for _ in range(N)])
    for ours, theirs in zip(np.float64(draws.box).reshape(4, 3, N)[:, part], expected, strict=True):
        assert scipy.stats.ks_2samp(ours.round(5), theirs.round(5)).pvalue > 0.001


def test_the_other_draws_have_their_distributions_and_are_independent(draws):
    assert_allclose([draws.flip.mean(), draws.grey.mean()], [0.5, 0.1], atol=0.015)
    for amounts, low in zip(draws.amounts.T, [0.7, 0.7, 0.7, -0.3], strict=True):
        assert scipy.stats.kstest(amounts, "uniform", (low, 0.6)).pvalue > 0.001
    orders, counts = np.unique(draws.order, axis=0, return_counts=True)
    assert_array_equal(orders, list(itertools.permutations(range(4))))
    assert scipy.stats.chisquare(counts).pvalue > 0.001
    columns = [*draws.amounts.T, draws.flip, draws.grey, draws.order[:, 0], draws.box.top]
    assert_allclose(np.corrcoef(columns), np.eye(8), atol=0.04)


@pytest.mark.usefixtures("strict")
def test_each_image_has_its_own_draws_which_the_key_decides():
    batch, aspect = np.stack([IMAGE] * 3), np.ones(3, np.float32)
    apply = jax.jit(lambda key: augment(key, batch, aspect, AUGMENTATIONS["jigen"]))
    first, again, other = (np.asarray(apply(jax.random.key(seed))) for seed in (0, 0, 1))
    assert (first.shape, first.dtype) == (batch.shape, np.float32)
    assert 0 <= first.min() < first.max() <= 1
    assert_array_equal(first, again)
    assert len({image.tobytes() for image in [*first, *other]}) == 6


@pytest.mark.usefixtures("strict")
def test_without_augmentation_the_input_is_imagenets():
    x = jax.jit(lambda images: normalise(augment(KEY, images, None, None), IMAGENET))(IMAGE[None])
    assert_allclose(x[0], (IMAGE / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], atol=1e-6)
