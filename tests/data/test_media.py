"""A tree of files is read with the care that a table gets."""

import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

from datjax.data.domains import IMAGENET
from datjax.data.kinds.images import ImagePreprocessing
from datjax.data.targets import trained_classes
from datjax.errors import UserError
from datjax.study.planning.continuing import continued
from datjax.support.former_rules import OF_READING, of_reading
from datjax.support.migration import rules_of_edition
from tests.plans import plan_call
from tests.sources import load_data, open_source
from tests.studies import store_spec

CAFE = "café"


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 16), (len(str(path)), 0, 0)).save(path)


def loaded(root, **options):
    return load_data(root, image_size=8, **options)


@pytest.fixture
def tree(tmp_path):
    decomposed = unicodedata.normalize("NFD", CAFE)
    for name in ("a/Dog", f"a/{CAFE}", "b/dog ", f"b/{decomposed}", "c/Dog", f"c /{CAFE}"):
        save(tmp_path / name / "1.png")
    save(tmp_path / "a" / "Dog" / "2.jp2")
    return tmp_path


def test_names_that_are_one_value_in_a_table_are_one_in_a_tree(tree):
    data = loaded(tree)
    assert (data.domains, data.classes, len(data.y)) == (("a", "b", "c"), (CAFE, "Dog"), 7)
    assert any("'Dog' = 'dog'" in note and "--verbatim" in note for note in data.notes)
    assert loaded(tree, verbatim=True).classes == (CAFE, "Dog", "dog")


def test_letters_that_stand_side_by_side_stay_apart_except_in_an_old_study(tmp_path):
    for name in ("x/A", "x/a", "x/Dog", "X/a", "X/dog", "y/A", "y/Dog", "y/DOG"):
        save(tmp_path / name / "1.png")
    data = loaded(tmp_path)
    assert (data.domains, data.classes) == (("X", "x", "y"), ("A", "a", "Dog"))
    assert [data.classes[y] for y in data.y] == ["a", "Dog", "A", "Dog", "a", "A", "Dog", "Dog"]
    assert "These labels look alike, but are kept apart: 'A' and 'a'." in data.notes
    assert trained_classes(data, data.rows(0)) == ("a", "dog")
    old = loaded(tmp_path, former_rules=rules_of_edition(2))
    assert (old.domains, old.classes) == (("x", "y"), ("A", "Dog"))


def test_a_proper_loss_chooses_among_models_of_own_images_but_not_of_a_benchmark(tree):
    spec = plan_call(data=[tree, "tinted-digits"], algorithm="erm", model="mlp").spec
    chosen = {one.dataset: bool(spec.values(one)["select_by_loss"]) for one in spec.runs}
    assert chosen == {tree.name: True, "tinted-digits": False}


def test_a_study_among_the_data_is_none_of_them(tree):
    before = loaded(tree).fingerprint
    save(tree / "runs" / "mine" / "figures" / "domains.png")
    (tree / "runs" / "mine" / "mine_erm_test0_draw0_trial0").mkdir()
    for folder in ("runs/mine", "a/Dog"):
        (tree / folder / "study.json").touch()
    assert loaded(tree).fingerprint == before


def test_a_stray_picture_makes_no_classes_of_train_and_test_in_silence(tmp_path):
    for name in ("train/cat/1", "train/dog/1", "test/cat/1", "train/preview"):
        save(tmp_path / "a" / f"{name}.png")
    assert "classes are taken to be test, train" in loaded(tmp_path).notes[0]


def test_the_first_rules_of_reading_keep_their_classes_and_files(tree):
    data = loaded(tree, former_rules=OF_READING)
    assert (len(data.domains), len(data.classes), len(data.y)) == (4, 4, 6)


def test_an_old_study_of_a_tree_is_planned_with_its_own_domains(tree, tmp_path_factory):
    asked = {"data": tree, "out": tmp_path_factory.mktemp("study")}
    store_spec(asked["out"], plan_call(**asked, reading=1).spec)
    (dataset,) = plan_call(**asked).spec.datasets.values()
    assert dataset.domains == ("a", "b", "c", "c ")


def test_an_old_study_in_the_default_folder_opens_what_only_its_rules_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("x/A", "y/a"):
        save(tmp_path / "letters" / name / "1.png")
    asked = {"data": "letters", "out": True}
    with pytest.raises(UserError, match="class"):
        plan_call(**asked)
    first = plan_call(**asked, reading=1).spec
    (folder := tmp_path / "runs" / "letters").mkdir(parents=True)
    store_spec(folder, first)
    assert plan_call(**asked).spec == first


def test_an_old_study_of_a_benchmark_and_a_tree_continues(tree, tmp_path_factory):
    out = tmp_path_factory.mktemp("study")
    asked = {"data": ["tinted-digits", tree], "algorithm": "erm", "out": out}
    stored = plan_call(**asked, reading=1).spec.model_dump(mode="json")
    for dataset in stored["datasets"].values():
        del dataset["former_rules"]
    (out / "study.json").write_text(json.dumps(stored | {"format": 1, "first_format": 1}))
    datasets = continued(out, plan_call(**asked)).spec.datasets
    assert [of_reading(one.former_rules) for one in datasets.values()] == [(), OF_READING]


def test_all_that_pillow_reads_is_predicted_and_the_rest_is_counted(tmp_path):
    for name in ("1.png", "2.png", "3.avif", "4.avif", "5.AVIF", "6.jp2"):
        save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("six")
    form, notes = ImagePreprocessing(raw_shape=(8, 8, 3), pixels=IMAGENET), []
    names, raw, _ = form.read([tmp_path], warn=notes.append)
    assert len(names) == 6 and raw.dtype == np.uint8
    assert notes == ["Ignored 1 file of another kind: notes.txt."]


def test_a_table_of_features_may_name_the_recordings_that_it_came_from(tmp_path):
    rows = [f"{i}.wav,{i},{i % 2},{i % 3}" for i in range(12)]
    (tmp_path / "t.csv").write_text("\n".join(["file,pitch,y,site", *rows]))
    assert open_source(tmp_path / "t.csv", label="y", domain="site").kind.name == "table"
