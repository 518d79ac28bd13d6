"""Norms of gradients and sums over devices, at the cost of the stored rows."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot import _kernels
from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.derivatives import with_value
from jaxonehot._core.sharding import Axes, vary_like, varying_axes
from jaxonehot._kernels import IndexedSlices, RowProgram
from jaxonehot._rowsparse.opaque import unsealed
from jaxonehot._rowsparse.representations import merged, zeros_at_no_id
from jaxonehot._rowsparse.rowsparse import RowSparse, is_row_sparse


def global_norm(tree: Any) -> Array:
    """The L2 norm of all the entries of `todense(tree)`, at the cost of the stored rows.

    Rows that share an id are added first. The squares of 16-bit leaves are summed in float32.
    Unlike `optax.tree.norm` it works on a `RowSparse` outside `jax.jit` too, and on the updates
    that `stochastic_rounding` seals.

    >>> table = joh.RowSparse([7, 7], jnp.array([1.0, 2.0]), (1000,))
    >>> joh.global_norm({"table": table, "bias": jnp.array(4.0)}).item()
    5.0
    """
    squares = jnp.zeros(())
    for leaf in jax.tree.leaves(unsealed(tree, is_row_sparse), is_leaf=is_row_sparse):
        if is_row_sparse(leaf):
            squares += leaf._each(functools.partial(_squares_of_rows, leaf._owners)).sum()
        else:
            squares += _sum_of_squares(jnp.asarray(leaf))
    return jnp.sqrt(squares)


def _sum_of_squares(x: Array) -> Array:
    x = x.astype(wide_dtype(jnp.result_type(x, float)))
    return jnp.sum((x * x.conj()).real)


def _squares_of_rows(owners: Axes, g: RowSparse) -> Array:
    height = g._layout.height
    ids, rows = merged(g._parts, height, g._distinct)
    squares = _sum_of_squares(zeros_at_no_id(ids, rows, height))
    if g._distinct or not owners:
        return squares

    # If devices share a large gradient, each can sum the squares of the rows that it owns. That has
    # no derivative, so `squares` gives one. XLA drops it unless a derivative is taken.
    terms = RowProgram.trace(lambda _, row: [_sum_of_squares(row)], [ids[0], rows[0]])
    if not _kernels.is_worth_delivering(terms, g._parts, height, owners):
        return squares
    total = _kernels.reduce_by_delivery(terms, lax.reduce_sum, [0], g._parts, height, owners)
    return with_value(squares, total.value)


def pmean(tree: Any, axis_name: Hashable | Sequence[Hashable]) -> Any:
    """`jax.lax.pmean`, in which a `RowSparse` stays one: the devices exchange their ids and rows.

    It works under `jax.pmap`, `jax.shard_map`, and a `jax.vmap` with an `axis_name`.

    >>> mean = lambda row: joh.pmean(joh.RowSparse(row, 1.0, (3,)), "i").todense()
    >>> jax.vmap(mean, axis_name="i")(jnp.array([0, 2]))[0].tolist()
    [0.5, 0.0, 0.5]
    """
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    def mean(leaf: Any) -> Any:
        if not is_row_sparse(leaf):
            return lax.pmean(leaf, axes)
        return leaf._each(lambda g: _psum(g, axes)) / lax.axis_size(axes)

    return jax.tree.map(mean, tree, is_leaf=is_row_sparse)


def _psum(g: RowSparse, axes: tuple[Hashable, ...]) -> RowSparse:
    """Repeated ids add, so a sum over devices is all their terms side by side."""
    parts = g._parts
    for axis in axes:
        parts = _gathered_over(parts, axis)
    return RowSparse._of(parts, g.shape, g.dtype, axes=g.index_axes)


def _gathered_over(parts: tuple[IndexedSlices, ...], axis: Hashable) -> tuple[IndexedSlices, ...]:
    """The terms of all the devices along `axis`, on each of them."""
    number = lax.axis_index(axis)
    blocks = vary_like(tuple(part.as_block(number) for part in parts), number)
    if axis in varying_axes(number):
        # This `shard_map` tracks what differs between devices, and the result does not.
        return lax.all_gather(blocks, axis, tiled=True, to="invarying")
    return lax.all_gather(blocks, axis, tiled=True)
