"""Texts as rows of token ids."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datjax.errors import UserError, optional
from datjax.support.messages import abbreviate_list, counted

PADDING = -1
CHARACTERS = 50  # that are read for each token, so that a huge cell costs no more than others
AT_ONCE = 4096  # texts
MULTILINGUAL = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
OTHER_LANGUAGES = f"For other languages or emoji, train a multilingual encoder, as {MULTILINGUAL}."

Cells = tuple[str, ...]  # of one row, in its columns of text


class Tokens(NamedTuple):
    """Tokenised texts, with warnings of what the encoder does not get to see."""

    ids: np.ndarray  # float32 [text, length], which holds any vocabulary's numbers exactly
    notes: tuple[str, ...]
    unknown_share: float  # of the texts' own tokens


class Tokenizer(NamedTuple):
    """A loaded tokenizer.json."""

    encode: Callable[[Sequence[str]], list[list[int]]]
    marks: list[int]  # the tokens that open and close every text. The last one closes it.
    unknown: int | None  # the token that stands for whatever is not in the vocabulary

    def unmarked(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the tokens of each text, without those that open and close it."""
        start, stop = len(self.marks[:-1]), -1 if self.marks else None
        return [ids[start:stop] for ids in self.encode(texts)]


def bare_tokenizer(tokenizer: dict[str, Any]) -> str:
    """Return a tokenizer.json that neither pads nor cuts.

    Versions 0 and 1 of tokenizers have different ways to ask for that.
    """
    return json.dumps(tokenizer | {"padding": None, "truncation": None}, separators=(",", ":"))


def joined(cells: Cells) -> str:
    """Return the cells of a row as one text."""
    return " ".join(filter(None, cells))


def tokenise(
    tokenizer: str, rows: Sequence[Cells], length: int, prefix: str = "", shared: bool = True
) -> Tokens:
    """Return `length` token ids for each row, whose cells are joined after `prefix`.

    A row that is too long keeps its closing token. If the tokens are `shared`, each cell keeps
    its start, and otherwise only the joined text does.
    """
    loaded, most = _loaded(tokenizer), CHARACTERS * length
    around = len(loaded.encode([prefix.rstrip()])[0])
    if around >= length:
        raise UserError(f"The prefix leaves none of the {length} tokens for a text. Shorten it.")
    ids, kept_shares = np.full((len(rows), length), PADDING, np.float32), []
    for first in range(0, len(rows), AT_ONCE):
        texts = [joined(cells) for cells in rows[first : first + AT_ONCE]]
        for row, whole in enumerate(loaded.encode([prefix + t[:most] for t in texts]), first):
            share_read = most / max(most, len(texts[row - first]))
            kept, cells = whole, [cell[:most] for cell in rows[row] if cell]
            if len(whole) > length or share_read < 1:
                kept_shares.append(share_read * min(1, length / len(whole)))
                if shared and len(cells) > 1:
                    kept = _share_out(loaded, prefix, cells, length - around)
            kept = kept if len(kept) <= length else [*kept[: length - 1], kept[-1]]
            ids[row, : len(kept)] = kept
    own = max(1, int(np.maximum(lengths(ids) - around, 0).sum()))
    notes = *_cut_notes(kept_shares, length), *_language_notes(loaded, rows, ids, own)
    return Tokens(ids, notes, float((ids == loaded.unknown).sum() / own))


def _share_out(tokenizer: Tokenizer, prefix: str, cells: Sequence[str], room: int) -> list[int]:
    """Return a row in which the cells share `room` tokens. A short one leaves more to the rest."""
    start = prefix.rstrip()
    spaced = [prefix[len(start) :] + cells[0], *(f" {cell}" for cell in cells[1:])]
    opening, *parts = tokenizer.unmarked([start, *spaced])
    for done, part in enumerate(sorted(parts, key=len)):
        del part[room // (len(parts) - done) :]
        room -= len(part)
    return [*tokenizer.marks[:-1], *opening, *itertools.chain(*parts), *tokenizer.marks[-1:]]


def _cut_notes(kept_shares: Sequence[float], length: int) -> Iterator[str]:
    if kept_shares:
        yield (
            f"Cut {counted(len(kept_shares), 'text')} to {length} tokens, which leaves out about "
            f"{1 - np.mean(kept_shares):.0%} of such a text."
        )


def _language_notes(
    tokenizer: Tokenizer, rows: Sequence[Cells], ids: np.ndarray, own: int
) -> Iterator[str]:
    """Warn of tokens that are unknown, and of words that can only be spelt out."""
    is_unknown = ids == tokenizer.unknown
    if (affected := np.flatnonzero(is_unknown.any(axis=1))).size:
        words = _words([rows[row] for row in affected[:20]])
        encoded = zip(words, tokenizer.encode(words), strict=True)
        shown = [repr(word[:20]) for word, tokens in encoded if tokenizer.unknown in tokens]
        yield (
            f"The encoder does not know {is_unknown.sum():,} of {counted(own, 'token')}, in "
            f"{counted(len(affected), 'text')}, and reads all those alike: "
            f"{abbreviate_list(shown, 3)}. {OTHER_LANGUAGES}"
        )
    # English vocabularies hold the letters of other scripts, and hardly any of their words. A
    # longer run of letters is of a script without spaces, where a token for each is usual.
    sample = _words(rows[:: len(rows) // 100 + 1])
    words = [word for word in sample if word.isalpha() and 4 <= len(word) <= 12]
    tokens = tokenizer.unmarked(words)
    spelt = sum(len(own) > 0.75 * len(word) for word, own in zip(words, tokens, strict=True))
    if spelt >= max(20, len(sample) / 4):
        yield (
            f"The encoder reads about {spelt / len(sample):.0%} of the words letter by letter, so "
            f"it hardly knows their language. {OTHER_LANGUAGES}"
        )


def _words(rows: Sequence[Cells]) -> list[str]:
    """Return the distinct words near the start of these rows' cells."""
    cells = itertools.chain(*rows)
    return list(dict.fromkeys(word for cell in cells for word in cell[:5000].split()))


def lengths(ids: np.ndarray) -> np.ndarray:
    """Return the number of tokens in each row, without its padding."""
    return (ids != PADDING).sum(axis=1)


@functools.lru_cache(maxsize=2)
def _loaded(tokenizer: str) -> Tokenizer:
    """Load the text of a tokenizer.json."""
    library = optional("tokenizers", "text")
    try:
        loaded = library.Tokenizer.from_str(tokenizer)
        loaded = loaded.compile() if hasattr(loaded, "compile") else loaded
    except Exception as error:  # the library raises no narrower one
        raise UserError(f"The model's tokenizer.json cannot be used: {error}") from None

    def encode(texts: Sequence[str]) -> list[list[int]]:
        valid = [text.encode(errors="replace").decode() for text in texts]
        return [list(encoding.ids) for encoding in loaded.encode_batch(valid)]

    model = json.loads(tokenizer)["model"]
    name = model.get("unk_token")
    return Tokenizer(
        encode, encode([""])[0], model["vocab"].get(name) if name else model.get("unk_id")
    )
