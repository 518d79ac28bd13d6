"""A product of a `BCOO` or a `BCSR` with a table, as a lookup and a product with what it read.

    columns [7, 2, 7] @ table    becomes    columns [0, 1, 2] @ table[[7, 2, 7]]

The second product is JAX's own, so it takes any batch axes and has its derivatives.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxonehot._core.ids import past_the_end
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import all_built, plain_step

SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general")


def sparse_product(eqn: Eqn, args: list[Any]) -> list[Array]:
    """The operands are the stored numbers, their indices, a `BCSR`'s row starts, and the table."""
    data, indices, *row_starts, table = map(jnp.asarray, all_built(args))
    (summed, row_axes), _ = eqn.params["dimension_numbers"]
    info = eqn.params["lhs_spinfo"]

    # A `BCSR` stores the indices of its last sparse axis, and a `BCOO` a column for each.
    columns = indices[..., None] if row_starts else indices
    first_stored = indices.ndim if row_starts else indices.ndim - 2
    stored = [axis for axis in summed if 0 <= axis - first_stored < columns.shape[-1]]
    if len(summed) != 1 or not stored or not indices.size:
        return plain_step(eqn, args)
    (axis,) = stored
    (row_axis,) = row_axes

    ids = columns[..., axis - first_stored].astype(int)
    ids = jnp.where(ids < 0, ids + info.shape[axis], ids)
    # An index that is out of bounds marks a spare place, and must stay out of bounds.
    ids = past_the_end(ids, info.shape[axis])
    places = jnp.where(ids < info.shape[axis], jnp.arange(ids.size).reshape(ids.shape), ids.size)
    columns = columns.astype(int).at[..., axis - first_stored].set(places)
    rows = jnp.take(table, ids.ravel(), row_axis, mode="fill", fill_value=0)

    shape = (*info.shape[:axis], ids.size, *info.shape[axis + 1 :])
    info = info._replace(shape=shape, indices_sorted=False)
    row_starts = [starts.astype(int) for starts in row_starts]
    operands = [data, columns.reshape(indices.shape), *row_starts, rows]
    return compat.bind(eqn, operands, lhs_spinfo=info)
