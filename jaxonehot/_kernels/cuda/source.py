"""Writing a kernel in CUDA C++: one launch serves several tables, each with its own blocks.

This is SGD on two tables, less the text of `rows.cu`, and with their gradients cut short:

    extern "C" __global__ void jaxonehot_update(void* p0, ..., void* p7) {
      if (blockIdx.x < 512) { block = blockIdx.x - 0;   gradient = {4096, ...}; table0 = p6; }
      else                  { block = blockIdx.x - 512; gradient = {1024, ...}; table0 = p7; }
      const int index = block * 8 + threadIdx.x / kLanes;
      if (index >= count || !gradient.StartsARun(index)) return;
      const int id = gradient.IdAt(index);
      const auto v2 = LoadRow<Word>(table0, id);
      const Row v0 = gradient.SumOfRun(index);
      EACH(kShare, v1, op::mul(v0[i], Word(0xbc23d70aU)));
      EACH(kShare, v3, op::add(v2[i], v1[i]));
      StoreRow<Word>(table0, id, v3);
    }
"""

import functools
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxonehot._kernels.native.nvrtc import Launch
from jaxonehot._kernels.native.translation import FLOATS, Code, Instruction, Value

FAN_OUT = 32
"""How many terms a partial sum has."""

_THREADS = 128
_WARP = 32

_ELEMENTS = {np.dtype(jnp.bfloat16): "Bfloat16", np.dtype(jnp.float16): "Float16"}
_REDUCTIONS = {
    "reduce_sum": "Reduce<op::add>({}, 0)",
    "reduce_max": "Reduce<op::max>({}, Word(0xFF800000U).f)",
    "reduce_min": "Reduce<op::min>({}, Word(0x7F800000U).f)",
}


class Share(NamedTuple):
    """One table's share of a kernel."""

    size: int
    """How many values `index` takes. Each has `kLanes` threads."""
    variables: Mapping[str, str]
    """The value of each variable of the kernel, by its declaration."""


