"""Finding the states of `accumulate`, which do not simply have a row for each row of a table.

Such a state is found by the names of its fields, which are a stored format, since NNX and Orbax
turn named tuples into mappings.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxonehot._optimizers.accumulate import Accumulator, prepared_to_grow

Path = tuple[str, ...]

_GATHERED = ("totals", "ids", "rows")
"""The fields of an `AccumulateState` that are trees like the parameters."""


class Leaves(NamedTuple):
    """The leaves of both trees by their paths, and what a message calls each."""

    old: dict[Path, Any]
    into: dict[Path, Any]
    names: Mapping[Path, str]


def prepare_states(leaves: Leaves) -> None:
    """Change the leaves of both trees, so that copying one into the other is right."""
    old, into, names = leaves
    for paths, inner_paths in _shares(into):
        shares = prepared_to_grow(
            old=Accumulator(*(old[path] for path in paths)),
            into=Accumulator(*(into[path] for path in paths)),
            inner_shapes=[(np.shape(old[path]), np.shape(into[path])) for path in inner_paths],
            name=names[paths[1]],
        )
        for tree, share in zip((old, into), shares, strict=True):
            tree.update(zip(paths, share, strict=True))


def _shares(leaves: Mapping[Path, Any]) -> Iterator[tuple[list[Path], list[Path]]]:
    """The paths of what such a state, and then its inner one, keeps for each parameter."""
    states = [path[:-1] for path in leaves if path[-1:] == ("mini_step",)]
    for state in states:
        if (*state, "gradient_step") not in leaves:
            continue
        parameters = _under(leaves, (*state, "totals"))
        inner_paths: dict[Path | None, list[Path]] = {}
        for path in _under(leaves, (*state, "inner_opt_state")):
            endings = (path[start:] for start in range(len(path) + 1))
            parameter = next((ending for ending in endings if ending in parameters), None)
            inner_paths.setdefault(parameter, []).append((*state, "inner_opt_state", *path))
        for parameter in parameters:
            paths = [(*state, field, *parameter) for field in _GATHERED]
            if all(path in leaves for path in paths):
                yield paths, inner_paths.get(parameter, [])


def _under(leaves: Mapping[Path, Any], start: Path) -> list[Path]:
    """The rest of each path that has this `start`."""
    return [path[len(start) :] for path in leaves if path[: len(start)] == start]
