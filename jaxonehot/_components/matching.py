"""Whether two layouts name the same elements, and in which order.

Only the paths of the arrays count, not how they are grouped: `{"g": {"w": 1}}` matches the subset
`{"g.w": 1}`, and `{"b": [1, 2]}` matches its labels, `{"b[0]": 1, "b[1]": 2}`.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxonehot._components import paths
from jaxonehot._components.layout import Entry, Layout, abridged, described, label, steps


def stretches_in(source: Layout, layout: Layout) -> list[range]:
    """Where the elements of `layout` lie in `source`. Raises unless the names are the same."""
    arrays = _Arrays(source)
    stretches: list[range] = []
    missing = []
    for wanted in layout.leaves():
        found = arrays.holding(wanted)
        if found is None:
            missing.append(wanted.path)
        else:
            stretches += found
    if missing or not _is_whole(sorted(stretches, key=lambda stretch: stretch.start), source.size):
        raise ValueError(
            f"The names differ: {missing[:8]} missing, {_unused(source, stretches)} unexpected. "
            "To write only some components use `.at[names].set`."
        )
    return stretches


def is_alike(left: Layout, right: Layout) -> bool:
    """Whether each flat position has the same name in both."""
    if left.signature == right.signature:
        return True
    stretches = _stretches_if_any(left, right)
    return stretches is not None and _is_whole(stretches, left.size)


def is_reordered(left: Layout, right: Layout) -> bool:
    """Whether they have the same names in another order."""
    return not is_alike(left, right) and _stretches_if_any(left, right) is not None


def require_alike(left: Layout, right: Layout) -> None:
    """Raise, showing the first difference, unless the names, order and shapes are the same."""
    if is_alike(left, right):
        return
    sides = [[described(entry) for entry in layout.leaves()] for layout in (left, right)]
    pairs = enumerate(itertools.zip_longest(*sides, fillvalue="nothing"))
    at, (one, other) = next((p for p in pairs if p[1][0] != p[1][1]), (0, (left, right)))
    remedy = "To ignore names use `.data`"
    if is_reordered(left, right):
        remedy = "Reorder by name with `p.with_data(q)`"
    raise ValueError(
        f"The layouts differ at component {at}: {one} against {other}.\n"
        f"  {abridged(sides[0], at)}, size {left.size}\n"
        f"  {abridged(sides[1], at)}, size {right.size}\n{remedy}."
    )


class _Arrays:
    """The arrays of a layout, by path."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._by_path = {entry.path: entry for entry in layout.leaves()}
        self._by_steps = {steps(path): entry for path, entry in self._by_path.items()}

    def holding(self, wanted: Entry) -> list[range] | None:
        """The stretches with the elements of `wanted`, or None if one is missing."""
        shape = wanted.layout.shape
        array = self._get(wanted.path)
        if array is not None:
            if array.layout.shape != shape:
                raise ValueError(
                    f"Component {wanted.path!r} needs shape {shape}, got shape "
                    f"{array.layout.shape}."
                )
            return [range(array.start, array.stop)]
        if not shape:
            element = paths.find(self._layout, wanted.path)
            return element.stretches if element and element.layout is paths.SCALAR else None
        stretches = []
        for scalar in self._elements(wanted):
            if scalar is None or scalar.layout.shape:
                return None
            stretches.append(range(scalar.start, scalar.stop))
        return stretches

    def _get(self, path: str) -> Entry | None:
        return self._by_path.get(path) or self._by_steps.get(steps(path))

    def _elements(self, array: Entry) -> Iterator[Entry | None]:
        for position in range(array.layout.size):
            yield self._get(label(array.path, np.unravel_index(position, array.layout.shape)))


def _stretches_if_any(source: Layout, layout: Layout) -> list[range] | None:
    if source.size != layout.size:
        return None
    try:
        return stretches_in(source, layout)
    except ValueError:
        return None


def _is_whole(stretches: list[range], size: int) -> bool:
    """Whether the stretches follow one another from 0 to `size`."""
    reached = 0
    for stretch in filter(None, stretches):
        if stretch.start != reached:
            return False
        reached = stretch.stop
    return reached == size


def _unused(source: Layout, stretches: list[range]) -> list[str]:
    """The first few arrays of `source` that the stretches do not cover."""
    is_used = np.zeros(source.size, bool)
    for stretch in stretches:
        is_used[stretch.start : stretch.stop] = True
    unused = (e.path for e in source.leaves() if not is_used[e.start : e.stop].all())
    return list(itertools.islice(unused, 8))
