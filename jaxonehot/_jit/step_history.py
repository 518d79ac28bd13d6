"""A history of idle steps, which holds the composed transition from each past time until now.

A row keeps the time of its last update, and catches up by the transition from that time. Adding
each step to a transition for every earlier time would cost more as the run goes on. Two things keep
the cost fixed, whatever the gap and the height.

**Time is periodic.** Each step also *sweeps* the next 256 rows: it touches them with a zero
gradient. After a *period* of `height / 256` steps every row has been updated, so the times can be
used again. Tables that share a history have the period of the tallest, and the others sweep fewer
rows.

**Transitions close.** Times come in blocks. When its block ends, a transition takes no more steps.
It then points to a transition of the next level, which has one for the start of each block. With
blocks of 4:

    time      0   1   2   3   4   5   6   7   8   9   10  11  12  13  now
    level 0                       o-----------|                   o--->
    level 1                                   o----------------------->

A row that was last updated at 5 takes the transition from 5 to 8, and then the one from 8 to now.
A row from 13 takes just one. A step is added to one block of each level, and with blocks of 256,
three levels serve any table. Adam's curves are read only from level 0, so its blocks stay open for
as long again as a momentum lasts.

A history is stored as one array of *entries*. Each is a pointer to the next entry, followed by the
numbers of a transition.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import vary_like
from jaxonehot._jit import transitions
from jaxonehot._jit.transitions import TransitionLayout

SWEPT_ROWS = 256
BLOCK = 256

_LONGEST_PERIOD = 2**23
"""A pointer is a float32, which counts exactly up to twice this. It allows for 2**31 rows."""

EMPTY = 0
"""This entry stays all zeros: the transition of no steps, which points to itself."""

_SINCE_THE_START = 1
"""In a history that `upgrade.py` opens, this entry has every step of the run. A row that `grow`
added starts from it, by a last update at -1."""


_ONE_NUMBER = lax.GatherDimensionNumbers((), (0,), (0,))


class Level(NamedTuple):
    """The transitions that start at every `stride`th time of a period."""

    first: int
    """The number of its first entry."""
    size: int
    stride: int
    open_blocks: int
    """How many of its latest blocks take each step."""

    @property
    def end(self) -> int:
        return self.first + self.size

    @property
    def blocks(self) -> int:
        return _ceil_div(self.size, BLOCK)

    @property
    def is_top(self) -> bool:
        """Whether all its transitions are always open, so that no later level is needed."""
        return self.blocks <= self.open_blocks


def period_for(height: int) -> int:
    """The steps until the time is 0 again. They fill the blocks of each level below the top."""
    steps = _ceil_div(height, max(SWEPT_ROWS, _ceil_div(height, _LONGEST_PERIOD)))
    unit = 1
    while steps > unit * BLOCK:
        unit *= BLOCK
    return _ceil_div(steps, unit) * unit


def start(layout: TransitionLayout, period: int, dtype: DTypeLike) -> Array:
    """The entries of a history with no steps."""
    return jnp.zeros((levels_for(period, open_blocks(layout))[-1].end, 1 + layout.width), dtype)


def swept_ids(now: Array, period: int, height: int) -> Array:
    """The rows that the step from `now` must touch. Where they run out, it gives the height."""
    # With a power of two, tables of many heights have few shapes, and each shape is traced once.
    count = 1 << (_ceil_div(height, period) - 1).bit_length()
    # In this order nothing can overflow.
    first = jnp.minimum(now.astype(id_dtype(height)), (height - 1) // count) * count
    return first + jnp.minimum(jnp.arange(count, dtype=first.dtype), height - first)


class EntryWrites(NamedTuple):
    """New values for some entries of a history. A number past its end stands for none."""

    numbers: Array
    values: Array

    def written_to(self, entries: Array) -> Array:
        return entries.at[self.numbers].set(self.values, mode="drop", wrap_negative_indices=False)


def writes_of_step(
    step: transitions.IdleNumbers,
    entries: Array,
    layout: TransitionLayout,
    period: int,
    now: Array,
    advances: Array,
) -> EntryWrites:
    """What the step from `now` writes to the entries. Unless time `advances`, that is nothing."""
    levels = levels_for(period, open_blocks(layout))
    then = (now + 1) % period
    windows = [_window(level, now, then) for level in levels]
    window = _Window(*map(jnp.concatenate, zip(*windows, strict=True)))

    old = entries.at[window.numbers, 1:].get(mode="clip", wrap_negative_indices=False)
    old = jnp.where(window.starts[:, None], 0, old)
    pointers = window.pointers.astype(old.dtype)[:, None]
    new = jnp.concatenate([pointers, transitions.extended(layout, old, step)], axis=1)

    # An entry is cleared as its time comes, since a transition that has just closed points to it.
    arrivals = jnp.stack([level.first + then // level.stride for level in levels])
    has_arrived = jnp.stack([then % level.stride == 0 for level in levels])
    is_written = jnp.concatenate([window.is_open, has_arrived]) & advances
    numbers = jnp.where(is_written, jnp.concatenate([window.numbers, arrivals]), len(entries))
    return EntryWrites(numbers, jnp.pad(new, [(0, len(levels)), (0, 0)]))


def applied_since(
    entries: Array,
    layout: TransitionLayout,
    period: int,
    now: Array,
    last_updates: Array,
    old: Mapping[int, Array],
) -> dict[int, Array]:
    """`transitions.applied`, from each last update until now. It takes one row, or whole tables.

    A row program can take numbers only from a vector, so it gives the `entries` flattened.
    """
    ndim = max(row.ndim for row in old.values())

    def reader(entry: Array) -> transitions.Reader:
        """It counts the columns of the entry's transition, so the pointer is at -1."""
        varying, entry = vary_like((entries, entry), (entries, now, entry))
        if entries.ndim == 1:
            first = lax.expand_dims(entry * (1 + layout.width), [0])
            return lambda column: lax.gather(
                varying, first + (1 + column), _ONE_NUMBER, (1,), mode="promise_in_bounds"
            )
        if entry.ndim:
            entry = lax.expand_dims(entry, range(entry.ndim, ndim))
        numbers = varying.at[entry].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return lambda column: lax.index_in_dim(numbers, 1 + column, axis=-1, keepdims=False)

    levels = levels_for(period, open_blocks(layout))
    # Follow the pointers up the levels. A transition that is still open points to `EMPTY`.
    readers = [reader(jnp.where(last_updates == now, EMPTY, levels[0].first + last_updates))]
    for _ in levels[1:]:
        readers.append(reader(readers[-1](-1).astype(jnp.int32)))
    return transitions.applied(layout, readers, old)


