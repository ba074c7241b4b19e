"""A CSV, TSV, Excel or Parquet file, or a data frame, as named columns of cells."""

import bz2
import csv
import gzip
import io
import lzma
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from datjax.data.memory_limit import REMEDY, available_bytes, require_room, within_memory
from datjax.data.options import FIELD, DataOptions, spellings
from datjax.data.tabular.cells import Coded, categorise, key, spelling, text
from datjax.data.tabular.frames import from_arrow, structure_in
from datjax.data.tabular.stray_quotes import QuoteError, is_quoted_with_care, long_cells
from datjax.errors import UserError
from datjax.support.former_rules import Former, FormerRules
from datjax.support.messages import abbreviate_list, counted, option
from datjax.support.names import normalise_name

TEXT = (".csv", ".tsv", ".tab", ".txt")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
COMPRESSIONS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
ENDINGS = f"{', '.join(TEXT + EXCEL + PARQUET)}; text may add {', '.join(COMPRESSIONS)}"
SEPARATORS = ",;\t|"
MAX_COLUMNS = 10_000
PATHS = "<path>"  # the column that a template makes
HEADER_LINES = 100  # how far down the header may be
CELL, ROW = 16, 120  # the least bytes of memory that each takes while a table is read
CHUNK = 2**20  # bytes

