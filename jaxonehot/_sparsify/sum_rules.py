"""Where a sum of rows comes from, and what a linear operation makes of one.

A few operations keep the rows as they are, and a row-wise one runs on them (`sums.py`).
Any other is transposed, which makes it a lookup:

    flip(scatter(ids, rows))      is the transpose of      flip(table)[ids]

`pushdown.py` makes that `table[last - ids]`, whose transpose is `scatter(last - ids, rows)`. So
each primitive that a lookup can move up through also lets a sum of rows move down.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import expand
from jaxonehot._core.sharding import owners_of, vary_over
from jaxonehot._core.trees import partition
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import is_known_zero
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind
from jaxonehot._jaxpr.gather_spec import GatherSpec, gather_spec_of, indices_of
from jaxonehot._jaxpr.interpreter import all_built, built, conform, interpret, plain_step, trace
from jaxonehot._jaxpr.primitives import row_wise
from jaxonehot._jaxpr.row_rules import axes_other_than, size_of
from jaxonehot._kernels import IndexedSlices, merge_in_order, split_operands, unpool_p
from jaxonehot._rowsparse import RowLayout
from jaxonehot._sparsify import one_hots
from jaxonehot._sparsify.constants import InspectedThunk, unrepeated
from jaxonehot._sparsify.pushdown import entries_at, hold, lazily
from jaxonehot._sparsify.sparsity import PSUMS, WRITES, linear_groups
from jaxonehot._sparsify.sums import (
    MOST_TERMS,
    IndexAxes,
    RowReader,
    RowSelection,
    SumOfRows,
    Term,
    Terms,
    added,
    each_part,
    laid_out,
    layout_for,
    operand_axes,
    part_for,
    repeated,
)
from jaxonehot._sparsify.thunks import (
    DelayedEqn,
    LookupTable,
    Thunk,
    can_wait,
    is_empty,
    thunks_of,
)

Results = Sequence[Any] | None


def step(eqn: Eqn, args: list[Any], is_zero: Sequence[bool], as_rows: bool) -> Results:
    """The results of `eqn`, or None if it has no rule. `as_rows` asks for a sum to be started."""
    if not (as_rows or any(isinstance(arg, SumOfRows) for arg in args)):
        return None
    name = eqn.primitive.name
    if name in compat.ONE_TO_ONE:
        return _each_alone(eqn, args)
    linear = {position for group in linear_groups(eqn) for position in group}
    sums = [
        SumOfRows((), var.aval) if is_zero[position] and position in linear else args[position]
        for position, var in enumerate(eqn.invars)
    ]
    results = _keeping_rows(eqn, sums)
    if results is None and can_wait(eqn) and not is_empty(eqn):
        results = _on_rows(eqn, sums) or _transposing(eqn, sums, as_rows)

    # A lone scatter keeps its own equation, which builds it as JAX would if it is needed whole.
    is_new = not any(isinstance(arg, SumOfRows) and arg.terms for arg in args)
    if results and is_new and name in WRITES and isinstance(results[0], SumOfRows):
        return [SumOfRows(results[0].terms, results[0].aval, Thunk(DelayedEqn(eqn, args)))]
    return results


# Operations that keep the rows as they are.


def _keeping_rows(eqn: Eqn, args: list[Any]) -> Results:
    rule = _RULES.get(eqn.primitive.name)
    terms = rule(eqn, args) if rule else None
    return None if terms is None else [SumOfRows(terms, eqn.outvars[0].aval)]


def _same(eqn: Eqn, args: list[Any]) -> Terms | None:
    """A cast, or a change of where the value lives."""
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    is_complex = lambda aval: jnp.issubdtype(aval.dtype, jnp.complexfloating)
    if not (isinstance(args[0], SumOfRows) and linear_groups(eqn)):
        return None
    if is_complex(before) and not is_complex(after):
        return None
    mesh = after.sharding.mesh
    if mesh.empty or (mesh == before.sharding.mesh and owners_of(after) == owners_of(before)):
        return args[0].terms

    def moved(part: IndexedSlices) -> IndexedSlices:
        specs = layout_for(after, part)
        return jax.sharding.reshard(part, jax.tree.map(lambda x: jax.NamedSharding(mesh, x), specs))

    return each_part(moved, args[0].terms)


def _scaled(eqn: Eqn, args: list[Any]) -> Terms | None:
    """A sum times one number, as SGD makes. A bag keeps its one row, and a device its share."""
    sums = [i for (i,) in linear_groups(eqn) if isinstance(args[i], SumOfRows)]
    if len(sums) != 1 or any(var.aval.ndim for i, var in enumerate(eqn.invars) if i not in sums):
        return None
    terms = args[sums[0]].latest_terms
    if len(terms) > MOST_TERMS:
        return None

    def scaled(term: Term) -> Term:
        dtype = jnp.promote_types(term.part.rows.dtype, eqn.outvars[0].aval.dtype)
        part = term.part.astype(dtype)
        operands = [part.rows if i in sums else built(x) for i, x in enumerate(args)]
        rows = _SCALINGS[eqn.primitive.name](*(jnp.asarray(x, dtype) for x in operands))
        return dataclasses.replace(term, part=part._replace(rows=rows))

    return tuple(map(scaled, terms))


def _add(eqn: Eqn, args: list[Any]) -> Terms | None:
    shape = eqn.outvars[0].aval.shape
    if all(isinstance(x, SumOfRows) and (x.aval.shape == shape or not x.terms) for x in args):
        return added(args[0].latest_terms + args[1].latest_terms, eqn.outvars[0].aval)
    return None


def _psum(eqn: Eqn, args: list[Any]) -> Terms | None:
    """A sum over devices joins their ids and rows."""
    if not (isinstance(args[0], SumOfRows) and linear_groups(eqn)):
        return None
    axes = tuple(eqn.params["axes"])
    blocks = each_part(lambda part: part.as_block(lax.axis_index(axes)), args[0].terms)
    if eqn.primitive.name == "psum":
        return lax.all_gather(blocks, axes, tiled=True)
    return lax.all_gather(vary_over(blocks, frozenset(axes)), axes, tiled=True, to="invarying")


def _each_alone(eqn: Eqn, args: list[Any]) -> list[Any]:
    """Of a sum only the ids and rows pass a barrier, or move, and then to all a table's devices."""
    trees = [x.terms if isinstance(x, SumOfRows) else built(x) for x in args]
    if eqn.primitive.name != "device_put":
        results = lax.optimization_barrier(trees)
    else:
        results = []
        for x, tree, place in zip(args, trees, eqn.params["devices"], strict=True):
            if isinstance(x, SumOfRows) and isinstance(place, jax.NamedSharding):
                place = place.update(spec=jax.P())
            results.append(jax.device_put(tree, place))
    triples = zip(args, results, eqn.outvars, strict=True)
    return [SumOfRows(y, var.aval) if isinstance(x, SumOfRows) else y for x, y, var in triples]


