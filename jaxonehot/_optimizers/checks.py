"""What `lazy` checks in its arguments, before it reads the optimizer's update."""

import warnings
from typing import Any

import jax
from jax.tree_util import keystr

from jaxonehot._optimizers.trees import arrays_with_paths
from jaxonehot._rowsparse import is_row_sparse

_USE_ACCUMULATE = "Use jaxonehot.accumulate(tx, every), outside any other wrapper."
_GO_DENSE = "Ask grad for dense gradients, with sparse=False."
_HOLD_BACK = {
    "MultiStepsState": ("optax.MultiSteps", _USE_ACCUMULATE),
    "ApplyEvery": ("optax.apply_every", _USE_ACCUMULATE),
    "AccumulateState": ("an accumulate that is inside it", _USE_ACCUMULATE),
    "SAMState": ("optax.contrib.sam", _GO_DENSE),
}
"""States of wrappers that treat each row alone, but save a row's change for a later step."""


def table_name(path: tuple[Any, ...]) -> str:
    return keystr(path) or "the table"


def check_tables(grads: Any, state: Any, params: Any) -> None:
    """Raise unless each sparse gradient can be stepped on its own rows, now."""
    shapes = {path: x.shape for path, x in arrays_with_paths(params)}
    holds_back = lambda x: type(x).__name__ in _HOLD_BACK
    wrappers = list(filter(holds_back, jax.tree.leaves(state, is_leaf=holds_back)))
    for path, grad in arrays_with_paths(grads):
        if not is_row_sparse(grad):
            continue
        if grad._batch:
            raise ValueError(
                f"This RowSparse is a batch of gradients, of shape {grad.shape}. "
                "Take the mean inside the loss, or put the update under the same jax.vmap."
            )
        if shapes.get(path, grad.shape) != grad.shape:
            raise ValueError(
                f"The gradient of {table_name(path)} has shape {grad.shape}, but the parameter has "
                f"shape {shapes[path]}. Pass the parameters that it was taken at."
            )
        for wrapper in wrappers:
            if any(p[len(p) - len(path) :] == path for p, _ in arrays_with_paths(wrapper)):
                name, advice = _HOLD_BACK[type(wrapper).__name__]
                raise ValueError(
                    f"lazy cannot run {name} on the touched rows of {table_name(path)} alone: it "
                    f"saves a row's change for a later step, which may not touch it. {advice}"
                )


def warn_of_dense_table(grads: Any) -> None:
    """No gradient is sparse. If one looks like a large table, `jax.grad` probably made it."""
    for path, grad in arrays_with_paths(grads):
        if grad.ndim == 2 and len(grad) >= 2**16 and grad.size >= 2**22:
            warnings.warn(
                f"No gradient is a RowSparse, so this step sweeps all of {table_name(path)}, of "
                f"shape {grad.shape}. Take gradients with jaxonehot.grad rather than jax.grad; its "
                "sparse=True says what makes a table dense.",
                stacklevel=2,
            )
            return
