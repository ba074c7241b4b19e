"""What a model predicts: classes, or quantities. Each is a record that the rest only calls."""

from typing import Any, ClassVar, Self

import numpy as np
import pydantic

from datjax.data.domains import DomainData
from datjax.metrics import TaskName, log_loss


class Classes(pydantic.BaseModel, frozen=True):
    """The network's outputs are logits."""

    names: tuple[str, ...]
    task: ClassVar[TaskName] = "classification"

    def encode(self, y: np.ndarray) -> np.ndarray:
        return y

    def decode(self, outputs: Any) -> Any:
        return outputs

    def trivial(self, y: np.ndarray) -> np.ndarray:
        """The classes' shares. Each counts one more row, so an unseen one's loss is finite."""
        return np.log1p(np.bincount(y, minlength=len(self.names)))

    def loss(self, y: np.ndarray, outputs: np.ndarray) -> float:
        return log_loss(y, outputs)


class Quantities(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The network's outputs are the targets, standardised as the training rows had them."""

    names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    between: float  # the largest share of a target's variance that lies between training domains
    task: ClassVar[TaskName] = "regression"

    @classmethod
    def fitted(cls, data: DomainData, rows: list[np.ndarray]) -> Self:
        """`rows` are those of each training domain."""
        y = data.y[np.sort(np.concatenate(rows))]  # sums depend on their order
        mean, std = y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
        apart = sum(len(own) * np.square(data.y[own].mean(axis=0) - mean) for own in rows) / len(y)
        chance = (len(rows) - 1) / len(y)
        between = float(np.max(apart / std**2)) - chance
        return cls(names=data.targets, mean=mean.tolist(), std=std.tolist(), between=between)

    def encode(self, y: np.ndarray) -> np.ndarray:
        return ((y - np.array(self.mean)) / np.array(self.std)).astype(np.float32)

    def decode(self, outputs: Any) -> Any:
        """`[row, target]` in the user's units: NumPy's arrays in float64, and JAX's as they are."""
        dtype = np.float64 if isinstance(outputs, np.ndarray) else outputs.dtype
        return outputs * np.array([self.std], dtype) + np.array([self.mean], dtype)

    def trivial(self, y: np.ndarray) -> np.ndarray:
        return y.mean(axis=0, dtype=np.float64)

    def loss(self, y: np.ndarray, outputs: np.ndarray) -> float:
        return float(np.square(outputs - y).mean())


Target = Classes | Quantities
