import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from datjax.data.domains import Column
from datjax.data.in_memory import original_labels
from datjax.errors import UserError
from tests.sources import data_options, fitted_preprocessing, load_source, open_source

Y, DOMAINS = [10, 2, 10, 2], ["b", "b", "a", "a"]


def opened(x, y=Y, domains=DOMAINS, groups=None):
    source = open_source((x, y, domains, groups))
    return source, load_source(source)


@pytest.mark.parametrize(
    ("shape", "dtype", "kind", "row"),
    [
        ((9, 7, 3), np.uint8, "images", (9, 7, 3)),
        ((9, 7), np.uint8, "arrays", (9, 7, 1)),
        ((5,), np.uint8, "arrays", (5,)),
        ((6, 2), np.float64, "arrays", (6, 2)),
        ((), np.int64, "arrays", (1,)),
    ],
)
def test_arrays_come_back(shape, dtype, kind, row, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(4, *shape)).astype(dtype)
    source, data = opened(x, groups=[7, 7, 8, 9])
    assert (source.kind.name, source.counts) == (kind, (2, 2))
    np.testing.assert_array_equal(data.x, x.reshape(4, *row))
    assert (data.classes, data.y.tolist()) == (("2", "10"), [1, 0, 1, 0])
    assert (data.domains, data.groups.tolist()) == (("a", "b"), [0, 0, 1, 2])
    preprocessing = fitted_preprocessing(data)
    np.testing.assert_array_equal(preprocessing.convert(x), data.x)
    np.savez(path := tmp_path / "a.npz", x=x, y=Y, domains=DOMAINS, groups=[7, 7, 8, 9])
    np.testing.assert_array_equal(preprocessing.read([path]).raw, data.x)
    stored = open_source(path)
    assert load_source(stored).fingerprint == data.fingerprint
    assert stored.of_arrays and source.of_arrays and source.in_memory and not stored.in_memory


@pytest.mark.parametrize("frame", [False, True])
@pytest.mark.parametrize(
    "y",
    [Y, [1.0, 0.5, 1.0, 0.5], [True, False] * 2, ["NA", " b", "007", "7"], ["1", "1.0", "2", "2"]],
)
def test_class_names_lead_back_to_the_labels(y, frame):
    x = pd.DataFrame(np.eye(4)) if frame else np.eye(4)
    _, data = opened(x, pd.Series(y, index=[3, 2, 1, 0]))
    labels = original_labels(data.classes, (x, y, DOMAINS), data_options())
    labels = [labels[i] for i in data.y]
    assert labels == (["1", "1", "2", "2"] if "1.0" in y else y)
    assert type(labels[0]) is type(y[0])


def test_times_as_labels_come_back_as_text():
    y = np.array(["2020-01-01", "2021-01-01"] * 2, "datetime64[ns]")
    labels = original_labels(opened(np.eye(4), y)[1].classes, (None, y, None), data_options())
    assert [label[:10] for label in labels] == ["2020-01-01", "2021-01-01"]


@pytest.mark.parametrize(
    ("x", "blank"),
    [
        (np.ma.masked_equal(np.eye(4, dtype=int), 0), np.nan),
        (np.ma.masked_equal(np.eye(4, dtype=bool), False), np.nan),
        (np.ma.array(np.eye(4)), 0),
        (sparse.csr_matrix(np.eye(4)), 0),
        (sparse.coo_array(np.eye(4)), 0),
        (np.eye(4, dtype=jnp.bfloat16), 0),
    ],
)
def test_masked_sparse_and_bfloat16_arrays(x, blank):
    data, expected = opened(x)[1], np.where(np.eye(4), 1, blank)
    np.testing.assert_array_equal(data.x, np.float32(expected), strict=True)
    fitted = fitted_preprocessing(data)
    np.testing.assert_array_equal(fitted.convert(x), expected)


def test_masked_text_is_missing():
    x = np.ma.masked_equal([["a"], ["b"], ["-"], ["a"]], "-")
    np.testing.assert_array_equal(opened(x)[1].x[:, 0], [0, 1, np.nan, 0])


def test_the_callers_array_is_not_copied():
    x = np.eye(4, dtype=np.float32)
    x.flags.writeable = False
    assert np.shares_memory(opened(x)[1].x, x)


def test_a_data_frame_is_a_table():
    frame = pd.DataFrame(
        {
            "Y": [1.234, np.nan, 3, 4],
            7: pd.Categorical([30, 4, None, 4]),
            "mixed": ["a", None, "b", True],
            "count": pd.array([1, None, 3, 4], "Int64"),
            "tiny": np.float32([0.1, 1e-9, 3, 4]),
        }
    )
    source, data = opened(frame, groups=list("ppqr"))
    assert source.kind.name == "table"
    assert data.columns[:3] == (
        Column("Y"),
        Column("7", ("4", "30")),
        Column("mixed", ("a", "b", "True")),
    )
    nan = np.nan
    rows = [[1.234, 1, 0, 1, 0.1], [nan, 0, nan, nan, 1e-9], [3, nan, 1, 3, 3], [4, 0, 2, 4, 4]]
    np.testing.assert_array_equal(data.x, np.float32(rows))
    assert data.groups.tolist() == [0, 0, 1, 2]
    preprocessing = fitted_preprocessing(data)
    np.testing.assert_array_equal(preprocessing.convert(frame.iloc[:, ::-1]), data.x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [0, 1]}, r"y must hold one value for each of the 4 rows.*\(2,\)"),
        ({"y": np.eye(4)}, r"y must hold one value"),
        ({"y": [0, 1, np.nan, 1]}, r"y\[2\] is missing"),
        ({"y": [1] * 4}, "from 2 to 1,000 classes"),
        ({"x": [[1], [2], [np.inf], [3]]}, "Row 2 of x is infinite"),
        ({"x": [[1], [2, 3], [4], [5]]}, "differ in shape"),
        ({"x": np.zeros((4, 0))}, "empty"),
        ({"y": np.ma.masked_equal([0, 1, 2, 1], 2)}, r"y\[2\] is missing"),
        ({"x": sparse.coo_array((4, 10**9))}, "4,000,000,000 entries when dense"),
        ({"x": None}, "must be an array"),
        ({"x": np.zeros((4, 2), complex)}, "must hold numbers"),
        ({"x": np.zeros((4, 3, 8, 8), np.uint8)}, "channels first"),
        ({"x": np.zeros((4, 8, 1025), np.uint8)}, "limit is 1024"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        opened(**{"x": np.eye(4), **arguments})


def test_an_archive_needs_its_names_and_no_objects(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=np.eye(4), labels=Y, domains=DOMAINS)
    with pytest.raises(UserError, match="no array y, only: x, labels, domains"):
        open_source(path)
    np.savez(path, x=np.eye(4), y=np.array(Y, object), domains=DOMAINS)
    with pytest.raises(UserError, match="never unpickled"):
        open_source(path)
