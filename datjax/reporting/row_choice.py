"""Which rows a report shows, in which order, and under which names."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from datjax.errors import UserError
from datjax.reporting.scores import Cell, Leaderboard, Row
from datjax.support.names import choose, choose_several

Renaming = Mapping[str, str] | Sequence[str]  # new names by label, or texts of the form ROW=NAME


@dataclass(frozen=True)
class RowChoice:
    """What `--rows` and `--rename` ask for, by the labels that the study gives its rows."""

    order: Sequence[str] | None  # None keeps every row where it is
    names: Mapping[str, str]
    has_trivial: bool

    def name(self, label: str) -> str:
        """Return the name under which the row `label` is shown."""
        return self.names.get(label, label)

    def applied(self, board: Leaderboard) -> Leaderboard:
        """Return the board with only the chosen rows, in their order and under their names."""
        by_label = {row.label: row for row in board.rows}
        labels = [label for label in self.order or by_label if label in by_label]
        rows = [self._renamed(by_label[label]) for label in labels]
        return replace(board, rows=rows, trivial=board.trivial and self._renamed(board.trivial))

    def _renamed(self, row: Row) -> Row:
        name = self.name(row.label)

        def renamed(cell: Cell) -> Cell:
            return replace(cell, method=name, parts=list(map(renamed, cell.parts)))

        return replace(row, label=name, average=renamed(row.average))


def choose_rows(
    boards: Collection[Leaderboard],
    rows: str | Sequence[str] | None,
    rename: Renaming | None,
) -> RowChoice:
    """Check `rows` and `rename` against the labels on these boards."""
    methods = dict.fromkeys(row.label for board in boards for row in board.rows)
    trivial = dict.fromkeys(board.trivial.label for board in boards if board.trivial)
    labels = methods | trivial
    order = None if rows is None else choose_several(rows, labels, "row")
    if order is not None and not methods.keys() & order:
        raise UserError(f"--rows must name at least one of: {', '.join(methods)}.")

    if not isinstance(rename, Mapping):
        texts = rename if isinstance(rename, list | tuple) else filter(None, [rename])
        rename = dict(_row_and_name(str(text), labels) for text in texts)
    names = {choose(label, labels, "row"): name for label, name in rename.items()}
    for label, name in names.items():
        if not (isinstance(name, str) and name.strip()):
            raise UserError(f"The new name of the row {label!r} must be some text, not {name!r}.")
    uses = Counter(names.get(label, label) for label in order or labels)
    if twice := [name for name, count in uses.items() if count > 1]:
        raise UserError(f"Two rows would both be called {twice[0]!r}. Give each its own name.")
    return RowChoice(order, names, has_trivial=order is None or bool(trivial.keys() & order))


def _row_and_name(text: str, labels: Collection[str]) -> tuple[str, str]:
    """Split `ROW=NAME`. Both parts may hold an `=` of their own."""
    if "=" not in text:
        raise UserError(f"--rename takes ROW=NAME, as in erm=ERM, not {text!r}.")
    begun = (label for label in labels if text.startswith(f"{label}="))
    row = max(begun, key=len, default=text.partition("=")[0])
    return row, text[len(row) + 1 :]
