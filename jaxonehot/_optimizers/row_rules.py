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
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn

OperandAxes = Sequence[int | None]


class RowWise(NamedTuple):
    """How an equation computes each row of its results from the same row of its operands."""

    operand_axes: OperandAxes
    """The axis along which each operand has its rows, or None if all rows share that operand."""
    on_one_row: Callable[[Array, list[Array]], list[Array]]
    """The results, from the row's id and the operands. Rows come and go without their axis."""
    needs_id: bool = False
    """Whether two rows with equal operands may still differ."""


Rule = Callable[[Eqn, int], RowWise | None]


def row_wise(eqn: Eqn, axis: int) -> RowWise | None:
    """How `eqn` treats each row alone, if its results have their rows along `axis`."""
    rule = _RULES.get(eqn.primitive.name)
    if rule is None:
        return None
    return rule(eqn, axis)


def _on_table_of_one_row(
    eqn: Eqn, axis: int, operand_axes: OperandAxes, **changed_params: Any
) -> RowWise:
    """Do one row by applying the same primitive to tables of height 1."""

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        tables = [_with_axis(*pair) for pair in zip(operands, operand_axes, strict=True)]
        results = compat.bind(eqn, tables, **changed_params)
        return [lax.squeeze(result, [axis]) for result in results]

    return RowWise(operand_axes, on_one_row)


def _with_axis(row: Array, axis: int | None) -> Array:
    if axis is None:
        return row
    return lax.expand_dims(row, [axis])


def _with_one_at(sizes: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*sizes[:axis], 1, *sizes[axis + 1 :])


def _axes_other_than(axes: Collection[int], ndim: int) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def shape_of(atom: Any) -> tuple[int, ...]:
    """The shape of a variable or a literal. A token has none."""
    return getattr(atom.aval, "shape", ())


def _keeps_size(eqn: Eqn, axis: int) -> bool:
    return shape_of(eqn.invars[0])[axis] == shape_of(eqn.outvars[0])[axis]


def _same_axis(eqn: Eqn, axis: int) -> OperandAxes:
    """`axis` for each operand that has as many rows there as the result. The rest are shared."""
    height = shape_of(eqn.outvars[0])[axis]
    return [axis if shape_of(atom)[axis : axis + 1] == (height,) else None for atom in eqn.invars]


def _elementwise(eqn: Eqn, axis: int) -> RowWise:
    operand_axes = _same_axis(eqn, axis)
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


def _placement(eqn: Eqn, axis: int) -> RowWise:
    """Where the touched rows live is for the kernel to say."""
    return RowWise([axis], lambda row_id, operands: operands)


def _iota(eqn: Eqn, axis: int) -> RowWise:
    shape = eqn.params["shape"]
    if eqn.params["dimension"] != axis:
        return _on_table_of_one_row(eqn, axis, [], shape=_with_one_at(shape, axis))

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row_shape = shape[:axis] + shape[axis + 1 :]
        return [lax.broadcast(lax.convert_element_type(row_id, eqn.params["dtype"]), row_shape)]

    return RowWise([], on_one_row, needs_id=True)


def _works_along(param: str) -> Rule:
    """For a primitive that keeps every axis in its place, and mixes those that `param` names."""

    def rule(eqn: Eqn, axis: int) -> RowWise | None:
        if axis in jax.tree.leaves(eqn.params[param]):
            return None
        return _on_table_of_one_row(eqn, axis, _same_axis(eqn, axis))

    return rule


def _removes(param: str) -> Rule:
    """For a primitive whose results lack the axes that `param` names."""

    def rule(eqn: Eqn, axis: int) -> RowWise:
        removed = jax.tree.leaves(eqn.params[param])
        kept = _axes_other_than(removed, len(shape_of(eqn.invars[0])))
        return _on_table_of_one_row(eqn, axis, [kept[axis]])

    return rule


def _stack(eqn: Eqn, axis: int) -> RowWise | None:
    kept = _axes_other_than([eqn.params["axis"]], len(shape_of(eqn.outvars[0])))
    if axis not in kept:
        return None
    return _on_table_of_one_row(eqn, axis, [kept.index(axis)] * len(eqn.invars))


def _transpose(eqn: Eqn, axis: int) -> RowWise:
    return _on_table_of_one_row(eqn, axis, [eqn.params["permutation"][axis]])


