"""Reading, writing, adding and merging rows, on whichever platform the program runs."""

import jax
from jax import Array

from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import gpu, reference
from jaxonehot._kernels.backend import Merged
from jaxonehot._kernels.contribution import Contribution, all_ids, all_rows
from jaxonehot._kernels.cpu.bfloat16 import warn_if_widened
from jaxonehot._kernels.dispatch import dispatch


def read_rows(table: Array, ids: Array) -> Array:
    """The rows at `ids`, with zeros for no id."""
    return dispatch("read_rows", table, ids)


def read_rows_clipped(table: Array, ids: Array) -> Array:
    """The rows at `ids`, with the last row for no id.

    Clipping is cheaper than masking, so this is for callers that drop those rows anyway.
    """
    return reference.read_rows_clipped(table, ids)


def write_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` at the distinct `ids`."""
    warn_if_widened(table)
    return dispatch("write_rows", table, ids, rows)


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` added at `ids`, which may repeat."""
    return dispatch("add_rows", table, ids, rows)


def add_to_table(table: Array, parts: tuple[Contribution, ...]) -> Array:
    """`table` plus the sum of `parts`, which have its dtype."""
    return dispatch("add_to_table", vary_like(table, parts), parts)


@jax.jit(static_argnums=(1, 2))
def merge(parts: tuple[Contribution, ...], height: int, chunk: int | None = None) -> Merged:
    """Add up the rows that share an id, at a cost that follows the ids and not the table.

    The `parts` share a dtype. The result has a place for each id, or for each row of the table if
    those are fewer. With `chunk`, the places are a multiple of it and the spare ones come last.
    """
    parts = vary_like(parts, parts)
    size = _most_distinct_ids(parts, height)
    if not size:
        return _nothing(parts)
    if chunk:
        size += -size % chunk
    return dispatch("merge", parts, height=height, size=size, packed=bool(chunk))


def merge_in_order(parts: tuple[Contribution, ...], height: int) -> Merged:
    """`merge`, with the ids in ascending order. It takes a sort on any platform."""
    size = _most_distinct_ids(parts, height)
    if not size:
        return _nothing(parts)
    return gpu.merge_by_sorting(parts, height, size)


def _most_distinct_ids(parts: tuple[Contribution, ...], height: int) -> int:
    return min(sum(part.ids.size for part in parts), height)


def _nothing(parts: tuple[Contribution, ...]) -> Merged:
    return Merged(all_ids(parts)[:0], all_rows(parts)[:0])
