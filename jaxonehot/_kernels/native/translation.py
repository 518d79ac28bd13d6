"""Translating a row program's jaxpr into the core's instructions.

The core knows values of two sizes: a whole row, and one number for each row. It ignores shapes,
so a reshape costs nothing. To support another primitive, add a rule to `_RULES`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import live_eqns, variables
from jaxonehot._kernels.row_program import RowProgram

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
STORED = (*FLOATS, np.dtype(np.int32))
"""The dtypes of the tables that the core computes with."""

_MOST_INSTRUCTIONS = 1024


class Value(NamedTuple):
    """What one instruction gives, or one shared operand."""

    number: int
    size: int
    """Its elements for each row: 1, or as many as a row of the gradient has."""
    is_shared: bool = False


class Instruction(NamedTuple):
    op: str
    result: Value
    operands: tuple[Value, ...]
    table: int


class Code(NamedTuple):
    """A row program for the core."""

    instructions: Sequence[Instruction]
    prelude: Program
    """What is the same for all rows is left to XLA. From the row program's shared operands, this
    gives the vectors that `take` reads, and then the shared operands of the instructions."""
    num_vectors: int


class _Unsupported(Exception):
    """The core cannot run this program."""


def translate(program: RowProgram) -> Code | None:
    """The core's form of `program`, or None if it has none."""
    try:
        # The core computes only values, so it needs no custom derivatives.
        return _Translator(program.without_calls(keep_derivatives=False)).code()
    except _Unsupported:
        return None


class _Translator:
    def __init__(self, program: RowProgram) -> None:
        self._program = program
        self.width = program.jaxpr.invars[1].aval.size
        self._instructions: list[Instruction] = []
        self._values: dict[Any, Value] = {}
        self._shared: list[Any] = []
        self._vectors: list[Any] = []
        self._repeats: dict[Any, Any] = {}
        """For each shared row that only repeats a number, that number."""
        self.unrounded: dict[Value, Value] = {}
        """For each result of bfloat16 arithmetic, its value in float32."""

        row_id, gradient, *others = program.jaxpr.invars
        self._sources = {row_id: ("row_id", 0), gradient: ("gradient", 0)}
        for var, table in zip(others, program.reads, strict=False):
            self._sources[var] = "load", table

    def code(self) -> Code:
        jaxpr = self._program.jaxpr
        prelude = []
        for eqn in live_eqns(jaxpr):
            if eqn.effects:
                raise _Unsupported
            if any(map(self._differs_by_row, variables(eqn.invars))):
                self._translate(eqn)
                continue
            prelude.append(eqn)
            self._note_if_it_repeats(eqn)

        self._write_results()
        if len(self._instructions) > _MOST_INSTRUCTIONS:
            raise _Unsupported
        shared = jaxpr.invars[len(self._sources) :]
        needed = [*self._vectors, *self._shared]
        # With all the loads first, a GPU waits for them together.
        instructions = sorted(self._instructions, key=lambda each: bool(each.operands))
        return Code(
            instructions,
            Program(jaxpr.constvars, jaxpr.consts, shared, prelude, needed),
            len(self._vectors),
        )

    def _note_if_it_repeats(self, eqn: Eqn) -> None:
        """A number takes less of the cache than a row that repeats it."""
        if eqn.primitive.name not in ("broadcast_in_dim", "squeeze", "reshape"):
            return
        source = eqn.invars[0]
        if source.aval.size == 1:
            self._repeats[eqn.outvars[0]] = source
        elif not isinstance(source, Literal) and source in self._repeats:
            self._repeats[eqn.outvars[0]] = self._repeats[source]

    def _differs_by_row(self, var: Any) -> bool:
        is_known = var in self._values and not self._values[var].is_shared
        return is_known or var in self._sources

    def _translate(self, eqn: Eqn) -> None:
        if len(eqn.outvars) != 1:
            raise _Unsupported
        (result,) = eqn.outvars
        self._check(result)
        name = eqn.primitive.name
        if name in ("gather", "dynamic_slice"):
            self._values[result] = self._take(eqn)
        elif name in _RULES:
            self._values[result] = _RULES[name](self, eqn, *map(self.value_of, eqn.invars))
        else:
            raise _Unsupported

    def _take(self, eqn: Eqn) -> Value:
        """One entry of a vector that all rows share, at an index that each row has of its own."""
        vector, index, *_ = eqn.invars
        is_shared = not isinstance(vector, Literal) and not self._differs_by_row(vector)
        is_one_entry = vector.aval.ndim == index.aval.size == eqn.outvars[0].aval.size == 1
        fills = eqn.params.get("mode") == jax.lax.GatherScatterMode.FILL_OR_DROP
        if fills or not (is_shared and is_one_entry):
            raise _Unsupported
        if vector not in self._vectors:
            self._vectors.append(vector)
        indices = self.stretched(self.value_of(index), 1)
        return self.emit("take", indices, size=1, table=self._vectors.index(vector))

    def _write_results(self) -> None:
        """All the loads come before any store, since one table may be both read and written."""
        atoms = self._program.jaxpr.outvars
        results = [self.stretched(self.value_of(atom), atom.aval.size) for atom in atoms]
        stores = []
        for write, atom, value in zip(self._program.writes, atoms, results, strict=False):
            if write.adds:
                old = self.emit("load", size=value.size, table=write.table)
                value = self.emit("add" if _is_float(atom) else "int_add", old, value)
            stores.append((write.table, value))
        for table, value in stores:
            self.emit("store", value, table=table)
        if self._program.has_result:
            self.emit("result", results[-1])

    def _check(self, atom: Any) -> None:
        is_held = atom.aval.dtype in (*STORED, np.dtype(bool))
        if not is_held or atom.aval.size not in (1, self.width):
            raise _Unsupported

    def value_of(self, atom: Any) -> Value:
        """An operand is loaded, or taken from the prelude, when it is first needed."""
        self._check(atom)
        if isinstance(atom, Literal):
            return self._share(atom)
        if atom not in self._values:
            if atom in self._sources:
                op, table = self._sources[atom]
                self._values[atom] = self.emit(op, size=atom.aval.size, table=table)
            else:
                self._values[atom] = self._share(self._repeats.get(atom, atom))
        return self._values[atom]

    def _share(self, atom: Any) -> Value:
        self._shared.append(atom)
        return Value(len(self._shared) - 1, atom.aval.size, is_shared=True)

    def constant(self, number: float, dtype: Any = np.float32) -> Value:
        return self._share(Literal(np.array(number, dtype), jax.core.ShapedArray((), dtype)))

    def emit(self, op: str, *operands: Value, size: int | None = None, table: int = 0) -> Value:
        """Add an instruction. Without a `size` it is elementwise, and its operands broadcast."""
        if size is None:
            size = max(operand.size for operand in operands)
            operands = tuple(x if x.is_shared else self.stretched(x, size) for x in operands)
        result = Value(len(self._instructions), size)
        self._instructions.append(Instruction(op, result, operands, table))
        return result

    def stretched(self, value: Value, size: int) -> Value:
        """`value`, with `size` elements for each row in its register."""
        if value.size < size:
            return self.emit("broadcast", value, size=size)
        if value.is_shared and size == 1:
            return self.emit("int_or", value, value)  # This copies its bits to every row.
        return value


