"""Carrying symbolic values into calls and control flow, for the passes over the forward program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import all_built, built

Run = Callable[[Program, Sequence[Any]], list[Any]]
"""Interprets a body with the rules of the pass."""


def _call(eqn: Eqn, args: list[Any], run: Run) -> list[Any]:
    return run(compat.bodies(eqn)[0], args)


def _checkpoint(eqn: Eqn, args: list[Any], run: Run) -> list[Any]:
    prevent_cse = eqn.params["prevent_cse"]
    return jax.checkpoint(
        lambda: all_built(_call(eqn, args, run)),
        policy=eqn.params["policy"],
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
    )()


def _cond(eqn: Eqn, args: list[Any], run: Run) -> list[Any]:
    def branch(body: Program) -> Callable[[], list[Any]]:
        return lambda: all_built(run(body, args[1:]))

    return compat.switch_like(eqn, built(args[0]), list(map(branch, compat.bodies(eqn))))


def _scan(eqn: Eqn, args: list[Any], run: Run) -> list[Any]:
    num_consts, num_carry = compat.scan_counts(eqn)
    consts, carry = args[:num_consts], all_built(args[num_consts : num_consts + num_carry])
    xs = args[num_consts + num_carry :]
    # A value that can give its own slices is indexed by the step's number, and so stays unbuilt.
    slicers = [getattr(x, "slicer", None) for x in xs]
    steps = jax.numpy.arange(eqn.params["length"])

    def body(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        slices = [f(x) if f else x for f, x in zip(slicers, slices, strict=True)]
        results = all_built(_call(eqn, [*consts, *carry, *slices], run))
        return results[:num_carry], results[num_carry:]

    xs = all_built(steps if slicer else x for slicer, x in zip(slicers, xs, strict=True))
    carry, ys = compat.scan_like(eqn, body, carry, xs)
    return [*carry, *ys]


def _shard_map(eqn: Eqn, args: list[Any], run: Run) -> list[Any]:
    body = lambda *args: all_built(_call(eqn, list(args), run))
    return compat.shard_map_like(eqn, body, all_built(args))


ENTER: dict[str, Callable[[Eqn, list[Any], Run], list[Any]]] = {
    **dict.fromkeys(compat.CALLS, _call),
    **dict.fromkeys(compat.CHECKPOINTS, _checkpoint),
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
}
"""For each primitive with a body, a rule that rebuilds it around the rewritten body."""
