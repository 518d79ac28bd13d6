"""Trees of gradients, in which a `RowSparse` is one leaf, and the state that mirrors them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array
from jax.tree_util import KeyPath, keystr

from jaxonehot._core.trees import Combine, is_array, partition
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._rowsparse import RowSparse, is_row_sparse

Tree = Any
"""A pytree: of gradients, of parameters or of an optimizer's state."""

UpdateFunction = Callable[..., tuple[Tree, Tree]]
"""Optax's `update`: from gradients, state, parameters and keywords, the updates and new state."""


def _is_numeric(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, RowSparse | jax.ShapeDtypeStruct)


def is_none_or_row_sparse(leaf: object) -> bool:
    return leaf is None or is_row_sparse(leaf)


def partition_arrays(tree: Tree) -> tuple[list[Array | RowSparse], Combine]:
    """The arrays of `tree`, and a function that puts others in their places."""
    return partition(tree, _is_numeric, is_row_sparse)


def arrays_by_path(tree: Tree) -> dict[KeyPath, Array | RowSparse]:
    leaves = jax.tree.leaves_with_path(tree, is_row_sparse)
    return {path: leaf for path, leaf in leaves if _is_numeric(leaf)}


def sparse_by_path(tree: Tree) -> dict[KeyPath, RowSparse]:
    leaves = jax.tree.leaves_with_path(tree, is_row_sparse)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, RowSparse)}


def replaced(tree: Tree, new: Mapping[KeyPath, Any]) -> Tree:
    """`tree`, with other leaves at some paths."""
    choose = lambda path, leaf: new.get(path, leaf)
    return jax.tree.map_with_path(choose, tree, is_leaf=is_row_sparse)


def leaf_name(path: KeyPath) -> str:
    """What to call a parameter in a message."""
    return keystr(path) or "the table"


def parameter_of(
    path: KeyPath, state_leaf: Array | RowSparse, parameters: Mapping[KeyPath, Any]
) -> KeyPath | None:
    """The path of the parameter that a leaf of the state is kept for, or None.

    Optax keeps trees like the parameters inside its state, so that leaf's path ends with the
    parameter's. It has the parameter's shape, or else holds less for each row.
    """
    shape = state_leaf.shape
    for start in range(len(path) + 1):
        ending = path[start:]
        if ending not in parameters:
            continue
        full_shape = parameters[ending].shape
        if shape == full_shape or (shape and shape == full_shape[: len(shape)]):
            return ending
    return None


def map_to_many(fun: Callable[..., Any], count: int, grads: Tree, *others: Tree) -> list[Tree]:
    """`jax.tree.map` of a function with `count` results, as `count` trees.

    The function is also called where `grads` has None, with whatever `others` have there.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(grads, is_none_or_row_sparse)
    results = list(map(fun, leaves, *map(structure.flatten_up_to, others)))
    return [structure.unflatten(result[i] for result in results) for i in range(count)]


def result_types(fun: Callable[..., Tree], *args: Any, **kwargs: Any) -> Tree:
    """`jax.eval_shape`, for arguments and results that may hold things other than arrays."""
    program, combine = trace(lambda: fun(*args, **kwargs))
    return combine([jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in program.outvars])
