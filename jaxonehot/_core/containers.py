"""From lists and other host containers to one NumPy array, without changing any value.

`np.asarray` alone would change values. It rounds 64-bit integers to make room for NaN, drops the
zone of a time, turns the 1 beside a string into "1", and can read a null category as another one.
The columns and tables of other libraries are read by `dataframes.py`.
"""

import collections
import datetime
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxonehot._core.dataframes import (
    is_container,
    is_from_pandas,
    is_polars_numbers,
    may_be_rounded,
    needs_reading,
    objects,
    read,
    to_array,
    to_list,
)

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_TEXT_AND_TIMES = (str, bytes, *_TIMES)
_SEQUENCES = (list, tuple, collections.deque, collections.UserList)
_ROWS = (list, range, collections.deque, collections.UserList)  # A tuple may be one value.


class UnequalRows(ValueError):
    """Nested rows form no array."""


def to_numpy(values: Any) -> np.ndarray:
    """`np.asarray(values)`, except that every value stays equal to what it was.

    Where no dtype can hold them all, the array holds Python objects. Masks are kept. In a list,
    tuples are an axis, unless the list holds text or times: then each is one value.

    >>> to_numpy([1, "1"]).tolist(), to_numpy([2**53 + 1, 0.5]).tolist()
    ([1, '1'], [9007199254740993, 0.5])
    >>> to_numpy([(1, 2)]).shape, to_numpy([(1, "a")]).shape
    ((1, 2), (1,))
    """
    if np.ma.isMaskedArray(values):
        return values
    if isinstance(values, _SEQUENCES):
        return _from_sequence(values)
    if is_from_pandas(values):
        return _from_pandas(values)
    if is_polars_numbers(values):
        # Polars chooses the dtype that NaN needs, and loses nothing unless it has to round.
        array = np.asarray(values)
        if not may_be_rounded(array):
            return array
    if is_container(values):
        return to_array(read(values))
    return np.asarray(values)


def is_missing(value: object) -> bool:
    """Whether `value` is one of the ways to write that there is none."""
    if value is None or value is np.ma.masked:
        return True
    if isinstance(value, float | np.floating | datetime.datetime | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is getattr(sys.modules.get("pandas"), "NA", None)


def flatten(
    items: Sequence[Any], shape: tuple[int, ...], *, ragged: bool = False
) -> tuple[Sequence[Any], tuple[int, ...]]:
    """Open the rows in `items`, an array of `shape`, at every depth. Tuples are not rows.

    With `ragged`, rows may differ in length or be missing, and the result is a vector.

    >>> flatten([["a", "b"], ["c", None]], (2,))
    (['a', 'b', 'c', None], (2, 2))
    >>> flatten([["a", "b"], None, ["c"]], (3,), ragged=True)
    (['a', 'b', 'c'], (3,))
    """
    while True:
        first = first_present(items)
        if not _is_row(first):
            return items, shape
        _check_rows(items, shape, len(first), ragged)
        rows = map(_row_items, filter(_is_row, items))
        items = list(itertools.chain.from_iterable(rows))
        shape = (len(items),) if ragged else (*shape, len(first))


def first_present(values: Iterable[Any]) -> Any:
    """The first value that is not missing, or None."""
    return next(itertools.filterfalse(is_missing, values), None)


def _is_row(value: object) -> bool:
    return isinstance(value, _ROWS) or getattr(value, "ndim", 0) > 0 or is_container(value)


def _row_items(row: Any) -> Sequence[Any]:
    if isinstance(row, _ROWS):
        return row
    return to_list(read(row))


def _check_rows(rows: Sequence[Any], shape: tuple[int, ...], width: int, ragged: bool) -> None:
    for number, row in enumerate(rows):
        if _is_row(row):
            if ragged or len(row) == width:
                continue
            found = f"has length {len(row)}"
        else:
            if ragged and is_missing(row):
                continue
            found = f"is {row!r:.80}"
        position = list(map(int, np.unravel_index(number, shape)))
        raise UnequalRows(
            f"the first row has length {width} and the one at position {position} {found}"
        )


def _from_pandas(values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype == object and array.ndim == 2:
        # Its columns may have been rounded before they became objects.
        return np.asarray(values.astype(object))
    if array.dtype.kind == "f" and may_be_rounded(array):
        return _exact_if_integers(array, np.asarray(values.astype(object)))
    return array


def _from_sequence(values: Sequence[Any]) -> np.ndarray:
    """Let NumPy convert `values`, and then undo each way in which it may have changed them."""
    kinds = _leaf_types(values)
    if any(issubclass(kind, _TEXT_AND_TIMES) for kind in kinds):
        return _from_labels(values)
    if any(map(needs_reading, kinds)):
        return _from_rows([to_numpy(row) for row in values])
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UnequalRows("the rows differ in length") from error
    if array.dtype.kind in "SU":  # Rows that are arrays of text, perhaps beside rows of numbers.
        return np.array(values, object)
    if array.dtype.kind in "mMO" and np.ndarray in kinds and _has_mixed_times(values):
        return _from_labels(values)
    if array.dtype.kind == "f" and may_be_rounded(array):
        return _exact_if_integers(array, np.array(values, object))
    if array.dtype.kind == "f" and kinds and all(issubclass(k, int | np.integer) for k in kinds):
        return array.astype(np.int64)  # NumPy makes floats of signed integers beside a uint64.
    return array


def _from_labels(values: Sequence[Any]) -> np.ndarray:
    """An array in which each tuple is one value, and no value is converted to fit the others."""
    items, shape = flatten(values, (len(values),))
    kinds = set(map(type, items))
    if kinds == {np.datetime64} or kinds == {np.timedelta64}:
        array = np.array(items)
        # The finest of several units may be too fine for the furthest time, which then wraps.
        if all(_is_kept(item, stored) for item, stored in zip(items, array, strict=True)):
            return array.reshape(shape)
    return objects(items).reshape(shape)


def _is_kept(time: Any, stored: Any) -> bool:
    """Whether `time` is still the same after it was `stored` in another unit."""
    return time.dtype == stored.dtype or np.isnat(time) or stored.astype(time.dtype) == time


def _has_mixed_times(values: Sequence[Any]) -> bool:
    """Whether an array of times lies beside another dtype, so that NumPy would convert one."""
    dtypes = {getattr(leaf, "dtype", None) for leaf in _leaves(values)}
    return len(dtypes) > 1 and any(getattr(dtype, "kind", None) in ("m", "M") for dtype in dtypes)


def _leaves(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, _SEQUENCES):
            yield from _leaves(item)
        else:
            yield item


def _from_rows(rows: list[np.ndarray]) -> np.ndarray:
    """Stack rows that have been read one by one, and keep their masks."""
    # Indexing with () turns an array that has no axes into a scalar.
    array = _from_sequence([np.asarray(row)[()] for row in rows])
    if any(map(np.ma.isMaskedArray, rows)):
        return np.ma.array(array, mask=[np.ma.getmaskarray(row) for row in rows])
    return array


def _leaf_types(items: Sequence[Any]) -> set[type]:
    """The types of all that nested sequences hold."""
    kinds = set(map(type, items))
    nested = {kind for kind in kinds if issubclass(kind, _SEQUENCES)}
    if not nested:
        return kinds
    rows = itertools.compress(items, map(nested.__contains__, map(type, items)))
    return (kinds - nested) | _leaf_types(list(itertools.chain.from_iterable(rows)))


def _exact_if_integers(floats: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Choose the `exact` Python objects if one is an integer, which `floats` may have rounded."""
    if any(isinstance(value, int | np.integer) for value in exact.flat):
        return exact
    return floats
