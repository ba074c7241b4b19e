"""An output replaces only an earlier output of its own kind."""

import errno
import io
import itertools
import json
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

import datjax as package
from datjax.data.kinds import known_media
from datjax.data.listings.folders import list_folder
from datjax.reporting.canvas import as_bytes
from datjax.reporting.outputs import output_file, write_files
from datjax.support.files import replacing
from datjax.support.signatures import Kind, is_output
from tests.reporting.studies import Builder, dataset
from tests.shipping import write_photos
from tests.stored.archives import VISITS
from tests.studies import write_blobs

FORMAT1, FORMAT2 = VISITS[1], VISITS[2]


# What users own, by the suffix that an output would have. Some resemble an output.
OWNED = {
    ".csv": b"dataset,algorithm,score\nmine,erm,1\n",
    ".json": b'{\n  "input": {"kind": 1},\n  "cells": []\n}\n',
    ".txt": b"My notes\n\nheart  AUROC (%) by test domain \xc2\xb7 rule last\n",
    ".md": b"### Notes\n\nOn datjax.\n",
    ".tex": b"\\documentclass{article}\n% Written by datjax 0.1\n",
    ".html": b"<!doctype html><title>datjax</title>",
    ".toml": b'data = "t.csv"\n',
    ".onnx": b"\x08\x0a\x12\x07pytorch",
    ".safetensors": safetensors.numpy.save({"w": np.ones(1)}, {"format": "pt"}),
}
SUFFIXES = [*OWNED, ".png", ".pdf", ".svg"]
COMMANDS = [
    "report w --format json --out OUT",
    "export m.safetensors --out OUT",
    "explain m.safetensors --deltas --out OUT",
    "score m.safetensors t.csv --plot OUT",
    "adapt m.safetensors t.csv --out OUT",
    "calibrate m.safetensors t.csv --out OUT",
    "run --data blobs.npz --out OUT",
]


def drawn(format, by_datjax):
    figure = Figure((1, 1))
    if by_datjax:
        return as_bytes(figure, format)
    figure.savefig(file := io.BytesIO(), format=format)
    return file.getvalue()


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FORMAT2 / "visits.csv", "t.csv")
    shutil.copy(FORMAT2 / "saved.safetensors", "m.safetensors")
    write_blobs("blobs.npz")
    built = Builder(tmp_path / "w", table=dataset(location=str(tmp_path / "t.csv")))
    run = built.add("erm", (0,), [1, 2, 3])
    Path("R").symlink_to(built.write() / run.name)
    Path("spec.json").symlink_to("w/study.json")
    return "w"


@pytest.mark.parametrize("command", COMMANDS)
def test_no_output_of_any_command_replaces_any_file_of_a_users(datjax, study, command):
    for suffix in SUFFIXES:
        content = OWNED.get(suffix) or drawn(suffix[1:], by_datjax=False)
        (mine := Path(f"mine{suffix}")).write_bytes(content)
        Path(f"soft{suffix}").symlink_to(mine)
        Path(f"hard{suffix}").hardlink_to(mine)
        for name in ("mine", "soft", "hard"):
            datjax(*command.replace("OUT", name + suffix).split(), status=2)
            assert Path(name + suffix).read_bytes() == mine.read_bytes() == content


def test_the_files_that_come_with_an_output_replace_none_of_a_users(datjax, study):
    Path("cfg.json").write_text("{}")
    assert "cfg.json" in datjax("export", "m.safetensors", "--out", "cfg", status=2).err
    assert Path("cfg.json").read_text() == "{}" and not Path("cfg").exists()
    for flag in ("--settings", "--figures"):
        for _ in range(2):
            datjax("report", study, flag, flag.strip("-"))
        (first := min(Path(flag.strip("-")).iterdir())).write_text("the user's")
        assert first.name in datjax("report", study, flag, flag.strip("-"), status=2).err
        assert first.read_text() == "the user's"


@pytest.mark.parametrize("renames", [0, 1])
def test_an_export_that_is_killed_between_its_files_can_be_repeated(tmp_path, monkeypatch, renames):
    artefact, description = tmp_path / "m.jaxexport", tmp_path / "m.jaxexport.json"

    def export(name):
        about = json.dumps({"input": {"kind": name, "dtype": "float32"}}, indent=2)
        write_files(
            {artefact: f"StableHLO_v {name}".encode(), description: about.encode()}, "export"
        )

    export("old")
    left = iter([Path.replace] * renames)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "replace", lambda *paths: next(left, lambda *_: 1 / 0)(*paths))
        export("new")
    assert not artefact.exists()
    export("new")
    assert "new" in artefact.read_text() and "new" in description.read_text()


