"""For each primitive that moves rows: where in its operands one entry of its result comes from.

For `x[1:]`, entry `i` is entry `i + 1` of `x`. A rule answers a `Request` by asking `at` for the
operands' entries. It gives None to leave the equation to `_jaxpr/row_rules.py`.

To move lookups through another such primitive, add a rule to `MOVES`, and a form to
`tests/transforms/layouts.py`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.interpreter import all_built, built
from jaxonehot._jaxpr.row_wise import axes_other_than
from jaxonehot._transforms.direct.pending import Pending
from jaxonehot._transforms.forward.elementwise import apply_elementwise
from jaxonehot._transforms.windows import any_windows, indices_of

Picks = Mapping[int, Any]
"""A place along some axes: an integer, which may be traced."""


class Request(NamedTuple):
    """For `value`, indexed by `picks`. The other fields are those of `Rows`."""

    value: Pending
    picks: Picks
    is_read: Array | None
    at: Callable[[Any, Picks, Array | None], Array]
    along: Callable[["Request", int, Callable[["Request"], Any]], Array]
    row_axes: frozenset[int]

    @property
    def params(self) -> Mapping[str, Any]:
        return self.value.eqn.params

    @property
    def other_axes(self) -> list[int]:
        """The axes of `value` that the answer has."""
        return axes_other_than(self.picks, self.value.aval.ndim)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the answer."""
        return tuple(self.value.aval.shape[axis] for axis in self.other_axes)

    def operand_shape(self, position: int = 0) -> tuple[int, ...]:
        return self.value.eqn.invars[position].aval.shape

    def operand(self, picks: Picks, position: int = 0, only_if: Any = None) -> Array:
        """An entry of an operand. Where `only_if` is False, the rule must drop it."""
        is_read = self.is_read
        if only_if is not None:
            is_read = only_if if is_read is None else is_read & only_if
        return self.at(self.value.args[position], picks, is_read)


# Operations that keep each row in its place, and are too common to be run one row high.


def _elementwise(request: Request) -> Array:
    operands = []
    for position, arg in enumerate(request.value.args):
        shape = request.operand_shape(position)
        if not shape:
            operands.append(built(arg))
            continue
        picks = {axis: place if shape[axis] > 1 else 0 for axis, place in request.picks.items()}
        operands.append(jnp.broadcast_to(request.operand(picks, position), request.shape))
    (result,) = apply_elementwise(request.value.eqn, vary_like(operands, operands), request.shape)
    return result


def _placement(request: Request) -> Array:
    """Where the rows that are read live is for the lookup to say."""
    return request.operand(request.picks)


def _broadcast(request: Request) -> Array:
    picks = {}
    targets = []
    for source, target in enumerate(request.params["broadcast_dimensions"]):
        if target not in request.picks:
            targets.append(request.other_axes.index(target))
        else:
            picks[source] = request.picks[target] if request.operand_shape()[source] > 1 else 0
    return lax.broadcast_in_dim(request.operand(picks), request.shape, targets)


def _iota(request: Request) -> Array:
    axis = request.params["dimension"]
    dtype = request.params["dtype"]
    if axis in request.picks:
        return jnp.full(request.shape, request.picks[axis], dtype)
    return lax.broadcasted_iota(dtype, request.shape, request.other_axes.index(axis))


# Taking part of an array.


def _gather(request: Request) -> Array:
    """A `dynamic_slice` is a gather of one window."""
    eqn = request.value.eqn
    windows = any_windows(eqn)
    assert windows is not None
    numbers = windows.numbers
    rank = len(windows.shape)
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    offset_axes = dict(zip(axes_other_than(dropped, rank), numbers.offset_dims, strict=True))
    index_axes = axes_other_than(numbers.offset_dims, request.value.aval.ndim)
    cut = [axis for axis in range(rank) if windows.sizes[axis] < windows.shape[axis]]

    for axis in [*index_axes, *(offset_axes[axis] for axis in cut if axis in offset_axes)]:
        if axis not in request.picks:
            return request.along(request, axis, _gather)

    in_indices = {number: request.picks[axis] for number, axis in enumerate(index_axes)}
    if eqn.primitive.name == "gather":
        index = jnp.asarray(request.at(request.value.args[1], in_indices, None))
    else:
        index = indices_of(eqn, [None, *all_built(request.value.args[1:])])
    columns, counts = windows.starts(index)

    starts: dict[int, Any] = dict(zip(numbers.start_index_map, columns, strict=True))
    members = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts.update({axis: in_indices[number] for axis, number in members})
    picks = {axis: starts.get(axis, 0) for axis in dropped}
    for axis, offset_axis in offset_axes.items():
        if offset_axis in request.picks:
            offset = request.picks[offset_axis]
            picks[axis] = starts.get(axis, 0) + offset if axis in cut else offset

    if windows.mode == lax.GatherScatterMode.FILL_OR_DROP:
        entry = request.operand(picks, only_if=counts)
        return jnp.where(counts, entry, jnp.asarray(request.params["fill_value"], entry.dtype))
    entry = request.operand(picks)
    if windows.mode == lax.GatherScatterMode.CLIP:
        return entry
    return jnp.where(counts, entry, lax.stop_gradient(entry))


def _slice(request: Request) -> Array:
    starts = request.params["start_indices"]
    strides = request.params["strides"] or [1] * len(starts)
    if not request.picks:
        # This is a lookup of a few fixed rows, and only they are to be touched.
        before = request.operand_shape()
        shares = {axis: request.shape[axis] / before[axis] for axis in request.row_axes}
        return request.along(request, min(shares, key=shares.__getitem__), _slice)
    return _strided(request, starts, strides)


