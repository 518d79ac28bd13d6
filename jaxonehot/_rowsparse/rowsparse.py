"""An array of which only some rows are stored."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxonehot import _rows
from jaxonehot._core.arrays import expand
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import PAD, canonical_ids, id_dtype, past_the_end, static_count
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._fence import fence
from jaxonehot._rowsparse import opaque
from jaxonehot._rowsparse.bags import Bags, all_ids, all_rows
from jaxonehot._rowsparse.merge import by_sorting, merge


class _Advising(type):
    # Optax's own tree maps fail on a mismatch of structure, and JAX then prints this.
    def __repr__(cls) -> str:
        return "<class 'jaxonehot.RowSparse' (optimizers take it through jaxonehot.lazy)>"


@jax.tree_util.register_pytree_node_class
class RowSparse(metaclass=_Advising):
    """`jnp.zeros(shape).at[indices].add(rows)`, stored as its rows: a table's gradient.

    Repeated ids add, and `PAD` is no row. A stored row counts as touched even when it is zero.
    It can be added to another `RowSparse` or to an array, and scaled by a scalar. Mapping
    arithmetic over its pytree leaves raises, since that would corrupt the ids. From `jax.vmap` or
    `jax.lax.scan` it comes with leading batch axes on `shape`, `indices` and `rows`.

    Args:
        indices: Row numbers, of any shape.
        rows: One row for each, of shape `indices.shape + shape[1:]`.
        shape: The dense shape.

    >>> g = joh.RowSparse([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), (4,))
    >>> (2 * g).todense().tolist()
    [4.0, 0.0, 10.0, 0.0]
    """

    _hidden: tuple[Bags, ...]
    _marker: Array
    """An empty vector. It holds the dtype, and shows which axes a `vmap` has added."""
    _shape: tuple[int, ...]
    _distinct: bool
    """Whether the ids are known to differ, so that there is nothing to merge."""

    __array_ufunc__ = None

    def __init__(self, indices: Any, rows: ArrayLike, shape: Sequence[int]) -> None:
        shape, rows = tuple(static_count(size, "shape") for size in shape), jnp.asarray(rows)
        if not shape:
            raise ValueError("RowSparse needs a shape with a row axis, got ().")
        ids = past_the_end(canonical_ids(indices, shape[0], what="RowSparse"), shape[0])
        if rows.shape != ids.shape + shape[1:]:
            raise ValueError(
                f"RowSparse needs one row of shape {shape[1:]} for each index, so rows of shape "
                f"{ids.shape + shape[1:]}, got {rows.shape}."
            )
        vars(self).update(vars(self._of((Bags.of(ids, rows),), shape, rows.dtype)))

    @classmethod
    def _of(
        cls, parts: Sequence[Bags], shape: tuple[int, ...], dtype: DTypeLike, distinct: bool = False
    ) -> Self:
        """The sum of `parts`, whose rows may be wider than `dtype`."""
        if not parts:
            parts = [Bags.of(jnp.zeros(0, id_dtype(shape[0])), jnp.zeros((0, *shape[1:]), dtype))]
        hidden = tuple(part._replace(ids=opaque.hide(part.ids, shape[0])) for part in parts)
        return cls.tree_unflatten((shape, distinct), (hidden, jnp.zeros(0, dtype)))

    @property
    def _parts(self) -> tuple[Bags, ...]:
        """The pieces, in the dtype in which they are to be added."""
        height, dtype = self._shape[0], wide_dtype(self.dtype)
        return tuple(
            p._replace(ids=opaque.reveal(p.ids, height)).astype(dtype) for p in self._hidden
        )

    @property
    def _batch(self) -> tuple[int, ...]:
        if self._marker.shape[-1]:
            raise ValueError("A RowSparse can only be batched on leading axes: use out_axes=0.")
        return self._marker.shape[:-1]

    def _each(self, fun: Callable[..., Any], *others: Any, spec: Any = ()) -> Any:
        """`fun(self, *others)` for each gradient of a batch, on any mesh."""
        for _ in self._batch:
            fun = jax.vmap(fun)
        return partitioned(fun, self, *others, out_specs=lambda: jax.P(*spec))

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape."""
        return self._batch + self._shape

    @property
    def ndim(self) -> int:
        """The number of dense axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `rows` and of the dense array."""
        return self._marker.dtype

    @property
    def indices(self) -> Array:
        """The row numbers, as a vector. They may repeat, and `PAD` marks a spare place."""
        ids = self._each(lambda g: all_ids(g._parts))
        return jnp.where(ids < self._shape[0], ids, PAD)

    @property
    def rows(self) -> Array:
        """One row for each of `indices`; zeros at `PAD`."""
        rows = self._each(lambda g: all_rows(g._parts)).astype(self.dtype)
        return jnp.where(expand(self.indices != PAD, rows.ndim), rows, 0)

    def todense(self) -> Array:
        """The dense array. It costs the whole table."""
        return self._each(_dense)

    def coalesce(self) -> "RowSparse":
        """The same array with each id once, in ascending order.

        Shapes cannot depend on values, so `PAD` fills the places that merging frees.

        >>> joh.RowSparse([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), (4,)).coalesce().indices.tolist()
        [0, 2, -1]
        """
        return self._each(_coalesce)

    def astype(self, dtype: DTypeLike) -> "RowSparse":
        """The same rows in another dtype."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"A RowSparse casts to float and complex dtypes only, got {dtype}.")
        return self._replace(self._hidden, dtype)

    def _replace(self, hidden: Any, dtype: DTypeLike, distinct: bool = True) -> "RowSparse":
        static = self._shape, distinct and self._distinct
        return self.tree_unflatten(static, (tuple(hidden), jnp.zeros_like(self._marker, dtype)))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # Where the built-in `sum` starts.
            return self
        if not isinstance(other, RowSparse | jax.Array | np.ndarray) or other.shape != self.shape:
            raise ValueError(
                f"A RowSparse of shape {self.shape} adds only to an array of that shape, got "
                f"{getattr(other, 'shape', other)}. To broadcast, call .todense() first."
            )
        dtype = jnp.result_type(self.dtype, other.dtype)
        if isinstance(other, RowSparse):
            return self._replace(self._hidden + other._hidden, dtype, distinct=False)
        table = jnp.asarray(other, dtype)
        return self._each(_add_to, table, spec=spec_of(table))

    __radd__ = __add__

    def _scaled(self, scale: Callable[[Array, Any], Array], factor: Any) -> "RowSparse":
        if isinstance(factor, RowSparse) or jnp.ndim(factor):
            raise ValueError(
                f"A RowSparse scales by a scalar only, got shape {jnp.shape(factor)}. "
                "Work on .coalesce().rows, or call .todense() first."
            )
        wide = (p._replace(rows=p.rows.astype(wide_dtype(p.rows.dtype))) for p in self._hidden)
        parts = [part._replace(rows=scale(part.rows, factor)) for part in wide]
        return self._replace(parts, scale(self._marker, factor).dtype)

    def __mul__(self, factor: ArrayLike) -> "RowSparse":
        return self._scaled(jnp.multiply, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "RowSparse":
        return self._scaled(jnp.divide, divisor)

    def __neg__(self) -> "RowSparse":
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A RowSparse never goes dense by itself. Call .todense() first.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._parts, self._marker, self._shape, self._distinct)

    def __repr__(self) -> str:
        try:
            stored = sum(part.ids.shape[-2] * part.ids.shape[-1] for part in self._hidden)
            return f"RowSparse({self.dtype}{list(self.shape)}, {stored} ids)"
        except (AttributeError, IndexError, TypeError, ValueError):
            return f"RowSparse(shape={self._shape}, leaves={jax.tree.leaves(self)})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._hidden, self._marker), (self._shape, self._distinct)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        (self._hidden, self._marker), (self._shape, self._distinct) = children, static
        return self


def _unpickle(parts: Any, marker: Array, shape: tuple[int, ...], distinct: bool) -> RowSparse:
    hidden = RowSparse._of(parts, shape, marker.dtype)._hidden
    return RowSparse.tree_unflatten((shape, distinct), (hidden, marker))


def _coalesce(g: RowSparse) -> RowSparse:
    size = min(sum(part.ids.size for part in g._hidden), g._shape[0])
    parts = [Bags.of(*by_sorting(g._parts, g._shape[0], size))] if size else []
    return RowSparse._of(parts, g._shape, g.dtype, distinct=True)


def _dense(g: RowSparse) -> Array:
    """Plain scatters into zeros, a form that XLA can fold into a table that it is added to."""
    table = jnp.zeros(g._shape, wide_dtype(g.dtype))
    for part in g._parts:
        table = _rows.add(table, part.ids, part.spread())
    return table.astype(g.dtype)


def _add_to(g: RowSparse, table: Array) -> Array:
    parts, wide = g._parts, wide_dtype(table.dtype)
    if table.dtype == wide:
        return _rows.add_many(table, all_ids(parts), all_rows(parts).astype(wide))
    # A 16-bit row must be rounded once, however often its id repeats.
    ids, rows = (all_ids(parts), all_rows(parts)) if g._distinct else merge(parts, len(table))
    sums = _rows.read(table, ids).astype(wide) + rows
    return _rows.write(table, ids, fence(sums.astype(table.dtype)))


def is_row_sparse(leaf: Any) -> bool:
    """The `is_leaf` that keeps a `RowSparse` whole."""
    return isinstance(leaf, RowSparse)


def todense(tree: Any) -> Any:
    """`tree` with each `RowSparse` as an array. `todense(grad(f)(x))` is `jax.grad(f)(x)`.

    >>> joh.todense({"w": joh.RowSparse([1], jnp.ones(1), (3,))})["w"].tolist()
    [0.0, 1.0, 0.0]
    """
    return jax.tree.map(
        lambda x: x.todense() if is_row_sparse(x) else x, tree, is_leaf=is_row_sparse
    )
