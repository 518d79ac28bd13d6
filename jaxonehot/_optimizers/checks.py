"""What `lazy` checks in its gradients, before it reads the optimizer's update.

Finding out that a state belongs to another optimizer, or to other parameters.

Optax would fail deep inside a rule, or broadcast such a state, or pass it by. After any of these
signs, the state is compared with the one that `init` makes. Without a sign it is not, since a state
that was made by hand may differ from that one and still be right.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath, keystr

from jaxonehot._jaxpr.compat import is_mesh_mismatch
from jaxonehot._optimizers.plan import is_of_cells
from jaxonehot._optimizers.row_axes import what_a_row_is
from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    is_none_or_row_sparse,
    leaf_name,
    parameter_of,
    result_types,
    sparse_by_path,
)

_USE_ACCUMULATE = "Use jaxonehot.accumulate(tx, every), outside any other wrapper."
_GO_DENSE = "Ask grad for dense gradients, with sparse=False."
_POSTPONERS = {
    "MultiStepsState": ("optax.MultiSteps", _USE_ACCUMULATE),
    "ApplyEvery": ("optax.apply_every", _USE_ACCUMULATE),
    "AccumulateState": ("an accumulate that is inside it", _USE_ACCUMULATE),
    "SAMState": ("optax.contrib.sam", _GO_DENSE),
}
"""Wrappers that treat each row alone, but save a row's change for a later step. No jaxpr shows
that, so they are known by the names of their states."""

_MANY_ELEMENTS = 2**22


@contextlib.contextmanager
def explaining_closed_over_arrays() -> Iterator[None]:
    """The update is traced with Auto axes, to which only its arguments can be converted."""
    try:
        yield
    except ValueError as error:
        if not is_mesh_mismatch(error):
            raise
        raise ValueError(
            "The optimizer closes over an array that is on an Explicit mesh, such as a traced "
            "learning rate, and jaxonehot.lazy cannot read it there. Put it in the state, as in "
            "jaxonehot.lazy(optax.inject_hyperparams(optax.sgd)(rate)), or use a Python number "
            "or a NumPy array."
        ) from error


def check_sparse_gradients(grads: Tree, params: Tree) -> None:
    """Raise unless each sparse gradient is one gradient of its table."""
    tables = arrays_by_path(params)
    for path, grad in sparse_by_path(grads).items():
        if grad._batch:
            raise ValueError(
                f"This RowSparse is a batch of gradients, of shape {grad.shape}. "
                "Take the mean inside the loss, or put the update under the same jax.vmap."
            )
        if path in tables and tables[path].shape != grad.shape:
            raise ValueError(
                f"The gradient of {leaf_name(path)} has shape {grad.shape}, but the parameter has "
                f"shape {tables[path].shape}. Pass the parameters that it was taken at."
            )


def check_state_suits_rows(grads: Tree, state: Tree) -> None:
    """Raise for the faults that the jaxpr of an update does not always show."""
    _check_no_step_is_postponed(grads, state)
    _check_no_table_is_a_row(grads, state)


def _parts_named(state: Tree, names: Collection[str]) -> list[Tree]:
    is_named = lambda node: type(node).__name__ in names
    return list(filter(is_named, jax.tree.leaves(state, is_leaf=is_named)))


def _check_no_table_is_a_row(grads: Tree, state: Tree) -> None:
    """Raise if `rowwise_adagrad` has one number for each table of a stack, or slab of a grid."""
    gradients = sparse_by_path(grads)
    for part in _parts_named(state, ["RowwiseAdagradState"]):
        for state_path, squares in arrays_by_path(part.sum_of_squares).items():
            path = parameter_of(state_path, squares, gradients)
            if path is None or is_of_cells(gradients[path]._layout):
                continue
            layout = gradients[path]._layout.leading
            if squares.ndim < len(layout.axes):
                raise ValueError(
                    f"lazy cannot run rowwise_adagrad on the touched rows of {leaf_name(path)} "
                    f"alone: its state has the shape {squares.shape}. "
                    f"{what_a_row_is(leaf_name(path), layout)} Make the state with "
                    "tx.init(params, grads), where grads may come from jax.eval_shape."
                )


def _check_no_step_is_postponed(grads: Tree, state: Tree) -> None:
    """Raise if a wrapper would keep a touched row's change for a step that may not touch it."""
    for wrapper in _parts_named(state, _POSTPONERS):
        state_paths = arrays_by_path(wrapper)
        for path in sparse_by_path(grads):
            if any(_ends_with(state_path, path) for state_path in state_paths):
                name, advice = _POSTPONERS[type(wrapper).__name__]
                raise ValueError(
                    f"lazy cannot run {name} on the touched rows of {leaf_name(path)} alone: it "
                    f"saves a row's change for a later step, which may not touch it. {advice} "
                    "If this optimizer has no such part, its state was made by another one."
                )


