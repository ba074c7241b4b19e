"""The featurizers by name, each with its settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol

from flax import linen as nn
from jax.typing import DTypeLike

from datjax.models.dinov2 import DinoV2
from datjax.models.mlp import MLP
from datjax.models.mnist_cnn import MnistCNN
from datjax.models.resnet import ResNet
from datjax.settings import hparam


class Architecture(Protocol):
    """A dataclass of settings."""

    def build(self, dtype: DTypeLike | None) -> nn.Module: ...


@dataclass(frozen=True)
class Perceptron:
    """Linear layers with ReLU. Depth 0 is a linear model."""

    width: int = hparam(128, low=1, high=16384)
    depth: int = hparam(2, high=64)
    dropout: float = hparam(0.0, high=0.99)
    glorot: bool = hparam(False)

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return MLP(self.width, self.depth, dropout=self.dropout, glorot=self.glorot, dtype=dtype)


@dataclass(frozen=True)
class DigitCNN:
    """DomainBed's four convolutions for 28×28 digits."""

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return MnistCNN(dtype)


@dataclass(frozen=True)
class ResNet18:
    """ResNet-18, pretrained on ImageNet."""

    weights: str | None = hparam("timm/resnet18.a1_in1k")
    batch_norm: Literal["live", "frozen"] = hparam("live")
    resnet_dropout: float = hparam(0.0, high=0.99)
    DEPTH: ClassVar[Literal[18, 50]] = 18

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return ResNet(self.DEPTH, self.batch_norm == "frozen", self.resnet_dropout, dtype)


@dataclass(frozen=True)
class ResNet50(ResNet18):
    """ResNet-50, pretrained on ImageNet."""

    weights: str | None = hparam("timm/resnet50.a1_in1k")
    DEPTH: ClassVar[Literal[18, 50]] = 50


@dataclass(frozen=True)
class DinoV2Small:
    """A vision transformer, pretrained without labels."""

    weights: str | None = hparam("facebook/dinov2-small")
    dropout: float = hparam(0.0, high=0.99)

    def build(self, dtype: DTypeLike | None) -> nn.Module:
        return DinoV2(self.dropout, dtype)


MODELS: dict[str, type[Architecture]] = {
    "mlp": Perceptron,
    "mnist-cnn": DigitCNN,
    "resnet18": ResNet18,
    "resnet50": ResNet50,
    "dinov2-small": DinoV2Small,
}
