"""Cells that reading could merge, drop or misread: spellings, times and merged ranges."""

import datetime as dt
import json
import struct
import zipfile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from datjax import fit
from datjax.data.domains import Column
from datjax.data.labelled_examples import Reader, roles_in
from datjax.data.tabular import sheets
from datjax.errors import UserError
from datjax.support.former_rules import OF_READING
from tests.plans import jobs_of, plan
from tests.sources import data_options, load_data
from tests.studies import stored_spec
from tests.tables import fitted, load, write, write_xlsx

nan = np.nan
GENOTYPES = ["AA", "Aa", "aa"]


def from_memory(values):
    given = pd.DataFrame({"v": values}), np.arange(len(values)) % 2, [0] * len(values)
    return load_data(given)


def test_a_files_name_changes_no_seed(table):
    specs = [
        plan(data=str(table(name)), label="outcome", domain="site") for name in ("t.csv", "u.tsv")
    ]
    one, other = ([jobs_of(s).resolve(run).seed for run in s.runs] for s in specs)
    assert one == other
    assert len(set(one)) == len(one) == 4


# Spellings


@pytest.mark.parametrize(
    "values", [GENOTYPES, ["m2", "m²"], ["250", "250.0", "250.00"], ["Maße", "Masse"]]
)
@pytest.mark.parametrize("role", ["categorical", "label", "domain", "group", "subgroup"])
def test_every_merge_is_named_and_can_be_turned_off(role, values, table):
    def count(data):
        found = {"label": data.y, "domain": data.domain, "group": data.groups}
        found |= {"subgroup": role == "subgroup" and data.subgroups // 2}
        return len(np.unique(found.get(role, data.x[:, -1])))

    path = table(g=[*values, "other"])
    options = {role: ("g",) if role == "categorical" else "g", "categorical": ("g",)}
    options["categorical"] *= role in ("categorical", "subgroup")
    merged, apart = load(path, **options), load(path, verbatim=True, **options)
    assert (count(merged), count(apart)) == (2, len(values) + 1)
    spellings = " = ".join(map(repr, sorted(values)))
    note = f"Read as one value: column 'g' ({spellings}). To keep them apart, pass --verbatim."
    assert note in merged.notes
    assert not any("Read as" in note for note in apart.notes)


def test_labels_that_merge_into_one_class_name_the_switch(table):
    with pytest.raises(UserError, match=r"has 1: AA.*'AA' = 'Aa' = 'aa'.*--verbatim"):
        load(table(outcome=GENOTYPES))
    data = load(table(outcome=GENOTYPES), verbatim=True, negative=("aa",))
    assert (data.classes, data.y[:3].tolist()) == (("aa", "not aa"), [1, 1, 0])


def test_a_split_keeps_its_spellings_apart_too(table):
    options = {"split": "part", "split_roles": ("train=A", "test=a"), "verbatim": True}
    assert np.bincount(load(table(part="AAa", site="s"), **options).domain).tolist() == [8, 4]


def test_columns_that_would_join_to_one_name_stop(table):
    with pytest.raises(UserError, match="join to 'a/b/c'"):
        load(table(site=["a/b", "a"], ward=["c", "b/c"]), domain="site,ward")


@pytest.mark.parametrize(
    "codes", [["07", "7"], ["1.1", "1.10"], ["2000", "2E3"], [str(2**53), str(2**53 + 1)]]
)
def test_codes_that_are_one_number_are_named(codes, table):
    path = table(v=[*codes, "5"])
    [note] = [note for note in load(path).notes if "Read as" in note]
    assert f"one number: column 'v' ('{codes[0]}' = '{codes[1]}')" in note
    assert "--categorical" in note
    assert set(load(path, categorical=("v",)).columns[0].categories) == {*codes, "5"}


def test_what_a_program_writes_gives_no_note(table):
    assert load(table(v=["0.0", "-0.0", "", "1.5"], w=["a", " a", "", "b"])).notes == ()


def test_what_became_missing_is_named_and_can_be_kept(table):
    path = table(region=["Europe", "Asia", "NA"], v=["1", "?", "2"], patient=["Null", "Li"])
    options = {"categorical": ("region",), "group": "patient"}
    notes = "\n".join(load(path, **options).notes)
    assert "missing value: column 'region' ('NA'). To keep such cells, pass --verbatim." in notes
    assert "missing value: column 'patient' ('Null')" in notes
    assert "missing number: column 'v' ('?')" in notes
    kept = load(path, verbatim=True, **options)
    assert kept.columns[1].categories == ("Asia", "Europe", "NA")
    assert (kept.groups.max(), np.isnan(kept.x[1, 0])) == (1, True)
    notes = load(table(outcome=["1", "n/a", "2"]), task="regression").notes
    assert "Read as a missing target: column 'outcome' ('n/a')." in notes


@pytest.mark.parametrize("labels", [["0", "1"], ["FALSE", "TRUE"], ["no", "yes"]])
@pytest.mark.parametrize("marker", ["NA", "?", "#N/A"])
def test_a_gap_marker_among_numbers_or_answers_is_no_class(labels, marker, table):
    path, notes = table(outcome=[*labels, marker], site="a"), []
    frame = pd.read_csv(path, sep=";", dtype=str, keep_default_na=False)
    for data in (load(path), load(frame), load(path, negative=labels[:1])):
        assert data.y.tolist() == [0, 1] * 4
        assert "Dropped 4 rows" in data.notes[0]
        assert f"missing value: column 'outcome' ({marker!r})" in data.notes[1]
    for options in ({"verbatim": True}, {"negative": (marker,)}, {"former_rules": OF_READING}):
        assert len(load(path, **options).y) == 12
    with pytest.raises(UserError, match=r"y\[2\] is missing"):
        load_data((np.eye(3), [*labels, marker], [0] * 3))

    reader = Reader(fitted(data), labels, {"label": "outcome"}, notes.append)
    assert reader.from_file(path, data_options()).y.tolist() == [0, 1] * 4
    adapting, knowing = reader.for_adapting(), reader._replace(classes=[*labels, marker])
    for one, expected in ((adapting, [0, 1, -1]), (knowing, [0, 1, 2])):
        assert one.from_file(path, data_options()).y.tolist() == expected * 4
        assert one.from_memory(frame, "outcome", None).y.tolist() == expected * 4


def test_na_in_one_of_several_columns_is_no_group(table):
    path = table(g=["1", "NA"], h="x")
    assert len(set(load(path, group="g,h").groups)) == len(set(load(path, group="g").groups)) == 7
    assert len(set(load(path, group="g,h", former_rules=OF_READING).groups)) == 2


def test_categories_that_the_format_lists_stay_apart(tmp_path):
    values = pd.Categorical([*GENOTYPES, "NA", None])
    frame = pd.DataFrame({"v": values, "site": 0, "outcome": [0, 1, 0, 1, 0]})
    frame.to_parquet(path := tmp_path / "t.parquet")
    for data in (from_memory(values), load(path)):
        assert data.columns == (Column("v", (*GENOTYPES, "NA"), verbatim=True),)
        assert_array_equal(fitted(data).convert(frame)[:, 0], [0, 1, 2, 3, nan])
    assert load(path, former_rules=OF_READING).columns == (Column("v", ("AA",)),)


def test_arrays_name_their_merges_too(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.eye(3), y=["1", "1.0", "2"], domains=[0] * 3)
    merged, apart = (
        load(path, label=None, domain=None, verbatim=verbatim) for verbatim in (False, True)
    )
    assert "column 'y' ('1' = '1.0')" in merged.notes[0]
    assert apart.classes == ("1", "1.0", "2")


def test_a_model_reads_new_rows_as_it_read_its_own(table):
    new, notes = table("new.csv", v=["aa", "NA", "aA"]), []
    exact = fitted(load(table(v=[*GENOTYPES, "NA"]), verbatim=True))
    assert exact.read([new], warn=notes.append).raw[:3, 0].tolist() == [2, 3, -1]
    assert notes == ["The model does not know 'aA' in column 'v' (4 rows)."]
    loose = fitted(load(table(v=["AA", "B"])))
    assert_array_equal(loose.read([new], warn=notes.append).raw[:3, 0], [0, nan, 0])
    assert "('AA' = 'aA' = 'aa'). To keep them apart, train with --verbatim." in notes[1]
    assert "missing value: column 'v' ('NA')" in notes[2]


def test_scoring_reads_labels_and_domains_as_training_did(table):
    path, notes = table(outcome=GENOTYPES, site="aA"), []
    form, roles = fitted(load(path, verbatim=True)), {"label": "outcome", "domain": "site"}
    exact = Reader(form, GENOTYPES, roles_in(roles | {"verbatim": True}), notes.append)
    frame = pd.read_csv(path, sep=";")
    for found in exact.from_file(path, data_options()), exact.from_memory(frame, "outcome", "site"):
        assert (found.y[:3].tolist(), found.domain.names, notes) == ([0, 1, 2], ("A", "a"), [])
    Reader(form, ["aA", "B"], roles, notes.append).from_file(path, data_options())
    assert "'outcome' ('AA' = 'Aa' = 'aa'), 'site' ('A' = 'a')" in notes[0]
    assert "'outcome' ('aA' = 'AA')" in notes[1]


def test_a_frame_beside_its_labels_names_its_merges():
    assert "'v' ('1' = '1.0')" in from_memory(["1", "1.0", "a", "b", "c"]).notes[0]


def test_free_text_is_pointed_to_its_flag(table):
    notes = load(table(v=[f"seen on day {i}" for i in range(12)])).notes
    assert notes == ("Looks like free text: column 'v'. Pass it to --text, or to --ignore.",)


# Times

DAYS = [dt.datetime(2020, 2, 1), dt.datetime(1999, 12, 31)]
MOMENTS = [dt.datetime(2020, 2, 1, 18), dt.datetime(1999, 12, 31, 0, 30)]


def days(moments):
    return [(moment - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1) for moment in moments]


def numbers(data):
    return data.x[:, 0].astype(float) + (data.offset or [0])[0]


@pytest.mark.parametrize(
    ("form", "moments"),
    [(form, DAYS) for form in ("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y")]
    + [(form, DAYS) for form in ("%d-%b-%y", "%B %d, %Y", "%a %d %B %Y", "%d%b%Y", "%Y年%m月%d日")]
    + [(form, MOMENTS) for form in ("%F %T CET", "%a %b %d %T %Y", "%Y:%m:%d %T", "%d%b%Y:%T")]
    + [(form, MOMENTS) for form in ("%Y%m%dT%H%M%S", "%a %b %d %T +0000 %Y")]
    + [(form, MOMENTS) for form in ("%Y-%m-%dT%H:%M:%S.%fZ", "%m/%d/%Y %I:%M %p")],
)
def test_dates_as_people_write_them_are_days_since_1970(form, moments, table):
    data = load(table(v=[*(moment.strftime(form) for moment in moments), ""]))
    assert_allclose(numbers(data)[:3], [*days(moments), nan], atol=2e-3)
    assert_array_equal(fitted(data).read([table(v=list(map(str, moments)))]).raw[:2], data.x[:2])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pd.to_datetime([*MOMENTS, None]), [*days(MOMENTS), nan]),
        (pd.to_datetime(MOMENTS, utc=True).tz_convert("Etc/GMT+5"), days(MOMENTS)),
        ([day.date() for day in DAYS], days(DAYS)),
        (pd.period_range("1970-01", periods=2, freq="M"), [0, 31]),
        (pd.period_range("1970-01", periods=2, freq="Q"), [0, 90]),
        (["01/1970", "2/1970", "Mar-70", "Q2 1970"], [0, 31, 59, 90]),
        (["01/01/1970", "02/02/1970"], [0, 32]),
        (["15/01/70", "15/01/71"], [14, 379]),
        (["15.01.01", "15.01.02"], [11337, 11702]),
        (["6:00", "18:00:00"], [0.25, 0.75]),
        (["18:00", "3:00:00", "12:00:00"], [0.75, 0.125, 0.5]),
        (["6:00 pm", "3:00:00 am"], [0.75, 0.125]),
        (pd.to_timedelta(["36h", "-6h"]), [1.5, -0.25]),
        ([dt.time(6), dt.time(18)], [0.25, 0.75]),
        (["6:00", "18:00"], [0.25, 0.75]),
    ],
)
def test_a_frames_times_are_numbers(values, expected):
    data = from_memory(values)
    assert_allclose(numbers(data), expected, atol=2e-3)
    assert_array_equal(fitted(data).convert(pd.DataFrame({"v": values})), data.x)


