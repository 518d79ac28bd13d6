"""Layers for Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jaxonehot import _layers
from jaxonehot._core.ids import PAD
from jaxonehot._encoding import MultiHot, OneHot
from jaxonehot._encoding.pooling import PoolMode, check_mode

__all__ = ["EmbeddingBag", "SparseLinear"]


class SparseLinear(nnx.Module):
    """`nnx.Linear` for a `MultiHot` or a `OneHot`, at the cost of its nonzeros.

    It takes one sample or a batch, and has the parameters of `nnx.Linear`: `kernel` and `bias`.

    Args:
        in_features: The number of classes of the input.
        out_features: The size of the output.
        use_bias: Whether to add a bias.
        dtype: The dtype of the output; by default that of the parameters and the input's values.
            The table is never cast: rows are added in float32 or wider, and then rounded.
        param_dtype: The dtype of the parameters.
        kernel_init: By default uniform within `1 / sqrt(in_features)` of zero.
        bias_init: By default zeros.
        rngs: Keys for the initializers.

    >>> layer = SparseLinear(1000, 4, rngs=nnx.Rngs(0))
    >>> layer(joh.MultiHot.from_rows([[3, 999], []], 1000)).shape
    (2, 4)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _layers.fan_in_uniform,
        bias_init: Initializer = jax.nn.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.use_bias, self.dtype, self.param_dtype = use_bias, dtype, param_dtype
        shape = (in_features, out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        bias = nnx.Param(bias_init(rngs.params(), shape[1:], param_dtype)) if use_bias else None
        self.bias = nnx.data(bias)

    def __call__(self, inputs: MultiHot | OneHot) -> Array:
        """From shape `(..., in_features)` to `(..., out_features)`."""
        bias = None if self.bias is None else self.bias[...]
        return _layers.sparse_linear(inputs, self.kernel[...], bias, self.dtype)


class EmbeddingBag(nnx.Module):
    """`pool` over a table, which is stored as in `nnx.Embed`: `embedding`.

    Args:
        num_embeddings: The number of rows.
        features: The size of a row.
        mode: "sum", "mean", "sqrtn" or "max". PyTorch's default is "mean".
        padding: An id that, like `PAD`, stands for nothing, in ids and in encodings alike.
        dtype: The dtype of the output; by default that of the table and the input's values.
            The table is never cast: rows are added in float32 or wider, and then rounded.
        param_dtype: The dtype of the table.
        embedding_init: By default the standard normal distribution.
        pretrained: A table to start from, in place of `embedding_init`.
        freeze: Whether to give the table no gradient. `lazy` then leaves it unchanged, but plain
            Optax still applies weight decay. PyTorch's `from_pretrained` freezes by default.
        rngs: Keys for the initializer. Not needed with `pretrained`.

    >>> layer = EmbeddingBag(3, 1, mode="mean", pretrained=[[1.0], [2.0], [4.0]])
    >>> layer(jnp.array([[0, 2], [1, joh.PAD]])).tolist()
    [[2.5], [2.0]]
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        mode: PoolMode = "sum",
        padding: int = PAD,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _layers.unit_normal,
        pretrained: ArrayLike | None = None,
        freeze: bool = False,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_mode(mode)
        self.num_embeddings, self.features = num_embeddings, features
        self.mode, self.padding, self.freeze = mode, padding, freeze
        self.dtype, self.param_dtype = dtype, param_dtype
        shape = (num_embeddings, features)
        if pretrained is not None:
            table = _layers.pretrained_table(pretrained, shape, param_dtype)
        elif rngs is not None:
            table = embedding_init(rngs.params(), shape, param_dtype)
        else:
            raise TypeError("EmbeddingBag needs rngs= to draw its table, or a pretrained= one.")
        self.embedding = nnx.Param(table)

    def __call__(self, inputs: Any) -> Array:
        """From an encoding, or integer ids of shape `(..., K)`, to shape `(..., features)`."""
        table = self.embedding[...]
        return _layers.embedding_bag(
            inputs, table, self.mode, self.padding, self.freeze, self.dtype
        )
