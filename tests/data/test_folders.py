import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from datjax.data.kinds import known_media
from datjax.data.listings.folders import list_folder, load_listing
from datjax.errors import UserError
from tests.layouts import write_folder, write_image
from tests.sources import data_options, load_data


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "photos")


def load(root, **options):
    return load_listing(list_folder(root, known_media()), data_options(image_size=16, **options))


def test_rows_are_sorted_as_strings_and_keep_their_labels(tmp_path):
    data = load(write_folder(tmp_path, ["9", "10"], ["é [b]", "Z"], per_class=11))
    assert (data.domains, data.classes) == (("10", "9"), ("Z", "é [b]"))
    assert [file.stem for file in data.files[:4]] == ["0", "1", "10", "2"]
    assert len(data.files) == 44
    for x, y, domain, file in zip(data.x, data.y, data.domain, data.files, strict=True):
        assert file.parent == tmp_path / data.domains[domain] / data.classes[y]
        assert_array_equal(x, Image.open(file))
    assert data.notes == ()


def test_upper_case_and_nested_images_count_and_strays_do_not(root):
    for name in ["a/cat/X.JPG", "a/cat/2019/y.Png", ".cache/cat/z.jpg", "__MACOSX/cat/z.jpg"]:
        write_image(root / name)
    for name in [".DS_Store", "a/cat/._0.jpg", "a/dog/Thumbs.db", "b/dog/notes.txt", "README"]:
        (root / name).write_text("no image")
    (root / "unused").mkdir()
    data = load(root)
    assert (data.domains, len(data.x)) == (("a", "b"), 10)
    folders, files = data.notes
    assert folders.startswith("Ignored 1 folder") and "'unused'" in folders
    assert files.startswith("Ignored 2 files") and "README, b/dog/notes.txt" in files


def test_a_missing_class_does_not_shift_the_labels(root):
    shutil.rmtree(root / "b" / "cat")
    data = load(root)
    assert_array_equal(data.y[data.rows(1)], [1, 1])
    assert data.notes == ("Domain 'b' has no image of class 'cat'.",)


def test_a_skipped_file_takes_its_label_with_it(root):
    (root / "a" / "cat" / "1.jpg").write_bytes(b"")
    data = load(root, skip_corrupt=True)
    assert_array_equal([data.domain, data.y], [[0, 0, 0, 1, 1, 1, 1], [0, 1, 1, 0, 0, 1, 1]])
    for file in root.glob("b/*/*"):
        file.write_bytes(b"")
    with pytest.raises(UserError, match=r"Domain 'b' .* no image that can be read"):
        load(root, skip_corrupt=True)


def test_links_are_followed_but_not_in_circles(root):
    (root / "c").symlink_to(root / "a")
    (root / "b" / "cat" / "up").symlink_to(root)
    assert_array_equal(np.bincount(load(root).domain), [4, 4, 4])


def test_the_fingerprint_is_of_content_and_labels_alone(root):
    original = load(root).fingerprint
    moved = root.rename(root.with_name("moved"))
    assert load(moved, center_crop=True).fingerprint == original
    (moved / "a" / "cat" / "1.jpg").rename(moved / "a" / "dog" / "+.jpg")  # the same order
    relabelled = load(moved).fingerprint
    write_image(moved / "b" / "dog" / "0.jpg")
    assert len({original, relabelled, load(moved).fingerprint}) == 3


@pytest.mark.parametrize(
    ("level", "message"),
    [("..", r"too deep.*Did you mean the folder .*photos\?"), ("a", "not lie deep enough")],
)
def test_the_wrong_level_of_a_folder_is_explained(root, level, message):
    with pytest.raises(UserError, match=message):
        list_folder((root / level).resolve(), known_media())


def test_a_folder_without_images_lists_the_extensions(tmp_path):
    with pytest.raises(UserError, match=r"holds no images \(\.bmp"):
        list_folder(tmp_path, known_media())


@pytest.mark.parametrize("classes", [1, 1001])
def test_the_limits_on_classes_refuse_before_an_image_is_opened(tmp_path, classes):
    for label in range(classes):
        (tmp_path / "a" / str(label)).mkdir(parents=True)
        (tmp_path / "a" / str(label) / "empty.jpg").touch()
    with pytest.raises(UserError, match=f"from 2 to 1,000 classes.* has {classes:,}:"):
        list_folder(tmp_path, known_media())


@pytest.mark.parametrize("size", [7, 1025])
def test_the_limits_on_the_image_size(size):
    with pytest.raises(UserError, match="from 8 to 1024 pixels"):
        data_options(image_size=size)


def test_classes_that_differ_only_in_case_are_pointed_out(root):
    (root / "b" / "dog").rename(root / "b" / "Dog")
    merged, apart = (
        load_data(root, image_size=16, verbatim=verbatim).notes for verbatim in (False, True)
    )
    assert "'Dog' = 'dog'" in merged[0]
    assert "These labels look alike, but are kept apart: 'Dog' and 'dog'." in apart
