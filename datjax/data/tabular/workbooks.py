"""One sheet of an Excel or OpenDocument workbook, as rows of typed cells."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import python_calamine as calamine

from datjax.errors import UserError, choose

_ERROR_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^<>]* t="e"[^<>]*>(?:(?!</c>).)*?<v>([^<]*)</v>')
_DAMAGE = (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, LookupError, RuntimeError)


class Grid(NamedTuple):
    name: str
    names: list[str]  # of all the sheets
    rows: list[list[Any]]  # from the cell A1


def read_grid(path: Path, sheet: str | None) -> Grid:
    """`sheet` is a name, or a number from 1."""
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            numbered = {str(i): name for i, name in enumerate(names, 1) if sheet not in names}
            name = numbered.get(str(sheet or 1)) or choose(str(sheet), names, "sheet")
            rows: list[list[Any]] = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        if path.suffix.lower() in (".xlsx", ".xlsm") and zipfile.is_zipfile(path):
            for row, column, error in _errors(path, names.index(name)):
                rows[row][column] = error
    except (calamine.CalamineError, *_DAMAGE) as error:
        raise UserError(
            f"Cannot read {path} as a workbook: {error}. Save it again, as xlsx or CSV."
        ) from error
    return Grid(name, names, rows)


def _errors(path: Path, sheet: int) -> Iterator[tuple[int, int, str]]:
    """Cells such as #DIV/0!, which calamine gives as empty, so that they would pass for missing."""
    with zipfile.ZipFile(path) as archive:
        entry = ElementTree.fromstring(archive.read("xl/workbook.xml")).findall(".//{*}sheet")[
            sheet
        ]
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.attrib["Id"]: link.attrib["Target"] for link in links}
        [target] = [targets[value] for name, value in entry.items() if name.endswith("}id")]
        cells = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    for letters, row, error in _ERROR_CELL.findall(cells):
        column = sum((letter - ord("A") + 1) * 26**i for i, letter in enumerate(letters[::-1]))
        yield int(row) - 1, column - 1, error.decode(errors="replace")
