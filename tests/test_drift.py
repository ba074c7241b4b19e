import dataclasses
import warnings

import numpy as np
import pytest

from datjax import Model, UserError, fit, load
from datjax.data.domains import DomainData
from datjax.inference.drift import summarise, warning
from datjax.sklearn import DomainClassifier
from tests.shipping import patients, saved_of, untrained
from tests.sources import fitted_preprocessing
from tests.stored.archives import VISITS

pytestmark = pytest.mark.filterwarnings("error:These inputs")
FRAME = patients(1200)
KNOWN, NEW = FRAME[:600], FRAME[600:]
COLUMNS = ["weight", "pain", "age"]


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "patients.safetensors"
    fit(KNOWN[COLUMNS], KNOWN.y, KNOWN.site, "erm", steps=2, width=8, devices=1).save(path)
    return load(path)


def summarised(x, domain, y=None, envs=None, offset=()):
    """A model that can only look for drift, which needs no weights."""
    y, names = np.zeros(len(x), int) if y is None else y, tuple("abc"[: domain.max() + 1])
    data = DomainData(names, ("p", "q"), x, y, domain, offset=offset)
    form, saved = fitted_preprocessing(data), untrained("mlp", width=2)
    arrays = summarise(form, data, list(map(data.rows, envs or range(len(names)))))
    spec = saved.spec.model_copy(update={"preprocessing": form})
    return Model(dataclasses.replace(saved, spec=spec, arrays=arrays))


def drifted(model, x):
    found = model.drift(x)
    return dict(zip(found.column[found.drifted], found.measure[found.drifted], strict=True))


def test_age_in_days_is_named_once_with_its_figures(model):
    days = NEW.assign(age=365 * NEW.age)
    with pytest.warns(UserWarning, match=r"'age' \(mean too high, against 4.* to 5") as caught:
        model.predict(days)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert "weight" not in str(caught[0].message)
    found = model.drift(days)
    assert list(found.column[:1]) == ["age"] and sorted(found.column) == sorted(COLUMNS)
    assert list(found.drifted) == [True, False, False]
    means = KNOWN.groupby(["site", "y"]).age.mean()
    assert found.value[0] == pytest.approx(days.age.mean())
    assert [found.low[0], found.high[0]] == pytest.approx([means.min(), means.max()], abs=0.2)


