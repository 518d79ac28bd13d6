"""Layers for Flax Linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

from jaxonehot import _layers
from jaxonehot._core.ids import PAD
from jaxonehot._encoding import MultiHot, OneHot
from jaxonehot._encoding.pooling import PoolMode
from jaxonehot._encoding.quantized import QuantizedTable

__all__ = ["EmbeddingBag", "SparseLinear"]


def _table(layer: nn.Module, name: str, init: Any, shape: tuple[int, int], dtype: DTypeLike) -> Any:
    """`layer.param`, or a stored quantized table, whose bytes Flax would take for a bad shape."""
    stored: Any = nn.meta.unbox(layer.get_variable("params", name))
    if isinstance(stored, QuantizedTable):
        if stored.shape != shape:
            raise ValueError(f"{name} must have shape {shape} for this layer, got {stored!r}.")
        return stored
    return layer.param(name, init, shape, dtype)


class SparseLinear(nn.Module):
    """`nn.Dense` for a `MultiHot` or a `OneHot`, at the cost of its nonzeros.

    It takes one sample or a batch, and has the parameters of `nn.Dense`: `kernel` and `bias`.

    Attributes:
        features: The size of the output.
        use_bias: Whether to add a bias.
        dtype: The dtype of the output; by default that of the parameters and the input's values.
            The table is never cast: rows are added in float32 or wider, and then rounded.
        param_dtype: The dtype of the parameters.
        kernel_init: By default uniform within `1 / sqrt(num_classes)` of zero.
        bias_init: By default zeros.

    >>> x = joh.MultiHot.from_rows([[3, 999], []], 1000)
    >>> SparseLinear(4).init(jax.random.key(0), x)["params"]["kernel"].shape
    (1000, 4)
    """

    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = _layers.fan_in_uniform
    bias_init: Initializer = jax.nn.initializers.zeros

    @nn.compact
    def __call__(self, inputs: MultiHot | OneHot) -> Array:
        """From shape `(..., num_classes)` to `(..., features)`."""
        _layers.check_encoding(inputs)
        shape = (inputs.num_classes, self.features)
        kernel = _table(self, "kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        return _layers.sparse_linear(inputs, kernel, bias, self.dtype)


class EmbeddingBag(nn.Module):
    """`pool` over a table, which is stored as in `nn.Embed`: `embedding`.

    Attributes:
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

    >>> layer = EmbeddingBag(3, 1, mode="mean", pretrained=np.array([[1.0], [2.0], [4.0]]))
    >>> layer.init_with_output(jax.random.key(0), jnp.array([[0, 2], [1, joh.PAD]]))[0].tolist()
    [[2.5], [2.0]]
    """

    num_embeddings: int
    features: int
    mode: PoolMode = "sum"
    padding: int = PAD
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = _layers.unit_normal
    pretrained: ArrayLike | None = None
    freeze: bool = False

    @nn.compact
    def __call__(self, inputs: Any) -> Array:
        """From an encoding, or integer ids of shape `(..., K)`, to shape `(..., features)`."""
        init: Any = self.embedding_init
        if self.pretrained is not None and self.is_initializing():
            init = lambda _, shape, dtype: _layers.pretrained_table(self.pretrained, shape, dtype)
        shape = (self.num_embeddings, self.features)
        table = _table(self, "embedding", init, shape, self.param_dtype)
        return _layers.embedding_bag(
            inputs, table, self.mode, self.padding, self.freeze, self.dtype
        )
