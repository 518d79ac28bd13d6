"""Labels of any shape as codes, so that Python sees each distinct label once."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonehot._core import containers
from jaxonehot._core.containers import NULL, Coded, Form, Lists, Table
from jaxonehot._encoding.base import Encoding
from jaxonehot._labels.identity import canonical, canonical_labels, holds_ambiguous_time

_CHUNK = 1 << 14


class Column(NamedTuple):
    """An array of labels, as `labels[codes]`.

    `labels` are canonical. `None` is a missing value, and a label may be listed twice or unused.
    """

    codes: np.ndarray
    labels: Sequence[Hashable]


def read_column(values: Any, *, flat: bool = False) -> Column:
    """Factorise `values`. With `flat` the shape is dropped, so rows may be ragged or missing."""
    refuse_other_things(values)
    if hasattr(values, "__array__"):
        return read_form(containers.read(values), flat)
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return Column(np.zeros((), np.intp), [canonical(values)])
    items = values if isinstance(values, list) else list(values)
    return _read_items(items, (len(items),), flat)


Locate = Callable[[np.ndarray], tuple[int, ...]]
"""From a flag for each code, the position to report for the first that is set."""


def first_position(where: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(map(int, np.unravel_index(where.argmax(), where.shape)))


def refuse_other_things(values: object) -> None:
    """Raise for what looks like labels in order, and is not."""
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


def read_form(form: Form, flat: bool = False) -> Column:
    """`read_column`, for a container that has been read."""
    if isinstance(form, Coded):
        return _read_coded(form)
    if isinstance(form, Lists):
        return _read_lists(form, flat)
    if isinstance(form, Table):
        return _read_table(form, flat)
    return _read_array(form, flat)


def _read_coded(coded: Coded) -> Column:
    codes = coded.codes
    if coded.values.dtype == object:
        labels = canonical_labels(coded.values.tolist())
    else:
        distinct, labels = _read_array(coded.values, flat=False)
        codes = np.append(distinct, NULL)[codes]
    if codes.min(initial=0) == NULL:
        return Column(np.where(codes == NULL, len(labels), codes), [*labels, None])
    return Column(np.asarray(codes), labels)


def _read_lists(lists: Lists, flat: bool) -> Column:
    if flat:
        return read_form(lists.items, flat)
    widths = np.unique(lists.lengths).tolist()
    if len(widths) != 1 or widths == [NULL] or isinstance(lists.items, Lists):
        # Reading it row by row finds the position of one that does not fit.
        return _read_items(containers.to_list(lists), lists.lengths.shape, flat)
    codes, labels = read_form(lists.items, flat)
    return Column(codes.reshape(len(lists.lengths), widths[0], *codes.shape[1:]), labels)


def _read_table(table: Table, flat: bool) -> Column:
    codes: list[np.ndarray] = []
    labels: list[Hashable] = []
    for form in table.columns:
        column = read_form(form, flat)
        codes.append(column.codes.astype(np.intp) + len(labels))
        labels += column.labels
    if not codes:
        return Column(np.zeros((table.length, 0), np.intp), labels)
    if flat:
        return Column(np.concatenate(codes, axis=None), labels)
    shapes = [array.shape for array in codes]
    if len(set(shapes)) > 1:
        raise ValueError(
            f"Labels must form an array, but the table's columns have shapes {shapes!r:.200}. "
            "Encode each column on its own."
        )
    return Column(np.stack(codes, axis=1), labels)


def _read_array(array: np.ndarray, flat: bool) -> Column:
    vector = array.ravel()
    if array.dtype.kind in "biufmM":
        distinct, codes = np.unique(vector, return_inverse=True)
        return Column(codes.reshape(array.shape), canonical_labels(containers.to_list(distinct)))
    if array.dtype.kind not in "SU":
        return _read_items(vector.tolist(), array.shape, flat)
    # In chunks, so that the Python strings are freed while they are still in the cache.
    chunks = (vector[start : start + _CHUNK].tolist() for start in range(0, array.size, _CHUNK))
    return _factorize(itertools.chain.from_iterable(chunks), array.shape)


def _read_items(items: Sequence[Any], shape: tuple[int, ...], flat: bool) -> Column:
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
    """Having no order, a set is a row only if the shape is dropped. A frozenset is a label."""
    return isinstance(value, Set) and not isinstance(value, Hashable)


def read_vector(items: Sequence[Any]) -> Column:
    """`read_column`, where each of `items` must be one label."""
    return _read_labels(items, (len(items),))


def _read_labels(items: Sequence[Any], shape: tuple[int, ...]) -> Column:
    try:
        column = _factorize(items, shape)
    except TypeError:  # Something is unhashable: a scalar array, or else no label at all.
        column = _factorize(canonical_labels(items), shape)
    if holds_ambiguous_time(column.labels):
        return Column(np.arange(len(items)).reshape(shape), canonical_labels(items))
    return column


def _factorize(items: Iterable[Hashable], shape: tuple[int, ...]) -> Column:
    # A new key takes the next number, so the whole pass runs in C.
    seen: dict[Hashable, int] = collections.defaultdict(itertools.count().__next__)
    codes = np.fromiter(map(seen.__getitem__, items), np.intp, math.prod(shape))
    return Column(codes.reshape(shape), canonical_labels(list(seen)))
