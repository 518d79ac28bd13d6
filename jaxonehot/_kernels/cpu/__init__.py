"""The back end for CPUs, through XLA.

XLA's CPU compiler stores the whole result of a gather before it sums it, and the whole operand of a
scatter before it adds it. It also sorts slowly. These kernels avoid all three.
"""

from jaxonehot._kernels import reference
from jaxonehot._kernels.cpu import adding, fencing, merging, pooling, updating
from jaxonehot._kernels.table_update import TableUpdate, Updated


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return updating.update_rows(BACKEND, updates)


BACKEND = reference.BACKEND._replace(
    pool=pooling.pool,
    unpool=adding.unpool,
    merge=merging.merge,
    merge_together=merging.merge_together,
    add_to_table=adding.add_to_table,
    add_distinct_to_table=adding.add_to_table,
    update_rows=update_rows,
    fence=fencing.fence,
    is_sequential=True,
)
