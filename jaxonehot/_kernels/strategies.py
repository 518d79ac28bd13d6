"""Ways to run a row program on a table, built from a back end's other kernels.

A strategy takes the back end and some updates, and gives the result of each. `run_strategies` lets
each table take the strategy that suits it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array, lax

from jaxonehot._kernels.backend import Backend, Merged
from jaxonehot._kernels.indexed_slices import all_ids, all_rows, in_groups
from jaxonehot._kernels.row_program import TableUpdate, Updated

Strategy = Callable[[Backend, list[TableUpdate]], list[Updated]]


def choose_strategy(update: TableUpdate) -> Strategy:
    if update.skips_merge:
        return add_without_merging
    return update_at_once


def run_strategies(
    backend: Backend,
    updates: list[TableUpdate],
    choose: Callable[[TableUpdate], Strategy] = choose_strategy,
) -> list[Updated]:
    """Give each strategy all the updates that choose it, so that it can share work among them."""

    def run(alike: list[TableUpdate]) -> list[Updated]:
        return choose(alike[0])(backend, alike)

    return in_groups(run, updates, [choose(update) for update in updates])


def add_without_merging(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    """Scale the row of each id and add it. The scatter adds up the repeated ones."""
    results = []
    for update in updates:
        ids = all_ids(update.gradient)
        rows = new_rows(update, ids, all_rows(update.gradient))
        results.append(store(backend, update, ids, rows))
    return results


def update_at_once(backend: Backend, updates: list[TableUpdate]) -> list[Updated]:
    """Merge each gradient, compute the new rows of all the tables, and only then write them."""
    return update_merged(backend, updates, merged_gradients(backend, updates))


def update_merged(
    backend: Backend, updates: list[TableUpdate], gradients: list[Merged]
) -> list[Updated]:
    """`update_at_once`, given the merged gradients."""
    rows = [new_rows(update, *merged) for update, merged in zip(updates, gradients, strict=True)]

    # Unless every read comes before every write, XLA copies the tables. One barrier serves all.
    readers = [number for number, update in enumerate(updates) if update.program.reads]
    if readers:
        ordered = iter(backend.barrier([row for number in readers for row in rows[number]]))
        for number in readers:
            rows[number] = [next(ordered) for _ in rows[number]]

    each = zip(updates, gradients, rows, strict=True)
    return [store(backend, update, merged.ids, new) for update, merged, new in each]


class Chunks(NamedTuple):
    """How a loop takes a merged gradient. It carries `rows`, into which it stores any results."""

    length: int
    num_chunks: Array | int
    ids: Array
    """Those of the merged gradient, filled up to whole chunks."""
    rows: Any
    gradient_at: Callable[[Any, Array], Array]
    """From `rows` and the first place of a chunk, that chunk's merged rows."""
    with_results: Callable[[Any, Array, Array], Array]
    """From `rows`, the first place of a chunk and its results, the new `rows`."""


def update_in_chunks(backend: Backend, update: TableUpdate, chunks: Chunks) -> Updated:
    """Read, step and write the rows of one chunk after another."""

    def update_chunk(number: Array, carry: tuple[list[Array], Any]) -> tuple[list[Array], Any]:
        written, rows = carry
        current = update.with_written(written)
        start = number * chunks.length
        ids = lax.dynamic_slice_in_dim(chunks.ids, start, chunks.length)
        new = backend.barrier(new_rows(current, ids, chunks.gradient_at(rows, start)))
        written, _, results = store(backend, current, ids, new)
        if results is not None:
            rows = chunks.with_results(rows, start, results)
        return written, rows

    written = [update.tables[write.table] for write in update.program.writes]
    written, rows = lax.fori_loop(0, chunks.num_chunks, update_chunk, (written, chunks.rows))
    return Updated(written, chunks.ids, rows if update.program.has_result else None)


def merged_gradients(backend: Backend, updates: list[TableUpdate]) -> list[Merged]:
    missing = [update.unmerged for update in updates if update.merged is None]
    found = iter(backend.merge_together(missing))
    return [next(found) if update.merged is None else Merged(*update.merged) for update in updates]


def new_rows(update: TableUpdate, ids: Array, gradient: Array) -> list[Array]:
    """Read the old rows at `ids`, and run the program on them."""
    program = update.program
    # Clipping is cheaper than masking, and what a spare place reads is dropped anyway.
    read = lambda table: table.at[ids].get(mode="clip", wrap_negative_indices=False)
    old = [read(update.tables[number]) for number in program.reads]
    return program.on_rows(ids, gradient, old, update.shared)


def store(backend: Backend, update: TableUpdate, ids: Array, rows: list[Array]) -> Updated:
    """Put the results of the program where it says that they go."""
    writes = update.program.writes
    add = backend.add_rows if update.skips_merge else backend.add_distinct_rows
    written = []
    for write, new in zip(writes, rows[: len(writes)], strict=True):
        kernel = add if write.adds else backend.write_rows
        written.append(kernel(update.tables[write.table], ids, new))
    if update.program.has_result:
        return Updated(written, ids, rows[-1])
    return Updated(written, ids, None)
