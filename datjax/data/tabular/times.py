"""Dates as days since 1970, and times of day and durations as days."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import product

import numpy as np

from datjax.data.domains import TimeForm
from datjax.data.tabular.cells import Coded, NumberReading, Styled, code, text
from datjax.data.tabular.numbers import cell_in
from datjax.data.tabular.sheets import Sheet
from datjax.errors import UserError

HOUR, DAY = 3600, 86_400
EITHER_CENTURY = range(40, 69)  # years of two digits, which POSIX would put far in the future
MORNING = 6  # the hour from which clock times are commoner than durations
SAMPLE = 200  # distinct cells that tell whether a column holds times
MONTHS = "january february march april may june july august september october november december"
_MONTH = {n[:end]: i for i, n in enumerate(MONTHS.split(), 1) for end in (3, 4, None)}
_NAME = rf"(?P<m>{'|'.join(_MONTH)})\.?"
_CLOCK = r"(?P<H>\d{1,6}):(?P<M>[0-5]\d)(?::(?P<S>[0-5]\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
_ZONE = r" ?(?P<zone>z|[a-z]{2,5})?(?:(?P<sign>[+-])(?P<zH>\d\d):?(?P<zM>\d\d)?)?"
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
_ZONED_CLOCK = re.compile(rf"{_CLOCK} ?(?P<zone>[a-z]{{2,3}}t|utc|z|mes?z)")
_RATIO = re.compile(r"\d:\d+")  # a titre of 1:40 is no sign of a clock
NO_ORDER = "and no date there tells the day from the month. Write dates as 2024-03-31"

# A time's style is its zone's name, or one of these. Those that are examples have no zone.
UNIVERSAL, OFFSET = "UTC", "+01:00"
CLOCK, WITH_SECONDS, LONG = "14:30", "0:45:00", "45:00"
_SUMMER = {"CEST": "CET", "EEST": "EET", "WEST": "WET", "MESZ": "MEZ", "BST": UNIVERSAL}

Parts = dict[str, str]  # of one cell, by the names in the patterns; empty if it fits none


def time_form(reading: NumberReading, guesses: bool) -> TimeForm | None:
    """Return whether most of a column is dates or times, or None if it is neither."""
    sample = [_written(reading.distinct[i]) for i in np.flatnonzero(~reading.missing)[:SAMPLE]]
    if 2 * sum(bool(date_parts(cell)) for cell in sample) > len(sample):
        return "date"
    clocks = [cell for cell in sample if _span_parts(cell, guesses)]
    is_time = 2 * len(clocks) > len(sample) and not all(map(_RATIO.fullmatch, clocks))
    return "time" if is_time else None


def days_of(
    sheet: Sheet,
    name: str,
    reading: NumberReading,
    form: TimeForm,
    remedy: str,
    trained: Sequence[str] = (),
) -> tuple[Styled, TimeForm]:
    """Return each row in days, and the order of day and month in the column, or else `form`.

    The cells must be comparable with each other, and with the styles that were `trained` on.
    """
    written = map(_written, reading.distinct)
    cells = [_span_parts(c, sheet.guesses) if form == "time" else date_parts(c) for c in written]
    styles = code(["" if sheet.guesses else _style(parts, form) for parts in cells])
    styles = Coded(styles.names, styles.codes[reading.codes])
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
    for is_doubtful, doubt in doubts(cells, form, sheet.guesses, trained):
        if any(is_doubtful):
            where = cell_in(sheet, name, np.array(is_doubtful)[reading.codes])
            raise UserError(f"{where}, {doubt}. {remedy}")
    _refuse_clashes(sheet, name, styles, trained, remedy)
    is_summer = np.array([*(_in_winter(style) != style for style in styles.names), False])
    days = Styled((forms[best][reading.codes] - HOUR * is_summer[styles.codes]) / DAY, styles)
    if form == "date" and len(forms) > 1 and not any(map(np.any, faults.values())):
        if (doubtful := np.not_equal(*forms.values()) & ~reading.missing).any():
            where = cell_in(sheet, name, doubtful[reading.codes])
            raise UserError(f"{where}, {NO_ORDER}. {remedy}")
        return days, form  # the orders agree, so neither is shown
    return days, best


def _style(parts: Parts, form: TimeForm) -> str:
    """Return the style of a cell's time, or nothing for a date alone."""
    if not parts.get("H"):
        return ""
    if int(parts.get("zH") or 0) or int(parts.get("zM") or 0):
        return OFFSET
    if parts.get("sign") or parts.get("zone") in ("z", "ut", "gmt"):
        return UNIVERSAL
    if zone := parts.get("zone"):
        return zone.upper()
    if form == "time" and parts["S"]:
        return WITH_SECONDS
    return LONG if int(parts["H"]) > 24 else CLOCK


