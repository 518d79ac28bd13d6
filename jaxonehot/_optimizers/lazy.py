"""Any Optax optimizer, on the touched rows only."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import is_tracer
from jaxonehot._optimizers import checks, models
from jaxonehot._optimizers.evaluation import evaluate, row_owners
from jaxonehot._optimizers.flattening import Flattening, flattened, flattened_for_writing, restored
from jaxonehot._optimizers.float32 import in_float32, widened
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.reading import read_update
from jaxonehot._optimizers.rounding import Seed, rounding_at_random
from jaxonehot._optimizers.state_fit import with_state_checked
from jaxonehot._optimizers.tracing import Arguments, DenseUpdate, is_tracing, trace_update
from jaxonehot._optimizers.transformation import (
    LazyTransformation,
    Update,
    with_rounding,
    without_rounding,
)
from jaxonehot._optimizers.trees import Tree, UpdateFunction, arrays_by_path, partition_arrays
from jaxonehot._optimizers.widening import Widening
from jaxonehot._rowsparse import RowSparse, is_row_sparse


class Rule(NamedTuple):
    """The dense update of an optimizer, in the two forms that a step may need."""

    as_given: UpdateFunction
    in_float32: UpdateFunction

    @classmethod
    def of(cls, tx: optax.GradientTransformation | optax.MultiSteps) -> "Rule":
        update = _checked_update(tx)
        return cls(update, in_float32(update, tx.init))

    def for_seed(self, seed: Seed | None) -> UpdateFunction:
        """The form that `run_lazily` needs with this seed."""
        return self.as_given if seed is None else self.in_float32


def lazy(
    tx: optax.GradientTransformation | optax.MultiSteps, *, stochastic_rounding: Array | None = None
) -> LazyTransformation:
    """`tx`, stepping only the rows that a `RowSparse` gradient names.

    Duplicates merge, and each touched row gets the step that `tx` would give it. Other rows and
    their state stay bit for bit, under momentum and weight decay too. One step count serves all
    rows, and dense leaves get plain `tx`. The state is that of `tx`, so the two share checkpoints.
    Each leaf is stepped in the widest dtype of its gradient, its state and its parameter.

    Put `lazy` outside any `optax.chain` or other wrapper of Optax's. Under `jax.jit`, donate the
    parameters and the state, or XLA must copy every table at every step.

    Args:
        tx: An Optax optimizer, or one of jaxonehot's.
        stochastic_rounding: A PRNG key. With it, 16-bit parameters and state are stepped in
            float32 and rounded up or down at random, so that small steps add up without bias.
            `update` then needs the parameters, and the state of `tx` is at `state.inner_state`.

    Raises:
        ValueError: From the first update, if `tx` needs the whole table, as LAMB does, or if the
            state was made by another optimizer or for other parameters.

    >>> tx, table = joh.lazy(optax.sgd(0.5, momentum=0.9)), jnp.ones(3)
    >>> table, state = tx.step(joh.RowSparse([2], jnp.ones(1), (3,)), tx.init(table), table)
    >>> table.tolist()
    [1.0, 1.0, 0.5]
    """
    if isinstance(tx, LazyTransformation):
        return tx if stochastic_rounding is None else _with_key(tx, stochastic_rounding)
    rule = Rule.of(tx)

    def init(params: Tree, grads: Tree = None) -> Tree:
        del grads  # It is taken so that one call serves `deferred` and `accumulate` too.
        params = models.trainable(params)
        return split_like(tx.init(params), params)

    def run(arguments: Arguments, apply: bool, seed: Seed | None) -> tuple[Tree, Tree]:
        return run_lazily(rule.for_seed(seed), arguments, apply, seed)

    return with_rounding(LazyTransformation(init, Update(run)), stochastic_rounding)


def _with_key(tx: LazyTransformation, key: Array) -> LazyTransformation:
    inner, _ = without_rounding(tx)
    return with_rounding(inner, key)


def init_with(tx: optax.GradientTransformation, params: Tree, grads: Tree) -> Tree:
    """The state of `tx`. Only our own optimizers learn anything from the gradients."""
    if isinstance(tx, LazyTransformation):
        return tx.init(params, grads)
    return tx.init(params)


def _checked_update(tx: optax.GradientTransformation | optax.MultiSteps) -> UpdateFunction:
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
    update: UpdateFunction,
    arguments: Arguments,
    apply: bool,
    seed: Seed | None,
    unrounded: Tree = None,
) -> tuple[Tree, Tree]:
    """The updates, or if `apply` the new parameters, and the new state.

    With a `seed`, 16-bit results are rounded at random, and `update` must be `in_float32`.

    A caller that has the gradients in wider dtypes passes them as `unrounded`. The rule then gets
    their values, while the gradients in `arguments` decide the dtypes.
    """
    grads, state, params, extra = arguments
    checks.check_sparse_gradients(grads, params)
    if flattening := Flattening.for_gradients(grads, state):
        return _run_flat(flattening, update, arguments, apply, seed, unrounded)

    widening = Widening(grads, state, params)
    wide_grads = widening.widen(grads if unrounded is None else unrounded)
    if seed is None:
        dense_update = _rounding_to_nearest(widening.around(update), apply)
        arguments = Arguments(wide_grads, state, params, extra)
    else:
        dense_update = rounding_at_random(update, apply)
        arguments = Arguments(widened(wide_grads), state, params, {"seed": seed, "extra": extra})

    if not any(map(is_row_sparse, arrays_by_path(grads).values())):
        if not is_tracing.get():
            checks.warn_of_dense_table(grads)
        return dense_update(arguments)

    checks.check_no_step_is_postponed(grads, state)
    result, state = _on_rows(dense_update, arguments, apply)
    if apply:
        return result, state
    return widening.narrow(result), state


def _rounding_to_nearest(update: UpdateFunction, apply: bool) -> DenseUpdate:
    def dense_update(arguments: Arguments) -> tuple[Tree, Tree]:
        grads, state, params, extra = arguments
        updates, state = update(grads, state, params, **extra)
        updates = jax.tree.map(_rounded, updates)
        if apply:
            return optax.apply_updates(params, updates), state
        return updates, state

    return dense_update


def _run_flat(
    flattening: Flattening,
    update: UpdateFunction,
    given: Arguments,
    apply: bool,
    seed: Seed | None,
    unrounded: Tree,
) -> tuple[Tree, Tree]:
    flat = lambda tree: flattened(tree, flattening.of_tables)
    grads, state, params = flattened_for_writing(
        (given.grads, flattening.of_tables),
        (given.state, flattening.of_state),
        (given.params, flattening.of_tables if apply else {}),
    )
    arguments = Arguments(grads, state, params if apply else flat(params), given.extra)
    with flattening.explaining_refusals():
        flat_update = flattening.around(update)
        result, state = run_lazily(flat_update, arguments, apply, seed, flat(unrounded))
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
