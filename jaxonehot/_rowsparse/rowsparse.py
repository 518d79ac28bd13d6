"""An array of which only some rows are stored."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import canonical_ids, id_dtype, past_the_end, static_count
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._kernels import Contribution
from jaxonehot._rowsparse import advice, arithmetic
from jaxonehot._rowsparse.layout import Layout
from jaxonehot._rowsparse.opaque import Hidden, claimed_distinct, hide, is_distinct, reveal
from jaxonehot._rowsparse.sealed import unsealed


class _Advising(type):
    # Optax's own tree maps fail on a mismatch of structure, and JAX then prints this.
    def __repr__(cls) -> str:
        return f"<class 'jaxonehot.RowSparse' ({advice.ADVICE})>"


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
        index_axes: The axes that an id indexes, if not axis 0. A row then lies along the others.
            Over several axes, ids count as `np.ravel_multi_index` does.

    >>> g = joh.RowSparse([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), (4,))
    >>> (2 * g).todense().tolist()
    [4.0, 0.0, 10.0, 0.0]
    >>> joh.RowSparse([2], jnp.array([[1.0, 2.0]]), (2, 3), index_axes=1).todense().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 2.0]]
    """

    _hidden: tuple[Hidden, ...]
    """The terms that it is the sum of."""
    _marker: Array
    """An empty vector. It holds the dtype, and shows which axes a `vmap` has added."""
    _shape: tuple[int, ...]
    _axes: tuple[int, ...] = (0,)

    __array_ufunc__ = None

    def __init__(
        self,
        indices: Any,
        rows: ArrayLike,
        shape: Sequence[int],
        index_axes: int | Sequence[int] = 0,
    ) -> None:
        layout = Layout.checked(tuple(static_count(size, "shape") for size in shape), index_axes)
        rows = jnp.asarray(rows)
        ids = past_the_end(canonical_ids(indices, layout.height, what="RowSparse"), layout.height)
        if rows.shape != ids.shape + layout.row_shape:
            raise ValueError(
                f"RowSparse needs one row of shape {layout.row_shape} for each index, so rows of "
                f"shape {ids.shape + layout.row_shape}, got {rows.shape}."
            )
        parts = [Contribution.of(ids, rows)]
        vars(self).update(vars(self._of(parts, layout.shape, rows.dtype, axes=layout.axes)))

    @classmethod
    def _of(
        cls,
        parts: Sequence[Contribution],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        distinct: bool = False,
        axes: tuple[int, ...] = (0,),
    ) -> Self:
        """The sum of `parts`, whose rows may be wider than `dtype`."""
        height, *row_shape = Layout(shape, axes).flat_shape
        if not parts:
            no_ids = jnp.zeros(0, id_dtype(height))
            parts = [Contribution.of(no_ids, jnp.zeros((0, *row_shape), dtype))]
        hidden = tuple(hide(part, height) for part in parts)
        if distinct:
            hidden = tuple(map(claimed_distinct, hidden))
        return cls.tree_unflatten(Layout(shape, axes), (hidden, jnp.zeros(0, dtype)))

    @property
    def _layout(self) -> Layout:
        return Layout(self._shape, self._axes)

    @property
    def _num_ids(self) -> int:
        """How many ids each gradient of a batch stores."""
        return sum(math.prod(part.ids.shape[len(self._batch) :]) for part in self._hidden)

    def _refined(self, finer: Layout) -> "RowSparse":
        """The same array with more index axes."""
        if finer == self._layout:
            return self
        return self._each(lambda g: arithmetic.refined(g, finer))

    def _flattened(self) -> "RowSparse":
        """The same array along axis 0, reshaped so that all axes up to the last index are one."""
        leading = self._refined(self._layout.leading)
        return leading._reshaped(Layout(leading._layout.flat_shape))

    def _reshaped(self, layout: Layout) -> "RowSparse":
        """The same ids and rows, in a layout with as many rows of that shape."""
        return self.tree_unflatten(layout, (self._hidden, self._marker))

    @property
    def _distinct(self) -> bool:
        """Whether the ids are known to differ, so that there is nothing to merge."""
        return len(self._hidden) == 1 and is_distinct(self._hidden[0])

    @property
    def _parts(self) -> tuple[Contribution, ...]:
        """The terms, in the dtype in which they are to be added."""
        dtype = wide_dtype(self.dtype)
        return tuple(reveal(part, self._layout.height).astype(dtype) for part in self._hidden)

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
    def index_axes(self) -> tuple[int, ...]:
        """The axes that `indices` count along. Batch axes are not numbered."""
        return self._axes

    @property
    def indices(self) -> Array:
        """The row numbers, as a vector. They may repeat, and `PAD` marks a spare place."""
        return self._each(arithmetic.indices)

    @property
    def rows(self) -> Array:
        """One row for each of `indices`; zeros at `PAD`."""
        return self._each(arithmetic.rows)

    def todense(self) -> Array:
        """The dense array. It costs the whole table."""
        return self._each(arithmetic.dense)

    def coalesce(self) -> "RowSparse":
        """The same array with each id once, in ascending order.

        Shapes cannot depend on values, so `PAD` fills the places that merging frees.

        >>> joh.RowSparse([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), (4,)).coalesce().indices.tolist()
        [0, 2, -1]
        """
        return self._each(arithmetic.coalesce)

    def sum(self, axis: int | Sequence[int] = 0) -> "RowSparse":
        """The sum over batch axes, which `jax.vmap` or `jax.lax.scan` added.

        >>> each = jax.vmap(lambda row: joh.RowSparse(row, 1.0, (3,)))(jnp.array([0, 2, 0]))
        >>> each.sum(0).todense().tolist()
        [2.0, 0.0, 1.0]
        """
        total = self
        for each in sorted(self._batch_axes(axis), reverse=True):
            total = total._summed(each)
        return total

    def mean(self, axis: int | Sequence[int] = 0) -> "RowSparse":
        """The mean over batch axes, which `jax.vmap` or `jax.lax.scan` added."""
        return self.sum(axis) / math.prod(self._batch[each] for each in self._batch_axes(axis))

    def _batch_axes(self, axis: int | Sequence[int]) -> tuple[int, ...]:
        axes = None if axis is None else normalize_axis_tuple(axis, self.ndim)
        if axes is None or any(each >= len(self._batch) for each in axes):
            raise ValueError(
                f"A RowSparse is reduced over batch axes only, of which this one of shape "
                f"{self.shape} has {len(self._batch)}, got axis={axis}. Work on .rows, or call "
                ".todense() first."
            )
        return axes

    def _summed(self, axis: int) -> "RowSparse":
        def of_vector(g: RowSparse) -> RowSparse:
            parts = [part.summed() for part in g._parts]
            return self._of(parts, self._shape, self.dtype, axes=self._axes)

        def run(g: RowSparse) -> RowSparse:
            of_all = of_vector
            for _ in self._batch[1:]:
                of_all = jax.vmap(of_all)
            last = len(self._batch) - 1
            return of_all(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, last), g))

        return partitioned(run, self, out_specs=jax.P)

    def astype(self, dtype: DTypeLike) -> "RowSparse":
        """The same rows in another dtype."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"A RowSparse casts to float and complex dtypes only, got {dtype}.")
        return self._with(self._hidden, dtype)

    def _with(self, hidden: Sequence[Hidden], dtype: DTypeLike) -> "RowSparse":
        """Another `RowSparse` of this shape."""
        marker = jnp.zeros_like(self._marker, dtype)
        return self.tree_unflatten(self._layout, (tuple(hidden), marker))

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
            layout = self._layout.with_axes(other._axes)
            first, second = (term._refined(layout) for term in (self, other))
            # Without the claims, a sum has one structure whether or not its terms were merged.
            terms = [part._replace(claim=None) for part in first._hidden + second._hidden]
            return first._with(terms, dtype)
        table = jnp.asarray(other, dtype)
        return self._each(arithmetic.add_to, table, spec=spec_of(table))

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
        return _unpickle, (parts, self._marker, self._shape, self._distinct, self._axes)

    def __repr__(self) -> str:
        try:
            along = "" if self._axes == (0,) else f", index_axes={self._axes}"
            return f"RowSparse({self.dtype}{list(self.shape)}, {self._num_ids} ids{along})"
        except (AttributeError, IndexError, TypeError, ValueError):
            return f"RowSparse(shape={self._shape}, leaves={jax.tree.leaves(self)})"

    def tree_flatten(self) -> tuple[Any, Any]:
        advice.before_leaves_are_used(self._hidden)
        # Structures that were pickled hold a bare shape, and must equal those made today.
        static = self._shape if self._axes == (0,) else self._layout
        return (self._hidden, self._marker), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self = object.__new__(cls)
        self._hidden, self._marker = children
        self._shape, self._axes = static if isinstance(static, Layout) else Layout(static)
        return self


def _unpickle(
    parts: Sequence[tuple[Any, ...]],
    marker: Array,
    shape: tuple[int, ...],
    distinct: bool,
    axes: tuple[int, ...] = (0,),
) -> RowSparse:
    """Pickles name this function. Each of `parts` holds the fields of a `Contribution`."""
    batch_shape = marker.shape[:-1]
    layout = Layout(shape, axes)
    hidden = tuple(hide(Contribution(*part), layout.height, batch_shape) for part in parts)
    if distinct:
        hidden = tuple(claimed_distinct(part, batch_shape) for part in hidden)
    return RowSparse.tree_unflatten(layout, (hidden, marker))


def is_row_sparse(leaf: Any) -> bool:
    """The `is_leaf` that keeps a `RowSparse` whole."""
    return isinstance(leaf, RowSparse)


def todense(tree: Any) -> Any:
    """`tree` with each `RowSparse` as an array. `todense(grad(f)(x))` is `jax.grad(f)(x)`.

    >>> joh.todense({"w": joh.RowSparse([1], jnp.ones(1), (3,))})["w"].tolist()
    [0.0, 1.0, 0.0]
    """
    dense = lambda leaf: leaf.todense() if is_row_sparse(leaf) else leaf
    return jax.tree.map(dense, unsealed(tree, is_row_sparse), is_leaf=is_row_sparse)
