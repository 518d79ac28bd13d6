"""The two products of a sparse matrix with a dense one: a gather and a scatter-add.

The sparse matrix is given as bags: canonical `ids` of shape `(..., K)`, and `weights` of the same
shape or None for ones. Results are in `wide_dtype` of the product, so that a caller who adds or
scales them further rounds only once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot import _rows
from jaxonehot._core.derivatives import with_forward_mode
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import is_bad, is_class, past_the_end, poison
from jaxonehot._core.sharding import joined_spec, partitioned, spec_of, vary_like

_SHORT_BAG = 16


def product_dtype(dense: Array, weights: Array | None) -> np.dtype:
    """The dtype of a product. Without weights it is the dense operand's; booleans count."""
    dtype = jnp.result_type(dense) if weights is None else jnp.result_type(dense, weights)
    return jnp.result_type(int) if dtype == jnp.bool_ else dtype


@jax.jit
def sum_bags(table: Array, ids: Array, weights: Array | None) -> Array:
    """Each bag's weighted sum of rows, of shape `(..., *table.shape[1:])`.

    A bag that holds a bad id gives NaN.
    """

    def run(table: Array, ids: Array, weights: Array | None) -> Array:
        height = table.shape[0]
        sums = _gather(*_operands(table, ids, weights, height))
        return poison(sums, is_bad(ids, height).any(-1))

    specs = lambda: joined_spec(spec_of(ids)[:-1], spec_of(table)[1:])
    return partitioned(run, table, ids, weights, out_specs=specs)


@partial(jax.jit, static_argnums=3)
def add_to_classes(rows: Array, ids: Array, weights: Array | None, num_classes: int) -> Array:
    """The transpose of `sum_bags`: add each bag's row to the classes that the bag names.

    A bad id belongs to no class, so it makes the whole result NaN.
    """

    def run(rows: Array, ids: Array, weights: Array | None) -> Array:
        rows = rows.astype(wide_dtype(product_dtype(rows, weights)))
        sums = _scatter(num_classes, *_operands(rows, ids, weights, num_classes))
        return poison(sums, is_bad(ids, num_classes).any())

    specs = lambda: jax.P(None, *spec_of(rows)[ids.ndim - 1 :])
    return partitioned(run, rows, ids, weights, out_specs=specs)


def _operands(dense: Array, ids: Array, weights: Array | None, height: int) -> Any:
    if weights is not None:
        dtype = wide_dtype(product_dtype(dense, weights))
        weights = jnp.where(is_class(ids, height), weights, 0).astype(dtype)
    operands = dense, past_the_end(ids, height), weights
    return vary_like(operands, operands)


def _read(table: Array, ids: Array, weights: Array | None) -> Array:
    rows = _rows.read(table, ids).astype(wide_dtype(product_dtype(table, weights)))
    return _rows.weighted(rows, weights)


def _sum_at_once(table: Array, ids: Array, weights: Array | None) -> Array:
    rows = _read(table, ids, weights)
    return rows.sum(ids.ndim - 1, dtype=rows.dtype)


def _sum_by_column(table: Array, ids: Array, weights: Array | None) -> Array:
    def add_column(total: Array, column: Any) -> tuple[Array, None]:
        return total + _read(table, *column), None

    zeros = jnp.zeros(ids.shape[:-1] + table.shape[1:], wide_dtype(product_dtype(table, weights)))
    return lax.scan(add_column, vary_like(zeros, ids), _rows.columns((ids, weights)), unroll=4)[0]


def _sum_one_by_one(table: Array, ids: Array, weights: Array | None) -> Array:
    """For one short bag. XLA prices a gather by its table, and would wake threads for this one."""
    each = [None] * ids.size if weights is None else jnp.unstack(weights, axis=-1)
    first, *rest = map(partial(_read, table), jnp.unstack(ids, axis=-1), each)
    return sum(rest, first)


def _add_rows(height: int, rows: Array, ids: Array, weights: Array | None) -> Array:
    zeros = jnp.zeros((height, *rows.shape[ids.ndim - 1 :]), rows.dtype)
    return _rows.add(zeros, ids, _rows.spread(rows, ids.shape, weights))


def _weights_cotangent(table: Array, rows: Array, ids: Array) -> Array:
    products = _rows.read(table, ids).astype(rows.dtype) * _rows.spread(rows, ids.shape, None)
    return products.sum(tuple(range(ids.ndim, products.ndim)))


@jax.custom_vjp
def jaxonehot_gather(table: Array, ids: Array, weights: Array | None) -> Array:
    """The transforms know this rule by its name, and may look inside it."""
    if _rows.worth_a_column_loop(ids.shape, table.shape[1:]) and not _rows.is_widened(table):
        on_cpu = _sum_by_column
    elif ids.ndim <= 2 and 1 < ids.size == ids.shape[-1] <= _SHORT_BAG:
        on_cpu = _sum_one_by_one
    else:
        return _sum_at_once(table, ids, weights)
    return lax.platform_dependent(table, ids, weights, cpu=on_cpu, default=_sum_at_once)


def _gather_forward(*operands: Any) -> tuple[Array, Any]:
    return _gather(*operands), operands


def _gather_backward(operands: Any, cotangent: Array) -> tuple[Array, None, Array | None]:
    table, ids, weights = operands
    for_table = _add_rows(table.shape[0], cotangent, ids, weights)
    if not jnp.iscomplexobj(table):
        for_table = for_table.real
    for_weights = None if weights is None else _weights_cotangent(table, cotangent, ids)
    return for_table.astype(table.dtype), None, for_weights


jaxonehot_gather.defvjp(_gather_forward, _gather_backward)
_gather = with_forward_mode(jaxonehot_gather)


def _scatter_forward(height: int, *operands: Any) -> tuple[Array, Any]:
    return _scatter(height, *operands), operands


def _scatter_backward(_: int, operands: Any, cotangent: Array) -> tuple[Array, None, Array | None]:
    rows, ids, weights = operands
    for_weights = None if weights is None else _weights_cotangent(cotangent, rows, ids)
    return _sum_at_once(cotangent, ids, weights), None, for_weights


_scatter_rule = jax.custom_vjp(_add_rows, nondiff_argnums=(0,))
_scatter_rule.defvjp(_scatter_forward, _scatter_backward)
_scatter = with_forward_mode(_scatter_rule, (0,))
