"""Turning a row program's instructions into the words that the C++ core runs.

The core takes a *tile* of rows at a time. It runs each *chain* of arithmetic on one *piece* of the
tile after another, and hands each result to the next instruction in the CPU's own registers. So a
program is quick if it has few instructions and few chains, and if its registers stay in the
first-level cache. `native/program.h` lists the instructions.

CUDA's compiler does all this itself, so CUDA is written from the instructions as they were.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from jaxonehot._kernels.native.translation import Code, Instruction, Value

# These three are the twins of constants in `native/vector/loops.h`.
_LANES = 16
_PIECE = 128
_MOST_TILE_ROWS = 128

_TILE_ELEMENTS = 2048
"""A tile has this many, unless one row is longer or the most rows are shorter."""

_COMMUTING = ("add", "mul", "mul_add")


def assemble(code: Code, width: int, op_numbers: Mapping[str, int]) -> np.ndarray:
    """The `Assembly` of `native/runner.h`, for whole rows of this `width`."""
    is_arithmetic = lambda step: op_numbers[step.op] >= op_numbers["add"]
    steps = _scheduled(_fused(code.instructions), is_arithmetic)
    kind_of = lambda step: step.result.size if is_arithmetic(step) else step.result
    chains = [list(chain) for _, chain in itertools.groupby(steps, kind_of)]

    registers = _Registers(width, steps)
    atoms = code.prelude.outvars[code.num_vectors :]
    shared = [Value(number, atom.aval.size, is_shared=True) for number, atom in enumerate(atoms)]
    shared_offsets = [registers.place(value, value.size == 1)[0] for value in shared]
    words = []
    for chain in chains:
        is_a_chain = is_arithmetic(chain[0])
        for step, fields in _chain_fields(_handed_on(chain), is_a_chain, registers):
            words += [op_numbers[step.op], step.table, step.result.size == 1, *fields]
    header = code.num_vectors, registers.num_words, registers.tile_rows, len(shared)
    return np.array([*header, *shared_offsets, *words], np.int32)


def _fused(steps: Sequence[Instruction]) -> list[Instruction]:
    """The same bits from fewer instructions. A sum takes in its product, and a `take` its sum."""
    uses = collections.Counter(value for step in steps for value in step.operands)
    makers = {step.result: step for step in steps if uses[step.result] == 1}
    absorbed = set()

    def maker_of(value: Value, op: str) -> Instruction | None:
        return makers[value] if value in makers and makers[value].op == op else None

    def with_its_operand(step: Instruction) -> Instruction:
        if step.op == "add":
            for term, other in step.operands, step.operands[::-1]:
                if product := maker_of(term, "mul"):
                    absorbed.add(term)
                    return step._replace(op="mul_add", operands=(*product.operands, other))
        index = maker_of(step.operands[0], "int_add") if step.op == "take" else None
        if index and index.operands[1].is_shared:
            absorbed.add(index.result)
            return step._replace(operands=index.operands)
        return step

    return [step for step in list(map(with_its_operand, steps)) if step.result not in absorbed]


def _scheduled(
    steps: list[Instruction], is_arithmetic: Callable[[Instruction], bool]
) -> list[Instruction]:
    """Whatever would break a chain on whole rows goes as early as its operands allow."""
    turns: dict[Value, int] = {}
    for step in steps:
        # The chains on whole rows have the odd turns.
        is_odd = is_arithmetic(step) and step.result.size > 1
        earliest = max((turns.get(value, 0) for value in step.operands), default=0)
        turns[step.result] = earliest + (earliest % 2 != is_odd)
    return sorted(steps, key=lambda step: turns[step.result])


def _handed_on(chain: list[Instruction]) -> list[Instruction]:
    """`chain`, with each result as the first operand of the next instruction where it can be."""
    steps = chain[:1]
    for previous, step in itertools.pairwise(chain):
        if step.op == "mul_add" and step.operands[2] == previous.result:
            step = step._replace(op="add_product", operands=step.operands[::-1])
        elif step.op in _COMMUTING and step.operands[1] == previous.result:
            first, second, *others = step.operands
            step = step._replace(operands=(second, first, *others))
        steps.append(step)
    return steps


class _Registers:
    """Gives each value a register, and uses that again once the value is dead."""

    def __init__(self, width: int, steps: Sequence[Instruction]) -> None:
        stride = 1 if width == 1 else _rounded_up(width, _LANES)
        self.tile_rows = min(max(_TILE_ELEMENTS // stride, 1), _MOST_TILE_ROWS)
        # One more vector keeps the registers from competing for the same sets of the cache.
        self._whole_length = _rounded_up(self.tile_rows * stride, _PIECE) + _LANES
        self.num_words = _PIECE
        self.uses_left = collections.Counter(value for step in steps for value in step.operands)
        self._places: dict[Value, tuple[int, int]] = {}
        self._kinds: dict[Value, tuple[int, bool]] = {}
        self._free: dict[tuple[int, bool], list[int]] = collections.defaultdict(list)

    def place(self, value: Value, is_one_piece: bool) -> tuple[int, int]:
        """A new `Register` of `native/program.h`: an offset and a mask."""
        length = _PIECE if is_one_piece or value.size == 1 else self._whole_length
        # Each piece writes all of a one-piece register, so no value of a whole tile may share it.
        self._kinds[value] = kind = length, is_one_piece
        if not self._free[kind]:
            self._free[kind].append(self.num_words)
            self.num_words += length
        self._places[value] = self._free[kind].pop(), 0 if is_one_piece else -1
        return self._places[value]

    def read(self, value: Value) -> tuple[int, int]:
        place = self._places.get(value, _UNUSED)
        self.uses_left[value] -= 1
        if not self.uses_left[value] and not value.is_shared and value in self._places:
            self._free[self._kinds[value]].append(place[0])
        return place


_UNUSED = 0, 0
"""The first register is never written, so an operand that is left out is zero."""


def _chain_fields(
    chain: list[Instruction], is_a_chain: bool, registers: _Registers
) -> Iterator[tuple[Instruction, list[int]]]:
    """Each instruction, and its fields from `chain_length` on."""
    uses_here = collections.Counter(value for step in chain for value in step.operands)
    for number, step in enumerate(chain):
        reads_a = number == 0 or step.operands[0] != chain[number - 1].result
        is_handed_on = any(x.operands[0] == step.result for x in chain[number + 1 : number + 2])
        num_uses = registers.uses_left[step.result]
        writes_out = num_uses > is_handed_on or not is_a_chain
        stays_here = is_a_chain and num_uses == uses_here[step.result]
        out = registers.place(step.result, stays_here) if writes_out else _UNUSED
        operands = [registers.read(value) for value in step.operands]
        operands += [_UNUSED] * (3 - len(operands))
        length = len(chain) - number if is_a_chain else 0
        yield step, [length, reads_a, writes_out, *out, *itertools.chain(*operands)]


def _rounded_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit
