"""A sum of rows: the transpose of some lookups, with no table of zeros under it.

The gradient of `table[a].sum() + table[b].sum()` is a `SumOfRows` with one `Term` for each lookup.
At the end it becomes a `RowSparse`. Until then, a row-wise operation runs on the rows of each term:

    scatter(ids, rows) * tanh(table)      is      scatter(ids, rows * tanh(table[ids]))

The ids stay the same, which a shared `RowSelection` records. So the terms that a residual
connection brings together add up row by row. Each layer's gradient reads the layers below it at
those ids, and a `RowReader` computes them once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import (
    in_shares,
    on_every_device,
    owners_of,
    partitioned,
    spec_of,
    vary_like,
)
from jaxonehot._jaxpr import compat, tracers
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import has_bodies
from jaxonehot._jaxpr.custom_derivatives import row_wise_with_derivative
from jaxonehot._jaxpr.interpreter import conform, interpret, trace
from jaxonehot._jaxpr.rebuilding import SumRepresentation
from jaxonehot._jaxpr.row_rules import axes_other_than, is_known_less
from jaxonehot._kernels import IndexedSlices, is_worth_exchanging
from jaxonehot._rowsparse import RowLayout, RowSparse
from jaxonehot._sparsify.pushdown import entries_at, lazily
from jaxonehot._sparsify.thunks import DelayedEqn, Lazy, LookupTable, Thunk

IndexAxes = Mapping[int, int]
"""Some axes of a value, each with the number of the term's index axis that runs along it."""


# Reading other values at the ids of a term.


class RowSelection:
    """The identity of a list of ids. Terms that share one have the same ids, in the same order."""

    def __init__(self) -> None:
        self._home = tracers.current_trace()
        self._reader: RowReader | None = None

    @property
    def is_at_home(self) -> bool:
        """Whether what is computed now lives as long as the ids. In a loop's body it does not."""
        return self._home is tracers.current_trace()

    def reader(self, ids: Array, layout: RowLayout) -> "RowReader":
        if self._reader is None:
            self._reader = RowReader(ids, layout)
        return self._reader


class RowReader:
    """Computes the rows of any value at some ids. The ids lie along axis 0 of each result."""

    def __init__(self, ids: Array, layout: RowLayout) -> None:
        ids = ids.ravel()
        self.is_row = ids < layout.height
        self._places = layout.places(jnp.minimum(ids, layout.height - 1))
        self._done: dict[Any, tuple[Array, Any]] = {}

    def rows_of(self, value: Any, axes: IndexAxes) -> Array:
        """The entries of `value` at the ids, which index it along `axes`."""
        key = id(value), *sorted(axes.items())
        if key not in self._done:
            # The value is kept too, so that no other object can take its `id`.
            self._done[key] = self._compute(value, axes), value
        return self._done[key][0]

    def _compute(self, value: Any, axes: IndexAxes) -> Array:
        if isinstance(value, Thunk) and (sources := operand_axes(value.eqn, axes)):
            return self.through(value, axes, sources, {})
        places = {axis: self._places[number] for axis, number in axes.items()}
        return entries_at(value, places, self.is_row)

    def through(
        self, thunk: Thunk, axes: IndexAxes, sources: list[IndexAxes], given: Mapping[int, Array]
    ) -> Array:
        """The rows of a row-wise `thunk`. Those of its operands are read, unless `given`."""
        rows = {
            position: given[position] if position in given else self.rows_of(arg, source)
            for position, (arg, source) in enumerate(zip(thunk.args, sources, strict=True))
            if source
        }

        # For one id, each operand is replaced by one that has its row everywhere. The pushdown then
        # runs the equation on that row, along any number of axes.
        def entry(places: list[Array], is_row: Array, rows: dict[int, Array]) -> Array:
            args = list(thunk.args)
            for position, row in rows.items():
                args[position] = repeated(row, thunk.eqn.invars[position].aval, sources[position])
            delayed = DelayedEqn(thunk.eqn, args, fixed_axes=thunk.delayed.fixed_axes)
            picks = {axis: places[number] for axis, number in axes.items()}
            return entries_at(Thunk(delayed, thunk.number), picks, is_row)

        # Replaying a trace leaves out the arithmetic on places that no row depends on.
        operands = self._places, self.is_row, rows
        program, _ = trace(jax.vmap(entry), *operands)
        return interpret(program, jax.tree.leaves(operands))[0]


