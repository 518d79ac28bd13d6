"""Pooling on a GPU, without storing a row for each id and mostly without atomics."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import padded
from jaxonehot._core.sharding import free_devices, vary_like
from jaxonehot._kernels import reference
from jaxonehot._kernels.atomics import warn_if_slow_to_collide
from jaxonehot._kernels.contribution import Entries
from jaxonehot._kernels.gpu.summing import run_sums
from jaxonehot._kernels.gpu.writing import write_rows
from jaxonehot._kernels.packed import Table, stored_array

_LONG_BAG = 32
"""From this many ids on, XLA stores the rows that it reads, transposed, before it adds them."""

_PIECE = 16


def pool(table: Table, entries: Entries, num_bags: int | None) -> Array:
    ids = entries.ids
    length = ids.shape[-1]
    is_known = not jax.export.is_symbolic_dim(length)
    if num_bags is None:
        if is_known and length >= _LONG_BAG:
            return _in_pieces(table, entries)
        return reference.pool(table, entries, None)

    # Devices can share a scatter. For sums of runs they would exchange rows at each level.
    is_on_one_device = free_devices(stored_array(table)) == free_devices(ids) == 1
    if is_on_one_device and is_known and length:
        return _ragged(table, entries, num_bags)
    warn_if_slow_to_collide(table)
    return reference.pool(table, entries, num_bags)


def _in_pieces(table: Table, entries: Entries) -> Array:
    """Pool each piece of a bag as a short bag, and add up the pieces."""
    *batch_shape, length = entries.ids.shape
    axis = len(batch_shape)
    num_pieces = -(-length // _PIECE)

    def cut(array: Array, fill: int) -> Array:
        longer = padded(array, axis, num_pieces * _PIECE, fill)
        return longer.reshape(*batch_shape, num_pieces, _PIECE)

    weights = None if entries.weights is None else cut(entries.weights, 0)
    pieces = reference.pool(table, Entries(cut(entries.ids, len(table)), weights), None)
    # Without the barrier XLA would make one sum of the two again.
    return lax.optimization_barrier(pieces).sum(axis, dtype=pieces.dtype)


def _ragged(table: Table, entries: Entries, num_bags: int) -> Array:
    """The ids of a bag are a run of equal segments."""
    segments = entries.segments
    assert segments is not None
    positions = jnp.arange(len(segments), dtype=jnp.int32)
    starts_a_bag = (positions == 0) | (segments != jnp.roll(segments, 1))
    empty = vary_like(jnp.full(num_bags, -1, jnp.int32), segments)
    starts = write_rows(empty, jnp.where(starts_a_bag, segments, num_bags), positions)

    def read(positions: Array) -> Array:
        some = jax.tree.map(lambda array: reference.read_rows_clipped(array, positions), entries)
        return reference.read_weighted(table, some.ids, some.weights)

    return run_sums(segments, read)(starts)


def unpool(rows: Array, entries: Entries, height: int) -> Array:
    """One plain scatter, as in JAX's own gradient, so that devices can share the batch."""
    warn_if_slow_to_collide(rows)
    return reference.unpool(rows, entries, height)
