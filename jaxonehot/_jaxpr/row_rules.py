"""For each primitive: does it treat every row alone, and what does it do to one row?

A rule is asked about one axis of an equation's result, along which the rows lie. That need not be
axis 0, since an optimizer may transpose. It answers as if the equation had come from `jax.vmap`:

    c:f32[1000] = reduce_sum[axes=(1,)] b:f32[1000,4]

is row-wise along axis 0. The rows of `b` lie along its axis 0 too, and one row takes a sum of 4
numbers. A rule gives None for an axis along which rows are mixed.

To teach `lazy` another primitive, add a rule to `_RULES`, and a use of it to `ROW_WISE` in
`tests/optimizers/test_row_rules.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.indexing_rules import INDEXING_RULES
from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._jaxpr.row_wise import (
    OperandAxes,
    RowWise,
    Rule,
    axes_other_than,
    on_table_of_one_row,
    same_axis,
    shape_of,
    with_one_at,
)


def row_wise(eqn: Eqn, axis: int) -> RowWise | None:
    """How `eqn` treats each row alone, if its results have their rows along `axis`."""
    rule = _RULES.get(compat.operation_name(eqn))
    if rule is None:
        return None
    return rule(eqn, axis)


def is_known(eqn: Eqn) -> bool:
    """Whether a rule can judge `eqn`. If not, it may treat each row alone all the same."""
    if eqn.primitive.name == "scan":
        return is_map(eqn)
    return compat.operation_name(eqn) in _RULES


def _elementwise(eqn: Eqn, axis: int) -> RowWise:
    operand_axes = same_axis(eqn, axis)
    # A sharding would still name the row axis.
    changed_params = {name: None for name in eqn.params if name == "sharding"}

    def without_axis(operand: Array, operand_axis: int | None) -> Array:
        if operand_axis is None and jnp.ndim(operand) > 0:
            return lax.squeeze(operand, [axis])
        return operand

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        rows = [without_axis(*pair) for pair in zip(operands, operand_axes, strict=True)]
        return compat.bind(eqn, rows, **changed_params)

    return RowWise(operand_axes, on_one_row)


def _elementwise_function(function: Callable[..., Any]) -> Rule:
    """For a function whose equation fixes the shapes of its operands, which are all alike."""

    def rule(eqn: Eqn, axis: int) -> RowWise:
        return RowWise(same_axis(eqn, axis), lambda row_id, rows: jax.tree.leaves(function(*rows)))

    return rule


def _placement(eqn: Eqn, axis: int) -> RowWise:
    """Where the touched rows live is for the kernel to say."""
    return RowWise([axis], lambda row_id, operands: operands)


def _iota(eqn: Eqn, axis: int) -> RowWise:
    shape = eqn.params["shape"]
    if eqn.params["dimension"] != axis:
        return on_table_of_one_row(eqn, axis, [], shape=with_one_at(shape, axis))

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row_shape = shape[:axis] + shape[axis + 1 :]
        return [lax.broadcast(lax.convert_element_type(row_id, eqn.params["dtype"]), row_shape)]

    return RowWise([], on_one_row, needs_id=True)


def _works_along(param: str) -> Rule:
    """For a primitive that keeps every axis in its place, and mixes those that `param` names."""

    def rule(eqn: Eqn, axis: int) -> RowWise | None:
        if axis in jax.tree.leaves(eqn.params[param]):
            return None
        return on_table_of_one_row(eqn, axis, same_axis(eqn, axis))

    return rule


def _removes(param: str) -> Rule:
    """For a primitive whose results lack the axes that `param` names."""

    def rule(eqn: Eqn, axis: int) -> RowWise:
        removed = jax.tree.leaves(eqn.params[param])
        kept = axes_other_than(removed, len(shape_of(eqn.invars[0])))
        return on_table_of_one_row(eqn, axis, [kept[axis]])

    return rule


def _barrier(eqn: Eqn, axis: int) -> RowWise | None:
    if len(eqn.invars) > 1:
        return None
    return _placement(eqn, axis)


def is_map(eqn: Eqn) -> bool:
    """Whether `eqn` is a `scan` that carries nothing, as `lax.map` is."""
    return eqn.primitive.name == "scan" and compat.scan_counts(eqn)[1] == 0 and not eqn.effects


def _map(eqn: Eqn, axis: int) -> RowWise | None:
    """The body of a map over the rows is already a function of one row."""
    if not is_map(eqn) or axis != 0:
        return None
    (body,) = compat.bodies(eqn)
    num_shared, _ = compat.scan_counts(eqn)
    operand_axes = [None] * num_shared + [0] * (len(eqn.invars) - num_shared)
    return RowWise(operand_axes, lambda row_id, rows: list(map(jnp.asarray, interpret(body, rows))))


def _stack(eqn: Eqn, axis: int) -> RowWise | None:
    kept = axes_other_than([eqn.params["axis"]], len(shape_of(eqn.outvars[0])))
    if axis not in kept:
        return None
    return on_table_of_one_row(eqn, axis, [kept.index(axis)] * len(eqn.invars))


def _transpose(eqn: Eqn, axis: int) -> RowWise:
    return on_table_of_one_row(eqn, axis, [eqn.params["permutation"][axis]])


def _broadcast(eqn: Eqn, axis: int) -> RowWise:
    shape = eqn.params["shape"]
    targets = list(eqn.params["broadcast_dimensions"])
    operand_axis = None
    if axis in targets and shape_of(eqn.invars[0])[targets.index(axis)] == shape[axis]:
        operand_axis = targets.index(axis)
    return on_table_of_one_row(eqn, axis, [operand_axis], shape=with_one_at(shape, axis))


def _reshape(eqn: Eqn, axis: int) -> RowWise | None:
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


def _bitcast(eqn: Eqn, axis: int) -> RowWise | None:
    if axis >= len(shape_of(eqn.invars[0])):
        return None  # A narrower dtype adds this axis.
    return on_table_of_one_row(eqn, axis, [axis])


def _tile(eqn: Eqn, axis: int) -> RowWise | None:
    if eqn.params["reps"][axis] != 1:
        return None
    return on_table_of_one_row(eqn, axis, [axis])


def _pad(eqn: Eqn, axis: int) -> RowWise | None:
    if any(eqn.params["padding_config"][axis]):
        return None
    return on_table_of_one_row(eqn, axis, [axis, None])


def _dot(eqn: Eqn, axis: int) -> RowWise:
    """The result has the batch axes, then the other axes of the left operand, then the right's."""
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left, right = map(shape_of, eqn.invars)
    sources: list[OperandAxes] = list(zip(left_batch, right_batch, strict=True))
    sources += [(i, None) for i in axes_other_than([*left_summed, *left_batch], len(left))]
    sources += [(None, i) for i in axes_other_than([*right_summed, *right_batch], len(right))]
    return on_table_of_one_row(eqn, axis, sources[axis])


