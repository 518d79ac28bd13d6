"""Building the dense array, unless it cannot fit."""

import math

import jax
import numpy as np
from jax import Array

from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import Bags
from jaxonehot._jaxpr.compat import is_staged
from jaxonehot._kernels import memory_limit

_ALWAYS_FITS = 2**28


def to_dense(bags: Bags, num_classes: int, dtype: np.dtype) -> Array:
    """`bags` with every zero stored."""
    shape = (*bags.shape, num_classes)
    needed = math.prod(shape) * dtype.itemsize
    # A matrix that is only staged may never be built.
    if needed > _ALWAYS_FITS and not is_staged() and needed > (limit := memory_limit(bags.ids)):
        raise MemoryError(
            f"A dense {dtype} array of shape {shape} needs {needed / 1e9:,.1f} GB, and memory "
            f"holds {limit / 1e9:,.1f} GB. Keep it sparse with x @ table, pool or cross_entropy, "
            "call stock layers under jaxonehot.sparsify, or take fewer rows with x[:n]."
        )
    return _build(bags, num_classes, dtype)


@jax.jit(static_argnums=(1, 2))
def _build(bags: Bags, num_classes: int, dtype: np.dtype) -> Array:
    run = lambda bags: bags.poisoned(bags.dense(num_classes).astype(dtype), num_classes)
    return partitioned(run, bags, out_specs=lambda: jax.P(*bags.spec))
