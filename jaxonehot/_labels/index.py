"""From labels to their ids, in a form that can be extended without being copied.

An index is a few blocks of labels, each with a `dict` of its own. No block ever changes, so an
extended index shares the old ones. A new block is merged with those before it that are not much
larger. So there are few blocks, and a label is copied only a few times in all.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from jaxonehot._core.ids import PAD
from jaxonehot._labels.retyping import Kinds

UNKNOWN = PAD - 1
"""What `find` gives for a key that has no id."""


class Block:
    """Labels with consecutive ids from `start`. `keys` holds the `match_key` of each."""

    def __init__(self, labels: tuple[Hashable, ...], keys: tuple[Hashable, ...], start: int):
        self.labels = labels
        self.keys = keys
        self.start = start
        self.ids: dict[Hashable, int] = dict(zip(keys, itertools.count(start)))
        self.is_valid = len(self.ids) == len(keys) and None not in self.ids
        self.ids[None] = PAD
        self.kinds = Kinds(keys)


class Index:
    def __init__(self, *blocks: Block) -> None:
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

    def extended(self, labels: Sequence[Hashable], keys: Sequence[Hashable]) -> "Index":
        """This index, and after it `labels`, which must be distinct and new."""
        if not labels:
            return self
        blocks, start = list(self.blocks), len(self)
        labels, keys = tuple(labels), tuple(keys)
        while blocks and len(blocks[-1].keys) <= 2 * len(keys):
            last = blocks.pop()
            labels, keys, start = last.labels + labels, last.keys + keys, last.start
        return Index(*blocks, Block(labels, keys, start))
