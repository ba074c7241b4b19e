"""Defaults that follow the size of a run's own training domains."""

import math
from collections.abc import Sequence

import pydantic

BATCH, MOST_STEPS = 32, 5000


class Sizing(pydantic.BaseModel, frozen=True, extra="forbid"):
    """How the steps and the weight decay follow the number of rows. None leaves one as it is."""

    epochs: int | None = None
    least_steps: int = 100
    decay_times_rows: float | None = None  # the decay is a prior, which counts less as rows grow
    most_decay: float = 0.02

    def defaults(self, counts: Sequence[int]) -> dict[str, int | float]:
        """Return the settings for training domains with these numbers of rows."""
        values: dict[str, int | float] = {}
        if self.epochs:
            steps = 100 * math.ceil(self.epochs * (sum(counts) / len(counts) / BATCH) / 100)
            values["steps"] = min(MOST_STEPS, max(self.least_steps, steps))
        if self.decay_times_rows:
            decay = min(self.most_decay, self.decay_times_rows / sum(counts))
            values["weight_decay"] = float(f"{decay:.1g}")
        return values

    @property
    def names(self) -> set[str]:
        """The settings that follow the size."""
        return set(self.defaults([1]))

    def without(self, names: set[str]) -> "Sizing":
        """Return a copy that leaves these settings as they are."""
        fields = {"steps": "epochs", "weight_decay": "decay_times_rows"}
        return self.model_copy(update={fields[name]: None for name in names & fields.keys()})
