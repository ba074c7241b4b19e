"""Which devices a study gets, on machines whose accelerators are made up."""

import os
import subprocess
import sys

import pytest

from datjax.errors import UserError
from datjax.study.launch import capacity, on_this_machine
from datjax.study.launch.allocation import Allocation, on_accelerators
from datjax.study.launch.on_this_machine import Accelerators
from tests.plans import jobs_of, plan

LARGE, LONG = {"model": "mnist-cnn"}, {"steps": 100_000}


@pytest.fixture
def allocated(monkeypatch):
    """Allocates some runs of ERM on the demo's digits, whose network is a small MLP by default."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(capacity, "free_memory", lambda: 64e9)

    def allocate(runs, gpus, study=None, cores=1, platform="gpu", settled=None, **machine):
        found = Accelerators(platform, gpus)
        monkeypatch.setattr(on_this_machine, "find_accelerators", lambda here: found)
        for module in (capacity, on_this_machine):
            monkeypatch.setattr(module, "cores", lambda: cores)
        asked = {"data": "tinted-digits", "algorithm": "erm", "draws": runs, "steps": 5000}
        spec = plan(**asked | {"set": {"batch_size": 32}} | (study or {}))
        spec = spec.model_copy(update={"auto_precision": settled or {}})
        workspace = jobs_of(spec, **{"workers": None, "dedicated": True} | machine)
        return on_accelerators(workspace, spec.runs)

    return allocate


def gpus_of(allocation):
    return [added["CUDA_VISIBLE_DEVICES"] for added in allocation.workers]


@pytest.mark.parametrize(
    ("runs", "gpus", "workers", "devices", "expected"),
    [
        (9, 4, None, None, ["0", "1", "2", "3"]),
        (3, 4, None, None, ["0", "1", "2"]),
        (2, 4, None, None, ["0,1", "2,3"]),
        (2, 6, None, None, ["0,1", "2,3"]),
        (3, 8, None, None, ["0,1", "2,3", "4,5"]),
        (1, 4, None, None, []),
        (9, 4, None, 2, ["0,1", "2,3"]),
        (9, 4, None, 4, []),
        (2, 4, None, 1, ["0", "1"]),
        (9, 4, 1, None, []),
        (9, 4, 2, None, ["0", "1"]),
        (1, 4, 4, None, []),
    ],
)
def test_runs_of_a_large_network_get_a_gpu_each_and_share_the_spare_ones(
    allocated, runs, gpus, workers, devices, expected
):
    found = allocated(runs, gpus, LARGE, cores=64, workers=workers, devices=devices)
    assert gpus_of(found) == expected
    assert found.devices == devices


def test_a_small_network_is_split_only_on_request(allocated):
    assert gpus_of(allocated(6, gpus=8)) == ["0", "1", "2", "3", "4", "5"]
    assert gpus_of(allocated(2, 8, LONG)) == ["0", "1"]
    assert allocated(1, 8, LONG) == allocated(6, gpus=8, workers=1) == Allocation(devices=1)
    assert allocated(6, 8, LONG, platform="tpu") == Allocation(devices=1)
    assert allocated(6, gpus=8, devices=8) == Allocation(devices=8)


def test_a_long_search_of_a_small_network_takes_the_cores_where_they_are_many(allocated):
    found = allocated(240, gpus=1, cores=16)
    assert [added["JAX_PLATFORMS"] for added in found.workers] == ["cpu"] * 16
    assert found.spares_accelerators
    assert gpus_of(allocated(240, gpus=8, cores=4)) == list("01234567")


def test_a_short_study_of_a_small_network_starts_no_gpu(allocated):
    brief = {"steps": 100}
    assert allocated(3, 8, brief, cores=16) == Allocation([], spares_accelerators=True)
    assert allocated(1, 8, brief, cores=16, dedicated=False) == Allocation(devices=1)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ({"workers": 2}, ["0", "0"]),
        ({"devices": 1}, []),
        ({"settled": {"mlp": "bfloat16"}}, []),
        ({"study": {"set": {"precision": "bfloat16"}}}, []),
        ({"study": {"set": {"width": 2048, "batch_size": 64}}}, []),
    ],
)
def test_flags_bfloat16_and_width_keep_a_dense_network_on_the_gpu(allocated, reason, expected):
    found = allocated(48, gpus=1, cores=16, **reason)
    assert gpus_of(found) == expected and not found.spares_accelerators


def test_a_study_that_began_on_the_cpu_can_go_on_with_gpus(allocated):
    assert gpus_of(allocated(24, gpus=4, settled={"mlp": "float32"})) == list("0123")


def test_workers_keep_to_the_visible_gpus_and_share_their_memory(allocated, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-a1,2")
    found = allocated(9, gpus=4, workers=6)
    assert gpus_of(found) == ["7", "5", "GPU-a1", "2", "7", "5"]
    assert {added["XLA_CLIENT_MEM_FRACTION"] for added in found.workers} == {"0.375"}


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_users_share_of_memory_wins(allocated, monkeypatch, name):
    monkeypatch.setenv(name, "0.1")
    found = allocated(9, gpus=4, workers=6)
    assert {key for added in found.workers for key in added} == {"CUDA_VISIBLE_DEVICES"}


def test_a_tpu_host_has_one_process_and_no_machine_more_devices_than_it_has(allocated):
    assert allocated(9, 4, LARGE, platform="tpu") == Allocation()
    with pytest.raises(UserError, match="Leave out --workers"):
        allocated(9, 4, platform="tpu", workers=4)
    with pytest.raises(UserError, match="Cannot use 5 devices: JAX finds 4"):
        allocated(9, 4, devices=5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "mnist-cnn"])
def test_the_command_holds_no_device_when_it_leaves_them_to_workers(tmp_path, model):
    """Once a process has a backend it holds the GPUs, and can no longer be kept to the CPU."""
    program = f"""
import importlib.util
from jax._src.xla_bridge import backends_are_initialized
from datjax.cli import main
from datjax.study.launch import on_this_machine
from datjax.study.launch import preparation
importlib.util.find_spec, find_spec = lambda name: True, importlib.util.find_spec
number = on_this_machine.find_accelerators().number
importlib.util.find_spec = find_spec
on_this_machine.find_accelerators = lambda here: on_this_machine.Accelerators("gpu", number)
def checked(plan, workspace):
    print(number, backends_are_initialized(), preparation.jax.config.jax_platforms)
    raise SystemExit
assert preparation.completed_spec
preparation.completed_spec = checked
main(["run", "--data", "tinted-digits", "--model", "{model}", "--out", r"{tmp_path}"])
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu,cpu", "JAX_NUM_CPU_DEVICES": "3"}
    environment |= {"DATJAX_WORKERS": "", "DATJAX_DEVICES": ""}
    answer = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert answer.split() == ["3", "False", "cpu"]
