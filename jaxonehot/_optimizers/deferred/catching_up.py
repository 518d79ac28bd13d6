"""`catch_up`: paying for the rows that a function is about to read."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr

from jaxonehot._core.frameworks import holds_equinox_module
from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import explicit_mesh
from jaxonehot._jaxpr.frames import stacklevel_of_caller
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._optimizers.deferred import paying
from jaxonehot._optimizers.deferred.flat_tables import flattening_of, run_flat
from jaxonehot._optimizers.deferred.idle import IdleStep
from jaxonehot._optimizers.deferred.optimizer import Optimizer
from jaxonehot._optimizers.deferred.reads import Reads, side_effect
from jaxonehot._optimizers.deferred.state import (
    DeferredState,
    check_history,
    check_is_deferred,
    ledgers_of,
    on_any_mesh,
    pay_table,
)
from jaxonehot._optimizers.flattening import restored
from jaxonehot._optimizers.state_fit import state_error
from jaxonehot._optimizers.tracing import Arguments
from jaxonehot._optimizers.trees import Tree, arrays_by_path, leaf_name, replaced
from jaxonehot._transforms import nnx_state
from jaxonehot._transforms.direct.choosing import with_direct_reads


class Call(NamedTuple):
    """A function of the parameters, and its other arguments."""

    fun: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def catch_up(
    optimizer: Optimizer, params: Tree, state: DeferredState, call: Call | None
) -> tuple[Tree, DeferredState]:
    if flattening := flattening_of(state, params):
        leads = flattening.of_tables
        if call is not None:
            call = Call(functools.partial(_on_restored, leads), (call.fun, *call.args), call.kwargs)
        run = lambda optimizer, flat: catch_up(optimizer, flat.params, flat.state, call)
        arguments = Arguments(None, state, params, {})
        return run_flat(run, flattening, optimizer, arguments, writes_tables=True)

    steps = _idle_steps(optimizer, params, state)
    if not steps:
        return params, state
    reads = None if call is None else _reads(call, params, list(steps))
    if reads is None:
        return _pay(params, state, steps, dict.fromkeys(steps))

    # The ids may depend on the leaves that are used whole, so those come first.
    paths = list(steps)
    params, state = _pay(
        params, state, steps, {paths[table]: None for table in sorted(reads.whole)}
    )
    ids = reads.ids(_tables(params, paths))
    return _pay(params, state, steps, {paths[table]: ids[table] for table in sorted(ids)})


def _on_restored(
    leads: Mapping[KeyPath, Any], params: Tree, fun: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return fun(restored(params, leads), *args, **kwargs)


def _tables(params: Tree, paths: Sequence[KeyPath]) -> list[Any]:
    arrays = arrays_by_path(params)
    return [arrays[path] for path in paths]


def _idle_steps(
    optimizer: Optimizer, params: Tree, state: DeferredState
) -> dict[KeyPath, IdleStep]:
    """The idle step of each leaf that could owe any."""
    check_is_deferred(state)
    stamped = arrays_by_path(state.stamps)
    leaves = dict(jax.tree.leaves_with_path(params))
    if missing := [path for path in stamped if path not in leaves]:
        raise state_error(f"it holds state.stamps{keystr(missing[0])}, which the parameters lack")

    is_model = holds_equinox_module(params)

    def if_trained(path: KeyPath, leaf: Any) -> Any:
        return leaf if path in stamped and _gets_a_gradient(leaf, is_model) else None

    trained = jax.tree.map_with_path(if_trained, params)
    kept = ledgers_of(state, arrays_by_path(trained))
    steps = optimizer.idle_steps(trained, state.inner_state, kept)
    for path, step in steps.items():
        check_history(kept[path], step, path)
    return {path: step for path, step in steps.items() if not step.does_nothing}


def _gets_a_gradient(leaf: Any, is_in_model: bool) -> bool:
    """As in `grad`, a Python float in an Equinox module is a setting and not a parameter."""
    if isinstance(leaf, float | complex) and not hasattr(leaf, "dtype"):
        return not is_in_model
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def _reads(call: Call, params: Tree, paths: Sequence[KeyPath]) -> Reads | None:
    """How the call reads the leaves at `paths`, or None if that cannot be found."""

    def run(arguments: tuple[Tree, Call]) -> Any:
        params, (fun, args, kwargs) = arguments
        return fun(params, *args, **kwargs)

    def on_tables(*tables: Array) -> Any:
        # Random streams and batch statistics advance on a copy, and so are as the loss finds them.
        new_params = replaced(params, dict(zip(paths, tables, strict=True)))
        return nnx_state.run_on_copy(run, (new_params, call))

    try:
        program, _ = trace(on_tables, *_tables(params, paths))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        warnings.warn(
            "catch_up brought every row to the present, because this function branches on array "
            "values and so cannot be traced. Use lax.cond or jnp.where.",
            stacklevel=stacklevel_of_caller(),
        )
        return None

    if site := side_effect(program):
        raise ValueError(
            f"catch_up runs part of the function before you do, and so would repeat {site}. "
            "Give it a function that makes the same lookups and has no side effect."
        )
    reads = Reads(with_direct_reads(program, _tables(params, paths)))
    if chained := reads.chained_lookup():
        site, table, source = chained
        raise ValueError(
            f"catch_up cannot tell which rows of {leaf_name(paths[table])} are read by {site}: "
            f"its ids depend on rows of {leaf_name(paths[source])}, which may owe steps too. "
            "Compute those ids in a function of their own, catch up for it and call it, and pass "
            "them in. Or catch up every row, with catch_up(params, state)."
        )
    return reads


def _pay(
    params: Tree,
    state: DeferredState,
    steps: Mapping[KeyPath, IdleStep],
    rows: Mapping[KeyPath, list[Array] | None],
) -> tuple[Tree, DeferredState]:
    """Pay for the ids that `rows` has for each table. None stands for all."""
    if not rows:
        return params, state

    def pay(operands: tuple[list[Array], DeferredState, list[Any]]) -> tuple[list[Array], Tree]:
        tables, state, all_ids = operands
        new_tables = []
        for path, table, ids in zip(rows, tables, all_ids, strict=True):
            form = steps[path].form
            if ids is None:
                how = functools.partial(paying.pay_all, form=form)
            else:
                how = functools.partial(paying.pay_rows, form=form, ids=_joined(ids, len(table)))
            table, state = pay_table(table, state, path, steps[path], how)
            new_tables.append(table)
        return new_tables, state

    tables = _tables(params, list(rows))
    ids = _on_mesh_of(tables, list(rows.values()))
    tables, state = on_any_mesh(pay, (tables, state, ids), like=(tables, state))
    return replaced(params, dict(zip(rows, tables, strict=True))), state


def _on_mesh_of(tables: list[Array], ids: Tree) -> Tree:
    """Ids that were found where the mesh's axes are Auto need the type of the tables' mesh."""
    mesh = explicit_mesh(tables)
    if mesh is None:
        return ids
    return jax.sharding.reshard(ids, jax.NamedSharding(mesh, jax.P()))


def _joined(arrays: Sequence[Array], height: int) -> Array:
    ids = jnp.concatenate([array.ravel().astype(id_dtype(height)) for array in arrays])
    return jnp.where(ids < 0, height, ids)