class _Window(NamedTuple):
    """The entries that may be open at some time."""

    numbers: Array
    is_open: Array
    """Whether it takes this step. One whose time comes round again is cleared instead."""
    starts: Array
    """Whether this step is the first of its transition."""
    pointers: Array
    """If this step is its last, the entry that goes on from there."""


def _window(level: Level, now: Array, then: Array) -> _Window:
    """The window of the step that takes the time from `now` to `then`."""
    current = now // level.stride
    if level.is_top:
        numbers = jnp.arange(level.size, dtype=jnp.int32)
        is_open = jnp.ones(level.size, bool)
        pointers = jnp.full(level.size, EMPTY, jnp.int32)
    else:
        blocks_back, offsets = jnp.divmod(
            jnp.arange(level.open_blocks * BLOCK, dtype=now.dtype), BLOCK
        )
        numbers = (current // BLOCK - blocks_back) % level.blocks * BLOCK + offsets
        is_open = (blocks_back > 0) | (numbers <= current)
        next_block, into_block = jnp.divmod(then, level.stride * BLOCK)
        closes = (into_block == 0) & (blocks_back == level.open_blocks - 1)
        pointers = jnp.where(closes, level.end + next_block, EMPTY)
    times = numbers * level.stride
    return _Window(level.first + numbers, is_open & (times != then), times == now, pointers)


def levels_for(period: int, open_blocks: int) -> list[Level]:
    levels = [Level(_SINCE_THE_START + 1, period, 1, open_blocks)]
    while not levels[-1].is_top:
        below = levels[-1]
        levels.append(Level(below.end, below.blocks, below.stride * BLOCK, 1))
    return levels


def open_blocks(layout: TransitionLayout) -> int:
    """How many blocks of level 0 take each step."""
    if layout.adam is None:
        return 1
    return 1 + _ceil_div(layout.adam.sampling.lifetime, BLOCK)


def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)
