"""Layers for Equinox. Each takes one sample, as Equinox layers do, or a whole batch."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxonehot import _layers
from jaxonehot._core.ids import PAD
from jaxonehot._encoding import MultiHot, OneHot
from jaxonehot._encoding.pooling import PoolMode, check_mode

__all__ = ["EmbeddingBag", "SparseLinear"]


class SparseLinear(eqx.Module):
    """`eqx.nn.Linear` for a `MultiHot` or a `OneHot`, at the cost of its nonzeros.

    `weight` has shape `(in_features, out_features)`, the transpose of that layer's, so that each
    class is a row. It starts uniform within `1 / sqrt(in_features)` of zero, and `bias` at zero.

    Args:
        in_features: The number of classes of the input.
        out_features: The size of the output.
        use_bias: Whether to add a bias.
        dtype: The dtype of the parameters; by default JAX's default float.
        key: A key for the initial weight.

    >>> layer = SparseLinear(1000, 4, key=jax.random.key(0))
    >>> jax.vmap(layer)(joh.MultiHot.from_rows([[3, 999], []], 1000)).shape
    (2, 4)
    """

    weight: Array
    bias: Array | None
    in_features: int = eqx.field(static=True)
    out_features: int = eqx.field(static=True)
    use_bias: bool = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        *,
        key: Array,
    ) -> None:
        self.in_features, self.out_features, self.use_bias = in_features, out_features, use_bias
        self.weight = _layers.fan_in_uniform(key, (in_features, out_features), dtype)
        self.bias = jnp.zeros(out_features, dtype) if use_bias else None

    def __call__(self, x: MultiHot | OneHot, *, key: Array | None = None) -> Array:
        """From shape `(..., in_features)` to `(..., out_features)`. `key` is ignored."""
        return _layers.sparse_linear(x, self.weight, self.bias, None)


class EmbeddingBag(eqx.Module):
    """`pool` over a table, which is stored as in `eqx.nn.Embedding`: `weight`.

    Args:
        num_embeddings: The number of rows. Not needed with `weight`.
        embedding_size: The size of a row. Not needed with `weight`.
        weight: A table to start from, in place of one from the standard normal distribution.
        dtype: The dtype of the table; by default that of `weight`, or JAX's default float.
        mode: "sum", "mean", "sqrtn" or "max". PyTorch's default is "mean".
        padding: An id that, like `PAD`, stands for nothing, in ids and in encodings alike.
        freeze: Whether to give the table no gradient. `lazy` then leaves it unchanged, but plain
            Optax still applies weight decay. PyTorch's `from_pretrained` freezes by default.
        key: A key for the initial table. Not needed with `weight`.

    >>> layer = EmbeddingBag(weight=jnp.array([[1.0], [2.0], [4.0]]), mode="mean")
    >>> layer(jnp.array([0, 2, joh.PAD])).tolist()
    [2.5]
    """

    weight: Array
    num_embeddings: int = eqx.field(static=True)
    embedding_size: int = eqx.field(static=True)
    mode: PoolMode = eqx.field(static=True)
    padding: int = eqx.field(static=True)
    freeze: bool = eqx.field(static=True)

    def __init__(
        self,
        num_embeddings: int | None = None,
        embedding_size: int | None = None,
        weight: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        mode: PoolMode = "sum",
        padding: int = PAD,
        freeze: bool = False,
        key: Array | None = None,
    ) -> None:
        check_mode(mode)
        self.mode, self.padding, self.freeze = mode, padding, freeze
        if weight is not None:
            weight = jnp.asarray(weight)
            height = weight.shape[0] if num_embeddings is None else num_embeddings
            width = weight.shape[-1] if embedding_size is None else embedding_size
            self.weight = _layers.pretrained_table(weight, (height, width), dtype)
        elif num_embeddings is None or embedding_size is None or key is None:
            raise TypeError(
                "EmbeddingBag needs num_embeddings, embedding_size and key=, or weight=."
            )
        else:
            self.weight = _layers.unit_normal(key, (num_embeddings, embedding_size), dtype)
        self.num_embeddings, self.embedding_size = self.weight.shape

    def __call__(self, x: Any, *, key: Array | None = None) -> Array:
        """From an encoding, or ids of shape `(..., K)`, to shape `(..., embedding_size)`."""
        return _layers.embedding_bag(x, self.weight, self.mode, self.padding, self.freeze, None)
