"""The public products: argument checks, dtypes and masks."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxonehot._core.arrays import padded, wide_dtype
from jaxonehot._core.ids import PAD, canonical_ids, is_bad, past_the_end, poison, static_count
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._products.kinds import Cumprod, Prod, SegmentProd
from jaxonehot._products.rules import product


def prod(
    x: ArrayLike,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """`jnp.prod`, with no overflow or underflow on the way and exact derivatives at zeros.

    Args:
        x: The factors. A subnormal counts as zero.
        axis: An axis, several, or None for all. The product of no factors is 1.
        keepdims: Whether the reduced axes stay, with length 1.
        initial: A scalar that is one more factor of each product.
        where: Booleans that broadcast with `x`. A factor that is left out has no effect on the
            value or the gradient, even if it is NaN.
        dtype: The result's dtype, by default that of `jnp.prod`. Floats multiply in the widest
            of their own dtype, this one and float32.
        promote_integers: Whether, with no `dtype`, small integers give the default integer type.

    >>> jax.grad(joh.prod)(jnp.array([3.0, 0.0, 5.0])).tolist()
    [0.0, 15.0, 0.0]
    >>> float(joh.prod(jnp.array([2.0**100, 2.0**100, 2.0**-120, 2.0**-80])))
    1.0
    """
    x, dtype = _factors(x, dtype, "prod", promote_integers)
    x = _masked(x, where, axis)
    axes = _axes(axis, x.shape)
    if initial is None:
        result = product(Prod(axes), x, None).squeeze(axes)
    else:
        result = _prod_from(initial, x, axes)
    result = result.astype(dtype)
    return jnp.expand_dims(result, axes) if keepdims else result


def cumprod(
    x: ArrayLike,
    axis: int | None = None,
    *,
    reverse: bool = False,
    include_initial: bool = False,
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """`jnp.cumprod`, where each entry is right if it fits the dtype, whatever came before it.

    Args:
        x: The factors.
        axis: The axis to run along. None flattens `x` first.
        reverse: Whether to run from the last factor to the first.
        include_initial: Whether the run opens with the product of no factors, 1, and so is one
            longer. With `reverse` that entry comes last.
        where: Booleans that broadcast with `x`. A factor that is left out counts as 1.
        dtype: The result's dtype, as for `prod`.

    >>> joh.cumprod(jnp.array([2.0**100, 2.0**100, 2.0**-120, 2.0**-80]))[1::2].tolist()
    [inf, 1.0]
    """
    x, dtype = _factors(x, dtype, "cumprod")
    x = _masked(x, where, axis)
    if axis is None:
        x, axis = _flatten(x), 0
    kind = Cumprod(_axis(axis, x.shape, "cumprod"), bool(reverse))
    result = product(kind, x, None).astype(dtype)
    return _with_one(result, kind) if include_initial else result


def segment_prod(
    x: ArrayLike,
    segment_ids: ArrayLike | Sequence[int],
    num_segments: int,
    *,
    padding: int = PAD,
    dtype: DTypeLike | None = None,
) -> Array:
    """Row `s` of the result is `prod(x[segment_ids == s], axis=0)`. An empty segment gives 1.

    Args:
        x: The factors, of shape `(n, ...)`.
        segment_ids: `n` integers, in any order. An id out of range raises. If it is traced it
            belongs to no one segment, and makes the whole result NaN.
        num_segments: The length of the result, as a Python integer.
        padding: An id that, like `PAD`, leaves its row out.
        dtype: The result's dtype, as for `prod`.

    >>> joh.segment_prod(jnp.array([3.0, 7.0, 5.0, 9.0]), [2, 0, 2, joh.PAD], 3).tolist()
    [7.0, 1.0, 15.0]
    """
    x, dtype = _factors(x, dtype, "segment_prod")
    count = static_count(num_segments, "num_segments")
    ids = canonical_ids(segment_ids, count, padding=padding, what="segment_prod")
    if x.ndim == 0 or ids.shape != x.shape[:1]:
        raise ValueError(
            f"segment_prod needs one id for each row of x, got segment_ids of shape {ids.shape} "
            f"for x of shape {x.shape}. Put the factors along axis 0, and give a vector of ids."
        )
    operands = x, past_the_end(ids, count)
    result = product(SegmentProd(count), *vary_like(operands, operands))
    bad = is_bad(ids, count).any()
    if not jnp.issubdtype(dtype, jnp.inexact):
        return poison(result, bad).astype(dtype)
    # As a factor, the NaN reaches the gradient too.
    return (result * poison(jnp.ones((), result.dtype), bad)).astype(dtype)


def _prod_from(initial: Any, x: Array, axes: tuple[int, ...]) -> Array:
    """The product with `initial` among its factors. Multiplying afterwards could overflow."""
    initial = jnp.asarray(initial, x.dtype)
    if initial.ndim:
        raise ValueError(
            f"initial must be a scalar, got shape {initial.shape}. "
            "For one value in each product, concatenate the values to x."
        )
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = Prod(axes).length(x.shape)

    def run(initial: Array, x: Array) -> Array:
        lines = x.transpose(*kept, *axes).reshape(*(x.shape[axis] for axis in kept), length)
        # JAX takes the gradient of a pad's value as a difference of two sums, which cancels.
        lines = jnp.concatenate([jnp.broadcast_to(initial, (*lines.shape[:-1], 1)), lines], -1)
        return product(Prod((len(kept),)), lines, None)[..., 0]

    specs = lambda: jax.P(*(spec_of(x)[axis] for axis in kept))
    return partitioned(run, initial, x, out_specs=specs)


def _with_one(products: Array, kind: Cumprod) -> Array:
    """Running products after a 1. Their axis may not divide between devices."""
    size = products.shape[kind.axis] + 1
    pad = lambda products: padded(products, kind.axis, size, 1, start=int(not kind.reverse))
    spec = [None if axis == kind.axis else names for axis, names in enumerate(spec_of(products))]
    return partitioned(pad, products, out_specs=lambda: jax.P(*spec))


def _factors(
    x: Any, dtype: DTypeLike | None, what: str, promote_integers: bool = True
) -> tuple[Array, np.dtype]:
    """`x` in the dtype to multiply in, and the result's dtype."""
    try:
        x = jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} needs an array of numbers, got {x!r:.80}.") from error
    if dtype is None and jnp.issubdtype(x.dtype, jnp.inexact):
        dtype = x.dtype
    if dtype is None:
        dtype = jax.eval_shape(lambda x: jnp.prod(x, promote_integers=promote_integers), x).dtype
    if not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"{what} needs a numeric dtype, got {np.dtype(dtype)}. Leave dtype out.")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    working = wide_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    if all(jnp.issubdtype(each, jnp.inexact) for each in (x.dtype, dtype)):
        # A factor need not fit `dtype` for the product to.
        working = np.promote_types(working, jnp.finfo(wide_dtype(x.dtype)).dtype)
    return x.astype(working), dtype


