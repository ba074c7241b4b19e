"""The sizes and options of a pretrained network: all that is needed to build it again."""

from typing import ClassVar, Literal

import pydantic

Activation = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "swiglu"]
Pooling = Literal["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Rgb = tuple[float, float, float]


class _Shape(pydantic.BaseModel, frozen=True, extra="forbid"):
    """A hashable record that is exact through JSON. Its `tag` names its defaults in a study."""


class TransformerShape(_Shape, frozen=True):
    """What the transformers of images and of text have in common."""

    width: pydantic.PositiveInt
    depth: pydantic.PositiveInt
    heads: pydantic.PositiveInt
    hidden: pydantic.PositiveInt  # the width inside a block's MLP
    eps: float  # of the layer norms
    activation: Activation = "gelu"
    qkv_bias: bool = True
    layer_scale: bool = False
    norm_first: bool = True  # a block normalises what its branches read, and not their sums


class ViTShape(TransformerShape, frozen=True):
    tag: ClassVar[str] = "vit"

    patch: pydantic.PositiveInt
    side: pydantic.PositiveInt  # of the image that the stored positions are for, in pixels
    early_norm: bool = False  # CLIP's, which takes the place of the patches' bias
    projection: int = 0  # the width of a last linear layer, if there is one


class SentenceLayer(_Shape, frozen=True):
    """A module of sentence-transformers that follows the pooling, under that library's names."""

    kind: Literal["Dense", "LayerNorm", "Normalize", "Truncate"]
    folder: str = pydantic.Field(
        default="", pattern=r"^(\w[\w-]*)?$"
    )  # of its weights, if it has any
    width: int = 0
    bias: bool = True
    activation: Literal["Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU"] = "Identity"


class TextShape(TransformerShape, frozen=True):
    tag: ClassVar[str] = "bert"

    norm_first: bool = False
    vocabulary: pydantic.PositiveInt
    positions: pydantic.PositiveInt
    first_position: int = 0  # RoBERTa counts on from its padding token
    segments: int = 0  # all tokens are in the first
    distances: int = 0  # MPNet's buckets, each with a bias for attention
    pooling: Pooling | tuple[Pooling, ...] = "mean"  # the results of several are joined
    pools_prefix: bool = True
    layers: tuple[SentenceLayer, ...] = ()
    most_tokens: int | None = None  # that it was trained on, if fewer than it has positions for
    beside: int = 0  # a table's inputs, which pass through

    @property
    def longest(self) -> int:
        """The most tokens that it can read."""
        return min(self.most_tokens or self.positions, self.positions - self.first_position)


class ConvNeXtShape(_Shape, frozen=True):
    tag: ClassVar[str] = "convnext"
    patch: ClassVar[int] = 4

    depths: tuple[int, ...]
    widths: tuple[int, ...]
    eps: float = 1e-6  # of the last norm


class Backbone(_Shape, frozen=True):
    """What a pretrained network's own files say of it."""

    source: str  # a repository of the hub, or a folder
    family: str  # decides how its weights are named
    shape: ViTShape | TextShape | ConvNeXtShape
    # How it takes images
    mean: Rgb = (0.485, 0.456, 0.406)
    std: Rgb = (0.229, 0.224, 0.225)
    image_size: int = 224

    def with_table(self, inputs: int) -> "Backbone":
        """Return the text encoder with this many inputs of a table beside its tokens."""
        return self.model_copy(update={"shape": self.shape.model_copy(update={"beside": inputs})})
