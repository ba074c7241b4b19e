"""Named places in a network, at which an algorithm can read or change the activations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jax import Array

Edit = Callable[[str, Array], Array]
# It is set only while a network is traced, so that no module has to pass it down to its parts.
_edit: ContextVar[Edit | None] = ContextVar("edit", default=None)


def place(name: str, x: Array) -> Array:
    """Mark activations `[example, ..., channel]` in a Linen or NNX network, and return them.

    An algorithm such as MixStyle may change them here. Call it outside `jit`, `scan` and `remat`.
    """
    edit = _edit.get()
    return x if edit is None else edit(name, x).astype(x.dtype)


@contextmanager
def editing(edit: Edit | None) -> Iterator[None]:
    """Pass the activations at each place through `edit`, in any network traced within."""
    token = _edit.set(edit)
    try:
        yield
    finally:
        _edit.reset(token)
