"""Which values are labels, and which labels are the same.

A value goes through two steps. `canonical` unwraps it into the plain Python label that a
`Vocabulary` keeps and gives back. `match_key` makes of that the key by which it is looked up.

    value                          canonical             match_key
    np.bytes_(b"cat")              "cat"                 "cat"
    np.datetime64("2013-01-02")    date(2013, 1, 2)      datetime(2013, 1, 2, 0, 0)
    pd.Timestamp("2013-01-02")     itself                datetime(2013, 1, 2, 0, 0)

The key differs from the label only where libraries write one value in ways that Python finds
unequal. pandas, for one, has no type for a day, and stores its midnight.
"""

import datetime
import itertools
import unicodedata
import uuid
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxonehot._core.containers import is_missing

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
    kinds = set(map(type, labels))
    if kinds == {tuple}:
        return holds_ambiguous_time(list(itertools.chain.from_iterable(labels)))
    return not kinds <= _OWN_KEY and any(map(_is_ambiguous, labels))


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


def loosely(label: Hashable) -> str:
    """What is left of a label without its type, case, padding and Unicode form."""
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
