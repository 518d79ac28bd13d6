"""A matrix with names on both axes."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components import storage
from jaxonehot._components.array import ComponentArray
from jaxonehot._components.base import (
    OPERANDS,
    SHOWN_ROWS,
    SHOWN_VALUES,
    NamedArray,
    describe_leaf,
    get_flattened,
    in_order_of,
    is_readable,
    reordered,
    set_flattened,
)
from jaxonehot._components.flat_arrays import (
    as_jax_array,
    flat_positions,
    matmul,
    take_slices,
    unsharded,
)
from jaxonehot._components.indexing import along_names, is_name, is_names, several_components
from jaxonehot._components.layout import (
    Component,
    Layout,
    get_component,
    labels_at,
    select_components,
)
from jaxonehot._components.matching import (
    foreign_labels,
    is_reordered,
    label_order,
    require_alike,
    slices_in,
)
from jaxonehot._components.trees import lined_up


class ComponentMatrix(NamedArray, rank=2):
    """One matrix, `data`, with names on both axes. `jacobian` and `hessian` return one.

    `J["out", "in"]` is a plain array with the output component's shape followed by the input
    component's. A group, a list of names, a mask and `:` each count as one flat axis. Arithmetic,
    `.T` and `@` keep the names, and raise if they disagree. `jnp` functions take the matrix as they
    would `data`. A labelled table is matched on both axes, as in `ComponentArray.with_data`.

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
        set_flattened(self, ((_matrix_for(layouts, data),), layouts))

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
        down = _component_along(self._layouts[0], rows)
        across = _component_along(self._layouts[1], rows if columns is None else columns)
        data = _take_block(self._checked(), down.slices, across.slices)
        return self._wrap(data, (down.layout, across.layout))

    def diagonal(self) -> Any:
        """The diagonal as a `ComponentArray`. The rows and columns must have the same names."""
        rows, columns = self._layouts
        _require_fit(rows, columns)
        diagonal = jnp.diagonal(unsharded(self._checked(), 2), axis1=-2, axis2=-1)
        return _as_vector(diagonal, rows if rows.is_group else columns)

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
        if isinstance(b, NamedArray):
            _require_fit(rows, b._layouts[0])
            values = b._checked()
        elif len(foreign_labels(b)) == 2:
            values = reordered(b, [label_order(rows, foreign_labels(b)[0]), None])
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
        return _as_vector(solution[..., 0], columns) if is_vector else solution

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
        (rows, height), (columns, width) = map(_positions_along, self._layouts, key)
        return data[..., rows, :][..., columns].reshape(data.shape[:-2] + height + width)

    def __matmul__(self, other: Any) -> Any:
        rows, columns = self._layouts
        if isinstance(other, ComponentMatrix):
            _require_fit(columns, other._layouts[0])
            product = matmul(self._checked(), other._checked())
            return self._wrap(product, (rows, other._layouts[1]))
        if isinstance(other, ComponentArray):
            _require_fit(columns, other._layout)
            return _as_vector(matmul(self._checked(), other._checked()[..., None])[..., 0], rows)
        if not isinstance(other, OPERANDS):
            summed = foreign_labels(other)[:1]
            return self._with_foreign(other, [(), *summed] if summed else (), operator.matmul)
        product = matmul(self._checked(), other)
        return _as_vector(product, rows) if np.ndim(other) == 1 else product

    def __rmatmul__(self, other: Any) -> Any:
        if isinstance(other, ComponentArray):
            return self.T @ other
        if not isinstance(other, OPERANDS):
            return NotImplemented
        return _as_vector(matmul(other, self._checked()), self._layouts[1])

    def __iter__(self) -> Iterator[Any]:
        """The rows, or the matrices of a batch. pandas takes only an iterable for a table."""
        data = self._checked()
        if data.ndim > 2:
            return map(self._like, data)
        return (_as_vector(row, self._layouts[1]) for row in data)

    def __repr__(self) -> str:
        return _matrix_repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.pickled(self)


def require_one_order(parts: Sequence[Any], axis: int | None) -> None:
    """Raise if matrices that are joined along one axis have their names shuffled along another."""
    matrices = [part for part in parts if isinstance(part, ComponentMatrix)]
    for first, second in itertools.pairwise(matrices):
        for named_axis, mine, theirs in zip((-2, -1), first._layouts, second._layouts, strict=True):
            is_joined = axis in (None, named_axis, named_axis + first.ndim)
            if not is_joined and is_reordered(mine, theirs):
                require_alike(mine, theirs)


