"""Flat, weighted and nested batches, against plain loops over their domains."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from datjax import objectives as o
from datjax.perturbations import ascend, init_deltas
from tests.uncompiled import op_by_op

pytestmark = pytest.mark.usefixtures("x64", "strict")

DOMAINS, ROWS = 4, 16
rng = np.random.default_rng(0)
W, DELTAS = rng.normal(size=(4, 3)), rng.normal(size=(DOMAINS, 4)) / 2
LOG_Q = np.log([0.1, 0.2, 0.3, 0.4])


def network(w):
    return lambda rows: 2 * jnp.tanh(rows @ w)


def on_outputs(function, labelled=True):
    def objective(f, x, y, loss=None, **batch):
        outputs = f(x) if x.ndim == 2 else jax.vmap(f)(x)
        return function(outputs, y, loss=loss, **batch) if labelled else function(outputs, **batch)

    return objective


OBJECTIVES = {
    "erm": o.erm_loss,
    "irm": functools.partial(o.irm_loss, weight=3.0),
    "irm split": functools.partial(o.irm_loss, weight=3.0, estimator="split"),
    "at": functools.partial(o.at_loss, eps=0.3, alpha=0.2, steps=1),
    "uat": functools.partial(o.uat_loss, delta=DELTAS[0]),
    "dat": functools.partial(o.dat_loss, deltas=DELTAS),
    "at penalty": o.at_penalty,
    "uat penalty": o.uat_penalty,
    "dat penalty": o.dat_penalty,
    "ldat penalty": functools.partial(o.linearized_dat_penalty, eps=0.1),
    "vrex": on_outputs(o.vrex_penalty),
    "groupdro": on_outputs(lambda *a, **k: o.groupdro_risk(*a, LOG_Q, eta=0.5, **k)[0]),
    "coral": on_outputs(o.coral_penalty, labelled=False),
    "mmd": on_outputs(o.mmd_penalty, labelled=False),
}
QUICK = {"erm", "irm", "uat", "dat"}


def squared(out, y):
    return jnp.square(out[:, 0] - y)


def sample(seed, real=False):
    """Domain 2 is absent, and the others are of unequal sizes."""
    random = np.random.default_rng(seed)
    ids = random.permutation(np.repeat([0, 1, 3], [3, 5, 8]))
    y = random.normal(size=ROWS) if real else random.integers(3, size=ROWS)
    return random.normal(size=(ROWS, 4)), y, ids, random.uniform(0.2, 2, ROWS)


def by_loop(name, f, x, y, ids, weights, loss):
    """From the formulas, one domain at a time."""
    parts = {e: np.flatnonzero(ids == e) for e in np.unique(ids)}

    def mean(values, rows):
        return jnp.tensordot(weights[rows] / weights[rows].sum(), values[rows], 1)

    def over(term):
        return jnp.stack([term(e, rows) for e, rows in parts.items()])

    def risks(inputs):
        return over(lambda e, rows: mean(loss(f(inputs), y), rows))

    def slope(rows):
        return jax.grad(lambda w: mean(loss(w * f(x), y), rows))(1.0)

    def pairs(distance):
        return jnp.stack(
            [distance(*two) for two in itertools.combinations(parts.values(), 2)]
        ).mean()

    def moments_apart(a, b):
        means = [mean(f(x), rows) for rows in (a, b)]
        covariances = [jnp.cov(f(x)[rows].T, aweights=weights[rows]) for rows in (a, b)]
        return sum(jnp.square(one - other).mean() for one, other in (means, covariances))

    def kernel(a, b):
        distances = jnp.square(f(x)[:, None] - f(x)[None]).sum(axis=-1)
        return mean(mean(sum(jnp.exp(-(10.0**k) * distances) for k in range(-3, 4)), a), b)

    g = jax.grad(lambda x: loss(f(x), y).sum())(x)
    length = jnp.linalg.norm(g, axis=1)
    q = jax.nn.softmax(LOG_Q[list(parts)] + 0.5 * jax.lax.stop_gradient(risks(x)))
    return {
        "erm": lambda: risks(x),
        "irm": lambda: risks(x) + 3 * over(lambda e, rows: slope(rows) ** 2),
        "irm split": lambda: risks(x) + 3 * over(lambda e, r: slope(r[::2]) * slope(r[1::2])),
        "at": lambda: risks(x + jax.lax.stop_gradient(0.2 * g / length[:, None])),
        "uat": lambda: risks(x + DELTAS[0]),
        "dat": lambda: risks(x + DELTAS[ids]),
        "at penalty": lambda: over(lambda e, rows: mean(length, rows)),
        "uat penalty": lambda: jnp.linalg.norm(over(lambda e, rows: mean(g, rows)).mean(axis=0)),
        "dat penalty": lambda: over(lambda e, rows: jnp.linalg.norm(mean(g, rows))),
        "ldat penalty": lambda: over(lambda e, rows: mean(0.1 * abs((g * x).sum(axis=1)), rows)),
        "vrex": lambda: risks(x).var(),
        "groupdro": lambda: q @ risks(x),
        "coral": lambda: pairs(moments_apart),
        "mmd": lambda: pairs(lambda a, b: kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)),
    }[name]().mean()


def value_and_gradient(name, x, y, loss=None, **batch):
    def objective(w, x, y, batch):
        return OBJECTIVES[name](network(w), x, y, loss=loss, num_domains=DOMAINS, **batch)

    return op_by_op(jax.value_and_grad(objective))(W, x, y, batch)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert np.isfinite(one).all()
        assert_allclose(one, other, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in OBJECTIVES]
)
def test_unequal_domains_equal_a_loop_in_value_and_gradient(name, real):
    x, y, ids, weights = sample(list(OBJECTIVES).index(name), real)
    loss = squared if real else optax.softmax_cross_entropy_with_integer_labels

    def looped(w):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return by_loop(name, network(w), x, y, ids, weights, loss)

    found = value_and_gradient(name, x, y, squared if real else None, domains=ids, weights=weights)
    assert_same(found, op_by_op(jax.value_and_grad(looped))(W))


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_flat_equals_rectangular_and_padding_may_hold_anything(name):
    x, y, _, _ = sample(1)
    ids = np.arange(ROWS) % DOMAINS
    even = [part.reshape(-1, DOMAINS, *part.shape[1:]).swapaxes(0, 1) for part in (x, y)]
    expected = value_and_gradient(name, *even)
    assert_same(value_and_gradient(name, x, y, domains=ids), expected)

    junk = (
        7.0 if name in ("vrex", "groupdro", "coral", "mmd") else np.nan
    )  # which call f themselves
    for axis, parts in {0: (x, y, ids), 1: even}.items():
        padded = [np.insert(p, 1, v, axis) for p, v in zip(parts, (junk, -1, -1), strict=False)]
        batch = {"weights": padded[1] >= 0} | ({} if axis else {"domains": padded[2]})
        assert_same(value_and_gradient(name, *padded[:2], **batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(OBJECTIVES.keys() - {"irm split"}))
def test_shard_map_and_vmap_equal_plain_calls(name):
    def objective(w, x, y, ids, weights, axis_name=None):
        batch = {"domains": ids, "num_domains": DOMAINS, "weights": weights, "axis_name": axis_name}
        shape = {"delta_shape": (1,)} if name == "at penalty" else {}
        return OBJECTIVES[name](network(w), x, y, **batch, **shape)

    both = jax.value_and_grad(objective)
    sharded = jax.shard_map(
        functools.partial(both, axis_name="rows"),
        mesh=Mesh(jax.devices(), ("rows",)),
        in_specs=(P(), *[P("rows")] * 4),
        out_specs=P(),
    )
    plain, batches = op_by_op(both), [sample(2), sample(3)]
    assert_same(jax.jit(sharded)(W, *batches[0]), plain(W, *batches[0]))
    stacked = op_by_op(jax.vmap(functools.partial(both, W)))(
        *map(np.stack, zip(*batches, strict=True))
    )
    assert_same([part[1] for part in stacked], plain(W, *batches[1]))


def test_irm_with_a_squared_loss_has_its_closed_form():
    x, y, ids, _ = sample(4, real=True)
    out = x @ W[:, 0]
    slopes = [np.mean(2 * ((out - y) * out)[ids == e]) if e != 2 else 0 for e in range(DOMAINS)]
    options = {"domains": ids, "loss": lambda out, y: (out - y) ** 2}
    assert_allclose(o.irm_penalty(out, y, reduce=False, **options), np.square(slopes))
    assert_allclose(o.irm_penalty(out, y, **options), np.square(slopes).sum() / 3)


@pytest.mark.parametrize("padding", [np.nan, 0.0, -1.0])
def test_padding_at_which_a_loss_is_undefined_leaves_the_gradient_as_it_is(padding):
    x, y = np.array([1.0, 2.0, np.nan]), np.array([2.0, 3.0, padding])

    def slope(rows, **options):
        def loss(w):
            given = lambda rows: w * jnp.log(rows), x[:rows], y[:rows]
            return o.irm_loss(*given, weight=2.0, domains=np.zeros(rows, int), **options)

        return jax.grad(loss)(0.7)

    def squared_log(out, y):
        return (out - jnp.log(y)) ** 2

    padded = slope(3, loss=squared_log, weights=np.array([1.0, 1.0, 0.0]))
    assert np.isfinite(padded)
    assert_allclose(padded, slope(2, loss=squared_log))


def test_labels_may_be_of_a_type_that_cannot_count_the_classes():
    labels = np.array([[0, 200]], np.uint8)
    assert_allclose(o.erm_loss(lambda x: x, np.zeros((1, 2, 256)), labels), np.log(256))


def test_an_absent_domain_keeps_its_delta_and_its_weight():
    x, y, ids, _ = sample(5)
    step = jax.jit(
        lambda d, ids: ascend(
            lambda d: o.dat_loss(network(W), x, y, d, domains=ids), d, eps=0.3, alpha=1.0
        )
    )
    deltas = DELTAS
    for _ in range(20):
        deltas = step(deltas, np.arange(ROWS) % DOMAINS)  # which leaves them on the sphere
        assert_array_equal((step(deltas, ids) == deltas).all(axis=1), [False, False, True, False])
    _, log_q = jax.jit(lambda: o.groupdro_risk(x @ W, y, LOG_Q, eta=1.0, domains=ids))()
    assert log_q[2] == LOG_Q[2]
    assert_allclose(np.exp(log_q).sum(), 1)


@pytest.mark.slow
def test_each_token_counts_by_its_weight():
    logits, y = rng.normal(size=(2, 3, 5, 4)), rng.integers(4, size=(2, 3, 5))
    mask = np.arange(5) < np.array([[5, 1, 0], [2, 3, 4]])[..., None]
    losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), y[..., None], -1)[..., 0]
    expected = [losses[e][mask[e]].mean() for e in range(2)]
    soft = np.where(mask[..., None], np.eye(4)[y], np.nan)
    for labels, loss in [(np.where(mask, y, -1), None), (soft, optax.softmax_cross_entropy)]:
        risks = jax.jit(functools.partial(o.risks, y=labels, weights=mask, loss=loss))
        assert_allclose(risks(logits), expected)
        gradient = jax.grad(lambda z, risks=risks: risks(z).sum())(logits)
        assert_array_equal(np.abs(gradient).sum(axis=-1) > 0, mask)


@pytest.mark.slow
def test_delta_broadcasts_on_the_leaves_that_it_has():
    x = {"image": rng.normal(size=(6, 2, 2, 3)), "age": rng.normal(size=6), "ward": np.arange(6)}
    y, batch = np.arange(6) % 2, {"domains": np.array([0, 0, 0, 0, 1, 1])}

    def f(rows):
        return rows["image"].sum(axis=(1, 2, 3)) + rows["age"] + rows["ward"].astype(float)

    def risk(logits):
        losses = np.logaddexp(0, (1 - 2 * y) * logits)
        return (losses[:4].mean() + losses[4:].mean()) / 2

    deltas = init_deltas(jax.random.key(0), {"image": (2, 3), "ward": None}, 0.5)
    image = (x["image"] + np.asarray(deltas["image"])[batch["domains"]][:, None, None]).clip(-1, 1)
    bounds = {"image": -1}, 1
    found = jax.jit(lambda: o.dat_loss(f, x, y, deltas, clip=bounds, **batch))()
    assert_allclose(found, risk(f(x | {"image": image})))

    # Each value of a channel's δ moves four inputs, and by default the age moves too.
    for shape, reach in [({"image": (3,)}, 4 * 3**0.5), (None, 13**0.5)]:
        attack = functools.partial(o.at_loss, eps=0.1, alpha=1.0, steps=1, delta_shape=shape)
        found = jax.jit(lambda attack=attack: attack(f, x, y, **batch))()
        assert_allclose(found, risk(f(x) + (1 - 2 * y) * 0.1 * reach))


@pytest.mark.slow
def test_a_tree_of_deltas_is_drawn_from_one_ball():
    deltas = init_deltas(jax.random.key(0), {"a": (2000, 1), "b": [(2000, 1, 2)]}, 2.0)
    lengths = np.sqrt(deltas["a"][:, 0] ** 2 + np.square(deltas["b"][0]).sum(axis=(1, 2)))
    assert lengths.max() <= 2
    assert_allclose(np.mean(lengths < 1), 1 / 8, atol=0.02)


def test_mistakes_in_a_flat_batch_are_named_or_give_nan():
    x, y, ids, _ = sample(6, real=True)
    f, flat = network(W), {"domains": ids, "loss": squared}
    assert np.isnan(jax.jit(lambda: o.erm_loss(f, x, y, num_domains=3, **flat))())
    assert jax.jit(lambda: o.erm_loss(f, x, y, weights=np.zeros(ROWS), **flat))() == 0
    with pytest.raises(TypeError, match="needs num_domains"):
        jax.eval_shape(lambda ids: o.erm_loss(f, x, y, domains=ids, loss=squared), ids)
    for loss in (lambda out, y: out[:, :1] - y[None], lambda out, y: squared(out, y).mean()):
        with pytest.raises(ValueError, match="a value for each row"):
            jax.eval_shape(lambda loss=loss: o.erm_loss(f, x, y, domains=ids, loss=loss))
    with pytest.raises(ValueError, match=r"\['imgae'\].*\['image'\]"):
        o.dat_loss(f, {"image": x}, y, {"imgae": DELTAS}, **flat)


@pytest.mark.parametrize("form", ["flat", pytest.param("stacked", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "dat" else pytest.mark.slow) for n in OBJECTIVES]
)
def test_a_mesh_with_explicit_axes_equals_one_device(name, form):
    x, y, ids, weights = sample(7)
    batch, specs = {"x": x, "y": y, "domains": ids, "weights": weights}, [P("data")]
    if form == "stacked":  # which is split by example, and then by domain
        batch = {"x": x.reshape(DOMAINS, -1, 4), "y": y.reshape(DOMAINS, -1)}
        specs = [P(None, "data"), P("data")]
    bounds = {"clip": (-1, np.arange(4.0))}
    options = {"at": bounds, "dat": bounds | {"clamp": 1.0}, "dat penalty": {"delta_shape": (1,)}}

    @jax.jit
    @jax.value_and_grad
    def objective(w, batch):
        return OBJECTIVES[name](network(w), num_domains=DOMAINS, **batch, **options.get(name, {}))

    expected = jax.device_get(objective(W, batch))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        for spec in specs:
            assert_same(objective(W, jax.device_put(batch, spec)), expected)


@pytest.mark.slow
def test_explicit_axes_take_a_weight_for_each_token():
    logits, y, weights = (
        rng.normal(size=(8, 5, 3)),
        rng.integers(3, size=(8, 5)),
        rng.random((8, 5)),
    )
    batch = {"logits": logits, "y": y, "weights": weights, "domains": np.arange(8) % 2}
    penalty = jax.jit(functools.partial(o.irm_penalty, num_domains=2))
    expected = jax.device_get(penalty(**batch))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        assert_allclose(penalty(**jax.device_put(batch, P("data"))), expected)


@pytest.mark.slow
def test_explicit_axes_need_no_jit_nor_a_mesh_that_is_set_nor_split_domains():
    x, y, ids, _ = sample(8)
    mesh, f = jax.make_mesh((2, 2), ("data", "model")), network(W)
    split = jax.device_put((x, y, ids), NamedSharding(mesh, P("data")))
    expected = o.dat_loss(f, x, y, DELTAS, domains=ids)
    assert_allclose(o.dat_loss(f, *split[:2], DELTAS, domains=split[2]), expected)
    with jax.set_mesh(mesh):
        assert_allclose(o.dat_loss(f, *split[:2], DELTAS, domains=ids), expected)
