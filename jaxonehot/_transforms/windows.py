"""Every way in which a jaxpr reads or adds to part of a table, in one form: windows at indices.

`table[ids]` reads windows of one row. `table[2:5]` reads one window of three rows, at index 2. The
gradient of each adds to the same windows, with a scatter or a pad.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import id_dtype
from jaxonehot._jaxpr.compat import Eqn

READS = ("gather", "dynamic_slice", "slice")

_CLIP = lax.GatherScatterMode.CLIP


class Windows(NamedTuple):
    """The static side of a gather, or of the scatter that is its transpose."""

    shape: tuple[int, ...]
    """The table's."""
    sizes: tuple[int, ...]
    """One window's extent along each axis of the table."""
    numbers: lax.GatherDimensionNumbers
    mode: lax.GatherScatterMode

    @property
    def row_axis(self) -> int:
        """The first axis that `vmap` did not add."""
        return len(self.numbers.operand_batching_dims)

    @property
    def picked_axes(self) -> list[int]:
        """The axes along which the indices have a choice."""
        indexed = self.numbers.start_index_map
        return [axis for axis in indexed if self.sizes[axis] < self.shape[axis]]

    @property
    def picks_rows(self) -> bool:
        """Whether the indices choose among the rows."""
        row_axis = self.row_axis
        if tuple(self.numbers.operand_batching_dims) != tuple(range(row_axis)):
            return False
        if 0 in self.shape or row_axis not in self.numbers.start_index_map:
            return False
        height = self.shape[row_axis]
        # In `stack[feature, id]` the rows are on the longer axis, and a "row" of axis 0 is a table.
        if any(axis > row_axis and self.shape[axis] > height for axis in self.picked_axes):
            return False
        return height == 1 or row_axis in self.picked_axes

    def starts(self, indices: Array) -> tuple[list[Array], Array]:
        """The columns of `indices` clipped into the table, and which windows count.

        JAX clips a window that is out of bounds when reading, and unless its mode is to clip
        gives it no gradient.
        """
        columns = []
        counts = jnp.ones(indices.shape[:-1], bool)
        indexed = self.numbers.start_index_map
        for column, axis in zip(jnp.unstack(indices, axis=-1), indexed, strict=True):
            last_start = min(self.shape[axis] - self.sizes[axis], jnp.iinfo(column.dtype).max)
            clipped = jnp.clip(column, 0, column.dtype.type(last_start))
            if self.mode != _CLIP:
                counts &= clipped == column
            columns.append(
                clipped.astype(id_dtype(max(self.shape[self.row_axis], self.shape[axis])))
            )
        return columns, counts

    def ids(self, columns: list[Array]) -> Array:
        """The ids of the rows under each window, along a last axis."""
        first = columns[self.numbers.start_index_map.index(self.row_axis)]
        shape = (1,) * first.ndim + (self.sizes[self.row_axis],)
        return first[..., None] + lax.broadcasted_iota(first.dtype, shape, first.ndim)

    def in_own_rows(self, columns: list[Array], counts: Array | None) -> Array:
        """The same windows, as indices into a table of just their rows, one after another."""
        num_windows = columns[0].size
        rows_per_window = self.sizes[self.row_axis]
        numbers = jnp.arange(num_windows, dtype=columns[0].dtype).reshape(columns[0].shape)
        if counts is not None:
            numbers = jnp.where(counts, numbers, num_windows)
        columns = list(columns)
        columns[self.numbers.start_index_map.index(self.row_axis)] = numbers * rows_per_window
        return jnp.stack(columns, axis=-1)


def any_windows(eqn: Eqn) -> Windows | None:
    """The windows that `eqn` reads or writes, along whichever axes."""
    describe = _DESCRIBE.get(eqn.primitive.name)
    return describe(eqn) if describe else None


def row_windows(eqn: Eqn) -> Windows | None:
    """The windows that `eqn` reads or writes, if they pick rows of its table."""
    windows = any_windows(eqn)
    return windows if windows and windows.picks_rows else None


def indexed_windows(eqn: Eqn) -> Windows | None:
    """The windows of a gather or a scatter, if each is all that lies at an index on some axes."""
    windows = any_windows(eqn) if eqn.primitive.name in ("gather", "scatter-add") else None
    if windows is None or windows.numbers.operand_batching_dims or 0 in windows.shape:
        return None
    axes = windows.picked_axes
    sizes = tuple(1 if axis in axes else size for axis, size in enumerate(windows.shape))
    return windows if axes and tuple(windows.sizes) == sizes else None


def is_lookup(eqn: Eqn, windows: Windows) -> bool:
    """A fixed range of rows, or a fixed entry of a vector, is a slice and not a lookup."""
    if eqn.primitive.name in ("slice", "pad"):
        return windows.sizes[0] == 1 and len(windows.shape) > 1
    return True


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


def _one_window(shape: Sequence[int], sizes: Sequence[int]) -> Windows:
    axes = tuple(range(len(shape)))
    return Windows(tuple(shape), tuple(sizes), lax.GatherDimensionNumbers(axes, (), axes), _CLIP)


def _gather(eqn: Eqn) -> Windows:
    params = eqn.params
    shape = eqn.invars[0].aval.shape
    return Windows(shape, params["slice_sizes"], params["dimension_numbers"], params["mode"])


def _scatter(eqn: Eqn) -> Windows | None:
    table, _, updates = (var.aval for var in eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    if numbers.operand_batching_dims:
        return None
    sizes = [updates.shape[axis] for axis in numbers.update_window_dims]
    for axis in sorted(numbers.inserted_window_dims):
        sizes.insert(axis, 1)
    as_gather = lax.GatherDimensionNumbers(*numbers)
    return Windows(table.shape, tuple(sizes), as_gather, eqn.params["mode"])


def _slice(eqn: Eqn) -> Windows | None:
    if any(stride != 1 for stride in eqn.params.get("strides") or ()):
        return None
    return _one_window(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)


def _update_slice(eqn: Eqn) -> Windows:
    return _one_window(eqn.invars[0].aval.shape, eqn.invars[1].aval.shape)


def _pad(eqn: Eqn) -> Windows | None:
    if any(low < 0 or high < 0 or inner for low, high, inner in eqn.params["padding_config"]):
        return None
    return _one_window(eqn.outvars[0].aval.shape, eqn.invars[0].aval.shape)


_DESCRIBE: dict[str, Callable[[Eqn], Windows | None]] = {
    "gather": _gather,
    "dynamic_slice": _slice,
    "slice": _slice,
    "scatter-add": _scatter,
    "dynamic_update_slice": _update_slice,
    "pad": _pad,
}
