"""Feature hashing.

Trained tables depend on these ids, so the hash is a stored format and may never change. The
docstring of `hash_features` defines it.
"""

import collections
import functools
import hashlib
import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, overload

import numpy as np
from jax.core import Tracer

from jaxonehot._compat import times_as_counts
from jaxonehot._core.dataframes import column_names, is_table
from jaxonehot._core.ids import PAD, id_dtype, static_count
from jaxonehot._encoding.multihot import MultiHot
from jaxonehot._encoding.onehot import OneHot
from jaxonehot._labels.columns import LabelCodes, LabelLists, read_column, read_lists
from jaxonehot._labels.matching import canonical

_Terms = tuple[np.ndarray, np.ndarray]
"""What each value of a column adds to a feature's hash, and where values are missing."""


class _HasColumns(Protocol):
    @property
    def columns(self) -> Any: ...


@overload
def hash_features(  # type: ignore[overload-overlap]
    data: Mapping[Any, Any] | _HasColumns,
    num_classes: int,
    features: Iterable[Any] | None = None,
    *,
    seed: int = 0,
    bags: Iterable[Any] = (),
) -> MultiHot: ...
@overload
def hash_features(
    data: Any, num_classes: int, *, seed: int = 0, bags: Literal[True]
) -> MultiHot: ...
@overload
def hash_features(data: Any, num_classes: int, *, seed: int = 0) -> OneHot: ...
def hash_features(
    data: Any,
    num_classes: int,
    features: Iterable[Any] | None = None,
    *,
    seed: int = 0,
    bags: Iterable[Any] | bool = (),
) -> OneHot | MultiHot:
    """Hash labels, and crosses of labels, to ids that are the same in every process and release.

    An id depends on the names of the feature's columns, their values, `num_classes` and `seed`,
    and on nothing else. Labels that a `Vocabulary` finds equal hash alike. A missing value gives
    `PAD`, in its own feature and in each cross that it is part of. The hash is no defence against
    someone who chooses values in order to make them collide.

    Args:
        data: A data frame or an Arrow table, a mapping from names to columns of one shape, or a
            single column.
        num_classes: The number of buckets, which all features share.
        features: Column names, and tuples of names to cross. By default, each column.
        seed: Chooses among independent hashes.
        bags: The names of the columns that hold a list of labels for each row, or True if `data`
            is one such column. Each label gets the id that it would get alone, and a cross has an
            id for each combination. In other columns a list is an axis.

    Returns:
        A `MultiHot` with one id for each feature along the last axis of its `indices`, or a
        `OneHot` for a single column. If a feature uses one of `bags`, a ragged `MultiHot`.

    >>> data = {"city": ["Oslo", "Lima"], "hour": [9, None]}
    >>> joh.hash_features(data, 1000, ["city", ("city", "hour")]).indices.tolist()
    [[333, 457], [23, -1]]

    This is the whole definition of the hash. A single column has the name `""`.

    >>> import hashlib, struct
    >>> def code(x):
    ...     if isinstance(x, float) and x.is_integer():
    ...         x = int(x)
    ...     if isinstance(x, int) and -(2**63) <= x < 2**64:  # Booleans are 0 and 1.
    ...         return x % 2**64
    ...     if isinstance(x, int):
    ...         message = b"i%d" % x
    ...     elif isinstance(x, float):
    ...         message = b"f" + struct.pack("<d", x)
    ...     elif isinstance(x, str):
    ...         message = b"s" + x.encode("utf-8", "surrogateescape")
    ...     elif isinstance(x, bytes):
    ...         message = b"s" + x
    ...     elif isinstance(x, tuple):
    ...         message = b"t" + b"".join(struct.pack("<Q", code(item)) for item in x)
    ...     else:  # None, which stands for any missing value inside a tuple.
    ...         message = b"n"
    ...     return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
    >>> def mix(x):  # SplitMix64's output function.
    ...     x %= 2**64
    ...     x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    ...     x = (x ^ (x >> 27)) * 0x94D049BB133111EB % 2**64
    ...     return x ^ (x >> 31)
    >>> def feature_id(columns, num_classes, seed=0):
    ...     terms = (mix(code((seed, name)) + code(value)) for name, value in columns.items())
    ...     return mix(sum(terms)) % num_classes
    >>> feature_id({"city": "Oslo", "hour": 9}, 1000)
    457
    """
    num_classes = static_count(num_classes, "num_classes")
    seed = static_count(seed, "seed")
    if not num_classes:
        raise ValueError("hash_features needs num_classes of 1 or more, got 0.")
    if not (isinstance(data, Mapping) or is_table(data)):
        if features is not None or not (isinstance(bags, bool) or bags in ((), [])):
            raise TypeError(
                f"{'bags' if features is None else 'features'} names columns, so data must be a "
                f"data frame or a dict of columns, got a {type(data).__name__}. For a single "
                "column of lists, pass bags=True."
            )
        if bags:
            return _hash_bags({"": data}, [("",)], [""], num_classes, seed)
        return OneHot(_buckets([_terms(data, "", seed)], num_classes), num_classes)
    columns = list(data) if isinstance(data, Mapping) else column_names(data)
    crosses = _crosses(features, columns)
    used = {name: data[name] for cross in crosses for name in cross}
    bags = _bag_names(bags, columns)
    if any(name in used for name in bags):
        return _hash_bags(used, crosses, bags, num_classes, seed)
    terms = {name: _terms(values, name, seed) for name, values in used.items()}
    shapes = {name: missing.shape for name, (_, missing) in terms.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"hash_features needs columns of one shape, got {shapes}. If a column holds a list "
            "for each row, name it in bags=."
        )
    ids = [_buckets([terms[name] for name in cross], num_classes) for cross in crosses]
    return MultiHot(np.stack(ids, -1), num_classes)


