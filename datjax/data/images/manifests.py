"""Images listed in a table, by paths that are relative to it."""

import os
from collections import Counter
from pathlib import Path

import numpy as np

from datjax.data.domains import DomainData
from datjax.data.images.folders import Example, Listing, is_image, load_listing
from datjax.data.options import DataOptions
from datjax.data.tabular.cells import Coded, text
from datjax.data.tabular.labels import Labels, with_groups
from datjax.data.tabular.sheets import PATHS, Sheet
from datjax.errors import UserError
from datjax.phrases import counted, some

SAMPLE = 100  # rows that tell whether a column holds images


def path_column(sheet: Sheet, options: DataOptions) -> str | None:
    """The column of image files, if the table is a manifest."""
    if options.path_template:
        return PATHS
    if options.path_column:
        return sheet.require([options.path_column], "for --path-column")[0]
    found = [name for name, cells in sheet.columns.items() if _holds_images(cells[:SAMPLE])]
    if len(found) > 1:
        raise UserError(
            f"{sheet.origin} has several columns of image files: {some(list(map(repr, found)))}. "
            "Choose one with --path-column."
        )
    return found[0] if found else None


def image_paths(sheet: Sheet, column: str, folder: Path) -> list[Path]:
    cells = [str(cell).strip() if text(cell) else "" for cell in sheet.columns[column]]
    if not all(cells):
        raise UserError(
            f"Column {column!r} of {sheet.origin} names no image in row "
            f"{sheet.rows[cells.index('')]:,}. Fill the cell, or remove the row."
        )
    paths = [folder / cell.replace("\\", "/") for cell in cells]
    if not any(map(os.path.isfile, paths)):
        raise UserError(
            f"None of the images in column {column!r} of {sheet.origin} exists, such as "
            f"{paths[0]}. Paths must be absolute, or relative to {folder}. To train on the other "
            "columns instead, pass this one to --ignore."
        )
    return paths


def list_manifest(path: Path, sheet: Sheet, column: str, labels: Labels) -> Listing:
    paths, notes = image_paths(sheet, column, path.parent), list(sheet.notes)
    label, domain = labels[:2]
    is_class = isinstance(label, Coded)
    names = np.take(label.names, label[1]).tolist() if is_class else [""] * len(paths)
    examples = list(map(Example, paths, (domain.names[d] for d in domain.codes), names))
    if repeated := [file for file, count in Counter(paths).items() if count > 1]:
        notes.append(
            f"{sheet.origin} lists {counted(len(repeated), 'image')} more than once, so a model "
            f"may be scored on what it has trained on: {some(repeated)}."
        )
    if isinstance(label, Coded):
        return Listing(path, domain.names, label.names, examples, tuple(notes))
    return Listing(path, domain.names, (), examples, tuple(notes), label)


def load_manifest(listing: Listing, labels: Labels | None, options: DataOptions) -> DomainData:
    data = load_listing(listing, options)
    if labels is None:
        return data
    readable = set(data.files or ())
    return with_groups(data, labels, [example.path in readable for example in listing.examples])


def _holds_images(cells: np.ndarray) -> bool:
    names = list(filter(None, map(text, cells)))
    return 2 * sum(is_image(Path(name)) for name in names) > len(names)
