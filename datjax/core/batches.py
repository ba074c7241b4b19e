"""How a batch's examples make up domains, so that each formula serves every form of batch."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

PyTree = Any
Model = Callable[[PyTree], Any]
SHAPES = "a batch must be [domain, example, ...], or [row, ...] with domains=[row]"
FILLING = 0.5  # of padding: a logarithm, a quotient and a norm all have a slope there


class Layout(NamedTuple):
    """Arrays of the examples begin with `shape`. Those of the domains begin with `size`."""

    shape: tuple[int, ...]  # (domain, example), or (row,)
    size: int  # the number of domains, with any that are absent
    domains: Array | None = None  # of each row of a flat batch
    weights: Array | None = None  # of each example, or of each of its tokens
    axis_name: Hashable | None = None

    @property
    def is_even(self) -> bool:
        """Every domain has as many examples, and all weigh the same."""
        return self.domains is None and self.weights is None

    # Examples and rows

    def rows(self, tree: PyTree) -> PyTree:
        """As `[n, ...]`. Example-major rows keep a batch that is sharded over examples sharded."""
        if self.domains is not None:
            return tree
        rows = math.prod(self.shape)
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1).reshape(rows, *leaf.shape[2:]), tree)

    def examples(self, rows: PyTree) -> PyTree:
        """The inverse of `rows`."""

        def restored(leaf: Array) -> Array:
            chex.assert_axis_dimension(leaf, 0, math.prod(self.shape))
            leaf = leaf.reshape(*self.shape[::-1], *leaf.shape[1:])
            return leaf.swapaxes(0, len(self.shape) - 1)

        return jax.tree.map(restored, rows)

    def outputs(self, f: Model, x: PyTree, has_aux: bool = False) -> tuple[PyTree, Any]:
        """One call of `f` on all of `x`: its output for each example, and `aux` or None."""
        self.check(x)
        result = f(self.rows(self.finite(x)))
        if has_aux and not isinstance(result, tuple):
            raise TypeError("With has_aux=True, f must return (logits, aux).")
        rows, aux = result if has_aux else (result, None)
        return self.examples(rows), aux

    def check(self, tree: PyTree) -> None:
        for leaf in jax.tree.leaves(tree):
            chex.assert_shape(leaf, (*self.shape, ...), custom_message=SHAPES)

    # Padding

    def finite(self, tree: PyTree) -> PyTree:
        """Without what is not finite in the padding, since a gradient of 0 × NaN is NaN."""
        if self.weights is None:
            return tree

        def cleaned(leaf: Array) -> Array:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return leaf
            return jnp.where(self._counts(leaf) | jnp.isfinite(leaf), leaf, FILLING)

        return jax.tree.map(cleaned, tree)

    def detached(self, tree: PyTree) -> PyTree:
        """No gradient returns to an example of padding, not even a NaN from its loss."""
        if self.weights is None:
            return tree
        counts = self._weighted_examples()
        return jax.tree.map(
            lambda leaf: jnp.where(leading(counts, leaf), leaf, jax.lax.stop_gradient(leaf)), tree
        )

    def _counts(self, like: Array) -> Array:
        """Whether each entry of `like` belongs to a token, or else an example, with a weight."""
        assert self.weights is not None
        counts = self.weights.astype(bool)
        if like.shape[: counts.ndim] != counts.shape:
            counts = self._weighted_examples()
        return leading(counts, like)

    def _weighted_examples(self) -> Array:
        """Whether each example, or any of its tokens, has a weight."""
        assert self.weights is not None
        return self.weights.astype(bool).any(axis=self._within(self.weights))

    def _within(self, values: Array) -> tuple[int, ...]:
        return tuple(range(len(self.shape), values.ndim))

    # Means

    def over_tokens(self, values: Array) -> Array:
        """One value for each example, where there may be one for each of its tokens."""
        if self.weights is None or self.weights.ndim == len(self.shape):
            return values.mean(axis=self._within(values)) if self._within(values) else values
        message = "weights for tokens need a loss for each token"
        chex.assert_shape(values, (*self.weights.shape, ...), custom_message=message)
        weights = jnp.broadcast_to(leading(self.weights.astype(values.dtype), values), values.shape)
        within = self._within(values)
        return ratio(_weighted(weights, values).sum(within), weights.sum(within))

    def example_weights(self, dtype: DTypeLike) -> Array:
        """A row that counts, and whose domain does not exist, has the weight NaN."""
        weights = (
            jnp.ones(self.shape, dtype) if self.weights is None else self.weights.astype(dtype)
        )
        weights = weights.sum(axis=self._within(weights))
        if self.domains is None:
            return weights
        exists = (self.domains >= 0) & (self.domains < self.size)
        return jnp.where(exists | (weights == 0), weights, jnp.nan)

    def sums(self, values: Array) -> Array:
        """Over each domain's examples, on all replicas."""
        if self.domains is None:
            totals = values.sum(axis=1)
        else:
            totals = jax.ops.segment_sum(values, self.domains, self.size, mode="clip")
        return totals if self.axis_name is None else jax.lax.psum(totals, self.axis_name)

    def means(self, values: Array) -> Array:
        """Each domain's weighted mean, which is 0 for an absent one."""
        if self.is_even:
            means = values.mean(axis=1)
            return means if self.axis_name is None else jax.lax.pmean(means, self.axis_name)
        wide = widened(values)
        weights = self.example_weights(wide.dtype)
        totals = self.sums(_weighted(leading(weights, wide), wide))
        return ratio(totals, leading(self.sums(weights), totals))

    def present(self) -> Array | None:
        """Which domains have an example that counts. None is all of them."""
        return None if self.is_even else self.sums(self.example_weights("float32")) != 0

    def mean(self, values: Array) -> Array:
        """The mean over the domains that are present, of each one's weighted mean."""
        return average(self.means(values), self.present())

    def of_examples(self, by_domain: Array) -> Array:
        """Each example's own domain's entry, or something that broadcasts to that."""
        if self.domains is None:
            return by_domain[:, None]
        return jnp.take(jnp.asarray(by_domain), self.domains, axis=0, mode="clip")

    def products(self, values: Array) -> Array:
        """Each domain's weighted mean of the outer products of `[..., feature]` with itself."""
        weights = self.example_weights(values.dtype)
        shares = ratio(weights, self.of_examples(self.sums(weights)))
        if self.domains is None:
            totals = jnp.einsum("eif,eig->efg", shares[..., None] * values, values)
        else:
            own = jax.nn.one_hot(self.domains, self.size, dtype=values.dtype)
            totals = jnp.einsum("ie,if,ig->efg", own, shares[:, None] * values, values)
        return totals if self.axis_name is None else jax.lax.psum(totals, self.axis_name)

    # Other layouts of the same examples

    def halves(self, values: Array) -> list[tuple["Layout", Array]]:
        """The even and the odd examples of each domain, not counting the padding."""
        if self.is_even:
            return [(self, values[:, first::2]) for first in (0, 1)]
        weights = self.example_weights(values.dtype)
        counts = (weights != 0).astype(jnp.int32)
        if self.domains is None:
            rank = counts.cumsum(axis=1)
        else:
            own = jax.nn.one_hot(self.domains, self.size, dtype=jnp.int32)
            rank = (own * (own * counts[:, None]).cumsum(axis=0)).sum(axis=1)
        return [
            (self._replace(weights=jnp.where(rank % 2 == r, weights, 0)), values) for r in (1, 0)
        ]

    def gathered(self, values: Array) -> tuple["Layout", Array]:
        """The examples of all replicas, on each."""
        if self.axis_name is None:
            return self, values
        parts = values, self.domains, self.weights
        axis = len(self.shape) - 1
        values, domains, weights = jax.lax.all_gather(parts, self.axis_name, axis=axis, tiled=True)
        return Layout(values.shape[: axis + 1], self.size, domains, weights), values


