"""Products of float32 factors in plain float64, where they provably stay in its range.

Scans take the shape `(outer, length, inner)`. Each entry is worked out from the start of its own
short block, which repeats some arithmetic but needs no loop and no transpose. Only a CPU comes
here: its float64 is quick, and it reads a subnormal as zero.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._products.scaled import stored

# Any 8 numbers of float32 multiply within the range of float64.
SHORT = 8
_BLOCK = 4
# An underflow loses under 2**-1022. Times this growth and a float32 weight, that is still far
# below the least float32. By the same bound nothing overflows.
_MOST_GROWTH = 2.0**700


def if_in_range(
    x: Array, weight: Array | None, axis: int, reverse: bool, pull: bool, other: Callable[[], Array]
) -> Array:
    """The running products, or their derivative for a tangent or, with `pull`, a cotangent.

    `other()` runs instead, on the device, unless every line is safe in float64.
    """

    def plain() -> Array:
        with jax.enable_x64(True):
            lines, weights = _lines((x, weight), axis)
            return _running(lines, weights, reverse, pull).astype(x.dtype).reshape(x.shape)

    with jax.enable_x64(True):
        safe = _is_safe(*_lines((x, weight), axis))
    return lax.cond(safe, plain, other)


def short_product(x: Array, cotangent: Array | None, axis: int) -> Array:
    """The product along an axis of at most `SHORT` factors, or with a `cotangent` its gradient."""
    with jax.enable_x64(True):
        if cotangent is None:
            return x.astype(np.float64).prod(axis, keepdims=True).astype(x.dtype)
        lines, weights = _lines((x, cotangent), axis)
        # A cotangent of 0 must meet no infinity. Masking the result instead is not vectorized.
        lines = jnp.where(weights == 0, 1, lines)
        others = _scan(lines, None, False) * _scan(lines, None, True)
        return (others * weights.astype(np.float64)).astype(x.dtype).reshape(x.shape)


def _lines(arrays: Any, axis: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1), arrays)


def _is_safe(x: Array, weight: Array | None) -> Array:
    """Whether all numbers are finite, and no subset of a line multiplies to too much."""
    size = min(x.shape[1], SHORT)
    growth = functools.reduce(jnp.multiply, (jnp.maximum(abs(c), 1) for c in _columns(x, size, 1)))
    if weight is not None:
        finite = jnp.isfinite(functools.reduce(jnp.add, _columns(weight, size, 0)))
        growth = jnp.where(finite, growth, np.inf)
    return (growth.prod(1) <= _MOST_GROWTH).all()


def _running(x: Array, weight: Array | None, reverse: bool, pull: bool) -> Array:
    before = _scan(x, None, reverse)
    if weight is None:
        return before * x.astype(np.float64)
    if pull:
        after = _scan(x, weight, not reverse, add_first=True)
        return before * (weight.astype(np.float64) + after)
    term = before * weight.astype(np.float64)
    return _scan(x, term, reverse) * x.astype(np.float64) + term


def _scan(slope: Array, offset: Array | None, reverse: bool, add_first: bool = False) -> Array:
    """The state before each step `s -> slope * s + offset` from 0, or with no offset from 1.

    With `add_first`, a step is `s -> slope * (s + offset)`.
    """
    outer, length, inner = slope.shape
    size = length if length <= SHORT else _BLOCK
    order = range(size)[:: -1 if reverse else 1]
    slopes = _columns(slope, size, 1)
    offsets = [] if offset is None else _columns(offset, size, 0)

    def step(state: Array, i: int) -> Array:
        if not offsets:
            return slopes[i] * state
        return slopes[i] * (state + offsets[i]) if add_first else slopes[i] * state + offsets[i]

    state = jnp.full_like(slopes[0], offset is None)
    if length > size:
        totals = stored(functools.reduce(jnp.multiply, slopes)[:, :, 0])
        sums = stored(functools.reduce(step, order, state)[:, :, 0]) if offsets else None
        state = stored(_scan(totals, sums, reverse))[:, :, None]
    shape = outer, state.shape[1], size, inner
    place, state = lax.broadcasted_iota(np.int32, shape, 2), jnp.broadcast_to(state, shape)
    for i in order[:-1]:
        state = jnp.where(place < i if reverse else place > i, step(state, i), state)
    return state.reshape(outer, -1, inner)[:, :length]


def _columns(x: Array, size: int, fill: int) -> list[Array]:
    """The first entry of each block, then the second, and so on."""
    outer, length, inner = x.shape
    if length % size:
        x = stored(jnp.pad(x, [(0, 0), (0, -length % size), (0, 0)], constant_values=fill))
    columns = jnp.split(x.reshape(outer, -1, size, inner), size, axis=2)
    return [column.astype(np.float64) for column in columns]
