"""Spelling out the calls and the control flow of a program, so that it is one list of equations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest, nest_of
from jaxonehot._jaxpr.interpreter import Step, interpret, plain_step

LONGEST_SCAN = 64
"""A longer `scan` stays as it is. Its unrolled form would take too long to compile."""


def inline(program: Program, is_wanted: Callable[[Eqn], bool]) -> Program:
    """`program`, with each call, `cond` and short `scan` that `is_wanted` replaced by its steps.

    A `cond` becomes a choice between the results of all its branches. A custom derivative is lost.
    """

    def step(eqn: Eqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "custom_linear_solve" and is_wanted(eqn):
            return _linear_solve(eqn, operands, step)
        if _can_expand(eqn) and is_wanted(eqn):
            return _call(eqn, compat.expansion(eqn), operands, step)
        nest = nest_of(eqn)
        if nest is None or not _can_inline(nest) or not is_wanted(eqn):
            return plain_step(eqn, operands)
        if eqn.primitive.name == "cond":
            return _choice(nest, operands, step)
        if eqn.primitive.name == "scan":
            return _unrolled(nest, operands, step)
        return _call(eqn, nest.bodies[0], operands, step)

    types = [var.aval for var in program.invars]
    return compat.program_of(jax.make_jaxpr(lambda *args: interpret(program, args, step))(*types))


def _can_expand(eqn: Eqn) -> bool:
    """A function such as `searchsorted` gives integers, and so has no derivative to lose."""
    if eqn.primitive.name != compat.HIGH_LEVEL_CALL:
        return False
    return all(jnp.issubdtype(var.aval.dtype, jnp.integer) for var in eqn.outvars)


def _can_inline(nest: Nest) -> bool:
    eqn = nest.eqn
    if eqn.primitive.name == "cond":
        return not eqn.effects
    if eqn.primitive.name == "scan":
        return 0 < eqn.params["length"] <= LONGEST_SCAN
    return Crossing.SHARDED not in nest.outputs


def _call(eqn: Eqn, body: Program, operands: list[Any], step: Step) -> list[Any]:
    # JAX caches a body, whose equations then name whoever called it first.
    eqns = [inner.replace(source_info=eqn.source_info) for inner in body.eqns]
    return interpret(body._replace(eqns=eqns), operands, step)


def _linear_solve(eqn: Eqn, operands: list[Any], step: Step) -> list[Any]:
    """The operands are the constants of four programs, of which one solves, and then `b`."""
    counts = eqn.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    args = operands[start : start + counts.solve] + operands[sum(counts) :]
    return _call(eqn, compat.program_of(eqn.params["jaxprs"].solve), args, step)


def _choice(nest: Nest, operands: list[Any], step: Step) -> list[Array]:
    index, *args = operands
    branches = [interpret(body, args, step) for body in nest.bodies]
    choices = [(index, *cases) for cases in zip(*branches, strict=True)]
    return [lax.select_n(*vary_like(choice, choice)) for choice in choices]


def _unrolled(nest: Nest, operands: list[Any], step: Step) -> list[Any]:
    turns = list(range(nest.eqn.params["length"]))
    if nest.eqn.params["reverse"]:
        turns.reverse()

    inputs = list(operands)
    outputs = {}
    for turn in turns:
        for position, crossing in enumerate(nest.inputs):
            if crossing is Crossing.STACKED:
                inputs[position] = lax.index_in_dim(operands[position], turn, keepdims=False)
        outputs[turn] = interpret(nest.bodies[0], inputs, step)
        for input_position, output_position in nest.carries:
            inputs[input_position] = outputs[turn][output_position]

    results = list(outputs[turns[-1]])
    for position, crossing in enumerate(nest.outputs):
        if crossing is Crossing.STACKED:
            results[position] = jnp.stack([outputs[turn][position] for turn in sorted(turns)])
    return results
