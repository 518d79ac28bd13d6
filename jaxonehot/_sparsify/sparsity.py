"""The forward analysis: which values of a program are mostly zeros.

    classes = jnp.arange(n)                 # It counts along axis 0, and depends on no data.
    x = ids[:, None] == classes             # Its class axis is 1.
    y = jnp.concatenate([x, numbers], 1)    # So is this one's.
    z = jnp.zeros(shape).at[ids].add(rows)  # It is a sum of rows, along axis 0.

Each value gets an `Origin`, which answers two questions.

Is it a sum of rows? A scatter into zeros is one. So is the result of a linear operation on such
sums, unless it mixes all their rows. The rewrite may still have to build one, but a zero that is
found here is certain.

Is it made from a one-hot? This is a taint analysis, which follows a class axis through any
operation. Whether the value really is a one-hot shows when `one_hots.py` tries to match it. If it
is not, the user is told.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxonehot._encoding.array_methods import tag_p
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import AbstractValues, ForwardAnalysis, is_key, read_if_cheap
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind
from jaxonehot._jaxpr.gather_spec import gather_spec_of
from jaxonehot._jaxpr.primitives import Groups, axis_pairs, keeps_rows_apart, record_of
from jaxonehot._jaxpr.row_rules import are_static, is_known_less, is_map, shape_of
from jaxonehot._kernels import unpool_p
from jaxonehot._sparsify import constants

PSUMS = ("psum", "psum_invariant")

WRITES = {"scatter-add": (0, 2), "dynamic_update_slice": (0, 1), "pad": (1, 0)}
"""The transposes of reads, with the positions of what they write to and of what they write."""


# Sums of rows.


class Sparsity(NamedTuple):
    """A value that is zero outside some rows. None stands for a dense one."""

    axes: frozenset[int] = frozenset()
    """The axes along which those rows are chosen."""
    has_lookups: bool = False
    """Whether some of them were looked up, and not sliced."""


ZERO = Sparsity()
ROWS = Sparsity(frozenset([0]), has_lookups=True)


def of_sum(terms: Iterable[Sparsity | None]) -> Sparsity | None:
    """The sparsity of a sum, which is dense if any term is."""
    total = ZERO
    for term in terms:
        if term is None:
            return None
        total = Sparsity(total.axes | term.axes, total.has_lookups or term.has_lookups)
    return total


def linear_groups(eqn: Eqn) -> Groups:
    """The groups of operands in which `eqn` is linear, if its results could be cotangents."""
    groups = record_of(eqn).linear(eqn)
    if eqn.primitive.name in PSUMS and len(eqn.invars) == 1:
        is_over_devices = not any(isinstance(axis, int) for axis in eqn.params["axes"])
        groups = [(0,)] if is_over_devices and not eqn.params.get("axis_index_groups") else []
    is_float = lambda var: jnp.issubdtype(var.aval.dtype, jnp.inexact)
    return [
        group for group in groups if is_float(eqn.outvars[0]) and is_float(eqn.invars[group[0]])
    ]


def of_result(
    eqn: Eqn, operands: Sequence[Sparsity | None], number: int, class_axes: frozenset[int]
) -> Sparsity | None:
    """The sparsity of a result of `eqn`, whose `class_axes` come from those of a one-hot."""
    name = eqn.primitive.name
    # These three are transposes of lookups, and start a sum whatever their operands are.
    if eqn.primitive is unpool_p:
        return Sparsity(frozenset(range(eqn.params["mapped"] + 1)), has_lookups=True)
    if (name == "dot_general" and class_axes) or is_outer_product(eqn, class_axes):
        return Sparsity(class_axes, has_lookups=True)
    if name == "bcoo_dot_general" and _has_few_rows(eqn):
        return ROWS
    if all(operand is None for operand in operands):
        return None
    if name in ("convert_element_type", "broadcast_in_dim") and operands[0] == ZERO:
        return ZERO  # It may be an integer, as in `jnp.where(mask, x, 0)`.
    for group in linear_groups(eqn):
        if name in WRITES and (written := _of_write(eqn, operands)):
            return written
        if all(operands[position] is not None for position in group):
            return of_sum(_carried(eqn, operands[i], i, number) for i in group)
    return None


def if_static(found: Sparsity | None, eqn: Eqn, number: int) -> Sparsity | None:
    """What was `found` for a result of `eqn`, unless ids would count along a symbolic axis."""
    return found if found and are_static(shape_of(eqn.outvars[number]), found.axes) else None


def is_outer_product(eqn: Eqn, class_axes: frozenset[int]) -> bool:
    """Whether `eqn` is like `one_hot[..., None] * rows`, which puts each row at its id."""
    if eqn.primitive.name != "mul" or not class_axes:
        return False
    shape = eqn.outvars[0].aval.shape
    has_classes = lambda var: (
        var.aval.ndim and all(var.aval.shape[axis] != 1 for axis in class_axes)
    )
    return all(map(has_classes, eqn.invars)) and any(var.aval.shape != shape for var in eqn.invars)


def _has_few_rows(product: Eqn) -> bool:
    """Whether a sparse matrix makes a product with more rows than it has entries or columns."""
    _, indices, _ = product.invars
    ((summed, _), (batched, _)) = product.params["dimension_numbers"]
    shape = product.params["lhs_spinfo"].shape
    if len(shape) != 2 or indices.aval.shape[1:] != (2,) or len(summed) != 1 or batched:
        return False
    sizes = shape[summed[0]], indices.aval.shape[0]
    return all(is_known_less(size, shape[1 - summed[0]]) for size in sizes)


def mapped_sum(outer: HigherOrder, operands: Sequence[Sparsity | None]) -> int | None:
    """If `outer` is a map over the rows of one sum of rows, the position of that."""
    if not is_map(outer.eqn):
        return None
    stacked = [i for i, kind in enumerate(outer.inputs) if kind is OperandKind.STACKED]
    sums = [position for position in stacked if operands[position] == ROWS]
    return sums[0] if len(sums) == 1 else None


def _carried(eqn: Eqn, operand: Sparsity | None, position: int, number: int) -> Sparsity | None:
    """The sparsity that a linear equation hands on from one operand to a result."""
    if operand is None or operand == ZERO or eqn.primitive.name in PSUMS:
        return operand
    pairs = axis_pairs(eqn, position, number)
    axes = {
        axis for source, axis in pairs if source in operand.axes and keeps_rows_apart(eqn, axis)
    }
    return operand._replace(axes=frozenset(axes)) if axes else None


def _of_write(eqn: Eqn, operands: Sequence[Sparsity | None]) -> Sparsity | None:
    """The sparsity of a scatter or a padding that adds some rows to a sum of rows."""
    target, updates = (operands[position] for position in WRITES[eqn.primitive.name])
    adds = eqn.primitive.name == "scatter-add"
    if target is None or not (adds or target == ZERO):
        return None
    if eqn.primitive.name == "pad":
        if updates is not None and (updates.has_lookups or updates == ZERO):
            return None  # It only moves their rows.
        widths = eqn.params["padding_config"]
        grows = lambda width: any(is_known_less(0, size) for size in width)
        axes = [axis for axis, width in enumerate(widths) if grows(width)]
        before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        is_lookup = is_one_fixed_row(after, before)
    else:
        windows = gather_spec_of(eqn)
        assert windows is not None
        axes = list(windows.index_axes)
        is_lookup = True
    return of_sum([target, Sparsity(frozenset(axes), is_lookup)]) if axes else None


def is_one_fixed_row(table_shape: Sequence[int], slice_shape: Sequence[int]) -> bool:
    """`table[3]` is a lookup. A range of rows, a column, or an entry of a vector, is a slice."""
    return len(table_shape) > 1 and slice_shape[0] == 1 and table_shape[0] != 1


def inward(outside: Sparsity | None, kind: OperandKind) -> Sparsity | None:
    """The sparsity of an input of a body."""
    return (
        outside
        if kind in (OperandKind.INLINE, OperandKind.SHARED, OperandKind.ACCUMULATED)
        else None
    )


def outward(
    inside: Sparsity | None, kind: OperandKind, outer: HigherOrder, position: int
) -> Sparsity | None:
    """The sparsity of a result of an equation with bodies."""
    if inside is None or kind in (OperandKind.CUSTOM, OperandKind.CARRIED):
        return None
    if kind is OperandKind.STACKED and inside != ZERO:
        return inside._replace(axes=frozenset([0, *(axis + 1 for axis in inside.axes)]))
    if kind is OperandKind.SHARDED:
        # The terms of all devices can be joined only if the result is split along its rows alone.
        spec = outer.eqn.params["out_specs"][position]
        first_whole_axis = 1 if 0 in inside.axes or inside == ZERO else 0
        return None if any(tuple(spec)[first_whole_axis:]) or spec.unreduced else inside
    return inside


# The origin of each value.


AxisSet = frozenset[int]


class Origin(NamedTuple):
    """What one value is made from. The default is ordinary data."""

    is_fixed: bool = False
    """Whether it depends on no input, as `jnp.arange` and `jnp.zeros` do not."""
    counting_axes: AxisSet = frozenset()
    """If it is fixed, the axes along which it counts."""
    is_identity: bool = False
    """Whether it is made from `jnp.eye` alone."""
    class_axes: AxisSet = frozenset()
    """The axes that come from the classes of a one-hot."""
    measuring_axes: AxisSet = frozenset()
    """The axes along which it compares data with a count, as `ids[:, None] - classes` does."""
    fixed_columns: AxisSet = frozenset()
    """If it is the joined indices of a gather, those of its columns that are fixed."""
    sparsity: Sparsity | None = None
    """If it is zero or a sum of rows, which."""

    @property
    def is_zero(self) -> bool:
        return self.sparsity == ZERO


_DATA = Origin()
_FIXED = Origin(is_fixed=True)
_ZERO = Origin(is_fixed=True, sparsity=ZERO)

_MEASURING = ("sub", "lt", "le", "gt", "ge", "not", "convert_element_type", "broadcast_in_dim")
"""The primitives that compare data with a count, or hand such a result on."""


def of_known_array(value: Any) -> Origin:
    """An array from outside the function, such as one of `np.eye`, is known by its values."""
    array = read_if_cheap(value)
    if array is None:
        return _DATA
    if constants.is_count(array):
        return Origin(is_fixed=True, counting_axes=frozenset([0]))
    if constants.is_identity(array):
        return Origin(is_fixed=True, is_identity=True)
    if constants.is_one_hot(array):
        return Origin(class_axes=frozenset([array.ndim - 1]))
    return _FIXED if constants.is_blank(array) else _DATA


def of_computed_array(value: Any) -> Origin:
    """A loss that cannot be traced makes its one-hots before its program, as constants."""
    if constants.may_be_made_from_one_hot(value):
        return Origin(class_axes=frozenset(range(value.ndim)))
    return of_known_array(value)


def origins_in(
    program: Program,
    of_constant: Callable[[Any], Origin] = lambda value: _DATA,
    enclosing: tuple[Eqn, ...] = (),
) -> AbstractValues[Origin]:
    """The origin of each value of `program`. By default its constants are not read."""
    return _OriginAnalysis(of_constant).walk(program, [_DATA] * len(program.invars), enclosing)


def gives_zeros(program: Program, first_zero_input: int) -> bool:
    """Whether the results are zero if the last inputs are, by linear operations alone."""
    inputs = [_DATA] * first_zero_input + [_ZERO] * (len(program.invars) - first_zero_input)
    return all(
        x.is_zero for x in _OriginAnalysis(lambda value: _DATA).walk(program, inputs).results
    )


def sum_through_map(outer: HigherOrder, origins: AbstractValues[Origin]) -> int | None:
    """If `outer` is a map that need only run on the rows of a sum, the position of that."""
    if not all(result.sparsity == ROWS for result in origins.of(outer.eqn.outvars)):
        return None
    return mapped_sum(outer, [x.sparsity for x in origins.of(outer.eqn.invars)])


class _OriginAnalysis(ForwardAnalysis[Origin]):
    """`of_constant` gives the origin of an array that the program closes over."""

    def __init__(self, of_constant: Callable[[Any], Origin]) -> None:
        self._of_constant = of_constant

    def of_literal(self, value: Any) -> Origin:
        if np.ndim(value):
            return self.of_constant(value)
        return _ZERO if value == 0 else _FIXED

    def of_constant(self, value: Any) -> Origin:
        return self._of_constant(value)

    def of_results(self, eqn: Eqn, operands: list[Origin]) -> list[Origin]:
        name = eqn.primitive.name
        if name in compat.ONE_TO_ONE:
            return operands
        if name == "while":
            return self._of_while(eqn, operands)
        results = [_inherited(eqn, operands, result) for result in range(len(eqn.outvars))]
        if source := _SOURCES.get(name):
            results = [source(eqn, operands, results[0])]
        sparsities = [operand.sparsity for operand in operands]
        for number, result in enumerate(results):
            found = of_result(eqn, sparsities, number, result.class_axes)
            results[number] = result._replace(sparsity=if_static(found, eqn, number))
        return results

    def _of_higher_order(
        self, outer: HigherOrder, operands: list[Origin], found: AbstractValues[Origin]
    ) -> list[Origin]:
        results = super()._of_higher_order(outer, operands, found)
        position = mapped_sum(outer, [operand.sparsity for operand in operands])
        if position is None:
            return results
        # A map that takes each row of zeros to zeros keeps a sum of rows.
        inputs = [_ZERO if each == position else _DATA for each in range(len(operands))]
        if all(result.is_zero for result in self.walk(outer.bodies[0], inputs).results):
            return [result._replace(sparsity=ROWS) for result in results]
        return results

    def _of_while(self, eqn: Eqn, operands: list[Origin]) -> list[Origin]:
        """A `while` has no `HigherOrder`, but may build a one-hot. Its first turn shows that."""
        body, first_input = compat.while_body(eqn)
        results = self.walk(body, operands[first_input:]).results
        return [Origin(class_axes=result.class_axes) for result in results]

    def join(self, one: Origin, other: Origin) -> Origin:
        if one == other:
            return one
        either = of_sum([one.sparsity, other.sparsity])
        return Origin(class_axes=one.class_axes | other.class_axes, sparsity=either)

    def inward(
        self, abstract: Origin, kind: OperandKind, outer: HigherOrder, position: int
    ) -> Origin:
        inside = inward(abstract.sparsity, kind)
        if kind is OperandKind.STACKED:
            abstract = Origin(
                class_axes=frozenset(axis - 1 for axis in abstract.class_axes if axis)
            )
        return abstract._replace(sparsity=inside)

    def outward(
        self, abstract: Origin, kind: OperandKind, outer: HigherOrder, position: int
    ) -> Origin:
        outside = outward(abstract.sparsity, kind, outer, position)
        if kind is OperandKind.STACKED:
            abstract = Origin(class_axes=frozenset(axis + 1 for axis in abstract.class_axes))
        if kind in (OperandKind.CARRIED, OperandKind.ACCUMULATED):
            abstract = Origin(class_axes=abstract.class_axes)
        return abstract._replace(sparsity=if_static(outside, outer.eqn, position))


def _inherited(eqn: Eqn, operands: list[Origin], result: int) -> Origin:
    """What a result takes over from the operands, along the axes that lead to it."""

    def carried(axes_of: Callable[[Origin], AxisSet]) -> AxisSet:
        targets: set[int] = set()
        for position, axes in enumerate(map(axes_of, operands)):
            if axes:
                pairs = axis_pairs(eqn, position, result)
                targets.update(target for source, target in pairs if source in axes)
        return frozenset(targets)

    # Most equations end here, with no axes to follow.
    if operands and all(x in (_DATA, _FIXED, _ZERO) for x in operands):
        is_fixed = all(x.is_fixed for x in operands) and not is_key(eqn.outvars[result].aval)
        return _FIXED if is_fixed else _DATA
    class_axes = carried(lambda operand: operand.class_axes)
    counting_axes = carried(lambda operand: operand.counting_axes)

    # Random numbers are data, even if their seed is written in the loss.
    is_random = is_key(eqn.outvars[result].aval)
    if all(operand.is_fixed for operand in operands) and not is_random:
        is_identity = any(operand.is_identity for operand in operands)
        return Origin(True, counting_axes, is_identity, class_axes)
    if eqn.primitive.name not in _MEASURING:
        return Origin(class_axes=class_axes)
    measuring_axes = counting_axes | carried(lambda operand: operand.measuring_axes)
    return Origin(class_axes=class_axes, measuring_axes=measuring_axes)


# The equations that start a class axis, or a count.


def _with_classes(origin: Origin, axes: Iterable[int]) -> Origin:
    return origin._replace(class_axes=origin.class_axes | frozenset(axes))


def _iota(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    return result._replace(counting_axes=frozenset([eqn.params["dimension"]]))


def _equal(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`ids[:, None] == classes` or its negation, and the comparison of counts in `jnp.eye`."""
    for count, other in (operands, operands[::-1]):
        if count.counting_axes and not other.is_fixed:
            return _with_classes(result, count.counting_axes)
        if count.measuring_axes:
            return _with_classes(result, count.measuring_axes)

    # The classes vary where the ids are repeated. If both sides do that, either could be them.
    rank = eqn.outvars[0].aval.ndim
    left, right = (var.aval.shape or (1,) * rank for var in eqn.invars)
    only_left = [axis for axis in range(rank) if right[axis] == 1 and left[axis] not in (0, 1)]
    only_right = [axis for axis in range(rank) if left[axis] == 1 and right[axis] not in (0, 1)]
    both_are_data = not any(operand.is_fixed for operand in operands)
    if (only_left and only_right) or both_are_data:
        return _with_classes(result, only_left + only_right)
    return result._replace(is_identity=result.is_fixed and len(result.counting_axes) > 1)


