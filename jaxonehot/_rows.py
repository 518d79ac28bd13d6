"""Reading and writing rows of a table, by ids that are in range or past the end."""

import functools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import expand
from jaxonehot._core.sharding import vary_like

CHUNK_ELEMENTS = 2**17
"""How much of a table a CPU handles at a time, so that the temporaries stay in its cache."""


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


def add_many(table: Array, ids: Array, rows: Array) -> Array:
    """`add` for a vector of ids. A CPU copies the rows that it scatters, so it goes by chunks."""
    chunks = math.gcd(len(ids), 2 ** (rows.size // CHUNK_ELEMENTS).bit_length())
    if chunks < 16:
        return add(table, ids, rows)

    def in_chunks(table: Array, *entries: Array) -> Array:
        pieces = tuple(x.reshape(chunks, -1, *x.shape[1:]) for x in entries)
        add_chunk = lambda table, piece: (add(table, *piece), None)
        return lax.scan(add_chunk, vary_like(table, entries), pieces)[0]

    return lax.platform_dependent(table, ids, rows, cpu=in_chunks, default=add)


def write(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at the distinct `ids`. An id past the end is dropped."""
    if table.size >= 2**20 and is_widened(table):
        warnings.warn(
            f"On a CPU this version of JAX converts a whole bfloat16 table, {table.shape}, "
            "to write any of its rows. Upgrade JAX, or store the table in float32 and cast it "
            "where it is looked up.",
            stacklevel=2,
        )
    return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)


def is_widened(table: Array) -> bool:
    """Whether XLA converts all of `table` to float32 to write into it, or to read it in a loop."""
    return table.dtype == jnp.bfloat16 and jax.default_backend() == "cpu" and _cpu_widens()


@functools.cache
def _cpu_widens() -> bool:
    def probe() -> bool:
        table = jax.ShapeDtypeStruct((4096,), jnp.bfloat16)
        scatter = jax.jit(lambda x, ids: x.at[ids].set(0), donate_argnums=0)
        compiled = scatter.lower(table, jax.ShapeDtypeStruct((2,), jnp.int32)).compile()
        return getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0) >= table.size

    # A new thread is outside the caller's traces and meshes.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(probe).result()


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
