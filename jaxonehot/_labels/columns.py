"""Read labels from any container, and decide which of them are the same."""

import collections
import itertools
import math
import sys
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonehot._encoding.base import Encoding

_PLAIN = frozenset({str, int, bool})
_CHUNK = 1 << 14


class Column(NamedTuple):
    """An array of labels, as `labels[codes]`, so that Python sees each distinct one once.

    `labels` are canonical. `None` is a missing value, and a label may be listed twice or unused.
    """

    codes: np.ndarray
    labels: list[Any]


def canonical(value: Any) -> Any:
    """`value` as a plain Python label, or `None` if it is missing."""
    if value is None or type(value) in _PLAIN:
        return value
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, tuple):
        return tuple(map(canonical, value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _time(value)
    if value is np.ma.masked or value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if hasattr(value, "as_py"):  # An Arrow scalar, which equals no Python value.
        return canonical(value.as_py())
    if getattr(value, "ndim", None) == 0:
        item = value.item()
        value = canonical(item) if isinstance(item, bytes) else item
    if _is_row(value) or not isinstance(value, Hashable):
        raise TypeError(
            f"{value!r:.80} cannot be a label. Use a string, a number or a tuple of them."
        )
    return None if value != value else value


def read_column(values: Any, *, flat: bool = False) -> Column:
    """Factorise `values`. With `flat` the shape is dropped, so that rows may differ in length."""
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            "Labels are read on the host, and these are traced. Encode them before jax.jit."
        )
    if isinstance(values, Encoding):
        raise TypeError(
            f"A {type(values).__name__} is encoded already, and holds no labels. "
            "For its ids use x.indices, and for its labels onecold(x, labels)."
        )
    if isinstance(values, Mapping | set | frozenset):
        raise TypeError(f"Labels must come in order, got a {type(values).__name__}. Pass a list.")
    if _factorizes_itself(values):
        codes, labels = values.factorize()  # A missing value has code -1.
        if codes.min(initial=0) < 0:
            codes = np.where(codes < 0, len(labels), codes)
        return Column(codes, [*_canonical_list(np.asarray(labels, object).tolist()), None])
    if _is_array(values):
        return _read_array(_to_numpy(values), flat)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return Column(np.zeros((), np.intp), [canonical(values)])
    items = values if isinstance(values, list) else list(values)
    return _read_items(items, (len(items),), flat)


def is_frame(values: Any) -> bool:
    """Whether `values` is a data frame."""
    return hasattr(values, "columns") and _is_array(values)


def first_position(where: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(map(int, np.unravel_index(where.argmax(), where.shape)))


def _time(value: Any) -> Any:
    if np.isnat(value):
        return None
    if not isinstance(value.item(), int):
        return value.item()
    # Python's types stop at microseconds, and NumPy gives a bare integer for any finer unit.
    coarse = value.astype(f"{value.dtype.kind}8[us]")
    return coarse.item() if coarse == value else value


def _is_array(values: Any) -> bool:
    return hasattr(values, "__array__")


def _is_row(value: Any) -> bool:
    return isinstance(value, list | range) or getattr(value, "ndim", 0) > 0


def _factorizes_itself(values: Any) -> bool:
    """True of pandas' categorical, nullable and Arrow columns, which NumPy would box or round.

    Not of its Python strings: it compares those only as far as their first NUL.
    """
    return (
        hasattr(values, "factorize")
        and not isinstance(values.dtype, np.dtype)
        and getattr(values.dtype, "storage", None) != "python"
        and not getattr(getattr(values.dtype, "pyarrow_dtype", None), "num_fields", 0)
    )


def _to_numpy(values: Any) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.array(None), values.data.astype(object))
    if is_frame(values) and hasattr(values, "astype"):
        values = values.astype(object)  # A common dtype would round large integers.
    array = np.asarray(values)
    if array.dtype.kind == "f" and array.ndim == 1 and hasattr(values, "null_count"):
        # Arrow and Polars would round them too, to make room for NaN.
        listed = values.to_pylist() if hasattr(values, "to_pylist") else values.to_list()
        return np.array(listed, object)
    return array


def _to_list(values: Any) -> Any:
    if not _is_array(values):
        return values
    array = _to_numpy(values)
    return list(array) if array.dtype.kind in "mM" else array.tolist()


def _read_array(array: np.ndarray, flat: bool) -> Column:
    shape, array = array.shape, array.ravel()
    if array.dtype.kind in "biufmM":
        distinct, codes = np.unique(array, return_inverse=True)
        return Column(codes.reshape(shape), _canonical_list(_to_list(distinct)))
    if array.dtype.kind not in "SU":
        return _read_items(array.tolist(), shape, flat)
    # In chunks, so that the Python strings are freed while they are still in the cache.
    chunks = (array[start : start + _CHUNK].tolist() for start in range(0, array.size, _CHUNK))
    return _factorize(itertools.chain.from_iterable(chunks), shape)


def _read_items(items: list[Any], shape: tuple[int, ...], flat: bool) -> Column:
    while items and _is_row(items[0]):
        _check_rows(items, shape, equal=not flat)
        width = len(items[0])
        items = list(itertools.chain.from_iterable(map(_to_list, items)))
        shape = (len(items),) if flat else (*shape, width)
    try:
        return _factorize(items, shape)
    except TypeError:  # Something is unhashable: a scalar array, or else no label at all.
        items = _canonical_list(items)
    return _factorize(items, shape)


def _check_rows(rows: list[Any], shape: tuple[int, ...], equal: bool) -> None:
    for number, row in enumerate(rows):
        if not _is_row(row) or (equal and len(row) != len(rows[0])):
            found = f"has length {len(row)}" if _is_row(row) else f"is {row!r:.80}"
            position = list(map(int, np.unravel_index(number, shape)))
            raise ValueError(
                f"Labels must form an array, but the first row has length {len(rows[0])} and the "
                f"one at position {position} {found}. Pad the rows with None, or encode each "
                "one and join them with MultiHot.from_rows."
            )


def _factorize(items: Iterable[Any], shape: tuple[int, ...]) -> Column:
    # A new key takes the next number, so the whole pass runs in C.
    seen: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(seen.__getitem__, items), np.intp, math.prod(shape))
    return Column(codes.reshape(shape), _canonical_list(list(seen)))


def _canonical_list(values: list[Any]) -> list[Any]:
    return values if _PLAIN.issuperset(map(type, values)) else list(map(canonical, values))
