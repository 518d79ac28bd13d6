"""Reading labels from any container, so that Python sees each distinct label only once.

    read_column(["a", None, "a"])     codes [0, 1, 0], labels ["a", None]
    read_lists([["a", "b"], ["a"]])   lengths [2, 1], and items with the codes [0, 1, 0]

A vocabulary or a hash then works on the few labels, and NumPy spreads the results by the codes.
"""

import collections
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonehot._core import containers, dataframes
from jaxonehot._core.dataframes import NULL, CodedColumn, Contents, Frame, ListColumn
from jaxonehot._encoding.base import Encoding
from jaxonehot._labels.matching import canonical, canonical_labels, holds_ambiguous_time, sort_key

_CHUNK = 1 << 14


class LabelCodes(NamedTuple):
    """An array of labels, as `labels[codes]`.

    `labels` are canonical. `None` is a missing value, and a label may be listed twice or unused.
    """

    codes: np.ndarray
    labels: Sequence[Hashable]


def read_column(values: Any, *, flat: bool = False) -> LabelCodes:
    """Factorise `values`. With `flat` the shape is dropped, so rows may be ragged or missing."""
    _refuse_non_labels(values)
    if hasattr(values, "__array__"):
        return _read_contents(dataframes.read(values), flat)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return LabelCodes(np.zeros((), np.intp), [canonical(values)])
    items = values if isinstance(values, list) else list(values)
    return _read_items(items, (len(items),), flat)


Locate = Callable[[np.ndarray], tuple[int, ...]]
"""Takes a flag for each code, and gives the position in the user's data of the first true one."""


def first_position(where: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(map(int, np.unravel_index(where.argmax(), where.shape)))


def _refuse_non_labels(values: object) -> None:
    """Raise for an object that can be iterated, but is no ordered collection of labels."""
    name = type(values).__name__
    if isinstance(values, jax.core.Tracer):
        raise TypeError(
            "Labels are read on the host, and these are traced. Encode them before jax.jit."
        )
    if isinstance(values, Encoding):
        raise TypeError(
            f"A {name} is encoded already, and holds no labels. "
            "For its ids use x.indices, and for its labels onecold(x, labels)."
        )
    if isinstance(values, Mapping | set | frozenset):
        raise TypeError(f"Labels must come in order, got a {name}. Pass a list.")
    if hasattr(type(values), "collect"):
        raise TypeError(f"A {name} is a query, and holds no labels yet. Pass its .collect().")


def _read_contents(contents: Contents, flat: bool = False) -> LabelCodes:
    """`read_column`, for a container that has been read."""
    if isinstance(contents, CodedColumn):
        return _read_coded(contents)
    if isinstance(contents, ListColumn):
        return _read_lists(contents, flat)
    if isinstance(contents, Frame):
        return _read_table(contents, flat)
    return _read_array(contents, flat)


def _read_coded(coded: CodedColumn) -> LabelCodes:
    codes = coded.codes
    if coded.values.dtype == object:
        labels = canonical_labels(coded.values.tolist())
    else:
        distinct, labels = _read_array(coded.values, flat=False)
        codes = np.append(distinct, NULL)[codes]
    if codes.min(initial=0) == NULL:
        return LabelCodes(np.where(codes == NULL, len(labels), codes), [*labels, None])
    return LabelCodes(np.asarray(codes), labels)


def _read_lists(lists: ListColumn, flat: bool) -> LabelCodes:
    if flat:
        return _read_contents(lists.items, flat)
    widths = np.unique(lists.lengths).tolist()
    if len(widths) != 1 or widths == [NULL] or isinstance(lists.items, ListColumn):
        # Reading it row by row finds the position of one that does not fit.
        return _read_items(dataframes.to_list(lists), lists.lengths.shape, flat)
    codes, labels = _read_contents(lists.items, flat)
    return LabelCodes(codes.reshape(len(lists.lengths), widths[0], *codes.shape[1:]), labels)


def _read_table(table: Frame, flat: bool) -> LabelCodes:
    codes: list[np.ndarray] = []
    labels: list[Hashable] = []
    for contents in table.columns:
        column = _read_contents(contents, flat)
        codes.append(column.codes.astype(np.intp) + len(labels))
        labels += column.labels
    if not codes:
        return LabelCodes(np.zeros((table.length, 0), np.intp), labels)
    if flat:
        return LabelCodes(np.concatenate(codes, axis=None), labels)
    shapes = [array.shape for array in codes]
    if len(set(shapes)) > 1:
        raise ValueError(
            f"Labels must form an array, but the table's columns have shapes {shapes!r:.200}. "
            "Encode each column on its own."
        )
    return LabelCodes(np.stack(codes, axis=1), labels)


def _read_array(array: np.ndarray, flat: bool) -> LabelCodes:
    vector = array.ravel()
    if array.dtype.kind in "biufmM":
        distinct, codes = np.unique(vector, return_inverse=True)
        return LabelCodes(
            codes.reshape(array.shape), canonical_labels(dataframes.to_list(distinct))
        )
    if array.dtype.kind not in "SU":
        return _read_items(vector.tolist(), array.shape, flat)
    # In chunks, so that the Python strings are freed while they are still in the cache.
    chunks = (vector[start : start + _CHUNK].tolist() for start in range(0, array.size, _CHUNK))
    return _factorize(itertools.chain.from_iterable(chunks), array.shape)


def _read_items(items: Sequence[Any], shape: tuple[int, ...], flat: bool) -> LabelCodes:
    if flat and _is_set(containers.first_present(items)):
        items = [list(item) if _is_set(item) else item for item in items]
    try:
        items, shape = containers.flatten(items, shape, ragged=flat)
    except containers.UnequalRows as error:
        if flat:
            raise ValueError(
                f"Rows and single labels cannot be mixed, but {error}. "
                "Write a single label as a row of one."
            ) from None
        raise ValueError(
            f"Labels must form an array, but {error}. For a column of lists use multihot, or "
            "bags= in hash_features. Or pad the rows with None, or encode each one and join them "
            "with MultiHot.from_rows."
        ) from None
    return _read_labels(items, shape)


def _is_set(value: object) -> bool:
    """Whether `value` is a mutable set, which `fit` reads as a row. A frozenset is a label."""
    return isinstance(value, Set) and not isinstance(value, Hashable)


def _read_labels(items: Sequence[Any], shape: tuple[int, ...]) -> LabelCodes:
    try:
        column = _factorize(items, shape)
    except TypeError:  # Something is unhashable: a scalar array, or else no label at all.
        column = _factorize(canonical_labels(items), shape)
    if holds_ambiguous_time(column.labels):
        return LabelCodes(np.arange(len(items)).reshape(shape), canonical_labels(items))
    return column


def _factorize(items: Iterable[Hashable], shape: tuple[int, ...]) -> LabelCodes:
    # A new key takes the next number, so the whole pass runs in C.
    seen: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(seen.__getitem__, items), np.intp, math.prod(shape))
    return LabelCodes(codes.reshape(shape), canonical_labels(list(seen)))