Row = tuple[int, list[Any]]  # the row's number as an editor shows it, and any cells


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table as named columns of cells, whose meaning has not been read yet."""

    origin: str  # for messages
    columns: dict[str, np.ndarray]
    rows: np.ndarray  # the number of each row
    categorical: frozenset[str] = frozenset()  # the columns that the format itself declares so
    notes: tuple[str, ...] = ()
    advice: str = ""  # the settings that help when a column is not found
    verbatim: bool = False
    positions: np.ndarray | None = None  # of each row among all under the header, if some are gone
    former_rules: FormerRules = ()
    exact_names: frozenset[str] = frozenset()  # that no other spelling may stand for
    decimal_comma: bool = False  # in a model's training data, so a lone 1.234 may be a thousand
    structures: Mapping[str, str] = field(default_factory=dict)  # what a column holds, as "list"

    @property
    def guesses(self) -> bool:
        """Whether cells are read as they were for the studies and models of earlier releases."""
        return Former.GUESSED_CELLS in self.former_rules

    def read_by(self, options: DataOptions) -> "Sheet":
        """Return the sheet with the options that decide what its cells mean."""
        return replace(self, verbatim=options.verbatim, former_rules=options.former_rules)

    def coded(self, name: str, missing: frozenset[str] = frozenset()) -> Coded:
        """Return a column as categories. In a verbatim sheet, only an empty cell is missing."""
        self.require_values([name])
        return categorise(
            self.columns[name], frozenset() if self.verbatim else missing, self.verbatim
        )

    def texts(self, name: str) -> list[str]:
        """Return a column of free text as it is written."""
        self.require_values([name])
        return list(map(text if self.guesses else spelling, self.columns[name]))

    def find(self, name: str) -> str | None:
        """Return the column that `name` spells, or None unless there is exactly one."""
        if name in self.columns:
            return name
        return None if name in self.exact_names else self._by_key.get(_key(name))

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {_key(name): name for name in self.columns.keys() - namesakes(self.columns)}

    def require_values(self, names: Iterable[str]) -> None:
        """Refuse a column of lists or other objects, whose texts would mean nothing."""
        for name in names:
            if name in self.structures and not self.guesses:
                raise UserError(
                    f"Column {name!r} of {self.origin} holds values of the type "
                    f"{self.structures[name]}. Convert it to columns of numbers, texts or dates, "
                    "or leave it out of training with --ignore."
                )

    def require(self, names: Sequence[str], purpose: str) -> list[str]:
        """Return the columns that `names` spell, or refuse with the `purpose` of absent ones."""
        matches = [self.find(name) for name in names]
        if absent := [repr(name) for name in names if self.find(name) is None]:
            raise UserError(
                f"{self.origin} has no column {abbreviate_list(absent, 10)} {purpose}. "
                f"{self.contents}"
            )
        return [name for name in matches if name is not None]

    def named(self, option: str | Sequence[str] | None, purpose: str) -> list[str]:
        """Return the columns that an option names: one, or several with commas between."""
        whole, *parts = spellings(option)
        is_list = parts and not self.find(whole[0]) and any(map(self.find, parts[0]))
        return list(dict.fromkeys(self.require(parts[0] if is_list else whole, purpose)))

    @property
    def contents(self) -> str:
        """A sentence that lists the columns, for the end of an error."""
        names = abbreviate_list([repr(name[:60]) for name in self.columns], 30) or "none"
        return f"The columns read are: {names}. {self.advice}".strip()

    def select(self, keep: np.ndarray) -> "Sheet":
        """Return the rows in the mask `keep`."""
        columns = {name: cells[keep] for name, cells in self.columns.items()}
        positions = np.flatnonzero(keep) if self.positions is None else self.positions[keep]
        return replace(self, columns=columns, rows=self.rows[keep], positions=positions)

    def with_empty_rows(self) -> "Sheet":
        """Return a sheet that has just been read, with the empty rows that lie between others."""
        if self.positions is None:
            return self
        count = self.positions[-1] + 1
        columns = {name: np.full(count, "", object) for name in self.columns}
        for name, cells in self.columns.items():
            columns[name][self.positions] = cells
        following = np.searchsorted(self.positions, np.arange(count))
        rows = self.rows[following] - (self.positions[following] - np.arange(count))
        return replace(self, columns=columns, rows=rows, positions=None)


Vet = Callable[[Sheet], object]  # raises if a sheet, which has no rows yet, lacks a column


def namesakes(names: Iterable[str]) -> list[str]:
    """Return those of the distinct `names` that another spells too, as T and t do."""
    keys = {name: _key(name) for name in names}
    counts = Counter(keys.values())
    return [name for name in keys if counts[keys[name]] > 1]


def uncompressed(path: Path) -> Path:
    """Return t.csv for t.csv.gz, and any other name as it is."""
    packed = path.suffix.lower() in COMPRESSIONS and Path(path.stem).suffix.lower() in TEXT
    return path.with_suffix("") if packed else path


def is_table(path: Path) -> bool:
    return uncompressed(path).suffix.lower() in TEXT + EXCEL + PARQUET


def read_sheet(
    path: Path, options: DataOptions, wanted: Sequence[str], vet: Vet = lambda _: None
) -> Sheet:
    """Read the table under the first line that names the `wanted` columns, or the most of them.

    A header that lacks what `options` name, or that `vet` refuses, stops it before any row is read.
    """
    if not is_table(path):
        raise UserError(f"{path} is not a table: its name must end in {ENDINGS}.")

    def check(head: Sheet) -> None:
        vet(head)
        require_named(head, options)

    readers = dict.fromkeys(EXCEL, _read_excel) | dict.fromkeys(PARQUET, _read_parquet)
    try:
        with within_memory(path):
            sheet = readers.get(path.suffix.lower(), _read_text)(path, options, wanted, check)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    return with_paths(sheet.read_by(options), options)


def require_named(head: Sheet, options: DataOptions) -> None:
    """Refuse a header that lacks a column that the options name."""
    head = with_paths(head, options)
    for role in ("label", "domain", "split", "group", "subgroup", "categorical", "numeric", "text"):
        head.named(getattr(options, role), f"for --{role}")
    head.require(options.ignore, "to --ignore")
    head.require([options.path_column] if options.path_column else [], "for --path-column")


def with_paths(sheet: Sheet, options: DataOptions) -> Sheet:
    """Add the column of files that any path template makes from the other columns."""
    if not (template := options.path_template):
        return sheet
    if not (fields := FIELD.findall(template)):
        raise UserError("--path-template must name a column in braces, as in images/{id}.png.")
    names = sheet.require([name for name, _ in fields], "for --path-template")

    def path(*cells: object) -> str:
        texts = iter(map(text, cells))
        return FIELD.sub(lambda field: next(texts).zfill(int(field[2] or 0)), template)

    paths = np.array(list(map(path, *(sheet.columns[name] for name in names))), object)
    return replace(sheet, columns=sheet.columns | {PATHS: paths})


def from_frame(frame: Any, origin: str, wanted: Sequence[str] = ()) -> Sheet:
    """Return a pandas frame as a sheet, without the columns that have no name.

    A level of its index is a column only if it is `wanted`.
    """
    import pandas as pd

    absent = set(map(key, wanted)) - set(map(key, frame.columns))
    if levels := [name for name in frame.index.names if key(name) in absent]:
        frame = frame.reset_index(levels)
    names = [text(name) for name in frame.columns]
    _check_names(names, origin)
    columns, categorical, structures = {}, set(), {}
    for name, (_, series) in zip(names, frame.items(), strict=True):
        numbers = isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf"
        columns[name] = series.to_numpy(None if numbers else object)
        if isinstance(series.dtype, pd.CategoricalDtype):
            categorical.add(name)
        if not numbers and (structure := structure_in(columns[name])):
            structures[name] = structure
        is_mixed = series.dtype == object or name in structures
        if is_mixed and not all(map(pd.api.types.is_scalar, columns[name])):
            columns[name] = series.astype(str).to_numpy(object)  # lists cannot be compared
    columns.pop("", None)
    notes = _unnamed_notes([i for i, name in enumerate(names, 1) if not name])
    rows = np.arange(1, len(frame) + 1)
    return Sheet(origin, columns, rows, frozenset(categorical), notes, structures=structures)


def _read_text(path: Path, options: DataOptions, wanted: Sequence[str], vet: Vet) -> Sheet:
    """Read delimited text, with the separator under which its header fits `wanted` best."""
    encoding = options.encoding or "UTF-8"
    try:
        with (
            _any_cell_length(),
            _open(path) as stream,
            io.TextIOWrapper(stream, encoding, newline="") as file,
        ):
            start, size = stream.read(CHUNK), stream.seek(0, io.SEEK_END)
            headers = {
                separator: _find_header(_split_rows(file, separator, options.skip_rows), wanted)
                for separator in options.delimiter or SEPARATORS
            }
            separator = max(
                headers, key=lambda separator: _header_score(headers[separator][1], wanted)
            )
            number, names = headers[separator]
            if "\0" in "".join(names):  # UTF-16 without a byte-order mark passes for UTF-8
                raise UnicodeError
            advice = "If the file was misread, set --separator, --skip-rows or --encoding."

            def read(quotes: bool) -> Sheet:
                rows = _split_rows(file, separator, number - 1, path, quotes)
                head = _take_header(rows, str(path), wanted, advice, vet)
                require_room(_memory_per_byte(start) * size, path)
                return _assemble(*head, rows)

            guesses = Former.GUESSED_CELLS in options.former_rules
            try:
                return _with_quotes_checked(read(quotes=True), names, separator, guesses, start)
            except QuoteError:
                # Many programs never quote a TSV. Each of its lines is then a whole row.
                lines = (row for _, row in _split_rows(file, separator, number - 1, quotes=False))
                is_plain = separator == "\t" and next(lines, None) == names
                if guesses or not is_plain or any(0 < len(row) < len(names) for row in lines):
                    raise
            return read(quotes=False)
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from None
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None


@contextmanager
def _any_cell_length() -> Iterator[None]:
    """Lift the limit of the csv module, which holds for the whole process."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _with_quotes_checked(
    sheet: Sheet, header: list[str], separator: str, guesses: bool, start: bytes
) -> Sheet:
    """Refuse a quoted cell that has swallowed rows, and add a note on one that may have.

    `start` is the beginning of the file.
    """
    cells = long_cells(list(map(text, header)), sheet.columns, sheet.rows, separator)
    if not (suspects := [cell for cell in cells if cell.has_rows]):
        return sheet
    # A text may have a row's commas in each line by chance, but nobody's has a row's tabs.
    swallowing = [cell.row for cell in suspects if cell.fits_columns or separator == "\t"]
    doubt = (
        "a quoted cell holds lines that look like rows. If they are, remove or double the stray "
        "quotation mark that begins it."
    )
    if swallowing and not (guesses or is_quoted_with_care(start, sheet.columns, separator, cells)):
        raise QuoteError(
            f"In {row_numbers(swallowing)} of {sheet.origin}, {doubt} If the cell is meant so, "
            "save the table as an Excel or Parquet file."
        )
    note = f"In {row_numbers([cell.row for cell in suspects])}, {doubt}"
    return replace(sheet, notes=(*sheet.notes, note))


