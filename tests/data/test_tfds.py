import socket

import numpy as np
import pytest
from PIL import Image

from datjax.data.domains import Column
from datjax.errors import UserError
from tests.sources import load_data, load_source, open_source

pytest.importorskip("array_record", reason="TFDS installs array_record on Linux only")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))


@pytest.fixture
def options(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class Scans(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=["well", "ill"]),
                "meta": {"site": tfds.features.Text(), "age": np.int64},
                "file_name": tfds.features.Text(),
                "vector": tfds.features.Tensor(shape=(2,), dtype=np.float32),
            }
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, _):
            return {"a": self._generate_examples(range(4)), "b": self._generate_examples([4, 5, 6])}

        def _generate_examples(self, numbers):
            for i in numbers:
                example = {
                    "image": Image.new("RGB", (9 + i, 9), (10 * i, 0, 0)),
                    "label": i % 2 if i < 6 else -1,
                    "meta": {"site": ["Köln", "Oslo"][i // 3 % 2], "age": 40 + i},
                    "file_name": f"{i}.jpg",
                    "vector": [i, 0.5],
                }
                yield i, example

    with monkeypatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        builder = Scans(data_dir=tmp_path, file_format="array_record")
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    return {"data_dir": tmp_path, "label": "label", "domain": "meta/site", "image_size": 8}


def test_images_with_a_domain_feature(options):
    source = open_source("tfds:scans", **options)
    assert (source.name, source.location, source.kind.name) == ("scans", "tfds:scans", "images")
    assert (source.domains, source.counts) == (("Köln", "Oslo"), (3, 3))
    data = load_source(source, **options)
    assert data.x[:, 0, 0, 0].tolist() == [0, 10, 20, 30, 40, 50]
    assert [data.classes[y] for y in data.y] == ["well", "ill"] * 3
    assert "Dropped 1 row" in data.notes[0]
    assert open_source("tfds:scans", **options | {"domain": "split"}).counts == (4, 2)


def test_without_images_the_features_are_a_table(options):
    data = load_data("tfds:scans:1.0.0", **options, ignore=("image", "file_name"))
    assert data.columns == (Column("meta/age"), Column("vector[0]"), Column("vector[1]"))
    np.testing.assert_array_equal(data.x, [[40 + i, i, 0.5] for i in range(6)])


def test_mistakes_are_named(options):
    with pytest.raises(UserError, match=r"tfds:scans has no column 'site'.*'meta/site'"):
        open_source("tfds:scans", **options | {"domain": "site"})
    for name in ["absent", "", "not a name"]:
        with pytest.raises(UserError, match=r"no prepared TFDS data set.*--data-dir"):
            open_source(f"tfds:{name}", **options)
