"""From a study's run to the engine's job: its data, splits, preprocessing and network."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from datjax.algorithms import record_name
from datjax.algorithms.base import HParams
from datjax.algorithms.record import Algorithm
from datjax.allocator import keep_freed_memory
from datjax.data.arrays import is_rgb
from datjax.data.augment import AUGMENTATIONS
from datjax.data.domains import DomainData
from datjax.data.options import DataOptions
from datjax.data.preprocessing import Preprocessing, TextPreprocessing, fit_preprocessing
from datjax.data.sampling import make_sampler
from datjax.data.sources import Source, find_source
from datjax.data.splits import Split
from datjax.data.targets import Quantities, Target, trained_classes
from datjax.data.text.columns import TextData, needed_length, tokenised
from datjax.data.text.tokens import bare
from datjax.errors import UserError
from datjax.former_rules import Former
from datjax.inference.adapting import movable
from datjax.inference.drift import summarise
from datjax.models import hub
from datjax.models.shapes import Backbone, TextShape
from datjax.plugins import Code
from datjax.settings import declared, fill, seed_hash
from datjax.study.execution.features import backbone, features, head_inputs, without_table
from datjax.study.execution.precision import DTYPES, resolved
from datjax.study.execution.rows import run_splits
from datjax.study.options import Machine
from datjax.study.spec import Run, StudySpec
from datjax.training.centring import with_centred_copy
from datjax.training.flatten import Arrays
from datjax.training.loader import Examples, Loader
from datjax.training.loop import Job
from datjax.training.model_spec import ModelSpec, by_owner, find_algorithm
from datjax.training.networks import Network, find_network, find_pixels
from datjax.training.optimising import find_optimiser
from datjax.training.placement import Placement, on_devices
from datjax.training.precision import arithmetic_for
from datjax.training.settings import DataSettings, RunSettings
from datjax.training.step import Program

DATA_SETTINGS = declared(DataSettings).keys() - {"max_tokens"}  # which only a tokenizer can apply


class JobBuilder:
    """Builds jobs. The latest data stay loaded, and on the devices, for the runs that follow."""

    def __init__(
        self,
        spec: StudySpec,
        plugins: Mapping[str, Code],
        machine: Machine,
        sources: Mapping[str, Source] = {},
    ) -> None:
        self.spec, self.plugins, self.machine = spec, plugins, machine
        self._sources = dict(sources)
        self._latest: dict[str, tuple[Any, Any]] = {}

    @functools.cached_property
    def placement(self) -> Placement:
        """Found on use, since a process keeps the devices that it has looked at."""
        return on_devices(self.machine.devices)

    def algorithm(self, run: Run) -> Algorithm:
        name = self.spec.method(run).algorithm
        return find_algorithm(self.plugins.get(name, name))

    def values(self, run: Run) -> dict[str, Any]:
        """All of the run's settings, as its records hold them."""
        values = self._remember("values", run, lambda: self.spec.values(run))
        owners = by_owner(self.algorithm(run), values)
        return values | resolved(owners["settings"], self.spec.auto_precision)

    def settings(self, run: Run) -> dict[str, Any]:
        """Those of its values that are not the algorithm's."""
        return by_owner(self.algorithm(run), self.values(run))["settings"]

    def network(self, run: Run) -> Network:
        name = self.spec.method(run).pinned(self.values(run)["model"])
        return self._remember("network", name, lambda: find_network(name, self.plugins))

    def _remember(self, what: str, key: Any, make: Callable[[], Any]) -> Any:
        if what not in self._latest or self._latest[what][0] != key:
            self._latest.pop(what, None)  # frees its memory before the new one takes any
            self._latest[what] = key, make()
        return self._latest[what][1]

    def forget(self) -> None:
        """Frees the data, while other processes do the work."""
        self._latest.clear()

    def options(self, run: Run) -> DataOptions:
        dataset = self.spec.datasets[run.dataset]
        # A benchmark is used as DomainBed uses it, with any copies that it has.
        former_rules = (Former.LEARNS_FROM_ALL,) if dataset.benchmark else dataset.former_rules
        given = (
            dataset.options
            | {"former_rules": former_rules}
            | {name: value for name, value in self.settings(run).items() if name in DATA_SETTINGS}
        )
        hashable = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
        data_dir = Path(self.spec.data_dir) if self.spec.data_dir else None
        return DataOptions(data_dir, self.machine.cache_dir, **hashable)  # type: ignore[arg-type]

    def whole_data(self, run: Run) -> DomainData:
        """Return the data as they are read with all domains in view."""
        options = self.options(run)
        if run.dataset not in self._sources:
            location = self.spec.datasets[run.dataset].location
            self._sources[run.dataset] = find_source(location, options)
        source = self._sources[run.dataset]
        key: Any = run.dataset, options, run.trial if source.by_trial else 0
        data = self._remember("data", key, lambda: source.load(options, run.trial))
        if self.spec.datasets[run.dataset].fingerprint not in ("", data.fingerprint):
            raise UserError(
                f"The data {run.dataset} that this process reads are not those that the study "
                "began with. Restore them, or start a new study with --out."
            )
        return data

    def known_rows(self, run: Run) -> np.ndarray:
        """Return the rows from which the run may learn anything at all."""
        if self.options(run).learns_from_all:
            return np.arange(len(self.whole_data(run).y))
        splits, envs = self.splits(run), run.train_envs(self.spec.datasets[run.dataset])
        return np.unique(np.concatenate([rows for env in envs for rows in splits[env]]))

    def data(self, run: Run) -> DomainData:
        whole, data, options = self.whole_data(run), self.whole_data(run), self.options(run)
        if not options.learns_from_all:
            key: Any = whole, run.roles
            data = self._remember("view", key, lambda: whole.learnt_from(self.known_rows(run)))
        settings = self.settings(run)
        given = data, self.network(run)
        key = *given, settings["frozen"], settings.get("max_tokens")
        return self._remember("inputs", key, lambda: _for_network(*given, settings, options))

    def labels(self, run: Run) -> list[Any] | None:
        """The classes as the caller gave them, if JSON can hold those."""
        classes = trained_classes(self.data(run), self.known_rows(run))
        find = self._sources[run.dataset].labels
        labels = find(classes) if find else [None]
        return labels if all(isinstance(one, bool | int | float | str) for one in labels) else None

    def splits(self, run: Run) -> dict[int, Split]:
        holdout = self.values(run)["holdout"]
        given = self.whole_data(run), run.roles, holdout, run.trial, self.options(run)
        return self._remember("splits", given, lambda: run_splits(*given))

    def training_rows(self, run: Run) -> list[np.ndarray]:
        splits = self.splits(run)
        return [splits[env].in_rows for env in run.train_envs(self.spec.datasets[run.dataset])]

    def seed(self, run: Run) -> int:
        """DomainBed's. Variants of one algorithm share it, and so see the same batches."""
        if (given := self.values(run)["run_seed"]) is not None:
            return given
        dataset, algorithm = (
            self.spec.datasets[run.dataset],
            self.spec.method(run).algorithm,
        )
        name = self.plugins[algorithm].name if algorithm in self.plugins else record_name(algorithm)
        return seed_hash(
            dataset.seed_name or dataset.record_name, name, list(run.test_envs), run.draw, run.trial
        )

    def model_spec(self, run: Run) -> ModelSpec:
        """A frozen model's has no `feature_scaling` yet: that needs the features."""
        data, values = self.data(run), self.values(run)
        if "weights" in values:
            values |= {"weights": self.spec.method(run).pinned(values["weights"])}
        algorithm = self.spec.method(run).algorithm
        train_envs = run.train_envs(self.spec.datasets[run.dataset])
        form, network = self._fitted(run), self.network(run)
        if isinstance(form, TextPreprocessing) and isinstance(network, Backbone):
            network = network.with_table(form.beside)
        return ModelSpec(
            algorithm=self.plugins.get(algorithm, algorithm),
            model=network,
            **by_owner(self.algorithm(run), values),
            preprocessing=form,
            classes=trained_classes(data, self.known_rows(run)),
            quantities=Quantities.fitted(data, self.training_rows(run)) if data.targets else None,
            training_domains=tuple(data.domains[env] for env in train_envs),
            domain_size=int(np.bincount(data.domain[self.known_rows(run)]).max()),
        )

    def _fitted(self, run: Run) -> Preprocessing:
        data, options = self.data(run), self.options(run)
        rows = np.concatenate(self.training_rows(run))
        key = data, options, rows.tobytes()
        return self._remember("preprocessing", key, lambda: fit_preprocessing(data, options, rows))

    def summary(self, run: Run, form: Preprocessing) -> Arrays:
        """Of the training domains, from which a model finds drift."""
        data, splits = self.data(run), self.splits(run)
        rows = [np.union1d(*splits[env]) for env in run.train_envs(self.spec.datasets[run.dataset])]
        key = form, data, np.concatenate(rows).tobytes()
        return self._remember("summary", key, lambda: summarise(form, data, rows))

    def _program(self, model_spec: ModelSpec, hp: HParams, settings: RunSettings) -> Program:
        # Only a study with the former rule precision-by-device still says auto.
        auto = "bfloat16" if self.placement.accelerated else "float32"
        dtype = DTYPES.get(settings.precision, DTYPES[auto])
        inputs = model_spec.feature_scaling or model_spec.preprocessing
        return Program(
            algorithm=find_algorithm(model_spec.algorithm),
            task=model_spec.task(dtype),
            placement=self.placement.for_batch(hp.batch_size),
            pixels=inputs.pixels,
            work_shape=inputs.work_shape,
            augmentation=AUGMENTATIONS[settings.augment],
            averaging=settings.average != "none",
            arithmetic=arithmetic_for(
                self.placement.devices[0], float32=dtype is None, tf32=settings.tf32
            ),
        )

    def job(self, run: Run) -> tuple[Job, ModelSpec]:
        data, model_spec, rows = self.data(run), self.model_spec(run), self.training_rows(run)
        keep_freed_memory()
        if model_spec.settings["frozen"]:
            data, model_spec = self._through_backbone(run, model_spec)
        inputs = model_spec.feature_scaling or model_spec.preprocessing
        hp, settings = model_spec.hparams(), model_spec.run_settings()
        by = data.subgroups if settings.balance == "groups" else data.y
        balanced = settings.balance in ("classes", "groups")
        sampler = dataclasses.replace(
            make_sampler(rows, np.asarray(by), hp.batch_size, self.seed(run), balanced),
            per_step=model_spec.domains_per_step,
            pooled=settings.balance == "rows",
        )
        target = model_spec.target.for_data(data)
        if data.classes:
            shares = sampler.class_shares(target.encode(data.y), len(target.names))
            model_spec = model_spec.model_copy(update={"class_shares": tuple(shares.tolist())})
        program = self._program(model_spec, hp, settings)
        if isinstance(inputs, TextPreprocessing):
            ids = data.x[:, -inputs.length :]
            encoder = program.task.featurizer.clone(
                training_tokens=needed_length(ids[np.concatenate(rows)]),
                evaluated_tokens=needed_length(ids),
            )
            task = dataclasses.replace(program.task, featurizer=encoder)
            program = dataclasses.replace(program, task=task)

        def loader() -> Loader:
            examples = _prepared(data, inputs, target)
            if settings.centre:
                given = rows, model_spec.class_shares, movable(model_spec.task())
                examples = with_centred_copy(examples, *given)
            return Loader(examples, self.placement, self.machine.stream)

        job = Job(
            program=program,
            hp=hp,
            settings=settings,
            loader=self._remember(
                "loader", (data, inputs, target, settings.centre and run), loader
            ),
            sampler=sampler.with_copy(len(data.y)) if settings.centre else sampler,
            splits=self._scored_splits(run, settings),
            swad_envs=run.val_envs or run.train_envs(self.spec.datasets[run.dataset]),
            target=target,
            subgroups=data.subgroups,
            optimiser=find_optimiser(settings, self.plugins),
            metric=self.spec.datasets[run.dataset].metric,
            pretrained=None if settings.frozen else model_spec.pretrained(),
            steps_per_call=self.machine.steps_per_call,
        )
        return job, model_spec

    def _scored_splits(self, run: Run, settings: RunSettings) -> dict[int, Split]:
        """Return the rows of each domain that an evaluation scores."""
        trained = run.train_envs(self.spec.datasets[run.dataset])
        scored = {}
        for env, (in_rows, out_rows) in self.splits(run).items():
            if env in trained:
                in_rows = in_rows[: settings.eval_train_limit]
            scored[env] = Split(in_rows[: settings.eval_limit], out_rows[: settings.eval_limit])
        return scored

    def compute_features(
        self, spec: ModelSpec, data: DomainData, name: str, identity: str, cache: Path
    ) -> np.ndarray:
        """Return a frozen model's features. An estimate overrides this, to time only some."""
        return features(spec, data, name, identity, cache)

    def _through_backbone(self, run: Run, model_spec: ModelSpec) -> tuple[DomainData, ModelSpec]:
        """A frozen model's features as data, and the spec with their scaling."""
        data, options, alone = self.data(run), self.options(run), without_table(model_spec)
        trial = run.trial if self._sources[run.dataset].by_trial else 0
        whole = self.whole_data(run)
        identity = str((whole.fine_fingerprint, run.dataset, trial, options.tint, options.grey))
        key = whole, alone.preprocessing, backbone(alone), alone.settings["weights"]
        given = alone, data, run.dataset, identity, options.cache_root
        x = self._remember("features", key, lambda: self.compute_features(*given))
        rows = np.sort(np.concatenate(self.training_rows(run)))
        inputs, scaling = self._remember(
            "head inputs",
            (key, data, model_spec.preprocessing, rows.tobytes()),
            lambda: head_inputs(model_spec, data, x, rows),
        )
        return inputs, model_spec.model_copy(update={"feature_scaling": scaling})


def _for_network(
    data: DomainData, network: Network, settings: Mapping[str, Any], options: DataOptions
) -> DomainData:
    """With the network's own tokens, or its statistics of RGB images."""
    if isinstance(data, TextData):
        assert isinstance(network, Backbone) and isinstance(network.shape, TextShape)
        tokenizer = bare(hub.read_json(network.source, "tokenizer.json"))
        length = min(fill(DataSettings, settings).max_tokens, network.shape.longest)
        return tokenised(
            data,
            tokenizer,
            network.shape.width,
            length,
            tight=options.learns_from_all and not settings["frozen"],
        )
    pixels = find_pixels(network) if is_rgb(data.x) else None
    return dataclasses.replace(data, pixels=pixels) if pixels else data


def _prepared(data: DomainData, inputs: Preprocessing, target: Target) -> Examples:
    """What was fitted is applied here, so that it is no part of the compiled step."""
    x = data.x if inputs.pixels else np.asarray(inputs.apply(data.x, np))
    aspect = np.ones(len(x), np.float32) if data.aspect is None else data.aspect
    return Examples(x, target.encode(data.y), aspect)