def test_october_is_known_after_pandas_has_made_a_number_of_it(table):
    def months(*cells):
        frame = pd.read_csv(table(site=cells), sep=";")
        return load(frame, period="month").domains

    assert months("2024.01", "2024.09", "2024.10") == ("2024-01", "2024-09", "2024-10")
    assert months("2024.1", "2024.2") == ("2024-01", "2024-02")
    for cells in (["2024.10", "2024.11"], ["2024.1", "2024.2", "2024.10", "2024.12"]):
        with pytest.raises(UserError, match=r"'2024\.1', which may be January, or October"):
            months(*cells)
    assert load(table(site=["2024.1", "2024.10"]), period="month").domains == ("2024-01", "2024-10")


def test_a_date_that_became_missing_is_named(table):
    assert "column 'v' ('?')" in load(table(v=["2020-02-01", "?", "2020-02-02"])).notes[0]


def test_seconds_of_one_day_stay_apart():
    data = from_memory(pd.date_range("2024-05-01", periods=60, freq="s"))
    assert_allclose(data.x[:, 0] * 86_400, np.arange(60), atol=1e-3)


def test_a_model_remembers_the_order_of_day_and_month(table):
    form = fitted(load(table(v=["12/31/1999", "02/01/2020"])))
    assert form.read([table(v=["02/01/2020"])]).raw[0] == days(DAYS)[0]
    assert form.read([table(v=["31/12/1999"])]).raw[0] == days(DAYS)[1]
    with pytest.raises(UserError, match="holds '43862' in row 2, which is no date"):
        form.read([table(v=["43862"])])
    with pytest.raises(UserError, match="tells the day from the month"):
        fitted(load(table(v=["2020-02-01", "2020-02-02"]))).read([table(v=["02/01/2020"])])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2020", "01/03/2020"], "'01/02/2020' in row 2, and no date there tells the day"),
        (["2020-02-01", "2020-02-02", "soon"], "'soon' in row 4, which is no date"),
        (["2020-02-01", "2020-02-30"], "'2020-02-30' in row 3, which is no date"),
        (["13/01/2020", "01/13/2020"], "which is no date"),
        (["1:00:10", "45:00"], "'45:00' in row 3, which may be hours or minutes"),
        (["5:30", "12:10", "1:00:10"], "'5:30' in row 2, which may be hours or minutes"),
        (["15/03/69", "15/03/45"], "'15/03/45' in row 3, which may be of either century"),
        (["24-01-15", "24-01-16", "24-02-01"], "whose year may come first"),
        (["Jan-01", "Jan-02"], "'Jan-01' in row 2, which may end in a day or a year"),
    ],
)
def test_doubtful_dates_stop_a_new_study_and_no_old_one(values, message, table):
    with pytest.raises(UserError, match=f"{message}.*--categorical"):
        fitted(load(table(v=values)))
    for options in ({"former_rules": OF_READING}, {"categorical": ("v",)}):
        assert set(fitted(load(table(v=values), **options)).columns[0].categories) == set(values)


