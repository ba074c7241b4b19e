"""Labelled examples on which a trained model is scored, with its own numbers for any classes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.data import arrays
from datjax.data.inputs import Warn, as_sheet, existing
from datjax.data.kinds.base import Preprocessing
from datjax.data.listings import folders, manifests
from datjax.data.listings.media import Medium
from datjax.data.options import DEFAULTS, DataOptions, spellings
from datjax.data.tabular import frames, sheets
from datjax.data.tabular.cells import Coded, categorise, code, key, spelling
from datjax.data.tabular.codes import respellings, without_gap_labels
from datjax.data.tabular.domain_columns import by_period
from datjax.data.tabular.labels import (
    label_columns,
    read_domains,
    read_labelled_rows,
    read_subgroups,
    read_targets,
    role_losses,
    target_notes,
)
from datjax.data.tabular.merged_values import ReadingLoss, loss_notes, reading_loss
from datjax.data.tabular.quantities import Measured
from datjax.data.tabular.sample_weights import weights_in_array, weights_in_column
from datjax.data.tabular.totals import without_totals
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, counted

# The options that a model remembers
ROLES = (
    *("label", "domain", "negative", "path_column", "period", "subgroup", "verbatim"),
    *("sample_weight", "positive"),
)
WHOLE = "all"  # the one domain of data that name none
NO_LABEL = -1  # the class of a row that has none; such a row's targets are NaN


class LabelledExamples(NamedTuple):
    """Raw rows with their labels and domains, ready to be scored."""

    raw: np.ndarray
    y: np.ndarray  # an index into the model's classes, or its targets' values
    domain: Coded
    subgroup: Coded | None = None
    weights: np.ndarray | None = None  # all above 0
    pooled: Sequence[str] = ()  # the domains that a frame names, if its rows count as one domain

    def weighted(self, weights: np.ndarray | None) -> "LabelledExamples":
        """Return the examples with any weights, less those whose weight is 0."""
        if weights is None or weights.all():
            return self._replace(weights=weights)
        kept = weights > 0
        domain = code([self.domain.names[i] for i in self.domain.codes[kept]])
        subgroup = self.subgroup and self.subgroup.of_rows(kept)
        return self._replace(
            raw=self.raw[kept],
            y=self.y[kept],
            domain=domain,
            subgroup=subgroup,
            weights=weights[kept],
        )


def has_label(y: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that have a class, or a value of every target."""
    return y != NO_LABEL if y.ndim == 1 else ~np.isnan(y).any(axis=1)


def no_labels(count: int, like: np.ndarray) -> np.ndarray:
    """Return the `y` of `count` rows without a label, in the form of `like`."""
    return np.full((count, *like.shape[1:]), NO_LABEL if like.ndim == 1 else np.nan, like.dtype)


