"""The two forms of a `RowSparse`: the terms that we compute with, and the leaves that JAX sees.

The gradient of `w[[[1, 1, 2], [2, 2, 2]]].sum()` is

    Terms:          ids [[1, 1, 2], [2, 2, 2]],  rows [1, 1]         one row for each bag
    PytreeLeaves:   ids [1, 2, -, -, -, -],      rows [2, 4, 0, 0, 0, 0]

Code that does not know the type takes its float leaves for the gradient's entries, to find a norm
or to clip them. So the one float leaf holds just those entries, and zeros. That takes a merge and
a row for each id, so the leaves are made only when they are asked for.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot import _kernels
from jaxonehot._core.arrays import expand, wide_dtype
from jaxonehot._core.ids import PAD
from jaxonehot._core.sharding import Axes
from jaxonehot._core.trees import CompactForm, is_array
from jaxonehot._kernels import IndexedSlices, all_ids, all_rows
from jaxonehot._rowsparse.layout import RowLayout
from jaxonehot._rowsparse.opaque import as_keys, from_keys

if TYPE_CHECKING:
    from jaxonehot._rowsparse.rowsparse import RowSparse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms(CompactForm):
    """A gradient as a sum of `IndexedSlices`. Any batch axes lead in all their arrays."""

    parts: tuple[IndexedSlices, ...]
    marker: Array
    """An empty vector. It holds the dtype, and shows which axes a `vmap` has added."""
    layout: RowLayout = dataclasses.field(metadata={"static": True})
    distinct: bool = dataclasses.field(metadata={"static": True})
    """Whether the ids are known to differ, so that there is nothing to merge."""

    @property
    def batch(self) -> tuple[int, ...]:
        return self.marker.shape[:-1]

    @property
    def dtype(self) -> np.dtype:
        return self.marker.dtype

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.parts[0].ids, jax.ShapeDtypeStruct)

    @property
    def num_ids(self) -> int:
        """How many ids each gradient of a batch stores."""
        return sum(math.prod(part.ids.shape[len(self.batch) :]) for part in self.parts)

    @property
    def wide_parts(self) -> tuple[IndexedSlices, ...]:
        """The terms, in the dtype in which they are to be added."""
        return tuple(part.astype(wide_dtype(self.dtype)) for part in self.parts)

    def _expanded(self) -> RowSparse:
        # That module imports this one.
        from jaxonehot._rowsparse.rowsparse import RowSparse

        return RowSparse._of_terms(self)


class PytreeLeaves(NamedTuple):
    """Each id once, with its row of the dense array. Tree code may put anything in these fields."""

    ids: Array
    """They are keys, which allow no arithmetic."""
    rows: Array
    claim: Array
    """An empty array of shape `(*batch, 0, n)`, where `n` is the number of ids when they were
    merged. Transforms change its shape along with the others, and so it shows what they did."""

    @property
    def batch(self) -> tuple[int, ...]:
        if self.claim.shape[-2]:
            raise ValueError("A RowSparse can only be batched on leading axes: use out_axes=0.")
        return self.claim.shape[:-2]

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    @property
    def is_abstract(self) -> bool:
        return isinstance(self.claim, jax.ShapeDtypeStruct)

    @property
    def num_ids(self) -> int:
        return self.ids.shape[-1]

    @property
    def distinct(self) -> bool:
        """`shard_map` can join the leaves of several gradients end to end, and ids then repeat."""
        return self.num_ids == self.claim.shape[-1]

    @property
    def need_merging(self) -> bool:
        """Whether these are arrays, rather than placeholders, and their ids may repeat."""
        if not all(map(is_array, self)) or self.claim.shape[-2:-1] != (0,):
            return False
        return jnp.issubdtype(self.ids.dtype, jax.dtypes.prng_key) and not self.distinct


def zeros_at_no_id(ids: Array, rows: Array, height: int) -> Array:
    """`rows`, with zeros where the id stands for no row. Those may hold anything, even NaN."""
    return jnp.where(expand(ids < height, rows.ndim), rows, 0)


def merged(parts: tuple[IndexedSlices, ...], height: int, distinct: bool) -> tuple[Array, Array]:
    """Each id of `parts` once, with its whole row. If they are `distinct`, that takes no work."""
    if distinct:
        return all_ids(parts), all_rows(parts)
    return _kernels.merge(parts, height)


@jax.jit
def as_leaves(terms: Terms) -> PytreeLeaves:
    """The leaves of one gradient without batch axes."""
    parts, height = terms.wide_parts, terms.layout.height
    if terms.distinct:
        ids = all_ids(parts)
        rows = zeros_at_no_id(ids, all_rows(parts), height)
    else:
        # Code may pair the ids of one flattening with the rows of another, so the order is fixed.
        ids, rows = _kernels.merge_in_order(parts, height)
    claim = jnp.zeros((0, ids.size), bool)
    return PytreeLeaves(as_keys(ids, height), rows.astype(terms.dtype), claim)


def as_terms(leaves: PytreeLeaves, layout: RowLayout) -> Terms:
    """The same gradient, or batch of them, as one term."""
    if leaves.is_abstract:
        return jax.eval_shape(lambda leaves: as_terms(leaves, layout), leaves)
    marker = jnp.zeros((*leaves.batch, 0), leaves.dtype)
    part = IndexedSlices(from_keys(leaves.ids, layout.height)[..., None], leaves.rows)
    return Terms((part,), marker, layout, leaves.distinct)


# What the methods of a `RowSparse` compute, for one gradient without batch axes.


def indices(g: RowSparse) -> Array:
    ids = all_ids(g._parts)
    return jnp.where(ids < g._layout.height, ids, PAD)


def rows(g: RowSparse) -> Array:
    parts = g._parts
    return zeros_at_no_id(all_ids(parts), all_rows(parts).astype(g.dtype), g._layout.height)


def coalesce(g: RowSparse) -> RowSparse:
    ids, rows = _kernels.merge_in_order(g._parts, g._layout.height)
    return g._of([IndexedSlices.of(ids, rows)], g.shape, g.dtype, distinct=True, axes=g.index_axes)


def refined(g: RowSparse, finer: RowLayout) -> RowSparse:
    parts = g._layout.refined(g._parts, finer)
    return g._of(parts, g.shape, g.dtype, g._distinct, finer.axes)


def dense(g: RowSparse) -> Array:
    """The dense array, by plain scatters into zeros, which XLA can fold into a later sum."""
    layout = g._layout
    table = jnp.zeros(layout.flat_shape, wide_dtype(g.dtype))
    for part in g._parts:
        table = _kernels.add_rows_in_order(table, part.ids, part.row_per_id(), g._distinct)
    table = table.astype(g.dtype).reshape(layout.index_shape + layout.row_shape)
    return jnp.moveaxis(table, range(len(layout.axes)), layout.axes)


def add_to(g: RowSparse, table: Array, owners: Axes = ()) -> Array:
    """`table + g`. `owners` are the mesh axes that split the rows of `table`."""
    if g.index_axes == (0,):
        return _add_to_rows(g, table, owners)
    flat = g._flattened()
    # Without the barrier, XLA may fuse the reshape with a copy, which it then cannot drop.
    flat, rows = _kernels.barrier((flat, table.reshape(flat.shape)))
    return _add_to_rows(flat, rows, owners).reshape(table.shape)


def _add_to_rows(g: RowSparse, table: Array, owners: Axes) -> Array:
    wide = wide_dtype(table.dtype)
    parts = tuple(part.astype(wide) for part in g._parts)
    if _kernels.is_worth_exchanging(g._num_ids, len(table), owners):
        return _kernels.add_on_owners(table, parts, owners)
    if table.dtype == wide:
        return _kernels.add_to_table(table, parts, g._distinct)

    # A 16-bit row must be rounded once, however often its id repeats.
    ids, rows = merged(parts, len(table), g._distinct)
    sums = _kernels.read_rows(table, ids).astype(wide) + rows
    # Without the barrier, XLA cannot tell that the reads come first, and copies the table.
    return _kernels.write_rows(table, ids, _kernels.barrier(sums.astype(table.dtype)))
