"""Every kernel in plain JAX. It is right on any platform, and makes no attempt at speed.

Merging without a sort: all copies of an id get one slot, and their rows are added into it.

The slot of an id is a position that holds it, its representative:

    ids              [7, 3, 7, 9]
    representatives  [0, 1, 0, 3]
    merged ids       [7, 3, -, 9],  or once packed  [7, 3, 9, -]
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.sharding import vary_like, varying_axes
from jaxonehot._kernels import scans, strategies
from jaxonehot._kernels.backend import Arrays, Backend, Merged
from jaxonehot._kernels.indexed_slices import (
    Entries,
    IndexedSlices,
    Unmerged,
    all_ids,
    all_rows,
    in_groups,
    row_per_id,
    weighted,
)
from jaxonehot._kernels.packed import PackedTable, Table
from jaxonehot._kernels.row_program import TableUpdate, Updated, total_of_merged


def read_rows(table: Array, ids: Array) -> Array:
    if not table.shape[0]:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def read_rows_clipped(table: Array, ids: Array) -> Array:
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def write_rows(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    return add_rows(table, all_ids(parts), all_rows(parts))


def pooled_dtype(table: Any, weights: Any) -> np.dtype:
    """The dtype in which rows are pooled, from arrays or their types. Weights already have it."""
    if weights is None:
        return wide_dtype(table.dtype)
    return weights.dtype


def read_weighted(table: Table, ids: Array, weights: Array | None) -> Array:
    """The row at each id, times its weight, in `pooled_dtype`."""
    if isinstance(table, PackedTable):
        rows = table.unpacked(read_rows(table.data, ids))
    else:
        rows = read_rows(table, ids)
    return weighted(rows.astype(pooled_dtype(table, weights)), weights)


def pool(table: Table, entries: Entries, num_bags: int | None) -> Array:
    return sum_by_bag(read_weighted(table, entries.ids, entries.weights), entries, num_bags)


def sum_by_bag(rows: Array, entries: Entries, num_bags: int | None) -> Array:
    """From one row for each id, the sum of each bag's rows."""
    if entries.segments is None:
        return rows.sum(entries.ids.ndim - 1, dtype=rows.dtype)
    return jax.ops.segment_sum(rows, entries.segments, num_bags, indices_are_sorted=True)


def unpool(rows: Array, entries: Entries, height: int) -> Array:
    added = row_per_id(rows, entries)
    zeros = jnp.zeros((height, *added.shape[entries.ids.ndim :]), rows.dtype)
    return add_rows(zeros, entries.ids, added)


def merge(parts: tuple[IndexedSlices, ...], height: int, size: int, packed: bool) -> Merged:
    ids = all_ids(parts)
    distinct = jnp.unique(ids, size=size, fill_value=height)
    places = jnp.where(ids < height, jnp.searchsorted(distinct, ids), size)
    return Merged(distinct, jax.ops.segment_sum(all_rows(parts), places, size))


def merge_in_order(parts: tuple[IndexedSlices, ...], height: int, size: int) -> Merged:
    """Sort the ids, and add the rows of each run of equal ones."""
    ids = all_ids(parts)
    positions = vary_like(jnp.arange(ids.size, dtype=jnp.int32), ids)
    ids, order = lax.sort_key_val(ids, positions)

    starts_a_run = (positions == 0) | (ids != jnp.roll(ids, 1))
    runs = jnp.cumsum(starts_a_run, dtype=jnp.int32) - 1
    runs = jnp.where(ids < height, runs, size)

    rows = read_rows_clipped(all_rows(parts), order)
    sums = jax.ops.segment_sum(rows, runs, size, indices_are_sorted=True)
    return Merged(write_rows(jnp.full(size, height, ids.dtype), runs, ids), sums)


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    return [merge(each.parts, each.height, each.size, each.packed) for each in gradients]


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return strategies.run_strategies(BACKEND, updates)


def barrier(arrays: list[Array]) -> list[Array]:
    """Inside `shard_map`, one barrier would mark all the arrays as varying wherever any does."""
    return in_groups(lax.optimization_barrier, arrays, [varying_axes(array) for array in arrays])


def quick_if_finite(*operands: Array, quick: Arrays, careful: Arrays) -> list[Array]:
    return careful(*operands)


BACKEND = Backend(
    pool=pool,
    unpool=unpool,
    merge=merge,
    merge_in_order=merge_in_order,
    merge_together=merge_together,
    read_rows=read_rows,
    write_rows=write_rows,
    add_rows=add_rows,
    add_distinct_rows=add_rows,
    add_to_table=add_to_table,
    add_distinct_to_table=add_to_table,
    update_rows=update_rows,
    total=total_of_merged,
    scan=scans.by_pairs,
    barrier=barrier,
    quick_if_finite=quick_if_finite,
)


FEW_IDS = 64
"""Up to this many ids, comparing every pair is the quickest way to find the copies."""


def representatives_by_comparing(ids: Array, height: int) -> Array:
    """For each id, the first position that holds it."""
    return lax.argmax(ids[:, None] == ids[None, :], 1, np.int32)


def add_at_once(sums: Array, part: IndexedSlices) -> Array:
    """`sums` plus `part`, by one scatter."""
    return add_rows(sums, part.ids, part.row_per_id())


def merge_by_slots(
    parts: tuple[IndexedSlices, ...],
    height: int,
    size: int,
    packed: bool,
    find_representatives: Callable[[Array, int], Array],
    add: Callable[[Array, IndexedSlices], Array],
) -> Merged:
    """A back end's `merge`, from its ways to find representatives and to add one part."""
    ids = all_ids(parts)
    if packed:
        slots = _numbered_in_order(find_representatives(ids, height), ids < height)
    elif ids.size < height:
        slots = find_representatives(ids, height)
    else:
        slots = ids  # There is a place for every row of the table.
    slots = jnp.where(ids < height, slots, size).astype(jnp.int32)

    rows = parts[0].rows
    sums = vary_like(jnp.zeros((size, *rows.shape[1:]), rows.dtype), ids)
    slots_of_parts = lax.split(slots, [part.ids.size for part in parts])
    for part, part_slots in zip(parts, slots_of_parts, strict=True):
        sums = add(sums, part._replace(ids=part_slots.reshape(part.ids.shape)))
    return Merged(write_rows(jnp.full(size, height, ids.dtype), slots, ids), sums)


def _numbered_in_order(representatives: Array, is_row: Array) -> Array:
    """Slots that count up from 0, with no gap where a position represents nothing."""
    is_representative = (representatives == jnp.arange(representatives.size)) & is_row
    numbers = jnp.cumsum(is_representative, dtype=jnp.int32) - 1
    return read_rows_clipped(numbers, representatives)
