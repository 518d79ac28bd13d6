"""An optimizer's update as data: what `reading.py` makes and `evaluation.py` runs.

A `Var` here is a variable of the prelude: one of the update's inputs, a constant, or the result of
one of the prelude's equations.

Seeing a gradient, a table and its state as plain rows, which is all that the kernels know.

A stack of shape `(26, 1000, 8)` is stepped as a table of 26,000 rows, and a grid of shape
`(256, 256, 256)` as a vector. The reshapes cost nothing. The optimizer never sees them, since a
rule may go by a leaf's shape or axes: its update is read at the real shapes.

Running a `Plan`: first its prelude, and then the row programs of all the tables together.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var

from jaxonehot._core import sharding
from jaxonehot._core.arrays import expand, padded
from jaxonehot._core.derivatives import with_value
from jaxonehot._core.sharding import Axes
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import interpret, plain_step
from jaxonehot._jaxpr.row_rules import shape_of
from jaxonehot._kernels import (
    IndexedSlices,
    Merged,
    RowProgram,
    barrier,
    divisible_part,
    is_worth_delivering,
    merge_all_for_update,
    plan_update,
    read_rows_clipped,
    reduce_by_delivery,
    total,
    update_rows,
)
from jaxonehot._rowsparse import RowLayout, RowSparse

_WIDEST_ROW = 2**12
"""A matrix with wider rows is more likely a stack of vectors, and one cell would cost too much."""


def is_of_cells(layout: RowLayout) -> bool:
    """Whether an id stands for one entry of a matrix, whose whole row may be stepped instead."""
    return layout.axes == (0, 1) and len(layout.shape) == 2 and layout.shape[1] <= _WIDEST_ROW


def in_layout(gradient: RowSparse, layout: RowLayout) -> RowSparse:
    """The same gradient with more index axes, or else its cells as whole rows."""
    if set(gradient.index_axes) <= set(layout.axes):
        return gradient._refined(layout)

    def as_whole_rows(cells: RowSparse) -> RowSparse:
        parts = cells._layout.as_whole_rows(cells._parts)
        return RowSparse._of(parts, layout.shape, cells.dtype)

    return gradient._each(as_whole_rows)


def as_rows(array: Array, axes: Sequence[int]) -> Array:
    """`array` with its `axes` made one, which comes first."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    shape = math.prod(array.shape[axis] for axis in axes), *(array.shape[axis] for axis in others)
    order = [axis for axis in (*axes, *others) if array.shape[axis] != 1]
    if order != sorted(order):
        array = jnp.transpose(array, (*axes, *others))
    return array.reshape(shape)


class Source(NamedTuple):
    """An array with a row for each id, which a row program reads or writes."""

    var: Var
    axes: tuple[int, ...]
    """The axes along which its rows lie. They lead, if the array is written."""
    dtype: np.dtype
    """The dtype in which the program takes it, and gives it back."""


class Statistic(NamedTuple):
    """A reduction over all the rows of a function of the gradient, such as its squared norm."""

    gradient: Var
    terms: RowProgram
    """Its result is what one row gives to the reduction. It writes no table."""
    sources: Sequence[Source]
    """The tables that `terms` reads, such as a mask of rows."""
    axes: tuple[int, ...]
    """The axes to reduce, once the terms of the rows are stacked along axis 0."""


class TablePlan(NamedTuple):
    """All that an update does to one table and its state."""

    gradient: Var
    program: RowProgram
    sources: Sequence[Source]
    """The tables that the program's `reads` and `writes` count."""
    shared: Sequence[Var]
    """The program's last operands, which are the same for all rows."""
    written_outputs: Sequence[int]
    """The update's output for each of the program's `writes`."""
    update_output: int | None
    """The output that takes the program's result, as a `RowSparse`."""


class Plan(NamedTuple):
    """An update, split into what has rows and what has none. Outputs are known by position."""

    layouts: Mapping[Var, RowLayout]
    """The layout in which each sparse gradient is stepped. Its index axes lead."""
    prelude: Program
    """The equations that make no rows: counts, rates, statistics and the steps of dense leaves.
    It takes the update's inputs. Its results are whichever variables the caller asks for."""
    statistics: Mapping[Var, Statistic]
    """Each statistic, by its result. Its equation takes its `sources` and its shared operands."""
    tables: Sequence[TablePlan]
    dense_outputs: Mapping[int, Var | Literal]


