"""Columns that divide a table's rows: several as one, dates by period, and an official split."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np

from datjax.data.tabular.cells import Coded, code, key
from datjax.data.tabular.sheets import Sheet
from datjax.data.tabular.times import NO_ORDER, by_order, date_parts, doubts, without_clock
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, counted, option
from datjax.support.names import choose

TRAIN, VAL, TEST = ROLES = "train", "val", "test"
USUAL = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
USUAL |= dict.fromkeys(["val", "valid", "validation", "dev"], VAL)
YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.](\d\d?)(?:[-/.]\d\d?)?|(\d\d)\d\d)?(?:(?:T| (?!Q)).*)?")
DOTTED_MONTH = re.compile(r"\d{4}\.(\d\d?)")


def combined(sheet: Sheet, names: Sequence[str]) -> Coded:
    """Join each row's values in these columns with /. A row with an empty cell has no value."""
    return joined({name: sheet.coded(name) for name in names}, sheet.origin)


def joined(by_name: Mapping[str, Coded], origin: str) -> Coded:
    """Do the work of `combined` on columns that have been read."""
    first, *others = by_name.values()
    if not others:
        return first
    columns = [np.array([*coded.names, ""], object)[coded.codes] for coded in (first, *others)]
    rows = list(zip(*columns, strict=True))
    names = {values: "/".join(values) if all(values) else "" for values in dict.fromkeys(rows)}
    if twice := [name for name, count in Counter(names.values()).items() if name and count > 1]:
        raise UserError(
            f"Different values of the columns {abbreviate_list(list(map(repr, by_name)))} of "
            f"{origin} join to {twice[0]!r}. Replace the / in them."
        )
    return code([names[values] for values in rows])


def by_period(dates: Coded, period: str, origin: str, guesses: bool = False) -> Coded:
    """Return each date's period, named as 2024, 2024-Q1 or 2024-03, which puts them in order."""
    names = dates.names if guesses or period == "year" else _with_octobers(dates.names, origin)
    cells = [without_clock(date_parts(_with_day(name, period).casefold())) for name in names]
    orders = list(by_order(cells, "date").values())
    unread = min(map(np.isnan, orders), key=np.sum)
    if unread.any():
        text = dates.names[unread.argmax()]
        raise UserError(f"For --period, {origin} must hold dates such as 2024-03-31: {text!r}.")
    first, *others = (
        [_period(second, period) for second in seconds]
        for seconds in orders
        if not np.isnan(seconds).any()
    )
    unlike = ((np.not_equal(first, other).tolist(), NO_ORDER) for other in others)
    for is_doubtful, why in (*doubts(cells, "date", guesses), *unlike):
        if any(is_doubtful):
            raise UserError(f"{origin} holds {dates.names[is_doubtful.index(True)]!r}, {why}.")
    periods = code(first)
    return Coded(periods.names, np.append(periods.codes, np.int32(-1))[dates.codes])


def _with_octobers(dates: Sequence[str], origin: str) -> Sequence[str]:
    """Restore the zero that 2024.10 has lost as a number, if the other months show that it has."""
    months = {date: match[1] for date in dates if (match := DOTTED_MONTH.fullmatch(date))}
    written = set(months.values())
    if "1" not in written or "10" in written:
        return dates
    is_padded, is_bare = any(m[0] == "0" for m in written), any(m in written for m in "23456789")
    if is_padded and not is_bare:
        return [f"{date}0" if months.get(date) == "1" else date for date in dates]
    if is_bare and not (is_padded or written & {"11", "12"}):
        return dates
    doubtful = next(date for date, month in months.items() if month == "1")
    raise UserError(
        f"{origin} holds {doubtful!r}, which may be January, or October without its zero. Write "
        "months as 2024-10."
    )


def _with_day(date: str, period: str) -> str:
    """Rewrite a date that begins with its year as the first day of its month.

    In a column that is known to hold dates, 20240331 and 2024.03 can be nothing else. A year alone
    gets a valid month only if the period is the year.
    """
    if not (match := YEAR_FIRST.fullmatch(date)):
        return date
    return f"{match[1]}-{match[2] or match[3] or int(period == 'year')}-1"


def _period(seconds: float, period: str) -> str:
    day = datetime(1970, 1, 1) + timedelta(seconds=seconds)
    forms = {"year": "", "quarter": f"-Q{(day.month + 2) // 3}", "month": f"-{day.month:02}"}
    return f"{day.year}{forms[period]}"


def row_roles(split: Coded, mapping: Sequence[str], origin: str) -> tuple[np.ndarray, list[str]]:
    """Return each row's role, or "" for none, and notes. `mapping` has entries like `train=0`."""
    notes = []
    if not mapping and list(map(key, split.names)) == ["0", "1", "2"]:
        mapping = [f"{role}={value}" for role, value in zip(ROLES, split.names, strict=True)]
        notes.append(f"The split is read as {', '.join(mapping)}. --split-roles can change that.")
    usual = {name: USUAL[key(name)] for name in split.names if key(name) in USUAL}
    known = _given_roles(mapping, split.names, origin) if mapping else usual
    roles = np.array([*(known.get(name, "") for name in split.names), ""])[split.codes]
    if not {TRAIN, TEST} <= set(roles):
        raise UserError(
            f"The split of {origin} needs rows for train and for test, and its values are: "
            f"{abbreviate_list(split.names, 10)}. Say which is which, as in "
            f"{option('split_roles', 'train=A,val=B,test=C')}."
        )
    if unused := int((roles == "").sum()):
        names = [repr(name) for name in split.names if name not in known] or ["empty"]
        notes.append(f"Left out {counted(unused, 'row')} whose split is {abbreviate_list(names)}.")
    return roles, notes


def official_domains(domain: Coded, roles: np.ndarray, origin: str) -> Coded:
    """Keep the training rows' domains, and put the other rows in the domains `val` and `test`."""
    if not {TRAIN, TEST} <= set(roles):
        raise UserError(f"The split of {origin} needs labelled rows for train and for test.")
    trained = code(np.where(roles == TRAIN, np.take(domain.names, domain.codes), "").tolist())
    if clash := [name for name in trained.names if key(name) in (VAL, TEST)]:
        raise UserError(f"With --split, no training domain of {origin} can be called {clash[0]!r}.")
    names, codes = list(trained.names), trained.codes.copy()
    for role in (role for role in (VAL, TEST) if role in roles):
        codes[roles == role] = len(names)
        names.append(role)
    return Coded(tuple(names), codes)


def _given_roles(mapping: Sequence[str], values: Sequence[str], origin: str) -> dict[str, str]:
    """Return the role that --split-roles gives to each value that it names."""
    known: dict[str, str] = {}
    for role, _, value in (entry.partition("=") for entry in mapping):
        role = choose(USUAL.get(key(role), role), ROLES, "role of a split:")
        value = choose(value.strip(), values, f"value in the split of {origin}:")
        if known.setdefault(value, role) != role:
            raise UserError(f"--split-roles gives {value!r} two roles.")
    return known
