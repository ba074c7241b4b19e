"""What both sides of the benchmark share. It imports neither JAX nor PyTorch.

The data are made up, in the shapes of ColoredMNIST and PACS: a step's time does not depend on
what the images show.
"""

import json
import os
import platform
import re
import resource
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Size = dict[str, Any]  # a table of sizes.toml

DOMAINS = {"mnist-cnn": 3, "resnet18": 4}
CLASSES = {"mnist-cnn": 2, "resnet18": 7}
RATES = {"mnist-cnn": 1e-3, "resnet18": 5e-5}
HOLDOUT = 0.2
PHOTO_SIDE = 227

# Dense bfloat16, from the makers' data sheets. The first name found in the device's own counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "RTX 4090": 165,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v6 lite": 918,
}


def digits(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Images, labels and domains. The label is the channel with the ink, three times in four."""
    random = np.random.default_rng(0)
    colour = random.integers(2, size=count, dtype=np.int32)
    ink = random.integers(256, size=(count, 28, 28, 1), dtype=np.uint8)
    x = ink * np.eye(2, dtype=np.uint8)[colour][:, None, None]
    domain = np.sort(np.arange(count, dtype=np.int32) % DOMAINS["mnist-cnn"])
    return x, colour ^ (random.random(count) < 0.25), domain


def write_photos(folder: Path, count: int) -> None:
    """As domain/class/file. They are smooth, as pure noise would be unfairly slow to decode."""
    random, domains = np.random.default_rng(0), DOMAINS["resnet18"]
    for number in range(count):
        label = number // domains % CLASSES["resnet18"]
        path = folder / f"domain{number % domains}" / f"class{label}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(24, 24, 3), dtype=np.uint8))
        coarse.resize((PHOTO_SIDE, PHOTO_SIDE), Image.Resampling.BICUBIC).save(path)


def convolutions(model: str, image_size: int) -> Iterator[tuple[int, int, int, int]]:
    """Of each: the output's side, the kernel's side, and the channels in and out."""
    if model == "mnist-cnn":
        yield from [(28, 3, 2, 64), (14, 3, 64, 128), (14, 3, 128, 128), (14, 3, 128, 128)]
        return
    yield -(-image_size // 2), 7, 3, 64
    for stage, width in enumerate((64, 128, 256, 512)):
        side = -(-image_size // 2 ** (stage + 2))
        yield from [(side, 3, width, width)] * 3
        yield side, 3, max(64, width // 2), width
        if stage:
            yield side, 1, width // 2, width


def step_flops(size: Size, model: str, algorithm: str) -> int:
    """The textbook's count, the same for every implementation: convolutions only.

    A forward pass, the inputs' gradient and the weights' gradient each cost the same.
    """
    layers = convolutions(model, size[model].get("image_size", 0))
    forward = sum(2 * (side * kernel) ** 2 * ins * outs for side, kernel, ins, outs in layers)
    ascents = {"dat": 1, "at": size["pgd_steps"]}.get(algorithm, 0)
    return (3 + 2 * ascents) * forward * size[model]["batch"] * (DOMAINS[model] - 1)


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def processor() -> str:
    about = Path("/proc/cpuinfo")
    named = about.exists() and re.search(r"model name\s*: (.+)", about.read_text())
    return f"{cores()} cores of {named[1] if named else platform.machine()}"


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_gigabytes() -> float:
    """This process's peak."""
    return peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) / 2**30


def answer(measurements: Mapping[str, Callable[..., dict[str, Any]]]) -> None:
    """The main function of a measuring process: a request as JSON in, one line of JSON out."""
    request = json.loads(sys.argv[1])
    measure, folder = measurements[request.pop("what")], Path(request.pop("folder"))
    print(json.dumps(measure(folder, **request)))
