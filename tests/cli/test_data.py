import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

from datjax.cli.data import app
from datjax.errors import UserError
from tests.layouts import write_folder, write_tiny


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def rows(output):
    return [line.split() for line in output.splitlines()]


def test_a_benchmark_is_counted_against_the_published_counts(tmp_path):
    (write_tiny("pacs", tmp_path) / "cartoon" / "horse" / "0.jpg").unlink()
    output = run("check", "PACS", "--data-dir", tmp_path, "--image-size", 8)
    assert ["art_painting", "cartoon", "photo", "sketch", "Share"] in rows(output)
    assert ["horse", "3", "2", "3", "3", "13.3%"] in rows(output)
    assert ["Total", "21", "20", "21", "21"] in rows(output)
    assert ["Published", "2,048", "2,344", "1,670", "3,929"] in rows(output)
    assert "The counts differ from the published ones." in output
    assert "No input occurs in more than one domain." in output


def test_a_complete_benchmark_is_said_to_be():
    assert "The counts equal the published ones." in run("check", "tinted-digits")


def test_a_saved_again_copy_in_another_domain_is_found(tmp_path):
    write_folder(tmp_path)
    original, copy = tmp_path / "a" / "cat" / "0.jpg", tmp_path / "b" / "dog" / "copy.png"
    Image.open(original).save(copy)
    shutil.copy(tmp_path / "a" / "dog" / "0.jpg", tmp_path / "a" / "dog" / "same domain.jpg")
    found = json.loads(run("check", tmp_path, "--format", "json"))
    assert found["counts"] == {"a": {"cat": 2, "dog": 3}, "b": {"cat": 2, "dog": 3}}
    assert found["expected"] is None
    assert found["duplicates"] == [
        [
            {"domain": "a", "label": "cat", "place": str(original)},
            {"domain": "b", "label": "dog", "place": str(copy)},
        ]
    ]
    assert f"{original} (a, cat) = {copy} (b, dog)" in run("check", tmp_path)


def test_names_stay_text_and_many_domains_run_down_the_page(tmp_path):
    write_folder(tmp_path, ["[red]a", ":smile:", "c", "d", "e"], ["[bold]x", "y"], per_class=1)
    (tmp_path / "c" / "y" / "bad.jpg").touch()
    with pytest.raises(UserError, match=r"bad\.jpg"):
        run("check", tmp_path)
    output = run("check", tmp_path, "--skip-corrupt")
    assert ["[bold]x", "y", "Total"] in rows(output)
    assert ["[red]a", "1", "1", "2"] in rows(output)
    assert [":smile:", "1", "1", "2"] in rows(output)
    assert "Note: Skipped 1 corrupt file" in output


def test_a_table_is_read_with_its_flags(tmp_path):
    lines = ["id;note;dose;site;grade", "1;u;0,5;A;0", "2;v;1,5;A;2", "3;w;2,5;B;1", "4;x;0,5;B;0"]
    (tmp_path / "trial.csv").write_text("\n".join(lines))
    flags = ["--label=grade", "--domain=site", "--ignore=id,note", "--negative=0", "--format=json"]
    found = json.loads(run("check", tmp_path / "trial.csv", *flags))
    assert [list(counts.values()) for counts in found["counts"].values()] == [[1, 1], [1, 1]]
    assert [[copy["place"] for copy in copies] for copies in found["duplicates"]] == [
        ["example 1", "example 4"]
    ]


def test_a_check_shows_the_shares_of_classes_and_what_each_column_was_read_as(tmp_path):
    lines = ["zip,dose,seen,at,note,y", "02134,0.5,2024-03-31,6:00,fine,a"]
    lines += [
        "10001,,2024-04-02,18:30,,a",
        "10001,1200,2024-04-01,7:00,bad,a",
        "10001,2,,8:00,ok,b",
    ]
    (tmp_path / "t.csv").write_text("\n".join([lines[0] + ",site", *(f"{n},s" for n in lines[1:])]))
    output = rows(run("check", tmp_path / "t.csv", "--label=y", "--domain=site", "--text=note"))
    assert ["a", "3", "75.0%"] in output
    assert ["zip", "category", "10001,", "02134", "0%"] in output
    assert ["dose", "number", "0.5", "to", "1,200", "25.0%"] in output
    assert ["seen", "date", "2024-03-31", "to", "2024-04-02", "25.0%"] in output
    assert ["at", "time", "6:00:00", "to", "18:30:00", "0%"] in output
    assert ["note", "text", "25.0%"] in output


def test_a_manifest_is_checked_as_images(tmp_path):
    write_folder(tmp_path, per_class=1)
    lines = ["file,pet,home", "a/cat/0.jpg,cat,A", "a/dog/0.jpg,dog,A", "b/dog/0.jpg,dog,B"]
    (tmp_path / "pets.csv").write_text("\n".join([*lines, "twin.jpg,cat,B"]))
    shutil.copy(tmp_path / "a" / "cat" / "0.jpg", tmp_path / "twin.jpg")
    output = run("check", tmp_path / "pets.csv", "--label=pet", "--domain=home")
    assert ["Total", "2", "2"] in rows(output)
    assert "0.jpg (A, cat) = " in output
    assert "twin.jpg (B, cat)" in output


def test_download_prints_the_folder_of_a_copy_that_is_there(tmp_path, monkeypatch):
    monkeypatch.setattr("datjax.data.benchmarks.downloads.REMOTES", {})
    folder = write_tiny("office-home", tmp_path)
    assert run("download", "OfficeHome", "--data-dir", tmp_path) == f"{folder}\n"
    assert run("download", "tinted-digits") == ""
    with pytest.raises(UserError, match="Did you mean 'pacs'"):
        run("download", "packs")


def test_the_commands_start_without_heavy_libraries():
    code = "import sys, datjax.cli.data, datjax.cli.identities; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "datjax.cli.data" in loaded
    assert not {"jax", "numpy", "pandas", "PIL"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize(
    "terminal",
    [
        {"PYTHONIOENCODING": "cp1252"},
        {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"},
    ],
    ids=["cp1252", "ascii"],
)
def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, terminal):
    (tmp_path / "t.csv").write_text("v,y,site\n1,0,東\n2,1,東\n", encoding="utf-8")
    command = "data", "check", tmp_path / "t.csv", "--label", "y", "--domain", "site"
    narrow = os.environ | terminal
    assert rb"\u6771" in subprocess.check_output(
        [sys.executable, "-m", "datjax", *command], env=narrow
    )
