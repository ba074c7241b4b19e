"""DAT under `pmap`: every device takes its own examples of every domain, and all keep one δ.

To try several devices on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/dat_pmap.py
"""

import functools

import jax
import numpy as np
import optax

from datjax.objectives import dat_loss
from datjax.perturbations import ascend, init_deltas

EPS, ALPHA = 1.0, 0.25
rng = np.random.default_rng(0)
backgrounds = rng.normal(size=(4, 1, 8)) * (np.arange(8) > 0)


def sample(domains, examples=64):
    """The first feature carries the label. The others carry the domain's background."""
    y = rng.integers(2, size=(len(domains), examples))
    x = backgrounds[domains] + rng.normal(size=(*y.shape, 8))
    x[..., 0] += 4 * y - 2
    return x, y


def model(params, rows):
    return jax.nn.relu(rows @ params["hidden"]) @ params["out"]


def stack(trees):
    """One tree for each device, as `pmap` takes them."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


devices, optimiser = jax.local_device_count(), optax.adam(1e-2)
params = {"hidden": rng.normal(size=(8, 32)) / 3, "out": rng.normal(size=(32, 2)) / 6}
deltas = init_deltas(jax.random.key(1), (3, 8), EPS)
params, opt_state, deltas = stack([(params, optimiser.init(params), deltas)] * devices)


@functools.partial(jax.pmap, axis_name="devices")
def step(params, opt_state, deltas, x, y):
    def loss(params, deltas):
        return dat_loss(lambda rows: model(params, rows), x, y, deltas)

    deltas = ascend(lambda d: loss(params, d), deltas, eps=EPS, alpha=ALPHA, axis_name="devices")
    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(params, deltas), "devices")
    updates, opt_state = optimiser.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, deltas, value


for i in range(201):
    x, y = stack([sample([0, 1, 2]) for _ in range(devices)])
    params, opt_state, deltas, value = step(params, opt_state, deltas, x, y)
    value.block_until_ready()  # virtual CPU devices can deadlock when many steps are queued
    if i % 50 == 0:
        print(f"step {i:3}  DAT loss {np.mean(value):.3f}")

(x,), (y,) = sample([3], examples=1000)
logits = model(jax.tree.map(lambda leaf: leaf[0], jax.device_get(params)), x)
print(f"accuracy in an unseen domain {(logits.argmax(axis=1) == y).mean():.1%}")
