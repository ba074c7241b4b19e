"""Calling a function as a compiled program, which runs and processes share."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, Protocol

import jax

from datjax.timing import phase
from datjax.training.compile_cache import compiling
from datjax.training.placement import Placement

KEPT = 48  # programs; a search under a preset has hundreds, which JAX would all keep


class Static(Protocol):
    """The hashable first argument of a function, which shapes its program."""

    def __hash__(self) -> int: ...

    @property
    def placement(self) -> Placement: ...


def call(function: Callable[..., Any], static: Static, *arguments: Any, donate: int = -1) -> Any:
    """`function(static, *arguments)`. The argument at `donate`, if any, is updated in place."""
    return compiled(function, static, *arguments, donate=donate)(*arguments)


def compiled(
    function: Callable[..., Any], static: Static, *arguments: Any, donate: int = -1
) -> jax.stages.Compiled:
    """For arguments like these. Those on the host are replicated."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) for leaf in leaves)
    return _compile(function, static, donate, structure, shapes)


@functools.lru_cache(maxsize=KEPT)
def _compile(
    function: Callable[..., Any],
    static: Static,
    donate: int,
    structure: Any,
    shapes: tuple[tuple[Any, Any, Any], ...],
) -> jax.stages.Compiled:
    def abstract(shape: Any, dtype: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding or static.placement.sharding())

    with phase("compiling"):
        # JAX keeps what it compiles for as long as the function lives, so this is a new function.
        bound = jax.jit(
            functools.partial(function, static), donate_argnums=[donate] * (donate >= 0)
        )
        lowered = bound.lower(*structure.unflatten(abstract(*leaf) for leaf in shapes))
        with compiling(hashlib.sha256(lowered.as_text().encode()).hexdigest()):
            return lowered.compile()
