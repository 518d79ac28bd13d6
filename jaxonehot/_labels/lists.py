"""A column of lists, as the length of each row and one vector of all their labels."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from jaxonehot._core import containers
from jaxonehot._core.containers import Form, Lists, Table
from jaxonehot._labels.columns import Column, read_form, read_vector, refuse_other_things
from jaxonehot._labels.identity import canonical, sort_key

_PLAIN_ROWS = frozenset({list, tuple})


class LabelLists(NamedTuple):
    """A missing row has length 0."""

    lengths: np.ndarray
    items: Column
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
    refuse_other_things(rows)
    if hasattr(rows, "tocsr"):
        raise _indicators("a SciPy sparse matrix")
    if hasattr(rows, "__array__"):
        return _from_form(containers.read(rows))
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise TypeError(
            f"Expected a list of labels for each row, got {rows!r:.80}. Write one row as [[label]]."
        )
    return _from_rows(rows if isinstance(rows, list) else list(rows))


def _from_form(form: Form) -> LabelLists:
    if isinstance(form, Lists):
        return LabelLists(np.maximum(form.lengths, 0).astype(np.int64), _flat(form.items))
    if isinstance(form, Table):
        for column in form.columns:
            _refuse_nested(column)
            if isinstance(column, np.ndarray) and column.dtype == object:
                _refuse_column_of_lists(column)
    else:
        rank = (form if isinstance(form, np.ndarray) else form.codes).ndim
        if rank == 1:
            return _from_rows(containers.to_list(form))
    codes, labels = read_form(form)
    if codes.ndim != 2:
        raise _nested(f"an array of shape {codes.shape}")
    if labels and all(isinstance(label, bool) for label in labels):
        raise _indicators("a matrix of booleans")
    return LabelLists(np.full(len(codes), codes.shape[1]), Column(codes.ravel(), labels))


def _refuse_nested(form: Form) -> None:
    if isinstance(form, Lists):
        raise _nested("lists inside the rows")


def _refuse_column_of_lists(values: np.ndarray) -> None:
    if isinstance(containers.first_present(values), list | set | np.ndarray):
        raise _nested("a table with a column of lists")


def _indicators(found: str) -> TypeError:
    return TypeError(
        f"Expected the labels of each row, got {found}. If it has a column for each class, it is "
        "encoded already: pass it to MultiHot.from_scipy, as a scipy.sparse.csr_array."
    )


def _flat(items: Form) -> Column:
    _refuse_nested(items)
    column = read_form(items)
    if column.codes.ndim != 1:
        raise _nested("lists inside the rows")
    return column


def _nested(found: str) -> ValueError:
    return ValueError(
        f"Expected one flat list of labels for each row, got {found}. Pass a single column of "
        "lists, and write a label that has several parts as a tuple or a struct."
    )


def _from_rows(rows: Sequence[Any]) -> LabelLists:
    kinds = set(map(type, rows))
    if np.ndarray in kinds and (joined := _joined_arrays(rows)):
        return joined
    hashable_rows = []
    if any(issubclass(kind, tuple | frozenset) for kind in kinds):
        hashable_rows = [row for row in rows if isinstance(row, tuple | frozenset)]
    if not kinds <= _PLAIN_ROWS:
        rows = list(map(_labels_of_row, itertools.count(), rows))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    items = read_vector(list(itertools.chain.from_iterable(rows)))
    return LabelLists(lengths, items, hashable_rows)


def _joined_arrays(rows: Sequence[Any]) -> LabelLists | None:
    """pandas reads Parquet's lists as arrays. Those of one dtype join with no value changed."""
    is_present = np.fromiter((row is not None for row in rows), bool, len(rows))
    arrays = list(itertools.compress(rows, is_present))
    if any(type(row) is not np.ndarray or row.ndim != 1 for row in arrays):
        return None
    if len({row.dtype for row in arrays}) > 1:
        return None
    lengths = np.zeros(len(rows), np.int64)
    lengths[is_present] = list(map(len, arrays))
    return LabelLists(lengths, _flat(containers.read(np.concatenate(arrays))))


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
    return containers.to_list(containers.read(row)) if hasattr(row, "__array__") else list(row)
