"""From a model's name and settings to its network, its shapes and its first weights."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike

from datjax.data.domains import Pixels
from datjax.errors import UserError, first_line
from datjax.models import MODELS, Perceptron, build_backbone, hub
from datjax.models.families import FAMILIES, read_backbone
from datjax.models.own import is_nnx_network, own_featurizer, own_settings
from datjax.models.shapes import Backbone
from datjax.models.weights import find_weights, load_pretrained
from datjax.plugins import Code
from datjax.settings import declared, fill
from datjax.training.settings import DataSettings, FrozenSettings, RunSettings

Network = str | Code | Backbone
# The settings of runs, data and pretrained models, from which a user's own fields are kept apart
RESERVED = {*declared(RunSettings), *declared(DataSettings), "weights", "lora_rank", "batch_norm"}
OF_HEAD = {*declared(FrozenSettings), *declared(Perceptron)}
APART = "model_"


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
        raise UserError(
            f"The model {name} cannot take inputs of shape {input_shape}: {first_line(error)}"
        ) from error
    if len(getattr(features, "shape", ())) != 2:
        raise UserError(f"The model {name} must return one array, as [example, feature].")
    return {"params": {}, **variables}


def starting_variables(
    model: Network, settings: Mapping[str, Any], input_shape: tuple[int, ...]
) -> dict[str, Any] | None:
    """Those of the network, if it starts from any."""
    given = find_featurizer(model, settings), input_shape
    if (weights := settings.get("weights")) is not None:
        family = "dinov2" if model == "dinov2-small" else getattr(model, "family", None)
        status = (path := find_weights(weights)).stat()
        return _loaded(*given, path, family, (status.st_size, status.st_ctime_ns))
    if not settings.get("frozen"):
        return None
    # An NNX module may come with its weights, and a fixed transform needs none.
    is_nnx = isinstance(model, Code) and is_nnx_network(model.load())
    if variable_shapes(*given).get("params") and not is_nnx:
        raise UserError("--frozen needs pretrained weights. Give them with --weights FILE.")
    return _initial(*given)


@functools.lru_cache(maxsize=1)
def _loaded(
    featurizer: nn.Module,
    input_shape: tuple[int, ...],
    path: Path,
    family: str | None,
    version: object,
) -> dict[str, Any]:
    """`version` changes with the file, which a notebook may write again."""
    renamed = FAMILIES[family].renamed if family else {}
    return load_pretrained(variable_shapes(featurizer, input_shape), path, renamed)


@functools.lru_cache(maxsize=1)
def _initial(featurizer: nn.Module, input_shape: tuple[int, ...]) -> dict[str, Any]:
    start = jax.jit(functools.partial(featurizer.init, train=False))
    return {"params": {}, **jax.device_get(start(jax.random.key(0), jnp.zeros((1, *input_shape))))}
