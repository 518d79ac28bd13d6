"""For each primitive that moves rows: where in its operands one entry of its result comes from.

An *entry* is an array indexed by scalars along some axes, which are its *picks*: the picks
`{0: i, 2: j}` give `x[i, :, j]`. Entry `i` of `x[1:]` is entry `i + 1` of `x`, so the rule for a
slice answers a request for the picks `{0: i}` with `request.operand({0: i + 1})`.

A rule gives None to leave the equation to its rule in `row_rules.py`. `primitives.py` says which
primitive has which rule, and `_sparsify/pushdown.py` makes the requests.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import id_dtype
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.gather_spec import gather_spec_of, indices_of
from jaxonehot._jaxpr.row_rules import axes_other_than, moves_between_devices

Picks = Mapping[int, Any]
"""For some axes, the index along each: an integer, which may be traced."""


class EntryReader(Protocol):
    """Gives an entry of any operand. It caches them, so a `vmap` needs a new reader inside it."""

    def at(self, value: Any, picks: Picks, is_read: Array | None) -> Array: ...

    def anew(self) -> "EntryReader": ...


class EntryRequest(NamedTuple):
    """A request for the entry at `picks` of the result at position `number` of `eqn`."""

    eqn: Eqn
    args: Sequence[Any]
    number: int
    picks: Picks
    is_read: Array | None
    """Where it is False the answer is dropped, and so must touch no row of a table."""
    entries: "EntryReader"
    fixed_axes: frozenset[int] = frozenset()
    """If `eqn` reads windows, the axes on which they start at a place that no data decides."""

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    @property
    def aval(self) -> Any:
        return self.eqn.outvars[self.number].aval

    @property
    def other_axes(self) -> list[int]:
        """The axes of the result that the answer has."""
        return axes_other_than(self.picks, self.aval.ndim)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the answer."""
        return tuple(self.aval.shape[axis] for axis in self.other_axes)

    def operand_shape(self, position: int = 0) -> tuple[int, ...]:
        return self.eqn.invars[position].aval.shape

    def operand(self, picks: Picks, position: int = 0, only_if: Any = None) -> Array:
        """An entry of an operand. Where `only_if` is False, the rule must drop it."""
        is_read = self.is_read
        if only_if is not None:
            is_read = only_if if is_read is None else is_read & only_if
        return self.entries.at(self.args[position], picks, is_read)

    def along(self, axes: Sequence[int], rule: "MoveRule") -> Array | None:
        """The answer of a `rule` that needs picks along more `axes`, by a `vmap` over those."""
        if not axes:
            return rule(self)
        axis, *other_axes = axes

        def at_place(place: Array) -> Array | None:
            inner = self._replace(picks={**self.picks, axis: place}, entries=self.entries.anew())
            return inner.along(other_axes, rule)

        size = self.aval.shape[axis]
        places = jnp.arange(size, dtype=id_dtype(size) if isinstance(size, int) else int)
        return jax.vmap(at_place, out_axes=self.other_axes.index(axis))(places)


MoveRule = Callable[[EntryRequest], Array | None]


# Operations that keep each row in its place. These rules take any number of axes at once.


def elementwise(request: EntryRequest) -> Array:
    operands = []
    for position in range(len(request.args)):
        shape = request.operand_shape(position)
        picks = {}
        if shape:  # A scalar has no axes to pick along.
            picks = {axis: 0 if shape[axis] == 1 else at for axis, at in request.picks.items()}
        operands.append(request.operand(picks, position))
    (result,) = compat.bind_on_part(request.eqn, operands)
    return result


def placement(request: EntryRequest) -> Array | None:
    """A change of sharding is dropped, since the lookup decides where its rows live.

    A change between an Explicit mesh and an Auto one stays, as it is part of each value's type.
    """
    if moves_between_devices(request.eqn):
        return None
    before = request.eqn.invars[request.number].aval.sharding.mesh
    after = request.aval.sharding.mesh
    if before.explicit_axes == after.explicit_axes:
        return request.operand(request.picks, request.number)

    def on(mesh: Any, tree: Any) -> Any:
        return jax.sharding.reshard(tree, jax.NamedSharding(mesh, jax.P()))

    with jax.sharding.use_abstract_mesh(before):
        picks, is_read = on(before, (dict(request.picks), request.is_read))
        entry = request.entries.at(request.args[0], picks, is_read)
    return on(after, entry)


def broadcast(request: EntryRequest) -> Array:
    picks = {}
    targets = []
    for source, target in enumerate(request.params["broadcast_dimensions"]):
        if target not in request.picks:
            targets.append(request.other_axes.index(target))
        else:
            picks[source] = 0 if request.operand_shape()[source] == 1 else request.picks[target]
    return lax.broadcast_in_dim(request.operand(picks), request.shape, targets)


