"""Which stretch of a flat vector each name stands for."""

import difflib
import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Name = str | int
Route = tuple[int, ...]
"""The position of a component within each group that leads to it."""
Steps = tuple[str, ...]
"""A path, cut at its dots and brackets."""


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

    Attributes:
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
        return frozenset(self.positions).union(steps(name)[0] for name in self.positions)

    def leaves(self, path: str = "", start: int = 0) -> Iterator[Entry]:
        """The arrays, in their flat order."""
        if not self.is_group:
            yield Entry(path, start, self)
        for name, offset, child in zip(self.names, self.offsets, self.children, strict=False):
            yield from child.leaves(join(path, name), start + offset)

    def entries(self, path: str = "", start: int = 0) -> Iterator[Entry]:
        """The groups and arrays below this one."""
        for name, offset, child in zip(self.names, self.offsets, self.children, strict=False):
            entry = Entry(join(path, name), start + offset, child)
            yield entry
            yield from child.entries(entry.path, entry.start)

    def labels(self) -> list[str]:
        """One path for each flat position."""
        return [
            label(path, index)
            for path, _, leaf in self.leaves()
            for index in np.ndindex(leaf.shape)
        ]

    def find(self, path: str) -> Route | None:
        """The way to `a.b[0].c`, if there is one. A name may itself hold dots."""
        if path in self.positions:
            return (self.positions[path],)
        if path.startswith("["):
            return self.find(path[1:].replace("]", "", 1))
        for cut in re.finditer(r"[.\[]", path):
            position = self.positions.get(path[: cut.start()])
            if position is not None:
                rest = self.children[position].find(path[cut.start() :].removeprefix("."))
                if rest is not None:
                    return (position, *rest)
        return None

    def route(self, name: Name) -> Route:
        """As `find`, but raises for an unknown name. Numbers may count from the end."""
        route = self.find(str(name))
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
            path = join(path, layout.names[position])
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


def join(path: str, name: Name) -> str:
    """The path of a member of the group at `path`."""
    if isinstance(name, int):
        return f"{path}[{name}]"
    return f"{path}.{name}" if path else name


def label(path: str, index: Sequence[Any]) -> str:
    """The path of one element of the array at `path`."""
    return f"{path}[{','.join(map(str, index))}]" if index else path


def steps(path: str) -> Steps:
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
