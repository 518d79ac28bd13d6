"""Merging on a CPU, which sorts slowly and scatters well: scatters find the copies of each id."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._kernels import slots
from jaxonehot._kernels.backend import Merged
from jaxonehot._kernels.contribution import Contribution
from jaxonehot._kernels.cpu.adding import add_bags
from jaxonehot._kernels.joining import Unmerged
from jaxonehot._kernels.reference import read_rows_clipped, write_rows

_GOLDEN = np.uint32(0x9E3779B1)
"""2**32 over the golden ratio, the multiplier of Fibonacci hashing."""

_MOST_ROWS_PER_ID = 32
"""Up to this many rows for each id, one integer for each row is cheaper than hashing."""


def merge(parts: tuple[Contribution, ...], height: int, size: int, packed: bool) -> Merged:
    return slots.merge_by_slots(parts, height, size, packed, _representatives, add_bags)


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    # Under `jit`, tables of one shape share one trace of the merge.
    traced = jax.jit(merge, static_argnums=(1, 2, 3))
    return [traced(each.parts, each.height, each.size, each.packed) for each in gradients]


def _representatives(ids: Array, height: int) -> Array:
    """For each id, a position that holds it: the same one for all its copies."""
    if ids.size <= slots.FEW_IDS:
        return slots.representatives_by_comparing(ids, height)
    if height <= _MOST_ROWS_PER_ID * ids.size:
        return _last_to_write(ids, height)
    return _by_hashing(ids, height)


def _last_to_write(places: Array, size: int) -> Array:
    """Each position writes itself to its place, and reads back which position won that place."""
    positions = jnp.arange(places.size, dtype=jnp.int32)
    winners = write_rows(jnp.zeros(size, jnp.int32), places, positions)
    return read_rows_clipped(winners, places)


def _by_hashing(ids: Array, height: int) -> Array:
    """Ids compete for the places of a small table, and the losers try again with a new hash.

    Each round settles every winner's copies, so the loop ends for any ids. With the table at most
    a quarter full, it usually takes three to five rounds.
    """
    bits = min((4 * ids.size - 1).bit_length(), 30)
    num_places = 2**bits
    keys = ids
    if ids.dtype.itemsize > 4:
        keys = ids ^ (ids >> 32)
    keys = keys.astype(jnp.uint32)

    def play_a_round(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found, multiplier = state
        is_playing = found < 0
        places = ((keys * multiplier) >> (32 - bits)).astype(jnp.int32)
        winners = _last_to_write(jnp.where(is_playing, places, num_places), num_places)
        is_settled = is_playing & (read_rows_clipped(ids, winners) == ids)
        return jnp.where(is_settled, winners, found), multiplier * _GOLDEN

    def has_players(state: tuple[Array, Array]) -> Array:
        found, _ = state
        return (found < 0).any()

    # -1 marks an id that has no representative yet. What is no id needs none.
    found = jnp.where(ids < height, np.int32(-1), np.int32(0))
    found, _ = lax.while_loop(has_players, play_a_round, (found, jnp.asarray(_GOLDEN)))
    return found
