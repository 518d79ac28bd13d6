"""A matrix with names on both axes."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import indexing, labelled, paths, storage
from jaxonehot._components.array import ComponentArray
from jaxonehot._components.base import OPERANDS, Named
from jaxonehot._components.layout import Layout
from jaxonehot._components.matching import require_alike
from jaxonehot._components.printing import describe
from jaxonehot._components.stretches import matmul, positions, unsharded


class ComponentMatrix(Named, rank=2):
    """What `jacobian` and `hessian` return: one matrix, `data`, with blocks by name.

    `J["out", "in"]` is a plain array with the output component's shape followed by the input
    component's. A group, a list of names, a mask and `:` each count as one flat axis. Arithmetic,
    `.T` and `@` keep the names, and `jnp` functions take it as they would `data`.
    """

    @property
    def T(self) -> "ComponentMatrix":
        """The transpose, with the names of the rows and the columns exchanged."""
        return self._wrap(jnp.swapaxes(self._checked(), -1, -2), self._layouts[::-1])

    def __getitem__(self, key: Any) -> jax.Array:
        if not isinstance(key, tuple) or len(key) != 2:
            raise TypeError(
                f"A block needs a row and a column, as in `J['out', 'in']` or `J[:, 'in']`, got "
                f"{key!r}. For anything else index `.data`."
            )
        data = unsharded(self._checked(), axes=2)
        (rows, height), (columns, width) = map(_selected, self._layouts, key)
        return data[..., rows, :][..., columns].reshape(data.shape[:-2] + height + width)

    def __matmul__(self, other: Any) -> Any:
        rows, columns = self._layouts
        if isinstance(other, ComponentMatrix):
            _require_fit(columns, other._layouts[0])
            product = matmul(self._checked(), other._checked())
            return self._wrap(product, (rows, other._layouts[1]))
        if isinstance(other, ComponentArray):
            _require_fit(columns, other._layout)
            return _vector(matmul(self._checked(), other._checked()[..., None])[..., 0], rows)
        if not isinstance(other, OPERANDS):
            summed = labelled.axis_labels(other)[:1]
            return self._handed_to(other, [(), *summed] if summed else (), operator.matmul)
        product = matmul(self._checked(), other)
        return _vector(product, rows) if np.ndim(other) == 1 else product

    def __rmatmul__(self, other: Any) -> Any:
        if isinstance(other, ComponentArray):
            return self.T @ other
        if not isinstance(other, OPERANDS):
            return NotImplemented
        return _vector(matmul(other, self._checked()), self._layouts[1])

    def __repr__(self) -> str:
        rows, columns = (layout if layout.is_group else layout.shape for layout in self._layouts)
        return f"ComponentMatrix({describe(self._data)}\n  rows     {rows}\n  columns  {columns}\n)"

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.pickled(self)


def _selected(layout: Layout, key: Any) -> tuple[Any, tuple[int, ...]]:
    """The flat positions that `key` picks along one axis, and the shape that they take."""
    key = indexing.along_names(layout, key)
    if layout.numbered and getattr(key, "shape", None) == ():
        key = operator.index(key)  # As in a vector, one number is an item and no flat position.
    if indexing.is_name(layout, key):
        found, stretches = paths.locate(layout, key)
        if len(stretches) == 1:
            return slice(stretches[0].start, stretches[0].stop), found.shape
        return positions(stretches), found.shape
    if indexing.is_names(key):
        found, stretches = paths.subset(layout, key)
        return positions(stretches), found.shape
    if isinstance(key, slice) and key == slice(None):
        return key, layout.shape
    chosen = np.arange(layout.size)[key]
    return chosen.reshape(-1), chosen.shape


def _require_fit(left: Layout, right: Layout) -> None:
    """Names must agree, but an axis that came from a bare array has only a length."""
    if left.size != right.size or (left.is_group and right.is_group):
        require_alike(left, right)


def _vector(data: jax.Array, layout: Layout) -> Any:
    if layout.is_group:
        return ComponentArray._wrap(data, (layout,))
    return data.reshape(data.shape[:-1] + layout.shape)


def _flatten_with_keys(m: ComponentMatrix) -> tuple[tuple[tuple[Any, Any]], tuple[Layout, ...]]:
    return ((jax.tree_util.DictKey(storage.leaf_name(*m._layouts)), m._data),), m._layouts


jax.tree_util.register_pytree_with_keys(
    ComponentMatrix, _flatten_with_keys, ComponentMatrix._unflatten, ComponentMatrix._flatten
)
