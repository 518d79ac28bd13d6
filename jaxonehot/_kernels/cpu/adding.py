"""Adding rows to a table on a CPU, without storing a row for each id."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import reference
from jaxonehot._kernels.contribution import (
    Contribution,
    Entries,
    all_ids,
    all_rows,
    row_per_id,
    weighted,
)
from jaxonehot._kernels.cpu import loops
from jaxonehot._kernels.reference import add_rows
from jaxonehot._kernels.slots import add_at_once

_FEWEST_CHUNKS = 16
"""With fewer chunks than this, a loop is no quicker than one scatter."""


def add_bags(table: Array, part: Contribution) -> Array:
    """`table` plus `part`, whose rows are repeated for only some of its ids at a time."""

    def add_run(table: Array, run: Entries) -> Array:
        return add_rows(table, run.ids, row_per_id(part.rows, run))

    def add_column(table: Array, column: Entries) -> Array:
        return add_rows(table, column.ids, weighted(part.rows, column.weights))

    table = vary_like(table, part)
    if part.segments is not None:
        return loops.over_runs(add_run, table, part.entries)
    if loops.is_worth_a_column_loop(part.ids, part.rows.shape[1:]):
        return loops.over_columns(add_column, table, part.entries)
    return add_at_once(table, part)


def unpool(rows: Array, entries: Entries, height: int) -> Array:
    if entries.segments is None:
        # If devices share the batch, each turn of a loop would sum the table between them.
        return reference.unpool(rows, entries, height)
    zeros = jnp.zeros((height, *rows.shape[1:]), rows.dtype)
    return add_bags(zeros, Contribution.of_bags(entries, rows))


def add_to_table(table: Array, parts: tuple[Contribution, ...]) -> Array:
    padded = tuple(part for part in parts if part.segments is None)
    if padded:
        table = _add_in_chunks(table, all_ids(padded), all_rows(padded))
    for part in parts:
        if part.segments is not None:
            table = add_bags(table, part)
    return table


def _add_in_chunks(table: Array, ids: Array, rows: Array) -> Array:
    """XLA copies the rows that it scatters, which is cheap only while they fit in the cache."""
    wanted_chunks = 2 ** (rows.size // loops.CHUNK_ELEMENTS).bit_length()
    num_chunks = math.gcd(len(ids), wanted_chunks)
    if num_chunks < _FEWEST_CHUNKS:
        return add_rows(table, ids, rows)
    chunks = (ids.reshape(num_chunks, -1), rows.reshape(num_chunks, -1, *rows.shape[1:]))
    add_chunk = lambda table, chunk: (add_rows(table, *chunk), None)
    return lax.scan(add_chunk, vary_like(table, chunks), chunks)[0]
