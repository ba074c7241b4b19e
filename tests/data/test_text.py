"""Columns of free text, with a small encoder whose weights are random."""

import itertools
import json
import re

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import datjax as api
from datjax.data.arrays import as_array
from datjax.data.in_memory import open_memory
from datjax.data.kinds.text import columns
from datjax.data.kinds.text.tokens import bare_tokenizer, tokenise
from datjax.data.options import DEFAULTS
from datjax.errors import UserError
from datjax.study.execution.features import head_inputs
from datjax.support.former_rules import Former
from datjax.training import frozen
from tests.models.test_families import REFERENCE, write_model
from tests.plans import jobs_of_call
from tests.reference import families
from tests.sources import data_options, load_data

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "food", "very", "the"]
TOKENIZER = {
    "version": "1.0",
    "truncation": {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    "padding": None,
    "added_tokens": [],
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
    "decoder": None,
    "model": {
        "type": "WordLevel",
        "vocab": {word: number for number, word in enumerate(WORDS)},
        "unk_token": "[UNK]",
    },
}
BARE = bare_tokenizer(TOKENIZER)
ROLES = {"label": "y", "domain": "site", "text": "review"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("encoder"), "BertForMaskedLM")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder


def reviews(rows=180):
    random = np.random.default_rng(0)
    y, filler = np.resize(["good", "bad"], rows), random.choice(WORDS[6:], rows)
    texts = [f"{word} {word} {other}" for word, other in zip(y, filler, strict=True)]
    beside = {"stars": random.normal(size=rows), "shop": random.choice(["x", "y"], rows)}
    return pd.DataFrame({"review": texts, "y": y, "site": np.resize(list("abc"), rows), **beside})


def test_a_long_text_is_cut_and_counted_and_keeps_its_closing_token():
    texts = ["Good film", "", "very " * 3 + "bad", "the " * 10**5, "\ud800 food"]
    found = tokenise(BARE, [(text,) for text in texts], 5)
    expected = [
        [2, 4, 6, 3, -1],
        [2, 3, -1, -1, -1],
        [2, 8, 8, 8, 3],
        [2, 9, 9, 9, 3],
        [2, 1, 7, 3, -1],
    ]
    assert_array_equal(found.ids, expected)
    assert found.notes[0].startswith("Cut 2 texts to 5 tokens, which leaves out about 58%")


def test_columns_share_the_tokens_and_a_short_one_leaves_more_to_the_rest():
    long, huge = "very " * 20, "the " * 10**5
    rows = [(long, "", "bad"), (huge, long, "good film"), ("good", "", "food")]
    assert tokenise(BARE, rows, 11, prefix="food ").ids.tolist() == [
        [2, 7, 8, 8, 8, 8, 8, 8, 8, 5, 3],
        [2, 7, 9, 9, 9, 8, 8, 8, 4, 6, 3],
        [2, 7, 4, 7, 3, -1, -1, -1, -1, -1, -1],
    ]
    assert tokenise(BARE, rows[:1], 5, shared=False).ids.tolist() == [[2, 8, 8, 8, 3]]
    with pytest.raises(UserError, match="prefix leaves none of the 5 tokens"):
        tokenise(BARE, rows, 5, prefix=long)


def test_unknown_tokens_are_counted_and_stop_a_study_where_they_are_the_most(encoder):
    frame = reviews().assign(verdict=np.resize(["👍", "👎"], 180))
    workspace = jobs_of_call(data=frame, model=encoder, **ROLES | {"text": ["review", "verdict"]})
    run_data = workspace.run_data(workspace.spec.runs[0])
    assert re.search(
        "180 of 720 tokens, in 180 texts.*'👍', '👎'.*multiling", run_data.data.notes[-1]
    )
    with pytest.warns(UserWarning, match="does not know 1 of 4 tokens, in 1 text"):
        run_data.preprocessing.convert(frame[:1])
    with pytest.raises(UserError, match=r"cannot read these texts.*180 of 180.*multilingual"):
        api.run(reviews().assign(review=np.resize(["อาหาร", "ผม"], 180)), model=encoder, **ROLES)


def test_beside_a_text_a_column_of_many_levels_does_not_show_a_row_its_own_label(encoder):
    random = np.random.default_rng(0)
    places = [f"p{code}" for code in random.integers(900, size=3000)]
    frame = reviews(3000).assign(y=random.integers(2, size=3000), place=places)
    workspace = jobs_of_call(data=frame, model=encoder, test_domain="none", **ROLES)
    run_data = workspace.run_data(workspace.spec.runs[0])
    form, data = run_data.preprocessing, run_data.data
    rows = np.sort(np.concatenate(run_data.training_rows))
    effect = form.table.input_names.index("effect 1 of place")
    tuned = form.for_training(data, rows)[rows, form.width + effect]
    frozen_head = head_inputs(np.ones((3000, 2), np.float32), run_data)[0].x[rows, 2 + effect]
    for inputs in (tuned, frozen_head):  # with a row's own label in it, this is 0.6
        assert abs(np.corrcoef(inputs, data.y[rows])[0, 1]) < 0.08


def test_a_language_that_the_encoder_can_only_spell_out_is_pointed_out():
    letters = "жзилф"
    pieces = [*WORDS, *letters, *(f"##{letter}" for letter in letters)]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": {p: n for n, p in enumerate(pieces)}}
    tokenizer = bare_tokenizer(TOKENIZER | {"model": model})
    rows = [("".join(word),) for word in itertools.permutations(letters)]
    assert "100% of the words letter by letter" in tokenise(tokenizer, rows, 8).notes[0]
    assert not tokenise(tokenizer, [("very good film",)] * 50, 8).notes


def test_a_list_of_texts_is_not_padded_to_its_longest_and_keeps_its_gaps(encoder):
    texts = ["good film", np.nan, "the " * 5000, "bad"] * 10
    assert as_array(texts).nbytes == as_array([[text] for text in texts]).nbytes == 8 * 40
    with pytest.raises(UserError, match="differ in shape"):
        as_array([["good"], ["bad", "film"]])
    data = texts, np.arange(40) % 2, np.arange(40) // 20
    workspace = jobs_of_call(data=data, text="review", model=encoder, test_domain="none")
    run_data = workspace.run_data(workspace.spec.runs[0])
    assert run_data.whole.texts[:2] == (("good film",), ("",))
    old = open_memory(data, data_options(text=("review",), former_rules=(Former.GUESSED_CELLS,)))
    assert old.load().texts[1] == ("nan",)
    with pytest.warns(UserWarning, match="The text is empty"):
        ids = run_data.preprocessing.convert(texts[:2])
    assert ids[:, :4].tolist() == [[2, 4, 6, 3], [2, 3, -1, -1]]


def test_text_stays_text_and_several_columns_are_joined():
    frame = pd.DataFrame({"title": ["NA", "12", None], "body": ["a", "None", ""], "y": [0, 1, 0]})
    data = load_data(frame.assign(site="s"), label="y", domain="site", text=("Title", "body"))
    assert data.texts == (("NA", "a"), ("12", "None"), ("", "")) and data.x.shape == (3, 0)
    assert any("text is empty" in note for note in data.notes)
    with pytest.raises(UserError, match="above the limit of 268,435,456 tokens"):
        columns.tokenised(data, "", 16, 10**8, DEFAULTS, tight=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "mlp"}, "needs a text encoder"),
        ({"text": None, "ignore": "review"}, "reads text, so it needs text=COLUMN"),
        ({"text": "y"}, "no column 'y' for text="),
        ({"frozen": False, "algorithm": "mixup"}, "token ids cannot be blended"),
        ({"frozen": False, "baselines": "linear"}, "cannot read token ids"),
    ],
)
def test_what_cannot_read_text_is_refused(options, message, encoder):
    with pytest.raises(UserError, match=message):
        api.run(reviews(), **ROLES | {"model": encoder, "algorithm": "erm"} | options)


