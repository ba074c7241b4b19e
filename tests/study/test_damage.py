"""Every stored file that is cut, zeroed, emptied or has a flipped bit is found and named."""

import json
import shutil
from pathlib import Path

import pytest

import datjax as package
from datjax.support.files import is_altered
from datjax.training import checkpoints
from tests.stored.archives import VISITS
from tests.studies import cells, records, run_results, statuses, store_ending

DONE = Path("study/visits_erm_test2_draw0_trial0")
PAUSED = Path("study/visits_dat_test2_draw0_trial0")
RUN = "run", "study.toml", "--out", "study", "--algorithm", "erm"


def flipped(whole, at):
    return whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]


DAMAGE = {
    "emptied": lambda whole: b"",
    "halved": lambda whole: whole[: len(whole) // 2],
    "zeroed": lambda whole: bytes(len(whole)),
    "end zeroed": lambda whole: whole[:-20] + bytes(20),
    "digit changed": lambda whole: flipped(whole, max(map(whole.rfind, b"0123456789"))),
}
each_damage = pytest.mark.parametrize("how", DAMAGE)


def spoil(path, how):
    path.write_bytes(DAMAGE[how](path.read_bytes()))


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VISITS[2], tmp_path / "copy"))


@pytest.mark.parametrize(
    "file",
    ["study/study.json", DONE / "done", DONE / "model.safetensors", PAUSED / "checkpoints/1"],
)
def test_a_flipped_bit_is_found_at_any_place(file):
    whole = Path(file).read_bytes()
    assert not is_altered(whole)
    assert all(is_altered(flipped(whole, at)) for at in range(len(whole)))


@each_damage
@pytest.mark.parametrize("name", ["done", "results.jsonl", "model.safetensors"])
def test_a_finished_runs_damaged_file_is_named(datjax, name, how):
    spoil(DONE / name, how)
    (run, _) = json.loads(datjax("status", "study", "--format", "json").out)["runs"]
    assert (run["status"], run["cause"]) == ("failed", f"its {name} is damaged")
    refusal = datjax("predict", "study", "visits.csv", "--algorithm", "erm", status=2).err
    assert f"{DONE / name} is damaged" in refusal
    if name != "model.safetensors":
        assert {cell["mean"] for cell in cells(datjax, "study")} == {None}
        assert str(DONE / name) in datjax("report", "study", "--format", "csv").err


@each_damage
def test_a_damaged_study_file_is_named(datjax, how):
    spoil(Path("study/study.json"), how)
    assert "study.json is damaged" in datjax("report", "study", status=2).err


@each_damage
def test_a_damaged_checkpoint_is_named_and_not_used(caplog, monkeypatch, how):
    monkeypatch.setattr(checkpoints.log, "handlers", [caplog.handler])
    assert checkpoints.restore(PAUSED / "checkpoints")
    spoil(PAUSED / "checkpoints/1", how)
    assert checkpoints.restore(PAUSED / "checkpoints") is None
    assert f"{PAUSED / 'checkpoints/1'} is damaged" in caplog.text


@pytest.mark.parametrize("name", ["stopped.json", "results.jsonl"])
def test_halving_does_not_rank_a_pruned_run_by_damaged_files(name):
    store_ending(PAUSED / "stopped.json", {"status": "pruned"})
    (_, pruned) = run_results(Path("study"))
    assert pruned.status == "pruned"
    spoil(PAUSED / name, "digit changed")
    assert run_results(Path("study"))[1].outcome["cause"] == f"its {name} is damaged"


@pytest.mark.parametrize("name", ["done", "results.jsonl", "model.safetensors"])
def test_a_cut_is_found_in_format_1_too(datjax, name):
    old = shutil.copytree(VISITS[1] / "study", "old")
    spoil(Path(old, DONE.name, name), "halved")
    assert f"its {name} is damaged" in datjax("status", old, "--format", "json").out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["done", "results.jsonl", "model.safetensors"])
def test_run_trains_a_damaged_run_again(datjax, name):
    before = records(Path("study"))[DONE.name]
    spoil(DONE / name, "digit changed")
    assert "1 runs, 1 to do" in datjax(*RUN, "--dry-run").out
    printed = datjax(*RUN).err
    assert "1 of 1 runs" in printed and str(DONE / name) in printed
    losses = [record["loss"] for record in records(Path("study"))[DONE.name]]
    assert losses == pytest.approx([record["loss"] for record in before], rel=1e-4)
    assert package.load(DONE).history.attrs["step"] in (10, 20)
    assert "0 of 1 runs" in datjax(*RUN).err


@pytest.mark.slow
def test_a_study_trains_the_models_that_keep_asks_for(datjax):
    for keep, trained, kept in [("none", 2, 0), ("best", 1, 1), ("best", 0, 1), ("all", 1, 2)]:
        flags = "--draws", 2, "--keep", keep, "--out", "new"
        assert f"{trained} of 2 runs" in datjax(*RUN, *flags).err
        assert len(list(Path("new").glob("*/model.safetensors"))) == kept
        assert set(statuses(Path("new")).values()) == {"done"}