def test_a_loop_over_batches_warns_once(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for first in range(0, 30, 10):
            model.predict_proba(NEW[first : first + 10].assign(age=2e4 + first))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:The model does not know")
@pytest.mark.parametrize(
    ("change", "rows", "measure"),
    [
        ({"age": 20_000}, 1, "mean"),
        ({"age": np.nan}, 3, "share missing"),
        ({"weight": np.nan}, 10, "share missing"),  # a tenth of it was missing in training
        ({"pain": None}, 3, "share missing"),
        ({"pain": "stark"}, 3, "share unknown"),
        ({"weight": 70}, 600, "spread"),
        ({"weight": NEW.weight * 2.2}, 5, "mean"),
        ({"weight": NEW.weight - 9}, 600, "mean"),
    ],
)
def test_a_fault_is_found_in_its_column(model, change, rows, measure):
    assert drifted(model, NEW.assign(**change)[:rows]) == dict.fromkeys(change, measure)


@pytest.mark.parametrize("frame", [KNOWN, NEW], ids=["trained on", "fresh"])
def test_rows_of_a_training_domain_raise_no_alarm(model, frame):
    batches = [rows for by in ("site", "y", ["site", "y"]) for _, rows in frame.groupby(by)]
    batches += [rows[:size] for rows in batches for size in (1, 2, 5, 20)]
    batches += [
        frame.nlargest(1, "age"),
        frame.nsmallest(1, "weight"),
        frame[frame.weight.isna()][:1],
    ]
    assert [found for rows in batches if (found := drifted(model, rows))] == []
    model.predict(frame)


def test_the_estimator_is_silent():
    estimator = DomainClassifier("erm", steps=2, width=8, devices=1)
    estimator.fit(KNOWN[COLUMNS], KNOWN.y, KNOWN.site)
    days = NEW[COLUMNS].assign(age=365 * NEW.age)
    assert len(estimator.predict(days)) == 600 and "age" in drifted(estimator.model_, days)


def test_a_date_that_has_drifted_is_shown_as_a_date(model):
    saved, form = model._saved, model._saved.spec.preprocessing
    columns = [
        c.model_copy(update={"time": "date"}) if c.name == "age" else c for c in form.columns
    ]
    dated = saved.with_spec(preprocessing=form.model_copy(update={"columns": tuple(columns)}))
    assert "against 1970-02-" in warning(dated, form.convert(NEW.assign(age=20_000)))


def test_one_wild_value_is_no_drift(model):
    assert not drifted(model, NEW.assign(age=np.where(np.arange(600), NEW.age, 1e9)))


def test_the_command_warns_once_and_still_predicts(datjax, model, tmp_path):
    model.save(path := tmp_path / "m.safetensors")
    NEW.to_csv(table := tmp_path / "new.csv", index=False)
    assert "Warning" not in datjax("predict", path, table).err
    NEW.assign(age=20_000, pain="").to_csv(table, index=False)
    printed = datjax("predict", path, table, table)
    assert printed.err.count("Warning") == 1 and len(printed.out.splitlines()) == 1201
    assert "'age' (mean 20,000, against" in printed.err
    assert "'pain' (share missing 100%, against 0% in training)" in printed.err


@pytest.mark.parametrize(
    ("shift", "alarm"), [(-3.5, True), (-2.5, False), (5.5, False), (6.5, True)]
)
def test_the_limit_is_the_distance_between_the_training_domains(random, shift, alarm):
    """They lie at 0 and 3, and the third is held out."""
    domain = np.repeat([0, 1, 2], 2000)
    x = (random.normal(size=6000) + np.array([0, 3, 50])[domain]).astype("f4")[:, None]
    found = summarised(x, domain, envs=(0, 1)).drift(x[:2000] + shift)
    assert (found.column[0], found.drifted[0]) == ("x[:, 0]", alarm)
    if alarm:
        assert found.distance[0] == pytest.approx(3.5 / 3, abs=0.03)


def test_one_domain_of_distant_classes_and_heavy_tails(random):
    def draw(y):
        return np.stack([20 * y + random.normal(size=len(y)), random.lognormal(0, 2, len(y))], 1)

    y = (np.arange(2000) < 100).astype(int)
    model = summarised(draw(y).astype("f4"), np.zeros(2000, int), y)
    for size in (1, 3, 30, 3000):
        assert not any(drifted(model, draw(np.full(size, label))) for label in (0, 1))
    assert drifted(model, draw(y * 0) - [5, 0]) == {"x[:, 0]": "mean"}


def test_a_series_in_other_units_though_its_mean_is_zero(random):
    x = random.normal(size=(300, 6, 2)).astype("f4")
    x[:3, :, 0] = np.nan
    model = summarised(x, np.arange(300) % 2, offset=(0, 1e9))
    given = x.astype(float) + np.array([0, 1e9])
    assert not drifted(model, given)
    assert drifted(model, given * [0.001, 1]) == {"x[:, :, 0]": "spread"}
    assert model.drift(given + np.array([0, 9])).value[0] == pytest.approx(1e9 + 9, abs=0.1)


def test_images_are_compared_by_their_pixels(random):
    colours = random.normal((150, 110, 70), 10, (200, 1, 1, 3))
    images = random.normal(colours, 15, (200, 16, 16, 3)).clip(0, 255).astype(np.uint8)
    model, new = summarised(images[:160], np.arange(160) % 2), images[160:]
    assert not drifted(model, new) and not drifted(model, new[:1])
    assert drifted(model, new[..., ::-1]).keys() == {"red", "blue"}
    assert "saturation" in drifted(model, new[..., [1, 1, 1]])
    assert "sharpness" in drifted(model, new[:, :, ::4].repeat(4, axis=2))


def test_the_summary_does_not_grow_with_the_rows_or_hold_a_lone_one(random):
    x = random.normal(size=(500, 3)).astype("f4")
    x[0] = 7
    lone, few = summarised(x, np.minimum(np.arange(500), 1)), summarised(x[:9], np.arange(9) % 3)
    assert [a.shape for a in saved_of(lone).arrays.values()] == [
        a.shape for a in saved_of(few).arrays.values()
    ]
    assert (lone.drift(x + 99).high < 3).all() and not drifted(lone, x[:1])


def test_a_model_of_format_1_has_no_summary():
    (file,) = VISITS[1].glob("study/*erm_test2*/model.safetensors")
    model = load(file)
    x = np.full((1, len(saved_of(model).spec.preprocessing.columns)), np.nan)
    assert len(model.predict(x)) == 1
    with pytest.raises(UserError, match="no summary of its training domains"):
        model.drift(x)


def test_no_rows(model):
    assert len(model.predict(NEW[:0])) == 0
    with pytest.raises(UserError, match="no inputs"):
        model.drift(NEW[:0])
