"""The fast way to a real product and its first derivative: count zeros and infinities, and divide.

The factors `[3, 0, 5]` give the product 15 of the ordinary ones, and a count of one zero. The value
is 0, since the count is not. The partial derivative by a factor is the product without it: taking
out the zero leaves 15, and taking out any other factor still leaves a zero.

Dividing is safe because the total keeps its own exponent. Higher derivatives would cancel badly
near zero, so they are left to `scans.py`.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.arrays import padded
from jaxonehot._core.sharding import vary_like
from jaxonehot._products import scaled
from jaxonehot._products.scaled import Scaled

# A block's two counts share an integer, and at first share it with the block's exponent.
_COUNT_BITS = 8
# Up to this many factors a product, storing its tables costs more than it saves.
_SHORT = 8
# This many mantissas, each under 2, multiply within the range of float64.
_BATCH = 1000


class CountedProduct(NamedTuple):
    """The product of the factors' finite parts, and a count of the zeros and infinities.

    A count stops at 2, since a derivative takes out only one factor.
    """

    mantissa: Array
    exponent: Array
    counts: Array  # Zeros in the low byte, infinities in the next. A NaN is one of each.

    def value(self) -> Array:
        return scaled.join(self.without(False, False))

    def without(self, zero: Array | bool, infinity: Array | bool) -> Scaled:
        """The product, less one zero and one infinity where asked."""
        zeros, infinities = _unpack(self.counts)
        has_zero, has_infinity = zeros > zero, infinities > infinity
        mantissa = jnp.where(has_zero, self.mantissa * 0, self.mantissa)
        return Scaled(jnp.where(has_infinity, mantissa * np.inf, mantissa), self.exponent)

    def others(self, x: Array, weight: Array) -> Array:
        """`weight` times the product of all factors but `x`."""
        own = _finite_part(x)
        rest = self.without(*_zero_and_infinity(x))
        quotient = Scaled(rest.mantissa / own.mantissa, rest.exponent - own.exponent)
        return scaled.join(scaled.multiply_weights(quotient, scaled.split_weight(weight)))

    def gradient(self, x: Array, cotangent: Array) -> Array:
        """`others`, with all but one division done once a product instead of once a factor."""
        total, *specials = self._weighted(cotangent)
        tables = [*_numerator(total), *map(scaled.join, specials)]
        if x.size > _SHORT * cotangent.size:
            tables = list(map(scaled.materialized, tables))
        top, root, at_zero, at_infinity, at_nan = tables
        zero, infinity = _zero_and_infinity(x)
        special = jnp.where(infinity, jnp.where(zero, at_nan, at_infinity), at_zero)
        special = jnp.where(jnp.signbit(x), -special, special)
        return jnp.where(zero | infinity, special, top / x * root * root)

    def segment_gradient(self, x: Array, ids: Array, cotangent: Array) -> Array:
        """`gradient` for float32 segments, by one lookup a factor in a table of float64."""
        parts = self._weighted(cotangent)
        table = jnp.stack([scaled.shift(m.astype(np.float64), exponent) for m, exponent in parts])
        table = scaled.materialized(table).reshape(-1, *x.shape[1:])
        zero, infinity = _zero_and_infinity(x)
        ids, count = ids.reshape(-1, *[1] * (x.ndim - 1)), len(cotangent)
        # The table has a block of rows for ordinary factors, then for zeros, infinities and NaNs.
        rows = ids + count * (zero + 2 * infinity.astype(np.int64))
        numerator = jnp.take_along_axis(table, rows, 0, mode="clip", wrap_negative_indices=False)
        quotient = numerator / jnp.where(zero | infinity, jnp.copysign(1, x), x)
        return jnp.where(ids < count, quotient.astype(x.dtype), 0)

    def _weighted(self, cotangent: Array) -> list[Scaled]:
        """`cotangent` times the product: whole, then less one positive zero, infinity or NaN."""
        info, weight = jnp.finfo(cotangent.dtype), scaled.split_weight(cotangent)
        rests = [self.without(zero, inf) for inf in (False, True) for zero in (False, True)]
        # These are the exponents that `_finite_part` gave each kind of factor.
        own_exponents = 0, info.minexp - 1, info.maxexp, info.maxexp
        return [
            scaled.multiply_weights(Scaled(mantissa, exponent - own), weight)
            for (mantissa, exponent), own in zip(rests, own_exponents, strict=True)
        ]


def over_axes(x: Array, axes: tuple[int, ...]) -> CountedProduct:
    """The product over `axes`, which stay with length 1."""
    mantissa, exponent = _finite_part(x)
    packed = (exponent << 2 * _COUNT_BITS) + _pack(*_zero_and_infinity(x))
    # A packed integer has room for 64 factors: one contiguous block, or two levels of strided.
    if axes:
        for _ in range(2 if _is_strided(x, axes[0]) else 1):
            mantissa, packed = _reduce_blocks([mantissa, packed], axes[0])
    exponent, counts = packed >> 2 * _COUNT_BITS, packed & (1 << 2 * _COUNT_BITS) - 1
    for axis in axes:
        while mantissa.shape[axis] > 1:
            # Before each further level, what the mantissas have grown moves to the exponents.
            mantissa, carry = scaled.split_bits(mantissa)
            parts = [mantissa, exponent + carry, _saturate(*_unpack(counts))]
            mantissa, exponent, counts = _reduce_blocks(parts, axis)
    return CountedProduct(mantissa, exponent, counts)


def over_segments(x: Array, ids: Array, count: int) -> CountedProduct:
    """The product of each segment, by scatters and no sort."""
    zeros, infinities = (flag.astype(np.int64) for flag in _zero_and_infinity(x))
    # One scatter sums both counts, in 31 bits each. Its top bit is the parity of the signs.
    packed = _segment_sums(
        zeros | infinities << 31 | jnp.signbit(x).astype(np.int64) << 63, ids, count
    )
    own = _finite_part(x)
    multiply = _by_logarithms if x.dtype == np.float32 else _by_batches
    mantissa, exponent = multiply(Scaled(abs(own.mantissa), own.exponent), ids, count)
    counts = _saturate(packed & 2**31 - 1, packed >> 31 & 2**31 - 1)
    return CountedProduct(jnp.where(packed < 0, -mantissa, mantissa), exponent, counts)


def _segment_sums(terms: Array, ids: Array, count: int) -> Array:
    return jnp.zeros((count, *terms.shape[1:]), terms.dtype).at[ids].add(terms, mode="drop")


def _by_logarithms(factors: Scaled, ids: Array, count: int) -> Scaled:
    """A sum of logarithms in float64 is closer to the truth than a product in float32."""
    logs = _segment_sums(_log2(factors.mantissa.astype(np.float64)) + factors.exponent, ids, count)
    exponent = jnp.floor(logs)
    return Scaled(jnp.exp2(logs - exponent).astype(np.float32), exponent.astype(np.int64))


def _by_batches(factors: Scaled, ids: Array, count: int) -> Scaled:
    """Multiply in a batch of float64 mantissas at a time, and move what grew to the exponents."""
    size = min(len(ids), _BATCH)
    length = len(ids) + -len(ids) % size
    row = factors.mantissa.shape[1:]
    batches = (
        padded(ids, 0, length, count).reshape(-1, size),
        padded(factors.mantissa, 0, length, 1).reshape(-1, size, *row),
    )

    def step(total: Scaled, batch: tuple[Array, Array]) -> tuple[Scaled, None]:
        ids, mantissas = batch
        products = total.mantissa.at[ids].multiply(mantissas, mode="drop")
        mantissa, carry = scaled.split_bits(products.at[ids].get(mode="clip"))
        exponent = total.exponent.at[ids].get(mode="clip") + carry
        # The copies of an id write the same values, so its carry counts once.
        write = lambda table, rows: table.at[ids].set(rows, mode="drop")
        return Scaled(write(products, mantissa), write(total.exponent, exponent)), None

    start = Scaled(jnp.ones((count, *row), np.float64), _segment_sums(factors.exponent, ids, count))
    return lax.scan(step, vary_like(start, batches), batches)[0]


def _log2(mantissa: Array) -> Array:
    """The logarithm of a number in [1, 2), to 1e-12. XLA's float64 `log` is not vectorized."""
    fit = np.polynomial.Chebyshev.interpolate(lambda t: np.log2(1 + t) / t, 15, domain=(0, 1))
    excess, total = mantissa - 1, jnp.zeros_like(mantissa)
    for coefficient in fit.convert(kind=np.polynomial.Polynomial).coef[::-1]:
        total = (total + coefficient) * excess
    return total


