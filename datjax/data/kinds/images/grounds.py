"""The ground behind a transparent image, which must not hide what is drawn on it."""

import numpy as np
from PIL import Image

from datjax.support.former_rules import Former, FormerRules

WHITE, BLACK, GREY = 255, 0, 128
NEAR = 32  # levels, within which a colour is lost on a ground
FEW = 0.02  # the share of a drawing that a ground may hide, such as a photograph's highlights


def levels(rules: FormerRules) -> tuple[int, ...]:
    """Return the grounds to try, in order."""
    return (WHITE,) if Former.LOSSY_IMAGES in rules else (WHITE, BLACK, GREY)


def flattened(image: Image.Image, grounds: tuple[int, ...]) -> Image.Image:
    """Return an image as RGB, on the first ground that hides little of it, or else the least."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    red, green, blue, opacity = map(np.asarray, image.split())
    low, high = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    little = FEW * opacity.sum()

    def hidden(ground: int) -> float:
        return max(little, opacity[(low > ground - NEAR) & (high < ground + NEAR)].sum())

    ground = Image.new("L", image.size, min(grounds, key=hidden)).convert("RGBA")
    return Image.alpha_composite(ground, image).convert("RGB")
