"""The one description of each primitive that holds programs: calls, branches, loops and maps.

A `HigherOrder` says how each value passes between such an equation and its bodies. For

    total, ys = lax.scan(lambda total, x: (total + table[x], x), total, xs)

the inputs of the body are `table` (`SHARED`), `total` (`CARRIED`) and `x` (`STACKED`).

`analysis.py` uses it to follow values through the bodies, and `rebuilding.py` to rewrite them.
`inline`, at the end of this file, uses it to flatten a program into one list of equations.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import EqnHandler, interpret, live_eqns, plain_step, variables


class OperandKind(enum.Enum):
    """How a value inside a body is related to the operand or the result outside it."""

    INLINE = enum.auto()
    """They are the same, and the body might as well stand in the equation's place."""
    SHARED = enum.auto()
    """They are the same, but the body is a program of its own."""
    CUSTOM = enum.auto()
    """They are the same, but derivatives come from someone's rule and not from the body."""
    SHARDED = enum.auto()
    """The value inside is one device's block."""
    STACKED = enum.auto()
    """The value inside is one entry along axis 0."""
    CARRIED = enum.auto()
    """Each turn of a loop hands it to the next."""
    ACCUMULATED = enum.auto()
    """It is carried, and each turn does nothing but add to it, as to a sum of gradients."""


class HigherOrder(NamedTuple):
    """An equation with bodies, which all take the same inputs and give the same outputs."""

    eqn: Eqn
    bodies: list[Program]
    inputs: list[OperandKind]
    """One for each input of a body. They stand for the last operands of the equation."""
    outputs: list[OperandKind]

    @property
    def first_input(self) -> int:
        """How many operands no body sees, such as the one that chooses a branch."""
        return len(self.eqn.invars) - len(self.inputs)

    @property
    def carries(self) -> list[tuple[int, int]]:
        """The position of each carried value among the inputs, and among the outputs."""
        return list(zip(_carried(self.inputs), _carried(self.outputs), strict=True))


def as_higher_order(eqn: Eqn) -> HigherOrder | None:
    """The description of `eqn`, if it has bodies.

    A `while` has none here. JAX cannot take its gradient, so it is an operation like any other.
    """
    describe = _DESCRIBE.get(compat.operation_name(eqn))
    return describe(eqn) if describe else None


def has_bodies(eqn: Eqn) -> bool:
    return compat.operation_name(eqn) in _DESCRIBE


def _carried(kinds: list[OperandKind]) -> list[int]:
    carried = (OperandKind.CARRIED, OperandKind.ACCUMULATED)
    return [position for position, kind in enumerate(kinds) if kind in carried]


def _all_alike(kind: OperandKind) -> Callable[[Eqn], HigherOrder]:
    def describe(eqn: Eqn) -> HigherOrder:
        bodies = compat.bodies(eqn)
        return HigherOrder(eqn, bodies, [kind] * len(bodies[0].invars), [kind] * len(eqn.outvars))

    return describe


def _scan(eqn: Eqn) -> HigherOrder:
    """A carry that is only added to is told apart, since it can stay a sum of rows."""
    (body,) = compat.bodies(eqn)
    num_consts, num_carries = compat.scan_counts(eqn)
    users = _users(body)
    carries = []
    for position in range(num_carries):
        if _only_added_to(body.invars[num_consts + position], users) == position:
            carries.append(OperandKind.ACCUMULATED)
        else:
            carries.append(OperandKind.CARRIED)
    xs = [OperandKind.STACKED] * (len(body.invars) - num_consts - num_carries)
    ys = [OperandKind.STACKED] * (len(body.outvars) - num_carries)
    return HigherOrder(eqn, [body], [OperandKind.SHARED] * num_consts + carries + xs, carries + ys)


def _users(program: Program) -> dict[Any, list[Eqn | int]]:
    """For each variable, the equations that read it and the positions at which it is returned."""
    users: dict[Any, list[Eqn | int]] = {}
    for eqn in live_eqns(program):
        for var in variables(eqn.invars):
            users.setdefault(var, []).append(eqn)
    for position, atom in enumerate(program.outvars):
        for var in variables([atom]):
            users.setdefault(var, []).append(position)
    return users


def _only_added_to(var: Any, users: dict[Any, list[Eqn | int]]) -> int | None:
    """The output to which a chain of additions leads from `var`, if nothing else reads them."""
    while len(users.get(var, ())) == 1:
        (user,) = users[var]
        if isinstance(user, int):
            return user
        operand = next(i for i, atom in enumerate(user.invars) if atom is var)
        result = _result_that_adds_to(user, operand)
        if result is None:
            break
        var = user.outvars[result]
    return None


