"""Gather pushdown: computing what a lookup reads of a thunk, from as little as that needs.

    (A @ B)[1:][ids]    becomes    A[ids + 1] @ B
    stack[3].T[:, ids]  becomes    stack[3, ids].T

`EntryCache.at(x, {0: i, 2: j})` is `x[i, :, j]`, for scalars `i` and `j`. The record of each
primitive says which entries of its operands that takes. Many ids are a `jax.vmap` of this.

An entry of `h[1:] + h[:-1]` takes two of `h`, so that of `n` such layers has `2**n` paths to the
table. A lookup that fans out like this gives up. It reads an array, and its gradient is one too.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import owners_of, partitioned, unsplit, vary_like
from jaxonehot._core.trees import partition
from jaxonehot._jaxpr import compat, move_rules
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.custom_derivatives import row_wise_with_derivative
from jaxonehot._jaxpr.gather_spec import READS, can_number, gather_spec_of
from jaxonehot._jaxpr.interpreter import (
    EqnHandler,
    all_built,
    as_part_of,
    built,
    conform,
    interpret,
    plain_step,
    trace,
)
from jaxonehot._jaxpr.move_rules import EntryRequest, Picks
from jaxonehot._jaxpr.primitives import record_of, row_wise
from jaxonehot._jaxpr.row_rules import axes_other_than, size_of
from jaxonehot._kernels import SplitTable, pool, pool_from_owners, pool_p, split_operands
from jaxonehot._sparsify import kernel_lookups
from jaxonehot._sparsify.custom_rules import has_linear_pullback
from jaxonehot._sparsify.thunks import (
    DelayedEqn,
    Lazy,
    LookupTable,
    Thunk,
    can_wait,
    holds_table,
    is_empty,
    thunks_of,
    type_of,
)

MOST_PATHS = 32
"""How many entries of one value a lookup may compute. A stencil of 3 x 3 x 3 takes 27."""

# One entry.


class _TooManyPaths(Exception):
    """A lookup has asked for more entries of a value than it may."""


class EntryCache:
    """Computes entries, each of them once, and at most `limit` of any one lazy value."""

    def __init__(self, limit: int, counts: Counter[Lazy]) -> None:
        self._limit = limit
        self._counts = counts
        self._done: dict[Any, tuple[Array, Any]] = {}

    def anew(self) -> "EntryCache":
        return EntryCache(self._limit, self._counts)

    def at(self, value: Any, picks: Picks, is_read: Array | None) -> Array:
        """`value`, indexed by `picks`, which are in bounds. No mesh axis splits the result.

        Where `is_read` is False the caller drops the result, and no row may count as touched.
        """
        if not picks:
            return unsplit(built(value))
        key = id(value), id(is_read), *((axis, id(picks[axis])) for axis in sorted(picks))
        if key not in self._done:
            # The arguments are kept too, so that no other object can take their `id`.
            self._done[key] = self._compute(value, picks, is_read), (value, picks, is_read)
        return self._done[key][0]

    def _compute(self, value: Any, picks: Picks, is_read: Array | None) -> Array:
        if isinstance(value, Thunk | LookupTable):
            self._counts[value] += 1
            if self._counts[value] > self._limit:
                raise _TooManyPaths
        if isinstance(value, Thunk):
            fixed_axes = value.delayed.fixed_axes
            request = EntryRequest(
                value.eqn, value.args, value.number, picks, is_read, self, fixed_axes
            )
            move = record_of(value.eqn).move
            with as_part_of(value.eqn):
                for rule in filter(None, (from_one_source, move, _of_row_wise)):
                    if (entry := rule(request)) is not None:
                        return entry
        elif isinstance(value, Lazy):
            entry = value.entry(functools.partial(self.at, is_read=is_read), picks)
            if entry is not None:
                return entry
        return _indexed(jnp.asarray(built(value)), picks, is_read)


def _entries_for(value: Any) -> EntryCache:
    """The cache for one lookup in `value`.

    A value with several users, as in a residual connection, is reached by several paths without any
    fanning out. So the limit grows by one for each such fork.
    """
    unvisited = [value] if isinstance(value, Thunk) else []
    seen: set[Lazy] = set()
    forks = 0
    while unvisited:
        operands = {arg for arg in unvisited.pop().args if isinstance(arg, Thunk | LookupTable)}
        forks += len(operands & seen)
        unvisited += [operand for operand in operands - seen if isinstance(operand, Thunk)]
        seen |= operands
    return EntryCache(MOST_PATHS + forks, Counter())


def _indexed(array: Array, picks: Picks, is_read: Array | None) -> Array:
    """`EntryCache.at` for an array. Its gradient is one scatter, indexed along each long axis."""
    shape = [size for axis, size in enumerate(array.shape) if axis not in picks]
    axes = tuple(sorted(int(axis) for axis in picks if array.shape[axis] != 1))
    if not axes and (0 not in picks or not array.size):
        return unsplit(array).reshape(shape)
    axes = axes or (0,)
    # One id could not count all these places, so the last axis gets a lookup of its own.
    if not can_number([array.shape[axis] for axis in axes]):
        outer = {axis: place for axis, place in picks.items() if axis != axes[-1]}
        last = axes_other_than(outer, array.ndim).index(axes[-1])
        return _indexed(_indexed(array, outer, is_read), {last: picks[axes[-1]]}, None)

    sizes = [1 if axis in axes else size for axis, size in enumerate(array.shape)]
    longest = functools.reduce(jax.core.max_dim, [array.shape[axis] for axis in axes])
    dtype = id_dtype(longest) if isinstance(longest, int) else int
    index = jnp.stack([jnp.asarray(picks[axis]).astype(dtype) for axis in axes])
    numbers = lax.GatherDimensionNumbers(tuple(range(array.ndim - len(axes))), axes, axes)

    def read(array: Array, index: Array) -> Array:
        return lax.gather(array, index, numbers, sizes, mode="promise_in_bounds").reshape(shape)

    def entry(array: Array, index: Array, is_read: Array | None) -> Array:
        if is_read is None:
            return read(array, index)
        # The gradient leaves out an index that is out of bounds, but XLA reads the edge for it. The
        # loss may have cut that row off, and a NaN made of it would reach other leaves' gradients.
        counted = read(array, jnp.where(is_read, index, longest))
        return jnp.where(is_read, counted, lax.stop_gradient(read(array, index)))

    return partitioned(entry, array, index, is_read, out_specs=jax.P)


def _of_row_wise(request: EntryRequest) -> Array | None:
    """Run the equation on one row, along the first picked axis on which it treats rows alone."""
    eqn = request.eqn
    for axis in sorted(request.picks):
        if rule := row_wise_with_derivative(eqn, axis):
            break
    else:
        return None
    if not has_linear_pullback(eqn):
        return None  # Such a rule must see the sum of a repeated id's cotangents, not each alone.

    def on_row(place: Array, operands: list[Array]) -> Array:
        return rule.on_one_row(place, vary_like(operands, operands))[request.number]

    place = jnp.asarray(request.picks[axis])
    others = {each - (each > axis): at for each, at in request.picks.items() if each != axis}
    if not others:
        picks = [
            {} if source is None else {source: request.picks[axis]} for source in rule.operand_axes
        ]
        return on_row(place, [request.operand(each, i) for i, each in enumerate(picks)])

    # The operations on that row wait in their turn, for the picks along the other axes.
    def of_operands(place: Array, operands: list[Array]) -> Array:
        pairs = zip(operands, rule.operand_axes, strict=True)
        return on_row(
            place, [x if source is None else _row(x, place, source) for x, source in pairs]
        )

    return request.entries.at(
        lazily(of_operands, place, list(request.args)), others, request.is_read
    )


def _row(array: Array, place: Array, axis: int) -> Array:
    return _indexed(array, {axis: place}, None)


# Many entries.


def entries_at(value: Any, places: Mapping[int, Array], is_read: Array) -> Array:
    """`EntryCache.at` for arrays of places, which broadcast. Their axes lead the result."""
    is_read, *arrays = jnp.broadcast_arrays(is_read, *places.values())

    def entry(is_read: Array, *picks: Array) -> Array:
        return _entries_for(value).at(value, dict(zip(places, picks, strict=True)), is_read)

    try:
        entries = jax.vmap(entry)(*(array.ravel() for array in (is_read, *arrays)))
    except _TooManyPaths:
        return entries_at(with_dense_cotangent(built(value)), places, is_read)
    return entries.reshape(*is_read.shape, *entries.shape[1:])


def is_slice(eqn: Eqn) -> bool:
    """Whether `eqn` takes a fixed part of its operand."""
    if eqn.primitive.name != "pad":
        return eqn.primitive.name == "slice"
    widths = [width for widths in eqn.params["padding_config"] for width in widths]
    return any(widths) and all(width <= 0 for width in widths)


def is_plain_lookup(eqn: Eqn) -> bool:
    """Whether a read takes whole rows of its table, so that its transpose is a term of a sum."""
    if eqn.primitive is pool_p:
        return not eqn.params["mapped"]
    windows = gather_spec_of(eqn)
    return windows is not None and (windows.are_rows or not windows.cut_axes)


def run(eqn: Eqn, args: list[Any], fixed_axes: frozenset[int] = frozenset()) -> Sequence[Any]:
    """The results of `eqn`. A lookup computes only the rows that it reads."""
    name = eqn.primitive.name
    # A table is still a table after a change of sharding or a barrier.
    if name in (*compat.PLACEMENTS, *compat.ONE_TO_ONE):
        pairs = zip(args, plain_step(eqn, args), strict=True)
        return [
            LookupTable(result) if isinstance(arg, LookupTable) else result for arg, result in pairs
        ]
    if not (name in (*READS, pool_p.name) or is_slice(eqn)) or not holds_table(args[0]):
        return plain_step(eqn, args)
    table = args[0]
    if (
        is_empty(eqn)
        or not size_of(table)
        or (isinstance(table, LookupTable) and is_plain_lookup(eqn))
    ):
        return plain_step(eqn, args)

    for way in _computed_by_owners, _from_distinct_rows:
        if (rows := way(eqn, args)) is not None:
            return [rows]
    if eqn.primitive is pool_p:
        return [conform(_pool(eqn, args), eqn.outvars[0].aval)]
    windows = gather_spec_of(eqn)
    # With more ids than rows, it is cheaper to compute each row once than once for each id.
    if windows and table.is_costly and size_of(eqn.outvars[0]) > size_of(table):
        axes = sorted(windows.cut_axes)
        return plain_step(eqn, [_rows_that_are_read(eqn, args, axes), *args[1:]])
    move = record_of(eqn).move
    request = EntryRequest(eqn, args, 0, {}, None, _entries_for(table), fixed_axes)
    try:
        result = move(request) if move else None
    except _TooManyPaths:
        return plain_step(eqn, [with_dense_cotangent(built(table)), *args[1:]])
    assert result is not None
    return [conform(result, eqn.outvars[0].aval)]


def _before_casts(value: Any) -> tuple[Any, list[Any]]:
    """The value that has the same rows as `value`, and the dtypes that it is then cast to."""
    dtypes: list[Any] = []
    while isinstance(value, Thunk) and value.eqn.primitive.name in kernel_lookups.KEEPS_ROWS:
        dtypes.insert(0, value.aval.dtype)
        (value,) = value.args
    return value, dtypes


def _from_distinct_rows(eqn: Eqn, args: list[Any]) -> Array | None:
    """A lookup in a value whose rows take work, as a lookup in a table of just those rows.

    A deferred table is the case. The row of a frequent id is then brought up to date only once.
    """
    source, dtypes = _before_casts(args[0])
    if not (isinstance(source, Lazy) and kernel_lookups.takes_whole_rows(eqn)):
        return None
    # The kernels count rows in 32 bits, and `jax.export` may leave the height open.
    height = source.aval.shape[0]
    if not (eqn.invars[1].aval.dtype == jnp.int32 and isinstance(height, int) and height < 2**31):
        return None
    others = list(map(jnp.asarray, all_built(args[1:])))
    ids = others[0] if eqn.primitive is pool_p else kernel_lookups.ids_of(eqn, [source, *others])
    if (found := source.distinct_rows(ids)) is None:
        return None
    rows, places = found
    rows = functools.reduce(jnp.astype, dtypes, rows)
    if eqn.primitive is pool_p:
        return plain_step(eqn, [rows, places, *others[1:]])[0]
    mode, fill = eqn.params["mode"], eqn.params["fill_value"]
    read = rows.at[places].get(mode=mode, fill_value=fill, wrap_negative_indices=False)
    return conform(read, eqn.outvars[0].aval)


def _computed_by_owners(eqn: Eqn, args: list[Any]) -> Array | None:
    """A large lookup in a split value whose rows take work, which their owners then do.

    A deferred table is the case. One row is sent for an id, and not the several that it comes from.
    """
    source, dtypes = _before_casts(args[0])
    owners = owners_of(type_of(source))
    if not (owners and isinstance(source, Lazy) and kernel_lookups.is_for_owners(eqn, owners)):
        return None
    if (blocks := source.on_owners(owners)) is None:
        return None

    def read(arrays: Any, ids: Array) -> Array:
        block = blocks.inside(arrays)
        row = lambda place: _entries_for(block).at(block, {0: place}, None)
        rows = jax.vmap(row)(jnp.minimum(ids, block.aval.shape[0] - 1))
        return functools.reduce(jnp.astype, dtypes, rows)

    def pool_from(arrays: Any, bags: Any, num_bags: int | None) -> Array:
        aval = args[0].aval
        table = SplitTable(owners, aval.shape, aval.dtype, arrays, blocks.specs, read)
        return pool_from_owners(pool, table, bags, num_bags)

    return kernel_lookups.looked_up(eqn, blocks.arrays, args[1:], pool_from)


def _pool(eqn: Eqn, args: list[Any]) -> Array:
    """Compute the row of each id, and then pool those."""
    table, bags = split_operands([args[0], *map(jnp.asarray, all_built(args[1:]))], eqn.params)
    mapped = eqn.params["mapped"]
    height = table.aval.shape[mapped]
    count = math.prod(bags.ids.shape[mapped:])
    if table.is_costly and isinstance(count, int) and count > height:
        # A weight of zero touches its row too.
        ones = bags._replace(weights=jax.tree.map(jnp.ones_like, bags.weights))
        rows = _rows_that_are_read(eqn, [table, *jax.tree.leaves(ones)], range(mapped + 1))
        return pool(rows, bags, eqn.params["num_bags"], mapped)

    is_row = bags.ids < height
    places = {axis: lax.broadcasted_iota(int, bags.ids.shape, axis) for axis in range(mapped)}
    rows = entries_at(table, places | {mapped: jnp.minimum(bags.ids, height - 1)}, is_row)
    # Those rows are a small table, in which each id is replaced by its position.
    numbers = jnp.arange(count, dtype=bags.ids.dtype).reshape((1,) * mapped + is_row.shape[mapped:])
    bags = bags._replace(ids=jnp.where(is_row, numbers, count))
    return pool(lax.collapse(rows, mapped, is_row.ndim), bags, eqn.params["num_bags"], mapped)


def _rows_that_are_read(eqn: Eqn, args: list[Any], axes: Sequence[int]) -> Array:
    """All of the table of a lookup, with a gradient only for the rows that it reads.

    Where the ids outnumber the rows, as a graph's edges do its nodes, each row is computed once.
    """
    table, *others = args
    if not axes or not jnp.issubdtype(table.aval.dtype, jnp.inexact):
        return built(table)
    result = eqn.outvars[0].aval
    read = lambda array: plain_step(eqn, [array, *others])[0]
    # The transpose of the lookup, applied to ones, counts how often each entry is read.
    (counts,) = jax.linear_transpose(read, table.aval)(conform(jnp.ones(result.shape), result))
    is_read = (unsplit(counts) != 0).any(axes_other_than(axes, counts.ndim))
    places = dict(zip(axes, jnp.indices(is_read.shape, sparse=True), strict=True))
    return conform(
        jnp.moveaxis(entries_at(table, places, is_read), range(len(axes)), axes), table.aval
    )


# Functions of our own, on lazy values.


def hold(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """A handler under which all that is made from a lazy value waits for a lookup."""
    name = eqn.primitive.name
    lazy = [arg for arg in args if isinstance(arg, Lazy)]
    if lazy and name in compat.CALLS:
        return interpret(compat.bodies(eqn)[0], args, hold)
    is_placed_table = name in compat.PLACEMENTS and isinstance(args[0], LookupTable)
    if not lazy or is_placed_table or not can_wait(eqn, args) or is_empty(eqn):
        return run(eqn, args)
    return thunks_of(DelayedEqn(eqn, args, run))


def lazily(fun: Callable[..., Any], *args: Any, step: EqnHandler = hold) -> Any:
    """`fun(*args)`, where some leaves of `args` are lazy. Leaves of the result may be lazy too."""
    leaves, with_leaves = partition(args, lambda leaf: isinstance(leaf, Lazy | jax.Array))
    program, combine = trace(lambda *leaves: fun(*with_leaves(leaves)), *map(type_of, leaves))
    return combine(interpret(program, leaves, step))


def as_slices(split: Eqn, operand: Lazy) -> list[Any]:
    """The results of `split`, each of which waits to compute its own part alone."""
    ends = itertools.accumulate(map(int, split.params["sizes"]), initial=0)
    ranges = list(itertools.pairwise(ends))
    axis = split.params["axis"]
    return lazily(lambda x: [lax.slice_in_dim(x, *each, axis=axis) for each in ranges], operand)


def entry_of_stack(stack: Lazy, number: Array) -> Any:
    """`stack[number]`, which waits. A `scan` then need not build the stack to run over it."""
    return lazily(lambda stack, number: _row(stack, number, 0), stack, number)


# A lookup in pieces of one array that were joined again, as by `jnp.roll` and `jnp.pad`:
#
#     concatenate([x[-1:], x[:-1]])[i]    becomes    x[where(i < 1, len(x) - 1, i - 1)]
#
# To read each piece and then choose would take 27 entries of a padded 3-D grid for every point.


def from_one_source(request: EntryRequest) -> Array | None:
    """The entry of a `concatenate` whose operands all copy places of one array along its axis."""
    if request.eqn.primitive.name != "concatenate":
        return None
    axis = request.params["dimension"]
    if axis not in request.picks:
        return None
    source, *others = (_source(x, axis) for x in request.args if type_of(x).shape[axis] != 0)
    if any(other is not source for other in others):
        return None

    # The place is the same all along the other axes, so their first entry serves.
    picks = dict.fromkeys(range(request.aval.ndim), 0) | {axis: request.picks[axis]}
    places = _Places(source, axis)
    place = move_rules.concatenate(request._replace(picks=picks, is_read=None, entries=places))
    return request.entries.at(source, {**request.picks, axis: place}, request.is_read)


def _source(value: Any, axis: int) -> Any:
    """The earliest array from which `value` is copied, with a change along `axis` alone."""
    across = lambda x: [(i, size) for i, size in enumerate(type_of(x).shape) if i != axis]
    kept = [i for i, size in across(value) if size != 1]
    source, axes = value, kept
    while isinstance(value, Thunk) and _copies_its_operand(value):
        rules = [row_wise(value.eqn, each) for each in axes]
        axes = [x for rule in rules if rule for x in rule.operand_axes if x is not None]
        if len(axes) < len(kept):
            break
        (value,) = value.args
        has_same_rank = type_of(value).ndim == type_of(source).ndim
        if axes == kept and has_same_rank and across(value) == across(source):
            source = value
    return source


def _copies_its_operand(thunk: Thunk) -> bool:
    eqn = thunk.eqn
    return record_of(eqn).only_copies and len(eqn.invars) == 1 and not move_rules.transposes(eqn)


class _Places(NamedTuple):
    """Gives the entries that the pieces would have if `source` counted along `axis`."""

    source: Any
    axis: int

    def anew(self) -> "_Places":
        return self

    def at(self, value: Any, picks: Picks, is_read: Array | None) -> Array:
        if value is self.source:
            shape = type_of(value).shape
            unpicked = [shape[axis] for axis in axes_other_than(picks, len(shape))]
            return jnp.full(unpicked, picks.get(self.axis, 0), int)
        move = record_of(value.eqn).move
        request = EntryRequest(value.eqn, value.args, value.number, picks, None, self)
        place = move(request) if move else None
        assert place is not None
        return place


# Giving up.

_mark_p = Primitive("jaxonehot_dense_cotangent")


def with_dense_cotangent(array: Array) -> Array:
    """The identity, which marks an array in which a lookup could not be pushed down.

    The transpose of that lookup is a sum of rows, which would fan out along the same paths. The
    mark is its own transpose and has no rule for sums, so from there on the backward program runs
    on arrays.
    """
    return _mark_p.bind(array)


_mark_p.def_impl(lambda array: array)
_mark_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_mark_p, lambda ctx, array: [array])
ad.deflinear2(_mark_p, lambda cotangent, _: [with_dense_cotangent(cotangent)])
batching.defvectorized(_mark_p)
