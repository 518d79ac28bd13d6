"""Ways to run a row program on a table, built from a back end's other kernels.

A strategy takes the back end and some updates, and gives the result of each. `run_strategies` lets
each table take the strategy that suits it.
"""

from collections.abc import Callable

import jax
from jax import Array

from jaxonehot._kernels.backend import Backend, Merged
from jaxonehot._kernels.contribution import all_ids, all_rows
from jaxonehot._kernels.table_update import TableUpdate, Updated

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
    choosers: dict[Strategy, list[int]] = {}
    for number, update in enumerate(updates):
        choosers.setdefault(choose(update), []).append(number)

    results: dict[int, Updated] = {}
    for strategy, numbers in choosers.items():
        updated = strategy(backend, [updates[number] for number in numbers])
        results.update(zip(numbers, updated, strict=True))
    return [results[number] for number in range(len(updates))]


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
    gradients = [merged_gradient(backend, update) for update in updates]
    rows = [new_rows(update, *merged) for update, merged in zip(updates, gradients, strict=True)]

    # Unless every read comes before every write, XLA copies the tables. One fence serves them all.
    readers = [number for number, update in enumerate(updates) if update.program.reads]
    if readers:
        fenced = iter(backend.fence([row for number in readers for row in rows[number]]))
        for number in readers:
            rows[number] = [next(fenced) for _ in rows[number]]

    each = zip(updates, gradients, rows, strict=True)
    return [store(backend, update, merged.ids, new) for update, merged, new in each]


def merged_gradient(backend: Backend, update: TableUpdate) -> Merged:
    if update.merged is not None:
        return Merged(*update.merged)
    # Under `jit`, tables of one shape share one trace of the merge.
    merge = jax.jit(backend.merge, static_argnums=(1, 2, 3))
    return merge(update.gradient, update.height, update.places, update.chunk > 0)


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
    written = []
    for write, new in zip(writes, rows[: len(writes)], strict=True):
        kernel = backend.add_rows if write.adds else backend.write_rows
        written.append(kernel(update.tables[write.table], ids, new))
    if update.program.has_result:
        return Updated(written, ids, rows[-1])
    return Updated(written, ids, None)