def _distance(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`abs(x[:, None] - classes)`, which is then compared or made into a hat function."""
    return _with_classes(result, operands[0].measuring_axes)


def _between(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`(lower <= x[:, None]) & (x[:, None] < upper)`, which sorts `x` into bins."""
    left, right = operands
    return _with_classes(result, left.measuring_axes & right.measuring_axes)


def _gather(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`jnp.eye(n)[ids]`, and `x[:, order]` for a one-hot `x`."""
    numbers = eqn.params["dimension_numbers"]
    if operands[0].is_identity:
        return _with_classes(result, numbers.offset_dims)
    if numbers.offset_dims and operands[0].class_axes.intersection(numbers.collapsed_slice_dims):
        all_axes = frozenset(range(eqn.outvars[0].aval.ndim))
        return _with_classes(result, all_axes.difference(numbers.offset_dims))
    return result


def _dynamic_slice(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`jnp.eye(n)[id]`."""
    if not operands[0].is_identity:
        return result
    sizes = zip(eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape, strict=True)
    return _with_classes(result, (axis for axis, (old, new) in enumerate(sizes) if old == new))


def _writes_marks(target: Origin, updates: Origin, window_sizes: Iterable[int]) -> bool:
    """Whether a write puts single numbers, or fixed ones, into an array that holds no data."""
    return target.is_fixed and (updates.is_fixed or all(size == 1 for size in window_sizes))


def _scatter(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`jnp.zeros(shape).at[rows, ids].set(1)`."""
    numbers = eqn.params["dimension_numbers"]
    window_sizes = [eqn.invars[2].aval.shape[axis] for axis in numbers.update_window_dims]
    if not _writes_marks(operands[0], operands[2], window_sizes):
        return result
    return _with_classes(result, numbers.scatter_dims_to_operand_dims)


def _update_slice(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`lax.dynamic_update_index_in_dim(jnp.zeros(n), 1, id, 0)`."""
    window_sizes = eqn.invars[1].aval.shape
    if result.is_fixed or not _writes_marks(operands[0], operands[1], window_sizes):
        return result
    sizes = zip(eqn.invars[0].aval.shape, window_sizes, strict=True)
    return _with_classes(result, (axis for axis, (old, new) in enumerate(sizes) if new != old))


def _unpool(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """`x.sum(0)` and `x.T @ y`, for an encoding `x`."""
    return _with_classes(result, [eqn.params["mapped"]])


def _tagged(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    return Origin(class_axes=frozenset([eqn.outvars[0].aval.ndim - 1]))


def _joined(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    """JAX joins one column for each indexed axis into the indices of a gather."""
    if any(shape_of(var)[-1] != 1 for var in eqn.invars):
        return result
    return result._replace(fixed_columns=frozenset(i for i, x in enumerate(operands) if x.is_fixed))


def _sparse_to_dense(eqn: Eqn, operands: list[Origin], result: Origin) -> Origin:
    return _with_classes(result, range(eqn.outvars[0].aval.ndim))


_SOURCES: dict[str, Callable[[Eqn, list[Origin], Origin], Origin]] = {
    "iota": _iota,
    tag_p.name: _tagged,
    "concatenate": _joined,
    **dict.fromkeys(["eq", "ne"], _equal),
    "abs": _distance,
    "and": _between,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _update_slice,
    unpool_p.name: _unpool,
    **dict.fromkeys(["scatter", "scatter-add", "scatter-max"], _scatter),
    **dict.fromkeys(
        ["bcoo_todense", "bcsr_todense", "coo_todense", "csr_todense"], _sparse_to_dense
    ),
}
"""The primitives that can give their result more than it inherits."""
