import bz2
import csv
import gzip
import lzma
import subprocess
import sys
import unicodedata

import numpy as np
import pandas as pd
import pytest

from datjax.data.domains import Column
from datjax.data.tabular import cells, encoding, sheets
from datjax.errors import UserError
from tests.sources import load_source, open_source
from tests.tables import HEADER, ROWS, SITES, X, as_text, load, write, write_xlsx

PLAIN = as_text()
LINES = PLAIN.splitlines(keepends=True)
DECIMAL_COMMAS = as_text(separator=";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    return lambda text, **options: load(write(tmp_path / "t.csv", text), **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("plain") / "t.csv", PLAIN))


def assert_same(data, plain):
    np.testing.assert_array_equal(data.x, X)
    assert data.fingerprint == plain.fingerprint  # of the names, labels and domains too


def with_column(*values, name="v"):
    """A table of one input, which repeats `values`."""
    rows = [[SITES[i % 3], values[i % len(values)], i % 2] for i in range(12)]
    return as_text([["site", name, "outcome"], *rows], ";")


def test_a_table_becomes_numbers_and_codes(plain):
    np.testing.assert_array_equal(plain.x, X)
    assert plain.x.dtype == np.float32
    assert [plain.classes[y] for y in plain.y] == [row[-1] for row in ROWS]
    assert [plain.domains[d] for d in plain.domain] == [row[0] for row in ROWS]
    assert plain.columns == (
        Column("age"),
        Column("sex", ("Female", "Male")),
        Column("dose"),
        Column("smoker", ("False", "True")),
    )
    assert plain.notes == ()


def test_the_source_describes_the_file_and_is_found_from_anywhere(tmp_path, monkeypatch):
    write(tmp_path / "d[1].csv", PLAIN)
    write(tmp_path / "d1.csv", "another file")
    monkeypatch.chdir(tmp_path)
    roles = {"label": "outcome", "domain": "site"}
    source = open_source("d[1].csv", **roles)
    assert (source.name, source.kind.name, source.counts) == ("d[1]", "table", (8, 8, 8))
    assert (source.benchmark, source.by_trial, source.num_classes) == (False, False, 2)
    monkeypatch.chdir("/")
    assert open_source(source.location, **roles).domains == tuple(SITES)
    assert load_source(source, **roles, ignore=("age",)).x.shape == (24, 3)


SAME = {
    "byte-order mark": "\ufeff" + PLAIN,
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.rstrip(),
    "semicolons": as_text(separator=";"),
    "tabs": as_text(separator="\t"),
    "bars": as_text(separator="|"),
    "quotes": as_text(cell='"{}"'.format),
    "quotes after a byte-order mark": "\ufeff" + as_text(cell='"{}"'.format),
    "quotes after spaces": as_text(separator=", ", cell='"{}"'.format),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,,,,,\n"),
    "padding": as_text(cell=" {}\xa0 ".format),
    "a comma ends each data row": LINES[0] + "".join(LINES[1:]).replace("\n", ",\n"),
    "empty columns": as_text([["", *row, "", ""] for row in (HEADER, *ROWS)]),
    "an index column": as_text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    **{f"missing as {m}": PLAIN.replace(",,", f",{m},") for m in ["?", "NA", "n/a", "NaN", "NULL"]},
    "TRUE": PLAIN.replace("True", "TRUE").replace("False", "FALSE"),
    "mixed case": PLAIN.replace("Male", "male", 3).replace("Oslo", "OSLO", 1),
    "full-width letters": PLAIN.replace("Male", "Ｍａｌｅ", 1),
    "NUL as padding": PLAIN.replace("Oslo", "Oslo\0", 1),
    "upper-case names": LINES[0].upper() + "".join(LINES[1:]),
    "decomposed accents": unicodedata.normalize("NFD", PLAIN),
    "decimal commas": DECIMAL_COMMAS,
    "quoted decimal commas": as_text(cell='"{}"'.format).replace(".", ","),
    "exponents": as_text(cell=lambda v: f"{v:E}" if isinstance(v, float) else str(v)),
    "title rows": 'Patients, by site; "2020\noutcome\n\n' + PLAIN,
    "a sep= line": "sep=;\n" + as_text(separator=";"),
    "a totals row": PLAIN + "Total,936,,30.5,6,\n",
    "a footer": PLAIN + "\nExported on Monday\n",
    "a units row without labels": LINES[0] + ",years,,mg,,\n" + "".join(LINES[1:]),
}


@pytest.mark.parametrize("form", SAME)
def test_a_resaved_table_is_the_same_table(form, read, plain):
    assert_same(read(SAME[form]), plain)


def test_excel_and_parquet_give_the_same_table(tmp_path, plain):
    assert_same(load(write_xlsx(tmp_path / "t.XLSX", a=[["Title"], [], HEADER, *ROWS])), plain)
    frame = pd.read_csv(write(tmp_path / "t.csv", PLAIN))
    for form in [frame, frame.convert_dtypes(), frame.set_index("site")]:
        form.to_parquet(tmp_path / "t.parquet")
        assert_same(load(tmp_path / "t.parquet"), plain)


def test_data_on_the_second_sheet_needs_the_setting(tmp_path, plain):
    path = write_xlsx(tmp_path / "t.xlsx", About=[["Read me"]], Data=[HEADER, *ROWS])
    with pytest.raises(UserError, match=r"'Read me'.*'About', 'Data'.*--sheet"):
        load(path)
    assert_same(load(path, sheet="data"), plain)
    assert_same(load(path, sheet="2"), plain)
    with pytest.raises(UserError, match=r"Unknown sheet '3'.*About, Data"):
        load(path, sheet="3")


def test_excels_error_cells_stop_as_they_do_in_text(tmp_path):
    book = {
        name: [HEADER, *ROWS, [*ROWS[0][:3], cell, *ROWS[0][4:]]]
        for name, cell in [("a", "#N/A"), ("b", "#DIV/0!")]
    }
    path = write_xlsx(tmp_path / "t.xlsx", **book)
    assert np.isnan(load(path).x[-1, 2])
    with pytest.raises(UserError, match=r"'dose' .* sheet 'b', holds '#DIV/0!' in row 26"):
        load(path, sheet="b")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_needs_the_setting(encoding, tmp_path, plain):
    path = write(tmp_path / "t.csv", PLAIN, encoding)
    with pytest.raises(UserError, match=r"t\.csv is not UTF-8.*--encoding"):
        load(path)
    assert_same(load(path, encoding=encoding), plain)


def test_settings_override_what_is_found(read, plain):
    assert_same(read(as_text(separator=":"), separator=":"), plain)
    assert_same(read(as_text(separator="\t"), separator="tab"), plain)
    assert_same(read("site,outcome\n" + PLAIN, skip_rows=1), plain)
    assert_same(read(DECIMAL_COMMAS, decimal=","), plain)
    assert_same(read(PLAIN, label="Outcome", domain=" SITE"), plain)


def test_commas_in_the_names_of_a_semicolon_file(read):
    assert read(with_column(1, 2, name="a, b, c, d")).columns == (Column("a, b, c, d"),)


def test_labels_and_domains_stay_text(read):
    rows = [[site, 1, label] for site in ["NA", "007", "7"] for label in ["None", "NA", "01"]]
    data = read(as_text([["site", "v", "outcome"], *rows]))
    assert (data.domains, data.classes) == (("007", "7", "NA"), ("01", "NA", "None"))
    assert len(data.x) == 9
    assert "The label 'NA' is kept as text. Only an empty one is missing." in data.notes


def test_names_that_are_all_numbers_sort_by_value(read):
    rows = [[site, 1, label] for site in [10, 9, -1] for label in ["2", "10", "2.0"]]
    data = read(as_text([["site", "v", "outcome"], *rows]))
    assert (data.domains, data.classes) == (("-1", "9", "10"), ("2", "10"))


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1.234", "7.5"], {}, [1.234, 7.5]),
        (["0,234", "7"], {}, [0.234, 7]),
        (["1.234", "2,0"], {}, [1234, 2]),
        (["1,234,567", "1,000"], {}, [1234567, 1000]),
        (["1.234,5", "1\u202f000"], {}, [1234.5, 1000]),
        (["1,234", "7"], {"decimal": ","}, [1.234, 7]),
        (["1,234", "7"], {"decimal": "."}, [1234, 7]),
        (["８０９．５", "7"], {}, [809.5, 7]),
        (["−3", "+.5"], {}, [-3, 0.5]),
    ],
)
def test_numbers_as_people_write_them(values, options, expected, read):
    data = read(with_column(*values), **options)
    assert data.columns == (Column("v"),)
    np.testing.assert_array_equal(data.x[:2, 0], np.float32(expected))


