"""Reading a scatter into a table as the ids and the rows that it adds."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import built
from jaxonehot._kernels import Contribution
from jaxonehot._rowsparse import Layout
from jaxonehot._transforms.backward.values import Repeated, replicated
from jaxonehot._transforms.windows import Windows, indexed_windows, indices_of, row_windows

_POSITION_OF_UPDATES = {"scatter-add": 2, "dynamic_update_slice": 1, "pad": 0}


def contribution_of(eqn: Eqn, args: list[Any]) -> Contribution:
    """What `eqn` adds to its table. It must have `row_windows` or `indexed_windows`."""
    windows = row_windows(eqn) or indexed_windows(eqn)
    assert windows is not None
    position = _POSITION_OF_UPDATES[eqn.primitive.name]
    updates = args[position]
    indices = indices_of(eqn, [x if i in (0, position) else built(x) for i, x in enumerate(args)])
    if windows.picks_rows and windows.sizes[1:] != windows.shape[1:]:
        return replicated(functools.partial(_of_partial_rows, windows), indices, built(updates))
    shape = eqn.invars[position].aval.shape
    base, scale = _factors(windows, updates)
    return replicated(functools.partial(_of_full_rows, windows, shape), indices, base, scale)


def _factors(windows: Windows, updates: Any) -> tuple[Array, Array | None]:
    """`updates` as rows, which may have axes of size 1, times one weight for each window."""
    if isinstance(updates, Repeated):
        scale = updates.scale
        if scale is None or all(scale.shape[axis] == 1 for axis in windows.numbers.offset_dims):
            return updates.base, scale
    return jnp.asarray(built(updates)), None


def _layout(windows: Windows) -> Layout:
    return Layout(windows.shape, (0,) if windows.picks_rows else tuple(sorted(windows.picked_axes)))


def _ids(windows: Windows, columns: list[Array], counts: Array) -> Array:
    """The ids under each window, along a last axis."""
    if windows.picks_rows:
        return jnp.where(counts[..., None], windows.ids(columns), windows.shape[0])
    layout = _layout(windows)
    places = dict(zip(windows.numbers.start_index_map, columns, strict=True))
    return layout.ids([places[axis] for axis in layout.axes], counts)[..., None]


def _of_full_rows(
    windows: Windows, shape: tuple[int, ...], indices: Array, base: Array, scale: Array | None
) -> Contribution:
    """The updates, of `shape`, are `base * scale`. Ids that share a row of `base` form a bag."""
    layout = _layout(windows)
    rows_per_window = windows.sizes[layout.axes[0]]
    window_axes = list(windows.numbers.offset_dims)
    index_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    within_bags = []
    if rows_per_window == 1:
        within_bags = [axis for axis in index_axes if base.shape[axis] < shape[axis]]
    across_bags = [axis for axis in index_axes if axis not in within_bags]
    num_bags = rows_per_window * math.prod(shape[axis] for axis in across_bags)
    bag_size = math.prod(shape[axis] for axis in within_bags)

    def in_bags(per_id: Array) -> Array:
        """The axes of `per_id` are those of the indices, and then the rows of a window."""
        order = [index_axes.index(axis) for axis in across_bags + within_bags]
        return per_id.transpose(*order, len(order)).reshape(num_bags, bag_size)

    ids = _ids(windows, *windows.starts(indices))
    weights = None
    if scale is not None:
        weights = in_bags(jnp.broadcast_to(lax.squeeze(scale, window_axes)[..., None], ids.shape))

    one_row_per_bag = [1 if axis in within_bags else size for axis, size in enumerate(shape)]
    rows = jnp.broadcast_to(base, one_row_per_bag).transpose(
        across_bags + within_bags + window_axes
    )
    return Contribution(in_bags(ids), rows.reshape(num_bags, *layout.row_shape), weights)


def _of_partial_rows(windows: Windows, indices: Array, updates: Array) -> Contribution:
    """Windows that cover part of a row are scattered into rows of zeros."""
    height = windows.shape[0]
    columns, counts = windows.starts(indices)
    ids = _ids(windows, columns, counts).ravel()
    if ids.size <= height:
        indices = windows.in_own_rows(columns, counts)
    else:
        # A row for each id would be more than the table, so its own rows serve.
        ids = jnp.full(height, height, ids.dtype).at[ids].set(ids, mode="drop")
    zeros = jnp.zeros((ids.size, *windows.shape[1:]), wide_dtype(updates.dtype))
    numbers = lax.ScatterDimensionNumbers(*windows.numbers)
    rows = lax.scatter_add(zeros, indices, updates.astype(zeros.dtype), numbers, mode=windows.mode)
    return Contribution.of(ids, rows)