def iota(request: EntryRequest) -> Array:
    axis = request.params["dimension"]
    dtype = request.params["dtype"]
    if axis in request.picks:
        return jnp.full(request.shape, request.picks[axis], dtype)
    return lax.broadcasted_iota(dtype, request.shape, request.other_axes.index(axis))


def transpose(request: EntryRequest) -> Array:
    order = request.params["permutation"]
    entry = request.operand({int(order[axis]): place for axis, place in request.picks.items()})
    others = [order[axis] for axis in request.other_axes]
    return entry.transpose([sorted(others).index(axis) for axis in others])


# Taking part of an array.


def gather(request: EntryRequest) -> Array | None:
    """Read the index of the picked window, and then the operand at that index.

    A `dynamic_slice` is a gather of one window.
    """
    eqn = request.eqn
    windows = gather_spec_of(eqn)
    assert windows is not None
    numbers = windows.numbers
    index_axes = axes_other_than(numbers.offset_dims, request.aval.ndim)
    offset_axes = windows.offset_axes

    # In `table[ids, 1:]` the range is part of each row. In `image[y : y + 8, x : x + 8]` it is not.
    cut = windows.cut_axes
    ranges = [axis for axis in cut[1:] if axis in request.fixed_axes and windows.sizes[axis] > 1]
    ranges = [axis for axis in ranges if offset_axes[axis] not in request.picks]
    picked = [offset_axes[axis] for axis in cut if axis in offset_axes and axis not in ranges]
    if missing := [axis for axis in (*index_axes, *picked) if axis not in request.picks]:
        return request.along(missing, gather)

    # The picks along the axes of the ids say which window is meant, and so where it starts.
    in_indices = {number: request.picks[axis] for number, axis in enumerate(index_axes)}
    if eqn.primitive.name == "gather":
        index = request.entries.at(request.args[1], in_indices, None)
    else:
        index = indices_of(
            eqn, [None, *(request.entries.at(x, {}, None) for x in request.args[1:])]
        )
    starts, counts = windows.starts(index)

    # Under `vmap`, each member of the batch reads its own table.
    members = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts.update({axis: in_indices[number] for axis, number in members})
    picks = {axis: starts.get(axis, 0) for axis in axes_other_than(offset_axes, len(windows.shape))}
    for axis, offset_axis in offset_axes.items():
        if offset_axis in request.picks:
            offset = request.picks[offset_axis]
            picks[axis] = starts.get(axis, 0) + offset if axis in cut else offset

    fills = windows.mode == lax.GatherScatterMode.FILL_OR_DROP
    entry = request.operand(picks, only_if=counts if fills else None)
    for axis in ranges:
        position = request.other_axes.index(offset_axes[axis])
        entry = lax.dynamic_slice_in_dim(entry, starts.get(axis, 0), windows.sizes[axis], position)
    if fills:
        return jnp.where(counts, entry, jnp.asarray(request.params["fill_value"], entry.dtype))
    if windows.mode == lax.GatherScatterMode.CLIP:
        return entry
    # In the other modes JAX reads the nearest window for a bad index, and gives it no gradient.
    return jnp.where(counts, entry, lax.stop_gradient(entry))


def static_slice(request: EntryRequest) -> Array | None:
    starts = request.params["start_indices"]
    cut = [
        axis
        for axis, size in enumerate(request.aval.shape)
        if size != request.operand_shape()[axis]
    ]
    if cut and not request.picks:
        # This is a lookup of a few fixed rows, and only they are to be touched.
        return request.along(cut, static_slice)
    return _strided(request, starts, request.params["strides"] or [1] * len(starts))


def _strided(request: EntryRequest, starts: Sequence[int], strides: Sequence[int]) -> Array:
    shape = request.aval.shape
    before = request.operand_shape()
    picks = {}
    windows = []
    for axis, (start, stride) in enumerate(zip(starts, strides, strict=True)):
        if axis in request.picks:
            place = request.picks[axis]
            picks[axis] = place if shape[axis] == before[axis] else start + stride * place
        elif shape[axis] == 1 != before[axis]:
            picks[axis] = start  # As in `stack[3]`, which touches no other table.
        else:
            windows.append(slice(start, start + stride * (shape[axis] - 1) + 1, stride))
    return request.operand(picks)[tuple(windows)].reshape(request.shape)


def split(request: EntryRequest) -> Array:
    starts: list[Any] = [0] * request.aval.ndim
    start = sum(request.params["sizes"][: request.number])
    starts[request.params["axis"]] = start if jax.export.is_symbolic_dim(start) else int(start)
    return _strided(request, starts, [1] * len(starts))


def unstack(request: EntryRequest) -> Array:
    gone = request.params["axis"]
    picks = {axis + (axis >= gone): place for axis, place in request.picks.items()}
    return request.operand({**picks, gone: request.number})


# Putting arrays together.


