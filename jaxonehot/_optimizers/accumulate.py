"""Gradient accumulation whose memory follows the ids."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxonehot._core.arrays import padded
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import PAD, id_dtype, past_the_end, static_count
from jaxonehot._core.sharding import partitioned
from jaxonehot._kernels import Contribution, merge
from jaxonehot._optimizers.lazy import LazyTransformation, Update, run_lazily, with_extra_args
from jaxonehot._optimizers.placement import split_like
from jaxonehot._optimizers.trees import map_to_many
from jaxonehot._rowsparse import RowSparse, is_row_sparse


class AccumulateState(NamedTuple):
    """The last three are trees like the parameters, whose leaves are scalars until first needed."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    totals: Any
    """The sum of the dense gradients since the last step."""
    ids: Any
    """Of shape `(every, capacity)`: each micro-batch's distinct ids, filled up with `PAD`."""
    rows: Any
    """The row of each of `ids`."""


class Pending(NamedTuple):
    """One leaf's share of the state."""

    total: Array
    ids: Array
    rows: Array


def accumulate(
    tx: optax.GradientTransformation, every: int, *, use_grad_mean: bool = True
) -> LazyTransformation:
    """One lazy step of `tx` on the mean of `every` gradients, as `optax.MultiSteps`.

    The calls in between change no parameter. Batches may differ in size: the state grows to hold
    `every` times the largest. So its shapes change at the first call, which `jax.jit` follows by
    compiling again. Where they must not change (a `scan` carry, the target of a restore), size it
    with `init(params, grads)`. There `grads` may come from `jax.eval_shape`.

    Args:
        tx: A plain or a lazy optimizer.
        every: How many gradients make one step.
        use_grad_mean: Whether to step on their mean, or else on their sum.

    >>> tx, table = joh.accumulate(optax.sgd(1.0), every=2), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     table, state = tx.step(joh.RowSparse([row], jnp.ones(1), (3,)), state, table)
    >>> table.tolist()
    [-0.5, -0.5, 0.0]
    """
    inner = with_extra_args(tx)
    if static_count(every, "every") < 1:
        raise ValueError(f"every must be 1 or more, got {every}.")

    def init(params: Any, grads: Any = None) -> AccumulateState:
        pending = map_to_many(_nothing, 3, params)
        if grads is not None:
            size = lambda grad, *held: _with_room(Pending(*held), grad, every)
            pending = map_to_many(size, 3, grads, *pending)
        inner_state = split_like(inner.init(params), params)
        return AccumulateState(jnp.int32(0), jnp.int32(0), inner_state, *pending)

    def gated(grads: Any, state: Any, params: Any, is_due: Array, extra: Any) -> tuple[Any, Any]:
        updates, new_state = inner.update(grads, state, params, **extra)
        keep = lambda new, old: jnp.where(is_due, new, old)
        return jax.tree.map(lambda x: keep(x, 0), updates), jax.tree.map(keep, new_state, state)

    def run(grads: Any, state: AccumulateState, params: Any, extra: Any, apply: bool) -> Any:
        turn, is_due = state.mini_step, state.mini_step == every - 1

        def leaf(grad: Any, *held: Array) -> tuple[Any, ...]:
            pending = _store(_with_room(Pending(*held), grad, every), grad, turn)
            total = _total(pending, grad, is_due, every if use_grad_mean else 1)
            return total, *_cleared(pending, is_due)

        totals, *pending = map_to_many(leaf, 4, grads, state.totals, state.ids, state.rows)
        extra = {"is_due": is_due, "extra": extra}
        result, inner_state = run_lazily(gated, totals, state.inner_opt_state, params, extra, apply)
        steps = jnp.where(is_due, optax.safe_increment(state.gradient_step), state.gradient_step)
        return result, AccumulateState((turn + 1) % every, steps, inner_state, *pending)

    return LazyTransformation(init, Update(run))


def _nothing(param: Any) -> Pending:
    dtype = wide_dtype(jnp.result_type(param))
    return Pending(jnp.zeros((), dtype), jnp.full((), PAD, jnp.int32), jnp.zeros((), dtype))


def _with_room(held: Pending, grad: Any, every: int) -> Pending:
    """`held`, grown if need be to take `grad`."""
    shape: Any = grad.shape if hasattr(grad, "shape") else ()
    if not is_row_sparse(grad):
        return (
            held
            if held.total.shape == shape
            else held._replace(total=jnp.zeros(shape, held.total.dtype))
        )
    room = max(min(sum(part.ids.size for part in grad._hidden), shape[0]), 1)
    if not held.ids.ndim:
        ids = jnp.full((every, room), PAD, id_dtype(shape[0]))
        return held._replace(ids=ids, rows=jnp.zeros((every, room, *shape[1:]), held.rows.dtype))
    if room <= held.ids.shape[1]:
        return held
    return held._replace(ids=padded(held.ids, 1, room, PAD), rows=padded(held.rows, 1, room, 0))


def _store(held: Pending, grad: Any, turn: Array) -> Pending:
    if not is_row_sparse(grad):
        return held._replace(total=held.total + jnp.asarray(grad, held.total.dtype))

    def store(all_ids: Array, all_rows: Array, grad: RowSparse, turn: Array) -> tuple[Array, Array]:
        height, room = grad.shape[0], all_ids.shape[1]
        ids, rows = merge(grad._parts, height)
        ids = padded(jnp.where(ids < height, ids, PAD), 0, room, PAD)
        rows = padded(rows, 0, room, 0).astype(all_rows.dtype)
        return jnp.asarray(all_ids).at[turn].set(ids), jnp.asarray(all_rows).at[turn].set(rows)

    return Pending(
        held.total, *partitioned(store, held.ids, held.rows, grad, turn, out_specs=jax.P)
    )


def _total(held: Pending, grad: Any, is_due: Array, divisor: int) -> Any:
    """The gradient to step on. Until it is due, it touches no row."""
    dtype = grad.dtype if hasattr(grad, "dtype") else held.total.dtype
    total: Any = held.total
    if held.ids.ndim:
        ids = past_the_end(jnp.where(is_due, held.ids, PAD), grad.shape[0])
        rows = RowSparse._of([Contribution.of(ids, held.rows)], grad.shape, held.rows.dtype)
        total = total + rows if total.ndim else rows
    return (total / divisor).astype(dtype)


def _cleared(held: Pending, is_due: Array) -> Pending:
    return Pending(jnp.where(is_due, 0, held.total), jnp.where(is_due, PAD, held.ids), held.rows)
