"""A bag of weighted classes for each example."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey

from jaxonehot._core.ids import PAD, canonical_ids, static_count
from jaxonehot._core.trees import is_array
from jaxonehot._encoding import ragged
from jaxonehot._encoding.bags import Bags, Padded
from jaxonehot._encoding.base import Encoding, show
from jaxonehot._encoding.flat import Flat, as_flat


@jax.tree_util.register_pytree_with_keys_class
class MultiHot(Encoding):
    """A bag of ids for each example, with optional weights. Repeated ids add.

    This constructor takes bags that are padded to one width. `from_rows`, `from_offsets` and
    `from_scipy` take ragged ones and store them flat, so that memory follows the nonzeros. `PAD`
    has the rules for ids. There is no elementwise `==`, except with a JAX array.

    Map batch axes only, and count them from the front. Mapping the last axis of padded `indices`,
    which holds each bag, is an error; it goes unseen only if the axis before it is equally long.

    A ragged `MultiHot` has no leaf with a row for each example, so:

    - `jax.vmap`, `nnx.vmap` and `eqx.filter_vmap` work, and `x @ table` and `pool` then run once
      for the whole batch. But `todense`, `x.T @ y` and `cross_entropy` read all entries for each
      example, so give these the whole batch.
    - `scan`, `lax.map` or `shard_map` over its rows is an error. Use `x.padded()`.
    - `scan` works over batches of equal shapes that `jax.tree.map` has stacked.

    Args:
        indices: Integer ids of shape `(..., K)`. One that is out of range raises, or gives NaN
            if traced.
        num_classes: The length of the last axis of the dense array.
        values: A weight for each id, or None for ones. They can be differentiated.
        padding: An id that, like `PAD`, stands for nothing.
        check: Whether `checkify` can report a traced id that is out of range.

    >>> (joh.MultiHot([[0, 2], [1, joh.PAD]], 3) @ jnp.array([1.0, 2.0, 4.0])).tolist()
    [5.0, 2.0]
    """

    _stored: Any
    _width: tuple[int, ...]

    def __init__(
        self,
        indices: Any,
        num_classes: int,
        values: Any = None,
        *,
        padding: int = PAD,
        check: bool = True,
    ) -> None:
        num_classes = static_count(num_classes, "num_classes")
        ids = canonical_ids(indices, num_classes, padding=padding, what="MultiHot", check=check)
        if not ids.ndim:
            raise ValueError(
                "MultiHot needs ids of shape (..., K), got a scalar. For one class use OneHot."
            )
        self._hold(Padded(ids, ragged.as_weights(values, ids.shape)), num_classes)

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[Any],
        num_classes: int,
        values: Any = None,
        *,
        padding: int = PAD,
        check: bool = True,
    ) -> Self:
        """Bags from rows of ids of any lengths, of shape `(len(rows), num_classes)`.

        `values` holds a row of weights for each row, or is one array of all of them.

        >>> joh.MultiHot.from_rows([[0, 2], []], 3, [[0.5, 2.0], []]).todense().tolist()
        [[0.5, 0.0, 2.0], [0.0, 0.0, 0.0]]
        """
        num_classes = static_count(num_classes, "num_classes")
        flat = ragged.from_rows(rows, num_classes, values, padding, check)
        return cls._from_bags(flat, num_classes)

    @classmethod
    def from_offsets(
        cls,
        indices: Any,
        offsets: Any,
        num_classes: int,
        values: Any = None,
        *,
        include_last_offset: bool = False,
        padding: int = PAD,
        check: bool = True,
    ) -> Self:
        """Bags from one vector of ids, and the place in it where each row starts.

        With `include_last_offset`, the offsets end with the number of ids, as in a CSR matrix.
        All three arrays may be traced; offsets that are out of order then give NaN.

        >>> joh.MultiHot.from_offsets([0, 2, 1], [0, 2, 2], 3).sum(-1).tolist()
        [2.0, 0.0, 1.0]
        """
        num_classes = static_count(num_classes, "num_classes")
        ids = canonical_ids(indices, num_classes, padding=padding, what="MultiHot", check=check)
        flat = ragged.from_offsets(ids, offsets, num_classes, values, include_last_offset, check)
        return cls._from_bags(flat, num_classes)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """The rows of a SciPy sparse matrix or array, in any format, with its data as `values`.

        >>> import scipy.sparse
        >>> joh.MultiHot.from_scipy(scipy.sparse.eye(2)).todense().tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        """
        if not hasattr(matrix, "tocsr"):
            raise TypeError(
                f"MultiHot.from_scipy needs a SciPy sparse matrix, got {type(matrix).__name__}. "
                "Convert a dense array with scipy.sparse.csr_array, or use MultiHot.from_rows."
            )
        shape = matrix.shape
        csr = (matrix if len(shape) == 2 else matrix.reshape(-1, shape[-1])).tocsr()
        ids, values = csr.indices[: csr.nnz], csr.data[: csr.nnz]
        x = cls.from_offsets(ids, csr.indptr, shape[-1], values, include_last_offset=True)
        return x.reshape(shape)

    @property
    def indices(self) -> Array:
        """The ids: of shape `(..., K)`, or one vector if ragged. Either may hold `PAD`."""
        stored = self._stored
        is_view = isinstance(stored, Flat) and is_array(stored.select)
        if is_view and stored.ids.ndim == 1:
            return stored.selected_ids()
        return stored.ids

    @property
    def values(self) -> Array | None:
        """The weight of each of `indices`, or None for ones."""
        return self._stored.weights

    @property
    def shape(self) -> tuple[int, ...]:
        """The dense shape, class axis last."""
        return (*self._checked().shape, self.num_classes)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the dense array: that of `values`, or else float32."""
        return np.dtype(np.float32 if self.values is None else self.values.dtype)

    def with_values(self, values: Any) -> Self:
        """The same ids with other weights, in the shape of `indices`, or None for ones.

        >>> x = joh.MultiHot.from_rows([[0, 2], [1]], 3)
        >>> jax.grad(lambda v: (x.with_values(v) @ jnp.arange(3.0)).sum())(jnp.ones(3)).tolist()
        [0.0, 2.0, 1.0]
        """
        weights = ragged.as_weights(values, self._checked().ids.shape)
        return self._from_bags(dataclasses.replace(self._stored, weights=weights), self.num_classes)

    def padded(self, width: int | None = None) -> Self:
        """The same bags with `indices` of shape `(..., width)`, which `scan` can split into rows.

        `width` defaults to the longest row, and is needed if `x` is ragged and traced. A row
        that does not fit raises, or gives NaN if traced.

        >>> joh.MultiHot.from_rows([[0, 2], [1]], 3).padded().indices.tolist()
        [[0, 2], [1, -1]]
        """
        if width is not None:
            width = static_count(width, "width")
        if isinstance(self._stored, Padded) and width in (None, self.indices.shape[-1]):
            return self
        bags = ragged.to_padded(as_flat(self._bags()), self.num_classes, width)
        return self._from_bags(bags, self.num_classes)

    def _bags(self) -> Bags:
        return self._checked().merged()

    def _checked(self) -> Any:
        """The stored form, unless a transform has split its bags or moved their axis."""
        stored = self._stored
        if isinstance(stored, Padded) and stored.ids.shape[-1:] not in (self._width, ()):
            raise ValueError(
                f"The ids of this MultiHot had bags of shape {self._width} on their last axis, and "
                f"now have shape {stored.ids.shape}. Map, scan and split its batch axes only. "
                "For other bags, build a new MultiHot from x.indices."
            )
        return stored

    def _hold(self, bags: Bags, num_classes: int) -> None:
        self._stored, self.num_classes = bags, num_classes
        self._width = getattr(bags.ids, "shape", ())[-1:] if isinstance(bags, Padded) else ()

    @classmethod
    def _from_bags(cls, bags: Bags, num_classes: int) -> Self:
        self = object.__new__(cls)
        self._hold(bags, num_classes)
        return self

    def __repr__(self) -> str:
        stored = self._stored
        text = f"{show(getattr(stored, 'ids', stored))}, num_classes={self.num_classes}"
        if getattr(stored, "weights", None) is not None:
            text += f", values={show(stored.weights)}"
        if isinstance(stored, Flat):
            text += f", rows={show(stored.rows)} of {stored.num_rows}"
            text += "" if stored.select is None else f", select={show(stored.select)}"
        return f"MultiHot({text})"

    def __getstate__(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, **vars(self._stored)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        num_classes = fields.pop("num_classes")
        self._hold((Flat if "rows" in fields else Padded)(**fields), num_classes)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        # `jax.vmap` refuses a custom node that has `__jax_array__`, so the flat form is a child.
        stored = self._stored
        children = (stored.ids, stored.weights) if isinstance(stored, Padded) else (stored,)
        return children, (self.num_classes, self._width)

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children, static = self.tree_flatten()
        names = ("indices", "values") if len(children) == 2 else ("ragged",)
        return list(zip(map(GetAttrKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        self, children = object.__new__(cls), tuple(children)
        self._stored = Padded(*children) if len(children) == 2 else children[0]
        self.num_classes, self._width = static
        return self
