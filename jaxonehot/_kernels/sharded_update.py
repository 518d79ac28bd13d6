"""Updating a table that is split by rows, with each device stepping the block that it owns.

Left to itself, XLA's partitioner sends the old values of every touched row to every device. Here
only the gradient travels, in one of two ways.

A small gradient goes whole to every device, which takes the ids of other blocks for no row:

    ids                        [5, 0, 7, 5]
    on the owner of rows 0-3   [-, 0, -, -]
    on the owner of rows 4-7   [1, -, 3, 1]

A large one is *delivered*. Each device merges its share of it, and sends the merged rows to their
owners in the rounds of `exchange.py`. What an owner gets in a round is a small gradient of its own
block, with all that there is for its ids.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from jaxonehot._core.arrays import expand
from jaxonehot._core.sharding import Axes, device_count
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._kernels.cpu import chunk_length
from jaxonehot._kernels.exchange import (
    Device,
    Round,
    distinct,
    divisible_part,
    in_rounds,
    is_worth_exchanging,
    on_each_device,
    own_part,
)
from jaxonehot._kernels.indexed_slices import IndexedSlices
from jaxonehot._kernels.interface import merge, merge_in_order
from jaxonehot._kernels.reference import read_rows_clipped
from jaxonehot._kernels.row_program import RowProgram, TableUpdate, Total, Updated

T = TypeVar("T")

Parts = tuple[IndexedSlices, ...]

Run = Callable[[list[TableUpdate]], list[Updated]]
"""Runs updates on one device's blocks."""


# One block as if it were a whole table.


def _can_run_on_blocks(program: RowProgram) -> bool:
    return not (program.jaxpr.consts or any(map(_is_tied_to_its_mesh, program.jaxpr.eqns)))


def _is_tied_to_its_mesh(eqn: compat.Eqn) -> bool:
    """Whether it holds an inner program, or asks for a layout, that one block could not take."""
    has_inner_program = bool(list(jaxprs_in_params(eqn.params)))
    return has_inner_program or eqn.primitive.name == "sharding_constraint"


def _of_block(
    update: TableUpdate,
    height: int,
    gradient: Parts,
    merged: tuple[Array, Array] | None,
    blocks: list[Array],
    shared: list[Array],
) -> TableUpdate:
    """`update` for one block, as if that were a whole table.

    The last of `shared` is the id that the block's first row has in the table.
    """
    if merged is None:
        places = min(sum(part.ids.size for part in gradient), height)
        chunk = chunk_length(places, gradient[0].rows.shape[1:], blocks)
        if chunk:
            places += -places % chunk
    else:
        places = len(merged[0])
        chunk = 0  # The places of other blocks are spare now, and they do not come last.

    program = _from_first_row(update.program)
    return TableUpdate(
        program, height, gradient, blocks, shared, merged, update.skips_merge, places, chunk
    )


def _from_first_row(program: RowProgram) -> RowProgram:
    """`program` for one block on the current mesh.

    A rule may depend on a row's id in the whole table. So the program gets one more operand, the id
    of the block's first row, and adds that to each id.
    """
    mesh = jax.sharding.get_abstract_mesh()

    def step(eqn: compat.Eqn, operands: Sequence[Any]) -> list[Array]:
        layouts = {
            name: value.update(mesh=mesh)
            for name, value in eqn.params.items()
            if isinstance(value, jax.NamedSharding)
        }
        with jax.sharding.use_abstract_mesh(mesh):
            return compat.bind(eqn, operands, **layouts)

    def on_one_row(row_id: Array, *operands: Array) -> list[Array]:
        *others, first = operands
        return interpret(program.jaxpr, [lax.add(first, row_id), *others], step)

    types = [var.aval for var in program.jaxpr.invars]
    return RowProgram.trace(on_one_row, [*types, types[0]], program.reads, program.writes)


# A small gradient, which every device gets whole.


def is_for_owners(update: TableUpdate) -> bool:
    """Whether the owners of the rows should run `update`, and not XLA's partitioner."""
    program = update.program
    if not (update.owners and program.writes and _can_run_on_blocks(program)):
        return False
    if not program.has_result:
        return True
    # The result must reach every device, which may cost more than sending the old rows.
    read = sum(math.prod(update.tables[number].shape[1:]) for number in program.reads)
    return read > update.unmerged.row_elements


