"""Which values are the same label, and how a label's id is found.

A value goes through two steps. `canonical` unwraps it into the plain Python label that a
`Vocabulary` keeps and gives back. `match_key` turns that into the key by which it is looked up.

    value                          canonical             match_key
    np.bytes_(b"cat")              "cat"                 "cat"
    np.datetime64("2013-01-02")    date(2013, 1, 2)      datetime(2013, 1, 2, 0, 0)
    pd.Timestamp("2013-01-02")     itself                datetime(2013, 1, 2, 0, 0)

The key differs from the label only where libraries write one value in ways that Python finds
unequal. pandas, for one, has no type for a day, and stores its midnight.

A `LabelIndex` maps keys to ids. For a key that it lacks, `first_near_miss` checks whether the
label is there in another type.
"""

import contextlib
import datetime
import decimal
import functools
import itertools
import math
import re
import unicodedata
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxonehot._core.containers import is_missing
from jaxonehot._core.ids import PAD

_CANONICAL = frozenset({str, int, bool, type(None)})
_OWN_KEY = _CANONICAL | {float}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def canonical(value: Any) -> Hashable:
    """`value` as a plain Python label, or `None` if it is missing."""
    if type(value) in _CANONICAL:
        return value
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, tuple):
        return tuple(canonical_labels(value))
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _python_time(value)
    if hasattr(value, "as_py"):  # An Arrow scalar, which equals no Python value.
        return canonical(value.as_py())
    if isinstance(value, np.ndarray) and not value.ndim:
        return canonical(value[()])
    if isinstance(value, np.void):
        if not value.dtype.names:
            return canonical(value.item())
        # A record is read by field, since `item` would turn nanoseconds into bare integers.
        return tuple(canonical(value[name]) for name in value.dtype.names)
    ndim = getattr(value, "ndim", None)
    if ndim == 0:
        value = value.item()
    if ndim or isinstance(value, range) or not isinstance(value, Hashable):
        raise TypeError(
            f"{value!r:.80} cannot be a label. Use a string, a number or a tuple of them."
        )
    return None if value != value else value


def are_canonical(values: Sequence[object]) -> bool:
    """A quick test that `canonical` would change none of `values`. It may miss some cases."""
    return _CANONICAL.issuperset(map(type, values))


def canonical_labels(values: Sequence[object]) -> Sequence[Hashable]:
    """`canonical` of each value."""
    if are_canonical(values):
        return values
    return list(map(canonical, values))


def match_key(label: Any, *, keep_days: bool = False) -> Hashable:
    """What equal canonical labels share. With `keep_days`, a day is not its midnight."""
    if type(label) in _OWN_KEY:
        return label
    if isinstance(label, tuple):
        return tuple(match_keys(label, keep_days=keep_days))
    if _is_zoned(label):
        return _instant(label)
    if hasattr(label, "to_datetime64"):  # pandas' own times hash unlike NumPy's.
        return _python_time(label.to_datetime64())
    if hasattr(label, "to_timedelta64"):
        return _python_time(label.to_timedelta64())
    is_day = isinstance(label, datetime.date) and not isinstance(label, datetime.datetime)
    if is_day and not keep_days:
        return datetime.datetime.combine(label, datetime.time())
    if isinstance(label, uuid.UUID):  # Arrow and Polars hold its bytes.
        return canonical(label.bytes)
    return label


def match_keys(labels: Sequence[Hashable], *, keep_days: bool = False) -> Sequence[Hashable]:
    """`match_key` of each label."""
    if _OWN_KEY.issuperset(map(type, labels)):
        return labels
    return [match_key(label, keep_days=keep_days) for label in labels]


def holds_ambiguous_time(labels: Sequence[Any]) -> bool:
    """Whether a label is in the hour that a zone repeats when its clocks go back.

    Python finds such a time equal to the one an hour later, so a `dict` would merge the two.
    """
    types = set(map(type, labels))
    if types == {tuple}:
        return holds_ambiguous_time(list(itertools.chain.from_iterable(labels)))
    return not types <= _OWN_KEY and any(map(_is_ambiguous, labels))


def sort_key(label: Any) -> tuple[int, Any]:
    """An order over all labels: numbers, text, tuples, the rest, and then times with a zone."""
    if isinstance(label, int | float):
        return 0, label
    if isinstance(label, str):
        return 1, label
    if isinstance(label, tuple):
        return 2, tuple(map(sort_key, label))
    if _is_zoned(label):
        return 4, _instant(label) - _EPOCH
    if isinstance(label, datetime.date | datetime.timedelta):
        return 3, str(match_key(label))  # Each library prints a time in its own way.
    return 3, str(label)


def loose_key(label: Hashable) -> str:
    """A label without its type, case, padding and Unicode form, to suggest one in an error."""
    return unicodedata.normalize("NFKC", str(label)).strip().casefold().removesuffix(".0")


