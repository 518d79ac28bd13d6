"""Any Optax optimizer, on the touched rows only.

The optimizer's own dense update is traced at the tables' real shapes, and then run on rows. So the
state is exactly the optimizer's, and what cannot be done on rows is found rather than listed.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxonehot._jaxpr.interpreter import is_array, select_leaves, trace
from jaxonehot._optimizers.evaluate import evaluate
from jaxonehot._optimizers.graph import Graph, Node
from jaxonehot._optimizers.ownership import Ownership
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.trees import map_with_nones
from jaxonehot._rowsparse import is_row_sparse, todense
from jaxonehot._sharding import partitioned, spec_of, vary_over, varying_axes

_HOLD_BACK = {
    "MultiStepsState": ("optax.MultiSteps", "Use jaxonehot.accumulate(tx, every)."),
    "ApplyEvery": ("optax.apply_every", "Use jaxonehot.accumulate(tx, every)."),
    "LookaheadState": ("optax.lookahead", "Ask grad for dense gradients, with sparse=False."),
    "SAMState": ("optax.contrib.sam", "Ask grad for dense gradients, with sparse=False."),
}
"""States of wrappers that treat each row alone, but save a row's change for a later step."""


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

    Put `lazy` outside any `optax.chain` or other wrapper. Under `jax.jit`, donate the parameters
    and the state, or XLA must copy every table at every step.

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
        return (optax.apply_updates(params, updates) if apply else updates), state

    tables = [(keystr(path) or "the table", x) for path, x in _leaves(grads) if is_row_sparse(x)]
    if not tables:
        return dense(grads, state, params, extra)
    _refuse_holding_back(state, tables[0][0])
    arrays, restore = _arrays((grads, state, params, extra))
    restorers = []

    def on_rows(*arrays: Any) -> list[Any]:
        results, restore_results = _arrays(_on_rows(dense, restore(arrays), apply))
        restorers.append(restore_results)
        return results

    def specs() -> list[jax.P]:
        replaced, _ = _arrays((params if apply else grads, state))
        return [jax.P() if is_row_sparse(x) else jax.P(*spec_of(x)) for x in replaced]

    results = partitioned(on_rows, *arrays, out_specs=specs)
    return restorers[-1](results)


def _is_value(leaf: Any) -> bool:
    return is_row_sparse(leaf) or is_array(leaf)


def _arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    return select_leaves(tree, _is_value, is_row_sparse)


def _leaves(tree: Any) -> list[tuple[Any, Any]]:
    return [(p, x) for p, x in jax.tree.leaves_with_path(tree, is_row_sparse) if _is_value(x)]


def _on_rows(dense: Callable[..., Any], args: tuple[Any, ...], apply: bool) -> Any:
    values, restore = _arrays(args)
    paths = [path for path, _ in _leaves(args)]
    sparse = [x for x in values if is_row_sparse(x)]
    _check_shapes(args[0], args[2])
    program, restore_result = trace(lambda *xs: dense(*restore(xs)), *map(_abstract, values))
    graph = Graph(program, values, {x.shape[0] for x in sparse})
    inputs = {(path[0].idx, path[1:]): node for path, node in zip(paths, graph.inputs, strict=True)}
    replaces = (2 if apply else 0), 1
    outputs = jax.tree.leaves_with_path(restore_result(graph.outputs))
    targets = [inputs.get((replaces[p[0].idx], p[1:])) for p, x in outputs if isinstance(x, Node)]
    names = {n: keystr(p) or "the table" for (_, p), n in inputs.items() if is_row_sparse(n.value)}
    links = [(old, new) for old, new in zip(targets, graph.outputs, strict=True) if old]
    links += [(n, inputs[2, p]) for (_, p), n in inputs.items() if n in names and (2, p) in inputs]
    owners = Ownership(graph, names, links)
    return restore_result(evaluate(graph, owners, names, targets))


def _abstract(value: Any) -> Any:
    if not is_row_sparse(value):
        return value
    if value._batch:
        raise ValueError(
            f"This RowSparse is a batch of gradients, of shape {value.shape}. "
            "Take the mean inside the loss, or put the update under the same jax.vmap."
        )
    if axes := varying_axes(value):
        return jax.typeof(vary_over(jnp.zeros((), value.dtype), axes)).update(shape=value.shape)
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _check_shapes(grads: Any, params: Any) -> None:
    shapes = {path: x.shape for path, x in _leaves(params)}
    for path, grad in _leaves(grads):
        if is_row_sparse(grad) and not grad._batch and shapes.get(path, grad.shape) != grad.shape:
            raise ValueError(
                f"The gradient of {keystr(path) or 'the table'} has shape {grad.shape}, but the "
                f"parameter has shape {shapes[path]}. Pass the parameters that it was taken at."
            )


def _refuse_holding_back(state: Any, table: str) -> None:
    holds_back = lambda x: type(x).__name__ in _HOLD_BACK
    for found in filter(holds_back, jax.tree.leaves(state, is_leaf=holds_back)):
        name, advice = _HOLD_BACK[type(found).__name__]
        raise ValueError(
            f"lazy cannot run {name} on the touched rows of {table} alone: it applies a row's "
            f"change at a later step, which may not touch that row. {advice}"
        )


def _for_equinox(updates: Any) -> Any:
    """`eqx.apply_updates` takes only arrays, so a module's updates are scatters into zeros.

    XLA folds `table + scatter(zeros)` into one scatter on the table, so under `jit` none is built.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())
    is_module = lambda x: isinstance(x, module)
    has_module = any(map(is_module, jax.tree.leaves(updates, is_leaf=is_module)))
    return todense(updates) if has_module else updates