def concatenate(request: EntryRequest) -> Array:
    axis = request.params["dimension"]
    sizes = {i: request.operand_shape(i)[axis] for i in range(len(request.args))}
    sizes = {position: size for position, size in sizes.items() if size != 0}
    if axis not in request.picks:
        parts = [request.operand(request.picks, position) for position in sizes]
        return compat.bind_on_part(request.eqn, parts, dimension=request.other_axes.index(axis))[0]

    # Each piece is read, and the one that holds the place is chosen. If the place is a Python
    # integer, `is_here` is a Python bool and the other pieces are not read at all.
    place = request.picks[axis]
    result = None
    start = 0
    for position, size in sizes.items():
        is_here = (start <= place) & (place < start + size)
        if is_here is not False:
            picks = {**request.picks, axis: jnp.clip(place - start, 0, size - 1)}
            entry = request.operand(picks, position, is_here)
            result = entry if result is None else jnp.where(is_here, entry, result)
        start += size
    assert result is not None
    return result


def stack(request: EntryRequest) -> Array | None:
    new = request.params["axis"]
    if new not in request.picks:
        return None
    picks = {axis - (axis > new): place for axis, place in request.picks.items() if axis != new}
    result = jnp.zeros(request.shape, request.aval.dtype)
    for position in range(len(request.args)):
        is_here = request.picks[new] == position
        if is_here is not False:
            result = jnp.where(is_here, request.operand(picks, position, is_here), result)
    return result


def pad(request: EntryRequest) -> Array | None:
    widths = request.params["padding_config"]
    before = request.operand_shape()
    if 0 in before:
        return None
    if not request.picks:
        # JAX transposes padding into negative padding, which is a slice.
        return request.along([axis for axis, width in enumerate(widths) if any(width)], pad)
    picks = dict(request.picks)
    is_inside = jnp.bool_(True)
    for axis, place in request.picks.items():
        low, _, between = widths[axis]
        if any(widths[axis]):
            # The place is in the padding if it lies beyond an end, or in a gap between entries.
            source, gap = divmod(place - low, between + 1)
            picks[axis] = jnp.clip(source, 0, before[axis] - 1)
            is_inside &= (gap == 0) & (picks[axis] == source)
    fill = request.operand({}, 1)
    entry = request.operand(picks, only_if=is_inside)
    entry = lax.pad(entry, fill, [widths[axis] for axis in request.other_axes])
    return jnp.where(is_inside, entry, fill)


# Changing the order.


def flip(request: EntryRequest) -> Array:
    flipped = request.params["dimensions"]
    picks = dict(request.picks)
    for axis in picks.keys() & flipped:
        picks[axis] = request.operand_shape()[axis] - 1 - picks[axis]
    others = [number for number, axis in enumerate(request.other_axes) if axis in flipped]
    return lax.rev(request.operand(picks), others)


def tile(request: EntryRequest) -> Array:
    repeats = request.params["reps"]
    picks = dict(request.picks)
    for axis in picks:
        if repeats[axis] > 1:
            picks[axis] = picks[axis] % request.operand_shape()[axis]
    return jnp.tile(request.operand(picks), [repeats[axis] for axis in request.other_axes])


def reshape(request: EntryRequest) -> Array | None:
    before = request.operand_shape()
    after = request.aval.shape
    if any(map(jax.export.is_symbolic_dim, (*before, *after))):
        return None
    groups = [group for group in axis_groups(before, after) if request.picks.keys() & group[1]]
    largest = max((math.prod(before[axis] for axis in old) for old, _ in groups), default=0)
    if transposes(request.eqn) or largest > jnp.iinfo(jnp.result_type(int)).max:
        return None

    picks = {}
    for old, new in groups:
        if missing := [axis for axis in new if axis not in request.picks]:
            return request.along(missing, reshape)
        # Ravel the picks along the new axes of the group, and unravel that along its old ones.
        place = request.picks[new[0]]
        for axis in new[1:]:
            place = jnp.asarray(place, int) * after[axis] + request.picks[axis]
        for axis in reversed(old[1:]):
            place, picks[axis] = divmod(place, before[axis])
        picks[old[0]] = place
    return request.operand(picks).reshape(request.shape)


def transposes(eqn: Eqn) -> bool:
    """Whether `eqn` is a `reshape` that also changes the order of the axes."""
    return eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None


def axis_groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same entries in two shapes, without the axes of size 1.

    For `(6, 4)` and `(2, 3, 4)` they are `([0], [0, 1])` and `([1], [2])`.
    """

    def ends(shape: Sequence[int]) -> dict[int, int]:
        products = itertools.accumulate(shape, operator.mul)
        return {axis: end for axis, end in enumerate(products) if shape[axis] > 1}

    def within(low: int, high: int, shape: Sequence[int]) -> list[int]:
        return [axis for axis, end in ends(shape).items() if low < end <= high]

    # A run ends wherever the sizes so far have the same product in both shapes.
    cuts = sorted({1, *ends(before).values()} & {1, *ends(after).values()})
    runs = [functools.partial(within, *pair) for pair in itertools.pairwise(cuts)]
    return [(run(before), run(after)) for run in runs]
