"""All that this package knows about how JAX lays out a jaxpr, and how its versions differ.

Each function probes for a feature, never for a version number.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters import mlir

from jaxonehot._core.sharding import vary_like

Eqn = Any
"""A `JaxprEqn`, whose own annotations do not admit that its operands have shapes."""

CALLS = ("jit", "closed_call", "core_call", "call", "eval_jaxpr")
"""Primitives that mean the same as their body."""

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")

HIGH_LEVEL_CALL = "call_hi_primitive"
"""It stands for a function, such as `jnp.ldexp`, that JAX expands only when it lowers a program."""

CHECKPOINTS = ("remat2", "checkpoint")

_HIGH_LEVEL_NAMES = {
    "RematTraced": "checkpoint",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}
"""Under JAX's upgrade flags, these functions take the place of primitives that we know."""

PLACEMENTS = ("reshard", "mesh_cast", "sharding_constraint", "pvary")
"""Primitives that change where a value lives or how it is typed, and not the value."""

ONE_TO_ONE = ("device_put", "optimization_barrier")
"""Primitives with a result for each operand, which depends on that operand alone."""

NEEDS_A_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What JAX raises when Python code asks a traced array for its value."""

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
_OUR_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Program(NamedTuple):
    """A jaxpr with its constants, whether or not JAX tells open ones from closed ones."""

    constvars: Sequence[Any]
    consts: Sequence[Any]
    invars: Sequence[Any]
    eqns: Sequence[Eqn]
    outvars: Sequence[Any]


# Reading programs and equations.


def is_staged() -> bool:
    """Whether operations are being recorded in a jaxpr, and not run."""
    # Even an operation on a constant gives a tracer while a jaxpr is being recorded.
    return isinstance(lax.neg(np.int32(0)), jax.core.Tracer)


def program_of(jaxpr: Any) -> Program:
    """The `Program` of an open or a closed jaxpr."""
    inner = getattr(jaxpr, "jaxpr", jaxpr)
    consts = getattr(jaxpr, "consts", ())
    return Program(inner.constvars, consts, inner.invars, inner.eqns, inner.outvars)


def is_transposed(eqn: Eqn) -> bool:
    """Whether JAX made `eqn` for a backward pass, as the name that it has in a profile says."""
    return "transpose(" in str(eqn.source_info.name_stack)


def operation_name(eqn: Eqn) -> str:
    """The primitive's name. Where one primitive stands for many functions, that of the function."""
    if eqn.primitive.name != HIGH_LEVEL_CALL:
        return eqn.primitive.name
    name = type(eqn.params["_prim"]).__name__
    return _HIGH_LEVEL_NAMES.get(name, name)


def parameters(eqn: Eqn) -> Mapping[str, Any]:
    """The parameters of the primitive, or of the function that it stands for."""
    if eqn.primitive.name == HIGH_LEVEL_CALL:
        return eqn.params["_prim"].params
    return eqn.params


def bodies(eqn: Eqn) -> list[Program]:
    """The branches of a `cond`, or the body of a call, `scan`, `checkpoint` or `shard_map`."""
    params = parameters(eqn)
    if "branches" in params:
        return [program_of(branch) for branch in params["branches"]]
    if eqn.primitive.name == HIGH_LEVEL_CALL and operation_name(eqn) in CUSTOM_CALLS:
        return [expansion(eqn)]
    return [program_of(params[key]) for key in ("jaxpr", "call_jaxpr") if key in params]


def inner_programs(eqn: Eqn) -> list[Program]:
    """All the programs that any primitive holds, such as a solver's. Their roles are not known.

    Their constants, which the primitive may keep among its operands, are given as inputs.
    """
    if eqn.primitive.name == HIGH_LEVEL_CALL:
        is_of_arrays = all(isinstance(atom.aval, jax.core.ShapedArray) for atom in eqn.invars)
        return [expansion(eqn)] if is_of_arrays else []
    values = jax.tree.leaves(dict(eqn.params))
    programs = [program_of(value) for value in values if isinstance(value, Jaxpr | ClosedJaxpr)]
    return [Program([], [], [*x.constvars, *x.invars], x.eqns, x.outvars) for x in programs]


