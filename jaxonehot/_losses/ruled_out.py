"""Classes whose bias or logit is `-inf`. They count for nothing, whatever their rows hold."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.derivatives import with_value
from jaxonehot._core.sharding import vary_like
from jaxonehot._kernels import quick_if_finite


def is_ruled_out(bias: Array) -> Array:
    return jnp.isneginf(bias)


def rows_in_play(table: Array, bias: Array | None) -> Array:
    """`table`, with zeros for the classes that are ruled out."""
    return table if bias is None else jnp.where(is_ruled_out(bias)[:, None], 0, table)


def mean_in_play(logits: Array) -> Array:
    """The mean of each example's logits that are not ruled out."""

    def in_play(logits: Array) -> Array:
        return jnp.where(is_ruled_out(logits), 0, logits)

    def if_all_are_finite(logits: Array) -> list[Array]:
        total = logits.sum(-1)
        return [total, jnp.full_like(total, logits.shape[-1])]

    def otherwise(logits: Array) -> list[Array]:
        ones = (~is_ruled_out(logits)).astype(logits.dtype)
        return _both_sums(in_play(logits), ones, logits.ndim - 1)

    total, count = quick_if_finite(if_all_are_finite, otherwise, lax.stop_gradient(logits))
    return with_value(in_play(logits).sum(-1), total) / jnp.maximum(count, 1)


def sum_of_rows_in_play(mass: Array, table: Array, bias: Array) -> Array:
    """`mass @ rows_in_play(table, bias)` for a vector `mass`, without a copy of the table."""

    def if_all_are_finite(mass: Array, table: Array, bias: Array) -> list[Array]:
        return [(mass[:, None] * table).sum(0)]

    def otherwise(mass: Array, table: Array, bias: Array) -> list[Array]:
        terms = mass[:, None] * rows_in_play(table, bias)
        above, below = _both_sums(jnp.maximum(terms, 0), jnp.minimum(terms, 0), 0)
        return [above + below]

    operands = jnp.where(is_ruled_out(bias), 0, mass), table, bias
    mass, table, bias = operands = vary_like(operands, operands)
    (total,) = quick_if_finite(if_all_are_finite, otherwise, *lax.stop_gradient(operands))
    # Without the barrier, XLA stores the mass spread over a table, to share it with the gradient.
    return with_value(*if_all_are_finite(lax.optimization_barrier(mass), table, bias), total)


def _both_sums(first: Array, second: Array, axis: int) -> list[Array]:
    """Two sums in one pass. On a CPU, XLA would store the masked terms of a sum that is alone."""

    def add(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [left[0] + right[0], left[1] + right[1]]

    zero = vary_like(jnp.zeros((), first.dtype), first)
    return lax.reduce([first, second], [zero, zero], add, [axis])
