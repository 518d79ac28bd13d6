"""Loops that take a batch a piece at a time, so that its rows never leave the cache."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels.contribution import Entries

CHUNK_ELEMENTS = 2**17
"""Up to this many elements are handled at once."""

_COLUMN_ELEMENTS = 2**12
"""A column with fewer elements does not pay for a turn of a loop."""

_RUN_ELEMENTS = 2**14
"""How many elements of ragged bags one turn of a loop takes."""

Step = Callable[[Array, Entries], Array]
"""Adds what some entries give to a running total."""


def is_worth_a_column_loop(ids: Array, row_shape: tuple[int, ...]) -> bool:
    """Whether padded bags are better taken one column of ids at a time."""
    *batch_shape, width = ids.shape
    column = math.prod(batch_shape) * math.prod(row_shape)
    if not isinstance(column * width, int):  # `jax.export` may make a size symbolic.
        return False
    return width > 1 and column >= _COLUMN_ELEMENTS and column * width >= CHUNK_ELEMENTS


def over_columns(step: Step, total: Array, entries: Entries, unroll: int = 1) -> Array:
    """Run `step` on the first id of every padded bag, then on the second, and so on."""
    columns = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), entries)
    body = lambda total, column: (step(total, column), None)
    return lax.scan(body, vary_like(total, entries), columns, unroll=unroll)[0]


def over_runs(step: Step, total: Array, entries: Entries) -> Array:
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
