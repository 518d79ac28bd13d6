"""Seeing a gradient, a table and its state as plain rows, which is all that the kernels know.

A stack of shape `(26, 1000, 8)` is stepped as a table of 26,000 rows, and a grid of shape
`(256, 256, 256)` as a vector. The reshapes cost nothing. The optimizer never sees them, since a
rule may go by a leaf's shape or axes: its update is read at the real shapes.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxonehot._rowsparse import Layout, RowSparse

_WIDEST_ROW = 2**12
"""A matrix with wider rows is more likely a stack of vectors, and one cell would cost too much."""


def is_of_cells(layout: Layout) -> bool:
    """Whether an id stands for one entry of a matrix, whose whole row may be stepped instead."""
    return layout.axes == (0, 1) and len(layout.shape) == 2 and layout.shape[1] <= _WIDEST_ROW


def in_layout(gradient: RowSparse, layout: Layout) -> RowSparse:
    """The same gradient with more index axes, or else its cells as whole rows."""
    if set(gradient.index_axes) <= set(layout.axes):
        return gradient._refined(layout)

    def as_whole_rows(cells: RowSparse) -> RowSparse:
        parts = cells._layout.as_whole_rows(cells._parts)
        return RowSparse._of(parts, layout.shape, cells.dtype)

    return gradient._each(as_whole_rows)


def as_rows(array: Array, axes: Sequence[int]) -> Array:
    """`array` with its `axes` made one, which comes first."""
    others = [axis for axis in range(array.ndim) if axis not in axes]
    shape = math.prod(array.shape[axis] for axis in axes), *(array.shape[axis] for axis in others)
    order = [axis for axis in (*axes, *others) if array.shape[axis] != 1]
    if order != sorted(order):
        array = jnp.transpose(array, (*axes, *others))
    return array.reshape(shape)
