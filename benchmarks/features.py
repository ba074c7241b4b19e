"""Times frozen DINOv2-small features, as a study computes them, beside PyTorch on the same cores.

python benchmarks/features.py --torch ~/torch/bin/python
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from datjax.data.domains import Pixels
from datjax.data.kinds.images import ImagePreprocessing
from datjax.models.vit import ViT
from datjax.training.frozen import cached_features
from datjax.training.precision import fastest_precision

SHAPE = (224, 224, 3)
PREPROCESSING = ImagePreprocessing(raw_shape=SHAPE, pixels=Pixels((0.45,) * 3, (0.225,) * 3))
PRECISIONS = ("float32", "bfloat16")
TORCH_BATCHES = (4, 16)  # the faster one counts


def random_weights() -> Any:
    init = partial(ViT().init, train=False)
    shapes = jax.eval_shape(init, jax.random.key(0), jnp.zeros((1, *SHAPE)))
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: 0.02 * rng.standard_normal(leaf.shape, np.float32), shapes)


def time_datjax(precision: str, weights: Any, images: np.ndarray) -> float:
    """With an empty cache, so the time includes hashing the weights and storing the features."""
    backbone = ViT(dtype=jnp.dtype(precision))
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        cached_features(backbone, PREPROCESSING, weights, images, "", Path(cache), lambda _: None)
        return time.perf_counter() - start


@contextmanager
def torch_timer(python: str) -> Iterator[Callable[[str, int, int], float]]:
    command = [python, str(Path(__file__).with_name("features_torch.py"))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def time_torch(precision: str, batch: int, images: int) -> float:
            assert peer.stdin and peer.stdout
            print(precision, batch, images, file=peer.stdin, flush=True)
            if not (seconds := peer.stdout.readline()):
                raise SystemExit(f"The peer failed. Does {python} have PyTorch?")
            return float(seconds)

        yield time_torch


def measure(count: int, rounds: int, torch: str | None, auto: str) -> dict[tuple[str, str], float]:
    """The least milliseconds an image, by library and precision. The contestants take turns."""
    weights = random_weights()
    images = np.random.default_rng(0).integers(256, size=(count, *SHAPE), dtype=np.uint8)
    timers = [
        (("datjax", name), partial(time_datjax, name, weights, images)) for name in PRECISIONS
    ]
    with ExitStack() as stack:
        if torch:
            time_torch = stack.enter_context(torch_timer(torch))
            timers += [
                (("PyTorch", name), partial(time_torch, name, batch, count))
                for name in dict.fromkeys(["float32", auto])  # emulated bfloat16 takes minutes
                for batch in TORCH_BATCHES
            ]
        for _, timer in timers:  # compiles, and warms up
            timer()
        times = [(key, 1000 * timer() / count) for _ in range(rounds) for key, timer in timers]
    return {key: min(ms for other, ms in times if other == key) for key, _ in timers}


def table(ms: dict[tuple[str, str], float], auto: str) -> str:
    lines = [
        "| DINOv2-small, ms an image | datjax | PyTorch | Ratio | With `auto` |",
        "|---|---|---|---|---|",
    ]
    for name in PRECISIONS:
        ours, beside = ms["datjax", name], ["not measured", "", ""]
        if peer := ms.get(("PyTorch", name)):
            beside = [f"{peer:.1f}", f"{ours / peer:.2f}×", f"{ms['datjax', auto] / peer:.2f}×"]
        lines.append(f"| {name} | {ours:.1f} | {' | '.join(beside)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter that has PyTorch")
    parser.add_argument("--images", type=int, default=64, help="in each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # where the peer runs
    auto = fastest_precision(jax.devices()[0], "dinov2-small", training=False)
    print(f"On the CPU, with JAX {jax.__version__}, `auto` is {auto}.\n")
    print(table(measure(arguments.images, arguments.rounds, arguments.torch, auto), auto))


if __name__ == "__main__":
    main()
