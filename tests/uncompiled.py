"""Compiling is nearly all the cost of a tiny program that runs a few times."""

import jax
from jax.extend.core import jaxpr_as_fun


def op_by_op(function, static=0):
    """Traces as `jit` does, with so many static arguments first, and runs each operation alone.

    Programs on arrays of the same shapes then share most of their kernels.
    """
    jitted = jax.jit(function, static_argnums=range(static))

    def call(*arguments):
        traced = jitted.trace(*arguments)
        found = jaxpr_as_fun(traced.jaxpr)(*jax.device_put(jax.tree.leaves(arguments[static:])))
        return jax.tree.structure(traced.out_info).unflatten(found)

    return call
