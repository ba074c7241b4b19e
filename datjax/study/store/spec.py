"""`study.json`: what a study consists of. With the data, it is enough to repeat any of its runs."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from datjax.errors import UserError, first_line
from datjax.study.options import COMBINATIONS, StrategyName
from datjax.study.protocols import PROTOCOLS, Protocol
from datjax.study.rules import RULES
from datjax.study.sized_defaults import Sizing
from datjax.study.store import archives
from datjax.support.files import BLANK, is_altered, write_checked
from datjax.support.former_rules import Former, FormerRules, in_order
from datjax.support.messages import abbreviate_list
from datjax.support.migration import FORMAT, migrate_study
from datjax.support.plugins import is_code
from datjax.support.settings import Choice, Range, Value, draw_values

FILE_NAME = "study.json"
CODE_SETTINGS = frozenset({"model", "optimizer"})  # which may name a user's own code


def _one_of(names: Collection[str]) -> pydantic.AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"{name!r} is not one of {', '.join(names)}")
        return name

    return pydantic.AfterValidator(check)


class Frozen(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The base of the stored records, which are immutable and refuse unknown keys."""


class Overlap(Frozen, frozen=True):
    """The rows of a test domain that equal some row of a run's training domains."""

    test_env: int
    train_envs: tuple[int, ...]
    rows: int


class Dataset(Frozen, frozen=True):
    """One data set of a study: where it is, how it is read and scored, and what it holds."""

    record_name: str
    seed_name: str | None = None  # in the runs' seeds, if not `record_name`
    location: str  # a benchmark's name, tfds:NAME or a path
    domains: tuple[str, ...]
    # It chooses the saved models, and is the report's default.
    rule: Annotated[str, _one_of(RULES)] = "training-domain"
    metric: str = "accuracy"
    options: dict[str, Any] = {}  # how a user's files are read: label, domain, ...
    former_rules: FormerRules = ()
    kind: str = ""  # of input
    classes: tuple[str, ...] = ()
    positive: str | None = None  # the class that is looked for, if there are two
    targets: tuple[str, ...] = ()  # of a regression
    counts: tuple[int, ...] = ()  # of the examples found in each domain
    fingerprint: str = ""
    fine_fingerprint: str = ""  # also of digits that float32 loses
    benchmark: bool = False
    ceiling: float | None = None
    shift: str | None = None
    notes: tuple[str, ...] = ()
    val_domains: tuple[str, ...] = ()  # that the user named
    folds: int | None = None
    overlaps: tuple[Overlap, ...] = ()
    weighted: bool = False  # its rows have sample weights

    @property
    def has_random_folds(self) -> bool:
        """Whether its domains are only random folds, since the data name none."""
        return "random_folds" in self.options

    @property
    def positive_class(self) -> str | None:
        """The positive one of two classes, which is the second unless another has been named."""
        return self.positive or self.classes[1] if len(self.classes) == 2 else None

    def with_doubts_of(self, other: "Dataset") -> "Dataset":
        """Return a copy that also has the overlaps and the former rules of `other`."""
        overlaps = tuple(dict.fromkeys(self.overlaps + other.overlaps))
        former_rules = in_order(self.former_rules + other.former_rules)
        return self.model_copy(update={"overlaps": overlaps, "former_rules": former_rules})


