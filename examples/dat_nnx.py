"""DAT with a Flax NNX model that has batch norm."""

import jax
import numpy as np
import optax
from flax import nnx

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


rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(8, 32, rngs=rngs),
    nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
    nnx.relu,
    nnx.Linear(32, 2, rngs=rngs),
)
optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
deltas = init_deltas(jax.random.key(1), (3, 8), EPS)


@nnx.jit
def step(model, optimiser, deltas, x, y):
    graph, params, stats = nnx.split(model, nnx.Param, ...)

    def loss(params, deltas):
        def f(rows):  # pure: batch norm updates a copy, whose statistics leave as aux
            copy = nnx.merge(graph, params, stats, copy=True)
            return copy(rows), nnx.state(copy, nnx.Not(nnx.Param))

        return dat_loss(f, x, y, deltas, has_aux=True)

    deltas = ascend(lambda d: loss(params, d), deltas, eps=EPS, alpha=ALPHA, has_aux=True)
    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params, deltas)
    nnx.update(model, stats)
    optimiser.update(model, grads)
    return deltas, value


for i in range(201):
    deltas, value = step(model, optimiser, deltas, *sample([0, 1, 2]))
    if i % 50 == 0:
        print(f"step {i:3}  DAT loss {value:.3f}")

(x,), (y,) = sample([3], examples=1000)
model.eval()
logits = model(x)
print(f"accuracy in an unseen domain {(logits.argmax(axis=1) == y).mean():.1%}")
