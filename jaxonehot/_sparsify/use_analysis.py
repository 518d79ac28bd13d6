"""The backward analysis: the `Use` of each value of a program, from its results to its inputs. For

    (2 * table)[ids].sum() + (weights @ table).sum()

it finds that `2 * table` is only looked up, so that the rewrite can hold it back, and that
`dot_general` needs all of `table`. That is the operation which a user is told about.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxonehot._encoding.array_methods import tag_p
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import AbstractValues, BackwardAnalysis
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind, has_bodies
from jaxonehot._jaxpr.primitives import is_known
from jaxonehot._jaxpr.row_rules import are_static, is_map, moves_between_devices, shape_of, size_of
from jaxonehot._jaxpr.sources import Site
from jaxonehot._kernels import pool_p
from jaxonehot._sparsify.pushdown import is_plain_lookup
from jaxonehot._sparsify.residuals import may_leave_unbuilt
from jaxonehot._sparsify.sparsity import (
    ROWS,
    WRITES,
    Origin,
    is_outer_product,
    linear_groups,
    origins_in,
    sum_through_map,
)
from jaxonehot._sparsify.uses import (
    LOSS,
    RESULT,
    UNUSED,
    Lookup,
    LookupKind,
    Read,
    Use,
    WholeUse,
    batch_axes_of_updates,
    followed,
    is_dead,
    joined,
    keeps_little,
    lookup_made_by,
    mixes,
    most_blame,
    suspected_lookups,
    waits,
)

_WITHOUT_DERIVATIVE = ("stop_gradient", "sign", "floor", "ceil", "round")


def uses_in(
    origins: AbstractValues[Origin], results: Sequence[Use], is_normal: bool = False
) -> AbstractValues[Use]:
    """The use of each value of the program that `origins` describes, from those of its results.

    `is_normal` says that it is the transpose of a normal form, whose lookups stay as they are.
    """
    return _UseAnalysis(is_normal).walk(origins, results)


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)


class _UseAnalysis(BackwardAnalysis[Use, Origin]):
    unused = UNUSED

    def __init__(self, is_normal: bool) -> None:
        self._is_normal = is_normal

    def join(self, one: Use, other: Use) -> Use:
        return one.join(other)

    def of_operands(self, eqn: Eqn, results: list[Use], given: AbstractValues[Origin]) -> list[Use]:
        if is_dead(eqn, results):
            return [UNUSED] * len(eqn.invars)
        if eqn.primitive.name in compat.ONE_TO_ONE:
            return [
                use._replace(is_whole=use.is_whole or moves_between_devices(eqn)) for use in results
            ]
        equation = _OperandUses(eqn, results, given, self._is_normal)
        return list(map(equation.use_of, range(len(eqn.invars))))

    def of_higher_order(
        self,
        outer: HigherOrder,
        results: list[Use],
        given: AbstractValues[Origin],
        inside: dict[int, AbstractValues[Use]],
    ) -> list[Use]:
        eqn = outer.eqn
        pairs = enumerate(zip(results, given.of(eqn.outvars), strict=True))
        leaving = [_leaving(outer, position, origin, use) for position, (use, origin) in pairs]
        uses = super().of_higher_order(outer, leaving, given, inside)
        # The index of a `cond` is needed as it is.
        uses[: outer.first_input] = [RESULT] * outer.first_input
        result = joined(results)
        blame = WholeUse(Site(eqn, given.enclosing), is_certain=False)
        summed = sum_through_map(outer, given) if result.as_rows else None
        picks_from_map = is_map(eqn) and any(0 in lookup.axes for lookup in result.lookups)
        for position, kind in enumerate(outer.inputs, outer.first_input):
            use = uses[position]
            has_gradient = result.has_gradient and _is_float(eqn.invars[position])
            if kind is OperandKind.CUSTOM and has_gradient:
                uses[position] = _behind_custom_rule(use, blame)
            elif position in dict(outer.carries) and use.lookups and use.has_gradient:
                # A loop that carries a table has a dense gradient for it, so the loop is named.
                uses[position] = use._replace(blame=use.blame or blame)
            elif position == summed:
                # The map will run on the rows of this sum, and look its other operands up at them.
                uses[position] = use._replace(as_rows=True)
            elif kind is OperandKind.STACKED and summed is not None and not use.has_gradient:
                uses[position] = Use(
                    frozenset([Lookup(ROWS.axes, is_direct=False, is_plain=False)])
                )
            elif kind is OperandKind.STACKED and picks_from_map and not use.is_looked_up:
                # The body of a map is a function of one row, which a lookup can be pushed through.
                uses[position] = _OperandUses(eqn, results, given, self._is_normal).use_of(position)
        return uses

    def inward(self, abstract: Use, kind: OperandKind, outer: HigherOrder, position: int) -> Use:
        return _of_one_entry(abstract) if kind is OperandKind.STACKED else abstract

    def outward(self, abstract: Use, kind: OperandKind, outer: HigherOrder, position: int) -> Use:
        if kind is OperandKind.STACKED:
            return _of_stack(abstract)
        if kind in (OperandKind.CARRIED, OperandKind.ACCUMULATED):
            return abstract._replace(is_whole=True, is_inspected=False)
        if kind is OperandKind.CUSTOM:
            return abstract._replace(is_inspected=False, as_rows=False)
        return abstract


def _leaving(outer: HigherOrder, position: int, origin: Origin, use: Use) -> Use:
    """The use that a body must serve with one of its results."""
    if use == UNUSED and position not in dict(outer.carries).values():
        return use
    if outer.outputs[position] is OperandKind.INLINE or may_leave_unbuilt(
        outer, position, origin, use
    ):
        return use
    # A custom call or a checkpoint may be held back. Any other body builds its results.
    is_held = compat.operation_name(outer.eqn) in (*compat.CUSTOM_CALLS, *compat.CHECKPOINTS)
    return use._replace(is_inspected=False, is_whole=use.is_whole or not is_held)


def _behind_custom_rule(use: Use, of_call: WholeUse) -> Use:
    """The rule decides, and not the body. It may pass a gradient where that has none."""
    lookups = frozenset(lookup._replace(has_gradient=True) for lookup in use.lookups)
    is_beyond_the_call = use.blame and of_call.site.operation not in use.blame.site.enclosing
    blame = use.blame if use.is_looked_up and is_beyond_the_call else of_call
    return use._replace(
        lookups=lookups, has_other_gradient=use.has_other_gradient or not lookups, blame=blame
    )


def _of_one_entry(stack: Use) -> Use:
    """The use of one entry along axis 0. To pick among the entries is to use each."""
    is_unbuilt = stack.is_only_looked_up and not stack.has_gradient
    within = {lookup for lookup in stack.lookups if is_unbuilt or 0 not in lookup.axes}
    axes_of = lambda lookup: frozenset(axis - 1 for axis in lookup.axes if axis)
    shifted = (lookup._replace(axes=axes_of(lookup), is_direct=False) for lookup in within)
    has_other_gradient = stack.has_other_gradient or any(
        lookup.has_gradient for lookup in stack.lookups - within
    )
    return stack._replace(lookups=frozenset(shifted), has_other_gradient=has_other_gradient)


def _of_stack(entry: Use) -> Use:
    """The use of a stack of such entries. Only ids make a table of each."""
    by_ids = {lookup for lookup in entry.lookups if lookup.kind is LookupKind.IDS}
    axes_of = lambda lookup: frozenset([0, *(axis + 1 for axis in lookup.axes)])
    shifted = (lookup._replace(axes=axes_of(lookup), is_plain=False) for lookup in by_ids)
    has_other_gradient = entry.has_other_gradient or any(
        lookup.has_gradient for lookup in entry.lookups - by_ids
    )
    return entry._replace(lookups=frozenset(shifted), has_other_gradient=has_other_gradient)


class _OperandUses:
    """An equation without bodies, and the use that it makes of each operand."""

    def __init__(
        self, eqn: Eqn, results: list[Use], given: AbstractValues[Origin], is_normal: bool
    ) -> None:
        self.eqn = eqn
        self.is_normal = is_normal
        self.name = eqn.primitive.name
        self.results = results
        self.result = joined(results)
        self.site = Site(eqn, given.enclosing)
        self.origins = given.of(eqn.invars)
        self.made = given.of(eqn.outvars)
        self.waits = waits(eqn, results)
        self.has_gradient = self.result.has_gradient and self.name not in _WITHOUT_DERIVATIVE
        self.lookup = lookup_made_by(eqn, self.origins)
        if self.lookup and not are_static(shape_of(eqn.invars[0]), self.lookup.axes):
            self.lookup = None  # It picks from a batch of any size, which is no table.

        zeros = [origin.class_axes for origin in self.origins]
        if not self.result.has_gradient:
            # In a backward program, a product with a sum of rows reads only those rows too.
            zeros = [
                x.class_axes | (x.sparsity.axes if x.sparsity else set()) for x in self.origins
            ]
        self.suspects = suspected_lookups(eqn, zeros) | self._lookups_inside()

    def use_of(self, position: int) -> Use:
        """The use that the equation makes of the operand at `position`."""
        has_gradient = self.has_gradient and _is_float(self.eqn.invars[position])
        if self.name == "concatenate" and self.waits and not size_of(self.eqn.invars[position]):
            return UNUSED
        if position == 0 and self.lookup:
            use = self._of_read(self.lookup, has_gradient)
        elif keeps_little(self.eqn, self.results):
            axes = frozenset([int(self.eqn.params["axis"])])
            use = self._looked_up(Lookup(axes, is_direct=False, is_plain=False), has_gradient)
        elif position in self.suspects:
            # It is a lookup if the one-hot is matched. If not, this equation is to blame.
            blame = WholeUse(self.site, is_certain=False) if has_gradient else None
            beyond = self._followed(position, has_gradient)
            beyond = beyond._replace(is_whole=False, has_other_gradient=has_gradient, blame=blame)
            use = self._looked_up(self.suspects[position], has_gradient).join(beyond)
        else:
            use = self._followed(position, has_gradient)
        if self._inspects(position):
            use = use._replace(is_inspected=True)
        if self._takes_rows(position):
            use = use._replace(as_rows=True)
        return use

    def _of_read(self, lookup: Lookup, has_gradient: bool) -> Use:
        """The use of the array that a gather or a slice reads."""
        if self.name == "slice" and self.result.has_ids:
            is_small = 2 * size_of(self.eqn.outvars[0]) <= size_of(self.eqn.invars[0])
            if not (is_small and self.result.is_certainly_dense):
                return self._followed(0, has_gradient)  # It only says where those ids count from.
            # A slice within the rows that ids choose, as in `scores[:, :1]`, stays a fixed choice.
            last = max((axis for x in self.result.lookups for axis in x.axes), default=0)
            kind = LookupKind.FIXED if min(lookup.axes, default=0) > last else LookupKind.IDS
            lookup = lookup._replace(kind=kind, is_direct=False)
        is_plain = not self.waits and (self.name == "slice" or is_plain_lookup(self.eqn))
        return self._looked_up(lookup._replace(is_plain=is_plain), has_gradient)

    def _looked_up(self, lookup: Lookup, has_gradient: bool) -> Use:
        names = map(compat.operation_name, self.site.enclosing)
        is_in_custom_rule = any(name in compat.CUSTOM_CALLS for name in names)
        lookup = lookup._replace(has_gradient=has_gradient, is_in_custom_rule=is_in_custom_rule)
        size = max(map(size_of, self.eqn.outvars), default=0)
        return Use(frozenset([lookup]), Read(self.site, size))

    def _followed(self, position: int, has_gradient: bool) -> Use:
        """The lookups in the results, taken back to an operand.

        A lookup is *lost* if it picks nothing from this operand, all of which is then needed. It is
        *mixed* if the equation mixes the entries that it chooses between, as a `cumsum` does.
        """
        lookups = set()
        is_lost = is_mixed = False
        is_moved = self.waits and self.name not in compat.PLACEMENTS
        for number, result in enumerate(self.results):
            for lookup in result.lookups:
                counts = has_gradient and lookup.has_gradient
                if not (counts or self.waits):
                    continue
                reads_others = counts and result.goes_beyond(lookup)
                found = followed(lookup, self.eqn, position, number, reads_others)
                # A fixed choice is followed through a change of size only if ids choose too.
                # Otherwise `hidden[-1]` would make a table of every weight before it.
                if found is None or not (found.is_direct or result.has_ids):
                    is_lost = True
                    continue
                is_plain = found.is_plain and not is_moved
                lookups.add(found._replace(has_gradient=counts, is_plain=is_plain))
                is_mixed |= counts and mixes(self.eqn, lookup, number)

        blame = WholeUse(self.site, is_certain=is_known(self.eqn) or self.eqn.primitive is pool_p)
        read = self.result.largest_read if lookups else None
        is_whole = is_lost or not self.waits
        if not has_gradient:
            return Use(frozenset(lookups), read, is_whole)
        if any(lookup.has_gradient for lookup in lookups):
            # The line that kept a lookup from coming through is more to blame than those before it.
            worst = most_blame(self.result.blame, blame if is_lost or is_mixed else None)
        else:
            worst = blame
        has_other_gradient = self.result.has_other_gradient or is_lost
        return Use(frozenset(lookups), read, is_whole, has_other_gradient, worst)

    def _lookups_inside(self) -> dict[int, Lookup]:
        """The lookups in the programs of a solver or a `while`, matched to operands by shape."""
        if not self.has_gradient or is_known(self.eqn) or has_bodies(self.eqn):
            return {}
        found = {}
        for program in compat.inner_programs(self.eqn):
            origins = origins_in(program, enclosing=(self.eqn, *self.site.enclosing))
            uses = uses_in(origins, [LOSS] * len(program.outvars)).of(program.invars)
            for var, use in zip(program.invars, uses, strict=True):
                is_table = use.reads_less_than(size_of(var)) and not use.is_certainly_dense
                if is_table and use.has_gradient:
                    by_ids = (lookup for lookup in use.lookups if lookup.kind is LookupKind.IDS)
                    found.update({shape_of(var): x._replace(is_direct=False) for x in by_ids})
        shapes = enumerate(map(shape_of, self.eqn.invars))
        return {position: found[shape] for position, shape in shapes if shape in found}

    def _inspects(self, position: int) -> bool:
        """Whether a rule of `one_hots.py` or of `sum_rules.py` will ask how an operand is made."""
        origin = self.origins[position]
        if (origin.class_axes or origin.is_fixed) and self.suspects.keys() - {position}:
            return True
        if any(use.as_rows and x.sparsity for use, x in zip(self.results, self.made, strict=True)):
            is_one_hot = self.name == "dot_general" and bool(origin.class_axes)
            is_factor = is_outer_product(self.eqn, self.made[0].class_axes)
            return is_one_hot or is_factor or self._writes(position)
        if not self.result.is_inspected or self.eqn.primitive is tag_p:
            return False
        if any(made.class_axes or made.is_fixed for made in self.made) or origin.class_axes:
            return True
        is_mask = not _is_float(self.eqn.invars[position])
        return is_mask or self.name in ("broadcast_in_dim", "concatenate", "mul")

    def _takes_rows(self, position: int) -> bool:
        """Whether an operand is to come as a sum of rows."""
        sparsity = self.origins[position].sparsity
        if sparsity is None or not self.result.as_rows or not shape_of(self.eqn.invars[position]):
            return False
        if self._writes(position):
            # What is picked from a batch of rows, or sliced from one row, leaves them rows.
            if self.name != "scatter-add":
                return sparsity.has_lookups
            # The exceptions are the transposes of `stack[feature][ids]` and `sort(table)[ids]`.
            windows = self.eqn.params["dimension_numbers"].update_window_dims
            within = sparsity.axes.intersection([*windows, *batch_axes_of_updates(self.eqn)])
            return sparsity.has_lookups and bool(within) and not self.is_normal
        return any(position in group for group in linear_groups(self.eqn))

    def _writes(self, position: int) -> bool:
        """Whether the operand at `position` is what a scatter or a padding writes."""
        return self.name in WRITES and position == WRITES[self.name][1]
