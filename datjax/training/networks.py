"""A `Network`: all that a study asks of a model, whether built in, from the hub or a user's own."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike

from datjax.data.arrays import is_rgb
from datjax.data.domains import IMAGENET, DomainData, Pixels
from datjax.data.kinds.base import InputKind, Preprocessing
from datjax.data.kinds.text import TextPreprocessing
from datjax.data.kinds.text.columns import TextData, needed_length, tokenised
from datjax.data.kinds.text.tokens import bare_tokenizer
from datjax.data.options import DataOptions
from datjax.data.targets import Target
from datjax.errors import UserError, first_line
from datjax.models import (
    MODELS,
    Perceptron,
    Pretrained,
    Reads,
    backbone_settings,
    build_backbone,
    hub,
)
from datjax.models.ensemble import members_of
from datjax.models.families import FAMILIES, WAY_ROUND, inputs_of_weights, read_backbone
from datjax.models.image_inputs import ImageInputs
from datjax.models.own import is_built, is_nnx_network, own_featurizer, own_settings
from datjax.models.shapes import Backbone, TextShape
from datjax.models.text_inputs import configured_tokenizer, read_prefix
from datjax.models.weights import find_parts, find_weights, load_pretrained
from datjax.support.former_rules import Former, FormerRules
from datjax.support.plugins import Code
from datjax.support.settings import Setting, declared, fill
from datjax.training.settings import DataSettings, FrozenSettings, RunSettings

StoredNetwork = str | Code | Backbone  # as a model's file holds it
Values = Mapping[str, Any]

# A field of a user's network with one of these names is the setting `model_NAME`.
RESERVED = {*declared(RunSettings), *declared(DataSettings), "weights", "lora_rank", "batch_norm"}
OF_HEAD = declared(FrozenSettings) | declared(Perceptron)  # which are reserved too if it is frozen
APART = "model_"
USUAL_TOKENS = 512  # the most by default, since attention's memory grows with their square


class Network(abc.ABC):
    """A model before it has settings or weights. Equal ones are the same network."""

    code: Code | None = None  # if it is a user's own

    @property
    @abc.abstractmethod
    def tag(self) -> str:
        """The name by which an `on` table reaches it."""

    @property
    def reads(self) -> Reads:
        return "anything"

    @property
    def family(self) -> str | None:
        """The family that names its pretrained weights."""
        return None

    @property
    def image_size(self) -> int | None:
        """The size that it was trained at, if its files say."""
        return None

    @property
    def patch(self) -> int:
        """The number of which an image's sides must be multiples, or it would drop their ends."""
        return 1

    def text_defaults(self) -> dict[str, Any]:
        """Return the settings that prepare texts as its files say."""
        return {}

    def image_inputs(self, weights: str) -> ImageInputs | None:
        """Return how it takes images when it starts from `weights`, if that is known."""
        return None

    @abc.abstractmethod
    def declared(self) -> dict[str, Setting]:
        """Return the settings that it has when it is trained."""

    def fields(self, frozen: bool, others: Set[str]) -> dict[str, Setting]:
        """Return the settings that a user's code declares, kept apart from the names `others`."""
        return {}

    @abc.abstractmethod
    def build(self, values: Values, dtype: DTypeLike | None = None) -> nn.Module:
        """Return its featurizer, from a run's values."""

    def build_for(
        self, values: Values, dtype: DTypeLike | None, form: Preprocessing, target: Target
    ) -> nn.Module:
        """Return the featurizer that is trained on these inputs and this target."""
        return self.build(values, dtype)

    @abc.abstractmethod
    def stored(self, form: Preprocessing) -> StoredNetwork:
        """Return what a model with this preprocessing stores of it."""

    def settings(self, frozen: bool, others: Set[str]) -> dict[str, Setting]:
        """Return its settings in a run. Those of a frozen one are mostly its head's."""
        own = self.declared()
        if frozen and "weights" not in own:
            pretrained = [name for name, kind in MODELS.items() if "weights" in declared(kind)]
            raise UserError(
                f"--frozen needs a pretrained model: {', '.join(pretrained)}, hf:NAME or your own."
            )
        own = {"weights": own["weights"], **OF_HEAD} if frozen else own
        every = own | self.fields(frozen, others)
        return {name: dataclasses.replace(setting, static=True) for name, setting in every.items()}

    def check_reads(self, kind: InputKind, name: str) -> None:
        """Refuse a kind of input that it cannot take. `name` is what the user calls it."""
        if self.reads == "text" and kind.needs_network != "text":
            raise UserError(f"The model {name} reads text, so it needs --text COLUMN.")
        if kind.needs_network == "text" and self.reads != "text":
            raise UserError(
                f"--text needs a text encoder, as hf:OWNER/NAME or a folder, and {name} is none."
            )
        if kind.needs_network == "rows" and self.reads != "anything":
            raise UserError(
                f"The model {name} needs {self.reads}. For a {kind.name}, "
                "use table, mlp or your own."
            )

    # Its own part in preprocessing

    def raw_data(self, data: DomainData, options: DataOptions, frozen: bool) -> DomainData:
        """Return the data with whatever only it can add to their raw rows, such as tokens."""
        return data

    def pixels(self) -> Pixels | None:
        """Return the statistics of RGB images that it brings, if it does."""
        return None

    def fit_preprocessing(
        self, kind: InputKind, data: DomainData, rows: np.ndarray, options: DataOptions
    ) -> Preprocessing:
        """Return the preprocessing for these training rows."""
        pixels = self.pixels() if is_rgb(data.x) else None
        return kind.fit(dataclasses.replace(data, pixels=pixels) if pixels else data, rows, options)

    def for_rows(
        self, featurizer: nn.Module, form: Preprocessing, raw: np.ndarray, training_rows: np.ndarray
    ) -> nn.Module:
        """Return a featurizer that gives the same results on these rows, and may be quicker."""
        return featurizer

    # Its first weights

    @property
    def brings_weights(self) -> bool:
        """Whether the module itself may hold trained weights."""
        return False

    @property
    def folders_of_layers(self) -> list[str]:
        """The folders, beside its weights, in which further layers have theirs."""
        return []

    def starting_variables(
        self, values: Values, input_shape: tuple[int, ...]
    ) -> dict[str, Any] | None:
        """Return the variables that it starts from, or None if training draws them."""
        weights = values.get("weights")
        if weights is None and not values.get("frozen"):
            return None
        featurizer = self.build(values)
        if weights is not None:
            if members_of(featurizer) and not values.get("frozen"):
                raise UserError("The members of an ensemble start afresh. Leave out --weights.")
            path, parts = find_weights(weights), find_parts(weights, self.folders_of_layers)
            version = tuple((s.st_size, s.st_ctime_ns) for s in map(Path.stat, (path, *parts)))
            return _loaded(featurizer, input_shape, path, self.family, parts, version)
        # A fixed transform has no parameters, and so needs no weights.
        if variable_shapes(featurizer, input_shape).get("params") and not self.brings_weights:
            raise UserError("--frozen needs pretrained weights. Give them with --weights FILE.")
        return _initial(featurizer, input_shape)

    def doubt_about_freezing(self, values: Values) -> str | None:
        """Return a warning if freezing it may keep random weights."""
        return None


