"""Tables with other index axes than 0. Their stamps have the shape of the axes that `init` learned.

The rest of this package sees such a table flattened, as `flattening.py` describes.
"""

import math
from collections.abc import Callable
from typing import Any

from jaxonehot._optimizers.deferred import ledger as ledgers
from jaxonehot._optimizers.deferred.optimizer import Optimizer
from jaxonehot._optimizers.deferred.state import DeferredState, check_is_deferred
from jaxonehot._optimizers.flattening import (
    Flattening,
    flattened,
    flattened_for_writing,
    lead_of,
    restored,
)
from jaxonehot._optimizers.state_fit import state_error
from jaxonehot._optimizers.tracing import Arguments
from jaxonehot._optimizers.trees import Tree, arrays_by_path, leaf_name, replaced
from jaxonehot._rowsparse import RowSparse


def start_ledger(table: Any, gradient: Any) -> ledgers.Ledger:
    """The ledger of a real table, whose gradient may be sparse. `gradient` may be None."""
    lead = lead_of(gradient) if isinstance(gradient, RowSparse) else table.shape[:1]
    leads = {(): lead} if len(lead) > 1 else {}
    table = flattened(table, leads)
    if not table.ndim or not table.size:
        return ledgers.not_kept()
    ledger = ledgers.start(table)
    return ledger._replace(stamps=restored(ledger.stamps, leads))


def flattening_of(state: DeferredState, tables: Tree) -> Flattening:
    """How to flatten a step. `tables` are the parameters, or the gradients if there are any."""
    check_is_deferred(state)
    stamps = arrays_by_path(state.stamps)
    leads = {}
    for path, table in arrays_by_path(tables).items():
        learned = stamps[path].shape if path in stamps else ()
        if len(learned) > 1 and table.shape[: len(learned)] != learned:
            raise state_error(f"its stamps for {leaf_name(path)} have the shape {learned}")
        needed = lead_of(table) if isinstance(table, RowSparse) else ()
        if len(needed) > max(len(learned), 1):
            raise ValueError(
                f"The gradient of {leaf_name(path)} has the index axes {table.index_axes}, which "  # type: ignore[union-attr]
                "this state was not made for. Make it with tx.init(params, grads), where grads may "
                "come from jax.eval_shape."
            )
        leads[path] = learned
    return Flattening(leads, tables, state.inner_state)


def with_small_stacks_dense(grads: Tree, state: DeferredState) -> Tree:
    """A stack that `init` did not learn of needs no ledger, if one step would sweep all of it."""
    check_is_deferred(state)
    stamps = arrays_by_path(state.stamps)
    dense = {}
    for path, gradient in arrays_by_path(grads).items():
        if isinstance(gradient, RowSparse) and path in stamps:
            lead = lead_of(gradient)
            if len(lead) > max(stamps[path].ndim, 1) and math.prod(lead) <= ledgers.SWEPT_ROWS:
                dense[path] = gradient.todense()
    return replaced(grads, dense)


def run_flat(
    run: Callable[[Optimizer, Arguments], tuple[Tree, DeferredState]],
    flattening: Flattening,
    optimizer: Optimizer,
    arguments: Arguments,
    writes_tables: bool,
) -> tuple[Tree, DeferredState]:
    """`run` on the flattened optimizer and arguments. Its first result is like the parameters."""
    grads, state, params, extra = arguments
    tables = flattening.of_tables
    kept = arrays_by_path(state.stamps)
    stamped = {path: lead for path, lead in tables.items() if kept[path].ndim}
    grads, inner_state, stamps, params = flattened_for_writing(
        (grads, tables),
        (state.inner_state, flattening.of_state),
        (state.stamps, stamped),
        (params, tables if writes_tables else {}),
    )
    if not writes_tables:
        params = flattened(params, tables)
    flat = Arguments(grads, state._replace(inner_state=inner_state, stamps=stamps), params, extra)

    with flattening.explaining_refusals():
        result, new = run(optimizer._replace(update=flattening.around(optimizer.update)), flat)
    new = new._replace(
        inner_state=restored(new.inner_state, flattening.of_state, state.inner_state),
        stamps=restored(new.stamps, stamped, state.stamps),
    )
    return restored(result, tables, arguments.params), new
