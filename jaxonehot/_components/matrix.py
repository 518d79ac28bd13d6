"""A matrix with names on both axes."""

import operator
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import indexing, labelled, paths, storage
from jaxonehot._components.array import ComponentArray
from jaxonehot._components.base import OPERANDS, Named, flatten, hold, in_order_of, reordered
from jaxonehot._components.layout import Layout
from jaxonehot._components.matching import require_alike, stretches_in
from jaxonehot._components.packing import as_jax_array
from jaxonehot._components.printing import matrix_repr
from jaxonehot._components.stretches import joined, matmul, positions, unsharded
from jaxonehot._components.values import lined_up


class ComponentMatrix(Named, rank=2):
    """One matrix, `data`, with names on both axes. `jacobian` and `hessian` return one.

    `J["out", "in"]` is a plain array with the output component's shape followed by the input
    component's. A group, a list of names, a mask and `:` each count as one flat axis. Arithmetic,
    `.T` and `@` keep the names, and `jnp` functions take it as they would `data`.

    Args:
        data: The values, as for `with_data`.
        rows: A `ComponentArray` whose names the rows get.
        columns: The same for the columns. By default `rows`.

    >>> H = joh.ComponentMatrix([[4.0, 0.0], [0.0, 0.25]], joh.ComponentArray(a=0.0, b=0.0))
    >>> H
    ComponentMatrix(float32[2,2]
      rows     (a: (), b: ())
      columns  (a: (), b: ())
         a     b
      a  4     0
      b  0  0.25
    )
    >>> float(H.inv().diagonal().map(jnp.sqrt).b)
    2.0
    """

    def __init__(
        self, data: Any, rows: ComponentArray, columns: ComponentArray | None = None
    ) -> None:
        vectors = rows, rows if columns is None else columns
        for vector in vectors:
            if not isinstance(vector, ComponentArray):
                raise TypeError(
                    f"A ComponentMatrix takes its names from ComponentArrays, got a "
                    f"{type(vector).__name__}. For a pytree use `ComponentArray.from_tree`."
                )
        layouts = tuple(vector._layout for vector in vectors)
        hold(self, ((_matrix_for(layouts, data),), layouts))

    def with_data(self, data: Any) -> Self:
        """The same names on other values.

        Args:
            data: An array whose last two axes have the matrix's shape. Or a `ComponentMatrix`, or
                a data frame that carries `labels()`, in any order, which is matched by name.
        """
        return self._like(_matrix_for(self._layouts, data))

    def labels(self) -> tuple[list[str], list[str]]:
        """A label for each row, and one for each column: `pd.DataFrame(H, *H.labels())`."""
        rows, columns = self._layouts
        return rows.labels(), columns.labels()

    def block(self, rows: Any, columns: Any = None) -> Self:
        """The block that keeps its names, where `H[rows, columns]` is a plain array.

        Each key is a name, a list of names, a mask or `slice(None)`. `columns` defaults to `rows`.

        >>> H = joh.hessian(lambda p: p @ p)(joh.ComponentArray(a=0.0, g={"u": 0.0, "v": 0.0}))
        >>> H.block("g").labels(), H.block(["a"], "g").shape
        ((['u', 'v'], ['u', 'v']), (1, 2))
        """
        down = _part(self._layouts[0], rows)
        across = _part(self._layouts[1], rows if columns is None else columns)
        data = _picked(self._checked(), down.stretches, across.stretches)
        return self._wrap(data, (down.layout, across.layout))

    def diagonal(self) -> Any:
        """The diagonal as a `ComponentArray`. The rows and columns must have the same names."""
        rows, columns = self._layouts
        _require_fit(rows, columns)
        diagonal = jnp.diagonal(unsharded(self._checked(), 2), axis1=-2, axis2=-1)
        return _vector(diagonal, rows if rows.is_group else columns)

    def inv(self) -> Self:
        """The inverse, whose rows have the names of the columns, and the other way round.

        As with `jnp.linalg.inv`, a singular matrix gives infinities, NaNs or huge numbers.
        """
        return self._wrap(jnp.linalg.inv(self._square("inv")), self._layouts[::-1])

    def solve(self, b: Any) -> Any:
        """The `x` for which `H @ x` is `b`, with the names of the columns.

        Args:
            b: A `ComponentArray` or a `ComponentMatrix` with the names of the rows; a vector as
                `ComponentArray.with_data` takes it; or a plain matrix, which gives a plain one.

        >>> p = joh.ComponentArray(a=1.0, b=2.0)
        >>> float(joh.hessian(lambda p: p @ p)(p).solve(p).b)
        1.0
        """
        matrix = self._square("solve")
        rows, columns = self._layouts
        if isinstance(b, Named):
            _require_fit(rows, b._layouts[0])
            values = b._checked()
        elif len(labelled.axis_labels(b)) == 2:
            values = reordered(b, [labelled.order(rows, labelled.axis_labels(b)[0]), None])
        else:
            values = jnp.asarray(lined_up(rows, b))
        is_vector = isinstance(b, ComponentArray) or values.ndim < 2
        sides = values[..., None] if is_vector else values
        if sides.shape[-2:-1] != (rows.size,):
            raise ValueError(
                f"`solve` needs a value for each of the {rows.size} rows, got shape {values.shape}."
            )
        solution = jnp.linalg.solve(matrix, unsharded(sides, 2))
        if isinstance(b, ComponentMatrix):
            return self._wrap(solution, (columns, b._layouts[1]))
        return _vector(solution[..., 0], columns) if is_vector else solution

    def _square(self, method: str) -> jax.Array:
        rows, columns = self._layouts
        if rows.size != columns.size:
            raise ValueError(
                f"`{method}` needs a square matrix, but this has the {rows.size} rows {rows} and "
                f"the {columns.size} columns {columns}. For least squares use `J.T @ J`."
            )
        return unsharded(self._checked(), 2)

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

    def __iter__(self) -> Iterator[Any]:
        """The rows, or the matrices of a batch. pandas takes only an iterable for a table."""
        data = self._checked()
        if data.ndim > 2:
            return map(self._like, data)
        return (_vector(row, self._layouts[1]) for row in data)

    def __repr__(self) -> str:
        return matrix_repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.pickled(self)


