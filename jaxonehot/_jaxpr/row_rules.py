"""For each primitive: does it treat every row alone, and what does it do to one row?

A rule is asked about one axis of an equation's result, along which the rows lie. That need not be
axis 0, since an optimizer may transpose. It answers as if the equation had come from `jax.vmap`:

    c:f32[1000] = reduce_sum[axes=(1,)] b:f32[1000,4]

is row-wise along axis 0. The rows of `b` lie along its axis 0 too, and one row takes a sum of 4
numbers. A rule gives None for an axis along which rows are mixed.

`primitives.py` says which primitive has which rule.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import interpret

OperandAxes = Sequence[int | None]


class RowWise(NamedTuple):
    """How an equation computes each row of its results from the same row of its operands."""

    operand_axes: OperandAxes
    """The axis along which each operand has its rows, or None if all rows share that operand."""
    on_one_row: Callable[[Array, list[Array]], list[Array]]
    """The results, from the row's id and the operands. Rows come and go without their axis."""
    needs_id: bool = False
    """Whether two rows with equal operands may still differ."""


RowRule = Callable[[Eqn, int], RowWise | None]


def on_table_of_one_row(
    eqn: Eqn, axis: int, operand_axes: OperandAxes, **changed_params: Any
) -> RowWise:
    """Do one row by applying the same primitive to tables of height 1."""

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        tables = [with_axis(*pair) for pair in zip(operands, operand_axes, strict=True)]
        results = compat.bind_on_part(eqn, tables, **changed_params)
        return [lax.squeeze(result, [axis]) for result in results]

    return RowWise(operand_axes, on_one_row)


# Shapes and axes.


def with_axis(row: Array, axis: int | None) -> Array:
    """`row` as a table of height 1. An operand that all rows share stays as it is."""
    if axis is None:
        return row
    return lax.expand_dims(row, [axis])


def with_one_at(sizes: Sequence[int], axis: int) -> tuple[int, ...]:
    return (*sizes[:axis], 1, *sizes[axis + 1 :])


def axes_other_than(axes: Collection[int], ndim: int) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def shape_of(atom: Any) -> tuple[int, ...]:
    """The shape of a variable or a literal. A token has none."""
    return getattr(atom.aval, "shape", ())


def size_of(atom: Any) -> int:
    """Its number of entries, for a comparison of costs. A symbolic dimension counts as 1."""
    return math.prod(size for size in shape_of(atom) if isinstance(size, int))


def are_static(shape: Sequence[Any], axes: Iterable[int]) -> bool:
    """Whether `jax.export` has left these sizes as numbers. Only such axes hold a table's rows."""
    return not any(jax.export.is_symbolic_dim(shape[axis]) for axis in axes)


def is_known_less(size: Any, other: Any) -> bool:
    """Whether `size < other`, whatever the symbolic dimensions in them come to be."""
    try:
        return bool(size < other)
    except jax.errors.InconclusiveDimensionOperation:
        return False


def keeps_size(eqn: Eqn, axis: int) -> bool:
    return shape_of(eqn.invars[0])[axis] == shape_of(eqn.outvars[0])[axis]


def same_axis(eqn: Eqn, axis: int) -> OperandAxes:
    """`axis` for each operand that has as many rows there as the result. The rest are shared."""
    height = shape_of(eqn.outvars[0])[axis]
    return [axis if shape_of(atom)[axis : axis + 1] == (height,) else None for atom in eqn.invars]


# The rules.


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
    """A change of sharding does nothing to one row. The kernel decides where the rows live."""
    return RowWise([axis], lambda row_id, operands: operands)


def iota(eqn: Eqn, axis: int) -> RowWise:
    """Along the axis on which it counts, each row is full of its own id."""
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
    """A barrier or a `device_put` is row-wise only where it is the identity on one array."""
    if len(eqn.invars) > 1 or moves_between_devices(eqn):
        return None
    return placement(eqn, axis)


def moves_between_devices(eqn: Eqn) -> bool:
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
    # Unless the operand has the full height there, all rows share it.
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


def tridiagonal_solve(eqn: Eqn, axis: int) -> RowWise | None:
    """The operands are three diagonals and the right-hand sides, behind the same batch axes."""
    if axis >= len(shape_of(eqn.invars[0])) - 1:
        return None
    return on_table_of_one_row(eqn, axis, [axis] * 4)


def pivots(eqn: Eqn, axis: int) -> RowWise | None:
    """The permutation of an LU decomposition lies along the last axis."""
    if axis == len(shape_of(eqn.invars[0])) - 1:
        return None
    return on_table_of_one_row(eqn, axis, [axis])


