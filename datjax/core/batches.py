"""How a batch's examples make up domains, so that each formula serves every form of batch."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from datjax.core import meshes
from datjax.core.modules import call_network

PyTree = Any
Model = Callable[[PyTree], Any]
SHAPES = "a batch must be [domain, example, ...], or [row, ...] with domains=[row]"
FILLING = 0.5  # of padding: a logarithm, a quotient and a norm all have a slope there


class Layout(NamedTuple):
    """The arrangement of a batch: stacked as `[domain, example, ...]`, or flat as `[row, ...]`.

    An array with an entry for each example begins with the axes `shape`, and one with an entry for
    each domain begins with an axis of length `size`.
    """

    shape: tuple[int, ...]  # (domain, example), or (row,)
    size: int  # the number of domains, with any that are absent
    domains: Array | None = None  # of each row of a flat batch
    weights: Array | None = None  # of each example, or of each of its tokens
    axis_name: Hashable | None = None
    is_split_by_domain: bool = False  # a stacked batch, by an explicit axis of a mesh

    @property
    def is_even(self) -> bool:
        """Tell whether every domain has as many examples, and all weigh the same."""
        return self.domains is None and self.weights is None

    # Examples and rows

    def rows(self, tree: PyTree) -> PyTree:
        """Flatten the examples to `[n, ...]`.

        Each device keeps its own rows: the domains are interleaved, unless the batch is split by
        domain.
        """
        if self.domains is not None:
            return tree

        def flattened(leaf: Array) -> Array:
            leaf = leaf if self.is_split_by_domain else leaf.swapaxes(0, 1)
            return leaf.reshape(math.prod(self.shape), *leaf.shape[2:])

        return jax.tree.map(flattened, tree)

    def examples(self, rows: PyTree) -> PyTree:
        """Undo `rows`."""

        def restored(leaf: Array) -> Array:
            chex.assert_axis_dimension(leaf, 0, math.prod(self.shape))
            if self.is_split_by_domain:
                return leaf.reshape(*self.shape, *leaf.shape[1:])
            leaf = leaf.reshape(*self.shape[::-1], *leaf.shape[1:])
            return leaf.swapaxes(0, len(self.shape) - 1)

        return jax.tree.map(restored, rows)

    def outputs(self, f: Model, x: PyTree, has_aux: bool = False) -> tuple[PyTree, Any]:
        """Call `f` once on all of `x`. Return its output for each example, and `aux` or None."""
        self.check(x)
        result = call_network(f, self.rows(self.finite(x)))
        if has_aux and not isinstance(result, tuple):
            raise TypeError("With has_aux=True, f must return (logits, aux).")
        rows, aux = result if has_aux else (result, None)
        return self.examples(rows), aux

    def check(self, tree: PyTree) -> None:
        """Refuse arrays that do not have an entry for each example."""
        for leaf in jax.tree.leaves(tree):
            chex.assert_shape(leaf, (*self.shape, ...), custom_message=SHAPES)

    # Padding

    def finite(self, tree: PyTree) -> PyTree:
        """Replace what is not finite in the padding, since a gradient of 0 × NaN is NaN."""
        if self.weights is None:
            return tree

        def cleaned(leaf: Array) -> Array:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return leaf
            return jnp.where(self.counts(leaf) | jnp.isfinite(leaf), leaf, FILLING)

        return jax.tree.map(cleaned, tree)

    def detached(self, tree: PyTree) -> PyTree:
        """Stop the gradient at the padding, so that not even a NaN returns from its loss."""
        if self.weights is None:
            return tree
        counts = self._weighted_examples()
        return jax.tree.map(
            lambda leaf: jnp.where(leading(counts, leaf), leaf, jax.lax.stop_gradient(leaf)), tree
        )

    def counts(self, like: Array) -> Array:
        """Tell which entries of `like` belong to a token, or else an example, with a weight."""
        assert self.weights is not None
        counts = self.weights.astype(bool)
        if like.shape[: counts.ndim] != counts.shape:
            counts = self._weighted_examples()
        return leading(counts, like)

    def _weighted_examples(self) -> Array:
        """Tell which examples have a weight, or a token with one."""
        assert self.weights is not None
        return self.weights.astype(bool).any(axis=self._within(self.weights))

    def _within(self, values: Array) -> tuple[int, ...]:
        return tuple(range(len(self.shape), values.ndim))

    # Means

    def over_tokens(self, values: Array) -> Array:
        """Average any values of an example's tokens, to leave one value for each example."""
        if self.weights is None or self.weights.ndim == len(self.shape):
            return values.mean(axis=self._within(values)) if self._within(values) else values
        message = "weights for tokens need a loss for each token"
        chex.assert_shape(values, (*self.weights.shape, ...), custom_message=message)
        weights = meshes.broadcast_like(leading(self.weights, values), values)
        within = self._within(values)
        return ratio(_weighted(weights, values).sum(within), weights.sum(within))

    def example_weights(self, dtype: DTypeLike) -> Array:
        """Return each example's weight. It is NaN for a row whose domain does not exist."""
        weights = (
            jnp.ones(self.shape, dtype) if self.weights is None else self.weights.astype(dtype)
        )
        weights = weights.sum(axis=self._within(weights))
        if self.domains is None:
            return weights
        exists = (self.domains >= 0) & (self.domains < self.size)
        return jnp.where(exists | (weights == 0), weights, jnp.nan)

    def sums(self, values: Array) -> Array:
        """Sum over each domain's examples, on all replicas."""
        if self.domains is None:
            totals = meshes.gathered(values.sum(axis=1))
        else:
            by_domain = functools.partial(jax.ops.segment_sum, num_segments=self.size, mode="clip")
            totals = meshes.summed_over_devices(by_domain, values, self.domains)
        return totals if self.axis_name is None else jax.lax.psum(totals, self.axis_name)

    def means(self, values: Array) -> Array:
        """Return each domain's weighted mean, which is 0 for an absent one."""
        if self.is_even:
            means = meshes.gathered(values.mean(axis=1))
            return means if self.axis_name is None else jax.lax.pmean(means, self.axis_name)
        wide = widened(values)
        weights = self.example_weights(wide.dtype)
        totals = self.sums(_weighted(leading(weights, wide), wide))
        return ratio(totals, leading(self.sums(weights), totals))

    def present(self) -> Array | None:
        """Tell which domains have an example with a weight. None stands for all of them."""
        return None if self.is_even else self.sums(self.example_weights("float32")) != 0

    def mean(self, values: Array) -> Array:
        """Average the weighted means of the domains that are present."""
        return average(self.means(values), self.present())

    def of_examples(self, by_domain: Array) -> Array:
        """Give each example its domain's entry. A stacked batch gets an array that broadcasts."""
        if self.domains is None:
            return by_domain[:, None]
        take = functools.partial(jnp.take, axis=0, mode="clip")
        return meshes.split_like(self.domains, take, jnp.asarray(by_domain), self.domains)

    def products(self, values: Array) -> Array:
        """Return each domain's weighted mean of its examples' outer products with themselves."""
        weights = self.example_weights(values.dtype)
        shares = ratio(weights, self.of_examples(self.sums(weights)))
        formula, factors = "eif,eig->efg", [shares[..., None] * values, values]
        if self.domains is not None:
            own = jax.nn.one_hot(self.domains, self.size, dtype=values.dtype)
            formula, factors = "ie,if,ig->efg", [own, *factors]
        totals = meshes.summed_over_devices(functools.partial(jnp.einsum, formula), *factors)
        return totals if self.axis_name is None else jax.lax.psum(totals, self.axis_name)

    # Other layouts of the same examples

    def halves(self, values: Array) -> list[tuple["Layout", Array]]:
        """Divide each domain's examples into the even and the odd, not counting the padding."""
        values = meshes.gathered(values)
        if self.is_even:
            return [(self, values[:, first::2]) for first in (0, 1)]
        weights, domains = meshes.gathered((self.example_weights(values.dtype), self.domains))
        counts = (weights != 0).astype(jnp.int32)
        if domains is None:
            place = counts.cumsum(axis=1)  # of each example in its domain, from 1
        else:
            own = jax.nn.one_hot(domains, self.size, dtype=jnp.int32)
            place = (own * (own * counts[:, None]).cumsum(axis=0)).sum(axis=1)
        halves = (jnp.where(place % 2 == parity, weights, 0) for parity in (1, 0))
        return [(self._replace(domains=domains, weights=half), values) for half in halves]

    def gathered(self, values: Array) -> tuple["Layout", Array]:
        """Give every device the examples of all. Return their layout and their `values`."""
        parts = meshes.gathered((values, self.domains, self.weights))
        axis = len(self.shape) - 1
        if self.axis_name is not None:
            parts = jax.lax.all_gather(parts, self.axis_name, axis=axis, tiled=True)
        values, domains, weights = parts
        return Layout(values.shape[: axis + 1], self.size, domains, weights), values


