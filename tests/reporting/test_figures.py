import pytest
from PIL import Image

from datjax.reporting import figures
from datjax.reporting.report import make_report
from datjax.study.records import read_study
from tests.reporting.studies import Builder, dataset


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    study = Builder(tmp_path_factory.mktemp("study"), toy=dataset(("_$x^{$", "b"), ceiling=0.75))
    for trial in range(2):
        for draw, (lr, norm) in enumerate([(1e-4, "l2"), (1e-2, None)]):
            checkpoints = [40, 60], [50 + 10 * trial + draw, 80 - draw], [45, 70]
            hparams = {"lr": lr, "norm": norm, "model": "mlp"}
            study.add("erm", (0,), *checkpoints, trial=trial, draw=draw, hparams=hparams)
    study.add("dat", (0,), status="waiting")
    return make_report(read_study(study.write()))


def points(line):
    return [(x, round(y, 6)) for x, y in line.get_xydata().tolist()]


def test_the_mean_stands_among_its_trials_and_the_two_bounds(report):
    (board,) = report.boards
    (panel,) = figures.by_domain(board, board.rows[:1], ddof=0).axes
    assert [list(line.get_xdata()) for line in panel.lines] == [[55], [50, 60], [50, 50], [75, 75]]


def test_curves_are_those_of_the_chosen_runs(report):
    (board,) = report.boards
    (panel,) = figures.curves(board, board.rows[:1]).axes
    training, test, _, later_test = panel.lines
    assert points(training) == [(0, 60), (100, 80), (200, 70)]
    assert (points(test), test.get_markevery()) == ([(0, 40), (100, 50), (200, 45)], [1])
    assert points(later_test)[1] == (100, 60)


def test_each_searched_setting_has_a_panel(report):
    (board,) = report.boards
    lr, norm = figures.against_settings(report.study, board, board.rows[0]).axes
    assert (lr.get_xlabel(), lr.get_xscale(), norm.get_xlabel()) == ("lr", "log", "norm")
    runs, chosen = lr.lines
    assert points(runs) == [(1e-4, 50), (1e-2, 51), (1e-4, 60), (1e-2, 61)]
    assert points(chosen) == [(1e-4, 50), (1e-4, 60)]


@pytest.mark.filterwarnings("error::UserWarning")
def test_writes_png_files(datjax, report, tmp_path):
    datjax("report", report.study.folder, "--figures", tmp_path)
    names = sorted(file.name for file in tmp_path.iterdir())
    assert names == ["toy_curves.png", "toy_domains.png", "toy_settings_erm.png"]
    for name in names:
        with Image.open(tmp_path / name) as image:
            assert (image.format, image.convert("L").getextrema()) == ("PNG", (0, 255))
