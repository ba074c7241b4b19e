"""Today's code opens what each release stored, and gives the answers that the release gave."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import datjax
from tests.stored import archives, cases
from tests.stored.archives import MADE_IN, RELEASES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of drift and unknown categories

STORED = [
    (format, name)
    for format in RELEASES
    for name, case in cases.CASES.items()
    if format in case.formats
]
QUICK = {"table", "dates", "images-in-memory"}
# Timings, what depends on the machine, and sentences, whose wording may improve.
NOT_COMPARED = {"step_time", "training_time", "mem_gb", "seconds", "warnings", "notes"}


def each_stored(quick=()):
    marked = [
        pytest.param(
            one, id=f"format{one[0]}-{one[1]}", marks=[] if one[1] in quick else pytest.mark.slow
        )
        for one in STORED
    ]
    return pytest.mark.parametrize("stored", marked, indirect=True)


@pytest.fixture
def stored(request, tmp_path):
    """Work in an unpacked copy of a case's archive."""
    format, name = request.param
    case = cases.CASES[name]
    if case.extra:
        pytest.importorskip(case.extra)
    with archives.inside(archives.unpack(format, name, tmp_path), format):
        expected = json.loads(Path("expected.json").read_text())
        yield SimpleNamespace(format=format, case=case, expected=expected)


def assert_kept(actual, expected, where=""):
    """Today's answer may have further keys, and another processor or JAX may round otherwise."""
    if isinstance(expected, dict):
        for key in expected.keys() - NOT_COMPARED:
            assert key in actual, f"{where}/{key}"
            assert_kept(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_kept(*pair, f"{where}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5), where
    elif isinstance(expected, str) and str(MADE_IN) in expected:
        assert actual.replace(str(Path.cwd()), str(MADE_IN)) == expected, where
    else:
        assert actual == expected and isinstance(actual, bool) == isinstance(expected, bool), where


def records(study):
    """Return each run's records, with their timings, which tell a run that was trained again."""
    return {
        path.parent.name: list(map(json.loads, path.read_text().splitlines()))
        for path in Path(study).glob("*/results.jsonl")
    }


def assert_predicts(stored, path, expected, by_commands=True):
    """The commands take longest, and tell nothing new of a model whose twin they have read."""
    if not by_commands and stored.case.rows:
        actual = cases.predictions(
            dataclasses.replace(stored.case, files=None), path, stored.format
        )
        expected = {key: expected[key] for key in expected.keys() - {"command", "scores"}}
    else:
        actual = cases.predictions(stored.case, path, stored.format)
    assert_kept(actual, expected, str(path))


def assert_answers_as_the_release(stored, study, by_commands=True):
    assert_kept(cases.report(study), stored.expected["finished"])
    expected = stored.expected["predictions"]
    assert {path.parent.name for path in Path(study).glob("*/model.safetensors")} == set(expected)
    for run in expected:
        assert_predicts(stored, Path(study, run), expected[run], by_commands)


def skip_unless_objects_have_their_hashes(stored):
    if stored.case.objects and list(sys.version_info[:2]) != stored.expected["python"]:
        pytest.skip("an object's hash depends on the version of Python, and so its study does")


def test_every_archive_belongs_to_a_case():
    assert set(archives.HERE.glob("*/*.tar.xz")) == {archives.archive(*one) for one in STORED}


@each_stored(QUICK)
def test_studies_and_models_give_the_releases_reports_and_predictions(stored):
    assert_kept(cases.report("stopped"), stored.expected["stopped"])
    assert_answers_as_the_release(stored, "finished")

    # A model's file needs nothing beside it, and loses nothing when it is saved again.
    for folder in ("stopped", "finished", "backbone"):
        shutil.rmtree(folder, ignore_errors=True)
    objects = {"code": stored.case.objects()} if stored.case.objects else {}
    for name, expected in stored.expected["models"].items():
        path = f"models/{name}.safetensors"
        assert_predicts(stored, path, expected)
        datjax.load(path, trust=True, **objects).save("again.safetensors")
        assert_predicts(stored, "again.safetensors", expected)


@each_stored()
def test_a_stopped_study_resumes_to_the_releases_records_and_a_finished_one_stays(stored):
    skip_unless_objects_have_their_hashes(stored)
    runs = json.loads(cases.command("status stopped --format json"))["runs"]
    assert "interrupted" in {run["status"] for run in runs}
    before, expected = records("stopped"), records("finished")

    stored.case.finish("stopped")
    resumed = records("stopped")
    assert resumed.keys() == expected.keys()
    assert_kept(resumed, expected)
    for run, earlier in before.items():
        timings = [record.get("step_time") for record in resumed[run][: len(earlier)]]
        assert timings == [record.get("step_time") for record in earlier], f"{run} began again"
    assert_answers_as_the_release(stored, "stopped", by_commands=False)

    stored.case.finish("finished")
    assert records("finished") == expected
    assert_kept(cases.report("finished"), stored.expected["finished"])
