"""One class for each example."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxonehot._encoding.base import Encoding
from jaxonehot._indices import PAD, canonical_ids, is_bad, poison, static_count


@jax.tree_util.register_pytree_node_class
class OneHot(Encoding):
    """`jax.nn.one_hot(indices, num_classes)`, stored as its ids.

    `PAD`, and the id given as `padding`, stand for a row of zeros.

    >>> (joh.OneHot([2, joh.PAD], 3) @ jnp.array([1.0, 2.0, 4.0])).tolist()
    [4.0, 0.0]
    """

    def __init__(
        self, indices: Any, num_classes: int, *, padding: int = PAD, check: bool = True
    ) -> None:
        self.num_classes = static_count(num_classes, "num_classes")
        self.indices = canonical_ids(
            indices, self.num_classes, padding=padding, what="OneHot", check=check
        )

    def _bags(self) -> tuple[Array, None]:
        return self.indices[..., None], None

    def todense(self, dtype: DTypeLike | None = None) -> Array:
        classes = jnp.arange(self.num_classes, dtype=self.indices.dtype)
        dense = (self.indices[..., None] == classes).astype(dtype or jnp.float32)
        return poison(dense, is_bad(self.indices, self.num_classes))

    def tree_flatten(self) -> tuple[tuple[Array], int]:
        return (self.indices,), self.num_classes

    @classmethod
    def tree_unflatten(cls, num_classes: int, leaves: Any) -> Self:
        self = object.__new__(cls)
        (self.indices,), self.num_classes = leaves, num_classes
        return self
