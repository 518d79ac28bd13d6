"""For each primitive: does it treat every row alone, and what does it do to one row?

A rule is asked about one axis of an equation's result, along which the rows lie. That need not be
axis 0, since an optimizer may transpose. It answers as if the equation had come from `jax.vmap`:

    c:f32[1000] = reduce_sum[axes=(1,)] b:f32[1000,4]

is row-wise along axis 0. The rows of `b` lie along its axis 0 too, and one row takes a sum of 4
numbers. A rule gives None for an axis along which rows are mixed.

`primitives.py` says which primitive has which rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._jaxpr.row_wise import (
    OperandAxes,
    RowRule,
    RowWise,
    axes_other_than,
    on_table_of_one_row,
    same_axis,
    shape_of,
    with_one_at,
)


def elementwise(eqn: Eqn, axis: int) -> RowWise:
    operand_axes = same_axis(eqn, axis)

    def without_axis(operand: Array, operand_axis: int | None) -> Array:
        if operand_axis is None and jnp.ndim(operand) > 0:
            return lax.squeeze(operand, [axis])
        return operand

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        rows = [without_axis(*pair) for pair in zip(operands, operand_axes, strict=True)]
        return compat.bind_on_part(eqn, rows)

    return RowWise(operand_axes, on_one_row)


def elementwise_function(function: Callable[..., Any]) -> RowRule:
    """For a function whose equation fixes the shapes of its operands, which are all alike."""

    def rule(eqn: Eqn, axis: int) -> RowWise:
        return RowWise(same_axis(eqn, axis), lambda row_id, rows: jax.tree.leaves(function(*rows)))

    return rule


def placement(eqn: Eqn, axis: int) -> RowWise:
    """Where the touched rows live is for the kernel to say."""
    return RowWise([axis], lambda row_id, operands: operands)


def iota(eqn: Eqn, axis: int) -> RowWise:
    shape = eqn.params["shape"]
    if eqn.params["dimension"] != axis:
        return on_table_of_one_row(eqn, axis, [], shape=with_one_at(shape, axis))

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row_shape = shape[:axis] + shape[axis + 1 :]
        return [lax.broadcast(lax.convert_element_type(row_id, eqn.params["dtype"]), row_shape)]

    return RowWise([], on_one_row, needs_id=True)


def works_along(param: str) -> RowRule:
    """For a primitive that keeps every axis in its place, and mixes those that `param` names."""

    def rule(eqn: Eqn, axis: int) -> RowWise | None:
        if axis in jax.tree.leaves(eqn.params[param]):
            return None
        return on_table_of_one_row(eqn, axis, same_axis(eqn, axis))

    return rule


def removes(param: str) -> RowRule:
    """For a primitive whose results lack the axes that `param` names."""

    def rule(eqn: Eqn, axis: int) -> RowWise:
        removed = jax.tree.leaves(eqn.params[param])
        kept = axes_other_than(removed, len(shape_of(eqn.invars[0])))
        return on_table_of_one_row(eqn, axis, [kept[axis]])

    return rule


def one_to_one(eqn: Eqn, axis: int) -> RowWise | None:
    if len(eqn.invars) > 1 or is_move(eqn):
        return None
    return placement(eqn, axis)


def is_move(eqn: Eqn) -> bool:
    """Whether `eqn` is a `device_put` that names a place. Without one it does nothing."""
    return any(place is not None for place in eqn.params.get("devices", ()))


def is_map(eqn: Eqn) -> bool:
    """Whether `eqn` is a `scan` that carries nothing, as `lax.map` is."""
    return eqn.primitive.name == "scan" and compat.scan_counts(eqn)[1] == 0 and not eqn.effects


def map_over_rows(eqn: Eqn, axis: int) -> RowWise | None:
    """The body of a map over the rows is already a function of one row."""
    if not is_map(eqn) or axis != 0:
        return None
    (body,) = compat.bodies(eqn)
    num_shared, _ = compat.scan_counts(eqn)
    operand_axes = [None] * num_shared + [0] * (len(eqn.invars) - num_shared)
    return RowWise(operand_axes, lambda row_id, rows: list(map(jnp.asarray, interpret(body, rows))))


def stack(eqn: Eqn, axis: int) -> RowWise | None:
    kept = axes_other_than([eqn.params["axis"]], len(shape_of(eqn.outvars[0])))
    if axis not in kept:
        return None
    return on_table_of_one_row(eqn, axis, [kept.index(axis)] * len(eqn.invars))


def transpose(eqn: Eqn, axis: int) -> RowWise:
    return on_table_of_one_row(eqn, axis, [eqn.params["permutation"][axis]])


def broadcast(eqn: Eqn, axis: int) -> RowWise:
    shape = eqn.params["shape"]
    targets = list(eqn.params["broadcast_dimensions"])
    operand_axis = None
    if axis in targets and shape_of(eqn.invars[0])[targets.index(axis)] == shape[axis]:
        operand_axis = targets.index(axis)
    return on_table_of_one_row(eqn, axis, [operand_axis], shape=with_one_at(shape, axis))


def reshape(eqn: Eqn, axis: int) -> RowWise | None:
    """Rows survive along an axis of the same size that has as many elements before it."""
    new_shape = eqn.params["new_sizes"]
    wanted = math.prod(new_shape[:axis]), new_shape[axis]

    def matches(shape: Sequence[int]) -> list[int]:
        return [i for i, size in enumerate(shape) if (math.prod(shape[:i]), size) == wanted]

    # Several axes match if the height is 0 or 1. They are paired off in order.
    operand_axes = dict(zip(matches(new_shape), matches(shape_of(eqn.invars[0])), strict=False))
    if axis not in operand_axes or eqn.params["dimensions"] is not None:
        return None
    new_sizes = with_one_at(new_shape, axis)
    return on_table_of_one_row(eqn, axis, [operand_axes[axis]], new_sizes=new_sizes)


def bitcast(eqn: Eqn, axis: int) -> RowWise | None:
    if axis >= len(shape_of(eqn.invars[0])):
        return None  # A narrower dtype adds this axis.
    return on_table_of_one_row(eqn, axis, [axis])


def tile(eqn: Eqn, axis: int) -> RowWise | None:
    if eqn.params["reps"][axis] != 1:
        return None
    return on_table_of_one_row(eqn, axis, [axis])


def pad(eqn: Eqn, axis: int) -> RowWise | None:
    if any(eqn.params["padding_config"][axis]):
        return None
    return on_table_of_one_row(eqn, axis, [axis, None])


def dot(eqn: Eqn, axis: int) -> RowWise:
    """The result has the batch axes, then the other axes of the left operand, then the right's."""
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left, right = map(shape_of, eqn.invars)
    sources: list[OperandAxes] = list(zip(left_batch, right_batch, strict=True))
    sources += [(i, None) for i in axes_other_than([*left_summed, *left_batch], len(left))]
    sources += [(None, i) for i in axes_other_than([*right_summed, *right_batch], len(right))]
    return on_table_of_one_row(eqn, axis, sources[axis])


