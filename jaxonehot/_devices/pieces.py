"""Cutting each kind of array along an axis, and joining it again, as if it were dense."""

import itertools
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._components.base import Named
from jaxonehot._components.matching import require_alike
from jaxonehot._components.ranges import require_common_range, would_wrap
from jaxonehot._core.arrays import padded
from jaxonehot._core.ids import PAD, id_dtype
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding import concatenate_encodings
from jaxonehot._encoding.base import Encoding
from jaxonehot._rowsparse import RowSparse


def stays_on_host(x: Any) -> bool:
    """Whether `x` is NumPy's and no device can hold it: text, dates, objects or large integers."""
    if not isinstance(x, np.ndarray | np.generic):
        return False
    return x.dtype.kind in "OSUTMm" or would_wrap(x)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate([0, *sizes]))))


@singledispatch
def split(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    """Consecutive pieces of `x`, of `sizes` along `axis`."""
    return list(partitioned(lambda x: lax.split(x, sizes, axis), x, out_specs=jax.P))


@split.register(np.ndarray)
@split.register(Encoding)
def _split_by_indexing(x: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    return [x[(slice(None),) * axis + (piece,)] for piece in _slices(sizes)]


@split.register
def _split_named(x: Named, sizes: Sequence[int], axis: int) -> list[Any]:
    return [x._like(piece) for piece in split(x._checked(), sizes, axis)]


@split.register
def _split_rows(x: RowSparse, sizes: Sequence[int], axis: int) -> list[Any]:
    _require_plain_rows(x)
    ids, rows, batch = x.indices, x.rows, len(x._batch)
    if axis == batch:
        # Shapes cannot depend on values, so each piece keeps a place for every id.
        inside = lambda s: jnp.where((s.start <= ids) & (ids < s.stop), ids - s.start, PAD)
        return [_row_sparse(inside(s), rows, s.stop - s.start) for s in _slices(sizes)]
    all_ids = split(ids, sizes, axis) if axis < batch else [ids] * len(sizes)
    pairs = zip(all_ids, split(rows, sizes, axis), strict=True)
    return [_row_sparse(*pair, x.shape[batch]) for pair in pairs]


def _require_plain_rows(x: RowSparse) -> None:
    if x.index_axes != (0,):
        raise ValueError(
            f"Only a RowSparse along axis 0 is cut into pieces or joined from them, got {x!r}. "
            "Average gradients across devices with jaxonehot.pmean, or call .todense() first."
        )


def _row_sparse(ids: Array, rows: Array, height: int) -> RowSparse:
    """From a vector of ids, or from a batch of such vectors."""
    if ids.ndim > 1:
        return jax.vmap(lambda *one: _row_sparse(*one, height))(ids, rows)  # type: ignore[call-arg]
    return RowSparse(ids, rows, (height, *rows.shape[1:]))


def join(pieces: Sequence[Any], axis: int) -> Any:
    """The inverse of `split`."""
    return _join(pieces[0], pieces, axis)


@singledispatch
def _join(first: Any, pieces: Sequence[Any], axis: int) -> Any:
    if any(map(stays_on_host, pieces)):
        return np.concatenate(pieces, axis)
    require_common_range(pieces, "A piece")
    return jnp.concatenate(pieces, axis)


@_join.register
def _join_encodings(first: Encoding, pieces: Sequence[Any], axis: int) -> Any:
    return concatenate_encodings(pieces, axis)


@_join.register
def _join_named(first: Named, pieces: Sequence[Any], axis: int) -> Any:
    for piece in pieces:
        for mine, theirs in zip(first._layouts, piece._layouts, strict=True):
            require_alike(mine, theirs)
    return first._like(join([piece._checked() for piece in pieces], axis))


@_join.register
def _join_rows(first: RowSparse, pieces: Sequence[Any], axis: int) -> Any:
    for piece in pieces:
        _require_plain_rows(piece)
    batch = len(first._batch)
    ids, rows = [x.indices for x in pieces], [x.rows for x in pieces]
    places, height = _slices([x.shape[axis] for x in pieces]), first.shape[batch]
    if axis < batch:
        most = max(x.shape[batch] for x in ids)
        ids = [padded(x, batch, most, PAD) for x in ids]
        rows = [padded(x, batch, most, 0) for x in rows]
    elif axis == batch:
        height = places[-1].stop
        shifted = lambda x, s: jnp.where(x == PAD, PAD, x.astype(id_dtype(height)) + s.start)
        ids = list(map(shifted, ids, places))
    else:
        width = places[-1].stop
        rows = [padded(x, axis, width, 0, s.start) for x, s in zip(rows, places, strict=True)]
    return _row_sparse(join(ids, min(axis, batch)), join(rows, min(axis, batch)), height)
