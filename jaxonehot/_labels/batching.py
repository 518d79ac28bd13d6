"""Cutting a data set into batches that have few distinct shapes."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxonehot._core.arrays import is_on_host
from jaxonehot._core.containers import UnequalRows, to_numpy
from jaxonehot._core.ids import PAD, static_count
from jaxonehot._encoding.bags import is_concrete
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.flat import Flat
from jaxonehot._encoding.multihot import MultiHot

_MAX_SHAPES = 8


def batches(
    *arrays: Any,
    batch_size: int,
    shuffle: bool = False,
    seed: int | np.random.Generator | None = None,
    drop_remainder: bool = False,
) -> Iterator[Any]:
    """One epoch: `array[i : i + batch_size]` of each array, in at most 8 distinct shapes.

    The entries of a ragged `MultiHot` are padded with `PAD` to one of a few sizes, so that a jitted
    step compiles at most 8 times. Sizes are powers of two, so a batch stores under twice its
    entries and later epochs reuse the compiled steps. If that would give more than 8 shapes,
    batches of similar size share one, chosen to store the least.

    JAX arrays and encodings of them come back on the default device, and all else on the host.
    Masks are kept. Text, times with a zone, and integers that a float would round come back as
    Python objects, so a batch has the labels of its column. In a list, a tuple that holds text or a
    time is one label, and tuples of numbers are an axis.

    Args:
        *arrays: Encodings, arrays, lists, SciPy sparse matrices, or columns and tables of pandas,
            Arrow or Polars, with equally many rows; or dicts and tuples of them.
        batch_size: The number of rows in a batch.
        shuffle: Whether to take the rows in a random order.
        seed: What `np.random.default_rng` takes. One `Generator` gives each epoch a new order.
        drop_remainder: Whether to leave out a last batch that is short.

    Returns:
        An iterator of tuples with a batch of each array, or of bare batches for a single array.

    >>> x = joh.MultiHot.from_rows([[0, 1, 2], [], [1]], 3)
    >>> [(x.indices.tolist(), y.tolist()) for x, y in joh.batches(x, [7, 8, 9], batch_size=2)]
    [([0, 1, 2, -1], [7, 8]), ([1], [9])]
    """
    if static_count(batch_size, "batch_size") == 0:
        raise ValueError("batch_size must be 1 or more, got 0.")
    if seed is not None and not shuffle:
        raise ValueError("A seed has no effect unless the rows are shuffled. Pass shuffle=True.")
    tree = arrays[0] if len(arrays) == 1 else arrays
    is_column = lambda node: isinstance(node, Encoding | list)
    named, treedef = jax.tree.flatten_with_path(tree, is_column)
    columns = [_HostArray(f"arrays{jax.tree_util.keystr(path)}", data) for path, data in named]
    count = _common_length(columns)
    order = np.random.default_rng(seed).permutation(count) if shuffle else np.arange(count)
    if drop_remainder:
        order = order[: count - count % batch_size]
    starts = np.arange(0, order.size, batch_size)
    # For each batch and each array, this is the number of ragged entries.
    needed = np.stack([np.add.reduceat(c.lengths[order], starts) for c in columns], axis=1)
    # A short last batch has a shape of its own, whatever its size.
    full, short = np.split(needed, [order.size // batch_size])
    sizes = [*_sizes(full, _MAX_SHAPES - len(short)), *_round_up(short, 1)]

    def batch(start: int, sizes: np.ndarray) -> Any:
        rows = order[start : start + batch_size]
        return jax.tree.unflatten(
            treedef, [c.take(rows, int(n)) for c, n in zip(columns, sizes, strict=True)]
        )

    return map(batch, starts.tolist(), sizes)


class _HostArray:
    """One array of the data set, in host memory. `lengths` counts the entries of ragged rows."""

    def __init__(self, name: str, data: Any) -> None:
        if not is_concrete(data):
            raise TypeError(f"batches runs on the host, but {name} is traced. Call it outside jit.")
        if hasattr(type(data), "tocsr"):
            data = MultiHot.from_scipy(data)
        self.name = name
        self.on_device = isinstance(data, Encoding | jax.Array) and not is_on_host(data)
        if not isinstance(data, Encoding):
            data = _as_array(data, name)
        if data.ndim < 1 + isinstance(data, Encoding):
            raise ValueError(
                f"batches cuts along axis 0, but {name} has no batch axis: it is {data!r:.80}. "
                "Give the size by name, as batch_size=."
            )
        self.data = jax.device_get(data) if isinstance(data, Encoding) else data
        self.flat = None
        self.lengths = np.broadcast_to(0, len(data))
        if isinstance(data, MultiHot) and isinstance(data._stored, Flat):
            self.flat = flat = jax.device_get(data._bags())
            self.selection = flat.selection()
            lengths = np.bincount(flat.rows[flat.ids != PAD], minlength=flat.num_rows)
            self.lengths = lengths[self.selection].sum(tuple(range(1, self.selection.ndim)))

    def take(self, rows: np.ndarray, size: int) -> Any:
        """The batch of `rows`, with `size` entries if it is ragged."""
        if self.flat is None:
            batch = jax.tree.map(lambda array: array[rows], self.data)
        else:
            bags = self.flat.compacted(self.selection[rows], size)
            batch = MultiHot._from_bags(bags, self.data.num_classes)
        return jax.device_put(batch) if self.on_device else batch


def _as_array(data: Any, name: str) -> np.ndarray:
    try:
        return to_numpy(data)
    except UnequalRows as error:
        raise ValueError(
            f"The rows of {name} differ in length. Encode them with MultiHot.from_rows, or with "
            "multihot if they hold labels."
        ) from error


def _common_length(columns: list[_HostArray]) -> int:
    if not columns:
        raise ValueError("batches needs at least one array.")
    first = columns[0]
    for column in columns:
        if len(column.data) != len(first.data):
            raise ValueError(
                f"batches needs equally many rows in each array, but {first.name} has "
                f"{len(first.data)} and {column.name} has {len(column.data)}."
            )
    return len(first.data)


def _round_up(counts: np.ndarray, digits: int) -> np.ndarray:
    """The next numbers that have at most `digits` significant binary digits."""
    step = 2 ** np.maximum(np.frexp(counts)[1].astype(np.int64) - digits, 0)
    return -(-counts // step) * step


def _sizes(needed: np.ndarray, max_shapes: int) -> np.ndarray:
    """For each batch and array, a size of at least `needed`, in few distinct combinations."""
    # Powers of two waste under half, and come back in the next epoch.
    sizes = _round_up(needed, 1)
    if len(np.unique(sizes, axis=0)) <= max_shapes:
        return sizes
    # Otherwise batches with similar totals share the size of their largest.
    levels, level = np.unique(_round_up(needed.sum(1), 3), return_inverse=True)
    largest = np.zeros((levels.size, needed.shape[1]), needed.dtype)
    np.maximum.at(largest, level, _round_up(needed, 3))
    for low, high in itertools.pairwise(_cheapest_cuts(largest, np.bincount(level), max_shapes)):
        largest[low:high] = largest[low:high].max(0)
    return largest[level]


def _cheapest_cuts(largest: np.ndarray, counts: np.ndarray, groups: int) -> tuple[int, ...]:
    """The bounds of at most `groups` runs of levels that together store the fewest entries."""
    ends = range(len(counts) + 1)
    stored = {
        (low, high): int(counts[low:high].sum() * largest[low:high].max(0).sum())
        for low, high in itertools.combinations(ends, 2)
    }
    # This is dynamic programming. `best` holds the cost and the bounds of the best way to each end.
    best: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, (0,))}
    for _ in range(groups):
        best |= {
            high: min(
                (cost + stored[low, high], (*cuts, high))
                for low, (cost, cuts) in best.items()
                if low < high
            )
            for high in ends[1:]
        }
    return best[ends[-1]][1]
