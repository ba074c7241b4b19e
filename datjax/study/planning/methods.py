"""From the algorithms that a user names to each one's method on a data set."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from datjax.algorithms import ALGORITHMS
from datjax.data.options import DataOptions
from datjax.data.sources import Source
from datjax.errors import UserError
from datjax.study.options import ADAPTERS, COMBINATIONS
from datjax.study.planning import spaces
from datjax.study.planning.config import Config, Layer, parse
from datjax.study.planning.objects import Objects
from datjax.study.sized_defaults import Sizing
from datjax.study.store.spec import Method
from datjax.support.files import user_path
from datjax.support.former_rules import Former, FormerRules
from datjax.support.metrics import FAVOUR_RARE_CLASSES
from datjax.support.names import choose, normalise_name
from datjax.support.plugins import Code, is_code, is_studys_copy, read_plugin
from datjax.support.plugins.trust import require_trust
from datjax.support.settings import Range, Value
from datjax.training.model_spec import find_algorithm
from datjax.training.settings import RunSettings


class NamedCode:
    """The user's own code that a request names. Nothing else can be loaded from a plan."""

    def __init__(self, objects: Objects, flags: Config, trust: bool) -> None:
        self._read: dict[str, Code] = dict(objects.by_name)
        self._typed, self._trust = set(_texts(flags.model_dump())), trust
        self.used: dict[str, Code] = {}  # by the name under which the study stores it

    def read(self, name: str) -> Code:
        """Read code without running it. A study's copy needs `trust`, unless a flag names it."""
        if name not in self._read:
            code = read_plugin(name)
            if is_studys_copy(name) and name not in self._typed:
                require_trust(f"This would run {name}, which a study holds.", self._trust)
            self._read[name] = code
        return self._read[name]

    def stored(self, value: Value | Code) -> Value:
        """Return the study's name for code, which it is then to keep; any other value as it is."""
        if not isinstance(value, Code):
            return self.stored(self.read(str(value))) if is_code(str(value)) else value
        self.used[value.stored] = value
        return value.stored


