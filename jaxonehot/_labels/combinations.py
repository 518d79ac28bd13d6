"""Where the ids of crossed lists go, with no loop over the rows.

A cross has an id for each combination of its columns' labels, the last column changing fastest. A
row's bag holds those of its first feature, then those of the second, and so on:

    tags      days      features: tags, (tags, days)
    [a, b]    [1, 2]    [a, b, a1, a2, b1, b2]
    [c]       []        [c]
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

_MOST_IDS = 2**31 - 1


class Combinations:
    """The layout for some features. Each has, for each of its columns, the length of each row."""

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

            items = []
            for lengths in reversed(columns):
                numbers, within_row = np.divmod(numbers, np.repeat(lengths, counts))
                items.append(np.repeat(_starts(lengths), counts) + within_row)
            yield places, items[::-1]


def _starts(lengths: np.ndarray) -> np.ndarray:
    return lengths.cumsum() - lengths