def test_a_cell_may_be_long(read):
    long = "word, " * 30_000 + "end"
    assert read(f'site,v,outcome\na,"{long}",0\na,b,1\n').columns[0].categories == ("b", long)
    assert csv.field_size_limit() == 131_072


def test_a_decimal_after_many_integers_is_kept(read):
    assert read("site,v,outcome\n" + "a,1,0\n" * 30_000 + "a,2.5,1\n").x[-1, 0] == 2.5


STOPS = {
    "a doubtful comma": (with_column("7", "1,234"), r"'v' .* '1,234' in row 3.*--decimal"),
    "both marks": (with_column("2.5", "2,5"), r"'v' .* '2,5' in row 3.*decimal mark '\.'"),
    "a units row": (
        LINES[0] + "name,years,-,mg,-,class\n" + "".join(LINES[1:]),
        r"'age' of .*t\.csv holds 'years' in row 2",
    ),
    "an error cell": (with_column(1, 2, "#DIV/0!"), r"'v' .* '#DIV/0!' in row 4.*--ignore"),
    "mostly dashes": (with_column("-", "-", "-", "-", 1, 2), r"'-' in row 2"),
    "amounts": (with_column("5%", "7%"), r"'5%' in row 2"),
    "infinity": (with_column(1, 2, "inf"), r"'inf' in row 4"),
    "too large": (with_column(1, "1e39"), r"'1e39' in row 3"),
    "no header": ("".join(LINES[1:]), r"no column 'outcome'.*'Genève', '30'.*--skip-rows"),
    "a misspelt name": (PLAIN.replace("outcome", "result"), r"'outcome' for --label.*'result'"),
    "a long row": (PLAIN + "Oslo,1,Male,2,5,True,ill\n", r"Row 26 .* 7 cells.* has 6"),
    "a long first row": (LINES[0] + "x," + "".join(LINES[1:]), r"Row 2 .* 7 cells"),
    "a long row that ends empty": (PLAIN + "Oslo,1,Male,2,5,True,\n", r"Row 26 "),
    "an open quote": (PLAIN.replace("Oslo", '"Oslo', 1), r"row 3 .*quotation mark"),
    "a repeated name": (PLAIN.replace("dose", "age"), r"more than one column 'age'"),
    "no rows": (LINES[0], r"t\.csv has no rows"),
    "an empty file": ("", r"t\.csv is empty"),
    "no inputs": ("site,outcome\na,0\na,1\n", r"no column to learn from"),
    "one class": (PLAIN.replace("well", "ill"), r"from 2 to 1,000 classes.* has 1: ill"),
    "no labels": ("site,v,outcome\na,1,\n", r"No row"),
    "UTF-16 of ASCII": (LINES[0].encode("utf-16-le").decode(), r"--encoding"),
}


