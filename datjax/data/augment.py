"""The benchmark's training augmentation, on the device.

Random resized crop, horizontal flip, colour jitter and greyscale, by torchvision's formulas. Each
image has its own draws. Nothing mixes rows or branches, so a batch can be sharded by row.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from datjax.data.domains import Pixels


@dataclass(frozen=True)
class Augmentation:
    """How strongly images are cropped and recoloured, and how often flipped or greyed."""

    min_area: float  # the least share of the image that a crop keeps
    jitter: float
    flip_probability: float = 0.5
    grey_probability: float = 0.1


AUGMENTATIONS: dict[str, Augmentation | None] = {
    "none": None,
    "crops": Augmentation(min_area=0.7, jitter=0, flip_probability=0, grey_probability=0),
    "domainbed": Augmentation(min_area=0.7, jitter=0.3),
    "jigen": Augmentation(min_area=0.8, jitter=0.4),
}

CROP_TRIES = 10
MAX_CROP_ASPECT = 4 / 3
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
ORDERS = np.array(list(itertools.permutations(range(4))), np.int32)

Planes = tuple[Array, ...]  # red, green and blue, each [height, width]


class Box(NamedTuple):
    """A box is a crop, in shares of the image's height and width."""

    top: Array
    left: Array
    height: Array
    width: Array


class Draws(NamedTuple):
    """All that is random about one image's augmentation."""

    box: Box
    flip: Array
    amounts: Array  # the factors of brightness, contrast and saturation; the hue's shift in turns
    order: Array  # a permutation of BRIGHTNESS, CONTRAST, SATURATION, HUE
    grey: Array


def augment(key: Array, images: Array, aspect: Array, augmentation: Augmentation | None) -> Array:
    """Augment uint8 images `[n, height, width, 3]`, and return them as float32 in [0, 1].

    `aspect` is each original's width over its height.
    """
    chex.assert_type(images, jnp.uint8)
    if augmentation is None:
        return images.astype(jnp.float32) / 255
    chex.assert_shape(images, (None, None, None, 3))
    chex.assert_shape(aspect, images.shape[:1])
    return jax.vmap(transform)(images, draw(key, aspect, augmentation))


def normalise(images01: Array, pixels: Pixels) -> Array:
    """Standardise each channel of images that lie in [0, 1]."""
    mean, std = (
        jnp.array(values, images01.dtype, ndmin=images01.ndim)
        for values in (pixels.mean, pixels.std)
    )
    return (images01 - mean) / std


# Drawing


def draw(key: Array, aspect: Array, augmentation: Augmentation) -> Draws:
    """Draw the augmentation of each image in a batch."""
    n, jitter = len(aspect), augmentation.jitter
    # One call for all the numbers, since each call of the generator is slow to compile.
    uniform = jax.random.uniform(key, (n, 2 * CROP_TRIES + 9), jnp.float32)
    amounts, (flip, grey, order), crop = uniform[:, :4], uniform[:, 4:7].T, uniform[:, 7:]
    return Draws(
        box=_crop_box(crop, aspect.astype(jnp.float32), augmentation.min_area),
        flip=flip < augmentation.flip_probability,
        amounts=jnp.array([[1, 1, 1, 0]], jnp.float32) + jitter * (2 * amounts - 1),
        order=jnp.asarray(ORDERS)[(order * len(ORDERS)).astype(jnp.int32)],
        grey=grey < augmentation.grey_probability,
    )


def _crop_box(uniform: Array, aspect: Array, min_area: float) -> Box:
    """Return the first of ten boxes that fits the original, or else the largest centred one."""
    position, (area, shape) = uniform[:, :2], jnp.split(uniform[:, 2:], 2, axis=1)
    area = min_area + (1 - min_area) * area
    # A box's width over its height, once both are shares of the image's own.
    ratio = jnp.exp(math.log(MAX_CROP_ASPECT) * (2 * shape - 1)) / aspect[:, None]
    tries = jnp.sqrt(jnp.stack([area / ratio, area * ratio], axis=-1))
    fits = (tries <= 1).all(axis=-1)
    first = jnp.take_along_axis(tries, fits.argmax(axis=1)[:, None, None], axis=1)[:, 0]
    largest = jnp.minimum(MAX_CROP_ASPECT * jnp.stack([aspect, 1 / aspect], axis=-1), 1)
    any_fits = fits.any(axis=1, keepdims=True)
    size = jnp.where(any_fits, first, largest)
    corner = (1 - size) * jnp.where(any_fits, position, 0.5)
    return Box(top=corner[:, 0], left=corner[:, 1], height=size[:, 0], width=size[:, 1])


