import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from datjax.study.execution.learners import engine
from tests.plans import jobs_of, plan
from tests.shipping import read_saved
from tests.studies import TINY, cells, chosen_runs, records, statuses, write_blobs


@pytest.fixture
def blobs(tmp_path):
    return write_blobs(tmp_path / "blobs.npz")


@pytest.fixture
def run(datjax, blobs, tmp_path):
    def command(*flags, out=tmp_path / "study", data=blobs, status=0):
        defaults = [] if "--algorithm" in flags else ["--algorithm", "erm"]
        return datjax("run", "--data", data, "--out", out, *TINY, *defaults, *flags, status=status)

    return command


def models(folder):
    return sorted(path.parent.name for path in folder.glob("*/model.safetensors"))


def test_a_study_ends_with_its_report_and_domainbeds_records(run, tmp_path):
    printed = run("--algorithm", "erm,dat")
    assert all(name in printed.out for name in ("erm", "dat", "chosen on the training domains"))
    assert "done in" in printed.err and "done in" not in printed.out
    (first, *_) = records(tmp_path / "study")["blobs_dat_test2_draw0_trial0"]
    assert {"step", "epoch", "loss", "env0_in_acc", "env2_out_acc", "hparams"} <= first.keys()
    assert first["args"].items() >= {"algorithm": "DAT", "test_envs": [2], "steps": 21}.items()


def test_the_run_seed_is_domainbeds():
    spec = plan(data="vlcs", algorithm="erm", test_domain="VOC2007", draws=2, trials=2)
    assert jobs_of(spec).resolve(spec.runs[-1]).seed == 1726329315


def test_a_study_grows_by_only_what_is_missing(run, tmp_path):
    run("--test-domain", "c")
    before = records(tmp_path / "study")
    assert "0 of 1 runs" in run("--test-domain", "c").err
    more = ("--test-domain", "c", "--algorithm", "erm,dat", "--draws", 2, "--trials", 2)
    assert "7 of 8 runs" in run(*more).err
    assert records(tmp_path / "study").items() >= before.items()
    run(*more, out=tmp_path / "at once")
    assert records(tmp_path / "study") == records(tmp_path / "at once")


def test_a_changed_setting_or_changed_data_is_refused_with_the_difference(run, blobs, tmp_path):
    run()
    before = (tmp_path / "study" / "study.json").read_bytes()
    assert "lr was 0.001" in run("--set", "lr=0.5", status=2).err
    assert "seed was 0, and is now 3" in run("--seed", 3, status=2).err
    assert "metric was accuracy" in run("--metric", "auroc", status=2).err
    write_blobs(blobs, shuffle_domain="a")
    assert "the content has changed" in run(status=2).err
    assert (tmp_path / "study" / "study.json").read_bytes() == before


def test_a_study_and_its_data_can_move(run, blobs, tmp_path):
    run()
    shutil.move(tmp_path / "study", tmp_path / "moved")
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(blobs, tmp_path / "elsewhere")
    assert "0 of 3 runs" in run(out=tmp_path / "moved", data=moved).err


def test_a_folder_with_other_files_is_left_alone(run, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "thesis.tex").write_text("mine")
    assert "thesis.tex" in run(status=2).err
    assert "is a file" in run(out=tmp_path / "study" / "thesis.tex", status=2).err
    assert [path.name for path in (tmp_path / "study").iterdir()] == ["thesis.tex"]


def test_a_newer_format_is_refused_by_name(datjax, run, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "study.json").write_text('{"format": 99, "novel": true}')
    assert "format 99" in run(status=2).err
    assert "format 99" in datjax("report", tmp_path / "study", status=2).err


