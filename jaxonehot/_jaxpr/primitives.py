"""One record for each primitive: how it treats rows, how it moves them, and what it is linear in.

All else follows from these. The optimizers run a primitive on one row by `row_wise`. A lookup moves
up through it by `move` or `row_wise`, and a sum of rows moves down through it if it is `linear`.

To teach the library a primitive, add one entry to `_RECORDS`. CONTRIBUTING.md has an example.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxonehot._jaxpr import compat, move_rules, row_rules
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.gather_spec import gather_spec_of
from jaxonehot._jaxpr.move_rules import MoveRule
from jaxonehot._jaxpr.row_rules import (
    RowRule,
    RowWise,
    axes_other_than,
    is_map,
    removes,
    shape_of,
    works_along,
)

Groups = list[tuple[int, ...]]
"""Each group lists the positions of some operands."""


def _by_shapes(eqn: Eqn, operand: int, result: int, axis: int) -> list[int]:
    """A guess at the source of an axis from shapes alone, which errs towards finding one."""
    before = shape_of(eqn.invars[operand])
    after = shape_of(eqn.outvars[result])
    if len(before) == len(after):
        return [axis]
    return [source for source, size in enumerate(before) if size == after[axis]]


class PrimitiveRecord(NamedTuple):
    """What is known about one primitive. A missing rule costs speed, and never a value."""

    row_wise: RowRule = lambda eqn, axis: None
    """How it treats each row alone, along an axis of its results."""
    move: MoveRule | None = None
    """Where an entry of its result comes from, if it moves rows or is too common to be traced."""
    linear: Callable[[Eqn], Groups] = lambda eqn: []
    """The groups of operands in which it is linear: both for a sum, either for a product."""
    only_copies: bool = False
    """Whether each entry of its results is an entry of an operand."""
    sources: Callable[[Eqn, int, int, int], list[int]] = _by_shapes
    """For an operand, a result and an axis that is not row-wise, the axes that this comes from."""


def record_of(eqn: Eqn) -> PrimitiveRecord:
    return _RECORDS.get(compat.operation_name(eqn), _UNKNOWN)


def is_known(eqn: Eqn) -> bool:
    """Whether a rule can judge `eqn`. If not, it may treat each row alone all the same."""
    if eqn.primitive.name == "scan":
        return is_map(eqn)
    return compat.operation_name(eqn) in _RECORDS


def row_wise(eqn: Eqn, axis: int) -> RowWise | None:
    """How `eqn` treats each row alone, if its results have their rows along `axis`."""
    if axis >= len(shape_of(eqn.outvars[0])):
        return None
    return record_of(eqn).row_wise(eqn, axis)


def keeps_rows_apart(eqn: Eqn, axis: int) -> bool:
    """Whether one place along `axis` of the results needs only some places of the operands."""
    return record_of(eqn).move is not None or row_wise(eqn, axis) is not None


def source_axes(eqn: Eqn, operand: int, result: int, axis: int) -> list[int]:
    """The axes of an operand that one axis of a result comes from. Both are given by position."""
    # The operands of a `while` are all that its body uses, and shapes would pair them by chance.
    if not shape_of(eqn.invars[operand]) or eqn.primitive.name == "while":
        return []
    if eqn.primitive.name in compat.ONE_TO_ONE:
        return [axis] if operand == result else []
    rule = row_wise(eqn, axis)
    if rule is None:
        return record_of(eqn).sources(eqn, operand, result, axis)
    source = rule.operand_axes[operand]
    return [] if source is None else [int(source)]


def axis_pairs(eqn: Eqn, operand: int, result: int = 0) -> list[tuple[int, int]]:
    """Each axis of an operand, with each axis of a result that comes from it.

    For `x @ w` these are `[(0, 0)]` for `x` and `[(1, 1)]` for `w`. Contracted axes lead nowhere.
    """
    targets = range(len(shape_of(eqn.outvars[result])))
    return [
        (source, axis) for axis in targets for source in source_axes(eqn, operand, result, axis)
    ]


# What a primitive is linear in.


def _in_first(eqn: Eqn) -> Groups:
    return [(0,)]


def _in_all(eqn: Eqn) -> Groups:
    return [tuple(range(len(eqn.invars)))]


def _in_either(eqn: Eqn) -> Groups:
    return [(position,) for position in (0, 1) if shape_of(eqn.invars[position])]


def _in_cases(eqn: Eqn) -> Groups:
    return [tuple(range(1, len(eqn.invars)))]


def _unless_it_fills(eqn: Eqn) -> Groups:
    """A gather that gives a fill other than 0 for an index out of bounds is not linear."""
    fills = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return [] if fills and eqn.params["fill_value"] != 0 else [(0,)]


# Where an axis comes from, if it is not row-wise.


def _reshape_sources(eqn: Eqn, operand: int, result: int, axis: int) -> list[int]:
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if not all(isinstance(size, int) for size in (*before, *after)):
        return []
    return next((old for old, new in move_rules.axis_groups(before, after) if axis in new), [])


def _gather_sources(eqn: Eqn, operand: int, result: int, axis: int) -> list[int]:
    windows = gather_spec_of(eqn)
    assert windows is not None
    offset_axes = windows.offset_axes.items()
    return [source for source, target in offset_axes if target == axis and operand == 0]


def _stack_sources(eqn: Eqn, operand: int, result: int, axis: int) -> list[int]:
    """The only axis of a `stack` that is not row-wise is the new one, which has no source."""
    return []


def _convolution_sources(eqn: Eqn, operand: int, result: int, axis: int) -> list[int]:
    """Each layout lists the batch axis (for the kernel, the outputs), the channels, then space."""
    image, kernel, output = eqn.params["dimension_numbers"]
    if operand:
        return [kernel[0]] if axis == output[1] else []
    return [image[place] for place in axes_other_than([1], len(image)) if output[place] == axis]


ELEMENTWISE = (
    *("abs", "neg", "sign", "add", "add_any", "sub", "mul", "div", "rem", "max", "min", "clamp"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erf_inv", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "lgamma", "digamma"),
    *("polygamma", "igamma", "igammac", "zeta", "bessel_i0e", "bessel_i1e"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "complex", "conj", "real", "imag"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "and", "or", "xor", "not", "select_n"),
    *("ceil", "floor", "round", "nextafter", "reduce_precision", "convert_element_type"),
    *("copy", "name", "stop_gradient"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical", "clz", "population_count"),
    *("eq_to", "le_to", "lt_to", "mulhi", "fma", "fmuladd", "stage"),
    *("log2", "log2p1", "exp2m1", "sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi"),
    *("atan2pi", "regularized_incomplete_beta"),
)
"""Their operands are scalars, or have the result's rank with axes of its size or of size 1."""

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
"""The reductions that may also run over the rows of a gradient, as a statistic."""

