"""One class for each example."""

from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxonehot._core.ids import PAD, canonical_ids, static_count
from jaxonehot._encoding.bags import Bags, Padded, product_dtype
from jaxonehot._encoding.base import Encoding, show
from jaxonehot._kernels.packed import Table


@jax.tree_util.register_pytree_with_keys_class
class OneHot(Encoding):
    """`jax.nn.one_hot(indices, num_classes)`, stored as its ids.

    `x @ table` is a gather, and `x.T @ y` a scatter-add. Indexing and reshaping the batch axes
    give another `OneHot`. It can be mapped, scanned and sharded like its `indices`. It has no
    elementwise `==`, except with a JAX array, so compare `.indices`. `PAD` has the rules for ids.

    Args:
        indices: Integer ids of any shape. One that is out of range raises, or gives NaN if traced.
        num_classes: The length of the last axis.
        padding: An id that, like `PAD`, stands for a row of zeros.
        check: Whether `checkify` can report a traced id that is out of range.

    >>> (joh.OneHot([2, joh.PAD], 3) @ jnp.array([1.0, 2.0, 4.0])).tolist()
    [4.0, 0.0]
    """

    indices: Array
    """The ids, with `PAD` for padding. They are a NumPy array unless they came as a JAX array."""

    def __init__(
        self, indices: Any, num_classes: int, *, padding: int = PAD, check: bool = True
    ) -> None:
        self.num_classes = static_count(num_classes, "num_classes")
        self.indices = canonical_ids(
            indices, self.num_classes, padding=padding, what="OneHot", check=check
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape, class axis last."""
        return (*self.indices.shape, self.num_classes)

    @property
    def dtype(self) -> np.dtype:
        """float32, the dtype of the dense array. A product keeps the dtype of its table."""
        return np.dtype(np.float32)

    def _bags(self) -> Padded:
        return Padded(self.indices[..., None], None)

    def _lookup_dtype(self, table: Table) -> np.dtype:
        return product_dtype(table, None, adds=False)

    @classmethod
    def _from_bags(cls, bags: Bags, num_classes: int) -> Self:
        return cls.tree_unflatten(num_classes, (bags.ids[..., 0],))

    def __repr__(self) -> str:
        return f"OneHot({show(self.indices)}, num_classes={self.num_classes})"

    def tree_flatten(self) -> tuple[tuple[Array], int]:
        return (self.indices,), self.num_classes

    def tree_flatten_with_keys(self) -> tuple[list[Any], int]:
        return [(jax.tree_util.GetAttrKey("indices"), self.indices)], self.num_classes

    @classmethod
    def tree_unflatten(cls, num_classes: int, leaves: Any) -> Self:
        self = object.__new__(cls)
        (self.indices,), self.num_classes = leaves, num_classes
        return self
