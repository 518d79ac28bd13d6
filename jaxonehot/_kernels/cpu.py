"""The back end for CPUs, through XLA.

XLA's CPU compiler stores the whole result of a gather before it sums it, and the whole operand of a
scatter before it adds it. So these kernels take a large batch a piece at a time, whose rows never
leave the cache.

It also sorts slowly, so a merge takes no sort. All copies of an id get one *slot*, and their rows
are added into it. The slot of an id is one position that holds it, its *representative*:

    ids              [7, 3, 7, 9]
    representatives  [0, 1, 0, 3]
    merged ids       [7, 3, -, 9],  or once packed  [7, 3, 9, -]
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr.interpreter import conform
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
    add_rows,
    pooled_dtype,
    read_rows_clipped,
    read_weighted,
    write_rows,
)
from jaxonehot._kernels.row_program import TableUpdate, Updated

# Loops that take a batch a piece at a time.

_CHUNK_ELEMENTS = 2**17
"""Up to this many elements are handled at once."""

_FEWEST_COLUMN_ELEMENTS = 2**12
"""A column with fewer elements is not worth a turn of a loop."""

_PIECE_ELEMENTS = 2**14
"""How many elements of ragged bags one turn of a loop takes."""

LoopBody = Callable[[Array, Entries], Array]
"""Adds what some entries give to a running total."""


def _is_worth_a_column_loop(ids: Array, row_shape: tuple[int, ...]) -> bool:
    """Whether padded bags are better taken one column of ids at a time."""
    *batch_shape, width = ids.shape
    column = math.prod(batch_shape) * math.prod(row_shape)
    if not isinstance(column * width, int):  # `jax.export` may make a size symbolic.
        return False
    return width > 1 and column >= _FEWEST_COLUMN_ELEMENTS and column * width >= _CHUNK_ELEMENTS


def _over_columns(step: LoopBody, total: Array, entries: Entries, unroll: int = 1) -> Array:
    """Run `step` on the first id of every padded bag, then on the second, and so on."""
    columns = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), entries)
    body = lambda total, column: (step(total, column), None)
    return lax.scan(body, vary_like(total, entries), columns, unroll=unroll)[0]


def _over_pieces(step: LoopBody, total: Array, entries: Entries) -> Array:
    """Run `step` on consecutive pieces of the ids of ragged bags."""
    count = entries.ids.size
    row_elements = math.prod(total.shape[1:])
    if count * row_elements < _CHUNK_ELEMENTS:
        return step(total, entries)

    length = max(_PIECE_ELEMENTS // row_elements, 1)
    num_pieces, remainder = divmod(count, length)

    def add_piece(number: Array, total: Array) -> Array:
        cut = lambda array: lax.dynamic_slice_in_dim(array, number * length, length)
        return step(total, jax.tree.map(cut, entries))

    total = lax.fori_loop(0, num_pieces, add_piece, vary_like(total, entries))
    if remainder:
        total = step(total, jax.tree.map(lambda array: array[-remainder:], entries))
    return total


# Pooling, without storing a row for each id.

_SHORT_BAGS = range(2, 17)
"""A single bag of such a length is read one row at a time."""


def pool(table: Table, entries: Entries, num_bags: int | None) -> Array:
    ids = entries.ids
    # If XLA widens the table, each turn of a loop would convert all of it.
    may_loop = not is_widened(stored_array(table))
    if num_bags is not None:
        if may_loop:
            return _by_pieces(table, entries, num_bags)
        return reference.pool(table, entries, num_bags)
    if may_loop and _is_worth_a_column_loop(ids, table.shape[1:]):
        return _by_columns(table, entries)
    if ids.ndim <= 2 and ids.size == ids.shape[-1] and ids.size in _SHORT_BAGS:
        return _one_short_bag(table, entries)
    return reference.pool(table, entries, None)


def _zeros(batch_shape: tuple[int, ...], table: Table, entries: Entries) -> Array:
    return jnp.zeros(batch_shape + table.shape[1:], pooled_dtype(table, entries.weights))


def _by_columns(table: Table, entries: Entries) -> Array:
    def add_column(sums: Array, column: Entries) -> Array:
        return sums + read_weighted(table, column.ids, column.weights)

    zeros = _zeros(entries.ids.shape[:-1], table, entries)
    return _over_columns(add_column, zeros, entries, unroll=4)


def _by_pieces(table: Table, entries: Entries, num_bags: int) -> Array:
    def add_piece(sums: Array, piece: Entries) -> Array:
        assert piece.segments is not None
        rows = read_weighted(table, piece.ids, piece.weights)
        return add_rows(sums, piece.segments, rows)

    return _over_pieces(add_piece, _zeros((num_bags,), table, entries), entries)


def _one_short_bag(table: Table, entries: Entries) -> Array:
    """Read each row by itself. XLA prices a gather by its table, and would wake threads for it."""
    rows = []
    for place in range(entries.ids.size):
        entry = jax.tree.map(lambda array, place=place: array[..., place], entries)
        rows.append(read_weighted(table, entry.ids, entry.weights))
    return sum(rows[1:], rows[0])


# Adding rows to a table, without storing a row for each id.

_FEWEST_CHUNKS_TO_ADD = 16
"""With fewer chunks than this, a loop is no quicker than one scatter."""


def unpool(rows: Array, entries: Entries, height: int) -> Array:
    if entries.segments is None:
        # If devices share the batch, each turn of a loop would sum the table between them.
        return reference.unpool(rows, entries, height)
    zeros = jnp.zeros((height, *rows.shape[1:]), rows.dtype)
    return _add_bags(zeros, IndexedSlices.of_bags(entries, rows))


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    padded = tuple(part for part in parts if part.segments is None)
    if padded:
        table = _add_in_chunks(table, all_ids(padded), all_rows(padded))
    for part in parts:
        if part.segments is not None:
            table = _add_bags(table, part)
    return table


def _add_bags(table: Array, part: IndexedSlices) -> Array:
    """`table` plus `part`, whose rows are repeated for only some of its ids at a time."""

    def add_piece(table: Array, piece: Entries) -> Array:
        return add_rows(table, piece.ids, row_per_id(part.rows, piece))

    def add_column(table: Array, column: Entries) -> Array:
        return add_rows(table, column.ids, weighted(part.rows, column.weights))

    table = vary_like(table, part)
    if part.segments is not None:
        return _over_pieces(add_piece, table, part.entries)
    if _is_worth_a_column_loop(part.ids, part.rows.shape[1:]):
        return _over_columns(add_column, table, part.entries)
    return add_rows(table, part.ids, part.row_per_id())


def _add_in_chunks(table: Array, ids: Array, rows: Array) -> Array:
    """XLA copies the rows that it scatters, which is cheap only while they fit in the cache."""
    wanted_chunks = 2 ** (rows.size // _CHUNK_ELEMENTS).bit_length()
    # The chunks of a `scan` must be equal, so their number must divide that of the ids.
    num_chunks = math.gcd(len(ids), wanted_chunks)
    if num_chunks < _FEWEST_CHUNKS_TO_ADD:
        return add_rows(table, ids, rows)
    chunks = (ids.reshape(num_chunks, -1), rows.reshape(num_chunks, -1, *rows.shape[1:]))
    add_chunk = lambda table, chunk: (add_rows(table, *chunk), None)
    return lax.scan(add_chunk, vary_like(table, chunks), chunks)[0]


# Merging, in which scatters find the copies of each id.

_GOLDEN = np.uint32(0x9E3779B1)
"""2**32 over the golden ratio, the multiplier of Fibonacci hashing."""

_MOST_ROWS_PER_ID = 32
"""Up to this many rows for each id, one integer for each row is cheaper than hashing."""


def merge(parts: tuple[IndexedSlices, ...], height: int, size: int, packed: bool) -> Merged:
    ids = all_ids(parts)
    if packed:
        slots = _numbered_in_order(_representatives(ids, height), ids < height)
    elif ids.size < height:
        slots = _representatives(ids, height)
    else:
        slots = ids  # There is a place for every row of the table.
    slots = jnp.where(ids < height, slots, size).astype(jnp.int32)

    rows = parts[0].rows
    sums = vary_like(jnp.zeros((size, *rows.shape[1:]), rows.dtype), ids)
    slots_of_parts = lax.split(slots, [part.ids.size for part in parts])
    for part, part_slots in zip(parts, slots_of_parts, strict=True):
        sums = _add_bags(sums, part._replace(ids=part_slots.reshape(part.ids.shape)))
    return Merged(write_rows(jnp.full(size, height, ids.dtype), slots, ids), sums)


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    # Under `jit`, tables of one shape share one trace of the merge.
    traced = jax.jit(merge, static_argnums=(1, 2, 3))
    return [traced(each.parts, each.height, each.size, each.packed) for each in gradients]


def _numbered_in_order(representatives: Array, is_row: Array) -> Array:
    """Slots that count up from 0, with no gap where a position represents nothing."""
    is_representative = (representatives == jnp.arange(representatives.size)) & is_row
    numbers = jnp.cumsum(is_representative, dtype=jnp.int32) - 1
    return read_rows_clipped(numbers, representatives)


def _representatives(ids: Array, height: int) -> Array:
    """For each id, a position that holds it: the same one for all its copies."""
    if ids.size <= reference.FEW_IDS:
        return lax.argmax(ids[:, None] == ids[None, :], 1, np.int32)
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

    def one_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, multiplier = state
        is_open = found < 0
        places = ((keys * multiplier) >> (32 - bits)).astype(jnp.int32)
        winners = _last_to_write(jnp.where(is_open, places, num_places), num_places)
        is_settled = is_open & (read_rows_clipped(ids, winners) == ids)
        return jnp.where(is_settled, winners, found), multiplier * _GOLDEN

    def has_open_ids(state: tuple[Array, Array]) -> Array:
        found, _ = state
        return (found < 0).any()

    # -1 marks an id that has no representative yet. What is no id needs none.
    found = jnp.where(ids < height, np.int32(-1), np.int32(0))
    found, _ = lax.while_loop(has_open_ids, one_round, (found, jnp.asarray(_GOLDEN)))
    return found


# Updating rows.

_FEWEST_CHUNKS_TO_UPDATE = 4
"""With fewer chunks than this, a loop is no quicker than updating all rows at once."""

_NARROWEST_ROW = 8
"""A narrower row takes about as long to reach as one of this many elements."""


def chunk_length(num_rows: int, row_shape: tuple[int, ...], tables: Sequence[Array]) -> int:
    """How many of `num_rows` rows to update at a time, or 0 to update them at once."""
    if any(map(is_widened, tables)):
        return 0  # Each turn of a loop would convert the whole table.
    row_elements = max(math.prod(row_shape), _NARROWEST_ROW)
    length = max(_CHUNK_ELEMENTS // row_elements, 1)
    if num_rows < _FEWEST_CHUNKS_TO_UPDATE * length:
        return 0
    return length


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return update_rows_with(BACKEND, updates)


def update_rows_with(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    """`update_rows`, from the other kernels of `backend`, which may be those of the core."""
    return strategies.run_strategies(backend, updates, choose_strategy)


def choose_strategy(update: TableUpdate) -> strategies.Strategy:
    if update.chunk and not update.skips_merge:
        return update_in_chunks
    return strategies.choose_strategy(update)


def update_in_chunks(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    """Update each table one chunk of rows at a time.

    A chunk's rows stay in the cache between being read and being written. And the loop stops at
    the spare places that merging leaves at the end, which are often more than half.
    """
    each = zip(updates, strategies.merged_gradients(backend, updates), strict=True)
    return [
        strategies.update_in_chunks(backend, update, _chunks_of(update, merged))
        for update, merged in each
    ]


def _chunks_of(update: TableUpdate, merged: Merged) -> strategies.Chunks:
    """How the loop takes `merged`. The program's results take the places of its rows."""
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


# The other kernels, and the back end.


def barrier(arrays: list[Array]) -> list[Array]:
    """A loop that never runs. Some CPU compilers drop a barrier, but none fuses across a loop.

    An `optimization_barrier` hides from XLA that the loop never runs. Its body changes every array,
    or XLA would route them around it.
    """

    def change_everything(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        go_on, arrays = state
        # On JAX 0.11.2 `zeros_like` drops an Explicit sharding, which would gather the array.
        return ~go_on, [conform(jnp.zeros_like(x), jax.typeof(x)) for x in arrays]

    never = lax.optimization_barrier(jnp.zeros((), bool))
    _, arrays = lax.while_loop(lambda state: state[0], change_everything, (never, arrays))
    return arrays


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
