import itertools
import statistics

import pytest
from PIL import Image

from datjax import Study, UserError
from datjax.reporting import plots
from datjax.reporting.draws import expected_score
from datjax.reporting.key import key_table
from datjax.reporting.report import make_report
from tests.reporting.studies import Builder, dataset
from tests.studies import stored_study


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    study = Builder(tmp_path_factory.mktemp("study"), toy=dataset(("_$x^{$", "b"), ceiling=0.75))
    for trial in range(2):
        for draw, (lr, norm) in enumerate([(1e-4, "l2"), (1e-2, None)]):
            checkpoints = [40, 60], [50 + 10 * trial + draw, 80 - draw], [45, 70]
            hparams = {"lr": lr, "norm": norm, "model": "mlp"}
            study.add("erm", (0,), *checkpoints, trial=trial, draw=draw, hparams=hparams)
    study.add("dat", (0,), status="waiting")
    return make_report(stored_study(study.write()))


def points(line):
    return [(x, round(y, 6)) for x, y in line.get_xydata().tolist()]


def test_the_mean_stands_among_its_trials_and_the_two_bounds(report):
    (board,) = report.boards
    (panel,) = plots.by_domain(board, board.rows[:1], ddof=0).axes
    assert [list(line.get_xdata()) for line in panel.lines] == [[55], [50, 60], [50, 50], [75, 75]]


def test_one_trial_gets_the_bar_of_its_rows_and_a_page_explains_its_words(tmp_path):
    study = Builder(tmp_path, toy=dataset(("a", "b"), counts=(125, 125)))
    study.add("erm", (0,), [80, 70], hparams={"holdout": 0.2})
    report = make_report(stored_study(study.write()))
    (board,) = report.boards
    (bar,) = plots.by_domain(board, board.rows, ddof=1).axes[0].collections[0].get_segments()
    assert bar[:, 0] == pytest.approx([76, 84], abs=0.1)  # √(80 · 20 / 100 rows) is 4
    meanings = {line.label: line.entries[0].text for line in key_table(report).lines}
    assert meanings["erm"].startswith("Ordinary training") and "Higher" in meanings["accuracy"]


def test_curves_are_those_of_the_chosen_runs(report):
    (board,) = report.boards
    (panel,) = plots.curves(board, board.rows[:1]).axes
    training, test, _, later_test = panel.lines
    assert {0, 200} <= set(panel.get_xticks())
    assert points(training) == [(0, 60), (100, 80), (200, 70)]
    assert (points(test), test.get_markevery()) == ([(0, 40), (100, 50), (200, 45)], [1])
    assert points(later_test)[1] == (100, 60)


def test_each_searched_setting_has_a_panel(report):
    (board,) = report.boards
    lr, norm = plots.against_settings(report.study, board, board.rows[0]).axes
    assert (lr.get_xlabel(), lr.get_xscale(), norm.get_xlabel()) == ("lr", "log", "norm")
    runs, chosen = lr.lines
    assert points(runs) == [(1e-4, 50), (1e-2, 51), (1e-4, 60), (1e-2, 61)]
    assert points(chosen) == [(1e-4, 50), (1e-4, 60)]


@pytest.mark.filterwarnings("error::UserWarning")
def test_writes_png_files(datjax, report, tmp_path):
    datjax("report", report.study.folder, "--figures", tmp_path)
    names = sorted(file.name for file in tmp_path.iterdir())
    assert names == ["toy_curves.png", "toy_domains.png", "toy_draws.png", "toy_settings_erm.png"]
    for name in names:
        with Image.open(tmp_path / name) as image:
            assert (image.format, image.convert("L").getextrema()) == ("PNG", (0, 255))


def test_writes_pdf_files_that_repeat_and_have_no_type_3_font(datjax, report, tmp_path):
    flags = "--figure-format", "pdf", "--out", tmp_path / "page.html"
    datjax("report", report.study.folder, "--figures", tmp_path / "a", *flags)
    Study(report.study.folder).report(figures=tmp_path / "b", figure_format="pdf")
    first, second = ({f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in "ab")
    assert first == second and len(first) == 4
    assert first["toy_draws.pdf"].startswith(b"%PDF") and b"Type3" not in first["toy_draws.pdf"]
    assert "base64,iVBORw0KGgo" in (tmp_path / "page.html").read_text()  # a page still gets PNGs


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Nineteen methods on four domains. Method m scores 90 + m / 10 + the domain's index."""
    study = Builder(tmp_path_factory.mktemp("crowded"), toy=dataset(tuple("abcd")))
    for method, env in itertools.product(range(19), range(4)):
        score = 90 + method / 10 + env
        study.add(f"m{method}", (env,), [12] * 4, [score - 1] * 4, [score] * 4, majority=10)
    return Study(study.write())


def test_close_scores_fill_their_axis_and_a_distant_majority_is_written(crowded):
    figure = crowded.plot("domains")
    low, high = figure.axes[0].get_xlim()
    assert 89 < low < 90 and 91.8 < high < 93
    assert figure.axes[0].get_xlabel() == "majority 10.0"
    assert figure.get_figwidth() <= 7 and figure.get_figheight() <= 9


def test_many_curves_become_one_mean_curve_for_each_method(crowded):
    figure = crowded.plot("curves")
    assert [panel.get_title() for panel in figure.axes] == [f"m{method}" for method in range(19)]
    assert points(figure.axes[0].lines[-1]) == [(0, 12), (100, 90.5), (200, 91.5)]
    assert figure.axes[0].get_ylim()[0] > 85
    assert figure.get_figwidth() <= 7 and figure.get_figheight() <= 9


@pytest.mark.parametrize("draws", range(1, 6))
def test_the_expected_score_is_the_mean_over_every_set_of_draws(draws):
    ranked = [31, 7, 55, 20, 42]
    winners = [ranked[max(chosen)] for chosen in itertools.combinations(range(5), draws)]
    assert expected_score(ranked, draws) == pytest.approx(statistics.fmean(winners))


@pytest.mark.parametrize(
    ("rule", "expected"), [("training-domain", [40, 30, 30]), ("oracle", [40, 50, 60])]
)
def test_the_score_against_draws_follows_the_rule(tmp_path, rule, expected):
    """Validation prefers draw 2, then 1. Its pairs yield 30, 30 and 30; the oracle's 60, 60, 30."""
    study = Builder(tmp_path)
    for draw, (validation, test) in enumerate([(70, 60), (80, 30), (90, 30)]):
        study.add("erm", (2,), [validation, validation, test], draw=draw)
    (line,) = Study(study.write()).plot("draws", select=rule).axes[0].lines
    assert points(line) == list(enumerate(expected, start=1))


def test_the_survivors_of_halving_give_no_figure_of_draws(tmp_path):
    study = Builder(tmp_path)
    for draw, status in enumerate(["done", "done", "pruned"]):
        study.add("erm", (2,), [70, 70, 50 + draw], draw=draw, status=status)
    with pytest.raises(UserError, match="no halving"):
        Study(study.write()).plot("draws")
