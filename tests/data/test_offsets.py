import json

import jax
import numpy as np
import pandas as pd
import pytest

from datjax import UserError, fit
from datjax.support.former_rules import OF_READING
from tests.sources import fitted_preprocessing, load_data
from tests.tables import load, write_xlsx

EPOCH = 1_700_000_000
ROWS = np.arange(180)
SECONDS = ROWS * 7 % 60
Y, SITE = (SECONDS >= 30).astype(int), ROWS // 60


def saved(path, values):
    """The data of a file whose inputs are `values` and a column of small numbers."""
    frame = pd.DataFrame({"time": values, "other": ROWS % 7, "outcome": Y, "site": SITE})
    if path.suffix == ".npz":
        np.savez(path, x=frame[["time", "other"]].to_numpy(), y=Y, domains=SITE)
        return load_data(path)
    if path.suffix == ".xlsx":
        write_xlsx(path, a=[list(frame), *frame.to_numpy().tolist()])
    else:
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
    return load(path)


@pytest.mark.parametrize("offset", [EPOCH, -1e12 - 0.5])
@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet", "t.npz"])
def test_an_offset_reaches_neither_the_model_nor_the_warnings(name, offset, tmp_path):
    small, large = saved(tmp_path / name, SECONDS), saved(tmp_path / name, offset + SECONDS)
    assert (small.offset, large.offset, large.notes) == ((), (offset, 0), small.notes)
    np.testing.assert_array_equal(large.x, small.x)
    fitted = fitted_preprocessing(large, ROWS)
    np.testing.assert_array_equal(fitted.read([tmp_path / name]).raw, small.x)
    np.testing.assert_array_equal(fitted.convert([[offset + 3, 5]]), [[3, 5]])


def test_an_old_study_goes_on_with_the_inputs_that_it_had(tmp_path):
    saved(tmp_path / "t.csv", EPOCH + SECONDS)
    data = load(tmp_path / "t.csv", former_rules=OF_READING)
    assert data.offset == () and (data.x[:, 0] == np.float32(EPOCH + SECONDS)).all()


def test_gaps_and_an_outlier_do_not_hide_an_offset(tmp_path):
    data = saved(tmp_path / "t.csv", [0, np.nan, *(EPOCH + SECONDS[2:])])
    np.testing.assert_array_equal(data.x[:, 0], [-EPOCH, np.nan, *SECONDS[2:]])


@pytest.mark.parametrize(
    "values",
    [2000 + SECONDS, 36.6 + SECONDS / 100, EPOCH + 86_401 * SECONDS, [0.3, 0.1 + 0.2] * 90],
)
def test_numbers_that_float32_tells_apart_are_only_rounded(values, tmp_path):
    data = saved(tmp_path / "t.csv", values)
    assert data.offset == ()
    np.testing.assert_array_equal(data.x[:, 0], np.float32(values))


def test_a_model_with_an_offset_predicts_exports_and_knows_its_data(datjax, tmp_path):
    def train(x, out=None):
        return fit(x, Y, SITE, "erm", steps=20, width=8, lr=0.02, devices=1, out=out)

    x, out, artefact = EPOCH + SECONDS[:, None], tmp_path / "study", tmp_path / "m.jaxexport"
    expected = train(x - EPOCH).predict_proba(x - EPOCH)
    np.testing.assert_array_equal(train(x, out).predict_proba(x), expected)
    assert "input.offset" in datjax("export", out, "--out", artefact).err
    offset = json.loads((tmp_path / "m.jaxexport.json").read_text())["input"]["offset"]
    exported = jax.export.deserialize(bytearray(artefact.read_bytes()))
    np.testing.assert_allclose(exported.call(np.float32(x - offset)), expected, atol=1e-5)
    with pytest.raises(UserError, match="content has changed"):
        train(x[::-1], out)  # the same, in float32
