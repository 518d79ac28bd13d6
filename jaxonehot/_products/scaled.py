"""Numbers held as a mantissa and a separate exponent, so that no product leaves the range.

A *weight* is such a number that holds a tangent or a cotangent. A weight that was given as 0 is
*absent*: it stays 0 even when multiplied by infinity, which keeps each entry of a Jacobian free of
the others' infinities. A factor of 0 is an ordinary IEEE zero.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Scaled(NamedTuple):
    """`mantissa * 2**exponent`. The mantissa also holds the sign, or a zero, infinity or NaN."""

    mantissa: Array
    exponent: Array


def exponent_dtype() -> np.dtype:
    """int32, or int64 where the lowering has switched 64-bit types on."""
    return jax.dtypes.canonicalize_dtype(np.int64)


def split_bits(x: Array) -> Scaled:
    """Real `x` with a mantissa of magnitude in [1, 2), even if it is zero, infinite or NaN."""
    info = jnp.finfo(x.dtype)
    bits, bias = _bits(x), info.maxexp - 1
    field = (2 * bias + 1) << info.nmant  # The bits of the exponent.
    mantissa = lax.bitcast_convert_type(bits & ~field | bias << info.nmant, x.dtype)
    return Scaled(mantissa, (((bits & field) >> info.nmant) - bias).astype(exponent_dtype()))


def split(x: Array) -> Scaled:
    """`x` as a scaled number. A subnormal counts as zero."""
    if jnp.iscomplexobj(x):
        exponent = jnp.maximum(split_bits(x.real).exponent, split_bits(x.imag).exponent)
        return Scaled(_ldexp(x, -exponent), exponent)
    info = jnp.finfo(x.dtype)
    mantissa, exponent = split_bits(x)
    # Keeping only the sign bit gives a zero of the same sign.
    zero = lax.bitcast_convert_type(_bits(x) & -(1 << info.bits - 1), x.dtype)
    mantissa = jnp.where(exponent < info.minexp, zero, mantissa)
    return Scaled(jnp.where(exponent == info.maxexp, x, mantissa), exponent)


def split_weight(x: Array) -> Scaled:
    """`x` as a weight, absent where it is 0."""
    mantissa, exponent = split(x)
    return Scaled(mantissa, jnp.where(mantissa == 0, _absent_exponent(), exponent))


def one_like(x: Array) -> Scaled:
    return Scaled(jnp.ones_like(x), jnp.zeros_like(x, exponent_dtype()))


def absent_like(x: Array) -> Scaled:
    return Scaled(jnp.zeros_like(x), jnp.full_like(x, _absent_exponent(), exponent_dtype()))


def join(a: Scaled) -> Array:
    """The plain number. This is the only step that can overflow or underflow."""
    mantissa, exponent = split(a.mantissa)
    return _ldexp(mantissa, a.exponent + exponent)


def multiply(a: Scaled, b: Scaled) -> Scaled:
    mantissa, exponent = split(a.mantissa * b.mantissa)
    return Scaled(mantissa, a.exponent + b.exponent + exponent)


def multiply_weights(a: Scaled, b: Scaled) -> Scaled:
    """`multiply`, where either side may be absent."""
    absent = _is_absent(a) | _is_absent(b)
    mantissa, exponent = multiply(a, b)
    return Scaled(jnp.where(absent, 0, mantissa), jnp.where(absent, _absent_exponent(), exponent))


def add_weights(a: Scaled, b: Scaled) -> Scaled:
    # The exponent of a zero means nothing, and must not push the other term out of range.
    left, right = (jnp.where(w.mantissa == 0, _absent_exponent() // 2, w.exponent) for w in (a, b))
    exponent = jnp.maximum(left, right)
    mantissa = shift(a.mantissa, left - exponent) + shift(b.mantissa, right - exponent)
    return Scaled(mantissa, jnp.where(_is_absent(a) & _is_absent(b), _absent_exponent(), exponent))


def shift(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent`, with the exponent clipped so that the power is a normal number."""
    if jnp.iscomplexobj(x):
        return lax.complex(shift(x.real, exponent), shift(x.imag, exponent))
    return x * power_of_two(exponent, x.dtype)


def power_of_two(exponent: Array, dtype: Any) -> Array:
    """`2**exponent`, clipped to the normal numbers of `dtype`."""
    info = jnp.finfo(dtype)
    field = jnp.clip(exponent, info.minexp, info.maxexp - 1) + (info.maxexp - 1)
    return lax.bitcast_convert_type(field.astype(f"int{info.bits}") << info.nmant, dtype)


def materialized(x: Array) -> Array:
    """`x`, which XLA's CPU compiler must now work out once and not again for each use.

    It sees through an optimization barrier, but stores a quotient by a 1 that it cannot see.
    """
    return x / abs(jnp.copysign(1, x))


def _ldexp(x: Array, exponent: Array) -> Array:
    # `jnp.ldexp` costs several times more, for the sake of subnormals and derivatives. Shifting by
    # halves keeps each power of two in range.
    half = exponent >> 1
    return shift(shift(x, half), exponent - half)


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"int{8 * x.dtype.itemsize}"))


def _absent_exponent() -> int:
    """The exponent that marks a weight as absent. No real product comes near it."""
    return int(np.iinfo(exponent_dtype()).min)


def _is_absent(a: Scaled) -> Array:
    return a.exponent == _absent_exponent()
