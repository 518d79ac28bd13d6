"""`prod`, `cumprod` and `segment_prod`, and the one primitive that they and their derivatives bind.

The public functions come first. Then each kind of product has a class that chooses how to compute
it, and last come the rules of the primitive.

A pullback has to look at its cotangent's exponents and zeros to stay in range. It is linear, but
not in a way that JAX could transpose or differentiate, so it is a primitive that states both. The
operands are `x`, the segment ids if any, and some vectors. For a product `f`:

    operands    is_vjp    result
    x           False     f(x)
    x, v        False     the derivative of f along v
    x, c        True      the gradient of sum(c * f(x))
    x, v, c     True      the gradient of sum(c * the derivative along v), and so on

The derivative or transpose of any line is another line, so one primitive serves every order.
Under `vmap`, the first `batch_rank` axes of every operand are batch axes.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike, DTypeLike

from jaxonehot._core.arrays import padded, wide_dtype
from jaxonehot._core.derivatives import with_forward_mode
from jaxonehot._core.ids import PAD, canonical_ids, is_bad, past_the_end, poison, static_count
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._jaxpr.compat import is_partitioned
from jaxonehot._kernels import Backend, register_lowering
from jaxonehot._products import scans, zero_counting

# Below this many factors, the methods in plain float64 are not worth compiling.
_LARGE = 2**14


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

    Zeros, infinities and NaNs follow the IEEE rules, but a tangent or cotangent of 0 contributes 0
    even against an infinity. For complex factors the error is relative to the modulus, and an
    infinite or NaN factor gives a result that is not finite. Integers and booleans are promoted as
    by `jnp.prod`, and wrap round on overflow. All this holds for `cumprod` and `segment_prod` too.

    Args:
        x: The factors. A real subnormal counts as zero, here and in a tangent or cotangent.
        axis: An axis, several, or None for all. The product of no factors is 1.
        keepdims: Whether the reduced axes stay, with length 1.
        initial: A scalar that is one more factor of each product.
        where: Booleans that broadcast with `x`. A factor that is left out has no effect on the
            value or the gradient, even if it is NaN. If `where` has more axes than `x`, count
            `axis` from the front: None or a negative one raises.
        dtype: The result's dtype, by default that of `jnp.prod`. Floats multiply in the widest
            of their own dtype, this one and float32, and are rounded once.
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
        result = differentiable_product(Prod(axes), x, None).squeeze(axes)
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

    On a CPU it is fastest for finite factors of float32 or 16 bits, if in each line those of
    magnitude over 1 multiply to at most `2**700`. Probabilities always do. Other input carries
    exponents, which takes several times as long.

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
    result = differentiable_product(kind, x, None).astype(dtype)
    return _with_one(result, kind.axis, kind.reverse) if include_initial else result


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
            belongs to no one segment, and makes the whole result NaN, or for integers the extreme
            value.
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
    result = differentiable_product(SegmentProd(count), *vary_like(operands, operands))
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
        return differentiable_product(Prod((len(kept),)), lines, None)[..., 0]

    specs = lambda: jax.P(*(spec_of(x)[axis] for axis in kept))
    return partitioned(run, initial, x, out_specs=specs)


def _with_one(products: Array, axis: int, reverse: bool) -> Array:
    """Running products after a 1. The axis is left unsharded, as its new length may not divide."""
    size = products.shape[axis] + 1
    pad = lambda products: padded(products, axis, size, 1, start=int(not reverse))
    spec = [None if i == axis else names for i, names in enumerate(spec_of(products))]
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
    if not names:
        return x.reshape(x.size)
    return x.reshape(x.size, out_sharding=sharding.update(spec=jax.P(names)))


class ProductRequest(NamedTuple):
    """A derivative along all of `tangents`, or with a `cotangent` the gradient of that."""

    x: Array
    ids: Any
    tangents: list[Array]
    cotangent: Array | None
    is_sequential: bool
    """Whether one device runs it, step after step, as a CPU does."""

    @property
    def is_real_first_order(self) -> bool:
        """Whether this asks for a real value or first derivative."""
        order = len(self.tangents) + (self.cotangent is not None)
        return order <= 1 and not jnp.iscomplexobj(self.x)

    @property
    def suits_float64(self) -> bool:
        """Whether the methods in plain float64 may apply, and would be faster."""
        is_large_float32 = self.x.dtype == np.float32 and self.x.size >= _LARGE
        return is_large_float32 and self.is_real_first_order and self.is_sequential

    def scan(self, arrange: Any, cotangent: Array | None, ends: Array | None = None) -> Array:
        """The same request of running products, once `arrange` has put the factors on axis 0."""
        x, *tangents = map(arrange, (self.x, *self.tangents))
        if cotangent is None:
            return scans.running_jvp(x, tangents, ends, self.is_sequential)
        return scans.running_vjp(x, tangents, cotangent, ends, self.is_sequential)


@dataclass(frozen=True)
class Prod:
    """The product over `axes`, which stay with length 1."""

    axes: tuple[int, ...]

    def resized_axes(self) -> dict[int, int]:
        """The result's length along each axis where it differs from that of `x`."""
        return dict.fromkeys(self.axes, 1)

    def length(self, shape: tuple[int, ...]) -> int:
        """The most factors that one product can have."""
        return math.prod(shape[axis] for axis in self.axes)

    def of_integers(self, x: Array, _: None) -> Array:
        return jnp.prod(x, self.axes, x.dtype, keepdims=True)

    def of_floats(self, request: ProductRequest) -> Array:
        if not request.is_real_first_order:
            return self._by_scan(request)
        x, _, tangents, cotangent, _ = request
        short = len(self.axes) == 1 and self.length(x.shape) <= scans.FITS_FLOAT64
        if short and request.suits_float64 and not tangents:
            return scans.short_prod_in_float64(x, cotangent, self.axes[0])
        total = zero_counting.over_axes(x, self.axes)
        if cotangent is not None:
            return total.gradient(x, cotangent)
        if tangents:
            return total.others(x, tangents[0]).sum(self.axes, keepdims=True)
        return total.value()

    def _by_scan(self, request: ProductRequest) -> Array:
        """The product is the last running product, so only that one gets a cotangent."""
        shape, front = request.x.shape, tuple(range(len(self.axes)))
        kept = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)

        def arrange(x: Array) -> Array:
            return jnp.moveaxis(x, self.axes, front).reshape(-1, *kept)

        if request.cotangent is None:
            return jnp.expand_dims(request.scan(arrange, None)[-1], self.axes)
        before = [(self.length(shape) - 1, 0)] + [(0, 0)] * len(kept)
        gradient = request.scan(arrange, jnp.pad(arrange(request.cotangent), before))
        gradient = gradient.reshape(tuple(shape[axis] for axis in self.axes) + kept)
        return jnp.moveaxis(gradient, front, self.axes)


