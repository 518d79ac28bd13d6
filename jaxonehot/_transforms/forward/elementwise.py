"""Applying an elementwise equation to arrays of another shape than it was traced for.

A primitive takes any shape. But `softplus` and `relu` are calls with derivative rules of their own,
whose bodies and rules are tied to the table's shape. Such a call is rebuilt for the new shape from
its body and from its traced rule, if both are elementwise.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import interpret, live_eqns, trace
from jaxonehot._transforms.backward.forms import DENSE, Form, Kind
from jaxonehot._transforms.backward.sparsity import forms_in

Shape = tuple[int, ...]

_PRIMITIVES = (*compat.ELEMENTWISE, "pvary")
_PLAIN_CALLS = (*compat.CALLS, *compat.CHECKPOINTS)


def has_elementwise_body(eqn: Eqn) -> bool:
    """Whether `eqn` is a custom call or a checkpoint that computes an elementwise function.

    A plain `jit` does not count, since the passes enter it.
    """
    is_call = eqn.primitive.name in (*compat.CUSTOM_CALLS, *compat.CHECKPOINTS)
    return is_call and len(eqn.outvars) == 1 and _is_elementwise_eqn(eqn, eqn.outvars[0].aval.shape)


def is_elementwise(eqn: Eqn) -> bool:
    """Whether `apply_elementwise` can run `eqn`. It may trace a derivative rule to find out."""
    if not has_elementwise_body(eqn):
        return eqn.primitive.name in compat.ELEMENTWISE
    if eqn.primitive.name in compat.CHECKPOINTS:
        return True
    return _has_elementwise_rule(eqn, eqn.outvars[0].aval.shape)


def widens_rows(eqn: Eqn) -> bool:
    """Whether `eqn` repeats the entries of an operand that has a row for each of its result's."""
    after = eqn.outvars[0].aval.shape
    shapes = [var.aval.shape for var in eqn.invars]
    return any(shape[:1] == after[:1] and shape != after for shape in shapes)


def apply_elementwise(eqn: Eqn, operands: Sequence[Any], shape: Shape) -> list[Array]:
    """The results of `eqn` on `operands`, each of which is a scalar or has `shape`."""
    name = eqn.primitive.name
    if name == "broadcast_in_dim":
        return [jnp.broadcast_to(operands[0], shape if eqn.params["shape"] else ())]
    if name in _PLAIN_CALLS:
        return _run(compat.bodies(eqn)[0], operands, shape)
    if name == "custom_jvp_call":
        return _with_its_jvp(eqn, operands, shape)
    if name == "custom_vjp_call":
        return _with_its_vjp(eqn, operands, shape)
    return compat.bind(eqn, operands)


def _run(program: Program, args: Sequence[Any], shape: Shape) -> list[Array]:
    return interpret(program, args, lambda eqn, operands: apply_elementwise(eqn, operands, shape))


def _is_elementwise_program(program: Program, shape: Shape) -> bool:
    has_only_scalar_constants = not any(var.aval.shape for var in program.constvars)
    eqns = live_eqns(program)
    return has_only_scalar_constants and all(_is_elementwise_eqn(eqn, shape) for eqn in eqns)


def _is_elementwise_eqn(eqn: Eqn, shape: Shape) -> bool:
    """Whether `eqn` combines only scalars, and equal places of arrays of `shape`."""
    name = eqn.primitive.name
    atoms = (*eqn.invars, *eqn.outvars)
    if eqn.effects or any(atom.aval.shape not in ((), shape) for atom in atoms):
        return False
    if name == "broadcast_in_dim":
        return not eqn.invars[0].aval.shape
    if name in (*_PLAIN_CALLS, *compat.CUSTOM_CALLS):
        closes_over_arrays = eqn.params.get("num_consts", 0) > 0
        return not closes_over_arrays and _is_elementwise_program(compat.bodies(eqn)[0], shape)
    return name in _PRIMITIVES


def _has_elementwise_rule(eqn: Eqn, shape: Shape) -> bool:
    moving = _differentiable(eqn)
    if eqn.primitive.name == "custom_jvp_call":
        return _is_elementwise_program(_jvp_program(eqn, moving), shape)

    # The cotangents of a repeated id are added after the rule has run on each, and not
    # before. That is the same only if the rule is linear, as one that clips them is not.
    program = _vjp_program(eqn, moving)
    inputs = [DENSE] * len(eqn.invars) + [Form(Kind.ROWS)]
    is_linear = all(result.is_sparse for result in forms_in(program, inputs).results)
    return is_linear and _is_elementwise_program(program, shape)


def _differentiable(eqn: Eqn) -> list[int]:
    avals = [var.aval for var in eqn.invars]
    return [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]


def _as_function_of(eqn: Eqn, operands: Sequence[Any], moving: list[int]) -> Any:
    """`eqn` as a function of the operands at `moving`, with the others fixed."""

    def fun(*values: Array) -> list[Array]:
        given = dict(enumerate(operands)) | dict(zip(moving, values, strict=True))
        return compat.bind(eqn, list(given.values()))

    return fun


def _jvp_program(eqn: Eqn, moving: list[int]) -> Program:
    """From the operands and the tangents of those at `moving`, the results and their tangents."""

    def jvp(operands: list[Array], tangents: list[Array]) -> Any:
        fun = _as_function_of(eqn, operands, moving)
        return jax.jvp(fun, [operands[i] for i in moving], tangents)

    avals = [var.aval for var in eqn.invars]
    return trace(jvp, avals, [avals[i] for i in moving])[0]


def _vjp_program(eqn: Eqn, moving: list[int]) -> Program:
    """From the operands and the results' cotangents, the cotangents of the operands at `moving`."""

    def vjp(operands: list[Array], cotangents: list[Array]) -> Any:
        fun = _as_function_of(eqn, operands, moving)
        _, pullback = jax.vjp(fun, *(operands[i] for i in moving))
        return [jnp.asarray(cotangent) for cotangent in pullback(cotangents)]

    return trace(vjp, [var.aval for var in eqn.invars], [var.aval for var in eqn.outvars])[0]


def _with_its_jvp(eqn: Eqn, operands: Sequence[Any], shape: Shape) -> list[Array]:
    @jax.custom_jvp
    def fun(*operands: Array) -> list[Array]:
        return _run(compat.bodies(eqn)[0], operands, shape)

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        moving = [i for i in _differentiable(eqn) if not isinstance(tangents[i], SymbolicZero)]
        results = _run(_jvp_program(eqn, moving), [*primals, *(tangents[i] for i in moving)], shape)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    fun.defjvp(jvp, symbolic_zeros=True)
    return fun(*operands)


def _with_its_vjp(eqn: Eqn, operands: Sequence[Any], shape: Shape) -> list[Array]:
    @jax.custom_vjp
    def fun(*operands: Array) -> list[Array]:
        return _run(compat.bodies(eqn)[0], operands, shape)

    def backward(operands: Sequence[Array], cotangents: list[Array]) -> tuple[Array | None, ...]:
        moving = _differentiable(eqn)
        results = _run(_vjp_program(eqn, moving), [*operands, *cotangents], shape)
        by_position = dict(zip(moving, results, strict=True))
        return tuple(by_position.get(position) for position in range(len(operands)))

    fun.defvjp(lambda *operands: (fun(*operands), operands), backward)
    return fun(*operands)
