"""Pooling and its transpose, as a pair of JAX primitives.

With `x` the matrix that some bags stand for, `pool` is `x @ table` and `unpool` is `x.T @ rows`.
Each is linear in its dense operand, and in the weights. A `custom_vjp` could state the derivatives,
but JAX cannot transpose one, and linear solvers need that.

The operands of either primitive are the dense array, and then the arrays of an `Entries`.
The parameters are:

- `has_weights`: whether the entries have weights.
- `num_bags`: how many ragged bags there are, or None if they are padded.
- `mapped`: how many leading axes `vmap` gave to all operands, one table for each place on them.
- `owners`, for `pool` alone: the mesh axes to whose devices the ids are sent, if there are any.
- `height`, for `unpool` alone: the number of rows of the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxonehot._core.sharding import Axes, vary_like
from jaxonehot._kernels.backend import Backend
from jaxonehot._kernels.dispatch import dispatch, implement
from jaxonehot._kernels.exchange import SplitTable, pool_from_owners
from jaxonehot._kernels.indexed_slices import Entries, row_per_id, weighted
from jaxonehot._kernels.packed import PackedTable, Table
from jaxonehot._kernels.platforms import warn_if_slow_to_collide
from jaxonehot._kernels.reference import pooled_dtype, read_rows_clipped, sum_by_bag

pool_p = Primitive("jaxonehot_pool")
unpool_p = Primitive("jaxonehot_unpool")


def pool(
    table: Table, entries: Entries, num_bags: int | None = None, mapped: int = 0, owners: Axes = ()
) -> Array:
    """Each bag's weighted sum of rows. Ragged bags need their `num_bags`.

    The result is in the table's `wide_dtype`. Weights must have the dtype of the result.
    """
    if isinstance(table, PackedTable):
        # It is no linear map of the bytes, and JAX's own rules serve for the weights.
        operands = table, entries
        return dispatch("pool", *vary_like(operands, operands), num_bags=num_bags)
    return _bind(pool_p, table, entries, num_bags=num_bags, mapped=mapped, owners=owners)


def unpool(rows: Array, entries: Entries, height: int, mapped: int = 0) -> Array:
    """A table of zeros, with each bag's row added at its ids. Weights have the rows' dtype."""
    num_bags = None if entries.segments is None else rows.shape[mapped]
    return _bind(unpool_p, rows, entries, num_bags=num_bags, mapped=mapped, height=height)


def _bind(primitive: Primitive, dense: Array, entries: Entries, **params: Any) -> Array:
    operands = [dense, *jax.tree.leaves(entries)]
    has_weights = entries.weights is not None
    return primitive.bind(*vary_like(operands, operands), has_weights=has_weights, **params)


def split_operands(operands: Sequence[Any], params: dict[str, Any]) -> tuple[Any, Entries]:
    """The dense operand and the entries, from one item for each operand of either primitive."""
    dense, ids, *others = operands
    weights = others.pop(0) if params["has_weights"] else None
    segments = None if params["num_bags"] is None else others.pop(0)
    return dense, Entries(ids, weights, segments)


# Values and types.


def _for_each_table(fun: Callable[..., Array], mapped: int) -> Callable[..., Array]:
    for _ in range(mapped):
        fun = jax.vmap(fun)
    return fun


def _compute_pool(backend: Backend, *operands: Array, **params: Any) -> Array:
    table, entries = split_operands(operands, params)
    owners = params["owners"]
    if not owners or params["mapped"]:
        kernel = functools.partial(backend.pool, num_bags=params["num_bags"])
        return _for_each_table(kernel, params["mapped"])(table, entries)
    split = SplitTable(owners, table.shape, table.dtype, table, jax.P(owners), read_rows_clipped)
    with jax.sharding.use_abstract_mesh(jax.typeof(table).sharding.mesh):
        return pool_from_owners(backend.pool, split, entries, params["num_bags"])


def _compute_unpool(backend: Backend, *operands: Array, **params: Any) -> Array:
    kernel = functools.partial(backend.unpool, height=params["height"])
    return _for_each_table(kernel, params["mapped"])(*split_operands(operands, params))


def _bag_shape(ids: Any, num_bags: int | None) -> tuple[int, ...]:
    """The leading axes of an array that has a row for each bag."""
    if num_bags is None:
        return ids.shape[:-1]
    return (*ids.shape[:-1], num_bags)


def _pool_type(*avals: ShapedArray, **params: Any) -> ShapedArray:
    table, entries = split_operands(avals, params)
    row_shape = table.shape[params["mapped"] + 1 :]
    shape = _bag_shape(entries.ids, params["num_bags"]) + row_shape
    return _result_type(avals, shape, pooled_dtype(table, entries.weights))


def _unpool_type(*avals: ShapedArray, **params: Any) -> ShapedArray:
    rows, entries = split_operands(avals, params)
    row_shape = rows.shape[len(_bag_shape(entries.ids, params["num_bags"])) :]
    shape = (*rows.shape[: params["mapped"]], params["height"], *row_shape)
    return _result_type(avals, shape, rows.dtype)


def _result_type(avals: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype) -> ShapedArray:
    """An array on the operands' mesh. Callers leave its layout to XLA, through `partitioned`."""
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    sharding = model.sharding.update(spec=jax.P(*[None] * len(shape)))
    return model.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)


# Derivatives.