def evaluate(
    plan: Plan, inputs: Sequence[Array | RowSparse], owners: Sequence[Axes] = ()
) -> list[Array | RowSparse]:
    """The outputs of the update that `plan` was read from.

    `owners` holds the `row_owners` of each input, if they are known.
    """
    owners_of = dict(zip(plan.prelude.invars, owners, strict=False))
    given: dict[Var, Any] = dict(zip(plan.prelude.invars, inputs, strict=True))
    gradients = {var: in_layout(given[var], layout) for var, layout in plan.layouts.items()}
    merged = _merged_for_statistics(plan, gradients)

    def step(eqn: Eqn, operands: list[Any]) -> list[Array]:
        if not eqn.outvars or eqn.outvars[0] not in plan.statistics:
            return plain_step(eqn, operands)
        statistic = plan.statistics[eqn.outvars[0]]
        gradient = gradients[statistic.gradient]
        rows = merged[statistic.gradient]
        is_sum_of_all = eqn.primitive.name == "reduce_sum" and not eqn.outvars[0].aval.ndim
        height = gradient._layout.height
        if is_sum_of_all and len(rows.ids) and not statistic.sources:
            value = _sum_of_all(statistic, gradient, rows, operands)
        else:
            value = _statistic(statistic, eqn, rows, height, operands)
        axes = owners_of.get(statistic.gradient, ())
        if is_worth_delivering(statistic.terms, gradient._parts, height, axes):
            value = with_value(value, _on_owners(statistic, eqn, gradient, axes, operands))
        return [value]

    wanted = list(plan.dense_outputs.values())
    for table in plan.tables:
        wanted += [*(source.var for source in table.sources), *table.shared]
    values = iter(interpret(plan.prelude._replace(outvars=wanted), inputs, step))
    outputs = {position: next(values) for position in plan.dense_outputs}

    updates = []
    for table in plan.tables:
        gradient = gradients[table.gradient]
        parts = gradient._parts
        arrays = [_rows_of(next(values), source) for source in table.sources]
        shared = [next(values) for _ in table.shared]
        count = len(table.program.writes)
        if len(gradient.index_axes) > 1 and count:
            # Without the barrier, XLA may fuse a reshape with a copy of the table, which it then
            # cannot drop. With the gradient behind it too, the barrier comes after the lookups.
            parts, arrays[:count] = barrier((parts, arrays[:count]))
        arguments = table.program, parts, gradient._layout.height, arrays, shared
        updates.append(
            plan_update(*arguments, merged.get(table.gradient), _owners(table, owners_of))
        )

    for table, update, updated in zip(plan.tables, updates, update_rows(updates), strict=True):
        written = zip(table.written_outputs, updated.written, table.sources, strict=False)
        for position, array, source in written:
            outputs[position] = array.reshape(shape_of(source.var))
        if table.update_output is not None:
            assert updated.result is not None
            gradient = gradients[table.gradient]
            # The devices that share a gradient also share its update.
            mesh = jax.sharding.get_abstract_mesh()
            devices = sharding.device_count(mesh, owners_of.get(table.gradient, ()))
            part = IndexedSlices.of(updated.ids, updated.result)
            outputs[table.update_output] = RowSparse._of(
                [divisible_part(part, devices, update.height)],
                gradient.shape,
                gradient.dtype,
                distinct=not update.skips_merge,
                axes=gradient.index_axes,
            )
    return [outputs[position] for position in range(len(outputs))]


def _merged_for_statistics(plan: Plan, gradients: dict[Var, RowSparse]) -> dict[Var, Merged]:
    """The merged gradient of each table that has a statistic."""
    names = list(dict.fromkeys(statistic.gradient for statistic in plan.statistics.values()))
    parts = [gradients[name]._parts for name in names]
    heights = [plan.layouts[name].height for name in names]
    return dict(zip(names, merge_all_for_update(parts, heights), strict=True))


def row_owners(value: Array | RowSparse) -> Axes:
    """The mesh axes that split the rows of `value`. Only an Explicit mesh shows them."""
    if isinstance(value, RowSparse):
        return value._owners
    return sharding.owners_of(jax.typeof(value))