class Method(Frozen, frozen=True):
    """An algorithm, or a labelled variant of one, with the values that it takes on one data set."""

    algorithm: str  # a name, or FILE.py:NAME with the file in the study's folder
    space: dict[str, Range] = {}
    grid: dict[str, tuple[Value, ...]] = {}
    follows: dict[str, str] = {}  # settings that take the value of one on the grid
    few: dict[str, tuple[Value, ...]] = {}  # drawn in place of a static setting's whole range
    given: tuple[str, ...] = ()  # what the user or a preset chose, as NAME.default or NAME.search
    derived: str | None = None  # the adaptation, combination or baseline that makes its runs
    source: str | None = None  # the label of the method that it is made from
    pretrained: tuple[tuple[str, str], ...] = ()  # each source of its network, and that one's pin
    unrecorded: tuple[str, ...] = ()  # settings that are newer than it, which its records lack
    sizing: Sizing | None = None  # of the defaults that each run takes from its training domains

    @property
    def is_adapted(self) -> bool:
        """Whether it has seen the test domain's inputs."""
        return bool(self.derived and self.source) and not self.is_combined

    @property
    def reads_labels(self) -> bool:
        """Whether it has also seen some of the test domain's labels."""
        return self.is_adapted and self.derived == "labels"

    @property
    def is_combined(self) -> bool:
        """Whether its model is made of all the draws of its source."""
        return self.derived in COMBINATIONS

    @property
    def is_baseline(self) -> bool:
        """Whether it is one of scikit-learn's estimators, which leaves no model."""
        return bool(self.derived and not self.source)

    @property
    def shares_start(self) -> bool:
        """Whether its draws start from the same weights."""
        return self.space.get("shared_start") == Range(True)

    @property
    def varied(self) -> set[str]:
        """The settings in which its draws can differ."""
        searched = {name for name, values in self.space.items() if values.search}
        return searched | self.grid.keys() | self.follows.keys()

    @property
    def is_auxiliary(self) -> bool:
        """Whether it is trained only to be adapted."""
        return bool(self.source and not self.derived)

    @property
    def code(self) -> list[str]:
        """The names of the user's own code that it may need."""
        names = (name for key in CODE_SETTINGS for name in self.texts(key))
        return list(filter(is_code, [self.algorithm, *names]))

    def pinned(self, value: Any) -> Any:
        """Return a repository's name with its pinned commit, and any other value as it is."""
        pin = dict(self.pretrained).get(value, "") if isinstance(value, str) else ""
        return value.partition("@")[0] + pin if pin.startswith("@") else value

    def texts(self, setting: str) -> list[str]:
        """Return each text that the setting can be, in any draw."""
        named = self.space[setting].named if setting in self.space else ()
        return [text for text in (*named, *self.grid.get(setting, ())) if isinstance(text, str)]

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.grid.values()))

    @property
    def ranges(self) -> dict[str, Range]:
        """The ranges that are drawn from: `space`, with `few` in place of a whole range."""
        few = {name: Range(self.space[name].default, Choice(*v)) for name, v in self.few.items()}
        return self.space | few

    def sized(self, draw: int) -> set[str]:
        """Return the settings of this draw that follow the size of a run's training domains."""
        is_default = draw < self.grid_size
        names = self.sizing.names if self.sizing else set()
        return {name for name in names if is_default or not self.space[name].search}

    def sized_values(self, draw: int, counts: Sequence[int]) -> dict[str, Any]:
        """Return those settings for training domains with these numbers of rows."""
        defaults = self.sizing.defaults(counts) if self.sizing else {}
        values = {name: defaults[name] for name in sorted(self.sized(draw))}
        for name, value in values.items():
            # The default competes with the other draws, so it stays in any range that is given.
            search = self.space[name].search
            if search and f"{name}.search" in self.given and not search.covers(value):
                values[name] = type(value)(search.at(0.5))
        return values

    def values(self, draw: int, trial: int) -> dict[str, Any]:
        """Return a draw's settings, for a run that would train on all domains.

        Draws run through the grid first, and then through it again for each random draw.
        """
        random_draw, point = divmod(draw, self.grid_size)
        on_grid = next(itertools.islice(itertools.product(*self.grid.values()), point, None))
        drawn = draw_values(self.ranges, random_draw, trial)
        drawn |= dict(zip(self.grid, on_grid, strict=True))
        return drawn | {name: drawn[leader] for name, leader in self.follows.items()}


class Roles(NamedTuple):
    """What decides a run's rows. It trains on the domains that have no role here."""

    test_envs: tuple[int, ...]
    val_envs: tuple[int, ...]
    idle: tuple[int, ...]
    apart: bool

    def train_envs(self, domains: int) -> tuple[int, ...]:
        """Return those of so many domains that are trained on."""
        others = {*self.test_envs, *self.val_envs, *self.idle}
        return tuple(env for env in range(domains) if env not in others)


