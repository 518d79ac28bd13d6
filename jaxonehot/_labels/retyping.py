"""Noticing values that miss a vocabulary only because they were read as another type.

One dirty cell makes pandas read a column of numbers as text, and a clean file makes it read the
postcode "00501" as the number 501. Every such value would get the unknown label without a word.
"""

import contextlib
import datetime
import decimal
import functools
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxonehot._labels.identity import match_key

_TRUTHS = {"true": True, "false": False}
_PARSERS = int, float, datetime.datetime.fromisoformat, datetime.time.fromisoformat
_MAY_SPELL = re.compile(r"[-+.]*\d")

ByValue = dict[Hashable, Hashable]
"""Keys, each under what it spells."""


class Kinds:
    """Some keys, grouped by which of their parts are text. Most vocabularies have one group."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        self.groups: dict[Hashable, Any] = {}
        self._by_value: dict[Hashable, ByValue] = {}
        types = set(map(type, keys))
        if len(types) == 1 and types != {tuple}:
            self.groups[_kind(keys[0])] = keys
            return
        for key in keys:
            self.groups.setdefault(_kind(key), []).append(key)

    def by_value(self, kind: Hashable) -> ByValue:
        """The keys of one kind. They are parsed only once a value of another kind is missed."""
        if kind not in self._by_value:
            self._by_value[kind] = {spelled(key): key for key in self.groups[kind]}
        return self._by_value[kind]

    @functools.cached_property
    def row_of_item(self) -> dict[Hashable, Hashable]:
        """For what each item of a tuple or a set spells, one such key."""
        rows = (row for kind, keys in self.groups.items() if _is_row(kind) for row in keys)
        return {spelled(item): row for row in rows for item in row}


def spelled(key: Any) -> Hashable:
    """The number, truth value or time that a text spells. Any other text stays as it is."""
    if isinstance(key, tuple):
        return tuple(map(spelled, key))
    if isinstance(key, float | decimal.Decimal) and math.isfinite(key) and key != int(key):
        return float(np.float32(key))  # A file keeps only the digits that a float32 needs.
    if not isinstance(key, str):
        return key
    text = key.strip()
    if _MAY_SPELL.match(text):
        for parse in _PARSERS:
            with contextlib.suppress(ValueError):
                return spelled(match_key(parse(text)))
    return _TRUTHS.get(text.lower(), key)


class Confusion(NamedTuple):
    key: Hashable
    explanation: str


def first_confusion(
    missed: Sequence[Hashable], held: Sequence[Kinds], unknown: Hashable
) -> Confusion | None:
    """A key that was `missed`, and yet is `held`: in another type, as a row's item or as its row.

    `unknown` is the key of the label for unknown values, which says nothing of the others.
    """
    holds_rows = {
        _is_row(kind)
        for kinds in held
        for kind, keys in kinds.groups.items()
        if len(keys) > 1 or keys[0] != unknown
    }
    # Where words stand beside pairs of words, either may be unknown while the other is not.
    confusions: Iterable[Confusion] = ()
    if holds_rows == {True}:
        confusions = _items_of_rows(missed, held)
    elif holds_rows == {False}:
        confusions = _rows_of_items(missed, held)
    return first_retyped(missed, held, unknown) or next(iter(confusions), None)


def first_retyped(
    missed: Sequence[Hashable], held: Sequence[Kinds], unknown: Hashable
) -> Confusion | None:
    """A key that was `missed`, and is `held` in another type. The `unknown` one does not count."""
    groups = [(kinds, kind) for kinds in held for kind in kinds.groups]
    if not groups:
        return None
    for given_kind, keys in Kinds(missed).groups.items():
        others = [(kinds, kind) for kinds, kind in groups if kind != given_kind]
        for (kinds, kind), key in itertools.product(others, keys):
            value = spelled(key)
            label = unknown if isinstance(value, str) else kinds.by_value(kind).get(value, unknown)
            if label != unknown:
                return Confusion(key, explain_retyping(key, label))
    return None


def explain_retyping(given: Hashable, label: Hashable) -> str:
    return (
        f"It holds {label!a}, which is not {given!a}: the column was probably read as another "
        "type, as pandas reads numbers as text if one cell is dirty. Give the reader the column's "
        'dtype, or convert the column, as pd.to_numeric(column, errors="coerce") does. If both '
        "are meant as labels, list both in a Vocabulary."
    )


def _items_of_rows(missed: Sequence[Hashable], held: Sequence[Kinds]) -> Iterator[Confusion]:
    for kinds, key in itertools.product(held, missed):
        if row := kinds.row_of_item.get(spelled(key)):
            yield Confusion(
                key,
                f"It holds whole rows, such as {row!r:.80}, since fit and "
                "extend read a tuple or a frozenset as one label. To have their items as labels, "
                "fit it on [list(row) for row in rows].",
            )


def _rows_of_items(missed: Sequence[Any], held: Sequence[Kinds]) -> Iterator[Confusion]:
    groups = [(kinds, kind) for kinds in held for kind in kinds.groups]
    for row in (key for key in missed if isinstance(key, tuple | frozenset)):
        if any(spelled(item) in kinds.by_value(kind) for kinds, kind in groups for item in row):
            yield Confusion(
                row,
                "It holds its items, but a tuple or a frozenset is read as one label. Use multihot "
                "for bags of labels, or write each row as a list.",
            )


def _kind(key: Hashable) -> Hashable:
    if isinstance(key, tuple):
        return tuple(map(_kind, key))
    if isinstance(key, str):
        return str
    return frozenset if isinstance(key, frozenset) else object


def _is_row(kind: Hashable) -> bool:
    return isinstance(kind, tuple) or kind is frozenset
