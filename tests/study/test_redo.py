"""Runs are deleted only if they are trained again, and nothing of the user's goes with them."""

import pytest

from tests.studies import TINY, records, write_blobs


@pytest.fixture
def run(datjax, tmp_path):
    """Runs a command on a finished study of two test domains, with notes in each run's folder."""

    def command(*flags, status=0):
        given = "--data", tmp_path / "blobs.npz", "--algorithm", "erm", "--out", tmp_path / "w"
        return datjax("run", *given, *TINY, *flags, status=status)

    write_blobs(tmp_path / "blobs.npz")
    command("--test-domain", "a,b")
    for folder in tmp_path.glob("w/*_erm_*"):
        (folder / "notes.txt").write_text("mine")
    return command


def written(folder):
    files = (path for path in sorted(folder.glob("*/*")) if path.name != ".lock")
    return {path: path.stat().st_mtime_ns for path in files}


def test_a_changed_method_is_redone_whole_or_not_at_all(run, tmp_path):
    before, changed = written(tmp_path / "w"), ("--set", "lr=0.01", "--redo", "erm")
    for dry_run in ([], ["--dry-run"]):
        refused = run(*changed, "--test-domain", "a", *dry_run, status=2).err
        assert "delete 1 run that this command does not train again" in refused
    assert written(tmp_path / "w") == before
    assert "Deleting 2 runs" in run(*changed, "--test-domain", "a,b").err
    assert [found[0]["hparams"]["lr"] for found in records(tmp_path / "w").values()] == [0.01] * 2
    assert [path.read_text() for path in tmp_path.glob("w/*/notes.txt")] == ["mine"] * 2


def test_an_unchanged_method_is_redone_only_where_that_is_asked(run, tmp_path):
    before, expected = written(tmp_path / "w"), records(tmp_path / "w")
    assert "deletes 1 run " in run("--redo", "erm", "--test-domain", "a", "--dry-run").out
    assert "1 of 1 runs" in run("--redo", "erm", "--test-domain", "a").err
    after = written(tmp_path / "w")
    assert after.keys() == before.keys() and records(tmp_path / "w") == expected
    new = {(path.parent.name, path.name) for path in after if after[path] != before[path]}
    first = "blobs_erm_test0_draw0_trial0"
    files = "done", "results.jsonl", "model.safetensors", "predictions.safetensors"
    assert new == {(first, name) for name in files}


def test_a_final_model_cannot_take_its_studys_place(datjax, run, tmp_path):
    before, study = written(tmp_path / "w"), tmp_path / "w"
    for redo in ([], ["--redo", "erm"]):
        final = "run", "--from", study, "--test-domain", "none", "--out", study / ".." / "w"
        refused = datjax(*final, *redo, status=2).err
        assert "a folder of its own" in refused and "--redo" not in refused
    assert written(study) == before
