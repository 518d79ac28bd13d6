"""The back end for CPUs, through XLA.

XLA's CPU compiler stores the whole result of a gather before it sums it, and the whole operand of a
scatter before it adds it. It also sorts slowly. These kernels avoid all three.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._kernels import reference
from jaxonehot._kernels.backend import Arrays
from jaxonehot._kernels.cpu import adding, fencing, merging, pooling, updating
from jaxonehot._kernels.table_update import TableUpdate, Updated


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return updating.update_rows(BACKEND, updates)


def quick_if_finite(*operands: Array, quick: Arrays, careful: Arrays) -> list[Array]:
    """A branch is free on a CPU, where a sum with a mask takes ten times as long as a plain one."""
    results = quick(*operands)
    is_finite = jnp.stack([jnp.isfinite(each).all() for each in results]).all()
    return lax.cond(is_finite, lambda: results, lambda: careful(*operands))


BACKEND = reference.BACKEND._replace(
    pool=pooling.pool,
    unpool=adding.unpool,
    merge=merging.merge,
    merge_together=merging.merge_together,
    add_to_table=adding.add_to_table,
    add_distinct_to_table=adding.add_to_table,
    update_rows=update_rows,
    fence=fencing.fence,
    quick_if_finite=quick_if_finite,
    is_sequential=True,
)
