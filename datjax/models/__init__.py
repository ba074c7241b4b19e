"""The featurizers by name, each with its settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike

from datjax.data.domains import DomainData
from datjax.data.kinds.base import InputKind, Preprocessing
from datjax.data.options import DataOptions
from datjax.data.targets import Target
from datjax.models.bert import TextEncoder
from datjax.models.conv1d import Conv1D
from datjax.models.convnext import ConvNeXt
from datjax.models.ensemble import Ensemble
from datjax.models.forest import Forest
from datjax.models.image_inputs import ImageInputs, centre_of
from datjax.models.mlp import MLP
from datjax.models.mnist_cnn import MnistCNN
from datjax.models.resnet import ResNet
from datjax.models.shapes import Backbone, ConvNeXtShape, TextShape, ViTShape
from datjax.models.table import MOST_FOR_TREES, SENSOR_NOISE, TableNetwork
from datjax.models.vit import DINOV2_SMALL, ViT
from datjax.support.settings import Setting, declared, fill, hparam

__all__ = ["Ensemble"]

Reads = Literal["anything", "images", "signals", "text"]


class Architecture:
    """A built-in network. A subclass is a dataclass of its settings, with a summary as its doc."""

    READS: ClassVar[Reads] = "anything"
    FAMILY: ClassVar[str | None] = None  # that names its pretrained weights, if it is not timm's
    INPUTS: ClassVar[ImageInputs | None] = None  # as the files of its default weights give them
    PATCH: ClassVar[int] = 1  # an image's side must be a multiple of this
    TAG: ClassVar[str | None] = None  # by which an `on` table reaches it, if not by its name

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        """Return the featurizer. An `Ensemble` has each of its members trained on its own."""
        raise NotImplementedError

    def build_for(self, dtype: DTypeLike | None, form: Preprocessing, target: Target) -> nn.Module:
        """Return the featurizer, where its inputs and its target change what `build` gives."""
        return self.build(dtype)

    @classmethod
    def fit_preprocessing(
        cls, kind: InputKind, data: DomainData, rows: np.ndarray, options: DataOptions
    ) -> Preprocessing:
        """Return the preprocessing for these training rows, which by default is the kind's own."""
        return kind.fit(data, rows, options)


@dataclass(frozen=True)
class Perceptron(Architecture):
    """Linear layers with ReLU. Depth 0 is a linear model."""

    width: int = hparam(128, low=1, high=16384)
    depth: int = hparam(2, high=64)
    dropout: float = hparam(0.0, high=0.99)
    glorot: bool = hparam(False)

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return MLP(self.width, self.depth, dropout=self.dropout, glorot=self.glorot, dtype=dtype)


@dataclass(frozen=True)
class TableModel(Architecture):
    """For tables and arrays: a network averaged with boosted trees, or with an unlike network."""

    width: int = hparam(128, low=1, high=16384)
    depth: int = hparam(2, low=1, high=64)
    dropout: float = hparam(0.1, high=0.99)
    trees: int = hparam(0, high=5000)  # the most for one output
    TAG: ClassVar[str] = "table-model"  # `table` is the kind of input

    def build(self, dtype: DTypeLike | None) -> TableNetwork:
        return TableNetwork(self.width, self.depth, self.dropout, dtype=dtype)

    def build_for(self, dtype: DTypeLike | None, form: Preprocessing, target: Target) -> nn.Module:
        inputs, outputs = math.prod(form.input_shape), len(target.names)
        is_regression = target.task == "regression"
        network = self.build(dtype).clone(numeric=form.numeric, linear_tails=is_regression)
        in_a_round = 1 if outputs == 2 and not is_regression else outputs
        is_narrow = form.input_shape == (inputs,) and inputs * in_a_round <= MOST_FOR_TREES
        other: nn.Module = network.clone(noise=0.0 if is_regression else SENSOR_NOISE)
        if self.trees and is_narrow:
            other = Forest(max(self.trees * min(in_a_round, 3), in_a_round), outputs)
        return Ensemble((network, other))

    @classmethod
    def fit_preprocessing(
        cls, kind: InputKind, data: DomainData, rows: np.ndarray, options: DataOptions
    ) -> Preprocessing:
        return kind.fit(data, rows, options).with_spare_inputs()


