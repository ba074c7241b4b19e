"""The kinds of file of which each is one example, known by their extensions."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from datjax.former_rules import Former, FormerRules


class Medium(NamedTuple):
    kind: Literal["images", "audio"]
    noun: str
    extensions: Callable[[], frozenset[str]]

    def has(self, path: Path) -> bool:
        return path.suffix.lower() in self.extensions()

    def __str__(self) -> str:
        return ", ".join(sorted(self.extensions()))


def _listed(names: str) -> Callable[[], frozenset[str]]:
    found = frozenset(f".{name}" for name in names.split())
    return lambda: found


@functools.cache
def _of_pillow() -> frozenset[str]:
    from PIL import Image

    from datjax.data.images.formats import readers

    known = readers()
    return frozenset(end for end, name in Image.registered_extensions().items() if name in known)


USUAL_IMAGES = Medium("images", "image", _listed("bmp gif jfif jpeg jpg pgm png ppm tif tiff webp"))
IMAGES = USUAL_IMAGES._replace(extensions=_of_pillow)
SOUNDS = Medium("audio", "recording", _listed("aif aiff au caf flac mp3 oga ogg opus w64 wav wave"))
MEDIA: dict[str, Medium] = {medium.kind: medium for medium in (IMAGES, SOUNDS)}


def medium_of(paths: Sequence[Path], former_rules: FormerRules = ()) -> Medium:
    """Return the medium that most of the files belong to."""
    if Former.PLAIN_IMAGES in former_rules:
        return USUAL_IMAGES
    return max(MEDIA.values(), key=lambda medium: sum(map(medium.has, paths)))