def test_only_a_method_with_a_rank_gets_loras_defaults_and_the_data_stay_the_same(encoder):
    frame = reviews().assign(stars=1_700_000_000 + np.arange(180))
    asked = {"data": frame, "model": encoder, "set": {"dat.lora_rank": 2}} | ROLES
    workspace = jobs_of_call(**asked)
    runs = workspace.spec.runs
    assert {run.method: workspace.resolve(run).values["frozen"] for run in runs} == {
        "erm": True,
        "dat": False,
    }
    assert (
        len(
            {workspace.run_data(run).data.fine_fingerprint for run in runs if run.test_envs == (0,)}
        )
        == 1
    )
    with pytest.raises(UserError, match="Make it a variant"):
        api.run(**asked | {"set": {}, "grid": {"lora_rank": [0, 2]}})


@pytest.mark.slow
def test_frozen_text_beside_a_table_is_encoded_once_and_serves_every_command(
    encoder, datjax, tmp_path, monkeypatch
):
    frame, calls, stored = reviews(), [], frozen._read_or_compute
    monkeypatch.setattr(
        frozen, "_read_or_compute", lambda *given: calls.append(1) or stored(*given)
    )
    given = {"algorithm": "dat", "test_domain": ["b", "c"], "steps": 60, "lr": 0.01, "width": 8}
    study = api.run(frame, **ROLES, model=encoder, **given)
    assert len(calls) == 1 and study.scores().query("algorithm == 'dat'")["mean"].min() > 95

    model, new = study.model(test_domain="c"), frame.query("site == 'c'")
    delta = model.deltas["a"]  # 16 features, the stars, and two shops
    assert delta.shape == (19,) and delta[:17].all() and not delta[17:].any()
    recorded = model.history.set_index("step").loc[model.history.attrs["step"]]
    assert model.score(new, "y").accuracy[0] == pytest.approx(100 * recorded.c_in_acc, abs=2)
    # Neither the batch's other texts nor its padding move a prediction.
    mixed = pd.concat([new[:1].assign(review="the " * 30), new[:4]])
    assert_allclose(model.logits(mixed)[1:], model.logits(new[:4]), atol=1e-4)
    assert_allclose(model.apply(model.params, model.prepare(mixed)), model.logits(mixed), atol=1e-4)
    longer = model.drift(new.assign(review=(new.review + " ") * 5)).query("drifted")
    assert "tokens in a text" in set(longer.column) and not model.drift(new).drifted.any()

    file, table = tmp_path / "model.safetensors", tmp_path / "new.csv"
    model.save(file), new.to_csv(table, index=False)
    said = datjax("predict", file, table, "--adapt", "infomax", "--force", "--format", "csv").out
    assert re.findall(r":\d+,(\w+),", said) == new.y.tolist()
    assert "100.0" in datjax("score", file, table).out


