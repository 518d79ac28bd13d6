"""Turning a product with a one-hot into a lookup, however the one-hot is written.

    x = ids[..., None] == jnp.arange(n)     a pattern of `one_hot_patterns.py` matches this
    y = (x * weights[..., None]).sum(1)     the rules here carry its ids and values along
    y @ table                               and this becomes `MultiHot(ids, n, weights) @ table`

The operations that make the dense array are held back meanwhile. They run only if something else
needs it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.ids import PAD, id_dtype, past_the_end, poison
from jaxonehot._core.sharding import unsplit, vary_like
from jaxonehot._encoding import MultiHot
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import KEEPING_VALUES, fill_of_result
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.gather_spec import can_number
from jaxonehot._jaxpr.interpreter import all_built, built, conform
from jaxonehot._jaxpr.primitives import ELEMENTWISE, axis_pairs, record_of, row_wise
from jaxonehot._jaxpr.row_rules import are_static, axes_other_than
from jaxonehot._kernels import IndexedSlices
from jaxonehot._rowsparse import RowLayout
from jaxonehot._sparsify.constants import InspectedThunk, known_fill, unrepeated
from jaxonehot._sparsify.one_hot_patterns import (
    BAD,
    PATTERNS,
    DenseBlock,
    HotEntries,
    can_compare,
    folded,
    joined,
    without_repeats,
)
from jaxonehot._sparsify.pushdown import entries_at, entry_of_stack, lazily
from jaxonehot._sparsify.sums import SumOfRows, Term
from jaxonehot._sparsify.thunks import (
    DelayedEqn,
    Lazy,
    can_wait,
    holds_table,
    is_empty,
    thunks_of,
    type_of,
    type_of_entry,
)


class _LazyOneHot(Lazy):
    """An array that is also known by its `HotEntries`. `dense` is the thunk that would build it."""

    def __init__(self, hot: HotEntries, dense: Any, aval: Any) -> None:
        self.hot = hot
        self.dense = dense
        self.aval = aval
        self.home = getattr(dense, "home", None)
        self.depth = getattr(dense, "depth", 0)

    def build(self) -> Array:
        return built(self.dense)

    @property
    def slicer(self) -> Callable[[Array], Any] | None:  # type: ignore[override]
        return self._entry if self.hot.class_axis else None

    def _entry(self, number: Array) -> "_LazyOneHot":
        """One entry along axis 0, for a turn of a `scan`."""
        hot = self.hot.spread(self.aval.shape)
        aval = type_of_entry(self.aval)
        if self.aval.shape[0] == 0:
            # A `scan` of no turns traces its body all the same, and any entry will do.
            ids, values = jnp.full(hot.ids.shape[1:], PAD), hot.values.sum(0, hot.values.dtype)
            dense = jnp.zeros(aval.shape, aval.dtype)
        else:
            ids, values = hot.ids[number], hot.values[number]
            dense = entry_of_stack(self, number)
        return _LazyOneHot(
            hot._replace(ids=ids, values=values, class_axis=hot.class_axis - 1), dense, aval
        )


def is_one_hot(value: Any) -> bool:
    return isinstance(value, _LazyOneHot)


def step(eqn: Eqn, args: list[Any], is_inspected: bool) -> Sequence[Any] | None:
    """The results of `eqn`, or None if it has no rule.

    `is_inspected` says that a product follows, so that a new one-hot is worth matching.
    """
    name = eqn.primitive.name
    hots = [arg.hot if isinstance(arg, _LazyOneHot) else None for arg in args]
    if name in _SPARSE_PRODUCTS:
        return _sparse_product(eqn, args)
    if not (any(hots) or is_inspected) or not can_wait(eqn, args):
        return None
    if name == "dot_general":
        return _dot(eqn, args, hots)

    results: Sequence[Any] | None = None
    if any(hots):
        results = apply(eqn, args, hots, is_inspected)
    elif name in PATTERNS and (hot := PATTERNS[name](eqn, args)):
        results = [hot]
    if not results:
        return None
    results = [x.with_wrapped_sums() if isinstance(x, HotEntries) else x for x in results]
    if any(x is None for x in results):
        return None
    return [
        _LazyOneHot(x, dense, dense.aval) if isinstance(x, HotEntries) else conform(x, dense.aval)
        for x, dense in zip(results, thunks_of(DelayedEqn(eqn, args)), strict=True)
    ]


def as_sum_of_rows(value: Any) -> Any:
    """`one_hot[..., None] * rows` as a sum of rows, if `value` is held as a one-hot."""
    if not isinstance(value, _LazyOneHot) or value.hot.background or value.hot.ragged:
        return value
    hot = value.hot
    others = axes_other_than([hot.class_axis], value.aval.ndim)
    shared = [number for number in range(len(others)) if hot.ids.shape[number] == 1]
    indexed = [axis for number, axis in enumerate(others) if number not in shared]
    # An axis along which the ids are the same lies within a row. Each other is an index axis.
    layout = RowLayout(value.aval.shape, tuple(sorted([hot.class_axis, *indexed])))
    has_ids = are_static(layout.shape, layout.axes) and can_number(layout.index_shape)
    if not (has_ids and jnp.issubdtype(value.aval.dtype, jnp.inexact)):
        return value

    ids = lax.squeeze(hot.ids, shared)
    places = dict(zip(indexed, jnp.indices(ids.shape), strict=False))
    places[hot.class_axis] = jnp.maximum(ids, 0)
    ids = layout.ids([places[axis] for axis in layout.axes], ids != PAD)
    values = jnp.where(hot.ids == BAD, jnp.nan, hot.spread(value.aval.shape).values)
    rows = jnp.moveaxis(values, shared, range(-len(shared), 0))
    return SumOfRows((Term(IndexedSlices.of(ids, rows), layout.axes),), value.aval)


# Dense products.


def _dot(eqn: Eqn, args: list[Any], hots: list[HotEntries | None]) -> list[Array] | None:
    """A product that sums over the classes. Along its other paired axes, tables are stacked."""
    aval = eqn.outvars[0].aval
    contracted, batched = eqn.params["dimension_numbers"]
    for side, hot in enumerate(hots):
        if hot and hot.class_axis in contracted[side] and not hot.background:
            break
    else:
        return None
    # Each paired axis of the one-hot, with the table's axis that it is paired with.
    partners = dict(zip(batched[side], batched[1 - side], strict=True))
    partners.update(zip(contracted[side], contracted[1 - side], strict=True))
    row_axis = partners.pop(hot.class_axis)
    stacked = len(partners)
    if aval.dtype == bool or (stacked and hot.ragged):
        return None

    matrix = eqn.invars[side].aval
    hot = hot.spread(matrix.shape)
    in_bags = [axis - (axis > hot.class_axis) for axis in partners]
    num_batched = len(batched[side])
    num_free = matrix.ndim - stacked - 1

    def times(ids: Array, values: Array, table: Array) -> Array:
        return _times(hot._replace(ids=ids, values=values), table, eqn.params["precision"])

    for _ in range(stacked):
        times = jax.vmap(times)

    def product(ids: Array, values: Array, table: Array) -> Array:
        table = jnp.moveaxis(table, [*partners.values(), row_axis], range(stacked + 1))
        if stacked:
            ids, values = (jnp.moveaxis(x, in_bags, range(stacked)) for x in (ids, values))
        else:
            ids, values = (_split_like(x, matrix, hot.class_axis) for x in (ids, values))
        rows = times(ids, values.astype(aval.dtype), table.astype(aval.dtype))
        if stacked > num_batched:
            rows = rows.sum(tuple(range(num_batched, stacked)))
        if side:
            # The left operand's free axes come first.
            free = range(num_batched, num_batched + num_free)
            rows = jnp.moveaxis(rows, free, range(rows.ndim - num_free, rows.ndim))
        return conform(rows, aval)

    # The table may be a thunk, and `lazily` pushes the lookup down into it.
    return [built(lazily(product, hot.ids, hot.values, args[1 - side]))]


def _split_like(bags: Array, matrix: Any, class_axis: int) -> Array:
    """On an Explicit mesh, each device takes the bags of its own part of the dense `matrix`."""
    spec = list(matrix.sharding.spec)
    del spec[class_axis]
    if not any(spec):
        return bags
    return jax.sharding.reshard(bags, matrix.sharding.update(spec=jax.P(*spec)))


def _times(hot: HotEntries, table: Array, precision: Any) -> Array:
    """Bags that are `spread`, times a table: a matmul for each block, and a lookup for the rest."""
    if hot.ragged:
        table = hot.ragged(table)
    ends = [0]
    terms = []
    for first_entry, first_class, size in hot.blocks:
        ends += [first_entry, first_entry + size]
        numbers = hot.values[..., first_entry : first_entry + size]
        rows = table[first_class : first_class + size]
        terms.append(jnp.tensordot(numbers, rows, 1, precision=precision))
    between_blocks = list(map(slice, ends[::2], [*ends[1::2], hot.width]))
    without_blocks = lambda x: jnp.concatenate([x[..., each] for each in between_blocks], -1)
    ids, values = (without_blocks(x) if terms else x for x in (hot.ids, hot.values))
    looked_up = MultiHot(ids, len(table), None if hot.is_unit else values, check=False) @ table
    return sum(terms, looked_up)


# Products of `jax.experimental.sparse`.

_SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general")


def _sparse_product(eqn: Eqn, args: list[Any]) -> list[Array] | None:
    """A lookup, and then JAX's own product with what it read, which takes any batch axes.

        columns [7, 2, 7] @ table    becomes    columns [0, 1, 2] @ table[[7, 2, 7]]

    The operands are the stored numbers, their indices, a `BCSR`'s row starts, and the table.
    """
    table = args[-1]
    if not isinstance(table, Lazy) or not table.holds_table:
        return None
    data, indices, *row_starts = map(jnp.asarray, all_built(args[:-1]))
    (summed, row_axes), _ = eqn.params["dimension_numbers"]
    info = eqn.params["lhs_spinfo"]

    # A `BCSR` stores the indices of its last sparse axis, and a `BCOO` a column for each.
    columns = indices[..., None] if row_starts else indices
    first_stored = indices.ndim if row_starts else indices.ndim - 2
    stored = [axis for axis in summed if 0 <= axis - first_stored < columns.shape[-1]]
    if len(summed) != 1 or not stored or not indices.size:
        return None
    (axis,) = stored
    (row_axis,) = row_axes

    ids = columns[..., axis - first_stored].astype(int)
    ids = jnp.where(ids < 0, ids + info.shape[axis], ids)
    # An index that is out of bounds marks a spare place, and must stay out of bounds.
    ids = past_the_end(ids, info.shape[axis])
    places = jnp.where(ids < info.shape[axis], jnp.arange(ids.size).reshape(ids.shape), ids.size)
    columns = columns.astype(int).at[..., axis - first_stored].set(places)
    take = lambda table, ids: jnp.take(table, ids, row_axis, mode="fill", fill_value=0)
    rows = built(lazily(take, table, ids.ravel()))

    shape = (*info.shape[:axis], ids.size, *info.shape[axis + 1 :])
    info = info._replace(shape=shape, indices_sorted=False)
    row_starts = [starts.astype(int) for starts in row_starts]
    operands = [data, columns.reshape(indices.shape), *row_starts, rows]
    return compat.bind(eqn, operands, lhs_spinfo=info)


# What each other operation makes of a one-hot. A rule takes the equation, its operands, and for
# each operand its `HotEntries` or None. It gives None if its result must be built.

Hots = list[HotEntries | None]
Results = Sequence[HotEntries | Array] | None


def apply(eqn: Eqn, args: list[Any], hots: Hots, is_inspected: bool) -> Results:
    """What `eqn` makes of its operands. `is_inspected` says that a product follows."""
    name = eqn.primitive.name
    if name in compat.PLACEMENTS and name != "pvary":
        before, after = (x.aval.sharding.mesh for x in (eqn.invars[0], eqn.outvars[0]))
        is_same_mesh = before.explicit_axes == after.explicit_axes
        return hots if is_same_mesh else None  # type: ignore[return-value]
    if name in (*ELEMENTWISE, "pvary"):
        # To mask an array that is built anyway, such as a classifier's scores, gains nothing.
        dense = [arg for arg, hot in zip(args, hots, strict=True) if not hot]
        is_built = lambda x: not (holds_table(x) or isinstance(x, InspectedThunk))
        size = eqn.outvars[0].aval.size
        if not is_inspected and any(is_built(x) and type_of(x).size == size for x in dense):
            return None
        return _elementwise(eqn, args, hots)
    if is_empty(eqn):
        return None
    if name in ("reduce_sum", "reduce_max", "reduce_or"):
        return _reduced(eqn, args, hots)
    if name in _MOVING_CLASSES and not any(hot and hot.ragged for hot in hots):
        return _MOVING_CLASSES[name](eqn, args, hots)
    return _rearranged(eqn, args, hots) if record_of(eqn).only_copies else None


# Elementwise operations.


def _elementwise(eqn: Eqn, args: list[Any], hots: Hots) -> Results:
    """Run `eqn` once on the backgrounds, and once on the entries at the ids."""
    shape = eqn.outvars[0].aval.shape
    given = {position: hot for position, hot in enumerate(hots) if hot}
    first = next(iter(given.values()))
    axis = first.class_axis
    for position, hot in given.items():
        if hot.class_axis != axis or eqn.invars[position].aval.shape[axis] != shape[axis]:
            return None
    pairs = zip(args, hots, strict=True)
    backgrounds = [hot.background if hot else known_fill(arg) for arg, hot in pairs]
    background = fill_of_result(eqn, backgrounds)
    if background is None:
        return None

    if any(hot.ragged for hot in given.values()):
        # Ragged bags are known only by their products, so each can only be scaled as a whole.
        others = [arg for arg, hot in zip(args, hots, strict=True) if not hot]
        by_class = any(unrepeated(x).shape[axis : axis + 1] not in ((), (1,)) for x in others)
        if by_class or len(given) > 1 or background or not _is_linear(eqn, hots):
            return None

    # A sum of two one-hots is the entries of both.
    if eqn.primitive.name in ("add", "add_any") and len(given) == 2 and not any(backgrounds):
        return [joined([hot.spread(shape) for hot in given.values()], is_distinct=False)]
    if len(given) == 1 and (first.is_distinct or (_is_linear(eqn, hots) and not background)):
        result = first
        value_of: Callable[[HotEntries], Array] = lambda hot: hot.values
    else:
        # The operation must see the whole value at each id, so repeats are added up first.
        ids = jnp.concatenate([hot.spread(shape).ids for hot in given.values()], -1)
        if not can_compare(ids):
            return None
        result = HotEntries(without_repeats(ids), ids, axis, background)
        value_of = lambda hot: hot.at(result.ids)

    pairs = zip(args, hots, strict=True)
    operands = [value_of(hot) if hot else _dense_at(arg, result) for arg, hot in pairs]
    full = jnp.broadcast_shapes(result.ids.shape, *map(jnp.shape, operands))
    operands = [jnp.broadcast_to(x, full) if jnp.ndim(x) else x for x in operands]
    (values,) = compat.bind_on_part(eqn, operands)
    is_unit = result.is_unit and eqn.primitive.name in KEEPING_VALUES
    return [result._replace(values=values, background=background, is_unit=is_unit)]


def _is_linear(eqn: Eqn, hots: Hots) -> bool:
    """Whether `eqn`, which keeps zeros, may be applied to each of the values that add at an id."""
    name = eqn.primitive.name
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return False
    if name == "select_n":
        return hots[0] is None
    return name in ("mul", "div", "neg", *KEEPING_VALUES)


def _dense_at(arg: Any, hot: HotEntries) -> Any:
    """An ordinary operand at the ids of `hot`."""
    shape = type_of(arg).shape
    if not shape:
        return built(arg)
    if shape[hot.class_axis] == 1 or (
        not holds_table(arg) and unrepeated(arg).shape[hot.class_axis] == 1
    ):
        return jnp.moveaxis(unsplit(unrepeated(arg)), hot.class_axis, -1)

    # It is indexed along the classes, and along each other axis on which the ids differ.
    others = axes_other_than([hot.class_axis], len(shape))
    shared = [number for number in range(len(others)) if hot.ids.shape[number] == 1]
    ids = lax.squeeze(hot.ids, shared)
    indexed = [axis for number, axis in enumerate(others) if number not in shared]
    places = {hot.class_axis: jnp.maximum(ids, 0)}
    for number, axis in enumerate(indexed):
        places[axis] = lax.broadcasted_iota(ids.dtype, ids.shape, number) % shape[axis]
    entries = entries_at(arg, places, ids >= 0)
    entries = jnp.moveaxis(entries, range(ids.ndim, entries.ndim), shared)
    # What no id reads is dropped. Ones are safe to divide by meanwhile.
    return jnp.where(hot.ids >= 0, entries, jnp.ones((), entries.dtype))


# Operations that leave the classes alone.


def _rearranged(eqn: Eqn, args: list[Any], hots: Hots) -> Results:
    """An operation that only moves bags moves their ids and their values alike."""
    given = {position: hot for position, hot in enumerate(hots) if hot}
    joins = eqn.primitive.name in ("concatenate", "stack")
    if list(given) != list(range(len(args) if joins else 1)):
        return None
    first = given[0]
    forms = {(hot.width, hot.blocks, hot.background.item(), hot.ragged) for hot in given.values()}
    if len(forms) > 1 or eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
        return None

    # Find the axis of the result that the classes go to, untouched.
    wanted = [hot.class_axis if hot else None for hot in hots]
    size = eqn.invars[0].aval.shape[first.class_axis]
    for source, axis in axis_pairs(eqn, 0):
        is_alike = source == first.class_axis and eqn.outvars[0].aval.shape[axis] == size
        rule = row_wise(eqn, axis) if is_alike else None
        if rule is not None and list(rule.operand_axes) == wanted:
            break
    else:
        return None

    if eqn.primitive.name == "broadcast_in_dim":
        # The ids stay unrepeated, so that a table which they mask is read by whole rows.
        old_axes = eqn.params["broadcast_dimensions"]
        new_axes = [
            each - (each > axis) for each in axes_other_than(old_axes, eqn.outvars[0].aval.ndim)
        ]
        ids, values = (lax.expand_dims(x, new_axes) for x in (first.ids, first.values))
        return [first._replace(ids=ids, values=values, class_axis=axis)]

    others = [unsplit(jnp.asarray(built(arg))) for arg in args[len(given) :]]
    spread = [hot.spread(eqn.invars[position].aval.shape) for position, hot in given.items()]

    def move(*arrays: Array) -> list[Array]:
        operands = [*arrays, *others]
        return rule.on_one_row(jnp.int32(0), vary_like(operands, operands))

    # The rule for one class serves for each entry of the bags.
    all_ids = jax.vmap(move, -1, -1)(*(hot.ids for hot in spread))
    all_values = jax.vmap(move, -1, -1)(*(hot.values for hot in spread))
    is_distinct = all(hot.is_distinct for hot in spread)
    is_unit = all(hot.is_unit for hot in spread)
    result = first._replace(class_axis=axis, is_distinct=is_distinct, is_unit=is_unit)
    pairs = zip(all_ids, all_values, strict=True)
    return [result._replace(ids=ids, values=values) for ids, values in pairs]


def _reduced(eqn: Eqn, args: list[Any], hots: Hots) -> Results:
    """A reduction over the classes gives an ordinary array. Any other joins bags."""
    (hot,) = hots
    assert hot is not None
    axes = eqn.params["axes"]
    is_sum = eqn.primitive.name == "reduce_sum"
    if hot.blocks or (is_sum and hot.background):
        return None
    if hot.ragged and (hot.class_axis in axes or not is_sum):
        return None
    hot = hot.spread(eqn.invars[0].aval.shape)
    in_bags = [axis - (axis > hot.class_axis) for axis in axes if axis != hot.class_axis]
    ids = folded(hot.ids, in_bags)
    if hot.class_axis in axes and eqn.primitive.name == "reduce_or" and not hot.background:
        return [(((ids >= 0) & folded(hot.values, in_bags)) | (ids == BAD)).any(-1)]
    if hot.class_axis in axes:
        sums = jnp.where(ids >= 0, folded(hot.values, in_bags), 0).sum(-1, dtype=hot.values.dtype)
        return [poison(sums, (ids == BAD).any(-1))] if is_sum else None

    result = hot._replace(class_axis=hot.class_axis - sum(axis < hot.class_axis for axis in axes))
    if is_sum:
        return [result._replace(ids=ids, values=folded(hot.values, in_bags), is_distinct=False)]
    if not can_compare(ids):
        return None
    ids = without_repeats(ids)
    (values,) = compat.bind_on_part(
        eqn, [hot.at(jnp.expand_dims(ids, in_bags))], axes=tuple(in_bags)
    )
    return [result._replace(ids=ids, values=values, is_distinct=True, is_unit=False)]


# Operations that move the classes.


def _concatenate(eqn: Eqn, args: list[Any], hots: Hots) -> Results:
    """Ordinary numbers that are joined to one-hots become blocks."""
    axis = eqn.params["dimension"]
    aval = eqn.outvars[0].aval
    is_apart = any(hot and (hot.class_axis != axis or hot.background) for hot in hots)
    if is_apart or not are_static(aval.shape, [axis]):
        return _rearranged(eqn, args, hots)

    pieces = []
    start = 0
    for arg, hot, var in zip(args, hots, eqn.invars, strict=True):
        size = var.aval.shape[axis]
        if hot is None:
            values = jnp.moveaxis(unsplit(jnp.asarray(built(arg))), axis, -1)
            ids = lax.broadcasted_iota(id_dtype(aval.shape[axis]), values.shape, values.ndim - 1)
            hot = HotEntries(
                ids, values, axis, np.zeros((), aval.dtype), blocks=(DenseBlock(0, 0, size),)
            )
        blocks = tuple(
            block._replace(first_class=block.first_class + start) for block in hot.blocks
        )
        pieces.append(hot.spread(var.aval.shape).shifted(start)._replace(blocks=blocks))
        start += size
    return [joined(pieces, all(piece.is_distinct for piece in pieces))]


def _reshape(eqn: Eqn, args: list[Any], hots: Hots) -> Results:
    """Flattening `(features, classes)` gives each feature a range of classes."""
    (hot,) = hots
    assert hot is not None
    before = eqn.invars[0].aval.shape
    after = eqn.outvars[0].aval.shape
    is_plain = hot.class_axis == len(before) - 1 and eqn.params["dimensions"] is None
    if not (is_plain and after and are_static(after, [-1])) or hot.blocks or after[-1] % before[-1]:
        return _rearranged(eqn, args, hots)

    count = after[-1] // before[-1]
    hot = hot.spread(before)
    ids = hot.ids.reshape(*after[:-1], count, hot.width).astype(id_dtype(after[-1]))
    offsets = before[-1] * lax.broadcasted_iota(ids.dtype, ids.shape, ids.ndim - 2)
    ids = hot._replace(ids=ids).shifted(offsets).ids.reshape(*after[:-1], -1)
    return [hot._replace(ids=ids, values=hot.values.reshape(ids.shape), class_axis=len(after) - 1)]


def _slice(eqn: Eqn, args: list[Any], hots: Hots) -> Results:
    """`one_hot(ids, n + 1)[:, 1:]`, which makes 0 the id of padding."""
    (hot,) = hots
    assert hot is not None
    before = eqn.invars[0].aval.shape
    after = eqn.outvars[0].aval.shape
    cut = [axis for axis in range(len(before)) if after[axis] != before[axis]]
    if cut != [hot.class_axis] or hot.blocks or math.prod(eqn.params["strides"] or ()) > 1:
        return _rearranged(eqn, args, hots)
    start = eqn.params["start_indices"][hot.class_axis]
    is_kept = (hot.ids >= start) & (hot.ids < start + after[hot.class_axis])
    return [hot._replace(ids=jnp.where(is_kept, hot.ids - start, jnp.minimum(hot.ids, PAD)))]


_MOVING_CLASSES: dict[str, Callable[[Eqn, list[Any], Hots], Results]] = {
    "concatenate": _concatenate,
    "reshape": _reshape,
    "slice": _slice,
}
