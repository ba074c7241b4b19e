"""Patterns, in RE2's syntax, for the texts that a table's reader takes for a category.

ONNX cannot normalise a text, so a pattern lists every way to write each of its letters.
"""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from datjax.data.tabular.cells import TRUTHS, key
from datjax.data.tabular.codes import MIDNIGHT, unambiguous

SPACE = r"[\s\pZ]"
LETTERS = range(0x21, 0x10000)  # beyond these lie only the bold and italic letters of formulas
LONGEST_LIGATURE = 6  # letters that one character stands for, as ㎏ does for two


def patterns(categories: Sequence[str], verbatim: bool, guesses: bool) -> list[str]:
    """Return a pattern for each category. With `guesses`, 2134 does not stand for 02134."""
    typed = {} if guesses else {name: left for left, name in unambiguous(categories).items()}

    def forms(category: str) -> list[str]:
        written = {category, unicodedata.normalize("NFD", category)}
        exact = [f"{SPACE}+".join(map(re.escape, form.split())) for form in sorted(written)]
        if verbatim:
            return exact
        name = key(category)
        ending = f"(?:{_either('.,')}{_letter('0')}{{1,2}})?" if key(f"{name}.0") == name else ""
        others = _typed_forms(typed[category]) if category in typed else []
        return [*exact, _text(name) + ending, *others]

    return [f"{SPACE}*(?:{'|'.join(forms(name))}){SPACE}*" for name in categories]


def _typed_forms(typed: str) -> list[str]:
    """Return the patterns of the numbers or dates whose `as_typed` is this."""
    if re.fullmatch(r"\d{4}-\d\d-\d\d", typed):
        return [f"{_text(typed)}(?i:{MIDNIGHT})?"]
    if not (number := re.fullmatch(r"(-?)([0-9]+)(?:\.([0-9]+))?", typed)):
        return []
    sign, whole, fraction = number.groups("")
    zero, start = _letter("0"), _letter("-") if sign else f"{_letter('+')}?"
    endings = [f"{_text(f'.{fraction}')}{zero}*" if fraction else f"(?:{_letter('.')}{zero}+)?"]
    endings += [_text(f",{fraction:0<{width}}") for width in (1, 2) if len(fraction) <= width]
    truths = [_text(word) for word, value in TRUTHS.items() if str(value) == typed]
    return [f"{start}{zero}*{_text(whole)}(?:{'|'.join(endings)})", *truths]


def _text(name: str) -> str:
    """Return the pattern of every text with this `key`."""
    parts, spellings = [], _spellings()
    while name:
        size = next((n for n in range(LONGEST_LIGATURE, 1, -1) if name[:n] in spellings), 1)
        start, name = name[:size], name[size:]
        apart = "".join(map(_letter, start))
        parts.append(f"(?:{apart}|[{spellings[start]}])" if len(start) > 1 else apart)
    return "".join(parts)


@functools.cache
def _letter(letter: str) -> str:
    """Return the pattern of one letter in any case and width, with its accent joined or apart."""
    if letter == " ":
        return f"{SPACE}+"
    parts = unicodedata.normalize("NFD", letter)
    if len(parts) == 1:
        return _either(letter)
    return f"(?:{_either(letter)}|{''.join(map(_either, parts))})"


def _either(letters: str) -> str:
    """Return the pattern of one character that is read as any of these."""
    return f"[{''.join(re.escape(one) + _spellings().get(one, '') for one in letters)}]"


@functools.cache
def _spellings() -> dict[str, str]:
    """Return the characters that are read as some other text, by that text."""
    spellings = defaultdict[str, str](str)
    for character in map(chr, LETTERS):
        read = unicodedata.normalize("NFKC", character).casefold()
        if read != character and " " not in read:
            spellings[read] += character
    return dict(spellings)
