"""How one value of a program is used: by which lookups, or whole and by which line.

A `Use` is the abstract value of `use_analysis.py`, and holds a `Lookup` for each way in which
entries of the value are chosen. In `(A @ B)[ids]` the gather picks along axis 0 of the product.
That axis comes from `A`, so rows of `A` are looked up, and none of `B`.

The rules here say which operations look an operand up, how far back such a lookup can be followed,
and which operations the rewrite then holds back.
"""

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import has_bodies
from jaxonehot._jaxpr.custom_derivatives import row_wise
from jaxonehot._jaxpr.gather_spec import gather_spec_of
from jaxonehot._jaxpr.primitives import (
    ELEMENTWISE,
    is_known,
    keeps_rows_apart,
    record_of,
    source_axes,
)
from jaxonehot._jaxpr.row_rules import axes_other_than, moves_between_devices, shape_of, size_of
from jaxonehot._jaxpr.sources import Site
from jaxonehot._kernels import pool_p
from jaxonehot._sparsify.sparsity import AxisSet, Origin, is_one_fixed_row
from jaxonehot._sparsify.thunks import can_wait, is_empty


class LookupKind(enum.IntEnum):
    """What chooses the entries."""

    SLICE = 0
    """A fixed range. That alone does not make an array a table."""
    FIXED = 1
    """A fixed row, as in `table[3]`, or a diagonal."""
    IDS = 2
    """Indices that may depend on data."""


class Lookup(NamedTuple):
    """Some entries of a value are chosen, and that use needs no others."""

    axes: AxisSet
    kind: LookupKind = LookupKind.IDS
    is_direct: bool = True
    """Whether it reads this value itself, or a transformation of the same size.

    Under `sparse=True` a dense gradient is then an error. For any other lookup it is a warning.
    """
    is_plain: bool = True
    """Whether it is in normal form as it stands."""
    has_gradient: bool = False
    """Whether the loss is differentiable in the entries that it reads."""
    is_in_custom_rule: bool = False
    """Whether someone's own rule gives its derivative, which then need not pick anything."""
    has_spare_axis: bool = False
    """Whether it also chose among copies of this value, or along an axis that has one place here.

    A padded grid is made of such pieces. The slice that cut one out gives the axis back.
    """


class WholeUse(NamedTuple):
    """An operation through which the loss depends on all of a value."""

    site: Site
    is_certain: bool
    """If not, it is someone's own rule or a product with a one-hot, and may yet be a lookup."""


def most_blame(*blames: WholeUse | None) -> WholeUse | None:
    """The first that is certain, or else the first."""
    return max(filter(None, blames), key=lambda blame: blame.is_certain, default=None)


class Read(NamedTuple):
    """An operation that picks from a value, and how many numbers it gives."""

    site: Site
    size: int


class Use(NamedTuple):
    """All that is done with one value. The default is nothing."""

    lookups: frozenset[Lookup] = frozenset()
    """The lookups that come down to it, whether or not they can be pushed all the way."""
    largest_read: Read | None = None
    """Of the operations that make those lookups, the one with the largest result."""
    is_whole: bool = False
    """Whether something needs all of it."""
    has_other_gradient: bool = False
    """Whether a gradient reaches it in any way other than through `lookups`."""
    blame: WholeUse | None = None
    """The operation that a user is told about if its gradient is dense."""
    is_inspected: bool = False
    """Whether a rule asks how it is made, as one does of the one-hot in a product."""
    as_rows: bool = False
    """Whether it is to be kept as a sum of rows, if it is one."""

    @property
    def has_gradient(self) -> bool:
        return self.has_other_gradient or any(lookup.has_gradient for lookup in self.lookups)

    @property
    def has_ids(self) -> bool:
        return any(lookup.kind is LookupKind.IDS for lookup in self.lookups)

    @property
    def is_looked_up(self) -> bool:
        return any(lookup.kind is not LookupKind.SLICE for lookup in self.lookups)

    @property
    def is_only_looked_up(self) -> bool:
        return self.is_looked_up and not self.is_whole

    @property
    def is_certainly_dense(self) -> bool:
        return self.blame is not None and self.blame.is_certain

    def reads_less_than(self, size: int) -> bool:
        """Whether each read gives fewer than `size` numbers. A permutation does not."""
        return self.largest_read is not None and self.largest_read.size < size

    def goes_beyond(self, lookup: Lookup) -> bool:
        """Whether the loss also takes every entry along some axis on which `lookup` chooses."""
        others = (other for other in self.lookups if other.has_gradient)
        return self.has_other_gradient or any(lookup.axes - other.axes for other in others)

    def join(self, other: "Use") -> "Use":
        reads = filter(None, (self.largest_read, other.largest_read))
        return Use(
            self.lookups | other.lookups,
            max(reads, key=lambda read: read.size, default=None),
            self.is_whole or other.is_whole,
            self.has_other_gradient or other.has_other_gradient,
            most_blame(self.blame, other.blame),
            self.is_inspected or other.is_inspected,
            self.as_rows or other.as_rows,
        )