class Reader(NamedTuple):
    """A reader of labelled examples for one trained model."""

    preprocessing: Preprocessing
    classes: Sequence[str]
    roles: dict[str, Any]  # as its training data were read
    warn: Warn
    targets: Sequence[str] = ()  # of a regression
    keeps_unlabelled: bool = False

    def for_adapting(self) -> "Reader":
        """Return a reader that keeps unlabelled rows, and reads no domain or subgroup."""
        unread = "domain", "subgroup"
        roles = {name: value for name, value in self.roles.items() if name not in unread}
        return self._replace(roles=roles, keeps_unlabelled=True)

    def from_memory(
        self, x: Any, y: Any, domains: Any, origin: str = "y", sample_weight: Any = None
    ) -> LabelledExamples:
        """Read examples in memory. All but `x` have a value for each row, or name columns."""
        x, y, domains, sample_weight = self._without_totals(x, y, domains, sample_weight)
        examples = self._unweighted(x, y, domains, origin)
        return examples.weighted(_weights(x, sample_weight, examples.y))

    def _without_totals(self, x: Any, *others: Any) -> tuple[Any, ...]:
        """Return a frame without any row of totals, and likewise the values that go with it."""
        if not self.preprocessing.header or (frame := frames.as_frame(x)) is None:
            return x, *others
        sheet = without_totals(self.preprocessing.as_trained(as_sheet(frame, ())))
        if len(sheet.rows) == len(frame):
            return frame, *others
        self.warn(sheet.notes[-1])

        def shortened(values: Any) -> Any:
            names_columns = np.ndim(values) == 0 or len(values) != len(frame)
            return values if names_columns else getattr(values, "iloc", values)[:-1]

        return tuple(map(shortened, (frame, *others)))

    def _unweighted(self, x: Any, y: Any, domains: Any, origin: str) -> LabelledExamples:
        raw = self.preprocessing.convert(x)
        if not len(raw):
            raise UserError("There are no rows to score.")

        verbatim = self.roles.get("verbatim", False)

        @cache
        def table() -> sheets.Sheet | None:
            """Made only where a column is wanted by name, since it copies the frame."""
            frame = frames.as_frame(x)
            if frame is None:
                return None
            return self.preprocessing.as_trained(sheets.from_frame(frame, frames.ORIGIN))

        def coded(values: Any, name: str) -> Coded:
            is_label = name == "y"
            if isinstance(values, str) and (sheet := table()):
                name = sheet.require([values], f"for {name}")[0]
                cells = sheet.columns[name]
                column = categorise(cells, verbatim=verbatim)
            else:
                cells = arrays.per_row(values, name, len(raw))
                column = arrays.as_coded(cells, verbatim)
            column = self._without_gaps(column) if is_label else column
            self._tell([reading_loss(name, cells, column)])
            if (empty := np.flatnonzero(column.codes < 0)).size and not self.keeps_unlabelled:
                raise UserError(f"{name}[{empty[0]}] is missing. Remove such rows.")
            return column

        domain = _single_domain(len(raw)) if domains is None else coded(domains, "domains")
        is_dates = isinstance(domains, str) and key(domains) == key(self.roles.get("domain"))
        if is_dates and "period" in self.roles and (sheet := table()):
            domain = by_period(domain, self.roles["period"], f"column {domains!r}", sheet.guesses)
        pooled = self._domains_in(table()) if domains is None and "domain" in self.roles else ()
        if not self.targets:
            subgroup, role = None, self.roles.get("subgroup")
            if (
                role
                and (sheet := table())
                and (of_subgroup := _role_columns(sheet, role, None, ""))
            ):
                subgroup = read_subgroups(replace(sheet, verbatim=verbatim), of_subgroup)
            classes = self._numbered(coded(y, "y"), origin)
            return LabelledExamples(raw, classes, domain, subgroup, pooled=pooled)
        names = y if isinstance(y, list | tuple) else [y]
        if all(isinstance(name, str) for name in names) and (sheet := table()):
            columns = label_columns(sheet, y, True, "for y")
            y = frames.from_rows(read_targets(sheet, columns, DEFAULTS), columns)
        measured = arrays.measured(y, len(raw))
        measured = measured if self.keeps_unlabelled else arrays.complete(measured)
        return LabelledExamples(raw, self._in_order(measured), domain, pooled=pooled)

    def _domains_in(self, sheet: sheets.Sheet | None) -> Sequence[str]:
        """Return the domains that a table names, if it has the same columns as in training."""
        if sheet and (columns := _role_columns(sheet, self.roles["domain"], None, "")):
            sheet = replace(sheet, verbatim=self.roles.get("verbatim", False))
            with suppress(UserError):  # nobody has asked for these columns, so they stop nothing
                return read_domains(sheet, columns, self.roles.get("period")).names
        return ()

    def from_file(self, location: str | Path, options: DataOptions) -> LabelledExamples:
        """Read a table, a manifest, a folder, or an .npz file with x, y and any domains."""
        (path,) = existing([location])
        if options.negative and len(self.classes) != 2:
            raise UserError(f"--negative needs a model of two classes, not {len(self.classes)}.")
        if options.subgroup and self.targets:
            raise UserError("--subgroup is about classes, so it does not apply to a regression.")
        options = replace(options, verbatim=self.roles.get("verbatim", False))
        options = self.preprocessing.with_former_rules(options)
        reader = self._replace(roles=self.roles | roles_in(vars(options)))
        medium = self.preprocessing.medium
        is_table = sheets.is_table(path) and not path.is_dir()
        if self.preprocessing.header or (medium and is_table):
            return reader._from_table(path, options)
        if medium and path.is_dir() and not self.targets:
            options.refuse(
                ("label", "domain", "path_column", "sample_weight"), f"{path} is a folder"
            )
            return reader._from_folder(path, medium, options)
        if path.suffix.lower() not in arrays.SUFFIXES:
            forms = {
                "a folder": medium and not self.targets,
                "a manifest": medium,
                "an .npz file of x and y": self.preprocessing.takes_arrays,
            }
            listed = " or ".join(form for form, is_taken in forms.items() if is_taken)
            raise UserError(f"As labelled data for this model, give {listed}: not {path}.")
        options.refuse(("label", "domain", "path_column"), f"{path} holds arrays")
        stored = arrays.read_labelled_archive(path, options, optional=["domains"])
        domains, weights = stored.get("domains"), stored.get("sample_weight")
        return reader.from_memory(stored["x"], stored["y"], domains, str(path), weights)

    def _from_table(self, path: Path, options: DataOptions) -> LabelledExamples:
        roles = self.roles
        labels = spellings(roles.get("label", self.targets))[-1]
        sheet = without_totals(self.preprocessing.read_sheet(path, options, labels))
        for note in sheet.notes:
            self.warn(note)
        sheet, y, domain = self._labels(sheet, options)
        of_subgroup = _role_columns(
            sheet, roles.get("subgroup"), options.subgroup, "for --subgroup"
        )
        self._tell(role_losses(sheet, of_subgroup))
        subgroup = read_subgroups(sheet, of_subgroup) if of_subgroup else None
        of_weight = _role_columns(
            sheet, roles.get("sample_weight"), options.sample_weight, "for --sample-weight"
        )
        weights = (
            _weights_of_labelled(sheet, of_weight[0], options.decimal, y) if of_weight else None
        )
        if not self.preprocessing.medium:
            raw = self.preprocessing.encode(sheet, options, self.warn)
            return LabelledExamples(raw, y, domain, subgroup).weighted(weights)
        named = options.path_column or sheet.find(roles.get("path_column", ""))
        located = replace(options, path_column=named)
        files = manifests.files_of_model(sheet, self.preprocessing.medium, located, path.parent)
        return self._decoded(files, y, domain, options, subgroup, weights)

    def _labels(
        self, sheet: sheets.Sheet, options: DataOptions
    ) -> tuple[sheets.Sheet, np.ndarray, Coded]:
        """Return the rows that have a label and a domain, with their labels and their domains."""
        roles = self.roles
        if not (label := roles.get("label", self.targets)):
            raise UserError(
                f"The model does not know which column of {sheet.origin} holds the labels. Name it "
                f"with --label COLUMN. {sheet.contents}"
            )
        why = "for --label" if options.label else "of labels, as in training. Name it with --label"
        labels = label_columns(sheet, label, bool(self.targets), why)
        if self.keeps_unlabelled:
            y = self._partial_labels(sheet, labels, options)
            return sheet, y, _single_domain(len(y))
        domains = _role_columns(sheet, roles.get("domain"), options.domain, "for --domain")
        has_column, domains = bool(domains), [name for name in domains if name not in labels]
        if "domain" in roles and not has_column:
            self.warn(f"{sheet.origin} has no column {roles['domain']!r}, so it is one domain.")
        period = options.period or (None if options.domain else roles.get("period"))
        task = "regression" if self.targets else "classification"
        options = replace(options, task=task, period=period)
        rows = read_labelled_rows(sheet, labels, domains, options, classes=self._known_labels)
        self._tell(rows.losses)
        for note in rows.notes:
            self.warn(note)
        domain = rows.domain or _single_domain(len(rows.sheet.rows))
        if isinstance(rows.label, Measured):
            return rows.sheet, self._in_order(rows.label), domain
        return rows.sheet, self._numbered(rows.label, sheet.origin), domain

    def _partial_labels(
        self, sheet: sheets.Sheet, columns: Sequence[str], options: DataOptions
    ) -> np.ndarray:
        """Return the labels in these columns, with a gap for each row that has none."""
        if self.targets:
            values = read_targets(sheet, columns, options)
            for note in target_notes(sheet, columns, values):
                self.warn(note)
            return self._in_order(Measured(tuple(columns), values))
        [name] = columns
        label = self._without_gaps(sheet.coded(name))
        self._tell([reading_loss(name, sheet.columns[name], label)])
        return self._numbered(label, sheet.origin)

    @property
    def _known_labels(self) -> tuple[str, ...]:
        return *self.classes, *self.roles.get("negative", ())

    def _without_gaps(self, label: Coded) -> Coded:
        """Empty the labels such as NA that training would have taken for gaps."""
        options = DataOptions(verbatim=self.roles.get("verbatim", False))
        options = self.preprocessing.with_former_rules(options)
        return without_gap_labels(label, options, self._known_labels)

    def _from_folder(self, root: Path, medium: Medium, options: DataOptions) -> LabelledExamples:
        """Read files that lie as domain/class/file, or for one domain as class/file."""
        known, first = set(map(key, self.classes)), folders.children(root)[0]
        second = [inner for folder in first for inner in folders.children(folder)[0]]
        classes_above = any(key(folder.name) in known for folder in first)
        classes_below = any(key(folder.name) in known for folder in second)
        nested = classes_below or (second and not classes_above)
        listing = folders.list_domains(
            root, {f.name: f for f in first} if nested else {WHOLE: root}, medium
        )
        if not listing.examples:
            raise UserError(
                f"{root} holds no {medium.noun}s as class/file or as domain/class/file."
            )
        for note in listing.notes:
            self.warn(note)
        files, _, labels = zip(*listing.examples, strict=True)
        domain = folders.coded_names(listing, options)[1]
        return self._decoded(files, self._numbered(code(labels), str(root)), domain, options)

    def _decoded(
        self,
        files: Sequence[Path],
        y: np.ndarray,
        domain: Coded,
        options: DataOptions,
        subgroup: Coded | None = None,
        weights: np.ndarray | None = None,
    ) -> LabelledExamples:
        """Decode the files, and keep the labels of those that could be read."""
        names, raw, _ = self.preprocessing.read(files, options, self.warn)
        readable = set(names)
        kept = [str(file) in readable for file in files]
        domain = code([domain.names[i] for i in domain.codes[kept]])
        subgroup = subgroup and subgroup.of_rows(np.array(kept))
        examples = LabelledExamples(raw, y[kept], domain, subgroup)
        return examples.weighted(None if weights is None else weights[kept])

    def _in_order(self, labels: Measured) -> np.ndarray:
        """Return the targets in the model's order if they have its names, or else as they are."""
        if len(labels.names) != len(self.targets):
            raise UserError(
                f"The model predicts {abbreviate_list(self.targets)}, and the labels have "
                f"{counted(len(labels.names), 'column')}."
            )
        # A target that had the name of an input has gained a prime.
        names = [key(name).rstrip("'") for name in labels.names]
        wanted = [key(name).rstrip("'") for name in self.targets]
        is_named = sorted(set(names)) == sorted(wanted)
        return labels.values[:, list(map(names.index, wanted))] if is_named else labels.values

    def _tell(self, losses: Iterable[ReadingLoss]) -> None:
        """Warn of the cells that reading merged or dropped."""
        for note in loss_notes(losses, trained=True):
            self.warn(note)

    def _numbered(self, label: Coded, origin: str) -> np.ndarray:
        """Return the model's number for each row's class, and refuse a class that it lacks."""
        if not (is_present := label.codes >= 0).all():
            y = np.full(len(is_present), NO_LABEL)
            if is_present.any():
                y[is_present] = self._numbered(Coded(label.names, label.codes[is_present]), origin)
            return y
        same = spelling if self.roles.get("verbatim") else key
        if negative := self.roles.get("negative"):
            first = {same(name) for name in (*negative, self.classes[0])}
            absent = first - set(map(same, label.names))
            first.update(map(same, respellings(absent, label.names).values()))
            numbers = [int(same(name) not in first) for name in label.names]
            if all(numbers):
                self.warn(
                    f"No label in {origin} is {abbreviate_list(list(map(repr, negative)))}, so "
                    f"every row counts as {self.classes[1]!r}."
                )
            return np.array(numbers)[label.codes]
        exact = {name: number for number, name in enumerate(self.classes)}
        loose = {same(name): number for name, number in exact.items()}
        others = respellings((n for n in label.names if same(n) not in loose), self.classes)
        loose |= {same(name): exact[known] for name, known in others.items()}
        y = np.array([exact.get(n, loose.get(same(n), -1)) for n in label.names])[label.codes]
        if (unknown := y < 0).any():
            names = [repr(label.names[i]) for i in np.unique(label.codes[unknown])]
            raise UserError(
                f"The model has no class {abbreviate_list(names)}, which {origin} has in "
                f"{counted(int(unknown.sum()), 'row')}. Its classes are: "
                f"{abbreviate_list(list(map(repr, self.classes)), 20)}. Rename those labels, or "
                "remove their rows."
            )
        alike = [[self.classes[loose[same(n)]], n] for n in label.names if n not in exact | others]
        self._tell([ReadingLoss(str(self.roles.get("label", "y")), False, alike, [])])
        return y