# Columns of lists.


_PLAIN_ROWS = frozenset({list, tuple})


class LabelLists(NamedTuple):
    """A column of lists: the length of each row, and all their labels. A missing row is empty."""

    lengths: np.ndarray
    items: LabelCodes
    hashable_rows: Sequence[Any] = ()
    """The rows that are tuples or frozensets. Other functions read each of those as one label."""

    @property
    def offsets(self) -> np.ndarray:
        """Where each row starts among the items, and then where the last one ends."""
        return np.concatenate([[0], self.lengths.cumsum()])

    def position(self, number: int) -> tuple[int, int]:
        """The row of item `number`, and its place in that row."""
        offsets = self.offsets
        row = int(np.searchsorted(offsets, number, side="right")) - 1
        return row, number - int(offsets[row])


def read_lists(rows: Any) -> LabelLists:
    """Read a column whose values are lists, or a matrix or table whose rows are."""
    _refuse_non_labels(rows)
    if hasattr(rows, "tocsr"):
        raise _already_encoded_error("a SciPy sparse matrix")
    if hasattr(rows, "__array__"):
        return _lists_of_contents(dataframes.read(rows))
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(
            f"Expected a list of labels for each row, got {rows!r:.80}. Write one row as [[label]]."
        )
    return _lists_of_rows(rows if isinstance(rows, list) else list(rows))


