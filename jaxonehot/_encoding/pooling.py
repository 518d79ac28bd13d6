"""Combining the rows of a table that each bag names."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxonehot._core.arrays import expand, wide_dtype
from jaxonehot._core.ids import PAD
from jaxonehot._core.sharding import joined_spec, partitioned
from jaxonehot._encoding.bags import Bags, extremes, narrowed, product_dtype, row_spec, sum_bags
from jaxonehot._encoding.base import Encoding, as_lookup
from jaxonehot._kernels import Entries
from jaxonehot._kernels.packed import PackedTable, Table

PoolMode = Literal["sum", "mean", "sqrtn", "max"]


def pool(x: Encoding, table: ArrayLike | PackedTable, mode: PoolMode = "sum") -> Array:
    """Combine the table rows that each bag names. With "sum", `x.todense() @ table`.

    An empty bag or a zero divisor gives zeros, with finite gradients. Each repeat of an id counts
    as one entry. The batch, the table's rows or both may be sharded.

    Args:
        x: A `MultiHot` or a `OneHot`.
        table: An array of shape `(x.num_classes, ...)`, or a `quantize`d one.
        mode: "sum" of the weighted rows; "mean", that sum over the summed weights; "sqrtn", that
            sum over the root of their summed squares; or the elementwise "max", which takes no
            weights and gives its gradient to the first of equal rows.

    >>> x = joh.MultiHot.from_rows([[0, 2], []], 3)
    >>> joh.pool(x, jnp.array([1.0, 2.0, 4.0]), "mean").tolist()
    [2.5, 0.0]
    """
    if not isinstance(x, Encoding):
        raise TypeError(
            f"pool needs a MultiHot or a OneHot, got {type(x).__name__}. "
            "Wrap ids as MultiHot(ids, len(table)), or MultiHot.from_rows(rows, len(table))."
        )
    check_mode(mode)
    bags, table = as_lookup(x, table, "pool")
    if mode == "max" and bags.weights is not None:
        raise ValueError('pool with mode="max" takes no weights. Pass x.with_values(None).')
    if mode == "sum":
        dtype = x._lookup_dtype(table)
    else:
        dtype = product_dtype(table, bags.weights, adds=False)
    if mode in ("mean", "sqrtn"):
        dtype = jnp.result_type(dtype, float)
    return _pool(bags, table, mode, dtype)


def check_mode(mode: str) -> None:
    """Raise unless `pool` knows `mode`."""
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}.")


@jax.jit(static_argnums=(2, 3))
def _pool(bags: Bags, table: Table, mode: str, dtype: np.dtype) -> Array:
    specs = lambda: joined_spec(bags.spec, row_spec(table))
    return narrowed(partitioned(_MODES[mode], bags, table, out_specs=specs), dtype)


def _sum(bags: Bags, table: Table) -> Array:
    return bags.product(table)


def _mean(bags: Bags, table: Table) -> Array:
    return _divided(bags, table, lambda weights: bags.reduce("sum", weights))


def _sqrtn(bags: Bags, table: Table) -> Array:
    def norm(weights: Array) -> Array:
        # Scaling by the largest weight keeps the squares from overflowing or vanishing.
        scale = lax.stop_gradient(bags.reduce("max", abs(weights)))
        empty = scale <= 0
        scale = jnp.where(empty, 1, scale)
        squares = bags.reduce("sum", abs(weights / bags.per_entry(scale)) ** 2)
        return jnp.where(empty, 0, scale * jnp.sqrt(jnp.where(empty, 1, squares)))

    return _divided(bags, table, norm)


def _divided(bags: Bags, table: Table, divisor: Callable[[Array], Array]) -> Array:
    sums = bags.product(table)
    dtype = wide_dtype(jnp.result_type(sums.dtype, float))
    by = expand(bags.arrange(divisor(bags.masked_weights().astype(dtype))), sums.ndim)
    return bags.poisoned(jnp.where(by == 0, 0, sums / jnp.where(by == 0, 1, by)), len(table))


def _max(bags: Bags, table: Table) -> Array:
    """Keep only the first entry that has each maximum, so that it gets the whole gradient."""
    rows = sum_bags(table, Entries(bags.ids[..., None]))
    live = expand(bags.ids != PAD, rows.ndim)
    fixed = lax.stop_gradient(rows)
    best = bags.reduce("max", jnp.where(live, fixed, extremes(rows.dtype)[0]))
    wins = live & ((fixed == bags.per_entry(best)) | jnp.isnan(fixed))
    width = bags.ids.shape[-1]
    place = lax.broadcasted_iota(jnp.int32, rows.shape, bags.ids.ndim - 1)
    first = bags.reduce("min", jnp.where(wins, place, width))
    chosen = bags.reduce("sum", jnp.where(place == bags.per_entry(first), rows, 0))
    return bags.poisoned(bags.arrange(chosen), len(table))


_MODES = {"sum": _sum, "mean": _mean, "sqrtn": _sqrtn, "max": _max}
