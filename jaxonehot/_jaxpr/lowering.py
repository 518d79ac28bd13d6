"""What a lowering rule learns from JAX's context object."""

from typing import Any

from jax.interpreters import mlir


def is_partitioned(ctx: Any) -> bool:
    """Whether XLA may split the operation that is being lowered between several devices."""
    placement = ctx.module_context.axis_context
    if isinstance(placement, mlir.SPMDAxisContext):
        # Inside a `shard_map` over every axis, each device runs a program of its own.
        return not set(placement.manual_axes) >= set(placement.mesh.axis_names)
    return getattr(placement, "num_devices", 1) != 1


def is_exported(ctx: Any) -> bool:
    """Whether the program is for `jax.export`, and so may run where this package is missing."""
    return ctx.module_context.lowering_parameters.for_export
