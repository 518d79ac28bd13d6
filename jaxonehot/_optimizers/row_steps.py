"""What one equation does to one row, for a table with any number of index axes.

A row of a stack of shape `(26, 1000, 8)` lies at one place along each of the axes 0 and 1. In

    b:f32[8,1000,26] = transpose a:f32[26,1000,8]

the rows of `a` lie along `(0, 1)`, and those of `b` along `(2, 1)`. `row_wise` knows one axis at a
time. An equation treats the rows of a stack alone if it does so along each index axis, and its step
for one row follows by taking those axes off one after another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.custom_derivatives import has_own_derivative, row_wise
from jaxonehot._jaxpr.interpreter import plain_step, trace
from jaxonehot._jaxpr.primitives import ELEMENTWISE
from jaxonehot._jaxpr.row_rules import RowWise, shape_of

IndexAxes = tuple[int | None, ...]
"""For each index axis of a table, the axis of a value that runs along it, if it has one."""


class Refusal(ValueError):
    """An update needs rows that its gradient does not touch."""

    table: Var | None = None
    """The gradient of the table at fault, if that is known."""
    position: int | None = None
    """The position of that gradient among the inputs of the update."""
    reason = "its update needs other rows than those that are looked up"
    """What is wrong, without the advice that suits `lazy`."""
    eqn: Eqn | None = None


class Rows(NamedTuple):
    """A value of the update, seen as rows that lie along some of its axes."""

    var: Var
    axes: IndexAxes

    @property
    def row_shape(self) -> tuple[int, ...]:
        return _without(shape_of(self.var), self.axes)


class RowStep(NamedTuple):
    """An equation that treats each row alone, with the rows of its results along `axes`."""

    eqn: Eqn
    axes: IndexAxes
    rules: tuple[RowWise | None, ...]
    """How it does so along each of `axes`."""

    @property
    def needs_id(self) -> bool:
        """Whether what it does to a row depends on which row that is, as with an `iota`."""
        return any(rule is not None and rule.needs_id for rule in self.rules)

    @property
    def results(self) -> list[Rows]:
        return [Rows(var, self.axes) for var in self.eqn.outvars]

    @property
    def operands(self) -> list[Any]:
        """For each operand its `Rows`, or the variable or literal itself if all rows share it."""
        return list(map(_rows_or_shared, self.eqn.invars, self._operand_axes))

    @property
    def row_operands(self) -> list[Rows]:
        return [operand for operand in self.operands if isinstance(operand, Rows)]

    @property
    def _operand_axes(self) -> list[IndexAxes]:
        return [
            tuple(None if rule is None else rule.operand_axes[position] for rule in self.rules)
            for position in range(len(self.eqn.invars))
        ]

    def on_one_row(self, places: Sequence[Array], operands: list[Any]) -> list[Array]:
        """The rows of the results, from the row's place along each index axis and its operands."""
        rules = {number: rule for number, rule in enumerate(self.rules) if rule is not None}
        number, rule = rules.popitem()
        if not rules:
            # It has rows along one index axis only, which is the usual case.
            return rule.on_one_row(places[number], operands)
        return self._directly(operands) or self._axis_by_axis(number, rule, places, operands)

    def _directly(self, operands: list[Any]) -> list[Array] | None:
        """Most equations of an update are of these few kinds, which need no further tracing."""
        eqn = self.eqn
        name = eqn.primitive.name
        row_shape = self.results[0].row_shape
        if name in ("reshape", "squeeze"):
            return [lax.reshape(operands[0], row_shape)]
        if name == "broadcast_in_dim":
            (source,) = eqn.invars
            sizes = dict(zip(eqn.params["broadcast_dimensions"], shape_of(source), strict=True))
            aligned = [sizes.get(axis, 1) for axis in range(len(eqn.params["shape"]))]
            row = lax.reshape(operands[0], _without(aligned, self.axes))
            return [lax.broadcast_in_dim(row, row_shape, range(len(row_shape)))]
        if name in ELEMENTWISE:
            shapes = [_without(shape_of(atom), self.axes) for atom in eqn.invars]
            rows = list(map(lax.reshape, operands, shapes))
            # A sharding would still name the index axes.
            return compat.bind(eqn, rows, **{key: None for key in eqn.params if key == "sharding"})
        return None

    def _axis_by_axis(
        self, number: int, rule: RowWise, places: Sequence[Array], operands: list[Any]
    ) -> list[Array]:
        """Trace the step along index axis `number` alone, and take one row of that program."""

        def remaining(axes: IndexAxes) -> IndexAxes:
            """Where the other index axes lie, once that one has been taken out of the value."""
            gone = axes[number]
            if gone is None:
                return axes
            kept = [None if axis == gone else axis for axis in axes]
            return tuple(None if axis is None else axis - (axis > gone) for axis in kept)

        types = [
            jax.ShapeDtypeStruct(_without(shape_of(atom), [axis]), atom.aval.dtype)
            for atom, axis in zip(self.eqn.invars, rule.operand_axes, strict=True)
        ]
        along_one = lambda place, *operands: rule.on_one_row(place, list(operands))
        program, _ = trace(along_one, places[number], *types)
        program = inline(program, lambda eqn: not has_own_derivative(eqn))

        place, *inputs = program.invars
        given = map(_rows_or_shared, inputs, map(remaining, self._operand_axes))
        values = {place: places[number], **dict(zip(given, operands, strict=True))}
        wanted = [Rows(var, remaining(self.axes)) for var in program.outvars]
        return _one_row_of(program, values, wanted, places)


