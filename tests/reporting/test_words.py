"""A report's own words cannot be mistaken for a user's names, and its ± is explained."""

import csv
import io

import numpy as np

import datjax as package
from tests.reporting.studies import Builder, dataset, read_cells, words
from tests.stored.archives import VISITS

DOMAINS = ("average", "average (domain)", "worst")


def test_domains_and_methods_are_told_from_the_reports_words(datjax, tmp_path):
    study = Builder(tmp_path, toy=dataset(DOMAINS)).fill("majority", [[10, 20, 60]]).write()
    expected = {"average (domain) (domain)": 10, "average (domain)": 20, "worst": 60, "average": 30}
    assert {key[1]: cell["mean"] for key, cell in read_cells(datjax, study).items()} == expected
    lines = csv.DictReader(io.StringIO(datjax("report", study, "--format", "csv").out))
    assert {line["test_domain"]: float(line["mean"]) for line in lines} == expected
    printed = words(datjax("report", study, "--format", "markdown").out).replace("\\", "")
    assert "worst (domain) | average | worst |" in printed and "majority (method)" in printed


def test_a_scorecard_tells_a_domain_from_the_average():
    model = package.load(VISITS[1] / "images.safetensors")
    found = model.score(np.zeros((3, 8, 8, 3), np.uint8), [3, 7, 3], ["average", "b", "b"])
    assert dict(zip(found.domain, found.rows, strict=True)) == {
        "average (domain)": 1,
        "b": 2,
        "average": 3,
    }


def test_a_table_says_what_follows_its_plus_or_minus(datjax, tmp_path):
    trials = [[10, 20, 60], [20, 30, 70]]
    study = Builder(tmp_path).fill("erm", trials).fill("dat", trials).write()
    printed = words(datjax("report", study, "--baseline", "erm").out)
    assert "mean ± standard error over 2 trials" in printed
    assert "± Student's 95% interval · 2 trials" in printed
