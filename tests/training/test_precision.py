from types import SimpleNamespace

import jax
import pytest

from datjax.models import MODELS
from datjax.training import precision
from datjax.training.precision import fastest_precision

CPU = SimpleNamespace(platform="cpu")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def pretend(flags="avx2 avx512f avx512_bf16 gfni", version=(0, 12, 1), system="Linux"):
        monkeypatch.setattr(precision, "CPU_INFO", tmp_path / "cpuinfo")
        if system == "Linux":
            precision.CPU_INFO.write_text(f"processor\t: 0\nflags\t\t: {flags}\n")
        monkeypatch.setattr(jax, "__version_info__", version)
        monkeypatch.setattr("platform.system", lambda: system)

    return pretend


@pytest.mark.parametrize("training", [False, True])
def test_a_gpu_gets_bfloat16_if_it_has_units_for_it(training):
    without = {"V100": "7.0", "T4": "7.5", "MI50": "gfx906", "RX 6800": "gfx1030", "other": ""}
    nvidia = {"A100": "8.0", "L4": "8.9", "H100": "9.0", "B200": "10.0"}
    amd = {"MI100": "gfx908", "MI250": "gfx90a", "MI300": "gfx942", "RX 7900": "gfx1100"}
    for name, capability in (without | nvidia | amd).items():
        device = SimpleNamespace(platform="gpu", compute_capability=capability)
        expected = "float32" if name in without else "bfloat16"
        assert fastest_precision(device, "resnet50", training=training) == expected, name


@pytest.mark.parametrize(("platform", "expected"), [("tpu", "bfloat16"), ("METAL", "float32")])
def test_other_accelerators(platform, expected):
    assert fastest_precision(SimpleNamespace(platform=platform), "mlp", training=True) == expected


@pytest.mark.parametrize("training", [False, True])
def test_on_a_cpu_only_the_transformer_gets_bfloat16(machine, training):
    machine()
    found = {name: fastest_precision(CPU, name, training=training) for name in [*MODELS, "a.py:B"]}
    assert found.pop("dinov2-small") == "bfloat16"
    assert set(found.values()) == {"float32"}


@pytest.mark.parametrize(
    "lack", [{"flags": "avx2 avx512f"}, {"version": (0, 10, 2)}, {"system": "Darwin"}]
)
def test_a_cpu_needs_the_instructions_and_a_jax_that_uses_them(machine, lack):
    machine(**lack)
    assert fastest_precision(CPU, "dinov2-small", training=False) == "float32"
