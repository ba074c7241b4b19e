"""Twelve real tables with a natural domain, which several benchmarks share.

`experiments/derive_sites.py` makes their files from public copies.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Table(NamedTuple):
    """A file, the metric that scores it, and the columns that are no inputs."""

    file: str
    metric: str  # auroc for two classes, accuracy for many, and mae for a quantity
    label: str = "target"
    domain: str = "domain"
    ignore: tuple[str, ...] = ()
    negative: int | None = None  # the label that stands against all the others

    @property
    def task(self) -> str:
        return "regression" if self.metric == "mae" else "classification"

    def options(self, folder: Path) -> dict[str, Any]:
        """The keywords with which `datjax.run` reads the file."""
        options = {"data": folder / self.file, "metric": self.metric, "task": self.task}
        if self.file.endswith(".npz"):
            return options
        columns = {"label": self.label, "domain": self.domain, "ignore": list(self.ignore) or None}
        negative = None if self.negative is None else str(self.negative)
        return options | columns | {"negative": negative}

    def read(self, folder: Path) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """The inputs, the labels and the domains. Arrays are flattened into columns."""
        if self.file.endswith(".npz"):
            arrays = np.load(folder / self.file)
            x = arrays["x"].reshape(len(arrays["x"]), -1).astype(np.float32)
            return pd.DataFrame(x).add_prefix("x"), arrays["y"], arrays["domains"]
        frame = pd.read_csv(folder / self.file)
        y = frame[self.label].to_numpy()
        x = frame.drop(columns=[self.label, self.domain, *self.ignore])
        domains = frame[self.domain].to_numpy(str)
        return x, y if self.negative is None else y != self.negative, domains


TABLES = {
    "heart": Table("heart.csv", "auroc", "num", "dataset", ("id",), negative=0),
    "support2": Table("support2.csv.gz", "auroc"),
    "hotel": Table("hotel.csv.gz", "auroc"),
    "rain": Table("rain.csv.gz", "auroc"),
    "gas": Table("gas.csv.gz", "accuracy", "gas", "batch", ("concentration",)),
    "spoken-digits": Table("spoken-digits-mel.npz", "accuracy"),
    "surf": Table("office-caltech-surf.csv.gz", "accuracy", "label"),
    "activities": Table("activities.npz", "accuracy"),
    "facies": Table("facies.csv.gz", "accuracy"),
    "bike": Table(
        "bike.csv.gz", "mae", "cnt", "season", ("instant", "dteday", "casual", "registered")
    ),
    "beijing": Table("beijing.csv.gz", "mae"),
    "ames": Table("ames.csv.gz", "mae"),
}

# No default was chosen with these in view.
UNTOUCHED = ("hotel", "rain")
