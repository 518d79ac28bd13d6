"""Finding out that a state belongs to another optimizer, or to other parameters.

Optax would fail deep inside a rule, or broadcast such a state, or pass it by. After any of these
signs, the state is compared with the one that `init` makes. Without a sign it is not, since a state
that was made by hand may differ from that one and still be right.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import keystr

from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    is_none_or_row_sparse,
    result_types,
)

Layout = Mapping[str, tuple[int, ...]]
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


def _layout(tree: Tree) -> Layout:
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