def _numerator(total: Scaled) -> tuple[Array, Array]:
    """`total` as `top * root**2`, such that `top / x` leaves the range only if `total / x` does."""
    info = jnp.finfo(total.mantissa.dtype)
    exponent = jnp.where(total.mantissa == 0, 0, total.exponent)
    half = (exponent - jnp.clip(exponent, info.minexp, info.maxexp - 2)) >> 1
    return scaled.shift(total.mantissa, exponent - 2 * half), scaled.power_of_two(half, info.dtype)


def _reduce_blocks(parts: list[Array], axis: int) -> list[Array]:
    """In each block along `axis`, multiply the first part and add the others, all in one pass.

    Blocks are short enough that no mantissa overflows.
    """
    shape, length = parts[0].shape, parts[0].shape[axis]
    # Few rows at a time keep a strided reduction in cache.
    size = min(length, 8 if _is_strided(parts[0], axis) else 32)
    starts = [np.array(i == 0, part.dtype) for i, part in enumerate(parts)]

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        return [a[0] * b[0], *map(jnp.add, a[1:], b[1:])]

    def reduce(start: int, stop: int, size: int) -> list[Array]:
        blocked = *shape[:axis], -1, size, *shape[axis + 1 :]
        blocks = [lax.slice_in_dim(part, start, stop, axis=axis).reshape(blocked) for part in parts]
        return lax.reduce(blocks, starts, combine, [axis + 1])

    rest = length % size
    pieces = [reduce(0, length - rest, size)]
    if rest:
        pieces.append(reduce(length - rest, length, rest))
    return [jnp.concatenate(part, axis) for part in zip(*pieces, strict=True)]


