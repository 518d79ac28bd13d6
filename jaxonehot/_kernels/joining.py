"""Several tables as one tall table, so that one kernel can serve them all.

Each table gets a span of keys, with one more than it has rows, for the id that is no row:

    heights  3            2
    ids      [2, 0, 3]    [1, 1]
    keys     [2, 0, 3,     5, 5]

The ids of a table keep their positions, and sorting the keys moves none out of its table's share.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._core.sharding import varying_axes
from jaxonehot._kernels.contribution import Contribution

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_KEYS = np.iinfo(np.int32).max
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unmerged:
    """One table's gradient, and the layout to merge it into. They are the arguments of `merge`."""

    parts: tuple[Contribution, ...]
    height: int = dataclasses.field(metadata=_STATIC)
    size: int = dataclasses.field(metadata=_STATIC)
    packed: bool = dataclasses.field(metadata=_STATIC)

    @property
    def num_ids(self) -> int:
        return sum(part.ids.size for part in self.parts)

    @property
    def row_elements(self) -> int:
        return math.prod(self.parts[0].rows.shape[1:])


def joinable(gradients: Sequence[Unmerged]) -> list[Hashable]:
    """A label for each gradient. Those with equal labels can be joined."""
    labels: list[Hashable] = []
    spans: dict[Hashable, tuple[int, int]] = {}
    for gradient in gradients:
        ids, rows, *_ = gradient.parts[0]
        kind = ids.dtype, rows.shape[1:], rows.dtype, varying_axes(gradient.parts)
        # Once the keys of a kind would pass 32 bits, another group of that kind begins.
        group, used = spans.get(kind, (0, 0))
        if used + gradient.height > _MOST_KEYS:
            group += 1
            used = 0
        spans[kind] = group, used + gradient.height + 1
        labels.append((kind, group))
    return labels


def in_groups(
    run: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], labels: Sequence[Hashable]
) -> list[Result]:
    """The result for each item, from one call of `run` on all the items that share a label."""
    groups: dict[Hashable, list[int]] = {}
    for number, label in enumerate(labels):
        groups.setdefault(label, []).append(number)

    results: dict[int, Result] = {}
    for numbers in groups.values():
        results.update(zip(numbers, run([items[number] for number in numbers]), strict=True))
    return [results[number] for number in range(len(items))]


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where each of some consecutive stretches starts, and then where the last one ends."""
    return list(itertools.accumulate(sizes, initial=0))


def repeated(values: Sequence[int] | Array, counts: Sequence[int], dtype: np.dtype) -> Array:
    """`jnp.repeat(values, counts)`, in a form that fuses into whatever uses it."""
    values = jnp.asarray(values, dtype)
    if len(counts) == 1:
        return jnp.broadcast_to(values, counts)
    *starts, total = offsets(counts)
    has_begun = jnp.arange(total, dtype=jnp.int32)[:, None] >= np.array([starts[1:]], np.int32)
    return values.at[has_begun.sum(1, dtype=jnp.int32)].get(mode="clip")


def first_keys(gradients: Sequence[Unmerged]) -> list[int]:
    """The key of row 0 of each table."""
    return offsets(gradient.height + 1 for gradient in gradients)[:-1]


def all_keys(gradients: Sequence[Unmerged]) -> Array:
    """The key of each id of each gradient, as one vector."""
    ids = jnp.concatenate([part.ids.ravel() for gradient in gradients for part in gradient.parts])
    if len(gradients) == 1:
        return ids
    counts = [gradient.num_ids for gradient in gradients]
    return ids + repeated(first_keys(gradients), counts, ids.dtype)
