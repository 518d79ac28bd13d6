"""Which values of the backward program are sums of rows, read from its equations alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import live_eqns, variables
from jaxonehot._kernels import unpool_p
from jaxonehot._transforms.windows import is_lookup, windows_of


class Fact(NamedTuple):
    """What is known of one value. The default is an ordinary array."""

    sparse: bool = False
    zero: bool = False
    looked_up: bool = False
    """Whether the gradient of a lookup is part of it, even if it is dense."""
    culprit: Eqn | None = None
    """The operation that made it dense."""


ZERO = Fact(sparse=True, zero=True)

UNCHANGED = (*compat.PLACEMENTS, "copy", "name", "convert_element_type")
"""Primitives whose result has the rows of their operand."""


def _sum(facts: Sequence[Fact]) -> Fact:
    dense = [fact for fact in facts if not fact.sparse]
    return Fact(
        not dense,
        all(fact.zero for fact in facts),
        any(fact.looked_up for fact in facts),
        next((fact.culprit for fact in dense if fact.culprit), None),
    )


class Facts:
    """The fact of each value of a program, given those of its inputs."""

    def __init__(self, program: Program, inputs: Sequence[Fact] | None = None) -> None:
        self._known: dict[Any, Fact] = dict(zip(program.invars, inputs or (), strict=False))
        for eqn in live_eqns(program):
            self._known.update(zip(eqn.outvars, _results(eqn, self.of(eqn.invars)), strict=True))
        self.results = self.of(program.outvars)

    def of(self, atoms: Sequence[Any]) -> list[Fact]:
        return [
            _of_literal(a) if isinstance(a, Literal) else self._known.get(a, Fact()) for a in atoms
        ]


def _of_literal(literal: Literal) -> Fact:
    return Fact() if np.any(np.asarray(literal.val)) else ZERO


def _results(eqn: Eqn, operands: list[Fact]) -> list[Fact]:
    name = eqn.primitive.name
    if eqn.primitive is unpool_p:
        is_sparse = not eqn.params["mapped"] and 0 not in eqn.outvars[0].aval.shape
        return [Fact(sparse=is_sparse, looked_up=True, culprit=None if is_sparse else eqn)]
    if name in _NESTED:
        return _NESTED[name](eqn, operands)
    positions = carriers(eqn, operands)
    if positions is None:
        return [_dense(eqn, operands, var.aval) for var in eqn.outvars]
    fact = _sum([operands[position] for position in positions])
    if windows := windows_of(eqn):
        is_stack = len(windows.shape) > 2 and windows.shape[1] > windows.shape[0]
        if is_stack and any(f.looked_up for p, f in enumerate(operands) if p not in positions):
            return [Fact(looked_up=True, culprit=eqn)]  # `stack[feature][ids]`
        return [fact._replace(zero=False, looked_up=fact.looked_up or is_lookup(eqn, windows))]
    return [fact]


def _dense(eqn: Eqn, operands: list[Fact], aval: Any) -> Fact:
    """A lookup's gradient is followed while it keeps its size, but not into other parameters."""
    name = eqn.primitive.name
    if name in ("scatter-add", "dynamic_update_slice") and operands[0].zero:
        return Fact(looked_up=True, culprit=eqn)
    size = getattr(aval, "size", None)
    pairs = zip(operands, eqn.invars, strict=True)
    sources = [f for f, v in pairs if f.looked_up and (name == "split" or v.aval.size == size)]
    if not sources or name == "dot_general":
        return Fact(culprit=eqn)
    return Fact(looked_up=True, culprit=sources[0].culprit or eqn)


def carriers(eqn: Eqn, operands: Sequence[Fact]) -> Sequence[int] | None:
    """The operands whose rows are the result's, which is sparse if they all are."""
    find = _CARRIERS.get(eqn.primitive.name)
    positions = find(eqn, operands) if find else None
    if positions is None or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return None
    height = eqn.outvars[0].aval.shape[:1]
    fits = all(operands[p].zero or eqn.invars[p].aval.shape[:1] == height for p in positions)
    return positions if fits else None


def _first(eqn: Eqn, operands: Sequence[Fact]) -> Sequence[int]:
    return [0]


def _whole(eqn: Eqn, operands: Sequence[Fact], positions: Sequence[int]) -> Any:
    """`positions`, unless the operation broadcasts one of them."""
    shape = eqn.outvars[0].aval.shape
    same = all(operands[p].zero or eqn.invars[p].aval.shape == shape for p in positions)
    return positions if same else None


def _product(eqn: Eqn, operands: Sequence[Fact]) -> Sequence[int] | None:
    # A zero scalar does not count: a scale that happens to be 0 should not change the type.
    options = [p for p in (0, 1) if operands[p].sparse and eqn.invars[p].aval.ndim]
    return _whole(eqn, operands, options[:1]) if options else None


