"""Exclusive scans along axis 0 that need no loop. A state is a pytree of arrays of one length.

With a product as `combine`, the states `[2, 3, 4]` give `[1, 2, 6]`, or in reverse `[12, 4, 1]`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import padded

Combine = Callable[[Any, Any], Any]
"""Joins an earlier and a later state. It is associative."""

Identity = Callable[[Any], Any]
"""From some states, as many that change nothing."""

_MOST_LEAVES = 5
"""Larger states, such as those of second derivatives, take too long to compile by blocks."""


def by_pairs(states: Any, combine: Combine, identity: Identity, reverse: bool) -> Any:
    """By `lax.associative_scan`, which does the least arithmetic and has the most levels.

    That function interleaves its halves by padding each with zeros and adding, and `-0.0 + 0.0` is
    `0.0`. So real numbers pass through it as integers with the same bits.
    """

    def to_bits(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf.view(f"int{8 * leaf.dtype.itemsize}")
        return leaf

    def from_bits(tree: Any) -> Any:
        return jax.tree.map(lambda leaf, like: leaf.view(like.dtype), tree, states)

    def combine_bits(first: Any, second: Any) -> Any:
        return jax.tree.map(to_bits, combine(from_bits(first), from_bits(second)))

    # An inclusive scan becomes exclusive when it is shifted by one place.
    def delay(leaf: Array, start: Array) -> Array:
        return jnp.concatenate([leaf[1:], start[:1]] if reverse else [start[:1], leaf[:-1]])

    bits = jax.tree.map(to_bits, states)
    inclusive = from_bits(lax.associative_scan(combine_bits, bits, reverse=reverse))
    return jax.tree.map(delay, inclusive, identity(inclusive))


def by_blocks(block: int, states: Any, combine: Combine, identity: Identity, reverse: bool) -> Any:
    """Total each block, scan the totals, and work out each entry from the start of its own block.

    That repeats some arithmetic, and takes two kernels each time the length grows `block` times.
    """
    if len(jax.tree.leaves(states)) > _MOST_LEAVES:
        return by_pairs(states, combine, identity, reverse)
    if reverse:
        flip = functools.partial(jax.tree.map, lambda leaf: leaf[::-1])
        return flip(by_blocks(block, flip(states), combine, identity, reverse=False))

    length = len(jax.tree.leaves(states)[0])
    size = _shortest_block(length, block)
    num_blocks = -(-length // size)

    def in_blocks(leaf: Array) -> Array:
        # The padding comes last, so it reaches no real entry.
        return padded(leaf, 0, num_blocks * size, 0).reshape(num_blocks, size, *leaf.shape[1:])

    blocks = jax.tree.map(in_blocks, states)
    columns = [jax.tree.map(lambda leaf, i=i: leaf[:, i], blocks) for i in range(size)]
    starts = identity(columns[0])
    if num_blocks > 1:
        # The barriers have each level stored. Otherwise the next would compute it at every read.
        totals = lax.optimization_barrier(functools.reduce(combine, columns))
        starts = lax.optimization_barrier(by_blocks(block, totals, combine, identity, False))

    def for_each_entry(tree: Any) -> Any:
        return jax.tree.map(lambda x, like: jnp.broadcast_to(x[:, None], like.shape), tree, blocks)

    def if_after(place: int, new: Array, old: Array) -> Array:
        return jnp.where(lax.broadcasted_iota(jnp.int32, old.shape, 1) > place, new, old)

    # Each entry starts from all the blocks before its own, and takes in those columns of its own
    # block that come before it.
    before = for_each_entry(starts)
    for place, column in enumerate(columns[:-1]):
        joined = combine(before, for_each_entry(column))
        before = jax.tree.map(functools.partial(if_after, place), joined, before)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:length], before)


def _shortest_block(length: int, longest: int) -> int:
    """The shortest block that needs no more levels than the `longest` does."""
    levels = 1
    while longest**levels < length:
        levels += 1
    return next(size for size in range(1, longest + 1) if size**levels >= length)
