"""Which axes of an equation's result come from which axes of an operand.

For `x @ w`, with shapes `(batch, in)` and `(in, out)`, the pairs of operand axis and result axis
are `[(0, 0)]` for `x` and `[(1, 1)]` for `w`. The contracted axes lead nowhere.

A primitive with no rule here is matched by its shapes. That errs towards finding a pair.
"""

import itertools
import operator
from collections.abc import Callable, Sequence

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn

Pairs = list[tuple[int, int]]
Shape = tuple[int, ...]


def axis_pairs(eqn: Eqn, operand: int, result: int = 0) -> Pairs:
    """The pairs of an axis of the operand and an axis of the result, each given by position."""
    name = eqn.primitive.name
    if name in compat.ONE_TO_ONE and operand != result:
        return []
    before = getattr(eqn.invars[operand].aval, "shape", ())
    after = getattr(eqn.outvars[result].aval, "shape", ())
    if not before or not after:
        return []
    return _RULES.get(name, _by_shapes)(eqn, operand, before, after)


def _by_shapes(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    if len(before) == len(after):
        return [(axis, axis) for axis in range(len(before))]
    candidates = itertools.product(range(len(before)), range(len(after)))
    return [(source, target) for source, target in candidates if before[source] == after[target]]


def _unless_broadcast(pairs: Pairs, before: Shape, after: Shape) -> Pairs:
    return [(source, target) for source, target in pairs if before[source] == after[target]]


def _elementwise(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    return _unless_broadcast([(axis, axis) for axis in range(len(before))], before, after)


def _broadcast(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    pairs = list(enumerate(map(int, eqn.params["broadcast_dimensions"])))
    return _unless_broadcast(pairs, before, after)


def _transpose(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    return [(int(source), target) for target, source in enumerate(eqn.params["permutation"])]


def _reshape(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    """An axis steps through a range of strides. Two axes are paired if their ranges overlap."""

    def strides(shape: Shape) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    return [
        (source, target)
        for source, (low, high) in enumerate(strides(before))
        for target, (other_low, other_high) in enumerate(strides(after))
        if max(low, other_low) < min(high, other_high)
    ]


def _others(count: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(count) if axis not in axes]


def _dropping(key: str) -> Callable[[Eqn, int, Shape, Shape], Pairs]:
    """The rule of a primitive that removes the axes in its parameter `key`."""

    def rule(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
        kept = _others(len(before), eqn.params[key])
        return [(source, target) for target, source in enumerate(kept)]

    return rule


def _dot(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    """The result has the batch axes, then the free axes of the left operand, then of the right."""
    contracted, batched = eqn.params["dimension_numbers"]
    free = _others(len(before), [*contracted[operand], *batched[operand]])
    first_free = len(after) - len(free) if operand else len(batched[operand])
    pairs = [(int(source), target) for target, source in enumerate(batched[operand])]
    return pairs + [(source, target) for target, source in enumerate(free, first_free)]


def _convolution(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    """Each layout lists the batch axis (for the kernel, the outputs), the channels, then space."""
    image, kernel, result = eqn.params["dimension_numbers"]
    if operand:
        return [(kernel[0], result[1])]
    return [(image[0], result[0]), *zip(image[2:], result[2:], strict=True)]


def _gather(eqn: Eqn, operand: int, before: Shape, after: Shape) -> Pairs:
    numbers = eqn.params["dimension_numbers"]
    if operand:
        return list(enumerate(_others(len(after), numbers.offset_dims)))
    dropped = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    return list(zip(_others(len(before), dropped), numbers.offset_dims, strict=True))


_REDUCTIONS = ["reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or"]

_RULES: dict[str, Callable[[Eqn, int, Shape, Shape], Pairs]] = {
    **dict.fromkeys(compat.ELEMENTWISE, _elementwise),
    **dict.fromkeys([*_REDUCTIONS, "argmax", "argmin"], _dropping("axes")),
    "squeeze": _dropping("dimensions"),
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "reshape": _reshape,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "while": lambda eqn, operand, before, after: [],
}
