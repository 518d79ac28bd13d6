"""The pass that rewrites `f(table)[ids]` as `f(table[ids])`, where `f` treats each row alone.

An elementwise operation on a table, or one of `rearrangements.py`, is not run when the pass meets
it. It is postponed until a lookup says which rows are wanted, and is then run on those.

XLA does this itself in simple cases, but not when the lookup is inside a loop, nor when the
gradient needs the same values. `vmap` of a `cond` even broadcasts the table to the whole batch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import expand
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import Symbolic, all_built, built, interpret, plain_step
from jaxonehot._jaxpr.rebuilding import can_rebuild, rebuild
from jaxonehot._kernels import Entries, pool, pool_p, split_operands
from jaxonehot._transforms.forward.eager import eager_step
from jaxonehot._transforms.forward.elementwise import apply_elementwise, is_elementwise, widens_rows
from jaxonehot._transforms.rearrangements import Rearrangement, rearrangement_of
from jaxonehot._transforms.windows import READS, Windows, indices_of, row_windows


@dataclasses.dataclass(frozen=True)
class OnlyLookedUp(Symbolic):
    """A table of which the program needs nothing but some rows."""

    array: Array

    def build(self) -> Array:
        return self.array

    def on_device(self, block: Array) -> "OnlyLookedUp":
        return OnlyLookedUp(block)


@dataclasses.dataclass(frozen=True)
class Postponed(Symbolic):
    """The result of an operation on each row, or of a broadcast, that has not been run."""

    eqn: Eqn
    args: list[Any]
    holds_table: bool
    """Whether it is made from a table, rather than being a broadcast that may yet meet one."""

    @functools.cached_property
    def is_widened(self) -> bool:
        """Whether the entries of some table were repeated on the way to it."""
        sources = [arg for arg in self.args if isinstance(arg, Postponed)]
        return widens_rows(self.eqn) or any(source.is_widened for source in sources)

    def build(self) -> Array:
        return plain_step(self.eqn, self.args)[0]


def rewrite(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, some of whose `args` are `OnlyLookedUp`."""
    return interpret(program, args, _step)


def _holds_table(value: Any) -> bool:
    return isinstance(value, OnlyLookedUp) or (isinstance(value, Postponed) and value.holds_table)


def _can_wait(eqn: Eqn, args: list[Any]) -> bool:
    rearrangement = rearrangement_of(eqn)
    if rearrangement is None:
        return is_elementwise(eqn)
    # As in `Reads.should_postpone`, a table that is widened and reshaped keeps a dense gradient.
    is_widened = isinstance(args[0], Postponed) and args[0].is_widened
    return rearrangement.is_opt_in or not is_widened


def _step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    holds_table = any(map(_holds_table, args))
    if eqn.primitive.name == "broadcast_in_dim" or (holds_table and _can_wait(eqn, args)):
        return [Postponed(eqn, args, holds_table)]
    if holds_table and can_rebuild(eqn):
        return rebuild(eqn, args, lambda _, body, inputs: rewrite(body, inputs))
    if holds_table and isinstance(args[0], Postponed) and args[0].holds_table:
        table, *others = args
        if eqn.primitive is pool_p and eqn.invars[0].aval.size:
            _, entries = split_operands([table, *all_built(others)], eqn.params)
            return [pool_computed_rows(eqn, entries, functools.partial(_rows_at, table))]
        windows = row_windows(eqn) if eqn.primitive.name in READS else None
        if windows and not eqn.outvars[0].aval.sharding.mesh.explicit_axes:
            return [_read(eqn, windows, table, indices_of(eqn, [table, *all_built(others)]))]
    return eager_step(eqn, args)


def pool_computed_rows(eqn: Eqn, entries: Entries, rows_at: Callable[..., Array]) -> Array:
    """Compute the row of each id with `rows_at`, which is like `_rows_at`, and then pool those."""
    mapped = eqn.params["mapped"]
    ids = jnp.asarray(entries.ids)
    is_row = ids < eqn.invars[0].aval.shape[mapped]
    rows = rows_at(ids, range(mapped), is_row)

    stack_shape = ids.shape[:mapped]
    count = math.prod(ids.shape[mapped:])
    places = jnp.arange(count, dtype=ids.dtype).reshape((1,) * mapped + ids.shape[mapped:])
    entries = entries._replace(ids=jnp.where(is_row, places, count))
    rows = rows.reshape(*stack_shape, count, *rows.shape[1:])
    return pool(rows, entries, eqn.params["num_bags"], mapped)