def lay_out(
    like: PyTree,
    domains: ArrayLike | None = None,
    num_domains: int | None = None,
    weights: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Layout:
    """Return the layout of the batch to which `like`, such as its labels, belongs."""
    weights = None if weights is None else jnp.asarray(weights)
    if domains is None:
        first = jax.tree.leaves(like)[0]
        chex.assert_shape(first, (num_domains, None, ...), custom_message=SHAPES)
        by_domain = meshes.is_split_along_first_axis(first)
        layout = Layout(first.shape[:2], first.shape[0], None, weights, axis_name, by_domain)
    else:
        numbers = jnp.asarray(domains)
        chex.assert_rank(numbers, 1, custom_message=SHAPES)
        chex.assert_type(numbers, jnp.integer, custom_message="domains must be integers")
        count = _highest(domains) + 1 if num_domains is None else num_domains
        layout = Layout(numbers.shape, count, numbers.astype(jnp.int32), weights, axis_name)
    layout.check((like, weights))
    return layout


def average(terms: Array, present: Array | None) -> Array:
    """Average the entries of the first axis that are present. The average of none is 0."""
    if present is None:
        return terms.mean(axis=0)
    total = jnp.where(leading(present, terms), terms, 0).sum(axis=0)
    return total / jnp.maximum(present.sum(), 1).astype(total.dtype)


def ratio(total: Array, weight: Array) -> Array:
    """Divide a weighted total by its weight. 0 / 0 is 0, and has a finite gradient."""
    return total / jnp.where(weight == 0, 1, weight)


def leading(values: Array, like: Array) -> Array:
    """Add axes at the end of `values`, so that it broadcasts along the first axes of `like`."""
    return jnp.expand_dims(values, tuple(range(values.ndim, like.ndim)))


def widened(values: Array) -> Array:
    """Cast `values` to float32, unless they are float64."""
    return values.astype(jnp.float64 if values.dtype == jnp.float64 else jnp.float32)


def clipped(x: Array, bounds: Any) -> Array:
    """Clip `x` to `bounds`. On a bound the gradient is whole, where `jnp.clip` halves it."""
    if bounds is None:
        return x
    low, high = (meshes.broadcast_like(bound, x) for bound in bounds)
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def _weighted(weights: Array, values: Array) -> Array:
    return weights * jnp.where(weights == 0, 0, values)


def _highest(domains: Any) -> int:
    if isinstance(domains, jax.core.Tracer):
        raise TypeError("Under jit, vmap or shard_map, a flat batch needs num_domains.")
    with jax.ensure_compile_time_eval():
        return int(jnp.max(jnp.asarray(domains)))
