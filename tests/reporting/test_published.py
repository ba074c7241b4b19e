import statistics
import tomllib
from importlib import resources

import pytest

from datjax.algorithms import ALGORITHMS
from datjax.support.settings import LogUniform, Range
from tests.reporting.studies import Builder, dataset, make_method, read_cells, words
from tests.sources import open_source

PAPER = tomllib.loads((resources.files("datjax.reporting") / "published.toml").read_text("utf-8"))

# The column "Avg" of Table 1, which the package does not store.
AVERAGES = (
    "63.5 62.5 62.6 65.2 61.9 63.7 61.9 62.9 62.0 52.6 62.9 61.5 61.2 63.3 62.6 58.2 61.8 66.4"
)


def means(row):
    return [float(text.partition("±")[0]) for text in row.split()]


def benchmarks(folder, **rules):
    datasets = {
        name: dataset(open_source(name).domains, benchmark=True, rule=rule.replace("_", "-"))
        for name, rule in rules.items()
    }
    return Builder(folder, **datasets)


def dat(eps, alpha, norm="l2"):
    space = {"eps": Range(1.0, LogUniform(*eps)), "alpha": Range(0.1, LogUniform(*alpha))}
    return make_method(algorithm="dat", space=space | {"norm": Range(norm)})


def figures(cell):
    return [(one["source"], one["mean"], one["stderr"]) for one in cell["paper"]]


def test_the_figures_add_up_to_the_averages_that_the_paper_prints():
    for table in PAPER["tables"]:
        rows = [means(row) for row in table["rows"].values() if "?" not in row]
        if table["name"] == "Table 1":
            assert [*map(statistics.fmean, rows)] == pytest.approx(means(AVERAGES), abs=0.051)
        for *domains, average in rows if "dataset" in table else ():
            assert statistics.fmean(domains) == pytest.approx(average, abs=0.101)


def test_the_names_are_those_of_the_command_line():
    for name, protocol in PAPER["protocols"].items():
        source = open_source(name)
        assert tuple(protocol["domains"]) == (source.test_domains or source.domains)
    assert {name for table in PAPER["tables"] for name in table["rows"]} <= set(ALGORITHMS)


def test_the_rule_picks_the_table(datjax, tmp_path):
    study = benchmarks(tmp_path, cmnist="oracle")
    study.fill("erm", [[70] * 3]).fill("irm", [[70] * 3]).fill("fish", [[70] * 3]).write()
    oracle = read_cells(datjax, tmp_path, "--against", "paper")
    assert figures(oracle["erm", "-90%"]) == [("Table 7b", 30.0, 0.3)]
    assert figures(oracle["erm", "average"]) == [("Table 7b", 58.5, 0.3)]
    assert figures(oracle["fish", "average"]) == figures(oracle["irm", "-90%"]) == []

    other = read_cells(datjax, tmp_path, "--against", "paper", "--select", "training-domain")
    assert figures(other["erm", "-90%"]) == [("Table 7a", 10.0, 0.0)]
    (irm,) = other["irm", "average"]["paper"]
    assert irm["mean"] == 70.2
    assert "rule training-domain (paper: oracle)" in irm["protocol_differences"]


def test_shows_both_of_the_papers_figures_for_erm(datjax, tmp_path):
    benchmarks(tmp_path, pacs="training_domain").fill("erm", [[70] * 4]).write()
    printed = words(datjax("report", tmp_path, "--against", "paper").out)
    assert "Table 8a 80.5 ± 0.8 74.2 ± 0.5 94.7 ± 0.5 72.9 ± 2.1 80.6 ± 0.6" in printed
    assert "Table 1 81.5 ± 0.0" in printed


