"""What a model is, apart from its weights. Training builds from this, and saving stores it."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import linen as nn
from jax.typing import DTypeLike

from datjax.algorithms import ALGORITHMS
from datjax.algorithms.base import HParams, Task
from datjax.algorithms.record import Algorithm
from datjax.data.domains import Pixels
from datjax.data.preprocessing import ArrayPreprocessing, Preprocessing
from datjax.data.targets import Classes, Quantities, Target
from datjax.errors import UserError
from datjax.models import MODELS, Perceptron, build_backbone, hub
from datjax.models.families import FAMILIES, read_backbone
from datjax.models.own import is_nnx_network, own_featurizer, own_settings
from datjax.models.shapes import Backbone
from datjax.models.transformer import LORA
from datjax.models.weights import find_weights, load_pretrained
from datjax.plugins import Code, Object, failure
from datjax.plugins.digests import digest
from datjax.settings import declared, fill
from datjax.training.settings import DataSettings, FrozenSettings, RunSettings

Network = str | Code | Backbone
# The settings of runs, data and pretrained models, from which a user's own fields are kept apart
RESERVED = {*declared(RunSettings), *declared(DataSettings), "weights", "lora_rank", "batch_norm"}
OF_HEAD = {*declared(FrozenSettings), *declared(Perceptron)}
APART = "model_"


class ModelSpec(pydantic.BaseModel, frozen=True, extra="forbid"):
    algorithm: str | Code
    model: Network
    settings: dict[str, Any]  # of the run, the model and the data
    algorithm_settings: dict[str, Any]
    preprocessing: Preprocessing
    feature_scaling: ArrayPreprocessing | None = None  # between a frozen model and the MLP on it
    classes: tuple[str, ...]
    training_domains: tuple[str, ...]
    domain_size: int
    class_shares: tuple[float, ...] | None = None  # of the training batches; format 1 has none
    quantities: Quantities | None = None  # of a regression, which has no classes
    temperature: pydantic.PositiveFloat = 1.0  # divides a saved model's logits

    @property
    def target(self) -> Target:
        return self.quantities or Classes(names=self.classes)

    @property
    def domains_per_step(self) -> int | None:
        """None where a step has them all."""
        asked = self.settings.get("domains_per_step")
        return asked if asked and asked < len(self.training_domains) else None

    @property
    def adapts_features(self) -> bool:
        """Whether an adaptation acts on the last features, and not on the inputs."""
        return (self.feature_scaling or self.preprocessing).kind in ("images", "text")

    def require_classes(self, what: str) -> None:
        if self.quantities:
            raise UserError(f"{what} needs a model of classes, and this one is a regression.")

    def run_settings(self, values: Mapping[str, Any] | None = None) -> RunSettings:
        """Of this run, or of another draw's `values`. LoRA freezes the rest of the featurizer."""
        values = self.settings if values is None else values
        found = fill(RunSettings, values)
        if not values.get("lora_rank"):
            return found
        return replace(found, freeze=",".join(filter(None, [found.freeze, f"featurizer!{LORA}*"])))

    def hparams(self) -> HParams:
        return fill(find_algorithm(self.algorithm).hparams, self.algorithm_settings)

    def task(self, dtype: DTypeLike | None = None) -> Task:
        """Of the part that is trained."""
        inputs = self.feature_scaling or self.preprocessing
        if self.feature_scaling:
            featurizer = fill(Perceptron, self.settings).build(dtype)
        else:
            featurizer = find_featurizer(self.model, self.settings, dtype)
        has_statistics = "batch_stats" in variable_shapes(featurizer, inputs.input_shape)
        return Task(
            featurizer=featurizer,
            input_shape=inputs.input_shape,
            num_classes=len(self.target.names),
            num_domains=len(self.training_domains),
            domain_size=self.domain_size,
            bounds=inputs.bounds,
            live_batch_norm=has_statistics and self.settings.get("batch_norm") != "frozen",
            numeric=inputs.numeric,
            regression=bool(self.quantities),
            domains_per_step=self.domains_per_step,
            by_channel=self.model == "conv1d",
            has_tokens=inputs.kind == "text",
        )


def by_owner(algorithm: Algorithm, values: Mapping[str, Any]) -> dict[str, Any]:
    """A run's values as the two fields of `ModelSpec`. The algorithm has first claim to a name."""
    own = {name: values[name] for name in declared(algorithm.hparams) if name in values}
    rest = {name: value for name, value in values.items() if name not in own}
    return {"settings": rest, "algorithm_settings": own}


