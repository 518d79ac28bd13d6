"""What a path stands for: a component, one element of it, or a group that dotted names imply.

The subset `p[["g.w", "a", "g.s"]]` has three names, and no component `g`. It still reads like `p`,
because `"g.w"` and `"g.s"` imply a group `g` with the members `w` and `s`. Such a group may lie in
several stretches: here in the first and the third.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxonehot._components.layout import Entry, Layout, Name, Steps, join, label, steps

SCALAR = Layout(())
_ELEMENT = re.compile(r"(.*)\[([0-9]+(?:, ?[0-9]+)*)\]", re.DOTALL)


class Component(NamedTuple):
    """A part of a vector, and the stretches that hold its elements, in their order."""

    layout: Layout
    stretches: list[range]


def find(layout: Layout, path: str) -> Component | None:
    """What `path` stands for, if anything."""
    if layout.find(path) is not None:
        return _of_entry(layout.entry(path))
    if not layout.is_group and not path:
        return Component(layout, [range(layout.size)])
    # An element comes first, since `b[0]` has the same steps as a component that is called "b.0".
    element = _element(layout, path)
    if element is not None:
        return element
    table = _table(layout)
    key = steps(path)
    if key in table.entries:
        return _of_entry(table.entries[key])
    if key in table.implied:
        return table.group(key)
    return None


def locate(layout: Layout, name: Name) -> Component:
    """As `find`, but raises for an unknown name. Numbers may count from the end."""
    found = find(layout, name) if isinstance(name, str) else None
    return found or _of_entry(layout.entry(name))


def subset(layout: Layout, names: Sequence[Name]) -> Component:
    """Just these components in this order, each under the name that it was asked for by."""
    members = [locate(layout, name) for name in names]
    is_nested = any(str(name) not in layout.positions for name in names)
    chosen = Layout(
        members=zip(names, (member.layout for member in members), strict=True),
        sources=layout.sources or ((layout,) if is_nested else ()),
    )
    owned = [
        (stretch, name)
        for name, member in zip(names, members, strict=True)
        for stretch in member.stretches
    ]
    filled = sorted((pair for pair in owned if pair[0]), key=lambda pair: pair[0].start)
    for (first, first_name), (second, second_name) in itertools.pairwise(filled):
        if second.start < first.stop:
            raise ValueError(f"{first_name!r} and {second_name!r} overlap. Name only one.")
    return Component(chosen, [stretch for stretch, _ in owned])


def labels_at(layout: Layout, positions: np.ndarray) -> list[str]:
    """The labels of some flat positions, at no cost for the others."""
    arrays = list(layout.leaves())
    owners = np.searchsorted([array.stop for array in arrays], positions, side="right")
    labels = []
    for owner, position in zip(owners, positions, strict=True):
        path, start, leaf = arrays[owner]
        labels.append(label(path, np.unravel_index(position - start, leaf.shape)))
    return labels


def _of_entry(entry: Entry) -> Component:
    return Component(entry.layout, [range(entry.start, entry.stop)])


def _element(layout: Layout, path: str) -> Component | None:
    """The scalar that a label such as `w[0,1]` stands for."""
    parts = _ELEMENT.fullmatch(path)
    array = parts and find(layout, parts[1])
    if not parts or not array or array.layout.is_group:
        return None
    index = [int(number) for number in parts[2].split(",")]
    shape = array.layout.shape
    if len(index) != len(shape) or any(i >= size for i, size in zip(index, shape, strict=True)):
        return None
    position = array.stretches[0].start + int(np.ravel_multi_index(index, shape))
    return Component(SCALAR, [range(position, position + 1)])


class _PathTable:
    """A layout's components by the steps of their paths, however those are spelled.

    Attributes:
        entries: Each component.
        implied: For each group that names imply, its components by the steps that remain.
    """

    def __init__(self, layout: Layout) -> None:
        self.entries: dict[Steps, Entry] = {}
        self.implied: dict[Steps, dict[Steps, Entry]] = defaultdict(dict)
        self._groups: dict[Steps, Component] = {}
        self._add(Entry("", 0, layout), depth=0)

    def _add(self, group: Entry, depth: int) -> None:
        layout = group.layout
        for name, offset, child in zip(layout.names, layout.offsets, layout.children, strict=False):
            entry = Entry(join(group.path, name), group.start + offset, child)
            key = steps(entry.path)
            self.entries.setdefault(key, entry)
            for cut in range(depth + 1, len(key)):
                self.implied[key[:cut]].setdefault(key[cut:], entry)
            self._add(entry, len(key))

    def group(self, key: Steps) -> Component:
        if key not in self._groups:
            self._groups[key] = _nested(self.implied[key])
        return self._groups[key]


def _table(layout: Layout) -> _PathTable:
    if "_table" not in vars(layout):
        vars(layout)["_table"] = _PathTable(layout)
    return vars(layout)["_table"]


def _nested(entries: dict[Steps, Entry]) -> Component:
    """The group in which each of `entries` lies at its steps. A number is the name of an item."""
    by_first_step: dict[str, dict[Steps, Entry]] = defaultdict(dict)
    for key, entry in entries.items():
        by_first_step[key[0]][key[1:]] = entry
    members: list[tuple[Name, Component]] = []
    for first, below in by_first_step.items():
        name = int(first) if re.fullmatch("0|-?[1-9][0-9]*", first) else first
        if () not in below:
            members.append((name, _nested(below)))
            continue
        # A name that is a component cannot be a group too, so any longer ones keep their dots.
        for rest, entry in below.items():
            members.append((".".join((first, *rest)) if rest else name, _of_entry(entry)))
    if all(isinstance(name, int) for name, _ in members):
        # Loops, slices and arithmetic must meet the items in their parent's order.
        members.sort(key=lambda member: member[0])
    layout = Layout(members=((name, member.layout) for name, member in members))
    return Component(layout, [stretch for _, member in members for stretch in member.stretches])