# The rules for the primitives that `x[...]` and `x.at[...]` become.


LONGEST_LIST = 1024
"""The most indices in `x.at[rows]`. Each touched row searches all of them."""


def static_slice(eqn: Eqn, axis: int) -> RowWise | None:
    if not keeps_size(eqn, axis):
        return None
    limits = with_one_at(eqn.params["limit_indices"], axis)
    return on_table_of_one_row(eqn, axis, [axis], limit_indices=limits)


def dynamic_slice(eqn: Eqn, axis: int) -> RowWise | None:
    if not keeps_size(eqn, axis):
        return None
    sizes = with_one_at(eqn.params["slice_sizes"], axis)
    return on_table_of_one_row(eqn, axis, same_axis(eqn, axis), slice_sizes=sizes)


def dynamic_update_slice(eqn: Eqn, axis: int) -> RowWise | None:
    operand_axes = same_axis(eqn, axis)
    if operand_axes[1] is not None:
        return on_table_of_one_row(eqn, axis, operand_axes)

    # Only a range of rows is replaced. JAX shifts a range that would overhang the table.
    height, length = (shape_of(atom)[axis] for atom in eqn.invars[:2])
    if length == 0:
        return None

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row, updates, *starts = operands
        offset = row_id - _clamped(starts[axis], height - length)
        update = lax.dynamic_slice_in_dim(updates, offset, 1, axis)
        (new,) = compat.bind_on_part(eqn, [with_axis(row, axis), update, *starts])
        return [lax.select((offset >= 0) & (offset < length), lax.squeeze(new, [axis]), row)]

    return RowWise([axis, *operand_axes[1:]], on_one_row, needs_id=True)


def gather(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]

    if axis in numbers.offset_dims:
        # Each slice must hold every row, as in `x[:, columns]`.
        dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
        operand_axis = axes_other_than(dropped, len(sizes))[numbers.offset_dims.index(axis)]
        is_cut = sizes[operand_axis] != shape_of(eqn.invars[0])[operand_axis]
        if is_cut or operand_axis in numbers.start_index_map:
            return None
        sizes = with_one_at(sizes, operand_axis)
        return on_table_of_one_row(eqn, axis, [operand_axis, None], slice_sizes=sizes)

    # Each row has its own indices, into its own row of the operand or into a shared one.
    index_axis = axes_other_than(numbers.offset_dims, len(shape_of(eqn.outvars[0]))).index(axis)
    paired = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return on_table_of_one_row(eqn, axis, [dict(paired).get(index_axis), index_axis])


def scatter(eqn: Eqn, axis: int) -> RowWise | None:
    numbers = eqn.params["dimension_numbers"]
    operand, _, updates = map(shape_of, eqn.invars)

    if axis in numbers.operand_batching_dims:
        # Each row has its own indices, as under `jax.vmap`.
        index_axis = numbers.scatter_indices_batching_dims[
            numbers.operand_batching_dims.index(axis)
        ]
        updates_axis = axes_other_than(numbers.update_window_dims, len(updates))[index_axis]
        return on_table_of_one_row(eqn, axis, [axis, index_axis, updates_axis])

    dropped = [*numbers.inserted_window_dims, *numbers.operand_batching_dims]
    windows = zip(axes_other_than(dropped, len(operand)), numbers.update_window_dims, strict=True)
    updates_axis = dict(windows).get(axis)
    if axis in numbers.scatter_dims_to_operand_dims:
        return _scatter_at_some_rows(eqn, axis, updates_axis)

    # Each update must hold every row, as in `x.at[:, column]`.
    if updates_axis is None or updates[updates_axis] != operand[axis]:
        return None
    return on_table_of_one_row(eqn, axis, [axis, None, updates_axis])


def _scatter_at_some_rows(eqn: Eqn, axis: int, updates_axis: int | None) -> RowWise | None:
    """`x.at[3]` or `x.at[2:5]`: a row takes its share of the updates if its id is in that range."""
    operand, indices, updates = map(shape_of, eqn.invars)
    if len(indices) > 1:
        return _scatter_at_listed_rows(eqn, axis)
    position = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims.index(axis)
    length = 1 if updates_axis is None else updates[updates_axis]
    last_start = operand[axis] - length

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row, index, updates = operands
        start = index[position]
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            start = _clamped(start, last_start)
        offset = row_id - start
        is_hit = (offset >= 0) & (offset < length) & (start >= 0) & (start <= last_start)
        if updates_axis is not None:
            updates = lax.dynamic_slice_in_dim(updates, offset, 1, updates_axis)
        (new,) = compat.bind_on_part(
            eqn, [with_axis(row, axis), index.at[position].set(0), updates]
        )
        return [lax.select(is_hit, lax.squeeze(new, [axis]), row)]

    return RowWise([axis, None, None], on_one_row, needs_id=True)