def _texts(value: Any) -> Iterator[str]:
    """Yield every text within nested tables and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)


def find_algorithms(
    config: Config, read: Callable[[str], Code]
) -> tuple[dict[str, str | Code], frozenset[str]]:
    """Return the algorithms by label, and the labels that only "all" has brought in."""

    def find(name: str) -> str | Code:
        return read(name) if is_code(name) else choose(name, ALGORITHMS, "algorithm")

    variants = {label: find(variant.algorithm) for label, variant in config.variant.items()}
    by_label: dict[str, str | Code] = {}
    named = config.algorithm or tuple(variants) or ("erm", "dat")
    for name in named:
        if normalise_name(name) == "all":
            continue
        if not is_code(name):
            name = choose(name, {**ALGORITHMS, **variants}, "algorithm")
        algorithm = variants.get(name) or find(name)
        label = algorithm.name if isinstance(algorithm, Code) and name not in variants else name
        clash = is_code(name) and normalise_name(label) in map(normalise_name, ALGORITHMS)
        if clash or by_label.setdefault(label, algorithm) != algorithm:
            raise UserError(f"Two algorithms are both called {label!r}. Rename yours.")
    if taken := by_label.keys() & _baselines(config, read).keys():
        raise UserError(f"An algorithm and a baseline are both called {min(taken)!r}.")
    # `auto` is made of the others, for whoever wants no comparison.
    wants_all = "all" in map(normalise_name, named)
    rest = {name: name for name in ALGORITHMS if wants_all and name != "auto"}
    return rest | by_label, frozenset(rest.keys() - by_label.keys())


def _baselines(config: Config, read: Callable[[str], Code]) -> dict[str, str]:
    """Return the baselines' names by label, which for a user's own estimator is not its name."""
    return {read(name).name if is_code(name) else name: name for name in config.baselines or ()}


class Asked(NamedTuple):
    """The layers of a request, and the algorithms that they name."""

    defaults: Config
    presets: Sequence[Config]
    file: Config
    flags: Config
    config: Config  # what the last of those to speak says of each option
    algorithms: Mapping[str, str | Code]

    def default_layers(self, source: Source, former_rules: FormerRules) -> list[Layer]:
        """Return the layers that come before the presets on this data set."""
        applies = {
            "preset": self.presets,
            "short-runs": not (self.presets or source.benchmark),
            "plain-tables": self.presets or Former.PLAIN_TABLES in former_rules,
            "rare-classes": self.config.metric in FAVOUR_RARE_CLASSES,
        }
        further = [self.defaults.on[name] for name, holds in applies.items() if holds]
        return [self.defaults, _sized_layer(source), *further]


def plan_methods(
    asked: Asked, source: Source, code: NamedCode, options: DataOptions
) -> tuple[dict[str, Method], dict[str, dict[str, Value]]]:
    """Return the methods on one data set by label, and the declared defaults of their settings."""
    config, defaults = asked.config, asked.default_layers(source, options.former_rules)
    # A baseline has the settings of ERM, of which it reads those that shape the data.
    named_baselines = _baselines(config, code.read)
    baselines = dict.fromkeys(named_baselines, "erm")
    plain_methods, declared_defaults = {}, {}
    for label, algorithm in {**asked.algorithms, **baselines}.items():
        variant = [config.variant[label]] if label in config.variant else []
        layers = spaces.Layers(defaults, asked.presets, [asked.file, *variant, asked.flags])
        name = algorithm if isinstance(algorithm, str) else algorithm.name
        names = [label] if label in baselines else [name, label]
        hparams = find_algorithm(algorithm).hparams
        space = spaces.resolve(source, hparams, names, layers, code.read, options.former_rules)
        space = space.renamed(code.stored)
        plain_methods[label] = Method(
            algorithm=str(code.stored(algorithm)),
            space=_with_absolute_weights(space.ranges),
            grid=space.grid,
            follows=space.follows,
            few={} if asked.presets else space.few(),  # a preset keeps DomainBed's exact draws
            given=tuple(sorted(space.given)),
            sizing=None if options.learns_from_all else _run_sizing(source, space),
        )
        declared_defaults[label] = {key: setting.default for key, setting in space.settings.items()}

    trained = {label: plain_methods[label] for label in asked.algorithms}
    if "soup" in (config.combine or ()):
        trained = {label: _with_shared_start(method) for label, method in trained.items()}
    methods = _with_combined(_with_adapted(trained, config.adapt), trained, config.combine or ())
    for label, baseline in named_baselines.items():
        methods[label] = _derived(plain_methods[label], str(code.stored(baseline)))
    for label, method in methods.items():
        if method.source:
            declared_defaults[label] = declared_defaults[method.source]
    return {label: _with_own_labels(m) for label, m in methods.items()}, declared_defaults


def _with_absolute_weights(ranges: Mapping[str, Range]) -> dict[str, Range]:
    """Return `ranges` with a file of weights under a name that any directory can find."""
    weights = ranges.get("weights", Range(None)).default
    if not (isinstance(weights, str) and (path := user_path(weights)).exists()):
        return dict(ranges)
    absolute = dataclasses.replace(ranges["weights"], default=str(path.resolve()))
    return {**ranges, "weights": absolute}


# Defaults that follow the size of a user's own data


def _sizing(source: Source, frozen: bool) -> Sizing:
    """Return how the steps and the weight decay suit the size of a user's own data."""
    if source.kind.tuning_epochs and not frozen:
        return Sizing(epochs=source.kind.tuning_epochs, least_steps=100)
    is_pretrained = source.kind.tuning_epochs is not None
    return Sizing(epochs=40, least_steps=400, decay_times_rows=None if is_pretrained else 10)