def roles_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the options that are set and that a model remembers."""
    return {name: options[name] for name in ROLES if options.get(name)}


def _weights(x: Any, sample_weight: Any, y: np.ndarray) -> np.ndarray | None:
    """Read a weight for each row that has a label, given as such or as a column's name."""
    if isinstance(sample_weight, str) and (frame := frames.as_frame(x)) is not None:
        sheet = sheets.from_frame(frame, frames.ORIGIN)
        (name,) = sheet.require([sample_weight], "for sample_weight")
        return _weights_of_labelled(sheet, name, None, y)
    if sample_weight is None:
        return None
    cells = arrays.per_row(sample_weight, "sample_weight", len(y))
    return weights_in_array(np.where(has_label(y), cells, 1))


def _weights_of_labelled(
    sheet: sheets.Sheet, name: str, decimal: str | None, y: np.ndarray
) -> np.ndarray:
    """Return the weights in a column. A row without a label needs none, and gets 1."""
    weights, is_labelled = np.ones(len(y)), has_label(y)
    if is_labelled.any():
        weights[is_labelled] = weights_in_column(sheet.select(is_labelled), name, decimal)
    return weights


def _role_columns(sheet: sheets.Sheet, role: str | None, asked: str | None, why: str) -> list[str]:
    """Return the columns of a role, or none if the table lacks them and nobody asked for them."""
    is_there = any(all(map(sheet.find, names)) for names in spellings(role))
    return sheet.named(role, why) if asked or is_there else []


def _single_domain(rows: int) -> Coded:
    """Return the domain of rows that all belong to one."""
    return Coded((WHOLE,), np.zeros(rows, np.int32))
