"""Which inputs of a program need these passes, and the program that the passes make of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxonehot._jaxpr.compat import Program, bodies
from jaxonehot._jaxpr.interpreter import all_built, trace
from jaxonehot._jaxpr.rebuilding import can_rebuild
from jaxonehot._jaxpr.row_wise import shape_of
from jaxonehot._transforms.direct import bags, moving
from jaxonehot._transforms.forward import onehots
from jaxonehot._transforms.forward.lookups import uses_of_inputs
from jaxonehot._transforms.forward.spellings import has_one_hots
from jaxonehot._transforms.forward.uses import Use

Analyse = Callable[[Program], list[Use]]


class Rewritten(NamedTuple):
    """A program, and what is done with each of its inputs."""

    program: Program
    uses: list[Use]
    plain_uses: list[Use]
    """The uses in the program that `sparse=None` would run."""
    tables: frozenset[int]
    """The inputs for whose sake it differs from that program."""


def with_direct_lookups(
    program: Program, args: Sequence[Any], is_wanted: Sequence[bool], analyse: Analyse
) -> Rewritten:
    """`program` with lookups for one-hots, and with direct ones of each input that `is_wanted`."""
    plain = _without_plain_one_hots(program, args)
    plain_uses = analyse(plain)
    tables = frozenset(
        position
        for position, use in enumerate(plain_uses)
        if is_wanted[position] and _is_looked_up_indirectly(use)
    )
    if plain is not program:
        # A one-hot may still be built for another use, such as its norm, which `bags.py` spares.
        widths = _widths_in(plain)
        suspects = [
            position
            for position, use in enumerate(plain_uses)
            if is_wanted[position] and _picked_axes(use) and len(args[position]) in widths
        ]
        written = analyse(program) if suspects else []
        tables |= {each for each in suspects if not written[each].reads.are_only_lookups}
    if not tables or _is_on_explicit_mesh(program):
        return Rewritten(plain, plain_uses, plain_uses, frozenset())

    uses = plain_uses
    if bags.has_work(program):
        program = _without_plain_one_hots(_retraced(bags.rewrite, program, args), args)
        uses = analyse(program)
    else:
        program = plain
    row_axes = {
        position: _row_axis(uses[position], jnp.shape(args[position]))
        for position in sorted(tables)
        if _picked_axes(uses[position])
    }
    program = _retraced(functools.partial(moving.rewrite, row_axes=row_axes), program, args)
    return Rewritten(program, analyse(program), plain_uses, tables)


def with_direct_reads(program: Program, args: Sequence[Any]) -> Program:
    """The same for a program that is not differentiated, all of whose results matter alike."""
    analyse = lambda each: uses_of_inputs(each, num_losses=len(each.outvars))
    return with_direct_lookups(program, args, [True] * len(args), analyse).program


def _without_plain_one_hots(program: Program, args: Sequence[Any]) -> Program:
    return _retraced(onehots.rewrite, program, args) if has_one_hots(program) else program


def _retraced(rewrite: Callable[..., list[Any]], program: Program, args: Sequence[Any]) -> Program:
    def rewritten(*values: Any) -> list[Any]:
        return [jnp.asarray(result) for result in all_built(rewrite(program, values))]

    return trace(rewritten, *args)[0]


def _is_on_explicit_mesh(program: Program) -> bool:
    """There each new gather would need the layout of its result, which only the user can give."""
    results = [var for eqn in program.eqns for var in eqn.outvars]
    shardings = [getattr(var.aval, "sharding", None) for var in (*program.invars, *results)]
    return any(sharding and sharding.mesh.explicit_axes for sharding in shardings)


def _is_looked_up_indirectly(use: Use) -> bool:
    gradient = use.gradient
    if not _picked_axes(use):
        return False
    if not use.reads.are_only_lookups:
        return True
    is_looked_up_in_a_slice = gradient.spans and not all(pick.is_direct for pick in gradient.picks)
    return bool(is_looked_up_in_a_slice or gradient.has_long_rows or use.reads.is_kept_dense)


def _widths_in(program: Program) -> set[int]:
    """The size of the last axis of each array that `program` makes."""
    widths: set[int] = set()
    for eqn in program.eqns:
        widths.update(size for var in eqn.outvars for size in shape_of(var)[-1:])
        if can_rebuild(eqn):
            widths.update(*map(_widths_in, bodies(eqn)))
    return widths


def _picked_axes(use: Use) -> list[int]:
    return sorted({axis for pick in use.gradient.picks for axis in pick.axes})


def _row_axis(use: Use, shape: tuple[int, ...]) -> int:
    """The longest axis that is picked from: the others choose a table, or part of a row."""
    return max(_picked_axes(use), key=shape.__getitem__)
