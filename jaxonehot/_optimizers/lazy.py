"""Any Optax optimizer, on the touched rows only.

The optimizer's own dense update is traced at the tables' real shapes, and then run on rows. So the
state is exactly the optimizer's, and what cannot be done on rows is found rather than listed.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax

from jaxonehot._core.frameworks import holds_equinox_module
from jaxonehot._core.sharding import partitioned, spec_of, vary_over, varying_axes
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._optimizers.checks import check_tables, table_name, warn_of_dense_table
from jaxonehot._optimizers.evaluate import evaluate
from jaxonehot._optimizers.graph import Graph, Node
from jaxonehot._optimizers.ownership import Ownership
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.trees import arrays_with_paths, map_with_nones, select_arrays
from jaxonehot._rowsparse import is_row_sparse, todense

_is_tracing = contextvars.ContextVar("is_tracing", default=False)
"""Whether an enclosing `lazy` is reading the update, which then sees its tables as dense."""


@dataclasses.dataclass(frozen=True)
class Update:
    """An Optax `update` function that can also apply what it computes."""

    run: Callable[[Any, Any, Any, dict[str, Any], bool], tuple[Any, Any]]
    """From the gradients, state, parameters, extra arguments, and whether to apply the updates."""

    def __call__(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        updates, state = self.run(updates, state, params, extra_args, False)
        return _for_equinox(updates), state


class LazyTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that takes `RowSparse` gradients, and also has `step`."""

    if TYPE_CHECKING:  # Optax ships no py.typed, so a checker sees nothing of the base class.
        init: Callable[[Any], Any]
        update: Callable[..., tuple[Any, Any]]

        def __init__(
            self, init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]
        ) -> None: ...

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        """`update` and `optax.apply_updates` in one, which is faster. Returns `(params, state)`.

        A leaf of `params` whose gradient is None stays as it is.
        """
        assert isinstance(self.update, Update)
        trained = map_with_nones(lambda grad, param: None if grad is None else param, grads, params)
        trained, state = self.update.run(grads, state, trained, extra_args, True)
        return map_with_nones(lambda new, old: old if new is None else new, trained, params), state


def lazy(tx: optax.GradientTransformation | optax.MultiSteps) -> LazyTransformation:
    """`tx`, stepping only the rows that a `RowSparse` gradient names.

    Duplicates merge, and each touched row gets the step that `tx` would give it. Other rows and
    their state stay bit for bit, under momentum and weight decay too. One step count serves all
    rows, and dense leaves get plain `tx`. The state is that of `tx`, so the two share checkpoints.

    Put `lazy` outside any `optax.chain` or other wrapper of Optax's. Under `jax.jit`, donate the
    parameters and the state, or XLA must copy every table at every step.

    Raises:
        ValueError: From the first update, if `tx` needs the whole table, as LAMB does.

    >>> tx, table = joh.lazy(optax.sgd(0.5, momentum=0.9)), jnp.ones(3)
    >>> table, state = tx.step(joh.RowSparse([2], jnp.ones(1), (3,)), tx.init(table), table)
    >>> table.tolist()
    [1.0, 1.0, 0.5]
    """
    if isinstance(tx, LazyTransformation):
        return tx
    update = with_extra_args(tx).update
    init = lambda params: split_like(tx.init(params), params)
    return LazyTransformation(init, Update(lambda *args: run_lazily(update, *args)))


def with_extra_args(tx: Any) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"Expected an Optax optimizer, such as optax.adam(1e-3), got {tx!r}.")
    if isinstance(tx, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def run_lazily(
    update: Callable[..., Any],
    grads: Any,
    state: Any,
    params: Any,
    extra: dict[str, Any],
    apply: bool,
) -> tuple[Any, Any]:
    """The updates, or if `apply` the new parameters, and the new state."""

    def dense(grads: Any, state: Any, params: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        updates, state = update(grads, state, params, **extra)
        updates = jax.tree.map(_rounded, updates)
        return (optax.apply_updates(params, updates) if apply else updates), state

    if not any(map(is_row_sparse, select_arrays(grads)[0])):
        if not _is_tracing.get():
            warn_of_dense_table(grads)
        return dense(grads, state, params, extra)
    check_tables(grads, state, params)
    arrays, restore = select_arrays((grads, state, params, extra))
    restorers = []

    def on_rows(*arrays: Any) -> list[Any]:
        results, restore_results = select_arrays(_on_rows(dense, restore(arrays), apply))
        restorers.append(restore_results)
        return results

    def specs() -> list[jax.P]:
        replaced, _ = select_arrays((params if apply else grads, state))
        return [jax.P() if is_row_sparse(x) else jax.P(*spec_of(x)) for x in replaced]

    results = partitioned(on_rows, *arrays, out_specs=specs)
    return restorers[-1](results)


def _rounded(update: Any) -> Any:
    """XLA may skip rounding to bfloat16 in a fusion, and `step` would then differ from `update`."""
    is_narrow = isinstance(update, jax.core.Tracer) and update.dtype == jnp.bfloat16
    return (
        jax.lax.reduce_precision(update, exponent_bits=8, mantissa_bits=7) if is_narrow else update
    )


def _on_rows(dense: Callable[..., Any], args: tuple[Any, ...], apply: bool) -> Any:
    values, restore = select_arrays(args)
    context = contextvars.copy_context()
    context.run(_is_tracing.set, True)
    abstract = map(_abstract, values)
    program, restore_result = context.run(trace, lambda *xs: dense(*restore(xs)), *abstract)
    graph = Graph(program, values, {x.shape[0] for x in values if is_row_sparse(x)})
    # An input is known by its argument's position and its path in there.
    places = [(path[0].idx, path[1:]) for path, _ in arrays_with_paths(args)]
    inputs = dict(zip(places, graph.inputs, strict=True))
    replaces = (2 if apply else 0), 1
    outputs = jax.tree.leaves_with_path(restore_result(graph.outputs))
    targets = [inputs.get((replaces[p[0].idx], p[1:])) for p, x in outputs if isinstance(x, Node)]
    tables = {node: path for (_, path), node in inputs.items() if is_row_sparse(node.value)}
    links = [(old, new) for old, new in zip(targets, graph.outputs, strict=True) if old]
    links += [(node, inputs[2, path]) for node, path in tables.items() if (2, path) in inputs]
    owners = Ownership(graph, {node: table_name(path) for node, path in tables.items()}, links)
    for (position, path), node in inputs.items():
        if position in (0, 2) and (table := owners.table(node)) and tables[table] != path:
            owners.refuse(table, None, f"combines its rows with those of {table_name(path)}")
    return restore_result(evaluate(graph, owners, tables, targets))


def _abstract(value: Any) -> Any:
    if not is_row_sparse(value):
        return value
    if axes := varying_axes(value):
        return jax.typeof(vary_over(jnp.zeros((), value.dtype), axes)).update(shape=value.shape)
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _for_equinox(updates: Any) -> Any:
    """`eqx.apply_updates` takes only arrays, so a module's updates are scatters into zeros.

    XLA folds `table + scatter(zeros)` into one scatter on the table, so under `jit` none is built.
    """
    return todense(updates) if holds_equinox_module(updates) else updates