@dataclasses.dataclass(frozen=True)
class BuiltIn(Network):
    """One of `MODELS`."""

    name: str

    @property
    def tag(self) -> str:
        return MODELS[self.name].TAG or self.name

    @property
    def reads(self) -> Reads:
        return MODELS[self.name].READS

    @property
    def family(self) -> str | None:
        return MODELS[self.name].FAMILY

    @property
    def patch(self) -> int:
        return MODELS[self.name].PATCH

    def image_inputs(self, weights: str) -> ImageInputs | None:
        usual = MODELS[self.name].INPUTS
        if not usual:
            return None
        is_default = weights.partition("@")[0] == self.declared()["weights"].default
        return usual if is_default else _checked_inputs(weights, IMAGENET) or usual

    def declared(self) -> dict[str, Setting]:
        return declared(MODELS[self.name])

    def build(self, values: Values, dtype: DTypeLike | None = None) -> nn.Module:
        return fill(MODELS[self.name], values).build(dtype)

    def build_for(
        self, values: Values, dtype: DTypeLike | None, form: Preprocessing, target: Target
    ) -> nn.Module:
        return fill(MODELS[self.name], values).build_for(dtype, form, target)

    def stored(self, form: Preprocessing) -> str:
        return self.name

    def fit_preprocessing(
        self, kind: InputKind, data: DomainData, rows: np.ndarray, options: DataOptions
    ) -> Preprocessing:
        return MODELS[self.name].fit_preprocessing(kind, data, rows, options)


