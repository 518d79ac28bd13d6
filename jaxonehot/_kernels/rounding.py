"""Rounding float32 to 16 bits at random, without bias.

A number that lies a quarter of the way from one 16-bit neighbour to the next goes up a quarter of
the time. The noise for each element is a hash of a counter, so none is ever stored:

    counter = seed + row * an odd number + column

The hash is a bijection, so a uniform seed gives each element uniform noise. The rounding is one
primitive, for which the native core has an instruction that gives the same bits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.typing import DTypeLike

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._kernels.dispatch import implement

NARROW_FLOATS = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)

_ROW_STRIDE = np.uint32(0x9E3779B9).astype(np.int32)
"""2**32 over the golden ratio, which keeps the counters of any two rows far apart."""

round_p = Primitive("jaxonehot_round")
"""It is elementwise. Its operands are float32 numbers, and two int32 terms of their counters."""


def rounded_at_random(x: Array, dtype: DTypeLike, seed: Array, num_index_axes: int = 1) -> Array:
    """`x` in a 16-bit `dtype`. Its rows lie along its first axes, and `seed` is an int32."""

    def run(x: Array, seed: Array) -> Array:
        row_ids = jnp.zeros((), jnp.int32)
        if x.ndim:
            index_shape = x.shape[:num_index_axes]
            height = math.prod(index_shape)
            row_ids = lax.iota(id_dtype(height), height).reshape(index_shape)
        return row_rounded_at_random(x, dtype, seed, row_ids)

    return partitioned(run, x, seed, out_specs=lambda: jax.P(*spec_of(x)))


def row_rounded_at_random(x: Array, dtype: DTypeLike, seed: Array, row_ids: Array) -> Array:
    """What `rounded_at_random` does to the rows of a table that have these ids, or to one row."""
    of_rows = lax.mul(lax.convert_element_type(row_ids, jnp.int32), _ROW_STRIDE)
    row_shape = x.shape[row_ids.ndim :]
    of_columns = lax.iota(jnp.int32, math.prod(row_shape)).reshape(row_shape) + seed
    operands = [
        lax.convert_element_type(x, jnp.float32),
        lax.broadcast_in_dim(of_rows, x.shape, range(row_ids.ndim)),
        lax.broadcast_in_dim(of_columns, x.shape, range(row_ids.ndim, x.ndim)),
    ]
    return round_p.bind(*vary_like(operands, operands), dtype=np.dtype(dtype))


def mixed(bits: Array) -> Array:
    """MurmurHash3's finaliser, on uint32: each bit changes half of the others."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _compute(_: Any, x: Array, of_rows: Array, of_columns: Array, *, dtype: np.dtype) -> Array:
    noise = mixed(lax.bitcast_convert_type(of_rows + of_columns, jnp.uint32))
    limits = jnp.finfo(dtype)

    # Adding noise to the bits that will be dropped carries into the others, and so rounds up, with
    # a probability that is the fraction that those bits stand for.
    dropped = np.uint32(2 ** (23 - limits.nmant) - 1)
    bits = (lax.bitcast_convert_type(x, jnp.uint32) + (noise & dropped)) & ~dropped
    rounded = lax.bitcast_convert_type(bits, jnp.float32)

    if dtype == jnp.float16:
        # Its subnormals lie 2**-24 apart, whatever their size.
        steps = abs(x) * np.float32(2**24)
        threshold = (noise >> 8).astype(jnp.float32) * np.float32(2**-24)
        whole = jnp.floor(steps)
        small = jnp.where(steps - whole > threshold, whole + 1, whole) * np.float32(2**-24)
        rounded = jnp.where(abs(x) < np.float32(limits.tiny), jnp.copysign(small, x), rounded)

    # Beyond the greatest number there is no neighbour to go up to.
    return jnp.where(abs(x) <= np.float32(limits.max), rounded, x).astype(dtype)


def _abstract_eval(x: ShapedArray, *_: ShapedArray, dtype: np.dtype) -> ShapedArray:
    return x.update(dtype=dtype, weak_type=False)


def _batch(axis_data: Any, operands: Any, axes: Any, *, dtype: np.dtype) -> tuple[Array, Any]:
    if all(axis is None for axis in axes):
        return round_p.bind(*operands, dtype=dtype), None
    in_front = [
        batching.bdim_at_front(operand, axis, axis_data.size, axis_data.explicit_mesh_axis)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    shape = jnp.broadcast_shapes(*(operand.shape for operand in in_front))
    return round_p.bind(*(jnp.broadcast_to(each, shape) for each in in_front), dtype=dtype), 0


implement(round_p, _compute)
round_p.def_abstract_eval(_abstract_eval)
# On average it changes nothing, so it has the derivative of a cast.
ad.defjvp(round_p, lambda tangent, *_, dtype: tangent.astype(dtype), None, None)
batching.fancy_primitive_batchers[round_p] = _batch
