"""How a program rounds its products, and what the precision `auto` stands for on a device."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax

from datjax.models.convolution import Form, convolution_form

# By (model, training). The others were less than a fifth faster in bfloat16.
FASTER_ON_CPU = {("dinov2-small", False), ("dinov2-small", True), ("wide mlp", True)}
WIDE = 256  # an MLP of this width or more
FIRST_QUICK_JAX = (0, 12)  # on a CPU, 0.10 is slower in bfloat16 than in float32
FIRST_NVIDIA = 8  # the compute capability of Ampere
AMD_WITHOUT = ("gfx8", "gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c", "gfx10")
CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Arithmetic:
    """This says how the products and convolutions of a compiled program are computed."""

    # "highest" in float32, which a TPU would else multiply in bfloat16 and a recent GPU in TF32
    products: str | None = None
    convolutions: Form = "portable"

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use this arithmetic for whatever is traced within."""
        with jax.default_matmul_precision(self.products), convolution_form(self.convolutions):
            yield


def arithmetic_for(device: Any, *, float32: bool, tf32: bool) -> Arithmetic:
    """Choose a run's arithmetic. As in PyTorch, `tf32` reaches only the convolutions on a GPU."""
    form: Form = "cpu" if device.platform == "cpu" else "accelerator"
    if tf32 and device.platform == "gpu":
        form = "tf32"
    return Arithmetic("highest" if float32 else None, form)


def fastest_precision(device: Any, model: str, *, training: bool) -> Literal["float32", "bfloat16"]:
    """Return the faster precision for a model that is trained, or only computes features."""
    match device.platform:
        case "tpu":
            faster = True
        case "gpu":
            faster = _gpu_has_bfloat16(device.compute_capability)
        case "cpu":
            faster = (model, training) in FASTER_ON_CPU and cpu_is_quick_at_bfloat16()
        case _:
            faster = False
    return "bfloat16" if faster else "float32"


def _gpu_has_bfloat16(capability: str) -> bool:
    """Judge by the compute capability, which is like "8.6" in CUDA and "gfx90a" in ROCm."""
    if capability.startswith("gfx"):
        return not capability.startswith(AMD_WITHOUT)
    major = capability.partition(".")[0]
    return major.isdigit() and int(major) >= FIRST_NVIDIA


def cpu_is_quick_at_bfloat16() -> bool:
    return (
        jax.__version_info__ >= FIRST_QUICK_JAX
        and platform.system() == "Linux"
        and "avx512_bf16" in CPU_INFO.read_text().split()
    )
