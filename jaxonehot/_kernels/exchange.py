"""Sending each id only to the device that owns its row, in buffers of a fixed size.

A table that is split by rows gives each device one *block*, of which it is the *owner*. Each device
also has a *share* of the batch. It sorts the distinct ids of that share, so that those of one owner
lie side by side. In a *round* it sends each owner the next few, by one `all_to_all`, and rounds
follow until no id is left. Ids that crowd into one block therefore cost rounds, and never memory.

An optimizer must see all the copies of an id at once. For that, a round stops at the least id that
any device has no room for. With room for 2 ids, the owner of rows 0-9 gets:

    ids of one device   [1, 2, 5, 8]      round 1: [1, 2]      round 2: [5, 8]
    ids of another      [2, 8]                     [2]                  [8]
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import padded
from jaxonehot._core.sharding import Axes, device_count, vary_over
from jaxonehot._kernels.backend import Pool
from jaxonehot._kernels.indexed_slices import Entries, IndexedSlices, positions_in, starts_a_run
from jaxonehot._kernels.interface import read_rows, write_rows
from jaxonehot._kernels.reference import read_rows_clipped

T = TypeVar("T")

_FEWEST_IDS = 2**12
"""A smaller batch goes whole to every device, which takes fewer kernels and no loop."""


def is_worth_exchanging(num_ids: int, height: int, owners: Axes, mesh: Any = None) -> bool:
    """Whether a device then handles fewer rows than if it were given all `num_ids` ids.

    The default `mesh` is the current one. Within a `shard_map`, devices are the user's to manage.
    """
    mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
    if not owners or mesh.manual_axes or not all(isinstance(x, int) for x in (num_ids, height)):
        return False
    devices = device_count(mesh, owners)
    if num_ids < _FEWEST_IDS or not height or height % devices:
        return False
    sent = -(-num_ids // devices)
    received = devices * _capacity(sent, height // devices, devices)
    return sent + received < num_ids


def _capacity(num_ids: int, block_height: int, devices: int) -> int:
    """How many of a device's `num_ids` ids a round can send to one owner.

    Five standard deviations above the mean let ids that fall at random go in one round.
    """
    mean = num_ids / devices
    return min(math.ceil(mean + 5 * math.sqrt(mean)), num_ids, block_height)


class Device(NamedTuple):
    """One of the devices along some mesh axes, as the code that runs on it sees it."""

    axes: Axes
    number: Array

    @property
    def num_devices(self) -> int:
        return lax.axis_size(self.axes)

    def own(self, tree: T) -> T:
        """`tree`, marked as differing between the devices, as what a loop changes must be."""
        return vary_over(tree, frozenset(self.axes))


def on_each_device(fun: Callable[..., Any], axes: Axes, in_specs: Any, out_specs: Any) -> Any:
    """A `shard_map` over some axes of the current mesh. `fun` is first given its `Device`."""
    mapped = jax.shard_map(
        lambda numbers, *args: fun(Device(axes, numbers[0]), *args),
        in_specs=(jax.P(axes), *in_specs),
        out_specs=out_specs,
        axis_names=set(axes),
    )
    # XLA cannot partition `lax.axis_index` over the mesh's other axes, so each device is told.
    count = device_count(jax.sharding.get_abstract_mesh(), axes)
    return lambda *args: mapped(jnp.arange(count, dtype=jnp.int32), *args)


class Round(NamedTuple):
    """What one device sends and receives in a round. Its buffers have a stretch for each device."""

    device: Device
    places: Array
    """The positions among the device's sorted ids of those that it sends. A position past their
    end stands for none."""
    ids: Array
    """The ids that it receives, as rows of its block."""
    first: Array
    stop: Array
    """If copies go together, the round has all the ids from `first` up to this, and no others."""

    def to_owners(self, values: Array) -> Array:
        """From a value for each of the device's sorted ids, one for each id that it receives."""
        return _all_to_all(self.device, read_rows_clipped(values, self.places))

    def to_senders(self, values: Array, answers: Array) -> Array:
        """The way back: `values`, with the owners' `answers` at the ids that were sent."""
        return write_rows(values, self.places, _all_to_all(self.device, answers))


