"""Running products and their derivatives of any order, by scans that never divide.

The derivative along tangents `v1 ... vk` is the coefficient of `e1 * ... * ek` in the product of
the factors `x + e1 * v1 + ... + ek * vk`, where each `ei**2` is 0. For one tangent and two factors:

    (x1 + e * v1) * (x2 + e * v2) = x1 * x2 + e * (v1 * x2 + x1 * v2)

Such a polynomial is a *jet*: a list of `2**k` scaled coefficients, indexed by the bit mask of the
`ei` that they multiply. Where `ends` is given, it marks the last factor of each segment.

The last part of the file is a faster way for float32 on a CPU, which scans in plain float64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._kernels import scan
from jaxonehot._products import scaled
from jaxonehot._products.scaled import Scaled

# A CPU scans in one loop if the length allows, and otherwise in blocks of this size.
_LOOP_BLOCK = 32
_LONGEST_LOOP = 256
# Any 8 numbers of float32 multiply within the range of float64.
FITS_FLOAT64 = 8
_FLOAT64_BLOCK = 4
# An underflow loses under 2**-1022. Times this growth and a float32 weight, that is still far
# below the least float32. By the same bound nothing overflows.
_MOST_GROWTH = 2.0**700


Jet = list[Scaled]


class Monoid(NamedTuple):
    """What a scan computes. Inputs and states are pytrees of arrays of one length."""

    lift: Callable[[Any], Any]  # Inputs to a state.
    combine: Callable[[Any, Any], Any]  # An earlier and a later state to one.
    identity: Callable[[Any], Any]  # A state to the identity of its shape.
    emit: Callable[[Any, Any], Any]  # The state before an input, and that input, to its output.


def running_jvp(
    x: Array, tangents: Sequence[Array], ends: Array | None, is_sequential: bool
) -> Array:
    """The running products' derivative along all of `tangents`; with none, their values."""
    before = _products_before(x, tangents, ends, is_sequential)
    return scaled.join(_multiply(before, _factor(x, tangents))[-1])


def running_vjp(
    x: Array, tangents: Sequence[Array], cotangent: Array, ends: Array | None, is_sequential: bool
) -> Array:
    """The gradient of `sum(cotangent * running_jvp(x, tangents))` with respect to `x`.

    Entry `i` is the product before `i`, times `s[i] = cotangent[i] + x[i + 1] * s[i + 1]`. That
    recurrence is a scan over the affine maps `s -> slope * s + offset`.
    """

    # A state is the slope and the offset of such a map, each a jet.
    def lift(item: Any) -> Any:
        x, tangents, cotangent, _ = item
        slope, weight = _factor(x, tangents), scaled.split_weight(cotangent)
        return slope, [scaled.multiply_weights(term, weight) for term in slope]

    def combine(first: Any, second: Any) -> Any:
        carried = _multiply(first[1], second[0], weighted=True)
        return _multiply(first[0], second[0]), list(map(scaled.add_weights, carried, second[1]))

    def identity(state: Any) -> Any:
        return _one(state[0]), [scaled.absent_like(term.mantissa) for term in state[1]]

    def emit(state: Any, item: Any) -> Array:
        (constant, *rest), (_, _, cotangent, before) = state[1], item
        after = [scaled.add_weights(constant, scaled.split_weight(cotangent)), *rest]
        return scaled.join(_multiply(before, after, weighted=True)[-1])

    inputs = x, tangents, cotangent, _products_before(x, tangents, ends, is_sequential)
    starts = None if ends is None else jnp.roll(ends, 1, axis=0)
    return _scan_runs(Monoid(lift, combine, identity, emit), inputs, starts, True, is_sequential)


def _products_before(
    x: Array, tangents: Sequence[Array], ends: Array | None, is_sequential: bool
) -> Jet:
    monoid = Monoid(lambda item: _factor(*item), _multiply, _one, lambda state, _: state)
    return _scan_runs(monoid, (x, tangents), ends, False, is_sequential)


def _scan_runs(
    monoid: Monoid, inputs: Any, last: Array | None, reverse: bool, is_sequential: bool
) -> Any:
    """A scan that returns to the identity after each input that `last` marks."""
    if last is None:
        return _exclusive_scan(monoid, inputs, reverse=reverse, is_sequential=is_sequential)

    # Each state now also says whether it holds a marked input, which hides all before it.
    def choose(flag: Array) -> Callable[[Any, Any], Any]:
        return functools.partial(jax.tree.map, functools.partial(jnp.where, flag))

    def lift(item: Any) -> Any:
        state = monoid.lift(item[0])
        return choose(item[1])(monoid.identity(state), state), item[1]

    def combine(first: Any, second: Any) -> Any:
        state = choose(second[1])(second[0], monoid.combine(first[0], second[0]))
        return state, first[1] | second[1]

    def identity(state: Any) -> Any:
        return monoid.identity(state[0]), jnp.zeros_like(state[1])

    flagged = Monoid(lift, combine, identity, lambda state, item: monoid.emit(state[0], item[0]))
    return _exclusive_scan(flagged, (inputs, last), reverse=reverse, is_sequential=is_sequential)