class Run(Frozen, frozen=True):
    """One model to train. Domains are indices, and those in no other role are trained on."""

    dataset: str
    method: str
    test_envs: tuple[int, ...]
    draw: int
    trial: int
    val_envs: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()  # domains that it neither trains nor is tested on
    kind: Annotated[str, _one_of(PROTOCOLS)] = "held-out"  # the name of its protocol
    apart: bool = False  # no training row shares a group with a test or validation row

    @property
    def roles(self) -> Roles:
        return Roles(self.test_envs, self.val_envs, self.idle, self.apart)

    @property
    def is_estimate(self) -> bool:
        """Whether its score says how a model of all domains would do in a new one."""
        return bool(self.test_envs) and not (self.protocol.by_source or self.is_pair)

    @property
    def protocol(self) -> Protocol:
        return PROTOCOLS[self.kind]

    @property
    def is_pair(self) -> bool:
        """Whether it only serves to choose another run's checkpoint."""
        return self.kind == "pair"

    @property
    def draw_key(self) -> tuple[str, str, int, int]:
        """What it shares with the runs that differ from it only in their domains."""
        return self.dataset, self.method, self.draw, self.trial

    def pair_runs(self, dataset: Dataset) -> dict[int, "Run"]:
        """Return, for each of its training domains, the run that holds that one out as well."""
        return {
            env: self.model_copy(
                update={"kind": "pair", "test_envs": tuple(sorted((*self.test_envs, env)))}
            )
            for env in self.train_envs(dataset)
        }

    def chosen_by_runs(self, dataset: Dataset, rule: str | None = None) -> list["Run"]:
        """Return the pair runs that `rule`, or else the data set's own, needs for this run."""
        uses_pairs = RULES[rule or dataset.rule].uses_pairs
        return list(self.pair_runs(dataset).values()) if uses_pairs else []

    def train_envs(self, dataset: Dataset) -> tuple[int, ...]:
        return self.roles.train_envs(len(dataset.domains))

    @property
    def name(self) -> str:
        """The name of its folder."""
        held_out = self.protocol.folder_word + ("+".join(map(str, self.test_envs)) or "-none")
        held_out += "-without" + "+".join(map(str, self.idle)) if self.idle else ""
        held_out += "-apart" if self.apart and self.is_pair else ""
        held_out = slug(held_out) if len(held_out) > 60 else held_out
        parts = slug(self.dataset), slug(self.method), held_out
        return "_".join([*parts, f"draw{self.draw}", f"trial{self.trial}"])


class StudySpec(Frozen, frozen=True):
    """The content of `study.json`."""

    format: int = FORMAT
    versions: dict[str, str] = {}
    seed: int = 0  # of the first trial
    strategy: StrategyName = "random"
    ddof: int = 0  # by default, its reports' standard errors divide by the trials less this
    data_dir: str | None = None  # as last given
    auto_precision: dict[str, str] = {}  # by network, as found on the first device to run it
    datasets: dict[str, Dataset]
    methods: dict[str, dict[str, Method]]  # by data set, then by label
    runs: tuple[Run, ...]

    def method(self, run: Run) -> Method:
        return self.methods[run.dataset][run.method]

    def values(self, run: Run) -> dict[str, Any]:
        """Return every setting of a run."""
        return self.method(run).values(run.draw, run.trial) | self.sized_values(run)

    def sized_values(self, run: Run) -> dict[str, Any]:
        """Return the settings that follow the size of the run's own training domains."""
        method, dataset = self.method(run), self.datasets[run.dataset]
        if not method.sizing:
            return {}
        return method.sized_values(run.draw, [dataset.counts[e] for e in run.train_envs(dataset)])

    def is_combined_from(self, run: Run) -> bool:
        """Return whether a combination needs this run's model, even if another draw beats it."""
        methods = self.methods[run.dataset].values()
        return any(method.is_combined and method.source == run.method for method in methods)

    def follows(self, rule: Former) -> bool:
        """Return whether the study began under this former rule."""
        return any(rule in dataset.former_rules for dataset in self.datasets.values())

    def title(self, run: Run) -> str:
        """Return a phrase such as "dat on pacs, holding out sketch, trial 2"."""
        dataset, by_source = self.datasets[run.dataset], run.protocol.by_source
        title = f"{run.method} on {run.dataset}"
        if envs := run.train_envs(dataset) if by_source else run.test_envs:
            names = [dataset.domains[env] for env in envs]
            listed = abbreviate_list(names, 3, " and " if len(names) < 4 else ", ")
            title += f", training on {listed}" if by_source else f", holding out {listed}"
        numbers = {"draw": run.draw, "trial": run.trial}
        return ", ".join([title, *(f"{name} {value}" for name, value in numbers.items() if value)])


def slug(name: str) -> str:
    """Return `name` as part of a file name. A hash keeps apart names that had to be changed."""
    safe = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return safe if safe and safe == name else f"{safe}-{digest}".lstrip("-")


def read_spec(folder: Path) -> StudySpec:
    """Read `study.json` in today's format, and refuse one that is missing or damaged."""
    path = folder / FILE_NAME
    try:
        stored = archives.read_bytes(path)
        content = migrate_study(dict(json.loads(stored)), folder)
        if is_altered(stored):
            raise ValueError("it does not match its checksum")
        facts = {key: content[key] for key in content.keys() - BLANK}
        return StudySpec.model_validate(facts)
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{folder} is not a study: there is no {path}.") from None
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged ({first_line(error)}). Restore it from a copy, or use a new --out."
        ) from None


def write_spec(folder: Path, spec: StudySpec) -> None:
    """Write `study.json`, with its checksum as the first entry."""
    content = json.dumps(BLANK).removesuffix("}") + "," + spec.model_dump_json().removeprefix("{")
    write_checked(folder / FILE_NAME, f"{content}\n".encode())
