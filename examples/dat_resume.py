"""DAT on four devices, saved with Orbax and resumed, against an unbroken run on one device.

The NNX network has batch norm and dropout. On a CPU, the four devices are virtual.
"""

import tempfile

import jax
import made_up
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from datjax import steps

jax.config.update("jax_num_cpu_devices", 4)

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(8, 32, use_bias=False, rngs=rngs),
    nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
    nnx.gelu,
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(32, 2, rngs=rngs),
)
method = steps.dat(model, optax.adam(1e-2), eps=1.0, alpha=0.25)
step = jax.jit(method.step)


def start(mesh):
    """Return the first state, whole on each device."""
    state = method.init(jax.random.key(1), model, delta_shape=made_up.DELTA_SHAPE)
    return jax.device_put(state, NamedSharding(mesh, P()))


def train(mesh, state, until):
    """Go on from the state's step. Each device gets its share of every domain's examples."""
    with jax.set_mesh(mesh):
        for i in range(int(state.step), until):
            x, y = jax.device_put(made_up.sample(i), P(None, "data"))
            # Virtual CPU devices can deadlock when many steps are queued.
            state, metrics = jax.block_until_ready(step(state, x, y))
            made_up.log(i, metrics)
    return state


four, one = (jax.make_mesh((n,), ("data",), devices=jax.devices()[:n]) for n in (4, 1))
with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(f"{folder}/state", train(four, start(four), until=50))
    checkpointer.wait_until_finished()
    state = train(four, checkpointer.restore(f"{folder}/state", start(four)), until=101)
print("and unbroken, on one device:")
unbroken = train(one, start(one), until=101)

state, unbroken = jax.device_get((state, unbroken))
gaps = jax.tree.map(lambda a, b: np.abs(np.float64(a) - b).max(), state, unbroken)
print(f"largest difference between the two states {max(jax.tree.leaves(gaps)):.1e}")
made_up.score(lambda x: steps.predict(model, state, x))
