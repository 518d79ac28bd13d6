"""The Jacobian of a function of one flat vector, in as many directions at a time as fit.

`jax.jacfwd` and `jax.jacrev` take all directions at once, so every array that the function makes is
held once for each. For a likelihood of a million examples that is far more than the Jacobian.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._jaxpr.analysis import dependent_bytes
from jaxonehot._jaxpr.compat import is_staged

WithAux = Callable[[Array], tuple[Array, Any]]

_CHUNK_BYTES = 2**28
# This many directions cost a small multiple of the function itself, and are not worth a trace.
_FEW = 16


def forward(fun: WithAux, x: Array, chunk_size: int | None) -> tuple[Array, Any]:
    """`jax.jacfwd(fun, has_aux=True)(x)`."""
    _require(x.dtype, np.floating, "Forward mode needs a real floating-point argument")

    def column(position: Array) -> Array:
        return jax.jvp(fun, (x,), (_unit(x, position),), has_aux=True)[1]

    if chunk_size is None and x.size > _FEW and not is_staged():
        fun(x)  # What the function caches on its first call must be values, and not tracers.
    chunk_size = chunk_size or _fitting(column, x.size)
    if chunk_size >= x.size:
        return jax.jacfwd(fun, has_aux=True)(x)
    return jnp.moveaxis(_in_chunks(column, x.size, chunk_size), 0, -1), fun(x)[1]


def reverse(fun: WithAux, x: Array, chunk_size: int | None) -> tuple[Array, Any]:
    """`jax.jacrev(fun, has_aux=True)(x)`."""
    _require(x.dtype, np.inexact, "Reverse mode needs a floating-point argument")
    y, pullback, aux = jax.vjp(fun, x, has_aux=True)
    _require(y.dtype, np.floating, "Reverse mode needs a real floating-point result")

    def row(position: Array) -> Array:
        return pullback(_unit(y, position))[0]

    rows = _in_chunks(row, y.size, chunk_size or _fitting(row, y.size))
    return rows.reshape(y.shape + x.shape), aux


def _unit(like: Array, position: Array) -> Array:
    """A 1 at this flat position, among zeros that lie on the devices of `like`."""
    return jnp.where(jnp.arange(like.size).reshape(like.shape) == position, 1, jnp.zeros_like(like))


def _fitting(derivative: Callable[[Array], Array], count: int) -> int:
    """How many of the `count` directions to take at a time."""
    if count <= _FEW:
        return count
    try:
        jaxpr = jax.make_jaxpr(derivative)(0)
    except Exception:
        # The function needs its values, as to branch in Python, and so can run in no loop. If it
        # has a true fault, the call that follows raises that again.
        return count
    return max(1, _CHUNK_BYTES // max(1, dependent_bytes(jaxpr)))


def _in_chunks(derivative: Callable[[Array], Array], count: int, chunk_size: int) -> Array:
    if chunk_size >= count:
        return jax.vmap(derivative)(jnp.arange(count))
    # Without the checkpoint, a gradient of the matrix would keep the arrays of every chunk.
    return lax.map(jax.checkpoint(derivative), jnp.arange(count), batch_size=chunk_size)


def _require(dtype: np.dtype, kind: type, needs: str) -> None:
    if not jnp.issubdtype(dtype, kind):
        raise TypeError(
            f"{needs}, got {dtype}. Convert integers with `.astype(float)`, and split complex "
            "numbers into their real and imaginary parts."
        )
