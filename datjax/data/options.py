"""What a user can set about loading data."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs

from datjax.errors import UserError
from datjax.support.declarations import (
    assignments,
    declare,
    joined_names,
    names,
    one_label,
    one_name,
    one_of,
    one_or_more_names,
    some_of,
)
from datjax.support.files import user_path
from datjax.support.former_rules import Former, FormerRules
from datjax.support.names import choose

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 8, 1024
# The options that name columns, and so apply only to tables and manifests
COLUMNS = (
    *("label", "domain", "group", "ignore", "path_column", "categorical", "numeric"),
    *("text", "split", "subgroup", "period", "path_template", "sample_weight"),
)
HOW_SAVED = "encoding", "separator", "decimal", "skip_rows", "sheet"
LABELLING = "label", "domain", "negative", "period", "subgroup", "sample_weight"  # of scored rows
TASKS = "classification", "regression"
PERIODS = "year", "quarter", "month"
# A field of a path template: a column, and the number of digits to fill
FIELD = re.compile(r"\{([^{}:]+)(?::0(\d)d?)?\}")


def _list_of(help: str, metavar: str) -> tuple[str, ...]:
    """Declare an option that takes a list of names, with commas between."""
    return declare(help, metavar, default=(), parse=names, commas=True)


@dataclass(frozen=True)
class DataOptions:
    """How data are read. Each declared field is a flag, a keyword and a key of a study file."""

    PANEL: ClassVar[str] = "Your own data"

    data_dir: Path | None = None  # holds PACS/, MNIST/, ..., or is one of them
    cache_dir: Path | None = None

    # These come from a run's `DataSettings`, so they can differ within a study.
    image_size: int = 224  # of image files; digits keep their own size
    keep_aspect: bool = False
    center_crop: bool = False
    crop_pct: float = 224 / 256
    resample: str = "bilinear"
    resize_arrays: bool = False
    seconds: float | None = None  # to which recordings are cut; by default, the longest one's
    sample_rate: int | None = None  # to which they are resampled; by default, the highest
    max_tokens: int = 256
    prefix: str | None = None
    tint: float = 0.05  # the strength of tinted-digits' cue
    grey: bool = False  # the coloured digits without their colour, as a baseline
    missing_flags: bool | None = None  # inputs that mark gaps; by default, where those may tell
    scale: str = "standard"  # or "none", which leaves numbers as they are

    # Unless the task is given, labels that look like a quantity are doubted.
    task: str | None = declare(
        "Whether the label is a class or a number.", "|".join(TASKS), parse=one_of(TASKS, "task")
    )
    label: str | tuple[str, ...] | None = declare(
        "The column to predict. A regression can have several.", "COLUMN", parse=one_or_more_names
    )
    domain: str | None = declare("The column that names the domain.", "COLUMN", parse=joined_names)
    ignore: tuple[str, ...] = _list_of("Columns to leave out.", "COLUMNS")
    group: str | None = declare(
        "Keep rows with the same value here, such as a patient's, on one side of every split.",
        "COLUMN",
        parse=joined_names,
    )
    sample_weight: str | None = declare(
        "How much each row counts, in training and in scores.", "COLUMN", parse=one_name
    )
    categorical: tuple[str, ...] = _list_of(
        "Columns whose numbers are codes, and not quantities.", "COLUMNS"
    )
    numeric: tuple[str, ...] = _list_of("Columns of quantities that look like codes.", "COLUMNS")
    text: tuple[str, ...] = _list_of("Columns of free text.", "COLUMNS")
    negative: tuple[str, ...] = _list_of(
        "Make two classes: these labels, and all the others.", "LABELS"
    )
    positive: str | None = declare(
        "Of two classes, the one looked for. Default: the rarer.", "LABEL", parse=one_label
    )
    verbatim: bool = declare("Keep Aa and aa apart, and NA as a category.", default=False)
    path_column: str | None = declare(
        "The column that holds the paths of images or recordings.", "COLUMN", parse=one_name
    )
    path_template: str | None = declare(
        "Build those paths from other columns, as in images/{site}/{id}.png.", "TEXT"
    )
    period: str | None = declare(
        "If the domain's column holds dates, make a domain of each such period.", "|".join(PERIODS)
    )
    split: str | None = declare(
        "The column that says train, val or test.", "COLUMN", parse=one_name
    )
    split_roles: tuple[str, ...] = declare(
        "What that column's values mean, as in train=0,test=1.",
        "ROLE=VALUE",
        (),
        parse=assignments,
        commas=True,
    )
    subgroup: str | None = declare(
        "Score each class separately for each value of this column.", "COLUMN", parse=joined_names
    )
    keep_copies: bool = declare("Train on copies of test images, sounds and texts.", default=False)
    encoding: str | None = declare("The table's text encoding. Default: UTF-8.", "NAME")
    separator: str | None = declare("What stands between cells: one character, or tab.", "CHAR")
    decimal: str | None = declare("The decimal mark.", ".|,")
    skip_rows: int = declare("How many lines stand above the header.", "N", default=0)
    sheet: str | None = declare("Which sheet of a workbook to read.", "NAME|N", parse=one_name)
    skip_corrupt: bool = declare("Leave out files that cannot be read.", default=False)
    random_folds: int = declare(None, default=5, low=2)  # of data without domains; --folds sets it
    former_rules: FormerRules = declare(None, default=(), parse=some_of(Former, "former rule"))

    def __post_init__(self) -> None:
        if not MIN_IMAGE_SIZE <= self.image_size <= MAX_IMAGE_SIZE:
            raise UserError(
                f"The image size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE} pixels, "
                f"not {self.image_size}."
            )
        if not 0 <= self.tint <= 0.8:  # on a background of 0.2, more would be whiter than white
            raise UserError(f"The tint must be from 0 to 0.8, not {self.tint}.")
        if self.decimal not in (None, ".", ","):
            raise UserError(f"The decimal mark must be '.' or ',', not {self.decimal!r}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UserError(
                f"The separator must be one character, such as ';', or the word tab, not "
                f"{self.separator!r}."
            )
        if self.task:
            object.__setattr__(self, "task", choose(self.task, TASKS, "task"))
        if self.period:
            object.__setattr__(self, "period", choose(self.period, PERIODS, "period"))
        for name in ("negative", "positive", "subgroup"):
            if self.is_regression and getattr(self, name):
                raise UserError(f"--{name} is about classes, so it does not apply to a regression.")
        if self.split_roles and not self.split:
            raise UserError("--split-roles needs --split.")
        if self.skip_rows < 0:
            raise UserError(f"The number of rows to skip cannot be {self.skip_rows}.")

    def refuse(self, options: Iterable[str], because: str) -> None:
        """Refuse these options. Ignoring --group would give the leak that it is to prevent."""
        for option in options:
            if getattr(self, option):
                flag = f"--{option.replace('_', '-')}"
                raise UserError(f"{flag} does not apply: {because}. Leave it out, or use a table.")

    @property
    def learns_from_all(self) -> bool:
        """Whether ranges, rates, lengths and names come from all domains, the tested ones too."""
        return Former.LEARNS_FROM_ALL in self.former_rules

    @property
    def follows_pretrained(self) -> bool:
        """Whether a pretrained network gets its inputs as all its files say."""
        return Former.PLAIN_PRETRAINED not in self.former_rules

    @property
    def drops_copies(self) -> bool:
        """Whether copies of test and validation examples stay out of training."""
        return not (self.learns_from_all or self.keep_copies)

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @property
    def columns(self) -> list[str]:
        """The columns that a table's header must name."""
        roles = self.label, self.domain, self.split, self.subgroup
        listed = (name for role in roles for spelling in spellings(role) for name in spelling)
        fields = (name for name, _ in FIELD.findall(self.path_template or ""))
        single = self.group, self.path_column, self.sample_weight
        return list(filter(None, [*listed, *fields, *single, *self.text, *self.ignore]))

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.separator in ("tab", r"\t") else self.separator

    @property
    def data_root(self) -> Path:
        return user_path(self.data_dir or default_data_dir())

    @property
    def cache_root(self) -> Path:
        return user_path(self.cache_dir or default_cache_dir())


def spellings(label: str | Sequence[str] | None) -> list[list[str]]:
    """Return each list of columns that an option may mean. A name with a comma comes first."""
    if not isinstance(label, str):
        return [list(label or ())]
    return [[label], [name.strip() for name in label.split(",")]] if "," in label else [[label]]


def default_cache_dir() -> Path:
    """Return where decoded images, features and compiled steps are kept."""
    named = os.environ.get("DATJAX_CACHE_DIR")
    return Path(named).expanduser() if named else platformdirs.user_cache_path("datjax")


def default_data_dir() -> Path:
    """Return where the benchmarks are downloaded to."""
    named = os.environ.get("DATJAX_DATA_DIR")
    return Path(named).expanduser() if named else platformdirs.user_data_path("datjax") / "data"


DEFAULTS = DataOptions()