def lay_out(
    like: PyTree,
    domains: ArrayLike | None = None,
    num_domains: int | None = None,
    weights: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Layout:
    """Of the batch that `like` is a part of."""
    given = None if weights is None else jnp.asarray(weights)
    if domains is None:
        first = jax.tree.leaves(like)[0]
        chex.assert_shape(first, (num_domains, None, ...), custom_message=SHAPES)
        layout = Layout(first.shape[:2], first.shape[0], None, given, axis_name)
    else:
        numbers = jnp.asarray(domains)
        chex.assert_rank(numbers, 1, custom_message=SHAPES)
        chex.assert_type(numbers, jnp.integer, custom_message="domains must be integers")
        count = _highest(domains) + 1 if num_domains is None else num_domains
        layout = Layout(numbers.shape, count, numbers.astype(jnp.int32), given, axis_name)
    layout.check((like, given))
    return layout


def average(terms: Array, present: Array | None) -> Array:
    """Over the first axis, of the entries that are present. Of none, it is 0."""
    if present is None:
        return terms.mean(axis=0)
    total = jnp.where(leading(present, terms), terms, 0).sum(axis=0)
    return total / jnp.maximum(present.sum(), 1).astype(total.dtype)


def ratio(total: Array, weight: Array) -> Array:
    """0 / 0 is 0, in value and gradient."""
    return total / jnp.where(weight == 0, 1, weight)


def leading(values: Array, like: Array) -> Array:
    """`values` with the rank of `like`, along whose first axes it lies."""
    return jnp.expand_dims(values, tuple(range(values.ndim, like.ndim)))


def widened(values: Array) -> Array:
    """In at least float32."""
    return values.astype(jnp.float64 if values.dtype == jnp.float64 else jnp.float32)


def clipped(x: Array, bounds: Any) -> Array:
    """`x` within `bounds`. On a bound the gradient is whole, where `jnp.clip` halves it."""
    if bounds is None:
        return x
    low, high = (jnp.broadcast_to(jnp.asarray(bound, x.dtype), x.shape) for bound in bounds)
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _weighted(weights: Array, values: Array) -> Array:
    return weights * jnp.where(weights == 0, 0, values)


def _highest(domains: Any) -> int:
    if isinstance(domains, jax.core.Tracer):
        raise TypeError("Under jit, vmap or shard_map, a flat batch needs num_domains.")
    with jax.ensure_compile_time_eval():
        return int(jnp.max(jnp.asarray(domains)))
