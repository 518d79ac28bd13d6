"""How much memory a program needs for each example that `vmap` adds to it."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxonehot._jaxpr.compat import Eqn, Program, bodies, program_of, while_body


def dependent_bytes(jaxpr: Any) -> int:
    """The size of all values that depend on the inputs, as if none were fused away or freed.

    The body of a loop counts once.
    """
    program = program_of(jaxpr)
    return _bytes(program, [True] * len(program.invars))


def _bytes(program: Program, depends: Sequence[bool]) -> int:
    dependent = {var for var, flag in zip(program.invars, depends, strict=True) if flag}
    total = 0
    for eqn in program.eqns:
        flags = [not isinstance(var, Literal) and var in dependent for var in eqn.invars]
        if any(flags):
            dependent.update(eqn.outvars)
            # A lookup or a scatter makes a value for each of its ids, on the way to its result.
            ids = [var for var in eqn.invars if _is_integer(var.aval)]
            own = sum(_size(var.aval) for var in (*eqn.outvars, *ids))
            total += max(own, _inside(eqn, flags))
    return total


def _inside(eqn: Eqn, flags: list[bool]) -> int:
    programs = [while_body(eqn)[0]] if eqn.primitive.name == "while" else bodies(eqn)
    # A body takes the last operands. Those before them are for the condition.
    sizes = (_bytes(body, flags[len(flags) - len(body.invars) :]) for body in programs)
    return max(sizes, default=0)


def _is_integer(aval: Any) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.integer)


def _size(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0