def expansion(eqn: Eqn) -> Program:
    """The plain operations that a `HIGH_LEVEL_CALL` stands for. They lack its derivative rule."""
    expand = lambda *args: eqn.primitive.to_lojax(*args, **eqn.params)
    return program_of(jax.make_jaxpr(expand)(*(atom.aval for atom in eqn.invars)))


# Applying an equation again.


def bind(eqn: Eqn, args: Sequence[Any], **changed: Any) -> list[Any]:
    """Apply the primitive of `eqn` to `args`, with the `changed` parameters."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params({**eqn.params, **changed}))
    return list(out) if eqn.primitive.multiple_results else [out]


def bind_on_part(eqn: Eqn, args: Sequence[Any], **changed: Any) -> list[Any]:
    """`bind`, where `args` are only some rows of the operands.

    A sharding among the parameters describes the whole arrays, so it is dropped.
    """
    shardings = dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
    return bind(eqn, vary_like(list(args), list(args)), **shardings, **changed)


# Loops, branches and maps over devices.


def scan_counts(eqn: Eqn) -> tuple[int, int]:
    """How many operands of a `scan` are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def while_body(eqn: Eqn) -> tuple[Program, int]:
    """The body of a `while`, and how many operands come before those that it takes."""
    return program_of(eqn.params["body_jaxpr"]), eqn.params["cond_nconsts"]


def while_condition(eqn: Eqn) -> tuple[Program, int]:
    """The condition of a `while`, and how many of the first operands it takes before the carry."""
    return program_of(eqn.params["cond_jaxpr"]), eqn.params["cond_nconsts"]


def scan_like(eqn: Eqn, body: Callable[..., Any], carry: Any, xs: Any) -> Any:
    """A `scan` of another body, with the settings of `eqn`."""
    settings = {name: eqn.params[name] for name in ("reverse", "unroll")}
    length = eqn.params["length"]
    if not jax.export.is_symbolic_dim(length):
        return lax.scan(body, carry, xs, length, **settings)
    # `lax.scan` takes a symbolic length only from the shape of an operand.
    with_turns = xs, lax.iota(np.int32, eqn.params["length"])
    return lax.scan(lambda carry, x: body(carry, x[0]), carry, with_turns, **settings)


def switch_like(eqn: Eqn, index: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    """A `cond` of other branches. If `eqn` chooses by platform, so does it."""
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, branches)
    by_platform = {}
    for names, branch in zip(platforms, branches, strict=True):
        by_platform.update(dict.fromkeys(names or ["default"], branch))
    return lax.platform_dependent(**by_platform)


def shard_map_like(
    eqn: Eqn, body: Callable[..., Any], args: Sequence[Any], out_specs: Any, in_specs: Any = None
) -> Any:
    """A `shard_map` of another body, which returns one pytree for each result of `eqn`."""
    params = eqn.params
    return jax.shard_map(
        lambda *args: tuple(body(*args)),
        mesh=params["mesh"],
        in_specs=tuple(in_specs or params["in_specs"]),
        out_specs=tuple(out_specs),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*args)


# Tracebacks and errors.


def callers(eqn: Eqn) -> list[Any]:
    """The Python frames that made `eqn`, innermost first, without JAX's and ours."""
    traceback = eqn.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    return [f for f in frames if not f.file_name.startswith((_JAX_DIRECTORY, _OUR_DIRECTORY))]


def is_mesh_mismatch(error: ValueError) -> bool:
    """Whether an operand was on another mesh than the current one. Only the message shows it."""
    return "should match the aval mesh" in str(error)


# What a lowering rule learns from JAX's context object.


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
