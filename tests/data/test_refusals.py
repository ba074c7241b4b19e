"""What is refused before it is read: a wrong column, and what cannot fit in memory."""

import gzip
import resource
import sys
import zipfile

import numpy as np
import pandas as pd
import psutil
import pytest

from datjax.data import arrays, memory_limit
from datjax.data.tabular import labels, sheets
from datjax.errors import UserError
from tests.data.test_meanings import rewritten
from tests.plans import plan
from tests.sources import data_options
from tests.tables import HEADER, ROWS, as_text, fitted, load, write, write_xlsx

BROKEN = as_text() + '"a row that cannot be split'


@pytest.fixture
def cap(monkeypatch):
    """Leaves this many bytes under a limit on the address space, without setting one."""
    if sys.platform != "linux":
        pytest.skip("only Linux enforces it")

    def cap(left):
        used = psutil.Process().memory_info()
        monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
        limits = {resource.RLIMIT_AS: (used.vms + left,) * 2}
        monkeypatch.setattr(
            resource, "getrlimit", lambda k: limits.get(k, [resource.RLIM_INFINITY])
        )

    return cap


@pytest.mark.parametrize("role", ["label", "domain", "group", "split", "ignore", "categorical"])
def test_a_mistyped_column_is_refused_from_the_header(role, tmp_path):
    with pytest.raises(UserError, match=f"no column 'typo' \\w+ --{role}.*'site', 'age'"):
        name = ("typo",) if role in ("ignore", "categorical") else "typo"
        load(write(tmp_path / "t.csv", BROKEN), **{role: name})


def test_so_is_a_label_that_is_not_named(tmp_path):
    with pytest.raises(UserError, match="Name two columns"):
        load(write(tmp_path / "t.csv", BROKEN), label=None)


def test_so_is_one_that_a_model_needs_and_one_of_parquet(tmp_path, monkeypatch):
    form = fitted(load(write(tmp_path / "t.csv", as_text().replace("dose", "weight"))))
    with pytest.raises(UserError, match="no column 'weight' that the model needs"):
        form.read([write(tmp_path / "t.csv", BROKEN)])
    pd.DataFrame({"site": [1], "y": [2]}).to_parquet(tmp_path / "t.parquet")
    monkeypatch.delattr("pyarrow.parquet.ParquetFile.read")
    with pytest.raises(UserError, match="no column 'outcome' for --label"):
        load(tmp_path / "t.parquet")


def test_too_many_targets_are_refused_by_their_names_or_shape():
    names = tuple(f"y{i}" for i in range(1001))
    header = sheets.Sheet("t", dict.fromkeys(["site", *names]), np.empty(0))
    with pytest.raises(UserError, match="limit is 1,000 targets, and t has 1,001"):
        labels.target_columns(header, data_options(task="regression", label=names, domain="site"))
    with pytest.raises(UserError, match="limit is 1,000 targets"):
        arrays.measured(np.broadcast_to(0.0, (10**6, 10**6)), 10**6)


@pytest.mark.parametrize("suffix", [".npz", ".npy"])
def test_an_array_is_refused_by_the_size_that_it_declares(suffix, cap, tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 4000)}
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    cap(10**8)
    with pytest.raises(UserError, match=r"needs at least 16\.0 GB .* room for 0\.1 GB"):
        arrays.read_archive(tmp_path / f"x{suffix}", ["x"])


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet", "t.xlsx"])
def test_a_table_is_refused_by_its_size(name, cap, tmp_path):
    path = tmp_path / name
    if name == "t.parquet":
        pd.DataFrame(0, range(10**4), HEADER).to_parquet(path)
    elif name == "t.xlsx":  # one stray cell
        rewritten(write_xlsx(path, a=[HEADER, *ROWS]), '"F25"', '"XFD25"')
    else:
        content = (as_text() + as_text(ROWS) * 500 + BROKEN).encode()
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    cap(500_000)
    with pytest.raises(UserError, match=r"GB.* memory"):
        load(path)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_limit, "CONTAINER_LIMIT", write(tmp_path / "memory.max", "1000\n"))
    assert memory_limit.available_bytes() == 0


def test_memory_that_runs_out_all_the_same_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sheets, "_assemble", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(UserError, match=r"t\.csv does not fit in memory"):
        load(write(tmp_path / "t.csv", as_text()))


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.npz", "photos", "pacs"])
def test_data_in_place_of_a_study_file_point_to_the_flag(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "t.csv", as_text())
    write(tmp_path / "t.xlsx", "é", "cp1252")
    write(tmp_path / "t.npz", " " * (10**7 + 1))
    (tmp_path / "photos").mkdir()
    with pytest.raises(UserError, match=f"If it is data, pass --data {name}"):
        plan((tmp_path / name).relative_to(tmp_path))