def _bag_names(bags: Any, columns: list[Hashable]) -> list[Hashable]:
    if isinstance(bags, str) or not isinstance(bags, Iterable):
        raise TypeError(f"bags must be a list of the names of columns, got {bags!r}.")
    names = list(bags)
    for name in names:
        if name not in columns:
            raise ValueError(f"bags names {name!r}, but the data's columns are {columns}.")
    return names


def _hash_bags(
    columns: Mapping[Hashable, Any],
    crosses: list[tuple[Hashable, ...]],
    bags: list[Hashable],
    num_classes: int,
    seed: int,
) -> MultiHot:
    """Hash to a ragged result. A column that is not among `bags` counts as lists of one label."""
    terms = {}
    lengths = {}
    for name, values in columns.items():
        if name in bags:
            lengths[name], items, _ = _read_bags(values, name)
            terms[name] = _terms_of_column(items, name, seed)
        else:
            terms[name] = _terms(values, name, seed)
            lengths[name] = np.ones(terms[name][1].shape, np.int64)
    shapes = {name: each.shape for name, each in lengths.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"Beside bags, hash_features needs one list or label for each row, got the shapes "
            f"{shapes}. Name each column of lists in bags=."
        )

    positions = _CrossPositions([[lengths[name] for name in cross] for cross in crosses])
    ids = np.empty(positions.offsets[-1], id_dtype(num_classes))
    for cross, (places, crossed) in zip(crosses, positions.features(), strict=True):
        pairs = zip(cross, crossed, strict=True)
        chosen = [(terms[name][0][picks], terms[name][1][picks]) for name, picks in pairs]
        ids[places] = _buckets(chosen, num_classes)
    return MultiHot.from_offsets(ids, positions.offsets, num_classes, include_last_offset=True)


def _read_bags(values: Any, name: Hashable) -> LabelLists:
    try:
        return read_lists(values)
    except (TypeError, ValueError) as error:
        error.args = (f"Cannot read column {name!r} as bags. {error}",)
        raise


def _crosses(features: Any, columns: list[Hashable]) -> list[tuple[Hashable, ...]]:
    """Each feature as a tuple of column names."""
    if isinstance(features, str | set | frozenset):
        raise TypeError(f"features must be a list of names and crosses, got {features!r}.")
    crosses: list[tuple[Hashable, ...]]
    if features is None:
        crosses = [(name,) for name in columns]
    else:
        crosses = [tuple(f) if isinstance(f, tuple | list) else (f,) for f in features]
    if not crosses or not all(crosses):
        raise ValueError(f"hash_features needs features of one column or more, got {crosses}.")
    counts = collections.Counter(columns)
    for name in (name for cross in crosses for name in cross):
        if counts[name] != 1:
            raise ValueError(
                f"A feature needs one column named {name!r}, and the data has "
                f"{counts[name]}. Its columns are {columns}."
            )
    return crosses


