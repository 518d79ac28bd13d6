"""Finding which values of a loss are made from a one-hot matrix, however it is spelled.

    classes = jnp.arange(n)                 # It counts along axis 0, and depends on no data.
    x = ids[:, None] == classes             # Its class axis is 1.
    y = jnp.concatenate([x, numbers], 1)    # So is this one's.

`onehots.py` rewrites the few spellings whose meaning is certain. This analysis only decides what a
user is warned of, so it follows a class axis through any operation.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.analysis import Findings, ForwardAnalysis
from jaxonehot._jaxpr.axes import axis_pairs
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import Crossing, Nest

Axes = frozenset[int]


class Origin(NamedTuple):
    """What one value is made from. The default is ordinary data."""

    is_fixed: bool = False
    """Whether it depends on no input, as `jnp.arange` and `jnp.zeros` do not."""
    counting_axes: Axes = frozenset()
    """If it is fixed, the axes along which it counts."""
    is_identity: bool = False
    """Whether it is made from `jnp.eye` alone."""
    class_axes: Axes = frozenset()
    """The axes that come from the classes of a one-hot."""


_DATA = Origin()
_FIXED = Origin(is_fixed=True)


def origins_in(program: Program, judges_constants: bool) -> Findings[Origin]:
    """The origin of each value of `program`.

    If the loss could not be traced, its one-hots were computed before the program was made. With
    `judges_constants`, they are recognised by their values.
    """
    return _Origins(judges_constants).walk(program, [_DATA] * len(program.invars))


class _Origins(ForwardAnalysis[Origin]):
    def __init__(self, judges_constants: bool) -> None:
        self._judges_constants = judges_constants

    def of_literal(self, value: Any) -> Origin:
        return self.of_constant(value) if np.ndim(value) else _FIXED

    def of_constant(self, value: Any) -> Origin:
        if self._judges_constants and _looks_one_hot(value):
            return Origin(class_axes=frozenset(range(value.ndim)))
        return _DATA

    def of_results(self, eqn: Eqn, operands: list[Origin]) -> list[Origin]:
        results = [_inherited(eqn, operands, result) for result in range(len(eqn.outvars))]
        if source := _SOURCES.get(eqn.primitive.name):
            return [source(eqn, operands, results[0])]
        return results

    def join(self, one: Origin, other: Origin) -> Origin:
        if one == other:
            return one
        return Origin(class_axes=one.class_axes | other.class_axes)

    def inward(self, finding: Origin, crossing: Crossing, nest: Nest, position: int) -> Origin:
        if crossing is Crossing.STACKED:
            return Origin(class_axes=frozenset(axis - 1 for axis in finding.class_axes if axis))
        return finding

    def outward(self, finding: Origin, crossing: Crossing, nest: Nest, position: int) -> Origin:
        if crossing is Crossing.STACKED:
            return Origin(class_axes=frozenset(axis + 1 for axis in finding.class_axes))
        if crossing is Crossing.CARRIED:
            return Origin(class_axes=finding.class_axes)
        return finding


def _looks_one_hot(value: Any) -> bool:
    """Whether the numbers in `value` are mostly zeros, or include both zeros and exact ones."""
    if is_tracer(value) or not getattr(value, "ndim", 0) or _is_key(value):
        return False
    value = np.asarray(value)
    zeros = np.count_nonzero(value == 0)
    if value.dtype == bool or zeros in (0, value.size):
        return False
    return bool(4 * zeros >= 3 * value.size or (value == 1).any())


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", bool), jax.dtypes.extended)


def _inherited(eqn: Eqn, operands: list[Origin], result: int) -> Origin:
    """What a result takes over from the operands, along the axes that lead to it."""
    counting_axes: set[int] = set()
    class_axes: set[int] = set()
    for position, operand in enumerate(operands):
        if operand.counting_axes or operand.class_axes:
            for source, target in axis_pairs(eqn, position, result):
                if source in operand.counting_axes:
                    counting_axes.add(target)
                if source in operand.class_axes:
                    class_axes.add(target)

    # Random numbers are data, even if their seed is written in the loss.
    if not all(operand.is_fixed for operand in operands) or _is_key(eqn.outvars[result].aval):
        return Origin(class_axes=frozenset(class_axes))
    is_identity = any(operand.is_identity for operand in operands)
    return Origin(True, frozenset(counting_axes), is_identity, frozenset(class_axes))


def _with_classes(origin: Origin, axes: Iterable[int]) -> Origin:
    return origin._replace(class_axes=origin.class_axes | frozenset(axes))


def _iota(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    return result._replace(counting_axes=frozenset([eqn.params["dimension"]]))


def _equal(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`ids[:, None] == classes`, and the comparison of two counts that makes `jnp.eye`."""
    for count, other in (operands, operands[::-1]):
        if count.counting_axes and not other.is_fixed:
            return _with_classes(result, count.counting_axes)

    # If each side varies where the other is repeated, either could be the classes.
    left, right = (var.aval.shape for var in eqn.invars)
    if left and right:
        only_left = [axis for axis, size in enumerate(left) if size > right[axis]]
        only_right = [axis for axis, size in enumerate(right) if size > left[axis]]
        if only_left and only_right:
            return _with_classes(result, only_left + only_right)
    return result._replace(is_identity=result.is_fixed and len(result.counting_axes) > 1)


def _gather(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`jnp.eye(n)[ids]`."""
    if not operands[0].is_identity:
        return result
    return _with_classes(result, eqn.params["dimension_numbers"].offset_dims)


def _scatter(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`jnp.zeros(shape).at[rows, ids].set(1)`, with one number for each index."""
    numbers = eqn.params["dimension_numbers"]
    updates = eqn.invars[2].aval
    writes_numbers = all(updates.shape[axis] == 1 for axis in numbers.update_window_dims)
    if not (operands[0].is_fixed and writes_numbers):
        return result
    return _with_classes(result, numbers.scatter_dims_to_operand_dims[-1:])


def _sparse_to_dense(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    return _with_classes(result, range(eqn.outvars[0].aval.ndim))


_SOURCES: dict[str, Callable[[Eqn, list[Origin], Origin], Origin]] = {
    "iota": _iota,
    "eq": _equal,
    "gather": _gather,
    **dict.fromkeys(["scatter", "scatter-add", "scatter-max"], _scatter),
    **dict.fromkeys(
        ["bcoo_todense", "bcsr_todense", "coo_todense", "csr_todense"], _sparse_to_dense
    ),
}
"""The primitives that can give their result more than it inherits."""