def as_object(value: Any) -> Object:
    """A user's algorithm or model with its identity, in which an algorithm's name has no part."""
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
    if isinstance(algorithm, str):
        return ALGORITHMS[algorithm]
    found = algorithm.load()
    if not isinstance(found, Algorithm):
        raise UserError(
            f"{algorithm.name} in {algorithm.title} must be a datjax.algorithms.Algorithm, "
            "such as from_penalty returns."
        )
    if not (isinstance(found.hparams, type) and issubclass(found.hparams, HParams)):
        raise UserError(
            f"The hparams of {algorithm.name} must be HParams or a subclass of it: the class "
            "itself, not an instance."
        )
    # The name keeps apart, among compiled programs, the versions of a step whose globals changed.
    return found._replace(name=algorithm.stored)


def find_featurizer(
    model: Network, settings: Mapping[str, Any], dtype: DTypeLike | None = None
) -> nn.Module:
    if isinstance(model, str):
        return fill(MODELS[model], settings).build(dtype)
    if isinstance(model, Backbone):
        return build_backbone(model, settings, dtype)
    fields, taken = own_settings(model.load()), taken_names(settings.get("frozen", False))
    values = {name: settings[name] for name in fields if name in settings and name not in taken}
    values |= {name: settings[APART + name] for name in fields if APART + name in settings}
    return own_featurizer(model, dtype, values)


def taken_names(frozen: bool) -> set[str]:
    """A field of a user's network with one of these names is the setting `model_NAME`."""
    return RESERVED | OF_HEAD if frozen else RESERVED


def find_network(name: str, plugins: Mapping[str, Code]) -> Network:
    """From a study's name for it."""
    return read_backbone(name) if name.startswith(hub.PREFIX) else plugins.get(name, name)


def find_pixels(model: Network) -> Pixels | None:
    """The statistics of RGB images that a network brings, if it does."""
    if isinstance(model, str):
        return None
    if isinstance(model, Backbone):
        return Pixels(model.mean, model.std)
    given = [getattr(model.load(), name, None) for name in ("pixel_mean", "pixel_std")]
    if all(one is None for one in given):
        return None
    try:
        mean, std = (tuple(np.broadcast_to(np.array(one, float), 3).tolist()) for one in given)
        if np.isfinite(mean).all() and min(std) > 0:
            return Pixels(mean, std)
    except (TypeError, ValueError):
        pass
    raise UserError(f"pixel_mean and pixel_std of {model.name} must each be one or three numbers.")


@functools.lru_cache(maxsize=64)
def variable_shapes(featurizer: nn.Module, input_shape: tuple[int, ...]) -> dict[str, Any]:
    """Also checks, without computing anything, that the featurizer takes such inputs."""
    name = (featurizer.name or type(featurizer).__name__).rpartition(":")[2]
    try:
        features, variables = jax.eval_shape(
            lambda: featurizer.init_with_output(
                jax.random.key(0), jnp.zeros((2, *input_shape)), train=False
            )
        )
    except Exception as error:  # a user's own module can fail in any way
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"The model {name} cannot take inputs of shape {input_shape}: {cause}"
        ) from error
    if len(getattr(features, "shape", ())) != 2:
        raise UserError(f"The model {name} must return one array, as [example, feature].")
    return {"params": {}, **variables}


def pretrained(spec: ModelSpec) -> dict[str, Any] | None:
    """The variables of the model, if it starts from any."""
    given = find_featurizer(spec.model, spec.settings), spec.preprocessing.input_shape
    if (weights := spec.settings.get("weights")) is not None:
        family = "dinov2" if spec.model == "dinov2-small" else getattr(spec.model, "family", None)
        return _loaded(*given, weights, family)
    if not spec.settings.get("frozen"):
        return None
    # An NNX module may come with its weights, and a fixed transform needs none.
    is_nnx = isinstance(spec.model, Code) and is_nnx_network(spec.model.load())
    if variable_shapes(*given).get("params") and not is_nnx:
        raise UserError("--frozen needs pretrained weights. Give them with --weights FILE.")
    return _initial(*given)


@functools.lru_cache(maxsize=1)
def _loaded(
    featurizer: nn.Module, input_shape: tuple[int, ...], weights: str, family: str | None
) -> dict[str, Any]:
    renamed = FAMILIES[family].renamed if family else {}
    return load_pretrained(variable_shapes(featurizer, input_shape), find_weights(weights), renamed)


@functools.lru_cache(maxsize=1)
def _initial(featurizer: nn.Module, input_shape: tuple[int, ...]) -> dict[str, Any]:
    start = jax.jit(functools.partial(featurizer.init, train=False))
    return {"params": {}, **jax.device_get(start(jax.random.key(0), jnp.zeros((1, *input_shape))))}
