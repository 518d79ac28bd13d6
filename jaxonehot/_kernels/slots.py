"""Merging without a sort: all copies of an id get one slot, and their rows are added into it.

The slot of an id is a position that holds it, its representative:

    ids              [7, 3, 7, 9]
    representatives  [0, 1, 0, 3]
    merged ids       [7, 3, -, 9],  or once packed  [7, 3, 9, -]
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels.backend import Merged
from jaxonehot._kernels.contribution import Contribution, all_ids
from jaxonehot._kernels.reference import add_rows, read_rows_clipped, write_rows

FEW_IDS = 64
"""Up to this many ids, comparing every pair is the quickest way to find the copies."""


def representatives_by_comparing(ids: Array, height: int) -> Array:
    """For each id, the first position that holds it."""
    return lax.argmax(ids[:, None] == ids[None, :], 1, np.int32)


def add_at_once(sums: Array, part: Contribution) -> Array:
    """`sums` plus `part`, by one scatter."""
    return add_rows(sums, part.ids, part.row_per_id())


def merge_by_slots(
    parts: tuple[Contribution, ...],
    height: int,
    size: int,
    packed: bool,
    find_representatives: Callable[[Array, int], Array],
    add: Callable[[Array, Contribution], Array],
) -> Merged:
    """A back end's `merge`, from its ways to find representatives and to add one part."""
    ids = all_ids(parts)
    if packed:
        slots = _numbered_in_order(find_representatives(ids, height), ids < height)
    elif ids.size < height:
        slots = find_representatives(ids, height)
    else:
        slots = ids  # There is a place for every row of the table.
    slots = jnp.where(ids < height, slots, size).astype(jnp.int32)

    rows = parts[0].rows
    sums = vary_like(jnp.zeros((size, *rows.shape[1:]), rows.dtype), ids)
    slots_of_parts = lax.split(slots, [part.ids.size for part in parts])
    for part, part_slots in zip(parts, slots_of_parts, strict=True):
        sums = add(sums, part._replace(ids=part_slots.reshape(part.ids.shape)))
    return Merged(write_rows(jnp.full(size, height, ids.dtype), slots, ids), sums)


def _numbered_in_order(representatives: Array, is_row: Array) -> Array:
    """Slots that count up from 0, with no gap where a position represents nothing."""
    is_representative = (representatives == jnp.arange(representatives.size)) & is_row
    numbers = jnp.cumsum(is_representative, dtype=jnp.int32) - 1
    return read_rows_clipped(numbers, representatives)
