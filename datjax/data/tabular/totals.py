"""The row of totals that may end a table, which is no example to train on or to score."""

import re
from dataclasses import replace

import numpy as np

from datjax.data.tabular.cells import factorise, key, read_numbers
from datjax.data.tabular.sheets import Sheet

TOTAL = re.compile(r"(?:grand )?(?:total[es]?|sum|summe|gesamt|totaal|合計|合计)\W*")


def without_totals(sheet: Sheet) -> Sheet:
    """Leave out a last row that is called "Total", if it holds the sum of some column."""
    columns = sheet.columns.values()
    if sheet.guesses or len(sheet.rows) < 3:
        return sheet
    if not (any(map(_ends_in_a_caption, columns)) and any(map(_ends_in_its_sum, columns))):
        return sheet
    note = f"Left out row {sheet.rows[-1]:,}, which holds the totals."
    return replace(sheet.select(sheet.rows < sheet.rows[-1]), notes=(*sheet.notes, note))


def _ends_in_a_caption(cells: np.ndarray) -> bool:
    """Return whether the last cell says "Total", and that is not one of the column's values."""
    last = key(cells[-1])
    return bool(TOTAL.fullmatch(last)) and last not in map(key, factorise(cells[:-1])[1])


def _ends_in_its_sum(cells: np.ndarray) -> bool:
    reading = read_numbers(cells)
    columns = (numbers[reading.codes] for numbers in reading.numbers.values())
    return any(c[-1] != 0 and np.isclose(np.nansum(c[:-1]), c[-1], 1e-3) for c in columns)
