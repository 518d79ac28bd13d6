"""Lining up other names with ours: those of another layout, or the labels of a pandas Series.

Between layouts, only the paths of the arrays count, and not how they are grouped. So
`{"g": {"w": 1}}` matches `{"g.w": 1}`, and `{"b": [1, 2]}` matches `{"b[0]": 1, "b[1]": 2}`.

With `p.labels() == ["rate", "bias"]`, a Series is read according to its index:

    ["bias", "rate"]        by name
    ["g.bias", "g.rate"]    by name, since `p` may be the group `g` of a larger vector
    [0, 1] or ["x", "y"]    by position, since no label is ours
    ["bias", "x"]           not at all, since by position `bias` would become `rate`
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxonehot._components.layout import (
    SCALAR,
    Entry,
    Layout,
    abridged,
    described,
    element_label,
    find_component,
    path_steps,
)
from jaxonehot._core.models import instance_test

Labels = Sequence[Any]
Order = np.ndarray | None
"""For each of our positions, the index of its label. None stands for "as they come"."""
_READERS: list[tuple[str, str, Callable[[Any], Sequence[Labels]]]] = [
    ("pandas", "Series", lambda x: x.axes),
    ("pandas", "DataFrame", lambda x: x.axes),
    ("polars", "DataFrame", lambda x: [(), x.columns]),
    ("polars", "Series", lambda x: [(), x.struct.fields] if hasattr(x.dtype, "fields") else ()),
    ("pyarrow", "Table", lambda x: [(), x.column_names]),
    ("pyarrow", "RecordBatch", lambda x: [(), x.column_names]),
    ("xarray", "DataArray", lambda x: [x.indexes.get(name, ()) for name in x.dims]),
]


def slices_in(source: Layout, layout: Layout) -> list[range]:
    """Where the elements of `layout` lie in `source`. Raises unless the names are the same."""
    arrays = _ArraysByPath(source)
    slices: list[range] = []
    missing = []
    for wanted in layout.leaves():
        found = arrays.holding(wanted)
        if found is None:
            missing.append(wanted.path)
        else:
            slices += found
    if missing or not _is_whole(sorted(slices, key=lambda part: part.start), source.size):
        raise ValueError(
            f"The names differ: {missing[:8]} missing, {_unused(source, slices)} unexpected. "
            "To write only some components use `.at[names].set`."
        )
    return slices


def is_alike(left: Layout, right: Layout) -> bool:
    """Whether each flat position has the same name in both."""
    if left.signature == right.signature:
        return True
    slices = _slices_if_any(left, right)
    return slices is not None and _is_whole(slices, left.size)


def is_reordered(left: Layout, right: Layout) -> bool:
    """Whether they have the same names in another order."""
    return not is_alike(left, right) and _slices_if_any(left, right) is not None


def require_alike(left: Layout, right: Layout) -> None:
    """Raise, showing the first difference, unless the names, order and shapes are the same."""
    if is_alike(left, right):
        return
    sides = [[described(entry) for entry in layout.leaves()] for layout in (left, right)]
    pairs = enumerate(itertools.zip_longest(*sides, fillvalue="nothing"))
    differences = ((at, one, other) for at, (one, other) in pairs if one != other)
    at, one, other = next(differences, (0, left, right))
    remedy = "To ignore names use `.data`"
    if is_reordered(left, right):
        remedy = "Reorder by name with `p.with_data(q)`"
    raise ValueError(
        f"The layouts differ at component {at}: {one} against {other}.\n"
        f"  {abridged(sides[0], at)}, size {left.size}\n"
        f"  {abridged(sides[1], at)}, size {right.size}\n{remedy}."
    )


class _ArraysByPath:
    """The arrays of a layout, by path."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._by_path = {entry.path: entry for entry in layout.leaves()}
        self._by_steps = {path_steps(path): entry for path, entry in self._by_path.items()}

    def holding(self, wanted: Entry) -> list[range] | None:
        """The slices with the elements of `wanted`, or None if one is missing."""
        shape = wanted.layout.shape
        array = self._get(wanted.path)
        if array is not None:
            if array.layout.shape != shape:
                raise ValueError(
                    f"Component {wanted.path!r} needs shape {shape}, got shape "
                    f"{array.layout.shape}."
                )
            return [range(array.start, array.stop)]
        if not shape:  # A scalar such as `b[0]` may be an element of an array here.
            element = find_component(self._layout, wanted.path)
            return element.slices if element and element.layout is SCALAR else None
        slices = []  # The other way round, an array may be here as one scalar for each element.
        for scalar in self._elements(wanted):
            if scalar is None or scalar.layout.shape:
                return None
            slices.append(range(scalar.start, scalar.stop))
        return slices

    def _get(self, path: str) -> Entry | None:
        return self._by_path.get(path) or self._by_steps.get(path_steps(path))

    def _elements(self, array: Entry) -> Iterator[Entry | None]:
        for position in range(array.layout.size):
            yield self._get(
                element_label(array.path, np.unravel_index(position, array.layout.shape))
            )


