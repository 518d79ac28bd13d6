"""Update rules for large tables that Optax lacks, written densely and made lazy."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from jaxonehot._core.arrays import expand, wide_dtype
from jaxonehot._optimizers.lazy import lazy, shown_gradients
from jaxonehot._optimizers.transformation import LazyTransformation
from jaxonehot._optimizers.trees import (
    Tree,
    leaf_name,
    map_to_many,
    one_for_each_row,
    sparse_by_path,
)
from jaxonehot._rowsparse import RowSparse


class RowwiseAdagradState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: Tree


class FtrlState(NamedTuple):
    count: Array  # type: ignore[assignment]
    sum_of_squares: Tree
    linear: Tree


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule = 0.01,
    *,
    eps: float = 1e-8,
    initial_accumulator_value: float = 0.0,
    weight_decay: float = 0.0,
    decoupled_weight_decay: float = 0.0,
) -> LazyTransformation:
    """Adagrad with one number of state for each row, as in FBGEMM. It is already lazy.

    With `g` a row's gradient: `s += mean(g**2)`, then `w -= learning_rate * g / (sqrt(s) + eps)`.
    The state is `count` and `sum_of_squares`, which has one float32 for each row (format 1).
    It can be a part of a chain inside `lazy`.

    For a stack of tables or a grid, `init(params, grads)` learns from `grads` what a row is, inside
    a chain too. They may come from `jax.eval_shape`. State that was made for other rows raises an
    error, as does a table that is looked up by columns.

    Args:
        learning_rate: A number or a schedule.
        eps: Added to the root.
        initial_accumulator_value: Where `s` starts.
        weight_decay: L2 decay: both lines use `g + weight_decay * w`.
        decoupled_weight_decay: `w` is first scaled by `1 - learning_rate * decoupled_weight_decay`.

    >>> tx, table = joh.rowwise_adagrad(0.5), jnp.ones((2, 2))
    >>> tx.step(joh.RowSparse([1], jnp.ones((1, 2)), (2, 2)), tx.init(table), table)[0].tolist()
    [[1.0, 1.0], [0.5, 0.5]]
    >>> stack = jnp.zeros((2, 1000, 8))
    >>> gradient = joh.grad(lambda stack, ids: stack[jnp.arange(2), ids].sum())
    >>> tx.init(stack, jax.eval_shape(gradient, stack, jnp.array([7, 3]))).sum_of_squares.shape
    (2, 1000)
    """
    _require_nonnegative(
        eps=eps,
        initial_accumulator_value=initial_accumulator_value,
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
    )
    decays = not (_is_zero(weight_decay) and _is_zero(decoupled_weight_decay))

    def init(params: Tree) -> RowwiseAdagradState:
        gradients = sparse_by_path(shown_gradients.get())

        def start(path: KeyPath, weight: ArrayLike) -> Array:
            weight = jnp.asarray(weight)
            count = _num_index_axes(path, weight, gradients.get(path))
            return one_for_each_row(weight, count, initial_accumulator_value)

        return RowwiseAdagradState(jnp.int32(0), jax.tree.map_with_path(start, params))

    def update(
        grads: Tree, state: RowwiseAdagradState, params: Tree = None
    ) -> tuple[Tree, RowwiseAdagradState]:
        rate = _rate(learning_rate, state.count)

        def leaf(grad: Array | None, squares: Array, weight: Array) -> tuple[Array | None, Array]:
            if grad is None:
                return None, squares
            g = _widened(grad)
            if decays:
                g = g + weight_decay * _widened(weight)
            within_a_row = tuple(range(max(squares.ndim, 1), g.ndim))
            squares += jnp.mean(jnp.abs(g) ** 2, axis=within_a_row).astype(squares.dtype)
            step = g * expand(-rate / (jnp.sqrt(squares) + eps), g.ndim)
            if decays:
                step = step - rate * decoupled_weight_decay * _widened(weight)
            return step.astype(jnp.result_type(grad)), squares

        if decays:
            _require_params(params, "rowwise_adagrad with weight decay")
        # Without decay the weights are not used, and any tree of their structure will do.
        weights = params if decays else grads
        updates, squares = map_to_many(leaf, 2, grads, state.sum_of_squares, weights)
        return updates, RowwiseAdagradState(optax.safe_increment(state.count), squares)

    return lazy(optax.GradientTransformation(init, update))


def _num_index_axes(path: KeyPath, weight: Array, gradient: RowSparse | None) -> int:
    """How many of the first axes of `weight` tell its rows apart."""
    if gradient is None or gradient.shape != weight.shape:
        return 1
    layout = gradient._layout
    if layout.row_shape and not layout.leading.row_shape:
        raise ValueError(
            f"rowwise_adagrad keeps a number for each row, but {leaf_name(path)} is looked up "
            "by columns. Use jaxonehot.lazy(optax.adagrad(rate)) for it, or transpose it."
        )
    return len(layout.leading.axes)


def ftrl(
    learning_rate: optax.ScalarOrSchedule = 0.001,
    *,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1: float = 0.0,
    l2: float = 0.0,
    l2_shrinkage: float = 0.0,
    beta: float = 0.0,
) -> LazyTransformation:
    """FTRL-Proximal, as in Keras. It is already lazy.

    With `p = -learning_rate_power`, a touched weight is solved afresh from `n` and `z`:

        n' = n + g**2
        z += g + 2 * l2_shrinkage * w - (n'**p - n**p) * w / learning_rate
        w = (clip(z, -l1, l1) - z) / ((n'**p + beta) / learning_rate + 2 * l2)

    So a first gradient of 0 sets the weight to 0, and `l1` gives exact zeros. The state is
    `count`, `sum_of_squares` for `n`, and `linear` for `z` (format 1). It can be a part of a chain
    inside `lazy`.

    Args:
        learning_rate: A number or a schedule.
        learning_rate_power: At most 0, which is a fixed rate.
        initial_accumulator_value: Where `n` starts; `z` starts at 0.
        l1: The strength of the L1 penalty.
        l2: The strength of the L2 penalty that stabilises the solution.
        l2_shrinkage: The strength of the L2 penalty that shrinks touched weights.
        beta: Damps the first steps.

    >>> tx, table = joh.ftrl(0.1, l1=5.0), jnp.full(2, 0.25)
    >>> tx.step(joh.RowSparse([1], jnp.ones(1), (2,)), tx.init(table), table)[0].tolist()
    [0.25, 0.0]
    """
    if _is_number(learning_rate_power) and learning_rate_power > 0:
        raise ValueError(f"learning_rate_power must be 0 or less, got {learning_rate_power}.")
    _require_nonnegative(
        initial_accumulator_value=initial_accumulator_value,
        l1=l1,
        l2=l2,
        l2_shrinkage=l2_shrinkage,
        beta=beta,
    )

    def init(params: Tree) -> FtrlState:
        def full(value: float) -> Tree:
            return jax.tree.map(lambda w: jnp.full_like(w, value, _wide_dtype_of(w)), params)

        return FtrlState(jnp.int32(0), full(initial_accumulator_value), full(0))

    def update(grads: Tree, state: FtrlState, params: Tree = None) -> tuple[Tree, FtrlState]:
        _require_params(params, "ftrl")
        rate = _rate(learning_rate, state.count)
        power = -learning_rate_power

        def unless_rate_is_zero(new: Array, old: Array) -> Array:
            """A schedule's rate of 0 would put NaN in `z` for good, so that step is skipped."""
            return jnp.where(rate == 0, old, new).astype(old.dtype)

        def leaf(grad: Array | None, n: Array, z: Array, weight: Array) -> tuple[Array | None, ...]:
            if grad is None:
                return None, n, z
            g = _widened(grad)
            w = _widened(weight)
            new_n = n + g**2
            new_z = z + g + 2 * l2_shrinkage * w - (new_n**power - n**power) * w / rate
            curvature = (new_n**power + beta) / rate + 2 * l2
            solved = jnp.where(jnp.abs(new_z) <= l1, 0, (jnp.sign(new_z) * l1 - new_z) / curvature)
            step = unless_rate_is_zero(solved - w, jnp.zeros_like(w))
            return step, unless_rate_is_zero(new_n, n), unless_rate_is_zero(new_z, z)

        updates, n, z = map_to_many(leaf, 3, grads, state.sum_of_squares, state.linear, params)
        return updates, FtrlState(optax.safe_increment(state.count), n, z)

    return lazy(optax.GradientTransformation(init, update))


def _wide_dtype_of(value: ArrayLike) -> np.dtype:
    return wide_dtype(jnp.result_type(value))


def _widened(value: ArrayLike) -> Array:
    return jnp.asarray(value, _wide_dtype_of(value))


def _rate(learning_rate: optax.ScalarOrSchedule, count: Array) -> Array | float:
    if callable(learning_rate):
        return learning_rate(count)
    return learning_rate


def _require_params(params: Tree, name: str) -> None:
    if params is None:
        raise ValueError(f"{name} needs the parameters. Call update(grads, state, params).")


def _is_zero(value: float) -> bool:
    return _is_number(value) and value == 0


def _is_number(value: object) -> bool:
    """`optax.inject_hyperparams` passes arrays, which may be traced and so cannot be checked."""
    return isinstance(value, numbers.Real)


def _require_nonnegative(**values: float) -> None:
    for name, value in values.items():
        if _is_number(value) and not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value}.")
