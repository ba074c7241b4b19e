"""Reading the data and trying each method on it, so that bad input stops a study at once."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from datjax.algorithms.base import Batch, HParams, Task
from datjax.algorithms.optimiser import Optimiser, with_optimiser
from datjax.algorithms.record import Algorithm, check_deltas, take_step
from datjax.algorithms.sampling import of_a_step
from datjax.data.preprocessing import ArrayPreprocessing
from datjax.errors import UserError
from datjax.models import hub
from datjax.models.own import is_built
from datjax.models.pins import find_pin
from datjax.plugins import Code, failure
from datjax.settings import fill
from datjax.study.baselines import MOST_INPUTS
from datjax.study.execution.jobs import JobBuilder
from datjax.study.execution.overlaps import find_overlaps
from datjax.study.planning.plan import Plan
from datjax.study.planning.problems import for_every_dataset
from datjax.study.rules import RULES
from datjax.study.spec import Dataset, Method, Overlap, Run, StudySpec
from datjax.terms import option, spoken
from datjax.training.model_spec import ModelSpec, by_owner, find_algorithm
from datjax.training.optimising import check_fit, find_optimiser
from datjax.training.settings import RunSettings

log = logging.getLogger(__name__)

# The default rates that suit each of the ResNets' pretraining recipes.
SUITABLE_RATES = {".a1_in1k": (1e-4, 3e-3), ".tv_in1k": (3e-6, 2e-4)}
ANY_FEATURES = ArrayPreprocessing(raw_shape=(1,), mean=(0,), std=(1,))


def checked(plan: Plan, builder: JobBuilder) -> StudySpec:
    """Return the plan's spec with the facts of its data, less optional methods that cannot work."""
    spec, warnings = _without_early_tests(plan.spec, builder)
    methods = {name: dict(by_label) for name, by_label in spec.methods.items()}

    def check_dataset(name: str) -> Dataset:
        runs = [run for run in spec.runs if run.dataset == name]
        dataset = _described(builder, runs)
        _check_rows(builder, runs)
        methods[name] = {label: _pinned(method) for label, method in methods[name].items()}
        pinned = builder.spec.methods | {name: dict(methods[name])}
        builder.spec = builder.spec.model_copy(update={"methods": pinned})
        doubt = plan.sources[name].doubt
        warnings.extend([*([doubt.message] if doubt else []), *dataset.notes])
        for label in dict.fromkeys(run.method for run in runs):
            own = [run for run in runs if run.method == label]
            model_spec = builder.model_spec(own[0])
            model_spec.pretrained()
            warnings.extend(_settings_warnings(builder, model_spec, dataset))
            try:
                _check_adapting(builder, model_spec, spec.method(own[0]))
                warnings.extend(_algorithm_warnings(builder, model_spec, own))
            except UserError as reason:
                if label not in plan.optional:
                    raise UserError(f"Cannot train {label} on {name}: {reason}") from None
                warnings.append(f"{label} is left out on {name}: {reason}")
                del methods[name][label]
        return dataset

    datasets = for_every_dataset(dict.fromkeys(run.dataset for run in spec.runs), check_dataset)
    for warning in dict.fromkeys(warnings):
        log.warning("%s", spoken(warning))
    kept = tuple(run for run in spec.runs if run.method in methods[run.dataset])
    return spec.model_copy(update={"datasets": datasets, "methods": methods, "runs": kept})


def _pinned(method: Method) -> Method:
    """Pin the method's pretrained files. It keeps any commit that it has been given."""
    on_hub = (name for name in method.texts("model") if name.startswith(hub.PREFIX))
    sources, known = dict.fromkeys([*on_hub, *method.texts("weights")]), dict(method.pretrained)
    pins = tuple((source, find_pin(source, known.get(source))) for source in sources)
    return method.model_copy(update={"pretrained": pins})


def _without_early_tests(spec: StudySpec, builder: JobBuilder) -> tuple[StudySpec, list[str]]:
    """Going forward, the first test has one training domain, which some algorithms cannot use."""
    if not any(run.protocol.in_time for run in spec.runs):
        return spec, []
    lone = [run for run in spec.runs if len(run.train_envs(spec.datasets[run.dataset])) == 1]
    early = {(run.dataset, run.idle) for run in lone}  # which a test shares with its pair runs
    for run in {run.method: run for run in lone}.values():
        try:
            model_spec = builder.model_spec(run)
            builder.algorithm(run).check(trained_part(model_spec), model_spec.hparams())
        except UserError:
            if later := tuple(one for one in spec.runs if (one.dataset, one.idle) not in early):
                note = f"{run.method} cannot train on one domain, so the tests begin one later."
                return spec.model_copy(update={"runs": later}), [note]
    return spec, []


