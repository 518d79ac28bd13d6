"""The back end for GPUs, which also serves any platform that has none of its own.

XLA's GPU compiler fuses a gather into the sum or the scatter that follows it, so the reference
kernels serve as they are, except for the merge.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import reference, slots, updating
from jaxonehot._kernels.backend import Merged
from jaxonehot._kernels.contribution import Contribution, all_ids, all_rows
from jaxonehot._kernels.table_update import TableUpdate, Updated


def merge(parts: tuple[Contribution, ...], height: int, size: int, packed: bool) -> Merged:
    if sum(part.ids.size for part in parts) <= slots.FEW_IDS:
        find = slots.representatives_by_comparing
        return slots.merge_by_slots(parts, height, size, packed, find, slots.add_at_once)
    return merge_by_sorting(parts, height, size)


def merge_by_sorting(parts: tuple[Contribution, ...], height: int, size: int) -> Merged:
    """Sort the ids, and add the rows of each run of equal ones. The ids come out in order."""
    ids = all_ids(parts)
    positions = vary_like(jnp.arange(ids.size, dtype=jnp.int32), ids)
    ids, order = lax.sort_key_val(ids, positions)

    starts_a_run = (positions == 0) | (ids != jnp.roll(ids, 1))
    runs = jnp.cumsum(starts_a_run, dtype=jnp.int32) - 1
    runs = jnp.where(ids < height, runs, size)

    rows = reference.read_rows_clipped(all_rows(parts), order)
    sums = jax.ops.segment_sum(rows, runs, size, indices_are_sorted=True)
    return Merged(reference.write_rows(jnp.full(size, height, ids.dtype), runs, ids), sums)


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return updating.run_strategies(BACKEND, updates)


BACKEND = reference.BACKEND._replace(merge=merge, update_rows=update_rows)
