"""DAT with a Flax Linen model that has batch norm and dropout."""

import flax.linen as nn
import jax
import made_up
import optax

from datjax import steps


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(32)(x))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


model = Net()
variables = jax.jit(model.init)(jax.random.key(0), jax.numpy.zeros((1, 8)))

method = steps.dat(model, optax.adam(1e-2), eps=1.0, alpha=0.25)
state = method.init(jax.random.key(1), variables, delta_shape=made_up.DELTA_SHAPE)
step = jax.jit(method.step)
for i in range(201):
    state, metrics = step(state, *made_up.sample(i))
    made_up.log(i, metrics)

variables = state.params | state.model_state
made_up.score(lambda x: model.apply(variables, x))
