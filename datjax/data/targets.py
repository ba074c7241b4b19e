"""What a model predicts: classes, or quantities. Each is a record that the rest only calls."""

from typing import Any, ClassVar, Self

import numpy as np
import pydantic

from datjax.data.domains import DomainData
from datjax.data.scaling import absurd_targets, damped, undamped
from datjax.data.tabular.cells import key, names_among
from datjax.support.metrics import RowWeights, TaskName, log_loss

LEAST_PROBABILITY = 1e-12  # of a class that training lacked, so that its log loss is finite


def trained_classes(data: DomainData, rows: np.ndarray) -> tuple[str, ...]:
    """Return the classes as `rows` alone have them, or all if that leaves none to tell apart."""
    if not data.classes:
        return ()
    spellings = None if data.label_spellings is None else data.label_spellings[rows]
    own = names_among(data.classes, data.y[rows], spellings)
    if len(own) == len(data.classes):  # whose order may be that of --negative
        return tuple(sorted(own, key=own.__getitem__))
    return tuple(own) if len(own) > 1 else data.classes


class Classes(pydantic.BaseModel, frozen=True):
    """The target of a classifier, whose outputs are logits.

    A model has only the classes that it trained on. To score it on data with more, `order` has
    the data's number for each of the network's classes, and then for the others.
    """

    names: tuple[str, ...]
    order: tuple[int, ...] = ()
    task: ClassVar[TaskName] = "classification"

    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return the network's number for each of the data's labels."""
        return np.argsort(self.order).astype(y.dtype)[y] if self.order else y

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        """Undo `encode`."""
        return np.array(self.order)[y] if self.order else y

    def decode(self, outputs: Any) -> Any:
        """Return logits of the data's classes. One that the model lacks is all but impossible."""
        if not self.order:
            return outputs
        lacking = outputs.max(axis=-1, keepdims=True) + np.log(LEAST_PROBABILITY)
        logits = np.repeat(lacking, len(self.order), axis=-1)
        logits[:, list(self.order[: len(self.names)])] = outputs
        return logits

    def for_data(self, data: DomainData) -> Self:
        """Return the target that translates between the model's classes and those of `data`."""
        if len(data.classes) == len(self.names):
            return self
        # Training may have spelt a class in another way than most of the data do.
        exact = {name: number for number, name in enumerate(data.classes)}
        loose = {key(name): number for name, number in exact.items()}
        own = [exact.get(name, loose[key(name)]) for name in self.names]
        others = sorted(set(range(len(data.classes))) - set(own))
        return self.model_copy(update={"order": (*own, *others)})

    def trivial(self, y: np.ndarray, weights: RowWeights = None) -> np.ndarray:
        """Return the logits of a model that knows only the classes' shares.

        Each class counts one more row, so that the loss of an unseen one is finite.
        """
        relative = None if weights is None else weights / weights.mean()
        return np.log1p(np.bincount(y, relative, len(self.names)))

    def loss(self, y: np.ndarray, outputs: np.ndarray, weights: RowWeights = None) -> float:
        return log_loss(self.decode_labels(y), self.decode(outputs), weights)


class Quantities(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The target of a regression, whose outputs are standardised as in the training rows."""

    names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    between: float  # the largest share of a target's variance that lies between training domains
    # Where training had absurd targets: the range of standard scores outside which they are damped
    usual: tuple[tuple[float, float], ...] = ()
    task: ClassVar[TaskName] = "regression"

    @classmethod
    def fitted(cls, data: DomainData, rows: list[np.ndarray], damps: bool = True) -> Self:
        """Fit to the training data. `rows` holds the rows of each training domain."""
        trained = np.sort(np.concatenate(rows))  # sums depend on their order
        is_odd = absurd_targets(data.y[trained]).any(axis=1) & damps
        y, rows = data.y[trained[~is_odd]], [np.setdiff1d(own, trained[is_odd]) for own in rows]
        mean, std = y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
        own_means = ((len(own), data.y[own].mean(axis=0)) for own in rows if len(own))
        apart = sum(count * np.square(own - mean) for count, own in own_means) / len(y)
        chance = (len(rows) - 1) / len(y)
        ends = (np.stack([y.min(axis=0), y.max(axis=0)]) - mean) / std
        return cls(
            names=data.targets,
            mean=mean.tolist(),
            std=std.tolist(),
            between=float(np.max(apart / std**2)) - chance,
            usual=ends.T.tolist() if is_odd.any() else (),
        )

    def standardise(self, y: np.ndarray) -> np.ndarray:
        """Return quantities in the units of the outputs, as `decode` takes them."""
        return (y - np.array(self.mean)) / np.array(self.std)

    def encode(self, y: np.ndarray) -> np.ndarray:
        """Return the targets to train on."""
        standard = self.standardise(y)
        if self.usual:
            low, high = np.array(self.usual).T
            standard = damped(standard, low, high, np)
        return standard.astype(np.float32)

    def decode(self, outputs: Any) -> Any:
        """Return `[row, target]` in the user's units: in float64, unless the array is JAX's."""
        dtype = np.float64 if isinstance(outputs, np.ndarray) else outputs.dtype
        return outputs * np.array([self.std], dtype) + np.array([self.mean], dtype)

    def decode_labels(self, y: np.ndarray) -> np.ndarray:
        """Undo `encode`."""
        if self.usual:
            low, high = np.array(self.usual).T
            y = undamped(y.astype(np.float64), low, high)
        return self.decode(y)

    def for_data(self, data: DomainData) -> Self:
        """Return this, since every domain has every target."""
        return self

    def trivial(self, y: np.ndarray, weights: RowWeights = None) -> np.ndarray:
        """Return the outputs of a model that knows only the means."""
        return np.average(y.astype(np.float64), 0, weights)

    def loss(self, y: np.ndarray, outputs: np.ndarray, weights: RowWeights = None) -> float:
        return float(np.average(np.square(outputs - y), 0, weights).mean())


Target = Classes | Quantities
