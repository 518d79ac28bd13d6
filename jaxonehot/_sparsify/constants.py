"""What the constants of a function show: those that it computes, and those that it closes over.

To match `ids[:, None] == jnp.arange(n)` as a one-hot, the rewrite must know that one side counts.
So the constants that a function computes are folded on the host, without what a broadcast would
repeat: `jnp.zeros((8, n))` is known as `[[0.0]]`, and `jnp.arange(n)[None]` as one row.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.analysis import (
    LARGEST_COMPUTED,
    ON_THE_HOST,
    is_readable,
    on_the_host,
    read_if_cheap,
)
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import Symbolic, built
from jaxonehot._jaxpr.row_rules import axes_other_than
from jaxonehot._sparsify.thunks import DelayedEqn, Thunk, can_wait

SHORTEST_COUNT = 16
"""A shorter run of consecutive integers may well be a batch of ids."""


class InspectedThunk(Thunk):
    """An array that is held back so that a rule can see how it is made."""

    @functools.cached_property
    def known(self) -> np.ndarray | None:
        """Its numbers, if they are constant, with size 1 along any axis that repeats them."""
        name = self.eqn.primitive.name
        if name == "iota":
            axis = self.eqn.params["dimension"]
            size = self.aval.shape[axis]
            if not isinstance(size, int) or size > LARGEST_COMPUTED:
                return None
            count = np.arange(size).astype(self.aval.dtype)
            return np.expand_dims(count, tuple(axes_other_than([axis], self.aval.ndim)))
        if name == "broadcast_in_dim":
            source = known(self.args[0])
            return None if source is None else np.expand_dims(source, _new_axes(self.eqn))
        return on_the_host(self.eqn, list(map(known, self.args)))


def as_inspected(eqn: Eqn, args: list[Any]) -> InspectedThunk | None:
    """The result of `eqn`, if there is something to see in how it is made."""
    name = eqn.primitive.name
    is_constant = name in ON_THE_HOST and all(map(_may_be_known, args))
    if not (is_constant or name in ("iota", "broadcast_in_dim", "concatenate", "mul")):
        return None
    return InspectedThunk(DelayedEqn(eqn, args)) if can_wait(eqn, args) else None


def _may_be_known(value: Any) -> bool:
    return isinstance(value, InspectedThunk) or not (
        is_tracer(value) or isinstance(value, Symbolic)
    )


def known(value: Any) -> np.ndarray | None:
    """The numbers of `value`, with size 1 along any axis on which a broadcast repeats them."""
    if isinstance(value, InspectedThunk):
        return value.known
    if not _may_be_known(value):
        return None
    return read_if_cheap(value) if np.ndim(value) else np.asarray(value)


def known_fill(value: Any) -> np.ndarray | None:
    """The one number that `value` is known to be full of."""
    if not isinstance(value, Symbolic) and np.size(value) != 1:
        return None
    numbers = known(value)
    return numbers.reshape(()) if numbers is not None and numbers.size == 1 else None


def counting(value: Any) -> tuple[int, int] | None:
    """If `value` counts up by one along one axis and no other, that axis and its first number."""
    aval = value.aval if isinstance(value, InspectedThunk) else value
    if not jnp.issubdtype(getattr(aval, "dtype", bool), jnp.integer):
        return None
    numbers = known(value)
    if numbers is None or numbers.size < 2 or numbers.size not in numbers.shape:
        return None
    if not (np.diff(numbers.ravel().astype(np.int64)) == 1).all():
        return None
    return numbers.shape.index(numbers.size), int(numbers.flat[0])


def unrepeated(value: Any) -> Array:
    """`value`, with size 1 along any axis on which a broadcast repeats it."""
    if not isinstance(value, InspectedThunk):
        return jnp.asarray(built(value))
    if value.eqn.primitive.name == "broadcast_in_dim":
        return lax.expand_dims(unrepeated(value.args[0]), _new_axes(value.eqn))
    array = value.build()
    if value.known is None:
        return array
    return array[tuple(slice(size) for size in value.known.shape)]


def _new_axes(broadcast: Eqn) -> tuple[int, ...]:
    old_axes = broadcast.params["broadcast_dimensions"]
    return tuple(axes_other_than(old_axes, broadcast.outvars[0].aval.ndim))


# Arrays that were made outside the function.


def is_count(array: np.ndarray) -> bool:
    """Whether it is a vector of consecutive integers."""
    is_integer = jnp.issubdtype(array.dtype, jnp.integer)
    if not is_integer or array.ndim != 1 or len(array) < SHORTEST_COUNT:
        return False
    return bool((np.diff(array) == 1).all())


def is_identity(array: np.ndarray) -> bool:
    is_square = array.ndim == 2 and len(array) == array.shape[1]
    return is_square and is_one_hot(array) and bool(array.diagonal().all())


def is_one_hot(array: np.ndarray) -> bool:
    """Whether it is a batch of rows that each hold a single 1, and otherwise zeros."""
    if array.ndim < 2 or array.shape[-1] < 2 or not jnp.issubdtype(array.dtype, jnp.floating):
        return False
    # The first row settles it for nearly all other arrays.
    first_row = array[(0,) * (array.ndim - 1)]
    return _are_one_hot(first_row) and _are_one_hot(array)


def _are_one_hot(rows: np.ndarray) -> bool:
    return bool((np.count_nonzero(rows, axis=-1) == 1).all() and (rows.max(-1) == 1).all())


def is_blank(array: np.ndarray) -> bool:
    """Whether it is all zeros or all False. Integers do not count, since they might be ids."""
    is_integer = jnp.issubdtype(array.dtype, jnp.integer)
    return not (is_integer or array.flat[0] or array.any())


def may_be_made_from_one_hot(value: Any) -> bool:
    """Whether the numbers in `value` are mostly zeros, or include both zeros and exact ones."""
    if not is_readable(value):
        return False
    array = np.asarray(value)
    zeros = np.count_nonzero(array == 0)
    if array.dtype == bool or zeros in (0, array.size):
        return False
    return bool(4 * zeros >= 3 * array.size or (array == 1).any())
