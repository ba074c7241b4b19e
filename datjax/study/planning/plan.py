"""From a request to the runs that it needs. Nothing here reads a benchmark's files or compiles."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from datjax.data.options import COLUMNS, DataOptions
from datjax.data.sources import BENCHMARKS, UNNAMED, Source, find_source, locate, memory_source
from datjax.errors import UserError
from datjax.study.planning import spaces
from datjax.study.planning.config import (
    OF_A_DATA_SET,
    Config,
    Layer,
    overlaid,
    read_config,
    read_presets,
)
from datjax.study.planning.keys import check_keys
from datjax.study.planning.methods import Asked, NamedCode, find_algorithms, plan_methods
from datjax.study.planning.objects import Objects
from datjax.study.planning.roles import Domains, roles_of_runs
from datjax.study.rules import RULES, default_rule
from datjax.study.store.spec import Dataset, Method, Run, StudySpec
from datjax.support.files import user_path
from datjax.support.former_rules import OF_READING, FormerRules, in_order
from datjax.support.messages import option
from datjax.support.metrics import (
    METRICS,
    OF_SEVERAL_TARGETS,
    RECORDED,
    WORST_GROUP,
    TaskName,
    metrics_of,
)
from datjax.support.migration import rules_of_edition
from datjax.support.names import choose
from datjax.support.plugins import Code, Object, is_code, read_plugin
from datjax.support.settings import Value

log = logging.getLogger(__name__)
DEFAULTS = Path(__file__).with_name("defaults.toml")
MOST_RUNS = 200_000


@dataclass(frozen=True)
class Plan:
    """The runs that a request needs, with their data and the user's own code."""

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
        """Return the plan with `methods` marked to be trained again.

        Each is a label, FILE.py:NAME, or an object that the plan holds.
        """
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
            if matches := [label for label, other in planned.items() if other.algorithm in own]:
                return matches
            raise UserError(f"--redo takes methods that are also trained: {', '.join(planned)}.")

        several = methods if type(methods) in (list, tuple) else [methods]
        redo = frozenset(label for method in several for label in labels(method))
        return dataclasses.replace(self, redo=redo)

    @property
    def objects(self) -> list[Object]:
        return [code for code in self.plugins.values() if isinstance(code, Object)]


def plan_study(
    file: Config,
    flags: Config,
    cache_dir: Path | None = None,
    data: Any = None,
    trust: bool = False,
    begun: StudySpec | None = None,
) -> Plan:
    """Plan the runs. `data` are in memory, as `memory_source` takes them, in place of any named.

    A study's own copy of some code is read only if the flags name it, or with `trust`. `begun` is
    any study that the runs are to join, whose former rules and defaults they keep.
    """
    objects = Objects()
    file, flags = objects.named(file), objects.named(flags)
    code, presets = NamedCode(objects, flags, trust), read_presets(flags.preset or file.preset)
    config = overlaid([*presets, file, flags])
    algorithms, optional = find_algorithms(config, code.read)
    asked = Asked(read_config(DEFAULTS), presets, file, flags, config, algorithms)

    data_dir = config.data_dir and str(user_path(config.data_dir).resolve())
    reading = config.data_options
    asked_rules = (*reading.pop("former_rules", ()), *rules_of_edition(config.reading))
    # This is stored only with data that turn out to have no domains.
    folds = config.folds or reading.get("random_folds", DataOptions.random_folds)
    reading.pop("random_folds", None)
    with_folds = reading if config.domain else reading | {"random_folds": folds}
    options = DataOptions(Path(data_dir) if data_dir else None, cache_dir, **with_folds)

    known = begun.datasets if begun else {}

    def options_of(name: str) -> DataOptions:
        former_rules = in_order(asked_rules + (known[name].former_rules if name in known else ()))
        return dataclasses.replace(options, former_rules=former_rules)

    sources = _sources(config, options_of, data)
    datasets, methods, runs, objections = {}, {}, [], {}
    declared: dict[tuple[str, str], Mapping[str, Value]] = {}
    for name, source in sources.items():
        methods[name], defaults = plan_methods(asked, source, code, options_of(name))
        declared |= {(name, label): values for label, values in defaults.items()}
        for label, method in methods[name].items():
            if method.source in optional:
                optional |= {label}
        former_rules = options_of(name).former_rules
        layers = [*asked.default_layers(source, former_rules), *presets, file, flags]
        for_data = _for_data(config, layers, source)
        if _leaves_periods_undivided(for_data) and not (begun and _holds_each_out(begun, name)):
            for_data = for_data.model_copy(update={"test_domain": ("next",)})
        metric = _metric(source, for_data, known.get(name))
        datasets[name] = _dataset(source, for_data, metric, reading, former_rules)
        runs += _runs(for_data, source, datasets[name], methods[name])
        if source.doubt and source.doubt.stops:
            objections[name] = source.doubt.message
        elif doubt := Domains(source, for_data).doubt_about_order():
            objections[name] = doubt

    check_keys(file, flags, config, algorithms, methods, code.read)
    spec = StudySpec(
        seed=config.seed or 0,
        strategy=config.strategy or "random",
        ddof=0 if presets else 1,  # DomainBed divides by n
        data_dir=data_dir,
        datasets=datasets,
        methods=methods,
        runs=tuple(runs),
    )
    return Plan(spec, sources, code.used, optional, declared, objections=objections)


