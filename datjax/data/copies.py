"""Examples that occur in more than one domain.

An image, a recording or a text that occurs twice is a copy, and stays out of training wherever it
is tested on. Two rows of a table can be equal by chance, so those are only counted.
"""

import hashlib
from collections.abc import Iterable

import numpy as np


def digest(content: bytes) -> int:
    """Return 64 bits that tell `content` from any other, in every process."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def digests(contents: Iterable[bytes]) -> np.ndarray:
    """Return the digest of each of `contents`."""
    return np.fromiter(map(digest, contents), np.uint64)


def in_several_domains(identities: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose identity also occurs in another domain."""
    _, first, number = np.unique(identities, return_index=True, return_inverse=True)
    return np.isin(number, number[domain != domain[first][number]])


def has_highest_rank(identities: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose identity occurs in no row of a higher rank."""
    distinct, number = np.unique(identities, return_inverse=True)
    highest = np.zeros(len(distinct), rank.dtype)
    np.maximum.at(highest, number, rank)
    return rank == highest[number]
