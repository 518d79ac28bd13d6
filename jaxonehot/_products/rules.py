"""The derivative rule of every product, and the primitive that it is made of.

A pullback has to look at its cotangent's exponents and zeros to stay in range. It is linear, but
not in a way that JAX could transpose or differentiate, so it is a primitive that states both.

The primitive's operands are `x`, the segment ids if any, and vectors. It gives the derivative of
the product along all the vectors; or, with `pull`, the gradient of that with the last vector as
the cotangent. Derivatives and transposes of either form are again of one of the two forms.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonehot._core.derivatives import with_forward_mode
from jaxonehot._jaxpr.compat import is_partitioned
from jaxonehot._kernels import Backend, register_lowering
from jaxonehot._products.kinds import Cumprod, Kind, Request, SegmentProd

product_p = Primitive("jaxonehot_product")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(kind: Kind, x: Array, ids: Array | None) -> Array:
    return _forward(kind, x, ids)[0]


def _forward(kind: Kind, x: Array, ids: Array | None) -> tuple[Array, list[Array]]:
    operands = [x] if ids is None else [x, ids]
    return product_p.bind(*operands, kind=kind, pull=False, batch=0), operands


def _backward(kind: Kind, operands: list[Array], cotangent: Array) -> tuple[Array, None]:
    return product_p.bind(*operands, cotangent, kind=kind, pull=True, batch=0), None


_product.defvjp(_forward, _backward)
product = with_forward_mode(_product, nondiff_argnums=(0,))


def _first_vector(kind: Kind) -> int:
    return 2 if isinstance(kind, SegmentProd) else 1


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Array, Array]:
    terms = []
    for i, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0:
            continue
        operands = list(primals)
        if i == 0:
            operands.insert(_first_vector(params["kind"]), tangent)
        else:
            operands[i] = tangent
        terms.append(product_p.bind(*operands, **params))
    return product_p.bind(*primals, **params), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *operands: Any, kind: Kind, pull: bool, batch: int) -> list[Any]:
    (linear,) = (i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    results: list[Any] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        others = [operand for i, operand in enumerate(operands) if i != linear]
        others.insert(linear if pull else len(others), cotangent)
        pull = not (pull and linear == len(operands) - 1)
        results[linear] = product_p.bind(*others, kind=kind, pull=pull, batch=batch)
    return results


def _batch(axis: Any, operands: Any, dims: Any, *, batch: int, **params: Any) -> tuple[Array, Any]:
    if all(dim is None for dim in dims):
        return product_p.bind(*operands, batch=batch, **params), None
    operands = [
        batching.bdim_at_front(operand, dim, axis.size, axis.explicit_mesh_axis)
        for operand, dim in zip(operands, dims, strict=True)
    ]
    if isinstance(kind := params["kind"], Cumprod):
        # Under `jax.vmap`, its choice between two ways would run both.
        params["kind"] = Cumprod(kind.axis + 1, kind.reverse)
        return product_p.bind(*operands, batch=batch, **params), 0
    return product_p.bind(*operands, batch=batch + 1, **params), 0


def _result_type(x: Any, *_: Any, kind: Kind, pull: bool, batch: int) -> Any:
    shape, spec = list(x.shape), list(x.sharding.spec)
    for axis, size in ({} if pull else kind.resized_axes()).items():
        shape[batch + axis], spec[batch + axis] = size, None
    sharding = x.sharding.update(spec=jax.P(*spec))
    return x.update(shape=tuple(shape), sharding=sharding, weak_type=False)


def _compute(kind: Kind, pull: bool, is_sequential: bool, x: Array, *rest: Array) -> Array:
    ids = rest[0] if isinstance(kind, SegmentProd) else None
    vectors = list(rest[_first_vector(kind) - 1 :])
    shape = [kind.resized_axes().get(axis, size) for axis, size in enumerate(x.shape)]
    if x.size == 0 or 0 in shape:
        return jnp.full(x.shape if pull else shape, 0 if vectors else 1, x.dtype)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return kind.of_integers(x, ids)  # type: ignore[arg-type]
    cotangent = vectors.pop() if pull else None
    return kind.of_floats(Request(x, ids, vectors, cotangent, is_sequential))


def _needs_64_bits(avals: Sequence[Any], kind: Kind, batch: int, is_sequential: bool) -> bool:
    x = avals[0]
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jax.config.jax_enable_x64  # type: ignore[attr-defined]
    info = jnp.finfo(x.dtype)
    # Sums of exponents must stay clear of the values that mark a zero or an absent weight.
    large = kind.length(x.shape[batch:]) * info.maxexp > 2**29 or x.size >= 2**31
    segments = isinstance(kind, SegmentProd) and (is_sequential or kind.count >= 2**31)
    return large or segments or info.bits == 64


def _lower(backend: Backend, ctx: Any, *operands: Any, kind: Kind, pull: bool, batch: int) -> Any:
    # The partitioner would gather a sharded array at each step of a loop over it.
    is_sequential = backend.is_sequential and not is_partitioned(ctx)
    compute: Any = functools.partial(_compute, kind, pull, is_sequential)
    for _ in range(batch):
        compute = jax.vmap(compute)
    meshes = [aval.sharding.mesh for aval in ctx.avals_in if aval.sharding.mesh.explicit_axes]
    if meshes:
        sharding = jax.NamedSharding(meshes[0], ctx.avals_out[0].sharding.spec)
        axes = meshes[0].explicit_axes
        compute = jax.sharding.auto_axes(compute, axes=axes, out_sharding=sharding)
    with (
        jax.enable_x64(_needs_64_bits(ctx.avals_in, kind, batch, is_sequential)),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        return mlir.lower_fun(compute, multiple_results=False)(ctx, *operands)


product_p.def_abstract_eval(_result_type)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.fancy_primitive_batchers[product_p] = _batch
register_lowering(product_p, _lower)
