"""Free text, alone or beside a table's other columns, as `models.bert.TextEncoder` takes it."""

from types import ModuleType
from typing import Any, ClassVar, Literal

import numpy as np
import pydantic

from datjax.data import arrays
from datjax.data.domains import DomainData
from datjax.data.inputs import Warn
from datjax.data.kinds.base import InputKind, Preprocessing
from datjax.data.kinds.table import TablePreprocessing, fit_table
from datjax.data.kinds.text.columns import ROUND, TextData, load_text, read_texts
from datjax.data.kinds.text.tokens import PADDING, lengths, tokenise
from datjax.data.options import DEFAULTS, DataOptions
from datjax.data.scaling import Array
from datjax.data.tabular import frames, sheets
from datjax.errors import UserError
from datjax.support import messages

FEW_IDS = 30  # fewer than any vocabulary has


class TextPreprocessing(Preprocessing, frozen=True):
    """The preprocessing of texts. A raw row is any table's, then `length` ids padded with −1."""

    kind: Literal["text"] = "text"
    text_columns: tuple[str, ...]
    tokenizer: str = pydantic.Field(repr=False)
    length: int
    width: int  # of the zeros that begin an input, where δ shifts the tokens' embeddings
    table: TablePreprocessing | None = None
    prefix: str = ""
    shares_tokens: bool = False  # among the columns of a row that is too long

    adapts_features: ClassVar[bool] = True
    has_tokens: ClassVar[bool] = True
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
        """How many of the inputs δ may move."""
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

    def transform(self, rows: Array, xp: ModuleType) -> Array:
        cells, ids = xp.split(rows, [len(self.columns)], axis=1)
        table = self.table.apply(cells, xp) if self.table else cells
        return xp.hstack([xp.zeros((ids.shape[0], self.width), np.float32), table, ids])

    def for_training(self, data: DomainData, rows: np.ndarray) -> np.ndarray:
        """Leave the table's inputs to the table, which keeps a row's own label out of them."""
        inputs = super().for_training(data, rows)
        if self.table:
            inputs[:, self.width : -self.length] = self.table.for_training(data, rows)
        return inputs

    def order(self, rows: np.ndarray) -> np.ndarray:
        return np.argsort(lengths(rows[:, -self.length :]), kind="stable")

    def trimmed(self, rows: np.ndarray) -> np.ndarray:
        """Trim to a power of two, so that few shapes are ever compiled."""
        longest = int(lengths(rows[:, -self.length :]).max(initial=ROUND))
        return rows[:, : rows.shape[1] - self.length + (1 << (longest - 1).bit_length())]

    def encode(self, sheet: sheets.Sheet, options: DataOptions, warn: Warn) -> np.ndarray:
        sheet = self.as_trained(sheet)
        texts, notes = read_texts(sheet, sheet.require(self.text_columns, "that the model needs"))
        cells = [self.table.encode(sheet, options, warn)] if self.table else []
        tokens = tokenise(self.tokenizer, texts, self.length, self.prefix, self.shares_tokens)
        for note in (*notes, *tokens.notes):
            warn(note)
        return np.hstack([*cells, tokens.ids])

    def convert(self, x: Any) -> np.ndarray:
        """Take a data frame, or for a model of one column its texts."""
        if (frame := frames.as_frame(x)) is None:
            texts = arrays.as_array([x] if isinstance(x, str) else x)
            if texts.shape[1:] not in ((), (1,)) or len(self.header) > 1:
                raise UserError(
                    f"The model takes a data frame with the columns {', '.join(self.header)}"
                    + (", or a list of texts." if len(self.header) == 1 else ".")
                )
            frame = frames.from_rows(texts.reshape(-1, 1), self.header)
        return self.encode(
            sheets.from_frame(frame, frames.ORIGIN, self.header), DEFAULTS, messages.warn
        )

    def for_backbone(self) -> "TextPreprocessing":
        """Leave out the table, which passes the encoder by, so that splits share the features."""
        return self.model_copy(update={"table": None})

    def backbone_rows(self, raw: np.ndarray) -> np.ndarray:
        return raw[:, -self.length :]

    def head_for_training(
        self, features: np.ndarray, data: DomainData, rows: np.ndarray
    ) -> tuple[np.ndarray, int]:
        if not self.table:
            return features, features.shape[1]
        inputs = np.hstack([features, self.table.for_training(data, rows)])
        return inputs, features.shape[1] + self.table.numeric

    @property
    def measured_names(self) -> dict[int, str]:
        of_text = enumerate(("tokens in a text", "rarity of its tokens"), len(self.columns))
        return (self.table.measured_names if self.table else {}) | dict(of_text)

    def measured(self, raw: np.ndarray) -> np.ndarray:
        """Add each text's length and rarity to the table's numbers.

        Vocabularies list common tokens first, so jargon and other languages have high ids.
        """
        cells, ids = np.split(raw, [len(self.columns)], axis=1)
        count = lengths(ids)
        rarity = np.log1p(ids.clip(0)).sum(axis=1) / np.maximum(count, 1)
        return super().measured(np.hstack([cells, np.stack([count, rarity], axis=1)]))

    @property
    def date_columns(self) -> set[str]:
        return self.table.date_columns if self.table else set()

    @property
    def categorical_columns(self) -> dict[int, Any]:
        return self.table.categorical_columns if self.table else {}

    @property
    def column_places(self) -> dict[str, slice]:
        """The columns of text have become one row of tokens, and so count as one."""
        texts = {" + ".join(self.text_columns): slice(len(self.columns), None)}
        return texts | (self.table.column_places if self.table else {})

    def described(self) -> dict[str, Any]:
        return {
            "columns": self.table.described()["columns"] if self.table else [],
            "text_columns": self.text_columns,
            "prefix": self.prefix,
            "tokens": self.length,
            "shares_tokens": self.shares_tokens,
            "padding": PADDING,
            "tokenizer": self.tokenizer,
        }

    def random_rows(self, count: int) -> np.ndarray:
        random = np.random.default_rng(count)
        is_token = np.arange(self.length) < random.integers(1, self.length + 1, (count, 1))
        ids = np.where(is_token, random.integers(FEW_IDS, size=is_token.shape), PADDING)
        table = [self.table.random_rows(count)] if self.table else []
        return np.hstack([*table, ids], dtype=np.float32)


def _fit(data: DomainData, rows: np.ndarray, options: DataOptions) -> TextPreprocessing:
    assert isinstance(data, TextData)
    return TextPreprocessing(
        text_columns=data.text_columns,
        tokenizer=data.tokenizer,
        length=data.x.shape[1] - len(data.columns or ()),
        width=data.width,
        prefix=options.prefix or "",
        shares_tokens=options.follows_pretrained,
        table=fit_table(data, rows, options) if data.columns else None,
    )


KIND = InputKind(
    "text",
    _fit,
    settings=("missing_flags", "scale", "max_tokens", "prefix"),
    load_columns=load_text,
    asked_by="text",
    needs_network="text",
    tuning_epochs=5,
)