def update_on_owners(updates: list[TableUpdate], run: Run) -> list[Updated]:
    """`run` on each device's blocks, for updates that have the same `owners`.

    An update with a result must be merged, and `run` must keep its places. Only for such an update
    do the `ids` that come back mean anything.
    """
    axes = updates[0].owners
    blocks = jax.P(axes)

    def on_device(device: Device, updates: list[TableUpdate], tables: Any) -> Any:
        local = [_own_rows(device, *each) for each in zip(updates, tables, strict=True)]
        done = run(local)
        results = [_from_all_owners(*each, axes) for each in zip(local, done, strict=True)]
        return [updated.written for updated in done], results

    on_devices = on_each_device(on_device, axes, (jax.P(), blocks), (blocks, jax.P()))
    without_tables = [dataclasses.replace(update, tables=[]) for update in updates]
    written, results = on_devices(without_tables, [update.tables for update in updates])
    return list(map(Updated, written, map(_stepped_ids, updates), results))


def _stepped_ids(update: TableUpdate) -> Array:
    if update.merged is None:
        return jnp.zeros(0, update.gradient[0].ids.dtype)
    return update.merged[0]


def _own_rows(device: Device, update: TableUpdate, blocks: list[Array]) -> TableUpdate:
    """`update` for this device's `blocks`, in which the ids of other blocks are no row."""
    height = len(blocks[0])
    first = device.number.astype(update.gradient[0].ids.dtype) * height

    def within_block(ids: Array) -> Array:
        return jnp.where((ids >= first) & (ids - first < height), ids - first, height)

    gradient = tuple(part._replace(ids=within_block(part.ids)) for part in update.gradient)
    merged = update.merged and (within_block(update.merged[0]), update.merged[1])
    gradient, merged = device.own((gradient, merged))
    return _of_block(update, height, gradient, merged, blocks, [*update.shared, first])


def _from_all_owners(update: TableUpdate, updated: Updated, axes: Axes) -> Array | None:
    """The result for every id, on every device. Each comes from one owner, so a sum does it."""
    if updated.result is None:
        return None
    is_owned = expand(updated.ids < update.height, updated.result.ndim)
    return lax.psum(jnp.where(is_owned, updated.result, 0), axes)


# A large gradient, which is delivered.


def is_worth_delivering(program: RowProgram, gradient: Parts, height: int, owners: Axes) -> bool:
    """Whether the owners should run `program` on rows that only they are sent."""
    if not is_worth_exchanging(sum(part.ids.size for part in gradient), height, owners):
        return False
    devices = device_count(jax.sharding.get_abstract_mesh(), owners)
    num_ids = sum(part.ids.size for part in gradient if _can_be_shared(part, devices))
    return is_worth_exchanging(num_ids, height, owners) and _can_run_on_blocks(program)


def _can_be_shared(part: IndexedSlices, devices: int) -> bool:
    if part.segments is None:
        return len(part.rows) >= devices and part.ids.size > 0
    return len(part.rows) > 0 and part.ids.size > 0


class _DeliveredTerms(NamedTuple):
    """The terms that the devices share, and those with too few bags, which all of them get."""

    shared: Any
    whole: Any


def _laid_out(
    gradient: Parts, height: int, owners: Axes, shares_all: bool = False
) -> _DeliveredTerms:
    """The terms of `gradient`, sorted into those that the devices share and the rest."""
    devices = device_count(jax.sharding.get_abstract_mesh(), owners)
    shared, whole = [], []
    for part in gradient:
        if _can_be_shared(part, 1 if shares_all else devices):
            shared.append(divisible_part(part, devices, height))
        elif part.ids.size:
            whole.append(part)
    return _DeliveredTerms(tuple(shared), tuple(whole))


def _specs(owners: Axes) -> _DeliveredTerms:
    return _DeliveredTerms(jax.P(owners), jax.P())


def _for_each_delivery(
    device: Device,
    gradient: _DeliveredTerms,
    height: int,
    body: Callable[[T, Parts, Round], T],
    carry: T,
) -> T:
    """Run `body` on the gradient of the device's block that each round brings."""
    block_height = height // device.num_devices
    own = tuple(own_part(device, part, height) for part in gradient.shared)
    merged = merge_in_order(own, height)

    def deliver(carry: T, this: Round) -> T:
        parts = [IndexedSlices.of(this.ids, this.to_owners(merged.rows))]
        for part in gradient.whole:
            is_due = (part.ids >= this.first) & (part.ids < this.stop)
            ids = jnp.where(is_due, part.ids % block_height, block_height)
            parts.append(part._replace(ids=ids))
        return body(carry, device.own(tuple(parts)), this)

    return in_rounds(device, merged.ids, height, deliver, carry, keeps_copies_together=True)