def _psum(eqn: Eqn, operands: Sequence[Fact]) -> Sequence[int] | None:
    by_name = not any(isinstance(axis, int) for axis in eqn.params["axes"])
    return (
        [0] if by_name and len(operands) == 1 and not eqn.params.get("axis_index_groups") else None
    )


_CARRIERS: dict[str, Callable[[Eqn, Sequence[Fact]], Sequence[int] | None]] = {
    **dict.fromkeys([*UNCHANGED, "neg", "real", "conj"], _first),
    **dict.fromkeys(["add_any", "add"], lambda eqn, xs: _whole(eqn, xs, [0, 1])),
    **dict.fromkeys(["psum", "psum_invariant"], _psum),
    "mul": _product,
    "div": lambda eqn, xs: _whole(eqn, xs, [0]) if xs[0].sparse else None,
    "select_n": lambda eqn, xs: _whole(eqn, xs, range(1, len(xs))),
    "reshape": lambda eqn, xs: [0] if eqn.params["dimensions"] is None else None,
    "broadcast_in_dim": lambda eqn, xs: [0] if xs[0].zero else None,
    "scatter-add": lambda eqn, xs: [0] if windows_of(eqn) else None,
    "dynamic_update_slice": lambda eqn, xs: [0] if xs[0].zero and windows_of(eqn) else None,
    "pad": lambda eqn, xs: [1] if xs[1].zero and windows_of(eqn) else None,
}


def _call(eqn: Eqn, operands: list[Fact]) -> list[Fact]:
    return Facts(compat.bodies(eqn)[0], operands).results


def _cond(eqn: Eqn, operands: list[Fact]) -> list[Fact]:
    branches = [Facts(body, operands[1:]).results for body in compat.bodies(eqn)]
    return [_sum(facts) for facts in zip(*branches, strict=True)]


def accumulators(eqn: Eqn) -> list[bool]:
    """For each carry of a `scan`, whether the body does nothing but add to it."""
    (body,), (consts, carries) = compat.bodies(eqn), compat.scan_counts(eqn)
    users: dict[Any, list[Any]] = {}
    for inner in live_eqns(body):
        for var in variables(inner.invars):
            users.setdefault(var, []).append(inner)
    for position, var in enumerate(body.outvars):
        if not isinstance(var, Literal):
            users.setdefault(var, []).append(position)

    def only_grows(var: Any, position: int) -> bool:
        while len(users.get(var, ())) == 1 and not isinstance(user := users[var][0], int):
            name = user.primitive.name
            if name != "add_any" and not (name == "scatter-add" and user.invars[0] is var):
                return False
            var = user.outvars[0]
        return users.get(var) == [position]

    return [only_grows(body.invars[consts + i], i) for i in range(carries)]


def scan_inputs(eqn: Eqn, operands: list[Fact], from_zero: Sequence[bool]) -> list[Fact]:
    """The facts of a `scan` body's inputs, if the carries `from_zero` start each step at 0."""
    consts, carries = compat.scan_counts(eqn)
    xs = [Fact()] * (len(operands) - consts - carries)
    return [*operands[:consts], *(ZERO if flag else Fact() for flag in from_zero), *xs]


def _scan(eqn: Eqn, operands: list[Fact]) -> list[Fact]:
    (consts, carries), adds = compat.scan_counts(eqn), accumulators(eqn)
    results = _call(eqn, scan_inputs(eqn, operands, adds))
    pairs = zip(operands[consts : consts + carries], results, strict=False)
    totals = [_sum(pair) for pair in pairs] + results[carries:]
    flags = adds + [False] * (len(totals) - carries)
    return [f if flag else _made_dense(f, eqn) for f, flag in zip(totals, flags, strict=True)]


def _shard_map(eqn: Eqn, operands: list[Fact]) -> list[Fact]:
    results = Facts(compat.bodies(eqn)[0]).results
    by_rows = [not any(tuple(spec)[1:]) and not spec.unreduced for spec in eqn.params["out_specs"]]
    return [f if ok else _made_dense(f, eqn) for f, ok in zip(results, by_rows, strict=True)]


def _made_dense(fact: Fact, eqn: Eqn) -> Fact:
    return Fact(looked_up=fact.looked_up, culprit=fact.culprit or eqn)


_NESTED: dict[str, Callable[[Eqn, list[Fact]], list[Fact]]] = {
    **dict.fromkeys([*compat.CALLS, *compat.CHECKPOINTS], _call),
    "cond": _cond,
    "device_put": lambda eqn, operands: operands,
    "scan": _scan,
    "shard_map": _shard_map,
}
