"""What the processes of one run tell each other. A process that is alone talks to nobody.

Every process must call these functions at the same point, and in the same order.
"""

from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

LONGEST_PIECE = 2**24  # bytes; each length of a message costs a compilation


def several() -> bool:
    return jax.process_count() > 1


def leading() -> bool:
    """Process 0 alone reads and writes the study's folder."""
    return jax.process_index() == 0


def largest(*numbers: int) -> list[int]:
    """Of each number, the largest that any process gives."""
    if not several():
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def meet() -> None:
    largest(0)


def from_leader(message: Any = None) -> Any:
    """Process 0's message: dictionaries and lists of arrays and plain values."""
    if not several():
        return message
    packed = serialization.msgpack_serialize(message) if leading() else b""
    announced = np.array(divmod(len(packed), 2**20), np.int32)
    megabytes, rest = multihost_utils.broadcast_one_to_all(announced)
    size = int(megabytes) * 2**20 + int(rest)
    length = min(LONGEST_PIECE, max(2**12, 2 ** size.bit_length()))
    pieces = np.frombuffer(packed.ljust(-(-size // length) * length), np.uint8).reshape(-1, length)
    received = b"".join(multihost_utils.broadcast_one_to_all(piece).tobytes() for piece in pieces)
    return serialization.msgpack_restore(received[:size])
