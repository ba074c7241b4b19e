from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from datjax.data.domains import Column
from datjax.data.in_memory import original_labels
from datjax.data.sources import IN_MEMORY
from datjax.errors import UserError
from tests.layouts import write_folder
from tests.sources import data_options, fitted_preprocessing, load_data, open_source
from tests.tables import HEADER, ROWS, X, load

nan = np.nan
ROLES = {"label": "outcome", "domain": "site"}
FRAME = pd.DataFrame(ROWS, columns=HEADER).replace("", nan).infer_objects()
TYPED = pl.DataFrame(
    {
        "count": [1, None, 3, 4],
        "price": [Decimal("1.234"), Decimal("2.500"), None, Decimal("4.000")],
        "flag": [True, None, False, True],
        "ward": pl.Series(["30", "4", None, "4"], dtype=pl.Categorical),
        "grade": pl.Series(["2", None, "1", "2"], dtype=pl.Enum(["2", "1", "0"])),
        "note": ["b", "a", None, "a"],
    }
)
TYPED_X = [[1, 1.234, 1, 1, 1, 1], [nan, 2.5, nan, 0, nan, 0], [3, nan, 0, nan, 0, nan]]
LIBRARIES = {
    "pandas": lambda frame: frame.to_pandas(),
    "polars": lambda frame: frame,
    "lazy": lambda frame: frame.lazy(),
    "arrow": lambda frame: frame.to_arrow(),
    "batch": lambda frame: frame.to_arrow().to_batches()[0],
}


def loaded(data, **options):
    return load_data(data, **ROLES | options)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_is_the_table_that_its_files_are(library, tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    FRAME.to_parquet(tmp_path / "t.parquet")
    data = loaded(LIBRARIES[library](pl.from_pandas(FRAME)))
    np.testing.assert_array_equal(data.x, X)
    for stored in map(load, tmp_path.iterdir()):
        assert (data.fingerprint, data.notes) == (stored.fingerprint, stored.notes)


@pytest.mark.parametrize("library", LIBRARIES)
def test_types_mean_the_same_in_each_library_and_columns_go_by_name(library):
    convert = LIBRARIES[library]
    data = load_data((convert(TYPED), [0, 1, 0, 1], list("aabb")))
    assert data.columns == (
        Column("count"),
        Column("price"),
        Column("flag", ("False", "True")),
        Column("ward", ("4", "30")),
        Column("grade", ("1", "2")),
        Column("note", ("a", "b")),
    )
    np.testing.assert_array_equal(data.x[:3], np.float32(TYPED_X))
    fitted = fitted_preprocessing(data)
    np.testing.assert_array_equal(fitted.convert(convert(TYPED[:, ::-1])), data.x)


@pytest.mark.parametrize(
    "series", [pd.Series, pl.Series, pa.array, lambda values: pa.chunked_array([values])]
)
def test_series_are_labels_domains_and_groups(series):
    given = (
        np.eye(4),
        series([True, False] * 2),
        series([7, 7, 3, 3]),
        series(["p", None, "p", "q"]),
    )
    data = load_data(given)
    assert (data.domains, data.groups.tolist()) == (("3", "7"), [0, 2, 0, 1])
    assert original_labels(data.classes, given, data_options()) == [False, True]


@pytest.mark.parametrize("arrow", [False, True])
def test_a_null_in_a_categorical_series_is_missing(arrow):
    ward = pa.chunked_array([TYPED["ward"].to_arrow()]) if arrow else TYPED["ward"]
    with pytest.raises(UserError, match=r"y\[2\] is missing"):
        load_data((np.eye(4), ward, list("aabb")))


def test_a_frames_labels_keep_their_type_and_the_frame_stays_as_it_was():
    frame = FRAME.assign(outcome=FRAME.outcome.map({"ill": 10, "well": 9})).set_index("site")
    before, data = frame.copy(), loaded(frame)
    assert original_labels(data.classes, frame, data_options(**ROLES)) == [9, 10]
    np.testing.assert_array_equal(data.x, X)
    pd.testing.assert_frame_equal(frame, before)


def test_a_frame_of_paths_is_a_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(root := write_folder(tmp_path))
    expected = load_data(root, image_size=8)
    rows = [(file.relative_to(root), *file.parts[-3:-1]) for file in expected.files]
    data = loaded(pd.DataFrame(rows, columns=["file", "site", "outcome"]), image_size=8)
    assert (data.files, data.fingerprint) == (expected.files, expected.fingerprint)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.eye(3), "must be a data frame, or a tuple"),
        ((X,), "has 1 part"),
        ((X, FRAME.outcome, FRAME.site), "--label does not apply"),
        ((FRAME, FRAME.outcome, FRAME.site), "--label does not apply"),
        (FRAME.drop(columns="site"), "no column 'site'"),
        (pa.table([[1], [2]], names=["a", "a"]), "columns of one name"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(UserError, match=message):
        loaded(data)


def test_data_in_memory_cannot_be_found_again():
    source = open_source(FRAME, **ROLES)
    assert (source.name, source.record_name, source.location) == ("data", "data", IN_MEMORY)
    with pytest.raises(UserError, match="Pass them again"):
        open_source(source.location)
