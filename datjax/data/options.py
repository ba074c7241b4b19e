"""What a user can set about loading data."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from datjax.data.cache import default_cache_dir, default_data_dir
from datjax.errors import UserError, choose
from datjax.files import user_path
from datjax.former_rules import Former, FormerRules

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 8, 1024
COLUMNS = (
    "label",
    "domain",
    "group",
    "ignore",
    "path_column",
    "categorical",
    "text",
    "split",
    "subgroup",
    "period",
    "path_template",
)
TASKS = "classification", "regression"
PERIODS = "year", "quarter", "month"
FIELD = re.compile(
    r"\{([^{}:]+)(?::0(\d)d?)?\}"
)  # of a path template: a column, and digits to fill


@dataclass(frozen=True)
class DataOptions:
    data_dir: Path | None = None  # holds PACS/, MNIST/, ..., or is one of them
    cache_dir: Path | None = None
    image_size: int = 224  # of image files; digits keep their own size
    skip_corrupt: bool = False
    keep_copies: bool = False  # train on copies of test examples too
    center_crop: bool = False  # resize to 256/224 of the size, then keep the centre
    seconds: float | None = None  # to which recordings are cut; by default, as they suggest
    tint: float = 0.05  # the strength of tinted-digits' cue
    grey: bool = False  # the coloured digits without their colour, as a baseline

    # Columns of a table or a manifest, or features of a TFDS data set
    task: str | None = None  # unless it is given, labels that look like a quantity are doubted
    label: str | tuple[str, ...] | None = None  # a regression may have several
    domain: str | None = None
    ignore: tuple[str, ...] = ()
    group: str | None = None  # rows that share its value stay on one side of a split
    path_column: str | None = None  # of a manifest
    path_template: str | None = None  # in its place, such as images/{site}/{number}.png
    period: str | None = None  # by which the domain's column of dates is taken
    split: str | None = None  # each row's official role
    split_roles: tuple[str, ...] = ()  # which of its values is which, as in train=0
    subgroup: str | None = None  # each of its values is scored, in each class
    categorical: tuple[str, ...] = ()  # columns whose numbers are codes
    text: tuple[str, ...] = ()  # columns of free text, which are read as one
    negative: tuple[str, ...] = ()  # these labels become class 0, and all others class 1
    verbatim: bool = False  # no two spellings are one category, and only an empty cell is missing
    missing_flags: bool = False  # an input for each numeric column that says whether it is missing
    scale: str = "standard"  # or "none", which leaves numbers as they are

    # How a table was saved
    encoding: str | None = None  # UTF-8 by default
    separator: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    sheet: str | None = None  # a name, or a number from 1
    former_rules: FormerRules = ()  # that a stored study or model keeps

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
        if self.is_regression and (self.negative or self.subgroup):
            flag = "--negative" if self.negative else "--subgroup"
            raise UserError(f"{flag} is about classes, so it does not apply to a regression.")
        if self.split_roles and not self.split:
            raise UserError("--split-roles needs --split.")
        if self.skip_rows < 0:
            raise UserError(f"The number of rows to skip cannot be {self.skip_rows}.")

    def refuse(self, names: Iterable[str], because: str) -> None:
        """Ignoring --group in silence would give the very leak that it is meant to prevent."""
        for name in names:
            if getattr(self, name):
                flag = f"--{name.replace('_', '-')}"
                raise UserError(f"{flag} does not apply: {because}. Leave it out, or use a table.")

    @property
    def learns_from_all(self) -> bool:
        """Whether ranges, rates, lengths and names come from all domains, the tested ones too."""
        return Former.LEARNS_FROM_ALL in self.former_rules

    @property
    def drops_copies(self) -> bool:
        """Whether copies of test and validation examples stay out of training."""
        return not (self.learns_from_all or self.keep_copies)

    @property
    def is_regression(self) -> bool:
        return self.task == "regression"

    @property
    def columns(self) -> list[str]:
        """Those that a table's header must name."""
        lists = map(spellings, (self.label, self.domain, self.split, self.subgroup))
        listed = (name for each in lists for spelling in each for name in spelling)
        fields = (name for name, _ in FIELD.findall(self.path_template or ""))
        named = [*listed, *fields, self.group, self.path_column, *self.text, *self.ignore]
        return list(filter(None, named))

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
    """The columns that an option may mean. One column's name may hold a comma, and then it wins."""
    if not isinstance(label, str):
        return [list(label or ())]
    return [[label], *[[name.strip() for name in label.split(",")]] * ("," in label)]


DEFAULTS = DataOptions()
