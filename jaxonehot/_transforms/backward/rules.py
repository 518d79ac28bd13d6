"""The rule of each primitive of the backward program that keeps a sum of rows as one.

Take `c = mul(a, b)`, where `a` is a sum of rows and `b` is any array. Then `c` has the rows of `a`,
each times its row of `b`. The rule says so in two steps. `carriers` answers `[0]`, from the
equation alone. `parts` then computes the new rows from those of `a`.

To keep gradients sparse through another primitive, add a `Rule` to `RULES`. Its key is the
primitive that appears in the backward program, which is the transpose of the one in the loss. For
one that only rearranges each row, an entry in `rearrangements.py` makes the rule.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.sharding import vary_over
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import built
from jaxonehot._jaxpr.sources import Site
from jaxonehot._kernels import Contribution, read_rows_clipped, split_operands, unpool_p
from jaxonehot._transforms.backward.forms import ZERO, Form, Kind
from jaxonehot._transforms.backward.scatters import contribution_of
from jaxonehot._transforms.backward.values import Parts, SumOfRows, replicated
from jaxonehot._transforms.rearrangements import REARRANGEMENTS, Rearrangement
from jaxonehot._transforms.windows import indexed_windows, is_lookup, row_windows

Positions = Sequence[int] | None


class Rule(NamedTuple):
    """How one primitive treats sums of rows."""

    carriers: Callable[[Eqn, Sequence[Form]], Positions]
    """The operands whose rows become the result's, or None if the rule does not apply. The result
    is sparse if they all are."""

    parts: Callable[[Eqn, list[Any], list[Parts]], Parts]
    """The parts of the result, from all the operands and from the parts of each carrier."""

    adds: Callable[[Eqn], Form] = lambda eqn: ZERO
    """The form of the rows that the primitive brings itself, if it is a read's transpose."""

    own_part: Callable[[Eqn, list[Any]], Contribution] | None = None
    """Those rows, from the operands."""

    is_opt_in: bool = False
    """Whether only a leaf with `sparse=True` gets a `RowSparse` by this rule. Set it on each new
    rule: programs that got an array under `sparse=None` rely on that type."""


