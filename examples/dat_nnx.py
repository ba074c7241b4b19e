"""DAT with a Flax NNX model that has batch norm and dropout."""

import jax
import made_up
import optax
from flax import nnx

from datjax import steps

rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Linear(8, 32, rngs=rngs),
    nnx.BatchNorm(32, momentum=0.9, rngs=rngs),
    nnx.relu,
    nnx.Dropout(0.1, rngs=rngs),
    nnx.Linear(32, 2, rngs=rngs),
)

method = steps.dat(model, optax.adam(1e-2), eps=1.0, alpha=0.25)
state = method.init(jax.random.key(1), model, delta_shape=made_up.DELTA_SHAPE)
step = jax.jit(method.step)
for i in range(201):
    state, metrics = step(state, *made_up.sample(i))
    made_up.log(i, metrics)

nnx.update(model, state.params, state.model_state)
model.eval()
made_up.score(model)
