"""A user's own data, opened far enough to know its kind, domains and classes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datjax.data import arrays
from datjax.data.domains import DomainData
from datjax.data.kinds import KINDS, images, known_media
from datjax.data.kinds.base import InputKind
from datjax.data.listings import manifests
from datjax.data.listings.folders import LAYOUT, Listing, coded_names, list_folder
from datjax.data.options import COLUMNS, DataOptions
from datjax.data.tabular import sheets
from datjax.data.tabular.identifiers import identifier_columns, refuse_leaks, without_identifiers
from datjax.data.tabular.labels import (
    Labels,
    lookalike_notes,
    make_labels,
    read_labels,
    target_columns,
)
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list


class Opened(NamedTuple):
    """Data whose labels have been read."""

    kind: InputKind
    domains: tuple[str, ...]
    classes: tuple[str, ...]
    counts: tuple[int, ...]
    load: Callable[[], DomainData]  # files are decoded only then
    has_groups: bool
    targets: tuple[str, ...]  # of a regression
    of_arrays: bool = False
    has_random_folds: bool = False  # in the place of domains
    settings: tuple[str, ...] = ()  # beyond those of its kind


def open_data(location: str, options: DataOptions) -> Opened:
    """Open a folder, a table, a manifest, an .npz file or tfds:NAME."""
    if location.startswith("tfds:"):
        from datjax.data import tfds

        path, options = tfds.export(location.removeprefix("tfds:"), options)
        sheet = sheets.read_sheet(path, options, options.columns)
        return open_sheet(replace(sheet, origin=location), path, options)
    path = Path(location)
    if sheets.is_table(path) and not path.is_dir():
        vet = partial(target_columns, options=options)
        return open_sheet(sheets.read_sheet(path, options, options.columns, vet), path, options)
    if path.is_dir():
        options.refuse(COLUMNS, f"{path} is a folder")
        if options.is_regression:
            raise UserError(f"A regression needs a manifest of {path}'s files with their targets.")
        return _open_folder(path, options)
    if path.suffix.lower() in arrays.SUFFIXES:
        options.refuse(
            (name for name in COLUMNS if name != "sample_weight"), f"{path} holds arrays"
        )
        stored = arrays.read_labelled_archive(path, options, optional=["domains", "groups"])
        return open_arrays(stored, options, str(path))
    raise UserError(
        f"{path} is not a folder, a table ({sheets.ENDINGS}) or arrays (.npz). {LAYOUT}"
    )


def open_arrays(by_name: Mapping[str, Any], options: DataOptions, origin: str) -> Opened:
    """Open the arrays x and y, and any domains, groups and sample_weight."""
    data = arrays.load_arrays(by_name, options, origin)
    kind = KINDS["images" if arrays.is_rgb(data.x) else "arrays"]
    opened = _loaded(kind, data)._replace(of_arrays=True, has_random_folds="domains" not in by_name)
    if data.x.dtype != np.uint8 or data.x.shape[3:] not in ((1,), (3,)):
        return opened
    load = partial(images.frame_arrays, data, options) if options.resize_arrays else opened.load
    return opened._replace(load=load, settings=images.SETTINGS)


def open_sheet(sheet: sheets.Sheet, path: Path, options: DataOptions) -> Opened:
    """Open a table. If it is a manifest, its files are relative to the folder of `path`."""
    opened = _open_columns(*read_labels(sheet, options), path, options)
    return opened._replace(has_random_folds=not (options.domain or options.split))


def _open_columns(labels: Labels, sheet: sheets.Sheet, path: Path, options: DataOptions) -> Opened:
    """Open a table's input columns as the kind of input that they hold."""
    asked = [kind for kind in KINDS.values() if kind.asked_by and getattr(options, kind.asked_by)]
    identifiers = identifier_columns(sheet, options)
    refuse_leaks(identifiers, labels, options, sheet.origin)
    if asked:
        because = f"a model takes either {asked[0].name} or files"
        options.refuse(("path_column", "path_template"), because)
    else:
        media = known_media(options.former_rules)
        if column := manifests.path_column(sheet, options, path.parent, media):
            sheet = replace(sheet, notes=(*sheet.notes, *_unused_notes(sheet, column, options)))
            listing = manifests.list_manifest(path, sheet, column, labels, media)
            return _listed(listing, labels, options)
    kind = asked[0] if asked else KINDS["table"]
    assert kind.load_columns
    sheet = without_identifiers(sheet, list(identifiers))
    data = kind.load_columns(sheet, labels, options)
    return _loaded(kind, replace(data, namesakes=tuple(sorted(sheet.exact_names))))


def _unused_notes(manifest: sheets.Sheet, of_paths: str, options: DataOptions) -> Iterator[str]:
    """Yield a note on the columns of a manifest that no option gives a use."""
    used = {of_paths, *map(manifest.find, options.columns)}
    if unused := [repr(name) for name in manifest.columns if name not in used]:
        remedy = f"pass {of_paths!r} to --ignore"
        if options.path_column:
            remedy += " in place of --path-column"
        if options.path_template:
            remedy = "leave out --path-template"
        yield (
            f"Only the files are inputs, and not column {abbreviate_list(unused, 8)}. To train on "
            f"the columns instead of the files, {remedy}."
        )


def _open_folder(root: Path, options: DataOptions) -> Opened:
    listing = list_folder(root, known_media(options.former_rules))
    classes, domains, merged = coded_names(listing, options)
    labels = make_labels(classes, domains, None, options, str(root))
    label, domain = labels[:2]
    examples = [
        example._replace(domain=domain.names[env], label=label.names[y])
        for example, env, y in zip(listing.examples, domain.codes, label[1], strict=True)
    ]
    notes = (*listing.notes, *merged, *lookalike_notes(label=classes, domain=domain))
    listing = Listing(root, domain.names, label.names, examples, listing.medium, notes)
    return _listed(listing, labels, options)


def _listed(listing: Listing, labels: Labels, options: DataOptions) -> Opened:
    """Return a listing as opened data, whose files are decoded only when they are loaded."""
    tally = Counter(example.domain for example in listing.examples)
    counts = tuple(tally[domain] for domain in listing.domains)
    load = partial(manifests.load_manifest, listing, labels, options)
    kind = KINDS[listing.medium.kind]
    has_groups, targets = bool(options.group), listing.measured.names if listing.measured else ()
    return Opened(kind, listing.domains, listing.classes, counts, load, has_groups, targets)


def _loaded(kind: InputKind, data: DomainData) -> Opened:
    """Return data that are in memory already as opened data."""
    counts, has_groups = tuple(np.bincount(data.domain).tolist()), data.groups is not None
    return Opened(kind, data.domains, data.classes, counts, lambda: data, has_groups, data.targets)
