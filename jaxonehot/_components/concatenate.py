"""Joining named vectors."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxonehot._components.array import ComponentArray
from jaxonehot._components.layout import Layout, steps
from jaxonehot._components.matching import is_alike, is_reordered, require_alike
from jaxonehot._components.matrix import ComponentMatrix
from jaxonehot._components.packing import promote
from jaxonehot._components.stretches import unsharded


def concatenate_components(parts: Iterable[ComponentArray], axis: int = 0) -> ComponentArray:
    """Join the names along the last axis, or join batches with equal names along another.

    >>> parts = [joh.ComponentArray(a=1.0), joh.ComponentArray(b=[2.0, 3.0])]
    >>> concatenate_components(parts).labels()
    ['a', 'b[0]', 'b[1]']
    """
    parts = list(parts)
    if not parts:
        raise ValueError("There is nothing to concatenate. Give at least one ComponentArray.")
    for i, part in enumerate(parts):
        if not isinstance(part, ComponentArray):
            raise TypeError(
                f"Part {i} is a {type(part).__name__}, not a ComponentArray. "
                "Give it a name first: `ComponentArray(name=part)`."
            )
    arrays = [part._checked() for part in parts]
    ndim = arrays[0].ndim
    if not -ndim <= axis < ndim:
        raise ValueError(f"There is no axis {axis} in a ComponentArray of shape {arrays[0].shape}.")
    axis %= ndim
    layouts = [part._layout for part in parts]
    if axis == ndim - 1:
        layout, arrays = _joined(layouts), [unsharded(array) for array in arrays]
    else:
        layout = layouts[0]
        for other in layouts[1:]:
            require_alike(layout, other)
    if len({array.shape[:axis] + array.shape[axis + 1 :] for array in arrays}) > 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ValueError(f"The parts may differ only along axis {axis}, got shapes {shapes}.")
    labels = (", ".join(map(str, other.names[:4])) for other in layouts)
    values = promote(list(zip(labels, arrays, strict=True)))
    return ComponentArray._wrap(jnp.concatenate(values, axis), (layout,))


def require_one_order(parts: Sequence[Any], axis: int | None) -> None:
    """Raise if matrices that are joined along one axis have their names shuffled along another."""
    matrices = [part for part in parts if isinstance(part, ComponentMatrix)]
    for first, second in itertools.pairwise(matrices):
        for named_axis, mine, theirs in zip((-2, -1), first._layouts, second._layouts, strict=True):
            is_joined = axis in (None, named_axis, named_axis + first.ndim)
            if not is_joined and is_reordered(mine, theirs):
                require_alike(mine, theirs)


def _joined(layouts: list[Layout]) -> Layout:
    if not all(layout.is_group for layout in layouts):
        raise ValueError("A part is one bare array. Give it a name: `ComponentArray(name=part)`.")
    members = (zip(layout.names, layout.children, strict=True) for layout in layouts)
    sources = tuple(dict.fromkeys(source for layout in layouts for source in layout.sources))
    joined = Layout(members=itertools.chain.from_iterable(members), sources=sources)
    if not sources:
        return joined
    _refuse_repeats(joined)
    # Nested subsets that make up the vector they came from get its groups and containers back.
    return next((source for source in sources if is_alike(source, joined)), joined)


def _refuse_repeats(layout: Layout) -> None:
    """Raise for a component that comes once by its path, and once within its group or array."""
    arrays = [entry for entry in layout.leaves() if entry.layout.size]
    counts = Counter(steps(entry.path) for entry in arrays)
    shaped = {steps(entry.path) for entry in arrays if entry.layout.shape}
    for entry in arrays:
        key = steps(entry.path)
        if counts[key] > 1 or (key[:-1] in shaped and entry.path.endswith("]")):
            raise ValueError(f"The name {entry.path!r} is repeated. Give it in one part only.")
