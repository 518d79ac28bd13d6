"""What `OneHot` and `MultiHot` share: a matrix whose last axis is stored as ids."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxonehot._encoding.kernels import add_to_classes, product_dtype, sum_bags
from jaxonehot._encoding.tag import tag


class Encoding(abc.ABC):
    """A sparse array of shape `(..., num_classes)`."""

    indices: Array
    num_classes: int

    # Without this NumPy would take `W @ x` for itself.
    __array_ufunc__ = None

    @abc.abstractmethod
    def _bags(self) -> tuple[Array, Array | None]:
        """Ids of shape `(..., K)`, and their weights if there are any."""

    @abc.abstractmethod
    def todense(self, dtype: DTypeLike | None = None) -> Array:
        """The same array with every zero stored."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape, class axis last."""
        return (*self._bags()[0].shape[:-1], self.num_classes)

    @property
    def ndim(self) -> int:
        """The number of axes, class axis included."""
        return len(self.shape)

    @property
    def T(self) -> "Transposed":
        """The transpose, for use in `x.T @ y` and `weight @ x.T`."""
        return Transposed(self)

    def __jax_array__(self) -> Array:
        return tag(self.todense(), self)

    def __matmul__(self, table: ArrayLike) -> Array:
        table = _with_classes(table, 0, self, "x @ table")
        ids, weights = self._bags()
        return sum_bags(table, ids, weights).astype(product_dtype(table, weights))


class Transposed:
    """`x.T`. It has no `__jax_array__`, which would take `weight @ x.T` away from it."""

    __array_ufunc__ = None

    def __init__(self, encoding: Encoding) -> None:
        self.T = encoding

    def __matmul__(self, y: ArrayLike) -> Array:
        y, batch = jnp.asarray(y), self.T.shape[:-1]
        if y.shape[: len(batch)] != batch:
            raise ValueError(
                f"x.T @ y sums over the batch axes of x, {batch}, so y must start with them. "
                f"It has shape {y.shape}."
            )
        ids, weights = self.T._bags()
        return add_to_classes(y, ids, weights, self.T.num_classes).astype(product_dtype(y, weights))

    def __rmatmul__(self, weight: ArrayLike) -> Array:
        weight = _with_classes(weight, -1, self.T, "weight @ x.T")
        product = self.T @ jnp.moveaxis(weight, -1, 0)
        batch = self.T.ndim - 1
        return product.transpose(*range(batch, product.ndim), *range(batch))


def _with_classes(table: Any, axis: int, x: Encoding, what: str) -> Array:
    table = jnp.asarray(table)
    if not table.ndim or table.shape[axis] != x.num_classes:
        raise ValueError(
            f"{what} needs one entry for each of the {x.num_classes} classes on the "
            f"{'first' if axis == 0 else 'last'} axis, got shape {table.shape}. "
            "Give x and the table the same number of classes."
        )
    return table
