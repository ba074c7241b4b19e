import pytest

from datjax.study.store.records import read_records
from tests.reporting.studies import Builder
from tests.studies import as_if_running, run_results


def test_skips_broken_lines_and_keeps_the_last_of_a_repeated_step(tmp_path):
    lines = [b'{"step": 9}', b'{"step": 0, "n": 1}', b"[]", b"\xff", b'{"step": null}']
    (tmp_path / "results.jsonl").write_bytes(
        b"\n".join([*lines, b'{"step": 0, "n": 2}', b'{"step": 1'])
    )
    assert read_records(tmp_path / "results.jsonl") == [{"step": 0, "n": 2}, {"step": 9}]


@pytest.mark.parametrize("status", ["done", "waiting", "interrupted", "diverged", "failed"])
def test_reads_a_runs_status(tmp_path, status):
    study = Builder(tmp_path)
    study.add("erm", (0,), [1, 2, 3], status=status)
    assert run_results(study.write())[0].status == status


def test_a_run_is_running_while_its_lock_is_held(tmp_path):
    study = Builder(tmp_path)
    run = study.add("erm", (0,), [1, 2, 3], status="failed")
    with as_if_running(study.write() / run.name):
        assert run_results(tmp_path)[0].status == "running"
    assert run_results(tmp_path)[0].status == "failed"


def test_a_finished_run_that_lost_a_record_does_not_count(tmp_path):
    study = Builder(tmp_path)
    file = tmp_path / study.add("erm", (0,), [1, 2, 3], [4, 5, 6]).name / "results.jsonl"
    file.write_text(file.read_text()[:-9])
    (result,) = run_results(study.write())
    assert result.status == "failed"
    assert "damaged" in result.outcome["cause"]