def carriers_of(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    """The carriers of `eqn`, or None if its result must be an array."""
    rule = RULES.get(eqn.primitive.name)
    positions = rule.carriers(eqn, operands) if rule else None
    if positions is None:
        return None
    result = eqn.outvars[0].aval
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return None
    for position in positions:
        if operands[position].index_axes != (0,) and eqn.primitive.name not in _ON_ANY_AXES:
            return None
        keeps_height = eqn.invars[position].aval.shape[:1] == result.shape[:1]
        if not (keeps_height or operands[position].is_zero):
            return None
    return positions


# Operations on one operand.


def _first(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    return [0]


def _on_each_row(fun: Callable[[Array], Array]) -> Callable[[Eqn, list[Any], list[Parts]], Parts]:
    """The `parts` of a function that treats each row alone. It gets them along axis 0."""

    def parts(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
        one_per_id = (Contribution.of(part.ids, part.row_per_id()) for part in carried[0])
        return tuple(part._replace(rows=fun(part.rows)) for part in one_per_id)

    return parts


def _same_rows(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    before = eqn.invars[0].aval
    after = eqn.outvars[0].aval
    is_complex = lambda aval: jnp.issubdtype(aval.dtype, jnp.complexfloating)
    if is_complex(before) and not is_complex(after):
        return _on_each_row(jnp.real)(eqn, args, carried)
    mesh = after.sharding.mesh
    if mesh != before.sharding.mesh and not mesh.empty:
        return jax.sharding.reshard(carried[0], jax.NamedSharding(mesh, jax.P()))
    return carried[0]


def _rearranging(rearrangement: Rearrangement) -> Rule:
    def carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
        return [0] if rearrangement.keeps_rows(eqn) or operands[0].is_zero else None

    def parts(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
        on_rows = rearrangement.on_rows
        return tuple(part._replace(rows=on_rows(eqn, part.rows)) for part in carried[0])

    return Rule(carriers, parts, is_opt_in=rearrangement.is_opt_in)


def _broadcast_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    """This is how a table of zeros is made."""
    return [0] if operands[0].is_zero else None


# Arithmetic.


def _unless_broadcast(eqn: Eqn, operands: Sequence[Form], positions: Sequence[int]) -> Positions:
    """`positions`, unless the operation repeats one of them along some axis."""
    shape = eqn.outvars[0].aval.shape
    for position in positions:
        if eqn.invars[position].aval.shape != shape and not operands[position].is_zero:
            return None
    return positions


def _combined(parts: Parts, other: Any, combine: Callable[[Array, Array], Array]) -> Parts:
    """`combine(rows, other)`, where `other` broadcasts against the table."""

    def one(part: Contribution, other: Array) -> Contribution:
        part = part.astype(wide_dtype(part.rows.dtype))
        is_same_for_all_rows = other.shape[:1] in ((), (1,))
        if is_same_for_all_rows:
            return part._replace(rows=combine(part.rows, other))
        rows = combine(part.row_per_id(), read_rows_clipped(other, part.ids))
        return Contribution.of(part.ids, rows)

    return tuple(replicated(one, part, jnp.asarray(built(other))) for part in parts)


def _add_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    return _unless_broadcast(eqn, operands, [0, 1])


def _neg(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    return _combined(carried[0], -1, jnp.multiply)


def _mul_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    for position in (0, 1):
        # A zero scalar does not count: a scale that happens to be 0 should not change the type.
        if operands[position].is_sparse and eqn.invars[position].aval.ndim:
            return _unless_broadcast(eqn, operands, [position])
    return None


def _mul(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    left, right = args
    left_is_carrier = isinstance(left, SumOfRows) and left.parts is carried[0]
    return _combined(carried[0], right if left_is_carrier else left, jnp.multiply)


def _div_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    return _unless_broadcast(eqn, operands, [0])


def _div(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    return _combined(carried[0], args[1], jnp.divide)


def _select_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    return _unless_broadcast(eqn, operands, range(1, len(operands)))


def _select(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    """The sum of all cases, each with zeros where another is chosen."""
    parts: Parts = ()
    for number, case in enumerate(carried):
        where_chosen = lambda rows, which, number=number: jnp.where(which == number, rows, 0)
        parts += _combined(case, args[0], where_chosen)
    return parts


def _psum_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    sums_an_array_axis = any(isinstance(axis, int) for axis in eqn.params["axes"])
    if sums_an_array_axis or len(operands) > 1 or eqn.params.get("axis_index_groups"):
        return None
    return [0]


def _psum(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    """A sum over devices joins their ids and rows."""
    axes = tuple(eqn.params["axes"])
    blocks = tuple(part.as_block(lax.axis_index(axes)) for part in carried[0])
    if eqn.primitive.name == "psum":
        return lax.all_gather(blocks, axes, tiled=True)
    return lax.all_gather(vary_over(blocks, frozenset(axes)), axes, tiled=True, to="invarying")


# The transposes of reads, which are where rows come from.


def _scatter_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    return [0] if row_windows(eqn) or indexed_windows(eqn) else None


def _written_over(position: int) -> Callable[[Eqn, Sequence[Form]], Positions]:
    """Writing over the operand at `position` is adding to it only if it is zero."""

    def carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
        return [position] if operands[position].is_zero and row_windows(eqn) else None

    return carriers


def _carried(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    return sum(carried, ())


_ROWS = Form(Kind.ROWS, includes_rows=True, axes_of_terms=frozenset([(0,)]))
_SLICES = _ROWS._replace(kind=Kind.SLICES, includes_rows=False)


def _form_of_windows(eqn: Eqn) -> Form:
    if windows := row_windows(eqn):
        return _ROWS if is_lookup(eqn, windows) else _SLICES
    windows = indexed_windows(eqn)
    assert windows is not None
    axes = tuple(sorted(windows.picked_axes))
    return _ROWS._replace(needs_opt_in_for=Site.of(eqn), axes_of_terms=frozenset([axes]))


def _unpool_carriers(eqn: Eqn, operands: Sequence[Form]) -> Positions:
    has_rows_on_axis_0 = not eqn.params["mapped"] and 0 not in eqn.outvars[0].aval.shape
    return [] if has_rows_on_axis_0 else None


def _unpool(eqn: Eqn, args: list[Any]) -> Contribution:
    rows, entries = split_operands([jnp.asarray(built(x)) for x in args], eqn.params)
    return replicated(Contribution.of_bags, entries, rows)


_KEEPING_VALUES = (*compat.PLACEMENTS, "copy", "name", "convert_element_type")

_ON_ANY_AXES = (
    *_KEEPING_VALUES,
    *("real", "conj", "add_any", "add", "neg", "psum", "psum_invariant", "scatter-add"),
)
"""The other rules take the rows to lie along axis 0."""

RULES: dict[str, Rule] = {
    **dict.fromkeys(_KEEPING_VALUES, Rule(_first, _same_rows)),
    "real": Rule(_first, _on_each_row(jnp.real)),
    "conj": Rule(_first, _on_each_row(jnp.conj)),
    **{name: _rearranging(rearrangement) for name, rearrangement in REARRANGEMENTS.items()},
    "broadcast_in_dim": Rule(_broadcast_carriers, _same_rows),
    **dict.fromkeys(["add_any", "add"], Rule(_add_carriers, _carried)),
    "neg": Rule(_first, _neg),
    "mul": Rule(_mul_carriers, _mul),
    "div": Rule(_div_carriers, _div),
    "select_n": Rule(_select_carriers, _select),
    **dict.fromkeys(["psum", "psum_invariant"], Rule(_psum_carriers, _psum)),
    "scatter-add": Rule(_scatter_carriers, _carried, _form_of_windows, contribution_of),
    "dynamic_update_slice": Rule(_written_over(0), _carried, _form_of_windows, contribution_of),
    "pad": Rule(_written_over(1), _carried, _form_of_windows, contribution_of),
    unpool_p.name: Rule(_unpool_carriers, _carried, lambda eqn: _ROWS, _unpool),
}
