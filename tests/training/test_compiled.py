"""What the compiled step is made of. Nothing here is timed."""

import dataclasses
import functools
import gc
import re
from collections import Counter
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

from datjax.algorithms import ALGORITHMS
from datjax.data.augment import AUGMENTATIONS
from datjax.models import MODELS
from datjax.models.convnext import Depthwise
from datjax.training import compiled, evaluation, step
from datjax.training.loader import Loader
from datjax.training.placement import Placement, on_devices
from datjax.training.precision import arithmetic_for
from tests.training.jobs import X, job, train, untimed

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


def arguments(made):
    """Of `step.advance`, as the engine gives them."""
    program, placement = made.program, made.program.placement
    carry, keys = jax.jit(step.start, static_argnums=0).eval_shape(program, made.hp, 0, None)
    length = made.steps_per_call or placement.steps_per_call(100, carry.state.params)
    (sent,) = made.loader.send([made.sampler.batches(range(length))], placement, axis=1)
    steps, hp = step.Steps(sent, np.ones(length, np.float32)), jax.tree.map(np.asarray, made.hp)
    return hp, keys.step, made.loader.table(placement), carry, steps, np.int32(length)


def advance(made):
    return compiled.compiled(step.advance, made.program, *arguments(made), donate=(3,))


def lower(made, platform="cpu"):
    """The step as the engine would compile it, and the algorithm's work between steps."""
    *given, steps, count = arguments(made)
    calls = {step.advance: (*given, steps, count)}
    if made.program.algorithm.refresh:
        calls[step.refresh] = (*given[:3], given[3].state, steps.examples[0], 0)
    for function, passed in calls.items():
        traced = jax.jit(function, static_argnums=0).trace(made.program, *passed)
        yield traced.lower(lowering_platforms=(platform,))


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
    arithmetic = arithmetic_for(SimpleNamespace(platform="gpu"), float32=False, tf32=False)
    made = with_network(made, MODELS[model]().build("bfloat16"), arithmetic=arithmetic)
    lowered = next(lower(made))
    types = Counter(
        "".join({str(value.type.element_type) for value in (*op.operands, *op.results)})
        for op, _ in operations(lowered)
        if op.name == "stablehlo.convolution"
    )
    # The first layer runs in the ascent and in the step, with one gradient in each.
    assert types.keys() == {"bf16", "f32"} and types["f32"] == 4
    assert not re.search(r"callback|infeed|outfeed|stablehlo\.(send|recv)", lowered.as_text())


def lower_for(platform, made, monkeypatch):
    """The train and evaluation steps, with the loops that an accelerator gets."""
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    program, (hp, _, table, carry, *_) = made.program, arguments(made)
    given = (
        evaluation.Predictor.of(program, 8),
        hp,
        carry.weights,
        table,
        np.zeros((3, 8), np.int32),
    )
    predict = jax.jit(evaluation.predict, static_argnums=0).trace(*given)
    return [*lower(made, platform), predict.lower(lowering_platforms=(platform,))]


def with_network(made, featurizer, input_shape=X.shape[1:], **changes):
    task = dataclasses.replace(made.program.task, featurizer=featurizer, input_shape=input_shape)
    program = dataclasses.replace(made.program, task=task, **changes)
    examples = made.loader.examples._replace(x=np.zeros((len(X), *input_shape), np.uint8))
    return dataclasses.replace(made, program=program, loader=Loader(examples, program.placement))


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", [*ALGORITHMS, *MODELS])
def test_the_steps_lower_for_an_accelerator(monkeypatch, platform, name):
    """Each algorithm with a small network, and each network with DAT in bfloat16."""
    made = job(name if name in ALGORITHMS else "dat", normed=True, steps_per_call=3, average="ema")
    network = MODELS[name]().build("bfloat16") if name in MODELS else None
    if name == "conv1d":
        made = with_network(made, network, (28, 3))
    elif network:
        made = with_network(made, network, (28, 28, 3), augmentation=AUGMENTATIONS["domainbed"])
    for text in (lowered.as_text() for lowered in lower_for(platform, made, monkeypatch)):
        assert "stablehlo.dot_general" in text
        assert not re.search(r"callback|infeed|outfeed|lapack|xf64>", text)


