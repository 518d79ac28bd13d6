"""What can be learnt about a program without running it.

Most of this file is abstract interpretation. An analysis gives each variable an *abstract value*,
such as "is zero" or "is only looked up". It has a rule for plain equations, and says what becomes
of an abstract value that enters or leaves a body. The walks here do the rest: they join the
branches of a `cond`, and go round a loop until nothing changes. To find what is zero in

    lax.scan(lambda total, x: (total + x, None), 0.0, xs)

the first pass through the body takes `total` to be zero, and finds that the next `total` is not.
The two are joined to "not zero", and a second pass with that changes nothing.

Constant folding on the host, and an estimate of a program's memory, follow at the end.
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
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind, as_higher_order
from jaxonehot._jaxpr.interpreter import live_eqns

T = TypeVar("T")
Given = TypeVar("Given")


class Analysis(abc.ABC, Generic[T]):
    """What the walks in either direction need. `T` is the type of an abstract value."""

    @abc.abstractmethod
    def join(self, one: T, other: T) -> T:
        """What holds for a value that may be either."""

    @abc.abstractmethod
    def inward(self, abstract: T, kind: OperandKind, outer: HigherOrder, position: int) -> T:
        """The abstract value inside a body, from the one outside it."""

    @abc.abstractmethod
    def outward(self, abstract: T, kind: OperandKind, outer: HigherOrder, position: int) -> T:
        """The abstract value outside a body, from the one inside it."""

    def _through_bodies(
        self,
        outer: HigherOrder,
        starts: Sequence[T],
        kinds: tuple[list[OperandKind], list[OperandKind]],
        carries: list[tuple[int, int]],
        walk_body: Callable[[int, list[T]], list[T]],
    ) -> list[T]:
        """From the abstract values where the walk arrives at `outer`, those on its far side.

        A forward walk arrives at the operands, and a backward one at the results. `kinds`
        describes the near side and then the far side, and so does each pair of positions in
        `carries`.
        """
        near_side, far_side = kinds
        starts = list(starts)

        def inside() -> list[T]:
            pairs = enumerate(zip(starts, near_side, strict=True))
            return [self.inward(x, kind, outer, i) for i, (x, kind) in pairs]

        while True:
            given = inside()
            ends = walk_body(0, given)
            for number in range(1, len(outer.bodies)):
                ends = list(map(self.join, ends, walk_body(number, given)))
            ends = [self.outward(end, far_side[i], outer, i) for i, end in enumerate(ends)]
            # What one turn of a loop ends with, the next one starts with.
            for near, far in carries:
                starts[near] = ends[far] = self.join(starts[near], ends[far])
            if not carries or inside() == given:
                return ends


@dataclasses.dataclass
class AbstractValues(Generic[T]):
    """The abstract value of each variable of one program, and of the programs inside it."""

    program: Program
    of_literal: Callable[[Any], T]
    enclosing: tuple[Eqn, ...] = ()
    """The equations in whose bodies the program stands, from the innermost outwards."""
    of_variables: dict[Any, T] = dataclasses.field(default_factory=dict)
    inside: dict[Eqn, dict[int, "AbstractValues[T]"]] = dataclasses.field(default_factory=dict)
    """For each equation with bodies, the abstract values in each of them."""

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
        """The abstract value for a value that is written in an equation."""

    @abc.abstractmethod
    def of_constant(self, value: Any) -> T:
        """The abstract value for an array that the program closes over, which may be traced."""

    @abc.abstractmethod
    def of_results(self, eqn: Eqn, operands: list[T]) -> list[T]:
        """The rule for an equation without bodies."""

    def walk(
        self, program: Program, inputs: Sequence[T], enclosing: tuple[Eqn, ...] = ()
    ) -> AbstractValues[T]:
        """The abstract values in `program`, from those of its inputs."""
        found = AbstractValues(program, self.of_literal, enclosing)
        known = found.of_variables
        known.update(zip(program.constvars, map(self.of_constant, program.consts), strict=True))
        known.update(zip(program.invars, inputs, strict=True))
        for eqn in live_eqns(program):
            operands = found.of(eqn.invars)
            if outer := as_higher_order(eqn):
                results = self._of_higher_order(outer, operands, found)
            else:
                results = self.of_results(eqn, operands)
            known.update(zip(eqn.outvars, results, strict=True))
        return found

    def _of_higher_order(
        self, outer: HigherOrder, operands: list[T], found: AbstractValues[T]
    ) -> list[T]:
        inside = found.inside.setdefault(outer.eqn, {})

        def walk_body(number: int, inputs: list[T]) -> list[T]:
            inside[number] = self.walk(outer.bodies[number], inputs, (outer.eqn, *found.enclosing))
            return inside[number].results

        starts = operands[outer.first_input :]
        kinds = (outer.inputs, outer.outputs)
        return self._through_bodies(outer, starts, kinds, outer.carries, walk_body)


class BackwardAnalysis(Analysis[T], Generic[T, Given]):
    """Finds what becomes of each value, from the outputs of a program to its inputs.

    Its rules may consult what a forward analysis found, whose abstract values are `Given`.
    """

    unused: T
    """The abstract value for a value that nothing reads."""

    @abc.abstractmethod
    def of_operands(self, eqn: Eqn, results: list[T], given: AbstractValues[Given]) -> list[T]:
        """The rule for an equation without bodies."""

    def walk(self, given: AbstractValues[Given], outputs: Sequence[T]) -> AbstractValues[T]:
        """The abstract values in the program that `given` describes."""
        program = given.program
        known: dict[Any, T] = collections.defaultdict(lambda: self.unused)
        found = AbstractValues(program, lambda value: self.unused, given.enclosing, known)

        def record(atoms: Sequence[Any], uses: Sequence[T]) -> None:
            for atom, use in zip(atoms, uses, strict=True):
                if not isinstance(atom, Literal):
                    # A variable with several uses must serve them all.
                    known[atom] = self.join(use, known[atom]) if atom in known else use

        record(program.outvars, outputs)
        for eqn in reversed(live_eqns(program)):
            results = found.of(eqn.outvars)
            if outer := as_higher_order(eqn):
                inside = found.inside.setdefault(eqn, {})
                record(eqn.invars, self.of_higher_order(outer, results, given, inside))
            else:
                record(eqn.invars, self.of_operands(eqn, results, given))
        return found

    def of_higher_order(
        self,
        outer: HigherOrder,
        results: list[T],
        given: AbstractValues[Given],
        inside: dict[int, AbstractValues[T]],
    ) -> list[T]:
        """The abstract values for the operands of an equation with bodies."""

        def walk_body(number: int, outputs: list[T]) -> list[T]:
            inside[number] = self.walk(given.inside[outer.eqn][number], outputs)
            return inside[number].of(inside[number].program.invars)

        kinds = (outer.outputs, outer.inputs)
        carries = [(output, input_) for input_, output in outer.carries]
        inputs = self._through_bodies(outer, results, kinds, carries, walk_body)
        return [self.unused] * outer.first_input + inputs


# Reading the constants of a program, and computing with them on the host.


LARGEST_READ = 2**24
"""A constant with more elements is not read, since that may copy it from a device."""

LARGEST_COMPUTED = 2**27
"""No constant with more elements is computed."""

KEEPING_VALUES = ("convert_element_type", "copy", "name", "pvary", "stop_gradient")
"""Primitives whose result has the numbers of their operand, up to a cast."""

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
"""NumPy's form of each elementwise primitive that is folded."""


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", bool), jax.dtypes.extended)


def read_if_cheap(value: Any) -> np.ndarray | None:
    """The numbers of an array with at least one axis, if they are known and not too many."""
    if not is_readable(value) or not 0 < value.size <= LARGEST_READ:
        return None
    return np.asarray(jax.device_get(value))


def is_readable(value: Any) -> bool:
    """Whether `value` is an array with at least one axis, whose numbers this process can read."""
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
    """The one number that an elementwise result is full of, if that is known.

    `fills` has the same for each operand, or None. Zero times anything counts as zero.
    """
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


# How much memory a program needs for each example that `vmap` adds to it.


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