def _check_rows(builder: JobBuilder, runs: Sequence[Run]) -> None:
    dataset = builder.spec.datasets[runs[0].dataset]
    rule = RULES[dataset.rule]
    counts = np.bincount(builder.whole_data(runs[0]).domain)
    for run in {(r.test_envs, r.idle, r.trial): r for r in runs}.values():
        if (
            rule.needs_holdout
            and rule.reads == "training"
            and counts[list(run.train_envs(dataset))].max() < 2
        ):
            raise UserError(
                f"No training domain of {builder.spec.title(run)} has a second row to choose a "
                f"model by. Pass {option('select', 'last')}, or choose other domains."
            )
        if not dataset.benchmark:
            builder.splits(run)


def check_devices(builder: JobBuilder, runs: Sequence[Run]) -> None:
    devices = len(builder.placement.devices)
    if devices > 1 and any(builder.spec.values(run)["batch_size"] % devices for run in runs):
        log.warning(
            "A batch_size that %d devices do not divide is split over fewer of them.", devices
        )


def trained_part(model_spec: ModelSpec) -> Task:
    """Without computing a frozen model's features."""
    stand_in = {"feature_scaling": ANY_FEATURES} if model_spec.settings["frozen"] else {}
    return model_spec.model_copy(update=stand_in).task()


def _described(builder: JobBuilder, runs: Sequence[Run]) -> Dataset:
    """Return the data set with what reading it has shown."""
    data, dataset = builder.whole_data(runs[0]), builder.spec.datasets[runs[0].dataset]
    overlaps: tuple[Overlap, ...] = ()
    notes = builder.data(runs[0]).notes
    if not dataset.benchmark:
        overlaps, copy_notes = find_overlaps(data, builder.options(runs[0]), dataset, runs)
        notes += copy_notes
    facts = {
        "classes": data.classes,
        "targets": data.targets,
        "counts": tuple(np.bincount(data.domain).tolist()),
        "fingerprint": data.fingerprint,
        "fine_fingerprint": data.fine_fingerprint,
        "notes": notes,
        "overlaps": overlaps,
    }
    return dataset.model_copy(update=facts)


def _settings_warnings(
    builder: JobBuilder, model_spec: ModelSpec, dataset: Dataset
) -> Iterator[str]:
    settings, inputs = fill(RunSettings, model_spec.settings), model_spec.preprocessing
    if settings.holdout == 0 and (RULES[dataset.rule].needs_holdout or settings.average == "swad"):
        raise UserError(
            f"With holdout=0 nothing is left to choose by. Pass {option('select', 'last')}."
        )
    colour_images = inputs.pixels and inputs.input_shape[-1] == 3
    if settings.augment != "none" and (settings.frozen or not colour_images):
        raise UserError("Augmentation needs RGB images, and a model that is not frozen.")
    if settings.balance == "classes":
        model_spec.require_classes("--balance")
    if settings.balance == "groups" and not dataset.options.get("subgroup"):
        raise UserError(f"{option('balance', 'groups')} needs --subgroup COLUMN.")
    if model_spec.settings.get("lora_rank") and model_spec.settings["weights"] is None:
        raise UserError("lora_rank needs pretrained weights.")
    own = model_spec.model if isinstance(model_spec.model, Code) else None
    if own and settings.frozen and not (model_spec.settings["weights"] or is_built(own.load())):
        yield f"Without --weights, {own.name} is frozen with random weights, unless it loads some."
    for recipe, (low, high) in SUITABLE_RATES.items():
        weights = str(model_spec.settings.get("weights")).partition("@")[0]
        rate = model_spec.hparams().lr
        if weights.endswith(recipe) and not settings.frozen and not low <= rate <= high:
            yield f"The weights {weights} want a rate from {low:g} to {high:g}, not {rate:g}."


def _check_adapting(builder: JobBuilder, model_spec: ModelSpec, method: Method) -> None:
    settings, inputs = fill(RunSettings, model_spec.settings), model_spec.preprocessing
    on_pixels, size = inputs.pixels and not settings.frozen, math.prod(inputs.input_shape)
    on_tokens = inputs.kind == "text" and not settings.frozen
    if (method.derived or settings.rehearse) and builder.machine.distributed:
        raise UserError(
            "--distributed only trains. Add --adapt and --baselines in a second command without "
            "it, and set rehearse=false."
        )
    if method.is_adapted and builder.machine.keep == "none":
        raise UserError(f"it needs the trained models. Leave out {option('keep', 'none')}.")
    if model_spec.quantities and (settings.rehearse or method.derived in ("infomax", "prior")):
        raise UserError("infomax and prior need classes. A regression can be adapted by centre.")
    if settings.centre and (on_pixels or on_tokens):
        raise UserError("centre needs a table, arrays or frozen features, not pixels or tokens.")
    if method.derived and not method.is_adapted and on_tokens:
        raise UserError("it cannot read token ids. Use --frozen.")
    if settings.centre and inputs.numeric == 0:
        raise UserError("centre moves numbers, and the table has only categories.")
    if method.derived and not method.is_adapted and on_pixels and size > MOST_INPUTS:
        raise UserError(f"an image has {size:,} numbers, above {MOST_INPUTS:,}. Use --frozen.")


