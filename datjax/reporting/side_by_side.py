"""One table from several that have the same rows, such as the same scores under two rules."""

import itertools
from collections.abc import Mapping, Sequence

from datjax.reporting.document import Entry, Line, Table


def side_by_side(tables: Mapping[str, Table]) -> Table:
    """Put each table's columns under its key. The title and the caption are the first table's."""
    first, *others = tables.values()
    if not others:
        return first
    widths = [len(table.header) - 1 for table in tables.values()]
    blocks = [_blocks(table.lines) for table in tables.values()]
    lines = [
        _joined(parts, widths)
        for label in dict.fromkeys(label for by_label in blocks for label in by_label)
        for parts in itertools.zip_longest(*(by_label.get(label, ()) for by_label in blocks))
    ]
    return Table(
        first.title,
        first.caption,
        [first.header[0], *(heading for table in tables.values() for heading in table.header[1:])],
        lines,
        groups=[key for key, width in zip(tables, widths, strict=True) for _ in range(width)],
        warnings=_remarks({key: table.warnings for key, table in tables.items()}),
        notes=_remarks({key: table.notes for key, table in tables.items()}),
    )


def _blocks(lines: Sequence[Line]) -> dict[str, list[Line]]:
    """Return each line together with the indented ones below it, by its label."""
    blocks: list[list[Line]] = []
    for line in lines:
        if not line.indented:
            blocks.append([])
        blocks[-1].append(line)
    return {block[0].label: block for block in blocks}


def _joined(parts: Sequence[Line | None], widths: Sequence[int]) -> Line:
    """Join the tables' versions of one line, with blanks for a table that lacks it."""
    present = [part for part in parts if part]
    entries = [
        entry
        for part, width in zip(parts, widths, strict=True)
        for entry in (part.entries if part else [Entry()] * width)
    ]
    first, *others = dict.fromkeys(part.label for part in present)
    shared = first[: first.rfind(" ") + 1]  # "Table 8a" and "Table 8b" become "Table 8a / 8b"
    label = " / ".join([first, *(other.removeprefix(shared) for other in others)])
    return present[0]._replace(label=label, entries=entries)


def _remarks(by_key: Mapping[str, Sequence[str]]) -> list[str]:
    """Return each remark once. One that holds for only some of the tables says for which."""
    remarks = []
    for text in dict.fromkeys(text for texts in by_key.values() for text in texts):
        keys = [key for key, texts in by_key.items() if text in texts]
        remarks.append(text if len(keys) == len(by_key) else f"Under {', '.join(keys)}: {text}")
    return remarks
