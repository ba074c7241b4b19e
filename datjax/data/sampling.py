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
    # Of each domain, its rows' summed weights. Without them, pooled rows are equally likely.
    totals: Sequence[float] | None = None

    def batches(self, numbers: Sequence[int], stream: int = 0) -> np.ndarray:
        """Return rows as `[batch, example, domain]`. The training steps use stream 0."""
        shape = (self.per_step or len(self.rows), self.batch_size)
        uniform = np.stack(
            [np.random.default_rng((self.seed, stream, n)).random(shape) for n in numbers]
        )
        if self.pooled and self.totals is not None:
            return self._joined[0][np.searchsorted(self._pooled_ends, uniform)].swapaxes(1, 2)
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

    @property
    def chances(self) -> np.ndarray:
        """Each row's share of a batch, on average, for one domain's rows after another's."""
        totals = [len(own) for own in self.rows] if self.totals is None else self.totals
        shares = np.array(totals if self.pooled else [1] * len(self.rows), float)
        by_domain = zip(self.cumulative, shares / shares.sum(), strict=True)
        return np.concatenate([share * np.diff(ends, prepend=0) for ends, share in by_domain])

    @functools.cached_property
    def _pooled_ends(self) -> np.ndarray:
        ends = np.cumsum(self.chances)
        return ends / ends[-1]

    def with_copy(self, offset: int) -> "Sampler":
        """Return a sampler that draws half its rows from a copy, which lies `offset` further on."""
        rows = [np.concatenate([own, own + offset]) for own in self.rows]
        cumulative = [np.concatenate([ends, 1 + ends]) / 2 for ends in self.cumulative]
        return replace(self, rows=rows, cumulative=cumulative)

    def class_shares(self, y: np.ndarray, classes: int) -> np.ndarray:
        """Return how much of a batch each class makes up, on average."""
        return np.bincount(y[np.concatenate(self.rows)], self.chances, classes)


def make_sampler(
    rows: Sequence[np.ndarray],
    batch_size: int,
    seed: int,
    balanced_by: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> Sampler:
    """Make a sampler of each domain's `rows`, which it draws in proportion to any `weights`.

    Each value of `balanced_by` that a domain has is equally likely in it.
    """

    def cumulative(own: np.ndarray) -> np.ndarray:
        chances = np.ones(len(own)) if weights is None else weights[own]
        ends = np.cumsum(chances if balanced_by is None else evened_out(chances, balanced_by[own]))
        return ends / ends[-1]

    totals = None if weights is None else [weights[own].sum() for own in rows]
    return Sampler(rows, [cumulative(own) for own in rows], batch_size, seed, totals=totals)


def evened_out(weights: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Scale the weights so that those of each value of `y` sum to 1."""
    return weights / np.bincount(y, weights)[y]


def sampling_correction(natural: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Return what to add to logits that were learnt with the classes in the shares `drawn`.

    By Bayes' rule, the probabilities are then those of classes in the shares `natural`.
    """
    return np.log(np.divide(natural, drawn, out=np.ones(len(drawn)), where=drawn > 0))


@functools.lru_cache(maxsize=64)
def _shuffled_domains(seed: int, number: int, domains: int) -> np.ndarray:
    """Return the order of the domains after that number of shuffles."""
    return np.random.default_rng((seed, number, 0, 1)).permutation(domains)
