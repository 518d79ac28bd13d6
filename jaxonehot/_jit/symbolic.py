"""Running a row program on symbols, with a zero gradient.

Each value is a sum of terms, each with a `Scalar` for its factor. With Adam's two moments as the
variables 0 and 1, and `c` for the scalars that correct their bias:

    m = 0.9 * old_m + 0.1 * gradient       {Old(0): 0.9}
    v = 0.999 * old_v + ...                {Old(1): 0.999}
    divisor = sqrt(v / c) + 1e-8           {Root(1): a,  Unit(): 1e-8}
    step = m / divisor                     {Quotient(0, Inverse(1, a, 1e-8)): 0.9}

Any other value is `Opaque`. That does no harm if it is then multiplied by zero, as in RMSProp. To
teach `jit` another primitive, add a rule to `_RULES`.

A `Scalar` is a number that all the rows share, such as a rate. It has its value at this step, what
can be said of it at any step, and how it is made. For the factor of Adam's momentum under
`optax.apply_if_finite`, those are

    compute:  lambda shared: select(shared[0], 1.0, 0.9)
    options:  {1.0, 0.9}
    formula:  (choice, is_finite, 1.0, 0.9)
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Var

from jaxonehot._core.sharding import vary_like
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import has_bodies, inline
from jaxonehot._jaxpr.primitives import ELEMENTWISE
from jaxonehot._jit.counters import Counters, counted_on
from jaxonehot._optimizers import cache

# The numbers that all rows share.

Options = frozenset[float] | None
"""All the values that a number may take, or None if only the run will tell."""

_MOST_OPTIONS = 16


class ScalarFacts(NamedTuple):
    """What is known of a number when the step is traced."""

    options: Options
    formula: Hashable
    """Numbers with equal formulas are equal at every step."""
    counters: frozenset[Var] | None
    """If it is a smooth function of the step's counters alone, as a bias correction is, which."""

    @classmethod
    def of_result(
        cls,
        operation: Hashable,
        operands: Sequence["ScalarFacts"],
        options: Options,
        is_smooth: bool,
    ) -> "ScalarFacts":
        formula = operation, *(operand.formula for operand in operands)
        counters = _union([operand.counters for operand in operands]) if is_smooth else None
        return cls(options, formula, counters)


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A number that is computed from a row program's shared operands. Equal ones have one value."""

    compute: Callable[[Sequence[Array]], Any] = dataclasses.field(compare=False)
    facts: ScalarFacts

    @classmethod
    def of(cls, number: float) -> "Scalar":
        return cls(lambda shared: number, ScalarFacts(frozenset([number]), number, frozenset()))

    @classmethod
    def operand(cls, position: int, facts: ScalarFacts) -> "Scalar":
        return _folded(cls(lambda shared: _widened(jnp.reshape(shared[position], ())), facts))

    @property
    def options(self) -> Options:
        return self.facts.options

    @property
    def is_zero(self) -> bool:
        return self.options == {0}

    def __add__(self, other: "Scalar") -> "Scalar":
        return _combined(np.add, jnp.add, self, other)

    def __mul__(self, other: "Scalar") -> "Scalar":
        if self.is_zero or other.is_zero:
            return ZERO
        return _combined(np.multiply, jnp.multiply, self, other)

    def reciprocal(self) -> "Scalar":
        return _combined(np.reciprocal, jnp.reciprocal, self)

    def sqrt(self) -> "Scalar":
        return _combined(np.sqrt, jnp.sqrt, self)


ZERO = Scalar.of(0.0)
ONE = Scalar.of(1.0)
MINUS_ONE = Scalar.of(-1.0)


def choice(which: Scalar, cases: Sequence[Scalar]) -> Scalar:
    """`lax.select_n`. A case that is not chosen may be NaN."""

    def compute(shared: Sequence[Array]) -> Array:
        values = jnp.stack([case.compute(shared) for case in cases])
        return values[jnp.asarray(which.compute(shared), jnp.int32)]

    options = _union([case.options for case in cases])
    return _computed(compute, choice, [which, *cases], options, is_smooth=False)


