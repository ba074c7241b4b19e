"""Texts as rows of token ids."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from datjax.errors import UserError, optional
from datjax.support.messages import counted

PADDING = -1
CHARACTERS = 50  # that are read for each token, so that a huge cell costs no more than others
AT_ONCE = 4096  # texts


class Tokens(NamedTuple):
    ids: np.ndarray  # float32 [text, length], which holds any vocabulary's numbers exactly
    cut: int  # texts

    @property
    def notes(self) -> tuple[str, ...]:
        length = self.ids.shape[1]
        return (f"Cut {counted(self.cut, 'text')} to the first {length} tokens.",) * bool(self.cut)


def bare(tokenizer: dict[str, Any]) -> str:
    """A tokenizer.json that neither pads nor cuts, which tokenizers 0 and 1 ask for differently."""
    return json.dumps(tokenizer | {"padding": None, "truncation": None}, separators=(",", ":"))


def tokenise(tokenizer: str, texts: Sequence[str], length: int) -> Tokens:
    """A text that is cut keeps its closing token."""
    ids, cut, most = np.full((len(texts), length), PADDING, np.float32), 0, CHARACTERS * length
    for first in range(0, len(texts), AT_ONCE):
        given = texts[first : first + AT_ONCE]
        part = [text[:most].encode(errors="replace").decode() for text in given]
        for row, encoding in enumerate(_encoder(tokenizer)(part), first):
            whole = encoding.ids
            kept = whole if len(whole) <= length else [*whole[: length - 1], whole[-1]]
            ids[row, : len(kept)] = kept
            cut += len(whole) > length or len(texts[row]) > most
    return Tokens(ids, cut)


def lengths(ids: np.ndarray) -> np.ndarray:
    return (ids != PADDING).sum(axis=1)


@functools.lru_cache(maxsize=2)
def _encoder(tokenizer: str) -> Callable[[list[str]], Any]:
    library = optional("tokenizers", "text")
    try:
        found = library.Tokenizer.from_str(tokenizer)
        return (found.compile() if hasattr(found, "compile") else found).encode_batch
    except Exception as error:  # the library raises no narrower one
        raise UserError(f"The model's tokenizer.json cannot be used: {error}") from None