@dataclass(frozen=True)
class DigitCNN(Architecture):
    """DomainBed's four convolutions for 28×28 digits."""

    READS: ClassVar[Reads] = "images"

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return MnistCNN(dtype)


@dataclass(frozen=True)
class Convolutions(Architecture):
    """Convolutions along the time of signals and sounds."""

    READS: ClassVar[Reads] = "signals"

    width: int = hparam(64, low=1, high=4096)
    depth: int = hparam(4, low=1, high=16)
    dropout: float = hparam(0.0, high=0.99)

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return Conv1D(self.width, self.depth, self.dropout, dtype)


@dataclass(frozen=True)
class ResNet18(Architecture):
    """ResNet-18, pretrained on ImageNet."""

    weights: str | None = hparam("timm/resnet18.a1_in1k")
    batch_norm: Literal["live", "frozen"] = hparam("live")
    resnet_dropout: float = hparam(0.0, high=0.99)
    DEPTH: ClassVar[Literal[18, 50]] = 18
    READS: ClassVar[Reads] = "images"
    INPUTS: ClassVar[ImageInputs] = ImageInputs(224, centre_of(224, 235))

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return ResNet(self.DEPTH, self.batch_norm == "frozen", self.resnet_dropout, dtype)


@dataclass(frozen=True)
class ResNet50(ResNet18):
    """ResNet-50, pretrained on ImageNet."""

    weights: str | None = hparam("timm/resnet50.a1_in1k")
    DEPTH: ClassVar[Literal[18, 50]] = 50


@dataclass(frozen=True)
class Pretrained:
    """The settings of a network that its own files describe, whose weights are the default."""

    weights: str | None = hparam(None)
    dropout: float = hparam(0.0, high=0.99)


@dataclass(frozen=True)
class Transformer(Pretrained):
    """The settings of a pretrained transformer."""

    lora_rank: int = hparam(0, high=1024)  # above 0, only LoRA's matrices and the classifier learn


@dataclass(frozen=True)
class DinoV2Small(Transformer, Architecture):
    """A vision transformer, pretrained without labels."""

    weights: str | None = hparam("facebook/dinov2-small")
    READS: ClassVar[Reads] = "images"
    FAMILY: ClassVar[str] = "dinov2"
    INPUTS: ClassVar[ImageInputs] = ImageInputs(224, centre_of(224, 256))
    PATCH: ClassVar[int] = DINOV2_SMALL.patch

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return ViT(DINOV2_SMALL, self.dropout, self.lora_rank, dtype)


MODELS: dict[str, type[Architecture]] = {
    "mlp": Perceptron,
    "table": TableModel,
    "mnist-cnn": DigitCNN,
    "conv1d": Convolutions,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "dinov2-small": DinoV2Small,
}


def backbone_settings(backbone: Backbone) -> dict[str, Setting]:
    """Return the settings of a network from the hub or a folder."""
    settings = declared(Pretrained if isinstance(backbone.shape, ConvNeXtShape) else Transformer)
    return settings | {"weights": replace(settings["weights"], default=backbone.source)}


def build_backbone(
    backbone: Backbone, values: Mapping[str, Any], dtype: DTypeLike | None
) -> nn.Module:
    """Return the featurizer of a network from the hub or a folder."""
    settings = fill(Transformer, values)
    match backbone.shape:
        case ViTShape():
            return ViT(backbone.shape, settings.dropout, settings.lora_rank, dtype)
        case TextShape():
            is_trained = not values.get("frozen", True)
            return TextEncoder(
                backbone.shape, settings.dropout, settings.lora_rank, dtype, is_trained
            )
    return ConvNeXt(backbone.shape, settings.dropout, dtype)