def window(eqn: Eqn, axis: int) -> RowWise | None:
    """A sliding window, which must be one row high and visit every row."""
    names = "window_dimensions", "window_strides", "base_dilation"
    if any(eqn.params[name][axis] != 1 for name in names) or any(eqn.params["padding"][axis]):
        return None
    return on_table_of_one_row(eqn, axis, [axis])


def convolution(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    if eqn.params["batch_group_count"] != 1:
        return None
    if axis == numbers.out_spec[0]:
        return on_table_of_one_row(eqn, axis, [numbers.lhs_spec[0], None])
    if axis == numbers.out_spec[1] and eqn.params["feature_group_count"] == 1:
        return on_table_of_one_row(eqn, axis, [None, numbers.rhs_spec[0]])
    return None


def fft(eqn: Eqn, axis: int) -> RowWise | None:
    if axis >= len(shape_of(eqn.outvars[0])) - len(eqn.params["fft_lengths"]):
        return None
    return on_table_of_one_row(eqn, axis, [axis])


def on_each_matrix(eqn: Eqn, axis: int) -> RowWise | None:
    """Linear algebra works on the last two axes of its operands."""
    if axis >= len(shape_of(eqn.invars[0])) - 2:
        return None
    return on_table_of_one_row(eqn, axis, [axis] * len(eqn.invars))


def pivots(eqn: Eqn, axis: int) -> RowWise | None:
    if axis == len(shape_of(eqn.invars[0])) - 1:
        return None
    return on_table_of_one_row(eqn, axis, [axis])
