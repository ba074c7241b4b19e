"""A dry run stops where a real run would, fits on a screen, and writes no study."""

from pathlib import Path

import pytest
import submitit  # noqa: F401  # imported within a test, it closes pytest's captured streams

from datjax import UserError, run
from tests.reporting.studies import words
from tests.studies import TINY, as_if_running, write_blobs

TABLE1 = Path(__file__).parents[2] / "experiments" / "table1.toml"
BROKEN = """
from datjax.algorithms import ALGORITHMS
Broken = ALGORITHMS["erm"]._replace(step=lambda task, hp, state, batch, draws: batch.z)
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "run", "--data", write_blobs(tmp_path / "blobs.npz"), "--algorithm", "erm", *TINY


def test_table_1_names_every_missing_data_set_and_its_size_on_one_screen(datjax, tmp_path):
    flags = "--data-dir", tmp_path / "absent", "--out", tmp_path / "study", "--dry-run"
    printed = datjax("run", TABLE1, *flags, status=2)
    # 18 algorithms × (3 + 1 + 4 + 4) test domains × 20 draws × 3 trials
    assert "12,960 runs, 12,960 to do" in words(printed.out)
    assert "nico resnet18 1 20 3 5,000–8,000 1,080 1,080" in words(printed.out)
    assert len((printed.out + printed.err).splitlines()) <= 24
    for remedy in ("download cmnist", "nico.thumedialab.com", "download pacs", "download terra"):
        assert remedy in printed.err
    assert not list(tmp_path.iterdir())


def test_every_missing_file_is_named(datjax):
    err = datjax("run", "--data", "north.csv,south.csv", "--dry-run", status=2).err
    assert "no folder or file north.csv" in err and "no folder or file south.csv" in err


@pytest.mark.parametrize(
    "flags",
    [
        ("--algorithm", "broken.py:Broken"),
        ("--algorithm", "colour-dat"),
        ("--set", "holdout=0"),
        ("--devices", 5),
        ("--launcher", "slurm", "--slurm", "nodes=2"),
        ("--out", "blobs.npz/study"),
    ],
)
def test_it_stops_with_the_message_of_a_real_run(datjax, command, tmp_path, flags):
    (tmp_path / "broken.py").write_text(BROKEN)
    real = datjax(*command, *flags, status=2)
    assert datjax(*command, *flags, "--dry-run", status=2).err == real.err
    assert not (tmp_path / "runs").exists()


def test_it_knows_what_several_hosts_cannot_do_without_joining_them(datjax, command, monkeypatch):
    monkeypatch.delenv("DATJAX_DEVICES")
    assert "on all hosts" in words(datjax(*command, "--distributed", "--dry-run").out)
    flags = "--distributed", "--baselines", "linear", "--dry-run"
    assert "only trains" in datjax(*command, *flags, status=2).err


def test_beside_a_study_it_counts_what_is_left_and_what_would_go(datjax, command, tmp_path):
    datjax(*command, "--test-domain", "a,b")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json*")}
    assert "3 runs, 1 to do" in datjax(*command, "--dry-run").out
    redo = *command, "--redo", "erm", "--dry-run"
    assert "--redo erm deletes 2 runs" in datjax(*redo).out
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.json*")}

    (busy := tmp_path / "runs/blobs/blobs_erm_test0_draw0_trial0").joinpath("done").unlink()
    with as_if_running(busy):
        assert "Another process is training" in datjax(*redo, status=2).err
    write_blobs(tmp_path / "blobs.npz", shuffle_domain="b")
    assert "the content has changed" in datjax(*command, "--dry-run", status=2).err


def test_runs_and_ranges_are_listed_only_on_request(datjax, command, tmp_path):
    brief, long = (datjax(*command, "--draws", 2, flag).out for flag in ("--dry-run", "--details"))
    for line in (
        "to do  erm on blobs, holding out c, draw 1",
        "  width = 16",
        "log10 [-4.5, -2.5]",
    ):
        assert line in long and line not in brief
    assert not (tmp_path / "runs").exists()


def test_python_raises_after_printing_the_plan(tmp_path, capsys):
    with pytest.raises(UserError, match="2 data sets cannot be used"):
        run(["pacs", "vlcs"], data_dir=tmp_path, dry_run=True)
    assert "16 runs, 16 to do" in capsys.readouterr().out
