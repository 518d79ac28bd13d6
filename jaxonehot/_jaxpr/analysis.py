"""Learning something about every value of a program, through all of its control flow.

An analysis gives a rule for plain equations, and says what becomes of a finding where a value
crosses into or out of a body. The walks here do the rest. They join the branches of a `cond`, and
go round a loop until nothing changes.

Reading the constants of a program, and computing with them on the host.

How much memory a program needs for each example that `vmap` adds to it.
"""

import abc
import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.compat import Eqn, Program, bodies, program_of, while_body
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind, nest_of
from jaxonehot._jaxpr.interpreter import live_eqns

T = TypeVar("T")
Given = TypeVar("Given")


class Analysis(abc.ABC, Generic[T]):
    """What the walks in either direction need. `T` is the type of a finding."""

    @abc.abstractmethod
    def join(self, one: T, other: T) -> T:
        """What holds for a value that may be either."""

    @abc.abstractmethod
    def inward(self, finding: T, crossing: OperandKind, nest: HigherOrder, position: int) -> T:
        """The finding inside a body, from the one outside it."""

    @abc.abstractmethod
    def outward(self, finding: T, crossing: OperandKind, nest: HigherOrder, position: int) -> T:
        """The finding outside a body, from the one inside it."""

    def _through_bodies(
        self,
        nest: HigherOrder,
        starts: Sequence[T],
        crossings: tuple[list[OperandKind], list[OperandKind]],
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
class AbstractValues(Generic[T]):
    """What an analysis found in one program."""

    program: Program
    of_literal: Callable[[Any], T]
    enclosing: tuple[Eqn, ...] = ()
    """The equations in whose bodies the program stands, from the innermost outwards."""
    of_variables: dict[Any, T] = dataclasses.field(default_factory=dict)
    inside: dict[Eqn, dict[int, "AbstractValues[T]"]] = dataclasses.field(default_factory=dict)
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
    ) -> AbstractValues[T]:
        findings = AbstractValues(program, self.of_literal, enclosing)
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

    def _of_nest(
        self, nest: HigherOrder, operands: list[T], findings: AbstractValues[T]
    ) -> list[T]:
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
    def of_operands(self, eqn: Eqn, results: list[T], given: AbstractValues[Given]) -> list[T]:
        """The rule for an equation without bodies."""

    def walk(self, given: AbstractValues[Given], outputs: Sequence[T]) -> AbstractValues[T]:
        """The findings in the program that `given` describes."""
        program = given.program
        known: dict[Any, T] = collections.defaultdict(lambda: self.unused)
        findings = AbstractValues(program, lambda value: self.unused, given.enclosing, known)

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
        self,
        nest: HigherOrder,
        results: list[T],
        given: AbstractValues[Given],
        inside: dict[int, AbstractValues[T]],
    ) -> list[T]:
        """The findings for the operands of an equation with bodies."""

        def walk_body(number: int, outputs: list[T]) -> list[T]:
            inside[number] = self.walk(given.inside[nest.eqn][number], outputs)
            return inside[number].of(inside[number].program.invars)

        crossings = (nest.outputs, nest.inputs)
        carries = [(output, input_) for input_, output in nest.carries]
        inputs = self._through_bodies(nest, results, crossings, carries, walk_body)
        return [self.unused] * nest.first_input + inputs


LARGEST_READ = 2**24
"""A constant with more elements is not read, since that may copy it from a device."""

LARGEST_COMPUTED = 2**27
"""No constant with more elements is computed."""

KEEPING_VALUES = ("convert_element_type", "copy", "name", "pvary", "stop_gradient")

ON_THE_HOST: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(KEEPING_VALUES, lambda x: x),
    **dict.fromkeys(["add", "add_any"], np.add),
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "sign": np.sign},
    **{"max": np.maximum, "min": np.minimum, "sqrt": np.sqrt, "log1p": np.log1p, "tanh": np.tanh},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "empty2": lambda: 0,  # Any number will do for a residual of a branch that is not taken.
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", bool), jax.dtypes.extended)


def read_if_cheap(value: Any) -> np.ndarray | None:
    """The numbers of an array with at least one axis, if they are known and not too many."""
    if not is_readable(value) or not 0 < value.size <= LARGEST_READ:
        return None
    return np.asarray(jax.device_get(value))


def is_readable(value: Any) -> bool:
    if is_tracer(value) or is_key(value) or isinstance(value, jax.Ref):
        return False
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return False
    is_numeric = getattr(value, "dtype", jax.dtypes.float0) != jax.dtypes.float0
    return is_numeric and value.ndim > 0


def is_known_zero(value: Any) -> bool:
    """Whether `value` is one number that is known, and is 0."""
    is_known = isinstance(value, int | float | complex | np.ndarray | np.generic)
    return is_known and np.ndim(value) == 0 and value == 0


def on_the_host(eqn: Eqn, operands: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """The result of an elementwise equation, if all its operands are known."""
    arrays = [operand for operand in operands if operand is not None]
    if eqn.primitive.name not in ON_THE_HOST or len(arrays) < len(operands):
        return None
    dtype = eqn.outvars[0].aval.dtype
    is_complex = any(np.iscomplexobj(array) for array in arrays)
    if is_complex or np.broadcast(*arrays).size > LARGEST_COMPUTED:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(ON_THE_HOST[eqn.primitive.name](*arrays)).astype(dtype)


def fill_of_result(eqn: Eqn, fills: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """What an elementwise equation gives for these numbers. One that is not known is None."""
    name = eqn.primitive.name
    is_zero = [each is not None and not each for each in fills]
    if (name in ("mul", "and") and any(is_zero)) or (name == "div" and is_zero == [True, False]):
        return np.zeros((), eqn.outvars[0].aval.dtype)
    if name == "select_n":
        which, *cases = fills
        if which is not None:
            return cases[int(which)]
        return cases[0] if all(is_zero[1:]) else None
    return on_the_host(eqn, fills)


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
