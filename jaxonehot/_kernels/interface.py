"""Reading, writing, adding and merging rows, on whichever platform the program runs."""

from typing import Any, TypeVar

import jax
from jax import Array

from jaxonehot._core.sharding import vary_like
from jaxonehot._core.trees import is_tracer, partition
from jaxonehot._kernels import reference
from jaxonehot._kernels.backend import Arrays, Merged
from jaxonehot._kernels.dispatch import dispatch
from jaxonehot._kernels.indexed_slices import IndexedSlices, all_ids, all_rows
from jaxonehot._kernels.native.kernels import warn_unless_written_in_place
from jaxonehot._kernels.platforms import warn_if_slow_to_collide
from jaxonehot._kernels.scans import Combine, Identity


@jax.jit(static_argnums=0, inline=True)
def compiled(kernel: str, *operands: Any) -> Any:
    """`dispatch`, which outside `jit` would be compiled again at every call."""
    return dispatch(kernel, *vary_like(operands, operands))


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
    warn_unless_written_in_place(table)
    return compiled("write_rows", table, ids, rows)


def add_rows(table: Array, ids: Array, rows: Array) -> Array:
    """`table` with `rows` added at `ids`, which may repeat. It is one plain scatter anywhere."""
    warn_if_slow_to_collide(rows)
    return reference.add_rows(table, ids, rows)


def add_rows_in_order(table: Array, ids: Array, rows: Array, distinct: bool = False) -> Array:
    """`add_rows`, rounded alike in every run and on every replica. The ids may be `distinct`."""
    if _has_symbolic_size(ids):
        return reference.add_rows(table, ids, rows)
    return compiled("add_distinct_rows" if distinct else "add_rows", table, ids, rows)


def add_to_table(table: Array, parts: tuple[IndexedSlices, ...], distinct: bool = False) -> Array:
    """`table` plus the sum of `parts`, which have its dtype. Their ids may be `distinct`."""
    if _has_symbolic_size(parts):
        return reference.add_to_table(vary_like(table, parts), parts)
    kernel = "add_distinct_to_table" if distinct else "add_to_table"
    return dispatch(kernel, vary_like(table, parts), parts)


@jax.jit(static_argnums=(1, 2))
def merge(parts: tuple[IndexedSlices, ...], height: int, chunk: int | None = None) -> Merged:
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
    if _has_symbolic_size(parts):
        return reference.merge_in_order(parts, height, size)
    return dispatch("merge", parts, height=height, size=size, packed=bool(chunk))


@jax.jit(static_argnums=1)
def merge_in_order(parts: tuple[IndexedSlices, ...], height: int) -> Merged:
    """`merge`, with the ids in ascending order. It takes a sort on any platform."""
    size = _most_distinct_ids(parts, height)
    if not size:
        return _nothing(parts)
    if _has_symbolic_size(parts):
        return reference.merge_in_order(vary_like(parts, parts), height, size)
    return dispatch("merge_in_order", vary_like(parts, parts), height=height, size=size)


def scan(states: Any, combine: Combine, identity: Identity, reverse: bool) -> Any:
    """For each of `states` along axis 0, all those before it combined, with no loop."""
    return dispatch("scan", states, combine=combine, identity=identity, reverse=reverse)


def quick_if_finite(quick: Arrays, careful: Arrays, *operands: Array) -> Any:
    """The list of arrays that `careful` gives. `quick` must give the same, if all are finite."""
    return dispatch("quick_if_finite", *operands, quick=quick, careful=careful)


def _has_symbolic_size(arrays: Any) -> bool:
    """The back ends choose how to merge by the number of ids, which `jax.export` may leave open."""
    return any(jax.export.is_symbolic_dim(array.size) for array in jax.tree.leaves(arrays))


def _most_distinct_ids(parts: tuple[IndexedSlices, ...], height: int) -> int:
    return jax.core.min_dim(sum(part.ids.size for part in parts), height)


def _nothing(parts: tuple[IndexedSlices, ...]) -> Merged:
    return Merged(all_ids(parts)[:0], all_rows(parts)[:0])


T = TypeVar("T")


def barrier(tree: T) -> T:
    """`tree`, all of whose arrays are computed before any of them is used.

    This keeps XLA from copying a donated table. XLA writes into a table in place only if it can see
    that every read comes first. It freely fuses a lookup into whatever uses it, the loss say, and
    then nothing orders that read before the write.
    """
    arrays, combine = partition(tree, lambda leaf: is_tracer(leaf) and leaf.size > 0)
    if not arrays:
        return tree
    return combine(_barrier(arrays))


@jax.custom_jvp
def _barrier(arrays: list[Array]) -> list[Array]:
    return dispatch("barrier", arrays)


@_barrier.defjvp
def _barrier_jvp(
    primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[list[Array], list[Array]]:
    # A barrier may be a loop, which reverse mode cannot go through. Tangents go around it.
    return _barrier(*primals), tangents[0]
