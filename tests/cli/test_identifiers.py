"""`predict --id`."""

import csv
import json

import pandas as pd
import pytest

from datjax.cli.identifiers import read_identifiers
from datjax.data.domains import IMAGENET
from datjax.data.kinds.images import ImagePreprocessing
from datjax.errors import UserError
from datjax.support.former_rules import OF_READING
from tests.data.test_meanings import rewritten
from tests.layouts import write_image
from tests.sources import data_options
from tests.stored.archives import VISITS
from tests.tables import fitted, load, write_xlsx

STORED = VISITS[1]
MODEL = STORED / "study" / "visits_erm_test2_draw0_trial0" / "model.safetensors"
IDS = ["007", "1.0", "NA", "=1+1", ""]


def test_each_format_carries_the_users_own_names(datjax, tmp_path):
    path = tmp_path / "new.csv"
    pd.read_csv(STORED / "visits.csv")[:5].assign(Record=IDS).to_csv(path, index=False)

    def predict(*flags, status=0):
        return datjax("predict", MODEL, path, *flags, status=status)

    plain, named = (
        json.loads(predict("--format", "json", *flags).out)["predictions"]
        for flags in ([], ["--id", "Record"])
    )
    assert named == [row | {"id": name} for row, name in zip(plain, IDS, strict=True)]
    rows = csv.DictReader(predict("--format", "csv", "--id", "Record").out.splitlines())
    assert [row["Record"] for row in rows] == ["007", "1.0", "NA", "'=1+1", ""]
    lines = predict("--id", "record").out.splitlines()
    assert [line.split()[1] for line in lines[:3]] == ["record", "007", "1.0"]
    assert "no column 'typo' for --id" in predict("--id", "typo", status=2).err


def test_a_manifests_names_stay_with_their_images_when_one_is_skipped(tmp_path):
    write_image(tmp_path / "a.png")
    (path := tmp_path / "m.csv").write_text("id,file\nx,a.png\ny,absent.png\nz,a.png\n")
    options = data_options(skip_corrupt=True)
    form = ImagePreprocessing(raw_shape=(8, 8, 3), pixels=IMAGENET)
    read = form.read([path], options, print)
    assert read_identifiers([path], "id", form, options).of(read.names) == ["x", "z"]
    with pytest.raises(UserError, match=r"--id names a column .*a\.png is neither"):
        read_identifiers([tmp_path / "a.png"], "id", form, options)


def test_names_are_read_by_the_models_former_rules(tmp_path):
    """The first release read a workbook's first sheet even if it was hidden."""
    head = ["name", "site", "v", "outcome"]
    draft, final = [head, ["p", "a", 1, 0], ["q", "a", 2, 1]], [head, ["r", "a", 3, 0]]
    path = write_xlsx(tmp_path / "t.xlsx", draft=draft, final=final)
    rewritten(path, 'name="draft"', 'name="draft" state="hidden"')
    form = fitted(load(path, former_rules=OF_READING), former_rules=OF_READING)
    ids = read_identifiers([path], "name", form, data_options())
    assert ids.of(form.read([path]).names) == ["p", "q"]
