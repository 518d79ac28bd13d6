"""Reading an optimizer's dense update into a `UpdatePlan`. Nothing is computed here.

The update is first made one flat list of equations. `RowAxes` then says which of them make rows of
which table. Those become that table's row program, and all the others become the prelude.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import id_dtype
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.custom_derivatives import stays_a_call
from jaxonehot._jaxpr.row_rules import axes_other_than, is_map, shape_of
from jaxonehot._kernels import RowProgram, Write
from jaxonehot._optimizers import cache
from jaxonehot._optimizers.plan import Source, Statistic, TablePlan, UpdatePlan, is_of_cells
from jaxonehot._optimizers.row_axes import RowAxes, SparseTable
from jaxonehot._optimizers.row_steps import IndexAxes, Refusal, Rows, row_at
from jaxonehot._optimizers.tracing import SparseInput, TracedUpdate
from jaxonehot._optimizers.views import has_views, without_views
from jaxonehot._rowsparse import RowLayout


def read_update(traced: TracedUpdate) -> UpdatePlan:
    """The plan that gives the results of an update on the touched rows alone.

    The touched rows of a table are written into the inputs that its outputs replace.
    """

    def key() -> Hashable:
        roles = traced.sparse_inputs, traced.leaf_names.items(), traced.replaced
        return cache.key_of_program(traced.program), *map(tuple, roles)

    return cache.cached(key, lambda: _read_in_any_layout(traced))


def _read_in_any_layout(traced: TracedUpdate) -> UpdatePlan:
    """The plan for the rows that each gradient names, or failing that, for whole rows."""
    tables = [SparseTable(each.name, each.layout.leading) for each in traced.sparse_inputs]
    sizes = {size for table in tables for size in table.sizes}
    # A call that holds no rows stays as it is, and runs in the prelude.
    must_be_inlined = lambda eqn: _must_be_inlined(eqn, sizes)
    update = inline(traced.program, must_be_inlined)
    index_shapes = {table.layout.index_shape for table in tables}
    index_shapes |= {
        each.layout.shape[:1] for each in traced.sparse_inputs if is_of_cells(each.layout)
    }
    if has_views(update, index_shapes):
        update = inline(without_views(update, index_shapes), must_be_inlined)

    gradients = {update.invars[each.gradient]: each for each in traced.sparse_inputs}
    by_gradient = dict(zip(gradients, tables, strict=True))
    while True:
        try:
            return _read(traced, update, by_gradient)
        except Refusal as refusal:
            # A rule that works along the rows of a matrix steps the whole row of each cell.
            if refusal.table is None or not is_of_cells(gradients[refusal.table].layout):
                raise
            name, layout = by_gradient[refusal.table]
            if layout.axes == (0,):
                raise  # Whole rows have been tried already.
            by_gradient[refusal.table] = SparseTable(name, RowLayout(layout.shape))


def _read(traced: TracedUpdate, update: Program, tables: Mapping[Var, SparseTable]) -> UpdatePlan:
    inputs = update.invars
    olds = [None if position is None else inputs[position] for position in traced.replaced]
    row_axes = RowAxes(update, tables, _links(update, traced.sparse_inputs, olds))
    for position, name in traced.leaf_names.items():
        # A dense leaf must be stepped on all its rows, so no table may own it or its gradient.
        for owner in row_axes.tables_of(inputs[position]):
            if tables[owner].name != name:
                row_axes.refuse(owner, None, f"combines its rows with those of {name}")

    # Each output belongs to one table, or else comes from the prelude.
    dense_outputs = {}
    table_outputs: dict[Var, dict[int, tuple[Var, Var]]] = {gradient: {} for gradient in tables}
    for position, (old, new) in enumerate(zip(olds, update.outvars, strict=True)):
        table = _owner_of_output(row_axes, old, new)
        if table is None or (new is old and old not in tables):
            dense_outputs[position] = new
        else:
            assert old is not None
            table_outputs[table][position] = old, new

    layouts = {gradient: table.layout for gradient, table in tables.items()}
    table_plans = [_read_table(row_axes, gradient, table_outputs[gradient]) for gradient in tables]
    prelude, statistics = _read_prelude(row_axes, update)
    return UpdatePlan(layouts, prelude, statistics, table_plans, dense_outputs)


def _must_be_inlined(eqn: Eqn, heights: Collection[int]) -> bool:
    if is_map(eqn) and eqn.params["length"] in heights:
        return False  # It may be a map over the rows, which has a rule of its own.
    return _may_hold_rows(eqn, heights) and not stays_a_call(eqn, heights)


def _may_hold_rows(eqn: Eqn, heights: Collection[int]) -> bool:
    shapes = [shape_of(atom) for atom in [*eqn.invars, *eqn.outvars]]
    if eqn.primitive.name in ("cond", "scan"):
        # Inlining these is not free, so a dense leaf whose width is some table's height is spared.
        shapes = list(map(_up_to_first_long_axis, shapes))
    return any(size in heights for shape in shapes for size in shape)


def _up_to_first_long_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, up to and with its first axis whose size is not 1."""
    count = next((axis + 1 for axis, size in enumerate(shape) if size != 1), len(shape))
    return shape[:count]


