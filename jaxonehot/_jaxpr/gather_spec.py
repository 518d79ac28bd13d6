"""Every way in which a jaxpr reads or adds to part of a table, in one form: windows at indices.

`table[ids]` reads windows of one row. `table[2:5]` reads one window of three rows, at index 2. The
gradient of each adds to the same windows, with a scatter or a pad.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import id_dtype
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.row_rules import are_static, axes_other_than, is_known_less

READS = ("gather", "dynamic_slice", "slice")

_CLIP = lax.GatherScatterMode.CLIP


class GatherSpec(NamedTuple):
    """The static side of a gather, or of the scatter that is its transpose."""

    shape: tuple[int, ...]
    """The table's."""
    sizes: tuple[int, ...]
    """One window's extent along each axis of the table."""
    numbers: lax.GatherDimensionNumbers
    mode: lax.GatherScatterMode

    @property
    def cut_axes(self) -> list[int]:
        """The axes of which a window takes only a part."""
        return [axis for axis, size in enumerate(self.shape) if self.sizes[axis] != size]

    @property
    def offset_axes(self) -> dict[int, int]:
        """For each axis of the table that a window keeps, its place in the result."""
        dropped = [*self.numbers.collapsed_slice_dims, *self.numbers.operand_batching_dims]
        kept = axes_other_than(dropped, len(self.shape))
        return dict(zip(kept, self.numbers.offset_dims, strict=True))

    @property
    def index_axes(self) -> tuple[int, ...]:
        """The axes along which the windows are chosen.

        A window covers all of a table that has a single row, and axis 0 counts there all the same.
        """
        if not self.cut_axes and 0 in self.numbers.start_index_map and self.shape[0] == 1:
            return (0,)
        return tuple(self.cut_axes)

    @property
    def are_rows(self) -> bool:
        """Whether each window is all that lies at one index on each of the index axes."""
        indexed = self.numbers.start_index_map
        if self.numbers.operand_batching_dims or not self.index_axes or 0 in self.shape:
            return False
        if not all(self.sizes[axis] == 1 and axis in indexed for axis in self.index_axes):
            return False
        sizes = [self.shape[axis] for axis in self.index_axes]
        return are_static(self.shape, self.index_axes) and can_number(sizes)

    def starts(self, indices: Array) -> tuple[dict[int, Any], Array]:
        """For each indexed axis, the starts clipped into the table; and which windows count.

        JAX clips a window that is out of bounds when reading. Unless its mode is to clip, such a
        window does not count, which means that it gets no gradient.
        """
        starts = {}
        counts = jnp.ones(indices.shape[:-1], bool)
        indexed = self.numbers.start_index_map
        for column, axis in zip(jnp.unstack(indices, axis=-1), indexed, strict=True):
            room = self.shape[axis] - self.sizes[axis]
            # The indices may be of a dtype that is too narrow for the height of the table.
            last_start = jax.core.min_dim(room, jnp.iinfo(column.dtype).max)
            clipped = jnp.clip(column, 0, jnp.asarray(last_start, column.dtype))
            if self.mode != _CLIP:
                counts &= clipped == column
            dtype = id_dtype(self.shape[axis]) if are_static(self.shape, [axis]) else int
            starts[int(axis)] = clipped.astype(dtype)
        return starts, counts


def can_number(sizes: Sequence[int]) -> bool:
    """Whether one id can count the places along axes of these sizes."""
    count = math.prod(size for size in sizes if isinstance(size, int))
    return len(sizes) == 1 or count <= jnp.iinfo(jnp.result_type(int)).max


def gather_spec_of(eqn: Eqn) -> GatherSpec | None:
    """The windows that `eqn` reads or writes."""
    describe = _DESCRIBE.get(eqn.primitive.name)
    return describe(eqn) if describe else None


def indices_of(eqn: Eqn, args: Sequence[Any]) -> Array:
    """Where the windows of `eqn` start. `args` are its operands."""
    name = eqn.primitive.name
    if name == "slice":
        return jnp.array(eqn.params["start_indices"])
    if name == "pad":
        return jnp.array([low for low, _, _ in eqn.params["padding_config"]])
    if name in ("gather", "scatter-add"):
        return jnp.asarray(args[1])
    return jnp.stack(args[-eqn.invars[0].aval.ndim :])


def reads_whole_rows(read: Eqn) -> bool:
    """Whether a read gives a whole row for each id, after the axes of the ids.

    `table[ids]` does. So do `table[i]` for one `i` and a `vmap` of that, although JAX gives those a
    start along every axis, and keeps axis 0 in the result with size 1.
    """
    windows = gather_spec_of(read)
    assert windows is not None
    numbers = windows.numbers
    ndim = read.outvars[0].aval.ndim
    are_rows_last = tuple(numbers.offset_dims) == tuple(
        range(ndim - len(numbers.offset_dims), ndim)
    )
    keeps_row_axes = set(numbers.collapsed_slice_dims) <= {0} and not numbers.operand_batching_dims
    if not (are_rows_last and keeps_row_axes and tuple(windows.sizes) == (1, *windows.shape[1:])):
        return False

    # Any start within a row is clipped to 0, unless the read gives its fill there.
    fills = windows.mode == lax.GatherScatterMode.FILL_OR_DROP
    indexed = numbers.start_index_map if fills else numbers.start_index_map[:1]
    return tuple(indexed) == (0,)


def ids_shape(read: Eqn) -> tuple[int, ...]:
    """The shape of the ids of a read that `reads_whole_rows`."""
    result = read.outvars[0].aval
    return result.shape[: result.ndim - read.invars[0].aval.ndim + 1]


def _one_window(shape: Sequence[int], sizes: Sequence[int]) -> GatherSpec:
    axes = tuple(range(len(shape)))
    return GatherSpec(tuple(shape), tuple(sizes), lax.GatherDimensionNumbers(axes, (), axes), _CLIP)


def _gather(eqn: Eqn) -> GatherSpec:
    params = eqn.params
    shape = eqn.invars[0].aval.shape
    return GatherSpec(shape, params["slice_sizes"], params["dimension_numbers"], params["mode"])


def _scatter(eqn: Eqn) -> GatherSpec:
    """A scatter is described by the gather that it is the transpose of."""
    table, _, updates = (var.aval for var in eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    sizes = [updates.shape[axis] for axis in numbers.update_window_dims]
    for axis in sorted([*numbers.inserted_window_dims, *numbers.operand_batching_dims]):
        sizes.insert(axis, 1)
    as_gather = lax.GatherDimensionNumbers(*numbers)
    return GatherSpec(table.shape, tuple(sizes), as_gather, eqn.params["mode"])


def _slice(eqn: Eqn) -> GatherSpec | None:
    if any(stride != 1 for stride in eqn.params.get("strides") or ()):
        return None
    return _one_window(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)


def _update_slice(eqn: Eqn) -> GatherSpec:
    return _one_window(eqn.invars[0].aval.shape, eqn.invars[1].aval.shape)


def _pad(eqn: Eqn) -> GatherSpec | None:
    """Padding writes its operand as one window, unless it cuts entries off or spaces them out."""
    for low, high, inner in eqn.params["padding_config"]:
        if inner or not (is_known_less(-1, low) and is_known_less(-1, high)):
            return None
    return _one_window(eqn.outvars[0].aval.shape, eqn.invars[0].aval.shape)


_DESCRIBE: dict[str, Callable[[Eqn], GatherSpec | None]] = {
    "gather": _gather,
    "dynamic_slice": _slice,
    "slice": _slice,
    "scatter-add": _scatter,
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
}
