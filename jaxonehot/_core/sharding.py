"""What lets one piece of array code run on any mesh, and inside `shard_map`.

JAX has three kinds of mesh axes. An Explicit one shows in an array's type, and each operation must
know how its result is split. An Auto one is left to XLA's partitioner. A Manual one is inside a
`shard_map`, where an array's type says whether it varies between devices. Most functions of this
package are written for Auto axes, and wrapped like this to serve the others:

    partitioned(lambda table, ids: table[ids], table, ids, out_specs=lambda: jax.P(*spec_of(ids)))
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jaxonehot._core.trees import compacted, compactly, expanded

Axes = tuple[Any, ...]
"""The names of some mesh axes."""


def spec_of(x: Any) -> tuple[Any, ...]:
    """The Explicit mesh axes that each axis of `x` is split over."""
    aval = jax.typeof(x)
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def owners_of(aval: Any) -> Axes:
    """The mesh axes that split the rows of an array of this type. Only Explicit ones show."""
    return tuple(jax.tree.leaves(tuple(aval.sharding.spec)[:1]))


def in_shares(array: Any, mesh: Any, axes: Axes) -> jax.P:
    """A spec that splits the rows of `array` over `axes` if they divide evenly, and else none."""
    length = array.shape[0]
    can_split = axes and isinstance(length, int) and length % device_count(mesh, axes) == 0
    return jax.P(axes) if can_split else jax.P()


def joined_spec(leading: tuple[Any, ...], trailing: tuple[Any, ...]) -> jax.P:
    """`leading`, then `trailing`. A mesh axis may split only one array axis, so the first wins."""
    taken = set(jax.tree.leaves(leading))
    return jax.P(*leading, *(None if taken & set(jax.tree.leaves(s)) else s for s in trailing))


def partitioned(fun: Callable[..., Any], *args: Any, out_specs: Callable[[], Any]) -> Any:
    """`fun(*args)`, with the layout of its steps left to XLA's partitioner.

    Explicit meshes refuse a gather or a scatter whose output layout is not stated, and the
    partitioner already does these without moving a table. `out_specs` gives a tree prefix of
    the result's `PartitionSpec`s, and is called on an Explicit mesh only.
    """
    for leaf in filter(jax.numpy.ndim, jax.tree.leaves(compacted(args))):
        check_height(leaf.shape[0], free_devices(leaf))
    mesh = explicit_mesh(args)
    if mesh is None:
        return fun(*args)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), out_specs())

    def with_auto_axes(fun: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh):
                auto = jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=shardings)
                return auto(*args)

        # Only under a trace do the devices come from the arguments rather than `jax.set_mesh`.
        return jax.jit(run, inline=True)

    return compactly(with_auto_axes, fun)(*args)


def check_height(height: int, devices: int) -> None:
    """Refuse a table too tall to split. XLA may hold where each block starts in 32 bits."""
    if devices > 1 and height > 2**31:
        raise ValueError(
            f"A table of {height:,} rows cannot be on a mesh of {devices} devices: past 2**31 rows "
            "XLA's partitioner can read and write the wrong ones. Split it into several tables, "
            "or look up each device's block inside your own jax.shard_map."
        )


def device_count(mesh: Any, axes: tuple[Any, ...]) -> int:
    """Into how many pieces `axes` split an array."""
    return math.prod(mesh.shape[axis] for axis in axes)


def free_devices(x: Any) -> int:
    """How many devices XLA may split `x` between: those of its mesh, outside any `shard_map`."""
    mesh = jax.typeof(x).sharding.mesh
    return device_count(mesh, mesh.auto_axes + mesh.explicit_axes)


def all_auto(mesh: Any) -> Any:
    """The same devices and names, with every axis left to XLA's partitioner."""
    return mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))


def on_every_device(tree: Any) -> Any:
    """`tree`, whole on each device of an Auto mesh."""

    def whole(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        if sharding.mesh.explicit_axes or free_devices(x) == 1:
            return x
        return lax.with_sharding_constraint(x, sharding.update(spec=jax.P()))

    return jax.tree.map(whole, tree)


def unsplit(x: Any) -> Any:
    """`x`, whole on each device of an Explicit mesh, where no operation on it is then refused."""
    if not any(spec_of(x)):
        return x
    return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P()))


def explicit_mesh(tree: Any) -> jax.sharding.AbstractMesh | None:
    """The mesh of the arrays in `tree`, if it has Explicit axes."""
    for leaf in jax.tree.leaves(compacted(tree)):
        mesh = jax.typeof(leaf).sharding.mesh
        if mesh.explicit_axes:
            return mesh
    return None


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes along which any array of `tree` differs between devices."""
    avals = map(jax.typeof, jax.tree.leaves(compacted(tree)))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def vary_like(tree: Any, other: Any) -> Any:
    """Mark the arrays of `tree` as differing between devices wherever one of `other` does."""
    return vary_over(tree, varying_axes(other))


def vary_over(tree: Any, axes: frozenset[Any]) -> Any:
    """Mark the arrays of `tree` as differing between devices along the `shard_map` `axes`."""

    def vary(leaf: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return expanded(jax.tree.map(vary, compacted(tree))) if axes else tree
