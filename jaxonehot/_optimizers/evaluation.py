"""Running a `Plan`: first its prelude, and then the row programs of all the tables together."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxonehot._core.arrays import expand, padded
from jaxonehot._core.sharding import spec_of
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import interpret, plain_step
from jaxonehot._kernels import (
    Contribution,
    Merged,
    merge_all_for_update,
    plan_update,
    read_rows_clipped,
    total,
    update_rows,
)
from jaxonehot._optimizers.plan import Plan, Source, Statistic, TablePlan
from jaxonehot._rowsparse import RowSparse

Axes = tuple[Any, ...]


def evaluate(
    plan: Plan, inputs: Sequence[Array | RowSparse], owners: Sequence[Axes] = ()
) -> list[Array | RowSparse]:
    """The outputs of the update that `plan` was read from.

    `owners` holds the `row_owners` of each input, if they are known.
    """
    owners_of = dict(zip(plan.prelude.invars, owners, strict=False))
    given: dict[Var, Any] = dict(zip(plan.prelude.invars, inputs, strict=True))
    merged = _merged_for_statistics(plan, given)

    def step(eqn: Eqn, operands: list[Any]) -> list[Array]:
        if not eqn.outvars or eqn.outvars[0] not in plan.statistics:
            return plain_step(eqn, operands)
        statistic = plan.statistics[eqn.outvars[0]]
        gradient = given[statistic.gradient]
        rows = merged[statistic.gradient]
        is_sum_of_all = eqn.primitive.name == "reduce_sum" and not eqn.outvars[0].aval.ndim
        if is_sum_of_all and len(rows.ids) and not statistic.sources:
            return [_sum_of_all(statistic, gradient, rows, operands)]
        return [_statistic(statistic, eqn, rows, gradient.shape[0], operands)]

    wanted = list(plan.dense_outputs.values())
    for table in plan.tables:
        wanted += [*(source.var for source in table.sources), *table.shared]
    values = iter(interpret(plan.prelude._replace(outvars=wanted), inputs, step))
    outputs = {position: next(values) for position in plan.dense_outputs}

    updates = []
    for table in plan.tables:
        gradient = given[table.gradient]
        arrays = [_rows_first(next(values), source) for source in table.sources]
        shared = [next(values) for _ in table.shared]
        arguments = table.program, gradient._parts, gradient.shape[0], arrays, shared
        updates.append(
            plan_update(*arguments, merged.get(table.gradient), _owners(table, owners_of))
        )

    for table, update, updated in zip(plan.tables, updates, update_rows(updates), strict=True):
        outputs.update(zip(table.written_outputs, updated.written, strict=True))
        if table.update_output is not None:
            assert updated.result is not None
            gradient = given[table.gradient]
            parts = [Contribution.of(updated.ids, updated.result)]
            outputs[table.update_output] = RowSparse._of(
                parts, gradient.shape, gradient.dtype, distinct=not update.skips_merge
            )
    return [outputs[position] for position in range(len(outputs))]


def _merged_for_statistics(plan: Plan, given: dict[Var, Any]) -> dict[Var, Merged]:
    """The merged gradient of each table that has a statistic."""
    names = list(dict.fromkeys(statistic.gradient for statistic in plan.statistics.values()))
    parts = [given[name]._parts for name in names]
    heights = [given[name].shape[0] for name in names]
    return dict(zip(names, merge_all_for_update(parts, heights), strict=True))


def row_owners(value: Array | RowSparse) -> Axes:
    """The mesh axes that split the rows of `value`. Only an Explicit mesh shows them."""
    if isinstance(value, RowSparse):
        return ()
    return tuple(jax.tree.leaves(spec_of(value)[:1]))


def _owners(table: TablePlan, owners_of: dict[Var, Axes]) -> Axes:
    """The mesh axes that split the rows of all the arrays that `table` writes, if they agree."""
    written = [table.sources[write.table] for write in table.program.writes]
    all_axes = {owners_of.get(source.var, ()) for source in written}
    if len(all_axes) == 1:
        return all_axes.pop()
    return ()


def _rows_first(array: Array, source: Source) -> Array:
    return jnp.moveaxis(jnp.asarray(array, source.dtype), source.axis, 0)


def _sum_of_all(
    statistic: Statistic, gradient: RowSparse, merged: Merged, shared: Sequence[Array]
) -> Array:
    """`_statistic` for its commonest kind, which has a kernel of its own."""
    height = gradient.shape[0]
    touched = total(statistic.terms, gradient._parts, height, merged, shared)
    no_id = jnp.full(1, height, merged.ids.dtype)
    (terms,) = statistic.terms.on_rows(no_id, jnp.zeros_like(merged.rows[:1]), [], shared)
    return touched.value + _times(height - touched.num_rows, terms.sum(dtype=terms.dtype))


def _statistic(
    statistic: Statistic, reduction: Eqn, gradient: Merged, height: int, operands: Sequence[Array]
) -> Array:
    """Reduce over all the rows of a table, given that those which are not touched are alike."""

    def reduce(terms: Array) -> Array:
        (result,) = plain_step(reduction, [jnp.moveaxis(terms, 0, statistic.axis)])
        return result

    # One more spare place, whose gradient is zero, stands for all the rows that are not touched.
    last = len(gradient.ids)
    ids = padded(gradient.ids, 0, last + 1, height)
    rows = padded(gradient.rows, 0, last + 1, 0)
    tables = map(_rows_first, operands, statistic.sources)
    old = [read_rows_clipped(table, ids) for table in tables]
    (terms,) = statistic.terms.on_rows(ids, rows, old, operands[len(old) :])
    if height == 0:
        return reduce(terms[:0])

    is_touched = ids < height
    num_untouched = height - jnp.sum(gradient.ids < height, dtype=ids.dtype)
    is_term = expand(is_touched, terms.ndim)
    if reduction.primitive.name == "reduce_sum":
        untouched = _times(num_untouched, reduce(terms[last:]))
        return reduce(jnp.where(is_term, terms, 0)) + untouched

    # The other reductions do not mind a repeated term, so the spare places repeat a true one.
    repeated = jnp.where(num_untouched > 0, last, jnp.argmax(is_touched))
    return reduce(jnp.where(is_term, terms, terms[repeated]))


def _times(count: Array, term: Array) -> Array:
    """The sum of `count` copies of `term`. No copies give 0, even of an infinite term."""
    if jnp.issubdtype(term.dtype, jnp.integer):
        return count.astype(term.dtype) * term
    return jnp.where(count > 0, term * count.astype(float), 0).astype(term.dtype)
