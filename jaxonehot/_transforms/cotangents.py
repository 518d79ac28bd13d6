"""The pass that replays JAX's backward program, and keeps the gradients of lookups as rows.

Only values on their way to a result that is wanted sparse are treated specially. All else is
computed by the very equations that `jax.grad` would run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import (
    all_built,
    built,
    conform,
    interpret,
    live_eqns,
    plain_step,
    trace,
    variables,
)
from jaxonehot._transforms import eager, rows
from jaxonehot._transforms.facts import Fact, Facts, carriers, scan_inputs
from jaxonehot._transforms.rows import Parts, Sparse


def replay(
    program: Program, args: Sequence[Any], wanted: Sequence[bool], inputs: list[Fact] | None = None
) -> list[Any]:
    """The results of `program`: a `Sparse` where `wanted`, which the facts must allow."""
    facts = Facts(program, inputs)
    kept = _kept_sparse(program, facts, wanted)

    def step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        keep = [var in kept for var in eqn.outvars]
        if not any(keep):
            spread = rows.spread(eqn, args)
            return plain_step(eqn, args) if spread is None else [spread]
        operands = facts.of(eqn.invars)
        if eqn.primitive.name in _NESTED:
            return _NESTED[eqn.primitive.name](eqn, args, keep, operands)
        if facts.of(eqn.outvars)[0].zero:
            return [Sparse((), eqn.outvars[0].aval)]
        return [rows.apply(eqn, args, carriers(eqn, operands) or ())]

    results = interpret(program, args, step)
    return [x if keep else built(x) for x, keep in zip(results, wanted, strict=True)]


def _kept_sparse(program: Program, facts: Facts, wanted: Sequence[bool]) -> set[Any]:
    """The wanted results, and the sparse values that they are made of."""
    kept = set(variables(var for var, flag in zip(program.outvars, wanted, strict=True) if flag))
    for eqn in reversed(live_eqns(program)):
        if not kept.isdisjoint(eqn.outvars):
            operands = facts.of(eqn.invars)
            nested = eqn.primitive.name in _NESTED
            for position in range(len(operands)) if nested else carriers(eqn, operands) or ():
                if operands[position].sparse and eqn.invars[position].aval.ndim:
                    kept.update(variables([eqn.invars[position]]))
    return kept


def _outward(results: list[Any]) -> list[Any]:
    """Results as pytrees, to cross the boundary of a loop, a branch or a `shard_map`."""
    return [x.parts if isinstance(x, Sparse) else x for x in results]


def _inward(eqn: Eqn, results: Sequence[Any], keep: list[bool]) -> list[Any]:
    triples = zip(results, keep, eqn.outvars, strict=True)
    return [Sparse(tuple(x), var.aval) if flag else x for x, flag, var in triples]


def _call(eqn: Eqn, args: list[Any], keep: list[bool], operands: list[Fact]) -> list[Any]:
    return replay(compat.bodies(eqn)[0], args, keep, operands)


def _checkpoint(eqn: Eqn, args: list[Any], keep: list[bool], operands: list[Fact]) -> list[Any]:
    if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
        # The barrier is what keeps XLA from sharing the recomputation with the forward pass.
        held = [i for i, x in enumerate(args) if not isinstance(x, Sparse)]
        barred = lax.optimization_barrier(all_built(args[i] for i in held))
        replaced = dict(zip(held, barred, strict=True))
        args = [replaced.get(i, x) for i, x in enumerate(args)]
    return _call(eqn, args, keep, operands)


def _cond(eqn: Eqn, args: list[Any], keep: list[bool], operands: list[Fact]) -> list[Any]:
    """Each branch returns the parts of all branches, with no ids in those of the others."""
    traced = [
        trace(lambda body=body: _outward(replay(body, args[1:], keep, operands[1:])))
        for body in compat.bodies(eqn)
    ]
    layouts = [restore([var.aval for var in program.outvars]) for program, restore in traced]

    def branch(number: int) -> list[Any]:
        program, restore = traced[number]
        results = restore(interpret(program, []))
        for i in (i for i, flag in enumerate(keep) if flag):
            parts = [_nothing(layout[i], eqn.outvars[i].aval.shape[0]) for layout in layouts]
            results[i] = sum([*parts[:number], results[i], *parts[number + 1 :]], ())
        return results

    branches = [lambda number=number: branch(number) for number in range(len(traced))]
    return _inward(eqn, compat.switch_like(eqn, built(args[0]), branches), keep)


def _nothing(layout: Parts, height: int) -> Parts:
    def full(aval: Any, value: int) -> Any:
        return None if aval is None else conform(jnp.full(aval.shape, value, aval.dtype), aval)

    zeros = jax.tree.map(lambda aval: full(aval, 0), layout)
    return tuple(z._replace(ids=full(p.ids, height)) for z, p in zip(zeros, layout, strict=True))


def _scan(eqn: Eqn, args: list[Any], keep: list[bool], operands: list[Fact]) -> list[Any]:
    """A table-shaped accumulator becomes a stacked output: the rows of each step."""
    (body,), (num_consts, num_carry) = compat.bodies(eqn), compat.scan_counts(eqn)
    consts, start = args[:num_consts], args[num_consts : num_consts + num_carry]
    inputs = scan_inputs(eqn, operands, keep[:num_carry])
    carried = [i for i in range(num_carry) if not keep[i]]

    def step(carry: dict[int, Any], xs: list[Any]) -> tuple[dict[int, Any], dict[int, Any]]:
        state = [carry.get(i, Sparse((), eqn.outvars[i].aval)) for i in range(num_carry)]
        results = dict(enumerate(_outward(replay(body, [*consts, *state, *xs], keep, inputs))))
        return {i: results.pop(i) for i in carried}, results

    xs = all_built(args[num_consts + num_carry :])
    carry, ys = compat.scan_like(eqn, step, {i: built(start[i]) for i in carried}, xs)
    for i in (i for i, flag in enumerate(keep) if flag):
        ys[i] = start[i].parts + tuple(part.summed() for part in ys[i])
    return _inward(eqn, [(carry | ys)[i] for i in range(len(keep))], keep)


def _shard_map(eqn: Eqn, args: list[Any], keep: list[bool], operands: list[Fact]) -> list[Any]:
    def leaving(result: Any, spec: Any) -> Any:
        axes = next(iter(spec), None)
        if not isinstance(result, Sparse) or not axes:
            return result
        parts = rows.offset_by_shard(result, axes)
        return vary_like(parts, parts)

    def body(*args: Any) -> list[Any]:
        results = replay(compat.bodies(eqn)[0], args, keep)
        return _outward(list(map(leaving, results, eqn.params["out_specs"])))

    specs = [
        jax.P(*tuple(s)[:1]) if k else s for s, k in zip(eqn.params["out_specs"], keep, strict=True)
    ]
    results = compat.shard_map_like(eqn, body, all_built(args), specs)
    return _inward(
        eqn, [rows.replicated(x) if k else x for x, k in zip(results, keep, strict=True)], keep
    )


_NESTED: dict[str, Callable[[Eqn, list[Any], list[bool], list[Fact]], list[Any]]] = {
    **dict.fromkeys(compat.CALLS, _call),
    **dict.fromkeys(compat.CHECKPOINTS, _checkpoint),
    "cond": _cond,
    "device_put": eager.move_back,
    "scan": _scan,
    "shard_map": _shard_map,
}
