"""Which rows make up each step's batch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Sampler:
    """Draws with replacement. A batch depends only on the seed and its number."""

    rows: Sequence[np.ndarray]  # of each training domain
    cumulative: Sequence[np.ndarray]  # the probabilities of those rows, summed
    batch_size: int
    seed: int

    def batches(self, numbers: Iterable[int], stream: int = 0) -> np.ndarray:
        """Rows as `[batch, example, domain]`. Stream 0 is the training steps'."""
        shape = (len(self.rows), self.batch_size)
        uniform = [np.random.default_rng((self.seed, stream, n)).random(shape) for n in numbers]
        picks = zip(self.rows, self.cumulative, np.stack(uniform, axis=1), strict=True)
        return np.stack([rows[np.searchsorted(ends, u)] for rows, ends, u in picks], axis=-1)

    def with_copy(self, offset: int) -> "Sampler":
        """Half of its draws are from a copy of the rows, which lies `offset` further on."""
        rows = [np.concatenate([own, own + offset]) for own in self.rows]
        cumulative = [np.concatenate([ends, 1 + ends]) / 2 for ends in self.cumulative]
        return Sampler(rows, cumulative, self.batch_size, self.seed)

    def class_shares(self, y: np.ndarray, classes: int) -> np.ndarray:
        """How much of a batch each class makes up, on average."""
        chances = np.concatenate([np.diff(ends, prepend=0) for ends in self.cumulative])
        return np.bincount(y[np.concatenate(self.rows)], chances, classes) / len(self.rows)


def make_sampler(
    rows: Sequence[np.ndarray], y: np.ndarray, batch_size: int, seed: int, balanced: bool
) -> Sampler:
    """With `balanced`, each class that a domain has is equally likely in it."""

    def cumulative(labels: np.ndarray) -> np.ndarray:
        ends = np.cumsum(1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels)))
        return ends / ends[-1]

    return Sampler(rows, [cumulative(y[own]) for own in rows], batch_size, seed)