def _algorithm_warnings(
    builder: JobBuilder, model_spec: ModelSpec, runs: Sequence[Run]
) -> Iterator[str]:
    spec, label = builder.spec, runs[0].method
    algorithm, task = find_algorithm(model_spec.algorithm), trained_part(model_spec)
    dataset = spec.datasets[runs[0].dataset]
    own = [part for part in (model_spec.algorithm, model_spec.model) if isinstance(part, Code)]
    optimisers = {}
    for draw, trial, domains in {(r.draw, r.trial, len(r.train_envs(dataset))) for r in runs}:
        values = spec.method(runs[0]).values(draw, trial)
        hp = fill(algorithm.hparams, values)
        if spec.strategy == "halving" and values["average"] == "swad":
            raise UserError("SWAD has one score, at its end, so halving cannot rank it.")
        settings = model_spec.run_settings(by_owner(algorithm, values)["settings"])
        sampled = (
            settings.domains_per_step if (settings.domains_per_step or domains) < domains else None
        )
        tried = dataclasses.replace(task, num_domains=domains, domains_per_step=sampled)
        with _blamed_on(own):
            warning = algorithm.check(of_a_step(tried), hp)
            _check_sampling(algorithm, tried, hp, settings)
        if warning:
            yield f"{label}: {warning}"
        if optimiser := find_optimiser(settings, builder.plugins):
            optimisers[settings.optimizer, settings.freeze] = optimiser
    if own and not optimisers:
        with _blamed_on(own):
            _trace(algorithm, task, model_spec.hparams())
    for (name, _), optimiser in optimisers.items():
        blamed = [*filter(None, [builder.plugins.get(name)]), *own]
        with _blamed_on(blamed):
            start = functools.partial(algorithm.init, task, model_spec.hparams())
            check_fit(optimiser, jax.eval_shape(start, jax.eval_shape(jax.random.key, 0)))
            if blamed:
                _trace(algorithm, task, model_spec.hparams(), optimiser)


def _check_sampling(algorithm: Algorithm, task: Task, hp: HParams, settings: RunSettings) -> None:
    if settings.balance == "rows" and not algorithm.pools:
        raise UserError(
            f"it needs as many rows of each domain, apart, and {option('balance', 'rows')} pools "
            "them. Set that for ERM alone, as erm.balance."
        )
    if task.domains_per_step and algorithm.by_domain is None:
        start = functools.partial(algorithm.init, task, hp)
        if jax.tree.leaves(jax.eval_shape(start, jax.eval_shape(jax.random.key, 0)).extra):
            raise UserError(
                "domains_per_step must know which of its state.extra belongs to each domain. "
                "Declare that as the algorithm's by_domain."
            )


@contextlib.contextmanager
def _blamed_on(own: Sequence[Code]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a user's own code can fail in any way
        if isinstance(error, UserError) or not own:
            raise
        raise UserError(failure(own[0], error)) from error


def _trace(
    algorithm: Algorithm, task: Task, hp: HParams, optimiser: Optimiser | None = None
) -> None:
    def first_step(hp: HParams, key: jax.Array) -> None:
        shape = of_a_step(task).num_domains, hp.batch_size
        domains = jnp.arange(shape[0]) if task.domains_per_step else None
        batch = Batch(jnp.zeros((*shape, *task.input_shape)), task.blank_targets(*shape), key)
        state, draws = algorithm.init(task, hp, key), algorithm.draw(of_a_step(task), hp, key)
        state = with_optimiser(state, jax.tree.map(jnp.asarray, optimiser)) if optimiser else state
        after, metrics = take_step(algorithm, task, hp, state, batch, draws, domains)
        if "loss" not in metrics or any(jnp.ndim(value) for value in metrics.values()):
            raise ValueError("a step's metrics must be scalars, and include the loss")
        chex.assert_trees_all_equal_shapes_and_dtypes(state, after)
        logits = algorithm.predict(task, hp, state.params, state.stats, batch.x[0])
        if jnp.shape(logits) != (hp.batch_size, task.num_classes):
            raise ValueError("predict must return logits, as [example, class]")
        check_deltas(algorithm, task, hp, state.extra)

    hash(algorithm)  # it is the key of its compiled step
    jax.eval_shape(first_step, hp, jax.eval_shape(jax.random.key, 0))
