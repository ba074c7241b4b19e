"""Labels and domains that are a common one, mistyped. Each would become a class or a site."""

import difflib
import re

import numpy as np

from datjax.data.tabular.cells import Coded, key
from datjax.data.tabular.sheets import Sheet, row_numbers
from datjax.errors import UserError

MOST_ROWS, FEWEST_ROWS = 2, 20  # of the mistyped value, and of the one that was meant
SHORTEST_WORD = 5  # shorter ones differ by a letter on purpose, as in "grade A" or "type III"


def refuse_typos(sheet: Sheet, role: str, coded: Coded) -> None:
    """Stop at a value of a row or two that is one slip of the keyboard from a common value."""
    if sheet.guesses or sheet.verbatim:
        return
    counts = np.bincount(coded.codes[coded.codes >= 0], minlength=len(coded.names))
    common = [coded.names[number] for number in np.flatnonzero(counts >= FEWEST_ROWS)]
    for number in np.flatnonzero(counts <= MOST_ROWS):
        name = coded.names[number]
        # A name that is as near to several, as sitec is to sitea and siteb, is one of a series.
        if len(near := [other for other in common if _is_slip(name, other)]) == 1:
            raise UserError(
                f"The {role} {name!r} is only in "
                f"{row_numbers(sheet.rows[coded.codes == number].tolist())} of {sheet.origin}, and "
                f"looks like {near[0]!r} mistyped. Mend it, or if it is meant, pass --verbatim."
            )


def _words(name: str) -> list[str]:
    """Return a name's words, of which a capital may begin the next, as in siteA."""
    return key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).split()


def _is_slip(typed: str, meant: str) -> bool:
    """Return whether one letter of one long word is wrong, missing, added or out of place."""
    if abs(len(typed) - len(meant)) > 1 or len(_words(typed)) != len(_words(meant)):
        return False
    differing = [(a, b) for a, b in zip(_words(typed), _words(meant), strict=True) if a != b]
    if len(differing) != 1:
        return False
    ((word, right),) = differing
    if len(right) < SHORTEST_WORD or not (word + right).isalpha():
        return False
    shared = sum(
        part.size for part in difflib.SequenceMatcher(None, word, right).get_matching_blocks()
    )
    return shared >= max(len(word), len(right)) - 1