def repeated(row: Array, aval: Any, axes: Collection[int]) -> Any:
    """A thunk with the shape of `aval`, which has `row` at every place along `axes`."""
    row_axes = axes_other_than(axes, aval.ndim)
    return lazily(lambda row: lax.broadcast_in_dim(row, aval.shape, row_axes), LookupTable(row))


def operand_axes(eqn: Eqn, axes: IndexAxes) -> list[IndexAxes] | None:
    """If `eqn` treats rows alone along all these axes of its results, those of each operand."""
    if eqn.primitive.name in compat.PLACEMENTS:
        before, after = (x.aval.sharding.mesh for x in (eqn.invars[0], eqn.outvars[0]))
        if before.explicit_axes != after.explicit_axes:
            return None  # The ids would have to change their mesh too.
    if has_bodies(eqn) and compat.operation_name(eqn) != "custom_jvp_call":
        return None  # It may hold a `custom_vjp` rule, which `pushdown.py` has to judge.
    sources: list[dict[int, int]] = [{} for _ in eqn.invars]
    for axis, number in axes.items():
        rule = row_wise_with_derivative(eqn, axis)
        if rule is None:
            return None
        for source, operand_axis in zip(sources, rule.operand_axes, strict=True):
            if operand_axis is not None:
                source[int(operand_axis)] = number
    return list(sources)


# Terms and their sums.


MOST_TERMS = 4
"""An operation runs on each term. Any more than this along the same axes are joined first."""

MOST_KEPT_TERMS = 128
"""No sum holds more, since a program can double its terms in each layer by only copying them."""


@dataclasses.dataclass(frozen=True)
class Term:
    """The rows of one lookup, and the axes that it indexed."""

    part: IndexedSlices
    axes: tuple[int, ...]
    selection: RowSelection = dataclasses.field(default_factory=RowSelection, compare=False)

    def rows(self) -> Array:
        """The row of each id, along axis 0."""
        return self.part.row_per_id().reshape(self.part.ids.size, *self.part.rows.shape[1:])

    def whole(self) -> "Term":
        """The same term on every device. Only sums, casts and scalings take one that is split."""
        if not any(any(spec_of(array)) for array in jax.tree.leaves(self.part)):
            return dataclasses.replace(self, part=on_every_device(self.part))
        return dataclasses.replace(self, part=replicated(lambda part: part, self.part))


# What maps over the arrays of a term may change its ids, and so gives it a new selection.
jax.tree_util.register_dataclass(Term, ["part"], ["axes"], drop_fields=["selection"])