def test_bad_input_leaves_no_folder(run, tmp_path):
    assert "needs images" in run("--algorithm", "colour-dat", status=2).err
    assert "RGB images" in run("--augment", "jigen", status=2).err
    assert "holdout=0" in run("--set", "holdout=0", status=2).err
    assert "4" in run("--devices", 5, status=2).err
    assert "3 runs" in run("--dry-run").out
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("rule", ["training-domain", "leave-one-out", "oracle", "last"])
def test_the_saved_model_is_the_one_that_the_rule_selects(run, tmp_path, rule):
    run("--test-domain", "c", "--draws", 3, "--select", rule)
    (chosen,) = chosen_runs(tmp_path / "study")
    assert models(tmp_path / "study") == [chosen.result.run.name]
    origin = read_saved(chosen.result.folder / "model.safetensors").origin
    assert (origin["step"], origin["rule"]) == (chosen.record["step"], rule)


def test_keep_bounds_the_disk(run, tmp_path):
    run("--test-domain", "c", "--draws", 2, "--keep", "all")
    run("--test-domain", "c", "--draws", 3, "--keep", "none")
    assert len(models(tmp_path / "study")) == len(list(tmp_path.glob("study/*/checkpoints"))) == 2


def test_the_test_labels_change_no_choice_but_the_oracles(run, tmp_path):
    choices, weights = [], []
    for shuffled in (None, "c"):
        out = tmp_path / str(shuffled)
        out.mkdir()
        data = write_blobs(out / "blobs.npz", shuffled)
        flags = "--test-domain", "c", "--draws", 4, "--select", "leave-one-out", "--average", "ema"
        run(*flags, data=data, out=out / "study")
        rules = ("training-domain", "leave-one-out", "last", "oracle")
        found = {rule: chosen_runs(out / "study", rule)[0] for rule in rules}
        choices.append(
            {r: (c.result.run, c.record["step"], c.validation) for r, c in found.items()}
        )
        weights.append(safetensors.numpy.load_file(next(out.glob("*/*/model.safetensors"))))
    assert choices[0].pop("oracle") != choices[1].pop("oracle")
    assert choices[0] == choices[1]
    np.testing.assert_equal(*weights)


def test_a_diverged_run_is_recorded_and_never_selected(datjax, run, tmp_path):
    (tmp_path / "s.toml").write_text("grid.lr = [1e30, 1e-2]")
    assert "diverged" in run("--test-domain", "c", "--", tmp_path / "s.toml").err
    assert list(statuses(tmp_path / "study").values()) == ["diverged", "done"]
    assert [chosen.result.run.draw for chosen in chosen_runs(tmp_path / "study")] == [1]
    assert "diverged at step 0" in datjax("status", tmp_path / "study").out


def test_a_run_out_of_memory_fails_alone_and_is_tried_again(run, tmp_path, monkeypatch):
    def greedy(job, hooks, real=engine.Training):
        return np.ones(2**60, np.uint8) if 0 not in job.swad_envs else real(job, hooks)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "Training", greedy)
        assert "out of memory" in run(status=1).err
    assert list(statuses(tmp_path / "study").values()) == ["failed", "done", "done"]
    assert "1 of 3 runs" in run().err
    assert set(statuses(tmp_path / "study").values()) == {"done"}


def test_leave_one_out_keeps_a_model_once_a_failed_pair_has_run(run, tmp_path, monkeypatch):
    def failing_alone(job, hooks, real=engine.Training):
        return 1 / 0 if job.swad_envs == (0,) else real(job, hooks)

    flags = "--select", "leave-one-out", "--test-domain", "c"
    with monkeypatch.context() as patch:
        patch.setattr(engine, "Training", failing_alone)
        assert "which has not ended" in run(*flags, status=1).err
    assert "2 of 3 runs" in run(*flags).err
    assert models(tmp_path / "study") == ["blobs_erm_test2_draw0_trial0"]


def test_another_rule_changes_the_report_and_says_that_the_models_stay(run):
    run("--test-domain", "c")
    printed = run("--test-domain", "c", "--select", "oracle")
    assert "oracle" in printed.out and "stay those of the rule training-domain" in printed.err


def test_a_half_written_record_is_trained_again(run, tmp_path):
    run()
    before, path = records(tmp_path / "study"), next(tmp_path.glob("study/*/results.jsonl"))
    path.write_bytes(path.read_bytes()[:-40])
    assert "1 of 3 runs" in run().err
    assert records(tmp_path / "study") == before


