"""The classes with the greatest scores, without storing the scores.

The best `k` of each block of the table are merged into the best `k` so far.

What is excluded travels as `bags` and `entries`. For padded bags, `bags` holds each query's ids and
there are no `entries`. For ragged ones it holds each query's row number in `entries`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import padded, wide_dtype
from jaxonehot._core.ids import PAD, is_bad, poison, static_count
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._encoding.bags import Bags, extremes, product_dtype
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels import read_rows
from jaxonehot._kernels.packed import PackedTable, stored_array
from jaxonehot._losses.output_layer import (
    SCORES_IN_A_BLOCK,
    OutputLayer,
    TableSharding,
    as_block_size,
    as_factors_to_read,
    as_one_pass,
    block_scores,
    fold_blocks,
    for_each_class,
    most_rows_at_once,
    rows_in_a_block,
)

_Best = tuple[Array, Array]
"""Scores in descending order, and their ids."""

_Exclusion = Callable[[Array, Array], Array]
"""Takes a block of scores and its first id, and gives excluded classes the lowest score."""

_ROWS_FOR_EACH_RESULT = 512
"""A block has this many rows for each of the `k` results, or sorting would be most of the work."""

_FEWEST_QUERIES = 64
"""Each group of queries reads the table again, which would be most of the work for fewer."""

_FEWEST_ENTRIES = 4096
"""The loop over excluded ids takes at least this many at a time."""


class _SearchPlan(NamedTuple):
    """The static arguments of the pass."""

    k: int
    sharding: TableSharding
    block_size: int | None


def top_k(
    queries: ArrayLike,
    table: ArrayLike | PackedTable,
    k: int,
    *,
    exclude: Encoding | None = None,
    bias: ArrayLike | None = None,
    block_size: int | None = None,
) -> tuple[Array, Array]:
    """`lax.top_k(queries @ table.T + bias, k)`, without storing the scores.

    It returns the scores in descending order and their ids, both of shape `(..., k)`. Of equal
    scores the lower id comes first. The search is exact, and the scores can be differentiated.

    With a table that is split by rows, the devices exchange the queries, and `k` scores and ids for
    each. On an Auto mesh, a table with fewer rows than there are queries is gathered. `vmap` over
    tables searches one after another. On a CPU, JAX 0.10 converts a whole bfloat16 table to float32
    to read its blocks.

    Args:
        queries: Vectors of shape `(..., width)`.
        table: A row for each class, of shape `(num_classes, width)`. It may be `quantize`d.
        k: How many classes to return for each query.
        exclude: A `MultiHot` or `OneHot` of shape `(..., num_classes)`, with the ids to leave out
            for each query, whatever their weights. If fewer than `k` classes then score above
            `-inf`, the last places hold `-inf` and `PAD`.
        bias: A number for each class. `-inf` leaves a class out for all queries, as `exclude` does.
        block_size: How many classes to score at a time. By default `k` and the batch decide.

    >>> table = jnp.array([[1.0], [4.0], [2.0], [3.0]])
    >>> scores, ids = joh.top_k(jnp.ones((1, 1)), table, 2, exclude=joh.MultiHot([[1]], 4))
    >>> scores.tolist(), ids.tolist()
    ([[3.0, 2.0]], [[3, 2]])
    """
    queries, table = as_factors_to_read(queries, table, "queries", "top_k")
    k = static_count(k, "k")
    if k > len(table):
        raise ValueError(
            f"top_k cannot find k={k} classes in a table of shape {table.shape}. "
            f"Ask for {len(table)} at most."
        )
    layer = OutputLayer(table, for_each_class(bias, len(table), "bias"))
    excluded = _as_excluded(exclude, (*queries.shape[:-1], len(table)))
    return _top_k(queries, layer, excluded, k, as_block_size(block_size))


def _as_excluded(exclude: Any, scores_shape: tuple[int, ...]) -> Bags | None:
    if exclude is None:
        return None
    if not isinstance(exclude, Encoding):
        raise TypeError(
            f"exclude must be a MultiHot or a OneHot, got {type(exclude).__name__}. "
            "Wrap ids as MultiHot(ids, len(table)), or MultiHot.from_rows(rows, len(table))."
        )
    if exclude.shape != scores_shape:
        raise ValueError(
            f"exclude needs a bag for each query, in the shape of the scores, {scores_shape}. It "
            f"has shape {exclude.shape}. To leave a class out for all queries, give it a bias of "
            "-inf."
        )
    return exclude._bags()


@jax.jit(static_argnums=(3, 4))
def _top_k(
    queries: Array, layer: OutputLayer, excluded: Bags | None, k: int, block_size: int | None
) -> _Best:
    dtype = product_dtype(queries, layer.table)
    sharding = TableSharding.of(stored_array(layer.table), (queries, layer.bias, excluded))
    search = _SearchPlan(k, sharding, block_size)
    batch = queries.shape[:-1]
    count = math.prod(batch)

    def run(queries: Array, layer: OutputLayer, excluded: Bags | None) -> _Best:
        queries = queries.reshape(count, queries.shape[-1]).astype(dtype)
        operands = queries, layer, *_by_query_and_shared(excluded, count)
        best = _best(search, *vary_like(operands, operands))
        scores, ids = (part.reshape(*batch, k) for part in best)
        if excluded is not None:
            is_spoiled = excluded.count(is_bad(excluded.ids, len(layer.table))) > 0
            scores = poison(scores, is_spoiled)
            ids = poison(ids, is_spoiled)
        return scores.astype(product_dtype(queries, layer.bias)), ids

    specs = lambda: jax.P(*spec_of(queries)[:-1])
    return partitioned(run, queries, layer, excluded, out_specs=specs)


def _by_query_and_shared(excluded: Bags | None, count: int) -> tuple[Array | None, Flat | None]:
    """Each query's ids; or for ragged bags, its row number among entries that all queries share."""
    if excluded is None:
        return None, None
    if not isinstance(excluded, Flat):
        return excluded.ids.reshape(count, excluded.ids.shape[-1]), None
    entries = Flat(excluded.ids, None, excluded.rows, None, excluded.num_rows, excluded.size)
    return jnp.ravel(excluded.selection()), entries


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _best(
    search: _SearchPlan, queries: Array, layer: OutputLayer, bags: Any, entries: Any
) -> _Best:
    # `vmap` has a rule of its own for a `Flat`, and this pass needs its plain arrays.
    arrays, structure = jax.tree.flatten(entries)

    def find(examples: Any, layer: OutputLayer, arrays: list[Array]) -> _Best:
        return _find_best(search, examples, layer, jax.tree.unflatten(structure, arrays))

    best = as_one_pass(find, (queries, bags), layer, arrays)
    return best if bags is None and layer.bias is None else _with_padding_last(best)


