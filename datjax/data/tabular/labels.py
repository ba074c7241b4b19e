"""The class, domain and group of each row of a user's own data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from datjax.data.domains import MAX_CLASSES, DomainData, fingerprint
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import MISSING, Coded, categorise, key, lookalikes
from datjax.data.tabular.sheets import Sheet, row_numbers
from datjax.errors import UserError
from datjax.phrases import counted, some

MAX_DOMAINS = 500


class Labels(NamedTuple):
    label: Coded
    domain: Coded
    groups: np.ndarray | None = None


def make_labels(
    label: Coded, domain: Coded, group: Coded | None, options: DataOptions, origin: str
) -> Labels:
    """Applies --negative, and checks the limits."""
    if options.negative:
        label = _binary(label, options.negative, origin)
    if not 2 <= len(label.names) <= MAX_CLASSES:
        raise UserError(
            f"There must be from 2 to {MAX_CLASSES:,} classes, and {origin} has "
            f"{len(label.names):,}: {some(label.names)}. Check the label: it must be a class, not "
            "a quantity."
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
    roles = {"label": options.label, "domain": options.domain, "group": options.group}
    taken = {
        role: sheet.require([name], f"for --{role}")[0] for role, name in roles.items() if name
    }
    if taken["label"] == taken["domain"]:
        raise UserError(f"--label and --domain must differ, but both are {taken['label']!r}.")
    unused = {*taken.values(), *sheet.require(options.ignore, "to --ignore")}

    notes = list(sheet.notes)
    label, domain = (categorise(sheet.columns[taken[role]]) for role in ("label", "domain"))
    keep = (label.codes >= 0) & (domain.codes >= 0)
    if not keep.any():
        raise UserError(
            f"No row of {sheet.origin} has a value in both {taken['label']!r} and "
            f"{taken['domain']!r}. Check --label and --domain."
        )
    if not keep.all():
        dropped = row_numbers(sheet.rows[~keep].tolist())
        notes.append(f"Dropped {dropped} without a label or a domain.")
        sheet = sheet.select(keep)

    coded = {
        role: categorise(sheet.columns[name], MISSING if role == "group" else frozenset())
        for role, name in taken.items()
    }
    for role in ("label", "domain"):
        if odd := [repr(name) for name in coded[role].names if name.casefold() in MISSING]:
            notes.append(f"The {role} {some(odd)} is kept as text. Only an empty one is missing.")
    notes += lookalike_notes(label=coded["label"], domain=coded["domain"])
    if "group" in coded and (alone := sheet.rows[coded["group"].codes < 0].tolist()):
        notes.append(f"Without a group, each of {row_numbers(alone)} is a group of its own.")
    labels = make_labels(coded["label"], coded["domain"], coded.get("group"), options, sheet.origin)
    columns = {name: cells for name, cells in sheet.columns.items() if name not in unused}
    return labels, replace(sheet, columns=columns, notes=tuple(notes))


def lookalike_notes(**by_role: Coded) -> Iterator[str]:
    for role, coded in by_role.items():
        if pairs := lookalikes(coded.names):
            yield f"These {role}s look alike, but are kept apart: {some(pairs)}."


def labelled(x: np.ndarray, labels: Labels, *content: tuple[str, ...]) -> DomainData:
    """Rows in memory as data. `content` is whatever else tells them from other data."""
    label, domain, groups = labels
    names = [tuple(map(key, coded.names)) for coded in (label, domain)]
    data = DomainData(
        domains=domain.names,
        classes=label.names,
        x=x,
        y=label.codes,
        domain=domain.codes,
        fingerprint=fingerprint(*names, *content, x, label.codes, domain.codes),
        notes=tuple(_absent_classes(labels)),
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


def _absent_classes(labels: Labels) -> Iterator[str]:
    label, domain, _ = labels
    present = np.zeros((len(domain.names), len(label.names)), bool)
    present[domain.codes, label.codes] = True
    for name, row in zip(domain.names, present, strict=True):
        if absent := [repr(label.names[i]) for i in np.flatnonzero(~row)]:
            yield f"Domain {name!r} has no row of class {some(absent)}."
