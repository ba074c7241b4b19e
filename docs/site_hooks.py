"""Lays the site out as the repository is, so that a link between files works in both.

It adds a page for each module that has an `__all__`, and one for each file that a page links to.
"""

import json
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
LINK_TO_FILE = re.compile(r"(?<=\]\()(?![a-z]+:)(?![^)]*\.md[)#])[^)#\s]+(?=\))")
IMAGES = (".png", ".svg", ".jpg")


def public_modules() -> list[str]:
    return sorted(
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in ROOT.glob("datjax/**/*.py")
        if re.search(r"^__all__", path.read_text(encoding="utf-8"), re.MULTILINE)
    )


def listing(name: str) -> str:
    """A file as a page, since a browser would download it."""
    path = ROOT / name
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return f"# {name}\n\n````{path.suffix[1:]}\n{text}````"
    forms = {"markdown": "{}", "code": "```python\n{}\n```"}
    cells = json.loads(text)["cells"]
    return "\n\n".join(forms[cell["cell_type"]].format("".join(cell["source"])) for cell in cells)


def on_config(config: MkDocsConfig) -> None:
    config.nav[-1]["Reference"] += [{name: f"api/{name}.md"} for name in public_modules()]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def stored(name: str) -> File:
        return File(name, str(ROOT), config.site_dir, config.use_directory_urls)

    def linked(name: str) -> File:
        if name.endswith(IMAGES):
            return stored(name)
        unlisted = InclusionLevel.NOT_IN_NAV
        return File.generated(config, f"{name}.md", content=listing(name), inclusion=unlisted)

    paths = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    pages = [stored(path.relative_to(ROOT).as_posix()) for path in paths]
    targets = {
        posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), target))
        for page in pages
        for target in LINK_TO_FILE.findall(page.content_string)
    }
    others = [linked(name) for name in sorted(targets) if (ROOT / name).is_file()]
    api = [File.generated(config, f"api/{m}.md", content=f"::: {m}") for m in public_modules()]
    theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*theme, *pages, *others, *api])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def to_listing(link: re.Match[str]) -> str:
        name = posixpath.join(posixpath.dirname(page.file.src_uri), f"{link[0]}.md")
        return f"{link[0]}.md" if files.get_file_from_path(posixpath.normpath(name)) else link[0]

    for module in public_modules():  # in the reference's table
        markdown = markdown.replace(f"\n| `{module}` |", f"\n| [`{module}`][{module}] |")
    return LINK_TO_FILE.sub(to_listing, markdown)
