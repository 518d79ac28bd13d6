"""Small operations on arrays that several parts need."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxonehot._core.sharding import device_count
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


def on_devices_of(old: Any, into: Any) -> Array:
    """`old` on the devices of `into`, so that one computation can take both."""
    if is_tracer(old) or is_tracer(into) or not isinstance(into, jax.Array):
        return jnp.asarray(old)
    if not into.committed:
        return _uncommitted(old)
    sharding = into.sharding
    if isinstance(sharding, jax.NamedSharding):
        # `old` is smaller, so an axis that the devices do not divide evenly stays whole.
        pairs = zip(np.shape(old), sharding.spec, strict=False)
        pieces = lambda axes: device_count(sharding.mesh, tuple(jax.tree.leaves(axes)))
        spec = [None if size % pieces(axes) else axes for size, axes in pairs]
        sharding = sharding.update(spec=jax.P(*spec))
    return jax.device_put(old, sharding)


def _uncommitted(old: Any) -> Array:
    """`old`, free of the devices that an earlier run committed it to, by way of the host."""
    if not getattr(old, "committed", False):
        return jnp.asarray(old)
    if jnp.issubdtype(old.dtype, jax.dtypes.prng_key):
        data = _uncommitted(jax.random.key_data(old))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old))
    return jnp.asarray(np.asarray(old))
