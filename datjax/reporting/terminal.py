"""Tables for a terminal. A wide one is set tighter, then continues below: nothing is cut short."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import rich.table
from rich import box
from rich.console import Console, RenderableType
from rich.text import Text

from datjax.reporting.document import FLAG, Entry, Table, printable

RULED = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")
GAP = 2


class Layout(NamedTuple):
    plus_minus: str
    break_headings: bool


LAYOUTS = (Layout(" ± ", False), Layout("±", False), Layout("±", True))  # the roomiest first


class Column(NamedTuple):
    heading: Text
    cells: list[Text]
    width: int


def as_text(tables: Iterable[Table], styled: bool) -> str:
    """As wide as the terminal. If `styled`, with the colours that standard output can show."""
    console = Console(file=None if styled else io.StringIO(), force_jupyter=False)
    with console.capture() as captured:
        for index, table in enumerate(tables):
            if index:
                console.print()
            for part in _parts(table, console.width):
                _print(part, console)
    return captured.get()


def _print(part: RenderableType, console: Console) -> None:
    """Without the spaces that Rich leaves at the ends of lines."""
    for segments in console.render_lines(part, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line)


def _parts(table: Table, width: int) -> Iterator[RenderableType]:
    title, caption = _text(table.title, "bold"), _text(table.caption, "dim")
    yield Text("  " if title.cell_len + 2 + caption.cell_len <= width else "\n").join(
        [title, caption]
    )
    if table.lines:
        for columns in min((_pages(table, layout, width) for layout in LAYOUTS), key=len):
            yield from ("", _grid(columns))
    if table.warnings or table.notes:
        remarks = rich.table.Table.grid(padding=(0, 1))
        remarks.add_column()
        remarks.add_column(overflow="fold")
        for warning in table.warnings:
            remarks.add_row(_text(FLAG, "bold yellow"), _text(warning))
        for note in table.notes:
            remarks.add_row(_text("·", "dim"), _text(note, "dim"))
        yield from ("", remarks)


def _pages(table: Table, layout: Layout, width: int) -> list[list[Column]]:
    """The columns in groups that fit, each after the labels."""
    names = [_text("  " * line.indented + line.label, "dim" * line.aside) for line in table.lines]
    labels = _column(table.header[:1], names, width // 2, "left")
    pages = [[labels]]
    for index, heading in enumerate(table.header[1:]):
        cells = _aligned([line.entries[index] for line in table.lines], layout.plus_minus)
        for cell, line in zip(cells, table.lines, strict=True):
            cell.stylize("dim" * line.aside)
        headings = [heading]
        if layout.break_headings and len(heading) > cells[0].cell_len:
            headings = re.split(r"(?<=[ _/-])(?=\w)", heading, maxsplit=1)
        headings[:0] = filter(None, table.groups[index : index + 1])
        column = _column(headings, cells, width - labels.width - GAP, "right")
        if sum(one.width + GAP for one in pages[-1]) + column.width > width:
            pages.append([labels])
        pages[-1].append(column)
    return pages


def _column(
    headings: Sequence[str], cells: list[Text], limit: int, side: Literal["left", "right"]
) -> Column:
    """What is longer than `limit` folds onto further lines."""
    lines = [_text(heading, "bold") for heading in headings]
    width = min(max(text.cell_len for text in (*lines, *cells)), limit)
    for text in (*lines, *cells):
        if text.cell_len < width:  # Rich's own justification would undo `_aligned`
            text.align(side, width)
    return Column(Text("\n").join(lines), cells, width)


def _aligned(entries: Sequence[Entry], plus_minus: str) -> list[Text]:
    """Padded, so that the decimal points stand under one another."""
    tails = [
        Text.assemble(
            plus_minus + entry.spread if entry.spread else "", (FLAG * entry.flagged, "bold yellow")
        )
        for entry in entries
    ]
    longest = max(map(len, tails))
    return [
        _text(entry.value, "bold" if entry.best else "") + tail + " " * (longest - len(tail))
        for entry, tail in zip(entries, tails, strict=True)
    ]


def _grid(columns: Sequence[Column]) -> rich.table.Table:
    grid = rich.table.Table(box=RULED, show_edge=False, padding=(0, 0, 0, GAP - 1), pad_edge=False)
    for column in columns:
        grid.add_column(column.heading, width=column.width, overflow="fold")
    for cells in zip(*(column.cells for column in columns), strict=True):
        grid.add_row(*cells)
    return grid


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))
