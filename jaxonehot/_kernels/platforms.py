"""What the platform is slow at, and how much memory it has.

Two faults of some versions of XLA make a step slow, though never wrong, and so get warnings:

- The GPU compiler adds floats by a compare-and-swap loop. Threads whose ids collide then retry one
  another, which can make a scatter hundreds of times slower.
- The CPU compiler *widens* a bfloat16 table: it converts all of it to touch any of its rows.
"""

import contextlib
import functools
import math
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib.version
from jax import Array

from jaxonehot._core.trees import is_tracer
from jaxonehot._kernels.packed import Table

_FAST_ATOMICS_SINCE = (0, 11, 2)

_LARGE_TABLE = 2**20
"""Converting a table with fewer elements costs too little to warn of."""

Change = Callable[[Array, Array], Array]
"""Changes the rows of a table at some ids."""


def has_slow_atomics() -> bool:
    """Only the machine code shows this, so it goes by the version. A test compares the two."""
    return jaxlib.version.__version_info__ < _FAST_ATOMICS_SINCE


def warn_if_slow_to_collide(rows: Table) -> None:
    """Warn before `rows` are added by a scatter whose ids may repeat."""
    is_at_risk = jnp.issubdtype(rows.dtype, jnp.inexact) and jax.default_backend() == "gpu"
    if is_at_risk and has_slow_atomics():
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"On a GPU jaxlib {jaxlib.version.__version__} adds floats very slowly where ids repeat, "
        "as they do in a dense gradient or in x.T @ y. Upgrade JAX and its CUDA "
        f"plugin to {'.'.join(map(str, _FAST_ATOMICS_SINCE))} or later.",
        stacklevel=4,
    )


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


def memory_limit(array: Array) -> float:
    """The bytes that the devices of `array` can hold, or infinity if that is not known."""
    if isinstance(array, jax.Array) and not is_tracer(array):
        devices = list(array.devices())
    else:
        devices = jax.local_devices()[:1]
    device = next(device for device in devices if device.process_index == jax.process_index())
    if device.platform == "cpu":
        return _host_memory()
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit", math.inf) * len(devices)


def _host_memory() -> float:
    """The machine's memory, or the limit of its container if that is lower."""
    limit = math.inf
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit
