"""The back end for GPUs in XLA's own operations. It also serves any platform that has none.

XLA's scatters add by atomics, which are slow where ids collide and round differently each time.
These kernels sort the ids, add up each *run* of equal ones in a fixed order, and then write every
row once. For one table of 9 rows, merged into 5 places, `find_runs` gives:

    given ids  [7, 3, 9, 7, 3]
    keys       [3, 3, 7, 7, 9]
    order      [1, 4, 0, 3, 2]
    starts     [0, 2, -1, -1, -1]
    ids        [3, 7, 9, 9, 9]

To add up the runs, the sorted keys are cut into blocks. A run is the rest of the block that it
starts in, and then the *heads* of the next blocks: the rows with which each of those begins. With
blocks of 3:

    keys   [1, 4, 4 | 4, 4, 4 | 4, 6, 6]
    rows   [a, b, c | d, e, f | g, h, i]
    heads  [a       , d + e + f, g     ]   with the keys [1, 4, 4]

The heads are again rows with sorted keys, only fewer, and are added up in the same way. No thread
adds more than a block, however often an id repeats, and no two threads write to one place.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import expand, padded
from jaxonehot._core.sharding import free_devices, on_every_device, vary_like, varying_axes
from jaxonehot._kernels import reference, scans, strategies
from jaxonehot._kernels.backend import Backend, Merged
from jaxonehot._kernels.indexed_slices import (
    Entries,
    IndexedSlices,
    Unmerged,
    all_ids,
    all_keys,
    all_rows,
    first_keys,
    in_groups,
    joinable,
    joined,
    offsets,
    positions_in,
    repeated,
    starts_a_run,
    weighted,
)
from jaxonehot._kernels.packed import Table, stored_array
from jaxonehot._kernels.platforms import warn_if_slow_to_collide
from jaxonehot._kernels.reference import FEW_IDS, read_rows_clipped
from jaxonehot._kernels.row_program import TableUpdate, Updated

# Writing rows whose ids differ.


def write_rows(table: Array, ids: Array, rows: Array) -> Array:
    at_ids = table.at[all_different(ids, len(table))]
    return at_ids.set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def add_distinct_rows(table: Array, ids: Array, rows: Array) -> Array:
    at_ids = table.at[all_different(ids, len(table))]
    return at_ids.add(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def add_distinct_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    return add_distinct_rows(table, all_ids(parts), all_rows(parts))


def all_different(ids: Array, height: int) -> Array:
    """`ids`, with an id of its own for each spare place, so that XLA can be told that all differ.

    Unless it knows that, XLA adds by atomics and writes 16-bit rows by compare-and-swap loops. In
    its deterministic mode it also sorts the elements by a 32-bit key, which wraps in a large table.
    The new ids count down from -1, since counting up from the height could overflow.
    """
    places = jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    return jnp.where(ids < height, ids, -1 - places)


# Sorting the ids, and adding up the rows of each run.


class SortedRuns(NamedTuple):
    """The sorted ids of some tables. Each array holds one table's share after another's."""

    keys: Array
    """For each id, in ascending order, a number that only its copies share."""
    order: Array
    """The position that each key had before the sort. Copies keep their order."""
    starts: Array
    """For each place of the merged gradients, where its run starts. It is negative if spare."""
    ids: Array
    """The id of each place. The spare places of a table come last, and hold its height."""

    def share(self, before: Sequence[Unmerged], gradients: Sequence[Unmerged]) -> "SortedRuns":
        """The runs of some consecutive `gradients`, which were sorted after those `before`."""
        first = sum(each.num_ids for each in before)
        positions = slice(first, first + sum(each.num_ids for each in gradients))
        first_place = sum(each.size for each in before)
        places = slice(first_place, first_place + sum(each.size for each in gradients))
        order = self.order[positions] - first
        return SortedRuns(
            self.keys[positions], order, self.starts[places] - first, self.ids[places]
        )


def find_runs(gradients: Sequence[Unmerged]) -> SortedRuns:
    """The runs of gradients that are `joinable`, by one sort."""
    keys = on_every_device(all_keys(gradients))
    positions = positions_in(keys)
    keys, order = lax.sort_key_val(keys, positions)

    counts = [gradient.num_ids for gradient in gradients]
    heights = [gradient.height for gradient in gradients]
    sizes = [gradient.size for gradient in gradients]
    *first_places, num_places = offsets(sizes)

    # The runs of each table fill its places from the first on.
    is_first = starts_a_run(keys)
    numbers = jnp.cumsum(is_first, dtype=jnp.int32)
    first_numbers = read_rows_clipped(numbers, jnp.asarray(offsets(counts)[:-1], jnp.int32))
    shifts = jnp.asarray(first_places, jnp.int32) - first_numbers
    places = numbers + repeated(shifts, counts, numbers.dtype)

    # The first position of each run writes itself to its place, unless its id is no row.
    ids = keys - repeated(first_keys(gradients), counts, keys.dtype)
    has_a_place = is_first & (ids < repeated(heights, counts, keys.dtype))
    spare = vary_like(jnp.full(num_places, -1, jnp.int32), keys)
    starts = write_rows(spare, jnp.where(has_a_place, places, num_places), positions)

    no_ids = repeated(heights, sizes, keys.dtype)
    distinct = jnp.where(starts < 0, no_ids, read_rows_clipped(ids, starts))
    # XLA would otherwise work the ids out again in each kernel that uses them.
    return SortedRuns(keys, order, starts, lax.optimization_barrier(distinct))


_BLOCK = 8
"""Each place reads this many rows, and the heads store a row for every so many ids."""

_BLOCK_OF_HEADS = 16
"""The heads are few, so longer blocks cost them little and save levels."""

Read = Callable[[Array], Array]
"""Gives a row for each of some positions among the sorted keys."""


def _run_sums(keys: Array, read: Read, block: int = _BLOCK) -> Read:
    """A function from some positions to the sum of the rows from each to the end of its run.

    A negative position gives zeros.
    """
    count = len(keys)

    def is_in_run(others: Array, starts: Array) -> Array:
        is_same = read_rows_clipped(keys, others) == read_rows_clipped(keys, starts)
        return is_same & (starts >= 0) & (others < count)

    def within_block(starts: Array) -> Array:
        starts = starts[:, None]
        others = starts + jnp.arange(min(block, count), dtype=starts.dtype)[None]
        is_term = is_in_run(others, starts) & (others < (starts // block + 1) * block)
        # What is left out reads the first row again, which is in the cache by then.
        rows = read(jnp.where(is_term, others, starts))
        return _only(is_term, rows).sum(1, dtype=rows.dtype)

    if count <= block:
        return within_block

    # The barriers have each level stored. Otherwise the next would compute it at every read.
    heads = lax.optimization_barrier(within_block(jnp.arange(0, count, block, dtype=jnp.int32)))
    of_heads = _run_sums(keys[::block], lambda at: read_rows_clipped(heads, at), _BLOCK_OF_HEADS)
    tails = lax.optimization_barrier(of_heads(jnp.arange(len(heads), dtype=jnp.int32)))

    def to_the_end(starts: Array) -> Array:
        next_blocks = starts // block + 1
        goes_on = is_in_run(next_blocks * block, starts)
        tail = read_rows_clipped(tails, jnp.where(goes_on, next_blocks, 0))
        return within_block(starts) + _only(goes_on, tail)

    return to_the_end


def _in_sorted_order(parts: Sequence[IndexedSlices], order: Array) -> Read:
    """A function that reads each id's row from its bag's, so that none is stored for each id."""
    # If devices shared the rows, each read would be an exchange between them.
    ids, rows, weights, bags = joined([on_every_device(_with_a_bag(part)) for part in parts])
    bags = order // ids.shape[1] if bags is None else read_rows_clipped(bags, order)
    if weights is not None:
        weights = read_rows_clipped(weights.ravel(), order)
    # One barrier for all three would make the bags depend on the rows, and could not be transposed.
    rows, bags, weights = jax.tree.map(lax.optimization_barrier, (rows, bags, weights))

    def read(positions: Array) -> Array:
        of_bags = read_rows_clipped(rows, read_rows_clipped(bags, positions))
        if weights is None:
            return of_bags
        return weighted(of_bags, read_rows_clipped(weights, positions))

    return read


def _with_a_bag(part: IndexedSlices) -> IndexedSlices:
    """Ragged ids may have no bag at all, and then need a row of zeros to read."""
    if part.segments is None or len(part.rows):
        return part
    return part._replace(rows=padded(part.rows, 0, 1, 0))


def _only(is_kept: Array, rows: Array) -> Array:
    """`rows`, with zeros for those not kept. A product would not do, as they may hold NaN."""
    return jnp.where(expand(is_kept, rows.ndim), rows, jnp.zeros((), rows.dtype))


# Merging, with one sort for all the tables whose rows are alike.

_MOST_JOINED = 2**24
"""Tables share a merge up to this many elements, at a row for each id. That copies the rows."""


class _MergeGroup(NamedTuple):
    """Some gradients whose rows are added up by the same kernels."""

    gradients: Sequence[Unmerged]
    runs: SortedRuns

    def sums(self) -> Read:
        """A function from some of the `starts` of the runs to their merged rows."""
        parts = [part for gradient in self.gradients for part in gradient.parts]
        return _run_sums(self.runs.keys, _in_sorted_order(parts, self.runs.order))

    def merged(self) -> list[Merged]:
        rows = self.sums()(self.runs.starts)
        if len(self.gradients) == 1:
            return [Merged(self.runs.ids, rows)]
        sizes = [gradient.size for gradient in self.gradients]
        # Without the barrier, XLA may compute the sums in a kernel for each table.
        rows = lax.optimization_barrier(rows)
        return list(map(Merged, lax.split(self.runs.ids, sizes), lax.split(rows, sizes)))


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    return in_groups(_merge_joinable, gradients, joinable(gradients))


def _merge_joinable(gradients: list[Unmerged]) -> list[Merged]:
    if _needs_no_sort(gradients):
        return [_merge_by_comparing(gradients[0])]
    return [merged for group in _merge_groups(gradients) for merged in group.merged()]


def _needs_no_sort(gradients: Sequence[Unmerged]) -> bool:
    """Whether there are a few ids of one table, each of which can keep its position."""
    first, *others = gradients
    return not others and not first.packed and first.size == first.num_ids <= FEW_IDS


def _merge_by_comparing(gradient: Unmerged) -> Merged:
    """The first copy of each id adds up the rows of all."""
    ids = all_ids(gradient.parts)
    rows = all_rows(gradient.parts)
    is_copy = ids[:, None] == ids[None, :]
    is_first = ~jnp.tril(is_copy, -1).any(1) & (ids < gradient.height)
    is_term = expand(is_copy & is_first[:, None], rows.ndim + 1)
    terms = jnp.where(is_term, rows[None], jnp.zeros((), rows.dtype))
    return Merged(jnp.where(is_first, ids, gradient.height), terms.sum(1, dtype=rows.dtype))


def _merge_groups(gradients: Sequence[Unmerged]) -> Iterator[_MergeGroup]:
    """Gradients that are `joinable`, sorted at once, in consecutive groups."""
    all_runs = find_runs(gradients)
    first = 0
    while first < len(gradients):
        members = _as_many_as_fit(gradients[first:], _MOST_JOINED)
        yield _MergeGroup(members, all_runs.share(gradients[:first], members))
        first += len(members)


def _as_many_as_fit(gradients: Sequence[Unmerged], room: int) -> Sequence[Unmerged]:
    """The first of `gradients`, and those after it that keep the elements within `room`."""
    for count, gradient in enumerate(gradients):
        room -= gradient.num_ids * gradient.row_elements
        if room < 0:
            return gradients[: max(count, 1)]
    return gradients


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    size = min(sum(part.ids.size for part in parts), len(table))
    if not size:
        return table
    (merged,) = merge_together([Unmerged(parts, len(table), size, packed=False)])
    return add_distinct_rows(table, *merged)


# Pooling, without storing a row for each id, and mostly without atomics.

_LONG_BAG = 32
"""From this many ids on, XLA stores the rows that it reads, transposed, before it adds them."""

_PIECE = 16
"""A long bag is pooled in pieces of this many ids."""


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
    bags = jnp.where(starts_a_run(segments), segments, num_bags)
    empty = vary_like(jnp.full(num_bags, -1, jnp.int32), segments)
    starts = write_rows(empty, bags, positions_in(segments))

    def read(positions: Array) -> Array:
        some = jax.tree.map(lambda array: read_rows_clipped(array, positions), entries)
        return reference.read_weighted(table, some.ids, some.weights)

    return _run_sums(segments, read)(starts)


def unpool(rows: Array, entries: Entries, height: int) -> Array:
    """One plain scatter, as in JAX's own gradient, so that devices can share the batch."""
    warn_if_slow_to_collide(rows)
    return reference.unpool(rows, entries, height)


