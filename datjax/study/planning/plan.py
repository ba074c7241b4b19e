"""From a request to the runs that it needs. Nothing here reads a benchmark's files or compiles."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datjax.algorithms import ALGORITHMS
from datjax.data.kinds import KINDS
from datjax.data.options import COLUMNS, DataOptions
from datjax.data.sources import BENCHMARKS, UNNAMED, Source, find_source, locate, memory_source
from datjax.errors import UserError, choose, plain
from datjax.files import user_path
from datjax.former_rules import OF_READING, FormerRules, in_order
from datjax.metrics import METRICS, RECORDED, WORST_GROUP, TaskName, metrics_of
from datjax.migration import rules_of_edition
from datjax.models import MODELS
from datjax.plugins import Code, Object, is_code, is_studys_copy, read_plugin
from datjax.plugins.trust import require_trust
from datjax.settings import Range, Value, declared
from datjax.study.planning import spaces
from datjax.study.planning.config import (
    OF_A_DATA_SET,
    Config,
    Layer,
    overlaid,
    parse,
    read_config,
    read_presets,
)
from datjax.study.planning.derived import derived, with_adapted
from datjax.study.planning.objects import Objects
from datjax.study.planning.roles import Domains, roles_of_runs
from datjax.study.rules import RULES, default_rule
from datjax.study.sizing import Sizing
from datjax.study.spec import Dataset, Method, Run, StudySpec
from datjax.terms import option
from datjax.training.model_spec import find_algorithm
from datjax.training.settings import DataSettings, FrozenSettings, RunSettings

log = logging.getLogger(__name__)
DEFAULTS = Path(__file__).with_name("defaults.toml")
MOST_RUNS = 200_000


@dataclass(frozen=True)
class Plan:
    spec: StudySpec
    sources: Mapping[str, Source]
    plugins: Mapping[str, Code]  # by the name under which the study stores them
    optional: frozenset[str] = frozenset()  # came with "all": left out where they cannot work
    # By data set and label: what each setting is in a study that is older than it
    declared: Mapping[tuple[str, str], Mapping[str, Value]] = dataclasses.field(
        default_factory=dict
    )
    redo: frozenset[str] = frozenset()  # the labels whose runs in the study are to be discarded
    # The labels that stay as the study has them, and of which only the plan's runs start afresh
    redo_in_part: frozenset[str] = frozenset()
    # By data set, why a new study must not begin. One that has begun goes on as it was.
    objections: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def discarded(self, runs: Iterable[Run]) -> list[Run]:
        """Return those of a study's runs that are to be deleted."""
        repeated = {run for run in self.spec.runs if run.method in self.redo_in_part}
        return [run for run in runs if run.method in self.redo or run in repeated]

    def redoing(self, methods: Any) -> "Plan":
        """Each of `methods` is a label, FILE.py:NAME, or an object that the plan holds."""
        planned = {k: m for by_label in self.spec.methods.values() for k, m in by_label.items()}

        def labels(method: Any) -> list[str]:
            if isinstance(method, str) and not is_code(method):
                return [choose(method, planned, "method to redo")]
            code = read_plugin(method).stored if isinstance(method, str) else None
            step = getattr(method, "step", ())
            own = [
                code,
                *(o.stored for o in self.objects if getattr(o.value, "step", None) is step),
            ]
            if found := [label for label, one in planned.items() if one.algorithm in own]:
                return found
            raise UserError(f"--redo takes methods that are also trained: {', '.join(planned)}.")

        several = methods if type(methods) in (list, tuple) else [methods]
        return dataclasses.replace(self, redo=frozenset(k for one in several for k in labels(one)))

    @property
    def objects(self) -> list[Object]:
        return [code for code in self.plugins.values() if isinstance(code, Object)]