def mapped(outer: HigherOrder, args: list[Any], position: int) -> Results:
    """A map over the rows of the sum at `position`, which takes zeros to zeros."""
    total = args[position]
    if not (isinstance(total, SumOfRows) and total.terms):
        return None
    layout = RowLayout(total.aval.shape)
    count = sum(size_of(term.part.ids) for term in total.terms)
    if not isinstance(layout.height, int) or count >= layout.height:
        return None

    # The body need not be linear, so it must see each row once.
    parts = [laid_out(term.whole(), layout) for term in total.terms]
    ids, rows = merge_in_order(parts, layout.height)
    picks = {0: jnp.minimum(ids, layout.height - 1)}
    stacked = {position: rows.astype(total.aval.dtype)}
    for each, kind in enumerate(outer.inputs):
        if kind is OperandKind.STACKED and each != position:
            stacked[each] = entries_at(args[each], picks, ids < layout.height)

    def on_row(entries: dict[int, Array]) -> list[Array]:
        (body,) = outer.bodies
        entries = {i: conform(entry, body.invars[i].aval) for i, entry in entries.items()}
        return interpret(body, [entries.get(i, arg) for i, arg in enumerate(args)])

    pairs = zip(lax.map(on_row, stacked), outer.eqn.outvars, strict=True)
    return [SumOfRows((Term(IndexedSlices.of(ids, x), (0,)),), var.aval) for x, var in pairs]


# The transposes of plain lookups, which are where rows come from.


def _unpool(eqn: Eqn, args: list[Any]) -> Terms | None:
    if eqn.params["mapped"] or 0 in eqn.outvars[0].aval.shape:
        return None
    rows, entries = split_operands(list(map(jnp.asarray, all_built(args))), eqn.params)
    return (Term(part_for(eqn.outvars[0].aval, IndexedSlices.of_bags, entries, rows), (0,)),)