def _python_time(value: np.datetime64 | np.timedelta64) -> Hashable:
    """The equal `date`, `datetime` or `timedelta`, or else `value` itself."""
    # NumPy gives a bare integer for a unit or a year that Python's types do not have.
    if not isinstance(value.item(), int):
        return value.item()
    coarse = value.astype(f"{value.dtype.kind}8[us]")
    if coarse == value and not isinstance(coarse.item(), int):
        return coarse.item()
    return value


def _is_zoned(label: object) -> bool:
    return isinstance(label, datetime.datetime) and label.utcoffset() is not None


def _instant(time: Any) -> datetime.datetime:
    """`time` at a fixed offset from UTC, where Python compares it by the instant alone."""
    if getattr(time, "nanosecond", 0):
        return time  # Only pandas can hold it, and pandas compares instants.
    offset = datetime.timezone(time.utcoffset())
    return datetime.datetime.combine(time.date(), time.time(), offset)


def _is_ambiguous(label: Any) -> bool:
    if isinstance(label, tuple):
        return holds_ambiguous_time(label)
    if not _is_zoned(label):
        return False
    clock = datetime.datetime.combine(label.date(), label.timetz())
    return clock.replace(fold=0).utcoffset() != clock.replace(fold=1).utcoffset()


# Near misses. One dirty cell makes pandas read a column of numbers as text, and a clean file makes
# it read the postcode "00501" as the number 501. Unless we notice, every such value silently gets
# the label for unknown values.


_TRUTHS = {"true": True, "false": False}
_PARSERS = int, float, datetime.datetime.fromisoformat, datetime.time.fromisoformat
_MAY_PARSE = re.compile(r"[-+.]*\d")


