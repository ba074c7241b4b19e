import jax.numpy as jnp


def test_flax_nnx_works_on_the_installed_jax():
    """It uses JAX's private names, so a pair that pip accepts can fail where Linen works."""
    from flax import nnx

    layer = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    assert layer(jnp.array([2.0, 3.0])).item() == 5
