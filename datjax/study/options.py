"""The options of a study. Each declared field is a flag, and a keyword in Python.

Those of `StudyOptions` and `SettingFlags` are also keys of a study file, as are those of
`DataOptions`, which say how a user's own files are read.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from datjax.errors import UserError
from datjax.support.declarations import declare, declared_options, names, one_of, some_of

Names = tuple[str, ...]
Keep = Literal["best", "all", "none"]  # which models stay
StrategyName = Literal["random", "halving"]
ADAPTERS = "infomax", "centre", "prior", "labels"
COMBINATIONS = "ensemble", "soup"
SLURM_WORKERS = 8  # jobs, unless the user asks for another number
CLUSTER = "Several machines"


def _algorithms(value: Any) -> Any:
    """Read one algorithm or a list of them. An `Algorithm` is a tuple itself."""
    return [value] if hasattr(value, "_fields") else names(value)


def _baselines(value: Any) -> Any:
    """Read names and estimators, with an import that waits until there are some."""
    return pkgutil.resolve_name("datjax.study.baselines:read_baselines")(value)


def _sbatch_options(value: Any) -> Any:
    """Read a dictionary of sbatch's options as KEY=VALUE, or as KEY alone for a switch."""
    if not isinstance(value, Mapping):
        return value
    return [key if setting is True else f"{key}={setting}" for key, setting in value.items()]


@dataclass(frozen=True)
class StudyOptions:
    """What defines a study. None means that it was not said."""

    PANEL: ClassVar[str] = "The study"

    data: Names | None = declare(
        "Your folder or table, the names of benchmarks, or tfds:NAME.",
        "NAME|PATH",
        parse=names,
        commas=True,
    )
    data_dir: str | None = declare("The folder that holds the benchmarks' files.", "DIR")
    algorithm: tuple[Any, ...] | None = declare(
        "The algorithms to compare: names, auto, all, or FILE.py:NAME. Default: erm,dat.",
        "NAMES",
        parse=_algorithms,
        commas=True,
    )
    test_domain: Names | None = declare(
        "The domains to hold out, one at a time. none trains a final model. "
        "Default: each, or with --period next.",
        "NAMES|each|next|none",
        parse=names,
    )
    train_domain: Names | None = declare(
        "Train on only one of these domains at a time.", "NAMES|each", parse=names
    )
    val_domain: Names | None = declare(
        "Keep these domains out of training, and choose models on them.", "NAMES", parse=names
    )
    pool: bool | None = declare(
        "Train on all of --train-domain together, and test on all of --test-domain."
    )
    folds: int | None = declare(
        "Deal the domains, or else the rows, into K sets, and hold out each.", "K", low=2
    )
    domain_order: Names | None = declare(
        "The domains in order of time, for --test-domain next.", "NAMES", parse=names
    )
    draws: int | None = declare(
        "How many choices of the settings to try. The first is the defaults.",
        "N",
        low=1,
        high=10_000,
    )
    strategy: StrategyName | None = declare(
        "How to search. halving stops the weaker draws early. Default: random.",
        "random|halving",
        parse=one_of(get_args(StrategyName), "strategy"),
    )
    trials: int | None = declare(
        "How many times to repeat it all, with other splits and seeds.", "N", low=1, high=1000
    )
    seed: int | None = declare("The seed of the first trial.", "N", low=0, high=2**31 - 1)
    select: str | None = declare(
        "How to choose the best draw and checkpoint. See datjax list.",
        "RULE",
        parse=one_of("datjax.study.rules:RULES", "rule"),
    )
    metric: str | None = declare(
        "The score to choose by and to report. "
        "Default: accuracy, mae for a number, or geometric-mae for several.",
        "NAME",
        parse=one_of("datjax.support.metrics:METRICS", "metric"),
    )
    adapt: Names | None = declare(
        "Add rows adapted to the test domain.",
        ",".join(("none", *ADAPTERS)),
        parse=some_of(("none", *ADAPTERS), "method"),
    )
    combine: Names | None = declare(
        "Also score a model that averages the draws' outputs or weights.",
        ",".join(COMBINATIONS),
        parse=some_of(COMBINATIONS, "combination"),
    )
    baselines: tuple[Any, ...] | None = declare(
        "Also score these models of scikit-learn.", "linear,trees", parse=_baselines
    )
    preset: str | None = declare(
        "Follow a published protocol: domainbed, oodbench or paper.", "NAME"
    )
    about: str | None = declare(None)  # a remark, which is printed below the report
    reading: int | None = declare(None, low=1, high=2)  # 1 is short for the former rules of reading