def _memory_per_byte(start: bytes) -> float:
    """Return the least memory that each byte of a text file will take, to judge by its start."""
    lines, separators = start.count(b"\n"), max(map(start.count, SEPARATORS.encode()))
    return (CELL * (separators + lines) + ROW * lines) / (len(start) or 1)


def _open(path: Path) -> BinaryIO:
    """Open a file. An archive is unpacked whole, so that its checksum finds any damage first."""
    if not (unpacking := COMPRESSIONS.get(path.suffix.lower())):
        return path.open("rb")
    unpacked = io.BytesIO()
    with path.open("rb") as file:
        try:
            with unpacking(file) as stream:
                start = stream.read(CHUNK)
                unpacked.write(start)
                # The 2 is for the bytes themselves, and for their buffer to grow.
                most = available_bytes() / (2 + _memory_per_byte(start))
                while unpacked.tell() <= most and unpacked.write(stream.read(CHUNK)):
                    pass
        except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
            raise UserError(
                f"Cannot unpack {path}: it is damaged, cut short or no {path.suffix} file "
                f"({error}). Copy or compress it again."
            ) from error
    if unpacked.tell() > most:
        raise UserError(
            f"{path} unpacks to over {most / 1e9:,.1f} GB, too much for memory. {REMEDY}"
        )
    unpacked.seek(0)
    return unpacked