def _result_that_adds_to(eqn: Eqn, operand: int) -> int | None:
    """The result of `eqn` that is an operand plus something else, if that is its only use."""
    name = eqn.primitive.name
    if name in ("add", "add_any") or (name in ("sub", "scatter-add") and operand == 0):
        return 0
    outer = as_higher_order(eqn) if name in (*compat.CALLS, "cond", "scan") else None
    if outer is None or operand < outer.first_input:
        return None
    position = operand - outer.first_input
    if name == "scan":
        is_accumulated = outer.inputs[position] is OperandKind.ACCUMULATED
        return dict(outer.carries)[position] if is_accumulated else None
    # Each branch must add to the operand, and all must return it at the same position.
    results = {_only_added_to(body.invars[position], _users(body)) for body in outer.bodies}
    return results.pop() if len(results) == 1 else None


_DESCRIBE: dict[str, Callable[[Eqn], HigherOrder]] = {
    **dict.fromkeys(compat.CALLS, _all_alike(OperandKind.INLINE)),
    **dict.fromkeys(compat.CUSTOM_CALLS, _all_alike(OperandKind.CUSTOM)),
    **dict.fromkeys(compat.CHECKPOINTS, _all_alike(OperandKind.SHARED)),
    "cond": _all_alike(OperandKind.SHARED),
    "shard_map": _all_alike(OperandKind.SHARDED),
    "scan": _scan,
}


# Inlining.


LONGEST_SCAN = 64
"""A longer `scan` stays as it is. Its unrolled form would take too long to compile."""


def inline(program: Program, is_wanted: Callable[[Eqn], bool]) -> Program:
    """`program`, with each call, `cond` and short `scan` that `is_wanted` replaced by its steps.

    A `cond` becomes a choice between the results of all its branches. A custom derivative is lost.
    """

    def step(eqn: Eqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name == "custom_linear_solve" and is_wanted(eqn):
            return _linear_solve(eqn, operands, step)
        if _can_expand(eqn) and is_wanted(eqn):
            return _call(eqn, compat.expansion(eqn), operands, step)
        outer = as_higher_order(eqn)
        if outer is None or not _can_inline(outer) or not is_wanted(eqn):
            return plain_step(eqn, operands)
        if eqn.primitive.name == "cond":
            return _choice(outer, operands, step)
        if eqn.primitive.name == "scan":
            return _unrolled(outer, operands, step)
        return _call(eqn, outer.bodies[0], operands, step)

    types = [var.aval for var in program.invars]
    return compat.program_of(jax.make_jaxpr(lambda *args: interpret(program, args, step))(*types))


def _can_expand(eqn: Eqn) -> bool:
    """A function such as `searchsorted` gives integers, and so has no derivative to lose."""
    if eqn.primitive.name != compat.HIGH_LEVEL_CALL:
        return False
    return all(jnp.issubdtype(var.aval.dtype, jnp.integer) for var in eqn.outvars)


def _can_inline(outer: HigherOrder) -> bool:
    eqn = outer.eqn
    if eqn.primitive.name == "cond":
        return not eqn.effects
    if eqn.primitive.name == "scan":
        return 0 < eqn.params["length"] <= LONGEST_SCAN
    return OperandKind.SHARDED not in outer.outputs


def _call(eqn: Eqn, body: Program, operands: list[Any], step: EqnHandler) -> list[Any]:
    # JAX caches a body, whose equations then name whoever called it first.
    eqns = [inner.replace(source_info=eqn.source_info) for inner in body.eqns]
    return interpret(body._replace(eqns=eqns), operands, step)


def _linear_solve(eqn: Eqn, operands: list[Any], step: EqnHandler) -> list[Any]:
    """The operands are the constants of four programs, of which one solves, and then `b`."""
    counts = eqn.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    args = operands[start : start + counts.solve] + operands[sum(counts) :]
    return _call(eqn, compat.program_of(eqn.params["jaxprs"].solve), args, step)


def _choice(outer: HigherOrder, operands: list[Any], step: EqnHandler) -> list[Array]:
    """A `cond` as all its branches, and then a `select_n` for each result."""
    index, *args = operands
    branches = [interpret(body, args, step) for body in outer.bodies]
    choices = [(index, *cases) for cases in zip(*branches, strict=True)]
    return [lax.select_n(*vary_like(choice, choice)) for choice in choices]


def _unrolled(outer: HigherOrder, operands: list[Any], step: EqnHandler) -> list[Any]:
    """A `scan` as one copy of its body for each turn."""
    turns = list(range(outer.eqn.params["length"]))
    if outer.eqn.params["reverse"]:
        turns.reverse()

    inputs = list(operands)
    outputs = {}
    for turn in turns:
        for position, kind in enumerate(outer.inputs):
            if kind is OperandKind.STACKED:
                inputs[position] = lax.index_in_dim(operands[position], turn, keepdims=False)
        outputs[turn] = interpret(outer.bodies[0], inputs, step)
        for input_position, output_position in outer.carries:
            inputs[input_position] = outputs[turn][output_position]

    results = list(outputs[turns[-1]])
    for position, kind in enumerate(outer.outputs):
        if kind is OperandKind.STACKED:
            results[position] = jnp.stack([outputs[turn][position] for turn in sorted(turns)])
    return results
