"""Tiny generated copies of the benchmarks' layouts."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def _numbered(count):
    return [f"class_{i:03}" for i in range(count)]


# name: (folder, the folders of its domains, classes)
FOLDERS = {
    "pacs": (
        "PACS",
        ["art_painting", "cartoon", "photo", "sketch"],
        ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"],
    ),
    "terra": (
        "terra_incognita",
        ["location_100", "location_38", "location_43", "location_46"],
        [
            *("bird", "bobcat", "cat", "coyote", "dog"),
            *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
        ],
    ),
    "imagenet9": (
        "bg_challenge",
        ["mixed_same/val", "mixed_rand/val"],
        [
            *("00_dog", "01_bird", "02_wheeled vehicle", "03_reptile", "04_carnivore"),
            *("05_insect", "06_musical instrument", "07_primate", "08_fish"),
        ],
    ),
    "vlcs": (
        "VLCS",
        ["Caltech101", "LabelMe", "SUN09", "VOC2007"],
        ["bird", "car", "chair", "dog", "person"],
    ),
    "office-home": ("office_home", ["Art", "Clipart", "Product", "Real World"], _numbered(65)),
    "domainnet": (
        "domain_net",
        ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"],
        _numbered(345),
    ),
}


def write_tiny(name, data_dir):
    """Writes what the benchmark `name` needs under `data_dir`, and returns the set's own folder."""
    data_dir = Path(data_dir)
    data_dir.mkdir(parents=True, exist_ok=True)
    if name == "tinted-digits":
        return data_dir
    if name in ("cmnist", "cmnist-irm", "rotated-mnist"):
        return write_mnist(data_dir / "MNIST" / "raw")
    if name == "nico":
        return _write_nico(data_dir / "NICO")
    folder, domains, classes = FOLDERS[name]
    return write_folder(data_dir / folder, domains, classes, 3 if len(classes) <= 10 else 1)


def write_image(path, size=(16, 16)):
    """Noise that depends on the path's last four parts, so no two images of a set are equal."""
    random = np.random.default_rng(zlib.crc32(ascii(path.parts[-4:]).encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(size[1], size[0], 3), dtype=np.uint8)).save(path)
    return path


def write_folder(root, domains=("a", "b"), classes=("cat", "dog"), per_class=2):
    for domain in domains:
        for label in classes:
            for i in range(per_class):
                write_image(root / domain / label / f"{i}.jpg")
    return root


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, train=240, test=60):
    """Digit d is a bright row at height 4 + 2d, on noise."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for part, count in [("train", train), ("t10k", test)]:
        digits = (np.arange(count) % 10).astype(np.uint8)
        images = random.integers(1, 64, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 4 + 2 * digits, 4:24] = 255
        for kind, array in [("images-idx3", images), ("labels-idx1", digits)]:
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(idx(array), 1, mtime=0))
    return folder


def _write_nico(folder):
    """With a short split of its own, where OoD-Bench keeps its split."""
    (folder / "mixed_split_corrected").mkdir(parents=True, exist_ok=True)
    for domain in ["train1", "train2", "val", "test"]:
        rows = []
        for label, category in [("animal", "bear"), ("vehicle", "bus")]:
            for name in (f"{domain}{i}.jpg" for i in range(10)):
                write_image(folder / label.title() / category / "on snow" / name)
                rows.append(f"{category}\\on_snow\\{name},{category},on_snow,{label}\n")
        (folder / "mixed_split_corrected" / f"env_{domain}.csv").write_text("".join(rows))
    return folder