def _is_strided(x: Array, axis: int) -> bool:
    """Whether neighbours along `axis` lie apart in memory."""
    return math.prod(x.shape[axis + 1 :]) > 1


def _zero_and_infinity(x: Array) -> tuple[Array, Array]:
    """Where `x` is zero or subnormal, and where it is infinite. The negations make a NaN both."""
    info = jnp.finfo(x.dtype)
    return ~(abs(x) >= info.tiny), ~(abs(x) <= info.max)


def _finite_part(x: Array) -> Scaled:
    """`x`, with a signed power of two just outside the range for a zero, an infinity or a NaN."""
    ordinary = abs(x) >= jnp.finfo(x.dtype).tiny
    mantissa, exponent = scaled.split_bits(x)
    return Scaled(jnp.where(ordinary, mantissa, jnp.copysign(1, x)), exponent)


def _pack(zeros: Array, infinities: Array) -> Array:
    return zeros.astype(np.int32) + (infinities.astype(np.int32) << _COUNT_BITS)


def _unpack(counts: Array) -> tuple[Array, Array]:
    return counts & (1 << _COUNT_BITS) - 1, counts >> _COUNT_BITS


def _saturate(zeros: Array, infinities: Array) -> Array:
    return _pack(jnp.minimum(zeros, 2), jnp.minimum(infinities, 2))
