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
            return _replay_bodies(eqn, args, is_kept, forms)
        if eqn.primitive.name == "device_put":
            return _move(eqn, args, is_kept)
        return [_apply_rule(eqn, args, forms)]

    results = interpret(forms.program, args, step)
    for position, (var, form) in enumerate(zip(forms.program.outvars, forms.results, strict=True)):
        if wanted[position]:
            parts = parts_of(results[position], form.index_axes)
            results[position] = SumOfRows(parts, var.aval, form.index_axes)
        else:
            results[position] = built(results[position])
    return results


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
    rule = RULES[eqn.primitive.name]
    axes = result.index_axes
    parts = rule.parts(eqn, args, [parts_of(args[position], axes) for position in carriers])
    if rule.own_part:
        own = SumOfRows((rule.own_part(eqn, args),), aval, rule.adds(eqn).index_axes)
        parts += parts_of(own, axes)
    return SumOfRows(parts, aval, axes)


def _replay_bodies(
    eqn: Eqn, args: list[Any], is_kept: list[bool], forms: Findings[Form]
) -> list[Any]:
    def run(number: int, body: Program, inputs: list[Any]) -> list[Any]:
        return replay(forms.inside[eqn][number], inputs, is_kept)

    results = enumerate(forms.of(eqn.outvars))
    sums: dict[int, Sums] = {i: RowSums(form.index_axes) for i, form in results if is_kept[i]}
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
        axes = x.axes if isinstance(x, SumOfRows) else (0,)
        results.append(SumOfRows(jax.device_put(parts_of(x, axes), place), var.aval, axes))
    return results
