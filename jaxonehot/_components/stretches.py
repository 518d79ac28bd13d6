"""Operations along an array's last axis that hold on any device and under any sharding."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._jaxpr.tracers import in_trace_of

# More stretches than this are gathered: XLA compiles a concatenation in superlinear time.
_FEW = 32


def stretch(data: Any, start: int, stop: int) -> Any:
    """`data[..., start:stop]`, on the same device even when it is empty."""
    if isinstance(data, np.ndarray):
        return data[..., start:stop]
    data = unsharded(data)
    if isinstance(data, jax.core.Tracer):
        return lax.slice_in_dim(data, start, stop, axis=-1)
    # Outside `jit` a static start would be compiled anew for each component.
    return lax.dynamic_slice_in_dim(
        data, start, stop - start, axis=data.ndim - 1, allow_negative_indices=False
    )


def joined(data: Any, stretches: Sequence[range]) -> Any:
    """These stretches of `data`, one after another."""
    runs: list[range] = []
    for part in filter(None, stretches):
        if runs and runs[-1].stop == part.start:
            part = range(runs.pop().start, part.stop)
        runs.append(part)
    if len(runs) > _FEW:
        return unsharded(data)[..., positions(runs)]
    pieces = [stretch(data, run.start, run.stop) for run in runs or [range(0)]]
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=-1)


def can_share_split(data: Any) -> bool:
    """Whether `data` is traced, and is not just closed over by a `shard_map`."""
    if not isinstance(data, jax.core.Tracer):
        return False
    manual_axes = jax.typeof(data).sharding.mesh.manual_axes
    return manual_axes == jax.sharding.get_abstract_mesh().manual_axes


def shared_split(data: Any, offsets: Sequence[int]) -> list[Any]:
    """All the stretches between `offsets`. Their gradient is one concatenation, not n paddings.

    They are cut in the trace that `data` belongs to, even if that is an outer one, as when the
    body of a `scan` closes over it, and so they can be kept beside it.
    """
    sizes = [stop - start for start, stop in itertools.pairwise(offsets)]
    with in_trace_of(data):
        return list(lax.split(unsharded(data), sizes, axis=data.ndim - 1))


def positions(stretches: Sequence[range]) -> np.ndarray:
    """The flat positions of the stretches, one after another."""
    return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in stretches)])


def unsharded(data: Any, axes: int = 1) -> Any:
    """`data`, whole along its last axes. An explicit mesh refuses to cut a sharded axis."""
    if not isinstance(data, jax.Array):
        return data
    spec = tuple(jax.typeof(data).sharding.spec)
    kept = data.ndim - axes
    if not any(spec[kept:]):
        return data
    return jax.sharding.reshard(data, _sharding(data).update(spec=jax.P(*spec[:kept])))


def needs_jit(data: jax.Array) -> bool:
    """Whether `data` is on an explicit mesh that is not set. JAX then scatters only under `jit`."""
    is_explicit = bool(jax.typeof(data).sharding.mesh.explicit_axes)
    return is_explicit and jax.sharding.get_abstract_mesh().empty


def sharded_like(data: jax.Array, model: Any) -> jax.Array:
    """`data` with the sharding of `model`, which has its shape."""
    if not isinstance(model, jax.Array):
        return data
    if any(jax.typeof(model).sharding.spec):
        return jax.sharding.reshard(data, _sharding(model))
    if isinstance(model, jax.core.Tracer) or isinstance(data, jax.core.Tracer):
        return data
    moved = model.committed and data.sharding != model.sharding
    return jax.device_put(data, model.sharding) if moved else data


def matmul(left: Any, right: Any) -> jax.Array:
    """`left @ right`, also where an explicit mesh shards the axis that is summed over."""
    shapes = np.shape(left), np.shape(right)
    if not all(shapes) or shapes[0][-1] != shapes[1][-min(2, len(shapes[1]))]:
        raise ValueError(f"`@` cannot multiply shapes {shapes[0]} and {shapes[1]}.")
    if len(shapes[0]) == len(shapes[1]) == 1 and any(jax.typeof(left).sharding.spec):
        dtype = jnp.result_type(left, right)
        wide = wide_dtype(dtype)  # As in a matmul, only the sum is rounded.
        return jnp.sum(left.astype(wide) * right.astype(wide), dtype=wide).astype(dtype)
    return jnp.matmul(unsharded(left), unsharded(right, min(2, len(shapes[1]))))


def _sharding(data: jax.Array) -> Any:
    return jax.typeof(data).sharding if isinstance(data, jax.core.Tracer) else data.sharding