def _split_rows(
    file: TextIO, separator: str, skip: int, strictly_from: Path | None = None, quotes: bool = True
) -> Iterator[Row]:
    """Yield the rows, with no cells for one whose cells are all empty.

    A blank line is no row, except in a table of one column. A row that cannot be split ends them,
    or with `strictly_from` is an error that names that file.
    """
    strict = strictly_from is not None
    file.seek(0)
    lines = (line.removeprefix("\ufeff") for line in islice(file, skip, None))
    quote = '"' if quotes else None
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict
    )
    number, width = skip + 1, 0
    try:
        for cells in reader:
            cells = list(map(sys.intern, map(str.strip, cells)))  # most cells repeat
            if any(cells):
                width = len(cells)
                yield number, cells
            elif len(cells) > 1 or width == 1:
                yield number, []
            number = skip + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise QuoteError(
                f"Cannot split row {number:,} of {strictly_from} into cells: {error}. Look "
                "there for a stray quotation mark."
            ) from None


def _read_excel(path: Path, options: DataOptions, wanted: Sequence[str], vet: Vet) -> Sheet:
    from datjax.data.tabular.workbooks import read_grid, spread_merged

    grid = read_grid(path, options.sheet, options.former_rules)
    rows = [(n, cells if any(map(text, cells)) else []) for n, cells in enumerate(grid.rows, 1)]
    start, _ = _find_header((row for row in rows if row[0] > options.skip_rows), wanted)
    advice = (
        f"Its sheets are {abbreviate_list(list(map(repr, grid.names)), 20)}; choose one with "
        "--sheet."
    )
    origin = f"{path}, sheet {grid.name!r}," if len(grid.names) > 1 else str(path)
    below = (row for row in rows if row[0] >= max(start, options.skip_rows + 1))
    names, head = _take_header(below, origin, wanted, advice, vet)
    spread_merged(grid, start, left=next((i for i, name in enumerate(names) if name), 0))
    return _assemble(names, replace(head, notes=grid.notes), below)


def _read_parquet(path: Path, options: DataOptions, wanted: Sequence[str], vet: Vet) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    def as_sheet(table: Any) -> Sheet:
        frame = from_arrow(table)
        named = [name for name in frame.index.names if name is not None and name not in frame]
        return from_frame(frame.reset_index(named) if named else frame, str(path))

    try:
        with path.open("rb") as file:
            stored = parquet.ParquetFile(file)
            _check_names(stored.schema_arrow.names, str(path))
            vet(as_sheet(stored.schema_arrow.empty_table()))
            require_room(CELL * stored.metadata.num_rows * len(stored.schema_arrow), path)
            return as_sheet(stored.read())
    except (UserError, MemoryError):
        raise
    except (pyarrow.ArrowException, ValueError, KeyError) as error:  # or pandas' part is damaged
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error


