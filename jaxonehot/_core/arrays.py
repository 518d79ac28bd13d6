"""Small changes of shape that several parts need."""

import jax.numpy as jnp
from jax import Array, lax


def expand(x: Array, ndim: int) -> Array:
    """`x` with trailing axes of size 1, up to `ndim` axes."""
    return lax.expand_dims(x, range(x.ndim, ndim))


def padded(x: Array, axis: int, size: int, fill: float, start: int = 0) -> Array:
    """`x` at `start` along an `axis` of `size`, with `fill` before and after it."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (start, size - start - x.shape[axis])
    return jnp.pad(x, widths, constant_values=fill)
