import io
import json
import lzma
import os
import runpy
import tarfile
import tomllib
from pathlib import Path

import pytest

from datjax.study.store import archives
from tests.reporting.studies import Builder, dataset, make_method, read_cells
from tests.stored.archives import VISITS
from tests.studies import run_results, stored_study

ROOT = Path(__file__).parents[2]
pack = runpy.run_path(str(ROOT / "results/pack.py"))["pack"]


@pytest.fixture
def study(tmp_path):
    built = Builder(tmp_path / "study").fill("erm", [(60, 70, 80), (62, 72, 82)])
    for draw, status in enumerate(("waiting", "interrupted", "failed", "diverged")):
        built.add("dat", (0,), (50, 50, 50), status=status, draw=draw)
    return built.write()


def tarred(folder, top="study"):
    with tarfile.open(archive := folder.with_name("packed.tar.xz"), "w:xz") as tar:
        tar.add(folder, top)
    return archive


def found(path):
    return [(r.run, r.status, r.records, r.outcome) for r in run_results(path)]


@pytest.mark.parametrize("top", [".", "study", "runs/my study", "../../outside"])
def test_an_archive_reads_as_its_folder_and_nothing_is_unpacked(study, tmp_path, top):
    archive, expected = tarred(study, top), found(study)
    before = set(tmp_path.rglob("*"))
    assert found(archive) == expected
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "command",
    [
        *(("report", "--format", name) for name in ("table", "json", "csv", "markdown", "latex")),
        ("report", "--select", "oracle"),
        ("status", "--format", "json"),
    ],
)
def test_commands_print_the_same_for_both(datjax, study, command):
    archive = tarred(study)
    printed = datjax(*command, archive).out.replace(str(archive), str(study))
    assert printed == datjax(*command, study).out


def test_figures_and_settings_come_from_an_archive(datjax, tmp_path):
    archive = tmp_path / "old.tar.xz"
    pack(VISITS[1] / "study", archive)
    flags = "--figures", tmp_path / "png", "--settings", tmp_path / "toml"
    datjax("report", archive, *flags, "--out", tmp_path / "report.html")
    assert "old.tar.xz" in (tmp_path / "report.html").read_text()
    assert {path.read_bytes()[:4] for path in (tmp_path / "png").iterdir()} == {b"\x89PNG"}
    (chosen,) = (tomllib.loads(path.read_text()) for path in (tmp_path / "toml").iterdir())
    assert (chosen["data"], chosen["set"]["lr"]) == ("visits.csv", 0.03)


def test_a_final_model_is_planned_from_an_archive(datjax, tmp_path, monkeypatch):
    pack(VISITS[1] / "study", tmp_path / "old.tar.xz")
    (tmp_path / "visits.csv").symlink_to(VISITS[1] / "visits.csv")
    monkeypatch.chdir(tmp_path)
    assert "runs/old-final" in datjax("run", "--from", "old.tar.xz", "--dry-run").out


def test_what_needs_the_folder_says_so(datjax, tmp_path):
    own = make_method(algorithm="plugins/0123456789ab/own.py:Own")
    archive = tarred(Builder(tmp_path / "own").fill("own", [(60, 70, 80)], method=own).write())
    whole = archive.read_bytes()
    for command in (
        ("predict", archive, VISITS[1] / "visits.csv"),
        ("report", archive, "--settings", tmp_path / "chosen"),
        ("run", "--from", archive, "--trust"),
    ):
        assert f"To unpack it: tar -xf {archive}" in datjax(*command, status=2).err
    assert "Choose a folder for --out" in datjax("run", "--out", archive, status=2).err
    assert "no report of datjax" in datjax("report", archive, "--out", archive, status=2).err
    assert archive.read_bytes() == whole


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:-4],
        lambda whole: whole[:200] + bytes(8) + whole[208:],
        lambda whole: lzma.compress(b"no tar" * 200),
    ],
    ids=["empty", "halved", "end cut", "overwritten", "no tar"],
)
def test_damage_is_named(datjax, study, damage):
    archive = tarred(study)
    stored_study(archive)  # what was read before must not be taken for it
    archive.write_bytes(damage(archive.read_bytes()))
    assert f"{archive} is damaged" in datjax("report", archive, status=2).err


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"notes.txt": tarfile.REGTYPE}, "has 0 files called study.json"),
        ({"a/study.json": tarfile.REGTYPE, "b/study.json": tarfile.REGTYPE}, "has 2 files"),
        ({"study.json": tarfile.SYMTYPE}, "is no plain file"),
        ({"study.json": tarfile.REGTYPE}, "study.json is damaged"),
    ],
)
def test_other_archives_are_refused(datjax, tmp_path, members, message):
    with tarfile.open(tmp_path / "other.tar.xz", "w:xz") as tar:
        for name, kind in members.items():
            member = tarfile.TarInfo(name)
            member.type = kind
            tar.addfile(member, io.BytesIO())
    assert message in datjax("status", tmp_path / "other.tar.xz", status=2).err


def test_the_limit_counts_records_and_not_models(datjax, study, monkeypatch):
    monkeypatch.setattr(archives, "LIMIT", 2**17)
    run = next(study.glob("*erm*"))
    (run / "model.safetensors").write_bytes(bytes(2**18))
    assert found(tarred(study)) == found(study)
    (run / "results.jsonl").write_bytes(bytes(2**18))
    assert "GiB of records" in datjax("report", tarred(study), status=2).err


def test_packing_is_repeatable_and_leaves_this_machine_out(tmp_path):
    built = Builder(tmp_path / "study", toy=dataset(location="/home/a user/toy.csv"))
    run = built.add("erm", (0,), (60, 70, 80), hparams={"weights": "/home/w.pt", "hub": "a/b"})
    study = built.write(data_dir="/home/data")
    for name in ("model.safetensors", ".lock", "err.txt"):
        (study / run.name / name).write_text("/home")
    (study / run.name / "stopped.json").write_text(json.dumps({"cause": "no '/home/x/y.png'"}))
    pack(study, archive := tmp_path / "toy.tar.xz")
    first = archive.read_bytes()
    os.utime(study / "study.json", (0, 0))
    pack(study, archive)
    assert archive.read_bytes() == first
    assert b"home" not in lzma.decompress(first)
    with tarfile.open(archive) as tar:
        names = {Path(name).name for name in tar.getnames()}
    assert names == {"study.json", "results.jsonl", "done", "stopped.json"}
    packed = stored_study(archive)
    assert (packed.spec.data_dir, packed.spec.datasets["toy"].location) == (None, "toy.csv")
    assert packed.results[0].hparams == {"weights": "w.pt", "hub": "a/b"}


def test_the_heart_archive_gives_the_table_in_the_docs(datjax):
    cells = read_cells(datjax, ROOT / "results/heart.tar.xz")
    for name in ("erm", "dat"):
        row = " | ".join(
            f"{cell['mean']:.1f} ± {cell['stderr']:.1f}"
            for (algorithm, domain), cell in cells.items()
            if algorithm == name and domain != "worst"
        )
        assert f"| {name.upper()} | {row} |" in (ROOT / "docs/results.md").read_text()
