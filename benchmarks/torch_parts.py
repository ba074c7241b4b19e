"""The baselines' networks and data sets, from PyTorch and Pillow alone."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import workloads
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset
from workloads import Size

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
JITTER = 0.3


def conv_norm(ins: int, outs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(ins, outs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outs))


class Block(nn.Module):
    def __init__(self, ins: int, outs: int) -> None:
        super().__init__()
        stride = outs // ins
        self.first, self.second = conv_norm(ins, outs, 3, stride), conv_norm(outs, outs, 3)
        self.shortcut = conv_norm(ins, outs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def network(model: str) -> nn.Module:
    """In evaluation mode, which here only freezes batch norm."""
    layers: list[nn.Module] = []
    if model == "mnist-cnn":
        for ins, width, stride in (2, 64, 1), (64, 128, 2), (128, 128, 1), (128, 128, 1):
            layers += nn.Conv2d(ins, width, 3, stride, 1), nn.ReLU(True), nn.GroupNorm(8, width)
    else:
        layers += conv_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
        for ins, width in (64, 64), (64, 128), (128, 256), (256, 512):
            layers += Block(ins, width), Block(width, width)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, workloads.CLASSES[model])
    return nn.Sequential(*layers, *head).eval()


class Photos(Dataset):
    """Decodes a file each time that it is asked for."""

    def __init__(self, files: Sequence[Path], side: int, augmented: bool) -> None:
        self.files, self.side, self.augmented = files, side, augmented

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.files[index]
        image = Image.open(path).convert("RGB")
        box = crop_box(*image.size) if self.augmented else None
        image = image.resize((self.side, self.side), Image.Resampling.BILINEAR, box)
        pixels = torch.from_numpy(np.array(vary(image) if self.augmented else image))
        return (pixels.permute(2, 0, 1).contiguous() / 255 - MEAN) / STD, int(path.parent.name[-1])


def crop_box(width: int, height: int) -> tuple[float, float, float, float]:
    area, ratio = random.uniform(0.7, 1), (4 / 3) ** random.uniform(-1, 1)
    wide, high = min(1, math.sqrt(area * ratio)), min(1, math.sqrt(area / ratio))
    left, top = random.uniform(0, 1 - wide), random.uniform(0, 1 - high)
    return left * width, top * height, min(1, left + wide) * width, min(1, top + high) * height


def vary(image: Image.Image) -> Image.Image:
    """A flip, four changes of colour in random order, and now and then grey."""
    image = ImageOps.mirror(image) if random.random() < 0.5 else image
    changes = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color, None]
    for change in random.sample(changes, len(changes)):
        amount = random.uniform(-JITTER, JITTER)
        image = change(image).enhance(1 + amount) if change else turn_hue(image, amount)
    return image.convert("L").convert("RGB") if random.random() < 0.1 else image


def turn_hue(image: Image.Image, turns: float) -> Image.Image:
    hue, *rest = image.convert("HSV").split()
    turned = Image.fromarray(np.asarray(hue) + np.uint8(round(255 * turns) % 256))
    return Image.merge("HSV", (turned, *rest)).convert("RGB")


def domains(folder: Path, size: Size, model: str) -> list[Dataset]:
    """The first is the test domain."""
    if model == "resnet18":
        side, folders = size[model]["image_size"], sorted((folder / "photos").iterdir())
        return [Photos(sorted(f.rglob("*.jpg")), side, f != folders[0]) for f in folders]
    x, y, domain = map(torch.from_numpy, workloads.digits(size[model]["examples"]))
    x = x.permute(0, 3, 1, 2).contiguous() / 255
    return [TensorDataset(x[domain == d], y[domain == d].long()) for d in domain.unique()]
