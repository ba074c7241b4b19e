"""What lies beneath the public mathematics. It is internal, and imports only JAX and chex."""
