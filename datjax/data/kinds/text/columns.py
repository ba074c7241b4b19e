"""A table with columns of free text, alone or beside its other columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import numpy as np

from datjax.data.copies import digests
from datjax.data.domains import DomainData, fingerprint
from datjax.data.kinds.text.tokens import Cells, joined, lengths, tokenise
from datjax.data.options import DataOptions
from datjax.data.tabular.encoding import load_table
from datjax.data.tabular.labels import Labels, labelled
from datjax.data.tabular.sheets import Sheet, row_numbers
from datjax.errors import UserError

MAX_TOKENS = 2**28  # rows times their length, which take 1 GB
WORDS_OF_A_COPY = 5  # from which two texts are not equal by chance
MOST_UNKNOWN = 0.5  # the share of the tokens, above which training would be pointless
ROUND = 16  # a row's length is a multiple of this, unless it is the longest allowed


@dataclass(frozen=True, eq=False)
class TextData(DomainData):
    """Data with texts. `x` holds any table's `columns`, and after `tokenised` the token ids."""

    text_columns: tuple[str, ...] = ()
    texts: tuple[Cells, ...] = ()
    tokenizer: str = ""
    width: int = 0  # of the encoder whose tokenizer that is

    @cached_property
    def fine_fingerprint(self) -> str:
        """A fingerprint that leaves out the tokens, which depend on the model."""
        table = self.x[:, : len(self.columns or ())]
        return fingerprint((self.fingerprint,), np.array(self.offset), table)


def load_text(sheet: Sheet, labels: Labels, options: DataOptions) -> TextData:
    """Return a table's texts and other columns as data, not yet tokenised."""
    why = "for --text, besides the label, the domain and those that are ignored"
    names = list(dict.fromkeys(sheet.require(options.text, why)))
    rows, notes = read_texts(sheet, names)
    texts = tuple(map(joined, rows))
    if not any(texts):
        raise UserError(f"Column {names[0]!r} of {sheet.origin} holds no text.")
    others = {name: cells for name, cells in sheet.columns.items() if name not in names}
    if others:
        table = load_table(replace(sheet, columns=others), labels, options)
    else:
        table = labelled(np.empty((len(texts), 0), np.float32), labels)
        table = replace(table, notes=(*sheet.notes, *table.notes))
    table = replace(
        table, fingerprint=fingerprint((table.fingerprint,), texts), notes=(*table.notes, *notes)
    )
    table = replace(table, digests=digests(map(_content, texts, table.x)))
    return TextData(
        **{field.name: getattr(table, field.name) for field in fields(table)},
        text_columns=tuple(names),
        texts=rows,
    )


def _content(text: str, cells: np.ndarray) -> bytes:
    """Return what makes a row a copy. A short text, such as "none", needs equal cells too."""
    words = text.casefold().split()
    content = " ".join(words).encode(errors="replace")
    return content if len(words) >= WORDS_OF_A_COPY else content + cells.tobytes()


def read_texts(sheet: Sheet, names: Sequence[str]) -> tuple[tuple[Cells, ...], list[str]]:
    """Return each row's cells in these columns, and a note of the rows without any text."""
    texts = tuple(zip(*map(sheet.texts, names), strict=True))
    empty = [int(row) for row, cells in zip(sheet.rows, texts, strict=True) if not any(cells)]
    return texts, [f"The text is empty in {row_numbers(empty)}."] if empty else []


def needed_length(ids: np.ndarray) -> int:
    """Return a round number of tokens, beyond which all these rows hold only padding."""
    return int(-(-lengths(ids).max() // ROUND) * ROUND)


_tokens = lru_cache(maxsize=1)(tokenise)  # every run of a study has the same texts


def tokenised(
    data: TextData, tokenizer: str, width: int, length: int, options: DataOptions, tight: bool
) -> TextData:
    """Add `length` token ids to each row, or with `tight` as many as the longest text needs."""
    if len(data.texts) * length > MAX_TOKENS:
        raise UserError(
            f"{len(data.texts):,} texts of up to {length} tokens are above the limit of "
            f"{MAX_TOKENS:,} tokens. Use fewer rows, or a lower max_tokens."
        )
    tokens = _tokens(
        tokenizer, data.texts, length, options.prefix or "", options.follows_pretrained
    )
    if tokens.unknown_share > MOST_UNKNOWN and options.follows_pretrained:
        raise UserError(" ".join(["The encoder cannot read these texts.", *tokens.notes]))
    kept = needed_length(tokens.ids) if tight else length
    x, notes = np.hstack([data.x, tokens.ids[:, :kept]]), (*data.notes, *tokens.notes)
    return replace(data, x=x, notes=notes, tokenizer=tokenizer, width=width)
