"""Small operations on arrays that several parts need.

In which dtype numbers are added up.

Copying one array into the leading part of another, whose dtype and devices it takes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxonehot._core.sharding import device_count, partitioned, spec_of
from jaxonehot._core.trees import is_tracer


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to add: float32 or int32 for anything narrower, else `dtype` itself."""
    dtype = np.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.int32)


def is_on_host(tree: Any) -> bool:
    """Whether `tree` holds no JAX array, traced or not."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def namespace_of(tree: Any) -> Any:
    """NumPy for data that is on the host, and else `jax.numpy`.

    JAX would compile each operation for each new shape, and keep the result for good. It would
    also start its back end, which hangs in a process that was forked, as a data loader's worker is.
    """
    return np if is_on_host(tree) else jnp


def expand(x: Array, ndim: int) -> Array:
    """`x` with trailing axes of size 1, up to `ndim` axes."""
    return lax.expand_dims(x, range(x.ndim, ndim))


def padded(x: Array, axis: int, size: int, fill: float, start: int = 0) -> Array:
    """`x` at `start` along an `axis` of `size`, with `fill` before and after it."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (start, size - start - x.shape[axis])
    return jnp.pad(x, widths, constant_values=fill)


def check_fits(old: Any, into: Any, name: str) -> None:
    """Raise unless `into` can hold all of `old`."""
    old_shape, new_shape = np.shape(old), np.shape(into)
    if len(old_shape) != len(new_shape) or np.greater(old_shape, new_shape).any():
        raise ValueError(
            f"grow cannot put {name}, of shape {old_shape}, into one of shape {new_shape}: no axis "
            "may shrink, come or go. The old tree is the first argument."
        )
    if hasattr(into, "dtype") and not _holds(into, old):
        dtype = getattr(old, "dtype", type(old).__name__)
        raise TypeError(
            f"grow cannot put {name}, of dtype {dtype}, into one of dtype {into.dtype} without "
            "changing its values. Make the fresh tree in that dtype, or cast the old one first."
        )


def _holds(into: Any, old: Any) -> bool:
    if isinstance(old, int | float | complex):
        if jnp.issubdtype(into.dtype, jnp.inexact):
            return not isinstance(old, complex) or jnp.iscomplexobj(into)
        old = np.asarray(old)
    if old.dtype == into.dtype:
        return True
    both_are = lambda kind: jnp.issubdtype(old.dtype, kind) and jnp.issubdtype(into.dtype, kind)
    if both_are(jnp.integer):
        is_on_host = not isinstance(old, jax.Array)
        return np.can_cast(old.dtype, into.dtype) or (
            is_on_host and np.array_equal(old.astype(into.dtype), old)
        )
    if both_are(jnp.floating) or both_are(jnp.complexfloating):
        # JAX reads NumPy's float64 as float32 everywhere, unless it has 64 bits.
        dtype = jnp.result_type(old) if isinstance(into, jax.Array) else old.dtype
        return jnp.finfo(dtype).bits < jnp.finfo(into.dtype).bits or dtype == into.dtype
    return both_are(np.character) and np.can_cast(old.dtype, into.dtype)


def copied_into(old: Any, into: Any) -> Any:
    """`into`, with `old` in its leading part. It shares no memory with either."""
    if not hasattr(into, "dtype"):
        return jnp.copy(old) if isinstance(old, jax.Array) else old
    if not isinstance(into, jax.Array) and not is_tracer(old):
        result = np.array(into)
        result[tuple(slice(size) for size in np.shape(old))] = old
        return result

    old = on_devices_of(old, into)
    if is_tracer(old) or is_tracer(into) or not into.committed:
        return _with_leading_part(old, into)
    return _laid_out(into.sharding)(old, into)


def on_devices_of(old: Any, into: Any) -> Array:
    """`old`, where one computation can take it and `into`."""
    if is_tracer(old) or is_tracer(into) or not isinstance(into, jax.Array):
        return jnp.asarray(old)
    if not into.committed:
        return _uncommitted(old)
    sharding = into.sharding
    if isinstance(sharding, jax.NamedSharding):
        pairs = zip(np.shape(old), sharding.spec, strict=False)
        pieces = lambda axes: device_count(sharding.mesh, tuple(jax.tree.leaves(axes)))
        spec = [None if size % pieces(axes) else axes for size, axes in pairs]
        sharding = sharding.update(spec=jax.P(*spec))
    return jax.device_put(old, sharding)


def _uncommitted(old: Any) -> Array:
    """Only the host can free an array of the devices that an earlier run put it on."""
    if not getattr(old, "committed", False):
        return jnp.asarray(old)
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(old))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))
    return jnp.asarray(np.asarray(old))


@functools.lru_cache
def _laid_out(sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(_with_leading_part, out_shardings=sharding)


@jax.jit(keep_unused=True)
def _with_leading_part(old: Array, into: Array) -> Array:
    def run(old: Array, into: Array) -> Array:
        old = old.astype(into.dtype) if old.dtype != into.dtype else old
        if old.shape == into.shape:
            return jnp.copy(old)
        if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
            return lax.dynamic_update_slice(into, old, [0] * old.ndim)
        # For an update of a slice, XLA would gather a sharded `old` onto every device.
        widths = [(0, new - size) for size, new in zip(old.shape, into.shape, strict=True)]
        is_old = jnp.pad(jnp.ones(old.shape, bool), widths)
        return jnp.where(is_old, jnp.pad(old, widths), into)

    return partitioned(run, old, into, out_specs=lambda: jax.P(*spec_of(into)))
