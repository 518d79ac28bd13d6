"""Other forms of the same array: the dense one, unless it cannot fit, and SciPy's."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import host_ids
from jaxonehot._core.sharding import partitioned
from jaxonehot._encoding.bags import Bags, is_concrete
from jaxonehot._encoding.flat import as_flat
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


def to_scipy(bags: Bags, num_classes: int, dtype: np.dtype) -> Any:
    """See `Encoding.to_scipy`."""
    import scipy.sparse

    shape = (*bags.shape, num_classes)
    if len(shape) > 2:
        raise ValueError(
            f"A CSR array has at most two axes, and this encoding has shape {shape}. "
            f"Call x.reshape(-1, {num_classes}).to_scipy()."
        )
    if not is_concrete(bags):
        raise TypeError("SciPy cannot hold traced values. Call to_scipy outside the transform.")
    flat = as_flat(jax.device_get(bags))
    entries: Any = flat.compacted(np.ravel(flat.selection()))
    ids = host_ids(entries.ids, num_classes, what="to_scipy")
    weights = np.ones(ids.size, dtype) if entries.weights is None else entries.weights
    if jnp.issubdtype(dtype, jnp.floating):
        weights = weights.astype(wide_dtype(dtype))
    places = (entries.rows, ids)[-len(shape) :]
    return scipy.sparse.coo_array((weights, places), shape).tocsr()
