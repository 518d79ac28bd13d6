"""Taking some leaves out of a pytree, and putting others back in their places.

The base classes here let the lower levels of the package recognise `RowSparse` and the tables of
`jit` without importing them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

Combine = Callable[[Iterable[Any]], Any]
"""Rebuilds a tree around new values for the leaves that were taken out of it."""


class HasCompactForm:
    """A pytree whose leaves take work to compute, and which has a form whose leaves take none.

    Flattening a `RowSparse` merges its repeated rows, so that users' tree code is right. Our own
    code only passes it along, and so flattens its compact form, in which they are not merged.
    """

    def _compacted(self) -> Any:
        raise NotImplementedError


class CompactForm:
    """The form in which a `HasCompactForm` crosses our own transforms."""

    def _expanded(self) -> HasCompactForm:
        raise NotImplementedError


class StandIn:
    """An object that takes the place of an array that is costly to compute.

    A table that `jit` returns is one, since some of its rows may still have steps pending.
    """

    def _array(self, donate: bool = False) -> jax.Array:
        """That array. With `donate` it may take the memory of what it is computed from."""
        raise NotImplementedError


def compacted(tree: Any) -> Any:
    """`tree`, with each node that has a compact form in that form."""
    return jax.tree.map(_compacted, tree, is_leaf=_has_two_forms)


def expanded(tree: Any) -> Any:
    """The inverse of `compacted`."""
    return jax.tree.map(_expanded, tree, is_leaf=_has_two_forms)


def compactly(transform: Callable[..., Any], fun: Callable[..., Any]) -> Callable[..., Any]:
    """`transform(fun)`, whose arguments and results cross the transform in their compact forms."""
    transformed = transform(lambda *args: compacted(fun(*expanded(args))))
    return lambda *args: expanded(transformed(*compacted(args)))


def _has_two_forms(node: Any) -> bool:
    return isinstance(node, HasCompactForm | CompactForm)


def _compacted(node: Any) -> Any:
    return node._compacted() if isinstance(node, HasCompactForm) else node


def _expanded(node: Any) -> Any:
    return node._expanded() if isinstance(node, CompactForm) else node


def is_array(leaf: Any) -> bool:
    """Whether `leaf` is a JAX or NumPy array, or a NumPy scalar."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_tracer(leaf: Any) -> bool:
    """Whether `leaf` is an array whose value is not known yet."""
    return isinstance(leaf, jax.core.Tracer)


def partition(
    tree: Any,
    take: Callable[[Any], bool] | Sequence[bool],
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[list[Any], Combine]:
    """The leaves that `take` chooses, and a function that puts others in their places.

    `take` is a test of one leaf of `compacted(tree)`, or a flag for each leaf of `tree`. The
    function keeps no reference to the leaves that were taken, so it can outlive their trace.

    >>> numbers, combine = partition({"a": 1, "b": "text"}, lambda x: isinstance(x, int))
    >>> combine([number + 1 for number in numbers])
    {'a': 2, 'b': 'text'}
    """
    if callable(take):
        leaves, unflatten = _flatten_compactly(tree, is_leaf)
        flags = [take(leaf) for leaf in leaves]
    else:
        leaves, structure = jax.tree.flatten(tree, is_leaf)
        unflatten = functools.partial(jax.tree.unflatten, structure)
        flags = list(take)
    places = [place for place, flag in enumerate(flags) if flag]
    taken = [leaves[place] for place in places]
    for place in places:
        leaves[place] = None

    def combine(values: Iterable[Any]) -> Any:
        filled = list(leaves)
        for place, value in zip(places, values, strict=True):
            filled[place] = value
        return unflatten(filled)

    return taken, combine


def _flatten_compactly(
    tree: Any, is_leaf: Callable[[Any], bool] | None
) -> tuple[list[Any], Combine]:
    """The leaves of `compacted(tree)`, and a function that makes a tree like `tree` of others."""

    def is_whole(node: Any) -> bool:
        return is_leaf is not None and is_leaf(node)

    nodes, outer = jax.tree.flatten(tree, lambda x: isinstance(x, HasCompactForm) or is_whole(x))
    leaves, inner = jax.tree.flatten([x if is_whole(x) else _compacted(x) for x in nodes], is_leaf)

    def unflatten(filled: Iterable[Any]) -> Any:
        return jax.tree.unflatten(outer, map(_expanded, jax.tree.unflatten(inner, filled)))

    return leaves, unflatten