def _axis(axis: Any, shape: tuple[int, ...], what: str) -> int:
    if isinstance(axis, bool | jax.core.Tracer) or not hasattr(axis, "__index__"):
        raise TypeError(
            f"{what} needs a Python integer as an axis, got {axis!r}. "
            "Under jax.jit, close over it or list it in static_argnums."
        )
    if not -len(shape) <= operator.index(axis) < len(shape):
        raise ValueError(
            f"{what} got axis {axis}, but x has shape {shape}. "
            f"Give None, or an axis with {-len(shape)} <= axis < {len(shape)}."
        )
    return operator.index(axis) % len(shape)


def _axes(axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(shape)))
    given = axis if isinstance(axis, tuple | list | range) else [axis]
    axes = sorted(_axis(one, shape, "prod") for one in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"prod got axis {axis}, which repeats an axis of {shape}. Give each once.")
    return tuple(axes)


def _masked(x: Array, where: Any, axis: Any) -> Array:
    """`x`, broadcast with `where`, and with 1 for each factor that is left out."""
    if where is None:
        return x
    where = jnp.asarray(where)
    if where.dtype != bool:
        raise TypeError(f"where must be boolean, got {where.dtype}. Pass where != 0.")
    sizes = zip(where.shape[::-1], x.shape[::-1], strict=False)
    if any(1 not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"where has shape {where.shape}, which does not broadcast with x's shape {x.shape}. "
            "Give it x's shape, or length 1 along the axes that it does not depend on."
        )
    # `jnp.prod` resolves such an axis against x, and then reduces that axis of the broadcast array.
    if where.ndim > x.ndim and (axis is None or (np.asarray(axis) < 0).any()):
        raise ValueError(
            f"where has shape {where.shape}, with more axes than x's {x.shape}, so axis={axis} "
            "could mean those of either. Count axes from the front, or broadcast x first."
        )
    return jnp.where(where, x, np.ones((), x.dtype))


def _flatten(x: Array) -> Array:
    """`x.ravel()`, which an Explicit mesh refuses unless told how to shard the result."""
    sharding = jax.typeof(x).sharding
    names = tuple(jax.tree.leaves(tuple(sharding.spec)))
    return x.reshape(x.size, out_sharding=sharding.update(spec=jax.P(names)) if names else None)
