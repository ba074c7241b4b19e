"""The settings that every run has, whatever its algorithm and model."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from datjax.data.kinds.images.framing import Resample
from datjax.support.settings import hparam, or_code

EVALUATIONS = 20  # in a run that does not set `eval_every`

Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True)
class RunSettings:
    """These settings say how any run is trained and evaluated."""

    model: str = hparam("mlp")
    frozen: bool = hparam(False)  # train only an MLP, on the model's cached features
    steps: int = hparam(5001, low=1)
    eval_every: int | None = hparam(None, low=1)
    eval_limit: int | None = hparam(None, low=1)  # examples scored in each split
    # The same for the rows that are trained on, whose scores no rule reads.
    eval_train_limit: int | None = hparam(None, low=1)
    watch_penalties: bool = hparam(False)  # record Proposition 1's terms at each evaluation
    select_step0: bool = hparam(False)  # the network after one step may be chosen, as in DomainBed
    # The Brier score chooses the checkpoint in place of accuracy, and breaks other metrics' ties.
    select_by_loss: bool = hparam(False)
    holdout: float = hparam(0.2, high=0.99)
    score_all_rows: bool = hparam(False)  # of a test domain, unless the rule chooses on some
    augment: Literal["none", "crops", "domainbed", "jigen"] = hparam("none")
    balance: Literal["none", "classes", "groups", "rows"] = hparam("none")
    correct_balance: bool = hparam(False)  # with balanced classes, give their true probabilities
    domains_per_step: int | None = hparam(None, static=True, low=1)
    average: Literal["none", "ema", "swad"] = hparam("none")
    centre: bool = hparam(False)  # also train on each domain standardised by its own rows
    rehearse: bool = hparam(False)  # find out on held-out training domains whether infomax helps
    labelled_rows: int = hparam(30, low=1, high=4096)  # of a test domain, for --adapt labels
    relative_eps: bool = hparam(False)  # ε and α are shares of how far the domains lie apart
    swad_tolerance: float = hparam(0.3)
    optimizer: Literal["adam", "adamw", "sgd"] = or_code("adam")
    momentum: float = hparam(0.0, high=0.9999)  # of sgd
    schedule: Literal["constant", "cosine", "linear"] = hparam("constant")
    warmup: int = hparam(0)  # steps
    clip_norm: float | None = hparam(None, low=1e-12)
    freeze: str | None = hparam(None)  # patterns of the parameters' names, with commas between
    precision: Precision = hparam("auto")
    tf32: bool = hparam(False)  # a GPU may round the factors of float32 convolutions to TF32
    # A search keeps its default draw unless another is clearly better on the training domains.
    prefer_default: bool = hparam(False)
    shared_start: bool = hparam(False)  # the draws of a search start from the same weights
    run_seed: int | None = hparam(None)  # in place of the one that DomainBed's rule gives

    @property
    def interval(self) -> int:
        """Return the number of steps between evaluations."""
        return self.eval_every or max(1, self.steps // EVALUATIONS)

    @property
    def corrects_balance(self) -> bool:
        """Return whether classes are drawn equally often, and the logits are corrected for it."""
        return self.balance == "classes" and self.correct_balance

    def balanced_by(self, y: np.ndarray, subgroups: np.ndarray | None) -> np.ndarray | None:
        """Return what each row has that is to be drawn equally often, if anything is."""
        return {"classes": y, "groups": subgroups}.get(self.balance)

    def next_evaluation(self, done: int) -> int:
        """Return how many steps will have been taken at the next evaluation after `done`.

        Evaluations follow the updates 0, `interval`, 2·`interval`, … and the last one.
        """
        return min(self.steps, -(-done // self.interval) * self.interval + 1)


@dataclass(frozen=True)
class DataSettings:
    """These settings say how the data are read, and can differ between the runs of a study."""

    image_size: int = hparam(224, static=True, low=8, high=1024)
    keep_aspect: bool = hparam(False)  # and do not squash an image to a square
    center_crop: bool = hparam(False)
    crop_pct: float = hparam(224 / 256, low=0.25, high=1)  # the share of a side that it keeps
    resample: Resample = hparam("bilinear")
    resize_arrays: bool = hparam(False)  # treat arrays of pixels as image files are treated
    tint: float = hparam(0.05, high=0.8)
    grey: bool = hparam(False)
    missing_flags: bool | None = hparam(None)
    scale: Literal["standard", "none"] = hparam("standard")
    seconds: float | None = hparam(None, static=True, low=0.1, high=60)
    sample_rate: int | None = hparam(None, static=True, low=1000, high=384_000)
    max_tokens: int = hparam(256, static=True, low=4, high=8192)
    prefix: str | None = hparam(None)  # is put before each text


@dataclass(frozen=True)
class FrozenSettings:
    """These are the further settings of a run whose model is frozen."""

    backbone_precision: Precision = hparam("auto")
