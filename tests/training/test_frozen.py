from concurrent.futures import ThreadPoolExecutor

import filelock
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from datjax.data.domains import Pixels
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.kinds.images import ImagePreprocessing
from datjax.models.mlp import MLP
from datjax.models.vit import ViT
from datjax.models.weights import find_weights, load_pretrained
from datjax.training import frozen
from tests.models.probes import random_variables, shapes

RAW = np.random.default_rng(0).normal(size=(21, 5)).astype(np.float32)
AS_IS = ArrayPreprocessing(raw_shape=(5,), mean=(0,) * 5, std=(1,) * 5)
FULL, HALF = MLP(8, 2), MLP(8, 2, dtype=jnp.bfloat16)


@pytest.fixture(scope="module")
def variables():
    return random_variables(FULL, RAW)


@pytest.fixture
def features(monkeypatch, tmp_path, variables):
    """Three parts, each of several batches, with a short last part and a short last batch."""
    monkeypatch.setattr(frozen, "PART", 8)
    monkeypatch.setattr(frozen, "batch_size", lambda *_: 3)
    return lambda backbone=FULL, on_rows=lambda _: None: frozen.cached_features(
        backbone, AS_IS, variables, RAW, "rows", tmp_path, on_rows
    )


def test_each_precision_has_its_own_features_in_float32(features, variables):
    full, half = features(FULL), features(HALF)
    assert full.dtype == half.dtype == np.float32
    assert_allclose(full, FULL.apply(variables, RAW, train=False), atol=1e-5)
    assert 1e-4 < np.linalg.norm(half - full) / np.linalg.norm(full) < 0.02


def test_only_a_damaged_part_is_computed_again(features, tmp_path):
    done = []
    first = features(on_rows=done.append)
    assert done == [3, 6, 8, 11, 14, 16, 19, 21]
    next(tmp_path.rglob("8.npz")).write_bytes(b"cut short")
    done.clear()
    assert_array_equal(features(on_rows=done.append), first)
    assert done == [11, 14, 16]


def test_a_part_that_another_is_computing_is_passed_over_and_then_read(features, tmp_path):
    expected, done = features(), []
    (folder,) = (tmp_path / "features").iterdir()
    others = (folder / "0.npz").read_bytes()
    for part in folder.glob("*.npz"):
        part.unlink()
    lock = filelock.FileLock(folder / ".0.lock", thread_local=False)

    def on_rows(rows):
        done.append(rows)
        if rows == len(RAW) - 8:  # the other finishes only after all the rest is computed
            (folder / "0.npz").write_bytes(others)
            lock.release()

    with ThreadPoolExecutor(1) as thread, lock:
        found = thread.submit(features, on_rows=on_rows).result(timeout=120)
    assert_array_equal(found, expected)
    assert done == [3, 6, 8, 11, 13]


@pytest.mark.parametrize(("backbone", "highest"), [(FULL, True), (HALF, False)])
def test_float32_products_are_not_rounded_on_a_gpu(variables, backbone, highest):
    traced = frozen.frozen_features.trace(backbone, AS_IS, variables, RAW)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    first, *later = ("HIGHEST" in line for line in lines if "dot_general" in line)
    assert first and set(later) == {highest}  # the first layer is never rounded


@pytest.mark.slow
def test_dinov2_in_bfloat16_stays_near_float32_on_real_images(real_data, tmp_path):
    files = sorted((real_data / "pacs_sample").glob("*/*/*"))[::35]
    images = np.stack([Image.open(file).convert("RGB").resize((224, 224)) for file in files])
    pixels = Pixels((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    form = ImagePreprocessing(raw_shape=images.shape[1:], pixels=pixels)
    path = find_weights("facebook/dinov2-small")
    weights = load_pretrained(shapes(ViT(), form.apply(images)), path)
    full, half = (
        frozen.cached_features(ViT(dtype=dtype), form, weights, images, "", tmp_path, int)
        for dtype in (None, jnp.bfloat16)
    )
    errors = np.linalg.norm(half - full, axis=1) / np.linalg.norm(full, axis=1)
    assert errors.min() > 0 and errors.max() < 0.03
