"""Splitting an optimizer's state between devices as its parameters are."""

import jax
from jax import Array
from jax.experimental.shard_alike import shard_alike
from jax.tree_util import KeyPath

from jaxonehot._core.sharding import explicit_mesh, free_devices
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
        if not is_array(leaf) or leaf.ndim == 0:
            return leaf
        path = parameter_of(state_path, leaf, on_a_mesh)
        if path is None:
            return leaf
        return _split_like(leaf, on_a_mesh[path])

    return jax.tree.map_with_path(place, state)


def _split_like(leaf: Array, param: Array) -> Array:
    # Only the shape and layout of this are used, so it is never computed.
    model = param.any(axis=tuple(range(leaf.ndim, param.ndim)))
    if explicit_mesh(param) is not None:
        leaf = jax.sharding.reshard(leaf, jax.typeof(model).sharding)
    return shard_alike(leaf, model)[0]
