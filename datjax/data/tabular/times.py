"""Dates as days since 1970, and times of day and durations as days."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from datjax.data.domains import TimeForm
from datjax.data.tabular.cells import NumberReading, text
from datjax.data.tabular.numbers import cell_in
from datjax.data.tabular.sheets import Sheet
from datjax.errors import UserError

DAY = 86_400
EITHER_CENTURY = range(40, 69)  # years of two digits, which POSIX would put far in the future
SAMPLE = 200  # distinct cells that tell whether a column holds times
MONTHS = "january february march april may june july august september october november december"
_MONTH = {n[:end]: i for i, n in enumerate(MONTHS.split(), 1) for end in (3, 4, None)}
_NAME = rf"(?P<m>{'|'.join(_MONTH)})\.?"
_CLOCK = r"(?P<H>\d{1,6}):(?P<M>[0-5]\d)(?::(?P<S>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
# A zone's name may stand for several offsets, so a time with only a name is taken as it is written.
_ZONE = r" ?(?:z|[a-z]{2,5})?(?:(?P<sign>[+-])(?P<zH>\d\d):?(?P<zM>\d\d)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DATES = [
    re.compile(rf"{_WEEKDAY}{date}(?:,?[ t:]{_CLOCK}{_ZONE})?")
    for date in (
        r"(?P<y>\d{4})([-/.:])(?P<m>\d\d?)\2(?P<d>\d\d?)",
        r"(?P<y>\d{4})[年년] ?(?P<m>\d\d?)[月월](?: ?(?P<d>\d\d?)[日일])?",
        r"(?P<m>0?[1-9]|1[0-2])/(?P<y>(?:19|20)\d\d)",
        r"(?P<y>\d{4})[- ]?q(?P<q>[1-4])",
        r"q(?P<q>[1-4])[-/ ](?P<y>\d{4})",
        rf"{_NAME}(?P<or_day>-)(?P<y>\d\d)",
        r"(?P<y>\d{4})-(?P<m>0[1-9]|1[0-2])",
        r"(?P<a>\d\d?)(?P<between>[-/.])(?P<b>\d\d?)(?P=between)(?P<y>\d{4})",
        r"(?P<a>\d\d?)(?P<between>/)(?P<b>\d\d?)/(?P<y>\d\d)",
        r"(?P<a>\d\d)(?P<between>[-.])(?P<b>\d\d)(?P=between)(?P<y>\d\d)",
        rf"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?{_NAME},?[-/ ]?(?P<y>\d{{4}}|\d\d)",
        rf"{_NAME}[- ](?:(?P<d>\d\d?)(?:st|nd|rd|th)?,?[- ])?(?P<y>\d{{4}})",
    )
] + [
    re.compile(rf"{_WEEKDAY}{_NAME} (?P<d>\d\d?) {_CLOCK}{_ZONE} (?P<y>\d{{4}})"),
    re.compile(
        r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)t(?P<H>\d\d)(?P<M>[0-5]\d)(?P<S>[0-5]\d)?" + _ZONE
    ),
]
_SPAN = re.compile(rf"(?:(?P<days>-?\d{{1,9}}) days?,? \+?)?{_CLOCK}")
_RATIO = re.compile(r"\d:\d+")  # a titre of 1:40 is no sign of a clock
NO_ORDER = "and no date there tells the day from the month. Write dates as 2024-03-31"

Parts = dict[str, str]  # of one cell, by the names in the patterns; empty if it fits none


def time_form(reading: NumberReading) -> TimeForm | None:
    """Return whether most of a column is dates or times, or None if it is neither."""
    sample = [_written(reading.distinct[i]) for i in np.flatnonzero(~reading.missing)[:SAMPLE]]
    if 2 * sum(bool(date_parts(cell)) for cell in sample) > len(sample):
        return "date"
    clocks = [cell for cell in sample if _SPAN.fullmatch(cell)]
    is_time = 2 * len(clocks) > len(sample) and not all(map(_RATIO.fullmatch, clocks))
    return "time" if is_time else None


def days_of(
    sheet: Sheet, name: str, reading: NumberReading, form: TimeForm, remedy: str
) -> tuple[np.ndarray, TimeForm]:
    """Return each row in days, and the order of day and month in the column, or else `form`."""
    parts_of = _span_parts if form == "time" else date_parts
    cells = [parts_of(_written(cell)) for cell in reading.distinct]
    forms: dict[TimeForm, np.ndarray]
    if form == "time":
        forms = {form: np.array([_seconds(span) if span else np.nan for span in cells])}
    else:
        forms = by_order(cells, form)
    faults = {order: np.isnan(seconds) & ~reading.missing for order, seconds in forms.items()}
    best = min(forms, key=lambda order: (faults[order].sum(), order != form))
    if faults[best].any():
        example = "time such as 14:30" if form == "time" else "date such as 2024-03-31"
        where = cell_in(sheet, name, faults[best][reading.codes])
        raise UserError(f"{where}, which is no {example}. {remedy}")
    for is_doubtful, doubt in doubts(cells, form):
        if any(is_doubtful):
            where = cell_in(sheet, name, np.array(is_doubtful)[reading.codes])
            raise UserError(f"{where}, {doubt}. {remedy}")
    if form == "date" and len(forms) > 1 and not any(map(np.any, faults.values())):
        if (doubtful := np.not_equal(*forms.values()) & ~reading.missing).any():
            where = cell_in(sheet, name, doubtful[reading.codes])
            raise UserError(f"{where}, {NO_ORDER}. {remedy}")
        return forms[best][reading.codes] / DAY, form  # the orders agree, so neither is shown
    return forms[best][reading.codes] / DAY, best


def doubts(cells: Sequence[Parts], form: TimeForm) -> Iterator[tuple[list[bool], str]]:
    """Yield masks of the cells that can be read but may mean something else, each with why."""
    if form == "time":
        if any(span.get("S") for span in cells):
            is_long = [bool(span) and not span["S"] and int(span["H"]) > 24 for span in cells]
            yield is_long, "which may be hours or minutes. Write every time as 0:45:00"
        return
    short = [date if len(date.get("y", "")) == 2 else {} for date in cells]
    in_either = [bool(date) and int(date["y"]) in EITHER_CENTURY for date in short]
    yield in_either, "which may be of either century. Write years with four digits"
    or_day = ["or_day" in date and int(date["y"]) <= 31 for date in short]
    yield or_day, "which may end in a day or a year. Write it as 2024-03-31"
    # Read the wrong way round, the days of 24-01-15 and 24-01-16 become years.
    three = [date for date in short if "a" in date]
    first, last = ({date[part] for date in three} for part in "ay")
    could_be = all(len(d["a"]) == 2 and int(d["b"]) <= 12 and 1 <= int(d["y"]) <= 31 for d in three)
    # Monthly dates look so too, and with other signs than hyphens those are the commoner.
    is_likely = len(last) > 20 or all(date["between"] == "-" for date in three)
    if form == "date" and could_be and is_likely and len(first) < len(last):
        yield ["a" in date for date in short], "whose year may come first. Write it as 2024-03-31"


def by_order(cells: Sequence[Parts], form: TimeForm) -> dict[TimeForm, np.ndarray]:
    """Return the seconds of each date, under each order of day and month that it may have."""
    seconds, between = np.full((2, len(cells)), np.nan), set()
    for i, date in enumerate(cells):
        if "between" in date:
            between.add(date["between"])
            seconds[:, i] = _moment(date, date["a"], date["b"]), _moment(date, date["b"], date["a"])
        elif date:
            month = date.get("m") or str(3 * int(date["q"]) - 2)
            seconds[:, i] = _moment(date, date.get("d") or "1", month)
    if between - {"."}:
        return {"day first": seconds[0], "month first": seconds[1]}
    return {"day first" if between else form: seconds[0]}  # nobody writes 12.31.2024


def _written(cell: object) -> str:
    return text(cell).casefold()


def date_parts(cell: str) -> Parts:
    """Return the parts of a date in lower case, by the first pattern that it fits."""
    match = next(filter(None, (pattern.fullmatch(cell) for pattern in _DATES)), None)
    return match.groupdict() if match else {}


def without_clock(date: Parts) -> Parts:
    """Return a date's day as it is written, with no time and no zone."""
    return date and date | dict.fromkeys(("H", "zH", "zM"), "")


def _span_parts(cell: str) -> Parts:
    """Return the parts of a time of day or a duration."""
    match = _SPAN.fullmatch(cell)
    return match.groupdict() if match else {}


def _moment(date: Parts, day: str, month: str) -> float:
    """Return the seconds since 1970 in UTC, or NaN if there is no such day."""
    year = int(date["y"])
    if len(date["y"]) == 2:
        year += 1900 if year >= EITHER_CENTURY.stop else 2000
    try:
        midnight = datetime(year, _MONTH.get(month) or int(month), int(day), tzinfo=UTC)
    except ValueError:
        return math.nan
    zone = 3600 * int(date["zH"] or 0) + 60 * int(date["zM"] or 0)
    local = midnight.timestamp() + (_seconds(date) if date["H"] else 0)
    return local + zone if date["sign"] == "-" else local - zone


def _seconds(clock: Parts) -> float:
    """Return a time of day or a duration in seconds."""
    hours = int(clock["H"])
    if clock.get("half"):
        hours = hours % 12 + 12 * (clock["half"] == "pm")
    seconds = 3600 * hours + 60 * int(clock["M"]) + float((clock["S"] or "0").replace(",", "."))
    return DAY * int(clock.get("days") or 0) + seconds
