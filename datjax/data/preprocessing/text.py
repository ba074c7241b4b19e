"""From texts, and any other columns, to the rows that `models.bert.TextEncoder` takes."""

import warnings
from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jax import Array
from jax.typing import ArrayLike

from datjax.data import arrays, inputs
from datjax.data.inputs import Paths, Warn
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.preprocessing.scaling import Form
from datjax.data.preprocessing.tables import TablePreprocessing, fit_table
from datjax.data.tabular import frames, sheets
from datjax.data.text.columns import ROUND, TextData, read_texts
from datjax.data.text.tokens import lengths, tokenise
from datjax.errors import UserError
from datjax.former_rules import of_reading


class TextPreprocessing(Form, frozen=True):
    """A raw row is that of any table, and then `length` token ids, padded with −1."""

    kind: Literal["text"] = "text"
    text_columns: tuple[str, ...]
    tokenizer: str = pydantic.Field(repr=False)
    length: int
    width: int  # of the zeros that begin an input, where δ shifts the tokens' embeddings
    table: TablePreprocessing | None = None

    raw_dtype: ClassVar[np.dtype] = np.dtype(np.float32)
    bounds: ClassVar[None] = None
    pixels: ClassVar[None] = None

    @property
    def columns(self) -> tuple[Any, ...]:
        return self.table.columns if self.table else ()

    @property
    def offset(self) -> tuple[float, ...]:
        return self.table.offset if self.table else ()

    @property
    def header(self) -> list[str]:
        return [*self.text_columns, *(column.name for column in self.columns)]

    @property
    def beside(self) -> int:
        """The number of the table's inputs."""
        return self.table.input_shape[0] if self.table else 0

    @property
    def numeric(self) -> int:
        """Of the inputs, and of the encoder's features too."""
        return self.width + (self.table.numeric if self.table else 0)

    @property
    def raw_shape(self) -> tuple[int, ...]:
        return (len(self.columns) + self.length,)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.width + self.beside + self.length,)

    @property
    def work_shape(self) -> tuple[int, ...]:
        return self.length, self.width

    def apply(self, raw: ArrayLike, xp: ModuleType = jnp) -> Array:
        cells, ids = xp.split(xp.asarray(raw, np.float32), [len(self.columns)], axis=1)
        table = self.table.apply(cells, xp) if self.table else cells
        return xp.hstack([xp.zeros((ids.shape[0], self.width), np.float32), table, ids])

    def order(self, rows: np.ndarray) -> np.ndarray:
        return np.argsort(lengths(rows[:, -self.length :]), kind="stable")

    def trimmed(self, rows: np.ndarray) -> np.ndarray:
        """To a power of two, so that few shapes are ever compiled."""
        longest = int(lengths(rows[:, -self.length :]).max(initial=ROUND))
        return rows[:, : rows.shape[1] - self.length + (1 << (longest - 1).bit_length())]

    def read(
        self, paths: Paths, options: DataOptions = DEFAULTS, warn: Warn = warnings.warn
    ) -> inputs.Inputs:
        options = replace(options, former_rules=self.former_rules)
        return inputs.read_tables(paths, self.header, self.encode, options, warn)

    def encode(self, sheet: sheets.Sheet, options: DataOptions, warn: Warn) -> np.ndarray:
        texts, notes = read_texts(sheet, sheet.require(self.text_columns, "that the model needs"))
        cells = [self.table.encode(sheet, options, warn)] if self.table else []
        tokens = tokenise(self.tokenizer, texts, self.length)
        for note in (*notes, *tokens.notes):
            warn(note)
        return np.hstack([*cells, tokens.ids])

    def convert(self, x: Any) -> np.ndarray:
        """A data frame, or for a model of one column its texts."""
        if (frame := frames.as_frame(x)) is None:
            given = arrays.as_array([x] if isinstance(x, str) else x)
            if given.shape[1:] not in ((), (1,)) or len(self.header) > 1:
                raise UserError(
                    f"The model takes a data frame with the columns {', '.join(self.header)}"
                    + (", or a list of texts." if len(self.header) == 1 else ".")
                )
            frame = frames.from_rows(given.reshape(-1, 1), self.header)
        return self.encode(sheets.from_frame(frame, frames.ORIGIN), DEFAULTS, warnings.warn)


def fit_text(data: TextData, rows: np.ndarray, options: DataOptions) -> TextPreprocessing:
    count = len(data.columns or ())
    return TextPreprocessing(
        text_columns=data.text_columns,
        tokenizer=data.tokenizer,
        length=data.x.shape[1] - count,
        width=data.width,
        former_rules=of_reading(options.former_rules),
        table=fit_table(data, data.x[rows, :count], options) if count else None,
    )
