import gzip
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pydantic
import pytest
from PIL import Image

from datjax.data.domains import Column, DomainData
from datjax.data.kinds.base import AnyPreprocessing
from datjax.errors import UserError
from tests.layouts import write_folder, write_image
from tests.sources import data_options, fitted_preprocessing, load_data
from tests.tables import HEADER, ROWS, X, as_text, load, write, write_xlsx

nan = np.nan
COLUMNS = (Column("colour", ("blue", "green", "red")), Column("size"), Column("unused"))
SHARES = 0.5, 0.5, 0.75, 0.25  # in ROWS, of women, men, non-smokers and smokers


def rows_of(x, columns=None):
    zeros = np.zeros(len(x), np.int32)
    return DomainData(("a",), ("0", "1"), np.float32(x), zeros, zeros, columns=columns)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = write_folder(tmp_path_factory.mktemp("photos"))
    data = load_data(root, image_size=8, center_crop=True)
    return root, data, fitted_preprocessing(data, center_crop=True)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return fitted_preprocessing(load(write(tmp_path_factory.mktemp("table") / "t.csv", as_text())))


def test_a_table_is_fitted_on_the_training_rows_alone(strict):
    training = [[0, 1, nan], [0, 1, nan], [2, 5, nan], [nan, 5, nan], [2, nan, nan]]
    data = rows_of([*training, [1, 1e6, 4], [1, 4, 5]], COLUMNS)
    fitted = fitted_preprocessing(data, range(5))
    assert fitted == fitted_preprocessing(rows_of(training, COLUMNS), [4, 2, 0, 1, 3])
    assert (fitted.raw_shape, fitted.input_shape, fitted.numeric) == ((3,), (5,), 2)
    assert fitted_preprocessing(data, [5, 6]).input_shape == (5,)
    # Sizes are 3 ± 2, and linear up to 4 deviations. The column that was empty stays 0.
    expected = [
        [1, 0, 0.5, 0, 0.5],
        [0, 0, 0, 0, 1],
        [4 + np.log1p((1e6 - 3) / 2 - 4), 0, 0, 0, 0],
        [0.5, 0, 0, 0, 0],
    ]
    np.testing.assert_allclose(fitted.apply(data.x[3:]), expected, rtol=1e-6)
    np.testing.assert_array_equal(fitted.apply(data.x[:1]), [[-1, 0, 1, 0, 0]])


def test_missing_flags_are_set_only_where_training_had_gaps():
    data = rows_of([[0, 1, 1], [0, nan, 2], [0, nan, nan]], COLUMNS)
    flags = fitted_preprocessing(data, [0, 1], missing_flags=True).apply(data.x)[:, 5:]
    np.testing.assert_array_equal(flags, [[0, 0], [1, 0], [1, 0]])


def test_an_outlier_does_not_squash_its_column_and_a_rare_flag_survives():
    x = np.stack([np.linspace(0, 1, 500), np.zeros(500)], axis=1)
    x[0] = 1e9, 1
    data = rows_of(x, COLUMNS[1:])
    inputs = np.asarray(fitted_preprocessing(data).apply(data.x))
    assert inputs[1:, 0].std() == pytest.approx(1, abs=0.01)
    assert inputs[0, 1] == pytest.approx(499**0.5)


def test_arrays_are_standardised_along_their_last_axis(strict):
    x = np.random.default_rng(0).normal([5, -3], [2, 0], size=(20, 6, 2))
    x[0, 0, 0] = nan
    inputs = fitted_preprocessing(rows_of(x), range(10)).apply(np.float32(x))
    without_tails = x[:10, :, 0].clip(*np.nanpercentile(x[:10, :, 0], [1, 99]))
    expected = (x[..., 0] - np.nanmean(without_tails)) / np.nanstd(without_tails)
    np.testing.assert_allclose(inputs[..., 0], np.nan_to_num(expected), atol=1e-5)
    np.testing.assert_array_equal(inputs[..., 1], 0)