def _matrix_for(layouts: tuple[Layout, ...], value: Any) -> jax.Array:
    """The numbers of any matrix, in the order of `layouts`."""
    if isinstance(value, ComponentMatrix):
        stretches = map(_matched, value._layouts, layouts)
        return _picked(value._checked(), *stretches)
    if isinstance(value, ComponentArray):  # Its last batch axis gives the rows.
        value = joined(value._checked(), _matched(value._layout, layouts[1]))
    data = as_jax_array(in_order_of(layouts, value), "The data")
    shape = tuple(layout.size for layout in layouts)
    if data.shape[-2:] != shape:
        raise ValueError(
            f"The names cover a matrix of shape {shape}, so the data's last two axes must be as "
            f"long. Got shape {data.shape}."
        )
    return data


def _matched(source: Layout, layout: Layout) -> list[range]:
    if source.is_group and layout.is_group:
        return stretches_in(source, layout)
    _require_fit(source, layout)
    return [range(source.size)]


def _picked(data: Any, rows: list[range], columns: list[range]) -> jax.Array:
    strip = jnp.swapaxes(joined(data, columns), -1, -2)
    return jnp.swapaxes(joined(strip, rows), -1, -2)


def _part(layout: Layout, key: Any) -> paths.Component:
    """What `key` picks along one axis, with its names."""
    key = indexing.along_names(layout, key)
    if isinstance(key, slice) and key == slice(None):
        return paths.Component(layout, [range(layout.size)])
    if indexing.is_name(layout, key):
        return paths.locate(layout, key)
    if isinstance(key, np.ndarray) and key.dtype == np.bool_ and key.shape == (layout.size,):
        key = paths.labels_at(layout, np.flatnonzero(key))
    part = indexing.several(layout, key)
    if part is None:
        raise TypeError(
            f"`block` needs a name, a list of names, a known mask or slice(None), got {key!r}. "
            "For positions write `H[rows, columns]`."
        )
    return part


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
    ComponentMatrix, _flatten_with_keys, ComponentMatrix._unflatten, flatten
)
