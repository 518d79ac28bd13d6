"""`grow`."""

import numbers
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from jaxonehot._components import ComponentArray, ComponentMatrix
from jaxonehot._core.arrays import check_fits, copied_into
from jaxonehot._core.models import split
from jaxonehot._core.trees import StandIn, is_array
from jaxonehot._growth.states import Leaves, Path, prepare_states
from jaxonehot._losses import Sampler
from jaxonehot._rowsparse import RowSparse

Tree = TypeVar("Tree")

_NOT_BY_POSITION = (ComponentArray, ComponentMatrix, RowSparse, Sampler)
"""What a place in the arrays of these means depends on their sizes."""


def grow(old: Any, into: Tree) -> Tree:
    """`into`, a fresh tree of the same structure, with everything from `old` copied in.

    A leaf is copied whole where the shapes agree, and into the leading part where an axis grew.
    The rest stays as `into` has it. Use it on the parameters and on the optimizer's state. A lazy
    run then goes on as if its tables had been this large from the start, also in the middle of a
    round of `accumulate`. So does a dense run, but that earlier steps do not decay the new rows.

    The result has the dtypes and the sharding of `into`, and the settings of its modules. Neither
    argument is changed.

    Args:
        old: Parameters, optimizer state, a Flax or Equinox model, or any pytree of them.
        into: The same at the new sizes, as an initializer and `tx.init` make it.

    Raises:
        ValueError: If a leaf of `into` is smaller, or only one of the trees has it.

    >>> joh.grow({"table": jnp.ones(2)}, {"table": jnp.zeros(3)})["table"].tolist()
    [1.0, 1.0, 0.0]
    """
    fresh = split(into)
    plain_old, plain_into = _current(split(old).state), _current(fresh.state)
    _check_positions_mean_the_same(plain_old, plain_into)
    leaves = _paired(plain_old, plain_into)
    prepare_states(leaves)
    for path, leaf in leaves.into.items():
        if _is_numeric(leaf):
            check_fits(leaves.old[path], leaf, leaves.names[path])

    settings = set(map(_names, fresh.settings))
    grown = [
        copied_into(leaves.old[path], leaf) if _is_numeric(leaf) and path not in settings else leaf
        for path, leaf in leaves.into.items()
    ]
    return fresh.merge(jax.tree.unflatten(jax.tree.structure(plain_into), grown))


def _current(tree: Any) -> Any:
    """`tree`, with each deferred table as the array that it stands for."""
    is_stand_in = lambda node: isinstance(node, StandIn)
    return jax.tree.map(lambda x: x._array() if is_stand_in(x) else x, tree, is_leaf=is_stand_in)


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, numbers.Number)


def _hides_arrays(leaf: Any) -> bool:
    """Whether `leaf` is no array, and yet stands for one or has some among its attributes."""
    if _is_numeric(leaf) or isinstance(leaf, type | np.dtype):
        return False
    attributes = jax.tree.leaves(list(getattr(leaf, "__dict__", {}).values()))
    return hasattr(leaf, "shape") or any(map(is_array, attributes))


def _names(path: KeyPath) -> Path:
    """As in a checkpoint, a field is a key of that name, and an NNX variable may be its value."""
    names = tuple(keystr((key,), simple=True) for key in path)
    return names[:-1] if names[-1:] == ("value",) else names


def _paired(old: Any, into: Any) -> Leaves:
    """Structures cannot be compared, since a layer keeps its number of rows in its own."""
    of_old, of_into = jax.tree.leaves_with_path(old), jax.tree.leaves_with_path(into)
    names = {_names(path): keystr(path) or "the array" for path, _ in [*of_old, *of_into]}
    by_names = lambda pairs: {_names(path): leaf for path, leaf in pairs}
    leaves = Leaves(by_names(of_old), by_names(of_into), names)

    for path, name in names.items():
        has_old, has_new = (_is_numeric(tree.get(path)) for tree in leaves[:2])
        if isinstance(leaves.into.get(path), jax.ShapeDtypeStruct):
            raise TypeError(f"grow needs values for the new rows, but {name} is only a shape.")
        if _hides_arrays(leaves.old.get(path)) and leaves.old[path] is not leaves.into.get(path):
            raise TypeError(
                f"grow cannot reach the arrays in {name}, a {type(leaves.old[path]).__name__}. "
                "Register a class of your own as a pytree, and read a jax.Ref with [...]. For NNX, "
                "pass nnx.with_vars(model, ref=False, hijax=False)."
            )
        if has_old != has_new:
            has, lacks = ("old", "fresh") if has_old else ("fresh", "old")
            raise ValueError(
                f"grow needs trees with the same leaves, but the {has} one has {name} and the "
                f"{lacks} one lacks it. Make both with the same model and the same optimizer."
            )
    return leaves


def _check_positions_mean_the_same(old: Any, into: Any) -> None:
    is_node = lambda node: isinstance(node, _NOT_BY_POSITION)
    layout = lambda node: (jax.tree.structure(node), list(map(np.shape, jax.tree.leaves(node))))
    fresh = {_names(path): node for path, node in jax.tree.leaves_with_path(into, is_node)}
    for path, node in jax.tree.leaves_with_path(old, is_node):
        other = fresh.get(_names(path))
        if is_node(node) and is_node(other) and layout(node) != layout(other):
            raise ValueError(
                f"grow cannot change the layout of {keystr(path) or 'the tree'}, which is a "
                f"{type(node).__name__}. Build that anew, from arrays that have been grown."
            )
