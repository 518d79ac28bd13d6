"""Finding the optimizer states that do not simply have a row for each row of a table.

Each such state prepares its own growth, one parameter at a time. It is found by the names of its
fields, which are a stored format, since NNX and Orbax turn named tuples into mappings.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxonehot._optimizers.accumulate import AccumulateState
from jaxonehot._optimizers.deferred.state import DeferredState
from jaxonehot._optimizers.transformation import Growth

Path = tuple[str, ...]

_STATES = AccumulateState, DeferredState
"""The fields of each end with the inner optimizer's state, and three trees like the parameters."""


class Leaves(NamedTuple):
    """The leaves of both trees by their paths, and what a message calls each."""

    old: dict[Path, Any]
    into: dict[Path, Any]
    names: Mapping[Path, str]


def prepare_states(leaves: Leaves) -> None:
    """Change the leaves of both trees, so that copying one into the other is right."""
    old, into, names = leaves
    for kind in _STATES:
        for paths, inner_paths in _shares(into, kind._fields):
            growth = Growth(
                old=[old[path] for path in paths],
                into=[into[path] for path in paths],
                names=[names[path] for path in paths],
                inner_shapes={names[p]: (np.shape(old[p]), np.shape(into[p])) for p in inner_paths},
            )
            for tree, prepared in zip((old, into), kind.prepare(growth), strict=True):
                tree.update(zip(paths, prepared, strict=True))


def _shares(
    leaves: Mapping[Path, Any], fields: tuple[str, ...]
) -> Iterator[tuple[list[Path], list[Path]]]:
    """The paths of what such a state, and then its inner one, keeps for each parameter."""
    counts, inner, trees = fields[:-4], fields[-4], fields[-3:]
    states = {path[:at] for path in leaves for at, name in enumerate(path) if name == trees[0]}
    for state in sorted(states):
        if not all((*state, count) in leaves for count in counts):
            continue
        parameters = _under(leaves, (*state, trees[0]))
        inner_paths: dict[Path | None, list[Path]] = {}
        for path in _under(leaves, (*state, inner)):
            endings = (path[start:] for start in range(len(path) + 1))
            parameter = next((ending for ending in endings if ending in parameters), None)
            inner_paths.setdefault(parameter, []).append((*state, inner, *path))
        for parameter in parameters:
            paths = [(*state, tree, *parameter) for tree in trees]
            if all(path in leaves for path in paths):
                yield paths, inner_paths.get(parameter, [])


def _under(leaves: Mapping[Path, Any], start: Path) -> list[Path]:
    """The rest of each path that has this `start`."""
    return [path[len(start) :] for path in leaves if path[: len(start)] == start]
