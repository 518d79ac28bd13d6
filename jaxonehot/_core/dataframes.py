"""Reading the columns and tables of pandas, Arrow and Polars.

`read` turns any of them into `Contents`: one of a few forms that are made of NumPy arrays and lose
nothing. All other code works on those forms, or on what `to_array` and `to_list` make of them.

    pa.array([1.5, 2.5])            array([1.5, 2.5])
    pa.array(["a", None, "a"])      CodedColumn(codes=[0, -1, 0], values=["a"])
    pa.array([[1, 2], None, [3]])   ListColumn(lengths=[2, -1, 1], items=array([1, 2, 3]))
    pa.table({"x": [1], "y": [2]})  Frame(columns=[array([1]), array([2])], length=1)

No library is imported until one of its objects arrives.
"""

import dataclasses
import functools
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa


NULL = -1
"""The code of a missing value, and the length of a missing list."""

# Below this a float64 holds every integer. As a NumPy scalar it does not overflow narrow dtypes.
_EXACT = np.float64(2**53)


@dataclasses.dataclass(frozen=True)
class CodedColumn:
    """The array `values[codes]`, where the code `NULL` is a missing value.

    `values` is a vector. It may hold a value twice, or one that no code names.
    """

    codes: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class ListColumn:
    """A column of lists: the length of each or `NULL`, and all their items in one column."""

    lengths: np.ndarray
    items: "Contents"

    def split(self, items: Sequence[Any] | np.ndarray) -> list[Any]:
        """Cut `items`, which are as many as `self.items`, into the lists."""
        ends = np.maximum(self.lengths, 0).cumsum()
        return [
            None if length == NULL else items[end - length : end]
            for length, end in zip(self.lengths.tolist(), ends.tolist(), strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class Frame:
    """Columns side by side, each with its own type."""

    columns: list["Contents"]
    length: int


Contents: TypeAlias = np.ndarray | CodedColumn | ListColumn | Frame


def objects(values: Iterable[object]) -> np.ndarray:
    """A vector of `values` as they are. Unlike `np.array`, it makes no axis of a tuple."""
    return np.fromiter(values, object)


def _with_nulls(present: np.ndarray, values: np.ndarray) -> CodedColumn:
    """An array that has `values` where it is `present`, in order, and is missing elsewhere."""
    codes = present.cumsum().reshape(present.shape) - 1
    return CodedColumn(np.where(present, codes, NULL), values)


def _select(column: Contents, codes: np.ndarray) -> CodedColumn:
    """`column[codes]`, where the code `NULL` is a missing value."""
    if isinstance(column, CodedColumn):
        return CodedColumn(np.append(column.codes, NULL)[codes], column.values)
    return CodedColumn(codes, to_array(column))


def _records(fields: Sequence[Contents], present: np.ndarray) -> np.ndarray:
    """A tuple for each row of the columns `fields`, or None where the row is not `present`."""
    rows = objects(map(tuple, to_list(Frame(list(fields), present.size))))
    rows[~present.ravel()] = None
    return rows.reshape(present.shape)


def to_list(contents: Contents) -> list[Any]:
    """Nested lists of the values, each of its own type, and None for those that are missing."""
    if isinstance(contents, ListColumn):
        return contents.split(to_list(contents.items))
    if isinstance(contents, Frame):
        if not contents.columns:
            return [[] for _ in range(contents.length)]
        return list(map(list, zip(*map(to_list, contents.columns), strict=True)))
    if isinstance(contents, CodedColumn):
        return _take(_boxed(contents.values), contents.codes, None).tolist()
    if contents.dtype.kind in "mM":
        return _boxed(contents).tolist()
    return contents.tolist()


def to_array(contents: Contents) -> np.ndarray:
    """One array of values that equal those of `contents`.

    As in the libraries' own conversions, numbers become floats to make room for NaN or for each
    other, and a column of lists is a vector of arrays. Where that would round, they are objects.
    """
    if isinstance(contents, ListColumn):
        return objects(contents.split(to_array(contents.items)))
    if isinstance(contents, Frame):
        return _stack(contents)
    if isinstance(contents, CodedColumn):
        return _decode(contents)
    return contents


def may_be_rounded(array: np.ndarray) -> bool:
    """Whether `array` holds numbers so large that a float64 cannot tell neighbours apart."""
    return array.dtype.kind in "iuf" and bool(((array >= _EXACT) | (array <= -_EXACT)).any())


def _decode(coded: CodedColumn) -> np.ndarray:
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


def _stack(table: Frame) -> np.ndarray:
    columns = [to_array(column) for column in table.columns]
    if columns and _share_a_dtype(columns):
        return np.stack(columns, axis=1)
    stacked = np.empty((table.length, len(columns)), object)
    for number, (contents, column) in enumerate(zip(table.columns, columns, strict=True)):
        has_rows = (
            isinstance(contents, ListColumn) or column.ndim > 1
        )  # Each of them stays an array.
        stacked[:, number] = objects(column if has_rows else to_list(contents))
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


# Telling the libraries' objects apart, and reading them.


# These types are listed by name, since not every version of the libraries has them.
_POLARS_WIDE_INTEGERS = ("Int128", "UInt128")
_ARROW_LISTS = (
    "ListType",
    "LargeListType",
    "FixedSizeListType",
    "ListViewType",
    "LargeListViewType",
)


def is_container(values: object) -> bool:
    """Whether `values` is a table, or a column of pandas, Arrow or Polars."""
    return _is_container_type(type(values))


def is_table(values: object) -> bool:
    """Whether `values` is a data frame, or an Arrow table or record batch."""
    return _is_table_type(type(values))


def needs_reading(kind: type) -> bool:
    """Whether NumPy could lose something of a row of this type, if it met one in a list."""
    return _is_container_type(kind) or issubclass(kind, np.ma.MaskedArray)


def is_from_pandas(values: Any) -> bool:
    """Whether `values` is a column or frame that pandas converts well without Arrow's help."""
    kind: type = type(values)
    if _library_of_column(kind) == "pandas":
        if _wraps_arrow(values):
            return str(values.dtype).startswith(("date32", "date64"))  # They become `date`s.
        return not _is_index_with_gaps(values)
    if not _is_a(kind, "pandas", "DataFrame"):
        return False
    # pandas would make dicts of Arrow's structs.
    arrow_types = [getattr(dtype, "pyarrow_dtype", None) for dtype in values.dtypes]
    return not any(getattr(arrow_type, "num_fields", 0) for arrow_type in arrow_types)


def is_polars_numbers(values: Any) -> bool:
    """Whether `values` is a Polars column or frame that holds only numbers of NumPy's kinds."""
    if _is_a(type(values), "polars", "DataFrame"):
        return bool(values.width) and all(map(_is_polars_number, values.dtypes))
    if not _is_a(type(values), "polars", "Series"):
        return False
    kind = values.dtype
    while isinstance(kind, sys.modules["polars"].Array):
        kind = kind.inner
    return _is_polars_number(kind)


def column_names(table: Any) -> list[Hashable]:
    """The names by which `table[name]` gives a column."""
    if _is_a(type(table), "pyarrow", "Table", "RecordBatch"):
        return table.column_names
    return list(table.columns)


def read(values: Any) -> Contents:
    """The contents of a container, or of anything else that converts to a NumPy array."""
    if isinstance(values, np.ndarray):
        return _read_numpy(values)
    if is_table(values):
        return Frame([read(column) for column in _columns(values)], len(values))
    kind: type = type(values)
    match _library_of_column(kind):
        case "pandas":
            return _read_pandas(values)
        case "pyarrow":
            return _read_arrow(values)
        case "polars":
            return _read_polars(values)
    return np.asarray(values)


def _is_a(kind: type, library: str, *names: str) -> bool:
    # If a library is not loaded, no value can be one of its objects.
    module = sys.modules.get(library)
    return any(issubclass(kind, getattr(module, name, ())) for name in names)


def _is_polars_number(kind: "pl.DataType") -> bool:
    is_number = kind.is_integer() or kind.is_float() or str(kind) == "Boolean"
    return is_number and str(kind) not in _POLARS_WIDE_INTEGERS


def _is_container_type(kind: type) -> bool:
    return _is_table_type(kind) or _library_of_column(kind) is not None


def _is_table_type(kind: type) -> bool:
    # The class is asked, since a pandas column offers each entry of its index as an attribute.
    return hasattr(kind, "columns") and hasattr(kind, "__array__")


@functools.lru_cache
def _library_of_column(kind: type) -> str | None:
    if _is_a(kind, "pandas", "Series", "Index"):
        return "pandas"
    if _is_a(kind, "pandas.api.extensions", "ExtensionArray"):
        return "pandas"
    if _is_a(kind, "pyarrow", "Array", "ChunkedArray"):
        return "pyarrow"
    if _is_a(kind, "polars", "Series"):
        return "polars"
    return None


def _columns(table: Any) -> list[Any]:
    # pandas and Arrow allow two columns of one name, so theirs are taken by position.
    if _is_a(type(table), "pandas", "DataFrame"):
        return [column for _, column in table.items()]
    if _is_a(type(table), "pyarrow", "Table", "RecordBatch"):
        return table.columns
    return [table[name] for name in table.columns]


def _read_numpy(array: np.ndarray) -> Contents:
    if array.dtype.names:
        fields = [_read_numpy(array[name].reshape(-1)) for name in array.dtype.names]
        return _records(fields, np.ones(array.shape, bool))
    if np.ma.isMaskedArray(array):
        present = ~np.ma.getmaskarray(array)
        return _with_nulls(present, np.asarray(array)[present])
    return np.asarray(array)


def _wraps_arrow(column: "pd.Series") -> bool:
    return hasattr(column.dtype, "pyarrow_dtype")


def _is_index_with_gaps(column: Any) -> bool:
    """Whether it is a `MultiIndex` with a missing value, beside which pandas rounds integers."""
    is_multi_index = _is_a(type(column), "pandas", "MultiIndex")
    return is_multi_index and any((codes == NULL).any() for codes in column.codes)


def _read_pandas(column: "pd.Series") -> Contents:
    if _is_index_with_gaps(column):
        levels = zip(column.levels, column.codes, strict=True)
        fields = [_select(read(level), np.asarray(codes)) for level, codes in levels]
        return _records(fields, np.ones(len(column), bool))
    if _wraps_arrow(column):
        import pyarrow as pa

        return _read_arrow(pa.array(column))
    # pandas' own factorisation compares Python strings only as far as their first NUL.
    if isinstance(column.dtype, np.dtype) or getattr(column.dtype, "storage", None) == "python":
        return np.asarray(column)
    codes, values = column.factorize()
    return CodedColumn(codes, np.asarray(values, object))


def _read_arrow(column: "pa.Array | pa.ChunkedArray") -> Contents:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name.startswith("pandas."):  # Periods and intervals.
            return read(column.to_pandas())
        storage = [chunk.storage for chunk in column.chunks]
        return _read_arrow(pa.chunked_array(storage, kind.storage_type))
    if pa.types.is_dictionary(kind):
        return _read_arrow_dictionary(column)
    if pa.types.is_struct(kind):
        return _records([_read_arrow(field) for field in column.flatten()], _valid(column))
    if type(kind).__name__ in _ARROW_LISTS:
        lengths = pc.list_value_length(column).fill_null(NULL)
        return ListColumn(np.asarray(lengths), _read_arrow(pc.list_flatten(column)))
    if pa.types.is_primitive(kind) and getattr(kind, "tz", None) is None:
        if column.null_count:
            return _with_nulls(_valid(column), np.asarray(column.drop_null()))
        return np.asarray(column)
    try:
        encoded = column.dictionary_encode().combine_chunks()
    except pa.ArrowNotImplementedError:
        return objects(column.to_pylist())
    codes = np.asarray(encoded.indices.fill_null(NULL))
    return CodedColumn(codes, objects(encoded.dictionary.to_pylist()))


def _valid(column: "pa.ChunkedArray") -> np.ndarray:
    return np.asarray(column.is_valid(), bool)


def _read_arrow_dictionary(column: "pa.ChunkedArray") -> CodedColumn:
    """Each chunk has its own dictionary, which may be far longer than the chunk."""
    import pyarrow as pa

    codes = [np.zeros(0, np.intp)]
    used = []
    count = 0
    for chunk in column.chunks:
        # Encoding the indices once more lists those that occur, and numbers them from 0.
        places = chunk.indices.dictionary_encode()
        numbers = np.asarray(places.indices.fill_null(NULL), np.intp)
        codes.append(np.where(numbers == NULL, NULL, numbers + count))
        used.append(_take_from_arrow(chunk.dictionary, places.dictionary))
        count += len(places.dictionary)
    values = _read_arrow(pa.chunked_array(used, column.type.value_type))
    return _select(values, np.concatenate(codes))


def _take_from_arrow(values: "pa.Array", places: "pa.Array") -> "pa.Array":
    import pyarrow as pa

    try:
        return values.take(places)
    except pa.ArrowNotImplementedError:  # Polars' strings come as views, which lack `take`.
        return pa.array([values[place].as_py() for place in places.to_pylist()], values.type)


def _read_polars(column: "pl.Series") -> Contents:
    import polars as pl

    kind = column.dtype
    if isinstance(kind, pl.Struct):
        fields = [_read_polars(field) for field in column.struct.unnest()]
        return _records(fields, column.is_not_null().to_numpy())
    if isinstance(kind, pl.Array):
        lists = _read_polars_lists(column.arr.to_list())
        if column.null_count():
            return lists
        items = to_array(lists.items)
        return items.reshape(len(column), kind.size, *items.shape[1:])
    if isinstance(kind, pl.List):
        return _read_polars_lists(column)
    if kind == pl.Object or str(kind) in _POLARS_WIDE_INTEGERS:
        return objects(column.to_list())
    if kind == pl.String:
        # A cast to `Categorical` would add the strings to categories that the whole process shares.
        distinct = column.drop_nulls().unique()
        codes = column.cast(pl.Enum(distinct)).to_physical().cast(pl.Int64).fill_null(NULL)
        return CodedColumn(codes.to_numpy(), objects(distinct.to_list()))
    if isinstance(kind, pl.Categorical | pl.Enum) or getattr(kind, "time_zone", None):
        return _read_polars_distinct(column)
    if column.null_count():
        return _with_nulls(column.is_not_null().to_numpy(), column.drop_nulls().to_numpy())
    return column.to_numpy()


def _read_polars_lists(column: "pl.Series") -> ListColumn:
    lengths = column.list.len().cast(int).fill_null(NULL)
    # Some versions explode an empty or missing list into a null.
    items = column.filter(lengths > 0).explode()
    return ListColumn(lengths.to_numpy(), _read_polars(items))


def _read_polars_distinct(column: "pl.Series") -> CodedColumn:
    """For values that are stored as integers: one Python object for each distinct integer."""
    import polars as pl

    distinct = column.drop_nulls().unique()
    stored = distinct.to_physical()
    if getattr(column.dtype, "time_unit", None) == "ns" and (stored % 1000 != 0).any():
        values = distinct.to_arrow().to_pylist()  # Polars would cut them to microseconds.
    else:
        values = distinct.to_list()
    numbers = np.arange(len(distinct))
    physical = column.to_physical()
    codes = physical.replace_strict(stored, numbers, default=NULL, return_dtype=pl.Int64)
    return CodedColumn(codes.to_numpy(), objects(values))
