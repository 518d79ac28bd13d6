"""The instructions that the core runs, and the choice of their registers.

`native/program.h` lists the instructions and has an example.

Joining some of the core's instructions, each of which is a pass over its registers.

    t = mul x y;      add t z      becomes    mul_add x y z
    t = broadcast n;  mul x t      becomes    scale_and_shift x n -0

Each gives the same bits as those that it replaces. CUDA's compiler does this itself, so its source
is written from the instructions as they were.
"""

import collections
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxonehot._jaxpr.compat import Program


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


def encode(code: Code, op_numbers: Mapping[str, int]) -> tuple[np.ndarray, int]:
    """The instructions as the core reads them, and how many registers they need.

    A register is used again as soon as its value is dead, so that all of them stay in the cache.
    One that has held a number for each row takes no whole rows, which would fill more of that.
    """
    last_use = {value: step for step in code.instructions for value in step.operands}
    num_registers = len(code.prelude.outvars) - code.num_vectors
    registers: dict[Value, int] = {}
    free_by_size: dict[int, list[int]] = collections.defaultdict(list)
    fields = []
    for step in code.instructions:
        free = free_by_size[step.result.size]
        if not free:
            free.append(num_registers)
            num_registers += 1
        out = registers[step.result] = free.pop()

        operands = [x.number if x.is_shared else registers[x] for x in step.operands]
        operands += [0] * (3 - len(operands))
        fields.append([op_numbers[step.op], out, *operands, step.table, step.result.size == 1])

        for value in dict.fromkeys([step.result, *step.operands]):
            if not value.is_shared and last_use.get(value, step) is step:
                free_by_size[value.size].append(registers[value])
    return np.array(fields, np.int32).ravel(), num_registers


def fused(code: Code) -> Code:
    """`code` in fewer instructions."""
    count = len(code.prelude.outvars) - code.num_vectors
    # Adding minus zero changes nothing, not even the sign of a zero.
    constants = np.array([1, -1, -0.0], np.float32)
    one, minus_one, nothing = (Value(count + n, 1, is_shared=True) for n in range(len(constants)))
    literals = [Literal(x, jax.core.ShapedArray((), x.dtype)) for x in constants]
    prelude = code.prelude._replace(outvars=[*code.prelude.outvars, *literals])

    numbers = {x.result: x.operands[0] for x in code.instructions if x.op == "broadcast"}

    def without_broadcast(step: Instruction) -> Instruction:
        if step.op not in ("add", "sub", "mul"):
            return step
        first, second = step.operands
        if second in numbers and step.op != "sub":
            first, second = second, first
        if first not in numbers:
            return step
        number = numbers[first]
        factors = {"add": (one, number), "sub": (minus_one, number), "mul": (number, nothing)}
        return step._replace(op="scale_and_shift", operands=(second, *factors[step.op]))

    steps = _live(list(map(without_broadcast, code.instructions)))
    uses = Counter(value for step in steps for value in step.operands)
    products = {x.result: x.operands for x in steps if x.op == "mul" and uses[x.result] == 1}

    def with_its_product(step: Instruction) -> Instruction:
        if step.op == "add":
            for term, other in step.operands, step.operands[::-1]:
                if term in products:
                    return step._replace(op="mul_add", operands=(*products[term], other))
        return step

    return Code(_live(list(map(with_its_product, steps))), prelude, code.num_vectors)


def _live(steps: list[Instruction]) -> list[Instruction]:
    used = {value for step in steps for value in step.operands}
    return [x for x in steps if x.result in used or x.op not in ("broadcast", "mul")]
