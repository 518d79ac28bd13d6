"""Taking some leaves out of a pytree, and putting others back in their places."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

Combine = Callable[[Iterable[Any]], Any]
"""Rebuilds a tree around new values for the leaves that were taken out of it."""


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

    `take` is a test of one leaf, or a flag for each leaf. The function keeps no reference to the
    leaves that were taken, so it can outlive the trace that they belong to.

    >>> numbers, combine = partition({"a": 1, "b": "text"}, lambda x: isinstance(x, int))
    >>> combine([number + 1 for number in numbers])
    {'a': 2, 'b': 'text'}
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    flags = [take(leaf) for leaf in leaves] if callable(take) else take
    places = [place for place, flag in enumerate(flags) if flag]
    taken = [leaves[place] for place in places]
    for place in places:
        leaves[place] = None

    def combine(values: Iterable[Any]) -> Any:
        filled = list(leaves)
        for place, value in zip(places, values, strict=True):
            filled[place] = value
        return jax.tree.unflatten(structure, filled)

    return taken, combine
