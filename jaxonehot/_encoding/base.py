"""What `OneHot` and `MultiHot` share: an array whose last axis is stored as ids."""

import abc
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jaxonehot._core.arrays import is_on_host, namespace_of, wide_dtype
from jaxonehot._core.ids import PAD, is_class
from jaxonehot._encoding import array_methods
from jaxonehot._encoding.array_methods import tag, to_dense, to_scipy
from jaxonehot._encoding.bags import Bags, is_concrete, narrowed, product_dtype
from jaxonehot._encoding.cooccurrence import cross_product
from jaxonehot._kernels.packed import PackedTable, Table


class Encoding(abc.ABC):
    """A sparse array of shape `(..., num_classes)`."""

    num_classes: int

    # Without this NumPy would take `W @ x` for itself.
    __array_ufunc__ = None

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The dense shape, class axis last."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The dtype of the dense array: that of `values`, or else float32."""

    @abc.abstractmethod
    def _bags(self) -> Bags:
        """The entries."""

    @classmethod
    @abc.abstractmethod
    def _from_bags(cls, bags: Bags, num_classes: int) -> Self:
        """Wrap entries that are known to be canonical."""

    @property
    def ndim(self) -> int:
        """The number of axes, class axis included."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements of the dense array."""
        return math.prod(self.shape)

    @property
    def T(self) -> "Transposed":
        """The transpose, for use in `x.T @ y` and `weight @ x.T`.

        For `y` of shape `(*batch, *row)`, `x.T @ y` is a scatter-add to `(num_classes, *row)`. For
        `weight` of shape `(*row, num_classes)`, `weight @ x.T` is a gather to `(*row, *batch)`.

        If `y` is an encoding too, `x.T @ y` is a dense array, and differentiable in the `values` of
        both. It takes memory for the entries and the result, and time for each pair of entries that
        share an example. It adds in the dtype of the values, and counts unweighted ids as 32-bit
        integers. Ragged or wide bags run in a loop, for which a mesh gathers their entries on each
        device. If bags are on average wider than the classes, their repeated ids are first added
        up, and the counts are floats.
        """
        return Transposed(self)

    def todense(self, dtype: DTypeLike | None = None) -> Array:
        """The same array with every zero stored, as `np.asarray` and `jnp.asarray` give it.

        If it cannot fit, that is a `MemoryError`. Under `jit` or `vmap` this is left to XLA.

        >>> joh.MultiHot([[0, 2, 2]], 3).todense().tolist()
        [[1.0, 0.0, 2.0]]
        """
        return to_dense(self._bags(), self.num_classes, self._dtype_or(dtype))

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array`, with repeated ids added up and no padding.

        SciPy has no 16-bit floats, so those become float32.

        >>> joh.MultiHot([[0, 2, 2], [1, joh.PAD, joh.PAD]], 3).to_scipy().toarray().tolist()
        [[1.0, 0.0, 2.0], [0.0, 1.0, 0.0]]
        """
        return to_scipy(self._bags(), self.num_classes, self.dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """Reshape the batch axes. `shape` includes the class axis, which must stay last.

        >>> joh.OneHot([0, 1, 2, 1], 3).reshape(2, -1, 3).shape
        (2, 2, 3)
        """
        batch, count = _batch_shape(self.shape, shape), self.ndim - 1
        bags = self._bags().rearranged(lambda array: array.reshape(batch + array.shape[count:]))
        return self._from_bags(bags, self.num_classes)

    def sum(
        self,
        axis: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
    ) -> Array:
        """`x.todense().sum(...)`, computed from the entries.

        >>> joh.OneHot([2, 0, 2], 3).sum(0).tolist()
        [1.0, 0.0, 2.0]
        """
        _refuse_out(out)
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)  # type: ignore[arg-type]
        sums = array_methods.total(self._bags(), self.num_classes, axes)
        if dtype is not None or jnp.issubdtype(self.dtype, jnp.inexact):
            sums = sums.astype(self._dtype_or(dtype))
        return jnp.expand_dims(sums, axes) if keepdims else sums

    def argmax(self, axis: int | None = None, out: None = None, keepdims: bool = False) -> Array:
        """`x.todense().argmax(...)` over the class axis or the whole array, from the entries.

        A row of padding is all zeros, and so gives 0.

        >>> joh.MultiHot([[0, 2, 2], [1, 0, joh.PAD]], 3).argmax(-1).tolist()
        [2, 0]
        """
        _refuse_out(out)
        if axis is not None and normalize_axis_index(axis, self.ndim) != self.ndim - 1:
            raise ValueError(
                "argmax stays sparse over the class axis (-1) or the whole array, "
                f"got axis={axis}. Use x.todense().argmax({axis})."
            )
        if not (self.size if axis is None else self.num_classes):
            raise ValueError(f"An empty array, of shape {self.shape}, has no argmax.")
        place = array_methods.argmax(self._bags(), self.num_classes, axis is None)
        return place.reshape(place.shape + (1,) * (self.ndim - place.ndim)) if keepdims else place

    def _dtype_or(self, dtype: DTypeLike | None) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(self.dtype if dtype is None else dtype)

    def __eq__(self, other: object) -> bool:
        # Python would fall back on identity, and answer False where arrays compare elements.
        if isinstance(other, Encoding | np.ndarray | np.number | int | float):
            raise TypeError(
                f"A {type(self).__name__} has no elementwise == or !=. "
                "Compare x.indices, onecold(x) or x.todense()."
            )
        return NotImplemented

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """NumPy's indexing, which gives another encoding.

        The batch axes take any index. Out of range, a concrete one raises and a traced one is
        clamped. Under `jit`, indexing a ragged `MultiHot` touches only the table rows that it
        names, but costs all its entries, so cut batches outside `jit`.

        The class axis takes a slice, a mask, or known and distinct classes. These are numbered
        again from 0, and other ids become `PAD`. A single class gives its column as a dense array.
        `x[rows, classes]` with two arrays is an error, since NumPy would pair them: write
        `x[rows][:, classes]`.

        >>> joh.OneHot([0, 1, 2], 3)[:, 1:].indices.tolist()
        [-1, 0, 1]
        """
        batch, classes = array_methods.split_key(key, self.shape)
        bags = self._bags()
        if classes is None:
            return self._from_bags(bags.indexed(batch), self.num_classes)
        if not all(map(array_methods.is_whole, batch)):
            bags = bags.indexed(batch)
        chosen = self._from_bags(*array_methods.with_classes_at(bags, self.num_classes, classes))
        return chosen.todense()[..., 0] if array_methods.is_one_class(classes) else chosen

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"A {type(self).__name__} cannot become a NumPy array without a copy.")
        with jax.ensure_compile_time_eval():
            return np.array(self.todense(), dtype, copy=copy)

    def __jax_array__(self) -> Array:
        return tag(self.todense(), self)

    def __matmul__(self, table: ArrayLike | PackedTable) -> Array:
        """`x.todense() @ table`, as a gather from `(num_classes, *row)` to `(*batch, *row)`.

        The result has the dtype of the table, promoted with that of `values`. 16-bit floats are
        added in float32 and rounded once. A sum of 8- or 16-bit integers is int32, so only the
        lookup of a `OneHot` keeps such a dtype. Either side, or both, may be sharded.

        With the encoding on the right, `W @ x` for a JAX array `W` builds the dense array, except
        under `grad` and `sparsify`.
        """
        bags, table = as_lookup(self, table, "x @ table")
        return narrowed(bags.product(table), self._lookup_dtype(table))

    def _lookup_dtype(self, table: Table) -> np.dtype:
        """The dtype of `self @ table`."""
        return product_dtype(table, self._bags().weights)

    def __rmatmul__(self, weight: ArrayLike) -> Array:
        if self.ndim == 1:
            return self.T.__rmatmul__(weight)
        if self.ndim > 2:
            return NotImplemented
        return jnp.moveaxis(self.T @ jnp.moveaxis(jnp.asarray(weight), -1, 0), 0, -1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Transposed:
    """`x.T`. It has no `__jax_array__`, which would take `weight @ x.T` away from it."""

    T: Encoding

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape, class axis first."""
        return (self.T.num_classes, *self.T.shape[:-1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.moveaxis(self.T.__array__(dtype, copy), -1, 0)

    def __matmul__(self, y: ArrayLike | Encoding) -> Array:
        bags = self.T._bags()
        # If the classes of y are among the axes summed over, its dense form is no larger than the
        # batch of x, and so may be built.
        if not isinstance(y, Encoding) or y.ndim <= len(bags.shape):
            y = jnp.asarray(y)
        if y.shape[: len(bags.shape)] != bags.shape:
            raise ValueError(
                f"x.T @ y sums over the batch axes of x, {bags.shape}, so y must start with them. "
                f"It has shape {y.shape}."
            )
        if not isinstance(y, Encoding):
            sums = bags.transposed_product(y, self.T.num_classes)
            return narrowed(sums, product_dtype(y, bags.weights))
        if y.ndim > self.T.ndim:
            return jax.vmap(self.__matmul__, in_axes=len(bags.shape), out_axes=1)(y)
        shape = self.T.num_classes, y.num_classes
        dtype = product_dtype(jnp.zeros((), y._dtype_or(None)), bags.weights)
        return narrowed(cross_product(bags, y._bags(), shape, wide_dtype(dtype)), dtype)

    def __rmatmul__(self, weight: ArrayLike) -> Array:
        weight = _as_array(weight)
        _check_classes(weight, -1, self.T, "weight @ x.T")
        product = self.T @ namespace_of(weight).moveaxis(weight, -1, 0)
        batch = self.T.ndim - 1
        return product.transpose(*range(batch, product.ndim), *range(batch))

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def as_lookup(x: Encoding, table: Any, what: str) -> tuple[Bags, Table]:
    """The two sides of `x @ table`. The table is a JAX array, unless it is quantized."""
    if isinstance(table, PackedTable):
        check_is_one_table(table)
    else:
        table = _as_array(table)
    _check_classes(table, 0, x, what)
    bags = x._bags()
    if is_on_host(table) and _is_readable(bags.ids) and bags.ids.size < len(table):
        bags, table = _with_only_their_rows(bags, table)
    return bags, jax.tree.map(jnp.asarray, table)


def _as_array(table: Any) -> Any:
    return table if isinstance(table, np.ndarray) else jnp.asarray(table)


def _with_only_their_rows(bags: Any, table: Table) -> tuple[Bags, Table]:
    """The same lookup in a table of just the rows that it reads.

    Given a NumPy table or a memory map, JAX would first copy all of it to the device.
    """
    ids = bags.ids
    known: Any = np.asarray(ids)
    is_row = is_class(known, len(table))
    rows = np.append(np.where(is_row, known, 0), 0)  # One more, so that the table is never empty.
    places = np.arange(ids.size, dtype=ids.dtype).reshape(ids.shape)
    # Padding stays padding, and a bad id stays out of the smaller table's range.
    xp = namespace_of(ids)
    ids = xp.where(is_row, places, xp.where(ids == PAD, ids, len(rows)))
    return dataclasses.replace(bags, ids=ids), jax.tree.map(lambda array: array[rows], table)


def check_is_one_table(table: PackedTable) -> None:
    table.check_bytes()
    if table.data.ndim != 2:
        raise ValueError(
            f"This is a stack of quantized tables, of shape {table.shape}. Read it under jax.vmap, "
            "or quantize one table of all their rows and offset the ids."
        )


def _check_classes(table: Table, axis: int, x: Encoding, what: str) -> None:
    if not table.ndim or table.shape[axis] != x.num_classes:
        raise ValueError(
            f"{what} needs one entry for each of the {x.num_classes} classes on the "
            f"{'first' if axis == 0 else 'last'} axis, got shape {table.shape}. "
            "Give x and the table the same number of classes."
        )


def show(leaf: Any) -> str:
    """A leaf on one short line: its values if they are few and known, else its type."""
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        return repr(leaf)
    if _is_readable(leaf) and 0 < leaf.size <= 16:
        text = np.array2string(np.asarray(leaf), separator=", ", precision=4)
        return " ".join(text.split()).replace("[ ", "[")
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def _is_readable(leaf: Any) -> bool:
    """Whether this process can read the values of `leaf` now."""
    if isinstance(leaf, jax.Array):
        return is_concrete(leaf) and not leaf.is_deleted() and leaf.is_fully_addressable
    return isinstance(leaf, np.ndarray)


def _refuse_out(out: Any) -> None:
    if out is not None:
        raise NotImplementedError("JAX arrays are immutable, so out= must be None.")


def _batch_shape(old: tuple[int, ...], given: Any) -> tuple[int, ...]:
    given = given[0] if len(given) == 1 and np.iterable(given[0]) else given
    given = tuple(map(operator.index, given))
    new = np.broadcast_to(False, old).reshape(given).shape
    if new[-1:] != old[-1:]:
        raise ValueError(
            f"Cannot reshape {old} to {given} and stay sparse: the last axis must remain the "
            f"{old[-1]} classes. End the shape with {old[-1]}, or reshape x.todense()."
        )
    return new[:-1]