def _slices_if_any(source: Layout, layout: Layout) -> list[range] | None:
    if source.size != layout.size:
        return None
    try:
        return slices_in(source, layout)
    except ValueError:
        return None


def _is_whole(slices: list[range], size: int) -> bool:
    """Whether the slices follow one another from 0 to `size`."""
    reached = 0
    for part in filter(None, slices):
        if part.start != reached:
            return False
        reached = part.stop
    return reached == size


def _unused(source: Layout, slices: list[range]) -> list[str]:
    """The first few arrays of `source` that the slices do not cover."""
    is_used = np.zeros(source.size, bool)
    for part in slices:
        is_used[part.start : part.stop] = True
    unused = (e.path for e in source.leaves() if not is_used[e.start : e.stop].all())
    return list(itertools.islice(unused, 8))


def foreign_labels(value: Any) -> Sequence[Labels]:
    """The labels along each axis of another library's array. A plain array has none."""
    for module, name, read in _READERS:
        if instance_test(module, name)(value):
            return read(value)
    return ()


def label_orders(layouts: Sequence[Layout], axes: Sequence[Labels]) -> list[Order]:
    """How to read each of the last axes, whose labels are `axes`, to line up with `layouts`."""
    # A value with fewer axes than there are layouts has no labels on the missing ones.
    last_axes = [*[()] * len(layouts), *axes][-len(layouts) :]
    found = [label_order(layout, labels) for layout, labels in zip(layouts, last_axes, strict=True)]
    if len(layouts) == 1 and len(axes) > 1 and not has_our_label(layouts[0], axes[-1]):
        rows = axes[-2]
        if len(rows) > 1 and has_text(rows) and set(rows) == set(layouts[0].labels()):
            raise ValueError(
                "This table has the vector's labels on its rows, but names lie along the last "
                "axis. Pass its transpose, or `np.asarray(table)` to go by position."
            )
    return found


def label_order(layout: Layout, labels: Labels) -> Order:
    """How to read one axis with these labels, to line up with the whole of `layout`."""
    if not has_text(labels):
        return None
    return label_order_of_part(layout, labels, layout.labels())


def label_order_of_part(layout: Layout, labels: Labels, *accepted: list[str]) -> Order:
    """As `label_order`, for a part of `layout` that may carry any one of the `accepted` lists."""
    given = list(labels)
    if given in accepted:
        return None
    for wanted, texts in itertools.product(accepted, _as_text(given)):
        for ours, theirs in _readings(wanted, texts):
            if (found := _permutation(ours, theirs)) is not None:
                return found
    for wanted in accepted:
        _require_in_place(layout, given, wanted)
    # No label names another part of the layout, so they may be those of a group within this one.
    for wanted, texts in itertools.product(accepted, _as_text(given)):
        for ours in _within_groups(list(map(_bracketed, wanted))):
            if (found := _permutation(ours, list(map(_bracketed, texts)))) is not None:
                return found
    return None


