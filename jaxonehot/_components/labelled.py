"""Arrays of other libraries that carry labels, such as a pandas Series.

With `p.labels() == ["rate", "bias"]`, a Series is read according to its index:

    ["bias", "rate"]        by name
    ["g.bias", "g.rate"]    by name, since `p` may be the group `g` of a larger vector
    [0, 1] or ["x", "y"]    by position, since no label is ours
    ["bias", "x"]           not at all, since by position `bias` would become `rate`

The tuples of a `MultiIndex` are read by name if they spell exactly our labels, as paths or in one
level.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxonehot._components import paths
from jaxonehot._components.layout import Layout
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


def axis_labels(value: Any) -> Sequence[Labels]:
    """The labels along each axis of another library's array. A plain array has none."""
    for module, name, read in _READERS:
        if instance_test(module, name)(value):
            return read(value)
    return ()


def orders(layouts: Sequence[Layout], axes: Sequence[Labels]) -> list[Order]:
    """How to read each of the last axes, whose labels are `axes`, to line up with `layouts`."""
    last_axes = [*[()] * len(layouts), *axes][-len(layouts) :]
    found = [order(layout, labels) for layout, labels in zip(layouts, last_axes, strict=True)]
    if len(layouts) == 1 and len(axes) > 1 and not has_ours(layouts[0], axes[-1]):
        rows = axes[-2]
        if len(rows) > 1 and has_text(rows) and set(rows) == set(layouts[0].labels()):
            raise ValueError(
                "This table has the vector's labels on its rows, but names lie along the last "
                "axis. Pass its transpose, or `np.asarray(table)` to go by position."
            )
    return found


def order(layout: Layout, labels: Labels) -> Order:
    """How to read one axis with these labels, to line up with the whole of `layout`."""
    if not has_text(labels):
        return None
    return order_of_part(layout, labels, layout.labels())


def order_of_part(layout: Layout, labels: Labels, *spellings: list[str]) -> Order:
    """As `order`, for a part of `layout` whose labels are any one of `spellings`."""
    given = list(labels)
    if given in spellings:
        return None
    for wanted, texts in itertools.product(spellings, _as_text(given)):
        for ours, theirs in _readings(wanted, texts):
            if (found := _permutation(ours, theirs)) is not None:
                return found
    for wanted in spellings:
        _require_in_place(layout, given, wanted)
    # No label names another part of the layout, so they may be those of a group within this one.
    for wanted, texts in itertools.product(spellings, _as_text(given)):
        for ours in _within_groups(list(map(_bracketed, wanted))):
            if (found := _permutation(ours, list(map(_bracketed, texts)))) is not None:
                return found
    return None


def is_in_order(by_axis: Sequence[Order]) -> bool:
    """Whether every axis is read as it comes."""
    return all(indices is None or (np.diff(indices) == 1).all() for indices in by_axis)


def reordered(array: Any, by_axis: Sequence[Order]) -> Any:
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


def has_ours(layout: Layout, labels: Labels) -> bool:
    """Whether any label stands for an element of `layout`."""
    return any(_is_ours(layout, name) for name in labels)


def _is_ours(layout: Layout, name: Any) -> bool:
    # A bare number is a path to an item, but no label: that would be `[0]`.
    if not isinstance(name, str) or (name.isdigit() and name not in layout.names):
        return False
    found = paths.find(layout, name)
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
    """Both lists as they are, then in one spelling, then without a group's path before `given`."""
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