def _lists_of_contents(contents: Contents) -> LabelLists:
    if isinstance(contents, ListColumn):
        return LabelLists(
            np.maximum(contents.lengths, 0).astype(np.int64), _read_list_items(contents.items)
        )
    if isinstance(contents, Frame):
        for column in contents.columns:
            _refuse_nested(column)
            if isinstance(column, np.ndarray) and column.dtype == object:
                _refuse_column_of_lists(column)
    else:
        rank = (contents if isinstance(contents, np.ndarray) else contents.codes).ndim
        if rank == 1:
            return _lists_of_rows(dataframes.to_list(contents))
    codes, labels = _read_contents(contents)
    if codes.ndim != 2:
        raise _nested_error(f"an array of shape {codes.shape}")
    if labels and all(isinstance(label, bool) for label in labels):
        raise _already_encoded_error("a matrix of booleans")
    return LabelLists(np.full(len(codes), codes.shape[1]), LabelCodes(codes.ravel(), labels))


def _refuse_nested(contents: Contents) -> None:
    if isinstance(contents, ListColumn):
        raise _nested_error("lists inside the rows")


def _refuse_column_of_lists(values: np.ndarray) -> None:
    if isinstance(containers.first_present(values), list | set | np.ndarray):
        raise _nested_error("a table with a column of lists")


def _already_encoded_error(found: str) -> TypeError:
    return TypeError(
        f"Expected the labels of each row, got {found}. If it has a column for each class, it is "
        "encoded already: pass it to MultiHot.from_scipy, as a scipy.sparse.csr_array."
    )


def _read_list_items(items: Contents) -> LabelCodes:
    _refuse_nested(items)
    column = _read_contents(items)
    if column.codes.ndim != 1:
        raise _nested_error("lists inside the rows")
    return column


def _nested_error(found: str) -> ValueError:
    return ValueError(
        f"Expected one flat list of labels for each row, got {found}. Pass a single column of "
        "lists, and write a label that has several parts as a tuple or a struct."
    )


def _lists_of_rows(rows: Sequence[Any]) -> LabelLists:
    kinds = set(map(type, rows))
    if np.ndarray in kinds and (joined := _joined_arrays(rows)):
        return joined
    hashable_rows = []
    if any(issubclass(kind, tuple | frozenset) for kind in kinds):
        hashable_rows = [row for row in rows if isinstance(row, tuple | frozenset)]
    if not kinds <= _PLAIN_ROWS:
        rows = list(map(_labels_of_row, itertools.count(), rows))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    items = list(itertools.chain.from_iterable(rows))
    return LabelLists(lengths, _read_labels(items, (len(items),)), hashable_rows)


def _joined_arrays(rows: Sequence[Any]) -> LabelLists | None:
    """Read rows that are all NumPy vectors of one dtype at once, or else give None.

    This is how pandas holds the lists of a Parquet file.
    """
    is_present = np.fromiter((row is not None for row in rows), bool, len(rows))
    arrays = list(itertools.compress(rows, is_present))
    if any(type(row) is not np.ndarray or row.ndim != 1 for row in arrays):
        return None
    if len({row.dtype for row in arrays}) > 1:
        return None
    lengths = np.zeros(len(rows), np.int64)
    lengths[is_present] = list(map(len, arrays))
    return LabelLists(lengths, _read_list_items(dataframes.read(np.concatenate(arrays))))


def _labels_of_row(number: int, row: Any) -> Collection[Any]:
    if isinstance(row, list | tuple):
        return row
    if containers.is_missing(row):
        return ()
    if isinstance(row, Set):
        # The order of a set of strings differs between processes, and so would a sum's last bits.
        return sorted(map(canonical, row), key=sort_key)
    if isinstance(row, Mapping):
        raise TypeError(
            f"Row {number} is a mapping, and not a list of labels. Pass list(row) for its keys, "
            "and give its values to the result's with_values."
        )
    if isinstance(row, str | bytes):
        raise TypeError(
            f"Row {number} is the text {row!r:.80}, and not a list of labels. Split it first, as "
            'column.str.split("|") does. A list that was saved to CSV needs ast.literal_eval.'
        )
    if hasattr(row, "as_py"):  # An Arrow scalar.
        return _labels_of_row(number, row.as_py())
    if getattr(row, "ndim", 1) == 0 or not isinstance(row, Iterable):
        raise TypeError(
            f"Row {number} is {row!r:.80}, and not a list of labels. Write a single label as a "
            "list of one, or use onehot for a column of single labels."
        )
    return dataframes.to_list(dataframes.read(row)) if hasattr(row, "__array__") else list(row)
