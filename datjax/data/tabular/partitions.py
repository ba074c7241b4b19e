"""Columns that divide a table's rows: several as one, dates by period, and an official split."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from datjax.data.tabular.cells import Coded, code, key
from datjax.data.tabular.sheets import Sheet
from datjax.errors import UserError, choose
from datjax.phrases import counted, some
from datjax.terms import option

TRAIN, VAL, TEST = ROLES = "train", "val", "test"
USUAL = {"train": TRAIN, "training": TRAIN, "test": TEST, "testing": TEST}
USUAL |= dict.fromkeys(["val", "valid", "validation", "dev"], VAL)
YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.](\d\d?)(?:[-/.]\d\d?)?|(\d\d)\d\d)?(?:[ T].*)?")
YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})(?:[ T,].*)?")


def combined(sheet: Sheet, names: Sequence[str]) -> Coded:
    """Each row's values in these columns, with / between. With an empty one, it has none."""
    first, *others = map(sheet.coded, names)
    if not others:
        return first
    columns = [np.array([*coded.names, ""], object)[coded.codes] for coded in (first, *others)]
    rows = list(zip(*columns, strict=True))
    joined = {values: "/".join(values) * all(values) for values in dict.fromkeys(rows)}
    if twice := [name for name, count in Counter(joined.values()).items() if name and count > 1]:
        raise UserError(
            f"Different values of the columns {some(list(map(repr, names)))} of {sheet.origin} "
            f"join to {twice[0]!r}. Replace the / in them."
        )
    return code([joined[values] for values in rows])


def by_period(dates: Coded, period: str, origin: str) -> Coded:
    """Named 2024, 2024-Q1 or 2024-03, which puts them in order."""
    spelt = [YEAR_LAST.fullmatch(name) for name in dates.names]
    could_be_months = [i for i in (1, 3) if all(int(m[i]) <= 12 for m in spelt if m)]
    if any(m and m[2] == "." for m in spelt):
        could_be_months = [3]

    def named(text: str, year_last: re.Match[str] | None) -> str:
        if year_last:
            year, months = year_last[4], [int(year_last[i]) for i in could_be_months]
        elif found := YEAR_FIRST.fullmatch(text):
            year, months = found[1], [int(found[2] or found[3] or period == "year")]
        else:
            year, months = "", []
        if not months or not all(1 <= month <= 12 for month in months):
            raise UserError(f"For --period, {origin} must hold dates such as 2024-03-31: {text!r}.")
        forms = ({"year": "", "quarter": f"-Q{(m + 2) // 3}", "month": f"-{m:02}"} for m in months)
        first, *others = {form[period] for form in forms}
        if others:
            raise UserError(
                f"{origin} holds {text!r}, and no date there tells the day from the month. Write "
                "dates as 2024-03-31."
            )
        return year + first

    periods = code(list(map(named, dates.names, spelt)))
    return Coded(periods.names, np.append(periods.codes, np.int32(-1))[dates.codes])


def row_roles(split: Coded, mapping: Sequence[str], origin: str) -> tuple[np.ndarray, list[str]]:
    """Each row's role, or "" for none; and notes. An entry of `mapping` is like `train=0`."""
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
            f"{some(split.names, 10)}. Say which is which, as in "
            f"{option('split_roles', 'train=A,val=B,test=C')}."
        )
    if unused := int((roles == "").sum()):
        names = [repr(name) for name in split.names if name not in known] or ["empty"]
        notes.append(f"Left out {counted(unused, 'row')} whose split is {some(names)}.")
    return roles, notes


def official_domains(domain: Coded, roles: np.ndarray, origin: str) -> Coded:
    """The training rows keep their domains. The others become the domains `val` and `test`."""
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
    known: dict[str, str] = {}
    for role, _, value in (entry.partition("=") for entry in mapping):
        role = choose(USUAL.get(key(role), role), ROLES, "role of a split:")
        value = choose(value.strip(), values, f"value in the split of {origin}:")
        if known.setdefault(value, role) != role:
            raise UserError(f"--split-roles gives {value!r} two roles.")
    return known
