"""In which dtype numbers are added up."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to accumulate: float32 for narrower floats, else `dtype` itself."""
    dtype = np.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return dtype
