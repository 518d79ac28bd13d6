"""The classes with the greatest scores, without storing the scores."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import PAD, is_bad, poison, static_count
from jaxonehot._core.sharding import partitioned, spec_of, vary_like
from jaxonehot._encoding.bags import Bags, extremes, product_dtype
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._kernels.packed import PackedTable, stored_array
from jaxonehot._losses.arguments import as_factors_to_read, for_each_class
from jaxonehot._losses.blocks import Classes, as_block_size
from jaxonehot._losses.search import Best, Search, find_best
from jaxonehot._losses.spreading import Layout, as_one_pass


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
    classes = Classes(table, for_each_class(bias, len(table), "bias"))
    excluded = _as_excluded(exclude, (*queries.shape[:-1], len(table)))
    return _top_k(queries, classes, excluded, k, as_block_size(block_size))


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
    queries: Array, classes: Classes, excluded: Bags | None, k: int, block_size: int | None
) -> Best:
    dtype = product_dtype(queries, classes.table)
    layout = Layout.of(stored_array(classes.table), (queries, classes.bias, excluded))
    search = Search(k, layout, block_size)
    batch = queries.shape[:-1]
    count = math.prod(batch)

    def run(queries: Array, classes: Classes, excluded: Bags | None) -> Best:
        queries = queries.reshape(count, queries.shape[-1]).astype(dtype)
        operands = queries, classes, *_by_query_and_shared(excluded, count)
        best = _best(search, *vary_like(operands, operands))
        scores, ids = (part.reshape(*batch, k) for part in best)
        if excluded is not None:
            is_spoiled = excluded.count(is_bad(excluded.ids, len(classes.table))) > 0
            scores = poison(scores, is_spoiled)
            ids = poison(ids, is_spoiled)
        return scores.astype(product_dtype(queries, classes.bias)), ids

    specs = lambda: jax.P(*spec_of(queries)[:-1])
    return partitioned(run, queries, classes, excluded, out_specs=specs)


def _by_query_and_shared(excluded: Bags | None, count: int) -> tuple[Array | None, Flat | None]:
    """Each query's ids; or for ragged bags, its row number among entries that all queries share."""
    if excluded is None:
        return None, None
    if not isinstance(excluded, Flat):
        return excluded.ids.reshape(count, excluded.ids.shape[-1]), None
    entries = Flat(excluded.ids, None, excluded.rows, None, excluded.num_rows, excluded.size)
    return jnp.ravel(excluded.selection()), entries


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _best(search: Search, queries: Array, classes: Classes, bags: Any, entries: Any) -> Best:
    # `vmap` has a rule of its own for a `Flat`, and this pass needs its plain arrays.
    arrays, structure = jax.tree.flatten(entries)

    def find(examples: Any, classes: Classes, arrays: list[Array]) -> Best:
        return find_best(search, examples, classes, jax.tree.unflatten(structure, arrays))

    best = as_one_pass(find, (queries, bags), classes, arrays)
    return best if bags is None and classes.bias is None else _with_padding_last(best)


def _with_padding_last(best: Best) -> Best:
    """`PAD` for what was left out. It must be moved, since a NaN may rank below it."""
    scores, ids = best
    is_out = scores == extremes(scores.dtype)[0]
    _, scores, ids = lax.sort((is_out, scores, jnp.where(is_out, PAD, ids)), is_stable=True)
    return scores, ids


@_best.defjvp
def _best_jvp(search: Search, primals: Any, tangents: Any) -> tuple[Best, Any]:
    scores, ids = _best(search, *primals)

    def scores_at_ids(queries: Array, classes: Classes) -> Array:
        chosen = OneHot(ids, len(classes.table), check=False)
        wide = wide_dtype(queries.dtype)
        products = jnp.einsum("qw,qkw->qk", queries.astype(wide), chosen @ classes.table)
        return products if classes.bias is None else products + chosen @ classes.bias

    _, d_scores = jax.jvp(scores_at_ids, primals[:2], tangents[:2])
    d_scores = jnp.where(jnp.isneginf(scores), 0, d_scores)
    return (scores, ids), (d_scores, np.zeros(ids.shape, jax.dtypes.float0))
