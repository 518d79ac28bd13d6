"""Any Optax optimizer, on the touched rows only."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxonehot._core.frameworks import holds_equinox_module
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import is_tracer
from jaxonehot._optimizers import checks, models
from jaxonehot._optimizers.evaluation import evaluate, row_owners
from jaxonehot._optimizers.flattening import Flattening, flattened, flattened_for_writing, restored
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.reading import read_update
from jaxonehot._optimizers.state_fit import with_state_checked
from jaxonehot._optimizers.tracing import Arguments, DenseUpdate, is_tracing, trace_update
from jaxonehot._optimizers.trees import Tree, UpdateFunction, arrays_by_path, partition_arrays
from jaxonehot._optimizers.widening import Widening
from jaxonehot._rowsparse import RowSparse, is_row_sparse

Run = Callable[[Arguments, bool], tuple[Tree, Tree]]
"""Gives the updates and the new state. If its flag is set, it applies the updates to the
parameters, and gives those instead."""


@dataclasses.dataclass(frozen=True)
class Update:
    """An Optax `update` function that can also apply what it computes."""

    run: Run

    def __call__(
        self, updates: Tree, state: Tree, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, Tree]:
        if not holds_equinox_module(updates):
            return self.run(Arguments(updates, state, params, extra_args), False)
        if params is not None:
            params = models.where_trained(updates, params)
        updates, state = self.run(Arguments(updates, state, params, extra_args), False)
        return models.as_arrays(updates), state

    def step(self, arguments: Arguments) -> tuple[Tree, Tree]:
        trained = models.where_trained(arguments.grads, arguments.params)
        trained, state = self.run(arguments._replace(params=trained), True)
        return models.with_the_rest(trained, arguments.params), state


class LazyTransformation(optax.GradientTransformationExtraArgs):
    """An Optax transformation that takes `RowSparse` gradients, and also has `step`."""

    if TYPE_CHECKING:  # Optax ships no py.typed, so a checker sees nothing of the base class.
        init: Callable[..., Any]
        update: Callable[..., tuple[Any, Any]]

        def __init__(
            self, init: Callable[..., Any], update: Callable[..., tuple[Any, Any]]
        ) -> None: ...

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        """`update` and `optax.apply_updates` in one, which is faster. Returns `(params, state)`.

        A leaf of `params` whose gradient is None stays as it is.
        """
        assert isinstance(self.update, Update)
        return self.update.step(Arguments(grads, state, params, extra_args))


def lazy(tx: optax.GradientTransformation | optax.MultiSteps) -> LazyTransformation:
    """`tx`, stepping only the rows that a `RowSparse` gradient names.

    Duplicates merge, and each touched row gets the step that `tx` would give it. Other rows and
    their state stay bit for bit, under momentum and weight decay too. One step count serves all
    rows, and dense leaves get plain `tx`. The state is that of `tx`, so the two share checkpoints.
    Each leaf is stepped in the widest dtype of its gradient, its state and its parameter.

    Put `lazy` outside any `optax.chain` or other wrapper of Optax's. Under `jax.jit`, donate the
    parameters and the state, or XLA must copy every table at every step.

    Raises:
        ValueError: From the first update, if `tx` needs the whole table, as LAMB does, or if the
            state was made by another optimizer or for other parameters.

    >>> tx, table = joh.lazy(optax.sgd(0.5, momentum=0.9)), jnp.ones(3)
    >>> table, state = tx.step(joh.RowSparse([2], jnp.ones(1), (3,)), tx.init(table), table)
    >>> table.tolist()
    [1.0, 1.0, 0.5]
    """
    if isinstance(tx, LazyTransformation):
        return tx
    update = checked_update(tx)

    def init(params: Tree, grads: Tree = None) -> Tree:
        del grads  # It is taken so that one call serves `deferred` and `accumulate` too.
        params = models.trainable(params)
        return split_like(tx.init(params), params)

    def run(arguments: Arguments, apply: bool) -> tuple[Tree, Tree]:
        return run_lazily(update, arguments, apply)

    return LazyTransformation(init, Update(run))


def init_with(tx: optax.GradientTransformation, params: Tree, grads: Tree) -> Tree:
    """The state of `tx`. Only our own optimizers learn anything from the gradients."""
    if isinstance(tx, LazyTransformation):
        return tx.init(params, grads)
    return tx.init(params)


def checked_update(tx: optax.GradientTransformation | optax.MultiSteps) -> UpdateFunction:
    """The `update` of `tx`. It takes any keywords, and says so if its state does not fit."""
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"Expected an Optax optimizer, such as optax.adam(1e-3), got {tx!r}.")
    if not isinstance(tx, optax.MultiSteps):
        tx = optax.with_extra_args_support(tx)
    return models.on_trained_state(with_state_checked(tx.update, tx.init))


def if_due(update: UpdateFunction) -> UpdateFunction:
    """`update`, with its keywords in `extra`. Unless it `is_due`, it changes nothing."""

    def update_if_due(
        grads: Tree, state: Tree, params: Tree, is_due: Array, extra: dict[str, Any]
    ) -> tuple[Tree, Tree]:
        updates, new_state = update(grads, state, params, **extra)
        updates = jax.tree.map(lambda update: jnp.where(is_due, update, 0), updates)
        return updates, jax.tree.map(lambda new, old: jnp.where(is_due, new, old), new_state, state)

    return update_if_due


def run_lazily(
    update: UpdateFunction, arguments: Arguments, apply: bool, unrounded: Tree = None
) -> tuple[Tree, Tree]:
    """The updates, or if `apply` the new parameters, and the new state.

    A caller that has the gradients in wider dtypes passes them as `unrounded`. The rule then gets
    their values, while the gradients in `arguments` decide the dtypes.
    """
    grads, state, params, extra = arguments
    checks.check_sparse_gradients(grads, params)
    if flattening := Flattening.for_gradients(grads, state):
        return _run_flat(flattening, update, arguments, apply, unrounded)

    widening = Widening(grads, state, params)
    wide_update = widening.around(update)
    wide_grads = widening.widen(grads if unrounded is None else unrounded)
    arguments = Arguments(wide_grads, state, params, extra)

    def dense_update(arguments: Arguments) -> tuple[Tree, Tree]:
        grads, state, params, extra = arguments
        updates, state = wide_update(grads, state, params, **extra)
        updates = jax.tree.map(_rounded, updates)
        if apply:
            return optax.apply_updates(params, updates), state
        return updates, state

    if not any(map(is_row_sparse, arrays_by_path(grads).values())):
        if not is_tracing.get():
            checks.warn_of_dense_table(grads)
        return dense_update(arguments)

    checks.check_no_step_is_postponed(grads, state)
    result, state = _on_rows(dense_update, arguments, apply)
    if apply:
        return result, state
    return widening.narrow(result), state


def _run_flat(
    flattening: Flattening, update: UpdateFunction, given: Arguments, apply: bool, unrounded: Tree
) -> tuple[Tree, Tree]:
    flat = lambda tree: flattened(tree, flattening.of_tables)
    grads, state, params = flattened_for_writing(
        (given.grads, flattening.of_tables),
        (given.state, flattening.of_state),
        (given.params, flattening.of_tables if apply else {}),
    )
    arguments = Arguments(grads, state, params if apply else flat(params), given.extra)
    with flattening.explaining_refusals():
        result, state = run_lazily(flattening.around(update), arguments, apply, flat(unrounded))
    result = restored(result, flattening.of_tables, given.params)
    return result, restored(state, flattening.of_state, given.state)


def _rounded(update: Array) -> Array:
    """XLA may skip rounding to bfloat16 in a fusion, and `step` would then differ from `update`."""
    if is_tracer(update) and update.dtype == jnp.bfloat16:
        return lax.reduce_precision(update, exponent_bits=8, mantissa_bits=7)
    return update


def _on_rows(update: DenseUpdate, arguments: Arguments, apply: bool) -> tuple[Tree, Tree]:
    """Trace the update, read its plan, and run that, on any mesh."""
    arrays, combine_arguments = partition_arrays(arguments)
    owners = list(map(row_owners, arrays))
    combine_results = None

    def on_arrays(*arrays: Array | RowSparse) -> list[Array | RowSparse]:
        nonlocal combine_results
        traced = trace_update(update, combine_arguments(arrays), apply)
        outputs = evaluate(read_update(traced), traced.inputs, owners)
        result_arrays, combine_results = partition_arrays(traced.combine_outputs(outputs))
        return result_arrays

    def out_specs() -> list[jax.P]:
        """Each result is laid out as the argument that it replaces."""
        first = arguments.params if apply else arguments.grads
        replaced, _ = partition_arrays((first, arguments.state))
        return [jax.P() if is_row_sparse(old) else jax.P(*spec_of(old)) for old in replaced]

    with checks.explaining_closed_over_arrays():
        result_arrays = partitioned(on_arrays, *arrays, out_specs=out_specs)
    assert combine_results is not None
    return combine_results(result_arrays)
