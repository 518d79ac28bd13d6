"""What rows owe: each has a stamp, and a ledger has the span from each time until now.

Adding each step to a span for every earlier time would cost more as the run goes on. Two things
keep the cost fixed, whatever the gap and the height.

**Time goes round.** Each step also *sweeps* the next 256 rows: it touches them with a zero
gradient. After a *lap* of `height / 256` steps every row has been paid, and the times are free.
Tables that share a ledger have the lap of the tallest, so the others sweep fewer rows.

**Spans close.** Times come in blocks. When its block ends, a span takes no more steps. It then
points to a span of the next level, which has one for the start of each block. With blocks of 4:

    time      0   1   2   3   4   5   6   7   8   9   10  11  12  13  now
    level 0                       o-----------|                   o--->
    level 1                                   o----------------------->

A row with the stamp 5 pays the span from 5 to 8, and then the one from 8 to now. A row with the
stamp 13 pays one. A step is added to one block of each level, and with blocks of 256, three levels
serve any table. Only level 0 has a drift, so it stays open for as long again as a momentum lasts.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import vary_like
from jaxonehot._jit import transitions
from jaxonehot._jit.transitions import TransitionShape

SWEPT_ROWS = 256
BLOCK = 256

_LONGEST_LAP = 2**23
"""A pointer is a float32, which counts exactly up to twice this. It allows for 2**31 rows."""

EMPTY = 0
"""This entry stays all zeros: the span of no steps, which points to itself."""

_SINCE_THE_START = 1
"""In a ledger that `upgrade.py` opens, this entry has every step of the run. A row that `grow`
added owes it, by a stamp of -1."""


_ONE_NUMBER = lax.GatherDimensionNumbers((), (0,), (0,))


class Level(NamedTuple):
    first: int
    """Its first entry in the ledger."""
    size: int
    stride: int
    """The steps from the start of one of its spans to that of the next."""
    open_blocks: int

    @property
    def end(self) -> int:
        return self.first + self.size

    @property
    def blocks(self) -> int:
        return _pieces(self.size, BLOCK)

    @property
    def is_top(self) -> bool:
        """Whether all its spans are always open, so that no later level is needed."""
        return self.blocks <= self.open_blocks


def lap_for(height: int) -> int:
    """The steps until the time is 0 again. They fill the blocks of each level below the top."""
    steps = _pieces(height, max(SWEPT_ROWS, _pieces(height, _LONGEST_LAP)))
    unit = 1
    while steps > unit * BLOCK:
        unit *= BLOCK
    return _pieces(steps, unit) * unit


def start(form: TransitionShape, lap: int, dtype: DTypeLike) -> Array:
    """The ledger of no steps. An entry is the number of the entry that follows it, and a span."""
    return jnp.zeros((levels_for(lap, open_blocks(form))[-1].end, 1 + form.width), dtype)


def swept_ids(now: Array, lap: int, height: int) -> Array:
    """The rows that the step from `now` must touch. Where they run out, it gives the height."""
    # With a power of two, tables of many heights have few shapes, and each shape is traced once.
    count = 1 << (_pieces(height, lap) - 1).bit_length()
    # In this order nothing can overflow.
    first = jnp.minimum(now.astype(id_dtype(height)), (height - 1) // count) * count
    return first + jnp.minimum(jnp.arange(count, dtype=first.dtype), height - first)


class Change(NamedTuple):
    """New values for some entries of a ledger. A number past its end stands for none."""

    numbers: Array
    entries: Array

    def written_to(self, ledger: Array) -> Array:
        return ledger.at[self.numbers].set(self.entries, mode="drop", wrap_negative_indices=False)


def change_by(
    step: transitions.IdleNumbers,
    ledger: Array,
    form: TransitionShape,
    lap: int,
    now: Array,
    ticks: Array,
) -> Change:
    """What the step from `now` does to a ledger. Unless it `ticks`, that is nothing."""
    levels = levels_for(lap, open_blocks(form))
    then = (now + 1) % lap
    windows = [_window(level, now, then) for level in levels]
    window = _Window(*map(jnp.concatenate, zip(*windows, strict=True)))

    old = ledger.at[window.entries, 1:].get(mode="clip", wrap_negative_indices=False)
    old = jnp.where(window.starts[:, None], 0, old)
    pointers = window.pointers.astype(old.dtype)[:, None]
    new = jnp.concatenate([pointers, transitions.extended(form, old, step)], axis=1)

    # An entry is cleared as its time comes, since a span that has just closed points to it.
    arrivals = jnp.stack([level.first + then // level.stride for level in levels])
    has_arrived = jnp.stack([then % level.stride == 0 for level in levels])
    is_written = jnp.concatenate([window.is_open, has_arrived]) & ticks
    numbers = jnp.where(is_written, jnp.concatenate([window.entries, arrivals]), len(ledger))
    return Change(numbers, jnp.pad(new, [(0, len(levels)), (0, 0)]))


def paid(
    ledger: Array,
    form: TransitionShape,
    lap: int,
    now: Array,
    stamps: Array,
    old: Mapping[int, Array],
) -> dict[int, Array]:
    """`spans.applied`, from each stamp until now. It takes one row, or whole tables.

    A row program can take numbers only from a vector, so it gives the `ledger` flattened.
    """
    ndim = max(row.ndim for row in old.values())

    def reader(entry: Array) -> transitions.Reader:
        """It counts the columns of the entry's span, so the pointer is at -1."""
        entries, entry = vary_like((ledger, entry), (ledger, now, entry))
        if ledger.ndim == 1:
            first = lax.expand_dims(entry * (1 + form.width), [0])
            return lambda column: lax.gather(
                entries, first + (1 + column), _ONE_NUMBER, (1,), mode="promise_in_bounds"
            )
        if entry.ndim:
            entry = lax.expand_dims(entry, range(entry.ndim, ndim))
        numbers = entries.at[entry].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return lambda column: lax.index_in_dim(numbers, 1 + column, axis=-1, keepdims=False)

    levels = levels_for(lap, open_blocks(form))
    readers = [reader(jnp.where(stamps == now, EMPTY, levels[0].first + stamps))]
    for _ in levels[1:]:
        readers.append(reader(readers[-1](-1).astype(jnp.int32)))
    return transitions.applied(form, readers, old)


class _Window(NamedTuple):
    """The entries that may be open at some time."""

    entries: Array
    is_open: Array
    """Whether it takes this step. One whose time comes round again is cleared instead."""
    starts: Array
    """Whether this step is the first of its span."""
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


def levels_for(lap: int, open_blocks: int) -> list[Level]:
    levels = [Level(_SINCE_THE_START + 1, lap, 1, open_blocks)]
    while not levels[-1].is_top:
        below = levels[-1]
        levels.append(Level(below.end, below.blocks, below.stride * BLOCK, 1))
    return levels


def open_blocks(form: TransitionShape) -> int:
    """How many blocks of level 0 take each step."""
    if form.drift is None:
        return 1
    return 1 + _pieces(form.drift.sampling.lifetime, BLOCK)


def _pieces(total: int, size: int) -> int:
    return -(-total // size)
