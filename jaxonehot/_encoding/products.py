"""The two products of bags with a dense array, under the id policy and on any mesh.

Bags are given as `Entries` of canonical ids. Results are in the `wide_dtype` of the product, so
that a caller who adds or scales them further rounds only once.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot import _kernels
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import PAD, is_bad, is_class, past_the_end, poison
from jaxonehot._core.sharding import joined_spec, partitioned, spec_of
from jaxonehot._kernels import Entries
from jaxonehot._kernels.packed import PackedTable, Table


def product_dtype(dense: Table, weights: Table | None, adds: bool = True) -> np.dtype:
    """The dtype of a product. Without weights it is the dense operand's.

    Booleans are counted. Small integers are widened if the product `adds` them, or they would wrap.
    """
    factors = [x.dtype if isinstance(x, PackedTable) else x for x in (dense, weights)]
    dtype = jnp.result_type(*jax.tree.leaves(factors))
    if dtype == jnp.bool_:
        return jnp.result_type(int)
    if adds and jnp.issubdtype(dtype, jnp.integer):
        return wide_dtype(dtype)
    return dtype


def row_spec(table: Table) -> tuple[Any, ...]:
    """The Explicit mesh axes that split each row of `table`."""
    if isinstance(table, PackedTable):
        return (None,) * len(table.row_shape)
    return spec_of(table)[1:]


def narrowed(product: Array, dtype: np.dtype) -> Array:
    """A wide `product` in `dtype`. The integer that marks a bad id stays such a mark."""
    if product.dtype == dtype or not jnp.issubdtype(dtype, jnp.integer):
        return product.astype(dtype)
    return poison(product.astype(dtype), product == np.iinfo(product.dtype).min)


@jax.jit
def sum_bags(table: Table, entries: Entries) -> Array:
    """Each padded bag's weighted sum of rows. A bag that holds a bad id gives NaN."""

    def run(table: Table, entries: Entries) -> Array:
        sums = _kernels.pool(table, for_kernels(entries, table, len(table)))
        return poison(sums, is_bad(entries.ids, len(table)).any(-1))

    specs = lambda: joined_spec(spec_of(entries.ids)[:-1], row_spec(table))
    return partitioned(run, table, entries, out_specs=specs)


@jax.jit(static_argnums=2)
def add_to_classes(rows: Array, entries: Entries, num_classes: int) -> Array:
    """The transpose of pooling: add each bag's row to the classes that the bag names.

    A bad id belongs to no class, so it makes the whole result NaN.
    """

    def run(rows: Array, entries: Entries) -> Array:
        rows = rows.astype(wide_dtype(product_dtype(rows, entries.weights)))
        # After a bad id no row is added, and the NaN is added to the zeros. Choosing between it and
        # the sums would put a second table of zeros into the transpose, which XLA may then store.
        is_spoiled = is_bad(entries.ids, num_classes).any()
        entries = entries._replace(ids=jnp.where(is_spoiled, PAD, entries.ids))
        sums = _kernels.unpool(rows, for_kernels(entries, rows, num_classes), num_classes)
        return sums + poison(jnp.zeros((), sums.dtype), is_spoiled)

    batch_axes = entries.ids.ndim - 1 if entries.segments is None else 1
    specs = lambda: jax.P(None, *spec_of(rows)[batch_axes:])
    return partitioned(run, rows, entries, out_specs=specs)


def for_kernels(entries: Entries, dense: Table, num_classes: int) -> Entries:
    """`entries` as the kernels take them, for a product with `dense`.

    All that is no class becomes their id for no row, and gets a weight of zero.
    """
    weights = entries.weights
    if weights is not None:
        dtype = wide_dtype(product_dtype(dense, weights))
        weights = jnp.where(is_class(entries.ids, num_classes), weights, 0).astype(dtype)
    return Entries(past_the_end(entries.ids, num_classes), weights, entries.segments)