def test_an_output_replaces_those_of_its_own_kind_and_of_no_other(datjax, study):
    made = {"model": ["m.safetensors", FORMAT1 / "images.safetensors"]}
    made["report"] = [f"r{suffix}" for suffix in (".txt", ".json", ".csv", ".md", ".tex", ".html")]
    for out in made["report"]:
        datjax("report", study, "--out", out)
    made["figure"] = [f"f.{format}" for format in ("png", "pdf", "svg")]
    for out in made["figure"]:
        Path(out).write_bytes(drawn(out[2:], by_datjax=True))
    made["export"] = ["e.onnx", "e", "e.json"]
    for out in ("e.onnx", "e"):
        datjax("export", "m.safetensors", "--out", out)
    datjax("report", study, "--settings", "chosen")
    made["study file"] = list(Path("chosen").iterdir())
    for (kind, files), asked in itertools.product(made.items(), made):
        assert [is_output(Path(file), asked) for file in files] == [asked == kind] * len(files)

    datjax("report", study, "--format", "csv", "--out", "r.txt")
    assert Path("r.txt").read_text().startswith("dataset,")
    assert "no report" in datjax("report", study, "--out", "e.json", status=2).err
    Path("empty.csv").touch()
    datjax("report", study, "--out", "empty.csv")


@pytest.mark.parametrize(
    "out", ["spec.json", "R/done", "R/model.safetensors", "R/checkpoints/1", "w/plugins/0/a.py"]
)
def test_no_output_takes_a_name_of_a_studys(study, out):
    for kind in typing.get_args(Kind):
        with pytest.raises(package.UserError, match="place of results"):
            output_file(out, kind)


@pytest.mark.parametrize("command", ["adapt", "calibrate"])
def test_a_new_model_does_not_replace_the_one_that_it_is_made_from(datjax, study, command):
    Path("link.safetensors").symlink_to("m.safetensors")
    given = command, "m.safetensors", "t.csv", "--out", "link.safetensors"
    assert "the model that is read" in datjax(*given, status=2).err
    model = package.load("m.safetensors")
    model.save("m.safetensors")
    with pytest.raises(package.UserError, match="no model of datjax"):
        model.save("t.csv")


def test_figures_among_the_data_are_no_examples(tmp_path):
    before = list_folder(write_photos(tmp_path, each=1), known_media())
    for folder in ("runs/figures", "a/figures", "a/red"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "figure.png").write_bytes(drawn("png", by_datjax=True))
    after = list_folder(tmp_path, known_media())
    assert (after.domains, after.classes) == (before.domains, before.classes)
    assert after.examples == before.examples


def test_wrong_types_and_unwritable_paths_are_user_errors(study):
    model, results = package.load(FORMAT1 / "images.safetensors"), package.Study(study)
    data = {"data": FORMAT1 / "visits.csv", "label": "outcome", "domain": "site"}
    writers = [model.save, lambda path: package.run(**data, out=path)]
    writers += [lambda path: package.run(**data, cache_dir=path)]
    writers += [lambda path, key=key: results.report(**{key: path}) for key in ("out", "settings")]
    for write in writers:
        for path in ("t.csv/below.txt", 3.5):
            with pytest.raises(package.UserError, match=r"t\.csv|not float"):
                write(path)
    for read in (package.load, package.Study, model.save):
        with pytest.raises(package.UserError, match="not NoneType"):
            read(None)
    for path in ("R/model.safetensors", "spec.json"):
        with pytest.raises(package.UserError, match="place of results"):
            model.save(path)
    with pytest.raises(package.UserError, match="Unknown rule '3'"):
        results.scores(3)


def test_a_write_that_fails_names_its_file(tmp_path):
    with pytest.raises(OSError, match=f"full: '{tmp_path / '1'}'"), replacing(tmp_path / "1"):
        raise OSError(errno.ENOSPC, "full")


def test_a_dry_run_prints_its_plan_beside_another_study(datjax, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMAT1 / "study", "runs/visits")
    command = "run", "--data", FORMAT1 / "visits.csv", "--label", "outcome", "--domain", "site"
    command += "--seed", 1
    printed = datjax(*command, "--dry-run", status=2)
    assert "6 runs, 6 to do" in printed.out and "runs/visits holds a study" in printed.err
    assert "differs" in datjax(*command, "--dry-run", "--out", "runs/visits", status=2).err
