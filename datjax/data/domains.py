"""The one form that every source of data takes."""

from dataclasses import dataclass

import numpy as np

__all__: list[str] = []


@dataclass(frozen=True)
class Pixels:
    """How uint8 images become the network's input: (x / 255 − mean) / std, per channel."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def bounds(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Black and white in the network's units: the range that `clip` keeps."""
        low = tuple(-mean / std for mean, std in zip(self.mean, self.std, strict=True))
        high = tuple((1 - mean) / std for mean, std in zip(self.mean, self.std, strict=True))
        return low, high


IMAGENET = Pixels(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@dataclass(frozen=True, eq=False)
class DomainData:
    """Labelled examples of several domains, one row each, with a domain's rows in a fixed order."""

    domains: tuple[str, ...]
    classes: tuple[str, ...]
    x: np.ndarray  # uint8 [row, height, width, channel]; may be memory-mapped
    y: np.ndarray  # int32 [row], an index into `classes`
    domain: np.ndarray  # int32 [row], an index into `domains`
    pixels: Pixels = Pixels()
    aspect: np.ndarray | None = None  # float32 [row]: width / height before resizing; None is 1

    def rows(self, domain: int) -> np.ndarray:
        return np.flatnonzero(self.domain == domain)