def _strided(request: Request, starts: Sequence[int], strides: Sequence[int]) -> Array:
    shape = request.value.aval.shape
    before = request.operand_shape()
    picks = {}
    windows = []
    for axis, (start, stride) in enumerate(zip(starts, strides, strict=True)):
        if axis in request.picks:
            place = request.picks[axis]
            picks[axis] = place if shape[axis] == before[axis] else start + stride * place
        elif shape[axis] == 1 < before[axis]:
            picks[axis] = start  # As in `stack[3]`, which touches no other table.
        else:
            windows.append(slice(start, start + stride * (shape[axis] - 1) + 1, stride))
    return request.operand(picks)[tuple(windows)].reshape(request.shape)


def _split(request: Request) -> Array:
    starts = [0] * request.value.aval.ndim
    starts[request.params["axis"]] = int(sum(request.params["sizes"][: request.value.number]))
    return _strided(request, starts, [1] * len(starts))


def _unstack(request: Request) -> Array:
    gone = request.params["axis"]
    picks = {axis + (axis >= gone): place for axis, place in request.picks.items()}
    return request.operand({**picks, gone: request.value.number})


# Putting arrays together.


def _concatenate(request: Request) -> Array | None:
    axis = request.params["dimension"]
    if axis not in request.picks:
        return None
    place = request.picks[axis]
    result = jnp.zeros(request.shape, request.value.aval.dtype)
    start = 0
    for position in range(len(request.value.args)):
        size = request.operand_shape(position)[axis]
        is_here = (start <= place) & (place < start + size)
        if size and is_here is not False:
            picks = {**request.picks, axis: jnp.clip(place - start, 0, size - 1)}
            result = jnp.where(is_here, request.operand(picks, position, is_here), result)
        start += size
    return result


def _stack(request: Request) -> Array | None:
    new = request.params["axis"]
    if new not in request.picks:
        return None
    picks = {axis - (axis > new): place for axis, place in request.picks.items() if axis != new}
    result = jnp.zeros(request.shape, request.value.aval.dtype)
    for position in range(len(request.value.args)):
        is_here = request.picks[new] == position
        if is_here is not False:
            result = jnp.where(is_here, request.operand(picks, position, is_here), result)
    return result


def _pad(request: Request) -> Array | None:
    widths = request.params["padding_config"]
    before = request.operand_shape()
    if 0 in before:
        return None
    picks = dict(request.picks)
    is_inside = jnp.bool_(True)
    for axis, place in request.picks.items():
        low, _, between = widths[axis]
        if any(widths[axis]):
            source, gap = divmod(place - low, between + 1)
            picks[axis] = jnp.clip(source, 0, before[axis] - 1)
            is_inside &= (gap == 0) & (picks[axis] == source)
    fill = built(request.value.args[1])
    entry = request.operand(picks, only_if=is_inside)
    entry = lax.pad(entry, fill, [widths[axis] for axis in request.other_axes])
    return jnp.where(is_inside, entry, fill)


# Changing the order.


def _flip(request: Request) -> Array:
    flipped = request.params["dimensions"]
    picks = dict(request.picks)
    for axis in picks.keys() & flipped:
        picks[axis] = request.operand_shape()[axis] - 1 - picks[axis]
    others = [number for number, axis in enumerate(request.other_axes) if axis in flipped]
    return lax.rev(request.operand(picks), others)


def _tile(request: Request) -> Array:
    repeats = request.params["reps"]
    picks = dict(request.picks)
    for axis in picks:
        if repeats[axis] > 1:
            picks[axis] = picks[axis] % request.operand_shape()[axis]
    return jnp.tile(request.operand(picks), [repeats[axis] for axis in request.other_axes])


def _reshape(request: Request) -> Array | None:
    before = request.operand_shape()
    after = request.value.aval.shape
    groups = [group for group in _groups(before, after) if request.picks.keys() & group[1]]
    largest = max((math.prod(before[axis] for axis in old) for old, _ in groups), default=0)
    if request.params["dimensions"] is not None or largest > jnp.iinfo(jnp.result_type(int)).max:
        return None

    picks = {}
    for old, new in groups:
        if missing := [axis for axis in new if axis not in request.picks]:
            return request.along(request, missing[0], _reshape)
        place = request.picks[new[0]]
        for axis in new[1:]:
            place = jnp.asarray(place, int) * after[axis] + request.picks[axis]
        for axis in reversed(old[1:]):
            place, picks[axis] = divmod(place, before[axis])
        picks[old[0]] = place
    return request.operand(picks).reshape(request.shape)


def _groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that hold the same entries in two shapes, without the axes of size 1."""

    def ends(shape: Sequence[int]) -> dict[int, int]:
        products = itertools.accumulate(shape, operator.mul)
        return {axis: end for axis, end in enumerate(products) if shape[axis] > 1}

    def within(low: int, high: int, shape: Sequence[int]) -> list[int]:
        return [axis for axis, end in ends(shape).items() if low < end <= high]

    cuts = sorted({1, *ends(before).values()} & {1, *ends(after).values()})
    runs = [functools.partial(within, *pair) for pair in itertools.pairwise(cuts)]
    return [(run(before), run(after)) for run in runs]


MOVES: dict[str, Callable[[Request], Array | None]] = {
    "elementwise": _elementwise,
    **dict.fromkeys(compat.PLACEMENTS, _placement),
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    **dict.fromkeys(["gather", "dynamic_slice"], _gather),
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "rev": _flip,
    "tile": _tile,
    "reshape": _reshape,
}
