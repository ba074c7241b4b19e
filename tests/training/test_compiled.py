"""What the compiled step is made of. Nothing here is timed."""

import dataclasses
import functools
import gc
import re

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

from datjax.algorithms import ALGORITHMS
from datjax.models import MODELS
from datjax.training import compiled, step
from datjax.training.loader import Loader
from tests.training.jobs import X, job

KEY = jax.random.key(0)
CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")


def operations(lowered):
    """Each operation that runs, with whether it lies inside a loop or a branch."""
    module = lowered.compiler_ir()
    functions = {str(op.attributes["sym_name"]).strip('"'): op for op in module.body.operations}

    def walk(parent, inside):
        blocks = (block for region in parent.regions for block in region.blocks)
        for op in (view.operation for block in blocks for view in block.operations):
            yield op, inside
            called = op.name == "func.call" and functions[op.attributes["callee"].value]
            yield from walk(called or op, inside or op.name in CONTROL_FLOW)

    return walk(functions["main"], False)


def convolutions_inside(lowered):
    return {inside for op, inside in operations(lowered) if op.name == "stablehlo.convolution"}


def lower(made):
    """The step as the engine would compile it, and the algorithm's work between steps."""
    program, table = made.program, made.loader.examples
    carry = jax.eval_shape(functools.partial(step.start, program), made.hp, KEY, None)
    length = made.steps_per_call or program.placement.steps_per_call(100, carry.state.params)
    rows = made.sampler.batches(range(length))
    steps = step.Steps(rows, np.ones(length, np.float32), np.ones(length, bool))
    yield jax.jit(step.advance, static_argnums=0).lower(program, made.hp, KEY, table, carry, steps)
    if program.algorithm.refresh:
        yield step.refresh.lower(program, made.hp, KEY, table, carry.state, rows[0], 0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("at", "wrm", "ada") else pytest.mark.slow)
        for name in ALGORITHMS
    ],
)
def test_on_a_cpu_no_convolution_is_inside_a_loop_or_a_branch(name):
    for lowered in lower(job(name, normed=True, ada_steps=2)):
        assert convolutions_inside(lowered) == {False}


def test_with_several_steps_a_call_they_are_inside_one():
    assert convolutions_inside(*lower(job("erm", normed=True, steps_per_call=3))) == {True}


@pytest.mark.parametrize("model", ["mnist-cnn", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_the_accelerator_step_convolves_in_bfloat16_and_never_calls_the_host(model):
    made = job("dat", steps_per_call=3, augment="domainbed")
    task = dataclasses.replace(made.program.task, featurizer=MODELS[model]().build("bfloat16"))
    made = dataclasses.replace(made, program=dataclasses.replace(made.program, task=task))
    lowered = next(lower(made))
    types = {
        str(value.type.element_type)
        for op, _ in operations(lowered)
        if op.name == "stablehlo.convolution"
        for value in (*op.operands, *op.results)
    }
    assert types == {"bf16"}
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)", lowered.as_text())


def test_the_state_is_updated_in_place_and_the_data_are_not_copied():
    made = job(steps_per_call=3)
    start, advance, _ = made.compiled()
    memory = advance.memory_analysis()
    state = jax.tree.leaves(start.out_info)
    assert memory.alias_size_in_bytes == sum(leaf.size * leaf.dtype.itemsize for leaf in state)
    makers = re.findall(rf"= \w+\[{len(X)},[\d,]+\]\S* ([\w-]+)\(", advance.as_text())
    assert makers and set(makers) <= {"parameter", "get-tuple-element"}


@pytest.mark.parametrize(
    ("name", "stream"), [("dat", False), pytest.param("irm", True, marks=pytest.mark.slow)]
)
def test_each_of_four_devices_computes_a_quarter_of_the_rows(name, stream):
    """2 domains of 28 examples are 56 rows, and no other size here is 28 or 56."""
    made = job(name, devices=4, normed=True, stream=stream, batch_size=28, augment="domainbed")
    examples = made.loader.examples._replace(x=np.zeros((len(X), 5, 5, 3), np.uint8))
    task = dataclasses.replace(made.program.task, input_shape=(5, 5, 3))
    program = dataclasses.replace(made.program, task=task)
    made = dataclasses.replace(
        made, program=program, loader=Loader(examples, program.placement, stream)
    )
    text = made.compiled().advance.as_text()
    shapes = {tuple(dims.split(",")) for dims in re.findall(r"\b[fsu]\d+\[([\d,]+)\]", text)}
    assert ("14", "5", "5", "3") in shapes
    assert not [shape for shape in shapes if {"28", "56"} & set(shape)]
    assert "all-reduce" in text
    assert not re.search(r"all-gather|all-to-all", text)
    # IRM halves its batch, for which neighbours swap a few of their 2 × 7 slopes.
    swapped = re.findall(r"= \w+\[([\d,]+)\]\S* collective-permute\(", text)
    assert all(re.fullmatch("2,[1-7]", dims) for dims in swapped) and (name == "irm" or not swapped)


@pytest.mark.slow
def test_a_long_search_keeps_only_its_latest_steps(monkeypatch):
    monkeypatch.setattr(compiled, "_slot", functools.lru_cache(1)(compiled._slot.__wrapped__))

    def alive_after(batch_size):
        job("erm", batch_size=batch_size).compiled()
        gc.collect()
        return len(get_backend().live_executables())

    assert alive_after(1) == alive_after(2)