def applied(eqn: Eqn, operands: Sequence[Scalar]) -> Scalar:
    """The result of an elementwise equation, each of whose operands repeats one number."""

    def compute(shared: Sequence[Array]) -> Array:
        pairs = zip(operands, eqn.invars, strict=True)
        values = [jnp.asarray(x.compute(shared), atom.aval.dtype) for x, atom in pairs]
        changed = {name: None for name in eqn.params if name == "sharding"}
        (result,) = compat.bind(eqn, vary_like(values, values), **changed)
        return _widened(result)

    options = _options_of(eqn, [operand.options for operand in operands])
    # Tables of any width have the same numbers, so the shapes are left out.
    dtypes = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    operation = cache.key_of_operation(eqn), *dtypes
    return _computed(compute, operation, operands, options, _is_smooth(eqn))


def facts_in(
    program: Program, opaque: Collection[Var], counters: Counters
) -> dict[Var, ScalarFacts]:
    """What is known of each variable. `opaque` ones depend on more than their equations show."""
    follows = {var: frozenset([x]) for var, x in counted_on(program, counters).items()}
    known = {var: ScalarFacts(None, var, follows.get(var)) for var in program.invars}
    for var, value in zip(program.constvars, program.consts, strict=True):
        known[var] = ScalarFacts(options_of_value(value), var, frozenset())

    def facts_of(atom: Any) -> ScalarFacts:
        if not isinstance(atom, Literal):
            return known[atom]
        formula = atom.aval, np.asarray(atom.val).tobytes()
        return ScalarFacts(options_of_value(atom.val), formula, frozenset())

    # The first variable with a formula stands for it, so that formulas stay shallow.
    firsts: dict[Hashable, Var] = {}
    for eqn in program.eqns:
        operands = list(map(facts_of, eqn.invars))
        options = _options_of(eqn, [x.options for x in operands]) if len(eqn.outvars) == 1 else None
        operation = cache.key_of_operation(eqn), *(var.aval for var in eqn.outvars)
        made = ScalarFacts.of_result(operation, operands, options, _is_smooth(eqn))
        for number, var in enumerate(eqn.outvars):
            first = firsts.setdefault((made.formula, number), var)
            facts = ScalarFacts(made.options, first, follows.get(var, made.counters))
            known[var] = ScalarFacts(None, var, None) if var in opaque else facts
    return known


def _is_smooth(eqn: Eqn) -> bool:
    return eqn.primitive.name in _SMOOTH and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)


def _computed(
    compute: Callable[..., Any],
    operation: Hashable,
    operands: Sequence[Scalar],
    options: Options,
    is_smooth: bool = True,
) -> Scalar:
    facts = ScalarFacts.of_result(
        operation, [operand.facts for operand in operands], options, is_smooth
    )
    return _folded(Scalar(compute, facts))


def options_of_value(value: Any) -> Options:
    if is_tracer(value) or np.size(value) != 1:
        return None
    dtype = jnp.result_type(value)
    if not any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_)):
        return None
    return frozenset([float(np.asarray(value).item())])


def _options_of(eqn: Eqn, operands: Sequence[Options]) -> Options:
    name = eqn.primitive.name
    if name == "select_n":
        return _union(operands[1:])
    if not operands or not jnp.issubdtype(getattr(eqn.outvars[0].aval, "dtype", int), jnp.floating):
        return None
    if name == "integer_pow":
        return _mapped(lambda x: np.power(x, eqn.params["y"]), operands)
    if name in KEEPING_VALUES:
        return operands[0]
    if name in _ON_THE_HOST:
        return _mapped(_ON_THE_HOST[name], operands)
    return None


