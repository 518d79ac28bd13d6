"""How kernels are told which ids form a bag, and what each bag adds to a table.

The bags `[[4, 1], [1]]` of a table with 5 rows can be given in two forms:

    padded:  ids = [[4, 1], [1, 5]]
    ragged:  ids = [4, 1, 1],  segments = [0, 0, 1]

Several tables can also be seen as one tall table, so that one kernel serves them all. Each gets a
range of *keys*, with one more than it has rows, for the id that is no row:

    heights  3            2
    ids      [2, 0, 3]    [1, 1]
    keys     [2, 0, 3,     5, 5]

The ids of a table keep their positions, and sorting the keys moves none out of its table's share.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxonehot._core.arrays import expand
from jaxonehot._core.sharding import vary_like, varying_axes


class Entries(NamedTuple):
    """The ids of some bags, and their weights."""

    ids: Array
    """Padded bags have shape `(..., K)`, and ragged ones are one vector."""
    weights: Array | None = None
    """One for each id. None stands for ones."""
    segments: Array | None = None
    """For ragged bags, the number of each id's bag. It never goes down."""


class IndexedSlices(NamedTuple):
    """One term of a sparse gradient: each bag's row, times each id's weight, added at that id.

    The ids of a bag share one row, which is stored once. The row of an id that stands for nothing
    may hold anything, NaN included. The other fields are those of `Entries`.
    """

    ids: Array
    rows: Array
    weights: Array | None = None
    segments: Array | None = None

    @classmethod
    def of(cls, ids: Array, rows: Array) -> "IndexedSlices":
        """One row for each id. The ids may have any shape."""
        row_shape = rows.shape[ids.ndim :]
        return cls(ids.reshape(ids.size, 1), rows.reshape(ids.size, *row_shape))

    @classmethod
    def of_bags(cls, entries: Entries, rows: Array) -> "IndexedSlices":
        """One row for each bag. Padded bags may have any batch shape."""
        if entries.segments is not None:
            return cls(entries.ids, rows, entries.weights, entries.segments)
        *batch_shape, width = entries.ids.shape
        count = math.prod(batch_shape)
        entries = jax.tree.map(lambda array: array.reshape(count, width), entries)
        rows = rows.reshape(count, *rows.shape[len(batch_shape) :])
        return cls(entries.ids, rows, entries.weights)

    @property
    def entries(self) -> Entries:
        return Entries(self.ids, self.weights, self.segments)

    def astype(self, dtype: DTypeLike) -> "IndexedSlices":
        """The same rows and weights in another dtype."""
        rows, weights = jax.tree.map(lambda x: x.astype(dtype), (self.rows, self.weights))
        return self._replace(rows=rows, weights=weights)

    def row_per_id(self) -> Array:
        """What is added at each id, of shape `(*ids.shape, *row_shape)`."""
        return row_per_id(self.rows, self.entries)

    def as_block(self, number: Array) -> "IndexedSlices":
        """This term as block `number` of several like it, which are to be joined along axis 0."""
        if self.segments is None:
            return self
        first_bag = number.astype(self.segments.dtype) * self.rows.shape[0]
        return self._replace(segments=self.segments + first_bag)

    def summed(self) -> "IndexedSlices":
        """The sum of a stack of terms, whose arrays all have one more leading axis."""
        blocks = jax.vmap(IndexedSlices.as_block)(self, jnp.arange(self.ids.shape[0]))
        return jax.tree.map(lambda array: lax.collapse(array, 0, 2), blocks)


def weighted(rows: Array, weights: Array | None) -> Array:
    """Each row times its weight."""
    if weights is None:
        return rows
    return rows * expand(weights, rows.ndim)


def row_per_id(rows: Array, entries: Entries) -> Array:
    """From one row for each bag, one weighted row for each id."""
    if entries.segments is not None:
        if rows.shape[0] == 0:
            return jnp.zeros((entries.ids.size, *rows.shape[1:]), rows.dtype)
        repeated = rows.at[entries.segments].get(mode="clip", wrap_negative_indices=False)
        return weighted(repeated, entries.weights)
    id_axis = entries.ids.ndim - 1
    other_axes = [axis for axis in range(rows.ndim + 1) if axis != id_axis]
    repeated = lax.broadcast_in_dim(rows, entries.ids.shape + rows.shape[id_axis:], other_axes)
    return weighted(repeated, entries.weights)


def all_ids(parts: tuple[IndexedSlices, ...]) -> Array:
    """The ids of all `parts`, as one vector."""
    return jnp.concatenate([part.ids.ravel() for part in parts])


def all_rows(parts: tuple[IndexedSlices, ...]) -> Array:
    """The row of each of `all_ids`."""
    row_shape = parts[0].rows.shape[1:]
    return jnp.concatenate([part.row_per_id().reshape(part.ids.size, *row_shape) for part in parts])


def joined(parts: Sequence[IndexedSlices]) -> IndexedSlices:
    """The sum of `parts` as one term, which has the ids of `all_ids` and no row for each id."""
    if len(parts) == 1:
        return parts[0]
    # The result is ragged. The bags of each part are numbered on from those of the one before.
    segments, first = [], 0
    for ids, rows, _, own in parts:
        bags = lax.broadcasted_iota(jnp.int32, ids.shape, 0) if own is None else own
        segments.append(first + jnp.minimum(bags, len(rows) - 1).astype(jnp.int32).ravel())
        first += len(rows)

    rows = jnp.concatenate([part.rows for part in parts])
    weights = None
    if any(part.weights is not None for part in parts):
        weights = jnp.concatenate([_weights_or_ones(part, rows.dtype) for part in parts])
    return IndexedSlices(all_ids(tuple(parts)), rows, weights, jnp.concatenate(segments))


def _weights_or_ones(part: IndexedSlices, dtype: DTypeLike) -> Array:
    if part.weights is None:
        return jnp.ones(part.ids.size, dtype)
    return part.weights.ravel()


def positions_in(keys: Array) -> Array:
    """0, 1, 2 and so on, one for each of `keys`. Inside `shard_map` they vary as `keys` do."""
    return vary_like(jnp.arange(keys.size, dtype=jnp.int32), keys)


def starts_a_run(keys: Array) -> Array:
    """Which of the sorted `keys` are the first of a run of equal ones."""
    return (positions_in(keys) == 0) | (keys != jnp.roll(keys, 1))


# Several tables as one tall table.

Item = TypeVar("Item")

Result = TypeVar("Result")

_MOST_KEYS = np.iinfo(np.int32).max

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unmerged:
    """One table's gradient, and the places to merge it into: the arguments of `merge`."""

    parts: tuple[IndexedSlices, ...]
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
