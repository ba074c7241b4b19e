"""DAT with an Equinox model."""

import equinox as eqx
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


model = eqx.nn.MLP(8, 2, width_size=32, depth=1, key=jax.random.key(0))
optimiser = optax.adam(1e-2)
opt_state = optimiser.init(eqx.filter(model, eqx.is_array))
deltas = init_deltas(jax.random.key(1), (3, 8), EPS)


@eqx.filter_jit
def step(model, opt_state, deltas, x, y):
    def loss(model, deltas):
        return dat_loss(jax.vmap(model), x, y, deltas)

    deltas = ascend(lambda d: loss(model, d), deltas, eps=EPS, alpha=ALPHA)
    value, grads = eqx.filter_value_and_grad(loss)(model, deltas)
    updates, opt_state = optimiser.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, deltas, value


for i in range(201):
    model, opt_state, deltas, value = step(model, opt_state, deltas, *sample([0, 1, 2]))
    if i % 50 == 0:
        print(f"step {i:3}  DAT loss {value:.3f}")

(x,), (y,) = sample([3], examples=1000)
logits = jax.vmap(model)(x)
print(f"accuracy in an unseen domain {(logits.argmax(axis=1) == y).mean():.1%}")
