import tomllib

import pytest
import tomli_w

from datjax.support.plugins import Plugin, write_stored
from tests.reporting.studies import Builder, dataset, make_method
from tests.studies import rerun_file, run_results


def test_a_file_is_written_for_the_chosen_draw_alone(datjax, tmp_path):
    options = {"label": 'the "label"', "ignore": ["id"], "group": None}
    study = Builder(tmp_path / "study", toy=dataset(location="/data/x.csv", options=options))
    code = Plugin("mine.py", "MINE", "raise SystemExit")
    plugin = make_method(algorithm=code.stored)
    for draw, validation in enumerate([70, 90, 80]):
        hparams = {"lr": 0.1 / 3**draw, "loss_clamp": None}
        scores = [validation, 10 * draw, validation]
        study.add("../x", (1,), scores, draw=draw, trial=4, hparams=hparams, method=plugin)
    write_stored(code.stored, code, study.write(data_dir="/data"))
    datjax("report", study.folder, "--settings", tmp_path / "chosen")
    (file,) = (tmp_path / "chosen").iterdir()
    assert tomllib.loads(file.read_text()) == {
        "data": "/data/x.csv",
        "data_dir": "/data",
        "label": 'the "label"',
        "ignore": ["id"],
        "algorithm": f"{tmp_path}/study/{code.stored}",
        "test_domain": ["b"],
        "select": "training-domain",
        "task": "classification",
        "metric": "accuracy",
        "seed": 4,
        "set": {"lr": 0.1 / 3, "loss_clamp": "none", "run_seed": 8},
    }

    datjax("report", study.folder, "--select", "oracle", "--settings", tmp_path / "oracle")
    (file,) = (tmp_path / "oracle").iterdir()
    config = tomllib.loads(file.read_text())
    assert (config["select"], config["set"]["run_seed"]) == ("oracle", 9)


@pytest.mark.parametrize(
    ("test_envs", "kind", "expected"),
    [
        ((), "held-out", {"test_domain": "none"}),
        ((0, 2), "single-source", {"train_domain": ["b"], "test_domain": ["a", "c"]}),
    ],
)
def test_names_the_domains_as_the_run_took_them(tmp_path, test_envs, kind, expected):
    builder = Builder(tmp_path)
    builder.add("erm", test_envs, [1, 2, 3], kind=kind)
    config = rerun_file(builder.write())
    assert {key: value for key, value in config.items() if key.endswith("_domain")} == expected


@pytest.mark.slow
def test_the_file_trains_a_drawn_model_again(datjax, tmp_path):
    flags = ["--data", "tinted-digits", "--algorithm", "dat", "--steps", 20, "--seed", 3]
    datjax("run", *flags, "--draws", 2, "--set", "batch_size=16", "--out", tmp_path / "search")
    _, drawn = run_results(tmp_path / "search")
    assert drawn.run.draw == 1
    (tmp_path / "one.toml").write_text(tomli_w.dumps(rerun_file(tmp_path / "search", 1)))
    datjax("run", tmp_path / "one.toml", "--out", tmp_path / "again")

    (again,) = run_results(tmp_path / "again")
    for key in ("step", "loss", "env0_out_acc", "env3_in_acc"):
        assert [one[key] for one in again.records] == [one[key] for one in drawn.records]