def _key(name: object) -> str:
    return normalise_name(key(name))


def _header_score(cells: Sequence[object], wanted: Sequence[str]) -> tuple[int, int]:
    """Return how many of the wanted names a row has, and then how many cells."""
    return len(set(map(_key, wanted)) & set(map(_key, cells))), len(cells)


def _find_header(rows: Iterable[Row], wanted: Sequence[str]) -> Row:
    """Return the first row with the most wanted names, or for no rows one that is past the end."""
    best, most = (sys.maxsize, list[Any]()), -1
    for row in islice((row for row in rows if row[1]), HEADER_LINES):
        matches, _ = _header_score(row[1], wanted)
        if matches > most:
            best, most = row, matches
        if most == len(wanted):
            break
    return best


def _check_names(names: Sequence[str], origin: str) -> None:
    """Refuse a header with too many columns, or with a name twice."""
    counts = Counter(filter(None, names))
    if counts.total() > MAX_COLUMNS:
        raise UserError(
            f"{origin} has {counts.total():,} columns, and the limit is {MAX_COLUMNS:,}. Keep "
            "fewer, or save the numbers as arrays in an .npz file."
        )
    if repeated := [repr(name) for name, count in counts.items() if count > 1]:
        raise UserError(
            f"{origin} has more than one column {abbreviate_list(repeated)}. Rename all but one."
        )


def _take_header(
    rows: Iterator[Row], origin: str, wanted: Sequence[str], advice: str, vet: Vet
) -> tuple[list[str], Sheet]:
    """Take the first of `rows`. Return its names, blank ones too, and a sheet with no rows."""
    _, header = next((row for row in rows if row[1]), (0, []))
    names = [text(cell) for cell in header]
    if not any(names):
        raise UserError(f"{origin} is empty. It needs a row of names, then the data. {advice}")
    head = Sheet(
        origin, dict.fromkeys(filter(None, names), np.empty(0)), np.empty(0), advice=advice
    )
    is_header = not wanted or _header_score(names, wanted)[0]
    if is_header:
        _check_names(names, origin)
    vet(head)
    return names if is_header else [], head


def _assemble(names: list[str], head: Sheet, rows: Iterator[Row]) -> Sheet:
    """Fill the sheet `head` with the rows under its header, and refuse one that is too long."""
    if not names:  # no header, so the caller will list the first line's cells
        return head
    every, origin = list(rows), head.origin
    positions = np.flatnonzero([bool(cells) for _, cells in every])
    body = [row for row in every if row[1]]
    if not body:
        raise UserError(f"{origin} has no rows under its header.")

    # A separator may end every row. One longer row, even by an empty cell, has shifted.
    [(usual, _)] = Counter(len(cells) for _, cells in body).most_common(1)
    grid = np.full((len(body), len(names)), "", object)
    for i, (number, cells) in enumerate(body):
        if len(cells) > max(usual, len(names)) or any(cells[len(names) :]):
            raise UserError(
                f"Row {number:,} of {origin} has {len(cells):,} cells, but the header has "
                f"{len(names):,}. Put quotation marks around a cell that contains the separator, "
                "or set --separator or --skip-rows."
            )
        grid[i, : len(cells)] = cells[: len(names)]

    notes = list(head.notes)
    named = [i for i, name in enumerate(names) if name]
    if short := [number for number, cells in body if len(cells) <= named[-1]]:
        notes.append(f"The last cells of {row_numbers(short)} are absent, and count as missing.")
    notes += _unnamed_notes([i + 1 for i, name in enumerate(names) if not name and any(grid[:, i])])
    columns = {names[i]: grid[:, i] for i in named}
    numbers = np.array([number for number, _ in body])
    sheet = replace(head, columns=columns, rows=numbers, notes=tuple(notes))
    return replace(sheet, positions=positions) if positions[-1] >= len(body) else sheet


def _unnamed_notes(numbers: Sequence[int]) -> tuple[str, ...]:
    note = f"Ignored {counted(len(numbers), 'column')} without a name ({abbreviate_list(numbers)})."
    return (note,) if numbers else ()


def row_numbers(numbers: Sequence[int]) -> str:
    return f"{counted(len(numbers), 'row')} ({abbreviate_list(numbers)})"
