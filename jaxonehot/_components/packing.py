"""Joining arrays into one, in a dtype that loses nothing."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._components.ranges import require_common_range, require_no_wrap
from jaxonehot._components.stretches import sharded_like, unsharded

# More arrays than this are not concatenated by XLA, which compiles that in superlinear time.
MANY_ARRAYS = 256

Labelled = tuple[str, Any]
"""An array or a Python number, after the path that an error about it should give."""


def is_numeric(value: Any) -> bool:
    """Whether `value` is a Python number or an array, as opposed to a container."""
    return isinstance(value, int | float | complex | np.ndarray | np.generic | jax.Array)


def is_array_like(value: Any) -> bool:
    """Whether `value` is numeric, or converts to an array and is not a pytree: a pandas column."""
    converts = hasattr(value, "__array__") or isinstance(value, range)
    return is_numeric(value) or (converts and not jax.tree_util.is_tree_node(type(value)))


def as_numbers(value: Any, path: str) -> Any:
    """An array or a Python number as it is. Nested lists or an array-like become one array."""
    if isinstance(value, list | tuple):
        items = jax.tree.leaves(value)
        on_device = any(isinstance(item, jax.Array) for item in items)
        if on_device:
            require_common_range(items, f"Component {path!r}")
        try:
            value = jnp.asarray(value) if on_device else np.asarray(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"Component {path!r} is a ragged list. Make each row an array, or give it a name."
            ) from error
    elif not is_numeric(value):
        value = np.asarray(value)
    dtype = getattr(value, "dtype", np.dtype(float))
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        raise TypeError(f"Component {path!r} has dtype {dtype}, not numbers. Keep it outside.")
    return value


def as_jax_array(value: Any, subject: str) -> jax.Array:
    """`jnp.asarray(value)`, but raises where JAX would wrap a 64-bit integer round."""
    if is_array_like(value) and not isinstance(value, jax.Array):
        require_no_wrap(np.asarray(value), subject)
    return jnp.asarray(value)


def pack(arrays: Sequence[Labelled]) -> jax.Array:
    """One vector of all the arrays, each flattened in row-major order."""
    values = promote(arrays)
    if not values:
        return jnp.zeros(0)
    on_device = [value for value in values if isinstance(value, jax.Array)]
    if on_device and (len(values) <= MANY_ARRAYS or not _share_a_device(on_device)):
        return jnp.concatenate([unsharded(value, value.ndim).reshape(-1) for value in values])
    data = jnp.asarray(np.concatenate([np.asarray(value).reshape(-1) for value in values]))
    return sharded_like(data, next((value for value in on_device if value.committed), None))


def promote(arrays: Sequence[Labelled]) -> list[Any]:
    """The arrays in the dtype that JAX promotes them to. Raises if that would change a value."""
    if not arrays:
        return []
    kinds = {_kind(value): value for _, value in arrays}
    dtype = jnp.result_type(*(0 if type(value) is int else value for value in kinds.values()))
    return [_converted(value, dtype, path) for path, value in arrays]


def _share_a_device(arrays: Sequence[jax.Array]) -> bool:
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return False
    shardings = {array.sharding for array in arrays if array.committed}
    return len(shardings) <= 1 and not any(isinstance(s, jax.NamedSharding) for s in shardings)


def _kind(value: Any) -> tuple[Any, bool]:
    return getattr(value, "dtype", type(value)), getattr(value, "weak_type", False)


def _converted(value: Any, dtype: np.dtype, path: str) -> Any:
    if _is_literal(value) and jnp.finfo(dtype).bits >= 32:
        # A Python float has no precision of its own to lose, down to JAX's default.
        return jnp.asarray(value, dtype) if isinstance(value, jax.Array) else dtype.type(value)
    if isinstance(value, jax.Array):
        if value.dtype == dtype and not value.weak_type:
            return value
        if not _holds_all(dtype, value.dtype) and value.size:
            if isinstance(value, jax.core.Tracer):
                raise TypeError(
                    f"Component {path!r} is a traced {value.dtype}, which the vector's {dtype} may "
                    f"not hold exactly. To accept rounding, cast it with `.astype('{dtype}')`."
                )
            _exactly(np.asarray(value), dtype, path)
        return jax.lax.convert_element_type(value, dtype)
    value = np.asarray(value)
    if jnp.issubdtype(value.dtype, jnp.inexact):
        # As everywhere in JAX, host floats are single precision unless x64 is on.
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    if _holds_all(dtype, value.dtype):
        return value.astype(dtype, copy=False)
    return _exactly(value, dtype, path)


def _is_literal(value: Any) -> bool:
    is_weak = isinstance(value, jax.Array) and value.weak_type
    return type(value) in (float, complex) or (is_weak and jnp.issubdtype(value.dtype, jnp.inexact))


def _holds_all(dtype: np.dtype, source: np.dtype) -> bool:
    """Whether every value of `source` is a value of `dtype`."""
    if source in (dtype, np.bool_):
        return True
    if jnp.issubdtype(source, jnp.integer) and jnp.issubdtype(dtype, jnp.inexact):
        return jnp.iinfo(source).bits <= jnp.finfo(dtype).nmant + 1
    return bool(np.can_cast(source, dtype))


def _exactly(value: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Overflow is one of the changes reported below.
        # An integer beyond 64 bits comes as an object, which refuses to wrap round.
        converted = (np.asarray(value, float) if value.dtype == object else value).astype(dtype)
        # Only Python compares integers beyond 2**53 with floats exactly.
        exact = object if np.any(abs(value.astype(complex)) >= 2**53) else complex
        changed = (converted.astype(exact) != value.astype(exact)) & (value == value)
    if np.any(changed):
        before, after = value[changed][0], converted[changed][0]
        raise ValueError(
            f"Component {path!r} holds {before!s}, which becomes {after!s} in the vector's "
            f"{dtype}. Give the components one dtype, or keep this one outside the vector."
        )
    return converted
