"""The names of a vector, and the slices of it that each name stands for.

`ComponentArray(a=1.0, g={"w": [2.0, 3.0], "s": 4.0})` has a `Layout` with two members: the array
`a` and the group `g`. A *path* leads to a component or to one element, and the path of an element
is its *label*. A slice is held as a `range` of flat positions.

    "a"         range(0, 1), of shape ()
    "g"         range(1, 4), a group with a layout of its own
    "g.w[1]"    range(2, 3), of shape ()

The subset `p[["g.w", "a", "g.s"]]` has three members, and none is called `g`. It still reads like
`p`, because the dotted names *imply* a group `g`. Such a group may lie in several slices.
"""

import bisect
import difflib
import functools
import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Name = str | int
Route = tuple[int, ...]
"""The position of a component within each group that leads to it."""
Steps = tuple[str, ...]
"""A path, cut at its dots and brackets."""


_ELEMENT = re.compile(r"(.*)\[([0-9]+(?:, ?[0-9]+)*)\]", re.DOTALL)


class Entry(NamedTuple):
    """A component, at any depth, and where it starts in the whole vector."""

    path: str
    start: int
    layout: "Layout"

    @property
    def stop(self) -> int:
        return self.start + self.layout.size


class Layout:
    """An immutable tree of names, with a shape at each leaf.

    A pickled tree structure stores the attributes under their names, so those cannot change.

    Attributes:
        offsets: Where each member starts in the flat vector, and then where the last one stops.
        numbered: Whether the members are the items of a list or tuple.
        positions: For each name, as text, its place among the members.
        shape: A leaf's own shape, or `(size,)` for a group.
        signature: The names, order and shapes, as text. Vectors combine where these are equal.
        container: How to rebuild the Python object that this node came from. None stands for a
            dict, or for a bare array.
        sources: The layouts that a nested subset was chosen from, so that it can join them again.
            They are neither compared nor stored: a subset equals a vector built with its names.
    """

    sources: tuple["Layout", ...] = ()

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        members: Iterable[tuple[Name, "Layout"]] = (),
        container: Any = None,
        sources: tuple["Layout", ...] = (),
    ) -> None:
        members = list(members)
        self.is_group = shape is None
        self.container = container
        self.sources = sources
        self.names = tuple(name for name, _ in members)
        self.children = tuple(child for _, child in members)
        self.offsets = (0, *itertools.accumulate(child.size for child in self.children))
        self.shape: tuple[int, ...] = (self.offsets[-1],) if shape is None else tuple(shape)
        self.size: int = math.prod(self.shape)
        self.numbered = bool(members) and all(isinstance(name, int) for name in self.names)
        self.positions = {str(name): i for i, name in enumerate(self.names)}
        if len(self.positions) < len(members):
            ((name, _),) = Counter(map(str, self.names)).most_common(1)
            raise ValueError(f"The name {name!r} is repeated. Give each component its own name.")
        self.signature: str = _signature(self)
        # `jit` compares layouts at each call. Keeping only the containers that are no plain dicts
        # lets most comparisons end at the signature, without a walk of the tree.
        nested = tuple((i, c._containers) for i, c in enumerate(self.children) if c._containers)
        self._containers: tuple[Any, ...] = (container, nested) if container or nested else ()

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Layout)
            and self.signature == other.signature
            and self._containers == other._containers
        )

    def __repr__(self) -> str:
        return abridged([described(entry) for entry in self.leaves()], around=0)

    def __getstate__(self) -> dict[str, Any]:
        unstored = ("sources", "first_steps", "_table")
        return {name: value for name, value in vars(self).items() if name not in unstored}

    @functools.cached_property
    def first_steps(self) -> frozenset[str]:
        """The top-level names, with those of the groups that dotted names imply."""
        return frozenset(self.positions).union(path_steps(name)[0] for name in self.positions)

    @functools.cached_property
    def _table(self) -> "_PathTable":
        return _PathTable(self)

    def leaves(self, path: str = "", start: int = 0) -> Iterator[Entry]:
        """The arrays, in their flat order."""
        if not self.is_group:
            yield Entry(path, start, self)
        for name, offset, child in zip(self.names, self.offsets, self.children, strict=False):
            yield from child.leaves(join_path(path, name), start + offset)

    def entries(self, path: str = "", start: int = 0) -> Iterator[Entry]:
        """The groups and arrays below this one."""
        for name, offset, child in zip(self.names, self.offsets, self.children, strict=False):
            entry = Entry(join_path(path, name), start + offset, child)
            yield entry
            yield from child.entries(entry.path, entry.start)

    def labels(self) -> list[str]:
        """One path for each flat position."""
        return [
            element_label(path, index)
            for path, _, leaf in self.leaves()
            for index in np.ndindex(leaf.shape)
        ]

    def find_route(self, path: str) -> Route | None:
        """The way to `a.b[0].c`, if there is one. A name may itself hold dots."""
        if path in self.positions:
            return (self.positions[path],)
        if path.startswith("["):
            return self.find_route(path[1:].replace("]", "", 1))
        # Any dot or bracket may be the end of the first name, so each is tried in turn.
        for cut in re.finditer(r"[.\[]", path):
            position = self.positions.get(path[: cut.start()])
            if position is not None:
                rest = self.children[position].find_route(path[cut.start() :].removeprefix("."))
                if rest is not None:
                    return (position, *rest)
        return None

    def route(self, name: Name) -> Route:
        """As `find_route`, but raises for an unknown name. Numbers may count from the end."""
        route = self.find_route(str(name))
        if route is not None:
            return route
        if isinstance(name, str):
            raise KeyError(self.unknown(name))
        if -len(self.names) <= name < 0:
            return (name + len(self.names),)
        numbers = abridged(list(self.positions), around=0)
        raise IndexError(f"No item {name} among the items {numbers}. For a position use `.data`.")

    def entry(self, name: Name) -> Entry:
        """The component that a name or a path stands for."""
        path, start, layout = "", 0, self
        for position in self.route(name):
            path = join_path(path, layout.names[position])
            start += layout.offsets[position]
            layout = layout.children[position]
        return Entry(path, start, layout)

    def unknown(self, name: str) -> str:
        """The message for a name that is not here."""
        paths = [entry.path for entry in self.entries()]
        deeper = [path for path in paths if path.endswith(f".{name}")][:3]
        nearest = deeper or difflib.get_close_matches(name, paths, cutoff=0.5)
        if nearest:
            return f"No component {name!r}. The nearest names: {', '.join(map(repr, nearest))}."
        return f"No component {name!r}. The names: {abridged(list(self.positions), around=0)}."


