import csv
import html.parser
import io
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from datjax.reporting.document import Table
from datjax.reporting.markup import as_latex
from tests.reporting.studies import Builder, dataset, read_json, words

DOMAINS = ("=1+1", "a/b|c", "Zürich_5%", "-90%")
LABELS = ("[red]x[/]", "*<i>'q'\"", "_$\\&#{~^--ε_")
DATA, CLASS = "@<script>", "<b>&"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    data = dataset(DOMAINS, classes=(CLASS, "other"), counts=(1000, 20, 30, 40), shift="diversity")
    study = Builder(tmp_path_factory.mktemp("study"), **{DATA: data, "plain": dataset()})
    for label in LABELS:
        study.fill(label, [[60, 30, 90, 10], [64, 30, 80, 20]])
    study.add(LABELS[0], (0,), draw=1, status="failed")
    study.add(LABELS[0], (0,), dataset="plain", status="waiting")
    return study.write()


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_names_stay_text_in_the_terminal(datjax, study):
    printed = words(datjax("report", study).out)
    assert all(name in printed for name in (*DOMAINS, *LABELS, DATA, "it [b]failed"))


def test_control_characters_do_not_reach_the_terminal(datjax, tmp_path):
    Builder(tmp_path).fill("a\x1b[2J\nb", [[60, 30, 90]]).write()
    assert r"a\x1b[2J\nb" in datjax("report", tmp_path).out


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_narrow_terminal_loses_nothing(datjax, tmp_path, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    domains = (*(f"hospital{index}" for index in range(8)), "Z" * 90)
    scores = [[10 + index for index in range(9)], [12 + index for index in range(9)]]
    Builder(tmp_path, toy=dataset(domains)).fill("erm", scores).fill("Q" * 50, scores).write()
    printed = datjax("report", tmp_path).out
    assert max(map(len, printed.splitlines())) <= width
    assert all(name in printed for name in domains[:8])
    assert printed.count("Z") == 90
    # Both methods are named as often, but for the one heading "against erm".
    assert printed.count("Q") == 50 * (len(re.findall(r"\berm\b", printed)) - 1)
    means = sorted(re.findall(r"(\d+\.0) ?± ?0\.7", printed))
    assert means == sorted([f"{mean}.0" for mean in (*range(11, 20), 15)] * 2)


def test_csv_has_the_cells_and_no_formula(datjax, study):
    arguments = study, "--baseline", LABELS[0], "--against", "paper"
    rows = list(csv.DictReader(io.StringIO(datjax("report", *arguments, "--format", "csv").out)))
    cells = read_json(datjax, *arguments)["cells"]
    assert [row["mean"] for row in rows] == [str(cell["mean"] or "") for cell in cells]
    assert [row["test_domain"] for row in rows[:4]] == ["'=1+1", *DOMAINS[1:]]
    assert [row["algorithm"] for row in rows[:15:5]] == list(LABELS)
    assert rows[0]["dataset"] == f"'{DATA}"
    assert rows[4]["warnings"].startswith("'=1+1: Unfinished")
    assert (rows[0]["difference"], rows[5]["difference"]) == ("", "0.0")


def test_names_stay_text_in_markdown(datjax, study):
    source = datjax("report", study, "--format", "markdown").out
    page = Page(MarkdownIt().enable(["table", "strikethrough"]).render(source))
    assert {*DOMAINS, *LABELS, DATA, "62.0 ± 1.4"} <= set(page.texts)
    assert not page.tags & {"i", "script", "a", "code", "s"}


def test_the_page_is_self_contained_and_names_stay_text(datjax, study, tmp_path):
    assert datjax("report", study, "--out", tmp_path / "new" / "page.HTML").out == ""
    page = Page((tmp_path / "new" / "page.HTML").read_text(encoding="utf-8"))
    assert {*DOMAINS, *LABELS, DATA, f"Classes: {CLASS}, other.", "1,000"} <= set(page.texts)
    assert not page.tags & {"b", "i", "script"}
    assert "img" in page.tags
    assert all(link.startswith("data:") for link in page.links)


def test_each_latex_table_has_a_label_of_its_own(datjax, tmp_path):
    study = Builder(tmp_path, **{"my_data": dataset(), "My data": dataset()})
    study.fill("erm", [[60, 30, 90]]).fill("erm", [[60, 30, 90]], dataset="My data").write()

    def labels(*flags):
        source = datjax("report", tmp_path, "--format", "latex", *flags).out
        every = re.findall(r"\\label\{(.*)\}", source)
        assert len(set(every)) == len(every)
        return [label for label in every if "domain" not in label]

    assert labels()[:3] == ["tab:my-data", "tab:my-data:2", "tab:all-data-sets"]
    assert labels("--label", "t:a_b")[:3] == ["t:a_b", "t:a_b-my-data", "t:a_b-all-data-sets"]


def test_signs_and_greek_in_a_name_become_commands_of_latex():
    source = as_latex([Table("age ≥65, CO₂ ≠ 5 μg/m³", "", [], [])])
    assert r"age $\geq$65, CO$_2$ $\neq$ 5 $\mu$g/m$^3$" in source
    assert source.isascii()


def test_names_stay_text_in_latex(datjax, study):
    source = datjax("report", study, "--format", "latex").out
    assert r"algorithm & =1+1 & a/b$|$c & Zürich\_5\% & -90\% & average & worst \\" in source
    assert r"{[}red{]}x{[}/{]} & 62.0 $\pm$ 1.4" in source
    assert r"\_\$\textbackslash{}\&\#\{\textasciitilde{}\textasciicircum{}-{}-" in source


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles(datjax, study, tmp_path, packages):
    flags = "--baseline", LABELS[0], "--select", "training-domain,oracle"
    datjax("report", study, *flags, "--out", tmp_path / "tables.tex")
    body = rf"\usepackage{{{packages}}}\begin{{document}}\input{{tables}}\end{{document}}"
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}" + body)
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")


@pytest.mark.parametrize(
    ("name", "format"),
    [("r.txt", "table"), ("r.json", "json"), ("r.csv", "csv"), ("r.md", "markdown")],
)
def test_a_files_suffix_picks_the_format(datjax, study, tmp_path, name, format):
    datjax("report", study, "--out", tmp_path / name)
    printed = datjax("report", study, "--format", format).out
    assert (tmp_path / name).read_text(encoding="utf-8") == printed