def _links(
    update: Program, sparse_inputs: Sequence[SparseInput], olds: Sequence[Var | None]
) -> list[tuple[Var, Var]]:
    """A value shares its rows with what replaces it, and a gradient with its table."""
    links = []
    for old, new in zip(olds, update.outvars, strict=True):
        if old is not None and new is not old and not isinstance(new, Literal):
            links.append((old, new))
    for each in sparse_inputs:
        if each.table is not None:
            links.append((update.invars[each.gradient], update.invars[each.table]))
    return links


def _owner_of_output(row_axes: RowAxes, old: Var | None, new: Any) -> Var | None:
    """The table whose rows the output `new` holds, if any. It replaces the input `old`."""
    both = [new] if old is None else [new, old]
    table = next((owner for atom in both for owner in row_axes.tables_of(atom)), None)
    if table is None:
        return None
    maker = row_axes.maker(new)
    if old is None or shape_of(old) != shape_of(new):
        row_axes.refuse(table, maker, "returns rows that replace none of its inputs")
    if not row_axes.has_rows_in_place(table, *both):
        row_axes.refuse(table, maker, "keeps state whose rows do not lie along axis 0")
    return table


def _read_table(
    row_axes: RowAxes, gradient: Var, outputs: Mapping[int, tuple[Var, Var]]
) -> TablePlan:
    """The plan for one table.

    `outputs` holds the old and the new value of each output that the table owns.
    """
    replacements = {}
    written_outputs = []
    updates = []  # It holds the output that replaces the gradient, if there is one.
    update_output = None
    for position, (old, new) in outputs.items():
        if old is gradient:
            updates.append(new)
            update_output = position
        else:
            replacements[old] = new
            written_outputs.append(position)

    axes = row_axes.tables[gradient].axes
    increments = _increments(row_axes, axes, replacements, updates)
    results = [Rows(increments.get(old, new), axes) for old, new in replacements.items()]
    types = [_row_type(Rows(new, axes), _dtype_of(new)) for new in replacements.values()]
    for update in updates:
        results.append(Rows(update, axes))
        types.append(_gradient_type(row_axes, gradient))

    # An update may widen its state, as a float32 gradient does to a bfloat16 moment.
    sources = {Rows(old, axes): _dtype_of(new) for old, new in replacements.items()}
    writes = [Write(number, old in increments) for number, old in enumerate(replacements)]
    reader = _ProgramReader(row_axes, gradient, results, sources)
    program = reader.program(types, writes)
    return TablePlan(
        gradient, program, reader.sources, reader.shared, written_outputs, update_output
    )


def _increments(
    row_axes: RowAxes, axes: IndexAxes, replacements: Mapping[Var, Var], updates: Sequence[Var]
) -> dict[Var, Var]:
    """The inputs that are only added to, with what is added. A scatter-add spares reading them."""
    increments = {}
    for old, new in replacements.items():
        increment = _increment(row_axes.maker(new), old)
        if increment is not None:
            increments[old] = increment
    # If the program reads an input for another purpose, nothing is spared by adding to it.
    results = [increments.get(old, new) for old, new in replacements.items()]
    _, read = row_axes.ancestry(Rows(var, axes) for var in [*results, *updates])
    return {old: increment for old, increment in increments.items() if Rows(old, axes) not in read}


