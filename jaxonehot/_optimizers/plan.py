"""An optimizer's update as data, which `planner.py` makes, and the code that runs it.

A plan runs in two stages: first its prelude, and then the row programs of all tables together.
A `Var` here is a variable of the prelude: one of the update's inputs, a constant, or the result of
one of the prelude's equations.

The kernels know only plain rows. So a stack of shape `(26, 1000, 8)` is stepped as a table of
26,000 rows, and a grid of shape `(256, 256, 256)` as a vector. The reshapes cost nothing. The
optimizer never sees them, since a rule may go by a leaf's shape: it is traced at the real shapes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal, Var

from jaxonehot._core import sharding
from jaxonehot._core.arrays import expand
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
from jaxonehot._kernels.row_program import TableUpdate, Total, Updated
from jaxonehot._rowsparse import RowLayout, RowSparse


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


class UpdatePlan(NamedTuple):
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
    plan: UpdatePlan, inputs: Sequence[Array | RowSparse], owners: Sequence[Axes] = ()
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
        var = statistic.gradient
        axes = owners_of.get(var, ())
        return [_statistic(statistic, eqn, operands, gradients[var], merged[var], axes)]

    # The prelude gives the dense outputs, and then the operands of each table's row program.
    wanted = list(plan.dense_outputs.values())
    for table in plan.tables:
        wanted += [*(source.var for source in table.sources), *table.shared]
    values = iter(interpret(plan.prelude._replace(outvars=wanted), inputs, step))
    outputs = {position: next(values) for position in plan.dense_outputs}

    updates = []
    for table in plan.tables:
        var = table.gradient
        axes = _owners(table, owners_of)
        updates.append(_table_update(table, values, gradients[var], merged.get(var), axes))

    for table, update, updated in zip(plan.tables, updates, update_rows(updates), strict=True):
        written = zip(table.written_outputs, updated.written, table.sources, strict=False)
        for position, array, source in written:
            outputs[position] = array.reshape(shape_of(source.var))
        if table.update_output is not None:
            gradient, axes = gradients[table.gradient], owners_of.get(table.gradient, ())
            outputs[table.update_output] = _sparse_update(update, updated, gradient, axes)
    return [outputs[position] for position in range(len(outputs))]


def _table_update(
    table: TablePlan,
    values: Iterator[Array],
    gradient: RowSparse,
    merged: Merged | None,
    owners: Axes,
) -> TableUpdate:
    """What the kernel needs to step one table. Its operands are the next of `values`."""
    parts = gradient._parts
    arrays = [_rows_of(next(values), source) for source in table.sources]
    shared = [next(values) for _ in table.shared]
    count = len(table.program.writes)
    if len(gradient.index_axes) > 1 and count:
        # Without the barrier, XLA may fuse a reshape with a copy of the table, which it then
        # cannot drop. With the gradient behind it too, the barrier comes after the lookups.
        # XLA drops what is unused, and a back end may use either form of the gradient.
        parts, merged, arrays[:count] = barrier((parts, merged, arrays[:count]))
    height = gradient._layout.height
    return plan_update(table.program, parts, height, arrays, shared, merged, owners)


def _sparse_update(
    update: TableUpdate, updated: Updated, gradient: RowSparse, owners: Axes
) -> RowSparse:
    """The result of a row program, as the update that takes the place of `gradient`."""
    assert updated.result is not None
    # The devices that share a gradient also share its update.
    devices = sharding.device_count(jax.sharding.get_abstract_mesh(), owners)
    part = divisible_part(IndexedSlices.of(updated.ids, updated.result), devices, update.height)
    distinct = not update.skips_merge
    return RowSparse._of([part], gradient.shape, gradient.dtype, distinct, gradient.index_axes)


def _merged_for_statistics(plan: UpdatePlan, gradients: dict[Var, RowSparse]) -> dict[Var, Merged]:
    """The merged gradient of each table that has a statistic."""
    names = list(dict.fromkeys(statistic.gradient for statistic in plan.statistics.values()))
    parts = [gradients[name]._parts for name in names]
    heights = [plan.layouts[name].height for name in names]
    return dict(zip(names, merge_all_for_update(parts, heights), strict=True))


def _statistic(
    statistic: Statistic,
    reduction: Eqn,
    operands: Sequence[Array],
    gradient: RowSparse,
    merged: Merged,
    owners: Axes,
) -> Array:
    """Reduce over all the rows of a table: the touched ones, and then the rest, which are alike."""

    def reduce(terms: Array, axes: Sequence[int]) -> Array:
        return compat.bind_on_part(reduction, [terms], axes=tuple(axes))[0]

    program, axes = statistic.terms, statistic.axes
    parts, height = gradient._parts, gradient._layout.height
    tables = list(map(_rows_of, operands, statistic.sources))
    shared = operands[len(tables) :]
    is_sum = reduction.primitive.name == "reduce_sum"

    def terms_of(ids: Array, rows: Array) -> Array:
        old = [read_rows_clipped(table, ids) for table in tables]
        return program.on_rows(ids, rows, old, shared)[0]

    # One row with a gradient of zero stands for all those that are not touched.
    no_id = jnp.full(1, height, merged.ids.dtype)
    zeros = jnp.zeros((1, *merged.rows.shape[1:]), merged.rows.dtype)
    untouched = reduce(terms_of(no_id, zeros), axes)

    def with_untouched(touched: Total) -> Array:
        count = height - touched.num_rows
        if is_sum:
            return touched.value + _times(count, untouched)
        # The other reductions do not mind a repeated term.
        other = jnp.where(count > 0, untouched, touched.value)
        return reduce(jnp.stack([touched.value, other]), [0])

    if is_sum and not untouched.ndim and len(merged.ids) and not tables:
        # A plain sum, such as a squared norm, is the commonest kind, and has a kernel of its own.
        touched = total(program, parts, height, merged, shared)
    else:
        # The derivative of a maximum over no places at all would be NaN.
        ids, rows = merged if len(merged.ids) else (no_id, zeros)
        terms, is_row = terms_of(ids, rows), ids < height
        neutral = reduce(jnp.zeros(0, terms.dtype), [0])
        terms = jnp.where(expand(is_row, terms.ndim), terms, neutral)
        touched = Total(reduce(terms, axes), is_row.sum(dtype=ids.dtype))
    value = with_untouched(touched)

    if not is_worth_delivering(program, parts, height, owners):
        return value
    # Each device can reduce the rows that it owns. That has no derivative, so `value` gives one.
    touched = reduce_by_delivery(program, reduce, axes, parts, height, owners, tables, shared)
    return with_value(value, with_untouched(touched))


def _times(count: Array, term: Array) -> Array:
    """The sum of `count` copies of `term`. No copies give 0, even of an infinite term."""
    if jnp.issubdtype(term.dtype, jnp.integer):
        return count.astype(term.dtype) * term
    return jnp.where(count > 0, term * count.astype(float), 0).astype(term.dtype)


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


# Seeing a gradient, a table and its state as plain rows.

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


def _rows_of(array: Array, source: Source) -> Array:
    """`array` as a plain table: the axes of `source` are made one, which comes first."""
    array, axes = jnp.asarray(array, source.dtype), source.axes
    others = [axis for axis in range(array.ndim) if axis not in axes]
    shape = math.prod(array.shape[axis] for axis in axes), *(array.shape[axis] for axis in others)
    # Moving an axis of size 1 moves no data, so the reshape alone can do that.
    order = [axis for axis in (*axes, *others) if array.shape[axis] != 1]
    if order != sorted(order):
        array = jnp.transpose(array, (*axes, *others))
    return array.reshape(shape)
