"""Spelling out the calls and the control flow of a program, so that it is one list of equations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import Step, interpret, plain_step

LONGEST_SCAN = 64
"""A longer `scan` stays as it is. Its unrolled form would take too long to compile."""


def inline(program: Program, is_wanted: Callable[[Eqn], bool]) -> Program:
    """`program`, with each call, `cond` and short `scan` that `is_wanted` replaced by its steps.

    A `cond` becomes a choice between the results of all its branches. A custom derivative is lost.
    """

    def step(eqn: Eqn, operands: list[Any]) -> list[Any]:
        spell_out = _rule_for(eqn)
        if spell_out is None or not is_wanted(eqn):
            return plain_step(eqn, operands)
        return spell_out(eqn, operands, step)

    types = [var.aval for var in program.invars]
    return compat.program_of(jax.make_jaxpr(lambda *args: interpret(program, args, step))(*types))


def _rule_for(eqn: Eqn) -> Callable[[Eqn, list[Any], Step], list[Any]] | None:
    name = eqn.primitive.name
    if name in (*compat.CALLS, *compat.CUSTOM_CALLS, *compat.CHECKPOINTS):
        return _call
    if name == "cond" and not eqn.effects:
        return _cond
    if name == "scan" and 0 < eqn.params["length"] <= LONGEST_SCAN:
        return _scan
    if name == "custom_linear_solve":
        return _linear_solve
    return None


def _call(eqn: Eqn, operands: list[Any], step: Step) -> list[Any]:
    (body,) = compat.bodies(eqn)
    return _run_in_place_of(eqn, body, operands, step)


def _linear_solve(eqn: Eqn, operands: list[Any], step: Step) -> list[Any]:
    """The operands are the constants of four programs, of which one solves, and then `b`."""
    counts = eqn.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    args = operands[start : start + counts.solve] + operands[sum(counts) :]
    return _run_in_place_of(eqn, compat.program_of(eqn.params["jaxprs"].solve), args, step)


def _run_in_place_of(eqn: Eqn, body: Program, operands: list[Any], step: Step) -> list[Any]:
    # JAX caches a body, whose equations then name whoever called it first.
    eqns = [inner.replace(source_info=eqn.source_info) for inner in body.eqns]
    return interpret(body._replace(eqns=eqns), operands, step)


def _cond(eqn: Eqn, operands: list[Any], step: Step) -> list[Array]:
    index, *args = operands
    branches = [interpret(body, args, step) for body in compat.bodies(eqn)]
    choices = [(index, *cases) for cases in zip(*branches, strict=True)]
    return [lax.select_n(*vary_like(choice, choice)) for choice in choices]


def _scan(eqn: Eqn, operands: list[Any], step: Step) -> list[Any]:
    (body,) = compat.bodies(eqn)
    num_consts, num_carried = compat.scan_counts(eqn)
    consts = operands[:num_consts]
    carried = operands[num_consts : num_consts + num_carried]
    scanned = operands[num_consts + num_carried :]

    turns = range(eqn.params["length"])
    outputs = {}
    for turn in reversed(turns) if eqn.params["reverse"] else turns:
        slices = [lax.index_in_dim(array, turn, keepdims=False) for array in scanned]
        results = interpret(body, [*consts, *carried, *slices], step)
        carried = results[:num_carried]
        outputs[turn] = results[num_carried:]

    each_output = zip(*(outputs[turn] for turn in turns), strict=True)
    return [*carried, *map(jnp.stack, each_output)]
