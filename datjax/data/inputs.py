"""What a trained model is asked about, from files or from memory, as raw rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datjax.data import images
from datjax.data.decoding import decode
from datjax.data.folders import is_image, walk
from datjax.data.options import DataOptions

__all__: list[str] = []


class Inputs(NamedTuple):
    names: Sequence[str]
    raw: np.ndarray


class ImageForm(NamedTuple):
    shape: tuple[int, int, int]
    center_crop: bool
    value_range: images.Range | None


def read_images(
    paths: Sequence[str | Path],
    form: ImageForm,
    options: DataOptions,
    warn: Callable[[str], object],
) -> Inputs:
    files = [
        file
        for path in map(Path, paths)
        for file in (filter(is_image, walk(path)) if path.is_dir() else [path])
    ]
    options = replace(options, image_size=form.shape[0], center_crop=form.center_crop)
    decoded = decode(files, options, options.cache_root, value_range=form.value_range)
    for note in decoded.notes:
        warn(note)
    return Inputs([str(files[i]) for i in decoded.kept], decoded.x)
