"""Finding a step's counters: the integers that it takes, and returns the same or counted on.

Adam's bias correction is a smooth function of such a counter, so it cannot jump while the step is
given the count that it returned. `Traced` checks just that, on the host. Any other way to correct
the bias needs a check in the compiled program, for which a GPU must wait for the host.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import KEEPING_VALUES
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import variables
from jaxonehot._jit.stages import body_of, carries_of

Counters = Mapping[Any, Var]
"""For each value that is a counter or has counted on from one, that counter."""

Known = Var | int | None
"""What is known of a value: the counter that it comes from, the integer that it is, or nothing."""


class ReturnedCount(NamedTuple):
    """What one call made of a counter. It is usually one result, but a metric may repeat it."""

    results: list[Array]
    values: Array
    """A copy of those, which outlives their donation."""

    def is_given_back(self, given: Any) -> bool:
        # Reading a value waits for the device, so that is left for a count that has been copied.
        if any(given is result for result in self.results):
            return True
        return not isinstance(given, ShapeDtypeStruct) and int(given) in self.values.tolist()


def counters_in(program: Program) -> dict[Var, Var]:
    """The `Counters` of a whole step."""
    found = counted_on(program, {var: var for var in program.invars if _is_one_integer(var)})
    returned = {found.get(var) for var in variables(program.outvars)}
    return {var: counter for var, counter in found.items() if counter in returned}


def counters_in_loop(loop: Eqn, body: Program, outside: Counters) -> dict[Var, Var]:
    """The `Counters` of the `body` of a loop, which come from `outside` and go back there."""
    first = len(loop.invars) - len(body.invars)
    starts = {
        body.invars[carry.operand - first]: outside[loop.outvars[carry.result]]
        for carry in carries_of(loop)
        if loop.outvars[carry.result] in outside
    }
    return counted_on(body, starts)


def counted_on(program: Program, starts: Counters) -> dict[Var, Var]:
    """`starts`, and the values of `program` that count on from them."""
    return {var: x for var, x in _followed(program, starts).items() if isinstance(x, Var)}


def _followed(program: Program, starts: Mapping[Var, Known]) -> dict[Var, Known]:
    known = dict(starts)
    for eqn in program.eqns:
        operands = _known_of(eqn.invars, known)
        if any(operands):
            known.update(zip(eqn.outvars, _known_of_results(eqn, operands), strict=False))
    return known


def _known_of_results(eqn: Eqn, operands: list[Known]) -> list[Known]:
    name = eqn.primitive.name
    if not any(map(_is_one_integer, eqn.outvars)):
        return []
    if name in compat.CALLS:
        return _through(compat.bodies(eqn)[0], operands)
    if name == "cond":
        branches = [_through(branch, operands[1:]) for branch in compat.bodies(eqn)]
        return [_the_one(set(cases)) for cases in zip(*branches, strict=True)]
    if carries := carries_of(eqn):
        body, _ = body_of(eqn)
        results = _through(body, operands[len(operands) - len(body.invars) :])
        return [_the_one({operands[carry.operand], results[carry.result]}) for carry in carries]
    if name == "add" and 1 in operands:
        return [x for x in operands if isinstance(x, Var)]
    if name == "select_n":
        # Optax stops counting at the largest integer.
        return [_the_one(set(operands[1:]) - {jnp.iinfo(eqn.outvars[0].aval.dtype).max})]
    return operands if name in (*KEEPING_VALUES, *compat.PLACEMENTS) else []


def _through(body: Program, operands: list[Known]) -> list[Known]:
    return _known_of(body.outvars, _followed(body, dict(zip(body.invars, operands, strict=True))))


def _known_of(atoms: Sequence[Any], known: Mapping[Var, Known]) -> list[Known]:
    def of(atom: Any) -> Known:
        if not isinstance(atom, Literal):
            return known.get(atom)
        return int(atom.val) if _is_one_integer(atom) else None

    return list(map(of, atoms))


def _the_one(cases: set[Known]) -> Known:
    return cases.pop() if len(cases) == 1 else None


def _is_one_integer(atom: Any) -> bool:
    return getattr(atom.aval, "shape", None) == () and jnp.issubdtype(atom.aval.dtype, jnp.integer)