# Updating rows. Every gradient is merged, so that no two threads write to one row.

_MOST_AT_ONCE = 2**25
"""An update whose places hold more elements than this goes in chunks, each of which merges only
its own places. New rows must be stored until they are written: three for each id under Adam."""

_NUM_CHUNKS = 16


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    updates = [never_unmerged(update) for update in updates]
    labels = joinable([update.unmerged for update in updates])
    for number, update in enumerate(updates):
        if update.merged is not None:
            labels[number] = number  # It needs no sort, and so has none to share.
    return in_groups(_update_joinable, updates, labels)


def never_unmerged(update: TableUpdate) -> TableUpdate:
    """`update`, merged even if it could skip that.

    Copies of an id would be added by atomics, in an order that differs between replicas.
    """
    if not update.skips_merge:
        return update
    places = update.unmerged.num_ids
    return dataclasses.replace(update, merged=None, skips_merge=False, places=places, chunk=0)


def _update_joinable(updates: list[TableUpdate]) -> list[Updated]:
    gradients = [update.unmerged for update in updates]
    if updates[0].merged is not None:
        return [_update_merged(updates[0], Merged(*updates[0].merged))]
    if _needs_no_sort(gradients):
        return strategies.update_at_once(BACKEND, updates)

    results: list[Updated] = []
    latest: list[Updated] = []
    for group in _merge_groups(gradients):
        # XLA would otherwise compute the rows of many groups before it writes and frees any.
        if latest and varying_axes(latest) == varying_axes(group.runs):
            latest, runs = lax.optimization_barrier((latest, group.runs))
            group = group._replace(runs=runs)
        results += latest
        members = updates[len(results) : len(results) + len(group.gradients)]
        latest = _update_group(members, group)
    return results + latest


