"""Code runs only if the command names it, or the user trusts it."""

import json
import shutil
from pathlib import Path

import pytest

from datjax.study.launch.assignment import Assignment, carry_out
from datjax.support.plugins import Plugin, write_stored
from datjax.support.settings import Range
from tests.plans import make_machine
from tests.shipping import read_saved, save_model
from tests.studies import TINY, store_ending, store_spec, stored_spec, write_blobs

RUN = "run", "--data", "blobs.npz", "--test-domain", "c", "--algorithm", "erm", "--out", "w", *TINY
FOLDER = Path("w/blobs_erm_test2_draw0_trial0")
MARK = Path("it has run")


@pytest.fixture
def stranger(datjax, tmp_path, monkeypatch):
    """Code that leaves a mark when it runs. The study `w` has a copy, but does not use it yet."""
    monkeypatch.chdir(tmp_path)
    write_blobs("blobs.npz")
    datjax(*RUN)
    code = Plugin("net.py", "Net", f"open({str(MARK.resolve())!r}, 'w').close()\n")
    write_stored(code.stored, code, Path("w"))
    return code


def change_settings(**changes):
    """In the run's records, of which the study's own file says nothing."""
    lines = map(json.loads, (FOLDER / "results.jsonl").read_text().splitlines())
    changed = (json.dumps(line | {"hparams": line["hparams"] | changes}) for line in lines)
    (FOLDER / "results.jsonl").write_text("\n".join(changed))
    store_ending(FOLDER / "done", json.loads((FOLDER / "done").read_text()))


def test_adapting_runs_no_code_of_a_model_that_was_put_in_the_study(datjax, stranger):
    model = read_saved(FOLDER / "model.safetensors")
    save_model(FOLDER / "model.safetensors", model.with_spec(model=stranger))
    assert "does not name" in datjax(*RUN, "--adapt", "none,infomax", status=2).err
    assert not MARK.exists()


@pytest.mark.parametrize("setting", ["model", "optimizer", "erm.model"])
def test_code_in_a_runs_records_needs_trust(datjax, stranger, setting):
    change_settings(**{setting: stranger.stored})
    datjax("report", "w", "--settings", "chosen")
    (file,) = Path("chosen").iterdir()
    for command in (["run", "--from", "w", "--test-domain", "none"], ["run", file]):
        assert "pass --trust" in datjax(*command, "--dry-run", status=2).err
        assert not MARK.exists()
    assert "defines no Net" in datjax("run", file, "--dry-run", "--trust", status=2).err
    assert MARK.exists()


def test_a_studys_copy_runs_if_the_command_itself_names_it(datjax, stranger):
    named = "--model", f"w/{stranger.stored}", "--dry-run"
    assert "defines no Net" in datjax("run", "--data", "blobs.npz", *named, status=2).err


def test_a_study_leads_to_no_code_outside_its_copies(datjax, stranger):
    elsewhere = f"{shutil.copy(next(Path('w').glob('plugins/*/net.py')), Path.cwd())}:Net"
    spec = stored_spec(Path("w"))
    options = {"options": {"variant": {"theirs": {"algorithm": elsewhere}}}}
    datasets = {"blobs": spec.datasets["blobs"].model_copy(update=options)}
    store_spec(Path("w"), spec, datasets=datasets)
    final = "run", "--from", "w", "--test-domain", "none", "--dry-run"
    datjax(*final)
    change_settings(model=elsewhere)
    assert "damaged" in datjax(*final, status=2).err
    assert not MARK.exists()


def test_resuming_runs_no_code_that_only_the_study_names(datjax, stranger):
    spec = stored_spec(Path("w"))
    method = spec.methods["blobs"]["erm"]
    method = method.model_copy(update={"space": method.space | {"model": Range(stranger.stored)}})
    store_spec(Path("w"), spec, methods={"blobs": {"erm": method}})
    assert "not named now" in datjax(*RUN, "--trials", 2, status=2).err

    # The study may also change between the command's checks and a worker's start.
    shutil.rmtree(FOLDER)
    machine = make_machine(devices=1)
    work = Assignment(study=Path("w"), machine=machine, runs=spec.runs, code=(), since=0)
    carry_out(work.model_dump_json())
    assert (FOLDER / "stopped.json").exists() and not MARK.exists()
