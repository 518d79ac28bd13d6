"""Updating many rows on a CPU, one chunk at a time.

A chunk's rows stay in the cache between being read and being written. And the loop stops at the
spare places that merging leaves at the end, which are often more than half.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import updating
from jaxonehot._kernels.backend import Backend, Merged
from jaxonehot._kernels.cpu.bfloat16 import is_widened
from jaxonehot._kernels.cpu.loops import CHUNK_ELEMENTS
from jaxonehot._kernels.table_update import TableUpdate, Updated

_FEWEST_CHUNKS = 4
"""With fewer chunks than this, a loop does not pay."""

_NARROWEST_ROW = 8
"""A narrower row takes about as long to reach as one of this many elements."""

Carry = tuple[list[Array], Array]
"""The tables, and the merged rows, in which the program's result takes the gradient's place."""


def chunk_length(num_rows: int, row_shape: tuple[int, ...], tables: Sequence[Array]) -> int:
    """How many of `num_rows` rows to update at a time, or 0 to update them at once."""
    if any(map(is_widened, tables)):
        return 0  # Each turn of a loop would convert the whole table.
    row_elements = max(math.prod(row_shape), _NARROWEST_ROW)
    length = max(CHUNK_ELEMENTS // row_elements, 1)
    if num_rows < _FEWEST_CHUNKS * length:
        return 0
    return length


def update_rows(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    return updating.run_strategies(backend, updates, choose_strategy)


def choose_strategy(update: TableUpdate) -> updating.Strategy:
    if update.chunk and not update.skips_merge:
        return update_in_chunks
    return updating.choose_strategy(update)


def update_in_chunks(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    each = zip(updates, updating.merged_gradients(backend, updates), strict=True)
    return [_update_one_in_chunks(backend, update, merged) for update, merged in each]


def _update_one_in_chunks(backend: Backend, update: TableUpdate, merged: Merged) -> Updated:
    program = update.program
    ids, gradient = merged

    def update_chunk(number: Array, carry: Carry) -> Carry:
        written, rows = carry
        current = update.with_written(written)
        start = number * update.chunk
        chunk_ids = lax.dynamic_slice_in_dim(ids, start, update.chunk)
        chunk_gradient = lax.dynamic_slice_in_dim(rows, start, update.chunk)

        new = backend.fence(updating.new_rows(current, chunk_ids, chunk_gradient))
        written, _, result = updating.store(backend, current, chunk_ids, new)
        if result is not None:
            rows = lax.dynamic_update_slice_in_dim(rows, result, start, 0)
        return written, rows

    num_distinct = jnp.sum(ids < update.height)
    num_chunks = -(-num_distinct // update.chunk)
    written = [update.tables[write.table] for write in program.writes]
    start = written, vary_like(gradient, written)
    written, rows = lax.fori_loop(0, num_chunks, update_chunk, start)
    if program.has_result:
        return Updated(written, ids, rows)
    return Updated(written, ids, None)
