"""Small operations on arrays that several parts need."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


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
