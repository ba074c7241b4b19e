"""Compiling a run's programs from shapes alone, which any thread can do before the run starts."""

import functools
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from datjax.algorithms.base import HParams
from datjax.training import step
from datjax.training.loader import Examples, Loader
from datjax.training.step import Program, Steps

KEPT = 12  # compiled steps; a long search has hundreds, which JAX would all keep


class Compiled(NamedTuple):
    """The functions of `step`, with their program bound."""

    start: jax.stages.Compiled
    advance: jax.stages.Compiled
    length: int  # steps in a call of `advance`


def compile_run(
    program: Program,
    hp: HParams,
    loader: Loader,
    pretrained: Mapping[str, Any] | None,
    interval: int,
    steps_per_call: int | None,
) -> Compiled:
    """Waits, and does no work twice, if another thread is compiling the same."""

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        return _shaped(np.shape(leaf), np.asarray(leaf).dtype, program.placement.sharding())

    leaves, structure = jax.tree.flatten((hp, pretrained, loader.examples))
    signature = program, loader.resident, interval, steps_per_call
    with _looking_up:
        slot = _slot(*signature, structure, *map(shape_of, leaves))
    with slot.lock:
        if slot.compiled is None:
            shapes = jax.tree.map(shape_of, (hp, pretrained, loader.examples))
            slot.compiled = _compile(*signature, *shapes)
        return slot.compiled


@dataclass
class _Slot:
    lock: Any = field(default_factory=threading.Lock)
    compiled: Compiled | None = None


_looking_up = threading.Lock()


@functools.lru_cache(maxsize=KEPT)
def _slot(*signature: Any) -> _Slot:
    return _Slot()


def _shaped(shape: tuple[int, ...], dtype: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _compile(
    program: Program,
    resident: bool,
    interval: int,
    steps_per_call: int | None,
    hp: HParams,
    pretrained: Any,
    data: Examples,
) -> Compiled:
    """JAX keeps what it compiles for as long as the function lives, so these are new functions."""
    placement = program.placement
    whole, split = placement.sharding(), placement.sharding(axis=1)
    key = _shaped((), jax.eval_shape(jax.random.key, 0).dtype, whole)
    start = jax.jit(functools.partial(step.start, program)).lower(hp, key, pretrained)
    carry = jax.tree.map(lambda leaf: _shaped(leaf.shape, leaf.dtype, whole), start.out_info)

    length = steps_per_call or placement.steps_per_call(interval, carry.state.params)
    rows = length, hp.batch_size, program.task.num_domains
    streamed = jax.tree.map(lambda leaf: _shaped(rows + leaf.shape[1:], leaf.dtype, split), data)
    steps = Steps(
        examples=_shaped(rows, np.int32, split) if resident else streamed,
        share=_shaped((length,), np.float32, whole),
        real=_shaped((length,), np.bool_, whole),
    )
    advance = jax.jit(functools.partial(step.advance, program), donate_argnames="carry").lower(
        hp, key, data if resident else None, carry, steps
    )
    return Compiled(start.compile(), advance.compile(), length)