@pytest.mark.parametrize("values", [["1:10", "1:40", "1:160"], ["May", "June"], ["1-2", "3-4"]])
def test_what_only_resembles_times_stays_categories(values, table):
    assert set(load(table(v=values)).columns[0].categories) == set(values)


@pytest.mark.slow
def test_a_study_of_the_first_release_keeps_its_dates_as_categories(datjax, table, tmp_path):
    path, out = table(v=["01/02/2020", "01/03/2020"]), tmp_path / "study"
    (tmp_path / "first.toml").write_text("reading = 1")
    run = "--data", path, "--label", "outcome", "--domain", "site", "--algorithm", "erm"
    run += "--model", "mlp", "--test-domain", "b", "--steps", 2, "--out", out
    assert "tells the day from the month" in datjax("run", *run, status=2).err
    datjax("run", tmp_path / "first.toml", *run)
    stored = json.loads((out / "study.json").read_text())
    del stored["datasets"]["t"]["former_rules"], stored["checksum"]
    (out / "study.json").write_text(json.dumps(stored | {"format": 1}))
    assert "1 of 2 runs" in datjax("run", *run, "--trials", 2).err
    assert stored_spec(out).datasets["t"].fingerprint == stored["datasets"]["t"]["fingerprint"]


def test_rows_between_two_stray_quotation_marks_are_not_lost_in_silence(tmp_path):
    def read(first, last, separator=";", end="b;ok;1", **options):
        lines = "\n".join(["site;v;outcome", "a;ok;0", f"a;{first}", last, end])
        return load(write(tmp_path / "t.txt", lines.replace(";", separator)), **options)

    stray, meant = ('"Best;1', 'b;only 5";0'), 'b;"Two lines\nof text";1'
    for options in ({}, {"end": meant}, {"end": meant, "separator": "\t"}):
        with pytest.raises(UserError, match=r"1 row \(3\) of .* holds lines.*Excel or Parquet"):
            read(*stray, **options)
    for data in (read(*stray, former_rules=OF_READING), read('"Hi; Jo', 'thanks; bye";0')):
        assert "1 row (3), a quoted cell holds lines" in data.notes[0]
    assert '"Great" phone' in read('"Great" phone;1', "b;ok;0", "\t").columns[0].categories
    assert "quoted" not in " ".join(read('"Two lines', 'of text";0').notes)
    assert read('"Best;1', 'b;only 5";0', "\t").columns[0].categories == ('"Best', "ok", 'only 5"')
    assert len(read('"Two lines', 'of text";0', "\t").x) == 3