def _sources(
    config: Config, options_of: Callable[[str], DataOptions], data: Any
) -> dict[str, Source]:
    """Return the data sets by name: those in memory, or else those that `config` names."""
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


def _for_data(config: Config, layers: Sequence[Layer], source: Source) -> Config:
    """Return `config` with the rule and the test domains that the layers give this data set."""
    options = {
        key: value
        for layer in spaces.applying(layers, spaces.data_tags(source))
        for key in OF_A_DATA_SET
        if (value := getattr(layer, key)) is not None
    }
    if source.has_random_folds:  # whose number --folds has set
        options["folds"] = None
    return config.model_copy(update=options)


def _leaves_periods_undivided(config: Config) -> bool:
    """Return whether the domains are periods of time, and no option says which to test on."""
    dividing = config.test_domain, config.train_domain, config.pool, config.folds, config.split
    return bool(config.period) and not any(dividing)


def _holds_each_out(study: StudySpec, name: str) -> bool:
    """Return whether the study held out each domain of this data set, before any went forward."""
    if not (dataset := study.datasets.get(name)):
        return False
    runs = (run for run in study.runs if run.dataset == name)
    earliest = itertools.takewhile(lambda run: not run.protocol.in_time, runs)
    held = {env for run in earliest if run.kind == "held-out" for env in run.test_envs}
    return len(held) + len(dataset.val_domains) == len(dataset.domains)


def _dataset(
    source: Source, config: Config, metric: str, reading: dict[str, Any], former_rules: FormerRules
) -> Dataset:
    """Describe a data set for `study.json`, as far as is possible before it is loaded."""
    validation = Domains(source, config).val
    if source.has_random_folds:
        if Domains(source, config).goes_forward:
            raise UserError(
                f"{option('test_domain', 'next')} needs domains. Name them with --domain."
            )
        reading = reading | {"random_folds": len(source.domains)}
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
        metric=metric,
        options={key: list(v) if isinstance(v, tuple) else v for key, v in reading.items()},
        former_rules=former_rules,
        kind=source.kind.name,
        counts=() if source.benchmark else source.counts or (),
        benchmark=source.benchmark,
        ceiling=source.ceiling,
        shift=source.shift,
    )


def _metric(source: Source, config: Config, begun: Dataset | None) -> str:
    """Return the data set's metric, and refuse one that does not suit its task."""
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
    usual = RECORDED[task][0]
    has_several = source.num_targets > 1 and not (begun and begun.metric == usual)
    return config.metric or (OF_SEVERAL_TARGETS if has_several else usual)


def _runs(
    config: Config, source: Source, dataset: Dataset, methods: Mapping[str, Method]
) -> list[Run]:
    """List the runs, early trials and draws first, so that a study soon has a whole table."""
    parts = roles_of_runs(Domains(source, config, dataset.former_rules), dataset.rule)
    draws = config.draws or 1
    if not RULES[dataset.rule].chooses and draws > 1:
        message = "The rule %s chooses nothing, so only the first of %d draws runs."
        log.warning(message, dataset.rule, draws)
        draws = 1
    trials = range(config.seed or 0, (config.seed or 0) + (config.trials or 1))
    counts = {label: 1 if m.derived else draws * m.grid_size for label, m in methods.items()}
    if any(method.is_combined and counts[str(method.source)] < 2 for method in methods.values()):
        raise UserError(
            f"--combine needs several draws, as from {option('draws', 20)}, and a rule that "
            "chooses among them."
        )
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


T = TypeVar("T")


def for_every_dataset(names: Iterable[str], attempt: Callable[[str], T]) -> dict[str, T]:
    """Return `attempt(name)` by name, or raise one error that holds each one's problem."""
    results: dict[str, T] = {}
    problems: dict[str, UserError] = {}
    for name in names:
        try:
            results[name] = attempt(name)
        except UserError as error:
            problems[name] = error
    if len(set(map(str, problems.values()))) > 1:
        lines = "".join(f"\n  {name}: {error}" for name, error in problems.items())
        raise UserError(f"{len(problems)} data sets cannot be used.{lines}")
    if problems:
        raise next(iter(problems.values()))
    return results
