"""Checks of traced values, which cost nothing unless `checkify` is there to report them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify


def report_if(failed: Array, message: str, *details: Array) -> None:
    """Have `checkify` report `message`, with `details` in its braces, if the scalar `failed`."""
    failed, *values = _unless_batch_is_empty(failed, *details)
    checkify.debug_check(~failed, message, *values)


@jax.custom_batching.custom_vmap
def _unless_batch_is_empty(*scalars: Array) -> tuple[Array, ...]:
    """The identity, but zeros under a `vmap` of size 0, where JAX's check would raise."""
    return scalars


@_unless_batch_is_empty.def_vmap
def _over_a_batch(
    size: int, is_mapped: Sequence[bool], *arrays: Array
) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
    if size:
        return _unless_batch_is_empty(*arrays), tuple(is_mapped)
    pairs = zip(arrays, is_mapped, strict=True)
    zeros = tuple(jnp.zeros(x.shape[1:] if mapped else x.shape, x.dtype) for x, mapped in pairs)
    return zeros, (False,) * len(arrays)
