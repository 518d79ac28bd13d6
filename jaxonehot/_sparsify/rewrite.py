"""The one rewrite, which runs a program by what the analyses found about each of its values.

`Rewrite._by_rule` is the heart. For each equation it takes the first of these that applies:

1. keep the result as a sum of rows (`sum_rules.py`);
2. keep it as a one-hot, or make a lookup of its product (`one_hots.py`);
3. hold it back as a thunk, if it is only looked up;
4. run it, and if it is a lookup in a thunk, compute only what it reads (`pushdown.py`).
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import AbstractValues
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import OperandKind, as_higher_order
from jaxonehot._jaxpr.custom_derivatives import row_wise_with_derivative
from jaxonehot._jaxpr.interpreter import all_built, built, interpret, plain_step, trace
from jaxonehot._jaxpr.rebuilding import KeptSums, can_rebuild
from jaxonehot._jaxpr.row_rules import size_of
from jaxonehot._sparsify import one_hots, pushdown, residuals, sum_rules
from jaxonehot._sparsify.constants import as_inspected
from jaxonehot._sparsify.sparsity import Origin, of_known_array, origins_in, sum_through_map
from jaxonehot._sparsify.sums import SumOfRows, SumOfRowsRepresentation
from jaxonehot._sparsify.thunks import (
    DelayedEqn,
    Lazy,
    LookupTable,
    Thunk,
    can_wait,
    holds_table,
    thunks_of,
)
from jaxonehot._sparsify.use_analysis import uses_in
from jaxonehot._sparsify.uses import RESULT, Use, fixed_axes_of, is_dead, keeps_little, waits


class Rewrite:
    """A program, where its values come from, and how they are used."""

    def __init__(self, origins: AbstractValues[Origin], uses: AbstractValues[Use]) -> None:
        self.program = origins.program
        self.origins = origins
        self.uses = uses

    @classmethod
    def of(cls, program: Program, results: Sequence[Use]) -> "Rewrite":
        """The rewrite of a user's function, whose results are used so."""
        origins = origins_in(program, of_known_array)
        return cls(origins, uses_in(origins, results))

    def normal_form(self, args: Sequence[Any], may_be_tables: Sequence[bool]) -> Program:
        """The program with each lookup pushed down to its table, and no one-hot in a product."""
        program = self.program
        inputs = [*program.constvars, *program.invars]
        allowed = [True] * len(program.constvars) + list(may_be_tables)
        uses = self.uses.of(inputs)
        is_table = [
            flag and use.is_looked_up and not use.is_certainly_dense
            for flag, use in zip(allowed, uses, strict=True)
        ]
        lookups = [x for flag, use in zip(is_table, uses, strict=True) if flag for x in use.lookups]
        # Most losses are in normal form already, and are spared a second trace.
        if all(lookup.is_plain for lookup in lookups) and not self._has_structure():
            return program

        def rewritten(*args: Array) -> list[Array]:
            values = zip([*program.consts, *args], is_table, strict=True)
            marked = [LookupTable(value) if flag else value for value, flag in values]
            # The constants become inputs, so that a table which the loss closes over is marked too.
            opened = program._replace(constvars=[], consts=[], invars=inputs)
            return list(map(jnp.asarray, all_built(interpret(opened, marked, self._step))))

        return trace(rewritten, *args)[0]

    def run(self, args: Sequence[Any]) -> list[Any]:
        """The results of the program, of which some may be lazy."""
        return interpret(self.program, args, self._step)

    def _bodies(self, eqn: Eqn) -> list["Rewrite"]:
        return list(map(Rewrite, self.origins.inside[eqn].values(), self.uses.inside[eqn].values()))

    def _has_structure(self) -> bool:
        """Whether the program, or a body in it, has a one-hot to match or a sum of rows to keep."""
        for var, use in self.uses.of_variables.items():
            if use.is_inspected or (use.as_rows and self.origins.of_variables[var].sparsity):
                return True
        return any(body._has_structure() for eqn in self.uses.inside for body in self._bodies(eqn))

    def _step(self, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        """The handler for any equation."""
        uses = self.uses.of(eqn.outvars)
        if is_dead(eqn, uses) and can_wait(eqn, args):
            return thunks_of(DelayedEqn(eqn, args))
        if can_rebuild(eqn) and not self._runs_on_rows(eqn, args, uses):
            return self._entered(eqn, args, uses)
        results = self._by_rule(eqn, args, uses)
        residuals.remember(eqn, args, results, self._step)
        return results

    def _by_rule(self, eqn: Eqn, args: list[Any], uses: list[Use]) -> Sequence[Any]:
        """The results of an equation whose bodies, if it has any, are not entered."""
        if not any(isinstance(arg, Lazy) for arg in args) and all(map(_is_ordinary, uses)):
            return plain_step(eqn, args)

        origins = self.origins.of(eqn.invars)
        made = self.origins.of(eqn.outvars)
        as_rows = any(use.as_rows and x.sparsity for use, x in zip(uses, made, strict=True))
        is_inspected = any(use.is_inspected for use in uses)
        if as_rows and all(x.is_zero for x in made) and not eqn.effects:
            return [SumOfRows((), var.aval) for var in eqn.outvars]
        if results := sum_rules.step(eqn, args, [x.is_zero for x in origins], as_rows):
            return results
        if results := one_hots.step(eqn, args, is_inspected):
            # In a backward program, `one_hot[..., None] * rows` is the transpose of a lookup.
            is_transpose = as_rows and not is_inspected and not any(map(holds_table, args))
            return list(map(one_hots.as_sum_of_rows, results)) if is_transpose else results
        if is_inspected and (inspected := as_inspected(eqn, args)):
            return [inspected]

        if keeps_little(eqn, uses) and isinstance(args[0], Thunk):
            return pushdown.as_slices(eqn, args[0])

        fixed_axes = fixed_axes_of(eqn, origins)
        run = functools.partial(_run, fixed_axes=fixed_axes)
        is_placed_table = eqn.primitive.name in compat.PLACEMENTS and isinstance(
            args[0], LookupTable
        )
        if waits(eqn, uses) and can_wait(eqn, args) and not is_placed_table:
            return thunks_of(DelayedEqn(eqn, args, run, fixed_axes))
        return run(eqn, args)

    def _runs_on_rows(self, eqn: Eqn, args: list[Any], uses: list[Use]) -> bool:
        """Whether a map or a checkpoint is a function of each row, and so can wait as it is."""
        if eqn.primitive.name in compat.CALLS or not any(map(holds_table, args)):
            return False
        if not waits(eqn, uses):
            return False
        axes = {axis for use in uses for lookup in use.lookups for axis in lookup.axes}
        for rule in filter(None, (row_wise_with_derivative(eqn, axis) for axis in sorted(axes))):
            pairs = zip(args, rule.operand_axes, strict=True)
            if all(
                axis is not None for arg, axis in pairs if holds_table(arg) and arg.aval.ndim > 1
            ):
                return True
        return False

    def _entered(self, eqn: Eqn, args: list[Any], uses: list[Use]) -> Sequence[Any]:
        """The results of an equation with bodies, which are rewritten if that gains anything."""
        bodies = self._bodies(eqn)
        made = self.origins.of(eqn.outvars)
        kept = [i for i, use in enumerate(uses) if use.as_rows and made[i].sparsity]
        is_wanted = eqn.primitive.name in compat.CALLS and not all(map(_is_ordinary, uses))
        has_lazy = any(isinstance(arg, Lazy) for arg in args)
        if not (kept or is_wanted or has_lazy or any(x._has_structure() for x in bodies)):
            return plain_step(eqn, args)

        outer = as_higher_order(eqn)
        assert outer is not None
        # A map over the rows of a sum need only run on the rows that it has.
        summed = sum_through_map(outer, self.origins) if kept else None
        if summed is not None and (results := sum_rules.mapped(outer, args, summed)):
            return results
        inputs = zip(args[outer.first_input :], outer.inputs, bodies[0].program.invars, strict=True)
        args = args[: outer.first_input] + [
            _for_body(arg, kind, bodies[0].uses.of([var])[0]) for arg, kind, var in inputs
        ]
        sums: KeptSums = dict.fromkeys(kept, SumOfRowsRepresentation())
        unbuilt = [
            i for i, use in enumerate(uses) if residuals.may_leave_unbuilt(outer, i, made[i], use)
        ]
        return residuals.rebuild_with_recipes(outer, args, [x._step for x in bodies], sums, unbuilt)


def normal_form(program: Program, args: Sequence[Any]) -> Program:
    """The normal form of a program that is not differentiated. It may be a derivative itself."""
    results = [RESULT._replace(as_rows=True)] * len(program.outvars)
    return Rewrite.of(program, results).normal_form(args, [True] * len(args))


def _is_ordinary(use: Use) -> bool:
    """Whether a value is simply needed as an array."""
    return not (use.is_only_looked_up or use.is_inspected or use.as_rows)


def _run(eqn: Eqn, args: list[Any], fixed_axes: frozenset[int]) -> Sequence[Any]:
    """`pushdown.run`, but a slice of a table, or of most of a thunk, is no lookup."""
    if pushdown.is_slice(eqn):
        is_most = 2 * size_of(eqn.outvars[0]) > size_of(eqn.invars[0])
        if is_most or isinstance(args[0], LookupTable):
            return plain_step(eqn, args)
    return pushdown.run(eqn, args, fixed_axes)


def _for_body(arg: Any, kind: OperandKind, use_inside: Use) -> Any:
    """What a body is given for an operand."""
    if kind is not OperandKind.STACKED or isinstance(arg, residuals.StackedResidual):
        return arg
    if holds_table(arg) and use_inside.is_only_looked_up and size_of(arg):
        return residuals.ScannedTables(arg)
    return arg if use_inside.is_inspected else built(arg)
