"""DAT with a Flax Linen model that has batch norm."""

import flax.linen as nn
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


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(32)(x))
        return nn.Dense(2)(nn.relu(x))


model, optimiser = Net(), optax.adam(1e-2)
variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 8)))
params, stats = variables["params"], {"batch_stats": variables["batch_stats"]}
opt_state = optimiser.init(params)
deltas = init_deltas(jax.random.key(1), (3, 8), EPS)


@jax.jit
def step(params, stats, opt_state, deltas, x, y):
    def loss(params, deltas):
        def f(rows):
            return model.apply({"params": params, **stats}, rows, mutable="batch_stats")

        return dat_loss(f, x, y, deltas, has_aux=True)

    # The ascent drops its batch statistics; the descent keeps them.
    deltas = ascend(lambda d: loss(params, d), deltas, eps=EPS, alpha=ALPHA, has_aux=True)
    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params, deltas)
    updates, opt_state = optimiser.update(grads, opt_state)
    return optax.apply_updates(params, updates), stats, opt_state, deltas, value


for i in range(201):
    x, y = sample([0, 1, 2])
    params, stats, opt_state, deltas, value = step(params, stats, opt_state, deltas, x, y)
    if i % 50 == 0:
        print(f"step {i:3}  DAT loss {value:.3f}")

(x,), (y,) = sample([3], examples=1000)
logits = model.apply({"params": params, **stats}, x, train=False)
print(f"accuracy in an unseen domain {(logits.argmax(axis=1) == y).mean():.1%}")
