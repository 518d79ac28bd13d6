"""One `concatenate` for every type."""

from collections.abc import Iterable
from typing import Any, TypeVar, overload

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxonehot._components import ComponentArray, concatenate_components, require_one_order
from jaxonehot._encoding import MultiHot, OneHot, concatenate_encodings

Kept = TypeVar("Kept", MultiHot, ComponentArray)


@overload
def concatenate(parts: Iterable[Kept], axis: int = 0) -> Kept: ...
@overload
def concatenate(parts: Iterable[OneHot | MultiHot], axis: int = 0) -> OneHot | MultiHot: ...
@overload
def concatenate(parts: Iterable[ArrayLike], axis: int = 0) -> Array: ...
@overload
def concatenate(parts: Iterable[OneHot | MultiHot | ArrayLike], axis: int) -> Any: ...
def concatenate(parts: Iterable[Any], axis: int = 0) -> Any:
    """`jnp.concatenate` that keeps ids as ids, and names as names.

    `OneHot`s joined along a batch axis give a `OneHot`. With a `MultiHot` among them, or along the
    class axis, they give a `MultiHot`; there each part's classes follow those of the one before,
    and a dense array joins as one class for each of its columns, and stays differentiable. Along a
    batch axis the class counts must agree.

    `ComponentArray`s joined along their last axis get all the names, and a repeated one raises.
    Subsets that make up a whole vector again, in its order, get its layout.

    >>> joh.concatenate([joh.OneHot([2], 3), joh.OneHot([0, 1], 3)]).indices.tolist()
    [2, 0, 1]
    >>> joh.concatenate([joh.ComponentArray(a=1.0), joh.ComponentArray(b=[2.0, 3.0])]).labels()
    ['a', 'b[0]', 'b[1]']
    """
    parts = list(parts)
    if any(isinstance(part, ComponentArray) for part in parts):
        return concatenate_components(parts, axis)
    if any(isinstance(part, OneHot | MultiHot) for part in parts):
        return concatenate_encodings(parts, axis)
    require_one_order(parts, axis)
    return jnp.concatenate(parts, axis)
