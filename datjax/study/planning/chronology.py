"""The order in time of domains, as far as their names show it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
YEAR = r"(19|20)\d\d"


class Order(NamedTuple):
    """The likeliest order in time, and whether the names leave no doubt of it."""

    places: list[int]  # of the names, from the earliest on
    is_sure: bool


def order_in_time(names: Sequence[str]) -> Order:
    """Sort names that differ only in their numbers by those numbers: batch2, then batch10."""
    parts = [re.split(r"(\d+)", name) for name in names]
    keys = [[int(p) if i % 2 else p.casefold() for i, p in enumerate(split)] for split in parts]
    places = sorted(range(len(keys)), key=keys.__getitem__)
    numbers = [split[1::2] for split in parts]
    are_alike = len({tuple(key[::2]) for key in keys}) == 1 and all(numbers)
    is_sure = are_alike and _largest_unit_comes_first(numbers)
    if all(map(NUMBER.fullmatch, names)):
        # Numbers are in order already, though 2020.2 may be a month before 2020.11.
        if "." in "".join(names):
            is_sure = is_sure and places == sorted(places)
        else:
            is_sure = _largest_unit_comes_first(numbers)
        places = sorted(places) if len(set(map(float, names))) == len(places) else places
    return Order(places, is_sure)


def _largest_unit_comes_first(numbers: Sequence[Sequence[str]]) -> bool:
    """Return whether no name can be a date with its month or day before its year."""

    def are_all(pattern: str) -> bool:
        return all(re.fullmatch(pattern, of_name[0]) for of_name in numbers)

    if len(numbers[0]) > 1:
        return are_all(r"\d{4}")
    if are_all(r"\d{5,8}"):  # as in 202311, 112023 or 311223
        return are_all(rf"{YEAR}\d\d(\d\d)?") and not are_all(rf"\d+{YEAR}")
    return not are_all(r"(0[1-9]|1[0-2])\d\d")  # as in 1123, for November 2023
