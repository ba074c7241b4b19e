"""What lies beneath the public mathematics. It is internal, and needs only JAX and chex."""