def update_by_delivery(update: TableUpdate, run: Run) -> Updated:
    """`run` on each owner's blocks, once a round.

    The result for an id goes back to the first device that sent it. With no result, no `ids` do.
    """
    height, has_result = update.height, update.program.has_result
    gradient = _laid_out(update.gradient, height, update.owners, shares_all=has_result)
    ids_dtype = update.gradient[0].ids.dtype

    def on_device(
        device: Device, gradient: _DeliveredTerms, blocks: list[Array], shared: Any
    ) -> Updated:
        block_height = height // device.num_devices
        first_row = device.number.astype(ids_dtype) * block_height

        def step(done: Updated, parts: Parts, this: Round) -> Updated:
            tables = dataclasses.replace(update, tables=blocks).with_written(done.written).tables
            local = _of_block(update, block_height, parts, None, tables, [*shared, first_row])
            (updated,) = run([local])
            if done.result is None or updated.result is None:
                return done._replace(written=updated.written)

            # A back end may give its results in any order, so each received id finds its own by its
            # rank. Only one copy of an id keeps it, or the caller would add the result twice.
            _, ranks = distinct(this.ids, block_height)
            places = read_rows_clipped(jnp.argsort(updated.ids), ranks)
            is_first = _is_first_of_its_rank(ranks, min(len(ranks), block_height))
            ids = this.to_senders(done.ids, jnp.where(is_first, this.ids + first_row, height))
            rows = this.to_senders(done.result, read_rows_clipped(updated.result, places))
            return Updated(updated.written, ids, rows)

        written = [blocks[write.table] for write in update.program.writes]
        start = Updated(written, jnp.zeros(0, ids_dtype), None)
        if has_result:
            size = min(sum(part.ids.size for part in gradient.shared), height)
            row = update.program.jaxpr.outvars[-1].aval
            no_ids = jnp.full(size, height, ids_dtype)
            start = Updated(written, no_ids, jnp.zeros((size, *row.shape), row.dtype))
        return _for_each_delivery(device, gradient, height, step, start)

    split = jax.P(update.owners)
    in_specs = _specs(update.owners), split, jax.P()
    on_devices = on_each_device(on_device, update.owners, in_specs, split)
    return on_devices(gradient, update.tables, update.shared)


def _is_first_of_its_rank(ranks: Array, size: int) -> Array:
    positions = jnp.arange(len(ranks), dtype=jnp.int32)
    firsts = jax.ops.segment_min(positions, ranks, size)
    return (ranks < size) & (read_rows_clipped(firsts, ranks) == positions)


def reduce_by_delivery(
    terms: RowProgram,
    reduce: Callable[[Array, Sequence[int]], Array],
    axes: Sequence[int],
    gradient: Parts,
    height: int,
    owners: Axes,
    tables: Sequence[Array] = (),
    shared: Sequence[Array] = (),
) -> Total:
    """`reduce(x, axes)`, where `x` stacks what `terms` gives for each touched row of the gradient.

    It has no derivative.
    """
    term = terms.jaxpr.outvars[0].aval

    def on_device(device: Device, gradient: _DeliveredTerms, blocks: Any, shared: Any) -> Total:
        block_height = height // device.num_devices
        first_row = device.number.astype(gradient.shared[0].ids.dtype) * block_height
        of_own_rows = _from_first_row(terms)
        neutral = reduce(jnp.zeros(0, term.dtype), [0])

        def add(total: Total, parts: Parts, _: Round) -> Total:
            ids, rows = merge(parts, block_height)
            old = [read_rows_clipped(block, ids) for block in blocks]
            (values,) = of_own_rows.on_rows(ids, rows, old, [*shared, first_row])
            is_row = ids < block_height
            value = reduce(jnp.where(expand(is_row, values.ndim), values, neutral), axes)
            value = reduce(jnp.stack([total.value, value]), [0])
            return Total(value, total.num_rows + is_row.sum(dtype=ids.dtype))

        nothing = reduce(jnp.zeros((0, *term.shape), term.dtype), axes)
        start = Total(nothing, jnp.zeros((), first_row.dtype))
        total = _for_each_delivery(device, gradient, height, add, start)
        # The devices' totals are stacked, and reduced once more below.
        return jax.tree.map(lambda x: x[None], total)

    in_specs = _specs(owners), jax.P(owners), jax.P()
    operands = _laid_out(gradient, height, owners), list(tables), list(shared)
    each = on_each_device(on_device, owners, in_specs, jax.P(owners))(*lax.stop_gradient(operands))
    return Total(reduce(each.value, [0]), each.num_rows.sum(dtype=each.num_rows.dtype))
