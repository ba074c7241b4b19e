"""Nothing of a test domain reaches a saved model, for any kind of input under any protocol."""

import json

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
from PIL import Image

import datjax
from tests.data.test_text import TOKENIZER, WORDS
from tests.models.test_families import write_model

SITES, EACH, COPIES = ["s1", "s2", "s3"], 16, 3
PROTOCOLS = {
    "held out": {"test_domain": "s4"},
    "single source": {"train_domain": "s1", "test_domain": "s4"},
    "sets": {"pool": True, "train_domain": "s1,s2", "test_domain": "s4"},
    "validated": {"val_domain": "s3", "test_domain": "s4"},
    "folds": {"folds": 2, "test_domain": "s3,s4"},
    "next": {"test_domain": "next", "train_domain": "s3"},
    "left out": {"test_domain": "s4", "select": "leave-one-out"},
    "official": {"split": "part"},
    "groups": {"test_domain": "s4", "group": "person"},
}
SMALL = {"steps": 4, "eval_every": 2, "batch_size": 4}
MLP = {"model": "mlp", "width": 4}


def table_row(random, wild):
    """Only the training domains' times need an offset."""
    return {
        "time": random.normal(0, 1e12) if wild else 1.7e9 + random.random(),
        "dose": random.choice([np.nan, 1e6]) if wild else random.normal(),
        "ward": random.choice(["attic", "EAST", "EAST"] if wild else ["east", "west"]),
        "floor": random.choice(["x"] if wild else ["1", "2", "10"]),  # whose order "x" would change
    }


def picture(random, wild):
    pixels = random.integers(255 if wild else 90, size=(30, 9, 3) if wild else (8, 8, 3))
    return {"file": Image.fromarray(pixels.astype(np.uint8))}


def deep_picture(random, wild):
    pixels = random.integers(*((0, 65536) if wild else (100, 1000)), size=(8, 8))
    return {"file": Image.fromarray(pixels.astype(np.uint16))}


def recording(random, wild):
    rate, seconds = (random.choice([8000, 44_100]), 0.9) if wild else (16_000, 0.2)
    return {"file": (random.uniform(-0.5, 0.5, int(rate * seconds)), rate)}


def review(random, wild):
    words = random.choice(WORDS[4:], 30 if wild else 9)
    return {"review": " ".join(words), "shop": random.choice(["new"] if wild else ["x", "y"])}


# How to make one example, and the settings of a study. A table keeps the defaults that follow size.
KINDS = {
    "table": (table_row, MLP | {"categorical": "floor"}),
    "regression": (table_row, MLP | SMALL | {"categorical": "floor", "task": "regression"}),
    "images": (picture, MLP | SMALL | {"image_size": 8, "augment": "none"}),
    "deep images": (deep_picture, MLP | SMALL | {"image_size": 8, "augment": "none"}),
    "audio": (recording, SMALL | {"width": 4, "depth": 1}),
    "frozen text": (review, SMALL | {"text": "review", "width": 4}),
    "tuned text": (review, SMALL | {"text": "review", "frozen": False}),
}


def examples(kind, sites, each, seed, wild=False):
    random, rows = np.random.default_rng(seed), []
    for number in range(each * len(sites)):
        site = sites[number // each]
        label = (
            random.choice(["bird", "DOG", "DOG", "zebra"]) if wild else ["cat", "dog"][number % 2]
        )
        if kind == "regression":
            label = random.normal(1e5 if wild else 0)
        roles = {"site": site, "part": "test" if site == "s4" else "train"}
        person = f"x{number // 2}" if wild else f"{number // 2}{site[1]}"
        rows.append(KINDS[kind][0](random, wild) | roles | {"y": label, "person": person})
    return rows


def as_frame(rows, folder):
    """Write each example's file, if it has one. A file's name says nothing."""
    frame = pd.DataFrame(rows)
    folder.mkdir()
    for number, content in enumerate(frame.get("file", ())):
        is_image = isinstance(content, Image.Image)
        path = folder / f"{number}.{'png' if is_image else 'wav'}"
        content.save(path) if is_image else pytest.importorskip("soundfile").write(path, *content)
        frame.loc[number, "file"] = str(path)
    return frame


def stored(model, file):
    """All that a model's file holds, but for its history, which has the test domain's scores."""
    model.save(file)
    with safetensors.safe_open(file, "numpy") as opened:
        header = json.loads(opened.metadata()["datjax"])
    return {key: header[key] for key in ("card", "labels")}, safetensors.numpy.load_file(file)


def assert_same_model(one, other, folder, rounding=0.0):
    (header, arrays), (expected, weights) = (
        stored(m, folder / "m.safetensors") for m in (one, other)
    )
    if rounding:
        scalings = [card["card"].pop("feature_scaling") for card in (header, expected)]
        assert scalings[0]["mean"] == pytest.approx(scalings[1]["mean"], abs=rounding)
    assert header == expected and arrays.keys() == weights.keys()
    for name, array in arrays.items():
        np.testing.assert_allclose(array, weights[name], rtol=0, atol=rounding, err_msg=name)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("encoder"), "BertForMaskedLM")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