def _update_group(updates: list[TableUpdate], group: _MergeGroup) -> list[Updated]:
    if len(updates) > 1 or not _is_large(updates[0]):
        return strategies.update_merged(BACKEND, updates, group.merged())
    sums = group.sums()

    def gradient_at(places: Array) -> Array:
        return sums(read_rows_clipped(group.runs.starts, places))

    return [_update_in_chunks(updates[0], group.runs.ids, gradient_at)]


def _update_merged(update: TableUpdate, merged: Merged) -> Updated:
    if _is_large(update):
        read = functools.partial(read_rows_clipped, merged.rows)
        return _update_in_chunks(update, merged.ids, read)
    (updated,) = strategies.update_merged(BACKEND, [update], [merged])
    return updated


def _is_large(update: TableUpdate) -> bool:
    """A program that reads no table stores no new rows, so chunks would save it nothing."""
    elements = update.places * update.unmerged.row_elements
    return bool(update.program.reads) and elements > _MOST_AT_ONCE


def _update_in_chunks(update: TableUpdate, ids: Array, gradient_at: Read) -> Updated:
    """`ids` has one for each place, and `gradient_at` gives the merged rows of some places."""
    length = -(-len(ids) // _NUM_CHUNKS)
    places = lambda start: (start + jnp.arange(length)).astype(jnp.int32)

    results = None
    if update.program.has_result:
        row = update.program.jaxpr.outvars[-1].aval
        zeros = jnp.zeros((len(ids), *row.shape), row.dtype)
        results = vary_like(zeros, (ids, update.tables, update.shared))

    # The loop stops after the last id. As its length is not known, the host must wait for each
    # turn, but that costs less than running the spare places.
    last_place = jnp.where(ids < update.height, jnp.arange(len(ids)), 0).max()
    chunks = strategies.Chunks(
        length=length,
        num_chunks=last_place // length + 1,
        ids=padded(ids, 0, length * _NUM_CHUNKS, update.height),
        rows=results,
        gradient_at=lambda _, start: gradient_at(places(start)),
        with_results=lambda rows, start, new: write_rows(rows, places(start), new),
    )
    return strategies.update_in_chunks(BACKEND, update, chunks)._replace(ids=ids)


# The back end.


def with_merging(
    backend: Backend,
    merge_together: Callable[[Sequence[Unmerged]], list[Merged]],
    add_to_table: Callable[[Array, tuple[IndexedSlices, ...]], Array],
) -> Backend:
    """`backend` with these two kernels, which merge by a sort, and those that follow from them."""

    def merge(parts: tuple[IndexedSlices, ...], height: int, size: int, packed: bool) -> Merged:
        (merged,) = merge_together([Unmerged(parts, height, size, packed)])
        return merged

    def merge_in_order(parts: tuple[IndexedSlices, ...], height: int, size: int) -> Merged:
        return merge(parts, height, size, packed=True)  # Only a sort packs the places.

    def add_rows(table: Array, ids: Array, rows: Array) -> Array:
        return add_to_table(table, (IndexedSlices.of(ids, rows),))

    return backend._replace(
        merge=merge,
        merge_in_order=merge_in_order,
        merge_together=merge_together,
        add_rows=add_rows,
        add_to_table=add_to_table,
    )


BACKEND = with_merging(reference.BACKEND, merge_together, add_to_table)._replace(
    pool=pool,
    unpool=unpool,
    write_rows=write_rows,
    add_distinct_rows=add_distinct_rows,
    add_distinct_to_table=add_distinct_to_table,
    update_rows=update_rows,
    scan=functools.partial(scans.by_blocks, 8),
)
