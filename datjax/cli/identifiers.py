"""The user's own name for each row that a model is asked about."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from datjax.data.inputs import Paths, existing
from datjax.data.kinds.base import Preprocessing
from datjax.data.listings import manifests
from datjax.data.options import DataOptions
from datjax.data.tabular import sheets
from datjax.data.tabular.cells import text
from datjax.errors import UserError


class Identifiers(NamedTuple):
    """The column that `--id` names."""

    column: str
    values: list[str]  # as the tables have them
    files: list[Path]  # that the rows name, where unreadable ones may be skipped

    def of(self, inputs: Sequence[str]) -> list[str]:
        """Return the identifiers of the `inputs` that have been read from the same tables."""
        if len(inputs) == len(self.values):
            return self.values
        kept = set(inputs)
        return [id_ for id_, file in zip(self.values, self.files, strict=True) if str(file) in kept]


def read_identifiers(
    paths: Paths, column: str, form: Preprocessing, options: DataOptions
) -> Identifiers:
    """Read the user's column from the tables that a model with this preprocessing is to read."""
    identifiers = Identifiers(column, [], [])
    for path in existing(paths):
        if path.is_dir() or not sheets.is_table(path):
            raise UserError(f"--id names a column of a table or a manifest, and {path} is neither.")
        sheet = form.read_sheet(path, options)
        if not form.medium:  # as for predicting
            sheet = sheet.with_empty_rows()
        cells = sheet.columns[sheet.require([column], "for --id")[0]]
        identifiers.values.extend(cell if isinstance(cell, str) else text(cell) for cell in cells)
        if options.skip_corrupt and form.medium:
            identifiers.files.extend(
                manifests.files_of_model(sheet, form.medium, options, path.parent)
            )
    return identifiers