def _read(eqn: Eqn, windows: Windows, table: Postponed, indices: Array) -> Array:
    """Compute the rows under the windows, and then read the windows from those."""
    row_axis = windows.row_axis
    numbers = windows.numbers
    columns, counts = windows.starts(indices)
    ids = windows.ids(columns)

    # A window that does not count stays out of bounds: it reads the edge, and touches no row.
    outwards = (ids == windows.shape[row_axis] - 1).astype(ids.dtype) - (ids == 0)
    is_row = jnp.broadcast_to(counts[..., None], ids.shape)
    ids = jnp.where(is_row, ids, ids + outwards)
    rows = _rows_at(table, ids, numbers.start_indices_batching_dims, is_row)

    # The rows have none of the axes that `vmap` put in front of the table's.
    collapsed = tuple(axis - row_axis for axis in numbers.collapsed_slice_dims)
    indexed = tuple(axis - row_axis for axis in numbers.start_index_map)
    fills = windows.mode == lax.GatherScatterMode.FILL_OR_DROP
    return lax.gather(
        rows,
        windows.in_own_rows(columns, counts if fills else None),
        lax.GatherDimensionNumbers(numbers.offset_dims, collapsed, indexed),
        windows.sizes[row_axis:],
        mode=windows.mode,
        fill_value=eqn.params.get("fill_value"),
    )


def _rows_at(table: Postponed, ids: Array, mapped_axes: Sequence[int], is_row: Array) -> Array:
    """The row of each id, one after another. Only where `is_row` does it pass a gradient on.

    If `vmap` stacked several tables, `mapped_axes` are the axes of `ids` that go with the stack's.
    """
    members = [lax.broadcasted_iota(ids.dtype, ids.shape, axis) for axis in mapped_axes]
    positions = [array.ravel() for array in (*members, ids)]
    rows = _RowEvaluator(positions).rows(table, tuple(range(len(positions))))
    return jnp.where(expand(is_row.ravel(), rows.ndim), rows, lax.stop_gradient(rows))


class _RowEvaluator:
    """Computes postponed values at `positions`: equally long vectors, one for each leading axis."""

    def __init__(self, positions: list[Array]) -> None:
        self._positions = positions
        self._done: dict[tuple[int, tuple[int, ...]], Array] = {}

    def rows(self, value: Any, axes: tuple[int, ...]) -> Array:
        """One axis for the positions, then the other axes of `value`.

        `axes` says which vector of positions indexes each leading axis of `value`. A value that is
        the same at all positions may come back with a first axis of size 1.
        """
        key = (id(value), axes)
        if key in self._done:
            return self._done[key]
        if not isinstance(value, Postponed):
            rows = self._of_array(value, axes)
        elif value.eqn.primitive.name == "broadcast_in_dim":
            rows = self._of_broadcast(value, axes)
        elif rearrangement := rearrangement_of(value.eqn):
            rows = self._of_rearrangement(value, rearrangement, axes)
        else:
            rows = self._of_elementwise(value, axes)
        self._done[key] = rows
        return rows

    def _of_array(self, value: Any, axes: tuple[int, ...]) -> Array:
        array = jnp.asarray(built(value))
        leading_shape = array.shape[: len(axes)]
        is_same_everywhere = math.prod(leading_shape) == 1 and not isinstance(value, OnlyLookedUp)
        if is_same_everywhere or not axes:
            return array.reshape(1, *array.shape[len(axes) :])
        index = []
        for axis, size in zip(axes, leading_shape, strict=True):
            positions = self._positions[axis]
            index.append(positions if size > 1 else jnp.zeros_like(positions))
        return array.at[tuple(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _of_rearrangement(
        self, value: Postponed, rearrangement: Rearrangement, axes: tuple[int, ...]
    ) -> Array:
        if len(axes) != 1:
            return self._of_array(value, axes)  # Only axis 0 is known to stay in place.
        return rearrangement.on_rows(value.eqn, self.rows(value.args[0], axes))

    def _of_elementwise(self, value: Postponed, axes: tuple[int, ...]) -> Array:
        operands = []
        for arg, var in zip(value.args, value.eqn.invars, strict=True):
            operands.append(self.rows(arg, axes) if var.aval.ndim else built(arg))
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        operands = [jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in operands]
        (result,) = apply_elementwise(value.eqn, operands, shape)
        return result if result.ndim else result[None]

    def _of_broadcast(self, value: Postponed, axes: tuple[int, ...]) -> Array:
        shape = value.eqn.params["shape"]
        places = value.eqn.params["broadcast_dimensions"]
        leading = len(axes)
        rows = self.rows(value.args[0], tuple(axes[place] for place in places if place < leading))
        row_places = [1 + place - leading for place in places if place >= leading]
        count = len(self._positions[0])
        return lax.broadcast_in_dim(rows, (count, *shape[leading:]), [0, *row_places])
