"""An array of which only some rows are stored."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxonehot import _kernels
from jaxonehot._core.arrays import expand
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import PAD, canonical_ids, id_dtype, past_the_end, static_count
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._kernels import Contribution, all_ids, all_rows
from jaxonehot._rowsparse.opaque import Hidden, claimed_distinct, hide, is_distinct, reveal


class _Advising(type):
    # Optax's own tree maps fail on a mismatch of structure, and JAX then prints this.
    def __repr__(cls) -> str:
        return "<class 'jaxonehot.RowSparse' (optimizers take it through jaxonehot.lazy)>"


@jax.tree_util.register_pytree_node_class
class RowSparse(metaclass=_Advising):
    """`jnp.zeros(shape).at[indices].add(rows)`, stored as its rows: a table's gradient.

    Repeated ids add, and `PAD` is no row. A stored row counts as touched even when it is zero.
    It can be added to another `RowSparse` or to an array, and scaled by a scalar. Scaling all its
    float leaves scales it too, but mapping arithmetic over every leaf raises, since that would
    corrupt the ids. From `jax.vmap` or `jax.lax.scan` it comes with leading batch axes on `shape`,
    `indices` and `rows`.

    Args:
        indices: Row numbers, of any shape.
        rows: One row for each, of shape `indices.shape + shape[1:]`.
        shape: The dense shape.

    >>> g = joh.RowSparse([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), (4,))
    >>> (2 * g).todense().tolist()
    [4.0, 0.0, 10.0, 0.0]
    """

    _hidden: tuple[Hidden, ...]
    """The terms that it is the sum of."""
    _marker: Array
    """An empty vector. It holds the dtype, and shows which axes a `vmap` has added."""
    _shape: tuple[int, ...]

    __array_ufunc__ = None

    def __init__(self, indices: Any, rows: ArrayLike, shape: Sequence[int]) -> None:
        shape = tuple(static_count(size, "shape") for size in shape)
        rows = jnp.asarray(rows)
        if not shape:
            raise ValueError("RowSparse needs a shape with a row axis, got ().")
        ids = past_the_end(canonical_ids(indices, shape[0], what="RowSparse"), shape[0])
        if rows.shape != ids.shape + shape[1:]:
            raise ValueError(
                f"RowSparse needs one row of shape {shape[1:]} for each index, so rows of shape "
                f"{ids.shape + shape[1:]}, got {rows.shape}."
            )
        vars(self).update(vars(self._of([Contribution.of(ids, rows)], shape, rows.dtype)))

    @classmethod
    def _of(
        cls,
        parts: Sequence[Contribution],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        distinct: bool = False,
    ) -> Self:
        """The sum of `parts`, whose rows may be wider than `dtype`."""
        height, *row_shape = shape
        if not parts:
            no_ids = jnp.zeros(0, id_dtype(height))
            parts = [Contribution.of(no_ids, jnp.zeros((0, *row_shape), dtype))]
        hidden = tuple(hide(part, height) for part in parts)
        if distinct:
            hidden = tuple(map(claimed_distinct, hidden))
        return cls.tree_unflatten(shape, (hidden, jnp.zeros(0, dtype)))

    @property
    def _distinct(self) -> bool:
        """Whether the ids are known to differ, so that there is nothing to merge."""
        return len(self._hidden) == 1 and is_distinct(self._hidden[0])

    @property
    def _parts(self) -> tuple[Contribution, ...]:
        """The terms, in the dtype in which they are to be added."""
        dtype = wide_dtype(self.dtype)
        return tuple(reveal(part, self._shape[0]).astype(dtype) for part in self._hidden)

    @property
    def _batch(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `scan` added."""
        if self._marker.shape[-1]:
            raise ValueError("A RowSparse can only be batched on leading axes: use out_axes=0.")
        return self._marker.shape[:-1]

    def _each(self, fun: Callable[..., Any], *others: Array, spec: tuple[Any, ...] = ()) -> Any:
        """`fun(self, *others)` for each gradient of a batch, on any mesh."""
        if isinstance(self._marker, jax.ShapeDtypeStruct):
            # It came from `jax.eval_shape`, so only the shapes of the results can be known.
            return jax.eval_shape(lambda g, *xs: g._each(fun, *xs, spec=spec), self, *others)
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
        return self._each(_indices)

    @property
    def rows(self) -> Array:
        """One row for each of `indices`; zeros at `PAD`."""
        return self._each(_rows)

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
        return self._with(self._hidden, dtype)

    def _with(self, hidden: Sequence[Hidden], dtype: DTypeLike) -> "RowSparse":
        """Another `RowSparse` of this shape."""
        marker = jnp.zeros_like(self._marker, dtype)
        return self.tree_unflatten(self._shape, (tuple(hidden), marker))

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
            # Without the claims, a sum has one structure whether or not its terms were merged.
            terms = [part._replace(claim=None) for part in self._hidden + other._hidden]
            return self._with(terms, dtype)
        table = jnp.asarray(other, dtype)
        return self._each(_add_to, table, spec=spec_of(table))

    __radd__ = __add__

    def _scaled(self, scale: Callable[[Array, Any], Array], factor: Any) -> "RowSparse":
        if isinstance(factor, RowSparse) or jnp.ndim(factor):
            raise ValueError(
                f"A RowSparse scales by a scalar only, got shape {jnp.shape(factor)}. "
                "Work on .coalesce().rows, or call .todense() first."
            )
        scaled = []
        for part in self._hidden:
            rows = part.rows.astype(wide_dtype(part.rows.dtype))
            scaled.append(part._replace(rows=scale(rows, factor)))
        return self._with(scaled, scale(self._marker, factor).dtype)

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
        parts = [tuple(part) for part in self._parts]
        return _unpickle, (parts, self._marker, self._shape, self._distinct)

    def __repr__(self) -> str:
        try:
            batch_axes = len(self._batch)
            stored = sum(math.prod(part.ids.shape[batch_axes:]) for part in self._hidden)
            return f"RowSparse({self.dtype}{list(self.shape)}, {stored} ids)"
        except (AttributeError, IndexError, TypeError, ValueError):
            return f"RowSparse(shape={self._shape}, leaves={jax.tree.leaves(self)})"

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._hidden, self._marker), self._shape

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        self._hidden, self._marker = children
        self._shape = static
        return self


