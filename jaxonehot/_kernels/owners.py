"""Updating a table that is split by rows, with each device stepping the rows that it owns.

Left to itself, XLA's partitioner sends the old values of every touched row to every device. Here
each device has the whole gradient already, and takes the ids of other blocks for no row:

    ids                        [5, 0, 7, 5]
    on the owner of rows 0-3   [-, 0, -, -]
    on the owner of rows 4-7   [1, -, 3, 1]
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxprs_in_params

from jaxonehot._core.arrays import expand
from jaxonehot._core.sharding import device_count, vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._kernels.cpu.updating import chunk_length
from jaxonehot._kernels.row_program import RowProgram
from jaxonehot._kernels.table_update import TableUpdate, Updated

Run = Callable[[list[TableUpdate]], list[Updated]]


def is_for_owners(update: TableUpdate) -> bool:
    """Whether the owners of the rows should run `update`, and not XLA's partitioner."""
    program = update.program
    if not update.owners:
        return False
    if program.jaxpr.consts or any(map(_is_tied_to_its_mesh, program.jaxpr.eqns)):
        return False
    if not program.has_result:
        return True
    # The result must reach every device, which may cost more than sending the old rows.
    read = sum(math.prod(update.tables[number].shape[1:]) for number in program.reads)
    return read > update.unmerged.row_elements


def _is_tied_to_its_mesh(eqn: compat.Eqn) -> bool:
    """Whether it holds an inner program, or asks for a layout, that one block could not take."""
    has_inner_program = bool(list(jaxprs_in_params(eqn.params)))
    return has_inner_program or eqn.primitive.name == "sharding_constraint"


def update_on_owners(updates: list[TableUpdate], run: Run) -> list[Updated]:
    """`run` on each device's blocks, for updates that have the same `owners`.

    An update with a result must be merged, and `run` must keep its places. Only for such an update
    do the `ids` that come back mean anything.
    """
    axes = updates[0].owners
    blocks = jax.P(axes)
    devices = device_count(jax.sharding.get_abstract_mesh(), axes)

    def on_device(updates: list[TableUpdate], tables: Any, numbers: Array) -> Any:
        local = [_of_block(*each, numbers[0]) for each in zip(updates, tables, strict=True)]
        done = run(local)
        results = [_from_all_owners(*each, axes) for each in zip(local, done, strict=True)]
        return [updated.written for updated in done], results

    on_devices = jax.shard_map(
        on_device,
        in_specs=(jax.P(), blocks, blocks),
        out_specs=(blocks, jax.P()),
        axis_names=set(axes),
    )
    # XLA cannot partition `lax.axis_index` over the mesh's other axes, so each device is told.
    numbers = jnp.arange(devices, dtype=jnp.int32)
    without_tables = [dataclasses.replace(update, tables=[]) for update in updates]
    written, results = on_devices(without_tables, [update.tables for update in updates], numbers)
    return list(map(Updated, written, map(_stepped_ids, updates), results))


def _stepped_ids(update: TableUpdate) -> Array:
    if update.merged is None:
        return jnp.zeros(0, update.gradient[0].ids.dtype)
    return update.merged[0]


def _of_block(update: TableUpdate, blocks: list[Array], number: Array) -> TableUpdate:
    """The update of block `number`, as if that were a whole table."""
    height = len(blocks[0])
    first = number.astype(update.gradient[0].ids.dtype) * height

    def within_block(ids: Array) -> Array:
        return jnp.where((ids >= first) & (ids - first < height), ids - first, height)

    gradient = tuple(part._replace(ids=within_block(part.ids)) for part in update.gradient)
    if update.merged is None:
        merged = None
        places = min(update.unmerged.num_ids, height)
        chunk = chunk_length(places, gradient[0].rows.shape[1:], blocks)
        if chunk:
            places += -places % chunk
    else:
        ids, rows = update.merged
        merged = within_block(ids), rows
        places = len(ids)
        chunk = 0  # The places of other blocks are spare now, and they do not come last.

    gradient, merged = vary_like((gradient, merged), first)
    program = _from_first_row(update.program)
    shared = [*update.shared, first]
    return TableUpdate(
        program, height, gradient, blocks, shared, merged, update.skips_merge, places, chunk
    )


def _from_first_row(program: RowProgram) -> RowProgram:
    """`program` for the current mesh, with ids that count from its last operand."""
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


def _from_all_owners(update: TableUpdate, updated: Updated, axes: tuple[Any, ...]) -> Array | None:
    if updated.result is None:
        return None
    is_owned = expand(updated.ids < update.height, updated.result.ndim)
    return lax.psum(jnp.where(is_owned, updated.result, 0), axes)
