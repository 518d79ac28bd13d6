"""A pytree as its arrays, where a sparse array or a named vector counts as one."""

from typing import Any

import jax
from jax.tree_util import keystr

from jaxonehot._components.base import Named
from jaxonehot._core.trees import is_array
from jaxonehot._encoding.base import Encoding
from jaxonehot._rowsparse import RowSparse


def is_structured(leaf: Any) -> bool:
    """The `is_leaf` that keeps our array types whole."""
    return isinstance(leaf, Encoding | RowSparse | Named)


def has_axes(leaf: Any) -> bool:
    """Whether `leaf` is an array of any kind, and no scalar."""
    return is_structured(leaf) or (is_array(leaf) and leaf.ndim > 0)


def free_axes(leaf: Any) -> int:
    """How many leading axes can be cut and joined: all but those of classes and names."""
    if isinstance(leaf, Named):
        return leaf._checked().ndim - len(leaf._layouts)
    return getattr(leaf, "ndim", 0) - isinstance(leaf, Encoding)


def named_leaves(tree: Any, name: str) -> list[tuple[str, Any]]:
    """Each leaf of `tree`, after the expression that reads it from the variable `name`."""
    return [(name + keystr(path), x) for path, x in jax.tree.leaves_with_path(tree, is_structured)]


def checked_axis(leaf: Any, axis: int, name: str) -> int:
    """`axis` of `leaf`, counted from the front."""
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(f"{name} has shape {leaf.shape}, and so no axis {axis}.")
    if axis % leaf.ndim >= free_axes(leaf):
        held, plain = ("names", ".data") if isinstance(leaf, Named) else ("classes", ".todense()")
        raise ValueError(
            f"Axis {axis} of {name}, a {type(leaf).__name__} of shape {leaf.shape}, holds its "
            f"{held} and is no batch axis. Choose a batch axis, pass {name}{plain}, or copy it "
            "whole with jax.device_put."
        )
    return axis % leaf.ndim


def common_length(tree: Any, axis: int, name: str) -> int | None:
    """The length that all leaves of `tree` have along `axis`; None if all are scalars."""
    leaves = named_leaves(tree, name)
    for path, x in leaves:
        _refuse_foreign_array(x, path)
    lengths = [(path, x.shape[checked_axis(x, axis, path)]) for path, x in leaves if has_axes(x)]
    for path, length in lengths:
        if length != lengths[0][1]:
            raise ValueError(
                f"{lengths[0][0]} has length {lengths[0][1]} along axis {axis}, but {path} has "
                f"length {length}. Give every array one entry for each example, and keep what "
                f"the examples share out of {name}."
            )
    return lengths[0][1] if lengths else None


def _refuse_foreign_array(leaf: Any, name: str) -> None:
    """A tensor or a data frame would pass for a constant, and go whole to every device."""
    shape = getattr(leaf, "shape", None)
    if isinstance(shape, tuple) and shape and not has_axes(leaf):
        raise TypeError(
            f"{name} is a {type(leaf).__name__} of shape {tuple(shape)}, which cannot be split. "
            "Convert it with np.asarray, or a SciPy sparse matrix with MultiHot.from_scipy."
        )