Terms = tuple[Term, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class SumOfRows(Lazy):
    """An array of type `aval` that is zero but for the rows of its terms, which add.

    A cast changes `aval` alone, so that the rows are rounded only once.
    """

    terms: Terms
    aval: Any
    original: Thunk | None = None
    """The equation that it stands for, if that is as good a way to build it."""

    def build(self) -> Array:
        if self.original:
            return self.original.build()
        arrays = [
            self._row_sparse([term.part for term in terms], axes).todense()
            for axes, terms in itertools.groupby(self.terms, lambda term: term.axes)
        ]
        zeros = lambda: jnp.zeros(self.aval.shape, self.aval.dtype)
        return conform(functools.reduce(jnp.add, arrays) if arrays else zeros(), self.aval)

    def compact(self) -> "SumOfRows":
        """The same sum in a few terms, none of which has more ids than its table has rows."""
        # The result is cached only where it lives as long as the ids, so not inside a loop.
        if all(term.selection.is_at_home for term in self.terms):
            return self._compact
        return _compacted(self)

    @functools.cached_property
    def _compact(self) -> "SumOfRows":
        return _compacted(self)

    @property
    def latest_terms(self) -> Terms:
        """The compacted terms, if an operation has asked for those, and otherwise its own.

        The results of that operation have the ids of the compacted terms, and so add to them row by
        row.
        """
        return vars(self).get("_compact", self).terms

    def as_row_sparse(self, axes_if_zero: tuple[int, ...]) -> RowSparse | None:
        """All the terms along one set of index axes. None if they cross, as rows and columns do."""
        axes = common_axes([term.axes for term in self.terms] or [axes_if_zero])
        if axes is None:
            return None
        parts = [laid_out(term, RowLayout(self.aval.shape, axes)) for term in self.terms]
        return self._row_sparse(parts, axes)

    def _row_sparse(self, parts: Sequence[IndexedSlices], axes: tuple[int, ...]) -> RowSparse:
        return RowSparse._of(on_every_device(parts), self.aval.shape, self.aval.dtype, axes=axes)


def _compacted(total: SumOfRows) -> SumOfRows:
    terms = []
    for axes in dict.fromkeys(term.axes for term in total.terms):
        alike = [term.whole() for term in total.terms if term.axes == axes]
        if len(alike) > MOST_TERMS:
            ids = jnp.concatenate([term.part.ids.ravel() for term in alike])
            rows = jnp.concatenate([_wide_rows(term, total.aval) for term in alike])
            alike = [Term(IndexedSlices.of(ids, rows), axes)]
        terms += [_at_most_its_table(term, RowLayout(total.aval.shape, axes)) for term in alike]
    return SumOfRows(tuple(terms), total.aval)


def _at_most_its_table(term: Term, layout: RowLayout) -> Term:
    """`term`, with its repeats merged if it has more ids than its table has rows."""
    if not is_known_less(layout.height, term.part.ids.size):
        return term
    merged = replicated(functools.partial(in_rows, fine=layout, coarse=layout), term.part)
    return Term(merged, term.axes)


def added(terms: Terms, aval: Any) -> Terms:
    """The same sum, with no more than one term for each selection."""
    sums: dict[Any, Term] = {}
    for term in terms:
        key = term.selection, term.axes
        if key in sums:
            term = term.whole()
            rows = _wide_rows(sums[key].whole(), aval) + _wide_rows(term, aval)
            term = Term(IndexedSlices.of(term.part.ids.ravel(), rows), term.axes, term.selection)
        sums[key] = term
    terms = tuple(sums.values())
    return SumOfRows(terms, aval).compact().terms if len(terms) > MOST_KEPT_TERMS else terms


def _wide_rows(term: Term, aval: Any) -> Array:
    return term.rows().astype(wide_dtype(aval.dtype))


# Changing the index axes of a term.


def common_axes(all_axes: Sequence[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The index axes of a table that several lookups read, each along some axes.

    A row is as long as the longest that one of them reads, so `W[ids, 0]` beside `W[ids]` has the
    axes `(0,)`. Before that each axis counts, so `S[:, ids]` beside `S[tables, ids]` has `(0, 1)`.
    """
    last = min(axes[-1] for axes in all_axes)
    if any(axes[0] > last for axes in all_axes):
        return None
    return tuple(sorted({axis for axes in all_axes for axis in axes if axis <= last}))


def laid_out(term: Term, layout: RowLayout) -> IndexedSlices:
    """The same sum, along the index axes of `layout`."""
    if term.axes == layout.axes:
        return term.part
    kept = RowLayout(layout.shape, tuple(axis for axis in term.axes if axis in layout.axes))

    def convert(part: IndexedSlices) -> IndexedSlices:
        if kept.axes != term.axes:
            part = in_rows(part, RowLayout(layout.shape, term.axes), kept)
        return kept.refined([part], layout)[0]

    return replicated(convert, term.part)


def in_rows(part: IndexedSlices, fine: RowLayout, coarse: RowLayout) -> IndexedSlices:
    """`part` with fewer index axes, those of `coarse`, and so with longer rows.

    Each entry is put in a row of zeros, as the gradient of `W[ids, 0]` is to join that of `W[ids]`.
    """
    per_row = fine.height // coarse.height
    ids, within = jnp.divmod(part.ids.ravel(), per_row)
    values = part.row_per_id().reshape(ids.size, *fine.row_shape)
    if not is_known_less(coarse.height, ids.size):
        places = jnp.where(ids < coarse.height, jnp.arange(ids.size), ids.size)
    else:
        # A row for each id would be more than the table, so its own rows serve.
        places = ids
        ids = jnp.full(coarse.height, coarse.height, ids.dtype).at[ids].set(ids, mode="drop")
    zeros = jnp.zeros((ids.size, per_row, *fine.row_shape), wide_dtype(values.dtype))
    rows = zeros.at[places, within].add(values, mode="drop")

    dropped = fine.axes[len(coarse.axes) :]
    rows = rows.reshape(ids.size, *(fine.shape[axis] for axis in dropped), *fine.row_shape)
    targets = [1 + coarse.row_axes.index(axis) for axis in dropped]
    rows = jnp.moveaxis(rows, range(1, 1 + len(dropped)), targets)
    return IndexedSlices.of(ids.astype(id_dtype(coarse.height)), rows)


# Terms on a mesh, and in control flow.


def replicated(fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(*args)` on any mesh, with all of the result on every device."""
    return on_every_device(partitioned(fun, *args, out_specs=jax.P))


def part_for(aval: Any, make: Callable[..., IndexedSlices], *args: Any) -> IndexedSlices:
    """`make(*args)` on any mesh, laid out as a term of the gradient of a table of type `aval`."""

    def specs() -> Any:
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        return layout_for(aval, jax.eval_shape(make, *types))

    return partitioned(make, *args, out_specs=specs)


def layout_for(aval: Any, part: IndexedSlices) -> Any:
    """The `PartitionSpec`s of a term, for a table of type `aval`.

    The owners of a table's rows share a large term. Any other is whole on every device.
    """
    mesh, owners = aval.sharding.mesh, owners_of(aval)
    if not (owners and is_worth_exchanging(part.ids.size, aval.shape[0], owners, mesh)):
        owners = ()
    return jax.tree.map(lambda array: in_shares(array, mesh, owners), part)


def _of_turns(stacked: IndexedSlices) -> IndexedSlices:
    """The sum of a loop's terms, which is split as each of them was."""
    specs = lambda: jax.tree.map(lambda array: jax.P(spec_of(array)[1]), stacked)
    return partitioned(IndexedSlices.summed, stacked, out_specs=specs)


def each_part(fun: Callable[[IndexedSlices], IndexedSlices], terms: Terms) -> Terms:
    return tuple(Term(fun(term.part), term.axes) for term in terms)


class SumOfRowsRepresentation(SumRepresentation):
    """How a `SumOfRows` leaves a branch, a loop or a `shard_map`."""

    def terms(self, value: Any) -> Terms | None:
        return value.terms if isinstance(value, SumOfRows) else None

    def value(self, terms: Terms, aval: Any) -> SumOfRows:
        return SumOfRows(added(tuple(terms), aval), aval)

    def nothing(self, layout: Terms, aval: Any) -> Terms:
        def full(like: Any, fill: int = 0) -> Array:
            return conform(jnp.full(like.shape, fill, like.dtype), like)

        def without_ids(term: Term) -> Term:
            # An id that equals the height stands for no row.
            no_ids = full(term.part.ids, RowLayout(aval.shape, term.axes).height)
            return Term(jax.tree.map(full, term.part)._replace(ids=no_ids), term.axes)

        return tuple(map(without_ids, layout))

    def of_turns(self, stacked: Terms) -> Terms:
        return each_part(_of_turns, stacked)

    def of_stack(self, stacked: Terms, aval: Any) -> Terms:
        terms = []
        for term in map(Term.whole, stacked):
            layout = RowLayout(aval.shape, (0, *(axis + 1 for axis in term.axes)))
            # The turn's number becomes the first index axis.
            turns = lax.broadcasted_iota(id_dtype(layout.height), term.part.ids.shape, 0)
            part = _as_one_of(
                term.part, turns, RowLayout(aval.shape[1:], term.axes).height, layout.height
            )
            terms.append(Term(part.summed(), layout.axes))
        return tuple(terms)

    def of_block(self, value: SumOfRows, axes: Any) -> Terms:
        number = lax.axis_index(axes)
        terms = []
        for term in value.terms:
            block = RowLayout(value.aval.shape, term.axes).with_axes([0])
            part = laid_out(term, block).as_block(number)
            part = _as_one_of(part, number, block.height, block.height * lax.axis_size(axes))
            terms.append(Term(part, block.axes))
        return vary_like(tuple(terms), terms)

    def on_every_device(self, terms: Terms) -> Terms:
        return replicated(lambda terms: terms, terms) if terms else terms


def _as_one_of(part: IndexedSlices, number: Array, block_height: int, height: int) -> IndexedSlices:
    """`part`, whose ids count within block `number` of a table, with the ids of the whole."""
    first_row = number.astype(id_dtype(height)) * block_height
    return part._replace(ids=jnp.where(part.ids < block_height, part.ids + first_row, height))