def _factor(x: Array, tangents: Sequence[Array]) -> Jet:
    """The jet `x + e1 * v1 + ... + ek * vk`."""
    terms = {0: scaled.split(x)} | {1 << i: scaled.split_weight(v) for i, v in enumerate(tangents)}
    return [terms.get(mask) or scaled.absent_like(x) for mask in range(1 << len(tangents))]


def _one(like: Jet) -> Jet:
    x = like[0].mantissa
    return [scaled.one_like(x)] + [scaled.absent_like(x) for _ in like[1:]]


@functools.partial(jax.jit, static_argnames="weighted")
def _multiply(a: Jet, b: Jet, weighted: bool = False) -> Jet:
    """The product of two jets. Their constant terms can be absent only if `weighted`."""

    def coefficient(mask: int) -> Scaled:
        times = scaled.multiply_weights if mask or weighted else scaled.multiply
        # Each subset of the `ei` in `mask` comes from `a`, and the others from `b`.
        parts = [part for part in range(mask + 1) if part & mask == part]
        return functools.reduce(scaled.add_weights, (times(a[i], b[mask ^ i]) for i in parts))

    return [coefficient(mask) for mask in range(len(a))]


def _exclusive_scan(monoid: Monoid, inputs: Any, *, reverse: bool, is_sequential: bool) -> Any:
    """Each input's output, in linear time. Only a CPU gets loops, and none of over 256 steps."""
    if is_sequential:
        return _by_blocks(monoid, inputs, reverse)
    before = scan(monoid.lift(inputs), monoid.combine, monoid.identity, reverse)
    return monoid.emit(before, inputs)


def _by_blocks(monoid: Monoid, inputs: Any, reverse: bool) -> Any:
    """Total each block, scan the totals, then sweep all blocks at once from their own starts."""
    length = len(jax.tree.leaves(inputs)[0])
    if length <= _LONGEST_LOOP:
        return _sweep(monoid, None, inputs, reverse)[1]
    # The padding comes last in the scan's order, so it reaches no real output.
    extra = -length % _LOOP_BLOCK
    before = extra if reverse else 0

    def to_blocks(leaf: Array) -> Array:
        leaf = jnp.pad(leaf, [(before, extra - before)] + [(0, 0)] * (leaf.ndim - 1))
        return leaf.reshape(-1, _LOOP_BLOCK, *leaf.shape[1:]).swapaxes(0, 1)

    def from_blocks(leaf: Array) -> Array:
        return leaf.swapaxes(0, 1).reshape(-1, *leaf.shape[2:])[before : before + length]

    blocks = jax.tree.map(to_blocks, inputs)
    totals, _ = _sweep(monoid._replace(emit=lambda *_: None), None, blocks, reverse)
    of_states = monoid._replace(lift=lambda state: state, emit=lambda state, _: state)
    starts = _by_blocks(of_states, totals, reverse)
    return jax.tree.map(from_blocks, _sweep(monoid, starts, blocks, reverse)[1])


def _sweep(monoid: Monoid, start: Any, inputs: Any, reverse: bool) -> tuple[Any, Any]:
    """One loop over the inputs: the last state, and each input's output."""
    if start is None:
        start = monoid.identity(monoid.lift(jax.tree.map(lambda leaf: leaf[0], inputs)))

    def step(state: Any, item: Any) -> tuple[Any, Any]:
        return monoid.combine(state, monoid.lift(item)), monoid.emit(state, item)

    return lax.scan(step, start, inputs, reverse=reverse)


def cumprod_in_float64(
    x: Array,
    weight: Array | None,
    axis: int,
    reverse: bool,
    is_vjp: bool,
    fallback: Callable[[], Array],
) -> Array:
    """The running products, or their derivative for a tangent or, with `is_vjp`, a cotangent.

    They are computed in plain float64, which on a CPU is fast and reads a subnormal as zero. Unless
    every line provably stays in its range, `fallback()` runs instead. The device makes that choice.
    """

    def plain() -> Array:
        with jax.enable_x64(True):
            lines, weights = _lines((x, weight), axis)
            return (
                _running_in_float64(lines, weights, reverse, is_vjp)
                .astype(x.dtype)
                .reshape(x.shape)
            )

    with jax.enable_x64(True):
        safe = _is_safe(*_lines((x, weight), axis))
    return lax.cond(safe, plain, fallback)


