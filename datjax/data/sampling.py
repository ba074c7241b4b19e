"""Which rows make up each step's batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Sampler:
    """A sampler draws rows with replacement. A batch depends only on the seed and its number."""

    rows: Sequence[np.ndarray]  # of each training domain
    cumulative: Sequence[np.ndarray]  # the probabilities of those rows, summed
    batch_size: int
    seed: int
    per_step: int | None = None  # domains in a batch, if not all
    pooled: bool = False  # each place of a batch is drawn from the rows of all domains alike

    def batches(self, numbers: Sequence[int], stream: int = 0) -> np.ndarray:
        """Return rows as `[batch, example, domain]`. The training steps use stream 0."""
        shape = (self.per_step or len(self.rows), self.batch_size)
        uniform = np.stack(
            [np.random.default_rng((self.seed, stream, n)).random(shape) for n in numbers]
        )
        if self.pooled:
            return self._joined[0][(uniform * len(self._joined[0])).astype(int)].swapaxes(1, 2)
        if (domains := self.domains(numbers)) is None:
            picks = zip(self.rows, self.cumulative, uniform.swapaxes(0, 1), strict=True)
            return np.stack([rows[np.searchsorted(ends, u)] for rows, ends, u in picks], axis=-1)
        rows, ends = self._joined
        return rows[np.searchsorted(ends, 2 * domains[..., None] + uniform)].swapaxes(1, 2)

    def domains(self, numbers: Sequence[int]) -> np.ndarray | None:
        """Return the domains of each batch, or None if every batch has all of them.

        They are dealt from a shuffled pack, which is shuffled anew when it runs out.
        """
        if not (size := self.per_step):
            return None
        deals = (divmod(number, len(self.rows) // size) for number in numbers)
        hands = [
            _shuffled_domains(self.seed, n, len(self.rows))[hand * size :][:size]
            for n, hand in deals
        ]
        return np.sort(np.array(hands, np.int32))

    @functools.cached_property
    def _joined(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all rows, and their sums of probabilities, of which domain d's begin at 2·d."""
        ends = [2 * number + own for number, own in enumerate(self.cumulative)]
        return np.concatenate(self.rows), np.concatenate(ends)

    def with_copy(self, offset: int) -> "Sampler":
        """Return a sampler that draws half its rows from a copy, which lies `offset` further on."""
        rows = [np.concatenate([own, own + offset]) for own in self.rows]
        cumulative = [np.concatenate([ends, 1 + ends]) / 2 for ends in self.cumulative]
        return replace(self, rows=rows, cumulative=cumulative)

    def class_shares(self, y: np.ndarray, classes: int) -> np.ndarray:
        """Return how much of a batch each class makes up, on average."""
        chances = np.concatenate([np.diff(ends, prepend=0) for ends in self.cumulative])
        totals = np.bincount(
            y[np.concatenate(self.rows)], None if self.pooled else chances, classes
        )
        return totals / (len(chances) if self.pooled else len(self.rows))


def make_sampler(
    rows: Sequence[np.ndarray], y: np.ndarray, batch_size: int, seed: int, balanced: bool
) -> Sampler:
    """Make a sampler of each domain's `rows`.

    With `balanced`, each value of `y` that a domain has is equally likely in it.
    """

    def cumulative(labels: np.ndarray) -> np.ndarray:
        ends = np.cumsum(1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels)))
        return ends / ends[-1]

    return Sampler(rows, [cumulative(y[own]) for own in rows], batch_size, seed)


@functools.lru_cache(maxsize=64)
def _shuffled_domains(seed: int, number: int, domains: int) -> np.ndarray:
    """Return the order of the domains after that number of shuffles."""
    return np.random.default_rng((seed, number, 0, 1)).permutation(domains)