def test_an_average_over_some_domains_has_no_published_twin(datjax, tmp_path):
    study = benchmarks(tmp_path, pacs="training_domain")
    study.add("dat", (2,), [70] * 4)
    study.add("dat", (3,), [70] * 4)
    cells = read_cells(datjax, study.write(), "--against", "paper")
    assert cells["dat", "average"]["paper"] == []
    assert figures(cells["dat", "sketch"]) == [("Table 8a", 77.6, 0.5)]
    assert "82.0" not in datjax("report", tmp_path, "--against", "paper").out


def test_one_data_set_may_hold_out_one_domain_and_another_each(datjax, tmp_path):
    study = benchmarks(tmp_path, cmnist="oracle", pacs="training_domain")
    study.add("dat", (2,), [70, 70, 40])
    study.fill("dat", [[60, 70, 80, 70]], dataset="pacs").write()
    printed = words(datjax("report", tmp_path, "--against", "paper").out)
    assert "dat 40.0 Table 7b 47.5 ± 2.6" in printed
    assert "Table 8a 80.0 ± 0.3 77.6 ± 0.8 92.6 ± 0.9 77.6 ± 0.5 82.0 ± 0.1" in printed
    assert "algorithm cmnist (-90% only) pacs average" in printed
    assert "dat 40.0 70.0 55.0 paper 47.5 ± 2.6 82.0 ± 0.1 · Rules" in printed
    assert "68.4" not in printed  # the paper's average over the three domains of cmnist


def test_a_single_source_tested_on_fewer_domains_has_no_published_twin(datjax, tmp_path):
    study = benchmarks(tmp_path, pacs="training_domain")
    study.add("erm", (3,), [70] * 4, idle=(1, 2), kind="single-source")
    printed = words(datjax("report", study.write(), "--against", "paper").out)
    assert "Table 12" not in printed
    assert "tested from art_painting on sketch (paper: cartoon, photo, sketch)" in printed


def test_two_rules_stand_side_by_side_each_above_its_own_table(datjax, tmp_path):
    benchmarks(tmp_path, cmnist="oracle").fill("dat", [[70] * 3]).write()
    flags = "--select", "training-domain,oracle", "--against", "paper", "--format", "markdown"
    assert (
        "| *Table 7a / 7b* | 72.4 ± 0.2 | 73.7 ± 0.1 | 10.2 ± 0.2 | 52.1 ± 0.1 "
        "| 78.5 ± 4.8 | 79.3 ± 0.2 | 47.5 ± 2.6 | 68.4 ± 2.0 |"
    ) in words(datjax("report", tmp_path, *flags).out)


def test_a_variant_is_matched_by_its_ranges(datjax, tmp_path):
    study = benchmarks(tmp_path, nico="ood_validation")
    for label, norm in {"round": "l2", "square": "linf"}.items():
        study.add(label, (3,), [70] * 4, val_envs=(2,), method=dat((-1, 0), (-3, -2), norm))
    cells = read_cells(datjax, study.write(), "--against", "paper")
    assert figures(cells["round", "test"]) == [("Table 2", 71.2, 0.4)]
    assert figures(cells["square", "test"]) == [("Table 3", 72.5, 1.6)]


def test_single_sources_have_their_own_tables(datjax, tmp_path):
    study = benchmarks(tmp_path, cmnist="oracle", terra="training_domain")
    for name, count in {"cmnist": 3, "terra": 4}.items():
        for source in range(count):
            others = tuple(env for env in range(count) if env != source)
            study.add("dat", others, [70] * count, dataset=name, kind="single-source")
    printed = words(datjax("report", study.write(), "--against", "paper").out)
    assert "Table 12 54.0 61.2 22.7 46.0" in printed
    assert "Table 12 21.4 26.1 28.1" in printed
    assert "paper 46.0 28.1" in printed


def test_a_users_folder_named_like_a_benchmark_has_no_figures(datjax, tmp_path):
    Builder(tmp_path, pacs=dataset()).fill("erm", [[70] * 3]).write()
    assert "no figure" in datjax("report", tmp_path, "--against", "paper").out
