"""Where a run computes: its devices, and what suits them."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from datjax.errors import UserError

EXAMPLES, SPARE = "examples", "spare"
MOST_STEPS_PER_CALL = 50  # enough to hide the host's work, and few enough to stop soon
RESIDENT_SHARE = 0.4  # of a device's memory
RESIDENT_ON_CPU = 2**28  # bytes; more stays in its memory-mapped file


@dataclass(frozen=True)
class Placement:
    """Everything is replicated on all devices, except batches, which are split by example."""

    mesh: Mesh

    @property
    def devices(self) -> list[Any]:
        return list(self.mesh.devices.flat)

    @property
    def accelerated(self) -> bool:
        return self.devices[0].platform != "cpu"

    @property
    def shards(self) -> int:
        """Return the number of parts into which a batch is split."""
        return self.mesh.shape[EXAMPLES]

    def __str__(self) -> str:
        return f"{len(self.devices)} × {self.devices[0].device_kind}"

    def for_batch(self, size: int) -> "Placement":
        """Arrange the devices to split over a divisor of `size`. Spare ones repeat the work."""
        shards = math.gcd(size, len(self.devices))
        return Placement(Mesh(self.mesh.devices.reshape(shards, -1), (EXAMPLES, SPARE)))

    def sharding(self, axis: int | None = None) -> NamedSharding:
        """Return the sharding that splits along `axis`, or that replicates if there is none."""
        spec = () if axis is None else (*[None] * axis, EXAMPLES)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def put(self, tree: Any, axis: int | None = None) -> Any:
        """Put host arrays on the devices. With several hosts, each gives its own part."""
        sharding = self.sharding(axis)
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__), tree
        )

    def constrain(self, tree: Any, axis: int | None = None) -> Any:
        """Place arrays as `put` does, inside a compiled function."""
        return jax.lax.with_sharding_constraint(tree, self.sharding(axis))

    def steps_per_call(self, interval: int, params: Any) -> int:
        """Choose the length of the compiled loop, for this many steps between evaluations."""
        if self.accelerated:
            # A call always computes its whole length there, so the calls should fill the interval.
            return math.ceil(interval / math.ceil(interval / MOST_STEPS_PER_CALL))
        # On a CPU, a convolution's gradient is up to 50 times slower inside a loop.
        if any(leaf.ndim > 2 for leaf in jax.tree.leaves(params)):
            return 1
        return MOST_STEPS_PER_CALL  # of which a call takes only as many as it is told

    def holds(self, data: np.ndarray) -> bool:
        """Return whether `data` are small enough to stay on the devices."""
        limit = self._memory("bytes_limit")
        return data.nbytes <= (RESIDENT_SHARE * limit if limit else RESIDENT_ON_CPU)

    def peak_gigabytes(self) -> float:
        return self._memory("peak_bytes_in_use") / 2**30

    def _memory(self, key: str) -> int:
        return (self.mesh.local_devices[0].memory_stats() or {}).get(key, 0)


def on_devices(count: int | None = None) -> Placement:
    """Return a placement on the first `count` devices, or on all of them."""
    devices = jax.devices()
    if count is not None and not 1 <= count <= len(devices):
        raise UserError(f"Cannot use {count} devices: JAX finds {len(devices)}.")
    return Placement(Mesh(np.array(devices[:count])[:, None], (EXAMPLES, SPARE)))
