"""A column or a value means at prediction what it meant in training, whatever carries it."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from datjax.data.kinds.text.columns import read_texts
from datjax.data.labelled_examples import Reader
from datjax.data.tabular.sheets import from_frame
from datjax.errors import UserError
from datjax.support.former_rules import Former
from tests.sources import data_options, fitted_preprocessing, load_data
from tests.tables import fitted, load, write_xlsx

nan = np.nan
RELEASED = {"former_rules": (Former.GUESSED_CELLS,)}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def frame_data(x, **options):
    return load_data((x, np.arange(len(x)) % 2, [0] * len(x)), **options)


def column(values, **options):
    return frame_data(pd.DataFrame({"v": values}), **options)


# Names


@pytest.mark.parametrize("options", [{}, {"ignore": ("t",)}, {"group": "t"}])
def test_a_column_never_stands_in_for_its_namesake(options, table):
    path = table(T="123", t="45")
    form, frame = fitted(load(path, **options)), pd.read_csv(path, sep=";")
    assert_array_equal(form.convert(frame.rename(columns={"v": "V"})), load(path, **options).x)
    with pytest.raises(UserError, match="no column 'T' that the model needs"):
        form.convert(frame.drop(columns="T"))
    with pytest.raises(UserError, match="no column 'T' that the model needs"):
        form.read([table("new.csv", t="45")])


def test_an_input_is_not_scored_as_the_label_of_its_name(table):
    form = fitted(load(table(Y="01", y="10"), label="y", ignore=("outcome",)))
    with pytest.raises(UserError, match="no column 'y' of labels"):
        Reader(form, ["0", "1"], {"label": "y"}, print).from_file(table(Y="01"), data_options())


def test_an_index_and_a_record_array_have_named_columns():
    frame = pd.DataFrame({"a": [1, 2], "b": [3.5, 4]})
    form = fitted(frame_data(frame))
    for x in (frame.set_index("a"), frame[["b", "a"]].to_records(index=False)):
        assert_array_equal(form.convert(x), frame)


# Codes


@pytest.mark.parametrize(
    "codes",
    [
        ["02134", "10001", "94110"],
        ["0117", "1170", "0005"],
        ["01", "02", "12", "2A"],
        ["02134", "10001-1234", "94110"],
        ["008.45", "038.9", "401.9"],
    ],
)
def test_numbers_with_leading_zeros_are_categories(codes, table):
    for data in (load(table(v=codes)), column(codes)):
        assert set(data.columns[0].categories) == set(codes)
        assert "look like codes: column 'v'. For a quantity, pass --numeric" in data.notes[-1]


@pytest.mark.parametrize(
    "values", [["07", "8", "45"], ["008.5", "012.0"], ["-05", "012"], ["0", "0.5", "10"]]
)
def test_padded_measurements_stay_numbers(values, table):
    assert_array_equal(load(table(v=values)).x[: len(values), 0], np.float32(values))


def test_numbers_that_are_both_padded_and_not_are_no_codes(table):
    pressures = ["095", *map(str, 80 + np.arange(299) % 90)]
    assert column(pressures).x[:3, 0].tolist() == [95, 80, 81]
    path = table(v=["0117", "117", "5"])
    with pytest.raises(
        UserError, match=r"'0117' in row 2, like a code.*--categorical or --numeric"
    ):
        load(path)
    assert set(load(path, categorical=("v",)).columns[0].categories) == {"0117", "117", "5"}


def test_codes_are_numbers_on_request_and_for_a_released_study(table):
    path = table(v=["0035", "0120"])
    for options in ({"numeric": ("V",)}, RELEASED):
        assert load(path, **options).x[:2, 0].tolist() == [35, 120]
    with pytest.raises(UserError, match="'v' is both"):
        load(path, numeric=("v",), categorical=("v",))


def test_postcodes_that_have_lost_their_zeros_are_known_by_their_name():
    frame = pd.DataFrame({"Postal Code": [2134, 10001], "zipper": [1, 2], "zip": [0.5, 1]})
    assert [c.categories for c in frame_data(frame).columns] == [("2134", "10001"), None, None]


SAME_CATEGORIES = [
    (["02134", "10001"], [2134, 10001]),
    (["02134", "10001"], [2134.0, 10001.0]),
    (["0.50", "2.50"], [0.5, 2.5]),
    (["0,5", "2,5"], [Decimal("0.500"), Decimal("2.500")]),
    (["0.1", "0.7"], np.float32([0.1, 0.7]).astype(float)),
    (["0.00001", "10000000000000000"], [1e-5, 1e16]),
    (["FALSE", "TRUE"], [0, 1]),
    (["0", "1"], [False, True]),
    (["2024-03-30", "2024-03-31"], pd.to_datetime(["2024-03-30", "2024-03-31"])),
]


@pytest.mark.parametrize(("written", "typed"), SAME_CATEGORIES)
def test_a_category_is_known_after_a_tool_has_typed_it(written, typed, table):
    for verbatim in (False, True):
        form = fitted(load(table(v=written), categorical=("v",), verbatim=verbatim))
        assert form.convert(pd.DataFrame({"v": typed}))[:, 0].tolist() == [0, 1]
    form, notes = fitted(column(typed, categorical=("v",))), []
    assert form.read([table(v=written)], warn=notes.append).raw[:2, 0].tolist() == [0, 1]
    assert all(note.startswith("Read as one value") for note in notes)


def test_a_respelling_is_taken_only_where_it_fits_one_category(table, tmp_path):
    form, notes = fitted(load(table(v=["0117", "00117", "0005"]))), []
    book = write_xlsx(tmp_path / "new.xlsx", a=[["v"], [117], [5]])
    assert form.read([book], warn=notes.append).raw[:, 0].tolist() == [-1, 0]
    assert notes == ["The model does not know '117' in column 'v' (1 row)."]
    released = fitted(load(table(v=["0005", "0006"]), categorical=("v",), **RELEASED), **RELEASED)
    with pytest.warns(UserWarning, match="does not know '5'"):
        assert released.convert([[5]]).tolist() == [[-1]]


def test_labels_are_known_after_a_tool_has_typed_them():
    form, x = fitted(column([1, 2])), [[1], [2]]
    for classes, roles, y in [
        (["01", "02"], {}, [2, 1]),
        (["False", "True"], {}, [1, 0]),
        (["0", "not 0"], {"negative": ["0"]}, [True, False]),
    ]:
        assert Reader(form, classes, roles, print).from_memory(x, y, None).y.tolist() == [1, 0]


@pytest.mark.parametrize(
    "values", [["NA", "EU", "AS"], ["NA", "EMEA", "APAC"], ["na", "de", "no"], ["Na", "K"]]
)
def test_na_among_codes_is_a_code(values, table):
    path = table(v=[*values, "", "n/a"])
    data, count = load(path), len(values)
    assert set(data.columns[0].categories) == set(values)
    assert np.isnan(data.x[: count + 2, 0]).tolist() == [False] * count + [True, True]
    assert_array_equal(fitted(data).read([path], warn=[].append).raw, data.x)
    assert fitted(data).convert([[values[0]]]) == data.x[0]
    assert np.isnan(load(path, **RELEASED).x[0, 0])
    assert len(set(load(table(p=values), group="p").groups)) == count


@pytest.mark.parametrize(
    "values", [["M", "F"], ["YES", "NO"], ["TRUE", "FALSE"], ["Male", "Female"], ["1", "2"]]
)
def test_na_elsewhere_is_a_gap(values, table):
    assert np.isnan(load(table(v=["NA", *values])).x[0, 0])


def test_a_region_that_pandas_has_emptied_is_pointed_out(table):
    path = table(v=["NA", "EU", "AS"])
    with pytest.warns(UserWarning, match="category 'NA'.*keep_default_na=False"):
        fitted(load(path)).convert(pd.read_csv(path, sep=";"))


def test_free_text_stays_as_it_is_written():
    sheet = from_frame(pd.DataFrame({"v": ["5.0", "2,00", "NA", 5.0]}), "t")
    assert np.ravel(read_texts(sheet, ["v"])[0]).tolist() == ["5.0", "2,00", "NA", "5"]
    assert sheet.read_by(data_options(**RELEASED)).texts("v")[0] == "5"


# Numbers

THOUSANDS = ["1.234", "987", "12.500", "45"]


@pytest.mark.parametrize("beside", ["12", ["0.5", "2.5"]])
def test_points_that_may_mark_thousands_stop(beside, table):
    path = table(v=THOUSANDS, w=beside)
    for options in ({}, {"label": "v", "task": "regression"}, {"sample_weight": "v"}):
        with pytest.raises(UserError, match=r"'1\.234' in row 2, whose point may mark"):
            load(path, **options)
    assert load(path, **RELEASED).x[2, 0] == 12.5
    with pytest.raises(UserError, match="whose point may mark"):
        column(THOUSANDS)


@pytest.mark.parametrize(
    ("mark", "expected"), [(",", [1234, 987, 12500]), (".", [1.234, 987, 12.5])]
)
def test_a_model_remembers_what_the_sign_meant(mark, expected, table):
    form = fitted(load(table(v=THOUSANDS), decimal=mark))
    assert_allclose(form.read([table(v=THOUSANDS)]).raw[:3, 0], expected)
    assert_allclose([form.convert([[cell]])[0, 0] for cell in THOUSANDS[:3]], expected)


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        ({"v": ["1,234", "2.5"]}, {"v": ["1,234"]}, 1234),
        ({"v": ["1,25", "2,5"]}, {"v": ["1,234"]}, 1.234),
        ({"v": ["1,25"], "w": ["2.5"]}, {"v": ["1,234"], "w": ["2.5"]}, 1.234),
        ({"v": ["1234.5"], "w": ["2.5"]}, {"v": ["1.234"], "w": ["2,5"]}, 1234),
        ({"v": ["7", "8"], "w": ["2.5"]}, {"v": ["7.000"], "w": ["2.5"]}, 7),
        ({"v": ["1.25", "7"]}, {"v": ["1.234", "7"]}, 1.234),
        ({"v": "01"}, {"v": ["TRUE"]}, 1),
    ],
)
def test_new_numbers_are_read_as_those_of_training(trained, new, expected, table):
    assert fitted(load(table(**trained))).read([table(**new)]).raw[0, 0] == np.float32(expected)


@pytest.mark.parametrize(
    ("trained", "new", "message"),
    [
        (["987", "1234"], "1.234", "whose point may mark"),
        (["1.5", "2.5"], "1,234", "whose comma may mark"),
        (["1.234", "12.500"], "987", "in training all its cells were like 1.234"),
        (["30", "40"], "True", "not a plain number"),
    ],
)
def test_a_new_number_that_training_does_not_settle_stops(trained, new, message, table):
    with pytest.raises(UserError, match=message):
        fitted(load(table(v=trained))).read([table(v=[new])])


def test_a_held_out_rows_style_is_not_in_the_model(table):
    data = load(table(v=["7", "8", "1.5"])).learnt_from(np.arange(2))
    assert data.columns[0].styles == load(table(v="78")).columns[0].styles


def test_a_model_of_arrays_takes_numbers_of_any_type():
    form = fitted_preprocessing(frame_data(np.eye(2)))
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [True, False]})
    for x in (frame, [[Decimal(1), "1"], [None, 0]]):
        assert_array_equal(form.convert(x), [[1, 1], [nan, 0]])
    with pytest.raises(UserError, match=r"must hold numbers.*'old'"):
        form.convert([["old", 1]])


# Times


def test_a_short_year_that_lies_in_the_future_stops(table):
    ahead = f"25/03/{(dt.date.today().year + 2) % 100}"
    path = table(v=["25/03/75", ahead], site=["25/03/75", ahead])
    for options in ({}, {"ignore": ("v",), "period": "year"}):
        with pytest.raises(UserError, match=f"{ahead}.* (century before|either century)"):
            load(path, **options)
    assert load(table(v=["25/03/38", "25/03/75"]), **RELEASED).x[0, 0] == 24_920


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2024-03-01 14:30 CET", "2024-03-01 14:30 PST"),
        ("2024-03-01 14:30 CET", "2024-03-01 14:30 UTC"),
        ("2024-03-01 14:30 CET", "2024-03-01 14:30+01:00"),
        ("2024-03-01 14:30", "2024-03-01 14:30-08:00"),
        ("14:30 CET", "14:30 PST"),
        ("0:44:10", "45:00"),
    ],
)
def test_times_that_cannot_be_compared_stop_in_training_and_afterwards(one, other, table):
    with pytest.raises(UserError, match=r"another zone|hours or minutes"):
        load(table(v=[one, other]))
    for trained, new in ((one, other), (other, one)):
        with pytest.raises(UserError, match="in training the column has"):
            fitted(load(table(v=[trained]))).read([table(v=[new])])


@pytest.mark.parametrize(
    ("one", "other", "hours"),
    [("CET", "CEST", -1), ("PST", "PDT", -1), ("GMT", "BST", -1), ("UTC", "-08:00", 8)],
)
def test_zones_whose_difference_is_known_lie_on_one_scale(one, other, hours, table):
    path = table(v=[f"1970-01-02 00:00 {zone}" for zone in (one, other)])
    form = fitted(load(table("one.csv", v=[f"1970-01-02 00:00 {one}"])))
    for raw in (load(path).x, form.read([path]).raw):
        assert_allclose(raw[:2, 0], [1, 1 + hours / 24])


def test_a_released_model_reads_zones_as_they_are_written(table):
    cells = [f"1970-01-02 00:00 {zone}" for zone in ("CET", "CEST", "PST")]
    form = fitted(load(table(v=cells), **RELEASED), **RELEASED)
    with pytest.warns(UserWarning, match="Read as one number"):
        assert form.convert(pd.DataFrame({"v": cells})).tolist() == [[1]] * 3


# Types


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_polars_widest_integers_are_numbers(dtype):
    wide = pl.Series([1, None, 2**70, 4], dtype=dtype)
    labels = pl.Series([5, 6, 5, 6], dtype=dtype)
    data = load_data((pl.DataFrame({"v": wide}), labels, labels.sort()))
    assert_array_equal(data.x[:, 0], [1, nan, 2.0**70, 4])
    assert data.classes == data.domains == ("5", "6")
    assert_array_equal(fitted(data).convert(pl.LazyFrame({"v": wide})), data.x)


@pytest.mark.parametrize(
    "odd",
    [
        pl.Series([{1}, "a"], dtype=pl.Object),
        pl.Series([[1, 2], [3]]),
        pl.Series([{"a": 1}, {"a": 2}]),
        pd.Series([object(), object()]),
        pd.Series([1j, 2j]),
    ],
)
def test_a_column_of_objects_is_refused_where_it_is_used(odd):
    frame = (pl if isinstance(odd, pl.Series) else pd).DataFrame({"v": [1, 2], "odd": odd})
    for options in ({}, {"text": ("odd",)}):
        with pytest.raises(UserError, match="'odd' of The data frame holds values of the type"):
            frame_data(frame, **options)
    form = fitted(frame_data(frame, ignore=("odd",)))
    assert form.convert(frame).tolist() == [[1], [2]]
    with pytest.raises(UserError, match="holds values of the type"):
        fitted(frame_data(pd.DataFrame({"odd": ["a", "b"]}))).convert(frame)