@dataclass(frozen=True)
class SettingFlags:
    """The settings that have a flag, and so may also stand at the top of a study file."""

    PANEL: ClassVar[str] = "Model and training"

    model: str | None = declare(
        "The network: a name, hf:OWNER/NAME, a folder, or FILE.py:NAME.", "NAME"
    )
    weights: str | None = declare(
        "The weights to start from: a safetensors file, a hub repository or none.", "FILE"
    )
    frozen: bool | None = declare(
        "Leave the pretrained network as it is, and train a small one on its features.",
        negatable=True,
    )
    steps: int | None = declare("How many times each run updates its weights.", "N")
    image_size: int | None = declare(
        "The side of an image after resizing, in pixels. Default: 224.", "N"
    )
    augment: str | None = declare(
        "How to vary the training images at random.", "none|crops|domainbed|jigen"
    )
    average: str | None = declare("How to average the weights over the steps.", "none|ema|swad")
    balance: str | None = declare(
        "Put these into the batches equally often.", "none|classes|groups|rows"
    )


FLAGGED_SETTINGS = tuple(declared_options(SettingFlags))


@dataclass(frozen=True)
class CallOptions:
    """What one call is to do with the study."""

    PANEL: ClassVar[str] = "The study"

    from_: Path | None = declare(
        "Train again with the method and settings that did best in this study.", "DIR"
    )
    trust: bool = declare(
        "Allow code that is stored in a study to run, as --from may need.", default=False
    )
    out: Path | None = declare("The folder to keep the study in. Default: runs/NAME.", "DIR")
    redo: Names = declare(
        "Discard these methods' runs, and train them again.", "METHODS", default=(), commas=True
    )
    dry_run: bool = declare("Make every check and print the plan, without training.", default=False)
    estimate: bool = declare("Time a few steps, and print what the study will cost.", default=False)
    details: bool = declare("Print a dry run or an estimate in full.", default=False)


@dataclass(frozen=True)
class Machine:
    """How a study is carried out. None of it is part of the study, so it can change on a rerun."""

    PANEL: ClassVar[str] = "This machine"

    cache_dir: Path | None = declare(
        "Where to keep decoded images, features and compiled steps.", "DIR"
    )
    # None is all that the process sees.
    devices: int | None = declare(
        "How many devices one run is split over.", "N", low=1, envvar="DATJAX_DEVICES"
    )
    # None leaves the number to `launch/allocation.py`.
    workers: int | None = declare(
        "How many processes share the runs. "
        f"Default: one for each GPU or core, and {SLURM_WORKERS} in Slurm.",
        "N",
        default=1,
        low=1,
        envvar="DATJAX_WORKERS",
    )
    launcher: Literal["local", "slurm"] = declare(
        "Where workers start. Default: local.",
        "local|slurm",
        default="local",
        parse=one_of(("local", "slurm"), "launcher"),
        panel=CLUSTER,
    )
    slurm: Names = declare(
        "An option of sbatch, such as gpus=1. Repeat it.",
        "KEY=VALUE",
        default=(),
        parse=_sbatch_options,
        panel=CLUSTER,
    )
    keep: Keep = declare(
        "Which models to keep. Default: best.",
        "best|all|none",
        default="best",
        parse=one_of(get_args(Keep), "value of --keep"),
    )
    stream: bool = declare("Keep the data off the device even if they fit.", default=False)
    steps_per_call: int | None = declare(
        "How many steps one compiled call takes.", "N", low=1, high=1000
    )
    checkpoint_every: float = declare(
        "How often a run saves its progress. Default: 120.", "SECONDS", default=120.0, low=0
    )
    tensorboard: bool = declare("Write curves for TensorBoard.", default=False)
    distributed: bool = declare(
        "Split each run over hosts that all run this command.", default=False, panel=CLUSTER
    )
    dedicated: bool = False  # the process is datjax's own, so JAX's settings may be changed


@dataclass(frozen=True)
class Hosts:
    """Where the processes of `--distributed` meet. JAX asks the cluster for what is not given."""

    PANEL: ClassVar[str] = CLUSTER

    coordinator: str | None = declare(
        "The address of process 0, if JAX cannot find it.", "HOST:PORT"
    )
    processes: int | None = declare("The number of processes, if JAX cannot find it.", "N", low=1)
    rank: int | None = declare(
        "This process's number, counted from 0, if JAX cannot find it.", "N", low=0
    )

    def __post_init__(self) -> None:
        if self.coordinator is not None and not self.coordinator.rpartition(":")[2].isdecimal():
            raise UserError(f"--coordinator takes HOST:PORT, not {self.coordinator!r}.")


@dataclass(frozen=True)
class Wanted:
    """Which of a study's selected models a command is to use. None means that it was not said."""

    PANEL: ClassVar[str] = "Which of a study's models"

    data: str | None = declare("The data set.", "NAME")
    algorithm: str | None = declare("The algorithm or variant.", "NAME")
    test_domain: str | None = declare("The domain that it left out.", "NAME|none")
    train_domain: str | None = declare("The one domain that it trained on.", "NAME")
    trial: int | None = declare("The trial.", "N")