@dataclass(frozen=True)
class Cumprod:
    """The running product along `axis`."""

    axis: int
    reverse: bool

    def resized_axes(self) -> dict[int, int]:
        return {}

    def length(self, shape: tuple[int, ...]) -> int:
        return shape[self.axis]

    def of_integers(self, x: Array, _: None) -> Array:
        return jax.lax.cumprod(x, self.axis, self.reverse)

    def of_floats(self, request: ProductRequest) -> Array:
        x, _, tangents, cotangent, _ = request
        by_scan = functools.partial(self._by_scan, request)
        if not request.suits_float64:
            return by_scan()
        weight = tangents[0] if tangents else cotangent
        return scans.cumprod_in_float64(
            x, weight, self.axis, self.reverse, cotangent is not None, by_scan
        )

    def _by_scan(self, request: ProductRequest) -> Array:
        step = -1 if self.reverse else 1

        def arrange(x: Array) -> Array:
            return jnp.moveaxis(x, self.axis, 0)[::step]

        cotangent = jax.tree.map(arrange, request.cotangent)
        return jnp.moveaxis(request.scan(arrange, cotangent)[::step], 0, self.axis)


@dataclass(frozen=True)
class SegmentProd:
    """The product of each of `count` segments of axis 0. Rows with id `count` are in none."""

    count: int

    def resized_axes(self) -> dict[int, int]:
        return {0: self.count}

    def length(self, shape: tuple[int, ...]) -> int:
        return shape[0]

    def of_integers(self, x: Array, ids: Array) -> Array:
        return self._filled(x, 1).at[ids].multiply(x, mode="drop")

    def of_floats(self, request: ProductRequest) -> Array:
        x, ids, tangents, cotangent, is_sequential = request
        # Sorting is slow on a CPU, and scatter-adds that collide are slow on a GPU.
        if not (is_sequential and request.is_real_first_order and len(x) < 2**31):
            return self._by_sort(request)
        total = zero_counting.over_segments(x, ids, self.count)
        if cotangent is None and not tangents:
            return total.value()
        if cotangent is not None and self.count <= len(x) and x.dtype == np.float32:
            return total.segment_gradient(x, ids, cotangent)
        # Each factor gets the total of its own segment, to divide by itself.
        own = jax.tree.map(lambda table: jnp.take(table, ids, axis=0, mode="clip"), total)
        if cotangent is not None:
            return own.others(x, jnp.take(cotangent, ids, axis=0, fill_value=0))
        return self._filled(x, 0).at[ids].add(own.others(x, tangents[0]), mode="drop")

    def _by_sort(self, request: ProductRequest) -> Array:
        """Sorted by id, each segment is a run, and its product is the running one at its end."""
        x, order = request.x, jnp.argsort(request.ids)
        ids = request.ids[order]
        ends = jnp.append(ids[:-1] != ids[1:], True)
        targets = jnp.where(ends, ids, self.count)  # All others are out of range, and dropped.
        ends = ends.reshape(-1, *[1] * (x.ndim - 1))
        if request.cotangent is None:
            products = request.scan(lambda x: x[order], None, ends)
            return self._filled(x, int(not request.tangents)).at[targets].set(products, mode="drop")
        cotangent = request.cotangent.at[targets].get(mode="fill", fill_value=0)
        gradient = request.scan(lambda x: x[order], cotangent, ends)
        return jnp.zeros_like(x).at[order].set(gradient, unique_indices=True)

    def _filled(self, x: Array, value: int) -> Array:
        return jnp.full((self.count, *x.shape[1:]), value, x.dtype)


