"""The results of an equation that a pass holds back, and runs only if something needs them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr import compat, tracers
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import Step, Symbolic, as_part_of, interpret, plain_step, trace
from jaxonehot._jaxpr.rebuilding import rebuild
from jaxonehot._jaxpr.sources import body_as_called

LONGEST_CHAIN = 80
"""No more equations than this wait on each other, since running them takes Python's stack."""


class Held(Symbolic):
    """A value of a pass, which knows the trace that it belongs to."""

    aval: Any
    home: Any
    depth = 0


class Application:
    """An equation and its operands. It runs at most once."""

    def __init__(self, eqn: Eqn, args: list[Any], run: Step = plain_step) -> None:
        self.eqn = eqn
        self.args = args
        self._run = run
        held = [arg for arg in args if isinstance(arg, Held)]
        self.depth = 1 + max((arg.depth for arg in held), default=0)

        # What a loop does to a value from outside alone, such as slicing it, is done outside.
        depends_on_one = len(held) == 1 and not any(map(is_tracer, args))
        self.home = held[0].home if depends_on_one else tracers.current_trace()

    @functools.cached_property
    def results(self) -> Sequence[Array]:
        # Whoever asks may be inside a loop or a `vmap`, and the results must outlive that.
        with tracers.in_trace(self.home), as_part_of(self.eqn):
            return self._run(self.eqn, self.args)


class Pending(Held):
    """One result of an `Application`."""

    def __init__(self, application: Application, number: int = 0) -> None:
        self.application = application
        self.number = number
        self.eqn = application.eqn
        self.args = application.args
        self.aval = self.eqn.outvars[number].aval
        self.home = application.home
        self.depth = application.depth

    def build(self) -> Array:
        return self.application.results[self.number]


def can_wait(eqn: Eqn, args: Sequence[Any]) -> bool:
    """Whether `eqn` only computes arrays of numbers, none of them empty."""
    if eqn.effects or any(isinstance(x, Held) and x.depth >= LONGEST_CHAIN for x in args):
        return False
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return False
    if any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in avals):
        return False
    return all(0 not in var.aval.shape for var in eqn.outvars)


def entered(eqn: Eqn, args: list[Any], step: Step) -> list[Any]:
    """The results of an equation with bodies, each of whose equations is done by `step`."""

    def run(number: int, body: Program, inputs: list[Any]) -> list[Any]:
        if eqn.primitive.name in compat.CALLS:
            body = body_as_called(eqn, body)
        return interpret(body, inputs, step)

    return rebuild(eqn, args, run)


def slicer_of(value: Held, step: Step) -> Callable[[Array], Any] | None:
    """A `Symbolic.slicer`, which takes an entry by the rules of `step`."""
    if not value.aval.shape or not value.aval.shape[0]:
        return None

    def index(array: Array, number: Array) -> Array:
        return lax.dynamic_index_in_dim(array, number, keepdims=False, allow_negative_indices=False)

    def entry(number: Array) -> Any:
        program, _ = trace(index, value.aval, number)
        return interpret(program, [value, number], step)[0]

    return entry
