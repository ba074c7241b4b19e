"""The largest difference between a model's probabilities and those of its ONNX file.

python benchmarks/onnx_agreement.py IMAGES

IMAGES is a folder of DOMAIN/CLASS/FILE. The server runs the recipe of docs/deploying.md itself,
so the comparison covers reading the files too. It downloads the pretrained weights.
"""

import argparse
import contextlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import datjax

MANUAL = Path(__file__).parents[1] / "docs" / "deploying.md"
COMPARED = 8  # images
MODELS: dict[str, dict[str, Any]] = {
    "ResNet-18, frozen": {"model": "resnet18", "frozen": True},
    "DINOv2-small, frozen": {"model": "dinov2-small", "frozen": True},
    "ResNet-18, fine-tuned and adapted": {"model": "resnet18", "image_size": 64},
}


def served(files: list[Path]) -> np.ndarray:
    """Return the probabilities that the manual's recipe gets from photos.onnx."""
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    (recipe,) = (block for block in blocks if "def pixels(" in block)
    shutil.copy(files[0], "part.jpg")
    names: dict[str, Any] = {}
    exec(recipe, names)
    x = np.stack([names["pixels"](file) for file in files])
    return np.asarray(names["session"].run(["probabilities"], {"x": x})[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("images", type=Path)
    images = parser.parse_args().images.resolve()
    every_file = sorted(images.glob("*/*/*"))
    files = every_file[:: len(every_file) // COMPARED][:COMPARED]
    for title, options in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            study = datjax.run(images, algorithm="erm", test_domain="none", steps=3, **options)
            model = study.model()
            if not options.get("frozen"):
                model = model.adapt(every_file[-70:], force=True)
            model.export("photos.onnx")
            difference = abs(served(files) - np.asarray(model.predict_proba(files))).max()
            megabytes = Path("photos.onnx").stat().st_size / 1e6
            print(f"{title}: {megabytes:.0f} MB, largest difference {difference:.0e}")