def _unpickle(
    parts: Sequence[tuple[Any, ...]], marker: Array, shape: tuple[int, ...], distinct: bool
) -> RowSparse:
    """Pickles name this function. Each of `parts` holds the fields of a `Contribution`."""
    batch_shape = marker.shape[:-1]
    hidden = tuple(hide(Contribution(*part), shape[0], batch_shape) for part in parts)
    if distinct:
        hidden = tuple(claimed_distinct(part, batch_shape) for part in hidden)
    return RowSparse.tree_unflatten(shape, (hidden, marker))


# The functions below take one gradient, without batch axes.


def _indices(g: RowSparse) -> Array:
    ids = all_ids(g._parts)
    return jnp.where(ids < g.shape[0], ids, PAD)


def _rows(g: RowSparse) -> Array:
    parts = g._parts
    rows = all_rows(parts).astype(g.dtype)
    is_row = all_ids(parts) < g.shape[0]
    return jnp.where(expand(is_row, rows.ndim), rows, 0)


def _coalesce(g: RowSparse) -> RowSparse:
    ids, rows = _kernels.merge_in_order(g._parts, g.shape[0])
    return RowSparse._of([Contribution.of(ids, rows)], g.shape, g.dtype, distinct=True)


def _dense(g: RowSparse) -> Array:
    """Plain scatters into zeros, a form that XLA can fold into a table that it is added to."""
    table = jnp.zeros(g.shape, wide_dtype(g.dtype))
    for part in g._parts:
        table = _kernels.add_rows_in_order(table, part.ids, part.row_per_id(), g._distinct)
    return table.astype(g.dtype)


def _add_to(g: RowSparse, table: Array) -> Array:
    wide = wide_dtype(table.dtype)
    parts = tuple(part.astype(wide) for part in g._parts)
    if table.dtype == wide:
        return _kernels.add_to_table(table, parts, g._distinct)

    # A 16-bit row must be rounded once, however often its id repeats.
    if g._distinct:
        ids = all_ids(parts)
        rows = all_rows(parts)
    else:
        ids, rows = _kernels.merge(parts, len(table))
    sums = _kernels.read_rows(table, ids).astype(wide) + rows
    return _kernels.write_rows(table, ids, _kernels.fence(sums.astype(table.dtype)))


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
