"""Which operands the core takes. All of this is known when a program is traced."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._core.sharding import free_devices
from jaxonehot._kernels.contribution import Contribution, Entries
from jaxonehot._kernels.cpu.bfloat16 import is_widened, warn_if_widened
from jaxonehot._kernels.native import library
from jaxonehot._kernels.native.code import Code
from jaxonehot._kernels.native.translation import FLOATS, STORED, translate
from jaxonehot._kernels.packed import Table
from jaxonehot._kernels.slots import FEW_IDS
from jaxonehot._kernels.table_update import TableUpdate

_LARGE_TABLE = 2**18
"""With fewer elements than this in a table and in its lookup, both stay in the cache."""

_WIDEST_ROW = 2**16
"""Each register of a row program holds a whole row, so a wider one would not stay in any cache."""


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


def takes_gradient(parts: tuple[Contribution, ...], height: int) -> bool:
    for part in parts:
        if not (takes_table(part.rows, [jnp.float32]) and takes_entries(part.entries)):
            return False
    if not parts or not isinstance(height, int) or not 0 < height < 2**31:
        return False
    num_ids = sum(part.ids.size for part in parts)
    return num_ids < 2**31 and math.prod(parts[0].rows.shape[1:]) <= _WIDEST_ROW
