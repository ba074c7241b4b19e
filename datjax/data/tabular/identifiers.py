"""Columns that name rows or patients, and say nothing about them.

Files are often sorted by label or by site, and a model would learn that order from such a column.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from datjax.data.options import DataOptions
from datjax.data.tabular.cells import factorise, read_numbers
from datjax.data.tabular.labels import Labels
from datjax.data.tabular.sheets import Sheet
from datjax.data.tabular.times import time_form
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, in_python

_NUMBER = r"(?:no|nr|nbr|num|number|#)\.?$"
# The name of something that may have several rows
ID_NAME = re.compile(
    rf"[a-z]I[Dd]$|(?i:(^|[\W_])(id|uuid|mrn)$|(patient|subject|participant)[\W_]*{_NUMBER})"
)
INDEX_NAME = re.compile(r"(?i)^index$|^unnamed: ")  # which repeats where frames have been joined
# The name of a row's number, or else of a quantity such as a week's number
NUMBER_NAME = re.compile(rf"(?i:^row$|#$|(^|[\W_]){_NUMBER})|[a-z](No|Nr|Number)$")

FEWEST_ROWS = 10  # fewer may all differ by chance
ALL_DIFFER = 0.98  # of the cells, which allows for a stray copy
FEWEST_VALUES, MOST_ROWS_EACH = 20, 20  # of an identifier that repeats; wards have more rows each
MOST_SKIPPED = 20  # numbers for each row that is left, where rows were sampled or removed
STRAY_VALUES, STRAY_ROWS = 2, 0.05  # that may lie in several domains by a slip


def identifier_columns(sheet: Sheet, options: DataOptions) -> dict[str, np.ndarray]:
    """Return the codes of each identifier whose type is not declared, with -1 for a gap."""
    if sheet.guesses:
        return {}
    declared = set(map(sheet.find, (*options.numeric, *options.categorical, *options.text)))
    coded = {n: _codes(n, cells) for n, cells in sheet.columns.items() if n not in declared}
    return {name: codes for name, codes in coded.items() if codes is not None}


def _codes(name: str, cells: np.ndarray) -> np.ndarray | None:
    """Return a column's codes if it is named as an identifier and has few rows for each value."""
    may_repeat = bool(ID_NAME.search(name) or INDEX_NAME.search(name))
    if not (may_repeat or NUMBER_NAME.search(name)):
        return None
    reading = read_numbers(cells)
    if (reading.numbers["."] % 1 > 0).any() or time_form(reading, guesses=False):
        return None
    codes = np.where(reading.missing[reading.codes], -1, factorise(cells)[0])
    rows, values = (codes >= 0).sum(), len(np.unique(codes[codes >= 0]))
    all_differ = rows >= FEWEST_ROWS and values >= min(ALL_DIFFER * rows, rows - 1)
    are_small = values >= FEWEST_VALUES and rows <= MOST_ROWS_EACH * values
    if reading.numeric and not ID_NAME.search(name):
        # An index or a number is a quantity, such as a Reynolds number, unless it counts rows.
        numbers = reading.numbers["."][np.isfinite(reading.numbers["."])]
        is_dense = len(numbers) > 0 and np.ptp(numbers) <= MOST_SKIPPED * values
        if not (is_dense and (all_differ or numbers.min() <= 1)):
            return None
    return codes if all_differ or (may_repeat and are_small) else None


def refuse_leaks(
    identifiers: dict[str, np.ndarray], labels: Labels, options: DataOptions, origin: str
) -> None:
    """Refuse an identifier whose rows lie in several domains, unless groups or a split are set."""
    if labels.groups is not None or options.split:
        return
    for name, codes in identifiers.items():
        is_present = codes >= 0
        pairs = np.unique(np.stack([codes, labels.domain.codes])[:, is_present], axis=1)
        shared = np.flatnonzero(np.bincount(pairs[0]) > 1)
        is_common = len(shared) > STRAY_VALUES and np.isin(codes, shared).mean() > STRAY_ROWS
        if is_common and ID_NAME.search(name):
            parts = "domains" if options.domain else "random folds"
            raise UserError(
                f"Column {name!r} of {origin} looks like an identifier, and {len(shared):,} of its "
                f"values have rows in several {parts}, so a model would be tested on some that it "
                f"has trained on. To keep such rows together, pass it to {_as_groups()}. If they "
                "have nothing in common, pass it to --ignore. If it is an input, pass it to "
                "--categorical or --numeric."
            )


def _as_groups() -> str:
    return "--group, or give its values to fit as groups" if in_python() else "--group"


def without_identifiers(sheet: Sheet, names: Sequence[str]) -> Sheet:
    """Leave out these columns with a note, unless there are no others."""
    if len(names) in (0, len(sheet.columns)):
        return sheet
    note = (
        "Looks like an identifier, and is left out: column "
        f"{abbreviate_list(list(map(repr, names)), 8)}. If it is a quantity, pass it to --numeric. "
        "If it is a category, pass it to --categorical. To keep a patient's rows together, pass it "
        f"to {_as_groups()}."
    )
    columns = {name: cells for name, cells in sheet.columns.items() if name not in names}
    return replace(sheet, columns=columns, notes=(*sheet.notes, note))