@pytest.mark.parametrize("form", STOPS)
def test_a_doubtful_table_stops_with_the_cause(form, read):
    text, message = STOPS[form]
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": None}, r"--label COLUMN.*'site', 'age'"),
        ({"label": "site"}, "must differ"),
        ({"ignore": ("weight",)}, "no column 'weight' to --ignore"),
        ({"group": "patient"}, "no column 'patient' for --group"),
        ({"negative": ("fine",)}, "no label 'fine' for --negative.*ill, well"),
        ({"negative": ("ill", "well")}, "every label"),
        ({"encoding": "klingon"}, "Unknown encoding 'klingon'"),
        ({"separator": ";;"}, "one character"),
        ({"decimal": ";"}, "decimal mark"),
        ({"skip_rows": -1}, "rows to skip"),
        ({"skip_rows": 99}, "is empty"),
    ],
)
def test_a_wrong_setting_is_named(options, message, read):
    with pytest.raises(UserError, match=message):
        read(PLAIN, **options)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet", ".npz", ".pdf"])
def test_a_file_that_is_not_what_its_name_says(suffix, tmp_path):
    with pytest.raises(UserError, match=rf"t\{suffix}"):
        open_source(write(tmp_path / f"t{suffix}", PLAIN))


def test_dropped_and_short_rows_are_counted(read):
    data = read(PLAIN + "Oslo,40\n,1,,,,ill\n")
    assert len(data.x) == 24
    assert "Dropped 2 rows (26, 27) without a label or a domain." in data.notes
    data = read("site,outcome,a,b\nx,0,1,2\nx,1,3\n")
    np.testing.assert_array_equal(data.x, [[1, 2], [3, np.nan]])
    assert "1 row (3) are absent" in data.notes[0]


