"""Maps over gradients, in which a `RowSparse` is one leaf."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxonehot._core.trees import is_array, partition
from jaxonehot._rowsparse import is_row_sparse


def _is_value(leaf: Any) -> bool:
    return is_row_sparse(leaf) or is_array(leaf)


def select_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays of `tree`, and a function that puts others in their places."""
    return partition(tree, _is_value, is_row_sparse)


def arrays_with_paths(tree: Any) -> list[tuple[Any, Any]]:
    return [(p, x) for p, x in jax.tree.leaves_with_path(tree, is_row_sparse) if _is_value(x)]


def map_to_many(fun: Callable[..., Any], count: int, tree: Any, *others: Any) -> tuple[Any, ...]:
    """`jax.tree.map` of a function with `count` results, as `count` trees."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(tree, is_row_sparse)
    results = list(map(fun, leaves, *map(treedef.flatten_up_to, others)))
    return tuple(treedef.unflatten(result[i] for result in results) for i in range(count))


def map_with_nones(fun: Callable[[Any, Any], Any], tree: Any, other: Any) -> Any:
    """`jax.tree.map`, in which a None of `tree` is a leaf too."""
    return jax.tree.map(fun, tree, other, is_leaf=lambda x: x is None or is_row_sparse(x))
