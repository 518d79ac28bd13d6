"""Named vectors and matrices as short tables. Whatever the leaf is, printing does not raise."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxonehot._components import paths
from jaxonehot._components.base import Named, NamedVector
from jaxonehot._components.layout import Entry

_ROWS = 20
_VALUES = 6


def vector_repr(p: NamedVector) -> str:
    """A row for each of the first components."""
    entries = list(itertools.islice(p._layout.leaves(), _ROWS))
    data = p._data
    rows = [(entry.path, str(entry.layout.shape)) for entry in entries]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    readable = _is_readable(p)
    lines = [
        f"  {path:{widths[0]}}  {shape:{widths[1]}}  {_values(data, entry) if readable else ''}"
        for (path, shape), entry in zip(rows, entries, strict=True)
    ]
    if hidden := sum(1 for _ in p._layout.leaves()) - len(entries):
        lines.append(f"  ... and {hidden:,} more")
    return "\n".join([f"ComponentArray({_describe(data)}", *map(str.rstrip, lines), ")"])


def matrix_repr(matrix: Named) -> str:
    """The names on each axis, and the values in the top left corner under their labels."""
    rows, columns = (layout if layout.is_group else layout.shape for layout in matrix._layouts)
    lines = [f"rows     {rows}", f"columns  {columns}"]
    if _is_readable(matrix) and matrix.size:
        lines += _corner(matrix)
    body = (f"  {line}".rstrip() for line in lines)
    return "\n".join([f"ComponentMatrix({_describe(matrix._data)}", *body, ")"])


def _corner(matrix: Named) -> list[str]:
    *batch, height, width = matrix.shape
    first = (0,) * len(batch)
    values = np.asarray(matrix._data)[first][:_ROWS, :_VALUES]
    rows, columns = map(paths.labels_at, matrix._layouts, map(np.arange, values.shape))
    cells = [columns, *([_number(value.item()) for value in row] for row in values)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    margin = max(map(len, rows))
    more = ["..."] if width > _VALUES else []
    lines = [f"the first of a batch of {tuple(batch)}:"] if batch else []
    for label, row in zip(["", *rows], cells, strict=True):
        lines.append("  ".join([label.ljust(margin), *map(str.rjust, row, widths), *more]))
    if height > _ROWS:
        lines.append(f"... and {height - _ROWS:,} more")
    return lines


def _number(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _describe(data: Any) -> str:
    """The dtype and shape of a leaf, or the leaf itself if it is a placeholder."""
    if not isinstance(data, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
        return repr(data)
    text = f"{data.dtype}[{','.join(map(str, data.shape))}]"
    return f"traced {text}" if isinstance(data, jax.core.Tracer) else text


def _is_readable(named: Named) -> bool:
    data = named._data
    if isinstance(data, jax.core.Tracer) or not isinstance(data, np.ndarray | jax.Array):
        return False
    if isinstance(data, jax.Array) and (data.is_deleted() or not data.is_fully_addressable):
        return False
    sizes = tuple(layout.size for layout in named._layouts)
    fits = data.shape[-len(sizes) :] == sizes and type(named._layouts) is tuple
    return fits and (jax.dtypes.issubdtype(data.dtype, np.number) or data.dtype == np.bool_)


def _values(data: Any, entry: Entry) -> str:
    batch = data.shape[:-1]
    values = np.asarray(data)[..., entry.start : entry.stop]
    shown = np.asarray(values.flat[:_VALUES])
    if not batch and not entry.layout.shape:
        return np.array2string(shown.reshape(()), precision=4)
    text = np.array2string(shown, precision=4, max_line_width=200)
    return f"{text[:-1]} ...]" if values.size > _VALUES else text
