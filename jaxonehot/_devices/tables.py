"""Tables that are split by rows between devices."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxonehot._components.ranges import require_no_wrap
from jaxonehot._core.sharding import all_auto, check_height, device_count, spec_of
from jaxonehot._devices.meshes import (
    AxisName,
    checked_axes,
    checked_mesh,
    placement_of,
)


def shard_rows(table: Any, mesh: Mesh, axis_name: AxisName, *, pad: bool = False) -> Array:
    """`table`, with an equal block of consecutive rows on each device along `axis_name`.

    The result is an ordinary `jax.Array`. Lookups, `pool`, `grad` and `lazy` work on it as they
    are, and an optimizer's `init` splits its state the same way.

    Args:
        table: An array. Of a NumPy array or memory map, each process reads its own rows only. A
            `jax.ShapeDtypeStruct` gives another, to compile for or to restore a checkpoint into.
            It may also be traced, so that `jax.jit` creates each block on its own device.
        mesh: The devices. Along its other axes the table is repeated.
        axis_name: A mesh axis, or a tuple of them.
        pad: Whether to append rows of zeros if the devices do not divide the row count. The table
            then has more classes, so build its `OneHot`s with `len(table)`.

    >>> table = joh.shard_rows(jnp.ones((7, 3)), jax.make_mesh((4,), ("x",)), "x", pad=True)
    >>> table.shape, table.addressable_shards[0].data.shape
    ((8, 3), (2, 3))
    """
    axes = checked_axes(checked_mesh(mesh, "shard_rows"), axis_name, "shard_rows")
    shape = _padded_shape(table, device_count(mesh, axes), pad)
    check_height(shape[0], mesh.size)
    sharding = NamedSharding(mesh, jax.P(axes))
    if manual := jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"shard_rows cannot be called inside a shard_map, here over {manual}. Call it outside, "
            f"and pass the table in with in_specs={sharding.spec}."
        )
    if isinstance(table, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, table.dtype, sharding=sharding)  # type: ignore[return-value]
    if isinstance(table, np.ndarray):
        return jax.make_array_from_callback(shape, sharding, partial(_block, table, shape[0]))
    return _from_device(table, shape[0], sharding)


def _padded_shape(table: Any, shards: int, pad: bool) -> tuple[int, ...]:
    if not isinstance(table, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        raise TypeError(
            f"shard_rows needs one array, got a {type(table).__name__}. Call it on each table "
            "of a model, and on param[...] for an NNX variable."
        )
    if not table.shape:
        raise ValueError("shard_rows needs a table with a row axis, got a scalar.")
    height, *row = table.shape
    padded = height + -height % shards
    if padded > height and not pad:
        raise ValueError(
            f"{height:,} rows do not divide between {shards} devices. Pass pad=True to append "
            f"rows of zeros, or create the table with {padded:,} rows."
        )
    return padded, *row


def _block(table: np.ndarray, height: int, index: Any) -> np.ndarray:
    block = np.asarray(table[index])
    require_no_wrap(block, "The table")
    missing = len(range(*index[0].indices(height))) - len(block)
    return _with_zeros(np, block, missing) if missing else block


def _with_zeros(xp: Any, table: Any, count: int) -> Any:
    return xp.pad(table, [(0, count)] + [(0, 0)] * (table.ndim - 1))


def _from_device(table: Array, height: int, sharding: NamedSharding) -> Array:
    if height > len(table):
        if any(spec_of(table)[:1]):
            table = jax.sharding.reshard(table, jax.typeof(table).sharding.update(spec=jax.P()))
        table = _with_zeros(jnp, table, height - len(table))
    if placement_of(table):
        return jax.device_put(table, sharding)
    if jax.typeof(table).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty:
        # The constraint tells `jit` which devices to compile for; `reshard` puts them in the type.
        auto = sharding.update(mesh=all_auto(sharding.mesh))
        table = lax.with_sharding_constraint(table, auto)
        table = jax.sharding.reshard(table, auto.update(spec=jax.P()))
    if set(jax.tree.leaves(tuple(sharding.spec))) <= set(sharding.mesh.explicit_axes):
        return jax.sharding.reshard(table, sharding)
    return lax.with_sharding_constraint(table, sharding)
