"""The class or targets, domain and group of each row of a user's own data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datjax.data.domains import MAX_CLASSES, DomainData, fingerprint
from datjax.data.options import DataOptions, label_spellings
from datjax.data.tabular.cells import MISSING, Coded, categorise, key, lookalikes
from datjax.data.tabular.numbers import column_values
from datjax.data.tabular.quantities import Measured
from datjax.data.tabular.sheets import Sheet, row_numbers
from datjax.errors import UserError
from datjax.phrases import counted, some
from datjax.terms import option

MAX_DOMAINS = 500


class Labels(NamedTuple):
    label: Coded | Measured
    domain: Coded
    groups: np.ndarray | None = None


def make_labels(
    label: Coded | Measured, domain: Coded, group: Coded | None, options: DataOptions, origin: str
) -> Labels:
    """Applies --negative, and checks the limits."""
    label = (
        label.checked(origin) if isinstance(label, Measured) else _classes(label, options, origin)
    )
    if len(domain.names) > MAX_DOMAINS:
        raise UserError(
            f"There can be at most {MAX_DOMAINS} domains, and {origin} has {len(domain.names):,}: "
            f"{some(domain.names)}. A domain is a site or a device; for patients, use --group."
        )
    if group is None:
        return Labels(label, domain)
    groups, alone = group.codes.copy(), group.codes < 0
    groups[alone] = len(group.names) + np.arange(alone.sum())
    return Labels(label, domain, groups)


def read_labels(sheet: Sheet, options: DataOptions) -> tuple[Labels, Sheet]:
    """The labels, and the other columns that are not ignored, of the rows that have labels."""
    if options.label is None or options.domain is None:
        raise UserError(
            f"Name two columns of {sheet.origin}: the class to predict, with --label COLUMN, and "
            f"the site or source of each row, with --domain COLUMN. {sheet.contents}"
        )
    targets = label_columns(sheet, options.label, options.is_regression, "for --label")
    roles = {"domain": options.domain, "group": options.group}
    taken = {
        role: sheet.require([name], f"for --{role}")[0] for role, name in roles.items() if name
    }
    if taken["domain"] in targets:
        raise UserError(f"--label and --domain must differ, but both are {taken['domain']!r}.")
    unused = {*targets, *taken.values(), *sheet.require(options.ignore, "to --ignore")}

    notes = list(sheet.notes)
    values = read_targets(sheet, targets, options) if options.is_regression else None
    keep = has_values(sheet, targets, values) & has_values(sheet, [taken["domain"]])
    if not keep.any():
        raise UserError(
            f"No row of {sheet.origin} has a value in both {some(list(map(repr, targets)))} and "
            f"{taken['domain']!r}. Check --label and --domain."
        )
    if not keep.all():
        dropped = row_numbers(sheet.rows[~keep].tolist())
        notes.append(f"Dropped {dropped} without a label or a domain.")
        sheet = sheet.select(keep)

    coded = {
        role: categorise(sheet.columns[name], MISSING if role == "group" else frozenset())
        for role, name in (({"label": targets[0]} if values is None else {}) | taken).items()
    }
    named = {role: found for role, found in coded.items() if role != "group"}
    for role in named:
        if odd := [repr(name) for name in coded[role].names if name.casefold() in MISSING]:
            notes.append(f"The {role} {some(odd)} is kept as text. Only an empty one is missing.")
    notes += lookalike_notes(**named)
    if "group" in coded and (alone := sheet.rows[coded["group"].codes < 0].tolist()):
        notes.append(f"Without a group, each of {row_numbers(alone)} is a group of its own.")
    label = coded["label"] if values is None else Measured(tuple(targets), values[keep])
    labels = make_labels(label, coded["domain"], coded.get("group"), options, sheet.origin)
    columns = {name: cells for name, cells in sheet.columns.items() if name not in unused}
    return labels, replace(sheet, columns=columns, notes=tuple(notes))


def label_columns(sheet: Sheet, label: str | Sequence[str], several: bool, why: str) -> list[str]:
    whole, *parts = label_spellings(label)
    is_list = parts and not sheet.find(whole[0]) and (several or all(map(sheet.find, parts[0])))
    found = list(dict.fromkeys(sheet.require(parts[0] if is_list else whole, why)))
    if len(found) > 1 and not several:
        raise UserError(f"Several columns in --label need {option('task', 'regression')}.")
    return found


def read_targets(sheet: Sheet, names: Sequence[str], options: DataOptions) -> np.ndarray:
    remedy = "A regression's target must be one. Mend or empty the cell."
    return column_values(sheet, names, options.decimal, remedy)


def has_values(sheet: Sheet, names: Sequence[str], numbers: np.ndarray | None = None) -> np.ndarray:
    """Which rows have one in each of these columns, whose `numbers` may have been read."""
    if numbers is not None:
        return ~np.isnan(numbers).any(axis=1)
    return np.logical_and.reduce([categorise(sheet.columns[name]).codes >= 0 for name in names])


def lookalike_notes(**by_role: Coded) -> Iterator[str]:
    for role, coded in by_role.items():
        if pairs := lookalikes(coded.names):
            yield f"These {role}s look alike, but are kept apart: {some(pairs)}."


def labelled(x: np.ndarray, labels: Labels, *content: tuple[str, ...]) -> DomainData:
    """Rows in memory as data. `content` is whatever else tells them from other data."""
    label, domain, groups = labels
    names = [tuple(map(key, coded.names)) for coded in (label, domain)]
    y, is_class = label[1], isinstance(label, Coded)
    data = DomainData(
        domains=domain.names,
        classes=label.names if is_class else (),
        targets=() if is_class else label.names,
        x=x,
        y=y,
        domain=domain.codes,
        fingerprint=fingerprint(*names, *content, x, y, domain.codes),
        notes=tuple(_absent_classes(label, domain)) if isinstance(label, Coded) else (),
    )
    return with_groups(data, groups)


def with_groups(data: DomainData, groups: np.ndarray | None) -> DomainData:
    if groups is None:
        return data
    pairs = np.unique(groups.astype(np.int64) * len(data.domains) + data.domain)
    notes = data.notes
    if spread := int((np.bincount(pairs // len(data.domains)) > 1).sum()):
        notes += (
            f"Rows of {counted(spread, 'group')} lie in several domains. A model is then tested on "
            "groups that it has trained on, so its score may be too high.",
        )
    return replace(
        data, groups=groups, notes=notes, fingerprint=fingerprint((data.fingerprint,), groups)
    )


def _classes(label: Coded, options: DataOptions, origin: str) -> Coded:
    if options.negative:
        label = _binary(label, options.negative, origin)
    if not 2 <= len(label.names) <= MAX_CLASSES:
        raise UserError(
            f"There must be from 2 to {MAX_CLASSES:,} classes, and {origin} has "
            f"{len(label.names):,}: {some(label.names)}. Check the label. For a quantity, pass "
            f"{option('task', 'regression')}."
        )
    return label


def _binary(label: Coded, negative: tuple[str, ...], origin: str) -> Coded:
    present, chosen = set(map(key, label.names)), set(map(key, negative))
    if unknown := [repr(name) for name in negative if key(name) not in present]:
        raise UserError(
            f"{origin} has no label {some(unknown)} for --negative. Its labels are: "
            f"{some(label.names, 20)}."
        )
    if chosen == present:
        raise UserError(f"--negative names every label of {origin}. Leave out the positive ones.")
    positive = np.array([key(name) not in chosen for name in label.names], np.int32)
    name = " or ".join(name for name in label.names if key(name) in chosen)
    return Coded((name, f"not {name}"), positive[label.codes])


def _absent_classes(label: Coded, domain: Coded) -> Iterator[str]:
    present = np.zeros((len(domain.names), len(label.names)), bool)
    present[domain.codes, label.codes] = True
    for name, row in zip(domain.names, present, strict=True):
        if absent := [repr(label.names[i]) for i in np.flatnonzero(~row)]:
            yield f"Domain {name!r} has no row of class {some(absent)}."
