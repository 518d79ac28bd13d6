"""Learning something about every value of a program, through all of its control flow.

An analysis gives a rule for plain equations, and says what becomes of a finding where a value
crosses into or out of a body. The walks here do the rest. They join the branches of a `cond`, and
go round a loop until nothing changes.
"""

import abc
import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import Literal

from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest, nest_of
from jaxonehot._jaxpr.interpreter import live_eqns

T = TypeVar("T")
Given = TypeVar("Given")


class Analysis(abc.ABC, Generic[T]):
    """What the walks in either direction need. `T` is the type of a finding."""

    @abc.abstractmethod
    def join(self, one: T, other: T) -> T:
        """What holds for a value that may be either."""

    @abc.abstractmethod
    def inward(self, finding: T, crossing: Crossing, nest: Nest, position: int) -> T:
        """The finding inside a body, from the one outside it."""

    @abc.abstractmethod
    def outward(self, finding: T, crossing: Crossing, nest: Nest, position: int) -> T:
        """The finding outside a body, from the one inside it."""

    def _through_bodies(
        self,
        nest: Nest,
        starts: Sequence[T],
        crossings: tuple[list[Crossing], list[Crossing]],
        carries: list[tuple[int, int]],
        walk_body: Callable[[int, list[T]], list[T]],
    ) -> list[T]:
        """From the findings on the side of `nest` where the walk arrives, those on its far side."""
        near_side, far_side = crossings
        starts = list(starts)

        def inside() -> list[T]:
            pairs = enumerate(zip(starts, near_side, strict=True))
            return [self.inward(x, crossing, nest, i) for i, (x, crossing) in pairs]

        while True:
            given = inside()
            ends = walk_body(0, given)
            for number in range(1, len(nest.bodies)):
                ends = list(map(self.join, ends, walk_body(number, given)))
            ends = [self.outward(end, far_side[i], nest, i) for i, end in enumerate(ends)]
            for near, far in carries:
                starts[near] = ends[far] = self.join(starts[near], ends[far])
            if not carries or inside() == given:
                return ends


@dataclasses.dataclass
class Findings(Generic[T]):
    """What an analysis found in one program."""

    program: Program
    of_literal: Callable[[Any], T]
    enclosing: tuple[Eqn, ...] = ()
    """The equations in whose bodies the program stands, from the innermost outwards."""
    of_variables: dict[Any, T] = dataclasses.field(default_factory=dict)
    inside: dict[Eqn, dict[int, "Findings[T]"]] = dataclasses.field(default_factory=dict)
    """For each equation with bodies, the findings in each of them."""

    def of(self, atoms: Sequence[Any]) -> list[T]:
        return [
            self.of_literal(atom.val) if isinstance(atom, Literal) else self.of_variables[atom]
            for atom in atoms
        ]

    @property
    def results(self) -> list[T]:
        return self.of(self.program.outvars)


class ForwardAnalysis(Analysis[T]):
    """Finds what each value is made of, from the inputs of a program to its outputs."""

    @abc.abstractmethod
    def of_literal(self, value: Any) -> T:
        """The finding for a value that is written in an equation."""

    @abc.abstractmethod
    def of_constant(self, value: Any) -> T:
        """The finding for an array that the program closes over, which may be traced."""

    @abc.abstractmethod
    def of_results(self, eqn: Eqn, operands: list[T]) -> list[T]:
        """The rule for an equation without bodies."""

    def walk(
        self, program: Program, inputs: Sequence[T], enclosing: tuple[Eqn, ...] = ()
    ) -> Findings[T]:
        findings = Findings(program, self.of_literal, enclosing)
        known = findings.of_variables
        known.update(zip(program.constvars, map(self.of_constant, program.consts), strict=True))
        known.update(zip(program.invars, inputs, strict=True))
        for eqn in live_eqns(program):
            operands = findings.of(eqn.invars)
            if nest := nest_of(eqn):
                results = self._of_nest(nest, operands, findings)
            else:
                results = self.of_results(eqn, operands)
            known.update(zip(eqn.outvars, results, strict=True))
        return findings

    def _of_nest(self, nest: Nest, operands: list[T], findings: Findings[T]) -> list[T]:
        inside = findings.inside.setdefault(nest.eqn, {})

        def walk_body(number: int, inputs: list[T]) -> list[T]:
            inside[number] = self.walk(nest.bodies[number], inputs, (nest.eqn, *findings.enclosing))
            return inside[number].results

        starts = operands[nest.first_input :]
        crossings = (nest.inputs, nest.outputs)
        return self._through_bodies(nest, starts, crossings, nest.carries, walk_body)


class BackwardAnalysis(Analysis[T], Generic[T, Given]):
    """Finds what becomes of each value, from the outputs of a program to its inputs.

    Its rules may consult what a forward analysis found, whose findings have the type `Given`.
    """

    unused: T
    """The finding for a value that nothing reads."""

    @abc.abstractmethod
    def of_operands(self, eqn: Eqn, results: list[T], given: Findings[Given]) -> list[T]:
        """The rule for an equation without bodies."""

    def walk(self, given: Findings[Given], outputs: Sequence[T]) -> Findings[T]:
        """The findings in the program that `given` describes."""
        program = given.program
        known: dict[Any, T] = collections.defaultdict(lambda: self.unused)
        findings = Findings(program, lambda value: self.unused, given.enclosing, known)

        def record(atoms: Sequence[Any], uses: Sequence[T]) -> None:
            for atom, use in zip(atoms, uses, strict=True):
                if not isinstance(atom, Literal):
                    known[atom] = self.join(use, known[atom]) if atom in known else use

        record(program.outvars, outputs)
        for eqn in reversed(live_eqns(program)):
            results = findings.of(eqn.outvars)
            if nest := nest_of(eqn):
                inside = findings.inside.setdefault(eqn, {})
                record(eqn.invars, self.of_nest(nest, results, given, inside))
            else:
                record(eqn.invars, self.of_operands(eqn, results, given))
        return findings

    def of_nest(
        self, nest: Nest, results: list[T], given: Findings[Given], inside: dict[int, Findings[T]]
    ) -> list[T]:
        """The findings for the operands of an equation with bodies."""

        def walk_body(number: int, outputs: list[T]) -> list[T]:
            inside[number] = self.walk(given.inside[nest.eqn][number], outputs)
            return inside[number].of(inside[number].program.invars)

        crossings = (nest.outputs, nest.inputs)
        carries = [(output, input_) for input_, output in nest.carries]
        inputs = self._through_bodies(nest, results, crossings, carries, walk_body)
        return [self.unused] * nest.first_input + inputs