def join_path(path: str, name: Name) -> str:
    """The path of a member of the group at `path`."""
    if isinstance(name, int):
        return f"{path}[{name}]"
    return f"{path}.{name}" if path else name


def element_label(path: str, index: Sequence[Any]) -> str:
    """The path of one element of the array at `path`."""
    return f"{path}[{','.join(map(str, index))}]" if index else path


def path_steps(path: str) -> Steps:
    """`layers[0].w` and `layers.0.w` alike as `("layers", "0", "w")`."""
    dotted = re.sub(r"\[(-?[0-9]+(?:, ?[0-9]+)*)\]", lambda m: "." + m[1].replace(" ", ""), path)
    if path.startswith("["):
        dotted = dotted.removeprefix(".")
    return tuple(dotted.split("."))


def _signature(layout: Layout) -> str:
    # Checkpoints store a digest of this text, so it can never change.
    if not layout.is_group:
        return f"[{','.join(map(str, layout.shape))}]"
    members = zip(layout.names, layout.children, strict=True)
    return "{" + ",".join(f"{json.dumps(name)}:{child.signature}" for name, child in members) + "}"


def described(entry: Entry) -> str:
    """A path and its shape, for a message."""
    return f"{entry.path}: {entry.layout.shape}"


def abridged(items: Sequence[str], around: int, count: int = 8) -> str:
    """A few items near the one at `around`, for a message."""
    start = max(0, min(around - count // 2, len(items) - count))
    shown = ["..."] * (start > 0) + list(items[start : start + count])
    return f"({', '.join(shown + ['...'] * (start + count < len(items)))})"


SCALAR = Layout(())


class Component(NamedTuple):
    """A part of a vector, and the slices that hold its elements, in their order."""

    layout: Layout
    slices: list[range]


def find_component(layout: Layout, path: str) -> Component | None:
    """What `path` stands for, if anything."""
    if layout.find_route(path) is not None:
        return _of_entry(layout.entry(path))
    if not layout.is_group and not path:
        return Component(layout, [range(layout.size)])
    # An element comes first, since `b[0]` has the same steps as a component that is called "b.0".
    element = _element(layout, path)
    if element is not None:
        return element
    table = layout._table
    key = path_steps(path)
    if key in table.entries:
        return _of_entry(table.entries[key])
    if key in table.implied:
        return table.group(key)
    return None


def get_component(layout: Layout, name: Name) -> Component:
    """As `find_component`, but raises for an unknown name. Numbers may count from the end."""
    found = find_component(layout, name) if isinstance(name, str) else None
    return found or _of_entry(layout.entry(name))


def select_components(layout: Layout, names: Sequence[Name]) -> Component:
    """Just these components in this order, each under the name that it was asked for by."""
    members = [(name, get_component(layout, name)) for name in names]
    sources = layout.sources
    if not sources and any(str(name) not in layout.positions for name in names):
        # A dotted name has lost its group, which only the whole layout can give back.
        sources = (layout,)
    chosen = Layout(members=((name, member.layout) for name, member in members), sources=sources)
    named_slices = [(part, name) for name, member in members for part in member.slices]
    in_order = sorted((pair for pair in named_slices if pair[0]), key=lambda pair: pair[0].start)
    for (first, first_name), (second, second_name) in itertools.pairwise(in_order):
        if second.start < first.stop:
            raise ValueError(f"{first_name!r} and {second_name!r} overlap. Name only one.")
    return Component(chosen, [part for part, _ in named_slices])


def labels_at(layout: Layout, positions: np.ndarray) -> list[str]:
    """The labels of some flat positions, at no cost for the others."""
    arrays = list(layout.leaves())
    owners = np.searchsorted([array.stop for array in arrays], positions, side="right")
    labels = []
    for owner, position in zip(owners, positions, strict=True):
        path, start, leaf = arrays[owner]
        labels.append(element_label(path, np.unravel_index(position - start, leaf.shape)))
    return labels


def _of_entry(entry: Entry) -> Component:
    return Component(entry.layout, [range(entry.start, entry.stop)])


def _element(layout: Layout, path: str) -> Component | None:
    """The scalar that a label such as `w[0,1]` stands for."""
    parts = _ELEMENT.fullmatch(path)
    array = parts and find_component(layout, parts[1])
    if not parts or not array or array.layout.is_group:
        return None
    index = [int(number) for number in parts[2].split(",")]
    shape = array.layout.shape
    if len(index) != len(shape) or any(i >= size for i, size in zip(index, shape, strict=True)):
        return None
    position = array.slices[0].start + int(np.ravel_multi_index(index, shape))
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
            entry = Entry(join_path(group.path, name), group.start + offset, child)
            key = path_steps(entry.path)
            self.entries.setdefault(key, entry)
            for cut in range(depth + 1, len(key)):
                self.implied[key[:cut]].setdefault(key[cut:], entry)
            self._add(entry, len(key))

    def group(self, key: Steps) -> Component:
        """The implied group at `key`, which is built when it is first read."""
        if key not in self._groups:
            self._groups[key] = _implied_group(self.implied[key])
        return self._groups[key]


def _implied_group(entries: dict[Steps, Entry]) -> Component:
    """The group in which each of `entries` lies at its steps. A number is the name of an item."""
    by_first_step: dict[str, dict[Steps, Entry]] = defaultdict(dict)
    for key, entry in entries.items():
        by_first_step[key[0]][key[1:]] = entry
    members: list[tuple[Name, Component]] = []
    for first, below in by_first_step.items():
        name = int(first) if re.fullmatch("0|-?[1-9][0-9]*", first) else first
        if () not in below:
            members.append((name, _implied_group(below)))
            continue
        # A name that is a component cannot be a group too, so any longer ones keep their dots.
        for rest, entry in below.items():
            members.append((".".join((first, *rest)) if rest else name, _of_entry(entry)))
    if all(isinstance(name, int) for name, _ in members):
        # Loops, slices and arithmetic must meet the items in their parent's order.
        members.sort(key=lambda member: member[0])
    layout = Layout(members=((name, member.layout) for name, member in members))
    return Component(layout, [part for _, member in members for part in member.slices])


def pattern_mask(layout: Layout, patterns: Sequence[str]) -> np.ndarray:
    """For each flat position, whether any pattern such as `"layer?.*"` covers it."""
    paths = sorted((_dotted(entry.path), entry.start, entry.stop) for entry in layout.entries())

    @functools.cache
    def labels() -> list[tuple[str, int, int]]:
        # There is a label for every element, so they are listed only if a pattern needs them.
        return sorted((_dotted(label), i, i + 1) for i, label in enumerate(layout.labels()))

    mask = np.zeros(layout.size, bool)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"A pattern is a string, got {pattern!r}. Try `mask(*patterns)`.")
        matches = list(_matches(paths, _dotted(pattern)))
        if not matches and "[" in pattern:
            matches = list(_matches(labels(), _dotted(pattern)))
        if not matches:
            raise KeyError(layout.unknown(pattern))
        for match in matches:
            mask[match] = True
    return mask


def _matches(paths: list[tuple[str, int, int]], pattern: str) -> Iterator[slice]:
    """The slices that `pattern` covers, given each path with its start and stop, in sorted order.

    Only the paths that begin as the pattern does are tried, so that many names cost little.
    """
    opening = re.split(r"[*?]", pattern)[0]
    glob = re.escape(pattern[len(opening) :]).replace(r"\*", ".*").replace(r"\?", ".")
    rest = re.compile(rf"{glob}(\..*)?", re.DOTALL)
    for place in range(bisect.bisect_left(paths, (opening,)), len(paths)):
        path, start, stop = paths[place]
        if not path.startswith(opening):
            return
        if rest.fullmatch(path, len(opening)):
            yield slice(start, stop)


def _dotted(path: str) -> str:
    """`layers[0].w` as `layers.0.w`."""
    return path.replace("[", ".").replace("]", "").replace(", ", ",").removeprefix(".")