Translation = Callable[..., Value]
"""From the translator, an equation and the values of its operands, the value of its result. That
may be one number for each row where the equation gives a row that repeats it."""


def _is_float(atom: Any) -> bool:
    return atom.aval.dtype in FLOATS


def _rounded(code: _Translator, eqn: Eqn, value: Value) -> Value:
    """Arithmetic is done in float32, so a 16-bit result needs rounding."""
    dtype = eqn.outvars[0].aval.dtype
    if dtype not in (jnp.bfloat16, jnp.float16):
        return value
    rounded = code.emit(f"round_to_{dtype.name}", value)
    if dtype == jnp.bfloat16 and eqn.primitive.name != "convert_element_type":
        code.unrounded[rounded] = value
    return rounded


def _elementwise(
    on_floats: str | None, on_integers: str | None = None, swap: bool = False
) -> Translation:
    def rule(code: _Translator, eqn: Eqn, *operands: Value) -> Value:
        dtypes = {atom.aval.dtype for atom in eqn.invars}
        op = on_floats if _is_float(eqn.invars[0]) else on_integers
        makes_floats = _is_float(eqn.outvars[0]) and not _is_float(eqn.invars[0])
        if op is None or len(dtypes) > 1 or makes_floats:
            raise _Unsupported
        if swap:
            operands = operands[::-1]
        return _rounded(code, eqn, code.emit(op, *operands))

    return rule


def _same(code: _Translator, eqn: Eqn, x: Value) -> Value:
    """The elements stay in their order, or one of them is repeated."""
    order = eqn.params.get("broadcast_dimensions", ())
    if eqn.primitive.name == "reshape":
        order = eqn.params["dimensions"] or ()
    if list(order) != sorted(order):
        raise _Unsupported
    return x


def _transpose(code: _Translator, eqn: Eqn, x: Value) -> Value:
    shape = eqn.invars[0].aval.shape
    long_axes = [axis for axis in eqn.params["permutation"] if shape[axis] > 1]
    if long_axes != sorted(long_axes):
        raise _Unsupported
    return x


def _convert(code: _Translator, eqn: Eqn, x: Value) -> Value:
    source = eqn.invars[0]
    target = eqn.outvars[0]
    if target.aval.dtype == bool:
        op = "ne" if _is_float(source) else "int_ne"
        return code.emit(op, x, code.constant(0))
    if not _is_float(target):
        return code.emit("to_int", x) if _is_float(source) else x
    if not _is_float(source):
        x = code.emit("to_float", x)
    if target.aval.dtype == jnp.float32:
        # XLA does not round what it then widens, as in Adam with a bfloat16 momentum.
        return code.unrounded.get(x, x)
    return _rounded(code, eqn, x)


