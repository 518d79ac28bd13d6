"""Adding up the rows that share an id, at a cost that follows the ids and not the table.

A CPU sorts slowly and scatters well, so there each id is given a slot without a sort. A GPU
scatters slowly when ids collide, so there the rows are sorted and summed by segment.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot import _rows
from jaxonehot._core.sharding import vary_like
from jaxonehot._rowsparse.bags import Bags, all_ids, all_rows

FEW_IDS = 64
_GOLDEN = np.uint32(0x9E3779B1)  # 2**32 over the golden ratio: Fibonacci hashing.


class Merged(NamedTuple):
    """Distinct `ids` and their summed `rows`. A spare place holds the height, and zeros."""

    ids: Array
    rows: Array


@partial(jax.jit, static_argnums=(1, 2))
def merge(parts: tuple[Bags, ...], height: int, chunk: int | None = None) -> Merged:
    """Sum `parts`, which share a dtype, into `min(number of ids, height)` places.

    With `chunk`, the places are a multiple of it and the spare ones come last.
    """
    count = sum(part.ids.size for part in parts)
    size = min(count, height)
    parts = vary_like(parts, parts)
    if not size:
        return Merged(all_ids(parts)[:0], all_rows(parts)[:0])
    if chunk:
        size = -(-size // chunk) * chunk
    by_slots = partial(_by_slots, height=height, size=size, packed=bool(chunk))
    if count <= FEW_IDS:
        return by_slots(parts)
    return lax.platform_dependent(
        parts, cpu=by_slots, default=partial(by_sorting, height=height, size=size)
    )


def by_sorting(parts: tuple[Bags, ...], height: int, size: int) -> Merged:
    """Merge by sort and segment sum. The ids come out in order."""
    ids = all_ids(parts)
    positions = vary_like(jnp.arange(ids.size, dtype=jnp.int32), ids)
    ids, order = lax.sort_key_val(ids, positions)
    is_new = (positions == 0) | (ids != jnp.roll(ids, 1))
    slots = jnp.where(ids < height, jnp.cumsum(is_new, dtype=jnp.int32) - 1, size)
    rows = _rows.read_clipped(all_rows(parts), order)
    sums = jax.ops.segment_sum(rows, slots, size, indices_are_sorted=True)
    return Merged(_rows.write(jnp.full(size, height, ids.dtype), slots, ids), sums)


def _by_slots(parts: tuple[Bags, ...], height: int, size: int, packed: bool) -> Merged:
    ids = all_ids(parts)
    slots = ids
    if packed or ids.size < height:
        slots = _representatives(ids, height)
    if packed:
        is_chosen = (slots == jnp.arange(ids.size)) & (ids < height)
        slots = _rows.read_clipped(jnp.cumsum(is_chosen, dtype=jnp.int32) - 1, slots)
    slots = jnp.where(ids < height, slots, size).astype(jnp.int32)
    sums = vary_like(jnp.zeros((size, *parts[0].rows.shape[1:]), parts[0].rows.dtype), ids)
    pieces = lax.split(slots, [part.ids.size for part in parts])
    for part, piece in zip(parts, pieces, strict=True):
        sums = _add_bags(sums, part._replace(ids=piece.reshape(part.ids.shape)))
    return Merged(_rows.write(jnp.full(size, height, ids.dtype), slots, ids), sums)


def _add_bags(sums: Array, bags: Bags) -> Array:
    if not _rows.worth_a_column_loop(bags.ids.shape, bags.rows.shape[1:]):
        return _rows.add(sums, bags.ids, bags.spread())

    def add_column(sums: Array, column: Any) -> tuple[Array, None]:
        return _rows.add(sums, column[0], _rows.weighted(bags.rows, column[1])), None

    return lax.scan(add_column, sums, _rows.columns((bags.ids, bags.weights)))[0]


def _representatives(ids: Array, height: int) -> Array:
    """For each id, a position that holds it: the same one for all its copies."""
    if ids.size <= FEW_IDS:
        return lax.argmax(ids[:, None] == ids, 1, np.int32)
    if height <= 32 * ids.size:
        return _last_to_write(ids, height)
    return _by_hashing(ids, height)


def _last_to_write(places: Array, size: int) -> Array:
    positions = jnp.arange(places.size, dtype=jnp.int32)
    return _rows.read_clipped(_rows.write(jnp.zeros(size, jnp.int32), places, positions), places)


def _by_hashing(ids: Array, height: int) -> Array:
    """Ids compete for the places of a small table, and the losers try again with a new hash.

    Each round settles every winner's copies, so the loop ends for any ids. With the table at most
    a quarter full, it usually takes three to five rounds.
    """
    bits = min((4 * ids.size - 1).bit_length(), 30)
    keys = (ids ^ (ids >> 32) if ids.dtype.itemsize > 4 else ids).astype(jnp.uint32)

    def play(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, multiplier = state
        places = ((keys * multiplier) >> (32 - bits)).astype(jnp.int32)
        winners = _last_to_write(jnp.where(found < 0, places, 2**bits), 2**bits)
        settled = (found < 0) & (_rows.read_clipped(ids, winners) == ids)
        return jnp.where(settled, winners, found), multiplier * _GOLDEN

    start = jnp.where(ids < height, np.int32(-1), np.int32(0)), jnp.asarray(_GOLDEN)
    return lax.while_loop(lambda state: (state[0] < 0).any(), play, start)[0]
