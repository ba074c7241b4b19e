"""From a study's run to the engine's job: its data, splits, preprocessing and network."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from datjax.algorithms import record_name
from datjax.algorithms.base import HParams
from datjax.data.augment import AUGMENTATIONS
from datjax.data.domains import DomainData
from datjax.data.options import DataOptions
from datjax.data.preprocessing import ArrayPreprocessing, Preprocessing, fit_preprocessing
from datjax.data.sampling import make_sampler
from datjax.data.sources import Source, find_source
from datjax.data.splits import Split, split_domain
from datjax.errors import UserError
from datjax.plugins import Plugin
from datjax.progress import counting
from datjax.settings import declared, fill, seed_hash
from datjax.study.execution.machine import Machine
from datjax.study.planning.spaces import DataSettings
from datjax.study.spec import Manifest, Run
from datjax.training.frozen import cached_features
from datjax.training.loader import Examples, Feed
from datjax.training.loop import Job
from datjax.training.model_spec import Card, find_algorithm, find_featurizer, pretrained_variables
from datjax.training.placement import on_devices
from datjax.training.settings import RunSettings
from datjax.training.step import Program

DATA_SETTINGS = frozenset(declared(DataSettings))


class Workshop:
    """Builds jobs. The latest data stay loaded, and on the devices, for the runs that follow."""

    def __init__(
        self,
        manifest: Manifest,
        plugins: Mapping[str, Plugin],
        machine: Machine,
        sources: Mapping[str, Source] = {},
    ) -> None:
        self.manifest, self.plugins, self.machine = manifest, plugins, machine
        self.placement = on_devices(machine.devices)
        self.on_job: Callable[[Run, Job, Card], None] | None = None
        self._sources = dict(sources)
        self._latest: dict[str, tuple[Any, Any]] = {}

    def _remember(self, what: str, key: Any, make: Callable[[], Any]) -> Any:
        if what not in self._latest or self._latest[what][0] != key:
            self._latest.pop(what, None)  # frees its memory before the new one takes any
            self._latest[what] = key, make()
        return self._latest[what][1]

    def options(self, run: Run) -> DataOptions:
        given = self.manifest.datasets[run.dataset].options | {
            name: value
            for name, value in self.manifest.values(run).items()
            if name in DATA_SETTINGS
        }
        hashable = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
        data_dir = Path(self.manifest.data_dir) if self.manifest.data_dir else None
        return DataOptions(data_dir, self.machine.cache_dir, **hashable)  # type: ignore[arg-type]

    def data(self, run: Run) -> DomainData:
        options = self.options(run)
        if run.dataset not in self._sources:
            location = self.manifest.datasets[run.dataset].location
            self._sources[run.dataset] = find_source(location, options)
        source = self._sources[run.dataset]
        key = run.dataset, options, run.trial if source.by_trial else 0
        data = self._remember("data", key, lambda: source.load(options, run.trial))
        if self.manifest.datasets[run.dataset].fingerprint not in ("", data.fingerprint):
            raise UserError(
                f"The data {run.dataset} that this process reads are not those that the study "
                "began with. Restore them, or start a new study with --out."
            )
        return data

    def splits(self, run: Run) -> dict[int, Split]:
        """With a validation domain nothing is held back, and `out` is a sample of what is seen."""
        data, holdout = self.data(run), self.manifest.values(run)["holdout"]
        splits = {}
        for env in range(len(data.domains)):
            split = split_domain(data, env, holdout, run.trial)
            if run.val_envs:
                whole = np.concatenate([split.out_rows, split.in_rows])
                unseen = env in run.val_envs + run.test_envs
                split = Split(whole, whole if unseen else split.out_rows)
            splits[env] = split
        return splits

    def training_rows(self, run: Run) -> list[np.ndarray]:
        splits = self.splits(run)
        return [splits[env].in_rows for env in run.train_envs(self.manifest.datasets[run.dataset])]

    def seed(self, run: Run) -> int:
        """DomainBed's. Variants of one algorithm share it, and so see the same batches."""
        if (given := self.manifest.values(run)["run_seed"]) is not None:
            return given
        dataset, algorithm = (
            self.manifest.datasets[run.dataset],
            self.manifest.method(run).algorithm,
        )
        name = self.plugins[algorithm].name if algorithm in self.plugins else record_name(algorithm)
        return seed_hash(dataset.record_name, name, list(run.test_envs), run.draw, run.trial)

    def card(self, run: Run) -> Card:
        """A frozen model's has no `feature_scaling` yet: that needs the features."""
        data, values = self.data(run), self.manifest.values(run)
        algorithm = self.manifest.method(run).algorithm
        train_envs = run.train_envs(self.manifest.datasets[run.dataset])
        rows = np.concatenate(self.training_rows(run))
        return Card(
            algorithm=self.plugins.get(algorithm, algorithm),
            model=self.plugins.get(values["model"], values["model"]),
            settings=values,
            preprocessing=fit_preprocessing(data, self.options(run), rows),
            classes=data.classes,
            training_domains=tuple(data.domains[env] for env in train_envs),
            domain_size=np.bincount(data.domain).max(),
        )

    def program(self, card: Card) -> tuple[Program, HParams, RunSettings]:
        settings, hp = fill(RunSettings, card.settings), card.hparams()
        program = Program(
            algorithm=find_algorithm(card.algorithm),
            task=card.task(self.placement.dtype(settings.precision)),
            placement=self.placement.for_batch(hp.batch_size),
            pixels=(card.feature_scaling or card.preprocessing).pixels,
            augmentation=AUGMENTATIONS[settings.augment],
            averaging=settings.average != "none",
        )
        return program, hp, settings

    def job(self, run: Run) -> tuple[Job, Card]:
        data, card, rows = self.data(run), self.card(run), self.training_rows(run)
        if card.settings["frozen"]:
            data = self._features(run, card)
            scaling = fit_preprocessing(data, self.options(run), np.concatenate(rows))
            assert isinstance(scaling, ArrayPreprocessing)
            card = card.model_copy(update={"feature_scaling": scaling})
        inputs = card.feature_scaling or card.preprocessing
        program, hp, settings = self.program(card)
        job = Job(
            program=program,
            hp=hp,
            settings=settings,
            feed=self._remember("feed", (data, inputs), lambda: self._feed(data, inputs)),
            sampler=make_sampler(
                rows, data.y, hp.batch_size, self.seed(run), settings.balance == "classes"
            ),
            splits={
                env: Split(*(part[: settings.eval_limit] for part in split))
                for env, split in self.splits(run).items()
            },
            swad_envs=run.val_envs or run.train_envs(self.manifest.datasets[run.dataset]),
            metric=self.manifest.datasets[run.dataset].metric,
            pretrained=None if settings.frozen else pretrained(card),
            steps_per_call=self.machine.steps_per_call,
        )
        if self.on_job:
            self.on_job(run, job, card)
        return job, card

    def _feed(self, data: DomainData, inputs: Preprocessing) -> Feed:
        """What was fitted is applied here, so that it is no part of the compiled step."""
        x = data.x if inputs.pixels else np.asarray(jax.jit(inputs.apply)(data.x))
        aspect = np.ones(len(x), np.float32) if data.aspect is None else data.aspect
        return Feed(Examples(x, data.y, aspect), self.placement, self.machine.stream)

    def _features(self, run: Run, card: Card) -> DomainData:
        data, options = self.data(run), self.options(run)
        trial = run.trial if self._sources[run.dataset].by_trial else 0
        identity = str((data.fingerprint, run.dataset, trial, options.tint, options.grey))

        def compute() -> DomainData:
            backbone = find_featurizer(card.model, card.settings)
            variables = pretrained(card) or {}
            given = backbone, card.preprocessing, variables, data.x, identity, options.cache_root
            with counting(f"Features of {run.dataset}", len(data.x)) as on_rows:
                return dataclasses.replace(data, x=cached_features(*given, on_rows))

        return self._remember("features", (data, card.model, card.settings["weights"]), compute)


def pretrained(card: Card) -> dict[str, Any] | None:
    """The variables of the card's model, if it starts from any."""
    featurizer = find_featurizer(card.model, card.settings)
    shape = card.preprocessing.input_shape
    return pretrained_variables(featurizer, shape, card.settings.get("weights"))
