"""What `lazy` checks in its gradients, before it reads the optimizer's update."""

import contextlib
import math
import warnings
from collections.abc import Iterator

import jax
from jax.tree_util import KeyPath

from jaxonehot._jaxpr.compat import is_mesh_mismatch
from jaxonehot._optimizers.trees import Tree, arrays_by_path, leaf_name
from jaxonehot._rowsparse import RowSparse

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

_MANY_ROWS = 2**16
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
    for path, grad in _sparse_gradients(grads).items():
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


def check_no_step_is_postponed(grads: Tree, state: Tree) -> None:
    """Raise if a wrapper would keep a touched row's change for a step that may not touch it."""
    postpones = lambda node: type(node).__name__ in _POSTPONERS
    for wrapper in filter(postpones, jax.tree.leaves(state, is_leaf=postpones)):
        state_paths = arrays_by_path(wrapper)
        for path in _sparse_gradients(grads):
            if any(_ends_with(state_path, path) for state_path in state_paths):
                name, advice = _POSTPONERS[type(wrapper).__name__]
                raise ValueError(
                    f"lazy cannot run {name} on the touched rows of {leaf_name(path)} alone: it "
                    f"saves a row's change for a later step, which may not touch it. {advice} "
                    "If this optimizer has no such part, its state was made by another one."
                )


def warn_of_dense_table(grads: Tree) -> None:
    """No gradient is sparse. If one looks like a large table, `jax.grad` probably made it."""
    for path, grad in arrays_by_path(grads).items():
        is_matrix = grad.ndim == 2
        if is_matrix and grad.shape[0] >= _MANY_ROWS and math.prod(grad.shape) >= _MANY_ELEMENTS:
            warnings.warn(
                f"No gradient is a RowSparse, so this step sweeps all of {leaf_name(path)}, of "
                f"shape {grad.shape}. Take gradients with jaxonehot.grad rather than jax.grad; its "
                "sparse=True says what makes a table dense.",
                stacklevel=2,
            )
            return


def _sparse_gradients(grads: Tree) -> dict[KeyPath, RowSparse]:
    gradients = arrays_by_path(grads)
    return {path: grad for path, grad in gradients.items() if isinstance(grad, RowSparse)}


def _ends_with(path: KeyPath, ending: KeyPath) -> bool:
    return path[len(path) - len(ending) :] == ending