def _owners(table: TablePlan, owners_of: dict[Var, Axes]) -> Axes:
    """The mesh axes that split the rows of all the arrays that `table` writes, if they agree."""
    if not table.program.writes:
        return owners_of.get(table.gradient, ())
    written = [table.sources[write.table] for write in table.program.writes]
    all_axes = {owners_of.get(source.var, ()) for source in written}
    if len(all_axes) == 1:
        return all_axes.pop()
    return ()


def _rows_of(array: Array, source: Source) -> Array:
    return as_rows(jnp.asarray(array, source.dtype), source.axes)


def _sum_of_all(
    statistic: Statistic, gradient: RowSparse, merged: Merged, shared: Sequence[Array]
) -> Array:
    """`_statistic` for its commonest kind, which has a kernel of its own."""
    height = gradient._layout.height
    touched = total(statistic.terms, gradient._parts, height, merged, shared)
    no_id = jnp.full(1, height, merged.ids.dtype)
    (terms,) = statistic.terms.on_rows(no_id, jnp.zeros_like(merged.rows[:1]), [], shared)
    return touched.value + _times(height - touched.num_rows, terms.sum(dtype=terms.dtype))


def _statistic(
    statistic: Statistic, reduction: Eqn, gradient: Merged, height: int, operands: Sequence[Array]
) -> Array:
    """Reduce over all the rows of a table, given that those which are not touched are alike."""

    def reduce(terms: Array) -> Array:
        (result,) = compat.bind(reduction, [terms], axes=statistic.axes)
        return result

    # One more spare place, whose gradient is zero, stands for all the rows that are not touched.
    last = len(gradient.ids)
    ids = padded(gradient.ids, 0, last + 1, height)
    rows = padded(gradient.rows, 0, last + 1, 0)
    tables = map(_rows_of, operands, statistic.sources)
    old = [read_rows_clipped(table, ids) for table in tables]
    (terms,) = statistic.terms.on_rows(ids, rows, old, operands[len(old) :])
    if height == 0:
        return reduce(terms[:0])

    is_touched = ids < height
    num_untouched = height - jnp.sum(gradient.ids < height, dtype=ids.dtype)
    is_term = expand(is_touched, terms.ndim)
    if reduction.primitive.name == "reduce_sum":
        untouched = _times(num_untouched, reduce(terms[last:]))
        return reduce(jnp.where(is_term, terms, 0)) + untouched

    # The other reductions do not mind a repeated term, so the spare places repeat a true one.
    repeated = jnp.where(num_untouched > 0, last, jnp.argmax(is_touched))
    return reduce(jnp.where(is_term, terms, terms[repeated]))


def _on_owners(
    statistic: Statistic, reduction: Eqn, gradient: RowSparse, owners: Axes, operands: list[Array]
) -> Array:
    """The value of `_statistic`, with each touched row reduced by the device that owns it."""

    def reduce(terms: Array, axes: Sequence[int]) -> Array:
        return compat.bind_on_part(reduction, [terms], axes=tuple(axes))[0]

    parts, height = gradient._parts, gradient._layout.height
    tables = list(map(_rows_of, operands, statistic.sources))
    shared = operands[len(tables) :]
    touched = reduce_by_delivery(
        statistic.terms, reduce, statistic.axes, parts, height, owners, tables, shared
    )
    no_id = jnp.full(1, height, parts[0].ids.dtype)
    zeros = jnp.zeros((1, *parts[0].rows.shape[1:]), parts[0].rows.dtype)
    old = [read_rows_clipped(table, no_id) for table in tables]
    untouched = reduce(statistic.terms.on_rows(no_id, zeros, old, shared)[0], statistic.axes)
    num_untouched = height - touched.num_rows
    if reduction.primitive.name == "reduce_sum":
        return touched.value + _times(num_untouched, untouched)
    untouched = jnp.where(num_untouched > 0, untouched, touched.value)
    return reduce(jnp.stack([touched.value, untouched]), [0])


def _times(count: Array, term: Array) -> Array:
    """The sum of `count` copies of `term`. No copies give 0, even of an infinite term."""
    if jnp.issubdtype(term.dtype, jnp.integer):
        return count.astype(term.dtype) * term
    return jnp.where(count > 0, term * count.astype(float), 0).astype(term.dtype)