# Applying, to one image


def transform(image: Array, draws: Draws) -> Array:
    """Apply one image's draws to it."""
    box = draws.box
    planes = jnp.moveaxis(image, -1, 0)
    planes = _stretch(planes, 1, box.top, box.height, reverse=False)
    planes = _stretch(planes, 2, box.left, box.width, reverse=draws.flip)
    rgb = _jitter(tuple(planes / 255), draws.amounts, draws.order)
    grey = _luma(rgb)
    return jnp.stack([jnp.where(draws.grey, grey, plane) for plane in rgb], axis=-1).clip(0, 1)


def _stretch(planes: Array, axis: int, start: Array, share: Array, reverse: Array | bool) -> Array:
    """Stretch part of an axis bilinearly over all of it. Enlarging needs no antialiasing."""
    size = planes.shape[axis]
    centres = jnp.arange(size, dtype=jnp.float32) + 0.5
    centres = jnp.where(reverse, size - centres, centres)
    # Like a crop followed by a resize, this reads nothing outside the box.
    source = start * size + jnp.clip(centres * share - 0.5, 0, jnp.maximum(share * size - 1, 0))
    below, above = (
        jnp.take(planes, source.astype(jnp.int32) + offset, axis, mode="clip").astype(jnp.float32)
        for offset in (0, 1)
    )
    weight = jnp.expand_dims(source % 1, [other for other in range(3) if other != axis])
    return below + weight * (above - below)


def _jitter(rgb: Planes, amounts: Array, order: Array) -> Planes:
    """Change the brightness, contrast, saturation and hue, in the given order.

    The hue is the costly one, so it runs once, between two rounds of the other three. Each of
    those acts in one round, and has the factor 1 in the other.
    """
    hue_place = jnp.argmax(order == HUE).astype(jnp.int32)
    places = jnp.arange(3, dtype=jnp.int32)
    early = places < hue_place
    kinds = jnp.where(early, order[:3], order[1:])
    for kind, factor in zip(kinds, jnp.where(early, amounts[kinds], 1), strict=True):
        rgb = _blend(rgb, kind, factor)
    rgb = _turn_hue(rgb, amounts[HUE])
    for kind, factor in zip(kinds, jnp.where(early, 1, amounts[kinds]), strict=True):
        rgb = _blend(rgb, kind, factor)
    return rgb


def _blend(rgb: Planes, kind: Array, factor: Array) -> Planes:
    """Scale the distance from black, from the image's mean grey, or from each pixel's grey."""
    grey = _luma(rgb)
    origin = jnp.where(kind == SATURATION, grey, jnp.where(kind == CONTRAST, grey.mean(), 0))
    return tuple(jnp.clip(factor * plane + (1 - factor) * origin, 0, 1) for plane in rgb)


def _turn_hue(rgb: Planes, turns: Array) -> Planes:
    """Shift the hue, by going through HSV and back with the hue in sixths of a turn."""
    red, green, blue = rgb
    value = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = value - jnp.minimum(jnp.minimum(red, green), blue)
    hue = jnp.where(
        value == red,
        green - blue,
        jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / jnp.maximum(chroma, 1e-12)

    def channel(own_hue: int) -> Array:
        offset = hue + 6 * turns - own_hue
        distance = jnp.abs(offset - 6 * jnp.round(offset / 6))
        return value - chroma * jnp.clip(distance - 1, 0, 1)

    return channel(0), channel(2), channel(4)


def _luma(rgb: Planes) -> Array:
    """Return each pixel's grey."""
    red, green, blue = rgb
    return 0.299 * red + 0.587 * green + 0.114 * blue
