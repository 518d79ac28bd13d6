"""Writing rows whose ids differ, and telling XLA so.

Unless it knows that, XLA adds by atomics and writes 16-bit rows by compare-and-swap loops. In its
deterministic mode it also sorts the elements by a 32-bit key, which wraps in a large table.
"""

import jax.numpy as jnp
from jax import Array

from jaxonehot._kernels.contribution import Contribution, all_ids, all_rows


def write_rows(table: Array, ids: Array, rows: Array) -> Array:
    at_ids = table.at[all_different(ids, len(table))]
    return at_ids.set(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def add_distinct_rows(table: Array, ids: Array, rows: Array) -> Array:
    at_ids = table.at[all_different(ids, len(table))]
    return at_ids.add(rows, mode="drop", unique_indices=True, wrap_negative_indices=False)


def add_distinct_to_table(table: Array, parts: tuple[Contribution, ...]) -> Array:
    return add_distinct_rows(table, all_ids(parts), all_rows(parts))


def all_different(ids: Array, height: int) -> Array:
    """`ids`, with an id of its own for each spare place, since the promise covers those too.

    They count down from -1. Counting up from the height could overflow.
    """
    places = jnp.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    return jnp.where(ids < height, ids, -1 - places)
