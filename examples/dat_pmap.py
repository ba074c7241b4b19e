"""DAT under `pmap`: every device takes its own examples of every domain, and all keep one δ.

To try several devices on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/dat_pmap.py
"""

import jax
import made_up
import numpy as np
import optax

from datjax import steps


def apply(params, x):
    return jax.nn.relu(x @ params["hidden"]) @ params["out"]


def stack(trees):
    """Join one tree for each device, as `pmap` takes them."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


rng, devices = np.random.default_rng(0), jax.local_device_count()
params = {"hidden": rng.normal(size=(8, 32)) / 3, "out": rng.normal(size=(32, 2)) / 6}

method = steps.dat(apply, optax.adam(1e-2), eps=1.0, alpha=0.25, axis_name="devices")
state = stack([method.init(jax.random.key(1), params, delta_shape=made_up.DELTA_SHAPE)] * devices)
step = jax.pmap(method.step, axis_name="devices")
for i in range(201):
    x, y = stack([made_up.sample([i, device]) for device in range(devices)])
    # Virtual CPU devices can deadlock when many steps are queued.
    state, metrics = jax.block_until_ready(step(state, x, y))
    made_up.log(i, metrics)

params = jax.tree.map(lambda leaf: leaf[0], jax.device_get(state.params))
made_up.score(lambda x: apply(params, x))