KEEPING_VALUES = (
    *("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "reduce_precision"),
    *("copy", "name", "stop_gradient", "pvary"),
)
"""Primitives that change the shape or the precision of their operand, and nothing else."""

_SMOOTH = (
    *KEEPING_VALUES,
    *("add", "sub", "neg", "mul", "div", "pow", "integer_pow", "square", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p"),
)

_ON_THE_HOST: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sign", "square", "sqrt", "tanh", "add")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
}


def _combined(on_host: Callable[..., Any], on_device: Callable[..., Any], *xs: Scalar) -> Scalar:
    compute = lambda shared: on_device(*(x.compute(shared) for x in xs))
    return _computed(compute, on_host, xs, _mapped(on_host, [x.options for x in xs]))


def _folded(scalar: Scalar) -> Scalar:
    """A number with one option needs no computing, and keeps the host's precision."""
    if scalar.options is not None and len(scalar.options) == 1:
        return Scalar.of(*scalar.options)
    return scalar


def _mapped(fun: Callable[..., Any], operands: Sequence[Options]) -> Options:
    known = [options for options in operands if options is not None]
    if len(known) < len(operands):
        return None
    with np.errstate(all="ignore"):
        results = frozenset(float(fun(*values)) for values in itertools.product(*known))
    return results if len(results) <= _MOST_OPTIONS else None


def _union(cases: Sequence[frozenset[Any] | None]) -> frozenset[Any] | None:
    known = [case for case in cases if case is not None]
    if len(known) < len(cases):
        return None
    return frozenset().union(*known)


def _widened(value: Array) -> Array:
    """Products of 16-bit numbers are taken in float32, so that only their factors are rounded."""
    if jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4:
        return lax.convert_element_type(value, jnp.float32)
    return value


# Rows, as sums of terms.


@dataclasses.dataclass(frozen=True)
class Unit:
    """1, in every place of the row."""


@dataclasses.dataclass(frozen=True)
class Old:
    """The row of a variable before the step."""

    variable: int


@dataclasses.dataclass(frozen=True)
class Root:
    """`sqrt(Old(variable))`."""

    variable: int


@dataclasses.dataclass(frozen=True)
class Inverse:
    """`1 / (slope * Root(variable) + eps)`."""

    variable: int
    slope: Scalar
    eps: Scalar


@dataclasses.dataclass(frozen=True)
class Quotient:
    """`Old(variable) * inverse`."""

    variable: int
    inverse: Inverse


Term = Unit | Old | Root | Inverse | Quotient

Sum = Mapping[Term, Scalar]
"""The factor of each term. The empty sum is zero."""


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A value that is no such sum."""

    cause: Eqn | None = None
    """The equation at which it ceased to be one. It is None for an operand of the program."""
    terms: frozenset[Term] = frozenset()
    """Those of that equation's operands, from which an error can guess what the user meant."""


Value = Sum | Opaque


def evaluate(program: Program, operands: Sequence[Value]) -> list[Value]:
    """The results of `program`."""
    if any(map(has_bodies, program.eqns)):
        program = inline(program, lambda eqn: True)
    given = [*map(_of_array, program.consts), *operands]
    values = dict(zip([*program.constvars, *program.invars], given, strict=True))

    def read(atom: Any) -> Value:
        return _of_array(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in program.eqns:
        result = _result(eqn, [read(atom) for atom in eqn.invars])
        values.update(dict.fromkeys(eqn.outvars, result))
    return [read(atom) for atom in program.outvars]


def constant(scalar: Scalar) -> Sum:
    return _without_zeros({Unit(): scalar})


def added(one: Sum, other: Sum) -> Sum:
    total = dict(one)
    for term, factor in other.items():
        total[term] = total[term] + factor if term in total else factor
    return _without_zeros(total)


def scaled(value: Sum, scalar: Scalar) -> Sum:
    return _without_zeros({term: factor * scalar for term, factor in value.items()})


def _without_zeros(value: Sum) -> Sum:
    return {term: factor for term, factor in value.items() if not factor.is_zero}


def _of_array(array: Any) -> Value:
    options = options_of_value(array)
    if options is None:
        return Opaque()
    return constant(Scalar.of(*options))


def _as_scalar(value: Value) -> Scalar | None:
    """The number that `value` repeats, if that is all that it is."""
    if isinstance(value, Opaque) or value.keys() - {Unit()}:
        return None
    return value.get(Unit(), ZERO)


def _result(eqn: Eqn, operands: list[Value]) -> Value:
    name = eqn.primitive.name
    # An empty sum is zero, and these results are zero whatever an opaque operand holds.
    if name == "mul" and {} in operands:
        return {}
    if name == "div" and operands[0] == {}:
        return {}
    if name in _KEEPING_ZEROS and all(operand == {} for operand in operands):
        return {}
    if name == "select_n" and all(case == {} for case in operands[1:]):
        return {}

    sums = []
    for atom, operand in zip(eqn.invars, operands, strict=True):
        if isinstance(operand, Opaque):
            return operand if operand.cause else Opaque(eqn)
        # A variable that is spread over a larger row does not meet the others place by place.
        if _as_scalar(operand) is None and atom.aval.size != eqn.outvars[0].aval.size:
            return Opaque(eqn)
        sums.append(operand)

    numbers = [number for number in map(_as_scalar, sums) if number is not None]
    if len(numbers) == len(sums) and name in ELEMENTWISE:
        return constant(applied(eqn, numbers))
    result = _RULES[name](eqn, *sums) if name in _RULES else None
    if result is None:
        return Opaque(eqn, frozenset().union(*sums))
    return result


# The rules. Each gives None if its result is no sum of terms.


def _same(eqn: Eqn, value: Sum) -> Sum | None:
    reorders = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    is_float = jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
    if _as_scalar(value) is None and (reorders or not is_float):
        return None
    return value


def _product(eqn: Eqn, one: Sum, other: Sum) -> Sum | None:
    for left, right in (one, other), (other, one):
        if (scalar := _as_scalar(right)) is not None:
            return scaled(left, scalar)
        match list(left.items()), list(right.items()):
            case [(Old(variable), factor)], [(Inverse() as inverse, other_factor)]:
                return {Quotient(variable, inverse): factor * other_factor}
    return None


def _division(eqn: Eqn, numerator: Sum, divisor: Sum) -> Sum | None:
    if (scalar := _as_scalar(divisor)) is not None:
        return scaled(numerator, scalar.reciprocal())
    match [(term, factor) for term, factor in divisor.items() if term != Unit()]:
        case [(Root(variable), slope)]:
            inverse = Inverse(variable, slope, divisor.get(Unit(), ZERO))
            return _product(eqn, numerator, {inverse: ONE})
    return None


def _power(eqn: Eqn, value: Sum) -> Sum | None:
    return value if eqn.params["y"] == 1 else None


def _root(eqn: Eqn, value: Sum) -> Sum | None:
    match list(value.items()):
        case [(Old(variable), factor)]:
            return {Root(variable): factor.sqrt()}
    return None


def _choice(eqn: Eqn, which: Sum, *cases: Sum) -> Sum | None:
    index = _as_scalar(which)
    if index is None:
        return None
    terms = dict.fromkeys(term for case in cases for term in case)
    return {term: choice(index, [case.get(term, ZERO) for case in cases]) for term in terms}


_KEEPING_ZEROS = (
    *("reduce_sum", "reduce_max", "reduce_min", "cumsum", "transpose", "rev", "slice", "split"),
    *("concatenate", "stack", "unstack", "pad", "sort", "dot_general"),
)
"""Primitives that are not elementwise, and give zeros if all their operands are zeros."""

_RULES: dict[str, Callable[..., Sum | None]] = {
    **dict.fromkeys(KEEPING_VALUES, _same),
    **dict.fromkeys(["add", "add_any"], lambda eqn, one, other: added(one, other)),
    "sub": lambda eqn, one, other: added(one, scaled(other, MINUS_ONE)),
    "neg": lambda eqn, value: scaled(value, MINUS_ONE),
    "mul": _product,
    "div": _division,
    "integer_pow": _power,
    "sqrt": _root,
    "select_n": _choice,
}
