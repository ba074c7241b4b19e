"""How a picture of any shape becomes a network's square input. Only sizes are worked out here."""

from typing import Any, Literal, NamedTuple

import numpy as np

from datjax.support.messages import counted

# Pillow's filters, in the order of their numbers
Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Size = tuple[int, int]  # a width and a height


class Framing(NamedTuple):
    """The settings that fit a picture to a square. The defaults squash it, as DomainBed does."""

    keep_aspect: bool = False
    center_crop: bool = False  # without it, a picture that keeps its aspect gets grey bars
    crop_pct: float = 224 / 256  # the share of the shorter side that such a crop keeps
    resample: Resample = "bilinear"

    @classmethod
    def of(cls, holder: Any) -> "Framing":
        """Return the framing in options or a preprocessing, which have fields of these names."""
        return cls(*(getattr(holder, name) for name in cls._fields))

    def side_before_crop(self, size: int) -> int:
        """Return the side to which a square picture is resized, for an input of this size."""
        return round(size / self.crop_pct) if self.center_crop else size

    def layout(self, picture: Size, size: int) -> tuple[Size, Size]:
        """Return the size to resize a picture to, and where the input's top left lies in that."""
        side = self.side_before_crop(size)
        if not self.keep_aspect:
            start = round((side - size) / 2)
            return (side, side), (start, start)
        edge = min(picture) if self.center_crop else max(picture)
        width, height = (max(1, side * length // edge) for length in picture)
        return (width, height), ((width - size) // 2, (height - size) // 2)

    def notes(self, aspects: np.ndarray, unless_above: float = 1) -> tuple[str, ...]:
        """Say how much is cropped from pictures of these widths over heights.

        Nothing is said while each keeps at least the share `unless_above` of its area.
        """
        kept = self.crop_pct**2 * np.minimum(aspects, 1 / aspects)
        if not (self.keep_aspect and self.center_crop and (kept < unless_above).any()):
            return ()
        least = f", and {kept.min():.0%} at the least" if np.ptp(kept) > 0.01 else ""
        return (
            f"The model sees only the centre of {counted(len(kept), 'image')}: {kept.mean():.0%} "
            f"of the area{least}. If the edges matter, train with the setting center_crop=false.",
        )
