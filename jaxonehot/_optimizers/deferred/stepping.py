"""One step of `deferred`.

A table with a sparse gradient is stepped by `lazy`, with an update that first pays what each row
owes. So paying and stepping are one row program. The step is then added to the table's ledger.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from jaxonehot._kernels import fence
from jaxonehot._optimizers import checks
from jaxonehot._optimizers.deferred import ledger as ledgers
from jaxonehot._optimizers.deferred import paying, spans
from jaxonehot._optimizers.deferred.flat_tables import (
    flattening_of,
    run_flat,
    with_small_stacks_dense,
)
from jaxonehot._optimizers.deferred.idle import IdleStep
from jaxonehot._optimizers.deferred.ledger import Debts, Ledger
from jaxonehot._optimizers.deferred.optimizer import Optimizer, as_arrays
from jaxonehot._optimizers.deferred.reading import Reading
from jaxonehot._optimizers.deferred.state import (
    DeferredState,
    check_history,
    ledgers_of,
    on_any_mesh,
    pay_table,
    state_variables,
    with_ledgers,
)
from jaxonehot._optimizers.flattening import flattened
from jaxonehot._optimizers.float32 import widened
from jaxonehot._optimizers.lazy import if_due, run_lazily
from jaxonehot._optimizers.rounding import Seed
from jaxonehot._optimizers.tracing import Arguments, is_tracing
from jaxonehot._optimizers.trees import Tree, UpdateFunction, arrays_by_path, leaf_name, replaced
from jaxonehot._rowsparse import RowSparse, is_row_sparse


class _Deferral(NamedTuple):
    """A table whose idle rows will owe this step."""

    idle: IdleStep
    ledger: Ledger
    step: spans.Step
    ticks: Array
    """Whether the step does anything to them. One that is skipped does not."""


def run_deferred(
    optimizer: Optimizer,
    arguments: Arguments,
    apply: bool,
    seed: Seed | None,
    is_due: Array | bool = True,
    unrounded: Tree = None,
) -> tuple[Tree, DeferredState]:
    """The updates, or if `apply` the new parameters, and the new state.

    Unless the step `is_due`, it leaves the run where it is. `seed` and `unrounded` are those of
    `run_lazily`.
    """
    if is_tracing.get():
        raise ValueError(
            "deferred is inside another optimizer of jaxonehot's, which would step its tables "
            "lazily. Put deferred outermost, or directly inside accumulate."
        )
    grads, state, params, _ = arguments
    checks.check_sparse_gradients(grads, params)
    grads, unrounded = (with_small_stacks_dense(tree, state) for tree in (grads, unrounded))
    arguments = arguments._replace(grads=grads)
    if flattening := flattening_of(state, grads):
        unrounded = flattened(unrounded, flattening.of_tables)
        run = functools.partial(
            run_deferred, apply=apply, seed=seed, is_due=is_due, unrounded=unrounded
        )
        return run_flat(run, flattening, optimizer, arguments, writes_tables=apply)

    ledgers_of(state, arrays_by_path(grads))
    checks.check_no_step_is_postponed(grads, state.inner_state)

    step = lambda operands: _step(optimizer, apply, *operands)
    return on_any_mesh(
        step, (arguments, seed, is_due, unrounded), like=(params if apply else grads, state)
    )


def _step(
    optimizer: Optimizer,
    apply: bool,
    arguments: Arguments,
    seed: Seed | None,
    is_due: Array | bool,
    unrounded: Tree,
) -> tuple[Tree, DeferredState]:
    params, state, owed = _with_dense_leaves_paid(optimizer, arguments, seed)
    grads = arguments.grads
    arguments = Arguments(grads, state.inner_state, params, as_arrays(arguments.extra))
    gradients = arrays_by_path(grads)
    kept = ledgers_of(state, gradients)

    deferrals = {}
    new_ledgers = {}
    new_grads: dict[KeyPath, Array | RowSparse] = {}
    for path, (idle, shared) in _idle_steps(optimizer, arguments).items():
        gradient = gradients[path]
        assert isinstance(gradient, RowSparse)
        if path in kept:
            check_history(kept[path], idle, path)
        if idle.does_nothing:
            if path in kept:
                new_grads[path] = _spoilt_if_owed(gradient, kept[path])
                new_ledgers[path] = ledgers.without_past(kept[path])
        elif path in kept:
            step = idle.numbers(shared, kept[path].history.dtype)
            deferrals[path] = _Deferral(idle, kept[path], step, step.does_anything & is_due)
            new_grads[path] = _with_sweep(gradient, deferrals[path])
        else:
            new_grads[path] = _whole(gradient, path)

    update = optimizer.update
    if is_due is not True:
        update = if_due(update)
        arguments = arguments._replace(extra={"is_due": is_due, "extra": arguments.extra})
    stamps = [deferral.ledger.stamps for deferral in deferrals.values()]
    lazy_state = _Stamped(state.inner_state, stamps)
    grads = replaced(grads, new_grads)
    if any(gradients[path]._num_ids == 0 for path in deferrals):  # type: ignore[union-attr]
        # Nothing else makes the sweep of a frozen table wait for the loss, which reads that table.
        grads = fence(grads)
    arguments = arguments._replace(grads=grads, state=lazy_state)
    update = _paying_first(update, deferrals)
    unrounded = replaced(unrounded, new_grads)
    result, (inner_state, stamps) = run_lazily(update, arguments, apply, seed, unrounded)

    new_ledgers |= {
        path: ledgers.with_step(each.ledger, each.idle.form, each.step, each.ticks, its_stamps)
        for (path, each), its_stamps in zip(deferrals.items(), stamps, strict=True)
    }
    state = with_ledgers(state._replace(inner_state=inner_state), new_ledgers)
    return (result if apply else _plus(result, owed)), state


class _Stamped(NamedTuple):
    """The state of the update that `lazy` runs."""

    inner_state: Tree
    stamps: list[Array]


def _paying_first(update: UpdateFunction, deferrals: Mapping[KeyPath, _Deferral]) -> UpdateFunction:
    """`update` on the tables as they would be in the dense run. It is written for whole tables."""
    debts = {path: Debts.of(each.ledger, each.idle.form) for path, each in deferrals.items()}
    times = [ledgers.next_time(each.ledger, each.ticks) for each in deferrals.values()]

    def paying_update(
        grads: Tree, state: _Stamped, params: Tree, **extra: Any
    ) -> tuple[Tree, Tree]:
        inner_state = state.inner_state
        # Without the parameters, no idle step can depend on a table, and any array will stand in.
        tables = arrays_by_path(grads if params is None else params)
        owed = {}
        for (path, each), stamps in zip(deferrals.items(), state.stamps, strict=True):
            variables = state_variables(inner_state, each.idle)
            old: list[Any] = [tables[path], *variables.values()]
            table, *new, owed[path] = paying.paid(
                debts[path], each.idle.form, len(stamps), stamps, old
            )
            inner_state = replaced(inner_state, dict(zip(variables, new, strict=True)))
            params = replaced(params, {path: table})

        updates, inner_state = update(grads, inner_state, params, **extra)
        # As a choice that depends on the old stamps, the new ones count as rows of the table.
        new_stamps = [
            jnp.where(old < ledgers.NEW_ROW, old, time)
            for old, time in zip(state.stamps, times, strict=True)
        ]
        return _plus(updates, owed), _Stamped(inner_state, new_stamps)

    return paying_update


def _plus(updates: Tree, owed: Mapping[KeyPath, Array]) -> Tree:
    arrays: dict[KeyPath, Any] = arrays_by_path(updates)
    sums = {path: (arrays[path] + owed[path]).astype(arrays[path].dtype) for path in owed}
    return replaced(updates, sums)


def _idle_steps(
    optimizer: Optimizer, arguments: Arguments
) -> dict[KeyPath, tuple[IdleStep, list[Array]]]:
    """The idle step of each table with a sparse gradient, and its shared operands at this step."""
    grads, inner_state, params, extra = arguments
    if not any(map(is_row_sparse, arrays_by_path(grads).values())):
        return {}
    steps, compute_shared = Reading(optimizer.update, arguments).of_all()

    # `catch_up` reads the optimizer without this call's arguments, and must find the same forms.
    dtypes = lambda tree: [leaf.dtype for leaf in arrays_by_path(tree).values()]
    if params is not None and (extra or optimizer.extra_args or dtypes(grads) != dtypes(params)):
        expected = optimizer.idle_steps(params, inner_state, steps)
        for path, step in steps.items():
            if path not in expected or not step.has_form_of(expected[path]):
                raise ValueError(
                    f"The idle steps of {leaf_name(path)} depend on the keywords of this update, "
                    f"{list(extra)}, or on its gradient's dtype, and catch_up sees neither. Give "
                    "deferred an example of each keyword in extra_args=, and make the state from "
                    "parameters that are as wide as the gradient."
                )
    shared = compute_shared()
    return {path: (step, shared[path]) for path, step in steps.items()}


def _with_sweep(gradient: RowSparse, deferral: _Deferral) -> RowSparse:
    ids = jnp.where(deferral.ticks, ledgers.swept_ids(deferral.ledger), deferral.ledger.height)
    sweep = paying.zero_gradient(ids, gradient.shape, gradient.dtype)
    return gradient + RowSparse._of([sweep], gradient.shape, gradient.dtype)


def _spoilt_if_owed(gradient: RowSparse, ledger: Ledger) -> RowSparse:
    """An optimizer with no idle steps cannot pay those of another, and under `jit` cannot raise."""
    return gradient * jnp.where(ledger.is_owed, jnp.nan, 1).astype(gradient.dtype)


def _whole(gradient: RowSparse, path: KeyPath) -> Array:
    if gradient.shape[0] > ledgers.SWEPT_ROWS and 0 not in gradient.shape:
        raise ValueError(
            f"The gradient of {leaf_name(path)} is a RowSparse, but the one that init was shown "
            "was not, so the state has no room for its idle steps. Call init(params) without grads."
        )
    return gradient.todense()


def _with_dense_leaves_paid(
    optimizer: Optimizer, arguments: Arguments, seed: Seed | None
) -> tuple[Tree, DeferredState, dict[KeyPath, Array]]:
    """A leaf with a dense gradient may have had sparse ones. The last result is what it gained."""
    grads, state, params, _ = arguments
    dense = {path: g for path, g in arrays_by_path(grads).items() if not is_row_sparse(g)}
    kept = {path: each for path, each in ledgers_of(state, dense).items() if not each.is_small}
    if not kept:
        return params, state, {}

    if params is None:
        stand_in = lambda grad: jnp.zeros(getattr(grad, "shape", ()), jnp.result_type(grad))
        params_or_zeros = jax.tree.map(stand_in, grads, is_leaf=is_row_sparse)
    else:
        params_or_zeros = params
    tables: dict[KeyPath, Any] = arrays_by_path(params_or_zeros)

    owed = {}
    for path, idle in optimizer.idle_steps(params_or_zeros, state.inner_state, kept).items():
        check_history(kept[path], idle, path)
        if not idle.does_nothing:
            seeds = paying.seeds_of(seed, path, idle)
            pay = functools.partial(paying.pay_all, form=idle.form, seeds=seeds)
            table, state = pay_table(tables[path], state, path, idle, pay)
            params = replaced(params, {path: table})
            owed[path] = jnp.where(kept[path].is_owed, widened(table) - widened(tables[path]), 0)
    return params, state, owed
