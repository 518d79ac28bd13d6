"""`RowSparse`, an array of which only some rows are stored, and `todense`."""

import dataclasses
import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxonehot import _compat
from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import canonical_ids, id_dtype, past_the_end, static_count
from jaxonehot._core.sharding import Axes, owners_of, partitioned, spec_of
from jaxonehot._core.trees import HasCompactForm, StandIn, compactly, is_tracer
from jaxonehot._jaxpr.tracers import TraceRef
from jaxonehot._kernels import IndexedSlices, is_worth_exchanging
from jaxonehot._rowsparse import representations
from jaxonehot._rowsparse.layout import RowLayout
from jaxonehot._rowsparse.opaque import ADVICE, unsealed
from jaxonehot._rowsparse.representations import PytreeLeaves, Terms, as_leaves, as_terms

_FLATTENED: "weakref.WeakValueDictionary[int, RowSparse]" = weakref.WeakValueDictionary()
"""Each gradient that has kept its leaves, by the `id` of its float leaf."""


class _AdviceInRepr(type):
    # Optax's own tree maps fail on a mismatch of structure, and JAX then prints this.
    def __repr__(cls) -> str:
        return f"<class 'jaxonehot.RowSparse' ({ADVICE})>"


@jax.tree_util.register_pytree_node_class
class RowSparse(HasCompactForm, metaclass=_AdviceInRepr):
    """`jnp.zeros(shape).at[indices].add(rows)`, stored as its rows: a table's gradient.

    Repeated ids add, and `PAD` is no row. A stored row counts as touched even when it is zero.
    `g + h`, `array + g`, `scalar * g`, `g / scalar` and `-g` give what the dense arrays would.
    Only `todense` builds the table.

    Repeated ids are added in float32 or wider, and rounded once. So one id that is looked up
    10,000 times in a bfloat16 table gets 9984, where `jax.grad` stops at 256.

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

    **As a pytree** it has one float leaf, which holds each touched row once, in the gradient's
    dtype, and zeros in the spare places.

    - A norm, a largest magnitude, a clip or an `isfinite` of the float leaves gives the dense
      answer. Code that scales or casts every float leaf, as for mixed precision, works too.
    - A mean or a size of that leaf does not count the untouched rows. The leaves of two gradients
      cannot be added, since their ids differ.
    - Arithmetic on the other leaves raises, since it would corrupt the ids. Outside `jax.jit`,
      code that calls a method of every leaf, as `optax.tree.norm` does, fails with "Cannot call
      abstract method".
    - The leaves are made when the gradient is flattened, as it is to enter or leave `jax.jit`,
      `jax.vmap` or `jax.lax.scan`. That costs a `coalesce()` and a row for each id of a bag, so
      keep the gradient and the optimizer in one `jit`. `global_norm`, clipping inside `lazy` and
      mapping with `is_leaf` work anywhere, and flatten nothing.

    **From `jax.vmap` or `jax.lax.scan`** it comes with leading batch axes on `shape`, `indices`
    and `rows`, which `sum` and `mean` reduce. This clips the gradient of each example:

    >>> def clipped(row):
    ...     g = joh.grad(lambda table: 5 * table[row])(jnp.ones(4))
    ...     return g / jnp.maximum(joh.global_norm(g), 1)
    >>> each = jax.vmap(clipped)(jnp.array([3, 1]))
    >>> each.shape, each.mean(0).todense().tolist()
    ((2, 4), [0.0, 0.5, 0.0, 0.5])
    """

    _layout: RowLayout
    _own_terms: Terms | None = None
    """The terms that it was made of. It has none if `tree_unflatten` made it."""
    _leaves: PytreeLeaves | None = None
    """The leaves that it was made of, or those that it kept from being flattened."""
    _trace: TraceRef
    """The trace in which it was made."""

    # With this, `numpy_array + g` calls `__radd__`, and does not try to convert `g`.
    __array_ufunc__ = None

    def __init__(
        self,
        indices: Any,
        rows: ArrayLike,
        shape: Sequence[int],
        index_axes: int | Sequence[int] = 0,
    ) -> None:
        layout = RowLayout.checked(tuple(static_count(size, "shape") for size in shape), index_axes)
        rows = jnp.asarray(rows)
        ids = past_the_end(canonical_ids(indices, layout.height, what="RowSparse"), layout.height)
        if rows.shape != ids.shape + layout.row_shape:
            raise ValueError(
                f"RowSparse needs one row of shape {layout.row_shape} for each index, so rows of "
                f"shape {ids.shape + layout.row_shape}, got {rows.shape}."
            )
        parts = [IndexedSlices.of(ids, rows)]
        vars(self).update(vars(self._of(parts, layout.shape, rows.dtype, axes=layout.axes)))

    @classmethod
    def _of(
        cls,
        parts: Sequence[IndexedSlices],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        distinct: bool = False,
        axes: tuple[int, ...] = (0,),
    ) -> Self:
        """The sum of `parts`, whose rows may be wider than `dtype`. Nothing is checked.

        With `distinct`, the caller promises that no id repeats.
        """
        layout = RowLayout(shape, axes)
        height, *row_shape = layout.flat_shape
        if not parts:
            no_ids = jnp.zeros(0, id_dtype(height))
            parts = [IndexedSlices.of(no_ids, jnp.zeros((0, *row_shape), dtype))]
        parts = tuple(part._replace(ids=past_the_end(part.ids, height)) for part in parts)
        return cls._of_terms(Terms(parts, jnp.zeros(0, dtype), layout, distinct))

    @classmethod
    def _of_terms(cls, terms: Terms) -> Self:
        self = object.__new__(cls)
        self._layout, self._own_terms = terms.layout, terms
        self._trace = TraceRef()
        return self

    @property
    def _form(self) -> Terms | PytreeLeaves:
        """The form that it was made in, which answers questions of shape at no cost."""
        form = self._own_terms or self._leaves
        assert form is not None
        return form

    @property
    def _terms(self) -> Terms:
        form = self._form
        return form if isinstance(form, Terms) else as_terms(form, self._layout)

    def _compacted(self) -> "Terms | RowSparse":
        form = self._form
        if isinstance(form, PytreeLeaves) and not form.need_merging:
            return self  # Flattening it costs nothing, and its leaves may be mere placeholders.
        return self._terms

    @property
    def _num_ids(self) -> int:
        """How many ids each gradient of a batch stores."""
        return self._form.num_ids

    def _refined(self, finer: RowLayout) -> "RowSparse":
        """The same array with more index axes."""
        if finer == self._layout:
            return self
        return self._each(lambda g: representations.refined(g, finer))

    def _flattened(self) -> "RowSparse":
        """The same array along axis 0, reshaped so that all axes up to the last index are one."""
        leading = self._refined(self._layout.leading)
        return leading._with(layout=RowLayout(leading._layout.flat_shape))

    def _with(self, **changes: Any) -> "RowSparse":
        """Another `RowSparse`, with some fields of its `Terms` changed."""
        return self._of_terms(dataclasses.replace(self._terms, **changes))

    @property
    def _distinct(self) -> bool:
        """Whether the ids are known to differ, so that there is nothing to merge."""
        return self._form.distinct

    @property
    def _parts(self) -> tuple[IndexedSlices, ...]:
        """The terms, in the dtype in which they are to be added."""
        return self._terms.wide_parts

    @property
    def _batch(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `scan` added."""
        return self._form.batch

    @property
    def _owners(self) -> Axes:
        """The Explicit mesh axes whose devices share it, if it is too large for each to hold."""
        form = self._form
        if form.batch or form.is_abstract:
            return ()
        for aval in map(jax.typeof, jax.tree.leaves(form)):
            owners = owners_of(aval)
            if is_worth_exchanging(form.num_ids, self._layout.height, owners, aval.sharding.mesh):
                return owners
        return ()

    def _each(self, fun: Callable[..., Any], *others: Array, spec: tuple[Any, ...] = ()) -> Any:
        """`fun(self, *others)` for each gradient of a batch, on any mesh.

        On an Explicit mesh, the results get the partition `spec`.
        """
        if self._form.is_abstract:
            # It came from `jax.eval_shape`, so only the shapes of the results can be known.
            shapes_of = lambda fun: functools.partial(jax.eval_shape, fun)
            return compactly(shapes_of, lambda g, *xs: g._each(fun, *xs, spec=spec))(self, *others)
        for _ in self._batch:
            fun = compactly(jax.vmap, fun)
        return partitioned(fun, self, *others, out_specs=lambda: jax.P(*spec))

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape."""
        return self._batch + self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of dense axes."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `rows` and of the dense array."""
        return self._form.dtype

    @property
    def index_axes(self) -> tuple[int, ...]:
        """The axes that `indices` count along. Batch axes are not numbered."""
        return self._layout.axes

    @property
    def indices(self) -> Array:
        """The row numbers, as a vector. They may repeat, and `PAD` marks a spare place."""
        return self._each(representations.indices)

    @property
    def rows(self) -> Array:
        """One row for each of `indices`; zeros at `PAD`."""
        return self._each(representations.rows)

    def todense(self) -> Array:
        """The dense array. It costs the whole table."""
        return self._each(representations.dense)

    def coalesce(self) -> "RowSparse":
        """The same array with each id once, in ascending order.

        Shapes cannot depend on values, so `PAD` fills the places that merging frees.

        >>> joh.RowSparse([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), (4,)).coalesce().indices.tolist()
        [0, 2, -1]
        """
        return self._each(representations.coalesce)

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
        def sum_of_stack(terms: Terms) -> Terms:
            parts = tuple(part.summed() for part in terms.wide_parts)
            return Terms(parts, jnp.zeros(0, self.dtype), self._layout, distinct=False)

        def run(g: RowSparse) -> RowSparse:
            # With `axis` as the last batch axis, a `vmap` for each of the others leaves one stack.
            last = len(self._batch) - 1
            moved = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, last), g._terms)
            sum_of_each = sum_of_stack
            for _ in range(last):
                sum_of_each = jax.vmap(sum_of_each)
            return self._of_terms(sum_of_each(moved))

        return partitioned(run, self, out_specs=jax.P)

    def astype(self, dtype: DTypeLike) -> "RowSparse":
        """The same rows in another dtype."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(f"A RowSparse casts to float and complex dtypes only, got {dtype}.")
        # The stored rows keep their precision, so that repeated ids are still rounded once.
        return self._with(marker=jnp.zeros((*self._batch, 0), dtype))

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int) and other == 0:  # The built-in `sum` starts from 0.
            return self
        if not isinstance(other, RowSparse | jax.Array | np.ndarray) or other.shape != self.shape:
            raise ValueError(
                f"A RowSparse of shape {self.shape} adds only to an array of that shape, got "
                f"{getattr(other, 'shape', other)}. To broadcast, call .todense() first."
            )
        dtype = jnp.result_type(self.dtype, other.dtype)
        if isinstance(other, RowSparse):
            layout = self._layout.with_axes(other.index_axes)
            first, second = (term._refined(layout)._terms for term in (self, other))
            marker = jnp.zeros_like(first.marker, dtype)
            return self._of_terms(Terms(first.parts + second.parts, marker, layout, distinct=False))
        table = jnp.asarray(other, dtype)
        owners = () if self._batch else owners_of(jax.typeof(table))
        add = functools.partial(representations.add_to, owners=owners)
        return self._each(add, table, spec=spec_of(table))

    __radd__ = __add__

    def _scaled(self, scale: Callable[[Array, Any], Array], factor: Any) -> "RowSparse":
        if isinstance(factor, RowSparse) or jnp.ndim(factor):
            raise ValueError(
                f"A RowSparse scales by a scalar only, got shape {jnp.shape(factor)}. "
                "Work on .coalesce().rows, or call .todense() first."
            )
        terms, scaled = self._terms, []
        for part in terms.parts:
            rows = part.rows.astype(wide_dtype(part.rows.dtype))
            scaled.append(part._replace(rows=scale(rows, factor)))
        # Scaling the empty marker gives the dtype that the dense product would have.
        marker = jnp.zeros_like(terms.marker, scale(terms.marker, factor).dtype)
        return self._of_terms(Terms(tuple(scaled), marker, terms.layout, terms.distinct))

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
        terms, (shape, axes) = self._terms, self._layout
        parts = [tuple(part) for part in terms.wide_parts]
        return _unpickle, (parts, terms.marker, shape, terms.distinct, axes)

    def __repr__(self) -> str:
        try:
            along = "" if self.index_axes == (0,) else f", index_axes={self.index_axes}"
            return f"RowSparse({self.dtype}{list(self.shape)}, {self._num_ids} ids{along})"
        except (AttributeError, IndexError, TypeError, ValueError):
            # Tree code may have put anything in the leaves, such as None or a sharding.
            return f"RowSparse(shape={self._layout.shape}, leaves={jax.tree.leaves(self._form)})"

    def tree_flatten(self) -> tuple[PytreeLeaves, tuple[Any, ...]]:
        leaves = self._leaves
        if leaves is None or leaves.need_merging:
            leaves = self._merged_leaves()
        return leaves, tuple(self._layout)

    def _merged_leaves(self) -> PytreeLeaves:
        # `jax.jvp` steps out of its trace before it flattens a result.
        with self._trace.resumed_for(jax.tree.leaves(self._form)):
            leaves = self._each(lambda g: as_leaves(g._terms))
            # Keeping them spares the next flattening its merge, but an inner trace's would leak.
            can_keep = self._trace.is_current() or not any(map(is_tracer, leaves))
        if can_keep and self._own_terms is not None:
            self._leaves = leaves
            _FLATTENED[id(leaves.rows)] = self
        return leaves

    def _flattens_to(self, leaves: PytreeLeaves, layout: RowLayout) -> bool:
        assert self._leaves is not None
        return self._layout == layout and all(map(operator.is_, self._leaves, leaves))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "RowSparse":
        if len(children) == 2:
            # These leaves were pickled by an earlier release, together with their structure.
            return _unpickle(*_compat.row_sparse_fields(static, *children))
        leaves, layout = PytreeLeaves(*children), RowLayout(*static)
        # Frameworks often take a tree apart only to put it together again. Giving the original
        # back leaves the merge unused, so XLA drops it.
        source = _FLATTENED.get(id(leaves.rows))
        if source is not None and source._flattens_to(leaves, layout):
            return source
        self = object.__new__(cls)
        self._layout, self._leaves = layout, leaves
        self._trace = TraceRef()
        return self


def _unpickle(
    parts: Sequence[tuple[Any, ...]],
    marker: Array,
    shape: tuple[int, ...],
    distinct: bool,
    axes: tuple[int, ...] = (0,),
) -> RowSparse:
    """Pickles name this function. Each of `parts` holds the fields of an `IndexedSlices`."""
    layout = RowLayout(shape, axes)
    terms = tuple(IndexedSlices(past_the_end(ids, layout.height), *rest) for ids, *rest in parts)
    return RowSparse._of_terms(Terms(terms, marker, layout, distinct))


def is_row_sparse(leaf: Any) -> bool:
    """The `is_leaf` that keeps a `RowSparse` whole."""
    return isinstance(leaf, RowSparse)


def todense(tree: Any, *, donate: bool = False) -> Any:
    """`tree` with each `RowSparse`, and each table that `jit` has deferred, as a plain array.

    `todense(grad(f)(x))` is `jax.grad(f)(x)`. For what a step under `jit` returns it gives the
    dense run's checkpoint, and changes nothing. With `donate`, those arrays reuse the memory of the
    deferred tables, which then stand for these very arrays.

    >>> joh.todense({"w": joh.RowSparse([1], jnp.ones(1), (3,))})["w"].tolist()
    [0.0, 1.0, 0.0]
    """

    def dense(leaf: Any) -> Any:
        if isinstance(leaf, StandIn):
            return leaf._array(donate)
        return leaf.todense() if is_row_sparse(leaf) else leaf

    is_whole = lambda node: isinstance(node, RowSparse | StandIn)
    return jax.tree.map(dense, unsealed(tree, is_whole), is_leaf=is_whole)
