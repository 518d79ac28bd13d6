"""Every kernel in plain JAX. It is right on any platform, and makes no attempt at speed."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.sharding import varying_axes
from jaxonehot._kernels import scans, strategies
from jaxonehot._kernels.backend import Arrays, Backend, Merged
from jaxonehot._kernels.indexed_slices import (
    Entries,
    IndexedSlices,
    Unmerged,
    all_ids,
    all_rows,
    in_groups,
    positions_in,
    row_per_id,
    starts_a_run,
    weighted,
)
from jaxonehot._kernels.packed import PackedTable, Table
from jaxonehot._kernels.row_program import TableUpdate, Updated, total_of_merged

FEW_IDS = 64
"""Up to this many ids, comparing every pair is the quickest way to find the copies."""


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
    ids, order = lax.sort_key_val(ids, positions_in(ids))
    runs = jnp.cumsum(starts_a_run(ids), dtype=jnp.int32) - 1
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