@dataclasses.dataclass(frozen=True)
class FromFiles(Network):
    """A pretrained network that its own files describe, on the hub or in a folder."""

    backbone: Backbone

    @property
    def tag(self) -> str:
        return self.backbone.shape.tag

    @property
    def reads(self) -> Reads:
        return "images"

    @property
    def family(self) -> str:
        return self.backbone.family

    @property
    def image_size(self) -> int:
        return self.backbone.image_size

    @property
    def patch(self) -> int:
        return getattr(self.backbone.shape, "patch", 1)

    def image_inputs(self, weights: str) -> ImageInputs | None:
        return _checked_inputs(weights, self.pixels()) or inputs_of_weights(self.backbone.source)

    def declared(self) -> dict[str, Setting]:
        return backbone_settings(self.backbone)

    def build(self, values: Values, dtype: DTypeLike | None = None) -> nn.Module:
        return build_backbone(self.backbone, values, dtype)

    def stored(self, form: Preprocessing) -> Backbone:
        return self.backbone

    def pixels(self) -> Pixels:
        return Pixels(self.backbone.mean, self.backbone.std)


class TextEncoderFromFiles(FromFiles):
    """A pretrained encoder of text, which brings its tokenizer."""

    @property
    def reads(self) -> Reads:
        return "text"

    @property
    def shape(self) -> TextShape:
        assert isinstance(self.backbone.shape, TextShape)
        return self.backbone.shape

    @property
    def folders_of_layers(self) -> list[str]:
        return [layer.folder for layer in self.shape.layers if layer.folder]

    def text_defaults(self) -> dict[str, Any]:
        prefix = read_prefix(self.backbone.source)
        return {"max_tokens": min(self.shape.longest, USUAL_TOKENS), "prefix": prefix or "none"}

    def image_inputs(self, weights: str) -> None:
        return None

    def stored(self, form: Preprocessing) -> Backbone:
        assert isinstance(form, TextPreprocessing)
        return self.backbone.with_table(form.beside)

    def raw_data(self, data: DomainData, options: DataOptions, frozen: bool) -> DomainData:
        assert isinstance(data, TextData)
        shape, source = self.shape, self.backbone.source
        if options.prefix and not shape.pools_prefix:
            raise UserError(
                f"{source} leaves its prompt out of the pooling, which datjax cannot do. Set "
                f"prefix=none to use it without one. Or: {WAY_ROUND}"
            )
        tokenizer = hub.read_json(source, "tokenizer.json")
        if options.follows_pretrained:
            tokenizer = configured_tokenizer(source, tokenizer)
        length = min(options.max_tokens, shape.longest)
        tight = options.learns_from_all and not frozen
        data = tokenised(data, bare_tokenizer(tokenizer), shape.width, length, options, tight)
        if data.x[:, len(data.columns or ()) :].max() >= shape.vocabulary:
            raise UserError(f"The tokenizer.json of {source} has more tokens than its network.")
        return data

    def for_rows(
        self, featurizer: nn.Module, form: Preprocessing, raw: np.ndarray, training_rows: np.ndarray
    ) -> nn.Module:
        ids = form.backbone_rows(raw)
        return featurizer.clone(
            training_tokens=needed_length(ids[training_rows]), evaluated_tokens=needed_length(ids)
        )


