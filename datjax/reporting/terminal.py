"""Tables for a terminal. A wide one is set tighter, then continues below: nothing is cut short."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import rich.table
from rich import box
from rich.console import Console, RenderableType
from rich.text import Text

from datjax.reporting.document import FLAG, Entry, Line, Table, printable

RULED = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")
GAP = 2


class Spacing(NamedTuple):
    """How tightly a table is set."""

    plus_minus: str
    break_headings: bool


SPACINGS = (Spacing(" ± ", False), Spacing("±", False), Spacing("±", True))  # the roomiest first


class TextColumn(NamedTuple):
    """One column, ready to print."""

    heading: Text
    cells: list[Text]
    width: int
    group: str = ""  # the heading that it shares with its neighbours


def as_text(tables: Iterable[Table], styled: bool) -> str:
    """Return the tables, as wide as the terminal. `styled` adds standard output's colours."""
    console = Console(file=None if styled else io.StringIO(), force_jupyter=False)
    with console.capture() as captured:
        for index, table in enumerate(tables):
            if index:
                console.print()
            for part in _parts(table, console.width):
                _print(part, console)
    return captured.get()


def _print(part: RenderableType, console: Console) -> None:
    """Print `part` without the spaces that Rich leaves at the ends of lines."""
    for segments in console.render_lines(part, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def _parts(table: Table, width: int) -> Iterator[RenderableType]:
    """Yield a table's title, its columns in as few pages as possible, and its remarks."""
    title, caption = _text(table.title, "bold"), _text(table.caption, "dim")
    yield Text("  " if title.cell_len + 2 + caption.cell_len <= width else "\n").join(
        [title, caption]
    )
    if table.lines:
        for columns in min((_pages(table, spacing, width) for spacing in SPACINGS), key=len):
            yield ""
            yield from _group_headings(columns)
            yield _grid(columns)
    if table.warnings or table.notes:
        remarks = rich.table.Table.grid(padding=(0, 1))
        remarks.add_column()
        remarks.add_column(overflow="fold")
        for warning in table.warnings:
            remarks.add_row(_text(FLAG, "bold yellow"), _text(warning))
        for note in table.notes:
            remarks.add_row(_text("·", "dim"), _text(note, "dim"))
        yield from ("", remarks)


def _pages(table: Table, spacing: Spacing, width: int) -> list[list[TextColumn]]:
    """Return the columns in sets that fit, each after the labels. A group stays whole if it can."""
    names = [
        _text(f"  {line.label}" if line.indented else line.label, _shade(line))
        for line in table.lines
    ]
    labels = _column(table.header[:1], names, width // 2, "left")
    room = width - labels.width - GAP
    columns = [_entries(table, index, spacing, room) for index in range(len(table.header) - 1)]
    pages = [[labels]]
    for group, neighbours in itertools.groupby(columns, key=lambda column: column.group):
        members = list(neighbours)
        if (lacking := min(_text(group).cell_len, room) - _width(members)) > 0:
            members[0] = _widened(members[0], lacking)
        for part in [members] if group and _width(members) <= room else [[m] for m in members]:
            if _width([*pages[-1], *part]) > width:
                pages.append([labels])
            pages[-1] += part
    return pages


def _entries(table: Table, index: int, spacing: Spacing, limit: int) -> TextColumn:
    cells = _aligned([line.entries[index] for line in table.lines], spacing.plus_minus)
    for cell, line in zip(cells, table.lines, strict=True):
        cell.stylize(_shade(line))
    headings = [table.header[index + 1]]
    if spacing.break_headings and len(headings[0]) > cells[0].cell_len:
        headings = re.split(r"(?<=[ _/-])(?=[\w(])", headings[0], maxsplit=1)
    column = _column(headings, cells, limit, "right")
    return column._replace(group=table.groups[index] if table.groups else "")


def _shade(line: Line) -> str:
    return "dim" if line.aside else ""


def _width(columns: Sequence[TextColumn]) -> int:
    return sum(column.width + GAP for column in columns) - GAP


def _widened(column: TextColumn, by: int) -> TextColumn:
    heading = Text("\n").join(Text(" " * by) + line for line in column.heading.split())
    cells = [Text(" " * by) + cell for cell in column.cells]
    return TextColumn(heading, cells, column.width + by, column.group)


def _group_headings(columns: Sequence[TextColumn]) -> Iterator[Text]:
    """Yield a line with each group's name above its columns, if there are any groups."""
    headings = []
    for group, neighbours in itertools.groupby(columns, key=lambda column: column.group):
        heading, width = _text(group, "bold"), _width(list(neighbours))
        if heading.cell_len < width:
            heading.align("center", width)
        headings.append(heading)
    if any(column.group for column in columns):
        yield Text(" " * GAP).join(headings)


def _column(
    headings: Sequence[str], cells: list[Text], limit: int, side: Literal["left", "right"]
) -> TextColumn:
    """Return a column in which whatever is longer than `limit` folds onto further lines."""
    lines = [_text(heading, "bold") for heading in headings]
    width = min(max(text.cell_len for text in (*lines, *cells)), limit)
    for text in (*lines, *cells):
        if text.cell_len < width:  # Rich's own justification would undo `_aligned`
            text.align(side, width)
    return TextColumn(Text("\n").join(lines), cells, width)


def _aligned(entries: Sequence[Entry], plus_minus: str) -> list[Text]:
    """Pad the entries, so that their decimal points stand under one another."""
    tails = [
        Text.assemble(
            plus_minus + entry.spread if entry.spread else "",
            (FLAG if entry.flagged else "", "bold yellow"),
        )
        for entry in entries
    ]
    longest = max(map(len, tails))
    return [
        _text(entry.value, "bold" if entry.best else "") + tail + " " * (longest - len(tail))
        for entry, tail in zip(entries, tails, strict=True)
    ]


def _grid(columns: Sequence[TextColumn]) -> rich.table.Table:
    grid = rich.table.Table(box=RULED, show_edge=False, padding=(0, 0, 0, GAP - 1), pad_edge=False)
    for column in columns:
        grid.add_column(column.heading, width=column.width, overflow="fold")
    for cells in zip(*(column.cells for column in columns), strict=True):
        grid.add_row(*cells)
    return grid


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))