def _jvp(
    primitive: Primitive, operands: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Array, Any]:
    """The product rule: one term for the dense operand, and one for the weights."""
    result = primitive.bind(*operands, **params)
    dense, entries = split_operands(operands, params)
    dense_tangent, entry_tangents = split_operands(tangents, params)
    terms = []
    if _is_perturbed(dense_tangent):
        terms.append(primitive.bind(dense_tangent, *operands[1:], **params))
    if _is_perturbed(entry_tangents.weights):
        varied = entries._replace(weights=entry_tangents.weights)
        if primitive is pool_p:
            terms.append(_pool_saved_rows(dense, varied, params))
        else:
            terms.append(unpool(dense, varied, params["height"], params["mapped"]))
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(jnp.add, terms)


def _is_perturbed(tangent: Any) -> bool:
    if tangent is None or isinstance(tangent, ad.Zero):
        return False
    return tangent.dtype != jax.dtypes.float0


def _pool_saved_rows(table: Array, entries: Entries, params: dict[str, Any]) -> Array:
    """`pool`, in two steps. The backward pass then saves the rows that were read, not the table.

    Some versions of JAX copy whatever a branch of a `cond` saves.
    """
    assert entries.weights is not None
    num_bags, mapped = params["num_bags"], params["mapped"]
    rows = _row_of_each_id(table, entries.ids, mapped, params["owners"])
    rows = rows.astype(entries.weights.dtype)
    if num_bags is not None:
        warn_if_slow_to_collide(rows)
    add_up = _for_each_table(functools.partial(sum_by_bag, num_bags=num_bags), mapped)
    return add_up(weighted(rows, entries.weights), entries._replace(weights=None))


def _row_of_each_id(table: Array, ids: Array, mapped: int, owners: Axes) -> Array:
    return pool(table, Entries(ids[..., None]), mapped=mapped, owners=owners)


def _transpose_pool(cotangent: Any, *operands: Any, **params: Any) -> list[Array | None]:
    table, entries = split_operands(operands, params)
    mapped = params["mapped"]
    results: list[Array | None] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return results
    if ad.is_undefined_primal(table):
        sums = unpool(cotangent, entries, table.aval.shape[mapped], mapped)
        results[0] = _cast_cotangent(sums, table.aval.dtype)
    else:
        results[2] = _cotangent_of_weights(table, cotangent, entries, mapped, params["owners"])
    return results


def _transpose_unpool(cotangent: Any, *operands: Any, **params: Any) -> list[Array | None]:
    rows, entries = split_operands(operands, params)
    mapped = params["mapped"]
    results: list[Array | None] = [None] * len(operands)
    if isinstance(cotangent, ad.Zero):
        return results
    if ad.is_undefined_primal(rows):
        results[0] = pool(cotangent, entries, params["num_bags"], mapped)
    else:
        results[2] = _cotangent_of_weights(cotangent, rows, entries, mapped)
    return results


def _cast_cotangent(cotangent: Array, dtype: np.dtype) -> Array:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        cotangent = cotangent.real
    return cotangent.astype(dtype)


def _cotangent_of_weights(
    table: Array, bag_rows: Array, entries: Entries, mapped: int, owners: Axes = ()
) -> Array:
    """For each id, the dot product of its row of the table with its bag's row."""
    ids = entries.ids
    table_rows = _row_of_each_id(table, ids, mapped, owners).astype(bag_rows.dtype)
    repeated = _for_each_table(row_per_id, mapped)(bag_rows, entries._replace(weights=None))
    products = table_rows * repeated
    return products.sum(tuple(range(ids.ndim, products.ndim)))


# vmap.


def _batch(
    primitive: Primitive,
    axis_data: Any,
    operands: Sequence[Array],
    axes: Sequence[int | None],
    **params: Any,
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return primitive.bind(*operands, **params), None

    def in_front(position: int) -> Array:
        return batching.bdim_at_front(
            operands[position], axes[position], axis_data.size, axis_data.explicit_mesh_axis
        )

    entry_operands = [in_front(position) for position in range(1, len(operands))]
    if primitive is pool_p and axes[0] is None:
        table, entries = split_operands([operands[0], *entry_operands], params)
        return _pool_more_bags(
            table, entries, params["num_bags"], params["mapped"], params["owners"]
        )
    params["mapped"] += 1
    return primitive.bind(in_front(0), *entry_operands, **params), 0


def _pool_more_bags(
    table: Array, entries: Entries, num_bags: int | None, mapped: int, owners: Axes
) -> tuple[Array, int]:
    """Lookups in one table stay one lookup. The entries have the new axis in front."""
    entries = jax.tree.map(lambda array: jnp.moveaxis(array, 0, mapped), entries)
    if num_bags is None:
        return pool(table, entries, None, mapped, owners), mapped

    # Ragged bags are one vector, so the bags of each member follow those of the one before.
    assert entries.segments is not None
    size = entries.ids.shape[mapped]
    members = lax.broadcasted_iota(entries.segments.dtype, entries.ids.shape, mapped)
    entries = entries._replace(segments=entries.segments + num_bags * members)
    entries = jax.tree.map(lambda array: lax.collapse(array, mapped), entries)
    sums = pool(table, entries, size * num_bags, mapped, owners)
    return sums.reshape(*sums.shape[:mapped], size, num_bags, *sums.shape[mapped + 1 :]), mapped


implement(pool_p, _compute_pool)
pool_p.def_abstract_eval(_pool_type)
ad.primitive_jvps[pool_p] = functools.partial(_jvp, pool_p)
ad.primitive_transposes[pool_p] = _transpose_pool
batching.fancy_primitive_batchers[pool_p] = functools.partial(_batch, pool_p)

implement(unpool_p, _compute_unpool)
unpool_p.def_abstract_eval(_unpool_type)
ad.primitive_jvps[unpool_p] = functools.partial(_jvp, unpool_p)
ad.primitive_transposes[unpool_p] = _transpose_unpool
batching.fancy_primitive_batchers[unpool_p] = functools.partial(_batch, unpool_p)
