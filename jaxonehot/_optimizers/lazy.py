"""`lazy`: any Optax optimizer, on the touched rows only.

A step is first written for dense gradients, with its casts and its rounding (`_dense_update`).
That whole function is then traced, read into a plan and run on the touched rows (`_on_rows`).
"""

import contextvars
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._optimizers import checks, trees
from jaxonehot._optimizers.checks import with_state_checked
from jaxonehot._optimizers.plan import evaluate, row_owners
from jaxonehot._optimizers.planner import read_update
from jaxonehot._optimizers.precision import Precision, cast, float_dtypes, is_narrow, widened
from jaxonehot._optimizers.rounding import stored_at_random
from jaxonehot._optimizers.tracing import (
    Arguments,
    DenseOptimizer,
    DenseUpdate,
    is_tracing_a_step,
    is_tracing_an_update,
    trace_update,
)
from jaxonehot._optimizers.transformation import LazyTransformation, Optimizer, StepRequest
from jaxonehot._optimizers.trees import (
    Tree,
    arrays_by_path,
    partition_arrays,
    replaced,
    sharded_like,
    sparse_by_path,
)
from jaxonehot._rowsparse import RowSparse

shown_gradients: contextvars.ContextVar[Tree] = contextvars.ContextVar("gradients", default=None)
"""The gradients that an enclosing `init` was given. Optax's chains have no way to hand them on."""


def lazy(
    tx: optax.GradientTransformation | optax.MultiSteps, *, stochastic_rounding: Array | None = None
) -> LazyTransformation:
    """`tx`, stepping only the rows that a `RowSparse` gradient names.

    Duplicates merge, and each touched row gets the step that `tx` would give it. Other rows and
    their state stay bit for bit, under momentum and weight decay too. One step count serves all
    rows, and dense leaves get plain `tx`. `LazyTransformation` describes the dtypes.

    Put `lazy` outside any `optax.chain` or other wrapper of Optax's. Under `jax.jit`, donate the
    parameters and the state, or XLA must copy every table at every step.

    Args:
        tx: An Optax optimizer, or one of jaxonehot's.
        stochastic_rounding: A PRNG key. With it, 16-bit parameters and state are rounded up or
            down at random, so that small steps add up without bias.
            `update` then needs the parameters, and the state of `tx` is at `state.inner_state`.

    Raises:
        ValueError: From the first update, if `tx` needs the whole table, as LAMB does, or if the
            state was made by another optimizer or for other parameters.

    Warns:
        UserWarning: If no gradient is a `RowSparse` and some leaf has `2**22` numbers or more, so
            that each step sweeps it. That happens with `jax.grad`, and in a library that takes the
            gradient itself, such as NumPyro. For those, use `jit`.

    >>> tx, table = joh.lazy(optax.sgd(0.5, momentum=0.9)), jnp.ones(3)
    >>> table, state = tx.step(joh.RowSparse([2], jnp.ones(1), (3,)), tx.init(table), table)
    >>> table.tolist()
    [1.0, 1.0, 0.5]

    **Checkpoints.** The state is that of `tx`, with no scratch buffers, so a dense run's
    checkpoint loads into a lazy one, and back. With `stochastic_rounding` it has the fields
    `inner_state`, `rounding_key` and `rounding_step`. To go on from a run that had no key, use
    `tx.init(params)._replace(inner_state=state)`. This is format 1, which all later releases open.

    **Your own rule** is written for the dense table. Each operation must treat every row alone, or
    reduce over the rows of the gradient only. So `clip_by_global_norm` and `clip_by_block_rms` work
    first in the chain or after a mask of rows. The norm covers merged rows and dense leaves alike.

    - Within a row, arithmetic, reductions, indexing, sorting, products, FFTs, convolutions, solves
      and decompositions work, as do `jax.vmap` or `lax.map` of these, and transposing or flattening
      the table and back. Reading another row, as `update - update[0]` does, is refused.
    - Rows can be told apart by `jnp.arange`, `jnp.isin`, a constant with a row for each,
      `update.at[3]`, `update.at[:5]`, `update.at[ids]`, or slices such as `update[5:]` that are
      joined again in their places. `update.at[ids]` is refused with over 1,024 ids, or with values
      from the table, as in `update.at[:5].set(update[:5] / 2)`. Use a mask for those.
    - `lax.cond` and `lax.switch` work, as do `scan` and `fori_loop` of up to 64 steps. Longer
      loops, `while_loop`, and `lax.reduce` with a function of your own are refused.
    - State must have the table's rows along axis 0, or start with the index axes of a stack.
    - A rule must not save a row's gradient for a later step, which may not touch that row. The
      gradient would come late or be lost, so use `accumulate`. Optax's wrappers that do this are
      refused. Your own gets a warning if a condition holds its step back and clears its sum, by a
      `where`, a `cond` or a product. Written in another way, it may go unnoticed.

    **Grids and stacks.** A row is what lies at one index into all the axes up to the last of the
    gradient's `index_axes`: one cell of a voxel grid, or one entry of one level of a hash grid.

    - A matrix of up to 4,096 columns is the exception. If its gradient is of cells, as from
      `W[ids, cols]`, while the rule works along its rows or the state came from
      `rowwise_adagrad`'s `init(params)`, the whole row of each cell is stepped.
    - Columns, as of a kernel stored as `(out, in)`, are stepped one number at a time. The cost
      follows the batch but is higher than for rows, and from `2**31` numbers on, ids need 64 bits.
      A rule that works along a column is refused. Store a table with its rows first if you can.

    **Derivatives.** A step can be differentiated to any order. Two things differ from the dense
    step, and only for a rule that uses them:

    - A `lax.cond` on a table runs both branches, as under `jax.vmap`. So a NaN slope in the branch
      that is not taken reaches the derivative.
    - A `jax.custom_jvp` or `custom_vjp` function is differentiated by its body, not by its rule, if
      it takes a statistic over the rows, runs inside `shard_map`, or gives every row the same array
      with an axis as long as the table.
    """
    if isinstance(tx, LazyTransformation) and stochastic_rounding is None:
        return tx
    optimizer = optimizer_of(tx).with_key(stochastic_rounding)
    return LazyTransformation(optimizer.start, optimizer)