@pytest.mark.slow
def test_lora_trains_its_matrices_alone_and_delta_shifts_the_embeddings(encoder):
    frame = reviews()[["review", "y", "site"]]
    given = {"algorithm": "dat", "steps": 40, "lr": 0.02, "average": "none", "select": "last"}
    model = api.fit(
        list(frame.review), frame.y, frame.site, text="review", model=encoder, lora_rank=2, **given
    )
    stored = families.weights(REFERENCE["BertForMaskedLM"]["shapes"])
    block = model.params["featurizer"]["encoder.layer.1"]
    assert_array_equal(
        block["mlp.fc2"]["kernel"], stored["bert.encoder.layer.1.output.dense.weight"].T
    )
    words = model.params["featurizer"]["embeddings"]["word_embeddings.weight"]
    assert_array_equal(words, stored["bert.embeddings.word_embeddings.weight"])
    added = [v for path, v in jax.tree.leaves_with_path(block) if path[-1].key == "lora_b"]
    assert len(added) == 6 and all(np.any(matrix) for matrix in added)
    delta = model.deltas["a"]
    assert delta[:16].all() and not delta[16:].any()
    assert model.predict(["good good film", "bad bad food"]).tolist() == ["good", "bad"]
    assert model.adapt(list(frame.review), force=True).adaptation["rows"] == 180
