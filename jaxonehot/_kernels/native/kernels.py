"""Each native kernel: XLA's own, with its results replaced where the core takes the operands."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import free_devices
from jaxonehot._kernels import cpu
from jaxonehot._kernels.backend import Backend, Merged
from jaxonehot._kernels.indexed_slices import Entries, IndexedSlices, Unmerged
from jaxonehot._kernels.native import calls, library
from jaxonehot._kernels.native.library import Library
from jaxonehot._kernels.native.replacing import replace
from jaxonehot._kernels.native.translation import FLOATS, STORED, Code, translate
from jaxonehot._kernels.packed import Table
from jaxonehot._kernels.platforms import is_widened, warn_if_widened
from jaxonehot._kernels.reference import FEW_IDS, read_rows_clipped
from jaxonehot._kernels.row_program import RowProgram, TableUpdate, Total, Updated, Write

_LARGE_TABLE = 2**18
"""With fewer elements than this in a table and in its lookup, both stay in the cache."""

_WIDEST_ROW = 2**16
"""Each register of a row program holds a whole row, so a wider one would not stay in any cache."""


# Which operands the core takes. All of this is known when a program is traced.


def warn_unless_written_in_place(table: Array) -> None:
    """Warn before rows of `table` are written, if XLA will convert all of it to do so.

    Only compiling shows whether a program is split over devices, so `replacing.py` warns of that.
    """
    if not is_widened(table):
        return
    if len(table) >= 2**31 or library.loaded() is None:
        warn_if_widened(table)


def beats_a_gather(table: Array, num_ids: int) -> bool:
    """Whether `read_rows` and `pool` are likely to be faster here than XLA's own gather."""
    if not takes_table(table, FLOATS) or not isinstance(num_ids, int):
        return False
    is_on_one_cpu = jax.default_backend() == "cpu" and free_devices(table) == 1
    is_large = table.size >= _LARGE_TABLE or num_ids * table.size // len(table) >= _LARGE_TABLE
    return is_on_one_cpu and is_large and not is_quick_in_xla(table, num_ids)


def code_for(update: TableUpdate) -> Code | None:
    if update.skips_merge or not takes_gradient(update.gradient, update.height):
        return None
    results = [atom.aval for atom in update.program.jaxpr.outvars]
    if not all(each.dtype in STORED for each in [*update.tables, *results]):
        return None
    return translate(update.program)


def is_quick_in_xla(table: Table, num_ids: int) -> bool:
    """XLA fuses a few rows with the steps around them, and compiles a loop of those as one."""
    return num_ids <= FEW_IDS and table.dtype.itemsize >= 4


def _has_plain_size(array: Table) -> bool:
    """The core takes no empty array, and `jax.export` may give one a symbolic shape."""
    return library.is_wanted() and all(isinstance(size, int) and size for size in array.shape)


def takes_table(table: Table, dtypes: Sequence[object]) -> bool:
    return _has_plain_size(table) and table.dtype in dtypes


def takes_rows(table: Array, ids: Array) -> bool:
    is_of_whole_bytes = table.dtype in FLOATS or table.dtype.kind in "biufc"
    if not (is_of_whole_bytes and _has_plain_size(table) and takes_entries(Entries(ids))):
        return False
    return not is_quick_in_xla(table, ids.size)


def takes_entries(entries: Entries) -> bool:
    ids, weights, segments = entries
    has_words = all(each.dtype == jnp.int32 for each in (ids, segments) if each is not None)
    return _has_plain_size(ids) and has_words and (weights is None or weights.dtype == jnp.float32)


def takes_gradient(parts: tuple[IndexedSlices, ...], height: int) -> bool:
    for part in parts:
        if not (takes_table(part.rows, [jnp.float32]) and takes_entries(part.entries)):
            return False
    if not parts or not isinstance(height, int) or not 0 < height < 2**31:
        return False
    num_ids = sum(part.ids.size for part in parts)
    return num_ids < 2**31 and math.prod(parts[0].rows.shape[1:]) <= _WIDEST_ROW


# The kernels.


def pool(table: Table, entries: Entries, num_bags: int | None) -> Array:
    by_xla = cpu.BACKEND.pool(table, entries, num_bags)
    if not (takes_entries(entries) and takes_table(table, FLOATS) and by_xla.size):
        return by_xla
    if is_quick_in_xla(table, entries.ids.size):
        return by_xla
    bag_shape = by_xla.shape[: by_xla.ndim - table.ndim + 1]

    def pool(core: Library, table: Table, entries: Entries) -> Array:
        return calls.pool(core, table, entries, bag_shape)

    return replace(by_xla, pool, table, entries)


def read_rows(table: Array, ids: Array) -> Array:
    by_xla = cpu.BACKEND.read_rows(table, ids)
    if not takes_rows(table, ids):
        return by_xla
    return replace(by_xla, calls.read_rows, table, ids)


def write_rows(table: Array, ids: Array, rows: Array) -> Array:
    by_xla = cpu.BACKEND.write_rows(table, ids, rows)
    is_as_stored = rows.dtype == table.dtype and rows.shape == ids.shape + table.shape[1:]
    if not (is_as_stored and takes_rows(table, ids)):
        return by_xla
    return replace(by_xla, calls.write_rows, table, ids, rows)


