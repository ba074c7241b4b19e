"""What the processes of one run tell each other. A process that is alone talks to nobody.

Every process must call these functions at the same point, and in the same order.
"""

import math
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

LONGEST_PIECE = 2**24  # bytes; each length of a message costs a compilation


def several() -> bool:
    """Return whether the run is split over several processes."""
    return jax.process_count() > 1


def leading() -> bool:
    """Return whether this is process 0, which alone reads and writes the study's folder."""
    return jax.process_index() == 0


def largest(*numbers: int) -> list[int]:
    """Return, for each of the numbers, the largest that any process passes."""
    if not several():
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def meet() -> None:
    """Wait until every process has come to this point."""
    largest(0)


def from_leader(message: Any = None) -> Any:
    """Return process 0's message, which may nest arrays and plain values in dicts and lists."""
    if not several():
        return message
    packed = serialization.msgpack_serialize(message) if leading() else b""
    announced = np.array(divmod(len(packed), 2**20), np.int32)
    megabytes, rest = multihost_utils.broadcast_one_to_all(announced)
    size = int(megabytes) * 2**20 + int(rest)
    length = min(LONGEST_PIECE, max(2**12, 2 ** size.bit_length()))
    padded = packed.ljust(math.ceil(size / length) * length)
    pieces = np.frombuffer(padded, np.uint8).reshape(-1, length)
    received = b"".join(multihost_utils.broadcast_one_to_all(piece).tobytes() for piece in pieces)
    return serialization.msgpack_restore(received[:size])
