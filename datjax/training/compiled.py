"""Calling a function as a compiled program, which runs and processes share."""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax

from datjax.support.timing import phase
from datjax.training.compile_cache import compiling
from datjax.training.placement import Placement

KEPT = 48  # programs; a search under a preset has hundreds, which JAX would all keep


class Static(Protocol):
    """This is the hashable first argument of a function, which shapes its program."""

    def __hash__(self) -> int: ...

    @property
    def placement(self) -> Placement: ...


class Options(NamedTuple):
    """These say how a function is compiled."""

    donate: tuple[int, ...] = ()  # the arguments that are updated in place
    once: bool = False  # it runs so seldom that optimising it fully would cost more than it saves


def call(function: Callable[..., Any], static: Static, *arguments: Any, **options: Any) -> Any:
    """Compute `function(static, *arguments)` with a program that is compiled under `Options`."""
    return compiled(function, static, *arguments, **options)(*arguments)


def compiled(
    function: Callable[..., Any], static: Static, *arguments: Any, **options: Any
) -> jax.stages.Compiled:
    """Return the program for arguments like these. Those on the host will be replicated."""
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple((leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)) for leaf in leaves)
    return _compile(function, static, Options(**options), structure, shapes)


@functools.lru_cache(maxsize=KEPT)
def _compile(
    function: Callable[..., Any],
    static: Static,
    options: Options,
    structure: Any,
    shapes: tuple[tuple[Any, Any, Any], ...],
) -> jax.stages.Compiled:
    """Compile a function for these shapes, unless this process or the cache on disk has it."""

    def abstract(shape: Any, dtype: Any, sharding: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding or static.placement.sharding())

    with phase("compiling"):
        # JAX keeps what it compiles for as long as the function lives, so this is a new function.
        bound = jax.jit(functools.partial(function, static), donate_argnums=options.donate)
        lowered = bound.lower(*structure.unflatten(abstract(*leaf) for leaf in shapes))
        with compiling(hashlib.sha256(lowered.as_text().encode()).hexdigest()):
            return lowered.compile(_compiler_options(options, static.placement))


def _compiler_options(options: Options, placement: Placement) -> dict[str, Any]:
    """Return XLA's options, which lower its effort for a program that runs once on a CPU.

    That halves the time to compile a network's random weights. The user's own level wins.
    """
    level = "xla_backend_optimization_level"
    full = placement.accelerated or not options.once or level in os.environ.get("XLA_FLAGS", "")
    return {} if full else {level: 1}