def _write(eqn: Eqn, args: list[Any]) -> Terms | None:
    """A scatter or a padding of whole rows adds one term to the sum that it writes to."""
    positions = WRITES[eqn.primitive.name]
    target, updates = (args[position] for position in positions)
    windows = gather_spec_of(eqn)
    if not (_adds(eqn, target) and windows and windows.are_rows):
        return None
    if isinstance(updates, SumOfRows) and updates.terms:
        # To reorder the columns of a batch of rows is not to index them.
        only_reorders = _numbers_in(updates) >= size_of(updates)
        if not (only_reorders and eqn.primitive.name == "scatter-add"):
            return None
    indices = indices_of(eqn, [x if i in positions else built(x) for i, x in enumerate(args)])
    of_rows = functools.partial(_of_rows, windows, eqn.invars[positions[1]].aval.shape)
    part = part_for(eqn.outvars[0].aval, of_rows, indices, *_factors(windows, updates))
    return (*target.terms, Term(part, windows.index_axes))


def _numbers_in(total: SumOfRows) -> int:
    """How many numbers the terms of a sum stand for, with one row for each id."""
    return sum(size_of(x.part.ids) * math.prod(x.part.rows.shape[1:]) for x in total.terms)


def _adds(write: Eqn, target: Any) -> bool:
    """To write over `target` is to add to it only if it is zero."""
    if not isinstance(target, SumOfRows):
        return False
    return write.primitive.name == "scatter-add" or not target.terms


def _factors(windows: GatherSpec, updates: Any) -> tuple[Array, Array | None]:
    """`updates` as rows, which may have axes of size 1, times one weight for each window.

    The gradient of `table[ids].sum(1)` repeats one row for all the ids of a bag. Kept like this,
    that row is stored once.
    """
    is_a = lambda x, name: isinstance(x, InspectedThunk) and x.eqn.primitive.name == name
    if (
        is_a(updates, "mul")
        and len({var.aval.dtype for var in (*updates.eqn.invars, updates)}) == 1
    ):
        for rows, weights in (updates.args, updates.args[::-1]):
            if is_a(rows, "broadcast_in_dim") and rows.aval.shape == updates.aval.shape:
                weights = expand(jnp.asarray(built(weights)), updates.aval.ndim)
                if all(weights.shape[axis] == 1 for axis in windows.numbers.offset_dims):
                    return unrepeated(rows), weights
    return unrepeated(updates), None


def _of_rows(
    windows: GatherSpec, shape: tuple[int, ...], indices: Array, base: Array, scale: Array | None
) -> IndexedSlices:
    """The updates, of `shape`, are `base * scale`. Ids that share a row of `base` form a bag."""
    layout = RowLayout(windows.shape, windows.index_axes)
    window_axes = list(windows.numbers.offset_dims)
    index_axes = axes_other_than(window_axes, len(shape))
    # The ids along an axis on which `base` is repeated share a row.
    within_bags = [axis for axis in index_axes if base.shape[axis] != shape[axis]]
    across_bags = [axis for axis in index_axes if axis not in within_bags]
    num_bags = math.prod(shape[axis] for axis in across_bags)
    bag_size = math.prod(shape[axis] for axis in within_bags)

    def in_bags(per_id: Array) -> Array:
        order = [index_axes.index(axis) for axis in across_bags + within_bags]
        return per_id.transpose(order).reshape(num_bags, bag_size)

    starts, counts = windows.starts(indices)
    ids = layout.ids([starts[axis] for axis in layout.axes], counts)
    weights = None
    if scale is not None:
        weights = in_bags(jnp.broadcast_to(lax.squeeze(scale, window_axes), ids.shape))

    one_row_per_bag = [1 if axis in within_bags else size for axis, size in enumerate(shape)]
    rows = jnp.broadcast_to(base, one_row_per_bag).transpose(
        across_bags + within_bags + window_axes
    )
    return IndexedSlices(in_bags(ids), rows.reshape(num_bags, *layout.row_shape), weights)


_SCALINGS: dict[str, Callable[..., Array]] = {
    "mul": jnp.multiply,
    "div": jnp.divide,
    "neg": jnp.negative,
}

_RULES: dict[str, Callable[[Eqn, list[Any]], Terms | None]] = {
    **dict.fromkeys([*compat.PLACEMENTS, "copy", "name", "convert_element_type"], _same),
    **dict.fromkeys(_SCALINGS, _scaled),
    **dict.fromkeys(["add_any", "add"], _add),
    **dict.fromkeys(PSUMS, _psum),
    **dict.fromkeys(WRITES, _write),
    unpool_p.name: _unpool,
}


# Linear operations that run on the rows.


