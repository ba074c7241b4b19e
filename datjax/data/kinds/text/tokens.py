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
    """Tokenised texts, and how many of them were cut short."""

    ids: np.ndarray  # float32 [text, length], which holds any vocabulary's numbers exactly
    cut: int

    @property
    def notes(self) -> tuple[str, ...]:
        if not self.cut:
            return ()
        return (f"Cut {counted(self.cut, 'text')} to the first {self.ids.shape[1]} tokens.",)


def bare_tokenizer(tokenizer: dict[str, Any]) -> str:
    """Return a tokenizer.json that neither pads nor cuts.

    Versions 0 and 1 of tokenizers have different ways to ask for that.
    """
    return json.dumps(tokenizer | {"padding": None, "truncation": None}, separators=(",", ":"))


def tokenise(tokenizer: str, texts: Sequence[str], length: int) -> Tokens:
    """Return `length` token ids for each text. A text that is cut keeps its closing token."""
    ids, cut, most_characters = (
        np.full((len(texts), length), PADDING, np.float32),
        0,
        CHARACTERS * length,
    )
    for first in range(0, len(texts), AT_ONCE):
        batch = texts[first : first + AT_ONCE]
        part = [text[:most_characters].encode(errors="replace").decode() for text in batch]
        for row, encoding in enumerate(_encoder(tokenizer)(part), first):
            whole = encoding.ids
            kept = whole if len(whole) <= length else [*whole[: length - 1], whole[-1]]
            ids[row, : len(kept)] = kept
            cut += len(whole) > length or len(texts[row]) > most_characters
    return Tokens(ids, cut)


def lengths(ids: np.ndarray) -> np.ndarray:
    """Return the number of tokens in each row, without its padding."""
    return (ids != PADDING).sum(axis=1)


@functools.lru_cache(maxsize=2)
def _encoder(tokenizer: str) -> Callable[[list[str]], Any]:
    """Return the function that tokenises a list of texts, from the text of a tokenizer.json."""
    library = optional("tokenizers", "text")
    try:
        loaded = library.Tokenizer.from_str(tokenizer)
        return (loaded.compile() if hasattr(loaded, "compile") else loaded).encode_batch
    except Exception as error:  # the library raises no narrower one
        raise UserError(f"The model's tokenizer.json cannot be used: {error}") from None
