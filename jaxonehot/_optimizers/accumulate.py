"""Gradient accumulation whose memory follows the ids."""

from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import keystr

from jaxonehot._core.ids import static_count
from jaxonehot._core.trees import is_array, is_tracer
from jaxonehot._optimizers import checks, models
from jaxonehot._optimizers.deferred import (
    Call,
    DeferredTransformation,
    DeferredUpdate,
    run_deferred,
)
from jaxonehot._optimizers.gathered import (
    Gathered,
    Gradient,
    cleared,
    fitted,
    id_shape,
    layout_of,
    nothing,
    shape_of,
    total_of,
    with_gradient,
    with_room,
)
from jaxonehot._optimizers.lazy import Rule, if_due, init_with, run_lazily
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.rounding import Seed
from jaxonehot._optimizers.state_fit import state_error
from jaxonehot._optimizers.tracing import Arguments
from jaxonehot._optimizers.transformation import (
    LazyTransformation,
    Update,
    with_rounding,
    without_rounding,
)
from jaxonehot._optimizers.trees import Tree, is_none_or_row_sparse, leaf_name, map_to_many
from jaxonehot._rowsparse import is_row_sparse

_OTHER_TREE = "it gathers gradients for another tree of parameters"


class AccumulateState(NamedTuple):
    """The last three are trees like the parameters, whose leaves are scalars until first needed."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Tree
    totals: Tree
    """The sum of the dense gradients since the last step."""
    ids: Tree
    """Of shape `(every, capacity)`: each micro-batch's distinct ids, filled up with `PAD`. For a
    stack, one more axis holds the place along each of its index axes."""
    rows: Tree
    """The row of each of `ids`."""


@overload
def accumulate(
    tx: DeferredTransformation, every: int, *, use_grad_mean: bool = True
) -> DeferredTransformation: ...
@overload
def accumulate(
    tx: optax.GradientTransformation, every: int, *, use_grad_mean: bool = True
) -> LazyTransformation: ...
def accumulate(
    tx: optax.GradientTransformation, every: int, *, use_grad_mean: bool = True
) -> LazyTransformation:
    """One lazy step of `tx` on the mean of `every` gradients, as `optax.MultiSteps`.

    The calls in between change no parameter. Batches may differ in size: the state grows to hold
    `every` times the largest. So its shapes change at the first call, which `jax.jit` follows by
    compiling again. Where they must not change (a `scan` carry, the target of a restore), size it
    with `init(params, grads)`. There `grads` may come from `jax.eval_shape`.

    Args:
        tx: A plain, lazy or deferred optimizer. For a deferred one, the result has `catch_up`.
        every: How many gradients make one step.
        use_grad_mean: Whether to step on their mean, or else on their sum.

    >>> tx, table = joh.accumulate(optax.sgd(1.0), every=2), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     table, state = tx.step(joh.RowSparse([row], jnp.ones(1), (3,)), state, table)
    >>> table.tolist()
    [-0.5, -0.5, 0.0]
    """
    tx, key = without_rounding(tx)
    rule = Rule.of(tx)
    optimizer = tx.update.optimizer if isinstance(tx.update, DeferredUpdate) else None
    if static_count(every, "every") < 1:
        raise ValueError(f"every must be 1 or more, got {every}.")

    def init(params: Tree, grads: Tree = None) -> AccumulateState:
        params = models.trainable(params)
        gathered = map_to_many(nothing, 3, params)
        if grads is not None:
            sized = lambda grad, *held: with_room(Gathered(*held), grad, every)
            gathered = map_to_many(sized, 3, _with_leading_axes(grads), *gathered)
        inner_state = init_with(tx, params, grads)
        if optimizer is None:
            inner_state = split_like(inner_state, params)
        return AccumulateState(jnp.int32(0), jnp.int32(0), inner_state, *gathered)

    def step_if_due(
        arguments: Arguments, apply: bool, seed: Seed | None, is_due: Array, unrounded: Tree
    ) -> tuple[Tree, Tree]:
        if optimizer is not None:
            return run_deferred(optimizer.for_seed(seed), arguments, apply, seed, is_due, unrounded)
        arguments = arguments._replace(extra={"is_due": is_due, "extra": arguments.extra})
        return run_lazily(if_due(rule.for_seed(seed)), arguments, apply, seed, unrounded)

    def run(arguments: Arguments, apply: bool, seed: Seed | None) -> tuple[Tree, AccumulateState]:
        grads, state, params, extra = arguments
        checks.check_sparse_gradients(grads, params)
        grads = _with_leading_axes(grads)
        _check_state(state, grads, every)
        turn = state.mini_step
        is_due = turn >= every - 1

        def gather(grad: Gradient | None, table: Gradient, *held: Array) -> tuple[Any, ...]:
            if grad is None:
                return None, None, *held
            gathered = Gathered(*held)
            gathered = gathered._replace(total=fitted(gathered.total, shape_of(grad)))
            gathered = with_room(gathered, grad, every)
            gathered = with_gradient(gathered, grad, turn)
            total = total_of(gathered, grad, is_due)
            if use_grad_mean:
                total = _mean(total, turn, every)
            dtype = jnp.promote_types(jnp.result_type(grad), jnp.result_type(table))
            return total.astype(dtype), total, *cleared(gathered, is_due)

        tables = grads if params is None else params
        held = state.totals, state.ids, state.rows
        totals, unrounded, *gathered = map_to_many(gather, 5, grads, tables, *held)
        inner = Arguments(totals, state.inner_opt_state, params, extra)
        result, inner_state = step_if_due(inner, apply, seed, is_due, unrounded)

        next_turn = jnp.where(is_due, 0, turn + 1)
        steps = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return result, AccumulateState(next_turn, steps, inner_state, *gathered)

    def catch_up(
        params: Tree, state: Tree, call: Call | None, seed: Seed | None
    ) -> tuple[Tree, AccumulateState]:
        _check_is_ours(state)
        params, inner_state = tx.update.catch_up(params, state.inner_opt_state, call, seed)
        return params, state._replace(inner_opt_state=inner_state)

    if optimizer is None:
        return with_rounding(LazyTransformation(init, Update(run)), key)
    return with_rounding(DeferredTransformation(init, DeferredUpdate(run, catch_up)), key)


def _with_leading_axes(grads: Tree) -> Tree:
    """The rank of the stored rows then tells their index axes, so no others can be mixed in."""
    refine = lambda grad: grad._refined(grad._layout.leading) if is_row_sparse(grad) else grad
    return jax.tree.map(refine, grads, is_leaf=is_row_sparse)


def _check_is_ours(state: Tree) -> None:
    if not all(hasattr(state, field) for field in AccumulateState._fields):
        raise state_error(f"it is a {type(state).__name__}, which accumulate did not make")


def _check_state(state: AccumulateState, grads: Tree, every: int) -> None:
    """Raise if the gradients that `state` holds were gathered for another round or table."""
    _check_is_ours(state)
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(grads, is_none_or_row_sparse)
    try:
        held = [structure.flatten_up_to(tree) for tree in (state.totals, state.ids, state.rows)]
    except ValueError as error:
        raise state_error(_OTHER_TREE) from error

    for (path, grad), *arrays in zip(leaves, *held, strict=True):
        if grad is not None:
            _check_leaf(Gathered(*arrays), keystr(path), grad, every)
        elif any(getattr(array, "ndim", 0) > 0 for array in arrays):
            raise state_error(f"it gathers gradients for {leaf_name(path)}, whose gradient is None")
    if _is_known_to_hold((state.mini_step < 0) | (state.mini_step >= every)):
        raise state_error(f"it is {state.mini_step} gradients into a round, but every is {every}")


def _check_leaf(held: Gathered, path: str, grad: Gradient, every: int) -> None:
    shape = shape_of(grad)
    if not all(map(is_array, held)):
        raise state_error(_OTHER_TREE)
    if held.total.shape not in ((), shape) and fitted(held.total, shape).shape != shape:
        raise state_error(
            f"state.totals{path} has shape {held.total.shape}, but the gradient has shape {shape}"
        )
    if not held.has_rows:
        return
    if not jnp.issubdtype(held.ids.dtype, jnp.integer):
        raise state_error(f"state.ids{path} has dtype {held.ids.dtype}, but ids are integers")
    if len(held.ids) != every:
        raise state_error(f"it was made with every={len(held.ids)}, but every is {every}")
    layout = layout_of(held, grad)
    if held.ids.shape[2:] != id_shape(layout):
        raise state_error(f"state.ids{path} was gathered along other index axes than {layout.axes}")
    if held.rows.shape != held.ids.shape[:2] + layout.row_shape:
        raise state_error(
            f"state.rows{path} has shape {held.rows.shape}, but state.ids{path} and the gradient "
            f"need {held.ids.shape[:2] + layout.row_shape}"
        )
    if _is_known_to_hold((held.ids >= np.array(layout.index_shape, ndmin=held.ids.ndim)).any()):
        raise state_error(
            f"state.ids{path} holds id {held.ids.max()}, but the table has {layout.height} rows"
        )


def _is_known_to_hold(condition: Array) -> bool:
    return not is_tracer(condition) and bool(condition)


def _mean(total: Gradient, turn: Array, every: int) -> Gradient:
    # Under `jit` no check can see that a round was begun with a larger `every`. It ends at once,
    # on the mean of all that it holds. In any other round this factor is exactly 1.
    shrinking = jnp.where(turn < every, 1.0, every / (turn + 1))
    return total / every * shrinking.astype(total.dtype)