class KernelWriter:
    """A kernel that is being written, for rows of `width` and `levels` of partial sums."""

    def __init__(self, name: str, width: int, levels: int) -> None:
        self._name = name
        # A row is shared by the fewest threads that take it in one load each, rounded up to a power
        # of two. A row too wide for a warp takes several loads.
        vector = next(size for size in (4, 2, 1) if width % size == 0)
        self._lanes = min(1 << (width // vector - 1).bit_length(), _WARP)
        self._constants = {
            "kWidth": width,
            "kVector": vector,
            "kLanes": self._lanes,
            "kFanOut": FAN_OUT,
            "kLevels": levels,
        }
        self._operands: list[Array] = []
        self._numbers: dict[int, int] = {}
        self._results: list[jax.ShapeDtypeStruct] = []
        self._aliases: dict[int, int] = {}

    def operand(self, array: Array | None, element: str = "Word", offset: int = 0) -> str:
        """A pointer to read `array` through."""
        if array is None:
            return "nullptr"
        number = self._numbers.setdefault(id(array), len(self._operands))
        if number == len(self._operands):
            self._operands.append(array)
        return f"static_cast<{element}*>(operand{number}) + {offset}"

    def result(self, shape: tuple[int, ...], dtype: Any) -> str:
        """A pointer to the next result."""
        self._results.append(jax.ShapeDtypeStruct(shape, dtype))
        return f"result{len(self._results) - 1}"

    def changed(self, array: Array) -> str:
        """A pointer to the next result, which starts as `array`."""
        self._aliases[len(self._operands)] = len(self._results)
        self._operands.append(array)
        return self.result(array.shape, array.dtype)

    def finished(self, shares: Sequence[Share], body: str) -> Launch:
        """`body` runs for each `index` of each share. The shares must have the same variables."""
        # A chain of `if`s on the number of the block sets the variables to those of its table.
        rows_of_block = _THREADS // self._lanes
        lines = [f"{each};" for each in ("int block", "int count", *shares[0].variables)]
        first = 0
        for count, variables in shares:
            end = first + -(-count // rows_of_block)
            settings = {"int block": f"blockIdx.x - {first}", "int count": count, **variables}
            assignments = (f"{each.split()[-1]} = {value};" for each, value in settings.items())
            lines.append(f"if (blockIdx.x < {end}) {{ {' '.join(assignments)} }} else")
            first = end
        lines += [
            "return;",
            f"const int index = block * {rows_of_block} + threadIdx.x / kLanes;",
            "if (index >= count) return;",
            body,
        ]
        pointers = [f"void* operand{number}" for number in range(len(self._operands))]
        pointers += [f"void* result{number}" for number in range(len(self._results))]
        source = [
            *(f"constexpr int {name} = {value};" for name, value in self._constants.items()),
            _shared_text(),
            f'extern "C" __global__ void __launch_bounds__({_THREADS})',
            f"{self._name}({', '.join(pointers)}) {{",
            *lines,
            "}",
        ]
        arrays = self._operands, self._results, self._aliases
        return Launch("\n".join(source), self._name, first, _THREADS, *arrays)


@functools.cache
def _shared_text() -> str:
    return importlib.resources.files(__package__).joinpath("rows.cu").read_text()


def statements(code: Code, width: int, tables: Sequence[Any], result: Any) -> list[str]:
    """The body that runs `code`, given the types of its `tables` and of its `result`, if any.

    It uses the variables `gradient`, `table0`, `vector0` and so on, and `shared`, which holds the
    shared operands that are no literals, one after another. With a result, `index` is a place of
    the merged gradient, and there are `starts` and `results`. Otherwise it is a sorted position.
    """
    size_of = lambda value: "kShare" if value.size == width else "1"
    name_of = lambda value: f"{'s' if value.is_shared else 'v'}{value.number}"

    def access(kind: str, size: int, array: Any) -> str:
        return f"{kind}{'Row' if size == width else 'Number'}<{_ELEMENTS.get(array.dtype, 'Word')}>"

    lines = ["const int position = index;", "if (!gradient.StartsARun(position)) return;"]
    if result is not None:
        lines = [
            "const int position = starts ? starts[index] - gradient.first : index;",
            "if (position < 0 || gradient.IdAt(position) >= gradient.height)",
            f"  return {access('Store', result.size, result)}(results, index, {{}});",
        ]
    lines.append("const int id = gradient.IdAt(position);")

    offset = 0
    shared = code.prelude.outvars[code.num_vectors :]
    for number, atom in enumerate(shared):
        if isinstance(atom, Literal):
            is_float = cast(Any, atom.aval).dtype in FLOATS
            word = np.asarray(atom.val, np.float32 if is_float else np.int32)
            lines.append(f"EACH(1, s{number}, {word.view(np.uint32).item():#x}U);")
        elif atom.aval.size == 1:
            lines.append(f"EACH(1, s{number}, shared[{offset}]);")
            offset += 1
        else:
            lines.append(f"EACH(kShare, s{number}, shared[{offset} + min(Column(i), kWidth - 1)]);")
            offset += width

    def statement(op: str, value: Value, operands: tuple[Value, ...], table: int) -> str:
        name = name_of(value)
        names = list(map(name_of, operands))
        if op == "gradient":
            return f"const Row {name} = gradient.SumOfRun(position);"
        if op == "load":
            load = access("Load", value.size, tables[table])
            return f"const auto {name} = {load}(table{table}, id);"
        if op == "store":
            return f"{access('Store', value.size, tables[table])}(table{table}, id, {names[0]});"
        if op == "result":
            return f"{access('Store', value.size, result)}(results, index, {names[0]});"
        if op == "row_id":
            expression = "id"
        elif op == "take":
            last = code.prelude.outvars[table].aval.size - 1
            expression = f"vector{table}[max(0, min({names[0]}[0].i, {last}))]"
        elif op in _REDUCTIONS:
            expression = _REDUCTIONS[op].format(names[0])
        else:
            expression = f"op::{op}({', '.join(f'{each}[i]' for each in names)})"
        return f"EACH({size_of(value)}, {name}, {expression});"

    return lines + [statement(*each) for each in sorted(code.instructions, key=_is_no_load)]


def _is_no_load(instruction: Instruction) -> bool:
    """The old rows are asked for first, so that they arrive while the gradient is added up."""
    return instruction.op != "load"