def plan_study(
    file: Config,
    flags: Config,
    cache_dir: Path | None = None,
    data: Any = None,
    trust: bool = False,
    begun: Mapping[str, FormerRules] = {},
) -> Plan:
    """Plan the runs. `data` are in memory, as `memory_source` takes them, in place of any named.

    A study's own copy of some code is read only if the flags name it, or with `trust`. `begun` has
    the former rules of each data set that the study has already.
    """
    objects = Objects()
    file, flags = objects.named(file), objects.named(flags)

    @functools.cache
    def read(name: str) -> Code:
        if name in objects.found:
            return objects.found[name]
        code = read_plugin(name)
        if is_studys_copy(name) and name not in _texts(flags.model_dump()):
            require_trust(f"This would run {name}, which a study holds.", trust)
        return code

    presets = read_presets(flags.preset or file.preset)
    config = overlaid([*presets, file, flags])
    algorithms, optional = _algorithms(config, read)
    plugins = {found.stored: found for found in algorithms.values() if isinstance(found, Code)}

    def stored(value: Value) -> Value:
        if not is_code(str(value)):
            return value
        code = read(str(value))
        plugins[code.stored] = code
        return code.stored

    data_dir = config.data_dir and str(user_path(config.data_dir).resolve())
    reading = config.data_options
    asked_rules = (*reading.pop("former_rules", ()), *rules_of_edition(config.reading))
    options = DataOptions(Path(data_dir) if data_dir else None, cache_dir, **reading)

    def options_of(name: str) -> DataOptions:
        former_rules = in_order((*asked_rules, *begun.get(name, ())))
        return dataclasses.replace(options, former_rules=former_rules)

    sources, datasets, runs = _sources(config, options_of, data), {}, []
    methods: dict[str, dict[str, Method]] = {}
    fallbacks, objections = {}, {}
    for name, source in sources.items():
        defaults = [read_config(DEFAULTS), _sized_layer(source)]
        if presets:
            defaults.append(defaults[0].on["preset"])
        # A baseline has the settings of ERM, of which it reads those that shape the data.
        found, baselines = {}, dict.fromkeys(config.baselines or (), "erm")
        for label, algorithm in (algorithms | baselines).items():
            variant = [config.variant[label]] if label in config.variant else []
            layers = spaces.Layers(defaults, presets, [file, *variant, flags])
            names = [algorithm if isinstance(algorithm, str) else algorithm.name, label]
            names = [label] if label in baselines else names
            space = spaces.resolve(source, find_algorithm(algorithm).hparams, names, layers, read)
            space = space.renamed(stored)
            # A preset keeps DomainBed's exact draws.
            sizing = None if options_of(name).learns_from_all else _run_sizing(source, space)
            found[label] = _method(algorithm, space, sizing, exact=bool(presets))
            fallbacks[name, label] = {key: s.default for key, s in space.settings.items()}
        methods[name] = with_adapted({label: found[label] for label in algorithms}, config.adapt)
        methods[name] |= {label: derived(found[label], label) for label in baselines}
        for label, method in methods[name].items():
            if method.source:
                fallbacks[name, label] = fallbacks[name, method.source]
                optional |= {label} if method.source in optional else set()
        for_data = _for_data(config, [*defaults, *presets, file, flags], source)
        datasets[name] = _dataset(source, for_data, reading, options_of(name).former_rules)
        runs += _runs(for_data, source, datasets[name], methods[name])
        if source.doubt and source.doubt.stops:
            objections[name] = source.doubt.message
        elif doubt := Domains(source, for_data).doubt_about_order():
            objections[name] = doubt

    _check_keys(file, flags, config, algorithms, methods, read)
    spec = StudySpec(
        seed=config.seed or 0,
        strategy=config.strategy or "random",
        data_dir=data_dir,
        datasets=datasets,
        methods=methods,
        runs=tuple(runs),
    )
    return Plan(spec, sources, plugins, optional, fallbacks, objections=objections)


