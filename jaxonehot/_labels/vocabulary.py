"""A fixed list of labels, each with its id."""

import collections
import contextlib
import functools
import itertools
import os
import reprlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxonehot._core.ids import PAD, host_ids, static_count
from jaxonehot._labels import storage
from jaxonehot._labels.columns import Column, Locate, first_position, read_column
from jaxonehot._labels.identity import (
    are_canonical,
    canonical,
    loosely,
    match_key,
    match_keys,
    sort_key,
)
from jaxonehot._labels.index import UNKNOWN, Block, Index
from jaxonehot._labels.retyping import Kinds, first_confusion, first_retyped


class Vocabulary:
    """Labels in the order given: the label at position `i` has id `i`.

    Labels are compared as Python does, so `1`, `1.0` and `True` are one label and `"1"` is
    another. Bytes are read as UTF-8 text, a day is its midnight, and a time with a zone is its
    instant. `None` and NaN are missing values, never labels. A value that would be a label in
    another type, such as `"7"` beside `7`, is an error even where unknown values are allowed.

    Args:
        labels: Distinct labels. To take them from data, use `Vocabulary.fit`.
        unknown: The label that stands for all values that are not in the vocabulary. It is
            added at the end unless it is among `labels`. Without it such a value is an error.

    >>> vocabulary = joh.Vocabulary(["cat", "dog"], unknown="other")
    >>> vocabulary.encode(["dog", "eel", None]).tolist()
    [1, 2, -1]
    """

    def __init__(self, labels: Iterable[Any], *, unknown: Hashable | None = None) -> None:
        labels = _read_labels(labels)
        self._keep_days = False
        block = Block(labels, tuple(match_keys(labels)), 0)
        if not block.is_valid:
            # Labels that list both a day and its midnight mean to tell the two apart.
            self._keep_days = True
            block = Block(labels, tuple(match_keys(labels, keep_days=True)), 0)
        if not block.is_valid:
            raise ValueError(_describe_bad_label(labels, block.keys))
        self._unknown = canonical(unknown)
        self._index = self._with_unknown(Index(block))

    @classmethod
    def fit(
        cls,
        values: Any,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        unknown: Hashable | None = None,
    ) -> Self:
        """The labels in `values`, most frequent first, with ties in sorted order.

        Args:
            values: Labels of any shape, rows of unequal length, or a mapping from each label to
                its count. Missing values and missing rows are skipped.
            min_count: Leave out labels seen fewer times than this.
            max_size: The most labels to keep, `unknown` included.
            unknown: The label for all other values. It comes last.

        >>> joh.Vocabulary.fit(["b", "c", "c", "a"], max_size=3, unknown="?").labels
        ('c', 'a', '?')
        """
        return cls(cls([])._unseen(values, min_count, max_size, unknown), unknown=unknown)

    def extend(
        self,
        values: Any,
        *,
        min_count: int = 1,
        max_size: int | None = None,
        unknown: Hashable | None = None,
    ) -> Self:
        """A new vocabulary, with the unseen labels in `values` after all the old ids.

        They come in the order that `fit` would give them. No old id moves, so a trained table
        needs only more rows: see `grow`. It takes time for `values`, and none for the old labels.

        Args:
            values: What `fit` takes.
            min_count: Leave out new labels seen fewer times than this in `values`.
            max_size: The most labels to have, the old ones and `unknown` included.
            unknown: The label for all other values, if there is none yet. It comes last.

        >>> joh.Vocabulary(["a"], unknown="?").extend(["b", "a", "c", "c"]).labels
        ('a', '?', 'c', 'b')
        """
        if canonical(unknown) is None:
            unknown = self._unknown
        elif self._unknown is not None and self._key(unknown) != self._key(self._unknown):
            raise ValueError(
                f"Unknown values get the id of {self._unknown!r}, and unknown={unknown!r} would "
                "move them to another. Leave that argument out."
            )
        unseen = self._unseen(values, min_count, max_size, unknown)
        extended = type(self)([], unknown=unknown)
        extended._keep_days = self._keep_days
        keys = match_keys(unseen, keep_days=self._keep_days)
        extended._index = extended._with_unknown(self._index.extended(unseen, keys))
        return extended

    def _with_unknown(self, index: Index) -> Index:
        """`index`, with the label for unknown values at its end unless it has that already."""
        key = self._key(self._unknown)
        return index.extended([self._unknown], [key]) if index.id_of(key) == UNKNOWN else index

    def _unseen(
        self, values: Any, min_count: int, max_size: int | None, unknown: Hashable | None
    ) -> list[Hashable]:
        """The labels to add, most frequent first. `unknown` is not among them."""
        min_count = static_count(min_count, "min_count")
        room = None
        if max_size is not None:
            needed = len(self) + (self._index.id_of(self._key(unknown)) == UNKNOWN)
            room = static_count(max_size, "max_size") - needed
            if room < 0:
                counted = "the unknown label" if not len(self) else "the labels that it must keep"
                raise ValueError(
                    f"max_size counts {counted}, so it must be {needed} or more, got {max_size}."
                )
        counts, written = _count(values, self._keep_days)
        counts.pop(self._key(unknown), None)
        unseen = list(itertools.compress(counts, self._index.find(list(counts)) == UNKNOWN))
        kept = [key for key in unseen if counts[key] >= min_count]
        if confusion := first_retyped(kept, self._kinds(), self._key(self._unknown)):
            raise ValueError(f"Cannot add {confusion.key!r} to {self!r}. {confusion.explanation}")
        if not written and set(map(type, kept)) == {str}:
            kept.sort()
        else:
            kept.sort(key=lambda key: sort_key(written.get(key, key)))
        kept.sort(key=counts.__getitem__, reverse=True)
        kept = kept[:room]
        return list(map(written.get, kept, kept))

    @property
    def labels(self) -> tuple[Any, ...]:
        """Every label, in the order of the ids."""
        return self._labels

    @property
    def unknown(self) -> Any:
        """The label that unknown values get, or `None` if they are errors."""
        return self._unknown

    def encode(self, values: Any, *, default: Any = ...) -> np.ndarray:
        """The id of each value, as a NumPy int32 array. A missing value gets `PAD`.

        Args:
            values: One label, or labels of any shape.
            default: The label for unknown values, in place of the vocabulary's own `unknown`.
                With `None` they count as missing.
        """
        fallback = fallback_id(self, default)
        if isinstance(values, list):
            with contextlib.suppress(KeyError, TypeError):  # One pass, if every value is known.
                ids = self._index.blocks[0].ids
                return np.fromiter(map(ids.__getitem__, values), np.int32, len(values))
        return self._encode_column(read_column(values), fallback, first_position)

    def _encode_column(self, column: Column, fallback: int | None, locate: Locate) -> np.ndarray:
        keys = match_keys(column.labels, keep_days=self._keep_days)
        known = self._index.find(keys)
        is_missed = known == UNKNOWN
        if is_missed.any():
            is_missed &= np.bincount(column.codes.ravel(), minlength=len(keys)) > 0
        if is_missed.any():
            missed = list(itertools.compress(keys, is_missed.tolist()))
            if confusion := first_confusion(missed, self._kinds(), self._key(self._unknown)):
                is_confused = np.array([key == confusion.key for key in keys])[column.codes]
                raise ValueError(
                    f"Unknown label {confusion.key!r} at position {list(locate(is_confused))}: it "
                    f"is not in {self!r}. {confusion.explanation}"
                )
            if fallback is None:
                raise ValueError(self._describe_unknown(column, is_missed[column.codes], locate))
            known[is_missed] = fallback
        return np.asarray(known.take(column.codes))

    def _kinds(self) -> list[Kinds]:
        return [block.kinds for block in self._index.blocks]

    def decode(self, ids: Any) -> Any:
        """The label of each id, as a NumPy array, or one label for one id. `PAD` gives `None`.

        The array holds Python objects, unless all labels are numbers of one type and no id
        is `PAD`.

        >>> joh.Vocabulary(["cat", "dog"]).decode([1, joh.PAD]).tolist()
        ['dog', None]
        """
        ids = host_ids(ids, len(self), what="Vocabulary.decode")
        numeric = self._numbers is not None and ids.ndim and not (ids == PAD).any()
        return self._numbers[ids] if numeric else self._objects[ids]  # type: ignore[index]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the vocabulary to a JSON file, which every later release will read.

        The file is replaced in one step. If writing fails, the old one is left as it was. A file
        that can be written but not replaced, as in a read-only folder, is written in place.
        """
        storage.write(path, self._labels, self._unknown)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote."""
        try:
            labels, unknown = storage.read(path)
            return cls(labels, unknown=unknown)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Cannot load a vocabulary from {os.fspath(path)}. {error}") from None

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Any]:
        return self._index.labels()

    def __contains__(self, label: object) -> bool:
        return self._index.id_of(self._key(label)) >= 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return self._keys == other._keys and fallback_id(self, ...) == fallback_id(other, ...)

    def __hash__(self) -> int:
        # A jitted function hashes its static arguments at every call, so read only a few labels.
        return hash((len(self), *itertools.islice(self._index.keys(), 16), fallback_id(self, ...)))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), unknown=self._unknown), (self._labels,)

    def __repr__(self) -> str:
        unknown = "" if self._unknown is None else f", unknown={self._unknown!r}"
        size = f", size={len(self)}" if len(self) > 6 else ""
        return f"Vocabulary({reprlib.repr(list(itertools.islice(self, 7)))}{unknown}{size})"

    def _key(self, value: object) -> Hashable:
        return match_key(canonical(value), keep_days=self._keep_days)

    @functools.cached_property
    def _labels(self) -> tuple[Any, ...]:
        return tuple(self._index.labels())

    @functools.cached_property
    def _keys(self) -> tuple[Hashable, ...]:
        return tuple(self._index.keys())

    @functools.cached_property
    def _objects(self) -> np.ndarray:
        return np.fromiter((*self._labels, None), object)  # PAD reads the last one.

    @functools.cached_property
    def _numbers(self) -> np.ndarray | None:
        types = set(map(type, self._labels))
        if types not in ({bool}, {int}, {float}):
            return None
        try:
            return np.array(self._labels, types.pop())
        except OverflowError:
            return None

    def _describe_unknown(self, column: Column, unknown: np.ndarray, locate: Locate) -> str:
        position = locate(unknown)
        label = column.labels[column.codes[first_position(unknown)]]
        wanted = loosely(label)
        alike = next((x for x in self._labels if loosely(x) == wanted), None)
        hint = "" if alike is None else f" It holds {alike!a}, which is not {label!a}."
        return (
            f"Unknown label {label!r} at position {list(position)}: {unknown.sum():,} of "
            f"{unknown.size:,} values are not in {self!r}.{hint} To accept such values, "
            "pass default= or give the Vocabulary an unknown= label."
        )


