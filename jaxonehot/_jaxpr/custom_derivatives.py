"""Keeping a function's own derivative rule when that function runs on one row.

Inlining `jax.nn.softplus` or `jnp.linalg.solve` keeps its values but loses that rule, and the
derivative of a step would be wrong. So such a call stays one equation. Its body is read into a
function of one row, and so is its derivative, if anyone asks for that.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, Var

from jaxonehot._core.sharding import vary_like
from jaxonehot._core.trees import partition
from jaxonehot._jaxpr import compat, primitives
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.interpreter import live_eqns, plain_step
from jaxonehot._jaxpr.row_rules import OperandAxes, RowWise, shape_of

_LINEAR_SOLVE = "custom_linear_solve"


def has_own_derivative(eqn: Eqn) -> bool:
    return compat.operation_name(eqn) in (*compat.CUSTOM_CALLS, _LINEAR_SOLVE)


def row_wise(eqn: Eqn, axis: int) -> RowWise | None:
    """`primitives.row_wise`, also for the calls that have a derivative rule of their own."""
    if not has_own_derivative(eqn):
        return primitives.row_wise(eqn, axis)
    if any(atom.aval.manual_axis_type.varying for atom in eqn.invars):
        return None  # Inside `shard_map`, only a flat program can be fitted to its devices.
    if eqn.primitive.name == _LINEAR_SOLVE:
        return _linear_solve(eqn, axis)
    return _custom_call(eqn, axis)


def row_wise_with_derivative(eqn: Eqn, axis: int) -> RowWise | None:
    """`row_wise` for a loss, where a checkpoint counts too and the derivative will be taken."""
    if compat.operation_name(eqn) not in (*compat.CUSTOM_CALLS, *compat.CHECKPOINTS):
        return row_wise(eqn, axis)
    rule = _custom_call(eqn, axis)
    is_float = [jnp.issubdtype(atom.aval.dtype, jnp.inexact) for atom in eqn.invars]
    try:
        return rule if rule and _read_derivative(eqn, axis, is_float, rule.operand_axes) else None
    except Exception:
        # The rule is someone's own code, and JAX has no one error for what it cannot transpose.
        return None


def stays_a_call(eqn: Eqn, heights: Collection[int]) -> bool:
    """Whether `eqn` has a derivative rule of its own, and can run on rows without being inlined."""
    if not has_own_derivative(eqn) or not eqn.outvars:
        return False
    axes = [axis for axis, size in enumerate(shape_of(eqn.outvars[0])) if size in heights]
    return any(row_wise(eqn, axis) is not None for axis in axes)


def _linear_solve(eqn: Eqn, axis: int) -> RowWise | None:
    """The rule for `custom_linear_solve`, which is row-wise if all four of its programs are.

    Its operands are the constants of each program, and then the right-hand side.
    """
    height = shape_of(eqn.outvars[0])[axis]
    parts: list[tuple[RowWise, slice]] = []
    operand_axes: list[int | None] = []
    for jaxpr, count in zip(eqn.params["jaxprs"], eqn.params["const_lengths"], strict=True):
        if jaxpr is None:
            return None
        part = _read_rows(inline(compat.program_of(jaxpr), lambda _: True), axis, height)
        if part is None or part.operand_axes[count:] != [axis] * len(eqn.outvars):
            return None
        parts.append((part, slice(len(operand_axes), len(operand_axes) + count)))
        operand_axes += part.operand_axes[:count]

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        def function_of(part: RowWise, constants: slice) -> Callable[[list[Array]], list[Array]]:
            return lambda vector: part.on_one_row(row_id, [*operands[constants], *vector])

        matvec, _, solve, transpose_solve = (function_of(*each) for each in parts)
        return lax.custom_linear_solve(
            matvec,
            operands[len(operand_axes) :],
            solve=lambda _, vector: solve(vector),
            transpose_solve=lambda _, vector: transpose_solve(vector),
        )

    needs_id = any(part.needs_id for part, _ in parts)
    return RowWise(operand_axes + [axis] * len(eqn.outvars), on_one_row, needs_id)


def _custom_call(eqn: Eqn, axis: int) -> RowWise | None:
    """The function of one row gets a `custom_jvp`, which runs the original rule on one row."""
    height = shape_of(eqn.outvars[0])[axis]
    types = [atom.aval for atom in eqn.invars]
    call = compat.program_of(jax.make_jaxpr(lambda *args: plain_step(eqn, args))(*types))
    body = _read_rows(inline(call, lambda _: True), axis, height)
    if body is None:
        return None

    @jax.custom_jvp
    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        return body.on_one_row(row_id, operands)

    def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
        row_id, operands = primals
        is_perturbed = [not isinstance(tangent, SymbolicZero) for tangent in tangents[1]]
        perturbations, _ = partition(tangents[1], is_perturbed)
        derivative = _read_derivative(eqn, axis, is_perturbed, body.operand_axes)
        if derivative is None:
            raise ValueError(
                "jaxonehot cannot differentiate this step: a function of the table has a "
                f"derivative rule (`{compat.operation_name(eqn)}`) that does not treat each row "
                "alone. Ask grad for a dense gradient, with sparse=False."
            )
        changes = derivative.on_one_row(row_id, [*operands, *perturbations])
        return on_one_row(row_id, operands), changes

    on_one_row.defjvp(jvp, symbolic_zeros=True)
    return body._replace(on_one_row=on_one_row)


def _read_derivative(
    eqn: Eqn, axis: int, is_perturbed: list[bool], operand_axes: OperandAxes
) -> RowWise | None:
    """The change in the results of `eqn`, from its operands and the changes in those perturbed."""
    types = [atom.aval for atom in eqn.invars]
    height = shape_of(eqn.outvars[0])[axis]

    def changes(operands: list[Array], perturbations: list[Array]) -> list[Array]:
        perturbed, combine = partition(operands, is_perturbed)
        call = lambda perturbed: plain_step(eqn, combine(perturbed))
        if "vjp" not in compat.operation_name(eqn):
            return jax.jvp(call, (perturbed,), (perturbations,))[1]
        # A `custom_vjp` has no forward mode, but the transpose of its pullback is one.
        results, pull_back = jax.vjp(call, perturbed)
        return jax.linear_transpose(pull_back, results)((perturbations,))[0]

    positions = [position for position, flag in enumerate(is_perturbed) if flag]
    traced = jax.make_jaxpr(changes)(types, [types[position] for position in positions])
    program = inline(compat.program_of(traced), lambda inner: not stays_a_call(inner, [height]))
    given_axes = [*operand_axes, *(operand_axes[position] for position in positions)]
    return _read_rows(program, axis, height, given_axes)


def _read_rows(
    program: Program, axis: int, height: int, given_axes: OperandAxes | None = None
) -> RowWise | None:
    """How `program` computes one row of its results, if it needs no other row for that.

    The walk goes backwards, and notes for each value the axis of its rows, or None if it is shared.
    """
    axes: dict[Var, int | None] = dict.fromkeys(program.constvars)
    if given_axes is not None:
        axes.update(zip(program.invars, given_axes, strict=True))

    def agrees(atoms: Sequence[Any], wanted_axes: OperandAxes) -> bool:
        """Note the axis of each atom's rows. False if another use of it needs another axis."""
        for atom, wanted in zip(atoms, wanted_axes, strict=True):
            if wanted is None and height in shape_of(atom) and height > 1:
                return False  # It may be a table, of which a row program sees only one row.
            if not isinstance(atom, Literal) and axes.setdefault(atom, wanted) != wanted:
                return False
        return True

    has_rows = lambda atom: shape_of(atom)[axis : axis + 1] == (height,)
    if any(eqn.effects for eqn in program.eqns):
        return None
    if not all(map(has_rows, program.outvars)):
        return None
    if not agrees(program.outvars, [axis] * len(program.outvars)):
        return None

    steps: list[tuple[Eqn, RowWise]] = []
    for eqn in reversed(live_eqns(program)):
        # All the results that are used must have their rows along the same axis.
        result_axis, *other_axes = {axes[var] for var in eqn.outvars if var in axes}
        rule = _shared(eqn) if result_axis is None else row_wise(eqn, result_axis)
        if other_axes or rule is None or not agrees(eqn.invars, rule.operand_axes):
            return None
        steps.insert(0, (eqn, rule))

    def on_one_row(row_id: Array, operands: list[Array]) -> list[Array]:
        values = dict(zip(program.constvars, program.consts, strict=True))
        values.update(zip(program.invars, operands, strict=True))
        value_of = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for eqn, rule in steps:
            with eqn.ctx.manager:
                results = rule.on_one_row(row_id, list(map(value_of, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(value_of, program.outvars))

    # The body does not show the rows of an operand that only the derivative reads. They are taken
    # to lie along the same axis as those of the results.
    for var in program.invars:
        if var not in axes and not agrees([var], [axis if has_rows(var) else None]):
            return None
    needs_id = any(rule.needs_id for _, rule in steps)
    return RowWise([axes[var] for var in program.invars], on_one_row, needs_id)


def _shared(eqn: Eqn) -> RowWise:
    """An equation that makes no rows runs as it is."""
    if eqn.primitive.name == "pvary":
        return RowWise([None], lambda row_id, xs: xs)  # Its operand may vary already.
    return RowWise([None] * len(eqn.invars), lambda row_id, xs: plain_step(eqn, vary_like(xs, xs)))
