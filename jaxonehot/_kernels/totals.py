"""The sum of a function of a gradient's merged rows, such as its squared norm."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxonehot._core.arrays import expand
from jaxonehot._kernels.joining import Unmerged
from jaxonehot._kernels.row_program import RowProgram


class Total(NamedTuple):
    value: Array
    num_rows: Array
    """How many distinct rows it is the sum of."""


def total_of_merged(
    gradient: Unmerged, merged: tuple[Array, Array], shared: list[Array], *, terms: RowProgram
) -> Total:
    """The `total` kernel of a back end that has the merged rows anyway."""
    ids, rows = merged
    (values,) = terms.on_rows(ids, rows, [], shared)
    is_row = ids < gradient.height
    values = jnp.where(expand(is_row, values.ndim), values, 0)
    return Total(values.sum(dtype=values.dtype), is_row.sum(dtype=ids.dtype))
