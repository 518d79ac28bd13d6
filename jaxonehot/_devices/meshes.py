"""Reading meshes, their axis names, and where an array is."""

from collections.abc import Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, Sharding

from jaxonehot._jaxpr.tracers import concrete_value

AnyMesh = Mesh | AbstractMesh
AxisName = Hashable | tuple[Hashable, ...]


def checked_mesh(mesh: Any, caller: str) -> AnyMesh:
    """`mesh`, once it is sure to be a mesh with devices."""
    example = 'jax.make_mesh((jax.device_count(),), ("x",))'
    if not isinstance(mesh, AnyMesh):
        raise TypeError(f"{caller} needs a mesh, as from {example}, got {mesh!r}.")
    if mesh.empty or not mesh.size:
        raise ValueError(f"{caller} got a mesh with no devices. Make one with {example}.")
    return mesh


def checked_axes(mesh: AnyMesh, axis_name: AxisName, caller: str) -> tuple[Any, ...]:
    """One name or several as a tuple, once they are sure to be axes of `mesh`."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or len(set(names)) < len(names) or not set(names) <= set(mesh.axis_names):
        raise ValueError(
            f"{caller} got axis_name={axis_name!r}, but the mesh has the axes {mesh.axis_names}. "
            "Name one of them, or several in a tuple, each once."
        )
    return names


def placement_of(leaf: Any) -> Sharding | None:
    """Where `leaf` is, if it is a JAX array whose value is known, as under a bare `jax.grad`."""
    value = concrete_value(leaf)
    return value.sharding if isinstance(value, jax.Array) else None
