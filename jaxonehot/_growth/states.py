"""The parts of an optimizer's state that do not simply have a row for each row of a table.

They are known by the names of their fields, since NNX and Orbax turn named tuples into mappings.
Each function here changes the leaves of both trees, so that copying one into the other is right.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxonehot._core.arrays import padded
from jaxonehot._core.ids import PAD, id_dtype
from jaxonehot._core.trees import is_tracer
from jaxonehot._growth.arrays import check_fits, on_devices_of
from jaxonehot._optimizers.deferred import growing
from jaxonehot._optimizers.deferred import ledger as ledgers
from jaxonehot._optimizers.deferred.ledger import Ledger
from jaxonehot._optimizers.gathered import marked_to_grow, with_shape

Path = tuple[str, ...]


class Leaves(NamedTuple):
    """The leaves of both trees by their paths, and what a message calls each."""

    old: dict[Path, Any]
    into: dict[Path, Any]
    names: Mapping[Path, str]


class _Group(NamedTuple):
    """What one state keeps for one parameter."""

    state: Path
    parameter: Path
    paths: list[Path]


def prepare_states(leaves: Leaves) -> None:
    for group in _groups(leaves, ["totals", "ids", "rows"]):
        if (*group.state, "mini_step") in leaves.into:
            _prepare_total(leaves, group)
            _prepare_pending_rows(leaves, group)
    for group in _groups(leaves, ["stamps", "clocks", "histories"]):
        _prepare_ledger(leaves, group)


def _groups(leaves: Leaves, fields: Sequence[str]) -> Iterator[_Group]:
    for path in list(leaves.into):
        for depth in (depth for depth, name in enumerate(path) if name == fields[0]):
            state, parameter = path[:depth], path[depth + 1 :]
            paths = [(*state, field, *parameter) for field in fields]
            if all(each in leaves.into for each in paths):
                yield _Group(state, parameter, paths)


def _prepare_total(leaves: Leaves, group: _Group) -> None:
    """The sum of `accumulate`'s dense gradients, which is a scalar until it is first needed."""
    path = group.paths[0]
    old, into = leaves.old[path], leaves.into[path]
    if not old.ndim:
        leaves.old[path] = into if into.ndim else old
        return
    shape = into.shape or _new_shape(leaves, group, old.shape)
    total = with_shape(old, shape) if shape else marked_to_grow(old)
    leaves.old[path] = total
    if not into.ndim:
        leaves.into[path] = on_devices_of(total, into)


def _inner_paths(leaves: Leaves, group: _Group, inner_field: str) -> list[Path]:
    """What the inner optimizer keeps for this parameter: the paths that end as only it does."""
    inner = (*group.state, inner_field)
    field = group.paths[0][: len(group.state) + 1]
    ends_with = lambda path, end: path[len(path) - len(end) :] == end
    parameters = (path[len(field) :] for path in leaves.into if path[: len(field)] == field)
    longer = [p for p in parameters if p != group.parameter and ends_with(p, group.parameter)]
    return [
        path
        for path in leaves.into
        if path[: len(inner)] == inner
        and ends_with(path, group.parameter)
        and not any(ends_with(path, other) for other in longer)
    ]


def _new_shape(leaves: Leaves, group: _Group, old_shape: tuple[int, ...]) -> tuple[int, ...]:
    """The parameter's new shape, if the state of the inner optimizer shows it."""
    paths = _inner_paths(leaves, group, "inner_opt_state")
    shapes = {np.shape(leaves.into[p]) for p in paths if np.shape(leaves.old[p]) == old_shape}
    return shapes.pop() if len(shapes) == 1 else ()


def _prepare_pending_rows(leaves: Leaves, group: _Group) -> None:
    """The room for `accumulate`'s sparse gradients follows the batch, so either may have more."""
    _, ids, rows = group.paths
    old, into, names = leaves
    if not (old[ids].ndim and into[ids].ndim):
        sized = old if old[ids].ndim else into
        for path in ids, rows:
            old[path] = into[path] = on_devices_of(sized[path], into[path])
        return
    if len(old[ids]) != len(into[ids]):
        raise ValueError(
            f"grow got {names[ids]} from accumulate with every={len(old[ids])}, and a fresh one "
            f"with every={len(into[ids])}. Make the fresh state with the same optimizer."
        )
    room = max(old[ids].shape[1], into[ids].shape[1])
    for path, fill in (ids, PAD), (rows, 0):
        if into[path].shape[1] < room:
            into[path] = padded(into[path], 1, room, fill)


def _prepare_ledger(leaves: Leaves, group: _Group) -> None:
    """The steps that the rows of a `deferred` table owe."""
    old, into = (Ledger(*(tree[path] for path in group.paths)) for tree in leaves[:2])
    name = leaves.names[group.paths[0]]
    if not old.is_kept:
        leaves.old.update(zip(group.paths, into, strict=True))  # It owes nothing.
        return
    if old.stamps.ndim != into.stamps.ndim:
        raise ValueError(
            f"grow cannot put {name}, of shape {old.stamps.shape}, into one of shape "
            f"{into.stamps.shape}. If only one state was made by init(params, grads), make both so."
        )
    check_fits(old.stamps, into.stamps, name)
    _check_rows_keep_their_width(leaves, group, old, into)
    if old.stamps.shape == into.stamps.shape:
        return
    if old.clock.ndim > 1:
        raise ValueError(f"{name} is of several runs. Grow them with jax.vmap(grow)(old, into).")
    heights = [math.prod(ledger.stamps.shape) for ledger in (old, into)]
    if not ledgers.has_room(old.history, heights[0]):
        raise ValueError(f"{name} and its history were made for different heights.")
    if id_dtype(heights[1]) != jnp.int32:
        raise ValueError(
            f"grow cannot take {name} to {heights[1]:,} rows: deferred's limit for that is 2**31. "
            "Call catch_up(params, state), grow only state.inner_state, and put that into a "
            "fresh state with _replace(inner_state=...)."
        )
    ledger, fresh_stamps = growing.grown(Ledger(*map(on_devices_of, old, into)), into.stamps)
    leaves.old.update(zip(group.paths, ledger, strict=True))
    leaves.into[group.paths[0]] = fresh_stamps


def _check_rows_keep_their_width(leaves: Leaves, group: _Group, old: Ledger, into: Ledger) -> None:
    """New columns would pay what their row owes, and that differs from row to row."""
    if old.clock.ndim > 1 or is_tracer(old.clock) or not old.is_owed:
        return
    for path in _inner_paths(leaves, group, "inner_state"):
        before, after = np.size(leaves.old[path]), np.size(leaves.into[path])
        if before >= old.stamps.size and before * into.stamps.size < after * old.stamps.size:
            raise ValueError(
                f"grow cannot make the rows of {leaves.names[path]} wider while they owe steps. "
                "Call tx.catch_up(params, state) first."
            )
