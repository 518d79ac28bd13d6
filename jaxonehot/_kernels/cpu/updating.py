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
    return [
        updating.update_in_chunks(backend, update, _chunks_of(update, merged))
        for update, merged in each
    ]


def _chunks_of(update: TableUpdate, merged: Merged) -> updating.Chunks:
    """The program's results take the places of the merged rows."""
    num_distinct = jnp.sum(merged.ids < update.height)
    written = [update.tables[write.table] for write in update.program.writes]
    return updating.Chunks(
        length=update.chunk,
        num_chunks=-(-num_distinct // update.chunk),
        ids=merged.ids,
        rows=vary_like(merged.rows, written),
        gradient_at=lambda rows, start: lax.dynamic_slice_in_dim(rows, start, update.chunk),
        with_results=lambda rows, start, new: lax.dynamic_update_slice_in_dim(rows, new, start, 0),
    )
