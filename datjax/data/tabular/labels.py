"""The class or targets, domain and group of each row of a user's own data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from datjax.data.domains import CROSSING_GROUPS, MAX_CLASSES, DomainData, absence_notes, fingerprint
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import MISSING, Coded, Merged, code, key, lookalikes, spelling
from datjax.data.tabular.codes import gap_markers, without_gap_labels
from datjax.data.tabular.domain_columns import (
    TRAIN,
    by_period,
    combined,
    joined,
    official_domains,
    row_roles,
)
from datjax.data.tabular.merged_values import ReadingLoss, loss_notes, reading_loss
from datjax.data.tabular.numbers import column_values
from datjax.data.tabular.quantities import Measured, check_targets
from datjax.data.tabular.random_folds import random_folds
from datjax.data.tabular.sample_weights import weights_in_column
from datjax.data.tabular.sheets import Sheet, namesakes, row_numbers
from datjax.data.tabular.totals import without_totals
from datjax.data.tabular.typos import refuse_typos
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, counted, option

MAX_DOMAINS = 500
MAX_SUBGROUPS = 200


class Labels(NamedTuple):
    """Each row's class or targets, its domain, and any group, subgroup and weight."""

    label: Coded | Measured
    domain: Coded
    groups: np.ndarray | None = None
    subgroup: Coded | None = None
    positions: np.ndarray | None = None  # in the user's table, if some of its rows are left out
    weights: np.ndarray | None = None


def make_labels(
    label: Coded | Measured,
    domain: Coded | None,
    group: Coded | None,
    options: DataOptions,
    origin: str,
) -> Labels:
    """Apply --negative, check the limits, and give each row without a group one of its own.

    Without a `domain`, random folds take its place.
    """
    label = (
        label.checked(origin) if isinstance(label, Measured) else _classes(label, options, origin)
    )
    groups = None
    if group:
        groups, alone = group.codes.copy(), group.codes < 0
        groups[alone] = len(group.names) + np.arange(alone.sum())
    domain = domain or random_folds(label, groups, options.random_folds, origin)
    if len(domain.names) > MAX_DOMAINS:
        raise UserError(
            f"There can be at most {MAX_DOMAINS} domains, and {origin} has {len(domain.names):,}: "
            f"{abbreviate_list(domain.names)}. A domain is a site or a device; for patients, use "
            "--group, and for dates --period."
        )
    return Labels(label, domain, groups)


def target_columns(sheet: Sheet, options: DataOptions) -> list[str]:
    """Return the label's columns in a table to train on. This needs only the header."""
    if options.label is None or (options.period and not options.domain):
        raise UserError(
            f"Name two columns of {sheet.origin}: the class to predict, with --label COLUMN, and "
            f"the site or source of each row, with --domain COLUMN. {sheet.contents}"
        )
    return label_columns(sheet, options.label, options.is_regression, "for --label")