def test_a_row_of_totals_is_no_example(tmp_path):
    text = "name,v,outcome\n" + "".join(f"n,{i},{10 * i}\n" for i in range(1, 11))
    path, options = write(tmp_path / "t.csv", text + "Total:,55,550"), {"task": "regression"}
    data = load(path, domain=None, **options)
    assert (data.y.max(), data.notes[0]) == (100, "Left out row 12, which holds the totals.")
    form, frame, notes = fitted(data), pd.read_csv(path), []
    assert len(load(frame, domain=None, **options).y) == 10
    assert len(form.read([path], warn=[].append).raw) == 11
    reader = Reader(form, (), {}, notes.append, ["outcome"])
    for scored in (
        reader.from_file(path, data_options()),
        reader.from_memory(frame, ["outcome"], None),
        reader.from_memory(frame, frame.outcome, ["a"] * 11, sample_weight=np.ones(11)),
    ):
        assert scored.y.sum() == 550
    assert notes == [f"Left out row {row}, which holds the totals." for row in (12, 11, 11)]
    assert load(path, domain=None, former_rules=OF_READING, **options).y.max() == 550
    assert len(load(write(path, text + "Total,5,50"), domain=None, **options).y) == 11


def test_total_as_a_category_is_no_caption(tmp_path):
    text = "id,op,site,outcome\n1,total,a,0\n2,partial,a,1\n3,Total,a,1\n"
    assert len(load(write(tmp_path / "t.csv", text)).y) == 3


