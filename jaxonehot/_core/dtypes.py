"""In which dtype numbers are added up."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to add: float32 or int32 for anything narrower, else `dtype` itself."""
    dtype = np.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float32)
    return np.dtype(np.int32)