def _in_winter(style: str) -> str:
    """Return the zone that is an hour behind a zone of summer time, or else `style` itself."""
    return _SUMMER.get(style) or re.sub(r"(?<=.)DT$", "ST", style)


def _are_comparable(one: str, other: str) -> bool:
    """Return whether times of two styles lie on one scale.

    A zone's name may stand for several offsets, so such a time is taken as it is written. That
    agrees with a time that names no zone, and with the same zone's summer time less an hour.
    """
    zones = {one, other} - {CLOCK, WITH_SECONDS, LONG}
    if not zones:
        return {one, other} != {WITH_SECONDS, LONG}
    if not zones >= {one, other}:
        [zone] = zones
        return zone != OFFSET and zone == _in_winter(zone)
    winter = set(map(_in_winter, zones))
    return len(winter) == 1 or winter == {UNIVERSAL, OFFSET}


def _refuse_clashes(
    sheet: Sheet, name: str, styles: Coded, trained: Sequence[str], remedy: str
) -> None:
    """Refuse a time that cannot be compared with the column's others, or with those of training."""
    for others, where in ((styles.names, "elsewhere"), (trained, "in training")):
        for (number, style), other in product(enumerate(styles.names), others):
            if _are_comparable(style, other):
                continue
            has = {OFFSET: "offsets", CLOCK: "no zone"}.get(other, other)
            doubt = f"which may be of another zone: {where} the column has {has}. Write all times "
            doubt += "in one zone, or each with its offset, as in 2024-03-31 14:30+02:00"
            if {style, other} == {WITH_SECONDS, LONG}:
                doubt = f"and {where} the column has times like {other}. Write all as 0:45:00"
            raise UserError(f"{cell_in(sheet, name, styles.codes == number)}, {doubt}. {remedy}")


def doubts(
    cells: Sequence[Parts], form: TimeForm, guesses: bool, trained: Sequence[str] = ()
) -> Iterator[tuple[list[bool], str]]:
    """Yield masks of the cells that can be read but may mean something else, each with why."""
    if form == "time":
        if hours := [int(span["H"]) for span in cells if span.get("S")]:
            # Where only the first hours have seconds, 12:10 beside 1:00:10 may be a race's minutes.
            is_clock = max(hours) >= MORNING or any(s.get("half") or s.get("zone") for s in cells)
            is_settled = guesses or is_clock or {CLOCK, WITH_SECONDS} <= set(trained)
            most = 24 if is_settled else max(hours)
            is_long = [bool(span) and not span["S"] and int(span["H"]) > most for span in cells]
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
    if not guesses:  # a birth in 1938 is as likely as a plan for 2038
        earliest = np.fmin.reduce(list(by_order(short, form).values()))
        is_future = earliest > datetime.now(UTC).timestamp() + DAY
        yield (
            is_future.tolist(),
            "which lies in the future or a century before. Write years in full",
        )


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


def _span_parts(cell: str, guesses: bool) -> Parts:
    """Return the parts of a time of day or a duration."""
    match = _SPAN.fullmatch(cell) or (not guesses and _ZONED_CLOCK.fullmatch(cell))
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
