"""`Vocabulary`, and the JSON file that stores one."""

import collections
import contextlib
import errno
import functools
import itertools
import json
import math
import os
import reprlib
import shutil
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxonehot._core.ids import PAD, host_ids, static_count
from jaxonehot._labels.columns import LabelCodes, Locate, first_position, read_column
from jaxonehot._labels.matching import (
    UNKNOWN,
    KeysByType,
    LabelBlock,
    LabelIndex,
    are_canonical,
    canonical,
    first_near_miss,
    first_retyped,
    loose_key,
    match_key,
    match_keys,
    sort_key,
)


class Vocabulary:
    """Labels in the order given: the label at position `i` has id `i`.

    These rules say what counts as a label, here and in `onehot`, `multihot` and `hash_features`:

    - **Containers.** Values may be lists, tuples or iterators; NumPy, JAX or PyTorch arrays; or the
      columns and tables of pandas, Arrow and Polars, be they categorical, nullable, chunked or
      nested. A table is an array of shape `(rows, columns)` in which each column keeps its type. A
      categorical means its values; to keep its order, pass `column.cat.categories` as the labels.
    - **Missing values.** `None`, NaN, `pd.NA`, `NaT`, a null and a masked element give `PAD`, even
      when there is an `unknown` label. To give them a class, fill them in first.
    - **Numbers** are compared as in a `dict`, so `1`, `1.0` and `True` are one label, and a column
      keeps its ids when a NaN turns it into floats. float32 `0.1` is not float64 `0.1`.
    - **Text** is compared by code points, with no case folding, stripping or normalisation; apply
      `unicodedata.normalize` first if accents may arrive in two forms. A string on its own is one
      label. Bytes are read as UTF-8, with `errors="surrogateescape"`, so `b"cat"` is `"cat"`.
    - **Lists and tuples.** A list is an axis, and so is the outermost tuple. Any other tuple is one
      label, as is a struct or a NumPy record. Arrow and Polars store a Python tuple as a list, so
      use a struct there.
    - **Times** and durations are equal in every unit, down to nanoseconds. A day is its midnight,
      unless the labels list both. A time with a zone is its instant, and equals none without one.
    - **Other hashable objects**, such as enums, decimals and intervals, are labels too. A UUID is
      the same label as its 16 bytes. These, and times, can be neither saved nor hashed to features.

    `1` and `"1"` are two labels. But if only one is listed, the other is an error even where
    unknown values are allowed, since a reader has probably changed the column's type. That goes for
    text that reads as a number, a truth value or an ISO time, and in `extend` too. It is likewise
    an error to encode the items of a tuple where all labels are tuples, or the reverse.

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
        block = LabelBlock(labels, tuple(match_keys(labels)), 0)
        if not block.is_valid:
            # Labels that list both a day and its midnight mean to tell the two apart.
            self._keep_days = True
            block = LabelBlock(labels, tuple(match_keys(labels, keep_days=True)), 0)
        if not block.is_valid:
            raise ValueError(_describe_bad_label(labels, block.keys))
        self._unknown = canonical(unknown)
        self._index = self._with_unknown(LabelIndex(block))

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
                its count. Missing values and missing rows are skipped. A list or a set is a row,
                but a tuple or a frozenset is one label.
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

    def _with_unknown(self, index: LabelIndex) -> LabelIndex:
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
        counts, label_of_key = _count(values, self._keep_days)
        counts.pop(self._key(unknown), None)
        unseen = list(itertools.compress(counts, self._index.find(list(counts)) == UNKNOWN))
        kept = [key for key in unseen if counts[key] >= min_count]
        if miss := first_retyped(kept, self._keys_by_type(), self._key(self._unknown)):
            raise ValueError(f"Cannot add {miss.key!r} to {self!r}. {miss.explanation}")
        # Sort ties by label first. The sort by count is stable, and keeps that order.
        if not label_of_key and set(map(type, kept)) == {str}:
            kept.sort()
        else:
            kept.sort(key=lambda key: sort_key(label_of_key.get(key, key)))
        kept.sort(key=counts.__getitem__, reverse=True)
        kept = kept[:room]
        return list(map(label_of_key.get, kept, kept))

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

    def _encode_column(
        self, column: LabelCodes, fallback: int | None, locate: Locate
    ) -> np.ndarray:
        keys = match_keys(column.labels, keep_days=self._keep_days)
        known = self._index.find(keys)
        is_missed = known == UNKNOWN
        if is_missed.any():
            # A categorical column may list a label that none of its rows has.
            is_missed &= np.bincount(column.codes.ravel(), minlength=len(keys)) > 0
        if is_missed.any():
            missed = list(itertools.compress(keys, is_missed.tolist()))
            if miss := first_near_miss(missed, self._keys_by_type(), self._key(self._unknown)):
                is_near_miss = np.array([key == miss.key for key in keys])[column.codes]
                raise ValueError(
                    f"Unknown label {miss.key!r} at position {list(locate(is_near_miss))}: it "
                    f"is not in {self!r}. {miss.explanation}"
                )
            if fallback is None:
                raise ValueError(self._describe_unknown(column, is_missed[column.codes], locate))
            known[is_missed] = fallback
        return np.asarray(known.take(column.codes))

    def _keys_by_type(self) -> list[KeysByType]:
        return [block.by_type for block in self._index.blocks]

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
        """Write the vocabulary to a file, which every later release will read.

        The file is UTF-8 JSON, and holds one object with these keys:

        | Key | Value |
        |---|---|
        | `format` | `1` |
        | `labels` | The labels in the order of their ids |
        | `unknown` | The one of `labels` that unknown values get. `null`, or left out, if none |

        A label is a string, a finite number, a boolean, or an array for a tuple.

        A draft is written beside the file and then renamed, so if writing fails, as on a full disk,
        the old file is left as it was. A file that cannot be replaced, because its folder is
        read-only or it is mounted on its own, is written in place once the room for it is claimed.
        A crash can then damage it.
        """
        _write_file(path, self._labels, self._unknown)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote.

        It may since have gained a byte-order mark or Windows line ends, or have become UTF-16.

        Raises:
            ValueError: If the file is malformed or contradicts itself. The message names the cause.
        """
        try:
            labels, unknown = _read_file(path)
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

    def _describe_unknown(self, column: LabelCodes, unknown: np.ndarray, locate: Locate) -> str:
        position = locate(unknown)
        label = column.labels[column.codes[first_position(unknown)]]
        wanted = loose_key(label)
        alike = next((x for x in self._labels if loose_key(x) == wanted), None)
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
    """How often each key occurs in `values`, and the label for each key.

    The second result is empty in the usual case, where every label is its own key.
    """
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


