"""Every way in which a jaxpr reads or adds to part of a table, in one form: windows at indices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import id_dtype
from jaxonehot._jaxpr.compat import Eqn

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
    def axis(self) -> int:
        """The row axis: the first that `vmap` did not add."""
        return len(self.numbers.operand_batching_dims)

    @property
    def picks_rows(self) -> bool:
        """Whether the indices choose among the rows."""
        numbers, axis = self.numbers, self.axis
        if tuple(numbers.operand_batching_dims) != tuple(range(axis)) or 0 in self.shape:
            return False
        # In `stack[feature, id]` the rows are on the longer axis, and a "row" of axis 0 is a table.
        picked = [a for a in numbers.start_index_map if self.sizes[a] < self.shape[a]]
        if any(a > axis and self.shape[a] > self.shape[axis] for a in picked):
            return False
        return axis in numbers.start_index_map and self.sizes[axis] < max(self.shape[axis], 2)

    def starts(self, indices: Array) -> tuple[list[Array], Array]:
        """The columns of `indices` clipped into the table, and which windows count.

        JAX clips a window that is out of bounds when reading, and unless its mode is to clip
        gives it no gradient.
        """
        columns, counts = [], jnp.ones(indices.shape[:-1], bool)
        for column, axis in zip(
            jnp.unstack(indices, axis=-1), self.numbers.start_index_map, strict=True
        ):
            last = min(self.shape[axis] - self.sizes[axis], jnp.iinfo(column.dtype).max)
            clipped = jnp.clip(column, 0, column.dtype.type(last))
            counts = counts if self.mode == _CLIP else counts & (clipped == column)
            columns.append(clipped.astype(id_dtype(self.shape[self.axis])))
        return columns, counts

    def rows(self, columns: list[Array]) -> Array:
        """The rows under each window, along a last axis."""
        first = columns[self.numbers.start_index_map.index(self.axis)]
        shape = (1,) * first.ndim + (self.sizes[self.axis],)
        return first[..., None] + lax.broadcasted_iota(first.dtype, shape, first.ndim)

    def in_own_rows(self, columns: list[Array], counts: Array | None) -> Array:
        """The same windows, as indices into a table of just their `rows`, one after another."""
        count, size, dtype = columns[0].size, self.sizes[self.axis], columns[0].dtype
        first = size * jnp.arange(count, dtype=dtype).reshape(columns[0].shape)
        first = first if counts is None else jnp.where(counts, first, count * size)
        pairs = zip(columns, self.numbers.start_index_map, strict=True)
        return jnp.stack([first if axis == self.axis else c for c, axis in pairs], axis=-1)


def windows_of(eqn: Eqn) -> Windows | None:
    """The windows that `eqn` reads or writes, if they pick rows of its table."""
    describe = _DESCRIBE.get(eqn.primitive.name)
    windows = describe(eqn) if describe else None
    return windows if windows is not None and windows.picks_rows else None


def is_lookup(eqn: Eqn, windows: Windows) -> bool:
    """A fixed range of rows, or a fixed entry of a vector, is a slice and not a lookup."""
    fixed = eqn.primitive.name in ("slice", "pad")
    return not fixed or (windows.sizes[0] == 1 and len(windows.shape) > 1)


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
    given = eqn.params["dimension_numbers"]
    if given.operand_batching_dims:
        return None
    extents = (updates.shape[axis] for axis in given.update_window_dims)
    sizes = [1 if a in given.inserted_window_dims else next(extents) for a in range(table.ndim)]
    return Windows(
        table.shape, tuple(sizes), lax.GatherDimensionNumbers(*given), eqn.params["mode"]
    )


def _slice(eqn: Eqn) -> Windows | None:
    if any(stride != 1 for stride in eqn.params.get("strides") or ()):
        return None
    return _one_window(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape)


def _pad(eqn: Eqn) -> Windows | None:
    if any(low < 0 or high < 0 or inner for low, high, inner in eqn.params["padding_config"]):
        return None
    return _one_window(eqn.outvars[0].aval.shape, eqn.invars[0].aval.shape)


_DESCRIBE = {
    "gather": _gather,
    "dynamic_slice": _slice,
    "slice": _slice,
    "scatter-add": _scatter,
    "dynamic_update_slice": lambda eqn: _one_window(*(v.aval.shape for v in eqn.invars[:2])),
    "pad": _pad,
}

READS = ("gather", "dynamic_slice", "slice")