def test_codes_can_be_declared_categories(read):
    data = read(with_column(10, 2, "3+"), categorical=("V",))
    assert data.columns == (Column("v", ("10", "2", "3+")),)


def test_negative_labels_make_two_classes(read):
    rows = [["a", 1, grade] for grade in [0, 1, 2, 3, 0]]
    data = read(as_text([["site", "v", "outcome"], *rows]), negative=("1", "0"))
    assert data.classes == ("0 or 1", "not 0 or 1")
    assert data.y.tolist() == [0, 0, 1, 1, 0]


def test_groups_are_numbered_and_a_shared_one_is_noted(read):
    text = "site,patient,v,outcome\na,p,1,0\na,P,2,1\nb,q,3,0\nb,,4,1\nb,,5,1\n"
    data = read(text, group="patient")
    assert data.groups.tolist() == [0, 0, 1, 2, 3]
    assert read(text.replace(",,", ",NA,"), group="patient").groups.tolist() == [0, 0, 1, 2, 3]
    assert data.columns == (Column("v"),)
    assert not any("several domains" in note for note in data.notes)
    shared = read(text.replace("q", "p"), group="patient")
    assert any("1 group lie in several domains" in note for note in shared.notes)


def test_suspect_columns_are_noted_and_honest_ones_are_not(tmp_path):
    random = np.random.default_rng(0)
    site, y = np.repeat([0, 1, 2], 100), np.tile(np.repeat([0, 1], 50), 3) * (np.arange(300) < 200)
    noise = random.normal(size=300)
    columns = {
        "site": site,
        "outcome": y,
        "row": random.permutation(300),
        "name": [f"n{i}" for i in random.permutation(300)],
        "patientId": random.integers(10**6, size=100).repeat(3)[random.permutation(300)],
        "bill": 10 * y + noise,
        "treated": np.where(y, "yes", ""),
        "scanner": np.array(["a", "b", "c"])[site],
        "zeroed": np.where(site == 1, 0, noise),
        "sparse": np.where(site == 2, np.nan, noise),
        "honest": y + noise,
        "income": random.permutation(10**5)[:300],
        "lipid": random.integers(50, size=300),
    }
    pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
    notes = "\n".join(load(tmp_path / "t.csv", numeric=("row", "patientId")).notes)
    assert "Looks like an identifier: column 'row', 'name', 'patientId'." in notes
    assert "Gives the label away: column 'bill', 'treated'." in notes
    assert "Gives the domain away: column 'scanner'." in notes
    assert "'zeroed' (1)" in notes.split("Constant in a domain")[1].splitlines()[0]
    assert "'sparse' (2)" in notes.split("Mostly missing in a domain")[1]
    assert "Domain '2' has no row of class '1'." in notes
    assert not any(name in notes for name in ["honest", "income", "lipid"])


def test_values_that_differ_only_in_punctuation_are_noted(read):
    notes = read(PLAIN.replace("Male", "Male.", 1).replace("Oslo", "Os-lo", 1)).notes
    assert "These domains look alike, but are kept apart: 'Os-lo' and 'Oslo'." in notes
    assert "column 'sex' ('Male' and 'Male.')" in notes[-1]
    assert read(with_column("A+", "A-", "1.5 mg", "15 mg")).notes == ()