_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min")
_LINEAR_ALGEBRA = ("cholesky", "triangular_solve", "eigh", "svd", "qr", "lu")
_LINEAR_ELEMENTWISE = ("neg", "div", "conj", "real", "imag", "convert_element_type", "copy", "name")

_UNKNOWN = PrimitiveRecord()
_ELEMENTWISE = PrimitiveRecord(row_rules.elementwise, move_rules.elementwise)


def _copying(row_wise: RowRule, move: MoveRule, **fields: Callable[..., list]) -> PrimitiveRecord:
    """The record of a primitive that only copies entries of its operand, and so is linear."""
    return PrimitiveRecord(row_wise, move, _in_first, only_copies=True)._replace(**fields)  # type: ignore[arg-type]


_RECORDS: dict[str, PrimitiveRecord] = {
    # Those that compute each entry from the same entry of their operands.
    **dict.fromkeys(ELEMENTWISE, _ELEMENTWISE),
    **dict.fromkeys(_LINEAR_ELEMENTWISE, _ELEMENTWISE._replace(linear=_in_first)),
    **dict.fromkeys(["add", "add_any", "sub"], _ELEMENTWISE._replace(linear=_in_all)),
    "mul": _ELEMENTWISE._replace(linear=_in_either),
    "select_n": _ELEMENTWISE._replace(linear=_in_cases),
    "jaxonehot_round": PrimitiveRecord(row_rules.elementwise),
    "Frexp": PrimitiveRecord(row_rules.elementwise_function(jnp.frexp)),
    "Ldexp": PrimitiveRecord(row_rules.elementwise_function(jnp.ldexp)),
    "bitcast_convert_type": PrimitiveRecord(row_rules.bitcast),
    "iota": PrimitiveRecord(row_rules.iota, move_rules.iota),
    **dict.fromkeys(
        compat.PLACEMENTS, PrimitiveRecord(row_rules.placement, move_rules.placement, _in_first)
    ),
    **dict.fromkeys(compat.ONE_TO_ONE, PrimitiveRecord(row_rules.one_to_one, move_rules.placement)),
    # Those that only move entries.
    "broadcast_in_dim": _copying(row_rules.broadcast, move_rules.broadcast),
    "concatenate": _copying(works_along("dimension"), move_rules.concatenate, linear=_in_all),
    "dynamic_slice": _copying(row_rules.dynamic_slice, move_rules.gather),
    "gather": _copying(
        row_rules.gather, move_rules.gather, linear=_unless_it_fills, sources=_gather_sources
    ),
    "pad": PrimitiveRecord(row_rules.pad, move_rules.pad, _in_all),
    "reshape": _copying(row_rules.reshape, move_rules.reshape, sources=_reshape_sources),
    "rev": _copying(works_along("dimensions"), move_rules.flip),
    "slice": _copying(row_rules.static_slice, move_rules.static_slice),
    "split": _copying(works_along("axis"), move_rules.split),
    "squeeze": _copying(removes("dimensions"), move_rules.reshape),
    "stack": _copying(row_rules.stack, move_rules.stack, linear=_in_all, sources=_stack_sources),
    "tile": _copying(row_rules.tile, move_rules.tile),
    "transpose": _copying(row_rules.transpose, move_rules.transpose),
    "unstack": _copying(removes("axis"), move_rules.unstack),
    # Those that write to part of an array.
    **dict.fromkeys(row_rules.SCATTERS, PrimitiveRecord(row_rules.scatter)),
    "scatter": PrimitiveRecord(
        row_rules.scatter, linear=lambda eqn: [] if eqn.params["update_jaxpr"] else [(0, 2)]
    ),
    "scatter-add": PrimitiveRecord(row_rules.scatter, linear=lambda eqn: [(0, 2)]),
    "dynamic_update_slice": PrimitiveRecord(
        row_rules.dynamic_update_slice, linear=lambda eqn: [(0, 1)]
    ),
    # Those that mix entries along some axes.
    **dict.fromkeys([*REDUCTIONS, "reduce_prod", "reduce_xor"], PrimitiveRecord(removes("axes"))),
    "reduce_sum": PrimitiveRecord(removes("axes"), linear=_in_first),
    **dict.fromkeys(["argmax", "argmin"], PrimitiveRecord(removes("axes"))),
    "cumsum": PrimitiveRecord(works_along("axis"), linear=_in_first),
    **dict.fromkeys(
        ["cumprod", "cummax", "cummin", "cumlogsumexp"], PrimitiveRecord(works_along("axis"))
    ),
    "top_k": PrimitiveRecord(works_along("axis")),
    "approx_top_k": PrimitiveRecord(works_along("reduction_dimension")),
    "sort": PrimitiveRecord(works_along("dimension")),
    "dot_general": PrimitiveRecord(row_rules.dot, linear=_in_either),
    "conv_general_dilated": PrimitiveRecord(row_rules.convolution, sources=_convolution_sources),
    **dict.fromkeys(_WINDOWS, PrimitiveRecord(row_rules.window)),
    **dict.fromkeys(_LINEAR_ALGEBRA, PrimitiveRecord(row_rules.on_each_matrix)),
    "lu_pivots_to_permutation": PrimitiveRecord(row_rules.pivots),
    "tridiagonal_solve": PrimitiveRecord(row_rules.tridiagonal_solve, linear=lambda eqn: [(3,)]),
    "fft": PrimitiveRecord(row_rules.fft),
    "scan": PrimitiveRecord(row_rules.map_over_rows),
}
