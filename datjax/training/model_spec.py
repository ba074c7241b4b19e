"""What a model is, apart from its weights. Training builds from this, and saving stores it."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pydantic
from flax import linen as nn
from jax.typing import DTypeLike

from datjax.algorithms import ALGORITHMS
from datjax.algorithms.base import HParams, Task
from datjax.algorithms.record import Algorithm
from datjax.data.decisions import Decisions
from datjax.data.kinds.arrays import ArrayPreprocessing
from datjax.data.kinds.base import AnyPreprocessing, Preprocessing
from datjax.data.positive_class import positive_number
from datjax.data.targets import Classes, Quantities, Target
from datjax.errors import UserError
from datjax.models import Perceptron
from datjax.models.ensemble import Ensemble, members_of
from datjax.models.forest import Forest
from datjax.models.transformer import LORA
from datjax.support.plugins import Code, Object, failure
from datjax.support.plugins.digests import digest
from datjax.support.settings import declared, fill
from datjax.training.ensembles import for_each_member
from datjax.training.networks import Network, StoredNetwork, as_network, variable_shapes
from datjax.training.settings import RunSettings


class ModelSpec(pydantic.BaseModel, frozen=True, extra="forbid"):
    """A model's algorithm, network, settings, preprocessing and targets."""

    algorithm: str | Code
    model: StoredNetwork
    settings: dict[str, Any]  # of the run, the model and the data
    algorithm_settings: dict[str, Any]
    preprocessing: AnyPreprocessing
    feature_scaling: ArrayPreprocessing | None = None  # between a frozen model and the MLP on it
    classes: tuple[str, ...]
    training_domains: tuple[str, ...]
    domain_size: int
    class_shares: tuple[float, ...] | None = None  # that its logits assume, if they are known
    quantities: Quantities | None = None  # of a regression, which has no classes
    draws: tuple[dict[str, Any], ...] = ()  # the `settings` of each, if it is an ensemble of draws
    as_asked: dict[str, Any] = {}  # the settings that a measured radius has since replaced
    temperature: pydantic.PositiveFloat = 1.0  # divides a saved model's logits
    positive: str | None = None  # the class that is looked for, if there are two
    decisions: Decisions = Decisions()  # any threshold, sets or intervals

    @property
    def network(self) -> Network:
        return as_network(self.model)

    @property
    def trained_inputs(self) -> Preprocessing:
        """The preprocessing of the part that is trained, which may be a frozen model's head."""
        return self.feature_scaling or self.preprocessing

    @property
    def target(self) -> Target:
        return self.quantities or Classes(names=self.classes)

    @property
    def domains_per_step(self) -> int | None:
        """The number of domains in one step, or None where a step has them all."""
        asked = self.settings.get("domains_per_step")
        return asked if asked and asked < len(self.training_domains) else None

    @property
    def adapts_features(self) -> bool:
        """Whether an adaptation acts on the last features, and not on the inputs."""
        return self.trained_inputs.adapts_features

    def require_classes(self, what: str) -> None:
        """Refuse `what` if this model is a regression."""
        if self.quantities:
            raise UserError(f"{what} needs a model of classes, and this one is a regression.")

    def require_two_classes(self, what: str) -> None:
        """Refuse `what` unless this model tells two classes apart."""
        self.require_classes(what)
        if len(self.classes) != 2:
            raise UserError(f"{what} needs a model of two classes, not {len(self.classes)}.")

    @property
    def positive_class(self) -> str | None:
        """The positive one of two classes, which is the second unless another has been named."""
        return self.classes[self.positive_number] if len(self.classes) == 2 else None

    @property
    def positive_number(self) -> int:
        return positive_number(self.classes, self.positive)

    def pretrained(self) -> dict[str, Any] | None:
        """Return the variables that the network starts from, if there are any."""
        return self.network.starting_variables(self.settings, self.preprocessing.input_shape)

    def trained_algorithm(self) -> Algorithm:
        """Return the algorithm, applied to each member if the network is an ensemble."""
        algorithm = find_algorithm(self.algorithm)
        is_fixed = tuple(isinstance(member, Forest) for member in members_of(self.featurizer()))
        return for_each_member(algorithm, is_fixed) if is_fixed else algorithm  # type: ignore[arg-type]

    def featurizer(self, dtype: DTypeLike | None = None) -> nn.Module:
        """Return the network that is trained. An ensemble of draws has all of their members."""

        def of_draw(settings: Mapping[str, Any]) -> nn.Module:
            if self.settings.get("frozen"):
                return fill(Perceptron, settings).build(dtype)
            return self.network.build_for(settings, dtype, self.preprocessing, self.target)

        if not self.draws:
            return of_draw(self.settings)
        networks = map(of_draw, self.draws)
        return Ensemble(tuple(member for own in networks for member in members_of(own) or [own]))

    def hparams(self) -> HParams:
        return fill(find_algorithm(self.algorithm).hparams, self.algorithm_settings)

    def task_without_features(self) -> Task:
        """Return the task for checks, with a stand-in for a frozen network's features."""
        stand_in = ArrayPreprocessing(raw_shape=(1,), mean=(0,), std=(1,))
        changes = {"feature_scaling": stand_in} if self.settings["frozen"] else {}
        return self.model_copy(update=changes).task()

    def task(self, dtype: DTypeLike | None = None) -> Task:
        """Return what is fixed in the compiled step of the part that is trained."""
        inputs, featurizer = self.trained_inputs, self.featurizer(dtype)
        has_statistics = "batch_stats" in variable_shapes(featurizer, inputs.input_shape)
        # The size differs between splits, so only an algorithm that may need it pays to compile.
        may_read_size = isinstance(self.algorithm, Code) or find_algorithm(self.algorithm).refresh
        return Task(
            featurizer=featurizer,
            input_shape=inputs.input_shape,
            num_classes=len(self.target.names),
            num_domains=len(self.training_domains),
            domain_size=self.domain_size if may_read_size else 0,
            bounds=inputs.bounds,
            live_batch_norm=has_statistics and self.settings.get("batch_norm") != "frozen",
            numeric=inputs.numeric,
            regression=bool(self.quantities),
            domains_per_step=self.domains_per_step,
            by_channel=self.network.reads == "signals",
            has_tokens=inputs.has_tokens,
        )


