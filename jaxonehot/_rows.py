"""Reading and writing rows of a table, by ids that are in range or past the end."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._sharding import vary_like


def expand(x: Array, ndim: int) -> Array:
    """`x` with trailing axes of size 1, up to `ndim` axes."""
    return lax.expand_dims(x, range(x.ndim, ndim))


def read(table: Array, ids: Array) -> Array:
    """The rows at `ids`; zeros for an id past the end."""
    if not table.shape[0]:
        return jnp.zeros(ids.shape + table.shape[1:], table.dtype)
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def read_clipped(table: Array, ids: Array) -> Array:
    """The rows at `ids`; the last row for an id past the end. It spares `read` its mask."""
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def add(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` added at `ids`. An id past the end is dropped."""
    return table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)


def write(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at the distinct `ids`, a vector. An id past the end is dropped."""
    if table.dtype == jnp.bfloat16 and ids.size:
        return lax.platform_dependent(table, ids, rows, cpu=_write_in_turn, default=_scatter)
    return _scatter(table, ids, rows)


def _scatter(table: Array, ids: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)


def _write_in_turn(table: Array, ids: Array, rows: Array) -> Array:
    # Some CPU compilers widen a whole bfloat16 table to scatter into it, but not to slice it.
    order = jnp.nonzero(ids < table.shape[0], size=ids.size)[0]

    def write_one(turn: Array, table: Array) -> Array:
        return lax.dynamic_update_index_in_dim(table, rows[order[turn]], ids[order[turn]], 0)

    return lax.fori_loop(0, jnp.sum(ids < table.shape[0]), write_one, vary_like(table, (ids, rows)))


def worth_a_column_loop(bags: tuple[int, ...], row_shape: tuple[int, ...]) -> bool:
    """Whether a CPU should take ids of shape `bags` one column at a time.

    XLA's CPU backend stores a row for each id of a gather that it sums, or of a broadcast that it
    scatters. A loop avoids that, and pays once those rows outgrow the cache.
    """
    column = math.prod(bags[:-1]) * math.prod(row_shape)
    return bags[-1] > 1 and column >= 2**12 and column * bags[-1] >= 2**17


def columns(tree: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
    """The ids and weights of bags, with their last axis first, for `lax.scan`."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)


def weighted(rows: Array, weights: Array | None) -> Array:
    """Each row times its weight."""
    return rows if weights is None else rows * expand(weights, rows.ndim)


def spread(rows: Array, bags: tuple[int, ...], weights: Array | None) -> Array:
    """From one row for each bag, one weighted row for each id. The ids have shape `bags`."""
    axis = len(bags) - 1
    kept = tuple(d for d in range(rows.ndim + 1) if d != axis)
    return weighted(lax.broadcast_in_dim(rows, bags + rows.shape[axis:], kept), weights)
