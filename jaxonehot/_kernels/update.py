"""Running row programs on tables, on whichever platform the program runs."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxonehot._core.arrays import padded
from jaxonehot._core.sharding import Axes, vary_like
from jaxonehot._core.trees import partition
from jaxonehot._jaxpr.compat import is_staged
from jaxonehot._kernels import reference, strategies
from jaxonehot._kernels.backend import Merged
from jaxonehot._kernels.cpu import chunk_length
from jaxonehot._kernels.dispatch import dispatch
from jaxonehot._kernels.indexed_slices import IndexedSlices, Unmerged, all_ids, all_rows, in_groups
from jaxonehot._kernels.interface import add_rows_in_order, barrier, compiled, merge
from jaxonehot._kernels.native.kernels import warn_unless_written_in_place
from jaxonehot._kernels.platforms import warn_if_not_folded
from jaxonehot._kernels.reference import FEW_IDS
from jaxonehot._kernels.row_program import (
    RowProgram,
    TableUpdate,
    Total,
    Updated,
    Write,
    total_of_merged,
)
from jaxonehot._kernels.sharded_update import (
    is_for_owners,
    is_worth_delivering,
    update_by_delivery,
    update_on_owners,
)


def plan_update(
    program: RowProgram,
    gradient: tuple[IndexedSlices, ...],
    height: int,
    tables: Sequence[Array],
    shared: Sequence[Array],
    merged: Merged | None = None,
    owners: Axes = (),
) -> TableUpdate:
    """One table's share of a call to `update_rows`. See `TableUpdate` for the arguments."""
    gradient = vary_like(gradient, gradient)
    tables = list(tables)
    for write in program.writes:
        warn_unless_written_in_place(tables[write.table])
        tables[write.table] = vary_like(tables[write.table], gradient)

    # For a few ids, merging would be most of the step, and a linear rule does not need it.
    skips_merge = _num_ids(gradient) <= FEW_IDS and program.is_linear
    places = _laid_out(gradient, height, tables).size
    chunk = _chunk_length(gradient, height, tables)
    return TableUpdate(
        program, height, gradient, tables, list(shared), merged, skips_merge, places, chunk, owners
    )


def merge_for_update(gradient: tuple[IndexedSlices, ...], height: int) -> Merged:
    """`merge`, laid out so that `update_rows` need not merge the same gradient again."""
    return merge(gradient, height, _chunk_length(gradient, height, []))


def merge_all_for_update(
    gradients: Sequence[tuple[IndexedSlices, ...]], heights: Sequence[int]
) -> list[Merged]:
    """`merge_for_update` for each of several tables, which share what work they can."""
    layouts = [_laid_out(*each, []) for each in zip(gradients, heights, strict=True)]
    needed = [layout for layout in layouts if layout.size]
    found = iter(_merge_on_platform(needed) if needed else [])
    return [next(found) if each.size else merge(each.parts, each.height) for each in layouts]


@jax.jit
def _merge_on_platform(gradients: list[Unmerged]) -> list[Merged]:
    return dispatch("merge_together", gradients)


def total(
    terms: RowProgram,
    gradient: tuple[IndexedSlices, ...],
    height: int,
    merged: Merged,
    shared: Sequence[Array],
) -> Total:
    """The sum of all that `terms` gives for the touched rows, which are also given `merged`."""
    operands = _laid_out(gradient, height, []), merged, list(shared)
    if not is_staged():
        return total_of_merged(*operands, terms=terms)
    return dispatch("total", *operands, terms=terms)


def update_rows(updates: Sequence[TableUpdate]) -> list[Updated]:
    """For each update: merge the gradient, run the program on its rows, and write them in place."""
    needed, combine = partition(list(updates), _has_work, _is_update)
    done = in_groups(_update_alike, needed, [_who_runs(update) for update in needed])
    return [_unchanged(each) if _is_update(each) else each for each in combine(done)]


def add_on_owners(table: Array, gradient: tuple[IndexedSlices, ...], owners: Axes) -> Array:
    """`table` plus `gradient`, whose rows may be wider. Each sum is rounded once."""
    row = jax.ShapeDtypeStruct(table.shape[1:], gradient[0].rows.dtype)
    operands = [jax.ShapeDtypeStruct((), gradient[0].ids.dtype), row, row.update(dtype=table.dtype)]
    add = lambda _, row, old: [lax.add(old.astype(row.dtype), row).astype(old.dtype)]
    program = RowProgram.trace(add, operands, [0], [Write(0, adds=False)])
    (updated,) = update_rows(
        [plan_update(program, gradient, len(table), [table], [], None, owners)]
    )
    return updated.written[0]


def scatter_into_zeros(ids: Array, rows: Array, height: int, dtype: DTypeLike) -> Array:
    """A table of zeros with `rows` at the distinct `ids`, which costs nothing to add to a table.

    XLA folds `table + scatter(zeros)` into one scatter on the table, if no cast lies between them.
    """
    zeros = jnp.zeros((height, *rows.shape[1:]), dtype)
    warn_if_not_folded(zeros)
    return add_rows_in_order(zeros, ids, rows.astype(dtype), distinct=True)


def _num_ids(gradient: tuple[IndexedSlices, ...]) -> int:
    return sum(part.ids.size for part in gradient)


def _chunk_length(gradient: tuple[IndexedSlices, ...], height: int, tables: Sequence[Array]) -> int:
    most_rows = min(_num_ids(gradient), height)
    return chunk_length(most_rows, gradient[0].rows.shape[1:], tables)


def _laid_out(
    gradient: tuple[IndexedSlices, ...], height: int, tables: Sequence[Array]
) -> Unmerged:
    places = min(_num_ids(gradient), height)
    chunk = _chunk_length(gradient, height, tables)
    if chunk:
        places += -places % chunk
    return Unmerged(vary_like(gradient, gradient), height, places, chunk > 0)