def in_rounds(
    device: Device,
    ids: Array,
    height: int,
    body: Callable[[T, Round], T],
    carry: T,
    keeps_copies_together: bool,
) -> T:
    """Run `body` on each round that it takes to send `ids`, which are distinct and ascend."""
    block_height = height // device.num_devices
    room = _capacity(len(ids), block_height, device.num_devices)
    first_rows = jnp.arange(device.num_devices, dtype=ids.dtype) * block_height
    stop_rows = first_rows + block_height

    def one_round(state: tuple[Array, Array, Array, T]) -> tuple[Array, Array, Array, T]:
        # For each owner, `starts` has the position of the next id to send, and `firsts` the row at
        # which the last round stopped.
        _, starts, firsts, carry = state
        # For each owner, the next ids, and after them the first for which there is no room.
        places = starts[:, None] + jnp.arange(room + 1, dtype=starts.dtype)[None]
        waiting = jnp.where(places < len(ids), read_rows_clipped(ids, places), height)
        stops = jnp.minimum(waiting[:, room], stop_rows)
        least_stops = lax.pmin(stops, device.axes)
        if keeps_copies_together:
            stops = device.own(least_stops)

        is_sent = waiting[:, :room] < stops[:, None]
        sent = jnp.where(is_sent, waiting[:, :room] - first_rows[:, None], block_height)
        this = Round(
            device,
            jnp.where(is_sent, places[:, :room], len(ids)).ravel(),
            _all_to_all(device, sent.ravel()),
            *(read_rows_clipped(bounds, device.number) for bounds in (firsts, stops)),
        )
        next_starts = starts + is_sent.sum(1, dtype=starts.dtype)
        # All devices must agree on whether another round follows, so that goes by the least stop.
        return (least_stops < stop_rows).any(), next_starts, stops, body(carry, this)

    starts = _first_positions(ids // block_height, device.num_devices)
    start = jnp.array(True), *device.own((starts, first_rows, carry))
    return lax.while_loop(lambda state: state[0], one_round, start)[-1]


def _first_positions(keys: Array, size: int) -> Array:
    """Where each of `range(size)` first comes in the ascending `keys`, or else their length."""
    is_first = starts_a_run(keys) & (keys >= 0) & (keys < size)
    absent = jnp.full(size, len(keys), jnp.int32)
    return write_rows(absent, jnp.where(is_first, keys, size), positions_in(keys))


def _all_to_all(device: Device, buffer: Array) -> Array:
    return lax.all_to_all(device.own(buffer), device.axes, 0, 0, tiled=True)


class Distinct(NamedTuple):
    """The result of `distinct`."""

    ids: Array
    """Each id once, in ascending order. Spare places come last, and hold the height."""
    places: Array
    """For each of the given ids, its place in `ids`. That of no row is past their end."""


def distinct(ids: Array, height: int) -> Distinct:
    """The distinct ones of a vector of ids, in the places that `merge_in_order` gives them."""
    size = min(len(ids), height)
    positions = positions_in(ids)
    ascending, order = lax.sort_key_val(ids, positions)
    is_first = starts_a_run(ascending)
    runs = jnp.where(ascending < height, jnp.cumsum(is_first, dtype=jnp.int32) - 1, size)
    spare = jnp.full(size, height, ids.dtype)
    return Distinct(
        write_rows(spare, jnp.where(is_first, runs, size), ascending),
        write_rows(positions, order, runs),
    )


# Each device's share of a batch of bags.


def _divisible(array: Array, devices: int, fill: int = 0) -> Array:
    """`array`, filled up along axis 0 until `devices` can share it."""
    spare = -array.shape[0] % devices
    return padded(array, 0, array.shape[0] + spare, fill) if spare else array


def _divisible_entries(entries: Entries, devices: int, height: int, num_bags: int) -> Entries:
    """The same bags, filled up with ids that are no row. Padded ones lie along one axis."""
    ids, weights, segments = entries
    return Entries(
        _divisible(ids, devices, height),
        None if weights is None else _divisible(weights, devices),
        None if segments is None else _divisible(segments, devices, num_bags - 1),
    )


def divisible_part(part: IndexedSlices, devices: int, height: int) -> IndexedSlices:
    """The same term, filled up until `devices` can share it."""
    ids, weights, segments = _divisible_entries(part.entries, devices, height, part.rows.shape[0])
    return IndexedSlices(ids, _divisible(part.rows, devices), weights, segments)


class RaggedShare(NamedTuple):
    """A device's share of the ids of ragged bags.

    The ids and the bags are each cut into equal shares, so a device's ids may belong to the bags
    of another:

        segments   [0, 0, 0 | 1, 2, 3]
        bags       [0, 1    | 2, 3   ]

    Segments never go down, so that device is mostly a neighbour. The rows of the bags are therefore
    passed along the line of devices, in both directions, and only as far as some id needs them.
    A device *keeps* the row of a bag at the position of its first id of that bag.
    """

    device: Device
    segments: Array
    """The bag of each id, counted over all devices."""
    is_row: Array
    bags_each: int

    @property
    def own_segments(self) -> Array:
        """Where the row of each id's bag is kept."""
        segments = self.segments
        return lax.cummax(jnp.where(starts_a_run(segments), positions_in(segments), 0))

    def fetched(self, rows: Array) -> Array:
        """From the rows of the device's own bags, the kept rows of those that its ids are in."""

        def keep(kept: Array, rows: Array, offset: Array | int) -> Array:
            return write_rows(kept, self._places(offset), rows)

        kept = keep(jnp.zeros((len(self.segments), *rows.shape[1:]), rows.dtype), rows, 0)
        for side in (-1, 1):

            def hop(distance: Array, state: tuple[Array, Array], side: int = side) -> tuple:
                kept, rows = state
                rows = self._from_neighbour(rows, side)
                return keep(kept, rows, side * distance), rows

            kept, _ = self._for_each_distance(side, hop, (kept, rows))
        return kept

    def summed(self, kept: Array) -> Array:
        """The transpose of `fetched`: for each of the device's own bags, all that is kept of it."""
        sums = read_rows(kept, self._places(0))
        for side in (-1, 1):
            farthest = self._farthest(side)

            # What has the farthest to go sets out first, and the rest joins it on its way.
            def hop(
                turn: Array, rows: Array, side: int = side, farthest: Array = farthest
            ) -> Array:
                rows += read_rows(kept, self._places(side * (farthest + 1 - turn)))
                return self._from_neighbour(rows, -side)

            sums += self._for_each_distance(side, hop, jnp.zeros_like(sums))
        return sums

    def _places(self, offset: Array | int) -> Array:
        """Where each bag of the device `offset` further on is kept. Past the end means nowhere."""
        first = (self.device.number + offset).astype(self.segments.dtype) * self.bags_each
        return _first_positions(self.segments - first, self.bags_each)

    def _farthest(self, side: int) -> Array:
        """How many devices to that `side` any id's bag lies, at most."""
        offsets = (self.segments // self.bags_each).astype(jnp.int32) - self.device.number
        return lax.pmax(jnp.where(self.is_row, side * offsets, 0).max(initial=0), self.device.axes)

    def _for_each_distance(self, side: int, body: Callable[[Array, T], T], carry: T) -> T:
        return lax.fori_loop(jnp.int32(1), self._farthest(side) + 1, body, self.device.own(carry))

    def _from_neighbour(self, rows: Array, side: int) -> Array:
        count = self.device.num_devices
        pairs = [((number + side) % count, number) for number in range(count)]
        return lax.ppermute(rows, self.device.axes, pairs)


def own_part(device: Device, part: IndexedSlices, height: int) -> IndexedSlices:
    """A device's share of a `divisible_part`, with the rows of all the bags that its ids are in."""
    if part.segments is None:
        return part
    share = RaggedShare(device, part.segments, part.ids < height, len(part.rows))
    return part._replace(rows=share.fetched(part.rows), segments=share.own_segments)


# Pooling from a table that is split by rows: each device fetches the rows of its own bags.


class SplitTable(NamedTuple):
    """A table whose owners can give its rows, which they need not store as such."""

    owners: Axes
    shape: tuple[int, ...]
    dtype: Any
    arrays: Any
    specs: Any
    """How the owners split `arrays`."""
    read: Callable[[Any, Array], Array]
    """From one owner's blocks of `arrays`, its rows at some ids, and anything for no row."""


def pool_from_owners(
    pool: Pool, table: SplitTable, entries: Entries, num_bags: int | None
) -> Array:
    """What `pool` gives for the whole table. The owners share the bags and their sums."""
    height, *row_shape = table.shape
    devices = device_count(jax.sharding.get_abstract_mesh(), table.owners)
    bag_shape = entries.ids.shape[:-1] if num_bags is None else (num_bags,)
    count = math.prod(bag_shape)
    if num_bags is None:
        entries = jax.tree.map(lambda array: array.reshape(count, -1), entries)

    def on_device(device: Device, blocks: Any, entries: Entries) -> Array:
        ids, places = distinct(entries.ids.ravel(), height)

        def answer(rows: Array, this: Round) -> Array:
            return this.to_senders(rows, table.read(blocks, this.ids))

        rows = jnp.zeros((len(ids), *row_shape), table.dtype)
        rows = in_rounds(device, ids, height, answer, rows, keeps_copies_together=False)
        # The fetched rows are a small table of their own, from which the bags are pooled.
        in_rows = entries._replace(ids=places.reshape(entries.ids.shape))
        if entries.segments is None:
            return pool(rows, in_rows, None)
        share = RaggedShare(device, entries.segments, entries.ids < height, -(-count // devices))
        return share.summed(pool(rows, in_rows._replace(segments=share.own_segments), len(places)))

    shares = jax.P(table.owners)
    on_devices = on_each_device(on_device, table.owners, (table.specs, shares), shares)
    sums = on_devices(table.arrays, _divisible_entries(entries, devices, height, count))
    return sums[:count].reshape(*bag_shape, *row_shape)
