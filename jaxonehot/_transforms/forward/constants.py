"""What the values of an array that a loss closes over show about how it was made."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._core.trees import is_tracer

LARGEST_READ = 2**24
"""A constant with more elements is not read, since that may copy it from a device."""

SHORTEST_COUNT = 16
"""A shorter run of consecutive integers may well be a batch of ids."""


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", bool), jax.dtypes.extended)


def read_if_cheap(value: Any) -> np.ndarray | None:
    """The numbers of an array with at least one axis, if they are known and not too many."""
    if not _is_readable(value) or not 0 < value.size <= LARGEST_READ:
        return None
    return np.asarray(jax.device_get(value))


def _is_readable(value: Any) -> bool:
    if is_tracer(value) or is_key(value) or isinstance(value, jax.Ref):
        return False
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return False
    is_numeric = getattr(value, "dtype", jax.dtypes.float0) != jax.dtypes.float0
    return is_numeric and value.ndim > 0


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
    if not _is_readable(value):
        return False
    array = np.asarray(value)
    zeros = np.count_nonzero(array == 0)
    if array.dtype == bool or zeros in (0, array.size):
        return False
    return bool(4 * zeros >= 3 * array.size or (array == 1).any())