def _with_padding_last(best: _Best) -> _Best:
    """Give `PAD` to what was left out, and move it to the end, since a NaN may rank below it."""
    scores, ids = best
    is_out = scores == extremes(scores.dtype)[0]
    _, scores, ids = lax.sort((is_out, scores, jnp.where(is_out, PAD, ids)), is_stable=True)
    return scores, ids


@_best.defjvp
def _best_jvp(search: _SearchPlan, primals: Any, tangents: Any) -> tuple[_Best, Any]:
    """The ids are constants, so only the `k` chosen scores need to be differentiated."""
    scores, ids = _best(search, *primals)

    def scores_at_ids(queries: Array, layer: OutputLayer) -> Array:
        chosen = OneHot(ids, len(layer.table), check=False)
        wide = wide_dtype(queries.dtype)
        products = jnp.einsum("qw,qkw->qk", queries.astype(wide), chosen @ layer.table)
        return products if layer.bias is None else products + chosen @ layer.bias

    _, d_scores = jax.jvp(scores_at_ids, primals[:2], tangents[:2])
    d_scores = jnp.where(jnp.isneginf(scores), 0, d_scores)
    return (scores, ids), (d_scores, np.zeros(ids.shape, jax.dtypes.float0))


# The pass over the table.


def _find_best(
    search: _SearchPlan, examples: Any, layer: OutputLayer, entries: Flat | None
) -> _Best:
    """The best classes for each of `examples`, which are a matrix of queries and their `bags`."""
    split = search.sharding.split(examples[0].shape[0], len(layer.table))

    def on_device(first: Array, examples: Any, layer: OutputLayer, entries: Flat | None) -> _Best:
        count, height = examples[0].shape[0], len(layer.table)
        k = min(search.k, height)
        size = search.block_size
        if size is None:
            size = min(rows_in_a_block(count, None), most_rows_at_once(layer.table))
            size = max(size, _ROWS_FOR_EACH_RESULT * k)

        def of_group(examples: Any) -> _Best:
            queries, bags = examples
            exclude = _exclusion(bags, entries)

            def step(best: _Best | None, start: Array, size: int) -> _Best:
                scores = exclude(block_scores(queries, layer, start, size), first + start)
                scores, columns = lax.top_k(scores, k)
                found = scores, first + start + columns
                if best is None:
                    return found
                # The earlier blocks come first, so that of equal scores the lower id wins.
                return _best_among(jax.tree.map(lambda *parts: jnp.hstack(parts), best, found), k)

            return fold_blocks(step, None, height, size, least=max(k, 1))

        most_queries = max(SCORES_IN_A_BLOCK // min(size, height), _FEWEST_QUERIES)
        return _in_groups(of_group, examples, most_queries)

    best = split.run(
        on_device, jax.P(split.example_axes, split.class_axes), examples, layer, entries
    )
    return _best_among(best, search.k) if split.class_axes else best


def _in_groups(fun: Callable[[Any], _Best], examples: Any, most: int) -> _Best:
    """`fun(examples)`, in equal groups of `most` examples or fewer."""
    count = examples[0].shape[0]
    if jax.export.is_symbolic_dim(count) or count <= most:
        return fun(examples)
    groups = -(-count // most)
    size = -(-count // groups)

    def grouped(leaf: Array) -> Array:
        return padded(leaf, 0, groups * size, 0).reshape(groups, size, *leaf.shape[1:])

    best = lax.map(fun, jax.tree.map(grouped, examples))
    return jax.tree.map(lambda part: lax.collapse(part, 0, 2)[:count], best)


def _best_among(candidates: _Best, k: int) -> _Best:
    scores, ids = candidates
    scores, places = lax.top_k(scores, k)
    return scores, jnp.take_along_axis(ids, places, 1, mode="promise_in_bounds")


def _exclusion(bags: Array | None, entries: Flat | None) -> _Exclusion:
    if bags is None:
        return lambda scores, first: scores
    if entries is not None:
        return _ragged_exclusion(bags, entries)

    def exclude(scores: Array, first: Array) -> Array:
        queries = jnp.arange(bags.shape[0])[:, None]
        return _with_entries(scores, queries, bags - first, extremes(scores.dtype)[0])

    return exclude


def _ragged_exclusion(bags: Array, entries: Flat) -> _Exclusion:
    if bags.size == 0 or not entries.size:
        return _exclusion(None, None)
    # Queries may share a bag. It is marked at the first of them, and copied to the others.
    query_of_bag = jax.ops.segment_min(jnp.arange(bags.shape[0]), bags, entries.num_rows)
    # Reading every entry for each group of queries would cost the square of their number.
    begin, end = jnp.searchsorted(entries.rows, jnp.stack([bags.min(), bags.max() + 1]))
    expected = entries.size * len(bags) // entries.num_rows
    chunk = min(max(expected, _FEWEST_ENTRIES), entries.size)

    def exclude(scores: Array, first: Array) -> Array:
        def mark(turn: Array, marks: Array) -> Array:
            read = lambda array: lax.dynamic_slice_in_dim(array, begin + turn * chunk, chunk)
            queries = read_rows(query_of_bag, read(entries.rows))
            return _with_entries(marks, queries, read(entries.ids) - first, True)

        unmarked = vary_like(jnp.zeros(scores.shape, bool), scores)
        marks = lax.fori_loop(0, -(-(end - begin) // chunk), mark, unmarked)
        is_excluded = read_rows(marks, read_rows(query_of_bag, bags))
        return jnp.where(is_excluded, extremes(scores.dtype)[0], scores)

    return exclude


def _with_entries(block: Array, rows: Array, columns: Array, value: Any) -> Array:
    """`block` with `value` at those of the places that are inside it."""
    return block.at[rows, columns].set(value, mode="drop", wrap_negative_indices=False)
