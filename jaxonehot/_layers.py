"""What the layers compute, whichever framework holds their parameters."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxonehot._core.arrays import namespace_of
from jaxonehot._core.ids import PAD
from jaxonehot._encoding import MultiHot, OneHot, pool
from jaxonehot._encoding.base import Encoding, as_lookup
from jaxonehot._encoding.pooling import PoolMode

unit_normal = jax.nn.initializers.normal(1.0)
"""The default for embeddings, as in PyTorch."""

fan_in_uniform = jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
"""The default for kernels: uniform within `1 / sqrt(in_features)` of zero, as in Torch."""


def check_encoding(x: Any) -> None:
    """Raise unless `x` is an input for `SparseLinear`."""
    if not isinstance(x, Encoding):
        raise TypeError(
            f"SparseLinear needs a MultiHot or a OneHot, got {type(x).__name__}. Wrap the ids with "
            "MultiHot.from_rows(rows, in_features, values), or use a dense layer for dense input."
        )


def sparse_linear(x: Any, kernel: Array, bias: Array | None, dtype: DTypeLike | None) -> Array:
    """`x @ kernel + bias`, rounded once. The kernel is never cast, which would read all of it."""
    check_encoding(x)
    bags, table = as_lookup(x, kernel, "SparseLinear")
    y = bags.product(table)
    natural = x._lookup_dtype(table)
    if bias is not None:
        y, natural = y + lax.broadcast_to_rank(bias, y.ndim), jnp.result_type(natural, bias)
    return y.astype(natural if dtype is None else dtype)


def embedding_bag(
    x: Any, table: Array, mode: PoolMode, padding: int, freeze: bool, dtype: DTypeLike | None
) -> Array:
    """`pool(x, table, mode)`, where `x` may also be ids of shape `(..., K)`."""
    if not isinstance(x, Encoding):
        x = MultiHot(x, len(table), padding=padding)
    elif padding != PAD:
        x = _without(x, padding)
    y = pool(x, lax.stop_gradient(table) if freeze else table, mode)
    if freeze:
        # Looking up nothing makes the gradient a RowSparse with no rows, not a table of zeros.
        y = y + lax.broadcast_to_rank(OneHot(PAD, len(table)) @ table, y.ndim)
    return y if dtype is None else y.astype(dtype)


def _without(x: Encoding, padding: int) -> Encoding:
    bags = x._bags()
    ids = namespace_of(bags.ids).where(bags.ids == padding, PAD, bags.ids)
    return x._from_bags(dataclasses.replace(bags, ids=ids), x.num_classes)  # type: ignore[type-var]


def pretrained_table(table: Any, shape: Sequence[int], dtype: DTypeLike | None) -> Array:
    """A copy of `table`, which must have `shape`. A step may then donate it."""
    table = jnp.array(table, dtype)
    if table.shape != tuple(shape):
        raise ValueError(
            f"EmbeddingBag needs a table of shape {tuple(shape)}, got one of shape {table.shape}. "
            "Give the layer the sizes of the table."
        )
    return table
