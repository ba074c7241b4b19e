"""The published image sets, on tiny copies of their layouts."""

import collections
import shutil
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from datjax.data.benchmarks import nico
from datjax.errors import UserError
from tests.layouts import FOLDERS, write_folder, write_image, write_tiny
from tests.sources import data_options, load_data, open_source


def load(name, data_dir):
    return load_data(name, data_dir=data_dir, image_size=8)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name == "domainnet")) for name in FOLDERS],
)
def test_each_layout_loads_in_the_published_order(name, tmp_path):
    folder, (_, domains, classes) = write_tiny(name, tmp_path), FOLDERS[name]
    data = load(name, tmp_path)
    assert data.domains == open_source(name).domains
    assert list(data.classes) == classes
    places = [folder / domains[d] / classes[y] for d, y in zip(data.domain, data.y, strict=True)]
    assert [file.parent for file in data.files] == places
    assert len(places) == len(list(folder.rglob("*.jpg")))
    assert ("duplicates" if name == "domainnet" else "differ from the published") in data.notes[0]


def test_another_cut_that_is_in_use_gives_no_warning(tmp_path):
    count = len(list(write_tiny("terra", tmp_path).rglob("*.jpg")))
    options = data_options(data_dir=tmp_path, image_size=8)
    files = open_source("terra").load.__self__
    assert files.other_total == 24_330
    assert replace(files, other_total=count).load(options, 0).notes == ()
    assert "differ" in replace(files, other_total=count + 1).load(options, 0).notes[0]


def test_a_copy_may_have_other_spellings_extra_folders_and_cut_files(tmp_path):
    folder = write_tiny("pacs", tmp_path).rename(tmp_path / "pacs")
    (folder / "art_painting").rename(folder / "Art Painting")
    write_image(folder / "splits" / "dog" / "0.jpg")
    cut = write_image(folder / "photo" / "dog" / "0.jpg", (64, 64))
    cut.write_bytes(cut.read_bytes()[:-200])
    for data_dir in (tmp_path, folder):
        assert_array_equal(np.bincount(load("pacs", data_dir).domain), [21] * 4)


def test_a_copy_that_is_absent_or_another_set_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"PACS that holds art_painting.*data download pacs"):
        load("pacs", tmp_path)
    folder = write_tiny("pacs", tmp_path)
    write_image(folder / "photo" / "cat" / "0.jpg")
    with pytest.raises(UserError, match=r"'cat' .* is not one of pacs's"):
        load("pacs", tmp_path)
    shutil.rmtree(folder / "sketch")
    (folder / "sketch").mkdir()
    with pytest.raises(UserError, match="no class/image of sketch"):
        load("pacs", tmp_path)
    write_folder(tmp_path / "office_home", FOLDERS["office-home"][1])
    with pytest.raises(UserError, match="has 65 classes, but there are 2"):
        load("office-home", tmp_path)


def test_a_sample_of_the_real_pacs(real_data):
    data = load("pacs", real_data / "pacs_sample")
    assert_array_equal(np.bincount(7 * data.domain + data.y), [10] * 28)
    brightness = [data.x[data.rows(domain)].mean() for domain in range(4)]
    assert data.domains[np.argmax(brightness)] == "sketch"


# NICO


def split_rows(domain):
    return [line.split(",") for line in (nico.SPLIT / f"env_{domain}.csv").read_text().split()]


def test_nicos_split_has_the_published_counts_and_no_leak():
    usual = {"animal": ("in_forest", "on_grass"), "vehicle": ("on_beach", "on_snow")}
    counts = {"train1": (400, 10), "train2": (390, 20), "val": (50, 50), "test": (10, 90)}
    for domain, (common, rare) in counts.items():
        pairs = collections.Counter((label, context) for _, _, context, label in split_rows(domain))
        assert len(pairs) == 8
        for (label, context), count in pairs.items():
            assert count == (common if context in usual[label] else rare)
    assert len({path for domain in counts for path, *_ in split_rows(domain)}) == 4080


@pytest.mark.slow
def test_nico_as_downloaded_loads_with_the_built_in_split(tmp_path):
    content = write_image(tmp_path / "one.jpg").read_bytes()
    for domain in nico.DOMAINS:
        for path, *_, label in split_rows(domain):
            *folders, name = path.split("\\")
            file = tmp_path / "NICO" / label.title() / "/".join(folders).replace("_", " ") / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    data = load("nico", tmp_path)
    assert_array_equal(np.bincount(2 * data.domain + data.y), [820] * 4 + [200] * 4)
    assert data.notes == ()


def test_nico_in_oodbenchs_layout_keeps_its_own_split(tmp_path):
    folder = write_tiny("nico", tmp_path)
    (folder / "moved").mkdir()
    (folder / "Animal").rename(folder / "moved" / "images")
    (folder / "moved").rename(folder / "animal")
    data = load("nico", tmp_path)
    assert data.domains == ("train1", "train2", "val", "test")
    assert_array_equal(data.y, ["bus" in file.parts for file in data.files])
    assert_array_equal(np.bincount(data.domain), [20] * 4)
    assert "not OoD-Bench's corrected split" in data.notes[0]


def test_what_nico_lacks_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot be downloaded automatically.*not NICO\+\+"):
        load("nico", tmp_path)
    folder = write_tiny("nico", tmp_path)
    (folder / "Vehicle" / "bus" / "on snow" / "val3.jpg").unlink()
    with pytest.raises(UserError, match=r"lacks 1 image .* vehicle/bus/on_snow/val3\.jpg"):
        load("nico", tmp_path)
    (folder / "mixed_split_corrected" / "env_val.csv").write_text("a,b\n")
    with pytest.raises(UserError, match=r"env_val\.csv.*built-in split"):
        load("nico", tmp_path)