def fallback_id(vocabulary: Vocabulary, default: Any) -> int | None:
    """The id that unknown values get, or `None` if they are errors."""
    if default is ...:
        if vocabulary.unknown is None:
            return None
        default = vocabulary.unknown
    fallback = vocabulary._index.id_of(vocabulary._key(default))
    if fallback == UNKNOWN:
        raise ValueError(
            f"default must be one of the labels, or None for a row of zeros. "
            f"Got {default!r}, which is not in {vocabulary!r}."
        )
    return fallback


def _read_labels(labels: Any) -> tuple[Any, ...]:
    if isinstance(labels, list | tuple) and are_canonical(labels):
        return tuple(labels)
    if isinstance(labels, str | bytes | Mapping | set | frozenset) or not np.iterable(labels):
        raise TypeError(
            f"labels must be a sequence, in the order of their ids, got {reprlib.repr(labels)}. "
            "Pass a list, such as sorted(labels). To read a file, use Vocabulary.load."
        )
    column = read_column(labels)
    if column.codes.ndim != 1:
        raise ValueError(
            f"labels must have one axis, got shape {column.codes.shape}. "
            "Write a label that has several parts as a tuple."
        )
    return tuple(map(column.labels.__getitem__, column.codes.tolist()))


def _describe_bad_label(labels: Sequence[Hashable], keys: Sequence[Hashable]) -> str:
    """The first label that is missing, or that repeats an earlier one."""
    ids: dict[Hashable, int] = {}
    for position, key in enumerate(keys):
        if key is None or ids.setdefault(key, position) != position:
            break
    if key is None:
        return (
            f"The label at position [{position}] is missing (None or NaN). Missing values "
            'encode as PAD. To give them a class, replace them with a label such as "missing".'
        )
    return (
        f"Label {labels[position]!r} at position [{position}] repeats the one at [{ids[key]}]. "
        "List each label once, or take them from data with Vocabulary.fit."
    )


def _count(values: Any, keep_days: bool) -> tuple[dict[Any, int], dict[Hashable, Hashable]]:
    """How often each key occurs, and a label for each key unless all labels are their keys."""
    if isinstance(values, str | bytes):
        raise TypeError(
            f"Vocabulary.fit needs a collection of labels, got the text {reprlib.repr(values)}. "
            "Pass text.split() for its words, or list(text) for its characters."
        )
    labels: Sequence[Hashable]
    if isinstance(values, Mapping):
        labels = list(map(canonical, values))
        numbers = [static_count(n, f"The count of {x!r}") for x, n in values.items()]
    else:
        codes, labels = read_column(list(values) if isinstance(values, set) else values, flat=True)
        numbers = np.bincount(codes.ravel(), minlength=len(labels)).tolist()
    keys = match_keys(labels, keep_days=keep_days)
    counts: dict[Hashable, int] = collections.defaultdict(int)
    for key, number in zip(keys, numbers, strict=True):
        counts[key] += number
    if keys is labels:
        return counts, {}
    return counts, dict(zip(keys, labels, strict=True))