def _broadcast(eqn: Eqn, axis: int) -> RowWise:
    shape = eqn.params["shape"]
    targets = list(eqn.params["broadcast_dimensions"])
    operand_axis = None
    if axis in targets and shape_of(eqn.invars[0])[targets.index(axis)] == shape[axis]:
        operand_axis = targets.index(axis)
    return _on_table_of_one_row(eqn, axis, [operand_axis], shape=_with_one_at(shape, axis))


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
    new_sizes = _with_one_at(new_shape, axis)
    return _on_table_of_one_row(eqn, axis, [operand_axes[axis]], new_sizes=new_sizes)


def _bitcast(eqn: Eqn, axis: int) -> RowWise | None:
    if axis >= len(shape_of(eqn.invars[0])):
        return None  # A narrower dtype adds this axis.
    return _on_table_of_one_row(eqn, axis, [axis])


def _tile(eqn: Eqn, axis: int) -> RowWise | None:
    if eqn.params["reps"][axis] != 1:
        return None
    return _on_table_of_one_row(eqn, axis, [axis])


def _pad(eqn: Eqn, axis: int) -> RowWise | None:
    if any(eqn.params["padding_config"][axis]):
        return None
    return _on_table_of_one_row(eqn, axis, [axis, None])


def _slice(eqn: Eqn, axis: int) -> RowWise | None:
    if not _keeps_size(eqn, axis):
        return None
    limits = _with_one_at(eqn.params["limit_indices"], axis)
    return _on_table_of_one_row(eqn, axis, [axis], limit_indices=limits)


def _dynamic_slice(eqn: Eqn, axis: int) -> RowWise | None:
    if not _keeps_size(eqn, axis):
        return None
    sizes = _with_one_at(eqn.params["slice_sizes"], axis)
    return _on_table_of_one_row(eqn, axis, _same_axis(eqn, axis), slice_sizes=sizes)


def _dynamic_update_slice(eqn: Eqn, axis: int) -> RowWise | None:
    operand_axes = _same_axis(eqn, axis)
    if operand_axes[1] is None:
        return None
    return _on_table_of_one_row(eqn, axis, operand_axes)


def _dot(eqn: Eqn, axis: int) -> RowWise:
    """The result has the batch axes, then the other axes of the left operand, then the right's."""
    (left_summed, right_summed), (left_batch, right_batch) = eqn.params["dimension_numbers"]
    left, right = map(shape_of, eqn.invars)
    sources: list[OperandAxes] = list(zip(left_batch, right_batch, strict=True))
    sources += [(i, None) for i in _axes_other_than([*left_summed, *left_batch], len(left))]
    sources += [(None, i) for i in _axes_other_than([*right_summed, *right_batch], len(right))]
    return _on_table_of_one_row(eqn, axis, sources[axis])


def _gather(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]

    if axis in numbers.offset_dims:
        # Each slice must hold every row, as in `x[:, columns]`.
        dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
        operand_axis = _axes_other_than(dropped, len(sizes))[numbers.offset_dims.index(axis)]
        is_cut = sizes[operand_axis] != shape_of(eqn.invars[0])[operand_axis]
        if is_cut or operand_axis in numbers.start_index_map:
            return None
        sizes = _with_one_at(sizes, operand_axis)
        return _on_table_of_one_row(eqn, axis, [operand_axis, None], slice_sizes=sizes)

    # Each row has its own indices, into its own row of the operand or into a shared one.
    index_axis = _axes_other_than(numbers.offset_dims, len(shape_of(eqn.outvars[0]))).index(axis)
    paired = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return _on_table_of_one_row(eqn, axis, [dict(paired).get(index_axis), index_axis])