def _one_row_of(
    program: Program, given: dict[Any, Any], wanted: Sequence[Rows], places: Sequence[Array]
) -> list[Array]:
    """One row of each of `wanted`. `given` has a row, or else all, of each input of `program`."""
    values = given | dict(zip(program.constvars, program.consts, strict=True))
    makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}

    def whole(var: Var) -> dict[Any, Any]:
        if var not in makers:
            raise Refusal("lazy cannot run this optimizer on the touched rows alone.")
        eqn = makers[var]
        results = plain_step(eqn, list(map(value_of, eqn.invars)))
        return dict(zip(eqn.outvars, results, strict=True))

    def one_row(rows: Rows) -> dict[Any, Any]:
        step = _step_along(makers[rows.var], rows.axes) if rows.var in makers else None
        if step is None:
            return {rows: row_at(value_of(rows.var), rows.axes, places)}
        results = step.on_one_row(places, list(map(value_of, step.operands)))
        return dict(zip(step.results, results, strict=True))

    def value_of(operand: Any) -> Any:
        if isinstance(operand, Literal):
            return operand.val
        if operand not in values:
            values.update(one_row(operand) if isinstance(operand, Rows) else whole(operand))
        return values[operand]

    return list(map(value_of, wanted))


def _step_along(eqn: Eqn, axes: IndexAxes) -> RowStep | None:
    """How `eqn` makes rows that lie along `axes`, or None if it does not treat them alone."""
    rules = tuple(None if axis is None else row_wise(eqn, axis) for axis in axes)
    if rules.count(None) > axes.count(None):
        return None
    return RowStep(eqn, axes, rules)


def row_at(array: Any, axes: IndexAxes, places: Sequence[Array]) -> Array:
    """The row of a whole array at these places."""
    array = jnp.asarray(array)
    taken = {axis: place for axis, place in zip(axes, places, strict=True) if axis is not None}
    for axis in sorted(taken, reverse=True):
        array = lax.dynamic_index_in_dim(array, taken[axis], axis, keepdims=False)
    return array


def _rows_or_shared(atom: Any, axes: IndexAxes) -> Any:
    if all(axis is None for axis in axes):
        return atom
    return Rows(atom, axes)


def _without(shape: Sequence[int], axes: Sequence[int | None]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)
