"""A disk without `flock`, as Lustre is unless it is mounted with that option."""

import errno
import fcntl
import os
import shutil

import pytest

from tests.stored.archives import VISITS
from tests.studies import TINY, write_blobs

pytestmark = pytest.mark.filterwarnings("error:flock")


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], autouse=True)
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_a_study_there_is_refused_before_training(datjax, tmp_path):
    data, out = write_blobs(tmp_path / "blobs.npz"), tmp_path / "study"
    printed = datjax("run", "--data", data, *TINY, "--out", out, status=2)
    assert f"The disk of {out} cannot lock files" in printed.err
    assert not list(out.glob("*/results.jsonl"))


def test_a_copy_there_is_reported_and_a_dead_nodes_run_is_not_running(datjax, tmp_path):
    study = shutil.copytree(VISITS[1] / "study", tmp_path / "study")
    (study / "visits_dat_test2_draw0_trial0/.lock").write_text("4321\nanother-node\n")
    assert "interrupted" in datjax("status", study).out
    assert "interrupted at step 10" in datjax("report", study).out
