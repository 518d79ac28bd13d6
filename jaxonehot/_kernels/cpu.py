"""The back end for CPUs, through XLA.

XLA's CPU compiler stores the whole result of a gather before it sums it, and the whole operand of a
scatter before it adds it. It also sorts slowly. These kernels avoid all three.

Loops that take a batch a piece at a time, so that its rows never leave the cache.

The barrier on a CPU.

Pooling on a CPU, without storing a row for each id.

Adding rows to a table on a CPU, without storing a row for each id.

Merging on a CPU, which sorts slowly and scatters well: scatters find the copies of each id.

Updating many rows on a CPU, one chunk at a time.

A chunk's rows stay in the cache between being read and being written. And the loop stops at the
spare places that merging leaves at the end, which are often more than half.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import reference, strategies
from jaxonehot._kernels.backend import Arrays, Backend, Merged
from jaxonehot._kernels.indexed_slices import (
    Entries,
    IndexedSlices,
    Unmerged,
    all_ids,
    all_rows,
    row_per_id,
    weighted,
)
from jaxonehot._kernels.packed import Table, stored_array
from jaxonehot._kernels.platforms import is_widened
from jaxonehot._kernels.reference import (
    add_at_once,
    add_rows,
    pooled_dtype,
    read_rows_clipped,
    read_weighted,
    write_rows,
)
from jaxonehot._kernels.row_program import TableUpdate, Updated

CHUNK_ELEMENTS = 2**17
"""Up to this many elements are handled at once."""

_COLUMN_ELEMENTS = 2**12
"""A column with fewer elements does not pay for a turn of a loop."""

_RUN_ELEMENTS = 2**14
"""How many elements of ragged bags one turn of a loop takes."""

LoopBody = Callable[[Array, Entries], Array]
"""Adds what some entries give to a running total."""


def is_worth_a_column_loop(ids: Array, row_shape: tuple[int, ...]) -> bool:
    """Whether padded bags are better taken one column of ids at a time."""
    *batch_shape, width = ids.shape
    column = math.prod(batch_shape) * math.prod(row_shape)
    if not isinstance(column * width, int):  # `jax.export` may make a size symbolic.
        return False
    return width > 1 and column >= _COLUMN_ELEMENTS and column * width >= CHUNK_ELEMENTS


def over_columns(step: LoopBody, total: Array, entries: Entries, unroll: int = 1) -> Array:
    """Run `step` on the first id of every padded bag, then on the second, and so on."""
    columns = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), entries)
    body = lambda total, column: (step(total, column), None)
    return lax.scan(body, vary_like(total, entries), columns, unroll=unroll)[0]


def over_runs(step: LoopBody, total: Array, entries: Entries) -> Array:
    """Run `step` on consecutive runs of the ids of ragged bags."""
    count = entries.ids.size
    row_elements = math.prod(total.shape[1:])
    if count * row_elements < CHUNK_ELEMENTS:
        return step(total, entries)

    length = max(_RUN_ELEMENTS // row_elements, 1)
    num_runs, remainder = divmod(count, length)

    def add_run(number: Array, total: Array) -> Array:
        cut = lambda array: lax.dynamic_slice_in_dim(array, number * length, length)
        return step(total, jax.tree.map(cut, entries))

    total = lax.fori_loop(0, num_runs, add_run, vary_like(total, entries))
    if remainder:
        total = step(total, jax.tree.map(lambda array: array[-remainder:], entries))
    return total


State = tuple[Array, list[Array]]


def barrier(arrays: list[Array]) -> list[Array]:
    """Some CPU compilers drop a barrier before they fuse, but none fuses across a loop.

    The loop never runs, which a barrier hides from XLA. Its body changes every array, or XLA
    would route them around it.
    """

    def change_everything(state: State) -> State:
        go_on, arrays = state
        return ~go_on, [vary_like(jnp.zeros_like(array), array) for array in arrays]

    never = lax.optimization_barrier(jnp.zeros((), bool))
    _, arrays = lax.while_loop(lambda state: state[0], change_everything, (never, arrays))
    return arrays


_SHORT_BAGS = range(2, 17)


def pool(table: Table, entries: Entries, num_bags: int | None) -> Array:
    ids = entries.ids
    may_loop = not is_widened(stored_array(table))
    if num_bags is not None:
        if may_loop:
            return _by_runs(table, entries, num_bags)
    elif may_loop and is_worth_a_column_loop(ids, table.shape[1:]):
        return _by_columns(table, entries)
    elif ids.ndim <= 2 and ids.size == ids.shape[-1] and ids.size in _SHORT_BAGS:
        return _one_short_bag(table, entries)
    return reference.pool(table, entries, num_bags)


def _zeros(batch_shape: tuple[int, ...], table: Table, entries: Entries) -> Array:
    return jnp.zeros(batch_shape + table.shape[1:], pooled_dtype(table, entries.weights))


def _by_columns(table: Table, entries: Entries) -> Array:
    def add_column(sums: Array, column: Entries) -> Array:
        return sums + read_weighted(table, column.ids, column.weights)

    zeros = _zeros(entries.ids.shape[:-1], table, entries)
    return over_columns(add_column, zeros, entries, unroll=4)


def _by_runs(table: Table, entries: Entries, num_bags: int) -> Array:
    def add_run(sums: Array, run: Entries) -> Array:
        assert run.segments is not None
        return reference.add_rows(sums, run.segments, read_weighted(table, run.ids, run.weights))

    return over_runs(add_run, _zeros((num_bags,), table, entries), entries)


def _one_short_bag(table: Table, entries: Entries) -> Array:
    """Read each row by itself. XLA prices a gather by its table, and would wake threads for it."""
    rows = []
    for place in range(entries.ids.size):
        entry = jax.tree.map(lambda array, place=place: array[..., place], entries)
        rows.append(read_weighted(table, entry.ids, entry.weights))
    return sum(rows[1:], rows[0])


_FEWEST_CHUNKS_TO_ADD = 16
"""With fewer chunks than this, a loop is no quicker than one scatter."""


def add_bags(table: Array, part: IndexedSlices) -> Array:
    """`table` plus `part`, whose rows are repeated for only some of its ids at a time."""

    def add_run(table: Array, run: Entries) -> Array:
        return add_rows(table, run.ids, row_per_id(part.rows, run))

    def add_column(table: Array, column: Entries) -> Array:
        return add_rows(table, column.ids, weighted(part.rows, column.weights))

    table = vary_like(table, part)
    if part.segments is not None:
        return over_runs(add_run, table, part.entries)
    if is_worth_a_column_loop(part.ids, part.rows.shape[1:]):
        return over_columns(add_column, table, part.entries)
    return add_at_once(table, part)


def unpool(rows: Array, entries: Entries, height: int) -> Array:
    if entries.segments is None:
        # If devices share the batch, each turn of a loop would sum the table between them.
        return reference.unpool(rows, entries, height)
    zeros = jnp.zeros((height, *rows.shape[1:]), rows.dtype)
    return add_bags(zeros, IndexedSlices.of_bags(entries, rows))


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    padded = tuple(part for part in parts if part.segments is None)
    if padded:
        table = _add_in_chunks(table, all_ids(padded), all_rows(padded))
    for part in parts:
        if part.segments is not None:
            table = add_bags(table, part)
    return table


def _add_in_chunks(table: Array, ids: Array, rows: Array) -> Array:
    """XLA copies the rows that it scatters, which is cheap only while they fit in the cache."""
    wanted_chunks = 2 ** (rows.size // CHUNK_ELEMENTS).bit_length()
    num_chunks = math.gcd(len(ids), wanted_chunks)
    if num_chunks < _FEWEST_CHUNKS_TO_ADD:
        return add_rows(table, ids, rows)
    chunks = (ids.reshape(num_chunks, -1), rows.reshape(num_chunks, -1, *rows.shape[1:]))
    add_chunk = lambda table, chunk: (add_rows(table, *chunk), None)
    return lax.scan(add_chunk, vary_like(table, chunks), chunks)[0]


_GOLDEN = np.uint32(0x9E3779B1)
"""2**32 over the golden ratio, the multiplier of Fibonacci hashing."""

_MOST_ROWS_PER_ID = 32
"""Up to this many rows for each id, one integer for each row is cheaper than hashing."""


def merge(parts: tuple[IndexedSlices, ...], height: int, size: int, packed: bool) -> Merged:
    return reference.merge_by_slots(parts, height, size, packed, _representatives, add_bags)


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    # Under `jit`, tables of one shape share one trace of the merge.
    traced = jax.jit(merge, static_argnums=(1, 2, 3))
    return [traced(each.parts, each.height, each.size, each.packed) for each in gradients]


def _representatives(ids: Array, height: int) -> Array:
    """For each id, a position that holds it: the same one for all its copies."""
    if ids.size <= reference.FEW_IDS:
        return reference.representatives_by_comparing(ids, height)
    if height <= _MOST_ROWS_PER_ID * ids.size:
        return _last_to_write(ids, height)
    return _by_hashing(ids, height)


def _last_to_write(places: Array, size: int) -> Array:
    """Each position writes itself to its place, and reads back which position won that place."""
    positions = jnp.arange(places.size, dtype=jnp.int32)
    winners = write_rows(jnp.zeros(size, jnp.int32), places, positions)
    return read_rows_clipped(winners, places)


def _by_hashing(ids: Array, height: int) -> Array:
    """Ids compete for the places of a small table, and the losers try again with a new hash.

    Each round settles every winner's copies, so the loop ends for any ids. With the table at most
    a quarter full, it usually takes three to five rounds.
    """
    bits = min((4 * ids.size - 1).bit_length(), 30)
    num_places = 2**bits
    keys = ids
    if ids.dtype.itemsize > 4:
        keys = ids ^ (ids >> 32)
    keys = keys.astype(jnp.uint32)

    def play_a_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, multiplier = state
        is_playing = found < 0
        places = ((keys * multiplier) >> (32 - bits)).astype(jnp.int32)
        winners = _last_to_write(jnp.where(is_playing, places, num_places), num_places)
        is_settled = is_playing & (read_rows_clipped(ids, winners) == ids)
        return jnp.where(is_settled, winners, found), multiplier * _GOLDEN

    def has_players(state: tuple[Array, Array]) -> Array:
        found, _ = state
        return (found < 0).any()

    # -1 marks an id that has no representative yet. What is no id needs none.
    found = jnp.where(ids < height, np.int32(-1), np.int32(0))
    found, _ = lax.while_loop(has_players, play_a_round, (found, jnp.asarray(_GOLDEN)))
    return found


_FEWEST_CHUNKS_TO_UPDATE = 4
"""With fewer chunks than this, a loop does not pay."""

_NARROWEST_ROW = 8
"""A narrower row takes about as long to reach as one of this many elements."""


def chunk_length(num_rows: int, row_shape: tuple[int, ...], tables: Sequence[Array]) -> int:
    """How many of `num_rows` rows to update at a time, or 0 to update them at once."""
    if any(map(is_widened, tables)):
        return 0  # Each turn of a loop would convert the whole table.
    row_elements = max(math.prod(row_shape), _NARROWEST_ROW)
    length = max(CHUNK_ELEMENTS // row_elements, 1)
    if num_rows < _FEWEST_CHUNKS_TO_UPDATE * length:
        return 0
    return length


def update_rows_with(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    return strategies.run_strategies(backend, updates, choose_strategy)


def choose_strategy(update: TableUpdate) -> strategies.Strategy:
    if update.chunk and not update.skips_merge:
        return update_in_chunks
    return strategies.choose_strategy(update)


def update_in_chunks(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    each = zip(updates, strategies.merged_gradients(backend, updates), strict=True)
    return [
        strategies.update_in_chunks(backend, update, _chunks_of(update, merged))
        for update, merged in each
    ]


def _chunks_of(update: TableUpdate, merged: Merged) -> strategies.Chunks:
    """The program's results take the places of the merged rows."""
    num_distinct = jnp.sum(merged.ids < update.height)
    written = [update.tables[write.table] for write in update.program.writes]
    return strategies.Chunks(
        length=update.chunk,
        num_chunks=-(-num_distinct // update.chunk),
        ids=merged.ids,
        rows=vary_like(merged.rows, written),
        gradient_at=lambda rows, start: lax.dynamic_slice_in_dim(rows, start, update.chunk),
        with_results=lambda rows, start, new: lax.dynamic_update_slice_in_dim(rows, new, start, 0),
    )


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return update_rows_with(BACKEND, updates)


def quick_if_finite(*operands: Array, quick: Arrays, careful: Arrays) -> list[Array]:
    """A branch is free on a CPU, where a sum with a mask takes ten times as long as a plain one."""
    results = quick(*operands)
    is_finite = jnp.stack([jnp.isfinite(each).all() for each in results]).all()
    return lax.cond(is_finite, lambda: results, lambda: careful(*operands))


BACKEND = reference.BACKEND._replace(
    pool=pool,
    unpool=unpool,
    merge=merge,
    merge_together=merge_together,
    add_to_table=add_to_table,
    add_distinct_to_table=add_to_table,
    update_rows=update_rows,
    barrier=barrier,
    quick_if_finite=quick_if_finite,
    is_sequential=True,
)
