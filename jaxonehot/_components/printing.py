"""A named vector as a short table."""

import itertools
from typing import Any

import jax
import numpy as np

from jaxonehot._components.base import NamedVector
from jaxonehot._components.layout import Entry

_ROWS = 20
_VALUES = 6


def vector_repr(p: NamedVector) -> str:
    """A row for each of the first components. Whatever the leaf is, this does not raise."""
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
    return "\n".join([f"ComponentArray({describe(data)}", *map(str.rstrip, lines), ")"])


def describe(data: Any) -> str:
    """The dtype and shape of a leaf, or the leaf itself if it is a placeholder."""
    if not isinstance(data, np.ndarray | jax.Array | jax.ShapeDtypeStruct):
        return repr(data)
    text = f"{data.dtype}[{','.join(map(str, data.shape))}]"
    return f"traced {text}" if isinstance(data, jax.core.Tracer) else text


def _is_readable(p: NamedVector) -> bool:
    data = p._data
    if isinstance(data, jax.core.Tracer) or not isinstance(data, np.ndarray | jax.Array):
        return False
    if isinstance(data, jax.Array) and (data.is_deleted() or not data.is_fully_addressable):
        return False
    fits = data.shape[-1:] == (p._layout.size,) and type(p._layouts) is tuple
    return fits and (jax.dtypes.issubdtype(data.dtype, np.number) or data.dtype == np.bool_)


def _values(data: Any, entry: Entry) -> str:
    batch = data.shape[:-1]
    values = np.asarray(data)[..., entry.start : entry.stop]
    shown = np.asarray(values.flat[:_VALUES])
    if not batch and not entry.layout.shape:
        return np.array2string(shown.reshape(()), precision=4)
    text = np.array2string(shown, precision=4, max_line_width=200)
    return f"{text[:-1]} ...]" if values.size > _VALUES else text
