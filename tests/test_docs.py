"""The manual's commands and snippets run, a page at a time, unless marked with what they need.

Output that a page shows below `<!-- prints, within 2 -->` must be printed, with figures that near.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.studies import statuses

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- needs: .+ -->\n)?```(bash|python)\n((?s:.*?))^```$", re.MULTILINE)
SHOWN = re.compile(r"^<!-- prints, within (\S+) -->\n```text\n((?s:.*?))^```$", re.MULTILINE)
# As a command does, so that the pages share their compiled programs.
SHARING = "import datjax.training.compile_cache as _cache; _cache.keep_compilations(None)"
FIGURE = re.compile(r"\d+\.\d+(?:e[-+]\d+)?")


def is_printed(line, output, tolerance):
    def words(text):
        return FIGURE.sub("#", text).replace("─", "").split()

    def figures(text):
        return list(map(float, FIGURE.findall(text)))

    alike = (other for other in output.splitlines() if words(other) == words(line))
    return any(figures(other) == pytest.approx(figures(line), abs=tolerance) for other in alike)


def test_shown_output_must_have_the_printed_words_and_figures():
    output = "name  a  b\nerm  75.0  9.1e-01\n"
    shown = ["erm 76.5 1.0", "erm 77.5 1.0", "dat 75.0 1.0", "erm 75.0", "name a b"]
    assert [is_printed(line, output, 2) for line in shown] == [True, False, False, False, True]


def blocks(page):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for needs, language, code in found if not needs]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_blocks_do_what_the_page_says(page, tmp_path):
    """A page's Python blocks share one process, so that each can go on from the one before."""
    for folder in ("examples", "experiments", "results"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    script = ["import subprocess"]
    if "python" in dict(blocks(page)):
        script.append(SHARING)
    for language, code in blocks(page):
        in_shell = f"subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)"
        script.append(in_shell if language == "bash" else code)
    (tmp_path / "page.py").write_text("\n".join(script), encoding="utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ran = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert not re.search(r"Traceback|(Deprecation|Future|Runtime)Warning", ran.stderr), ran.stderr
    for study in tmp_path.glob("**/study.json"):
        assert set(statuses(study.parent).values()) <= {"done", "pruned"}, study
    for tolerance, shown in SHOWN.findall(page.read_text(encoding="utf-8")):
        for line in shown.splitlines():
            assert is_printed(line, ran.stdout, float(tolerance)), f"{line}\n\n{ran.stdout}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
