"""The error for code that takes the leaves of a `RowSparse` for the entries of a gradient.

Arithmetic on the ids fails by itself, and JAX prints their dtype, whose name holds `ADVICE`. But
outside `jit`, a method such as `.sum()` or `.real` fails with only "Cannot call abstract method".
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.frames import caller_takes_optax_norm

ADVICE = (
    "write tx = jaxonehot.lazy(tx) around the whole optimizer, "
    "jaxonehot.global_norm(grads) for a norm, jaxonehot.pmean(grads, axis_name) across devices, "
    "jax.tree.map(f, grads, is_leaf=lambda g: isinstance(g, jaxonehot.RowSparse)) to map, "
    "or jaxonehot.todense(grads)"
)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(f"The leaves of a RowSparse are not its entries: {ADVICE}.")


_ARITHMETIC = (
    *("all", "any", "argmax", "argmin", "astype", "clip", "conj", "conjugate", "cumsum", "dot"),
    *("max", "mean", "min", "prod", "round", "std", "sum", "var"),
)
_REFUSING_METHODS = dict.fromkeys(_ARITHMETIC, _refuse)


def before_leaves_are_used(parts: Sequence[Any]) -> None:
    """Make sure that arithmetic on the ids of these stored terms will give the advice."""
    # Optax's norms start with `.real`, a property, which one array cannot be given anew.
    if caller_takes_optax_norm():
        _refuse()
    for part in parts if isinstance(parts, tuple) else ():
        ids = getattr(part, "ids", None)
        if isinstance(ids, jax.Array) and not is_tracer(ids) and hasattr(ids, "__dict__"):
            vars(ids).update(_REFUSING_METHODS)