def test_images_take_imagenets_units(photos, strict):
    _, data, fitted = photos
    expected = (data.x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(fitted.apply(data.x), expected, atol=1e-5)
    ends = fitted.apply(np.uint8([[0] * 3, [255] * 3]))
    np.testing.assert_allclose(ends, fitted.bounds, atol=1e-6)


@pytest.mark.parametrize("kind", ["images", "table", "numbers", "categories", "arrays"])
def test_each_kind_survives_json_and_export(kind, photos):
    x = np.array([[0, 0.1, nan], [1, 0.7, 2], [2, nan, 3]])
    data = {
        "images": photos[1],
        "table": rows_of(x, COLUMNS),
        "numbers": rows_of(x[:, 1:], COLUMNS[1:]),
        "categories": rows_of(x[:, :1], COLUMNS[:1]),
        "arrays": rows_of(x),
    }[kind]
    fitted = fitted_preprocessing(data, missing_flags=True)
    again = pydantic.TypeAdapter(AnyPreprocessing).validate_json(fitted.model_dump_json())
    assert again == fitted
    assert hash(again) == hash(fitted)
    shape = (*jax.export.symbolic_shape("n"), *again.raw_shape)
    exported = jax.export.export(jax.jit(again.apply))(jax.ShapeDtypeStruct(shape, again.raw_dtype))
    inputs = exported.call(np.asarray(data.x))
    assert (inputs.shape[1:], inputs.dtype) == (fitted.input_shape, np.float32)
    np.testing.assert_allclose(inputs, fitted.apply(data.x), atol=1e-6, equal_nan=False)
    on_host = fitted.apply(data.x, np)
    assert (type(on_host), on_host.dtype) == (np.ndarray, np.float32)
    np.testing.assert_allclose(on_host, inputs, atol=1e-6, equal_nan=False)


def test_prediction_takes_other_orders_extra_columns_and_no_labels(table, tmp_path):
    rows = [["note", *row[4:0:-1]] for row in ([name.upper() for name in HEADER], *ROWS)]
    text = "Title\n" + as_text(rows, ";").replace(".", ",").replace("Male", "MALE")
    paths = [write(tmp_path / "a.csv", text), write_xlsx(tmp_path / "b.xlsx", a=rows[:2])]
    names, raw, _ = table.read(paths)
    np.testing.assert_array_equal(raw, [*X, X[0]])
    assert (names[0], names[-1]) == (f"{paths[0]}:3", f"{paths[1]}:2")


def test_the_order_of_a_tables_columns_does_not_reach_the_model(table, tmp_path):
    data = load(write(tmp_path / "t.csv", as_text(row[::-1] for row in (HEADER, *ROWS))))
    np.testing.assert_array_equal(fitted_preprocessing(data).apply(data.x), table.apply(X))


def test_an_unseen_category_is_reported_and_counts_as_the_average_one(table, tmp_path):
    path, notes = write(tmp_path / "a.csv", "age,sex,dose,smoker\n40,other,,\n"), []
    raw = table.read([path], warn=notes.append).raw
    assert notes == ["The model does not know 'other' in column 'sex' (1 row)."]
    np.testing.assert_array_equal(table.apply(raw)[0, 1:], [0, *SHARES])


def test_a_row_of_missing_values_is_still_predicted(table, tmp_path):
    path = write(tmp_path / "a.csv", "age,sex,dose,smoker\nNA,NA,NA,NA\n")
    np.testing.assert_array_equal(table.apply(table.read([path]).raw), [[0, 0, *SHARES]])


def test_prediction_names_what_is_wrong(table, tmp_path):
    with pytest.raises(UserError, match=r"no column 'dose', 'smoker' that the model needs"):
        table.read([write(tmp_path / "a.csv", "sex,age\nMale,3\n")])
    with pytest.raises(UserError, match=r"'age' .* 'old' in row 2"):
        table.read([write(tmp_path / "a.csv", "age,sex,dose,smoker\nold,Male,1,True\n")])
    with pytest.raises(UserError, match="is not a table"):
        table.read([write_image(tmp_path / "a.png")])
    with pytest.raises(UserError, match="There is no file"):
        table.read([tmp_path / "b.csv"])
    with pytest.raises(UserError, match=r"shape \(rows, 4\), not \(1, 3\)"):
        table.convert([[1, 2, 3]])


def test_a_table_in_memory(table):
    np.testing.assert_array_equal(table.convert(pd.DataFrame(ROWS, columns=HEADER)), X)
    np.testing.assert_array_equal(table.convert([row[1:5] for row in ROWS]), X)
    assert table.convert(pd.DataFrame(columns=HEADER)).shape == (0, 4)


def test_images_for_prediction_are_those_of_training(photos, tmp_path):
    root, data, fitted = photos
    manifest = write(tmp_path / "one column.csv", as_text([["path"], *zip(data.files)]))
    (packed := tmp_path / "list.csv.gz").write_bytes(gzip.compress(manifest.read_bytes()))
    for paths in [[root], data.files, [manifest], [packed]]:
        names, raw, _ = fitted.read(paths)
        assert names == list(map(str, data.files))
        assert isinstance(raw, np.memmap)
        np.testing.assert_array_equal(raw, data.x)
    opened = [Image.open(file) for file in data.files]
    for x in [opened, np.array(opened), list(data.files), data.x]:
        np.testing.assert_array_equal(fitted.convert(x), data.x)


def test_images_in_memory_are_turned_and_flattened(photos, tmp_path):
    fitted = photos[2]
    image, exif = Image.new("L", (16, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 8))
    exif[274] = 3  # upside down
    image.save(tmp_path / "a.png", exif=exif)
    clear = Image.new("RGBA", (5, 5))
    turned, white = fitted.convert([Image.open(tmp_path / "a.png"), clear])
    assert (turned[0].max(), turned[-1].min(), white.min()) == (0, 255, 255)


def test_deep_images_keep_the_range_of_training(photos, tmp_path):
    fitted = fitted_preprocessing(replace(photos[1], value_range=(0, 1000)))
    image = Image.fromarray(np.full((8, 8), 200, np.uint16))
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(fitted.convert(image), 51)
    np.testing.assert_array_equal(fitted.read([tmp_path], warn=[].append).raw, 51)


def test_a_model_of_8_bit_images_scales_each_deep_one_alone(photos, tmp_path):
    files, notes = [tmp_path / "dim.png", tmp_path / "bright.png"], []
    for file, white in zip(files, (100, 4000), strict=True):
        Image.fromarray(np.uint16(white * np.tri(8))).save(file)
    raw = photos[2].read(files, warn=notes.append).raw
    assert raw.max(axis=(1, 2, 3)).tolist() == [255, 255] and "its own darkest" in notes[0]
    np.testing.assert_array_equal(photos[2].convert(files), raw)


def test_a_lone_point_is_in_doubt_for_a_model_of_decimal_commas(table, tmp_path):
    german = as_text(separator=";", cell=lambda value: str(value).replace(".", ","))
    fitted = fitted_preprocessing(load(write(tmp_path / "german.csv", german)))
    new = [write(tmp_path / "new.csv", "age;sex;dose;smoker\n40;Male;1.234;True\n")]
    assert table.read(new).raw[0, 2] == np.float32(1.234)
    assert fitted.read(new, data_options(decimal=",")).raw[0, 2] == 1234
    with pytest.raises(UserError, match="whose point may mark decimals or thousands"):
        fitted.read(new)


def test_a_category_of_the_held_out_domain_alone_gives_a_warning():
    fitted = fitted_preprocessing(rows_of([[0, 1, 2], [2, 3, 4], [1, 5, 6]], COLUMNS), [0, 1])
    with pytest.warns(UserWarning, match="does not know 'green'"):
        fitted.convert([["green", 1, 1]])


def test_wrong_images_are_named(photos, tmp_path):
    root, data, fitted = photos
    with pytest.raises(UserError, match="holds no images"):
        fitted.read([tmp_path])
    bad, notes = write(tmp_path / "bad.jpg", ""), []
    for call in [fitted.read, fitted.convert]:
        with pytest.raises(UserError, match=r"bad\.jpg"):
            call([bad])
    assert len(fitted.read([bad, root], data_options(skip_corrupt=True), notes.append).names) == 8
    assert "Skipped 1 corrupt file" in notes[0]
    with pytest.raises(UserError, match="under a name"):
        fitted.read([write(tmp_path / "list.txt", as_text(zip(data.files)))])
    with pytest.raises(UserError, match="takes uint8 images"):
        fitted.convert(data.x / 255)
    with pytest.raises(UserError, match="one image"):
        fitted.convert(data.x[0])
    with pytest.raises(UserError, match="takes arrays"):
        fitted_preprocessing(replace(data, x=data.x[..., :2])).read([root])