@dataclasses.dataclass(frozen=True)
class Own(Network):
    """A user's Linen or NNX module."""

    code: Code = dataclasses.field()

    @property
    def tag(self) -> str:
        return self.code.stored

    def declared(self) -> dict[str, Setting]:
        return {"weights": declared(Pretrained)["weights"]}

    def fields(self, frozen: bool, others: Set[str]) -> dict[str, Setting]:
        taken, fields = {*_reserved(frozen), *others}, {}
        for name, setting in own_settings(self.code.load()).items():
            spelt = APART + name if name in taken else name
            fields[spelt] = dataclasses.replace(setting, name=spelt)
        return fields

    def build(self, values: Values, dtype: DTypeLike | None = None) -> nn.Module:
        fields, taken = own_settings(self.code.load()), _reserved(values.get("frozen", False))
        own = {name: values[name] for name in fields if name in values and name not in taken}
        own |= {name: values[APART + name] for name in fields if APART + name in values}
        return own_featurizer(self.code, dtype, own)

    def stored(self, form: Preprocessing) -> Code:
        return self.code

    def pixels(self) -> Pixels | None:
        statistics = [getattr(self.code.load(), name, None) for name in ("pixel_mean", "pixel_std")]
        if all(values is None for values in statistics):
            return None
        with contextlib.suppress(TypeError, ValueError):
            mean, std = (
                np.broadcast_to(np.array(values, float), 3).tolist() for values in statistics
            )
            if np.isfinite(mean).all() and min(std) > 0:
                return Pixels(tuple(mean), tuple(std))
        raise UserError(
            f"pixel_mean and pixel_std of {self.code.name} must each be one or three numbers."
        )

    @property
    def brings_weights(self) -> bool:
        return is_nnx_network(self.code.load())

    def doubt_about_freezing(self, values: Values) -> str | None:
        if values["weights"] or is_built(self.code.load()):
            return None
        return (
            f"Without --weights, {self.code.name} is frozen with random weights, unless it loads "
            "some."
        )


def as_network(stored: StoredNetwork) -> Network:
    """Return the network that a model's file describes. Nothing else asks which sort it is."""
    if isinstance(stored, str):
        return BuiltIn(stored)
    if isinstance(stored, Backbone):
        is_text = isinstance(stored.shape, TextShape)
        return TextEncoderFromFiles(stored) if is_text else FromFiles(stored)
    return Own(stored)


def find_network(name: str, plugins: Mapping[str, Code], former_rules: FormerRules) -> Network:
    """Return the network that a study calls `name`, on data that follow these rules."""
    if name.startswith(hub.PREFIX):
        return as_network(read_backbone(name, Former.PLAIN_PRETRAINED in former_rules))
    return as_network(plugins.get(name, name))


def _checked_inputs(weights: str, pixels: Pixels) -> ImageInputs | None:
    """Return what the files beside `weights` say of images, unless they want other `pixels`."""
    inputs = inputs_of_weights(weights)
    if inputs and not np.allclose(
        [*inputs.pixels.mean, *inputs.pixels.std], [*pixels.mean, *pixels.std], atol=1e-3
    ):
        raise UserError(
            f"The weights {weights} take pixels with the mean {inputs.pixels.mean} and the "
            f"deviation {inputs.pixels.std}, and this model has others. Name them as the model "
            "itself, with --model hf:OWNER/NAME or --model FOLDER."
        )
    return inputs


def _reserved(frozen: bool) -> set[str]:
    """Return the names that a field of a user's network cannot have as a setting."""
    return RESERVED | OF_HEAD.keys() if frozen else RESERVED


@functools.lru_cache(maxsize=64)
def variable_shapes(featurizer: nn.Module, input_shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the shapes of its variables, or refuse inputs that the featurizer cannot take."""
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


@functools.lru_cache(maxsize=1)
def _loaded(
    featurizer: nn.Module,
    input_shape: tuple[int, ...],
    path: Path,
    family: str | None,
    parts: tuple[Path, ...],
    version: object,
) -> dict[str, Any]:
    """Read pretrained weights. `version` changes with the file, which a notebook may rewrite."""
    renamed = FAMILIES[family].renamed if family else {}
    return load_pretrained(variable_shapes(featurizer, input_shape), path, renamed, parts)


@functools.lru_cache(maxsize=1)
def _initial(featurizer: nn.Module, input_shape: tuple[int, ...]) -> dict[str, Any]:
    """Return the variables with which the featurizer initialises itself."""
    start = jax.jit(functools.partial(featurizer.init, train=False))
    return {"params": {}, **jax.device_get(start(jax.random.key(0), jnp.zeros((1, *input_shape))))}