UNUSED = Use()
RESULT = Use(is_whole=True)
"""The use of a result that is returned."""
LOSS = Use(is_whole=True, has_other_gradient=True)
"""The use of a result that is also differentiated."""


def joined(uses: Iterable[Use]) -> Use:
    total = UNUSED
    for use in uses:
        total = use if total is UNUSED else total.join(use)
    return total


# Operations that read only what they pick.


def lookup_made_by(eqn: Eqn, origins: list[Origin]) -> Lookup | None:
    """How `eqn` looks up its first operand, if it does."""
    name = eqn.primitive.name
    if eqn.primitive is pool_p:
        return Lookup(frozenset(range(eqn.params["mapped"] + 1)))
    if name == "slice":
        before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        axes = frozenset(axis for axis, size in enumerate(before) if size != after[axis])
        return Lookup(
            axes, LookupKind.FIXED if is_one_fixed_row(before, after) else LookupKind.SLICE
        )
    if name in ("gather", "dynamic_slice"):
        windows = gather_spec_of(eqn)
        assert windows is not None
        is_diagonal = name == "gather" and origins[1].is_fixed and len(windows.cut_axes) > 1
        return Lookup(
            frozenset(windows.index_axes), LookupKind.FIXED if is_diagonal else LookupKind.IDS
        )
    return None


def fixed_axes_of(eqn: Eqn, origins: list[Origin]) -> AxisSet:
    """The axes on which the windows of a read start at a place that no data decides."""
    if eqn.primitive.name == "dynamic_slice":
        return frozenset(axis for axis, start in enumerate(origins[1:]) if start.is_fixed)
    if eqn.primitive.name != "gather":
        return frozenset()
    indexed = eqn.params["dimension_numbers"].start_index_map
    by_data = [axis for i, axis in enumerate(indexed) if i not in origins[1].fixed_columns]
    return frozenset(axes_other_than(by_data, eqn.invars[0].aval.ndim))


def followed(
    lookup: Lookup, eqn: Eqn, operand: int, result: int, reads_others: bool
) -> Lookup | None:
    """What a lookup in a result of `eqn` picks from an operand, if anything.

    `reads_others` says whether the loss also depends on the entries that the lookup passes over.
    """
    name = eqn.primitive.name
    before, after = eqn.invars[operand], eqn.outvars[result]
    sources = [source_axes(eqn, operand, result, axis) for axis in lookup.axes]
    axes = _long_axes(shape_of(before), (axis for each in sources for axis in each))
    # In a piece of a padded grid, a slice has cut an axis down to one place. The lookup did choose
    # along that axis, and gets it back here.
    if name == "slice" and lookup.has_spare_axis:
        axes |= _long_axes(shape_of(before), (i for i, n in enumerate(shape_of(after)) if n == 1))
    elif record_of(eqn).only_copies and not all(_long_axes(shape_of(before), x) for x in sources):
        lookup = lookup._replace(has_spare_axis=True)

    keeps_size = size_of(before) == size_of(after) and name != "dot_general"
    if lookup.is_direct and (keeps_size or name == "concatenate"):
        # Taking the first row of `points.T`, or of a reshaped vector, only unpacks an array.
        keeps_rows = 0 in axes and shape_of(before)[0] == shape_of(after)[0]
        kind = (
            LookupKind.SLICE if lookup.kind is LookupKind.FIXED and not keeps_rows else lookup.kind
        )
        is_one_row = shape_of(before)[:1] == shape_of(after)[:1] == (1,)
        if is_one_row:
            axes = frozenset(axis for axis in lookup.axes if axis < len(shape_of(before)))
        return lookup._replace(axes=axes, kind=kind)

    # A classifier picks each example's label from scores that it also normalises. That does not
    # make a table of its kernel or its bias.
    mixes_in_data = name in (*ELEMENTWISE, "dot_general", "conv_general_dilated")
    loses_an_axis = mixes_in_data and not all(sources)
    picks_scores = name == "dot_general" and len(lookup.axes) == len(shape_of(after))
    if not axes or (reads_others and (loses_an_axis or picks_scores)):
        return None
    kind = LookupKind.IDS if lookup.kind is LookupKind.IDS else LookupKind.SLICE
    return lookup._replace(axes=axes, kind=kind, is_direct=False)


