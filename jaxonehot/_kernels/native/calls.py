"""The core's handlers, as functions of arrays. They have no rules, and are traced only to lower."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._kernels.indexed_slices import Entries
from jaxonehot._kernels.native.assembly import assemble
from jaxonehot._kernels.native.library import Library
from jaxonehot._kernels.native.translation import FLOATS, Code
from jaxonehot._kernels.packed import PackedTable, Table
from jaxonehot._kernels.row_program import TableUpdate, Updated

_HAS_WEIGHTS = 1
_HAS_SEGMENTS = 2


def _form(entries: Entries) -> np.int32:
    """Which arrays follow the ids, as `native/bags.h` reads it."""
    form = 0
    if entries.weights is not None:
        form |= _HAS_WEIGHTS
    if entries.segments is not None:
        form |= _HAS_SEGMENTS
    return np.int32(form)


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def pool(core: Library, table: Table, entries: Entries, bag_shape: tuple[int, ...]) -> Array:
    sums = jax.ShapeDtypeStruct(bag_shape + table.shape[1:], jnp.float32)
    operands = jax.tree.leaves((table, entries))
    if not isinstance(table, PackedTable):
        return jax.ffi.ffi_call("jaxonehot_pool", sums)(*operands, form=_form(entries))
    call = jax.ffi.ffi_call("jaxonehot_pool_packed", sums)
    width = np.int64(math.prod(table.row_shape))
    return call(*operands, form=_form(entries), bits=np.int32(table.bits), width=width)


def read_rows(core: Library, table: Array, ids: Array) -> Array:
    rows = jax.ShapeDtypeStruct(ids.shape + table.shape[1:], table.dtype)
    return jax.ffi.ffi_call("jaxonehot_read_rows", rows)(table, ids)


def write_rows(core: Library, table: Array, ids: Array, rows: Array) -> Array:
    call = jax.ffi.ffi_call("jaxonehot_write_rows", _like(table), input_output_aliases={0: 0})
    return call(table, ids, rows)


def update_rows(core: Library, update: TableUpdate, code: Code) -> Updated:
    """The ids come out in ascending order, with the spare places last."""
    program = update.program
    operands = list(update.tables)
    for part in update.gradient:
        operands += [part.rows, *jax.tree.leaves(part.entries)]
    operands += map(as_words, interpret(code.prelude, update.shared))

    written = [write.table for write in program.writes]
    types = [_like(update.tables[number]) for number in written]
    types.append(jax.ShapeDtypeStruct((update.places,), jnp.int32))
    if program.has_result:
        row = program.jaxpr.outvars[-1].aval
        types.append(jax.ShapeDtypeStruct((update.places, *row.shape), row.dtype))

    aliases = {table: result for result, table in enumerate(written)}
    results = jax.ffi.ffi_call("jaxonehot_update_rows", types, input_output_aliases=aliases)(
        *operands,
        height=np.int64(update.height),
        forms=np.array([_form(part.entries) for part in update.gradient], np.int32),
        written=np.array(written, np.int32),
        num_tables=np.int32(len(update.tables)),
        assembly=assemble(code, program.jaxpr.invars[1].aval.size, core.op_numbers),
    )
    result = results[-1] if program.has_result else None
    return Updated(list(results[: len(written)]), results[len(written)], result)


def compute_rows(
    core: Library, code: Code, row: Any, tables: list[Array], ids: Array, shared: list[Array]
) -> tuple[Array, Array]:
    """`row` is the type of the program's result. Most of the spare rows are left unwritten."""
    types = jax.ShapeDtypeStruct((ids.size, *row.shape), row.dtype), _like(ids)
    rows, places = jax.ffi.ffi_call("jaxonehot_compute_rows", types)(
        *tables,
        ids,
        *map(as_words, interpret(code.prelude, shared)),
        height=np.int64(len(tables[0])),
        num_tables=np.int32(len(tables)),
        assembly=assemble(code, row.size, core.op_numbers),
    )
    return rows, places


def as_words(value: Array) -> Array:
    """A shared operand, as a register holds it."""
    value = jnp.asarray(value)
    return value.astype(jnp.float32 if value.dtype in FLOATS else jnp.int32)
