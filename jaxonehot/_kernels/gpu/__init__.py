"""The back end for GPUs, which also serves any platform that has none of its own.

XLA's scatters add by atomics, which are slow where ids collide and round differently in each run.
These kernels sort the ids and add up each run in a fixed order, and then write every row once.

- `sorting.py` finds the runs of equal ids, and `summing.py` adds up their rows.
- `merging.py`, `updating.py` and `pooling.py` build the kernels from those, and from `writing.py`.
- `form.py` holds the choices that no timing has settled.
"""

import functools

from jaxonehot._kernels import reference, scanning
from jaxonehot._kernels.backend import Backend
from jaxonehot._kernels.gpu import merging, pooling, summing, updating, writing
from jaxonehot._kernels.gpu.form import Form
from jaxonehot._kernels.table_update import TableUpdate, Updated


def backend_of(form: Form) -> Backend:
    def update_rows(updates: list[TableUpdate]) -> list[Updated]:
        return updating.update_rows(form, backend, updates)

    backend = reference.BACKEND._replace(
        pool=form.pool,
        unpool=pooling.unpool,
        merge=functools.partial(merging.merge, form),
        merge_in_order=functools.partial(merging.merge_in_order, form),
        merge_together=functools.partial(merging.merge_together, form),
        write_rows=writing.write_rows,
        add_rows=functools.partial(merging.add_rows, form),
        add_distinct_rows=writing.add_distinct_rows,
        add_to_table=functools.partial(merging.add_to_table, form),
        add_distinct_to_table=writing.add_distinct_to_table,
        update_rows=update_rows,
        scan=form.scan,
    )
    return backend


BACKEND = backend_of(Form())

RIVALS = {
    "sums by atomics": Form(sums=summing.sums_by_atomics),
    "pooling by one sum": Form(pool=reference.pool),
    "a merge for each table": Form(most_joined=0),
    "one merge at any size": Form(most_joined=2**62),
    "no turns": Form(takes_turns=False),
    "no chunks": Form(most_at_once=2**62),
    "4 chunks from 16 MiB": Form(most_at_once=2**22, num_chunks=4),
    "every chunk": Form(stops_early=False),
    "scan by pairs": Form(scan=scanning.by_pairs),
    "scan by blocks of 16": Form(scan=functools.partial(scanning.by_blocks, 16)),
}
"""Forms that may be faster than the one in use."""