ProductKind = Prod | Cumprod | SegmentProd


product_p = Primitive("jaxonehot_product")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(kind: ProductKind, x: Array, ids: Array | None) -> Array:
    return _forward(kind, x, ids)[0]


def _forward(kind: ProductKind, x: Array, ids: Array | None) -> tuple[Array, list[Array]]:
    operands = [x] if ids is None else [x, ids]
    return product_p.bind(*operands, kind=kind, is_vjp=False, batch_rank=0), operands


def _backward(kind: ProductKind, operands: list[Array], cotangent: Array) -> tuple[Array, None]:
    return product_p.bind(*operands, cotangent, kind=kind, is_vjp=True, batch_rank=0), None


_product.defvjp(_forward, _backward)
differentiable_product = with_forward_mode(_product, nondiff_argnums=(0,))


def _first_vector(kind: ProductKind) -> int:
    """The position of the first operand after `x` and the ids."""
    return 2 if isinstance(kind, SegmentProd) else 1


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    terms = []
    for i, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0:
            continue
        operands = list(primals)
        if i == 0:  # A change in `x` is one more direction to differentiate along.
            operands.insert(_first_vector(params["kind"]), tangent)
        else:  # The result is linear in each vector.
            operands[i] = tangent
        terms.append(product_p.bind(*operands, **params))
    return product_p.bind(*primals, **params), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: Any, *operands: Any, kind: ProductKind, is_vjp: bool, batch_rank: int
) -> list[Any]:
    """Transpose in one vector. Derivatives commute, so only a cotangent's place matters.

    Transposing a derivative in a tangent gives a gradient. Transposing a gradient in its cotangent
    gives a derivative, and in a tangent, a gradient again.
    """
    (linear,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    results: list[Any] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        others = [operand for i, operand in enumerate(operands) if i != linear]
        others.insert(linear if is_vjp else len(others), cotangent)
        is_in_cotangent = is_vjp and linear == len(operands) - 1
        is_vjp = not is_in_cotangent
        results[linear] = product_p.bind(*others, kind=kind, is_vjp=is_vjp, batch_rank=batch_rank)
    return results


def _batch(
    axis: Any, operands: Any, dims: Any, *, batch_rank: int, **params: Any
) -> tuple[Array, Any]:
    if all(dim is None for dim in dims):
        return product_p.bind(*operands, batch_rank=batch_rank, **params), None
    operands = [
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    if isinstance(kind := params["kind"], Cumprod):
        # Under `jax.vmap` its `cond` would run both methods, so the batch is one more axis of `x`.
        params["kind"] = Cumprod(kind.axis + 1, kind.reverse)
        return product_p.bind(*operands, batch_rank=batch_rank, **params), 0
    return product_p.bind(*operands, batch_rank=batch_rank + 1, **params), 0


def _result_type(x: Any, *_: Any, kind: ProductKind, is_vjp: bool, batch_rank: int) -> Any:
    shape, spec = list(x.shape), list(x.sharding.spec)
    for axis, size in ({} if is_vjp else kind.resized_axes()).items():
        shape[batch_rank + axis], spec[batch_rank + axis] = size, None
    sharding = x.sharding.update(spec=jax.P(*spec))
    return x.update(shape=tuple(shape), sharding=sharding, weak_type=False)


def _compute(kind: ProductKind, is_vjp: bool, is_sequential: bool, x: Array, *rest: Array) -> Array:
    """The primitive's result for one element of its batch."""
    ids = rest[0] if isinstance(kind, SegmentProd) else None
    vectors = list(rest[_first_vector(kind) - 1 :])
    shape = [kind.resized_axes().get(axis, size) for axis, size in enumerate(x.shape)]
    if x.size == 0 or 0 in shape:
        value = 0 if vectors else 1  # An empty product is 1, and its derivatives are 0.
        return jnp.full(x.shape if is_vjp else shape, value, x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return kind.of_integers(x, ids)  # type: ignore[arg-type]
    cotangent = vectors.pop() if is_vjp else None
    return kind.of_floats(ProductRequest(x, ids, vectors, cotangent, is_sequential))


def _needs_64_bits(
    avals: Sequence[Any], kind: ProductKind, batch_rank: int, is_sequential: bool
) -> bool:
    """Whether to lower with x64 on, which a user's own setting need not be."""
    x = avals[0]
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jax.config.jax_enable_x64  # type: ignore[attr-defined]
    info = jnp.finfo(x.dtype)
    # Sums of exponents must stay clear of the values that mark a zero or an absent weight.
    large = kind.length(x.shape[batch_rank:]) * info.maxexp > 2**29 or x.size >= 2**31
    segments = isinstance(kind, SegmentProd) and (is_sequential or kind.count >= 2**31)
    return large or segments or info.bits == 64


def _lower(
    backend: Backend, ctx: Any, *operands: Any, kind: ProductKind, is_vjp: bool, batch_rank: int
) -> Any:
    # The partitioner would gather a sharded array at each step of a loop over it.
    is_sequential = backend.is_sequential and not is_partitioned(ctx)
    compute: Any = functools.partial(_compute, kind, is_vjp, is_sequential)
    for _ in range(batch_rank):
        compute = jax.vmap(compute)
    meshes = [aval.sharding.mesh for aval in ctx.avals_in if aval.sharding.mesh.explicit_axes]
    if meshes:  # The methods reshape freely, which only Auto axes allow.
        sharding = jax.NamedSharding(meshes[0], ctx.avals_out[0].sharding.spec)
        axes = meshes[0].explicit_axes
        compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=sharding)
    with (
        jax.enable_x64(_needs_64_bits(ctx.avals_in, kind, batch_rank, is_sequential)),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return mlir.lower_fun(compute, multiple_results=False)(ctx, *operands)


product_p.def_abstract_eval(_result_type)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
register_lowering(product_p, _lower)