def _texts(value: Any) -> Iterator[str]:
    """Yield every text within nested tables and lists."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)


def _sources(
    config: Config, options_of: Callable[[str], DataOptions], data: Any
) -> dict[str, Source]:
    if data is not None:
        source = memory_source(data, options_of(UNNAMED))
        return {source.name: source}
    if not config.data:
        raise UserError(f"Name the data: a path, or one of {', '.join(BENCHMARKS)}.")
    sources: dict[str, Source] = {}
    for source in (find_source(name, options_of(locate(name)[0])) for name in config.data):
        if sources.setdefault(source.name, source).location != source.location:
            raise UserError(f"Two data sets are both called {source.name!r}. Rename one.")
    if all(source.benchmark for source in sources.values()):
        options_of(UNNAMED).refuse((*COLUMNS, "negative"), f"{config.data[0]} is a benchmark")
    return sources


def _algorithms(
    config: Config, read: Callable[[str], Code]
) -> tuple[dict[str, str | Code], frozenset[str]]:
    """By label; and the labels that only "all" brought in."""

    def find(name: str) -> str | Code:
        return read(name) if is_code(name) else choose(name, ALGORITHMS, "algorithm")

    variants = {label: find(variant.algorithm) for label, variant in config.variant.items()}
    found: dict[str, str | Code] = {}
    named = config.algorithm or tuple(variants) or ("erm", "dat")
    for name in named:
        if plain(name) == "all":
            continue
        if not is_code(name):
            name = choose(name, {**ALGORITHMS, **variants}, "algorithm")
        algorithm = variants.get(name) or find(name)
        label = algorithm.name if isinstance(algorithm, Code) and name not in variants else name
        clash = is_code(name) and plain(label) in map(plain, ALGORITHMS)
        if clash or found.setdefault(label, algorithm) != algorithm:
            raise UserError(f"Two algorithms are both called {label!r}. Rename yours.")
    if taken := found.keys() & set(config.baselines or ()):
        raise UserError(f"An algorithm and a baseline are both called {min(taken)!r}.")
    # `auto` is made of the others, for whoever wants no comparison.
    rest = {name: name for name in ALGORITHMS if name != "auto" and "all" in map(plain, named)}
    return rest | found, frozenset(rest.keys() - found.keys())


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
    replaced = {
        name
        for name, value in sizing.defaults(source.counts).items()
        if f"{name}.default" in space.given or space.ranges[name].default != value
    }
    return None if replaced == sizing.names else sizing.without(replaced)


def _method(
    algorithm: str | Code, space: spaces.Space, sizing: Sizing | None, exact: bool
) -> Method:
    ranges = dict(space.ranges)
    weights = ranges.get("weights", Range(None)).default
    if isinstance(weights, str) and (path := user_path(weights)).exists():
        ranges["weights"] = dataclasses.replace(ranges["weights"], default=str(path.resolve()))
    return Method(
        algorithm=algorithm if isinstance(algorithm, str) else algorithm.stored,
        space=ranges,
        grid=space.grid,
        follows=space.follows,
        few={} if exact else space.few(),
        given=tuple(sorted(space.given)),
        sizing=sizing,
    )


def _for_data(config: Config, layers: Sequence[Layer], source: Source) -> Config:
    """Return `config` with the rule and the test domains that the layers give this data set."""
    said = {
        key: value
        for layer in spaces.applying(layers, spaces.data_tags(source))
        for key in OF_A_DATA_SET
        if (value := getattr(layer, key)) is not None
    }
    return config.model_copy(update=said)


def _dataset(
    source: Source, config: Config, reading: dict[str, Any], former_rules: FormerRules
) -> Dataset:
    validation = Domains(source, config).val
    if source.benchmark:  # the rules of reading are only for a user's own files
        former_rules = tuple(rule for rule in former_rules if rule not in OF_READING)
    return Dataset(
        record_name=source.record_name,
        seed_name=None if source.benchmark else "data",  # a file's name must change no result
        location=source.location,
        domains=source.domains,
        rule=config.select or default_rule(bool(validation)),
        folds=config.folds,
        val_domains=tuple(source.domains[env] for env in validation if config.val_domain),
        metric=_metric(source, config),
        options={key: list(v) if isinstance(v, tuple) else v for key, v in reading.items()},
        former_rules=former_rules,
        kind=source.kind.name,
        counts=() if source.benchmark else source.counts or (),
        benchmark=source.benchmark,
        ceiling=source.ceiling,
        shift=source.shift,
    )


def _metric(source: Source, config: Config) -> str:
    task: TaskName = "regression" if source.regression else "classification"
    if config.task not in (None, task):
        raise UserError(f"{source.name} is a benchmark of classes. Leave out --task.")
    if config.metric == WORST_GROUP and not config.subgroup:
        raise UserError(f"The metric {WORST_GROUP} needs --subgroup COLUMN.")
    if config.metric and (needed := METRICS[config.metric].task) != task:
        raise UserError(
            f"The metric {config.metric} needs {option('task', needed)}. For a {task}, choose "
            f"from: {', '.join(metrics_of(task))}."
        )
    return config.metric or RECORDED[task][0]


def _runs(
    config: Config, source: Source, dataset: Dataset, methods: Mapping[str, Method]
) -> list[Run]:
    """Early trials and draws come first, so that a study in progress already has a whole table."""
    parts = roles_of_runs(Domains(source, config, dataset.former_rules), dataset.rule)
    draws = config.draws or 1
    if not RULES[dataset.rule].chooses and draws > 1:
        message = "The rule %s chooses nothing, so only the first of %d draws runs."
        log.warning(message, dataset.rule, draws)
        draws = 1
    trials = range(config.seed or 0, (config.seed or 0) + (config.trials or 1))
    counts = {label: 1 if m.derived else draws * m.grid_size for label, m in methods.items()}
    count = len(trials) * len(parts) * sum(counts.values())
    if count > MOST_RUNS:
        raise UserError(f"That is {count:,} runs, and a study holds at most {MOST_RUNS:,}.")

    def each() -> Iterator[Run]:
        for trial in trials:
            for draw in range(max(counts.values())):
                for label, method in (item for item in methods.items() if draw < counts[item[0]]):
                    # A final model has no test domain to be adapted to.
                    for part in (p for p in parts if p["test_envs"] or not method.is_adapted):
                        run = Run(dataset=source.name, method=label, draw=draw, trial=trial, **part)
                        if not method.derived:
                            yield from run.chosen_by_runs(dataset)
                        yield run

    return list(dict.fromkeys(each()))


def _check_keys(
    file: Config,
    flags: Config,
    config: Config,
    algorithms: Mapping[str, str | Code],
    methods: Mapping[str, Mapping[str, Method]],
    read: Callable[[str], Code],
) -> None:
    """A flag must reach a run. A file may also speak of what the flags have left out."""
    reached: dict[str, dict[str, Any]] = {}
    for label, algorithm in algorithms.items():
        for name in (label, algorithm if isinstance(algorithm, str) else algorithm.name):
            for by_label in methods.values():
                method = next(m for key, m in by_label.items() if label in (key, m.source))
                reached.setdefault(name, {}).update(method.space)
    _known([flags], reached)

    of_algorithms = {
        name for one in algorithms.values() for name in declared(find_algorithm(one).hparams)
    }
    anywhere = declared(RunSettings) | declared(FrozenSettings) | declared(DataSettings)
    anywhere |= {name: s for kind in MODELS.values() for name, s in declared(kind).items()}
    anywhere |= {
        name: s
        for found in reached.values()
        for name, s in found.items()
        if name not in of_algorithms
    }
    named = [read(name) for name in file.algorithm or () if is_code(name)]
    every = {**ALGORITHMS, **{plugin.name: find_algorithm(plugin) for plugin in named}}
    for label, variant in config.variant.items():
        own = read(variant.algorithm) if is_code(variant.algorithm) else None
        every[label] = find_algorithm(own or choose(variant.algorithm, ALGORITHMS, "algorithm"))
    possible = {name: declared(found.hparams) | anywhere for name, found in every.items()}
    _known([file], reached | possible)
    for label, variant in config.variant.items():
        _known([variant], {label: possible[label]})
    _check_tags(file, is_for_data=True)
    for variant in config.variant.values():
        _check_tags(variant, is_for_data=False)


def _known(layers: Sequence[Layer], settings: Mapping[str, Mapping[str, Any]]) -> None:
    for target, name in (key for layer in layers for key in layer.keys()):  # noqa: SIM118
        owners = [choose(target, settings, "algorithm")] if target else settings
        choices = sorted({choice for owner in owners for choice in settings[owner]})
        choose(name, choices, f"setting of {target}:" if target else "setting")


def _check_tags(layer: Layer, is_for_data: bool) -> None:
    for key in OF_A_DATA_SET:
        if getattr(layer, key) and not is_for_data:
            raise UserError(f"A variant or a model cannot set {key}: it serves a whole data set.")
    of_data = [*BENCHMARKS, *KINDS, "digits", "benchmark", "own", "regression"]
    for tag, inner in layer.on.items():
        tag = choose(
            tag, [*of_data, *MODELS, "vit", "convnext", "bert", "frozen", "lora"], "name after on:"
        )
        _check_tags(inner, is_for_data and tag in of_data)
