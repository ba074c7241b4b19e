import pytest
from scipy.stats import ttest_rel

from tests.reporting.studies import Builder, read_cells, words

ERM = [[60, 30, 90], [70, 41, 80], [50, 35, 85]]
DAT = [[62, 20, 91], [72.5, 50, 84], [51.5, 30, 80], [99, 99, 99]]


@pytest.mark.parametrize("ddof", [0, 1])
def test_the_interval_is_that_of_a_paired_t_test_on_shared_trials(datjax, tmp_path, ddof):
    Builder(tmp_path).fill("erm", ERM).fill("dat", DAT).write()
    cells = read_cells(datjax, tmp_path, "--baseline", "ERM", "--ddof", ddof)
    for domain, pick in {"a": lambda row: row[0], "average": lambda row: sum(row) / 3}.items():
        low, high = ttest_rel([*map(pick, DAT[:3])], [*map(pick, ERM)]).confidence_interval()
        expected = {"mean": (low + high) / 2, "low": low, "high": high, "trials": 3}
        assert cells["dat", domain]["difference"] == pytest.approx(expected | {"baseline": "erm"})
        assert cells["dat", domain]["warnings"] == []
    assert "difference" not in cells["erm", "a"]
    printed = words(datjax("report", tmp_path, "--baseline", "erm").out)
    assert "dat *+2.0 ± 1.2 -2.0 ± 24.5 +0.0 ± 11.4" in printed


def test_one_trial_gives_no_interval(datjax, tmp_path):
    Builder(tmp_path).fill("erm", ERM[:1]).fill("dat", DAT[:1]).write()
    found = read_cells(datjax, tmp_path, "--baseline", "erm")["dat", "b"]["difference"]
    assert (found["mean"], found["low"], found["high"]) == (-10, None, None)
    assert "no interval" in datjax("report", tmp_path, "--baseline", "erm").out


@pytest.mark.parametrize(
    ("steps", "second_draw", "rule", "budget"),
    [
        (500, "done", "oracle", "2 draws of 500 steps"),
        (500, "diverged", "oracle", "2 draws of 500 steps"),
        (900, "waiting", "oracle", "1 draw of 900 steps"),
        (500, "waiting", "oracle", None),
        (500, "done", "last", None),
    ],
)
def test_warns_when_search_budgets_differ(datjax, tmp_path, steps, second_draw, rule, budget):
    study = Builder(tmp_path)
    study.add("erm", (0,), [70] * 3, hparams={"steps": 500})
    study.add("dat", (0,), [70] * 3, hparams={"steps": steps})
    study.add("dat", (0,), [70] * 3, hparams={"steps": steps}, draw=1, status=second_draw)
    arguments = study.write(), "--baseline", "erm", "--select", rule
    warning = f"Search budgets differ: dat had {budget}, and erm 1 draw of 500 steps."
    found = read_cells(datjax, *arguments)["dat", "a"]["warnings"]
    assert [text for text in found if "budgets" in text] == [warning] * bool(budget)
    assert (warning in words(datjax("report", *arguments).out)) == bool(budget)
