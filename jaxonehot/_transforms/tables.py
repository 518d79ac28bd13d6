"""The pass that rewrites `f(table)[ids]` as `f(table[ids])`, for elementwise `f`.

XLA does this itself in straight code, but not when the lookup is inside a loop, and never for the
gradient of a learned scale. `vmap` of a `cond` even broadcasts the table to the whole batch.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import expand
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import Symbolic, all_built, built, interpret, plain_step
from jaxonehot._kernels import pool, pool_p, split_operands
from jaxonehot._transforms.control_flow import ENTER
from jaxonehot._transforms.eager import forward_step
from jaxonehot._transforms.windows import READS, Windows, indices_of, windows_of


@dataclasses.dataclass(frozen=True)
class Table(Symbolic):
    """An input that is only ever looked up."""

    array: Array

    def build(self) -> Array:
        return self.array


@dataclasses.dataclass(frozen=True)
class Pending(Symbolic):
    """An elementwise operation or a broadcast, put off until it is known which rows are wanted."""

    eqn: Eqn
    args: list[Any]
    has_table: bool

    def build(self) -> Array:
        return plain_step(self.eqn, self.args)[0]


def rewrite(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, some of whose `args` are `Table`s."""
    return interpret(program, args, _step)


def _step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    name, is_pending = eqn.primitive.name, [isinstance(x, Pending) and x.has_table for x in args]
    has_table = any(is_pending) or any(isinstance(arg, Table) for arg in args)
    if name == "broadcast_in_dim" or (has_table and name in compat.ELEMENTWISE):
        return [Pending(eqn, args, has_table)]
    if has_table and name in ENTER:
        return ENTER[name](eqn, args, rewrite)
    if eqn.primitive is pool_p and is_pending[0] and 0 not in eqn.invars[0].aval.shape:
        return [_pool(eqn, *split_operands([args[0], *all_built(args[1:])], eqn.params))]
    windows = windows_of(eqn) if name in READS and is_pending[0] else None
    if windows and not eqn.outvars[0].aval.sharding.mesh.explicit_axes:
        return [_read(eqn, windows, args[0], indices_of(eqn, [None, *all_built(args[1:])]))]
    return forward_step(eqn, args)


def _pool(eqn: Eqn, table: Pending, entries: Any) -> Array:
    mapped, ids = eqn.params["mapped"], jnp.asarray(entries.ids)
    members = [lax.broadcasted_iota(ids.dtype, ids.shape, d) for d in range(mapped)]
    rows = _Taker([x.ravel() for x in (*members, ids)]).take(table, tuple(range(mapped + 1)))
    is_row = ids < eqn.invars[0].aval.shape[mapped]
    rows = jnp.where(expand(is_row.ravel(), rows.ndim), rows, lax.stop_gradient(rows))
    count = math.prod(ids.shape[mapped:])
    rows = rows.reshape(*ids.shape[:mapped], count, *rows.shape[1:])
    own = jnp.arange(count, dtype=ids.dtype).reshape((1,) * mapped + ids.shape[mapped:])
    entries = entries._replace(ids=jnp.where(is_row, own, count))
    return pool(rows, entries, eqn.params["num_bags"], mapped)


def _read(eqn: Eqn, windows: Windows, table: Pending, indices: Array) -> Array:
    """Compute the rows under the windows, and then read the windows from those."""
    axis, numbers = windows.axis, windows.numbers
    columns, counts = windows.starts(indices)
    ids = windows.rows(columns)
    # A window that does not count stays out of bounds: it reads the edge, and touches no row.
    edge = (ids == windows.shape[axis] - 1).astype(ids.dtype) - (ids == 0)
    ids = jnp.where(counts[..., None], ids, ids + edge)
    mapped = [
        lax.broadcasted_iota(ids.dtype, ids.shape, d) for d in numbers.start_indices_batching_dims
    ]
    rows = _Taker([x.ravel() for x in (*mapped, ids)]).take(table, tuple(range(axis + 1)))
    counted = expand(jnp.repeat(counts.ravel(), ids.shape[-1]), rows.ndim)
    fills = windows.mode == lax.GatherScatterMode.FILL_OR_DROP
    collapsed, indexed = (
        tuple(a - axis for a in axes)
        for axes in (numbers.collapsed_slice_dims, numbers.start_index_map)
    )
    return lax.gather(
        jnp.where(counted, rows, lax.stop_gradient(rows)),
        windows.in_own_rows(columns, counts if fills else None),
        lax.GatherDimensionNumbers(numbers.offset_dims, collapsed, indexed),
        windows.sizes[axis:],
        mode=windows.mode,
        fill_value=eqn.params.get("fill_value"),
    )


class _Taker:
    """Evaluates values at `positions`: equally long vectors, one for each leading axis."""

    def __init__(self, positions: list[Array]) -> None:
        self._positions = positions
        self._done: dict[tuple[int, tuple[int, ...]], Array] = {}

    def take(self, value: Any, axes: tuple[int, ...]) -> Array:
        """One axis for the positions, then the other axes of `value`.

        `axes` says which vector of positions indexes each leading axis of `value`.
        """
        if (id(value), axes) not in self._done:
            take = self._array
            if isinstance(value, Pending):
                is_broadcast = value.eqn.primitive.name == "broadcast_in_dim"
                take = self._broadcast if is_broadcast else self._elementwise
            self._done[id(value), axes] = take(value, axes)
        return self._done[id(value), axes]

    def _array(self, value: Any, axes: tuple[int, ...]) -> Array:
        array = jnp.asarray(built(value))
        if not isinstance(value, Table) and math.prod(array.shape[: len(axes)]) == 1:
            return array.reshape(1, *array.shape[len(axes) :])
        index = (self._positions[a] * (n > 1) for a, n in zip(axes, array.shape, strict=False))
        rows = array.at[tuple(index)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return rows if axes else rows[None]

    def _elementwise(self, value: Pending, axes: tuple[int, ...]) -> Array:
        pairs = zip(value.args, value.eqn.invars, strict=True)
        operands = [self.take(x, axes) if var.aval.ndim else built(x) for x, var in pairs]
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        operands = [jnp.broadcast_to(x, shape) if jnp.ndim(x) else x for x in operands]
        (result,) = compat.bind(value.eqn, operands)
        return result if result.ndim else result[None]

    def _broadcast(self, value: Pending, axes: tuple[int, ...]) -> Array:
        shape, places = value.eqn.params["shape"], value.eqn.params["broadcast_dimensions"]
        rows = self.take(value.args[0], tuple(axes[p] for p in places if p < len(axes)))
        kept = [0, *(1 + p - len(axes) for p in places if p >= len(axes))]
        return lax.broadcast_in_dim(rows, (len(self._positions[0]), *shape[len(axes) :]), kept)
