"""DAT with an Equinox model, and with momentum for δ."""

import equinox as eqx
import jax
import made_up
import optax

from datjax import steps
from datjax.perturbations import projected_ascent

model = eqx.nn.MLP(8, 2, width_size=32, depth=1, key=jax.random.key(0))

ascent = optax.chain(optax.trace(0.5), projected_ascent(eps=1.0, alpha=0.25))
method = steps.dat(model, optax.adam(1e-2), eps=1.0, ascent=ascent)
state = method.init(jax.random.key(1), model, delta_shape=made_up.DELTA_SHAPE)
step = jax.jit(method.step)
for i in range(201):
    state, metrics = step(state, *made_up.sample(i))
    made_up.log(i, metrics)

model = eqx.combine(state.params, model)
made_up.score(jax.vmap(model))