def is_in_order(by_axis: Sequence[Order]) -> bool:
    """Whether every axis is read as it comes."""
    return all(indices is None or (np.diff(indices) == 1).all() for indices in by_axis)


def take_in_order(array: Any, by_axis: Sequence[Order]) -> Any:
    """`array`, with its last axes each read in an order."""
    for axis, indices in enumerate(by_axis, start=-len(by_axis)):
        if indices is not None:
            array = array[(..., indices) + (slice(None),) * (-axis - 1)]
    return array


def has_text(labels: Labels) -> bool:
    """Whether any label is a string, as all of ours are, or a tuple that holds one."""
    return any(
        has_text(name) if isinstance(name, tuple) else isinstance(name, str) for name in labels
    )


def has_our_label(layout: Layout, labels: Labels) -> bool:
    """Whether any label stands for an element of `layout`."""
    return any(_is_ours(layout, name) for name in labels)


def _is_ours(layout: Layout, name: Any) -> bool:
    # A bare number is a path to an item, but no label: that would be `[0]`.
    if not isinstance(name, str) or (name.isdigit() and name not in layout.names):
        return False
    found = find_component(layout, name)
    return found is not None and not found.layout.is_group and not found.layout.shape


def _as_text(given: list[Any]) -> Iterator[list[str]]:
    """The labels, if they are text. Tuples are tried as paths, and then level by level."""
    if all(isinstance(name, str) for name in given):
        yield given
    elif all(isinstance(name, tuple) for name in given):
        # pandas pads a short tuple with empty strings.
        yield [".".join(filter(None, map(str, name))) for name in given]
        for level in zip(*given, strict=False):
            if all(isinstance(name, str) for name in level):
                yield list(level)


def _readings(wanted: list[str], given: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Both lists as they are, then with items in brackets, then `given` without a group's path."""
    yield wanted, given
    wanted = list(map(_bracketed, wanted))
    given = list(map(_bracketed, given))
    yield wanted, given
    for names in _within_groups(given):
        yield wanted, names


def _within_groups(labels: list[str]) -> Iterator[list[str]]:
    """The labels as each group that holds them all would give them, from the outermost in."""
    for cut in re.finditer(r"[.\[]", labels[0] if labels else ""):
        if not all(name.startswith(labels[0][: cut.end()]) for name in labels):
            return
        yield [name[cut.start() :].removeprefix(".") for name in labels]


def _permutation(ours: list[str], theirs: list[str]) -> Order:
    """Where each of `ours` lies in `theirs`. None unless they are the same labels, each once."""
    places = {name: place for place, name in enumerate(theirs)}
    if len(places) == len(theirs) == len(ours) and places.keys() == set(ours):
        return np.array([places[name] for name in ours], int)
    return None


def _bracketed(path: str) -> str:
    """`layers.0.w` as `layers[0].w`."""
    return re.sub(r"\.([0-9]+)(?=[.\[]|$)", r"[\1]", path)


def _require_in_place(layout: Layout, given: list[Any], wanted: list[str]) -> None:
    """Raise if reading by position would give one of our labels another name."""
    known = set(wanted)
    for place, name in enumerate(given):
        is_in_place = len(given) == len(wanted) and name == wanted[place]
        if not is_in_place and (name in known or _is_ours(layout, name)):
            present = set(given)
            missing = [name for name in wanted if name not in present]
            unexpected = [name for name in given if name not in known]
            raise ValueError(
                f"The labels include {name!r}, but are not the {len(wanted)} that are needed, each "
                f"once: {missing[:8]} missing, {unexpected[:8]} unexpected. Mend the labels, or "
                "pass `np.asarray(values)` to go by position."
            )
