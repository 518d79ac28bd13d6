"""A bag of weighted classes for each example."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxonehot._encoding.base import Encoding
from jaxonehot._indices import PAD, canonical_ids, is_bad, past_the_end, poison, static_count


@jax.tree_util.register_pytree_node_class
class MultiHot(Encoding):
    """Bags of `K` ids each, with optional weights. Repeated ids add.

    >>> (joh.MultiHot([[0, 2], [1, joh.PAD]], 3) @ jnp.array([1.0, 2.0, 4.0])).tolist()
    [5.0, 2.0]
    """

    def __init__(
        self,
        indices: Any,
        num_classes: int,
        values: ArrayLike | None = None,
        *,
        padding: int = PAD,
        check: bool = True,
    ) -> None:
        self.num_classes = static_count(num_classes, "num_classes")
        self.indices = canonical_ids(
            indices, self.num_classes, padding=padding, what="MultiHot", check=check
        )
        self.values = None if values is None else jnp.asarray(values)

    def _bags(self) -> tuple[Array, Array | None]:
        return self.indices, self.values

    def todense(self, dtype: DTypeLike | None = None) -> Array:
        ids = past_the_end(self.indices, self.num_classes)
        values = jnp.ones(ids.shape, jnp.float32) if self.values is None else self.values
        batch = jnp.indices(ids.shape, sparse=True)[:-1]
        dense = jnp.zeros(self.shape, values.dtype).at[(*batch, ids)].add(values, mode="drop")
        bad = is_bad(self.indices, self.num_classes).any(-1)
        return poison(dense.astype(dtype or dense.dtype), bad)

    def tree_flatten(self) -> tuple[tuple[Array, Array | None], int]:
        return (self.indices, self.values), self.num_classes

    @classmethod
    def tree_unflatten(cls, num_classes: int, leaves: Any) -> Self:
        self = object.__new__(cls)
        (self.indices, self.values), self.num_classes = leaves, num_classes
        return self