def read_run_settings(values: Mapping[str, Any]) -> RunSettings:
    """Return the settings that every run has. LoRA freezes the rest of the featurizer."""
    settings = fill(RunSettings, values)
    if not values.get("lora_rank"):
        return settings
    patterns = filter(None, [settings.freeze, f"featurizer!{LORA}*"])
    return replace(settings, freeze=",".join(patterns))


def by_owner(
    algorithm: Algorithm, values: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the algorithm's values and all the others. The algorithm has first claim to a name."""
    own = {name: values[name] for name in declared(algorithm.hparams) if name in values}
    return own, {name: value for name, value in values.items() if name not in own}


def as_object(value: Any) -> Object:
    """Return a user's algorithm or model with its identity, which ignores an algorithm's name."""
    if isinstance(value, Algorithm):
        name, content = value.name or "own", value._replace(name=None)
    else:
        made_by = value.func if isinstance(value, functools.partial) else value
        name, content = getattr(made_by, "__name__", type(made_by).__name__), value
    try:
        return Object(name, digest(content), value)
    except Exception as error:  # it may hold anything, and its imports are run
        raise UserError(failure(Object(name, ""), error)) from error


def find_algorithm(algorithm: str | Code) -> Algorithm:
    """Return the built-in algorithm of this name, or load and check a user's own."""
    if isinstance(algorithm, str):
        return ALGORITHMS[algorithm]
    loaded = algorithm.load()
    if not isinstance(loaded, Algorithm):
        raise UserError(
            f"{algorithm.name} in {algorithm.title} must be a datjax.algorithms.Algorithm, "
            "such as from_penalty returns."
        )
    if not (isinstance(loaded.hparams, type) and issubclass(loaded.hparams, HParams)):
        raise UserError(
            f"The hparams of {algorithm.name} must be HParams or a subclass of it: the class "
            "itself, not an instance."
        )
    # The name keeps apart, among compiled programs, the versions of a step whose globals changed.
    return loaded._replace(name=algorithm.stored)