def _increment(eqn: Eqn | None, old: Var) -> Var | None:
    """`x`, if `eqn` is `old + x`."""
    if eqn is None or eqn.primitive.name != "add":
        return None
    if _dtype_of(old) != wide_dtype(_dtype_of(old)):
        return None  # A 16-bit sum is left to the program, which rounds it as the dense step does.
    left, right = eqn.invars
    if shape_of(left) != shape_of(right):
        return None
    if left is old:
        return right
    if right is old:
        return left
    return None


def _read_prelude(row_axes: RowAxes, update: Program) -> tuple[Program, dict[Var, Statistic]]:
    """The equations that make no rows, and what the statistics among them need."""
    eqns = []
    statistics = {}
    for eqn in update.eqns:
        if reduced := row_axes.reduced_rows(eqn):
            gradient = row_axes.tables_of(reduced.var)[0]
            reader = _ProgramReader(row_axes, gradient, [reduced], {})
            terms = reader.program([_row_type(reduced, _dtype_of(reduced.var))], [])
            # The terms of the rows will be stacked along a new axis 0, which is always reduced.
            within_a_row = axes_other_than(reduced.axes, len(shape_of(reduced.var)))  # type: ignore[arg-type]
            axes = [1 + at for at, axis in enumerate(within_a_row) if axis in eqn.params["axes"]]
            statistics[eqn.outvars[0]] = Statistic(gradient, terms, reader.sources, (0, *axes))
            tables = [source.var for source in reader.sources]
            eqns.append(eqn.replace(invars=[*tables, *reader.shared]))
        elif not any(map(row_axes.tables_of, eqn.outvars)):
            eqns.append(eqn)
    return update._replace(eqns=eqns, outvars=[]), statistics


