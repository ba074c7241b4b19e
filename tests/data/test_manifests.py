import numpy as np
import pytest
from PIL import Image

from datjax.errors import UserError
from tests.layouts import write_folder
from tests.sources import load_source, open_source
from tests.tables import as_text, load, write

HEADER = ["file", "site", "outcome", "patient"]
ROWS = [[f"my scans/{i}.PNG", [10, 9][i % 2], "ab"[i // 4], f"p{i % 4}"] for i in range(8)]
PLAIN = as_text([HEADER, *ROWS])


@pytest.fixture
def read(tmp_path):
    (tmp_path / "my scans").mkdir()
    for i, row in enumerate(ROWS):
        Image.new("L", (9 + i, 12), 10 * i).save(tmp_path / row[0])
    return lambda text, **options: load(write(tmp_path / "m.csv", text), image_size=8, **options)


@pytest.mark.parametrize("text", [PLAIN, PLAIN.replace("/", "\\"), "Scans\n" + PLAIN])
def test_a_manifest_lists_images_beside_it(text, read):
    data = read(text)
    assert data.x.shape == (8, 8, 8, 3)
    assert data.x[:, 0, 0, 0].tolist() == list(range(0, 80, 10))
    assert (data.domains, data.domain.tolist()) == (("9", "10"), [1, 0] * 4)
    assert data.y.tolist() == [0] * 4 + [1] * 4


def test_a_linked_manifest_keeps_its_own_folder(read, tmp_path):
    write(tmp_path / "my scans" / "blob", PLAIN)
    (tmp_path / "link.csv").symlink_to(tmp_path / "my scans" / "blob")
    source = open_source(tmp_path / "link.csv", label="outcome", domain="site")
    assert (source.name, source.kind.name, source.counts) == ("link", "images", (4, 4))


def test_groups_follow_their_images_when_one_is_skipped(read, tmp_path):
    (tmp_path / ROWS[2][0]).unlink()
    with pytest.raises(UserError, match=r"2\.PNG"):
        read(PLAIN)
    data = read(PLAIN, group="patient", skip_corrupt=True)
    assert data.groups.tolist() == [0, 1, 3, 0, 1, 2, 3]


def test_two_columns_of_images_need_a_choice(read):
    text = as_text([["mask", *HEADER], *([ROWS[7][0], *row] for row in ROWS)])
    with pytest.raises(UserError, match=r"'mask', 'file'.*--path-column"):
        read(text)
    assert read(text, path_column="File").x[1, 0, 0, 0] == 10
    assert "lists 1 image more than once" in read(text, ignore=("file", "patient")).notes[0]


def test_the_columns_that_are_no_inputs_are_named(read):
    [note] = [note for note in read(PLAIN).notes if "Only the files" in note]
    assert "not column 'patient'." in note and note.endswith("pass 'file' to --ignore.")
    assert "Only the files" not in " ".join(read(PLAIN, ignore=("patient",)).notes)


def test_paths_that_lead_nowhere(read):
    with pytest.raises(UserError, match=r"None of the images.*elsewhere.*--ignore"):
        read(PLAIN.replace("my scans", "elsewhere"))
    with pytest.raises(UserError, match="names no image in row 3"):
        read(PLAIN.replace(ROWS[1][0], ""))


def test_a_folder_takes_the_same_labels_but_no_columns(tmp_path):
    root = str(write_folder(tmp_path / "v1.csv", ["10", "9"], ["0", "2", "10"]))
    source = open_source(root)
    assert (source.name, source.domains, source.counts) == ("v1.csv", ("9", "10"), (6, 6))
    assert load_source(source, image_size=8).classes == ("0", "2", "10")
    data = load_source(source, image_size=8, negative=("0",))
    np.testing.assert_array_equal(data.y, [file.parent.name != "0" for file in data.files])
    with pytest.raises(UserError, match="--group does not apply"):
        open_source(root, group="patient")
