"""Weight averaging. The step keeps one running average, and the host says each step's share."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from datjax.training.flatten import Arrays
from datjax.training.settings import RunSettings

EMA_SHARE = 0.001
START_PATIENCE, END_PATIENCE = 3, 6  # SWAD's N_s and N_e


def shares(settings: RunSettings, steps: np.ndarray) -> np.ndarray:
    """Return each step's share in the running average.

    `ema` is a plain mean until it decays at 0.999. `swad` starts anew after each evaluation.
    """
    if settings.average == "swad":
        return 1 / (1 + np.maximum(steps - 1, 0) % settings.interval)
    return np.maximum(1 / (1 + steps), EMA_SHARE)


class Valley(NamedTuple):
    """A valley is the stretch of training over which the validation loss stays low."""

    segments: range  # those that SWAD averages
    ended: bool


def find_valley(losses: Sequence[float], tolerance: float) -> Valley | None:
    """Find SWAD's valley (Cha et al., 2021), or return None while the loss still falls.

    It runs from where the validation loss stops falling until that loss stays high.
    """
    for first in range(len(losses) - START_PATIENCE + 1):
        window = losses[first : first + START_PATIENCE]
        if window[0] == min(window):
            threshold = (1 + tolerance) * statistics.fmean(window)
            for end in range(first, len(losses) - END_PATIENCE + 1):
                if min(losses[end : end + END_PATIENCE]) > threshold:
                    return Valley(range(first, end), ended=True)
            return Valley(range(first, len(losses)), ended=False)
    return None


@dataclass
class Segments:
    """These are SWAD's averages, one for each stretch between two evaluations.

    Only the latest segments are undecided. Older ones are summed or dropped.
    """

    tolerance: float
    losses: list[float] = field(default_factory=list)
    recent: list[Arrays] = field(default_factory=list)
    older: Arrays = field(default_factory=dict)  # the sum of the valley's segments before those

    @property
    def valley(self) -> Valley:
        """Return the valley so far. Until there is one, the last segment stands for it."""
        last = Valley(range(len(self.losses) - 1, len(self.losses)), ended=False)
        return find_valley(self.losses, self.tolerance) or last

    def add(self, segment: Arrays, loss: float) -> None:
        """Take in the average weights of a new segment, and the validation loss at its end."""
        self.losses.append(loss)
        self.recent.append(segment)
        if len(self.recent) > END_PATIENCE:
            number, oldest = len(self.losses) - len(self.recent), self.recent.pop(0)
            if number in self.valley.segments:
                self.older = _sum([self.older, oldest])

    def mean(self) -> Arrays:
        """Return the mean of the weights over the valley."""
        inside = self.valley.segments
        numbered = enumerate(self.recent, start=len(self.losses) - len(self.recent))
        total = _sum([self.older, *(segment for number, segment in numbered if number in inside)])
        return {name: value / len(inside) for name, value in total.items()}


def _sum(parts: Sequence[Arrays]) -> Arrays:
    parts = [part for part in parts if part]
    return {name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]}
