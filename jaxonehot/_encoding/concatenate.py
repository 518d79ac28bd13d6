"""Concatenation that stays sparse."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from jaxonehot._core.arrays import namespace_of
from jaxonehot._core.ids import PAD, id_dtype, is_bad
from jaxonehot._encoding.bags import Bags, Padded, index, is_concrete
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat, as_flat
from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._encoding.ragged import as_weights


def concatenate_encodings(parts: Sequence[Any], axis: int = 0) -> Encoding:
    """`jnp.concatenate` of `OneHot`s and `MultiHot`s, without the dense arrays.

    `OneHot`s joined along a batch axis give a `OneHot`, and all else a `MultiHot`, which is
    ragged if any part is. Along the class axis, the classes of each part follow those before,
    and a part may be a dense array, each of whose columns becomes a class.
    """
    parts = list(parts)
    if any(axis in (-1, part.ndim - 1) for part in parts if isinstance(part, Encoding)):
        parts = [part if isinstance(part, Encoding) else _of_columns(part, parts) for part in parts]
    axis = _checked_axis(parts, axis)
    bags = _weighted_alike([part._bags() for part in parts])
    counts = [part.num_classes for part in parts]
    if axis == parts[0].ndim - 1:
        return MultiHot._from_bags(_join_classes(bags, counts), sum(counts))
    is_ragged = any(isinstance(part, Flat) for part in bags)
    joined = _join_flat(list(map(as_flat, bags)), axis) if is_ragged else _join_padded(bags, axis)
    kind = OneHot if all(isinstance(part, OneHot) for part in parts) else MultiHot
    return kind._from_bags(joined, counts[0])


def _of_columns(dense: Any, parts: list[Any]) -> MultiHot:
    """A dense array as bags that each name every class."""
    shape = np.shape(dense)
    batch = next(part.shape[:-1] for part in parts if isinstance(part, Encoding))
    if not shape or shape[:-1] != batch:
        raise ValueError(
            f"Dense columns need the batch axes {batch} and then one more, got shape {shape}. "
            "Give a single covariate as column[..., None]."
        )
    values: Any = as_weights(dense, shape)
    # Built from the values, the ids lie on the same devices.
    columns = np.arange(shape[-1], dtype=np.int32).reshape(*[1] * len(batch), shape[-1])
    ids = namespace_of(values).zeros_like(values, np.int32) + columns
    return MultiHot._from_bags(Padded(ids, values), shape[-1])


def _checked_axis(parts: list[Any], axis: int) -> int:
    if not parts:
        raise ValueError("concatenate needs at least one part.")
    for place, part in enumerate(parts):
        if not isinstance(part, Encoding):
            raise TypeError(
                f"concatenate cannot join a OneHot or MultiHot with part {place}, a "
                f"{type(part).__name__}, along a batch axis. Encode that part too, or call "
                ".todense() on the others. To add it as columns, pass axis=-1."
            )
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    others = lambda part: (part.ndim, part.shape[:axis], part.shape[axis + 1 :])
    for place, part in enumerate(parts):
        if axis != first.ndim - 1 and part.num_classes != first.num_classes:
            raise ValueError(
                f"Part 0 has {first.num_classes} classes and part {place} has {part.num_classes}. "
                "To join them along a batch axis, encode them with the same num_classes."
            )
        if others(part) != others(first):
            raise ValueError(
                f"Part 0 has shape {first.shape} and part {place} has shape {part.shape}. "
                f"To be joined along axis {axis}, they must agree on every other axis."
            )
    return axis


def _weighted_alike(parts: list[Any]) -> list[Any]:
    """If any part has weights, give ones to those that have none."""
    if all(part.weights is None for part in parts):
        return parts

    def with_ones(part: Any) -> Any:
        ones = namespace_of(part.ids).ones_like(part.ids, np.float32)
        return dataclasses.replace(part, weights=ones)

    return [with_ones(part) if part.weights is None else part for part in parts]


def _join(parts: Sequence[Any], axis: int = 0) -> Any:
    def join(*arrays: Any) -> Any:
        dtype = jax.dtypes.result_type(*arrays)  # NumPy promotes by other rules.
        return namespace_of(arrays).concatenate([array.astype(dtype) for array in arrays], axis)

    return jax.tree.map(join, *parts)


def _join_padded(parts: list[Any], axis: int) -> Padded:
    width = max(part.ids.shape[-1] for part in parts)

    def widen(array: Array | None, fill: int) -> Array | None:
        if array is None or array.shape[-1] == width:
            return array
        spare = [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])]
        return namespace_of(array).pad(array, spare, constant_values=fill)

    return _join([Padded(widen(part.ids, PAD), widen(part.weights, 0)) for part in parts], axis)


def _join_flat(parts: list[Flat], axis: int) -> Flat:
    *firsts, num_rows = itertools.accumulate((part.num_rows for part in parts), initial=0)
    placed = list(zip(parts, firsts, strict=True))
    ids, weights, rows = _join([(p.ids, p.weights, p.rows + first) for p, first in placed])
    select = None
    if any(part.select is not None for part in parts):
        select = _join([part.selection() + first for part, first in placed], axis)
    return Flat(ids, weights, rows, select, num_rows, ids.size)


def _join_classes(parts: list[Any], counts: list[int]) -> Bags:
    """Join along the class axis: shift each part's ids past the `counts` of the parts before it."""
    *firsts, total = itertools.accumulate(counts, initial=0)
    is_ragged = any(isinstance(part, Flat) for part in parts)
    shape, shifted = parts[0].shape, []
    for part, count, first in zip(parts, counts, firsts, strict=True):
        if is_ragged:
            part = _in_row_order(part)
        xp = namespace_of(part.ids)
        ids = xp.where(part.ids == PAD, PAD, part.ids.astype(id_dtype(total)) + first)
        # Once shifted, a bad id could name a class of the next part, so it is kept out of range.
        ids = xp.where(is_bad(part.ids, count), total, ids)
        shifted.append(dataclasses.replace(part, ids=ids))
    if not is_ragged:
        return _join(shifted, -1)
    entries = _join([(part.ids, part.weights, part.rows) for part in shifted])
    order = namespace_of(entries[-1]).argsort(entries[-1], stable=True)
    ids, weights, rows = jax.tree.map(lambda array: index(array, (order,)), entries)
    flat = Flat(ids, weights, rows, None, shifted[0].num_rows, ids.size)
    return flat.rearranged(lambda select: select.reshape(shape))


def _in_row_order(bags: Bags) -> Any:
    """`bags`, flat, with one stored row for each bag and in the bags' order."""
    if not isinstance(bags, Flat) or bags.select is None:
        return as_flat(bags)
    if not is_concrete((bags.ids, bags.rows, bags.select)):
        raise ValueError(
            "A ragged MultiHot that was indexed, reshaped or mapped under a transform cannot be "
            "joined along the class axis. Join the parts first, or join x.padded(width)."
        )
    return jax.tree.map(namespace_of(bags).asarray, bags.compacted(np.asarray(bags.select).ravel()))
