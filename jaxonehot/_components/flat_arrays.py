"""The plain arrays under the names: slicing under any sharding, and packing without loss."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.tracers import in_trace_of

# More slices than this are gathered: XLA compiles a concatenation in superlinear time.
_MANY_SLICES = 32
# More arrays than this are not concatenated by XLA, which compiles that in superlinear time.
MANY_ARRAYS = 256

PathAndArray = tuple[str, Any]
"""An array or a Python number, after the path that an error about it should give."""


def take_slice(data: Any, start: int, stop: int) -> Any:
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


def take_slices(data: Any, slices: Sequence[range]) -> Any:
    """These slices of `data`, one after another."""
    runs: list[range] = []  # Slices that touch are merged, and empty ones left out.
    for part in filter(None, slices):
        if runs and runs[-1].stop == part.start:
            part = range(runs.pop().start, part.stop)
        runs.append(part)
    if len(runs) > _MANY_SLICES:
        return unsharded(data)[..., flat_positions(runs)]
    pieces = [take_slice(data, run.start, run.stop) for run in runs or [range(0)]]
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces, axis=-1)


def can_share_split(data: Any) -> bool:
    """Whether `data` is traced, and is not just closed over by a `shard_map`."""
    if not isinstance(data, jax.core.Tracer):
        return False
    manual_axes = jax.typeof(data).sharding.mesh.manual_axes
    return manual_axes == jax.sharding.get_abstract_mesh().manual_axes


def shared_split(data: Any, offsets: Sequence[int]) -> list[Any]:
    """All the slices between `offsets`. Their gradient is one concatenation, not n paddings.

    They are cut in the trace that `data` belongs to, even if that is an outer one, as when the
    body of a `scan` closes over it, and so they can be kept beside it.
    """
    sizes = [stop - start for start, stop in itertools.pairwise(offsets)]
    with in_trace_of(data):
        return list(lax.split(unsharded(data), sizes, axis=data.ndim - 1))


def flat_positions(slices: Sequence[range]) -> np.ndarray:
    """The flat positions of the slices, one after another."""
    return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in slices)])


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


def sharded_like(data: jax.Array, other: Any) -> jax.Array:
    """`data` with the sharding of `other`, which has its shape."""
    if not isinstance(other, jax.Array):
        return data
    if any(jax.typeof(other).sharding.spec):
        return jax.sharding.reshard(data, _sharding(other))
    if isinstance(other, jax.core.Tracer) or isinstance(data, jax.core.Tracer):
        return data
    moved = other.committed and data.sharding != other.sharding
    return jax.device_put(data, other.sharding) if moved else data


def matmul(left: Any, right: Any) -> jax.Array:
    """`left @ right`, also where an explicit mesh shards the axis that is summed over."""
    shapes = np.shape(left), np.shape(right)
    if not all(shapes) or shapes[0][-1] != shapes[1][-min(2, len(shapes[1]))]:
        raise ValueError(f"`@` cannot multiply shapes {shapes[0]} and {shapes[1]}.")
    if len(shapes[0]) == len(shapes[1]) == 1 and any(jax.typeof(left).sharding.spec):
        # A sum of products lets each device keep its shard, where a matmul needs whole vectors.
        dtype = jnp.result_type(left, right)
        wide = wide_dtype(dtype)  # As in a matmul, only the sum is rounded.
        return jnp.sum(left.astype(wide) * right.astype(wide), dtype=wide).astype(dtype)
    return jnp.matmul(unsharded(left), unsharded(right, min(2, len(shapes[1]))))


def _sharding(data: jax.Array) -> Any:
    return jax.typeof(data).sharding if isinstance(data, jax.core.Tracer) else data.sharding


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


def pack(arrays: Sequence[PathAndArray]) -> jax.Array:
    """One vector of all the arrays, each flattened in row-major order."""
    values = promote(arrays)
    if not values:
        return jnp.zeros(0)
    on_device = [value for value in values if isinstance(value, jax.Array)]
    if on_device and (len(values) <= MANY_ARRAYS or not _share_a_device(on_device)):
        return jnp.concatenate([unsharded(value, value.ndim).reshape(-1) for value in values])
    # NumPy joins the arrays that are on the host, or that are too many to compile for.
    data = jnp.asarray(np.concatenate([np.asarray(value).reshape(-1) for value in values]))
    return sharded_like(data, next((value for value in on_device if value.committed), None))


def promote(arrays: Sequence[PathAndArray]) -> list[Any]:
    """The arrays in the dtype that JAX promotes them to. Raises if that would change a value."""
    if not arrays:
        return []
    # One value of each kind decides the dtype. A Python integer stands as 0, since JAX would raise
    # on a large one before `_converted` could name its component.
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
    """`value` in `dtype`, on the device or the host as it came. Raises if that changes it."""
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
            _converted_exactly(np.asarray(value), dtype, path)
        return jax.lax.convert_element_type(value, dtype)
    value = np.asarray(value)
    if jnp.issubdtype(value.dtype, jnp.inexact):
        # As everywhere in JAX, host floats are single precision unless x64 is on.
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
    if _holds_all(dtype, value.dtype):
        return value.astype(dtype, copy=False)
    return _converted_exactly(value, dtype, path)


def _is_literal(value: Any) -> bool:
    """Whether `value` is a Python float or complex number, or the weakly typed array of one."""
    is_weak = isinstance(value, jax.Array) and value.weak_type
    return type(value) in (float, complex) or (is_weak and jnp.issubdtype(value.dtype, jnp.inexact))


def _holds_all(dtype: np.dtype, source: np.dtype) -> bool:
    """Whether every value of `source` is a value of `dtype`."""
    if source in (dtype, np.bool_):
        return True
    if jnp.issubdtype(source, jnp.integer) and jnp.issubdtype(dtype, jnp.inexact):
        return jnp.iinfo(source).bits <= jnp.finfo(dtype).nmant + 1
    return bool(np.can_cast(source, dtype))


def _converted_exactly(value: np.ndarray, dtype: np.dtype, path: str) -> np.ndarray:
    """`value.astype(dtype)`, once each element is seen to be unchanged. A NaN stays a NaN."""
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


def would_wrap(host: np.ndarray | np.generic) -> bool:
    """Whether `host` holds 64-bit integers that do not survive JAX's narrowing to 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(host.dtype) if host.dtype.kind in "iu" else host.dtype
    return dtype != host.dtype and _out_of_range(np.asarray(host), dtype).size > 0


def require_no_wrap(host: np.ndarray, subject: str) -> None:
    """Raise if `host` holds integers that JAX would wrap round."""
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
    beyond = _out_of_range(np.asarray(jax.device_get(value)), dtype)
    if beyond.size:
        raise ValueError(
            f"{subject} holds {beyond[0]}, which does not fit in {dtype}. Use a wider dtype; for "
            "64 bits, first call `jax.config.update('jax_enable_x64', True)`."
        )


def _out_of_range(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Those of the values that lie outside the range of `dtype`."""
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        values = values.astype(int) if values.dtype == np.bool_ else values
        return values[(values < limits.min) | (values > limits.max)]
    if jnp.issubdtype(dtype, jnp.floating):
        sizes = np.abs(values.astype(float))
        return values[np.isfinite(sizes) & (sizes > float(jnp.finfo(dtype).max))]
    return np.empty(0)