def cases():
    for kind in KINDS:
        for seed, protocol in enumerate(PROTOCOLS):
            is_quick = (kind, protocol) == ("table", "held out")
            yield pytest.param(kind, protocol, seed, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "protocol", "seed"), list(cases()))
def test_a_poisoned_test_domain_leaves_the_saved_model_as_it_was(
    kind, protocol, seed, tmp_path, request
):
    each = 250 if kind == "table" else EACH
    training = examples(kind, SITES, each, seed)
    # Other values, labels, classes, spellings, sizes, rates, categories, groups and numbers of rows
    poison = examples(kind, ["s4"], 5 * each, seed + 100, wild=True)
    copied = training[:COPIES]
    poison += [row | {"site": "s4", "part": "test", "person": "copy"} for row in copied]
    is_table = KINDS[kind][0] is table_row
    clean = training[0 if is_table else COPIES :] + examples(kind, ["s4"], each, seed + 200)

    asked = KINDS[kind][1] | PROTOCOLS[protocol] | {"label": "y", "domain": "site", "seed": seed}
    asked["ignore"] = sorted({"part", "person"} - {asked.get("split"), asked.get("group")})
    if "text" in asked:
        asked["model"] = request.getfixturevalue("encoder")
    models = [
        datjax.run(as_frame(rows, tmp_path / name), algorithm="dat", **asked).model(
            test_domain="test" if "split" in asked else "s4"
        )
        for name, rows in {"poisoned": training + poison, "clean": clean}.items()
    ]
    # Frozen features are computed in batches, whose padding can change their last bits.
    assert_same_model(*models, tmp_path, rounding=1e-4 if kind == "frozen text" else 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_poisoned_arrays_leave_the_saved_model_as_it_was(dtype, tmp_path):
    random = np.random.default_rng(0)
    shift = 1.7e9 if dtype is np.float64 else 0
    x = (shift + random.uniform(0, 9, (64, 6, 6))).astype(dtype)
    y, domains = np.arange(64) % 2 + 1, np.repeat(["s1", "s2", "s3", "s4"], 16)
    wild = np.concatenate([random.uniform(0, 255, (50, 6, 6)).astype(dtype), x[:COPIES]])
    parts = (x, wild), (y, np.arange(53) % 4), (domains, ["s4"] * 53)
    poisoned = tuple(np.concatenate([own[:48], other]) for own, other in parts)
    clean = x[COPIES:], y[COPIES:], domains[COPIES:]
    asked = MLP | SMALL | {"algorithm": "dat", "test_domain": "s4"}
    assert_same_model(*(datjax.run(data, **asked).model() for data in (poisoned, clean)), tmp_path)


def copied_to_three_sites(x):
    y = np.random.default_rng(1).integers(2, size=len(x))
    return np.concatenate([x] * 3), np.tile(y, 3), np.repeat(list("abc"), len(x))


def test_equal_rows_of_a_table_are_counted_beside_the_score():
    x, y, sites = copied_to_three_sites(np.random.default_rng(0).normal(size=(150, 3)))
    x[:50] += 1
    study = datjax.run((x, y, sites), algorithm="erm", test_domain="a", **MLP, **SMALL)
    assert study.scores().equal_rows.tolist() == [100, 100]
    assert "equal a training row, which can flatter the score: erm (100 of 150)" in " ".join(
        study.report().split()
    )


def test_images_that_are_all_copies_stop_a_study_unless_they_are_to_be_kept():
    data = copied_to_three_sites(
        np.random.default_rng(0).integers(256, size=(20, 4, 4), dtype="u1")
    )
    asked = MLP | SMALL | {"algorithm": "erm", "test_domain": "a"}
    with pytest.raises(datjax.UserError, match=r"domain 'b' is a copy .* keep_copies=True"):
        datjax.run(data, **asked)
    assert datjax.run(data, keep_copies=True, **asked).scores().equal_rows[0] == 20


def test_a_class_that_only_the_test_domain_has_counts_as_a_mistake():
    y = np.array(["b", "c"] * 60 + ["a", "b", "c"] * 20)
    x = np.where(y == "b", -1.0, 1.0) + np.random.default_rng(0).normal(0, 0.01, 180)
    asked = MLP | {"algorithm": "erm", "test_domain": "z", "steps": 100, "lr": 0.05, "holdout": 0}
    study = datjax.run((x, y, np.repeat(list("xyz"), 60)), select="last", **asked)
    assert study.model().classes.tolist() == ["b", "c"]
    assert study.scores()["mean"][0] == pytest.approx(100 * 2 / 3)


def test_one_stuck_pixel_in_training_leaves_the_other_images_their_grey_levels(tmp_path):
    rows = examples("deep images", ["s1", "s4"], EACH, seed=0)
    pixels = np.stack([np.asarray(row["file"]) for row in rows[:EACH]])
    pixels[:, 0, 0] = 65535
    for row, own in zip(rows, pixels, strict=False):
        row["file"] = Image.fromarray(own)
    asked = KINDS["deep images"][1] | {"label": "y", "domain": "site", "test_domain": "s4"}
    model = datjax.run(as_frame(rows, tmp_path / "data"), algorithm="erm", **asked).model()
    header, _ = stored(model, tmp_path / "model.safetensors")
    honest = pixels[pixels < 1000]
    assert header["card"]["preprocessing"]["value_range"] == [honest.min(), honest.max()]


@pytest.mark.slow
def test_a_fine_tuned_model_reads_texts_longer_than_any_that_it_trained_on(encoder, tmp_path):
    frame = pd.DataFrame(examples("tuned text", SITES, EACH, seed=0))[["review", "y", "site"]]
    model = datjax.fit(
        frame[["review"]], frame.y, frame.site, model=encoder, **KINDS["tuned text"][1]
    )
    logits = model.logits(["the " * 16 + ending for ending in ("good", "bad")])
    assert not np.array_equal(*logits)


def sites_of_three_sizes():
    x = np.random.default_rng(0).normal(size=(2160, 2))
    return (
        x,
        x[:, 0] + x[:, 1] ** 3 > np.sin(99 * x[:, 1]),
        np.repeat(list("abc"), [330, 330, 1500]),
    )


def test_the_defaults_that_a_dry_run_shows_follow_the_training_domains(capsys):
    """40 epochs of 330 rows are 413 steps of 32, and the decay is 10 over the rows."""
    asked = {"algorithm": "erm", "test_domain": "c", "dry_run": True}
    (run,) = datjax.run(sites_of_three_sizes(), **asked).runs().itertuples()
    assert (run.steps, run.weight_decay) == (500, 0.02)
    assert " 500 " in capsys.readouterr().out
    search = {"weight_decay": {"log10": [-3, -2]}}
    (run,) = datjax.run(sites_of_three_sizes(), search=search, **asked).runs().itertuples()
    assert run.weight_decay == pytest.approx(10**-2.5)


@pytest.mark.slow
def test_a_study_calibrates_a_final_model_of_its_own_size_and_no_other():
    study = datjax.run(sites_of_three_sizes(), algorithm="erm", lr=0.03, **MLP)
    assert study.runs().steps.tolist() == [1200, 1200, 500]
    final = datjax.run(from_=study, test_domain="none")
    assert final.runs().steps.tolist() == [900]
    assert final.model().calibrate(study).temperature != 1
    with pytest.raises(datjax.UserError, match=r"trained like this model.*steps"):
        datjax.run(from_=study, test_domain="none", steps=5).model().calibrate(study)


def test_a_category_that_is_empty_in_training_is_an_input_that_stays_zero():
    frame = pd.DataFrame({"ward": [None] * 20 + ["east"] * 10, "y": [0, 1] * 15})
    frame["site"] = np.repeat(list("abc"), 10)
    asked = MLP | SMALL | {"label": "y", "domain": "site", "algorithm": "erm", "test_domain": "c"}
    model = datjax.run(frame, **asked).model()
    with pytest.warns(UserWarning, match="does not know 'east'"):
        assert model.prepare(frame).tolist() == [[0]] * 30


@pytest.mark.slow
def test_each_model_is_explained_by_its_own_classes(tmp_path):
    x = np.random.default_rng(0).integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
    y = ["ant", "cat", "dog", "cat"] * 5 + ["cat", "dog"] * 20
    np.savez(tmp_path / "x.npz", x=x, y=y, domains=np.repeat(list("abc"), 20))
    asked = SMALL | {"model": "mnist-cnn", "augment": "none", "algorithm": "erm"}
    study = datjax.run(tmp_path / "x.npz", test_domain="a,b", out=tmp_path / "study", **asked)
    panels = study.explain(sample=1, class_name="dog").get_axes()
    shown = [
        int(panel.get_title().split()[-1][:-1]) for panel in panels if "%" in panel.get_title()
    ]
    for domain, percentage in zip("ab", shown, strict=True):
        model = study.model(test_domain=domain)
        shares = 100 * model.predict_proba(x)[:, model.classes.tolist().index("dog")]
        assert shares.min() - 1 <= percentage <= shares.max() + 1