def compute_rows(
    program: RowProgram, tables: list[Array], shared: list[Array], ids: Array
) -> tuple[Array, Array] | None:
    """A short table of the program's results for `ids`, and the place of each id in that.

    The core computes each distinct row once, straight from `tables`. Its table has `ids.size` rows,
    which is also the place of an id that names no row. None says that the core cannot do this.
    """
    row = program.jaxpr.outvars[0].aval
    is_taken = all(takes_table(table, STORED) for table in tables) and takes_entries(Entries(ids))
    code = translate(program) if is_taken and row.size <= _WIDEST_ROW else None
    if code is None:
        return None

    flat = ids.ravel()
    old = [read_rows_clipped(tables[number], flat) for number in program.reads]
    (rows,) = program.on_rows(flat, jnp.zeros((ids.size, *row.shape), row.dtype), old, shared)
    places = jnp.where(flat < len(tables[0]), jnp.arange(ids.size, dtype=ids.dtype), ids.size)

    def compute_rows(core: Library, *operands: Any) -> tuple[Array, Array]:
        return calls.compute_rows(core, code, row, *operands)

    return replace((rows, places.reshape(ids.shape)), compute_rows, tables, ids, shared)


def merge(parts: tuple[IndexedSlices, ...], height: int, size: int, packed: bool) -> Merged:
    (merged,) = merge_together([Unmerged(parts, height, size, packed)])
    return merged


def merge_together(gradients: Sequence[Unmerged]) -> list[Merged]:
    return list(map(_merge_natively, cpu.BACKEND.merge_together(gradients), gradients))


def merge_in_order(parts: tuple[IndexedSlices, ...], height: int, size: int) -> Merged:
    by_xla = cpu.BACKEND.merge_in_order(parts, height, size)
    return _merge_natively(by_xla, Unmerged(parts, height, size, packed=True))


def _merge_natively(by_xla: Merged, gradient: Unmerged) -> Merged:
    def merge(core: Library, gradient: Unmerged) -> Merged:
        _, ids, rows = _run(core, RowProgram.identity(gradient.parts[0].rows), gradient)
        assert rows is not None
        return Merged(ids, rows)

    if not takes_gradient(gradient.parts, gradient.height):
        return by_xla
    return replace(by_xla, merge, gradient)


def total(
    gradient: Unmerged, merged: tuple[Array, Array], shared: list[Array], *, terms: RowProgram
) -> Total:
    """The core merges the gradient for itself, which is quicker than storing the merged rows."""
    by_xla = cpu.BACKEND.total(gradient, merged, shared, terms=terms)
    if not takes_gradient(gradient.parts, gradient.height) or by_xla.value.dtype != jnp.float32:
        return by_xla

    def sum_of_one_row(*operands: Array) -> list[Array]:
        (values,) = terms.on_one_row(*operands)
        return [lax.reduce_sum(values, range(jnp.ndim(values)))]

    program = RowProgram.trace(sum_of_one_row, [var.aval for var in terms.jaxpr.invars])
    if translate(program) is None:
        return by_xla

    def total(core: Library, gradient: Unmerged, shared: list[Array]) -> Total:
        _, ids, sums = _run(core, program, gradient, shared=shared)
        assert sums is not None
        return Total(sums.sum(), jnp.sum(ids < gradient.height, dtype=ids.dtype))

    return replace(by_xla, total, gradient, shared)


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
    by_xla = cpu.BACKEND.add_to_table(table, parts)
    if not takes_gradient(parts, len(table)):
        return by_xla
    num_ids = sum(part.ids.size for part in parts)
    if is_quick_in_xla(table, num_ids):
        return by_xla

    def add_to_table(core: Library, table: Array, parts: tuple[IndexedSlices, ...]) -> Array:
        gradient = Unmerged(parts, len(table), num_ids, packed=True)
        program = RowProgram.identity(parts[0].rows, [Write(0, adds=True)])
        return _run(core, program, gradient, tables=[table]).written[0]

    return replace(by_xla, add_to_table, table, parts)


def update_rows(xla: Backend, updates: list[TableUpdate]) -> list[Updated]:
    """`xla` is the back end for the programs that the core cannot run."""
    codes = [code_for(update) for update in updates]
    pairs = list(zip(updates, codes, strict=True))

    # The two kinds share no step, since one that is used would keep XLA from dropping the others.
    others = iter(cpu.update_rows_with(xla, [each for each, code in pairs if code is None]))
    by_xla = iter(cpu.BACKEND.update_rows([each for each, code in pairs if code is not None]))
    return [
        next(others) if code is None else _update_natively(next(by_xla), update, code)
        for update, code in pairs
    ]


def _update_natively(by_xla: Updated, update: TableUpdate, code: Code) -> Updated:
    def update_rows(core: Library, update: TableUpdate) -> Updated:
        return calls.update_rows(core, update, code)

    return replace(by_xla, update_rows, dataclasses.replace(update, merged=None))


def _run(
    core: Library,
    program: RowProgram,
    gradient: Unmerged,
    tables: Sequence[Array] = (),
    shared: Sequence[Array] = (),
) -> Updated:
    """The core has one handler for all that works on the merged rows of a gradient."""
    code = translate(program)
    assert code is not None
    update = TableUpdate(
        program,
        gradient.height,
        gradient.parts,
        list(tables),
        list(shared),
        merged=None,
        skips_merge=False,
        places=gradient.size,
        chunk=0,
    )
    return calls.update_rows(core, update, code)
