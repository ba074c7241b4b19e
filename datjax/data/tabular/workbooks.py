"""One sheet of an Excel or OpenDocument workbook, as rows of typed cells."""

import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import python_calamine as calamine

from datjax.data.memory_limit import require_room
from datjax.data.tabular.cells import text
from datjax.data.tabular.workbook_errors import Markings, Merged, read_markings, xls_errors
from datjax.errors import UserError
from datjax.support.former_rules import Former, FormerRules
from datjax.support.messages import abbreviate_list, counted
from datjax.support.names import choose

CELL = 32  # bytes that calamine takes for each, empty or not, up to the last one
_DAMAGE = (zipfile.BadZipFile, zlib.error, ElementTree.ParseError, LookupError, RuntimeError)


class Grid(NamedTuple):
    """One sheet's cells, before its header has been found."""

    name: str
    names: list[str]  # of all the sheets
    rows: list[list[Any]]  # from the cell A1
    merged: list[Merged]
    notes: tuple[str, ...]


def read_grid(path: Path, sheet: str | None, former_rules: FormerRules) -> Grid:
    """Read a sheet by its name or its number from 1, or else the first that is not hidden."""
    is_plain = Former.PLAIN_WORKBOOKS in former_rules
    try:
        with path.open("rb") as file:
            _check_unpacked_size(path)
            with calamine.CalamineWorkbook.from_filelike(file) as book:
                names, name = book.sheet_names, _sheet_name(book, sheet, is_plain)
                marked = read_markings(path, names.index(name))
                if Former.GUESSED_CELLS not in former_rules:
                    marked.errors |= xls_errors(path, names.index(name))
                _check_extent(path, marked)
                worksheet = book.get_sheet_by_name(name)
                rows: list[list[Any]] = worksheet.to_python(skip_empty_area=False)
                merged = worksheet.merged_cell_ranges or marked.merged
        if not is_plain or path.suffix.lower() in (".xlsx", ".xlsm"):
            for (row, column), error in marked.errors.items():
                if row < len(rows) and column < len(rows[row]):
                    rows[row][column] = error
    except UserError:
        raise
    except (calamine.CalamineError, ValueError, EOFError, struct.error, *_DAMAGE) as error:
        raise UserError(
            f"Cannot read {path} as a workbook: {error}. Save it again, as xlsx or CSV."
        ) from error
    note = (
        f"{path} has no result of {counted(len(marked.uncomputed), 'formula')} "
        f"({abbreviate_list(marked.uncomputed)}), so those cells are empty. Open and save it in a "
        "spreadsheet."
    )
    return Grid(name, names, rows, [] if is_plain else merged, (note,) if marked.uncomputed else ())


def _sheet_name(book: calamine.CalamineWorkbook, sheet: str | None, is_plain: bool) -> str:
    """Return the name of the sheet that was asked for, or else of the default one."""
    names = book.sheet_names
    if sheet:
        numbered = {str(i): name for i, name in enumerate(names, 1) if sheet not in names}
        return numbered.get(str(sheet)) or choose(str(sheet), names, "sheet")
    visible = calamine.SheetVisibleEnum.Visible
    shown = [entry.name for entry in book.sheets_metadata if entry.visible == visible]
    return shown[0] if shown and not is_plain else names[0]


def spread_merged(grid: Grid, header: int, left: int) -> None:
    """Give each cell of a merged range its value, below the row whose number is `header`.

    Text that runs across the table from its `left` column is a caption, such as "Total".
    """
    for (top, first), (bottom, last) in grid.merged:
        if top < header <= bottom < len(grid.rows) and any(map(text, grid.rows[bottom])):
            raise UserError(
                f"The header of sheet {grid.name!r} takes rows {header} to {bottom + 1}. Unmerge "
                "its cells, and put all the columns' names in one row."
            )
        if not header <= top < len(grid.rows) or first >= len(grid.rows[top]):
            continue
        value = grid.rows[top][first]
        if text(value) and not (first <= left and last > first and isinstance(value, str)):
            for row in grid.rows[top : bottom + 1]:
                row[first : last + 1] = [value] * len(row[first : last + 1])


def _check_unpacked_size(path: Path) -> None:
    """Refuse a workbook that is too large to unpack. Out of memory, calamine ends the process."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            require_room(max((member.file_size for member in archive.infolist()), default=0), path)


def _check_extent(path: Path, marked: Markings) -> None:
    """Refuse a sheet whose cells, the empty ones too, cannot fit in memory."""
    rows, columns = marked.extent
    remedy = f"It spans {rows:,} rows and {columns:,} columns. Clear any cell far from the table."
    require_room(CELL * rows * columns, path, remedy)
