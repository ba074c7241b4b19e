"""One device, `pmap`, `shard_map` and both kinds of mesh take the same steps."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.steps import toy
from tests.steps.toy import apply, assert_close, make, start

pytestmark = pytest.mark.usefixtures("x64")
DEVICES = 4


def example_axis(batch):
    return 0 if "domains" in batch else 1


def by_example(batch):
    return P(*[None] * example_axis(batch), "data")


def on_one_device(make_method, state, batches):
    step = jax.jit(make_method().step)
    for batch in batches:
        state, metrics = step(state, **batch)
    return state, metrics


def with_pmap(make_method, state, batches):
    step = jax.pmap(make_method(axis_name="data").step, axis_name="data")
    state = jax.tree.map(lambda leaf: np.stack([leaf] * DEVICES), state)
    for batch in batches:
        axis = example_axis(batch)
        parts = {name: np.stack(np.split(part, DEVICES, axis)) for name, part in batch.items()}
        state, metrics = jax.block_until_ready(step(state, **parts))
    replicas = jax.device_get((state, metrics))
    for leaf in jax.tree.leaves(replicas):
        assert (leaf == leaf[:1]).all()
    return jax.tree.map(lambda leaf: leaf[0], replicas)


def with_shard_map(make_method, state, batches, check_vma=True):
    method = make_method(axis_name="data")
    step = jax.shard_map(
        lambda state, batch: method.step(state, **batch),
        mesh=jax.make_mesh((DEVICES,), ("data",), (AxisType.Auto,)),
        in_specs=(P(), by_example(batches[0])),
        out_specs=P(),
        check_vma=check_vma,
    )
    for batch in batches:
        state, metrics = jax.block_until_ready(jax.jit(step)(state, batch))
    return state, metrics


def on_a_mesh(axis_type):
    def train(make_method, state, batches):
        mesh, step = jax.make_mesh((DEVICES,), ("data",), (axis_type,)), jax.jit(make_method().step)
        with jax.set_mesh(mesh):
            state = jax.device_put(state, NamedSharding(mesh, P()))
            for batch in batches:
                split = jax.device_put(batch, NamedSharding(mesh, by_example(batch)))
                state, metrics = jax.block_until_ready(step(state, **split))
        assert all(leaf.is_fully_replicated for leaf in jax.tree.leaves(state))
        return state, metrics

    return train


WAYS = {
    "pmap": with_pmap,
    "shard_map": with_shard_map,
    "auto axes": on_a_mesh(AxisType.Auto),
    "explicit axes": on_a_mesh(AxisType.Explicit),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", [toy.stacked, toy.flat])
@pytest.mark.parametrize("name", toy.METHODS)
def test_every_way_to_share_a_batch_agrees_with_one_device(name, form):
    def make_method(**options):
        return make(name, num_domains=toy.DOMAINS, **options)

    state, batches = start(name, make_method()), [form(seed) for seed in range(5)]
    expected = jax.device_get(on_one_device(make_method, state, batches))
    for train in WAYS.values():
        assert_close(jax.device_get(train(make_method, state, batches)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dat", "dat sequential"])
def test_each_device_may_have_a_domain_of_its_own(name):
    method, batch = make(name, clip=(-1, 1), clamp=2.0), toy.stacked(0)
    batch["weights"] = np.random.default_rng(0).random(batch["y"].shape)
    state, step = start(name, method), jax.jit(method.step)
    expected = jax.device_get(step(state, **batch))
    with jax.set_mesh(jax.make_mesh((3,), ("data",), devices=jax.devices()[:3])):
        state, batch = jax.device_put(state, P()), jax.device_put(batch, P("data"))
        assert_close(jax.device_get(step(state, **batch)), expected)


@pytest.mark.parametrize("way", [pytest.param("pmap", marks=pytest.mark.slow), "shard_map"])
def test_replicas_draw_their_own_dropout_and_average_their_statistics(way):
    def network(params, state, key, x):
        noise = jax.random.normal(key)
        spread = jax.lax.pmax(noise, "data") - noise
        return apply(params, x), {"mean": x.mean(axis=0), "spread": spread}

    def make_method(**options):
        return make("erm", network, stateful=True, **options)

    state = start("erm", make_method(), model_state={"mean": np.zeros(4), "spread": 0.0})
    after, _ = WAYS[way](make_method, state, [batch := toy.stacked(0)])
    assert_close(after.model_state["mean"], batch["x"].mean(axis=(0, 1)))
    assert after.model_state["spread"] > 0
