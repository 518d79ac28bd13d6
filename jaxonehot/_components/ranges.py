"""Refusing a conversion that would wrap an integer round, or make a finite number infinite."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxonehot._core.trees import is_tracer


def would_wrap(host: np.ndarray | np.generic) -> bool:
    """Whether `host` holds 64-bit integers that do not survive JAX's narrowing to 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(host.dtype) if host.dtype.kind in "iu" else host.dtype
    return dtype != host.dtype and _beyond(np.asarray(host), dtype).size > 0


def require_no_wrap(host: np.ndarray, subject: str) -> None:
    """Raise where `would_wrap`."""
    if would_wrap(host):
        require_range(host, jax.dtypes.canonicalize_dtype(host.dtype), subject)


def require_common_range(values: Sequence[Any], subject: str) -> None:
    """Raise unless the dtype that JAX promotes the values to can hold them all."""
    if len({getattr(value, "dtype", type(value)) for value in values}) > 1:
        dtype = jnp.result_type(*values)
        for value in values:
            require_range(value, dtype, subject)


def require_range(value: Any, dtype: np.dtype, subject: str) -> None:
    """Raise if `value` is too large for `dtype`. One that this process cannot read passes."""
    if getattr(value, "dtype", None) == dtype:
        return
    for leaf in jax.tree.leaves(value):
        if is_tracer(leaf) or not getattr(leaf, "is_fully_addressable", True):
            return
    beyond = _beyond(np.asarray(jax.device_get(value)), dtype)
    if beyond.size:
        raise ValueError(
            f"{subject} holds {beyond[0]}, which does not fit in {dtype}. Use a wider dtype; for "
            "64 bits, first call `jax.config.update('jax_enable_x64', True)`."
        )


def _beyond(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Those of the values that lie outside the range of `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        values = values.astype(int) if values.dtype == np.bool_ else values
        return values[(values < limits.min) | (values > limits.max)]
    if jnp.issubdtype(dtype, jnp.floating):
        sizes = np.abs(values.astype(float))
        return values[np.isfinite(sizes) & (sizes > float(jnp.finfo(dtype).max))]
    return np.empty(0)