def optimizer_of(tx: optax.GradientTransformation | optax.MultiSteps) -> Optimizer:
    """What a wrapper builds on: one of our optimizers as it is, or any other made lazy."""
    if isinstance(tx, LazyTransformation) and isinstance(tx.update, Optimizer):
        return tx.update
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(f"Expected an Optax optimizer, such as optax.adam(1e-3), got {tx!r}.")
    if not isinstance(tx, optax.MultiSteps):
        tx = optax.with_extra_args_support(tx)
    rule = DenseOptimizer(tx.init, trees.on_trained_state(with_state_checked(tx.update, tx.init)))

    def init(params: Tree, grads: Tree) -> Tree:
        context = contextvars.copy_context()
        if grads is not None:
            context.run(shown_gradients.set, grads)
        return sharded_like(context.run(rule.init, params), params)

    return Optimizer(init, lambda request: _run_lazily(rule, request), rule)


def _run_lazily(rule: DenseOptimizer, request: StepRequest) -> tuple[Tree, Tree]:
    """The updates or the new parameters, and the new state."""
    rule, request = _if_due(rule, request)
    grads, state, params, extra = request.arguments
    checks.check_sparse_gradients(grads, params)
    precision = Precision(request.arguments, request.gradient_dtypes)
    update = _dense_update(rule, request, precision)
    # The seed travels as an argument, so that the traced update does not close over it.
    arguments = Arguments(grads, state, params, {"seed": request.seed, "extra": extra})
    arguments = precision.widen_gradients(arguments)

    sparse = sparse_by_path(grads)
    if not sparse:
        if not (is_tracing_an_update.get() or is_tracing_a_step.get()):
            checks.warn_of_dense_table(grads)
        return update(arguments)

    checks.check_state_suits_rows(grads, state)
    result, state = _on_rows(update, arguments, request.applies)
    if request.applies:
        return result, state
    dtypes = precision.sparse_update_dtypes()
    return cast(result, {path: dtypes[path] for path in sparse if path in dtypes}), state


def _if_due(rule: DenseOptimizer, request: StepRequest) -> tuple[DenseOptimizer, StepRequest]:
    """The same step, with the request's `is_due` made a part of the rule."""
    if request.is_due is None:
        return rule, request

    def update(
        grads: Tree, state: Tree, params: Tree, is_due: Array, extra: dict[str, Any]
    ) -> tuple[Tree, Tree]:
        updates, new_state = rule.update(grads, state, params, **extra)
        updates = jax.tree.map(lambda update: jnp.where(is_due, update, 0), updates)
        return updates, jax.tree.map(lambda new, old: jnp.where(is_due, new, old), new_state, state)

    extra = {"is_due": request.is_due, "extra": request.arguments.extra}
    request = request.with_arguments(extra=extra)._replace(is_due=None)
    return DenseOptimizer(rule.init, update), request


