"""The back end for CPUs that calls the C++ core in `native/`, where that is built.

With no core, each of its kernels is that of `cpu.py`.

- `kernels.py` has the kernels, and says which operands the core takes.
- `replacing.py` puts a native call in the place of XLA's kernel, when a program is compiled.
- `calls.py` makes those calls. `library.py` loads the core, and `nvrtc.py` the compiler for CUDA.
- `translation.py` turns a row program into instructions, which `cuda/` also writes its source from.
  `assembly.py` lays them out for the core.
"""

from jaxonehot._kernels import cpu
from jaxonehot._kernels.native import kernels
from jaxonehot._kernels.row_program import TableUpdate, Updated


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    return kernels.update_rows(BACKEND, updates)


BACKEND = cpu.BACKEND._replace(
    pool=kernels.pool,
    merge=kernels.merge,
    merge_in_order=kernels.merge_in_order,
    merge_together=kernels.merge_together,
    read_rows=kernels.read_rows,
    write_rows=kernels.write_rows,
    add_to_table=kernels.add_to_table,
    add_distinct_to_table=kernels.add_to_table,
    update_rows=update_rows,
    total=kernels.total,
)
