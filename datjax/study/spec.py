"""`study.json`: what a study consists of. With the data, it is enough to repeat any of its runs."""

import hashlib
import itertools
import json
import math
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from datjax.checksums import BLANK, is_altered, write_checked
from datjax.errors import UserError, first_line
from datjax.former_rules import Former, FormerRules, in_order
from datjax.migration import FORMAT, migrate_study
from datjax.phrases import some
from datjax.plugins import is_code
from datjax.settings import Choice, Range, Value, draw_values
from datjax.study import archives
from datjax.study.sizing import Sizing

FILE_NAME = "study.json"
CODE_SETTINGS = frozenset({"model", "optimizer"})  # which may name a user's own code

Rule = Literal["training-domain", "leave-one-out", "oracle", "ood-validation", "last"]
Strategy = Literal["random", "halving"]
# A pair run holds out one more domain than another run, and only serves the leave-one-out rule.
Kind = Literal["held-out", "single-source", "pooled", "forward", "pair"]
Adapter = Literal["infomax", "centre", "prior"]
Baseline = Literal["linear", "trees"]


class Frozen(pydantic.BaseModel, frozen=True, extra="forbid"):
    pass


class Overlap(Frozen, frozen=True):
    """The rows of a test domain that equal some row of a run's training domains."""

    test_env: int
    train_envs: tuple[int, ...]
    rows: int


class Dataset(Frozen, frozen=True):
    record_name: str
    seed_name: str | None = None  # in the runs' seeds, if not `record_name`
    location: str  # a benchmark's name, tfds:NAME or a path
    domains: tuple[str, ...]
    rule: Rule = "training-domain"  # chooses the saved models, and is the report's default
    metric: str = "accuracy"
    options: dict[str, Any] = {}  # how a user's files are read: label, domain, ...
    former_rules: FormerRules = ()
    kind: str = ""  # of input
    classes: tuple[str, ...] = ()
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
    derived: Adapter | Baseline | None = None  # what makes its runs, if the engine does not
    source: str | None = None  # the label of the method that it adapts, or is the centred form of
    pretrained: tuple[tuple[str, str], ...] = ()  # each source of its network, and that one's pin
    unrecorded: tuple[str, ...] = ()  # settings that are newer than it, which its records lack
    sizing: Sizing | None = None  # of the defaults that each run takes from its training domains

    @property
    def is_adapted(self) -> bool:
        """It has seen the test domain's inputs."""
        return bool(self.derived and self.source)

    @property
    def is_auxiliary(self) -> bool:
        """It is trained only to be adapted."""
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
        return [one for one in (*named, *self.grid.get(setting, ())) if isinstance(one, str)]

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.grid.values()))

    @property
    def ranges(self) -> dict[str, Range]:
        """`space`, as it is drawn from."""
        few = {name: Range(self.space[name].default, Choice(*v)) for name, v in self.few.items()}
        return self.space | few

    def sized(self, draw: int) -> set[str]:
        """Return the settings of this draw that follow the size of a run's training domains."""
        is_default = draw < self.grid_size
        names = self.sizing.names if self.sizing else set()
        return {name for name in names if is_default or not self.space[name].search}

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


class Run(Frozen, frozen=True):
    """One model to train. Domains are indices, and those in no other role are trained on."""

    dataset: str
    method: str
    test_envs: tuple[int, ...]
    draw: int
    trial: int
    val_envs: tuple[int, ...] = ()
    idle: tuple[int, ...] = ()  # domains that it neither trains nor is tested on
    kind: Kind = "held-out"
    apart: bool = False  # no training row shares a group with a test or validation row

    @property
    def roles(self) -> Roles:
        return Roles(self.test_envs, self.val_envs, self.idle, self.apart)

    @property
    def is_estimate(self) -> bool:
        """Of how a model of all domains would do in a new one."""
        return bool(self.test_envs) and self.kind not in ("single-source", "pair")

    def train_envs(self, dataset: Dataset) -> tuple[int, ...]:
        others = {*self.test_envs, *self.val_envs, *self.idle}
        return tuple(index for index in range(len(dataset.domains)) if index not in others)

    @property
    def name(self) -> str:
        """Of its folder."""
        role = {"held-out": "test", "single-source": "single-source-test", "pair": "pair"}
        role |= {"pooled": "pooled-test", "forward": "forward-test"}
        held_out = role[self.kind] + ("+".join(map(str, self.test_envs)) or "-none")
        held_out += "-without" + "+".join(map(str, self.idle)) if self.idle else ""
        held_out += "-apart" * (self.apart and self.kind == "pair")
        held_out = slug(held_out) if len(held_out) > 60 else held_out
        parts = slug(self.dataset), slug(self.method), held_out
        return "_".join([*parts, f"draw{self.draw}", f"trial{self.trial}"])


class StudySpec(Frozen, frozen=True):
    format: int = FORMAT
    versions: dict[str, str] = {}
    seed: int = 0  # of the first trial
    strategy: Strategy = "random"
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
        values = method.sizing.defaults([dataset.counts[env] for env in run.train_envs(dataset)])
        return {name: values[name] for name in method.sized(run.draw)}

    def follows(self, rule: Former) -> bool:
        """Return whether the study began under this former rule."""
        return any(rule in dataset.former_rules for dataset in self.datasets.values())

    def title(self, run: Run) -> str:
        dataset = self.datasets[run.dataset]
        envs = run.train_envs(dataset) if run.kind == "single-source" else run.test_envs
        names = some([dataset.domains[env] for env in envs], 3, " and " if len(envs) < 4 else ", ")
        role = f"from {names}" if run.kind == "single-source" else f"without {names}" * bool(names)
        numbers = [f"draw {run.draw}"] * bool(run.draw) + [f"trial {run.trial}"] * bool(run.trial)
        return ", ".join([f"{run.method} on {run.dataset} {role}".strip(), *numbers])


def slug(name: str) -> str:
    """`name` as part of a file name. A hash keeps apart the names that had to be changed."""
    safe = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return safe if safe and safe == name else f"{safe}-{digest}".lstrip("-")


def read_spec(folder: Path) -> StudySpec:
    path = folder / FILE_NAME
    try:
        content = migrate_study(dict(json.loads(stored := archives.read_bytes(path))), folder)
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
    content = json.dumps(BLANK).removesuffix("}") + "," + spec.model_dump_json().removeprefix("{")
    write_checked(folder / FILE_NAME, f"{content}\n".encode())
