"""DAT for a Flax NNX regression model, on flat batches in which domains are unequal or absent."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from datjax import steps

SITES = 4
rng = np.random.default_rng(0)
offsets = rng.normal(size=(SITES + 1, 6)) * (np.arange(6) > 1)


def sample(site):
    """Two readings and the kind of device give the target. The others carry the site's offset."""
    readings, kind = rng.normal(size=(len(site), 6)), rng.integers(2, size=len(site))
    y = np.sin(readings[:, 0]) + readings[:, 1] * (kind - 0.5) + rng.normal(0, 0.1, len(site))
    return {"readings": readings + offsets[site], "kind": kind}, y


class Net(nnx.Module):
    def __init__(self, rngs):
        self.readings, self.kind = nnx.Linear(6, 64, rngs=rngs), nnx.Embed(2, 64, rngs=rngs)
        self.out = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, x):
        return self.out(nnx.gelu(self.readings(x["readings"]) + self.kind(x["kind"])))[:, 0]


model = Net(nnx.Rngs(0))
optimiser = optax.adamw(optax.cosine_decay_schedule(0.02, 600))
method = steps.dat(model, optimiser, eps=0.1, alpha=0.02, loss=optax.huber_loss)
# δ has no leaf `kind`, so that does not move.
state = method.init(jax.random.key(1), model, delta_shape={"readings": (SITES, 6)})
step = jax.jit(method.step)
for i in range(601):
    site = rng.choice(SITES, 64, p=[0.6, 0.3, 0.08, 0.02])
    state, metrics = step(state, *sample(site), domains=site)
    if i % 200 == 0:
        print(f"step {i:3}  DAT loss {metrics['loss']:.3f}")

x, y = sample(np.full(1000, SITES))
error = jnp.abs(steps.predict(model, state, x) - y).mean()
print(f"mean absolute error in an unseen domain {error:.3f}")