def _key(name: Hashable, seed: int) -> np.uint64:
    return np.uint64(_code((seed, canonical(name))))


def _terms(values: Any, name: Hashable, seed: int) -> _Terms:
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biu" and not isinstance(values, Tracer):
        # An integer is its own code, so such a column needs no Python objects.
        codes = np.asarray(values).astype(np.uint64)
        return _mix(np.add(codes, _key(name, seed))), np.ma.getmaskarray(values)
    return _terms_of_column(read_column(times_as_counts(values)), name, seed)


def _terms_of_column(column: LabelCodes, name: Hashable, seed: int) -> _Terms:
    try:
        codes = np.fromiter(map(_code, column.labels), np.uint64, len(column.labels))
    except TypeError as error:
        raise TypeError(f"Cannot hash column {name!r}. {error}") from None
    missing = np.array([label is None for label in column.labels], bool)
    return _mix(codes + _key(name, seed))[column.codes], missing[column.codes]


def _buckets(columns: list[_Terms], num_classes: int) -> np.ndarray:
    """The ids of the feature that crosses `columns`. A sum does not depend on their order."""
    terms, missing = zip(*columns, strict=True)
    dtype = id_dtype(num_classes)
    ids = _mix(functools.reduce(np.add, terms)) % np.uint64(num_classes)
    return np.where(functools.reduce(np.logical_or, missing), PAD, ids.astype(dtype))


def _mix(x: Any) -> np.ndarray:
    """SplitMix64's output function: a bijection in which each bit changes half of the others."""
    x = np.array(x, np.uint64)
    x ^= x >> 30
    x *= 0xBF58476D1CE4E5B9
    x ^= x >> 27
    x *= 0x94D049BB133111EB
    x ^= x >> 31
    return x


def _code(label: Any) -> int:
    """64 bits for a canonical label."""
    if isinstance(label, str):
        return _digest(b"s" + label.encode("utf-8", "surrogateescape"))
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        number = int(label)
        return number % 2**64 if -(2**63) <= number < 2**64 else _digest(b"i%d" % number)
    if isinstance(label, float):
        return _digest(b"f" + struct.pack("<d", label))
    if isinstance(label, tuple):
        return _digest(b"t" + struct.pack(f"<{len(label)}Q", *map(_code, label)))
    if label is None:
        return _digest(b"n")
    raise TypeError(
        f"{label!r} has no stable hash: only strings, bytes, numbers, booleans and tuples of "
        "them do. Convert the column, for example with .astype(str)."
    )


def _digest(message: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")


_MOST_IDS = 2**31 - 1


class _CrossPositions:
    """Where the ids of crossed lists go in a ragged result, found with no loop over the rows.

    A cross has an id for each combination of its columns' labels, the last column changing fastest.
    A row's bag holds those of its first feature, then those of the second, and so on:

        tags      days      features: tags, (tags, days)
        [a, b]    [1, 2]    [a, b, a1, a2, b1, b2]
        [c]       []        [c]

    `features` has, for each feature and each of its columns, the length of each row.
    """

    def __init__(self, features: Sequence[Sequence[np.ndarray]]) -> None:
        # Floats cannot wrap, however long the lists are.
        total = sum(np.prod(lengths, axis=0, dtype=float).sum() for lengths in features)
        if total > _MOST_IDS:
            raise ValueError(
                f"These features have {total:,.0f} combinations of labels, and a MultiHot holds "
                f"{_MOST_IDS:,} ids. Hash fewer rows at a time, or cross shorter lists."
            )
        self._features = features
        self._counts = [functools.reduce(np.multiply, lengths) for lengths in features]
        self.offsets = np.concatenate([[0], np.cumsum(sum(self._counts))])

    def features(self) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """For each feature, the places of its ids, and the items of each column that they cross."""
        first_free = self.offsets[:-1]
        for columns, counts in zip(self._features, self._counts, strict=True):
            numbers = np.arange(counts.sum()) - np.repeat(_starts(counts), counts)
            places = np.repeat(first_free, counts) + numbers
            first_free = first_free + counts

            # The digits of a combination's number, in a mixed radix, choose its labels.
            items = []
            for lengths in reversed(columns):
                numbers, within_row = np.divmod(numbers, np.repeat(lengths, counts))
                items.append(np.repeat(_starts(lengths), counts) + within_row)
            yield places, items[::-1]


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