def _window(eqn: Eqn, axis: int) -> RowWise | None:
    """A sliding window, which must be one row high and visit every row."""
    names = "window_dimensions", "window_strides", "base_dilation"
    if any(eqn.params[name][axis] != 1 for name in names) or any(eqn.params["padding"][axis]):
        return None
    return on_table_of_one_row(eqn, axis, [axis])


def _convolution(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    if axis != numbers.out_spec[0] or eqn.params["batch_group_count"] != 1:
        return None
    return on_table_of_one_row(eqn, axis, [numbers.lhs_spec[0], None])


def _fft(eqn: Eqn, axis: int) -> RowWise | None:
    if axis >= len(shape_of(eqn.outvars[0])) - len(eqn.params["fft_lengths"]):
        return None
    return on_table_of_one_row(eqn, axis, [axis])


def _on_each_matrix(eqn: Eqn, axis: int) -> RowWise | None:
    """Linear algebra works on the last two axes of its operands."""
    if axis >= len(shape_of(eqn.invars[0])) - 2:
        return None
    return on_table_of_one_row(eqn, axis, [axis] * len(eqn.invars))


def _pivots(eqn: Eqn, axis: int) -> RowWise | None:
    if axis == len(shape_of(eqn.invars[0])) - 1:
        return None
    return on_table_of_one_row(eqn, axis, [axis])


REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
"""The reductions that may also run over the rows of a gradient, as a statistic."""

_RARE_ELEMENTWISE = (
    "jaxonehot_round",
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "clz", "population_count"),
    *("eq_to", "le_to", "lt_to", "mulhi", "fma", "fmuladd", "stage"),
    *("log2", "log2p1", "exp2m1", "sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi"),
    *("atan2pi", "regularized_incomplete_beta"),
)
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")
_LINEAR_ALGEBRA = ("cholesky", "triangular_solve", "eigh", "svd", "qr", "lu")

_RULES: dict[str, Rule] = {
    **dict.fromkeys([*compat.ELEMENTWISE, *_RARE_ELEMENTWISE], _elementwise),
    **dict.fromkeys(compat.PLACEMENTS, _placement),
    **dict.fromkeys([*REDUCTIONS, "reduce_prod", "reduce_xor"], _removes("axes")),
    **dict.fromkeys(["argmax", "argmin"], _removes("axes")),
    **dict.fromkeys([*_CUMULATIVE, "split", "top_k"], _works_along("axis")),
    **dict.fromkeys(["concatenate", "sort"], _works_along("dimension")),
    **INDEXING_RULES,
    **dict.fromkeys(_WINDOWS, _window),
    **dict.fromkeys(_LINEAR_ALGEBRA, _on_each_matrix),
    "Frexp": _elementwise_function(jnp.frexp),
    "Ldexp": _elementwise_function(jnp.ldexp),
    "approx_top_k": _works_along("reduction_dimension"),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "fft": _fft,
    "iota": _iota,
    "lu_pivots_to_permutation": _pivots,
    "optimization_barrier": _barrier,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _works_along("dimensions"),
    "scan": _map,
    "squeeze": _removes("dimensions"),
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _removes("axis"),
}
