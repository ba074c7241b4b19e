"""Loops that are written out where XLA would run them slowly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from datjax.core.batches import PyTree

# Up to this many turns are written out: on a CPU, a convolution's gradient is slow in a loop.
UNROLLED = 8


def iterate(update: Callable[[Any], Any], start: Any, times: int) -> Any:
    """Apply `update` to `start` so many times, in a compiled loop where that is fast."""
    # XLA's CPU backend runs a convolution's gradient 10 to 50 times slower inside a loop.
    # Unrolling by 1 keeps the loop, even one of a single pass.
    unroll = max(times, 2) if jax.default_backend() == "cpu" else 1
    return jax.lax.fori_loop(0, times, lambda _, value: update(value), start, unroll=unroll)


def in_turn(turn: Callable[[Any, Any], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
    """Call `turn(carry, index) -> (carry, result)` for each index below `count`.

    Like `jax.lax.scan`, this returns the last carry and the stacked results.
    """
    if count > UNROLLED:
        return jax.lax.scan(turn, carry, jnp.arange(count))
    results = []
    for index in range(count):
        carry, result = turn(carry, index)
        results.append(result)
    return carry, stack(results)


def stack(trees: list[PyTree]) -> PyTree:
    """Join trees of one structure along a new first axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def member(tree: PyTree, index: Any) -> PyTree:
    """Return one of the trees that `stack` joined."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