def _on_rows(eqn: Eqn, args: list[Any]) -> Results:
    """The results of `eqn`, if it treats the rows of each term alone or is a product over them."""
    is_sum = lambda group: all(isinstance(args[position], SumOfRows) for position in group)
    group = next(filter(is_sum, linear_groups(eqn)), None)
    if group is None or any(map(one_hots.is_one_hot, args)):
        return None
    args = [arg.compact() if position in group else arg for position, arg in enumerate(args)]
    terms = [(position, term) for position in group for term in args[position].terms]
    if not terms or any(_chooses_a_place(eqn, group, position) for position, _ in terms):
        return None

    if eqn.primitive.name == "dot_general":
        summed = set(eqn.params["dimension_numbers"][0][group[0]])
        if all(summed.issuperset(term.axes) for _, term in terms):
            products = [_product_over_rows(eqn, args, *each) for each in terms]
            return [conform(functools.reduce(jnp.add, products), eqn.outvars[0].aval)]

    all_axes = [_result_axes(eqn, position, term) for position, term in terms]
    if not all(all_axes):
        return None
    for position in group:
        # Each term goes through by itself, with zeros for the other operands of its group.
        aval = eqn.invars[position].aval
        args[position] = repeated(jnp.zeros((), aval.dtype), aval, range(aval.ndim))
    results = []
    for thunk in thunks_of(DelayedEqn(eqn, args)):
        pairs = zip(terms, all_axes, strict=True)
        made = tuple(_through(thunk, position, term, axes) for (position, term), axes in pairs)
        results.append(SumOfRows(added(made, thunk.aval), thunk.aval))
    return results


def _chooses_a_place(eqn: Eqn, group: Sequence[int], position: int) -> bool:
    """Whether `eqn` may put an operand at one place of an axis, which is then an index axis too."""
    if len(group) == 1:
        return False
    if eqn.primitive.name in ("scatter", "scatter-add", "dynamic_update_slice", "stack"):
        return True
    sizes = zip(eqn.invars[position].aval.shape, eqn.outvars[0].aval.shape, strict=False)
    return any(old == 1 != new for old, new in sizes)


def _result_axes(eqn: Eqn, position: int, term: Term) -> IndexAxes:
    """The index axes of `term` in the results. Empty, unless all keep their order and rows."""
    numbers = {}
    for axis in range(eqn.outvars[0].aval.ndim):
        rule = row_wise(eqn, axis)
        if rule and rule.operand_axes[position] in term.axes:
            numbers[axis] = term.axes.index(rule.operand_axes[position])
    return numbers if list(numbers.values()) == list(range(len(term.axes))) else {}


def _opened(term: Term, aval: Any) -> tuple[RowSelection, RowReader, Array]:
    """The selection of `term`, its reader, and its rows, with zeros for the spare places."""
    selection = term.selection if term.selection.is_at_home else RowSelection()
    reader = selection.reader(term.part.ids, RowLayout(aval.shape, term.axes))
    rows = term.rows().astype(aval.dtype)
    return selection, reader, jnp.where(expand(reader.is_row, rows.ndim), rows, 0)


def _through(thunk: Thunk, position: int, term: Term, axes: IndexAxes) -> Term:
    """What a row-wise `thunk` makes of a term of its operand at `position`."""
    selection, reader, rows = _opened(term, thunk.eqn.invars[position].aval)
    sources = operand_axes(thunk.eqn, axes)
    assert sources is not None
    rows = reader.through(thunk, axes, sources, {position: rows})
    return Term(IndexedSlices.of(term.part.ids.ravel(), rows), tuple(axes), selection)


def _product_over_rows(eqn: Eqn, args: list[Any], side: int, term: Term) -> Array:
    """`table.T @ scatter(ids, rows)` is `table[ids].T @ rows`."""
    summed, batched = eqn.params["dimension_numbers"]
    pairs = [summed[side].index(axis) for axis in term.axes]
    indexed = [[int(axes[pair]) for pair in pairs] for axes in summed]
    _, reader, rows = _opened(term, eqn.invars[side].aval)
    other = reader.rows_of(args[1 - side], {axis: i for i, axis in enumerate(indexed[1 - side])})

    def in_rows(axes: Sequence[int], gone: list[int]) -> tuple[int, ...]:
        return tuple(1 + axis - sum(x < axis for x in gone) for axis in axes if axis not in gone)

    summed = tuple((0, *axes) for axes in map(in_rows, summed, indexed))
    batched = tuple(map(in_rows, batched, indexed))
    operands = [other, rows] if side else [rows, other]
    return compat.bind_on_part(eqn, operands, dimension_numbers=(summed, batched))[0]


