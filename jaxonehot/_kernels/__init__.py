"""Pooling, merging, reading and updating rows. This is the only package that knows a platform.

All ids here are rows of a table, or else equal to its height, which stands for no row. To *merge* a
gradient is to add up the rows that share an id. Shapes cannot depend on values, so the result has a
fixed number of *places*, and those that no id needs are *spare*.

Callers use the names below, each of which runs a kernel of some back end:

- `interface.py` reads, writes, adds and merges rows, and `pooling.py` pools bags.
- `update.py` runs an optimizer's row program on tables, in one of the ways of `strategies.py`.
- `rounding.py` rounds to 16 bits at random, within a row program.

What the kernels take:

- `indexed_slices.py` has the ids of bags, and the terms of a sparse gradient.
- `row_program.py` has an optimizer's rule for one row.
- `packed.py` has the layout of a quantized table.

The back ends:

- `backend.py` says what every kernel must compute, and `dispatch.py` picks the back end when a
  program is compiled.
- `reference.py` computes it in plain JAX, and is what the others are tested against.
- `cpu.py` and `gpu.py` replace the kernels that XLA runs badly on their platform.
- `native/` replaces some of those of `cpu.py` with calls into the C++ core, where that is built.
- `cuda/` replaces some of those of `gpu.py` with CUDA kernels, where NVRTC can be loaded.
- `scans.py` has their prefix scans, and `platforms.py` knows the limits of each platform.

Tables that are split between devices by rows:

- `exchange.py` sends ids to the devices that own their rows, and pools from such a table.
- `sharded_update.py` has each device step the rows that it owns.
"""

from jaxonehot._kernels.backend import Backend, Merged
from jaxonehot._kernels.dispatch import register_lowering
from jaxonehot._kernels.exchange import (
    SplitTable,
    divisible_part,
    is_worth_exchanging,
    pool_from_owners,
)
from jaxonehot._kernels.indexed_slices import Entries, IndexedSlices, all_ids, all_rows
from jaxonehot._kernels.interface import (
    add_rows,
    add_rows_in_order,
    add_to_table,
    barrier,
    merge,
    merge_in_order,
    quick_if_finite,
    read_rows,
    read_rows_clipped,
    scan,
    write_rows,
)
from jaxonehot._kernels.native.kernels import beats_a_gather, compute_rows
from jaxonehot._kernels.platforms import memory_limit, warn_if_slow_to_collide
from jaxonehot._kernels.pooling import pool, pool_p, split_operands, unpool, unpool_p
from jaxonehot._kernels.row_program import RowProgram, Write
from jaxonehot._kernels.sharded_update import is_worth_delivering, reduce_by_delivery
from jaxonehot._kernels.update import (
    add_on_owners,
    merge_all_for_update,
    merge_for_update,
    plan_update,
    scatter_into_zeros,
    total,
    update_rows,
)

__all__ = [
    "Backend",
    "Entries",
    "IndexedSlices",
    "Merged",
    "RowProgram",
    "SplitTable",
    "Write",
    "add_on_owners",
    "add_rows",
    "add_rows_in_order",
    "add_to_table",
    "all_ids",
    "all_rows",
    "barrier",
    "beats_a_gather",
    "compute_rows",
    "divisible_part",
    "is_worth_delivering",
    "is_worth_exchanging",
    "memory_limit",
    "merge",
    "merge_all_for_update",
    "merge_for_update",
    "merge_in_order",
    "plan_update",
    "pool",
    "pool_from_owners",
    "pool_p",
    "quick_if_finite",
    "read_rows",
    "read_rows_clipped",
    "reduce_by_delivery",
    "register_lowering",
    "scan",
    "scatter_into_zeros",
    "split_operands",
    "total",
    "unpool",
    "unpool_p",
    "update_rows",
    "warn_if_slow_to_collide",
    "write_rows",
]