def short_prod_in_float64(x: Array, cotangent: Array | None, axis: int) -> Array:
    """The product of at most `FITS_FLOAT64` factors, or with a `cotangent` its gradient."""
    with jax.enable_x64(True):
        if cotangent is None:
            return x.astype(np.float64).prod(axis, keepdims=True).astype(x.dtype)
        lines, weights = _lines((x, cotangent), axis)
        # A cotangent of 0 must meet no infinity. Masking the result instead is not vectorized.
        lines = jnp.where(weights == 0, 1, lines)
        others = _affine_scan(lines, None, False) * _affine_scan(lines, None, True)
        return (others * weights.astype(np.float64)).astype(x.dtype).reshape(x.shape)


def _lines(arrays: Any, axis: int) -> Any:
    """Each array in the shape `(outer, length, inner)`, where `length` is that of `axis`."""
    return jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1), arrays)


def _is_safe(x: Array, weight: Array | None) -> Array:
    """Whether all numbers are finite, and no subset of a line multiplies to too much."""
    size = min(x.shape[1], FITS_FLOAT64)
    growth = functools.reduce(jnp.multiply, (jnp.maximum(abs(c), 1) for c in _columns(x, size, 1)))
    if weight is not None:
        finite = jnp.isfinite(functools.reduce(jnp.add, _columns(weight, size, 0)))
        growth = jnp.where(finite, growth, np.inf)
    return (growth.prod(1) <= _MOST_GROWTH).all()


def _running_in_float64(x: Array, weight: Array | None, reverse: bool, is_vjp: bool) -> Array:
    """The value or, for a `weight`, the same recurrences as in `running_jvp` and `running_vjp`."""
    before = _affine_scan(x, None, reverse)
    if weight is None:
        return before * x.astype(np.float64)
    if is_vjp:
        after = _affine_scan(x, weight, not reverse, add_first=True)
        return before * (weight.astype(np.float64) + after)
    term = before * weight.astype(np.float64)
    return _affine_scan(x, term, reverse) * x.astype(np.float64) + term


def _affine_scan(
    slope: Array, offset: Array | None, reverse: bool, add_first: bool = False
) -> Array:
    """The state before each step `s -> slope * s + offset` from 0, or with no offset from 1.

    With `add_first`, a step is `s -> slope * (s + offset)`. Each entry is worked out from the start
    of its own short block, which repeats some arithmetic but needs no loop and no transpose.
    """
    outer, length, inner = slope.shape
    size = length if length <= FITS_FLOAT64 else _FLOAT64_BLOCK
    order = range(size)[:: -1 if reverse else 1]
    slopes = _columns(slope, size, 1)
    offsets = [] if offset is None else _columns(offset, size, 0)

    def step(state: Array, i: int) -> Array:
        if not offsets:
            return slopes[i] * state
        if add_first:
            return slopes[i] * (state + offsets[i])
        return slopes[i] * state + offsets[i]

    state = jnp.full_like(slopes[0], offset is None)
    if length > size:  # Each block is one step of a shorter scan, which gives the blocks' starts.
        totals = scaled.materialized(functools.reduce(jnp.multiply, slopes)[:, :, 0])
        sums = (
            scaled.materialized(functools.reduce(step, order, state)[:, :, 0]) if offsets else None
        )
        state = scaled.materialized(_affine_scan(totals, sums, reverse))[:, :, None]
    shape = outer, state.shape[1], size, inner
    place, state = lax.broadcasted_iota(np.int32, shape, 2), jnp.broadcast_to(state, shape)
    for i in order[:-1]:
        comes_later = place < i if reverse else place > i
        state = jnp.where(comes_later, step(state, i), state)
    return state.reshape(outer, -1, inner)[:, :length]


def _columns(x: Array, size: int, fill: int) -> list[Array]:
    """The first entry of each block, then the second, and so on."""
    outer, length, inner = x.shape
    if length % size:
        x = scaled.materialized(
            jnp.pad(x, [(0, 0), (0, -length % size), (0, 0)], constant_values=fill)
        )
    columns = jnp.split(x.reshape(outer, -1, size, inner), size, axis=2)
    return [column.astype(np.float64) for column in columns]
