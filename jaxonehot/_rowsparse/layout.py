"""Which entries of an array the id of a `RowSparse` stands for.

An id counts the places along the *index axes*, the last of them fastest. Its row is what lies along
the other axes. For an array of shape `(2, 5, 3)`:

    index axes    ids      id 7 is     its row has shape
    (0,)          0 to 1               (5, 3)
    (0, 1)        0 to 9   x[1, 2]     (3,)
    (2,)          0 to 2               (2, 5)

Kernels know only axis 0. If the index axes lead, a reshape makes them one at no cost. Any others
are first `refined` until they do lead, since a transpose would cost the whole array.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from jaxonehot._core.ids import id_dtype
from jaxonehot._kernels import IndexedSlices


class RowLayout(NamedTuple):
    """A dense shape, and its index axes in ascending order."""

    shape: tuple[int, ...]
    axes: tuple[int, ...] = (0,)

    @classmethod
    def checked(cls, shape: tuple[int, ...], axes: int | Sequence[int]) -> "RowLayout":
        """The layout for the arguments that a user gave to `RowSparse`."""
        if not shape:
            raise ValueError("RowSparse needs a shape with a row axis, got ().")
        normalized = normalize_axis_tuple(axes, len(shape), "index_axes")
        if not normalized or list(normalized) != sorted(normalized):
            raise ValueError(f"index_axes needs one axis or more, in ascending order, got {axes}.")
        return cls(shape, normalized)

    @property
    def index_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def height(self) -> int:
        """How many rows there are. As an id, it stands for no row."""
        return math.prod(self.index_shape)

    @property
    def row_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.row_axes)

    @property
    def flat_shape(self) -> tuple[int, ...]:
        """The shape of a plain table of all the rows."""
        return (self.height, *self.row_shape)

    @property
    def leading(self) -> "RowLayout":
        """The layout that also indexes every axis before the last index axis of this one."""
        return self.with_axes(range(self.axes[-1]))

    def with_axes(self, more: Iterable[int]) -> "RowLayout":
        return RowLayout(self.shape, tuple(sorted({*self.axes, *more})))

    def ids(self, places: Sequence[Array], is_row: Array) -> Array:
        """As `np.ravel_multi_index`, from an array of `places` along each index axis.

        Where `is_row` is false, the id is the height.
        """
        dtype = id_dtype(self.height)
        ids = jnp.zeros((), dtype)
        for place, size in zip(places, self.index_shape, strict=True):
            ids = ids * size + place.astype(dtype)
        return jnp.where(is_row, ids, self.height)

    def places(self, ids: Array) -> list[Array]:
        """As `np.unravel_index`. For the id of no row, the first place is out of bounds."""
        places = []
        for size in reversed(self.index_shape[1:]):
            ids, place = jnp.divmod(ids, max(size, 1))
            places.append(place)
        return [ids, *reversed(places)]

    def refined(
        self, parts: Sequence[IndexedSlices], finer: "RowLayout"
    ) -> tuple[IndexedSlices, ...]:
        """The same sum in a layout with more index axes, along which each row is cut up."""
        if finer == self:
            return tuple(parts)
        return tuple(self._cut_up(part, finer) for part in parts)

    def as_whole_rows(self, parts: Sequence[IndexedSlices]) -> tuple[IndexedSlices, ...]:
        """The same sum of a matrix's cells along axis 0, each cell in a row of zeros."""

        def widened(part: IndexedSlices) -> IndexedSlices:
            rows, columns = self.places(part.ids)
            is_cell = columns[..., None] == jnp.arange(self.shape[1])
            return IndexedSlices.of(rows, jnp.where(is_cell, part.row_per_id()[..., None], 0))

        return tuple(map(widened, parts))

    def _cut_up(self, part: IndexedSlices, finer: "RowLayout") -> IndexedSlices:
        """Row 4 of a `(5, 3)` matrix, for example, becomes the cells 12, 13 and 14."""
        # With the new index axes next to the axis of ids, each piece of a row is a row itself.
        new_axes = [axis for axis in finer.axes if axis not in self.axes]
        rows = part.row_per_id().reshape(part.ids.size, *self.row_shape)
        in_rows = [1 + self.row_axes.index(axis) for axis in new_axes]
        rows = jnp.moveaxis(rows, in_rows, range(1, 1 + len(new_axes)))

        # A piece keeps the places of its row along the old axes, and is counted along the new.
        shape = rows.shape[: 1 + len(new_axes)]
        ids = lax.broadcast_in_dim(part.ids.ravel(), shape, [0])
        places = dict(zip(self.axes, self.places(ids), strict=True))
        for position, axis in enumerate(new_axes, start=1):
            places[axis] = lax.broadcasted_iota(ids.dtype, shape, position)
        finer_ids = finer.ids([places[axis] for axis in finer.axes], ids < self.height)
        return IndexedSlices.of(finer_ids, rows)
