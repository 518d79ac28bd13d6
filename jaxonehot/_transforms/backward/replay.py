"""The pass that replays JAX's backward program, and keeps the gradients of lookups as rows.

Only values on their way to a result that is wanted sparse are treated specially. All else is
computed by the very equations that `jax.grad` would run.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxonehot._jaxpr.analysis import Findings
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import built, interpret, live_eqns, plain_step, variables
from jaxonehot._jaxpr.rebuilding import Sums, can_rebuild, rebuild
from jaxonehot._transforms.backward.forms import Form
from jaxonehot._transforms.backward.rules import RULES, carriers_of
from jaxonehot._transforms.backward.values import RowSums, SumOfRows, as_repeated, parts_of


def replay(forms: Findings[Form], args: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The results of the program that `forms` describes.

    Each that is `wanted`, which its form must allow, is a `SumOfRows`. The others are arrays.
    """
    kept = _kept_as_rows(forms, wanted)

    def step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
        is_kept = [var in kept for var in eqn.outvars]
        if not any(is_kept):
            repeated = as_repeated(eqn, args)
            return [repeated] if repeated else plain_step(eqn, args)
        if can_rebuild(eqn):
            return _replay_bodies(eqn, args, is_kept, forms.inside[eqn])
        if eqn.primitive.name == "device_put":
            return _move(eqn, args, is_kept)
        return [_apply_rule(eqn, args, forms)]

    results = interpret(forms.program, args, step)
    return [
        SumOfRows(parts_of(result), var.aval) if is_wanted else built(result)
        for result, var, is_wanted in zip(results, forms.program.outvars, wanted, strict=True)
    ]


def _kept_as_rows(forms: Findings[Form], wanted: Sequence[bool]) -> set[Any]:
    """The wanted results, and the sparse values that they are made of."""
    outputs = zip(forms.program.outvars, wanted, strict=True)
    kept = set(variables(var for var, is_wanted in outputs if is_wanted))
    for eqn in reversed(live_eqns(forms.program)):
        if kept.isdisjoint(eqn.outvars):
            continue
        operands = forms.of(eqn.invars)
        sources = carriers_of(eqn, operands)
        for position in range(len(operands)) if sources is None else sources:
            if operands[position].is_sparse and eqn.invars[position].aval.ndim:
                kept.update(variables([eqn.invars[position]]))
    return kept


def _apply_rule(eqn: Eqn, args: list[Any], forms: Findings[Form]) -> SumOfRows:
    aval = eqn.outvars[0].aval
    (result,) = forms.of(eqn.outvars)
    if result.is_zero:
        return SumOfRows((), aval)
    carriers = carriers_of(eqn, forms.of(eqn.invars))
    assert carriers is not None
    carried = [parts_of(args[position]) for position in carriers]
    return SumOfRows(RULES[eqn.primitive.name].parts(eqn, args, carried), aval)


def _replay_bodies(
    eqn: Eqn, args: list[Any], is_kept: list[bool], inside: dict[int, Findings[Form]]
) -> list[Any]:
    def run(number: int, body: Program, inputs: list[Any]) -> list[Any]:
        return replay(inside[number], inputs, is_kept)

    sums: dict[int, Sums] = {position: RowSums() for position, kept in enumerate(is_kept) if kept}
    return rebuild(eqn, args, run, sums)


def _move(eqn: Eqn, args: list[Any], is_kept: list[bool]) -> list[Any]:
    """Of a gradient that is kept sparse only the ids and rows move, to all of a table's devices."""
    results: list[Any] = []
    for x, kept, place, var in zip(args, is_kept, eqn.params["devices"], eqn.outvars, strict=True):
        if not kept:
            results.append(jax.device_put(built(x), place))
            continue
        if isinstance(place, jax.NamedSharding):
            place = place.update(spec=jax.P())
        results.append(SumOfRows(jax.device_put(parts_of(x), place), var.aval))
    return results
