"""Each CUDA kernel: XLA's own, with its results replaced where the fused update can serve."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._kernels import gpu
from jaxonehot._kernels.backend import Merged
from jaxonehot._kernels.cuda.update import fused_update
from jaxonehot._kernels.indexed_slices import IndexedSlices, Unmerged, in_groups
from jaxonehot._kernels.native import library
from jaxonehot._kernels.native.nvrtc import Compiler
from jaxonehot._kernels.native.replacing import replace
from jaxonehot._kernels.native.translation import STORED, translate
from jaxonehot._kernels.row_program import RowProgram, TableUpdate, Updated, Write

_WIDEST_ROW = 1024
"""One warp holds a row in its registers."""


def update_rows(updates: list[TableUpdate]) -> list[Updated]:
    def run(alike: list[TableUpdate]) -> list[Updated]:
        by_xla = gpu.BACKEND.update_rows(alike)
        if not is_taken[id(alike[0])]:
            return by_xla
        return replace(by_xla, fused_update, alike, platform="cuda")

    updates = list(map(gpu.never_unmerged, updates))
    is_taken = {id(update): _takes_update(update) for update in updates}
    # The two kinds share no step, since one that is used would keep XLA from dropping the others.
    return in_groups(run, updates, [is_taken[id(update)] for update in updates])


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    def merge(compiler: Compiler, gradients: list[Unmerged]) -> list[Merged]:
        updated = fused_update(compiler, [_identity(gradient) for gradient in gradients])
        return [Merged(ids, rows) for _, ids, rows in updated if rows is not None]

    def run(alike: list[Unmerged]) -> list[Merged]:
        by_xla = gpu.BACKEND.merge_together(alike)
        return replace(by_xla, merge, alike, platform="cuda") if _takes(alike[0]) else by_xla

    return in_groups(run, gradients, list(map(_takes, gradients)))


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    def add_to_table(compiler: Compiler, table: Array, gradient: Unmerged) -> Array:
        return fused_update(compiler, [_identity(gradient, table)])[0].written[0]

    by_xla = gpu.BACKEND.add_to_table(table, parts)
    gradient = Unmerged(parts, len(table), sum(part.ids.size for part in parts), packed=True)
    if not _takes(gradient):
        return by_xla
    return replace(by_xla, add_to_table, table, gradient, platform="cuda")


def _identity(gradient: Unmerged, table: Array | None = None) -> TableUpdate:
    """The update that adds the merged gradient to `table`, or with none, gives it."""
    tables = [] if table is None else [table]
    program = RowProgram.identity(gradient.parts[0].rows, [Write(0, adds=True)] * len(tables))
    return TableUpdate(
        program, gradient.height, gradient.parts, tables, [], None, False, gradient.size, chunk=0
    )


def _takes(gradient: Unmerged) -> bool:
    """Whether the CUDA kernels can merge `gradient`: 32-bit arrays of known, nonzero sizes."""
    arrays = jax.tree.leaves(gradient.parts)
    sizes = [gradient.height, *(array.size for array in arrays)]
    if not (library.is_switched_on() and arrays and all(isinstance(x, int) and x for x in sizes)):
        return False
    has_words = all(array.dtype in (jnp.int32, jnp.float32) for array in arrays)
    has_floats = all(part.rows.dtype == jnp.float32 for part in gradient.parts)
    return has_words and has_floats and gradient.row_elements <= _WIDEST_ROW


def _takes_update(update: TableUpdate) -> bool:
    """Whether they can also store its tables, and have each instruction of its program."""
    results = [atom.aval for atom in update.program.jaxpr.outvars]
    is_stored = all(each.dtype in STORED for each in [*update.tables, *results])
    return _takes(update.unmerged) and is_stored and translate(update.program) is not None
