"""What 8-bit RGB cannot hold of some image files, in words for the user."""

from collections.abc import Iterator, Sequence

import numpy as np

from datjax.data.kinds.images.formats import Range, Survey
from datjax.support.messages import abbreviate_list, counted

MARGIN = 0.1  # of a model's range, by which an image may pass it without a word


def tabulated(surveys: Sequence[Survey]) -> dict[str, np.ndarray]:
    """Return what `loss_notes` needs of these files, as arrays that a cache can store."""
    ranges = [survey.robust_range or (np.nan, np.nan) for survey in surveys]
    return {
        "animated": np.array([survey.animated for survey in surveys], bool),
        "unused_bands": np.array([survey.has_unused_bands for survey in surveys], bool),
        "robust_ranges": np.array(ranges, np.float64).reshape(-1, 2),
    }


def loss_notes(
    names: Sequence[object], table: dict[str, np.ndarray], value_range: Range | None
) -> Iterator[str]:
    """Yield warnings about the files that lose frames, bands or values."""
    if animated := [names[row] for row in np.flatnonzero(table["animated"]).tolist()]:
        count = counted(len(animated), "animated or multi-page file")
        yield f"Only the first frame is used of {count}: {abbreviate_list(animated)}."
    if banded := [names[row] for row in np.flatnonzero(table["unused_bands"]).tolist()]:
        count = counted(len(banded), "file")
        yield f"Only the first three bands are used of {count}: {abbreviate_list(banded)}."
    yield from range_notes(table["robust_ranges"], value_range)


def range_notes(ranges: np.ndarray, value_range: Range | None) -> Iterator[str]:
    """Yield a warning if images with these ranges, `[image, 2]`, do not fit a model's."""
    lows, highs = ranges[~np.isnan(ranges[:, 0])].T
    if not len(lows):
        return
    if value_range is None:
        yield (
            f"The model trained on 8-bit images, so each of {counted(len(lows), 'deeper image')} "
            "is scaled from its own darkest pixel to its brightest."
        )
        return
    low, high = value_range
    margin = MARGIN * (high - low)
    if outside := int(np.sum((lows < low - margin) | (highs > high + margin))):
        yield (
            f"Values below {low:g} become black, and those above {high:g} white, in "
            f"{counted(outside, 'image')}. They reach from {lows.min():g} to {highs.max():g}."
        )