# All other linear operations.


def _transposing(eqn: Eqn, args: list[Any], as_rows: bool) -> Results:
    """Choose the operands that `eqn` is to be transposed in."""
    name = eqn.primitive.name
    if name in WRITES and _adds(eqn, target := args[WRITES[name][0]]):
        args = [SumOfRows((), target.aval) if arg is target else arg for arg in args]
        (result,) = _by_transposition(eqn, args, sorted(WRITES[name]))
        if not isinstance(result, SumOfRows):
            return None
        return [SumOfRows(target.terms + result.terms, result.aval)]
    if as_rows and eqn.primitive is unpool_p:
        return _by_transposition(eqn, args, [0])
    if as_rows and name == "bcoo_dot_general":
        return _by_transposition(eqn, args, [2])
    for group in linear_groups(eqn):
        is_sum = all(isinstance(args[position], SumOfRows) for position in group)
        has_one_hot = name == "dot_general" and one_hots.is_one_hot(args[1 - group[0]])
        if is_sum or (as_rows and has_one_hot):
            return _by_transposition(eqn, args, group)
    return None


def _by_transposition(eqn: Eqn, args: list[Any], group: Sequence[int]) -> list[Any]:
    """The results of `eqn`, which is linear in the operands at `group`.

    `read` applies the transpose of `eqn` to tables, and looks up the ids of the operands in that.
    The pushdown turns it into lookups of the tables themselves. Its pullback, applied to the rows
    of the operands, is then `eqn` as plain scatters.
    """
    is_linear = [position in group for position in range(len(args))]
    operands = [x.compact() if isinstance(x, SumOfRows) else x for x in (args[i] for i in group)]
    others = [None if flag else arg for flag, arg in zip(is_linear, args, strict=True)]
    types = [eqn.invars[position].aval for position in group]

    def transposed(tables: list[Array], others: list[Any]) -> Sequence[Array]:
        _, with_operands = partition(others, is_linear, lambda x: x is None)
        return jax.linear_transpose(lambda *xs: plain_step(eqn, with_operands(xs)), *types)(tables)

    def step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        return one_hots.step(eqn, args, is_inspected=False) or hold(eqn, args)

    def read(*tables: Array) -> list[Any]:
        wholes = lazily(transposed, list(map(LookupTable, tables)), others, step=step)
        return [_read_like(x, whole) for x, whole in zip(operands, wholes, strict=True)]

    def scatter(*tables: Array) -> Sequence[Array]:
        rows, pull_back = jax.vjp(read, *tables)
        like = lambda cotangent, primal: conform(cotangent, jax.typeof(primal))
        return pull_back(jax.tree.map(like, list(map(_rows_of, operands)), rows))

    # The function `read` is linear, so its pullback needs no values for the tables.
    program, _ = trace(scatter, *(var.aval for var in eqn.outvars))
    return interpret(program, [SumOfRows((), var.aval) for var in eqn.outvars], _plain_rules)


def _read_like(operand: Any, whole: Any) -> Any:
    """What `operand` is the cotangent of: the rows of `whole` that it names, or all of it."""
    if not isinstance(operand, SumOfRows):
        return built(whole)
    rows = []
    for term in operand.terms:
        layout = RowLayout(operand.aval.shape, term.axes)
        places = layout.places(jnp.minimum(term.part.ids, layout.height - 1))
        picks = dict(zip(term.axes, places, strict=True))
        rows.append(entries_at(whole, picks, term.part.ids < layout.height))
    return rows


def _rows_of(operand: Any) -> Any:
    """The cotangents of `_read_like`. The row of an id that stands for nothing may hold NaN."""
    if not isinstance(operand, SumOfRows):
        return built(operand)
    rows = []
    for term in operand.terms:
        each = term.part.row_per_id()
        is_row = term.part.ids < RowLayout(operand.aval.shape, term.axes).height
        rows.append(jnp.where(expand(is_row, each.ndim), each, 0))
    return rows


def _plain_rules(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """The rules for the pullback of a normal form, in which each scatter is of whole rows."""
    if eqn.primitive.name in compat.CALLS:
        return interpret(compat.bodies(eqn)[0], args, _plain_rules)
    if eqn.primitive.name == "broadcast_in_dim" and linear_groups(eqn) and is_known_zero(args[0]):
        return [SumOfRows((), eqn.outvars[0].aval)]
    return _keeping_rows(eqn, args) or plain_step(eqn, args)