def _reduce_precision(code: _Translator, eqn: Eqn, x: Value) -> Value:
    is_to_bfloat16 = (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (8, 7)
    if not is_to_bfloat16 or eqn.invars[0].aval.dtype == jnp.float16:
        raise _Unsupported
    return code.emit("round_to_bfloat16", x)


def _round_at_random(code: _Translator, eqn: Eqn, *operands: Value) -> Value:
    return code.emit(f"round_at_random_to_{eqn.params['dtype'].name}", *operands)


def _square(code: _Translator, eqn: Eqn, x: Value) -> Value:
    return _elementwise("mul", "int_mul")(code, eqn, x, x)


def _integer_pow(code: _Translator, eqn: Eqn, x: Value) -> Value:
    """By repeated squaring, as JAX does it."""
    if not _is_float(eqn.invars[0]):
        raise _Unsupported
    exponent = eqn.params["y"]
    power = None
    for bit in range(abs(exponent).bit_length()):
        if bit > 0:
            x = code.emit("mul", x, x)
        if abs(exponent) >> bit & 1:
            power = x if power is None else code.emit("mul", power, x)
    if power is None:
        return code.stretched(code.constant(1), 1)
    if exponent < 0:
        power = code.emit("div", code.constant(1), power)
    return _rounded(code, eqn, power)


def _pow(code: _Translator, eqn: Eqn, base: Value, exponent: Value) -> Value:
    given = eqn.invars[1]
    if isinstance(given, Literal) and np.all(given.val == 0.5):
        # A root is much faster, and differs only at minus infinity.
        is_exception = code.emit("eq", base, code.constant(-np.inf))
        power = code.emit("select", is_exception, code.emit("sqrt", base), code.constant(np.inf))
        return _rounded(code, eqn, power)
    if not _is_float(given):
        exponent = code.emit("to_float", exponent)
    return _rounded(code, eqn, code.emit("pow", base, exponent))


def _logistic(code: _Translator, eqn: Eqn, x: Value) -> Value:
    one = code.constant(1)
    divisor = code.emit("add", one, code.emit("exp", code.emit("neg", x)))
    return _rounded(code, eqn, code.emit("div", one, divisor))


def _clamp(code: _Translator, eqn: Eqn, low: Value, x: Value, high: Value) -> Value:
    prefix = "" if _is_float(eqn.invars[0]) else "int_"
    return code.emit(f"{prefix}min", code.emit(f"{prefix}max", low, x), high)


def _not(code: _Translator, eqn: Eqn, x: Value) -> Value:
    all_bits = 1 if eqn.invars[0].aval.dtype == bool else -1
    return code.emit("int_xor", x, code.constant(all_bits, np.int32))


def _select(code: _Translator, eqn: Eqn, which: Value, *cases: Value) -> Value:
    if len(cases) != 2:
        raise _Unsupported
    return code.emit("select", which, *cases)


def _reduction(op: str) -> Translation:
    """A reduction of a whole row to one number."""

    def rule(code: _Translator, eqn: Eqn, x: Value) -> Value:
        source = eqn.invars[0].aval
        if source.size == eqn.outvars[0].aval.size:
            return x
        x = code.stretched(x, source.size)
        if source.dtype == bool:
            reduced = code.emit(op, code.emit("to_float", x), size=1)
            return code.emit("to_int", reduced)
        if source.dtype not in FLOATS:
            raise _Unsupported
        return _rounded(code, eqn, code.emit(op, x, size=1))

    return rule


_ON_FLOATS: Sequence[str] = (
    *("div", "neg", "abs", "sign", "sqrt", "rsqrt", "floor", "ceil", "is_finite"),
    *("exp", "expm1", "log", "log1p", "tanh"),
)
_ON_BOTH: Sequence[str] = "add", "sub", "mul", "max", "min", "eq", "ne", "lt", "le"
_KEEPING_ORDER: Sequence[str] = (
    *("reshape", "squeeze", "broadcast_in_dim"),
    *("copy", "name", "stop_gradient", "real", "optimization_barrier"),
)

_RULES: dict[str, Translation] = {
    **{name: _elementwise(name) for name in _ON_FLOATS},
    **{name: _elementwise(name, f"int_{name}") for name in _ON_BOTH},
    **{name: _elementwise(None, f"int_{name}") for name in ("and", "or", "xor")},
    **dict.fromkeys(_KEEPING_ORDER, _same),
    "add_any": _elementwise("add", "int_add"),
    "gt": _elementwise("lt", "int_lt", swap=True),
    "ge": _elementwise("le", "int_le", swap=True),
    "not": _not,
    "square": _square,
    "integer_pow": _integer_pow,
    "pow": _pow,
    "logistic": _logistic,
    "clamp": _clamp,
    "select_n": _select,
    "transpose": _transpose,
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
    "jaxonehot_round": _round_at_random,
    "reduce_sum": _reduction("reduce_sum"),
    "reduce_max": _reduction("reduce_max"),
    "reduce_min": _reduction("reduce_min"),
    "reduce_or": _reduction("reduce_max"),
    "reduce_and": _reduction("reduce_min"),
}
