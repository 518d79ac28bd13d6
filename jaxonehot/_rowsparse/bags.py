"""The pieces that a sparse gradient is a sum of."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxonehot import _rows


class Bags(NamedTuple):
    """`rows[m] * weights[m, k]`, to be added to row `ids[m, k]` of a table.

    The ids of a bag share one cotangent, which is stored once. An id equal to the table's height
    stands for nothing, and its row may hold anything, NaN included. Joining two `Bags` along
    axis 0 adds them.
    """

    ids: Array
    rows: Array
    weights: Array | None = None

    @classmethod
    def of(cls, ids: Array, rows: Array) -> "Bags":
        """One row for each id; the ids may have any shape."""
        return cls(ids.reshape(ids.size, 1), rows.reshape(ids.size, *rows.shape[ids.ndim :]))

    def astype(self, dtype: DTypeLike) -> "Bags":
        weights = None if self.weights is None else self.weights.astype(dtype)
        return Bags(self.ids, self.rows.astype(dtype), weights)

    def spread(self) -> Array:
        """One row for each id, of shape `(M, K, ...)`."""
        return _rows.spread(self.rows, self.ids.shape, self.weights)


def all_ids(parts: tuple[Bags, ...]) -> Array:
    """The ids of all `parts`, as one vector."""
    return jnp.concatenate([part.ids.ravel() for part in parts])


def all_rows(parts: tuple[Bags, ...]) -> Array:
    """The row of each of `all_ids`."""
    return jnp.concatenate([p.spread().reshape(p.ids.size, *p.rows.shape[1:]) for p in parts])
