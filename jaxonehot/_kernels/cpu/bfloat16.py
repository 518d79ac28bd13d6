"""Some versions of XLA's CPU compiler convert a whole bfloat16 table to touch any of its rows."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
from jax import Array

_LARGE_TABLE = 2**20


def is_widened(table: Array) -> bool:
    """Whether XLA converts all of `table` to float32 to write into it, or to read it in a loop."""
    return table.dtype == jnp.bfloat16 and jax.default_backend() == "cpu" and _compiler_widens()


def warn_if_widened(table: Array) -> None:
    """Warn before rows of `table` are written, if that will cost all of it."""
    if table.size >= _LARGE_TABLE and is_widened(table):
        warnings.warn(
            f"On a CPU this version of JAX converts a whole bfloat16 table, {table.shape}, "
            "to write any of its rows. Upgrade JAX, or store the table in float32 and cast it "
            "where it is looked up.",
            stacklevel=3,
        )


@functools.cache
def _compiler_widens() -> bool:
    # A new thread is outside the caller's traces and meshes.
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(_probe).result()


def _probe() -> bool:
    """Compile a write of two rows, and see whether its temporaries are as large as the table."""
    table = jax.ShapeDtypeStruct((4096,), jnp.bfloat16)
    ids = jax.ShapeDtypeStruct((2,), jnp.int32)
    write = jax.jit(lambda table, ids: table.at[ids].set(0), donate_argnums=0)
    memory = write.lower(table, ids).compile().memory_analysis()
    return getattr(memory, "temp_size_in_bytes", 0) >= table.size
