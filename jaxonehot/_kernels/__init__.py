"""Pooling, merging, reading and updating rows. This is the only package that knows a platform.

Callers use the names below. Each of them runs a kernel of some back end:

- `backend.py` says what every kernel must compute.
- `reference.py` computes it in plain JAX, and is what the other back ends are tested against.
- `cpu/` and `gpu/` replace the kernels that XLA runs badly on their platform.
- `native/` replaces some of those of `cpu/` with calls into the C++ core, where that is built.
- `cuda/` replaces some of those of `gpu/` with CUDA kernels, where NVRTC can be loaded.
- `update.py` runs an optimizer's `RowProgram` on tables, by the strategies of `updating.py`.
- `packed.py` is the layout of a quantized table, which `pool` also takes.
- `rounding.py` rounds to 16 bits at random, within a row program.
- `joining.py` lets several tables share a kernel, and `owners.py` several devices a table.
- `exchange.py` sends ids to the devices that own them, for the lookups of `fetching.py` and the
  gradients of `delivery.py`. `shares.py` cuts a batch up for those.
- `dispatch.py` picks the back end when a program is compiled.

All ids here are rows of a table, or else equal to its height, which stands for no row.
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
from jaxonehot._kernels.native.kernels import beats_a_gather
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