class _ProgramReader:
    """Finds what some rows are computed from, and traces their computation for one row.

    Args:
        row_axes: Which values of the update are rows of which table.
        gradient: The table's gradient.
        results: The rows to compute.
        written: The arrays that will be written, with their new dtypes. They come first in
            `sources`, whether or not they are read.
    """

    def __init__(
        self,
        row_axes: RowAxes,
        gradient: Var,
        results: Sequence[Rows],
        written: Mapping[Rows, np.dtype],
    ) -> None:
        self._table = row_axes.tables[gradient]
        self._gradient = Rows(gradient, self._table.axes)
        self._gradient_type = _gradient_type(row_axes, gradient)
        self._results = results
        self._steps, origins = row_axes.ancestry(results)

        # Beside the gradient, the steps start from rows of three kinds.
        self._read: list[Rows] = []
        """These are read from an array, as a row of the state is."""
        self._counts: list[Rows] = []
        """These are rows of a reshaped `arange`, and are computed from the id."""
        self._picked: list[Rows] = []
        """These lack an index axis, as a rate for each table of a stack does. Rows share them."""
        for rows in origins:
            if None in rows.axes:
                self._picked.append(rows)
            elif row_axes.counts_its_entries(rows.var) and self._lies_in_front(rows):
                self._counts.append(rows)
            elif rows != self._gradient:
                self._read.append(rows)

        self._dtypes = dict(written)
        for rows in self._read:
            self._dtypes.setdefault(rows, _dtype_of(rows.var))
        self.sources = [
            Source(rows.var, tuple(axis for axis in rows.axes if axis is not None), dtype)
            for rows, dtype in self._dtypes.items()
        ]
        operands = [operand for step in self._steps for operand in step.operands]
        operands += [rows.var for rows in self._picked]
        self.shared = list(dict.fromkeys(x for x in operands if isinstance(x, Var)))

    def _lies_in_front(self, rows: Rows) -> bool:
        index_shape = self._table.layout.index_shape
        has_index_shape = shape_of(rows.var)[: len(index_shape)] == index_shape
        return has_index_shape and rows.axes == self._table.axes

    def program(self, types: Sequence[jax.ShapeDtypeStruct], writes: Sequence[Write]) -> RowProgram:
        """The program whose results have these types."""

        def on_one_row(row_id: Array, *operands: Array) -> list[Array]:
            return list(map(_as_type, self._compute(row_id, operands), types))

        operands = [
            jax.ShapeDtypeStruct((), id_dtype(self._table.layout.height)),
            self._gradient_type,
            *(_row_type(rows, self._dtypes[rows]) for rows in self._read),
            *(var.aval for var in self.shared),
        ]
        reads = [list(self._dtypes).index(rows) for rows in self._read]

        def trace() -> RowProgram:
            # The rule of a primitive may call a function that JAX has put under `jit`.
            return RowProgram.trace(on_one_row, operands, reads, writes).without_calls()

        def key() -> Hashable:
            inputs = [self._gradient, *self._read, *self.shared, *self._counts, *self._picked]
            inputs += [rows.var for rows in self._picked]
            steps = cache.key_of_steps(inputs, self._steps, self._results)
            # Unless the program needs the sizes, tables of different heights can share it.
            needs_places = self._picked or any(step.needs_id for step in self._steps)
            sizes = self._table.sizes if needs_places else None
            return steps, sizes, *map(tuple, [operands, types, reads, writes])

        return cache.cached(key, trace)

    def _compute(self, row_id: Array, operands: Sequence[Array]) -> list[Array]:
        """The rows of the results, for the operands of the row program."""
        given = [self._gradient, *self._read]
        values: dict[Rows | Var, Array] = {}
        for rows, row in zip(given, operands[: len(given)], strict=True):
            values[rows] = _as_type(row, _row_type(rows, _dtype_of(rows.var)))
        values.update(zip(self.shared, operands[len(given) :], strict=True))

        places = _places(row_id, self._table.sizes)
        values.update({rows: row_at(values[rows.var], rows.axes, places) for rows in self._picked})
        values.update({rows: _row_of_a_count(rows, row_id) for rows in self._counts})

        def value_of(operand: Any) -> Any:
            if isinstance(operand, Literal):
                return operand.val
            return values[operand]

        for step in self._steps:
            # An error about the row program can then name the part of the optimizer at fault.
            source = source_info_util.user_context(step.eqn.source_info.traceback)
            with source, step.eqn.ctx.manager:
                results = step.on_one_row(places, list(map(value_of, step.operands)))
            values.update(zip(step.results, results, strict=True))
        return [values[rows] for rows in self._results]


def _places(row_id: Array, sizes: Sequence[int]) -> list[Array]:
    """`RowLayout.places` by primitives alone, since a row program holds no calls."""
    places = []
    for size in reversed(sizes[1:]):
        divisor = np.array(max(size, 1), row_id.dtype)
        places.append(lax.rem(row_id, divisor))
        row_id = lax.div(row_id, divisor)
    return [row_id, *reversed(places)]


def _row_of_a_count(rows: Rows, row_id: Array) -> Array:
    """One row of a reshaped `arange`, with no division, which the native core lacks."""
    dtype = _dtype_of(rows.var)
    size = math.prod(rows.row_shape)
    numbers = lax.convert_element_type(row_id, dtype)
    if size != 1:
        numbers = numbers * np.array(size, dtype) + lax.iota(dtype, size)
    return lax.reshape(numbers, rows.row_shape)


def _dtype_of(atom: Any) -> np.dtype:
    return atom.aval.dtype


def _row_type(rows: Rows, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(rows.row_shape, dtype)


def _gradient_type(row_axes: RowAxes, gradient: Var) -> jax.ShapeDtypeStruct:
    row_shape = row_axes.tables[gradient].layout.row_shape
    return jax.ShapeDtypeStruct(row_shape, wide_dtype(_dtype_of(gradient)))


def _as_type(row: Array, like: jax.ShapeDtypeStruct) -> Array:
    """`row` in the dtype and shape of `like`. The shapes differ at most by axes of size 1."""
    if row.shape != like.shape:
        row = lax.reshape(row, like.shape)
    if row.dtype != like.dtype:
        row = lax.convert_element_type(row, like.dtype)
    return row
