"""What a workbook says of its cells, and calamine passes over."""

import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

from datjax.data.tabular.compound_files import read_stream

Place = tuple[int, int]  # row and column, from 0
Merged = tuple[Place, Place]  # the first cell and the last

_FILLED = rb'<c r="([A-Z]+)(\d+)"[^<>]*(?<!/)>(?!</c>)'
_ERROR_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^<>]* t="e"[^<>]*>(?:(?!</c>).)*?<v>([^<]*)</v>')
_UNCOMPUTED = re.compile(  # a formula whose result is empty text has the type str
    rb'<c r="(\w+)"(?![^<>]* t="str")[^<>]*><f[^<>]*(?:/>|>[^<>]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
# The records of xlsb and xls, and the codes of their errors
_ROW, _ERROR, _FORMULA_ERROR, _SHEET, _MERGED = 0, 3, 11, 156, 176
_ERRORS = {0: "#NULL!", 7: "#DIV/0!", 15: "#VALUE!", 23: "#REF!", 29: "#NAME?", 36: "#NUM!"}
_ERRORS |= {42: "#N/A"}
_XLS_BEGIN, _XLS_END, _XLS_SHEET = 0x809, 0xA, 0x85
_XLS_FORMULA, _XLS_TRUTH_OR_ERROR = 0x6, 0x205
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
MOST_REPEATS = 10_000  # of a marked row or cell; more are only the formatting of an empty sheet


@dataclass
class Markings:
    """A sheet's error cells, merged ranges, uncomputed formulas and size."""

    errors: dict[Place, str] = field(default_factory=dict)  # such as #DIV/0!, else read as empty
    merged: list[Merged] = field(default_factory=list)  # calamine knows those of xls and xlsx
    uncomputed: list[str] = field(default_factory=list)  # formulas without a result, such as C2
    extent: Place = (0, 0)  # the number of rows and columns up to the last value


def read_markings(path: Path, sheet: int) -> Markings:
    """Return the markings of a sheet, by its number from 0, in an xlsx, xlsb or ods file."""
    if not zipfile.is_zipfile(path):
        return Markings()
    with zipfile.ZipFile(path) as archive:
        parts = set(archive.namelist())
        if "content.xml" in parts:
            return _ods_markings(archive, sheet)
        if "xl/workbook.bin" in parts:
            book = _records(archive.read("xl/workbook.bin"))
            entry = [content for kind, content in book if kind == _SHEET][sheet]
            link = entry[12 : 12 + 2 * int.from_bytes(entry[8:12], "little")].decode("utf-16-le")
            return _xlsb_markings(_linked(archive, "workbook.bin", link))
        if "xl/workbook.xml" not in parts:
            return Markings()
        entries = ElementTree.fromstring(archive.read("xl/workbook.xml")).findall(".//{*}sheet")
        [link] = [value for name, value in entries[sheet].items() if name.endswith("}id")]
        return _xlsx_markings(_linked(archive, "workbook.xml", link))


def xls_errors(path: Path, sheet: int) -> dict[Place, str]:
    """Return the error cells of a sheet, by its number from 0, if the file is of Excel 97."""
    stream = read_stream(path, ("Workbook", "Book"))

    def records(at: int) -> Iterator[tuple[int, bytes]]:
        """Yield the records of the part that begins `at`, and of any chart that lies within it."""
        depth = 0
        while at + 4 <= len(stream):
            kind, length = struct.unpack_from("<HH", stream, at)
            depth += (kind == _XLS_BEGIN) - (kind == _XLS_END)
            if not depth:
                return
            yield kind, stream[at + 4 : at + 4 + length]
            at += 4 + length

    errors = {}
    starts = [content[:4] for kind, content in records(0) if kind == _XLS_SHEET]
    for kind, cell in records(int.from_bytes(starts[sheet], "little")) if starts else ():
        if kind == _XLS_FORMULA and cell[6] == 2 and cell[12:14] == b"\xff\xff":
            errors[struct.unpack_from("<HH", cell)] = _ERRORS.get(cell[8], "#ERROR!")
        elif kind == _XLS_TRUTH_OR_ERROR and cell[7]:
            errors[struct.unpack_from("<HH", cell)] = _ERRORS.get(cell[6], "#ERROR!")
    return errors


def _linked(archive: zipfile.ZipFile, book: str, link: str) -> bytes:
    """Return the part of the archive that one of the workbook's links points to."""
    links = ElementTree.fromstring(archive.read(f"xl/_rels/{book}.rels"))
    target = {entry.attrib["Id"]: entry.attrib["Target"] for entry in links}[link]
    return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")


def _xlsx_markings(cells: bytes) -> Markings:
    def column_number(letters: bytes) -> int:
        return sum((letter - ord("A") + 1) * 26**i for i, letter in enumerate(letters[::-1]))

    columns, last = set(), b"0"
    for match in re.finditer(_FILLED, cells):
        columns.add(match[1])
        last = match[2]
    return Markings(
        errors={
            (int(row) - 1, column_number(letters) - 1): error.decode(errors="replace")
            for letters, row, error in _ERROR_CELL.findall(cells)
        },
        uncomputed=[place.decode() for place in _UNCOMPUTED.findall(cells)],
        extent=(int(last), max(map(column_number, columns), default=0)),
    )


def _xlsb_markings(cells: bytes) -> Markings:
    markings, row = Markings(), 0
    for kind, content in _records(cells):
        first = int.from_bytes(content[:4], "little")
        if kind == _ROW:
            row = first
        elif _ROW + 1 < kind <= _FORMULA_ERROR:  # a cell that is not blank
            markings.extent = row + 1, max(markings.extent[1], first + 1)
            if kind in (_ERROR, _FORMULA_ERROR):
                markings.errors[row, first] = _ERRORS.get(content[8], "#ERROR!")
        elif kind == _MERGED and len(content) == 16:
            top, bottom, left, right = struct.unpack("<4I", content)
            markings.merged.append(((top, left), (bottom, right)))
    return markings


def _records(part: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each record of an xlsb part. Its kind and length come first, in bytes of seven bits."""
    at = 0

    def number() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 28, 7):
            value, at = value | (part[at] & 127) << shift, at + 1
            if part[at - 1] < 128:
                break
        return value

    while at < len(part):
        kind, length = number(), number()
        yield kind, part[at : at + length]
        at += length


def _ods_markings(archive: zipfile.ZipFile, sheet: int) -> Markings:
    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_TABLE}number-{what}", 1))

    markings, table, top = Markings(), 0, 0
    with archive.open("content.xml") as content:
        for _, element in ElementTree.iterparse(content):
            table += element.tag == f"{_TABLE}table"
            if element.tag != f"{_TABLE}table-row":
                continue
            if table == sheet:
                rows, left = range(top, top + count(element, "rows-repeated")), 0
                for cell in element:
                    columns = range(left, left + count(cell, "columns-repeated"))
                    height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
                    is_error = cell.get(f"{_CALC}value-type") == "error"
                    if (is_error or height * width > 1) and len(rows) * len(columns) < MOST_REPEATS:
                        for row, column in product(rows, columns):
                            last = row + height - 1, column + width - 1
                            markings.merged.append(((row, column), last))
                            if is_error:
                                markings.errors[row, column] = "".join(cell.itertext())
                    left = columns.stop
                top = rows.stop
            element.clear()
    return markings
