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
        "Benchmarks, a folder, a table or tfds:NAME.", "NAME|PATH", parse=names, commas=True
    )
    data_dir: str | None = declare("Where the benchmarks' files are.", "DIR")
    algorithm: tuple[Any, ...] | None = declare(
        "Names, auto, all, or FILE.py:NAME. Default: erm,dat.",
        "NAMES",
        parse=_algorithms,
        commas=True,
    )
    test_domain: Names | None = declare(
        "Held out in turn. Default: each.", "NAMES|each|next|none", parse=names
    )
    train_domain: Names | None = declare(
        "Train on one domain at a time.", "NAMES|each", parse=names
    )
    val_domain: Names | None = declare("Choose models on these domains.", "NAMES", parse=names)
    pool: bool | None = declare("Take the training and the test domains as two sets.")
    folds: int | None = declare("Hold out this many sets of domains, or random folds.", "K", low=2)
    domain_order: Names | None = declare("Their order in time, for next.", "NAMES", parse=names)
    draws: int | None = declare(
        "Draws of the settings; the first is the defaults.", "N", low=1, high=10_000
    )
    strategy: StrategyName | None = declare(
        "halving stops the weaker draws early. Default: random.",
        "random|halving",
        parse=one_of(get_args(StrategyName), "strategy"),
    )
    trials: int | None = declare("Repeats with other splits and seeds.", "N", low=1, high=1000)
    seed: int | None = declare("Of the first trial.", "N", low=0, high=2**31 - 1)
    select: str | None = declare(
        "The rule that chooses draw and checkpoint.",
        "RULE",
        parse=one_of("datjax.study.rules:RULES", "rule"),
    )
    metric: str | None = declare(
        "Selects and is reported. Default: accuracy or mae.",
        "NAME",
        parse=one_of("datjax.support.metrics:METRICS", "metric"),
    )
    adapt: Names | None = declare(
        "Add rows adapted to the test domain.",
        ",".join(("none", *ADAPTERS)),
        parse=some_of(("none", *ADAPTERS), "method"),
    )
    combine: Names | None = declare(
        "Add rows that average the draws' outputs or weights.",
        ",".join(COMBINATIONS),
        parse=some_of(COMBINATIONS, "combination"),
    )
    baselines: tuple[Any, ...] | None = declare(
        "Add scikit-learn's models.", "linear,trees", parse=_baselines
    )
    preset: str | None = declare("domainbed, oodbench or paper.", "NAME")
    about: str | None = declare(None)  # a remark, which is printed below the report
    reading: int | None = declare(None, low=1, high=2)  # 1 is short for the former rules of reading


@dataclass(frozen=True)
class SettingFlags:
    """The settings that have a flag, and so may also stand at the top of a study file."""

    PANEL: ClassVar[str] = "Model and training"

    model: str | None = declare("A name, hf:OWNER/NAME, a folder, or FILE.py:NAME.", "NAME")
    weights: str | None = declare("A safetensors file, a hub repository or none.", "FILE")
    frozen: bool | None = declare("Train only a head, on cached features.", negatable=True)
    steps: int | None = declare("Updates in a run.", "N")
    image_size: int | None = declare("In pixels. Default: 224.", "N")
    augment: str | None = declare("How images are varied.", "none|crops|domainbed|jigen")
    average: str | None = declare("Weight averaging.", "none|ema|swad")
    balance: str | None = declare("What is drawn equally often.", "none|classes|groups|rows")


FLAGGED_SETTINGS = tuple(declared_options(SettingFlags))


@dataclass(frozen=True)
class CallOptions:
    """What one call is to do with the study."""

    PANEL: ClassVar[str] = "The study"

    from_: Path | None = declare("Retrain what this study found best.", "DIR")
    trust: bool = declare("Run code that a study holds, as --from may need.", default=False)
    out: Path | None = declare("The study's folder. Default: runs/NAME.", "DIR")
    redo: Names = declare(
        "Discard these methods' runs, and train them again.", "METHODS", default=(), commas=True
    )
    dry_run: bool = declare("Make every check and print the plan, without training.", default=False)
    estimate: bool = declare("Time a few steps, and print what the study will cost.", default=False)
    details: bool = declare("The long form of a dry run or an estimate.", default=False)


@dataclass(frozen=True)
class Machine:
    """How a study is carried out. None of it is part of the study, so it can change on a rerun."""

    PANEL: ClassVar[str] = "This machine"

    cache_dir: Path | None = declare("For decoded images, features and compiled steps.", "DIR")
    # None is all that the process sees.
    devices: int | None = declare(
        "That one run is split over.", "N", low=1, envvar="DATJAX_DEVICES"
    )
    # None leaves the number to `launch/allocation.py`.
    workers: int | None = declare(
        f"That share the runs. Default: one a GPU or core; {SLURM_WORKERS} in Slurm.",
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
    steps_per_call: int | None = declare("Of the compiled function.", "N", low=1, high=1000)
    checkpoint_every: float = declare("Default: 120.", "SECONDS", default=120.0, low=0)
    tensorboard: bool = declare("Write curves for TensorBoard.", default=False)
    distributed: bool = declare(
        "Split each run over hosts that all run this command.", default=False, panel=CLUSTER
    )
    dedicated: bool = False  # the process is datjax's own, so JAX's settings may be changed


@dataclass(frozen=True)
class Hosts:
    """Where the processes of `--distributed` meet. JAX asks the cluster for what is not given."""

    PANEL: ClassVar[str] = CLUSTER

    coordinator: str | None = declare("Process 0, if no cluster tells.", "HOST:PORT")
    processes: int | None = declare("Their number, if no cluster tells.", "N", low=1)
    rank: int | None = declare("This one's, from 0, if no cluster tells.", "N", low=0)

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