def warn_of_dense_table(grads: Tree) -> None:
    """No gradient is sparse. If one is large, it is probably a table's, made by `jax.grad`."""
    for path, grad in arrays_by_path(grads).items():
        if math.prod(grad.shape) >= _MANY_ELEMENTS:
            warnings.warn(
                f"No gradient is a RowSparse, so this step sweeps all of {leaf_name(path)}, of "
                f"shape {grad.shape}. Take gradients with jaxonehot.grad rather than jax.grad; its "
                "sparse=True says what makes a table dense. If a library takes the gradient for "
                "you, or no leaf is a table, lazy saves nothing: use the optimizer without it.",
                stacklevel=2,
            )
            return


def _ends_with(path: KeyPath, ending: KeyPath) -> bool:
    return path[len(path) - len(ending) :] == ending


ShapesByPath = Mapping[str, tuple[int, ...]]
"""The shape of each leaf of a tree, by its path."""

_FAILURES = (AttributeError, LookupError, TypeError, ValueError)
"""What a rule raises on meeting state that it did not make."""


class _Misfits(NamedTuple):
    """How a state differs from the one that `init` makes, in words."""

    wrong: list[str]
    """Leaves that are missing, or have another shape."""
    surplus: list[str]
    untrained: list[str]
    """Leaves that are kept for a parameter with no gradient. Some rules accept those."""


def with_state_checked(update: UpdateFunction, init: Callable[[Tree], Tree]) -> UpdateFunction:
    """`update`, raising an error that names the cause if its state does not fit."""

    def checked(grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        try:
            updates, new_state = update(grads, state, params, **extra)
        except _FAILURES as error:
            wrong, surplus, untrained = _misfits(init, grads, state, params)
            if causes := wrong or surplus or untrained:
                raise state_error(causes[0]) from error
            raise

        is_reshaped = _layout(new_state) != _layout(state) or _is_broadcast(updates, grads)
        if is_reshaped or _passes_some_by(state, new_state):
            wrong, surplus, _ = _misfits(init, grads, state, params)
            if is_reshaped and wrong:
                raise state_error(wrong[0])
            if surplus:
                raise state_error(surplus[0])
        return updates, new_state

    return checked


def state_error(misfit: str) -> ValueError:
    return ValueError(
        f"This state does not fit the optimizer or its parameters: {misfit}. Pass the state that "
        "this optimizer made for these parameters, or start afresh with tx.init(params)."
    )


def _layout(tree: Tree) -> ShapesByPath:
    leaves = jax.tree.leaves_with_path(tree)
    return {keystr(path): getattr(leaf, "shape", ()) for path, leaf in leaves}


def _is_broadcast(updates: Tree, grads: Tree) -> bool:
    gradients = arrays_by_path(grads)
    return any(
        path in gradients and update.shape != gradients[path].shape
        for path, update in arrays_by_path(updates).items()
    )


def _passes_some_by(state: Tree, new_state: Tree) -> bool:
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(new_state), strict=True)
    return any(new is old and getattr(old, "ndim", 0) > 0 for old, new in pairs)


def _misfits(init: Callable[[Tree], Tree], grads: Tree, state: Tree, params: Tree) -> _Misfits:
    misfits = _Misfits([], [], [])
    try:
        expected = _layout(result_types(init, grads if params is None else params))
    except _FAILURES:
        return misfits  # There is nothing to compare with.
    found = _layout(state)
    leaves = jax.tree.leaves_with_path(grads, is_none_or_row_sparse)
    untrained_paths = [keystr(path) for path, grad in leaves if grad is None]

    for path in {**expected, **found}:
        if any(untrained in path for untrained in untrained_paths):
            if path in found:
                misfits.untrained.append(f"it holds state{path}, for a leaf whose gradient is None")
        elif path not in expected:
            misfits.surplus.append(f"it holds state{path}, which this optimizer does not keep")
        elif path not in found:
            misfits.wrong.append(f"it lacks state{path}, which this optimizer keeps")
        elif found[path] != expected[path]:
            shapes = f"{found[path]}, but they need {expected[path]}"
            misfits.wrong.append(f"state{path} has shape {shapes}")
    return misfits