def _is_update(value: object) -> bool:
    return isinstance(value, TableUpdate)


def _has_work(update: TableUpdate) -> bool:
    return update.places > 0 and len(update.program.jaxpr.outvars) > 0


def _who_runs(update: TableUpdate) -> Hashable:
    if _is_delivered(update):
        return "one by one"
    if is_for_owners(update):
        return update.owners, update.program.has_result
    return None


def _is_delivered(update: TableUpdate) -> bool:
    return is_worth_delivering(update.program, update.gradient, update.height, update.owners)


def _update_alike(updates: list[TableUpdate]) -> list[Updated]:
    """Run updates that agree in `_who_runs` them."""
    if _is_delivered(updates[0]):
        return [_delivered(dataclasses.replace(each, merged=None)) for each in updates]
    return _with_whole_gradients(updates)


@jax.custom_jvp
def _delivered(update: TableUpdate) -> Updated:
    return update_by_delivery(update, _on_platform)


def _delivered_jvp(primals: tuple[TableUpdate], tangents: tuple[TableUpdate]) -> tuple[Any, Any]:
    """Reverse mode cannot go through the rounds, so every device gets the whole gradient."""
    num_places = len(jax.eval_shape(_delivered, *primals).ids)

    def run(update: TableUpdate) -> Updated:
        ((written, ids, result),) = _with_whole_gradients([update])
        # A merge has more places than ids only if it packs them, so those that go are spare.
        fitted = lambda x, fill: padded(x[:num_places], 0, num_places, fill)
        result = None if result is None else fitted(result, 0)
        return Updated(written, fitted(ids, update.height), result)

    return _jvp_of_perturbed(run, *primals, *tangents)


_delivered.defjvp(_delivered_jvp, symbolic_zeros=True)


def _with_whole_gradients(updates: list[TableUpdate]) -> list[Updated]:
    if not is_for_owners(updates[0]):
        return _on_platform(updates)
    if not updates[0].program.has_result:
        return update_on_owners(updates, _on_platform)
    # The owners' results are added up, so each row must have one place on all of them.
    merger = reference.BACKEND._replace(merge_together=_merge_on_platform)
    each = zip(updates, strategies.merged_gradients(merger, updates), strict=True)
    merged = [dataclasses.replace(update, merged=gradient) for update, gradient in each]
    return update_on_owners(merged, _kernel_by_kernel)


def _unchanged(update: TableUpdate) -> Updated:
    written = [update.tables[write.table] for write in update.program.writes]
    no_ids = all_ids(update.gradient)[:0]
    if update.program.has_result:
        return Updated(written, no_ids, all_rows(update.gradient)[:0])
    return Updated(written, no_ids, None)


def _kernel_by_kernel(updates: list[TableUpdate]) -> list[Updated]:
    """The same results, by steps that can each be differentiated and run outside `jit`."""
    backend = reference.BACKEND._replace(
        merge_together=_merge_one_by_one,
        write_rows=functools.partial(compiled, "write_rows"),
        add_rows=functools.partial(compiled, "add_rows"),
        add_distinct_rows=functools.partial(compiled, "add_distinct_rows"),
        barrier=barrier,
    )
    return strategies.run_strategies(backend, updates)


def _merge_one_by_one(gradients: Sequence[Unmerged]) -> list[Merged]:
    return [_merge_on_platform([gradient])[0] for gradient in gradients]


@jax.custom_jvp
def _on_platform(updates: list[TableUpdate]) -> list[Updated]:
    if not is_staged():
        return _kernel_by_kernel(updates)  # Outside `jit`, a dispatch is compiled at every call.
    return dispatch("update_rows", updates)


def _on_platform_jvp(
    primals: tuple[list[TableUpdate]], tangents: tuple[list[TableUpdate]]
) -> tuple[list[Updated], list[Updated]]:
    """A back end may use a loop whose length is not known, which reverse mode cannot go through."""

    def run(updates: list[TableUpdate]) -> list[Updated]:
        return _kernel_by_kernel(list(map(_with_constant_spare_places, updates)))

    return _jvp_of_perturbed(run, *primals, *tangents)


_on_platform.defjvp(_on_platform_jvp, symbolic_zeros=True)


def _jvp_of_perturbed(fun: Callable[[Any], Any], primal: Any, tangent: Any) -> tuple[Any, Any]:
    """Leaving out what is not perturbed spares its tangent, and spares 0 * inf."""
    all_tangents = jax.tree.leaves(tangent)
    is_perturbed = [not isinstance(each, SymbolicZero) for each in all_tangents]
    perturbed, combine = partition(primal, is_perturbed)
    perturbations, _ = partition(all_tangents, is_perturbed)
    return jax.jvp(lambda values: fun(combine(values)), (perturbed,), (perturbations,))


def _with_constant_spare_places(update: TableUpdate) -> TableUpdate:
    """The same update, with no derivative through the spare places of the merged gradient.

    They hold zeros, where a square root has an infinite slope. Its product with their zero
    cotangent is NaN, which would reach the rate and the last row of each table.
    """
    program = update.program

    def on_one_row(row_id: Array, *operands: Array) -> list[Array]:
        is_row = row_id < update.height
        # `jnp.where` would be an inner program, which could not run inside a `shard_map`.
        held = [lax.select(is_row, operand, lax.stop_gradient(operand)) for operand in operands]
        return program.on_one_row(row_id, *held)

    operands = [var.aval for var in program.jaxpr.invars]
    guarded = RowProgram.trace(on_one_row, operands, program.reads, program.writes)
    return dataclasses.replace(update, program=guarded)
