"""The features of a frozen model: computed once, and cached in parts so a stop loses little."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from datjax.data.domains import fingerprint
from datjax.data.kinds.base import Preprocessing
from datjax.support.files import Lock, remove_leftovers, replacing
from datjax.training.evaluation import batch_size
from datjax.training.placement import on_devices

PART = 512  # rows
BATCHES_AT_ONCE = 2  # one has work for the device while the other is read, or in a serial step


@partial(jax.jit, static_argnums=(0, 1))
def frozen_features(
    backbone: nn.Module, preprocessing: Preprocessing, variables: Mapping[str, Any], raw: Any
) -> Array:
    """Compute a frozen network's features for one batch of raw inputs."""
    # By default, an accelerator rounds the factors of a float32 product.
    with jax.default_matmul_precision("highest" if _dtype(backbone) == jnp.float32 else None):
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
    """Return the features of all of `raw`, and compute only the parts that the cache lacks.

    `identity` must change whenever `raw` does. Processes that ask at once share the work.
    """
    about = (identity, preprocessing.model_dump_json(), repr(backbone))
    folder = cache / "features" / fingerprint(about, *jax.tree.leaves(variables))[:32]
    folder.mkdir(parents=True, exist_ok=True)
    size = min(PART, batch_size(preprocessing.work_shape, on_devices(1), len(raw)))
    variables = _with_matrices_in(_dtype(backbone), variables)
    parts: dict[int, np.ndarray] = {}

    def compute(first: int) -> np.ndarray:
        rows = first + preprocessing.order(raw[first : first + PART])
        network = partial(frozen_features, backbone, preprocessing, variables)

        def of_batch(batch: np.ndarray) -> np.ndarray:
            inputs = preprocessing.trimmed(raw[np.resize(batch, size)])
            return np.asarray(network(inputs), np.float32)[: len(batch)]

        batches = []
        with ThreadPoolExecutor(BATCHES_AT_ONCE) as threads:
            for features in threads.map(of_batch, np.split(rows, range(size, len(rows), size))):
                batches.append(features)
                on_rows(sum(map(len, [*parts.values(), *batches])))
        return np.concatenate(batches)[np.argsort(rows)]

    firsts = range(0, len(raw), PART)
    for wait in (False, True):  # at first, pass over the parts that others are computing
        for first in sorted(set(firsts) - set(parts)):
            with suppress(filelock.Timeout), Lock(folder / f".{first}.lock").acquire(blocking=wait):
                parts[first] = _read_or_compute(folder / f"{first}.npz", partial(compute, first))
    return np.concatenate([parts[first] for first in firsts])


def _read_or_compute(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Read a part's features, or compute and store them if its file is missing or damaged."""
    # It may be missing or damaged, and NumPy, zipfile and zlib each have their error.
    with suppress(Exception), np.load(path) as stored:  # a zip file, whose checksums reveal damage
        return stored["features"]
    remove_leftovers(path.parent, path.name)
    features = compute()
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, features=features)
    return features


def _dtype(backbone: nn.Module) -> np.dtype:
    return jnp.dtype(getattr(backbone, "dtype", None) or jnp.float32)


def _with_matrices_in(dtype: np.dtype, variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """Put the variables on the device, with the dense layers' matrices cast once for all."""
    return jax.device_put(
        jax.tree.map(
            lambda v: v.astype(dtype) if v.ndim == 2 and v.dtype == np.float32 else v, variables
        )
    )