def _dense_update(rule: DenseOptimizer, request: StepRequest, precision: Precision) -> DenseUpdate:
    """The whole step, from stored values to stored values. Its keywords are `seed` and `extra`."""
    applies = request.applies
    gradients = sparse_by_path(request.arguments.grads)
    layouts = {path: gradient._layout.leading for path, gradient in gradients.items()}

    def dense_update(arguments: Arguments) -> tuple[Tree, Tree]:
        seed = arguments.extra["seed"]
        given = arguments._replace(extra=arguments.extra["extra"])
        wide = precision.widen(given)
        updates, state = precision.update(rule, wide)
        state = _with_unchanged_leaves(state, wide.state, given.state)

        # Rounding at random needs the new parameters, even if only the updates are wanted.
        params = None
        if applies or seed is not None:
            params = optax.apply_updates(trees.where_trained(updates, wide.params), updates)
        if seed is None:
            update_dtypes, state_dtypes = precision.stored_dtypes(rule, given)
        else:
            old = given.params, given.state
            params, state = stored_at_random((params, state), old, seed, layouts)
            updates = _steps_to(params, given.params, updates)
            update_dtypes, state_dtypes = {}, float_dtypes(given.state)

        state = cast(state, state_dtypes)
        if applies:
            return cast(params, float_dtypes(given.params)), state
        # A sparse update keeps its wide rows. `_run_lazily` gives it its dtype afterwards.
        of_dense = {path: dtype for path, dtype in update_dtypes.items() if path not in layouts}
        return cast(updates, of_dense), state

    return dense_update


def _with_unchanged_leaves(new: Tree, wide: Tree, given: Tree) -> Tree:
    """`new`, with the `given` leaf wherever the rule returned its `wide` copy as it was.

    Otherwise that copy would be rounded again, which would read all of it.
    """
    news, wides = arrays_by_path(new), arrays_by_path(wide)
    olds = arrays_by_path(given)
    return replaced(new, {path: olds[path] for path in olds if news.get(path) is wides[path]})


def _steps_to(new: Tree, old: Tree, updates: Tree) -> Tree:
    """The update of a 16-bit parameter is the float32 step from it to its rounded new value.

    Adding that gives the new value exactly, so `update` and `step` agree.
    """
    olds = arrays_by_path(old)
    rounded = {path: leaf for path, leaf in arrays_by_path(new).items() if is_narrow(leaf)}
    return replaced(
        updates, {path: widened(rounded[path]) - widened(olds[path]) for path in rounded}
    )


def _on_rows(update: DenseUpdate, arguments: Arguments, applies: bool) -> tuple[Tree, Tree]:
    """Trace the update, read its plan, and run that, on any mesh."""
    arrays, combine_arguments = partition_arrays(arguments)
    owners = list(map(row_owners, arrays))
    combine_results = None

    def on_arrays(*arrays: Array | RowSparse) -> list[Array | RowSparse]:
        nonlocal combine_results
        traced = trace_update(update, combine_arguments(arrays), applies)
        plan = read_update(traced)
        checks.warn_if_gradients_are_saved(plan, traced.sparse_inputs)
        outputs = evaluate(plan, traced.inputs, owners)
        result_arrays, combine_results = partition_arrays(traced.combine_outputs(outputs))
        return result_arrays

    def out_specs() -> list[jax.P]:
        """Each result is laid out as the argument that it replaces."""
        first = arguments.params if applies else arguments.grads
        olds, _ = partition_arrays((first, arguments.state))
        return [_spec_of(old) for old in olds]

    with checks.explaining_closed_over_arrays():
        result_arrays = partitioned(on_arrays, *arrays, out_specs=out_specs)
    assert combine_results is not None
    return combine_results(result_arrays)


def _spec_of(array: Array | RowSparse) -> jax.P:
    if not isinstance(array, RowSparse):
        return jax.P(*spec_of(array))
    return jax.P(array._owners) if array._owners else jax.P()
