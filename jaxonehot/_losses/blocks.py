"""Scoring vectors against a table one block of rows at a time, so that no step holds all scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import id_dtype, static_count
from jaxonehot._kernels.packed import PackedTable, Table
from jaxonehot._losses.ruled_out import is_ruled_out, rows_in_play

SCORES_IN_A_BLOCK = 2**22
"""Few enough to stay in a large cache, and enough to make the cost of a loop's turn negligible."""

FEWEST_ROWS = 512
"""Each block reads all the vectors again, which would be most of the work for a thinner one."""

_UNPACKED_NUMBERS = 2**19

_LIKELY_VECTORS = 256
"""What blocks are sized for if the program is exported for batches of any size."""


class Classes(NamedTuple):
    """What has an entry for each class."""

    table: Any
    bias: Any


def read_block(table: Table, start: Array, size: int) -> Array:
    """`table[start : start + size]`. Passes read their table through this function alone."""
    if isinstance(table, PackedTable):
        return table.unpacked(read_block(table.data, start, size))
    return lax.dynamic_slice_in_dim(table, start, size, allow_negative_indices=False)


def products(vectors: Array, rows: Array) -> Array:
    """`vectors @ rows.T`, multiplied in the dtype of the vectors and added in the wide one."""
    rows = rows.astype(vectors.dtype)
    return jnp.inner(vectors, rows, preferred_element_type=wide_dtype(vectors.dtype))


def block_scores(vectors: Array, classes: Classes, start: Array, size: int) -> Array:
    """`size` columns of `vectors @ table.T + bias`, in the wide dtype."""
    scores = products(vectors, read_block(classes.table, start, size))
    if classes.bias is None:
        return scores
    bias = read_block(classes.bias, start, size)[None]
    # A plain sum would let a row of NaN, or an infinite score, overrule a bias of -inf.
    return jnp.where(is_ruled_out(bias), bias, scores + bias)


def block_in_play(classes: Classes, start: Array, size: int) -> Array:
    """`size` rows of `rows_in_play`."""
    return rows_in_play(*jax.tree.map(lambda part: read_block(part, start, size), classes))


def as_block_size(block_size: Any) -> int | None:
    """The argument of that name, checked."""
    if block_size is None:
        return None
    if not static_count(block_size, "block_size"):
        raise ValueError("block_size must be 1 or more, got 0. Pass None to have it chosen.")
    return int(block_size)


def rows_in_a_block(num_vectors: int, block_size: int | None) -> int:
    """`block_size` if it was given, and else a power of two that suits this many vectors."""
    if block_size is not None:
        return block_size
    if jax.export.is_symbolic_dim(num_vectors):
        num_vectors = _LIKELY_VECTORS
    return max(SCORES_IN_A_BLOCK >> (num_vectors - 1).bit_length(), FEWEST_ROWS)


def most_rows_at_once(table: Table) -> int:
    """How many rows a block may have. Those of a quantized table are all unpacked at once."""
    if isinstance(table, PackedTable):
        return max(_UNPACKED_NUMBERS // table.shape[1], FEWEST_ROWS)
    return SCORES_IN_A_BLOCK


def fold_blocks(
    step: Callable[[Any, Array, int], Any], carry: Any, height: int, size: int, least: int = 1
) -> Any:
    """Run `carry = step(carry, start, size)` over `height` rows, in order.

    The first block takes the rows that are left over, since padding would copy the table. It is
    outside the loop, so the first `carry` may have any type. No block has under `least` rows.
    """
    size = max(size, least)
    head = least + (height - least) % size
    dtype = id_dtype(height)
    carry = step(carry, jnp.zeros((), dtype), head)
    if head == height:
        return carry
    starts = jnp.arange(head, height, size, dtype)
    return lax.scan(lambda carry, start: (step(carry, start, size), None), carry, starts)[0]
