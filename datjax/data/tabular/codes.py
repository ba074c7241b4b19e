"""Codes that look like something else: 02134 like a number, and the region NA like a gap.

Other tools are misled in the same way, so a code may return to a model in another spelling.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np

from datjax.data.options import DataOptions
from datjax.data.tabular.cells import (
    MISSING,
    TRUTHS,
    Coded,
    Merged,
    NumberReading,
    code,
    factorise,
    key,
    spelling,
)
from datjax.data.tabular.numbers import cell_in
from datjax.data.tabular.sheets import Sheet
from datjax.errors import UserError
from datjax.support.former_rules import Former

POSTCODE = re.compile(r"(?i)(?:^|[\W_])(?:(?:zip|post|postal)[ _-]?code|zip|plz)$")
YES_OR_NO = {*TRUTHS, "yes", "no", "y", "n"}
ANSWERS = {*TRUTHS, "yes", "no", "ok", "on", "off"}  # short words that are no codes
LONGEST_ACRONYM = 5  # LATAM
SLIPS = 0.02  # of a quantity's cells, which may have a leading zero by accident
MIDNIGHT = r"[ t]00:00(?::00(?:\.0+)?)?"
FLOAT32_DIGITS = 9  # that any float32 needs at most

_LEADING_ZERO = re.compile(r"\s*0\d")
_ALLELES = re.compile(r"(?i)(?:([a-z])\1)+")
_DIGITS = re.compile(r"(?P<sign>[-+−]?)(?P<whole>\d+)(?:[.,](?P<fraction>\d+))?")
_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+|,[0-9]{1,2})?(?:e[-+][0-9]{2})?")
_DATE = re.compile(rf"(\d{{4}}-\d\d-\d\d){MIDNIGHT}")


def are_codes(sheet: Sheet, name: str, reading: NumberReading) -> bool:
    """Return whether a column's numbers are codes, by their leading zeros or by its name."""
    if sheet.guesses:
        return False
    if POSTCODE.search(name) and not (reading.numbers["."] % 1 > 0).any():
        return True
    if isinstance(reading.distinct, np.ndarray) and reading.distinct.dtype.kind in "iuf":
        return False
    if not any(isinstance(cell, str) and _LEADING_ZERO.match(cell) for cell in reading.distinct):
        return False
    matches = [_DIGITS.fullmatch(spelling(cell)) for cell in reading.distinct]
    cells = list(filter(None, matches))
    padded = max((len(c["whole"]) for c in cells if _LEADING_ZERO.match(c["whole"])), default=0)
    decimals = {len(cell["fraction"] or "") for cell in cells}
    if not padded or any(cell["sign"] for cell in cells):
        return False
    if padded == 2:  # 07 beside 8 is a way of typing
        return decimals == {0} and all(len(cell["whole"]) > 1 for cell in cells)
    # An instrument that pads 008.5 writes as many decimals each time, unlike the diagnosis 008.45.
    if decimals != {0} and len(decimals) == 1:
        return False
    wholes = [match["whole"] if match else "" for match in matches]
    is_padded = np.array([bool(_LEADING_ZERO.match(whole)) for whole in wholes])[reading.codes]
    is_bare = np.array([0 < len(whole) < padded for whole in wholes])[reading.codes] & ~is_padded
    if not is_bare.any():
        return True
    if is_padded.sum() <= min(is_bare.sum(), max(1, SLIPS * len(is_padded))):
        return False
    raise UserError(
        f"{cell_in(sheet, name, is_padded)}, like a code, but other numbers there are shorter and "
        "have no leading zero. Pass the column to --categorical or --numeric."
    )


def are_alleles(names: Sequence[str] | None) -> bool:
    """Return whether there are categories, and each of them is pairs of letters such as Aa."""
    return any(names or ()) and all(map(_ALLELES.fullmatch, filter(None, names or ())))


def are_genotypes(coded: Coded) -> bool:
    """Return whether categories are pairs of alleles, in which case tells AA from Aa and aa."""
    if not isinstance(coded, Merged) or not are_alleles(coded.names):
        return False
    spellings = set(coded.spellings[coded.codes >= 0])
    return any(not (cell.isupper() or cell.islower()) for cell in spellings)


def gap_markers(sheet: Sheet, name: str) -> frozenset[str]:
    """Return the markers of a gap in a column of categories. Among EU and AS, NA is none."""
    if sheet.guesses:
        return MISSING
    cells = {spelling(cell) for cell in factorise(sheet.columns[name])[1] if isinstance(cell, str)}
    others = [cell for cell in cells if cell.casefold() not in MISSING]

    def is_code(marker: str) -> bool:
        has_its_case = {"NA": str.isupper, "Na": str.istitle, "na": str.islower}[marker]
        longest = LONGEST_ACRONYM if marker.isupper() else len(marker)
        short = [c for c in others if c.isalpha() and has_its_case(c) and len(c) <= longest]
        shortest = 1 if marker.istitle() else 2  # beside M and F, NA is what R writes
        has_peer = any(len(cell) >= shortest and cell.casefold() not in ANSWERS for cell in short)
        return has_peer and 2 * len(short) > len(others)

    return MISSING - {"na"} if any(map(is_code, cells & {"NA", "Na", "na"})) else MISSING


def without_gap_labels(label: Coded, options: DataOptions, classes: Iterable[str] = ()) -> Coded:
    """Empty the labels such as NA, if all others are numbers or answers. R writes a gap so.

    Those stay that the options name, or that are `classes` of a model. Among words, NA is a word.
    """
    markers = [name for name in label.names if key(name) in MISSING]
    if not markers or options.verbatim or Former.GUESSED_CELLS in options.former_rules:
        return label
    for other in map(key, set(label.names).difference(markers)):
        is_number = _NUMBER.fullmatch(other) and not _LEADING_ZERO.match(other)
        if not (is_number or other in YES_OR_NO):
            return label
    gaps = MISSING - set(map(key, (*classes, *options.negative, options.positive)))
    names, numbers = code([*("" if key(name) in gaps else name for name in label.names), ""])
    return Coded(names, numbers[label.codes])


def as_typed(name: str) -> str:
    """Return what is left of a name once a tool has taken it for a number or a date.

    So 02134 gives 2134, 2.50 gives 2.5, True gives 1, and a date loses a time of 00:00.
    """
    name = key(name)
    if midnight := _DATE.fullmatch(name):
        return midnight[1]
    if not _NUMBER.fullmatch(name):
        return str(TRUTHS.get(name, name))
    digits = f"{Decimal(name.replace(',', '.')):f}"
    if "." not in digits:
        return digits
    number = float(digits)
    if len(digits) > FLOAT32_DIGITS and abs(number) < 2**24 and number == float(np.float32(number)):
        digits = np.format_float_positional(np.float32(number))  # 0.1 in float32, written in full
    return digits.rstrip("0").rstrip(".")


def unambiguous(known: Sequence[str]) -> dict[str, str]:
    """Return the known names by their `as_typed`, except those that another shares."""
    typed = {name: as_typed(name) for name in known if name}
    counts = Counter(typed.values())
    return {left: name for name, left in typed.items() if counts[left] == 1}


def respellings(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """Return the one known name that each of `names` stands for, where there is one."""
    typed = {name: as_typed(name) for name in names}
    by_typed = unambiguous(known) if typed else {}
    return {name: by_typed[left] for name, left in typed.items() if left in by_typed}
