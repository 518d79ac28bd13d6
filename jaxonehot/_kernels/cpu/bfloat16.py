"""Some versions of XLA's CPU compiler convert a whole bfloat16 table to touch any of its rows."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array

_LARGE_TABLE = 2**20

Change = Callable[[Array, Array], Array]
"""Changes the rows of a table at some ids."""


def is_widened(table: Array) -> bool:
    """Whether XLA converts all of `table` to float32 to write into it, or to read it in a loop."""
    return _is_widened_by(_write, table)


def warn_if_widened(table: Array) -> None:
    """Warn before rows of `table` are written, if that will cost all of it."""
    if table.size >= _LARGE_TABLE and is_widened(table):
        warnings.warn(
            f"On a CPU this version of JAX converts a whole bfloat16 table, {table.shape}, "
            "to write any of its rows without jaxonehot's native core. Upgrade JAX, or store the "
            "table in float32 and cast it where it is looked up.",
            stacklevel=4,
        )


def warn_if_not_folded(zeros: Array) -> None:
    """Warn before rows are scattered into `zeros`, if adding that to a table costs all of it."""
    if zeros.size >= _LARGE_TABLE and _is_widened_by(_add_a_scatter, zeros):
        warnings.warn(
            f"On a CPU this version of JAX converts a whole bfloat16 table, {zeros.shape}, "
            "to add an Equinox model's updates to it. Use tx.step(grads, state, model) in place "
            "of tx.update and apply_updates.",
            stacklevel=3,
        )


def _write(table: Array, ids: Array) -> Array:
    return table.at[ids].set(0)


def _add_a_scatter(table: Array, ids: Array) -> Array:
    return table + jnp.zeros_like(table).at[ids].add(1)


def _is_widened_by(change: Change, table: Array) -> bool:
    is_at_risk = table.dtype == jnp.bfloat16 and jax.default_backend() == "cpu"
    return is_at_risk and _compiler_widens(change)


@functools.cache
def _compiler_widens(change: Change) -> bool:
    # A new thread is outside the caller's traces and meshes.
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(_probe, change).result()


def _probe(change: Change) -> bool:
    """Compile a change of two rows, and see whether its temporaries are as large as the table."""
    table = jax.ShapeDtypeStruct((4096,), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((2,), jnp.int32)
    memory = jax.jit(change, donate_argnums=0).lower(table, ids).compile().memory_analysis()
    return getattr(memory, "temp_size_in_bytes", 0) >= table.size
