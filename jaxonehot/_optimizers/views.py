"""Rewriting an update that cuts up or flattens its tables, so that every value keeps all its rows.

    jnp.concatenate([0.1 * x[:3], x[3:]])    becomes    jnp.where(row_number < 3, 0.1 * x, x)
    jnp.abs(x.ravel()).sum()                 becomes    jnp.abs(x).sum()

The second forms give the same values, and treat each row alone. To get there, a slice or a reshape
of a table is held back as a *view*, and the equations that follow are done on the whole table. A
view that meets an equation with no such form is built there, as the update would have built it.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.custom_derivatives import has_own_derivative, row_wise
from jaxonehot._jaxpr.interpreter import Symbolic, all_built, built, interpret, plain_step
from jaxonehot._jaxpr.primitives import REDUCTIONS
from jaxonehot._jaxpr.row_rules import is_map, shape_of

Shape = tuple[int, ...]

IndexShapes = Collection[Shape]
"""For each table, the sizes of its index axes."""


@dataclasses.dataclass(eq=False)
class _Range(Symbolic):
    """The rows of `table` from `start` up to `stop`."""

    table: Array
    start: int
    stop: int

    def build(self) -> Array:
        return self.table[self.start : self.stop]


@dataclasses.dataclass(eq=False)
class _Flattened(Symbolic):
    """`table` with its first `count` axes made one: its index axes, and one more."""

    table: Array
    count: int

    def build(self) -> Array:
        return lax.collapse(self.table, 0, self.count)


def has_views(update: Program, index_shapes: IndexShapes) -> bool:
    """Whether some equation cuts up or flattens what may be a table."""
    for eqn in update.eqns:
        name = eqn.primitive.name
        if name == "concatenate" and _joins_rows(eqn, index_shapes):
            return True
        if name in ("slice", "reshape", "dot_general"):
            before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
            if any(_starts_with(before, x) != _starts_with(after, x) for x in index_shapes):
                return True
    return False


def _joins_rows(concatenation: Eqn, index_shapes: IndexShapes) -> bool:
    size = shape_of(concatenation.outvars[0])[concatenation.params["dimension"]]
    return size > 1 and any(size in index_shape for index_shape in index_shapes)


def _starts_with(shape: Shape, index_shape: Shape) -> bool:
    return math.prod(index_shape) > 1 and shape[: len(index_shape)] == index_shape


def _is_tall(shape: Shape, index_shapes: IndexShapes) -> bool:
    """Whether axis 0 may be that of a table."""
    return any(_starts_with(shape, index_shape[:1]) for index_shape in index_shapes)


def without_views(update: Program, index_shapes: IndexShapes) -> Program:
    """`update`, rewritten for the tables that start with `index_shapes`."""

    def step(eqn: Eqn, operands: list[Any]) -> list[Any]:
        rule = _RULES.get(eqn.primitive.name)
        result = None if rule is None else rule(eqn, operands, index_shapes)
        if result is not None:
            return [result]
        return _on_views(eqn, operands) or plain_step(eqn, operands)

    # Any call may take a view. One with a derivative rule stays, since inlining would lose that.
    flat = inline(update, lambda eqn: not (has_own_derivative(eqn) or is_map(eqn)))
    types = [var.aval for var in flat.invars]
    rewritten = jax.make_jaxpr(lambda *args: all_built(interpret(flat, args, step)))(*types)
    return compat.program_of(rewritten)


def _on_views(eqn: Eqn, operands: list[Any]) -> list[Any] | None:
    """An equation that treats each row of some like views alone is done on their tables."""
    views = [operand for operand in operands if isinstance(operand, Symbolic)]
    if not views or not eqn.outvars or not shape_of(eqn.outvars[0]):
        return None
    rule = row_wise(eqn, 0)
    if rule is None or rule.needs_id or len(set(map(_extent, views))) > 1:
        return None
    first: Any = views[0]

    tables = []
    for operand, axis in zip(operands, rule.operand_axes, strict=True):
        if axis != (0 if isinstance(operand, Symbolic) else None):
            return None
        tables.append(operand.table if isinstance(operand, _Range | _Flattened) else operand)

    in_axes = tuple(rule.operand_axes)
    on_rows = jax.vmap(lambda *rows: rule.on_one_row(jnp.int32(0), list(rows)), in_axes)
    for _ in range(first.count - 1 if isinstance(first, _Flattened) else 0):
        on_rows = jax.vmap(on_rows, in_axes)
    return [dataclasses.replace(first, table=table) for table in on_rows(*tables)]


def _extent(view: Any) -> tuple[Any, ...]:
    """What views must agree in, for their rows to line up."""
    if isinstance(view, _Range):
        return len(view.table), range(view.start, view.stop)
    return view.table.shape[: view.count]


def _slice(eqn: Eqn, operands: list[Any], index_shapes: IndexShapes) -> _Range | None:
    """A slice of rows becomes a view. Any slice within the rows is done at once."""
    (table,) = operands
    starts = eqn.params["start_indices"]
    stops = eqn.params["limit_indices"]
    strides = eqn.params["strides"]
    if isinstance(table, Symbolic) or not _is_tall(jnp.shape(table), index_shapes):
        return None
    if stops[0] - starts[0] in (0, len(table)) or (strides and strides[0] != 1):
        return None
    all_rows = lax.slice(table, (0, *starts[1:]), (len(table), *stops[1:]), strides)
    return _Range(all_rows, starts[0], stops[0])


def _in_place(piece: Any, axis: int, start: int, shape: Shape) -> Array:
    """An array of `shape` that has `piece` at `start` along `axis`. The rest does not matter."""
    if isinstance(piece, _Range) and (0, piece.start, piece.table.shape) == (axis, start, shape):
        return piece.table
    piece = jnp.asarray(built(piece))
    return lax.dynamic_update_slice_in_dim(jnp.zeros(shape, piece.dtype), piece, start, axis)


def _is_in_range(shape: Shape, axis: int, start: int, stop: int) -> Array:
    places = lax.broadcasted_iota(int, shape, axis)
    return (places >= start) & (places < stop)


def _concatenate(eqn: Eqn, operands: list[Any], index_shapes: IndexShapes) -> Array | None:
    """A join along the rows becomes a choice between the pieces, by the number of each row."""
    shape = shape_of(eqn.outvars[0])
    axis = eqn.params["dimension"]
    if not _joins_rows(eqn, index_shapes):
        return None
    result = jnp.zeros(shape, eqn.outvars[0].aval.dtype)
    start = 0
    for piece, atom in zip(operands, eqn.invars, strict=True):
        stop = start + shape_of(atom)[axis]
        if stop > start:
            is_here = _is_in_range(shape, axis, start, stop)
            result = lax.select(is_here, _in_place(piece, axis, start, shape), result)
        start = stop
    return result


def _pad(eqn: Eqn, operands: list[Any], index_shapes: IndexShapes) -> Array | _Range | None:
    """Padding a range of rows makes the range longer, with the fill in its new rows."""
    view, fill = operands
    if not isinstance(view, _Range):
        return None
    (before, after, between), *of_columns = eqn.params["padding_config"]
    start = view.start - before
    stop = view.stop + after
    if between or not 0 <= start < stop <= len(view.table):
        return None
    table = lax.pad(view.table, fill, [(0, 0, 0), *of_columns])
    table = jnp.where(_is_in_range(table.shape, 0, view.start, view.stop), table, fill)
    if stop - start == len(table):
        return table
    return _Range(table, start, stop)


def _reshape(eqn: Eqn, operands: list[Any], index_shapes: IndexShapes) -> Any:
    """A reshape that merges the index axes with a part of the row becomes a view."""
    (operand,) = operands
    shape = eqn.params["new_sizes"]
    table = operand.table if isinstance(operand, _Flattened) else operand
    if isinstance(table, Symbolic) or eqn.params["dimensions"] is not None:
        return None
    if not (shape and math.prod(shape)):
        return None
    for index_shape in sorted(index_shapes, key=len, reverse=True):
        if not _starts_with(jnp.shape(table), index_shape):
            continue
        if _starts_with(shape, index_shape):
            return table.reshape(shape)
        if shape[0] % math.prod(index_shape) == 0:
            return _Flattened(table.reshape(*index_shape, -1, *shape[1:]), len(index_shape) + 1)
    return None


def _reduction(eqn: Eqn, operands: list[Any], index_shapes: IndexShapes) -> Array | None:
    """A reduction over a flattened axis runs over all the axes that it was made of."""
    (view,) = operands
    axes = eqn.params["axes"]
    if not isinstance(view, _Flattened) or 0 not in axes:
        return None
    later_axes = [axis + view.count - 1 for axis in axes if axis]
    (result,) = compat.bind(eqn, [view.table], axes=(*range(view.count), *later_axes))
    return result


def _dot(eqn: Eqn, operands: list[Any], index_shapes: IndexShapes) -> Array | None:
    """The product of two flattened tables, as `jnp.vdot` makes it."""
    if shape_of(eqn.outvars[0]):
        return None
    if any(len(shape_of(atom)) != 1 for atom in eqn.invars):
        return None
    if all(isinstance(operand, _Flattened) for operand in operands):
        left, right = (operand.table for operand in operands)
    elif all(isinstance(x, jax.Array) and _is_tall(x.shape, index_shapes) for x in operands):
        left, right = operands  # Tables of single numbers are flat already.
    else:
        return None
    if left.shape != right.shape:
        return None
    dtype = eqn.outvars[0].aval.dtype
    return jnp.sum(left.astype(dtype) * right.astype(dtype), dtype=dtype)


_RULES: dict[str, Callable[[Eqn, list[Any], IndexShapes], Any]] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    "concatenate": _concatenate,
    "dot_general": _dot,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
}
"""Each gives the one result of its equation, or None if it has no better form."""
