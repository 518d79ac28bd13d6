"""Splitting an optimizer's state between devices as its parameters are."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import free_devices


def split_like(state: Any, params: Any) -> Any:
    """`state`, with each array for a parameter, or for its rows, in that parameter's layout.

    Under `jit`, `zeros_like` forgets where its argument is, and every device would get all of a
    sharded table's state. Outside `jit` there is nothing to do.
    """
    leaves = jax.tree.leaves_with_path(params)
    traced = {p: x for p, x in leaves if isinstance(x, jax.core.Tracer) and free_devices(x) > 1}

    def place(path: tuple[Any, ...], leaf: Any) -> Any:
        endings = (path[start:] for start in range(len(path) + 1))
        param = next((traced[ending] for ending in endings if ending in traced), None)
        shape = getattr(leaf, "shape", ())
        if param is None or not (shape and param.size) or shape != param.shape[: len(shape)]:
            return leaf
        return _tied(leaf, param) if jnp.issubdtype(leaf.dtype, jnp.number) else leaf

    return jax.tree.map_with_path(place, state) if traced else state


def _tied(leaf: Array, param: Array) -> Array:
    """`leaf` as an elementwise function of `param`. Nothing equals NaN, which the barrier hides."""
    nan = lax.optimization_barrier(jnp.array(jnp.nan, jnp.result_type(param, float)))
    never = (param.astype(nan.dtype) == nan).any(tuple(range(leaf.ndim, param.ndim)))
    return leaf + never.astype(leaf.dtype)
