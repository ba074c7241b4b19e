"""Tables as Markdown, LaTeX and HTML, in each of which a user's names stay text."""

import base64
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jinja2

from datjax import __version__
from datjax.reporting.document import FLAG, Entry, Table, printable

GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
# Each is right in LaTeX's default font encoding as well as in T1.
LATEX = {
    **{char: rf"\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # after \\, these would be its arguments
    **{char: f"${char}$" for char in "<>|"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "·": r"$\cdot$",
    "×": r"$\times$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "∞": r"$\infty$",
    "ℓ": r"$\ell$",
    "−": "$-$",
    "≠": r"$\neq$",
    "≈": r"$\approx$",
    **dict.fromkeys("≦⩽", r"$\leq$"),
    **dict.fromkeys("≧⩾", r"$\geq$"),
    **{char: rf"$\{name}$" for char, name in zip(GREEK, GREEK_NAMES.split(), strict=True)},
    **{char: f"$^{plain}$" for char, plain in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-", strict=True)},
    **{char: f"$_{digit}$" for digit, char in enumerate("₀₁₂₃₄₅₆₇₈₉")},
}


def as_markdown(tables: Sequence[Table]) -> str:
    return _render("report.md.jinja", _markdown, tables=tables)


def as_latex(tables: Sequence[Table], label: str | None = None) -> str:
    """Return a labelled float for each table. The first gets `label`, and the others extend it."""
    return _render("report.tex.jinja", _latex, tables=tables, labels=_labels(tables, label))


class _Verbatim(str):
    """Text that is known to be safe, and that a template prints unescaped."""


def _labels(tables: Sequence[Table], label: str | None) -> list[_Verbatim]:
    """Return a distinct LaTeX label for each table."""
    words = ("-".join(re.findall("[a-z0-9]+", table.title.lower())) or "table" for table in tables)
    labels = [f"{label}-{word}" if label else f"tab:{word}" for word in words]
    if label:
        labels[:1] = [label]
    uses: Counter[str] = Counter()
    distinct = []
    for text in labels:
        uses[text] += 1
        distinct.append(_Verbatim(text if uses[text] == 1 else f"{text}:{uses[text]}"))
    return distinct


def as_html(
    title: str, tables: Sequence[Table], pictures: Mapping[str, bytes], details: Iterable[Table]
) -> str:
    """Return one page that needs no other file. `pictures` are PNGs by their description."""
    encoded = {about: base64.b64encode(png).decode() for about, png in pictures.items()}
    content = {"title": title, "tables": tables, "pictures": encoded, "details": list(details)}
    return _render("report.html.jinja", lambda text: text, **content)


def as_cell(tables: Sequence[Table]) -> str:
    """Return HTML for a notebook, which keeps the notebook's own style."""
    return _render("cell.html.jinja", lambda text: text, tables=tables)


def _markdown(text: str) -> str:
    """Escape text for Markdown. An underscore between letters emphasises nothing, so it stays."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    """Escape text for LaTeX."""
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(LATEX)))  # -- would be a dash


def _render(template: str, escape: Callable[[str], str], **content: Any) -> str:
    """Fill a template, and pass whatever it prints through `escape`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("datjax.reporting"),
        autoescape=".html" in template,
        finalize=lambda value: escape(printable(value)) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    helpers = {"flag": FLAG, "spans": _spans, "widest": _widest, "version": __version__}
    return environment.get_template(template).render(helpers | content)


def _spans(table: Table) -> list[tuple[str, int, int]]:
    """Return each group's heading with its first and last column. The labels' column is 1."""
    numbered = itertools.groupby(enumerate(table.groups, start=2), key=lambda item: item[1])
    columns = [(group, [column for column, _ in items]) for group, items in numbered]
    return [(group, numbers[0], numbers[-1]) for group, numbers in columns]


def _widest(table: Table, column: int) -> Entry:
    """Return the entry with the longest spread, to which a column's others are padded."""
    return max((line.entries[column] for line in table.lines), key=lambda entry: len(entry.spread))
