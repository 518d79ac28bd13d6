"""The pass of `top_k`: the best of each block, merged into the best so far.

What is excluded comes as `bags` and `entries`. For padded bags, `bags` holds each query's ids and
there are no `entries`. For ragged ones it holds each query's row number in `entries`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import padded
from jaxonehot._core.sharding import vary_like
from jaxonehot._encoding.bags import extremes
from jaxonehot._encoding.flat import Flat
from jaxonehot._kernels import read_rows
from jaxonehot._losses.blocks import (
    SCORES_IN_A_BLOCK,
    Classes,
    block_scores,
    fold_blocks,
    most_rows_at_once,
    rows_in_a_block,
)
from jaxonehot._losses.spreading import Layout

Best = tuple[Array, Array]
"""Scores in descending order, and their ids."""

Exclusion = Callable[[Array, Array], Array]
"""From a block of scores and its first id, the block with what is excluded at its lowest."""

_ROWS_FOR_EACH_RESULT = 512
"""With fewer in a block, keeping its best in order would cost more than looking at all of them."""

_FEWEST_QUERIES = 64
"""Each group of queries reads the table again, which would be most of the work for fewer."""

_FEWEST_ENTRIES = 4096
"""How many excluded ids are worth a turn of a loop."""


class Search(NamedTuple):
    k: int
    layout: Layout
    block_size: int | None


def find_best(search: Search, examples: Any, classes: Classes, entries: Flat | None) -> Best:
    """The best classes for each of `examples`, which are a matrix of queries and their `bags`."""
    split = search.layout.split(examples[0].shape[0], len(classes.table))

    def on_device(first: Array, examples: Any, classes: Classes, entries: Flat | None) -> Best:
        count, height = examples[0].shape[0], len(classes.table)
        k = min(search.k, height)
        size = search.block_size
        if size is None:
            size = min(rows_in_a_block(count, None), most_rows_at_once(classes.table))
            size = max(size, _ROWS_FOR_EACH_RESULT * k)

        def of_group(examples: Any) -> Best:
            queries, bags = examples
            exclude = _exclusion(bags, entries)

            def step(best: Best | None, start: Array, size: int) -> Best:
                scores = exclude(block_scores(queries, classes, start, size), first + start)
                scores, columns = lax.top_k(scores, k)
                found = scores, first + start + columns
                if best is None:
                    return found
                # The earlier blocks come first, so that of equal scores the lower id wins.
                return _among(jax.tree.map(lambda *parts: jnp.hstack(parts), best, found), k)

            return fold_blocks(step, None, height, size, least=max(k, 1))

        most_queries = max(SCORES_IN_A_BLOCK // min(size, height), _FEWEST_QUERIES)
        return _in_groups(of_group, examples, most_queries)

    best = split.run(on_device, jax.P(split.examples, split.classes), examples, classes, entries)
    return _among(best, search.k) if split.classes else best


def _in_groups(fun: Callable[[Any], Best], examples: Any, most: int) -> Best:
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


def _among(candidates: Best, k: int) -> Best:
    scores, ids = candidates
    scores, places = lax.top_k(scores, k)
    return scores, jnp.take_along_axis(ids, places, 1, mode="promise_in_bounds")


def _exclusion(bags: Array | None, entries: Flat | None) -> Exclusion:
    if bags is None:
        return lambda scores, first: scores
    if entries is not None:
        return _ragged_exclusion(bags, entries)

    def exclude(scores: Array, first: Array) -> Array:
        queries = jnp.arange(bags.shape[0])[:, None]
        return _with_entries(scores, queries, bags - first, extremes(scores.dtype)[0])

    return exclude


def _ragged_exclusion(bags: Array, entries: Flat) -> Exclusion:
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
