"""DAT for a Flax NNX regression model, on flat batches in which domains are unequal or absent."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from datjax.objectives import dat_loss
from datjax.perturbations import ascend, init_deltas

EPS, ALPHA, SITES = 0.1, 0.02, 4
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
optimiser = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(0.02, 600)), wrt=nnx.Param)
deltas = init_deltas(jax.random.key(1), {"readings": (SITES, 6)}, EPS)  # `kind` does not move


@nnx.jit
def step(model, optimiser, deltas, x, y, site):
    def loss(model, deltas):
        return dat_loss(model, x, y, deltas, domains=site, loss=optax.huber_loss)

    deltas = ascend(lambda d: loss(model, d), deltas, eps=EPS, alpha=ALPHA)
    value, grads = nnx.value_and_grad(loss)(model, deltas)
    optimiser.update(model, grads)
    return deltas, value


for i in range(601):
    site = rng.choice(SITES, 64, p=[0.6, 0.3, 0.08, 0.02])
    deltas, value = step(model, optimiser, deltas, *sample(site), site)
    if i % 200 == 0:
        print(f"step {i:3}  DAT loss {value:.3f}")

x, y = sample(np.full(1000, SITES))
print(f"mean absolute error in an unseen domain {jnp.abs(model(x) - y).mean():.3f}")