def test_limits(read, monkeypatch):
    many = "site,v,outcome\n" + "".join(f"s{i},t{i},{i}\n" for i in range(1001))
    with pytest.raises(UserError, match=r"1,000 classes.* has 1,001"):
        read(many)
    with pytest.raises(UserError, match=r"at most 500 domains.*--group"):
        read(many, negative=("0",))
    with pytest.raises(UserError, match=r"'v' .* 1,001 different texts.*--text.*--ignore"):
        read("site,v,outcome\n" + "".join(f"s,t{i},{i % 2}\n" for i in range(1001)))
    monkeypatch.setattr(encoding, "MAX_INPUTS", 5)
    with pytest.raises(UserError, match="6 numeric columns and categories"):
        read(PLAIN)


def test_a_wide_table_is_refused_at_its_header(read):
    names = ",".join(f"c{i}" for i in range(sheets.MAX_COLUMNS))
    with pytest.raises(UserError, match="10,002 columns, and the limit is 10,000"):
        read(f'site,outcome,{names}\n"a row that cannot be split')


def test_work_on_cells_grows_no_faster_than_the_rows(read, monkeypatch):
    calls, number = [], cells._number
    monkeypatch.setattr(cells, "_number", lambda *args: calls.append(1) or number(*args))

    def work(rows):
        calls.clear()
        read("site,v,outcome\n" + "".join(f"{i % 3},{i}.5,{i % 2}\n" for i in range(rows)))
        return len(calls)

    assert 1000 <= work(1000) <= 10 * work(100)


def test_small_data_load_no_heavy_library(tmp_path):
    write(tmp_path / "t.csv", PLAIN)
    np.savez(tmp_path / "a.npz", x=np.eye(4), y=[0, 1, 0, 1], domains=[0, 0, 1, 1])
    code = """
import sys
from datjax.data.options import DataOptions
from datjax.data.sources import find_source
table, plain = DataOptions(label="outcome", domain="site"), DataOptions()
for name, options in [("t.csv", table), ("a.npz", plain), ("tinted-digits", plain)]:
    find_source(name, options).load(options, 0)
assert "jax" not in sys.modules
import datjax.data.labelled_examples
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    heavy = "pandas pyarrow narwhals PIL sklearn scipy python_calamine gdown requests"
    assert not {*heavy.split(), "tensorflow_datasets"} & set(loaded.split())


@pytest.mark.parametrize(
    ("name", "module"), [("t.csv.gz", gzip), ("t.TSV.BZ2", bz2), ("t.txt.xz", lzma)]
)
def test_a_compressed_table_is_the_same_table(name, module, plain, tmp_path):
    path, packed = tmp_path / name, module.compress(PLAIN.encode())
    path.write_bytes(packed)
    assert_same(load(path), plain)
    assert open_source(path, label="outcome", domain="site").name == "t"
    flipped = packed[:60] + bytes([packed[60] ^ 255]) + packed[61:]
    for damaged in (packed[:-9], flipped, PLAIN.encode()):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=f"Cannot unpack .*{name}: it is damaged"):
            load(path)


def test_the_heart_table(real_data):
    path = real_data / "heart" / "heart.csv"
    data, frame = load(path, label="num", domain="dataset"), pd.read_csv(path)
    assert np.bincount(data.domain).tolist() == [304, 293, 123, 200]
    np.testing.assert_array_equal(data.y, frame["num"])
    for column, values in zip(data.columns, data.x.T, strict=True):
        np.testing.assert_array_equal(np.isnan(values), frame[column.name].isna())
        if column.categories is None:
            np.testing.assert_array_equal(values, frame[column.name].astype("float32"))
    notes = "\n".join(data.notes)
    assert "Looks like an identifier, and is left out: column 'id'." in notes
    assert "Constant in a domain: column 'chol' (Switzerland)." in notes
    assert "'ca' (Hungary, Switzerland, VA Long Beach)" in notes
