"""The features of a frozen model: computed once, and cached in parts so a stop loses little."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax import Array

from datjax.data.domains import fingerprint
from datjax.data.preprocessing import Preprocessing
from datjax.files import Lock, replacing
from datjax.training.evaluation import batch_size
from datjax.training.placement import on_devices

PART = 512  # rows


@partial(jax.jit, static_argnums=(0, 1))
def frozen_features(
    backbone: nn.Module, preprocessing: Preprocessing, variables: Mapping[str, Any], raw: Any
) -> Array:
    return backbone.apply(variables, preprocessing.apply(raw), train=False)  # type: ignore[return-value]


def cached_features(
    backbone: nn.Module,
    preprocessing: Preprocessing,
    variables: Mapping[str, Any],
    raw: np.ndarray,
    identity: str,
    cache: Path,
    on_rows: Callable[[int], object],
) -> np.ndarray:
    """`identity` must change whenever `raw` does."""
    about = (identity, preprocessing.model_dump_json(), repr(backbone))
    folder = cache / "features" / fingerprint(about, *jax.tree.leaves(variables))[:32]
    folder.mkdir(parents=True, exist_ok=True)
    size = min(PART, batch_size(preprocessing.input_shape, on_devices(1), len(raw)))
    variables, parts = jax.device_put(variables), []

    def compute(rows: np.ndarray) -> np.ndarray:
        padded = raw[np.resize(rows, size)]
        features = np.asarray(frozen_features(backbone, preprocessing, variables, padded))
        on_rows(int(rows[-1]) + 1)
        return features[: len(rows)]

    for first in range(0, len(raw), PART):
        path, rows = folder / f"{first}.npz", np.arange(first, min(first + PART, len(raw)))
        with Lock(folder / ".lock"):
            try:
                with np.load(path) as stored:  # a zip file, whose checksums reveal damage
                    parts.append(stored["features"])
            except Exception:  # missing or damaged: NumPy, zipfile and zlib each have their error
                batches = np.split(rows, range(size, len(rows), size))
                parts.append(np.concatenate([compute(batch) for batch in batches]))
                with replacing(path) as temporary, temporary.open("wb") as file:
                    np.savez(file, features=parts[-1])
    return np.concatenate(parts)
