"""Reading an optimizer's dense update into a `Plan`. Nothing is computed here."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import Literal, Var

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import id_dtype
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.custom_derivatives import stays_a_call
from jaxonehot._jaxpr.inlining import inline
from jaxonehot._jaxpr.row_rules import is_map
from jaxonehot._jaxpr.row_wise import shape_of
from jaxonehot._kernels import RowProgram, Write
from jaxonehot._optimizers.ownership import Ownership, Refusal, Rows
from jaxonehot._optimizers.plan import Plan, Source, Statistic, TablePlan
from jaxonehot._optimizers.tracing import SparseInput, TracedUpdate
from jaxonehot._optimizers.views import with_whole_rows


def read_update(traced: TracedUpdate) -> Plan:
    """The plan that gives the results of an update on the touched rows alone.

    The touched rows of a table are written into the inputs that its outputs replace.
    """
    heights = {traced.inputs[each.gradient].shape[0] for each in traced.sparse_inputs}
    try:
        return _read(traced, traced.program, heights)
    except Refusal as refusal:
        # Rewriting may change how a sum is rounded, so it is kept for the updates that need it.
        try:
            return _read(traced, with_whole_rows(traced.program, heights), heights)
        except Refusal:
            raise refusal from None  # This one names an operation that the user wrote.


def _read(traced: TracedUpdate, program: Program, heights: Collection[int]) -> Plan:
    update = inline(program, lambda eqn: _must_be_inlined(eqn, heights))
    sparse_inputs = traced.sparse_inputs
    inputs = update.invars
    olds = [None if position is None else inputs[position] for position in traced.replaced]
    names = {inputs[each.gradient]: each.name for each in sparse_inputs}
    owners = Ownership(update, names, _links(update, sparse_inputs, olds))
    for position, name in traced.leaf_names.items():
        _check_owner_of_leaf(owners, names, inputs[position], name)

    # Each output belongs to one table, or else comes from the prelude.
    dense_outputs = {}
    table_outputs: dict[Var, dict[int, tuple[Var, Var]]] = {gradient: {} for gradient in names}
    for position, (old, new) in enumerate(zip(olds, update.outvars, strict=True)):
        table = _owner_of_output(owners, old, new)
        if table is None or (new is old and old not in names):
            dense_outputs[position] = new
        else:
            assert old is not None
            table_outputs[table][position] = old, new

    tables = [_read_table(owners, gradient, table_outputs[gradient]) for gradient in names]
    prelude, statistics = _read_prelude(owners, update)
    return Plan(prelude, statistics, tables, dense_outputs)


def _must_be_inlined(eqn: Eqn, heights: Collection[int]) -> bool:
    if is_map(eqn) and eqn.params["length"] in heights:
        return False  # It may be a map over the rows, which has a rule of its own.
    return _may_hold_rows(eqn, heights) and not stays_a_call(eqn, heights)


def _may_hold_rows(eqn: Eqn, heights: Collection[int]) -> bool:
    shapes = [shape_of(atom) for atom in [*eqn.invars, *eqn.outvars]]
    if eqn.primitive.name in ("cond", "scan"):
        # Inlining these is not free, so a dense leaf whose width is some table's height is spared.
        shapes = [shape[:1] for shape in shapes]
    return any(size in heights for shape in shapes for size in shape)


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


def _check_owner_of_leaf(
    owners: Ownership, table_names: Mapping[Var, str], leaf: Var, name: str
) -> None:
    """A dense leaf must be stepped on all its rows, so no table may own it or its gradient."""
    for rows in owners.owned_rows(leaf):
        table = owners.owner(rows)
        if table is not None and table_names[table] != name:
            owners.refuse(table, None, f"combines its rows with those of {name}")


def _owner_of_output(owners: Ownership, old: Var | None, new: Any) -> Var | None:
    owned = owners.owned_rows(new)
    if old is not None:
        owned += owners.owned_rows(old)
    if not owned:
        return None
    table = owners.owner(owned[0])
    step = owners.step_that_makes(owned[0])
    eqn = None if step is None else step.eqn
    if old is None or shape_of(old) != shape_of(new):
        owners.refuse(table, eqn, "returns rows that replace none of its inputs")
    if any(rows.axis != 0 for rows in owned):
        owners.refuse(table, eqn, "keeps state whose rows do not lie along axis 0")
    return table


def _read_table(
    owners: Ownership, gradient: Var, outputs: Mapping[int, tuple[Var, Var]]
) -> TablePlan:
    """`outputs` holds the old and the new value of each output that the table owns."""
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

    increments = _increments(owners, replacements, updates)
    results = [Rows(increments.get(old, new), 0) for old, new in replacements.items()]
    dtypes = [_dtype_of(new) for new in replacements.values()]
    for update in updates:
        results.append(Rows(update, 0))
        dtypes.append(wide_dtype(_dtype_of(gradient)))

    # An update may widen its state, as a float32 gradient does to a bfloat16 moment.
    sources = {Rows(old, 0): _dtype_of(new) for old, new in replacements.items()}
    writes = [Write(number, old in increments) for number, old in enumerate(replacements)]
    reader = _ProgramReader(owners, gradient, results, sources)
    program = reader.program(dtypes, writes)
    return TablePlan(
        gradient, program, reader.sources, reader.shared, written_outputs, update_output
    )


def _increments(
    owners: Ownership, replacements: Mapping[Var, Var], updates: Sequence[Var]
) -> dict[Var, Var]:
    """The inputs that are only added to, with what is added. A scatter-add spares reading them."""
    increments = {}
    for old, new in replacements.items():
        increment = _increment(owners, old, new)
        if increment is not None:
            increments[old] = increment
    results = [increments.get(old, new) for old, new in replacements.items()]
    _, read = owners.ancestry(Rows(var, 0) for var in [*results, *updates])
    return {old: increment for old, increment in increments.items() if Rows(old, 0) not in read}


def _increment(owners: Ownership, old: Var, new: Var) -> Var | None:
    """`x`, if `new` is `old + x`."""
    step = owners.step_that_makes(Rows(new, 0))
    if step is None or step.eqn.primitive.name != "add":
        return None
    if _dtype_of(old) != wide_dtype(_dtype_of(old)):
        return None  # A 16-bit sum is left to the program, which rounds it as the dense step does.
    left, right = step.eqn.invars
    if shape_of(left) != shape_of(right):
        return None
    if left is old:
        return right
    if right is old:
        return left
    return None


def _read_prelude(owners: Ownership, update: Program) -> tuple[Program, dict[Var, Statistic]]:
    """The equations that make no rows, and what the statistics among them need."""
    eqns = []
    statistics = {}
    for eqn in update.eqns:
        if reduced := owners.reduced_rows(eqn):
            gradient = owners.owner(reduced)
            assert gradient is not None
            reader = _ProgramReader(owners, gradient, [reduced], {})
            terms = reader.program([_dtype_of(reduced.var)], [])
            statistics[eqn.outvars[0]] = Statistic(gradient, terms, reader.sources, reduced.axis)
            tables = [source.var for source in reader.sources]
            eqns.append(eqn.replace(invars=[*tables, *reader.shared]))
        elif not any(map(owners.owned_rows, eqn.outvars)):
            eqns.append(eqn)
    return update._replace(eqns=eqns, outvars=[]), statistics


class _ProgramReader:
    """Finds what some rows are computed from, and traces their computation for one row.

    Args:
        owners: The ownership of the update.
        gradient: The table's gradient.
        results: The rows to compute.
        written: The arrays that will be written, with their new dtypes. They come first in
            `sources`, whether or not they are read.
    """

    def __init__(
        self,
        owners: Ownership,
        gradient: Var,
        results: Sequence[Rows],
        written: Mapping[Rows, np.dtype],
    ) -> None:
        self._gradient = Rows(gradient, 0)
        self._results = results
        self._steps, origins = owners.ancestry(results)
        self._read = [rows for rows in origins if rows != self._gradient]
        self._dtypes = dict(written)
        for rows in self._read:
            self._dtypes.setdefault(rows, _dtype_of(rows.var))

        self.sources = [Source(rows.var, rows.axis, dtype) for rows, dtype in self._dtypes.items()]
        operands = [operand for step in self._steps for operand in step.operands]
        self.shared = list(dict.fromkeys(x for x in operands if isinstance(x, Var)))

    def program(self, result_dtypes: Sequence[np.dtype], writes: Sequence[Write]) -> RowProgram:
        def on_one_row(row_id: Array, *operands: Array) -> list[Array]:
            results = self._compute(row_id, operands)
            return [_cast(*pair) for pair in zip(results, result_dtypes, strict=True)]

        gradient = self._gradient.var
        operands = [
            jax.ShapeDtypeStruct((), id_dtype(shape_of(gradient)[0])),
            _row_type(self._gradient, wide_dtype(_dtype_of(gradient))),
            *(_row_type(rows, self._dtypes[rows]) for rows in self._read),
            *(var.aval for var in self.shared),
        ]
        reads = [list(self._dtypes).index(rows) for rows in self._read]
        return RowProgram.trace(on_one_row, operands, reads, writes)

    def _compute(self, row_id: Array, operands: Sequence[Array]) -> list[Array]:
        given = [self._gradient, *self._read]
        values: dict[Rows | Var, Array] = {}
        for rows, row in zip(given, operands[: len(given)], strict=True):
            values[rows] = _cast(row, _dtype_of(rows.var))
        values.update(zip(self.shared, operands[len(given) :], strict=True))

        def value_of(operand: Any) -> Any:
            if isinstance(operand, Literal):
                return operand.val
            return values[operand]

        for step in self._steps:
            # An error about the row program can then name the part of the optimizer at fault.
            source = source_info_util.user_context(step.eqn.source_info.traceback)
            with source, step.eqn.ctx.manager:
                results = step.rule.on_one_row(row_id, list(map(value_of, step.operands)))
            values.update(zip(step.results, results, strict=True))
        return [values[rows] for rows in self._results]


def _dtype_of(atom: Any) -> np.dtype:
    return atom.aval.dtype


def _row_type(rows: Rows, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    shape = list(shape_of(rows.var))
    del shape[rows.axis]
    return jax.ShapeDtypeStruct(tuple(shape), dtype)


def _cast(row: Array, dtype: np.dtype) -> Array:
    if row.dtype == dtype:
        return row
    return lax.convert_element_type(row, dtype)