def test_genotypes_keep_their_case(table):
    data = load(table(v=GENOTYPES, w=["MM", "mm", "FF"]))
    assert [column.categories for column in data.columns] == [tuple(GENOTYPES), ("FF", "MM")]
    path = table(v=[*GENOTYPES, "NA", "?"], w=["MM", "mm", "FF", "NaN"], x=["AA", "Aa", "BB", "NA"])
    data = load(path)
    expected = [tuple(GENOTYPES), ("FF", "MM"), ("AA", "Aa", "BB")]
    assert [column.categories for column in data.columns] == expected
    assert "look alike" not in " ".join(data.notes)
    for raw in (data.x, fitted(data).read([path], warn=[].append).raw):
        assert_array_equal(raw[:5, 0], [0, 1, 2, nan, nan])


def test_a_column_that_only_names_the_rows_is_no_input(table):
    each = {"id": range(12), "rowId": [f"r{i}" for i in range(12)], "Unnamed: 0": range(12)}
    others = {"shop_id": "12", "heat_index": range(12), "ring_id": np.arange(12) / 4}
    path = table(**each, **others)
    data = load(path)
    assert [column.name for column in data.columns] == ["v", *others]
    assert "left out: column 'id', 'rowId', 'Unnamed: 0'." in data.notes[0]
    assert "id" in [column.name for column in load(path, numeric=("ID",)).columns]
    assert len(load(path, former_rules=OF_READING).columns) == 7