def _scatter_at_listed_rows(eqn: Eqn, axis: int) -> RowWise | None:
    """`x.at[rows]`: the updates are combined in a small table, with a place for each listed row.

    For `x.at[[7, 2, 7]].add(u)` the places are `[0, 1, 0]`, and the small table is `[u[0] + u[2],
    u[1], 0]`. Each row of `x` then looks for its id in the list, and takes that place.
    """
    numbers = eqn.params["dimension_numbers"]
    operand, indices, _ = map(shape_of, eqn.invars)
    count = math.prod(indices[:-1])
    is_one_row_each = axis in numbers.inserted_window_dims and not numbers.operand_batching_dims
    is_apply = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None
    is_short = isinstance(count, int) and 0 < count <= LONGEST_LIST
    if not is_one_row_each or is_apply or not is_short:
        return None
    position = numbers.scatter_dims_to_operand_dims.index(axis)
    small_shape = (*operand[:axis], count, *operand[axis + 1 :])
    mode = eqn.params["mode"]

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        row, index, updates = map(jnp.asarray, operands)
        listed = index[..., position].ravel()
        if mode == lax.GatherScatterMode.CLIP:
            listed = _clamped(listed, operand[axis] - 1)
        # A row's place is the first one at which it is listed.
        places = jnp.argmax(listed[:, None] == listed, axis=1).astype(index.dtype)
        index = index.at[..., position].set(places.reshape(indices[:-1]))

        def scattered(operation: Callable[..., Array], start: float, updates: Array) -> Array:
            # The cast takes an infinite start to the end of an integer dtype's range.
            small = jnp.full(small_shape, start, jnp.float32).astype(updates.dtype)
            return operation(small, index, updates, numbers, mode=mode)

        def own(small: Array) -> Array:
            return lax.dynamic_index_in_dim(small, jnp.argmax(listed == row_id), axis, False)

        operation, start, combine = SCATTERS[eqn.primitive.name]
        changes = scattered(operation, start, updates)
        new = combine(row, own(changes))
        if math.isinf(start) and jnp.issubdtype(row.dtype, jnp.floating):
            # Under `min` and `max`, JAX gives a row that ties with `n` updates 1 / (n + 1) of the
            # derivative, where `combine` would give it half. JAX's own rule finds that share.
            extremes, fixed_updates = lax.stop_gradient((changes, updates))
            again = lambda small: operation(small, index, fixed_updates, numbers, mode=mode)
            _, shares = jax.jvp(again, (extremes,), (jnp.ones_like(extremes),))
            new = _with_ties_shared(new, row, own(changes), own(shares))
        # With an index along other axes too, only some entries of a listed row are written.
        is_hit = own(scattered(lax.scatter, 0, jnp.ones(updates.shape, bool)))
        return [lax.select(is_hit & (listed == row_id).any(), new, row)]

    return RowWise([axis, None, None], on_one_row, needs_id=True)


def _with_ties_shared(extreme: Array, row: Array, change: Array, share_of_row: Array) -> Array:
    """`extreme`, with a weighted mean of the derivatives of `row` and `change` where they tie."""
    is_tie = (row == change) & jnp.isfinite(row)
    gap = jnp.where(is_tie, change - row, 0)
    return jnp.where(is_tie, change - share_of_row * gap, extreme)


def _clamped(index: Array, last: int) -> Array:
    return lax.clamp(jnp.zeros_like(index), index, jnp.full_like(index, last))


SCATTERS: dict[str, tuple[Callable[..., Array], float, Callable[..., Array]]] = {
    "scatter": (lax.scatter, 0, lambda row, change: change),
    "scatter-add": (lax.scatter_add, 0, jnp.add),
    "scatter-sub": (lax.scatter_add, 0, jnp.subtract),
    "scatter-mul": (lax.scatter_mul, 1, jnp.multiply),
    "scatter-min": (lax.scatter_min, math.inf, jnp.minimum),
    "scatter-max": (lax.scatter_max, -math.inf, jnp.maximum),
}
"""How each scatter gathers a row's updates, from which start, and how it then changes the row."""