def _scatter(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    operand, _, updates = map(shape_of, eqn.invars)

    if axis in numbers.operand_batching_dims:
        # Each row has its own indices, as under `jax.vmap`.
        index_axis = numbers.scatter_indices_batching_dims[
            numbers.operand_batching_dims.index(axis)
        ]
        updates_axis = _axes_other_than(numbers.update_window_dims, len(updates))[index_axis]
        return _on_table_of_one_row(eqn, axis, [axis, index_axis, updates_axis])

    dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    windows = zip(_axes_other_than(dropped, len(operand)), numbers.update_window_dims, strict=True)
    updates_axis = dict(windows).get(axis)
    if axis in numbers.scatter_dims_to_operand_dims:
        return _scatter_at_some_rows(eqn, axis, updates_axis)

    # Each update must hold every row, as in `x.at[:, column]`.
    if updates_axis is None or updates[updates_axis] != operand[axis]:
        return None
    return _on_table_of_one_row(eqn, axis, [axis, None, updates_axis])


def _scatter_at_some_rows(eqn: Eqn, axis: int, updates_axis: int | None) -> RowWise | None:
    """`x.at[3]` or `x.at[2:5]`: a row takes its share of the updates if its id is in that range."""
    operand, indices, updates = map(shape_of, eqn.invars)
    if len(indices) > 1:
        return None  # With a list of indices, each row would have to search all of it.
    position = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims.index(axis)
    length = 1 if updates_axis is None else updates[updates_axis]
    last_start = operand[axis] - length

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row, index, updates = operands
        start = index[position]
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            start = lax.clamp(jnp.zeros_like(start), start, jnp.full_like(start, last_start))
        offset = row_id - start
        is_hit = (offset >= 0) & (offset < length) & (start >= 0) & (start <= last_start)
        if updates_axis is not None:
            updates = lax.dynamic_slice_in_dim(updates, offset, 1, updates_axis)
        (new,) = compat.bind(eqn, [_with_axis(row, axis), index.at[position].set(0), updates])
        return [lax.select(is_hit, lax.squeeze(new, [axis]), row)]

    return RowWise([axis, None, None], on_one_row, needs_id=True)


def _window(eqn: Eqn, axis: int) -> RowWise | None:
    """A sliding window, which must be one row high and visit every row."""
    names = "window_dimensions", "window_strides", "base_dilation"
    if any(eqn.params[name][axis] != 1 for name in names) or any(eqn.params["padding"][axis]):
        return None
    return _on_table_of_one_row(eqn, axis, [axis])


def _convolution(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    if axis != numbers.out_spec[0] or eqn.params["batch_group_count"] != 1:
        return None
    return _on_table_of_one_row(eqn, axis, [numbers.lhs_spec[0], None])


def _fft(eqn: Eqn, axis: int) -> RowWise | None:
    if axis >= len(shape_of(eqn.outvars[0])) - len(eqn.params["fft_lengths"]):
        return None
    return _on_table_of_one_row(eqn, axis, [axis])


def _on_each_matrix(eqn: Eqn, axis: int) -> RowWise | None:
    """Linear algebra works on the last two axes of its operands."""
    if axis >= len(shape_of(eqn.invars[0])) - 2:
        return None
    return _on_table_of_one_row(eqn, axis, [axis] * len(eqn.invars))


def _pivots(eqn: Eqn, axis: int) -> RowWise | None:
    if axis == len(shape_of(eqn.invars[0])) - 1:
        return None
    return _on_table_of_one_row(eqn, axis, [axis])


REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
"""The reductions that may also run over the rows of a gradient, as a statistic."""

_RARE_ELEMENTWISE = (
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "clz", "population_count"),
    *("eq_to", "le_to", "lt_to", "mulhi", "fma", "fmuladd", "stage"),
    *("log2", "log2p1", "exp2m1", "sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi"),
    *("atan2pi", "regularized_incomplete_beta"),
)
_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")
_LINEAR_ALGEBRA = ("cholesky", "triangular_solve", "eigh", "svd", "qr", "lu")

_RULES: dict[str, Rule] = {
    **dict.fromkeys([*compat.ELEMENTWISE, *_RARE_ELEMENTWISE], _elementwise),
    **dict.fromkeys(compat.PLACEMENTS, _placement),
    **dict.fromkeys([*REDUCTIONS, "reduce_prod", "reduce_xor"], _removes("axes")),
    **dict.fromkeys(["argmax", "argmin"], _removes("axes")),
    **dict.fromkeys([*_CUMULATIVE, "split", "top_k"], _works_along("axis")),
    **dict.fromkeys(["concatenate", "sort"], _works_along("dimension")),
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys(_WINDOWS, _window),
    **dict.fromkeys(_LINEAR_ALGEBRA, _on_each_matrix),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "fft": _fft,
    "gather": _gather,
    "iota": _iota,
    "lu_pivots_to_permutation": _pivots,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _works_along("dimensions"),
    "slice": _slice,
    "squeeze": _removes("dimensions"),
    "stack": _stack,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _removes("axis"),
}
