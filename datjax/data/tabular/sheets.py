"""A CSV, TSV, Excel or Parquet file, or a data frame, as named columns of cells."""

import bz2
import csv
import gzip
import io
import lzma
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from datjax.data.options import FIELD, DataOptions
from datjax.data.tabular.cells import key, text
from datjax.data.tabular.frames import from_arrow
from datjax.errors import UserError, plain
from datjax.phrases import counted, some
from datjax.terms import option

TEXT = (".csv", ".tsv", ".tab", ".txt")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
COMPRESSIONS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
ENDINGS = f"{', '.join(TEXT + EXCEL + PARQUET)}; text may add {', '.join(COMPRESSIONS)}"
SEPARATORS = ",;\t|"
MAX_COLUMNS = 10_000
PATHS = "<path>"  # the column that a template makes
HEADER_LINES = 100  # how far down the header may be

Row = tuple[int, list[Any]]  # the row's number as an editor shows it, and its cells


@dataclass(frozen=True, eq=False)
class Sheet:
    origin: str  # for messages
    columns: dict[str, np.ndarray]
    rows: np.ndarray  # the number of each row
    categorical: frozenset[str] = frozenset()  # the columns that the format itself declares so
    notes: tuple[str, ...] = ()
    advice: str = ""  # the settings that help when a column is not found

    def find(self, name: str) -> str | None:
        """The column that `name` spells, if it is the only one."""
        if name in self.columns:
            return name
        return self._by_key.get(_key(name))

    @cached_property
    def _by_key(self) -> dict[str, str]:
        counts = Counter(map(_key, self.columns))
        return {_key(name): name for name in self.columns if counts[_key(name)] == 1}

    def require(self, names: Sequence[str], purpose: str) -> list[str]:
        found = [self.find(name) for name in names]
        if absent := [repr(name) for name, to in zip(names, found, strict=True) if to is None]:
            raise UserError(
                f"{self.origin} has no column {some(absent, 10)} {purpose}. {self.contents}"
            )
        return [name for name in found if name is not None]

    @property
    def contents(self) -> str:
        names = some([repr(name[:60]) for name in self.columns], 30) or "none"
        return f"The columns read are: {names}. {self.advice}".strip()

    def select(self, keep: np.ndarray) -> "Sheet":
        columns = {name: cells[keep] for name, cells in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[keep])


def uncompressed(path: Path) -> Path:
    """t.csv for t.csv.gz, and any other name as it is."""
    packed = path.suffix.lower() in COMPRESSIONS and Path(path.stem).suffix.lower() in TEXT
    return path.with_suffix("") if packed else path


def is_table(path: Path) -> bool:
    return uncompressed(path).suffix.lower() in TEXT + EXCEL + PARQUET


def read_sheet(path: Path, options: DataOptions, wanted: Sequence[str]) -> Sheet:
    """The table under the first line that names the `wanted` columns, or the most of them."""
    suffix = path.suffix.lower()
    if not is_table(path):
        raise UserError(f"{path} is not a table: its name must end in {ENDINGS}.")
    try:
        if suffix in PARQUET:
            return with_paths(_read_parquet(path), options)
        read = _read_excel if suffix in EXCEL else _read_text
        return with_paths(read(path, options, wanted), options)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def with_paths(sheet: Sheet, options: DataOptions) -> Sheet:
    """And a column of files that a path template makes of the others."""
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


def from_frame(frame: Any, origin: str) -> Sheet:
    import pandas as pd

    names = [text(name) for name in frame.columns]
    _check_names(names, origin)
    columns, categorical = {}, set()
    for name, (_, series) in zip(names, frame.items(), strict=True):
        numbers = isinstance(series.dtype, np.dtype) and series.dtype.kind in "iuf"
        columns[name] = series.to_numpy(None if numbers else object)
        if isinstance(series.dtype, pd.CategoricalDtype):
            categorical.add(name)
        if series.dtype == object and not all(map(pd.api.types.is_scalar, columns[name])):
            columns[name] = series.astype(str).to_numpy(object)  # lists cannot be compared
    columns.pop("", None)
    return Sheet(origin, columns, np.arange(1, len(frame) + 1), frozenset(categorical))


def _read_text(path: Path, options: DataOptions, wanted: Sequence[str]) -> Sheet:
    encoding = options.encoding or "UTF-8"
    try:
        with _open(path) as stream, io.TextIOWrapper(stream, encoding, newline="") as file:
            headers = {
                separator: _header(_split(file, separator, options.skip_rows), wanted)
                for separator in options.delimiter or SEPARATORS
            }
            separator = max(headers, key=lambda separator: _fit(headers[separator][1], wanted))
            number, names = headers[separator]
            if "\0" in "".join(names):  # UTF-16 without a byte-order mark passes for UTF-8
                raise UnicodeError
            rows = _split(file, separator, number - 1, strictly_from=path)
            advice = "If the file was misread, set --separator, --skip-rows or --encoding."
            return _assemble(rows, str(path), wanted, advice)
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
            f"{option('encoding', 'cp1252')} or {option('encoding', 'utf-16')}."
        ) from None
    except LookupError:
        raise UserError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16.") from None


