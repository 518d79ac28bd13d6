"""The pass that moves a lookup up to its table, through all that treats rows alone or moves them.

    (A @ B)[1:][ids]    becomes    A[ids + 1] @ B
    stack[3].T[:, ids]  becomes    stack[3, ids].T

An operation is held back for as long as its result has a *row axis*, one that comes from the rows
of a table. A lookup along that axis ends the wait, and `rows.py` computes just what it reads. If
anything else needs the result, the operation runs as it was written.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.axes import axis_pairs
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import has_bodies
from jaxonehot._jaxpr.custom_derivatives import row_wise
from jaxonehot._jaxpr.interpreter import all_built, conform, interpret, plain_step
from jaxonehot._jaxpr.rebuilding import can_rebuild
from jaxonehot._jaxpr.row_rules import is_map
from jaxonehot._jaxpr.row_wise import shape_of
from jaxonehot._jaxpr.tracers import current_trace
from jaxonehot._kernels import pool_p, split_operands
from jaxonehot._transforms.direct.pending import Application, can_wait, entered, slicer_of
from jaxonehot._transforms.direct.rows import Derived, Picks, Rows, WithRows, indexed, row_axes_of
from jaxonehot._transforms.forward.elementwise import has_elementwise_body, is_elementwise
from jaxonehot._transforms.forward.postponing import pool_computed_rows
from jaxonehot._transforms.windows import READS, any_windows, row_windows


class Table(WithRows):
    """A parameter whose rows lie along `row_axis`. The axes before it may be indexed too."""

    def __init__(self, array: Array, row_axis: int, mover: "Mover") -> None:
        self.array = array
        self.aval = jax.typeof(array)
        self.home = current_trace()
        self.row_axes = frozenset([row_axis])
        self.mover = mover

    def build(self) -> Array:
        return self.array

    def on_device(self, block: Array) -> "Table":
        return Table(block, max(self.row_axes), self.mover)

    @property
    def slicer(self) -> Callable[[Array], Any] | None:  # type: ignore[override]
        return None if 0 in self.row_axes else slicer_of(self, self.mover.step)

    def entries(self, picks: Picks, is_read: Array | None, rows: Rows) -> Array:
        # Whole rows are read, so that `W[:, 0][ids]` and `W[:, 1:][ids]` have the same index axes.
        outer = {axis: place for axis, place in picks.items() if axis <= max(self.row_axes)}
        inner = {axis - len(outer): place for axis, place in picks.items() if axis not in outer}
        return indexed(indexed(self.build(), outer, is_read), inner, None)


class _Waiting(Derived):
    mover: "Mover"

    @property
    def slicer(self) -> Callable[[Array], Any] | None:  # type: ignore[override]
        return slicer_of(self, self.mover.step) if self.row_axes - {0} else None


def rewrite(program: Program, args: Sequence[Any], row_axes: Mapping[int, int]) -> list[Any]:
    """The results of `program`. `row_axes` has an entry for the position of each table."""
    mover = Mover({args[position].shape[axis] for position, axis in row_axes.items()})
    args = list(args)
    for position, axis in row_axes.items():
        args[position] = Table(args[position], axis, mover)
    return interpret(program, args, mover.step)


class Mover:
    """The rules of the pass, for tables of these `heights`."""

    def __init__(self, heights: Collection[int]) -> None:
        self._heights = heights

    def step(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        holds_rows = any(map(row_axes_of, args))
        if has_bodies(eqn) and not _works_on_rows(eqn, args):
            is_call_for_rows = eqn.primitive.name in compat.CALLS and self._may_meet_a_table(eqn)
            if is_call_for_rows or (holds_rows and can_rebuild(eqn)):
                return entered(eqn, args, self.step)
            return plain_step(eqn, args)
        if not can_wait(eqn, args):
            return plain_step(eqn, args)

        row_axes = [_row_axes_after(eqn, args, number) for number in range(len(eqn.outvars))]
        if not any(row_axes) and (holds_rows or not self._may_meet_a_table(eqn)):
            return _run(eqn, args)
        application = Application(eqn, args, _run)
        results = [_Waiting(application, number, axes) for number, axes in enumerate(row_axes)]
        for result in results:
            result.mover = self
        return results

    def _may_meet_a_table(self, eqn: Eqn) -> bool:
        """As a frozen table or a mask of rows may. Only the same rows of it are then computed."""
        if eqn.primitive.name in ("broadcast_in_dim", "iota"):
            return True
        return any(size in self._heights for var in eqn.outvars for size in shape_of(var))


def _works_on_rows(eqn: Eqn, args: list[Any]) -> bool:
    """Whether an equation with a body is a function of each row, and so can wait as it is."""
    if not any(map(row_axes_of, args)):
        return False
    if is_map(eqn):
        num_shared, _ = compat.scan_counts(eqn)
        return any(0 in row_axes_of(arg) for arg in args[num_shared:])
    if has_elementwise_body(eqn):
        return is_elementwise(eqn)
    # A `custom_vjp` may not be linear, and then must see the sum of a repeated id's cotangents.
    if eqn.primitive.name != "custom_jvp_call" or len(eqn.outvars) != 1:
        return False
    return any(row_wise(eqn, axis) for axis in _row_axes_after(eqn, args, 0))


def _row_axes_after(eqn: Eqn, args: list[Any], number: int) -> frozenset[int]:
    if eqn.primitive is pool_p:
        return frozenset()
    shape = eqn.outvars[number].aval.shape
    axes = set()
    for position, arg in enumerate(args):
        for row_axis in row_axes_of(arg):
            pairs = axis_pairs(eqn, position, number)
            targets = [target for source, target in pairs if source == row_axis]
            # A reshape may spread the rows over several axes. They are looked up on the longest.
            if targets:
                axes.add(max(targets, key=shape.__getitem__))
    return frozenset(axis for axis in axes if shape[axis] > 1)


def _run(eqn: Eqn, args: list[Any]) -> Sequence[Array]:
    """The results of `eqn` as arrays. A lookup computes only the rows that it reads."""
    if not args or not _picks_few_rows(eqn, row_axes_of(args[0])):
        return plain_step(eqn, args)
    if isinstance(args[0], Table) and args[0].row_axes == {0} and _reads_axis_0(eqn):
        return plain_step(eqn, args)  # It is direct already.
    if eqn.primitive is pool_p:
        return [_pool(eqn, args)]
    lookup = Derived(Application(eqn, args), 0, frozenset())
    return [conform(Rows().of_lookup(lookup), lookup.aval)]


def _picks_few_rows(eqn: Eqn, row_axes: frozenset[int]) -> bool:
    if eqn.primitive is pool_p:
        return any(axis <= eqn.params["mapped"] for axis in row_axes)
    if eqn.primitive.name not in READS or not row_axes:
        return False
    before = eqn.invars[0].aval.shape
    windows = any_windows(eqn)
    sizes = windows.sizes if windows else eqn.outvars[0].aval.shape
    return any(2 * sizes[axis] <= before[axis] for axis in row_axes)


def _reads_axis_0(eqn: Eqn) -> bool:
    if eqn.primitive is pool_p:
        return not eqn.params["mapped"]
    windows = row_windows(eqn)
    return windows is not None and windows.row_axis == 0


def _pool(eqn: Eqn, args: list[Any]) -> Array:
    table, *others = args
    _, entries = split_operands([table, *all_built(others)], eqn.params)
    height = eqn.invars[0].aval.shape[eqn.params["mapped"]]

    def row(is_row: Array, *places: Array) -> Array:
        *members, row_id = places
        picks = dict(enumerate([*members, jnp.minimum(row_id, height - 1)]))
        return Rows().at(table, picks, is_row)

    def rows_at(ids: Array, mapped_axes: Sequence[int], is_row: Array) -> Array:
        members = [jax.lax.broadcasted_iota(ids.dtype, ids.shape, axis) for axis in mapped_axes]
        return jax.vmap(row)(*(array.ravel() for array in (is_row, *members, ids)))

    return conform(pool_computed_rows(eqn, entries, rows_at), eqn.outvars[0].aval)
