"""The forms that every container is read into, and their way to a list or to one array."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

NULL = -1
"""The code of a missing value, and the length of a missing list."""

# Below this a float64 holds every integer. As a NumPy scalar it does not overflow narrow dtypes.
_EXACT = np.float64(2**53)


@dataclasses.dataclass(frozen=True)
class Coded:
    """The array `values[codes]`, where the code `NULL` is a missing value.

    `values` is a vector. It may hold a value twice, or one that no code names.
    """

    codes: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Lists:
    """A column of lists: the length of each or `NULL`, and all their items in one column."""

    lengths: np.ndarray
    items: "Form"

    def split(self, items: Sequence[Any] | np.ndarray) -> list[Any]:
        """Cut `items`, which are as many as `self.items`, into the lists."""
        ends = np.maximum(self.lengths, 0).cumsum()
        return [
            None if length == NULL else items[end - length : end]
            for length, end in zip(self.lengths.tolist(), ends.tolist(), strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns side by side, each with its own type."""

    columns: list["Form"]
    length: int


Form: TypeAlias = np.ndarray | Coded | Lists | Table


def objects(values: Iterable[object]) -> np.ndarray:
    """A vector of `values` as they are. Unlike `np.array`, it makes no axis of a tuple."""
    return np.fromiter(values, object)


def with_nulls(present: np.ndarray, values: np.ndarray) -> Coded:
    """An array that has `values` where it is `present`, in order, and is missing elsewhere."""
    codes = present.cumsum().reshape(present.shape) - 1
    return Coded(np.where(present, codes, NULL), values)


def select(column: Form, codes: np.ndarray) -> Coded:
    """`column[codes]`, where the code `NULL` is a missing value."""
    if isinstance(column, Coded):
        return Coded(np.append(column.codes, NULL)[codes], column.values)
    return Coded(codes, to_array(column))


def records(fields: Sequence[Form], present: np.ndarray) -> np.ndarray:
    """A tuple for each row of the columns `fields`, or None where the row is not `present`."""
    rows = objects(map(tuple, to_list(Table(list(fields), present.size))))
    rows[~present.ravel()] = None
    return rows.reshape(present.shape)


def to_list(form: Form) -> list[Any]:
    """Nested lists of the values, each of its own type, and None for those that are missing."""
    if isinstance(form, Lists):
        return form.split(to_list(form.items))
    if isinstance(form, Table):
        if not form.columns:
            return [[] for _ in range(form.length)]
        return list(map(list, zip(*map(to_list, form.columns), strict=True)))
    if isinstance(form, Coded):
        return _take(_boxed(form.values), form.codes, None).tolist()
    if form.dtype.kind in "mM":
        return _boxed(form).tolist()
    return form.tolist()


def to_array(form: Form) -> np.ndarray:
    """One array of values that equal those of `form`.

    As in the libraries' own conversions, numbers become floats to make room for NaN or for each
    other, and a column of lists is a vector of arrays. Where that would round, they are objects.
    """
    if isinstance(form, Lists):
        return objects(form.split(to_array(form.items)))
    if isinstance(form, Table):
        return _stack(form)
    if isinstance(form, Coded):
        return _decode(form)
    return form


def may_be_rounded(array: np.ndarray) -> bool:
    """Whether `array` holds numbers so large that a float64 cannot tell neighbours apart."""
    return array.dtype.kind in "iuf" and bool(((array >= _EXACT) | (array <= -_EXACT)).any())


def _decode(coded: Coded) -> np.ndarray:
    values = coded.values
    if not (coded.codes == NULL).any():
        return values[coded.codes]
    if values.dtype.kind in "mM":
        return _take(values, coded.codes, "NaT")
    if values.dtype.kind == "f":
        return _take(values, coded.codes, np.nan)
    if values.dtype.kind in "iu" and not may_be_rounded(values):
        return _take(values.astype(np.float64), coded.codes, np.nan)
    return _take(_boxed(values), coded.codes, None)


def _stack(table: Table) -> np.ndarray:
    columns = [to_array(column) for column in table.columns]
    if columns and _share_a_dtype(columns):
        return np.stack(columns, axis=1)
    stacked = np.empty((table.length, len(columns)), object)
    for number, (form, column) in enumerate(zip(table.columns, columns, strict=True)):
        has_rows = isinstance(form, Lists) or column.ndim > 1  # Each of them stays an array.
        stacked[:, number] = objects(column if has_rows else to_list(form))
    return stacked


def _share_a_dtype(columns: list[np.ndarray]) -> bool:
    """Whether `np.stack` would keep every value."""
    if any(column.ndim != 1 for column in columns):
        return False
    dtypes = {column.dtype for column in columns}
    if len(dtypes) == 1:
        return True
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        return False
    integers = [column for column in columns if column.dtype.kind in "iu"]
    return np.result_type(*dtypes).kind != "f" or not any(map(may_be_rounded, integers))


def _take(values: np.ndarray, codes: np.ndarray, missing: object) -> np.ndarray:
    # `NULL` is -1, so it reads the value that is added at the end.
    return np.append(values, np.array(missing, values.dtype))[codes]


def _boxed(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "mM":
        # `astype` would turn nanoseconds into bare integers.
        return objects(array.flat).reshape(array.shape)
    return array.astype(object, copy=False)