class KeysByType:
    """Some keys, grouped by which of their parts are text. Most vocabularies have one group."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        self.groups: dict[Hashable, Any] = {}
        self._by_value: dict[Hashable, dict[Hashable, Hashable]] = {}
        types = set(map(type, keys))
        if len(types) == 1 and types != {tuple}:
            self.groups[_kind(keys[0])] = keys
            return
        for key in keys:
            self.groups.setdefault(_kind(key), []).append(key)

    def by_value(self, kind: Hashable) -> dict[Hashable, Hashable]:
        """A map from `parsed(key)` to each key of one kind. It is built when a lookup fails."""
        if kind not in self._by_value:
            self._by_value[kind] = {parsed(key): key for key in self.groups[kind]}
        return self._by_value[kind]

    @functools.cached_property
    def row_of_item(self) -> dict[Hashable, Hashable]:
        """A map from each `parsed` item of a key that is a tuple or a frozenset to one such key."""
        rows = (row for kind, keys in self.groups.items() if _is_row(kind) for row in keys)
        return {parsed(item): row for row in rows for item in row}


def parsed(key: Any) -> Hashable:
    """The number, truth value or time that a text stands for. Any other text stays as it is."""
    if isinstance(key, tuple):
        return tuple(map(parsed, key))
    if isinstance(key, float | decimal.Decimal) and math.isfinite(key) and key != int(key):
        return float(np.float32(key))  # A file keeps only the digits that a float32 needs.
    if not isinstance(key, str):
        return key
    text = key.strip()
    if _MAY_PARSE.match(text):
        for parse in _PARSERS:
            with contextlib.suppress(ValueError):
                return parsed(match_key(parse(text)))
    return _TRUTHS.get(text.lower(), key)


class NearMiss(NamedTuple):
    """A key that is almost in a vocabulary, and what to tell the user about it."""

    key: Hashable
    explanation: str


def first_near_miss(
    missed: Sequence[Hashable], held: Sequence[KeysByType], unknown: Hashable
) -> NearMiss | None:
    """One of the `missed` keys that the vocabulary has in another form, if there is any.

    That form may be another type, a tuple that holds the key, or the items of the key. `held` has
    the vocabulary's keys. `unknown` is the key of its label for unknown values, which is ignored.
    """
    holds_rows = {
        _is_row(kind)
        for by_type in held
        for kind, keys in by_type.groups.items()
        if len(keys) > 1 or keys[0] != unknown
    }
    # Where words stand beside pairs of words, either may be unknown while the other is not.
    near_misses: Iterable[NearMiss] = ()
    if holds_rows == {True}:
        near_misses = _items_of_rows(missed, held)
    elif holds_rows == {False}:
        near_misses = _rows_of_items(missed, held)
    return first_retyped(missed, held, unknown) or next(iter(near_misses), None)


def first_retyped(
    missed: Sequence[Hashable], held: Sequence[KeysByType], unknown: Hashable
) -> NearMiss | None:
    """As `first_near_miss`, for another type only: `"7"` was missed, and `7` is held."""
    groups = [(by_type, kind) for by_type in held for kind in by_type.groups]
    if not groups:
        return None
    for given_kind, keys in KeysByType(missed).groups.items():
        others = [(by_type, kind) for by_type, kind in groups if kind != given_kind]
        for (by_type, kind), key in itertools.product(others, keys):
            value = parsed(key)
            if isinstance(value, str):
                continue  # Plain text cannot stand for a label of another type.
            label = by_type.by_value(kind).get(value, unknown)
            if label != unknown:
                return NearMiss(key, explain_retyping(key, label))
    return None


def explain_retyping(given: Hashable, label: Hashable) -> str:
    return (
        f"It holds {label!a}, which is not {given!a}: the column was probably read as another "
        "type, as pandas reads numbers as text if one cell is dirty. Give the reader the column's "
        'dtype, or convert the column, as pd.to_numeric(column, errors="coerce") does. If both '
        "are meant as labels, list both in a Vocabulary."
    )


def _items_of_rows(missed: Sequence[Hashable], held: Sequence[KeysByType]) -> Iterator[NearMiss]:
    for by_type, key in itertools.product(held, missed):
        if row := by_type.row_of_item.get(parsed(key)):
            yield NearMiss(
                key,
                f"It holds whole rows, such as {row!r:.80}, since fit and "
                "extend read a tuple or a frozenset as one label. To have their items as labels, "
                "fit it on [list(row) for row in rows].",
            )


def _rows_of_items(missed: Sequence[Any], held: Sequence[KeysByType]) -> Iterator[NearMiss]:
    groups = [(by_type, kind) for by_type in held for kind in by_type.groups]
    for row in (key for key in missed if isinstance(key, tuple | frozenset)):
        if any(parsed(item) in by_type.by_value(kind) for by_type, kind in groups for item in row):
            yield NearMiss(
                row,
                "It holds its items, but a tuple or a frozenset is read as one label. Use multihot "
                "for bags of labels, or write each row as a list.",
            )


def _kind(key: Hashable) -> Hashable:
    """Which parts of `key` are text. Two keys of one kind cannot differ by type alone."""
    if isinstance(key, tuple):
        return tuple(map(_kind, key))
    if isinstance(key, str):
        return str
    return frozenset if isinstance(key, frozenset) else object


def _is_row(kind: Hashable) -> bool:
    return isinstance(kind, tuple) or kind is frozenset


# From keys to ids.


UNKNOWN = PAD - 1
"""What `find` gives for a key that has no id."""


class LabelBlock:
    """Labels with consecutive ids from `start`. `keys` holds the `match_key` of each."""

    def __init__(self, labels: tuple[Hashable, ...], keys: tuple[Hashable, ...], start: int):
        self.labels = labels
        self.keys = keys
        self.start = start
        self.ids: dict[Hashable, int] = dict(zip(keys, itertools.count(start)))
        # Whether no label is missing or repeated.
        self.is_valid = len(self.ids) == len(keys) and None not in self.ids
        self.ids[None] = PAD
        self.by_type = KeysByType(keys)


class LabelIndex:
    """A map from keys to ids that can be extended without being copied.

    It is a few blocks, each with a `dict` of its own. No block ever changes, so an extended index
    shares the old ones. A new block is merged with those before it that are not much larger, so a
    label is copied only a few times in all.
    """

    def __init__(self, *blocks: LabelBlock) -> None:
        self.blocks = blocks

    def __len__(self) -> int:
        return self.blocks[-1].start + len(self.blocks[-1].keys)

    def labels(self) -> Iterator[Hashable]:
        return itertools.chain.from_iterable(block.labels for block in self.blocks)

    def keys(self) -> Iterator[Hashable]:
        return itertools.chain.from_iterable(block.keys for block in self.blocks)

    def id_of(self, key: Hashable) -> int:
        """The id of one key: `PAD` for None, and `UNKNOWN` if it has none."""
        return next((block.ids[key] for block in self.blocks if key in block.ids), UNKNOWN)

    def find(self, keys: Sequence[Hashable]) -> np.ndarray:
        """`id_of` each key."""
        first, *others = self.blocks
        ids = np.fromiter(map(first.ids.get, keys, itertools.repeat(UNKNOWN)), np.int32, len(keys))
        for block in others:
            places = np.flatnonzero(ids == UNKNOWN)
            ids[places] = [block.ids.get(keys[place], UNKNOWN) for place in places.tolist()]
        return ids

    def extended(self, labels: Sequence[Hashable], keys: Sequence[Hashable]) -> "LabelIndex":
        """This index, and after it `labels`, which must be distinct and new."""
        if not labels:
            return self
        blocks, start = list(self.blocks), len(self)
        labels, keys = tuple(labels), tuple(keys)
        # Each block stays over twice as large as the next, so there are only a few of them.
        while blocks and len(blocks[-1].keys) <= 2 * len(keys):
            last = blocks.pop()
            labels, keys, start = last.labels + labels, last.keys + keys, last.start
        return LabelIndex(*blocks, LabelBlock(labels, keys, start))
