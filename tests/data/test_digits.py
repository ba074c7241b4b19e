import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from datjax.data.benchmarks import digits, mnist
from datjax.errors import UserError
from tests.layouts import idx, write_mnist
from tests.sources import data_options, load_data, open_source


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return data_options(data_dir=write_mnist(tmp_path_factory.mktemp("mnist"), 9000, 1000))


def by_domain(data, values):
    return [values[data.domain == i].mean() for i in range(len(data.domains))]


def colour(data):
    return data.x.sum((1, 2)).argmax(axis=1)


def contents(images):
    return sorted(image.tobytes() for image in images)


@pytest.mark.parametrize(
    ("load", "counts", "step"),
    [
        (digits.coloured_mnist, [3334, 3333, 3333], 1),
        (digits.coloured_mnist_irm, [3750, 3750, 1500], 2),
    ],
)
def test_coloured_digits_have_their_noise_and_their_cue(options, load, counts, step):
    data = load(options, 0)
    assert_array_equal(np.bincount(data.domain), counts)
    assert not data.x.min(axis=-1).any()
    ink = data.x.max(axis=-1)
    assert contents(ink) == contents(mnist.load(options).images[: sum(counts), ::step, ::step])
    digit = (step * ink.sum(axis=2).argmax(axis=1) - 4) // 2
    assert_allclose(by_domain(data, data.y != (digit < 5)), 0.25, atol=0.03)
    assert_allclose(by_domain(data, data.y != colour(data)), [0.1, 0.2, 0.9], atol=0.025)

    grey = load(data_options(data_dir=options.data_dir, grey=True), 0)
    assert_array_equal(grey.x, np.stack([ink, ink], axis=-1))
    assert_array_equal(grey.y, data.y)


def test_the_trial_alone_decides_the_draws(options):
    first, again, other = (digits.coloured_mnist(options, trial) for trial in (0, 0, 1))
    assert np.array_equal(first.x, again.x) and np.array_equal(first.y, again.y)
    assert (first.y != other.y).mean() > 0.4
    assert first.fingerprint == other.fingerprint


def test_rotation_is_pillows_and_counter_clockwise(tmp_path):
    write_mnist(tmp_path, 12, 0)
    options = data_options(data_dir=tmp_path)
    data, pool = digits.rotated_mnist(options, 0), mnist.load(options)
    assert data.domains == ("0", "15", "30", "45", "60", "75")
    middle = np.s_[5:23, 5:23]  # Pillow does not blend with the zeros outside
    for x, y, domain in zip(data.x, data.y, data.domain, strict=True):
        candidates = (
            Image.fromarray(image).rotate(15 * domain, Image.Resampling.BILINEAR)
            for image in pool.images[pool.digits == y]
        )
        assert min(np.abs(np.int32(image) - x[..., 0])[middle].max() for image in candidates) <= 1
    assert not data.x[data.domain == 3, 0, 0].any()


def test_tinted_digits_have_a_faint_cue_and_no_image_in_two_domains():
    data = digits.tinted_digits(data_options(), 0)
    assert_array_equal(np.bincount(data.domain), open_source("tinted-digits").counts)
    assert_allclose(by_domain(data, data.y != colour(data)), [0.1, 0.2, 0.5, 0.9], atol=0.015)
    assert_array_equal(np.unique(data.x.min(axis=(1, 2))), np.round([255 * 0.2, 255 * 0.25]))
    grey = digits.tinted_digits(data_options(grey=True), 0)
    assert_array_equal(grey.x[..., 0], data.x.min(axis=-1))
    assert sum(len(set(contents(grey.x[grey.rows(i)]))) for i in range(4)) == 1797
    assert len(set(contents(grey.x))) == 1797


# MNIST's files


@pytest.mark.parametrize("below", ["", "mnist", "MNIST/raw", "MNIST/MNIST/raw"])
def test_mnist_is_found_where_other_tools_put_it(tmp_path, below):
    folder = write_mnist(tmp_path / below)
    plain, dotted, _, _ = sorted(folder.iterdir())
    plain.write_bytes(gzip.decompress(plain.read_bytes()))
    dotted.rename(folder / dotted.stem.replace("-idx", ".idx"))
    pool = mnist.load(data_options(data_dir=tmp_path))
    assert_array_equal(pool.digits, np.arange(300) % 10)
    assert_array_equal(pool.images.sum(axis=2).argmax(axis=1), 4 + 2 * pool.digits)
    assert "not the official MNIST" in pool.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "only part of MNIST. Add train-labels"),
        (b"", "train-labels.*incomplete"),
        (b"<html>Not found</html>", "train-labels.*not an idx file"),
        (gzip.compress(bytes(99), mtime=0)[:-9], "train-labels.*damaged"),
        (idx(np.zeros(240, np.uint8))[:-1], "train-labels.*incomplete"),
        (idx(np.zeros(239, np.uint8)), "one label from 0 to 9 for each image"),
        (idx(np.full(240, 10, np.uint8)), "one label from 0 to 9 for each image"),
    ],
    ids=["absent", "empty", "web page", "cut gzip", "cut idx", "too few", "no digit"],
)
def test_a_bad_mnist_file_is_named(tmp_path, content, message):
    file = write_mnist(tmp_path) / "train-labels-idx1-ubyte.gz"
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(UserError, match=message):
        mnist.load(data_options(data_dir=tmp_path))


def test_a_mistyped_data_folder_starts_no_download(tmp_path):
    with pytest.raises(UserError, match=r"no folder .*typo"):
        mnist.load(data_options(data_dir=tmp_path / "typo"))


@pytest.mark.parametrize("name", ["cmnist", "cmnist-irm", "rotated-mnist"])
def test_the_real_mnist_gives_the_published_counts(real_data, name):
    data = load_data(name, data_dir=real_data)
    assert_array_equal(np.bincount(data.domain), open_source(name).counts)
    assert data.notes == ()