def _sized_layer(source: Source) -> Layer:
    """Return the defaults that suit the size of all of a user's own data."""
    if source.benchmark or not source.counts:
        return Layer()
    trained, frozen = (
        _sizing(source, is_frozen).defaults(source.counts) for is_frozen in (False, True)
    )
    on_frozen = {"frozen": {"default": {"steps": frozen["steps"]}}}
    return parse(Layer, {"default": trained, "on": on_frozen}, "the defaults")


def _run_sizing(source: Source, space: spaces.Space) -> Sizing | None:
    """Return how each run sizes those defaults that nothing else has replaced."""
    if source.benchmark or not source.counts:
        return None
    sizing = _sizing(source, bool(space.ranges["frozen"].default))
    replaced = set()
    for name, value in sizing.defaults(source.counts).items():
        default, search = space.ranges[name].default, space.ranges[name].search
        is_moved_into_range = search and default == type(value)(search.at(0.5))
        if f"{name}.default" in space.given or not (default == value or is_moved_into_range):
            replaced.add(name)
    return None if replaced == sizing.names else sizing.without(replaced)


# Methods that the engine does not train


def _with_adapted(trained: Mapping[str, Method], asked: Sequence[str] | None) -> dict[str, Method]:
    """Return `trained`, each followed by its adapted rows and any runs that those need.

    A method that rehearses adapting gets the row that this is for, unless others are asked for.
    """
    methods: dict[str, Method] = {}

    def add(label: str, method: Method) -> None:
        if label in trained:
            raise UserError(f"A variant cannot be called {label!r}: --adapt needs that name.")
        methods[label] = method

    for label, method in trained.items():
        rehearses = method.space["rehearse"].default is True
        wanted = asked or (["none", "infomax"] if rehearses else ["none"])
        is_centred = method.space.get("centre") == Range(True)
        if set(wanted) != {"centre"} or is_centred:
            methods[label] = method
        for name in (name for name in ADAPTERS if name in wanted):
            source = label
            if name == "centre" and not is_centred:
                source = f"{label}-centred"
                add(source, _centred(method, label))
            add(f"{label}+{name}", _derived(methods[source], name, source))
    return methods


def _with_combined(
    methods: Mapping[str, Method], trained: Mapping[str, Method], asked: Sequence[str]
) -> dict[str, Method]:
    """Return `methods`, with each one that is among `trained` followed by its combinations."""
    extended = {}
    for label, method in methods.items():
        extended[label] = method
        for name in (name for name in COMBINATIONS if name in asked and label in trained):
            if (row := f"{label}+{name}") in methods:
                raise UserError(f"A variant cannot be called {row!r}: --combine needs that name.")
            extended[row] = _derived(method, name, label)
    return extended


def _with_own_labels(method: Method) -> Method:
    """Let `labelled_rows` reach only the rows that read labels, so that it retrains no model."""
    name = "labelled_rows"
    if name in method.varied:
        raise UserError(
            f"{name} cannot be searched. Set it to the most that you would label: a report's "
            "figure also shows the scores with fewer."
        )
    if method.reads_labels:
        return method
    space = method.space | {name: Range(RunSettings.labelled_rows)}
    given = tuple(part for part in method.given if part.partition(".")[0] != name)
    return method.model_copy(update={"space": space, "given": given})


def _with_shared_start(method: Method) -> Method:
    """Return the method with draws whose weights can be averaged."""
    return method.model_copy(update={"space": method.space | {"shared_start": Range(True)}})


def _derived(method: Method, kind: str, source: str | None = None) -> Method:
    """Return a method with one run for each test domain and trial, whatever the search."""
    return method.model_copy(update={"derived": kind, "source": source, "grid": {}, "follows": {}})


def _centred(method: Method, label: str) -> Method:
    """Return the method as it is trained on centred domains, for `centre` to adapt."""
    space = method.space | {"centre": Range(True), "rehearse": Range(False)}
    return method.model_copy(update={"space": space, "source": label})
