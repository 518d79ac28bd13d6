"""Rewriting an update that cuts up or flattens its tables, so that every value keeps all its rows.

    jnp.concatenate([0.1 * x[:3], x[3:]])    becomes    jnp.where(row_number < 3, 0.1 * x, x)
    jnp.abs(x.ravel()).sum()                 becomes    jnp.abs(x).sum()

The second forms give the same values, and `row_rules.py` can read them. A view that meets any other
equation is built there, as the update would have built it.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.custom_derivatives import has_own_derivative, row_wise
from jaxonehot._jaxpr.inlining import inline
from jaxonehot._jaxpr.interpreter import Symbolic, all_built, built, interpret, plain_step
from jaxonehot._jaxpr.row_rules import REDUCTIONS, is_map
from jaxonehot._jaxpr.row_wise import shape_of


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
    """`table` with its first two axes made one."""

    table: Array

    def build(self) -> Array:
        return lax.collapse(self.table, 0, 2)


def with_whole_rows(update: Program, heights: Collection[int]) -> Program:
    """`update`, rewritten for the tables of these `heights`."""

    def step(eqn: Eqn, operands: list[Any]) -> list[Any]:
        rule = _RULES.get(eqn.primitive.name)
        result = None if rule is None else rule(eqn, operands, heights)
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
    if isinstance(first, _Flattened):
        on_rows = jax.vmap(on_rows, in_axes)
    return [dataclasses.replace(first, table=table) for table in on_rows(*tables)]


def _extent(view: Any) -> tuple[int, ...]:
    if isinstance(view, _Range):
        return len(view.table), view.start, view.stop
    return view.table.shape[:2]


def _slice(eqn: Eqn, operands: list[Any], heights: Collection[int]) -> _Range | None:
    (table,) = operands
    starts = eqn.params["start_indices"]
    stops = eqn.params["limit_indices"]
    strides = eqn.params["strides"]
    if isinstance(table, Symbolic) or not starts or len(table) not in heights:
        return None
    if stops[0] - starts[0] in (0, len(table)) or (strides and strides[0] != 1):
        return None
    all_rows = lax.slice(table, (0, *starts[1:]), (len(table), *stops[1:]), strides)
    return _Range(all_rows, starts[0], stops[0])


def _in_place(piece: Any, start: int, shape: Sequence[int]) -> Array:
    """An array of `shape` that has `piece` at row `start`. Its other rows do not matter."""
    if isinstance(piece, _Range) and (piece.start, piece.table.shape) == (start, tuple(shape)):
        return piece.table
    piece = jnp.asarray(built(piece))
    return lax.dynamic_update_slice_in_dim(jnp.zeros(shape, piece.dtype), piece, start, 0)


def _is_in_range(shape: Sequence[int], start: int, stop: int) -> Array:
    row_numbers = lax.broadcasted_iota(int, shape, 0)
    return (row_numbers >= start) & (row_numbers < stop)


def _concatenate(eqn: Eqn, operands: list[Any], heights: Collection[int]) -> Array | None:
    shape = shape_of(eqn.outvars[0])
    if eqn.params["dimension"] != 0 or shape[0] not in heights:
        return None
    result = jnp.zeros(shape, eqn.outvars[0].aval.dtype)
    start = 0
    for piece, atom in zip(operands, eqn.invars, strict=True):
        stop = start + shape_of(atom)[0]
        if stop > start:
            is_here = _is_in_range(shape, start, stop)
            result = lax.select(is_here, _in_place(piece, start, shape), result)
        start = stop
    return result


def _pad(eqn: Eqn, operands: list[Any], heights: Collection[int]) -> Array | _Range | None:
    view, fill = operands
    if not isinstance(view, _Range):
        return None
    (before, after, between), *of_columns = eqn.params["padding_config"]
    start = view.start - before
    stop = view.stop + after
    if between or not 0 <= start < stop <= len(view.table):
        return None
    table = lax.pad(view.table, fill, [(0, 0, 0), *of_columns])
    table = jnp.where(_is_in_range(table.shape, view.start, view.stop), table, fill)
    if stop - start == len(table):
        return table
    return _Range(table, start, stop)


def _reshape(eqn: Eqn, operands: list[Any], heights: Collection[int]) -> Any:
    (operand,) = operands
    shape = eqn.params["new_sizes"]
    table = operand.table if isinstance(operand, _Flattened) else operand
    if isinstance(table, Symbolic) or eqn.params["dimensions"] is not None:
        return None
    if not (shape and jnp.ndim(table) and math.prod(shape) and len(table) in heights):
        return None
    height = len(table)
    if shape[0] == height:
        return table.reshape(shape)
    if shape[0] % height:
        return None
    return _Flattened(table.reshape(height, shape[0] // height, *shape[1:]))


def _reduction(eqn: Eqn, operands: list[Any], heights: Collection[int]) -> Array | None:
    (view,) = operands
    axes = eqn.params["axes"]
    if not isinstance(view, _Flattened) or 0 not in axes:
        return None
    (result,) = compat.bind(eqn, [view.table], axes=(0, *(axis + 1 for axis in axes)))
    return result


def _dot(eqn: Eqn, operands: list[Any], heights: Collection[int]) -> Array | None:
    """The product of two flattened tables, as `jnp.vdot` makes it."""
    if shape_of(eqn.outvars[0]):
        return None
    if all(isinstance(operand, _Flattened) and operand.table.ndim == 2 for operand in operands):
        left, right = (operand.table for operand in operands)
    elif all(isinstance(x, jax.Array) and x.ndim == 1 and len(x) in heights for x in operands):
        left, right = operands  # Tables of single numbers are flat already.
    else:
        return None
    if left.shape != right.shape:
        return None
    dtype = eqn.outvars[0].aval.dtype
    return jnp.sum(left.astype(dtype) * right.astype(dtype), dtype=dtype)


_RULES: dict[str, Callable[[Eqn, list[Any], Collection[int]], Any]] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    "concatenate": _concatenate,
    "dot_general": _dot,
    "pad": _pad,
    "reshape": _reshape,
    "slice": _slice,
}
"""Each gives the one result of its equation, or None if it has no better form."""