def visits(**columns):
    """120 rows, in three sites of 40."""
    rows = np.arange(120)
    return pd.DataFrame({"site": rows // 40, "outcome": rows % 2, "v": rows % 7} | columns)


def inputs_of(frame, **options):
    return [column.name for column in load(frame, **options).columns]


def test_an_identifier_may_repeat_or_have_gaps():
    rows = np.arange(120)
    names = ["No", "Nr.", "row", "#", "Patient No", "case_number", "SerialNo"]
    identifiers = dict.fromkeys(names, rows) | {"index": rows % 40, "patient_id": rows // 4}
    identifiers |= {"id": [0, None, *rows[2:-2], 0, 3], "Sample Nr": [5, *rows[1:]]}
    inputs = {"ward_id": rows % 12, "week_number": rows % 52, "NO": rows / 8, "casino": rows}
    frame = visits(**inputs).join(pd.DataFrame(identifiers))
    assert inputs_of(frame) == ["v", *inputs]
    assert len(inputs_of(frame, former_rules=OF_READING)) == len(frame.columns) - 2


@pytest.mark.parametrize("name", ["patient_id", "Patient No"])
def test_patients_in_several_domains_stop_until_the_user_says_what_they_are(name):
    frame = visits(**{name: np.arange(120) % 30})
    with pytest.raises(UserError, match=r"30 of its values have rows in several domains.*--group"):
        load(frame)
    with pytest.raises(UserError, match="several random folds"):
        load(visits(**{name: np.arange(120) // 4}), domain=None)
    assert inputs_of(frame, group=name) == inputs_of(frame, ignore=(name,)) == ["v"]
    for options in ({"categorical": (name,)}, {"numeric": (name,)}, {"former_rules": OF_READING}):
        assert inputs_of(frame, **options) == ["v", name]


@pytest.mark.parametrize("remedy", ["groups", "ignore", "categorical", "numeric"])
def test_fit_has_each_remedy_for_such_patients(remedy, monkeypatch):
    class PlannedError(Exception):
        pass

    def stop(request):
        raise PlannedError

    monkeypatch.setattr("datjax.api.fitting.carry_out", stop)
    frame = visits(patient_id=np.arange(120) % 30)
    data = frame[["v", "patient_id"]], frame.outcome, frame.site
    with pytest.raises(UserError, match=r"to fit as groups.*ignore=.*categorical=.*numeric="):
        fit(*data)
    with pytest.raises(PlannedError):
        fit(*data, **{remedy: frame.patient_id if remedy == "groups" else "patient_id"})


# Workbooks

CELLS = [
    ["Visits", "", "", "", ""],
    ["site", "patient", "left", "right", "outcome"],
    ["a", "p", 70, 1, 0],
    ["", "", "", 2, 1],
    ["b", "q", 80, "", 0],
    ["b", "", 90, "#DIV/0!", 1],
    ["Total", "", "", "", ""],
]
MERGED = [(0, 0, 0, 4), (2, 3, 0, 0), (2, 3, 1, 1), (2, 3, 2, 2), (4, 4, 2, 3), (4, 5, 1, 1)]
MERGED += [(6, 6, 0, 4)]  # top, bottom, left, right


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name).decode().replace(old, new) for name in book.namelist()}
    return zipped(path, parts)


def zipped(path, parts):
    with zipfile.ZipFile(path, "w") as book:
        for name, content in parts.items():
            book.writestr(name, content)
    return path


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    head = ["site", "v", "outcome"]
    path = write_xlsx(
        tmp_path / "t.xlsx",
        old=[head, *[["a", 1, 0], ["a", 2, 1]] * 2],
        new=[head, ["a", 1, 0], ["a", 2, 1]],
    )
    rewritten(path, 'name="old"', 'name="old" state="hidden"')
    assert (len(load(path).x), len(load(path, sheet="old").x)) == (2, 4)


def test_a_header_of_two_rows_is_refused(tmp_path):
    rows = [["site", "outcome", "History", ""], ["", "", "smoker", "diabetic"], ["a", 0, 1, 1]]
    merges = '<mergeCells><mergeCell ref="A1:A2"/></mergeCells></worksheet>'
    with pytest.raises(UserError, match="takes rows 1 to 2"):
        load(rewritten(write_xlsx(tmp_path / "t.xlsx", a=rows), "</worksheet>", merges))


def xlsx(path):
    spans = (f"{'ABCDE'[c]}{a + 1}:{'ABCDE'[d]}{b + 1}" for a, b, c, d in MERGED)
    merges = "".join(f'<mergeCell ref="{span}"/>' for span in spans)
    end = "</worksheet>"
    return rewritten(write_xlsx(path, a=CELLS), end, f"<mergeCells>{merges}</mergeCells>{end}")


def ods(path):
    def cell(row, column, value):
        spans = "".join(
            f' table:number-rows-spanned="{b - a + 1}" table:number-columns-spanned="{d - c + 1}"'
            for a, b, c, d in MERGED
            if (a, c) == (row, column)
        )
        kind = f'office:value-type="float" office:value="{value}"'
        if isinstance(value, str):
            kind = 'office:value-type="string"'
            kind += ' office:string-value="" calcext:value-type="error"' * value.startswith("#")
        filled = f"<table:table-cell {kind}{spans}><text:p>{value}</text:p></table:table-cell>"
        return "<table:covered-table-cell/>" if value == "" else filled

    rows = ("".join(cell(i, *one) for one in enumerate(row)) for i, row in enumerate(CELLS))
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    spaces += (
        ' xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"'
    )
    content = f'<office:document-content {spaces}><table:table table:name="a">{body}</table:table>'
    parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet"}
    parts |= {
        "content.xml": f"{content}</office:document-content>",
        "META-INF/manifest.xml": "<m/>",
    }
    return zipped(path, parts)


def xlsb(path):
    def record(kind, content=b""):
        number = [kind] if kind < 128 else [kind & 127 | 128, kind >> 7]
        return bytes([*number, len(content)]) + content

    def wide(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    def cell(column, value):
        place = struct.pack("<II", column, 0)
        if not isinstance(value, str):
            return record(5, place + struct.pack("<d", value))
        return record(3, place + b"\x07") if value[0] == "#" else record(6, place + wide(value))

    rows = b"".join(
        record(0, struct.pack("<I13x", i))
        + b"".join(cell(*c) for c in enumerate(row) if c[1] != "")
        for i, row in enumerate(CELLS)
    )
    sheet = record(148, struct.pack("<4I", 0, 6, 0, 4)) + record(145) + rows + record(146)
    sheet += b"".join(record(176, struct.pack("<4I", *span)) for span in MERGED)
    book = (
        record(156, struct.pack("<II", 0, 1) + wide("r1") + wide("a")) + record(144) + record(132)
    )
    link = '<Relationships><Relationship Id="r1" Target="worksheets/sheet1.bin"/></Relationships>'
    parts = {"xl/workbook.bin": book, "xl/_rels/workbook.bin.rels": link}
    return zipped(path, parts | {"xl/worksheets/sheet1.bin": sheet})


def xls(path, is_small=False):
    def record(kind, content=b""):
        return struct.pack("<HH", kind, len(content)) + content

    def cell(row, column, value):
        place = struct.pack("<HHH", row, column, 0)
        if not isinstance(value, str):
            return record(0x203, place + struct.pack("<d", value))
        if value[0] == "#":  # a formula whose result is error 7
            return record(6, place + b"\2\0\7\0\0\0\xff\xff" + struct.pack("<6xH", 2) + b"\x1c\7")
        return record(0x204, place + struct.pack("<HB", len(value), 0) + value.encode())

    def part(kind, content):
        return record(0x809, struct.pack("<HH12x", 0x600, kind)) + content + record(0xA)

    def book(start):
        return part(5, record(0x85, struct.pack("<IHBB", start, 0, 1, 0) + b"a"))

    def entry(name, kind, child, start, size):
        name = name.encode("utf-16-le")
        links = struct.pack("<HBB3i36xiQ", len(name) + 2, kind, 1, -1, -1, child, start, size)
        return name.ljust(64, b"\0") + links

    cells = [cell(i, *c) for i, row in enumerate(CELLS) for c in enumerate(row) if c[1] != ""]
    merges = struct.pack(f"<{1 + 4 * len(MERGED)}H", len(MERGED), *np.ravel(MERGED))
    stream = book(len(book(0))) + part(0x10, b"".join(cells) + record(0xE5, merges))
    # A compound file: its header, the links of sectors, a directory, eight sectors of stream, and
    # the links of the small sectors into which those are divided for a stream below 4,096 bytes.
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack(
        "<16x5H10x9i", 0x3E, 3, 0xFFFE, 9, 6, 1, 1, 0, 4096, 10, 1, -2, 0, 0
    )
    links = struct.pack("<11i", -3, -2, *range(3, 10), -2, -2)
    root, start, size = ((2, 4096), 0, 4032) if is_small else ((-2, 0), 2, 4096)
    directory = entry("Root Entry", 5, 1, *root) + entry("Workbook", 2, -1, start, size)
    parts = header.ljust(512, b"\xff"), links.ljust(512, b"\xff"), directory.ljust(512, b"\0")
    small_links = struct.pack("<63i", *range(1, 63), -2).ljust(512, b"\xff")
    path.write_bytes(b"".join(parts) + stream.ljust(4096, b"\0") + small_links)
    return path


def test_a_failed_formula_stops_a_small_xls_too_but_no_released_study(tmp_path):
    path = xls(tmp_path / "t.xls", is_small=True)
    with pytest.raises(UserError, match="holds '#DIV/0!' in row 6"):
        load(path)
    assert np.isnan(load(path, former_rules=("guessed-cells",)).x[-1, -1])


@pytest.mark.parametrize("writer", [xlsx, ods, xlsb, xls])
def test_each_row_of_a_merged_range_has_its_value_and_an_error_is_no_gap(writer, tmp_path):
    path = writer(tmp_path / f"t.{writer.__name__}")
    data = load(path, group="patient", categorical=("right",))
    assert (data.domain.tolist(), data.groups.tolist()) == ([0, 0, 1, 1], [0, 0, 1, 1])
    assert data.x[:, 0].tolist() == [70, 70, 80, 90]
    assert data.columns[1].categories == ("#DIV/0!", "1", "2", "80")
    assert len(load(path, ignore=("right",), former_rules=OF_READING).x) == 3


def test_a_workbooks_dates_are_numbers(tmp_path):
    rows = [["site", "v", "outcome"], ["a", 1, 0], ["a", 2, 1]]
    path = write_xlsx(tmp_path / "t.xlsx", a=rows)
    for number, moment in enumerate(MOMENTS, 2):
        typed = f'"B{number}" t="d"><v>{moment.isoformat()}'
        rewritten(path, f'"B{number}" t="n"><v>{number - 1}', typed)
    assert_allclose(numbers(load(path)), days(MOMENTS), atol=2e-3)


def test_a_formula_without_a_result_is_named(tmp_path):
    path = write_xlsx(tmp_path / "t.xlsx", a=[["site", "v", "outcome"], ["a", 5, 0], ["a", 7, 1]])
    rewritten(path, ' t="n"><v>7</v>', "><f>B2+2</f><v/>")
    assert "no result of 1 formula (B3)" in load(path).notes[0]


@pytest.mark.parametrize(
    ("common", "rare", "stops"),
    [
        ("disease", "desease", True),
        ("disease", "disaese", True),
        ("heart disease", "Heart diseas", True),
        ("normal", "abnormal", False),
        ("grade A", "grade B", False),
        ("class1", "class2", False),
        ("StageII", "StageIII", False),
    ],
)
def test_a_mistyped_label_does_not_become_a_class(common, rare, stops):
    rows = pd.DataFrame({"v": np.arange(61) % 7, "y": [common, "well"] * 30 + [rare]})
    assert len(load_data(rows, label="y", verbatim=True).classes) == 3
    if stops:
        with pytest.raises(
            UserError, match=f"{rare!r} is only in 1 row .* like {common!r} mistyped"
        ):
            load_data(rows, label="y")
    else:
        assert rare in load_data(rows, label="y").classes


def test_one_message_lists_all_the_cells_that_are_no_numbers():
    rows = pd.DataFrame({"u": ["?!", *"12345", "<9"], "v": [*"123", "140/90", *"456"]})
    with pytest.raises(
        UserError, match=r"'\?!'.* same goes for column .u. in 1 row .7.; .v. in 1 row"
    ):
        load_data(rows.assign(y=[0, 1] * 3 + [0], site=0), label="y", domain="site")


@pytest.mark.parametrize(
    ("separator", "usual", "odd"),
    [(",", "fine, thanks", "Two faults:\n1, the battery"), ("\t", 'say "hi" now', "if x:\n\tgo")],
)
def test_a_file_that_a_program_quoted_keeps_a_cell_that_looks_like_rows(
    tmp_path, separator, usual, odd
):
    rows = pd.DataFrame({"y": [0, 1] * 20, "v": [usual] * 39 + [odd]})
    rows.to_csv(file := tmp_path / "t.csv", sep=separator, index=False)
    assert sheets.read_sheet(file, data_options(), ["y", "v"]).columns["v"].tolist() == [*rows.v]


@pytest.mark.parametrize("cells", [np.nan, "NA", [f"{n},5" for n in range(40)]])
def test_a_column_that_is_called_a_number_may_hold_no_whole_number(cells):
    count = np.arange(40)
    rows = pd.DataFrame({"a": count % 7, "Unnamed: 3": cells, "case_number": cells})
    data = load_data(rows.assign(y=count % 2, site=count % 3), label="y", domain="site")
    assert [column.name for column in data.columns] == ["a", "Unnamed: 3", "case_number"]


def test_a_quantity_that_is_called_a_number_or_an_index_stays_an_input():
    count = np.arange(200)
    rows = pd.DataFrame({"reynolds_number": 997 * count, "Index": 20 + count % 97, "No": count})
    data = load_data(rows.assign(y=count % 2, site=count % 3), label="y", domain="site")
    assert [column.name for column in data.columns] == ["reynolds_number", "Index"]
