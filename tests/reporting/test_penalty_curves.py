import json

import pytest

from datjax import Study, UserError
from tests.reporting.studies import Builder
from tests.studies import store_records


def watched(study, label, trial, irm):
    """A run whose two training domains have IRM's penalties `irm` and 3·`irm`, step by step."""
    run = study.add(label, (0,), *[[50, 60, 70]] * len(irm), trial=trial)
    lines = (study.folder / run.name / "results.jsonl").read_text().splitlines()
    records = list(map(json.loads, lines))
    for record, value in zip(records, irm, strict=True):
        record |= {"env1_in_irm_penalty": value, "env2_in_irm_penalty": 3 * value}
        record |= {"env1_in_dat_penalty": 0.0, "env1_in_remainder": None, "env2_in_remainder": 0.5}
    store_records(study.folder / run.name, records)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_line_is_the_runs_median_of_the_mean_over_domains(datjax, tmp_path):
    study = Builder(tmp_path / "study")
    for trial, irm in enumerate([(1, 0.5), (2, 0.25), (9, 4)]):
        watched(study, "irm", trial, irm)
    study.add("erm", (0,), [50, 60, 70])
    irm, dat, remainder = Study(study.write()).plot("penalties").axes
    assert [line.get_xydata().tolist() for line in irm.lines] == [[[0, 4], [100, 1]]]
    assert irm.collections[0].get_paths()[0].get_extents().intervaly.tolist() == [0.5, 18]
    assert (irm.get_yscale(), dat.get_yscale()) == ("log", "linear")  # 0 has no logarithm
    assert list(remainder.lines[0].get_ydata()) == [0.5, 0.5]
    datjax("report", study.folder, "--figures", tmp_path / "figures")
    assert (tmp_path / "figures/toy_penalties.png").exists()


def test_without_the_setting_the_error_names_it(tmp_path):
    study = Builder(tmp_path).fill("erm", [[50, 60, 70]])
    with pytest.raises(UserError, match="watch_penalties"):
        Study(study.write()).plot("penalties")