def test_the_chosen_settings_rerun_that_model_alone(datjax, run, tmp_path):
    run("--test-domain", "c", "--draws", 3, "--seed", 1, "--algorithm", "dat", "--metric", "auroc")
    datjax("report", tmp_path / "study", "--settings", tmp_path / "chosen")
    (file,) = (tmp_path / "chosen").iterdir()
    datjax("run", file, "--out", tmp_path / "again")
    means = [
        [cell["mean"] for cell in cells(datjax, tmp_path / name)] for name in ("study", "again")
    ]
    assert means[0] == means[1]
    assert tomllib.loads(file.read_text())["set"]["eps"] > 0


def test_a_limit_on_the_training_rows_changes_no_other_score():
    def sizes(**limits):
        spec = plan(data="tinted-digits", algorithm="erm", set=limits)
        job, _ = jobs_of(spec).job(spec.runs[0])
        return {env: tuple(map(len, split)) for env, split in job.splits.items()}

    whole = sizes()  # the first two domains are trained on
    assert sizes(eval_train_limit=5) == whole | {env: (5, whole[env][1]) for env in (0, 1)}


def test_the_majority_baseline_is_stored(run, blobs, tmp_path):
    run("--test-domain", "c", "--select", "last", "--set", "holdout=0")
    y = np.load(blobs)["y"]
    baseline = json.loads(next(tmp_path.glob("study/*/done")).read_text())["baseline"]
    assert baseline["env2_in_acc"] == np.mean(y[120:] == np.bincount(y[:120]).argmax())


@pytest.mark.slow
def test_curves_go_to_tensorboard(run, tmp_path):
    run("--test-domain", "c", "--tensorboard")
    events = b"".join(path.read_bytes() for path in tmp_path.glob("study/*/events.out.tfevents*"))
    assert events.count(b"env2_in_acc") == 3


def test_list_names_everything(datjax):
    assert all(
        n in datjax("list").out for n in ("colour-dat", "pacs", "resnet18", "oracle", "auroc")
    )
    assert "joint, sequential, simultaneous" in datjax("list", "DAT").out


PENALTY = Path(__file__).parents[2] / "examples" / "own_algorithm.py"


@pytest.mark.slow
def test_a_users_algorithm_and_model_get_the_whole_study(datjax, run, tmp_path):
    file = shutil.copy(PENALTY, tmp_path / "mine.py")
    flags = "--algorithm", f"{file}:Spread", "--model", f"{file}:Gated", "--draws", 2
    out = tmp_path / "own"
    common = (
        "run",
        "--data",
        tmp_path / "blobs.npz",
        "--steps",
        5,
        "--test-domain",
        "c",
        "--out",
        out,
    )
    assert "Spread" in datjax(*common, *flags).out
    (copy,) = out.glob("plugins/*/mine.py")
    assert copy.read_text() == file.read_text()
    assert len({found[0]["hparams"]["weight"] for found in records(out).values()}) == 2

    file.write_text(file.read_text() + "\n# edited\n")
    assert "algorithm was plugins/" in datjax(*common, *flags, status=2).err
    final = "run", "--from", out, "--test-domain", "none", "--dry-run"
    assert "pass --trust" in datjax(*final, status=2).err
    assert "Spread" in datjax(*final, "--trust").out
    copy.write_text("raise SystemExit(3)")
    assert "has changed" in datjax(*final, "--trust", status=2).err
    assert "Spread" in datjax("report", out).out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Spread = ", "Other = ", "mine.py defines no Spread"),
        ("Spread = ", "Spread = 3; _ = ", "must be a datjax.algorithms.Algorithm"),
        ("import jax.numpy", "import nothing", "line 3, fails with ModuleNotFoundError"),
        ("output.logits", "output.logit", "fails with AttributeError"),
    ],
)
def test_a_mistake_in_a_users_file_is_named_before_training(run, tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text(PENALTY.read_text().replace(old, new))
    assert message in run("--algorithm", f"{tmp_path / 'mine.py'}:Spread", status=2).err
    assert not (tmp_path / "study").exists()