def _matrix_for(layouts: tuple[Layout, ...], value: Any) -> jax.Array:
    """The numbers of any matrix, in the order of `layouts`."""
    if isinstance(value, ComponentMatrix):
        slices = map(_matching_slices, value._layouts, layouts)
        return _take_block(value._checked(), *slices)
    if isinstance(value, ComponentArray):  # Its last batch axis gives the rows.
        value = take_slices(value._checked(), _matching_slices(value._layout, layouts[1]))
    data = as_jax_array(in_order_of(layouts, value), "The data")
    shape = tuple(layout.size for layout in layouts)
    if data.shape[-2:] != shape:
        raise ValueError(
            f"The names cover a matrix of shape {shape}, so the data's last two axes must be as "
            f"long. Got shape {data.shape}."
        )
    return data


def _matching_slices(source: Layout, layout: Layout) -> list[range]:
    """Where the elements of `layout` lie along an axis with the names `source`."""
    if source.is_group and layout.is_group:
        return slices_in(source, layout)
    _require_fit(source, layout)
    return [range(source.size)]


def _take_block(data: Any, rows: list[range], columns: list[range]) -> jax.Array:
    strip = jnp.swapaxes(take_slices(data, columns), -1, -2)
    return jnp.swapaxes(take_slices(strip, rows), -1, -2)


def _component_along(layout: Layout, key: Any) -> Component:
    """What `key` picks along one axis, with its names."""
    key = along_names(layout, key)
    if isinstance(key, slice) and key == slice(None):
        return Component(layout, [range(layout.size)])
    if is_name(layout, key):
        return get_component(layout, key)
    if isinstance(key, np.ndarray) and key.dtype == np.bool_ and key.shape == (layout.size,):
        key = labels_at(layout, np.flatnonzero(key))
    part = several_components(layout, key)
    if part is None:
        raise TypeError(
            f"`block` needs a name, a list of names, a known mask or slice(None), got {key!r}. "
            "For positions write `H[rows, columns]`."
        )
    return part


def _positions_along(layout: Layout, key: Any) -> tuple[Any, tuple[int, ...]]:
    """The flat positions that `key` picks along one axis, and the shape that they take."""
    key = along_names(layout, key)
    if layout.numbered and getattr(key, "shape", None) == ():
        key = operator.index(key)  # As in a vector, one number is an item and no flat position.
    if is_name(layout, key):
        found, slices = get_component(layout, key)
        if len(slices) == 1:
            return slice(slices[0].start, slices[0].stop), found.shape
        return flat_positions(slices), found.shape
    if is_names(key):
        found, slices = select_components(layout, key)
        return flat_positions(slices), found.shape
    if isinstance(key, slice) and key == slice(None):
        return key, layout.shape
    chosen = np.arange(layout.size)[key]
    return chosen.reshape(-1), chosen.shape


def _require_fit(left: Layout, right: Layout) -> None:
    """Names must agree, but an axis that came from a bare array has only a length."""
    if left.size != right.size or (left.is_group and right.is_group):
        require_alike(left, right)


def _as_vector(data: jax.Array, layout: Layout) -> Any:
    """`data` with these names, or in its own shape if the axis came from a bare array."""
    if layout.is_group:
        return ComponentArray._wrap(data, (layout,))
    return data.reshape(data.shape[:-1] + layout.shape)


def _matrix_repr(matrix: NamedArray) -> str:
    """The names on each axis, and the values in the top left corner under their labels."""
    rows, columns = (layout if layout.is_group else layout.shape for layout in matrix._layouts)
    lines = [f"rows     {rows}", f"columns  {columns}"]
    if is_readable(matrix) and matrix.size:
        lines += _corner(matrix)
    body = (f"  {line}".rstrip() for line in lines)
    return "\n".join([f"ComponentMatrix({describe_leaf(matrix._data)}", *body, ")"])


def _corner(matrix: NamedArray) -> list[str]:
    *batch, height, width = matrix.shape
    first = (0,) * len(batch)
    values = np.asarray(matrix._data)[first][:SHOWN_ROWS, :SHOWN_VALUES]
    rows, columns = map(labels_at, matrix._layouts, map(np.arange, values.shape))
    cells = [columns, *([_number(value.item()) for value in row] for row in values)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    margin = max(map(len, rows))
    more = ["..."] if width > SHOWN_VALUES else []
    lines = [f"the first of a batch of {tuple(batch)}:"] if batch else []
    for label, row in zip(["", *rows], cells, strict=True):
        lines.append("  ".join([label.ljust(margin), *map(str.rjust, row, widths), *more]))
    if height > SHOWN_ROWS:
        lines.append(f"... and {height - SHOWN_ROWS:,} more")
    return lines


def _number(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _flatten_with_keys(m: ComponentMatrix) -> tuple[tuple[tuple[Any, Any]], tuple[Layout, ...]]:
    return ((jax.tree_util.DictKey(storage.leaf_name(*m._layouts)), m._data),), m._layouts


jax.tree_util.register_pytree_with_keys(
    ComponentMatrix, _flatten_with_keys, ComponentMatrix._unflatten, get_flattened
)