def read_labels(sheet: Sheet, options: DataOptions) -> tuple[Labels, Sheet]:
    """Return the labels, and the input columns of the rows that have labels."""
    sheet, targets = without_totals(sheet.read_by(options)), target_columns(sheet, options)
    of_domain, of_split, of_group, of_subgroup = (
        sheet.named(getattr(options, role), f"for --{role}")
        for role in ("domain", "split", "group", "subgroup")
    )
    # Within an official split, the class may be part of a training domain, as GroupDRO has it.
    if set(targets) & set(of_domain) and not (of_split and len(of_domain) > 1):
        raise UserError(f"--label and --domain must differ, but both have {targets[0]!r}.")
    of_weight = sheet.require(list(filter(None, [options.sample_weight])), "for --sample-weight")
    unused = {*targets, *of_domain, *of_split, *of_group, *of_weight}
    unused.update(sheet.require(options.ignore, "to --ignore"))

    notes = list(sheet.notes)

    def official_roles(has_label: np.ndarray) -> np.ndarray:
        roles = np.full(len(sheet.rows), TRAIN)
        if of_split and has_label.any():
            split = combined(sheet.select(has_label), of_split)
            roles[has_label], remarks = row_roles(split, options.split_roles, sheet.origin)
            notes.extend(remarks)
        return roles

    rows = read_labelled_rows(sheet, targets, of_domain, options, official_roles)
    sheet, label, domain = rows.sheet, rows.label, rows.domain
    notes += rows.notes
    notes += _spelling_notes({"label": label, "domain": domain})
    if of_split:
        domain = official_domains(
            domain or code([TRAIN] * len(rows.roles)), rows.roles, sheet.origin
        )
    group_columns = _group_columns(sheet, of_group)
    group = joined(group_columns, sheet.origin) if of_group else None
    if group and (alone := sheet.rows[group.codes < 0].tolist()):
        notes.append(f"Without a group, each of {row_numbers(alone)} is a group of its own.")
    other_roles = [name for name in (*of_split, *of_subgroup) if name not in (*targets, *of_domain)]
    losses = [*rows.losses, *role_losses(sheet, other_roles)]
    losses += [reading_loss(n, sheet.columns[n], read) for n, read in group_columns.items()]
    lost = list(loss_notes(losses))
    try:
        labels = make_labels(label, domain, group, options, sheet.origin)
    except UserError as error:  # a merge may be what has left one class
        raise UserError(" ".join([str(error), *lost])) from None
    for role, coded in {"label": rows.label, "domain": rows.domain}.items():
        if isinstance(coded, Coded):
            refuse_typos(sheet, role, coded)
    if of_subgroup:
        labels = labels._replace(subgroup=read_subgroups(sheet, of_subgroup))
    labels = labels._replace(positions=sheet.positions)
    if of_weight:
        labels = labels._replace(weights=weights_in_column(sheet, of_weight[0], options.decimal))
    columns = {name: cells for name, cells in sheet.columns.items() if name not in unused}
    exact_names = frozenset(namesakes(sheet.columns))
    return labels, replace(sheet, columns=columns, notes=(*notes, *lost), exact_names=exact_names)


class LabelledRows(NamedTuple):
    """The rows of a table that have a label and a domain."""

    sheet: Sheet
    label: Coded | Measured
    domain: Coded | None  # None if no column names it
    roles: np.ndarray  # of an official split
    notes: list[str]
    losses: list[ReadingLoss]  # spellings that were read as one value


def read_labelled_rows(
    sheet: Sheet,
    of_label: Sequence[str],
    of_domain: Sequence[str],
    options: DataOptions,
    official_roles: Callable[[np.ndarray], np.ndarray] | None = None,
    classes: Sequence[str] = (),
) -> LabelledRows:
    """Read the label and the domain from these columns, for training or for scoring.

    `official_roles` gives each row's role from a mask of those that have a label. A row whose role
    is empty is left out. `classes` are those of a model that is scored.
    """
    values, losses = None, []
    if options.is_regression:
        values = read_targets(sheet, of_label, options)
        keep = ~np.isnan(values).any(axis=1)
    else:
        [name] = of_label
        of_all_rows = without_gap_labels(sheet.coded(name), options, classes)
        keep = of_all_rows.codes >= 0
        losses.append(reading_loss(name, sheet.columns[name], of_all_rows))
    roles = official_roles(keep) if official_roles else np.full(len(keep), TRAIN)
    # The domain of an official validation or test row is never used.
    keep &= has_values(sheet, of_domain) | (roles != TRAIN)
    if not keep.any():
        listed = " and ".join(map(repr, [*of_label, *of_domain]))
        both = "both " if len(of_label) == len(of_domain) == 1 else ""
        raise UserError(
            f"No row of {sheet.origin} has a value in {both}{listed}. Check --label and --domain."
        )
    notes = []
    if not keep.all():
        lacking = "a label or a domain" if of_domain else "a label"
        notes.append(f"Dropped {row_numbers(sheet.rows[~keep].tolist())} without {lacking}.")
    if values is not None:
        notes += target_notes(sheet, of_label, values)
    keep &= roles != ""
    sheet = sheet if keep.all() else sheet.select(keep)
    label = combined(sheet, of_label) if values is None else Measured(tuple(of_label), values[keep])
    domain = read_domains(sheet, of_domain, options.period) if of_domain else None
    losses += role_losses(sheet, of_domain)
    return LabelledRows(sheet, label, domain, roles[keep], notes, losses)