@pytest.mark.parametrize(("platform", "tf32"), [("cuda", False), ("tpu", False), ("tpu", True)])
def test_in_float32_an_accelerator_rounds_no_product(monkeypatch, platform, tf32):
    made = job("ada", normed=True, steps_per_call=3)
    device = SimpleNamespace(platform=platform.replace("cuda", "gpu"))
    arithmetic = arithmetic_for(device, float32=True, tf32=tf32)
    made = with_network(made, made.program.task.featurizer, arithmetic=arithmetic)
    for lowered in lower_for(platform, made, monkeypatch):
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
        assert products and all("HIGHEST" in product for product in products)


def test_tf32_reaches_only_the_convolutions_after_the_first(monkeypatch):
    arithmetic = arithmetic_for(SimpleNamespace(platform="gpu"), float32=True, tf32=True)
    made = with_network(job("erm"), MODELS["mnist-cnn"]().build(None), arithmetic=arithmetic)
    text = lower_for("cuda", made, monkeypatch)[-1].as_text()
    convolutions = re.findall(r"stablehlo\.convolution.*", text)
    assert ["HIGHEST" in one for one in convolutions] == [True, False, False, False]
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.parametrize(("platform", "convolutions"), [("cuda", 1), ("cpu", 0)])
def test_convnext_avoids_grouped_convolutions_only_on_a_cpu(platform, convolutions):
    x = np.zeros((2, 8, 8, 4), np.float32)
    variables = jax.eval_shape(Depthwise().init, jax.random.key(0), x)
    lowered = jax.jit(Depthwise().apply).trace(variables, x).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("stablehlo.convolution") == convolutions


class AsOnAnAccelerator(Placement):
    accelerated = True


@pytest.mark.parametrize(
    ("interval", "length"), [(1, 1), (30, 30), (50, 50), (51, 26), (100, 50), (130, 44)]
)
def test_an_accelerators_calls_share_the_interval_evenly(interval, length):
    assert AsOnAnAccelerator(on_devices(1).mesh).steps_per_call(interval, {}) == length


def test_a_loop_of_static_length_discards_its_spare_steps():
    """Calls of three steps never fit an interval of four, nor the first step alone."""
    made = job("dat", steps_per_call=3, average="ema")
    placement = AsOnAnAccelerator(made.program.placement.mesh)
    static = dataclasses.replace(
        made, program=dataclasses.replace(made.program, placement=placement)
    )
    found, expected = train(static), train(made)
    assert int(found.carry.state.step) == made.settings.steps
    chex.assert_trees_all_close(found.carry, expected.carry, rtol=1e-5, atol=1e-7)
    assert untimed(found) == [pytest.approx(record, rel=1e-5) for record in untimed(expected)]
    assert '"known_trip_count":{"n":"3"}' in advance(static).as_text()


@pytest.mark.slow
def test_the_state_is_updated_in_place_and_the_data_are_not_copied():
    made = job(steps_per_call=3)
    memory, state = advance(made).memory_analysis(), jax.tree.leaves(arguments(made)[3])
    assert memory.alias_size_in_bytes == sum(leaf.size * leaf.dtype.itemsize for leaf in state)
    rows = len(made.loader.table(made.program.placement).x)  # with the room for more
    makers = re.findall(rf"= \w+\[{rows},[\d,]+\]\S* ([\w-]+)\(", advance(made).as_text())
    assert makers and set(makers) <= {"parameter", "get-tuple-element"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stream"), [("dat", False), ("irm", True)])
def test_each_of_four_devices_computes_a_quarter_of_the_rows(name, stream):
    """2 domains of 28 examples are 56 rows, and no other size here is 28 or 56."""
    made = job(name, devices=4, normed=True, stream=stream, batch_size=28, augment="domainbed")
    examples = made.loader.examples._replace(x=np.zeros((len(X), 5, 5, 3), np.uint8))
    task = dataclasses.replace(made.program.task, input_shape=(5, 5, 3))
    program = dataclasses.replace(made.program, task=task)
    made = dataclasses.replace(
        made, program=program, loader=Loader(examples, program.placement, stream)
    )
    text = advance(made).as_text()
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
    monkeypatch.setattr(compiled, "_compile", functools.lru_cache(1)(compiled._compile.__wrapped__))

    def alive_after(batch_size):
        advance(job("erm", batch_size=batch_size))
        gc.collect()
        return len(get_backend().live_executables())

    assert alive_after(1) == alive_after(2)
