"""Images or recordings listed in a table, by paths that are relative to it."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.listings.folders import Example, Listing, load_listing, walk
from datjax.data.listings.media import Medium, medium_of
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import Coded, text
from datjax.data.tabular.labels import Labels, with_groups
from datjax.data.tabular.sheets import PATHS, Sheet
from datjax.errors import UserError
from datjax.support.messages import abbreviate_list, counted

SAMPLE = 100  # rows that tell whether a column holds files


def path_column(
    sheet: Sheet, options: DataOptions, folder: Path, media: Sequence[Medium]
) -> str | None:
    """Return the column of files, or None if the table is no manifest."""
    if options.path_template:
        return PATHS
    if options.path_column:
        return sheet.require([options.path_column], "for --path-column")[0]
    candidates = [
        name for name, cells in sheet.columns.items() if _holds_files(cells[:SAMPLE], folder, media)
    ]
    if len(candidates) > 1:
        raise UserError(
            f"{sheet.origin} has several columns of files: "
            f"{abbreviate_list(list(map(repr, candidates)))}. Choose one with --path-column."
        )
    return candidates[0] if candidates else None


def listed_paths(sheet: Sheet, column: str, folder: Path, media: Sequence[Medium]) -> list[Path]:
    """Return the file that each row names."""
    cells = [str(cell).strip() if text(cell) else "" for cell in sheet.columns[column]]
    paths = [_path(folder, cell) for cell in cells]
    noun = medium_of(paths, media).noun
    if not all(cells):
        raise UserError(
            f"Column {column!r} of {sheet.origin} names no {noun} in row "
            f"{sheet.rows[cells.index('')]:,}. Fill the cell, or remove the row."
        )
    if not any(map(os.path.isfile, paths)):
        raise UserError(
            f"None of the {noun}s in column {column!r} of {sheet.origin} exists, such as "
            f"{paths[0]}. Paths must be absolute, or relative to {folder}. To train on the other "
            "columns instead, pass this one to --ignore."
        )
    return paths


def list_manifest(
    path: Path, sheet: Sheet, column: str, labels: Labels, media: Sequence[Medium]
) -> Listing:
    """Return the labelled files of the manifest at `path`."""
    paths, notes = listed_paths(sheet, column, path.parent, media), list(sheet.notes)
    label, domain, medium = labels.label, labels.domain, medium_of(paths, media)
    if isinstance(label, Coded):
        classes, measured, names = label.names, None, np.take(label.names, label.codes).tolist()
    else:
        classes, measured, names = (), label, [""] * len(paths)
    examples = list(map(Example, paths, (domain.names[d] for d in domain.codes), names))
    if repeated := [file for file, count in Counter(paths).items() if count > 1]:
        notes.append(
            f"{sheet.origin} lists {counted(len(repeated), medium.noun)} more than once: "
            f"{abbreviate_list(repeated)}."
        )
    return Listing(path, domain.names, classes, examples, medium, tuple(notes), measured)


def named_files(path: Path, medium: Medium, warn: Callable[[str], object]) -> list[Path]:
    """Return the files to predict: this one, or those of a folder."""
    if not path.is_dir():
        return [path]
    files = list(walk(path))
    if not any(map(medium.has, files)):
        raise UserError(f"The folder {path} holds no {medium.noun}s.")
    if others := [file.relative_to(path) for file in files if not medium.has(file)]:
        warn(f"Ignored {counted(len(others), 'file')} of another kind: {abbreviate_list(others)}.")
    return list(filter(medium.has, files))


def files_of_model(sheet: Sheet, medium: Medium, options: DataOptions, folder: Path) -> list[Path]:
    """Return the files that a table lists for a model of this medium."""
    column = path_column(sheet, options, folder, [medium])
    if column is None or medium.has(Path(column)):
        raise UserError(
            f"The model takes {medium.noun}s, so {sheet.origin} needs a column of {medium.noun} "
            f"files under a name. Choose it with --path-column. {sheet.contents}"
        )
    return listed_paths(sheet, column, folder, [medium])


def load_manifest(listing: Listing, labels: Labels, options: DataOptions) -> DomainData:
    """Decode a listing's files, and attach any groups and subgroups of `labels`."""
    data = load_listing(listing, options)
    readable = set(data.files or ())
    return with_groups(data, labels, [example.path in readable for example in listing.examples])


def _path(folder: Path, cell: str) -> Path:
    return folder / cell.replace("\\", "/")


def _holds_files(cells: np.ndarray, folder: Path, media: Sequence[Medium]) -> bool:
    """Return whether most of these cells name files of one of the media.

    Tables of features often name the files that they came from, so the files must be there. The
    usual images need not be, so that a manifest in the wrong folder is told so.
    """
    paths = [_path(folder, name) for name in map(text, cells) if name]
    if not any(sign.isalpha() for path in paths for sign in path.suffix):
        return False  # as for numbers and most words, which need no look at the disk
    if any(map(os.path.isfile, paths)):
        return 2 * sum(map(medium_of(paths, media).has, paths)) > len(paths)
    usual = {extension for medium in media for extension in medium.usual}
    return 2 * sum(path.suffix.lower() in usual for path in paths) > len(paths)