def _open(path: Path) -> BinaryIO:
    """An archive is unpacked whole, so that its checksum finds damage before any row is read."""
    if not (decompress := COMPRESSIONS.get(path.suffix.lower())):
        return path.open("rb")
    packed = path.read_bytes()
    try:
        return io.BytesIO(decompress(packed))
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"Cannot unpack {path}: it is damaged, cut short or no {path.suffix} file ({error}). "
            "Copy or compress it again."
        ) from error


def _split(
    file: TextIO, separator: str, skip: int, strictly_from: Path | None = None
) -> Iterator[Row]:
    """The rows that are not blank. One that cannot be split ends them, or is the path's fault."""
    strict = strictly_from is not None
    file.seek(0)
    lines = (line.removeprefix("\ufeff") for line in islice(file, skip, None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    number = skip + 1
    try:
        for cells in reader:
            cells = list(map(sys.intern, map(str.strip, cells)))  # most cells repeat
            if any(cells):
                yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(
                f"Cannot split row {number:,} of {strictly_from} into cells: {error}. Look "
                "there for a stray quotation mark."
            ) from None


def _read_excel(path: Path, options: DataOptions, wanted: Sequence[str]) -> Sheet:
    from datjax.data.tabular.workbooks import read_grid

    name, names, grid = read_grid(path, options.sheet)
    rows = [row for row in enumerate(grid, 1) if any(map(text, row[1]))]
    start, _ = _header((row for row in rows if row[0] > options.skip_rows), wanted)
    advice = f"Its sheets are {some(list(map(repr, names)), 20)}; choose one with --sheet."
    origin = f"{path}, sheet {name!r}," if len(names) > 1 else str(path)
    below = (row for row in rows if row[0] >= max(start, options.skip_rows + 1))
    return _assemble(below, origin, wanted, advice)


def _read_parquet(path: Path) -> Sheet:
    import pyarrow
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            stored = parquet.ParquetFile(file)
            _check_names(stored.schema_arrow.names, str(path))
            frame = from_arrow(stored.read())
    except UserError:
        raise
    except (pyarrow.ArrowException, ValueError, KeyError) as error:  # or pandas' part is damaged
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return from_frame(frame.reset_index(named) if named else frame, str(path))


def _key(name: object) -> str:
    return plain(key(name))


def _fit(cells: Sequence[object], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names a row has, and then how many cells."""
    return len(set(map(_key, wanted)) & set(map(_key, cells))), len(cells)


def _header(rows: Iterable[Row], wanted: Sequence[str]) -> Row:
    """The first row with the most wanted names. Without any rows, one that is past the end."""
    best, most = (sys.maxsize, list[Any]()), -1
    for row in islice(rows, HEADER_LINES):
        if (found := _fit(row[1], wanted)[0]) > most:
            best, most = row, found
        if most == len(wanted):
            break
    return best


def _check_names(names: Sequence[str], origin: str) -> None:
    counts = Counter(filter(None, names))
    if counts.total() > MAX_COLUMNS:
        raise UserError(
            f"{origin} has {counts.total():,} columns, and the limit is {MAX_COLUMNS:,}. Keep "
            "fewer, or save the numbers as arrays in an .npz file."
        )
    if repeated := [repr(name) for name, count in counts.items() if count > 1]:
        raise UserError(f"{origin} has more than one column {some(repeated)}. Rename all but one.")


def _assemble(rows: Iterator[Row], origin: str, wanted: Sequence[str], advice: str) -> Sheet:
    """The first of `rows` is the header."""
    _, header = next(rows, (0, []))
    names = [text(cell) for cell in header]
    if not names:
        raise UserError(f"{origin} is empty. It needs a row of names, then the data. {advice}")
    if wanted and not _fit(names, wanted)[0]:  # no header, so the caller will list these names
        return Sheet(origin, dict.fromkeys(names, np.empty(0)), np.empty(0), advice=advice)
    _check_names(names, origin)
    body = list(rows)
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

    notes = []
    named = [i for i, name in enumerate(names) if name]
    if short := [number for number, cells in body if len(cells) <= named[-1]]:
        notes.append(f"The last cells of {row_numbers(short)} are absent, and count as missing.")
    if unnamed := [i + 1 for i, name in enumerate(names) if not name and any(grid[:, i])]:
        notes.append(f"Ignored {counted(len(unnamed), 'column')} without a name ({some(unnamed)}).")
    columns = {names[i]: grid[:, i] for i in named}
    numbers = np.array([number for number, _ in body])
    return Sheet(origin, columns, numbers, notes=tuple(notes), advice=advice)


def row_numbers(numbers: Sequence[int]) -> str:
    return f"{counted(len(numbers), 'row')} ({some(numbers)})"