# The file. The docstring of `Vocabulary.save` defines its format.


_FORMAT = 1
_KEYS = ("format", "unknown", "labels")
# How a folder refuses a new file, and how a file that is mounted on its own refuses a rename.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


def _write_file(path: str | os.PathLike[str], labels: tuple[Any, ...], unknown: Any) -> None:
    """Write one label a line. A label that JSON cannot hold raises before the file is opened."""
    for position, label in enumerate(labels):
        if not _is_storable(label):
            raise TypeError(
                f"Label {label!r} at position [{position}] cannot be saved: the file holds "
                "strings, finite numbers, booleans and tuples of them. Convert it to a string."
            )
    dump = json.JSONEncoder(ensure_ascii=False).encode
    lines = ",".join(f"\n    {dump(label)}" for label in labels)
    head = f'  "format": {_FORMAT},\n  "unknown": {dump(unknown)},'
    text = f'{{\n{head}\n  "labels": [{lines}\n  ]\n}}\n'
    # Bytes that were not UTF-8 are held as lone surrogates, which this writes as JSON escapes.
    content = text.encode("utf-8", "backslashreplace")
    try:
        _store(Path(path), content)
    except OSError as error:
        # It may name the draft, which the caller has never heard of.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error


def _read_file(path: str | os.PathLike[str]) -> tuple[tuple[Any, ...], Any]:
    """The labels and the unknown label in a file."""
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        data = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        raise ValueError(f"It is not Unicode text ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON ({error}). Write it with Vocabulary.save.") from None
    if not isinstance(data, dict) or "format" not in data:
        raise ValueError('It has no "format" number. Write it with Vocabulary.save.')
    if type(data["format"]) not in (int, float):
        raise ValueError(f'Its "format" must be a bare number, got {data["format"]!r:.80}.')
    if data["format"] != _FORMAT:
        raise ValueError(
            f"It has format {data['format']!r}, and this release reads format {_FORMAT}. "
            "If a later release wrote it, upgrade jaxonehot."
        )
    if not isinstance(data.get("labels"), list) or data.keys() - _KEYS:
        raise ValueError(
            f'It must hold "format", a list of "labels" and optionally "unknown", '
            f"got {data!r:.200}."
        )
    labels = _tuples(data["labels"])
    unknown = _tuples(data.get("unknown"))
    if unknown is not None and unknown not in labels:
        raise ValueError(
            f'Its "unknown" is {unknown!r:.80}, which is not among its "labels". '
            "Spell that label alike in both places, or add it at the end of the labels."
        )
    return labels, unknown


def _store(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device, which must stay what it is.
        path.write_bytes(content)
        return
    try:
        _replace(path.resolve(), content)  # A link stays a link, and its target changes.
    except OSError as error:
        if error.errno not in _CANNOT_REPLACE or not path.exists():
            raise
        _overwrite(path, content)


def _replace(path: Path, content: bytes) -> None:
    """Make `path` hold `content`, so that it holds the old or the new at every moment."""
    # A rename is one step only within a file system, so the draft lies beside the file.
    with tempfile.TemporaryDirectory(prefix=".jaxonehot-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # A full disk may show only now.
        if path.exists():
            path.open("ab").close()  # A rename would also replace a file that is read-only.
            shutil.copymode(path, draft)
        draft.replace(path)


def _overwrite(path: Path, content: bytes) -> None:
    """Write in place. The room is claimed first, so that a full disk spares the old content."""
    old_size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(b" " * (len(content) - old_size))
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Left to itself, `json` keeps the last value of a key that repeats."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'It gives "{key}" {count} times. Keep the right one.')
    return dict(pairs)


def _is_storable(label: Any) -> bool:
    if isinstance(label, tuple):
        return all(map(_is_storable, label))
    if isinstance(label, float):
        return math.isfinite(label)
    return label is None or isinstance(label, str | int)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