def role_losses(sheet: Sheet, names: Sequence[str]) -> list[ReadingLoss]:
    """Return what reading each of these columns as categories merged or dropped."""
    return [
        reading_loss(name, sheet.columns[name], sheet.coded(name)) for name in dict.fromkeys(names)
    ]


def target_notes(sheet: Sheet, names: Sequence[str], values: np.ndarray) -> Iterator[str]:
    """Yield notes on the cells that became missing.

    A target cannot be a code, so spellings that became one number are not worth a note.
    """
    for name, read in zip(names, values.T, strict=True):
        gaps = np.isnan(read)
        if dropped := reading_loss(name, sheet.columns[name][gaps], read[gaps]).dropped:
            yield (
                f"Read as a missing target: column {name!r} "
                f"({abbreviate_list(list(map(repr, dropped)))})."
            )


def label_columns(sheet: Sheet, label: str | Sequence[str], several: bool, why: str) -> list[str]:
    """Return the columns that `label` names, and refuse more than one unless `several`."""
    columns = sheet.named(label, why)
    if len(columns) > 1 and not several:
        raise UserError(f"Several columns in --label need {option('task', 'regression')}.")
    check_targets(len(columns), sheet.origin)
    return columns


def read_domains(sheet: Sheet, names: Sequence[str], period: str | None) -> Coded:
    """Return each row's domain from these columns, or with `period` from their dates."""
    domain = combined(sheet, names)
    origin = f"column {names[0]!r} of {sheet.origin}"
    return by_period(domain, period, origin, sheet.guesses) if period else domain


def read_subgroups(sheet: Sheet, names: Sequence[str]) -> Coded:
    """Return each row's subgroup. Rows without a value are a subgroup too."""
    values, codes = combined(sheet, names)
    if len(values) > MAX_SUBGROUPS:
        raise UserError(
            f"--subgroup has {len(values):,} values in {sheet.origin}, and the limit is "
            f"{MAX_SUBGROUPS}. Make bands of them."
        )
    return Coded((*values, "(empty)"), np.where(codes < 0, len(values), codes))


def _group_columns(sheet: Sheet, names: Sequence[str]) -> dict[str, Coded]:
    """Read the columns of --group, in which NA is no group. Formerly, it was one among several."""
    if sheet.guesses and len(names) > 1:
        return {name: sheet.coded(name) for name in names}
    return {name: sheet.coded(name, gap_markers(sheet, name)) for name in names}


def _spelling_notes(by_role: dict[str, Any]) -> Iterator[str]:
    """Yield notes on labels and domains that look as if they were missing, or look alike."""
    texts = {role: coded for role, coded in by_role.items() if isinstance(coded, Coded)}
    for role, coded in texts.items():
        if odd := [repr(name) for name in coded.names if name.casefold() in MISSING]:
            yield (
                f"The {role} {abbreviate_list(odd)} is kept as text. Only an empty one is missing."
            )
    yield from lookalike_notes(**texts)


def read_targets(sheet: Sheet, names: Sequence[str], options: DataOptions) -> np.ndarray:
    """Return a regression's targets as `[row, target]`, with NaN for a gap."""
    remedy = "A regression's target must be one. Mend or empty the cell."
    return column_values(sheet, names, options.decimal, remedy)


