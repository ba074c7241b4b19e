"""What the precision `auto` stands for on a device."""

import platform
from pathlib import Path
from typing import Any, Literal

import jax

# By (model, training). The others were less than a fifth faster in bfloat16: see docs/models.md.
FASTER_ON_CPU = {("dinov2-small", False), ("dinov2-small", True), ("wide mlp", True)}
WIDE = 256  # an MLP of this width or more
FIRST_QUICK_JAX = (0, 12)  # on a CPU, 0.10 is slower in bfloat16 than in float32
FIRST_NVIDIA = 8  # the compute capability of Ampere
AMD_WITHOUT = ("gfx8", "gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c", "gfx10")
CPU_INFO = Path("/proc/cpuinfo")


def fastest_precision(device: Any, model: str, *, training: bool) -> Literal["float32", "bfloat16"]:
    """For the model of that name, when it is trained or only computes frozen features."""
    match device.platform:
        case "tpu":
            faster = True
        case "gpu":
            faster = _gpu_has_bfloat16(device.compute_capability)
        case "cpu":
            faster = (model, training) in FASTER_ON_CPU and _cpu_is_quick_at_bfloat16()
        case _:
            faster = False
    return "bfloat16" if faster else "float32"


def _gpu_has_bfloat16(capability: str) -> bool:
    """`capability` is like "8.6" under CUDA, and like "gfx90a" under ROCm."""
    if capability.startswith("gfx"):
        return not capability.startswith(AMD_WITHOUT)
    major = capability.partition(".")[0]
    return major.isdigit() and int(major) >= FIRST_NVIDIA


def _cpu_is_quick_at_bfloat16() -> bool:
    return (
        jax.__version_info__ >= FIRST_QUICK_JAX
        and platform.system() == "Linux"
        and "avx512_bf16" in CPU_INFO.read_text().split()
    )
