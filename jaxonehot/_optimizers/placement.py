"""Splitting an optimizer's state between devices as its parameters are."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.sharding import free_devices
from jaxonehot._core.trees import is_array, is_tracer
from jaxonehot._optimizers.trees import Tree, parameter_of


def split_like(state: Tree, params: Tree) -> Tree:
    """`state`, with each array for a parameter, or for its rows, in that parameter's layout.

    Under `jit`, `zeros_like` forgets where its argument is, and every device would get all of a
    sharded table's state. Outside `jit` there is nothing to do.
    """
    on_a_mesh = {
        path: param
        for path, param in jax.tree.leaves_with_path(params)
        if is_tracer(param) and free_devices(param) > 1 and param.size > 0
    }
    if not on_a_mesh:
        return state

    def place(state_path: KeyPath, leaf: Array) -> Array:
        if not (is_array(leaf) and leaf.ndim > 0 and jnp.issubdtype(leaf.dtype, jnp.number)):
            return leaf
        path = parameter_of(state_path, leaf, on_a_mesh)
        if path is None:
            return leaf
        return _split_like(leaf, on_a_mesh[path])

    return jax.tree.map_with_path(place, state)


def _split_like(leaf: Array, param: Array) -> Array:
    """`leaf`, plus zeros that are computed from `param`, so that XLA lays the two out alike.

    `shard_alike` would say this directly, but JAX 0.11.2 and later lack it.
    """
    # Without the barrier, XLA's GPU compiler drops the zeros before it chooses the layouts.
    never = lax.optimization_barrier(jnp.array(False))
    within_a_row = tuple(range(leaf.ndim, param.ndim))
    zeros = (param.astype(bool) & never).any(axis=within_a_row)
    return leaf + zeros.astype(leaf.dtype)


def one_for_each_row(
    table: Array, num_index_axes: int, value: float, dtype: DTypeLike | None = None
) -> Array:
    """An array of `value`, by default real, that is split over devices as the table's rows are."""
    if dtype is None:
        dtype = jnp.finfo(wide_dtype(jnp.result_type(table, float))).dtype
    shape = table.shape[:num_index_axes]
    if not is_tracer(table):
        sharding = table.sharding
        if isinstance(sharding, jax.NamedSharding):
            of_rows = sharding.update(spec=jax.P(*tuple(sharding.spec)[:num_index_axes]))
            return jnp.full(shape, value, dtype, device=of_rows)
        if len(sharding.device_set) == 1:
            return jnp.full(shape, value, dtype, device=sharding if table.committed else None)

    if table.ndim > num_index_axes:
        # An empty sum reads nothing, and passes the placement of the rows on.
        table = table[..., :0].sum(axis=tuple(range(num_index_axes, table.ndim)))
    return jnp.full_like(table, value, dtype)