def has_values(sheet: Sheet, names: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows with a value in each of these columns."""
    return np.logical_and.reduce([sheet.coded(name).codes >= 0 for name in names])


def lookalike_notes(**by_role: Coded) -> Iterator[str]:
    """Yield a note for each role whose values differ only in punctuation."""
    for role, coded in by_role.items():
        if pairs := lookalikes(coded.names):
            yield f"These {role}s look alike, but are kept apart: {abbreviate_list(pairs)}."


def labelled(x: np.ndarray, labels: Labels, *content: tuple[str, ...]) -> DomainData:
    """Return rows in memory as data. `content` is whatever else belongs in their fingerprint."""
    label, domain = labels[:2]
    names = [tuple(map(key, coded.names)) for coded in (label, domain)]
    classes: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    if isinstance(label, Coded):
        classes, y = label
        notes = absence_notes(domain.codes, y, domain.names, classes, "row")
    else:
        targets, y = label
        notes = []
    data = DomainData(
        domains=domain.names,
        classes=classes,
        targets=targets,
        x=x,
        y=y,
        domain=domain.codes,
        fingerprint=fingerprint(*names, *content, x, y, domain.codes),
        notes=tuple(notes),
    )
    return with_groups(data, labels)


def with_groups(data: DomainData, labels: Labels, kept: Any = ...) -> DomainData:
    """Attach groups, weights and the rest to `data`, which has the `kept` rows of `labels`."""
    if labels.positions is not None:
        data = replace(data, positions=labels.positions[kept])
    if labels.weights is not None:
        weights = labels.weights[kept]
        data = replace(data, weights=weights, fingerprint=fingerprint((data.fingerprint,), weights))
    if isinstance(labels.label, Merged):
        data = replace(data, label_spellings=labels.label.spellings[kept])
    if subgroup := labels.subgroup:
        numbers = subgroup.codes[kept] * len(data.classes) + data.y
        names = tuple(f"{value}, {label}" for value in subgroup.names for label in data.classes)
        whole = fingerprint((data.fingerprint,), numbers)
        data = replace(data, subgroups=numbers, subgroup_names=names, fingerprint=whole)
    if labels.groups is None:
        return data
    groups = labels.groups[kept]
    pairs = np.unique(groups.astype(np.int64) * len(data.domains) + data.domain)
    notes = data.notes
    if spread := int((np.bincount(pairs // len(data.domains)) > 1).sum()):
        notes += (
            f"Rows of {counted(spread, 'group')} {CROSSING_GROUPS}. In a new study, a model does "
            "not train on a group that has rows in its test or validation domains.",
        )
    return replace(
        data, groups=groups, notes=notes, fingerprint=fingerprint((data.fingerprint,), groups)
    )


def _classes(label: Coded, options: DataOptions, origin: str) -> Coded:
    """Apply any --negative, and refuse too few classes or too many."""
    if options.negative:
        label = _binary(label, options.negative, spelling if options.verbatim else key, origin)
    if not 2 <= len(label.names) <= MAX_CLASSES:
        raise UserError(
            f"There must be from 2 to {MAX_CLASSES:,} classes, and {origin} has "
            f"{len(label.names):,}: {abbreviate_list(label.names)}. Check the label. For a "
            f"quantity, pass {option('task', 'regression')}."
        )
    return label


def _binary(
    label: Coded, negative: tuple[str, ...], same: Callable[[str], str], origin: str
) -> Coded:
    """Merge the labels into two classes: those in `negative`, and all the rest."""
    present, chosen = set(map(same, label.names)), set(map(same, negative))
    if unknown := [repr(name) for name in negative if same(name) not in present]:
        raise UserError(
            f"{origin} has no label {abbreviate_list(unknown)} for --negative. Its labels are: "
            f"{abbreviate_list(label.names, 20)}."
        )
    if chosen == present:
        raise UserError(f"--negative names every label of {origin}. Leave out the positive ones.")
    positive = np.array([same(name) not in chosen for name in label.names], np.int32)
    name = " or ".join(name for name in label.names if same(name) in chosen)
    return Coded((name, f"not {name}"), positive[label.codes])
