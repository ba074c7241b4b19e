"""Tables for a terminal. One that is too wide continues below: nothing is cut short."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import rich.table
from rich import box
from rich.console import Console, RenderableType
from rich.text import Text

from datjax.analysis.document import FLAG, Entry, Table, printable

__all__: list[str] = []

RULED = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")
GAP = 2


class Column(NamedTuple):
    heading: Text
    cells: list[Text]
    width: int


def print_tables(tables: Iterable[Table], console: Console | None = None) -> None:
    console = console or Console()
    for index, table in enumerate(tables):
        if index:
            console.print()
        for part in _parts(table, console.width):
            console.print(part)


def _parts(table: Table, width: int) -> Iterator[RenderableType]:
    yield Text.assemble(_text(table.title, "bold"), "  ", _text(table.caption, "dim"))
    if table.lines:
        labels, *columns = _columns(table, width)
        for chunk in _chunks(columns, width - labels.width):
            yield ""
            yield _grid(labels, chunk, table.prose)
    if table.warnings or table.notes:
        remarks = rich.table.Table.grid(padding=(0, 1))
        remarks.add_column()
        remarks.add_column(overflow="fold")
        for warning in table.warnings:
            remarks.add_row(_text(FLAG, "bold yellow"), _text(warning))
        for note in table.notes:
            remarks.add_row(_text("·", "dim"), _text(note, "dim"))
        yield from ("", remarks) if table.lines else (remarks,)


def _columns(table: Table, width: int) -> Iterator[Column]:
    """Names and words fold onto further lines if they take more than their share of the width."""

    def column(headings: Sequence[str], cells: list[Text], limit: int) -> Column:
        lines = [_text(heading, "bold") for heading in headings]
        longest = max(text.cell_len for text in (*lines, *cells))
        return Column(Text("\n").join(lines), cells, min(longest, limit))

    labels = [_text(line.label, "dim" if line.aside else "") for line in table.lines]
    first = column(table.header[:1], labels, width * 2 // 5)
    yield first
    for index, heading in enumerate(table.header[1:]):
        cells = _aligned([line.entries[index] for line in table.lines])
        for cell, line in zip(cells, table.lines, strict=True):
            cell.stylize("dim" if line.aside else "")
        group = table.groups[index] if table.groups else ""
        yield column([group, heading] if group else [heading], cells, width - first.width - GAP)


def _aligned(entries: Sequence[Entry]) -> list[Text]:
    """Padded, so that the decimal points, the ± signs and the flags stand under one another."""
    spread = max(len(entry.spread) for entry in entries)
    flags = any(entry.flagged for entry in entries)
    blank = "\N{NO-BREAK SPACE}"  # Rich strips plain spaces from the end of a line
    cells = []
    for entry in entries:
        cell = _text(entry.value, "bold" if entry.best else "")
        if spread:
            cell += f" ± {entry.spread:>{spread}}" if entry.spread else blank * (spread + 3)
        if flags:
            cell += Text(FLAG, "bold yellow") if entry.flagged else blank
        cells.append(cell)
    return cells


def _chunks(columns: Sequence[Column], room: int) -> list[list[Column]]:
    chunks: list[list[Column]] = [[]]
    for column in columns:
        if chunks[-1] and sum(GAP + one.width for one in (*chunks[-1], column)) > room:
            chunks.append([])
        chunks[-1].append(column)
    return chunks


def _grid(labels: Column, columns: Sequence[Column], prose: bool) -> rich.table.Table:
    grid = rich.table.Table(box=RULED, show_edge=False, padding=(0, 0, 0, GAP - 1), pad_edge=False)
    for column in (labels, *columns):
        side = "left" if prose or column is labels else "right"
        grid.add_column(column.heading, width=column.width, overflow="fold", justify=side)
    for cells in zip(*(column.cells for column in (labels, *columns)), strict=True):
        grid.add_row(*cells)
    return grid


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style))