def _long_axes(shape: tuple[int, ...], axes: Iterable[int]) -> AxisSet:
    """Those of `axes` that have more than one place to choose from."""
    return frozenset(int(axis) for axis in axes if shape[axis] != 1)


# Operations that may be lookups. Each rule gives the axes of the operands that would be tables.

Suspects = dict[int, Iterable[int]]


def suspected_lookups(eqn: Eqn, zeros: list[AxisSet]) -> dict[int, Lookup]:
    """By position, the operands that `eqn` may look up, because another is mostly zeros.

    `zeros` has the axes along which each operand is so. In `one_hot @ table`, the table is a
    suspect.
    """
    rule = _SUSPECTS.get(eqn.primitive.name, _foreign)
    lookups = {}
    for position, axes in rule(eqn, zeros).items():
        if axes := _long_axes(shape_of(eqn.invars[position]), axes):
            lookups[position] = Lookup(axes, is_direct=False, is_plain=False)
    return lookups


def _dot(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """A product that sums over the classes of one operand picks from the other."""
    contracted, batched = eqn.params["dimension_numbers"]
    return {
        table: [*contracted[table], *batched[table]]
        for matrix, table in ((0, 1), (1, 0))
        if zeros[matrix].intersection(contracted[matrix])
    }


def _ragged_dot(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    contracted, _ = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return {1: contracted[1]} if zeros[0].intersection(contracted[0]) else {}


def _convolution(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    image, kernel, _ = eqn.params["dimension_numbers"]
    return {1: [kernel[1]]} if image[1] in zeros[0] else {}


def _mask(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """`one_hot * scores` and `where(one_hot, scores, 0)`: the choice varies as the mask does."""
    suspects: Suspects = {}
    for mask in range(len(zeros)):
        for table, var in enumerate(eqn.invars):
            # One case of a `select_n` does not mask another.
            can_mask = eqn.primitive.name != "select_n" or 0 in (mask, table)
            if table == mask or not can_mask or not var.aval.ndim:
                continue
            if _long_axes(var.aval.shape, zeros[mask]):
                suspects[table] = _long_axes(eqn.invars[mask].aval.shape, range(var.aval.ndim))
    return suspects


def _scatter(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """The transpose of `take_along_axis` needs the indices of only those rows that are not zero."""
    return {1: [axis for own, axis in batch_axes_of_updates(eqn).items() if own in zeros[2]]}


def batch_axes_of_updates(scatter: Eqn) -> dict[int, int]:
    """The axes of the updates that a `vmap` added, each with its place among the indices' axes."""
    numbers = scatter.params["dimension_numbers"]
    index_axes = axes_other_than(numbers.update_window_dims, scatter.invars[2].aval.ndim)
    return {index_axes[axis]: int(axis) for axis in numbers.scatter_indices_batching_dims}


def _top_k(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """JAX differentiates it as a lookup of the places that it found."""
    return {0: [eqn.params["axis"]]} if eqn.invars[0].aval.ndim == 1 else {}


def _tridiagonal_solve(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """A system whose right-hand side is zero needs no diagonals."""
    batch_axes = [axis for axis in zeros[3] if axis < eqn.invars[0].aval.ndim - 1]
    return dict.fromkeys(range(3), batch_axes)


def _sparse_product(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """The dense operand of a product of `jax.experimental.sparse` comes last."""
    (_, axes), _ = eqn.params.get("dimension_numbers", (((), (0,)), ()))
    return {len(eqn.invars) - 1: axes}


def _sparse_entries(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """`bcoo * table` takes the entries of the table at which the other has any."""
    return {1: range(eqn.invars[1].aval.ndim)}


def _sampled_product(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """Only some entries of the product are computed, each from a row of either operand."""
    summed = enumerate(eqn.params["dimension_numbers"][0])
    return {i: axes_other_than(axes, eqn.invars[i].aval.ndim) for i, axes in summed}


def _foreign(eqn: Eqn, zeros: list[AxisSet]) -> Suspects:
    """A kernel that we cannot read may look up an operand with more rows than it is given ids."""
    if is_known(eqn) or eqn.primitive.name.startswith(("jaxonehot_", "while")):
        return {}
    is_integer = lambda var: jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.integer)
    num_ids = max((size_of(var) for var in eqn.invars if is_integer(var)), default=math.inf)
    result_size = max(map(size_of, eqn.outvars), default=0)
    heights = [(shape_of(var) or [0])[0] for var in eqn.invars]
    return {
        position: [0]
        for position, height in enumerate(heights)
        if isinstance(height, int)
        and height > num_ids
        and size_of(eqn.invars[position]) > result_size
    }


_SPARSE_PRODUCTS = [
    *("bcoo_dot_general", "bcsr_dot_general"),
    *("coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat"),
]

_SUSPECTS: dict[str, Callable[[Eqn, list[AxisSet]], Suspects]] = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
    **dict.fromkeys(["mul", "div", "select_n"], _mask),
    "scatter-add": _scatter,
    "top_k": _top_k,
    "tridiagonal_solve": _tridiagonal_solve,
    **dict.fromkeys(_SPARSE_PRODUCTS, _sparse_product),
    "bcoo_extract": _sparse_entries,
    "bcoo_dot_general_sampled": _sampled_product,
}


# What the rewrite does with an equation, given the uses of its results.


def is_dead(eqn: Eqn, results: Sequence[Use]) -> bool:
    """Whether `eqn` only leads to results of a call that its caller does not use."""
    return not eqn.effects and all(use == UNUSED for use in results)


def waits(eqn: Eqn, results: Sequence[Use]) -> bool:
    """Whether `eqn` is held back, for the lookups in its results to be pushed through it."""
    if not joined(results).is_only_looked_up:
        return False
    if not can_wait(eqn) or is_empty(eqn) or moves_between_devices(eqn) or eqn.primitive is pool_p:
        return False
    if eqn.primitive.name in ("gather", "dynamic_slice"):
        return _is_indexed_further(eqn, results[0])
    if has_bodies(eqn):
        return True
    pairs = enumerate(results)
    return not any(mixes(eqn, lookup, number) for number, use in pairs for lookup in use.lookups)


def keeps_little(eqn: Eqn, results: Sequence[Use]) -> bool:
    """Whether `eqn` is a `split` of which most is dropped, with no gradient through the rest.

    The transpose of `concatenate([one_hot, numbers])` is one, and looks up the numbers' part.
    """
    if eqn.primitive.name != "split" or joined(results).has_gradient or waits(eqn, results):
        return False
    kept = (var for var, use in zip(eqn.outvars, results, strict=True) if use != UNUSED)
    return 2 * sum(map(size_of, kept)) < size_of(eqn.invars[0])


def _is_indexed_further(read: Eqn, result: Use) -> bool:
    """Whether a lookup is followed by one within its rows, as in `stack[feature][ids]`."""
    if read.primitive.name == "dynamic_slice":
        return result.has_ids
    row_axes = set(read.params["dimension_numbers"].offset_dims)
    is_batch = len(row_axes) < len(shape_of(read.outvars[0]))
    if is_batch and not result.reads_less_than(size_of(read.outvars[0])):
        return False  # To reorder the columns of a batch of rows is not to index them.
    return any(
        lookup.kind is LookupKind.IDS and lookup.axes & row_axes for lookup in result.lookups
    )


def mixes(eqn: Eqn, lookup: Lookup, result: int) -> bool:
    """Whether `eqn` mixes so much of what a lookup chooses from that it might as well run whole.

    Each id of `table.cumsum(1)[ids, columns]` costs a row. Along axis 0 it would cost a column.
    """
    shape = shape_of(eqn.outvars[result])
    sizes = {axis: shape[axis] for axis in lookup.axes if isinstance(shape[axis], int)}
    kept = {axis for axis in sizes if keeps_rows_apart(eqn, axis) or row_wise(eqn, axis)}
    longest_kept = max((sizes[axis] for axis in kept), default=0)
    return any(size > longest_kept for axis, size in sizes.items() if axis not in kept)
