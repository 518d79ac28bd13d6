"""Cutting a step into what comes before its tables are stepped, that step, and what comes after.

A jaxpr does not say which result is the new value of which input, or which value is a gradient. So
those are found first, from what each value is made of:

    g = zeros.at[ids].add(rows)     the gradient: the sum of rows that all the others come from
    m = 0.9 * old_m + 0.1 * g       it replaces `old_m`, the only input that it is made from
    w = old_w - m                   it replaces `old_w`, since `old_m` is taken

Here the first line ends the stage `before`, and the other two are the `update`.
"""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal, Var, jaxprs_in_params
from jax.tree_util import KeyPath

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import AbstractValues
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.gather_spec import READS
from jaxonehot._jaxpr.interpreter import live_eqns, variables
from jaxonehot._jaxpr.primitives import ELEMENTWISE, is_known
from jaxonehot._jaxpr.row_rules import shape_of, size_of
from jaxonehot._sparsify.sparsity import Origin, linear_groups


def like_rows_test(others: Collection[Any]) -> Callable[[Any], bool]:
    """Whether the rows of a value may be those of one of `others`, as far as their shapes show."""
    heights = {shape_of(other)[0] for other in others if shape_of(other)}
    sizes = {size_of(other) for other in others if shape_of(other)}
    return lambda x: bool(shape_of(x)) and (shape_of(x)[0] in heights or size_of(x) in sizes)


class Carry(NamedTuple):
    """A value that a loop hands from turn to turn, by its positions in the equation."""

    operand: int
    result: int


def carries_of(eqn: Eqn) -> list[Carry]:
    if eqn.primitive.name == "scan":
        first, count = compat.scan_counts(eqn)
    elif eqn.primitive.name == "while":
        count = len(eqn.outvars)
        first = len(eqn.invars) - count
    else:
        return []
    return [Carry(first + number, number) for number in range(count)]


def body_of(loop: Eqn) -> tuple[Program, Sequence[Any]]:
    """The body of a loop, and the operands that its inputs stand for."""
    if loop.primitive.name == "scan":
        return compat.bodies(loop)[0], loop.invars
    body, first = compat.while_body(loop)
    return body, loop.invars[first:]


# Which result replaces which input.


def _sources(program: Program, starts: Collection[Var]) -> dict[Var, frozenset[Var]]:
    """For each value, the last of `starts` on each path that leads to it through like rows."""
    sources = {var: frozenset([var]) for var in starts}
    for eqn in live_eqns(program):
        operands = [var for var in variables(eqn.invars) if var in sources]
        if not operands:
            continue
        carried = {carry.result: eqn.invars[carry.operand] for carry in carries_of(eqn)}
        for number, var in enumerate(eqn.outvars):
            own = variables([carried[number]]) if number in carried else operands
            has_like_rows = like_rows_test([var])
            found = [sources[x] for x in own if x in sources and has_like_rows(x)]
            if found and var not in starts:
                sources[var] = frozenset().union(*found)
    return sources


def replacements(
    program: Program, inputs: Mapping[Var, KeyPath], outputs: Mapping[Var, KeyPath]
) -> dict[Var, Var]:
    """For some of `outputs`, the one of `inputs` whose place it will take in the next call.

    It is a guess, by what each is made from and then by their paths. A wrong one only costs time.
    The two have one shape, and if possible one dtype.
    """
    sources = _sources(program, inputs)
    order = {var: number for number, var in enumerate(inputs)}
    replaced: dict[Var, Var] = {}
    taken: set[Var] = set()
    # The results with the fewest candidates choose first, as `m` does before `w` above.
    news = sorted(outputs, key=lambda var: len(sources.get(var, ())))
    for is_alike, new in itertools.product([has_same_type, _has_same_shape], news):
        free = [x for x in sources.get(new, ()) if is_alike(x, new) and x not in taken]

        def likeness(old: Var, path: KeyPath = outputs[new]) -> tuple[int, int]:
            # Prefer the input whose path ends most alike, and then the earliest.
            is_same = map(operator.eq, inputs[old][:0:-1], path[:0:-1])
            return sum(itertools.takewhile(bool, is_same)), -order[old]

        if free and new not in replaced:
            replaced[new] = max(free, key=likeness)
            taken.add(replaced[new])
    return replaced


def has_same_type(one: Any, other: Any) -> bool:
    return _has_same_shape(one, other) and one.aval.dtype == other.aval.dtype


def _has_same_shape(one: Any, other: Any) -> bool:
    return shape_of(one) == shape_of(other)


# Which gradient steps each table.


def gradients_of(origins: AbstractValues[Origin], outputs: Collection[Var]) -> dict[Var, Var]:
    """For some of `outputs`, the one sum of rows by which it is stepped."""
    pairs = origins.of_variables.items()
    sums = {var for var, x in pairs if x.sparsity is not None and x.sparsity.has_lookups}
    found = _gradients_among(origins.program, sums, outputs)
    # The gradient of a frozen table is a sum of no rows.
    zeros = {var for var, origin in pairs if origin.is_zero and shape_of(var)}
    found |= _gradients_among(origins.program, zeros, [x for x in outputs if x not in found])
    return {var: found[var] for var in outputs if var in found}


def _gradients_among(program: Program, sums: set[Var], outputs: Collection[Var]) -> dict[Var, Var]:
    sources = _sources(program, sums)

    # The table, its moments and its average meet in the table's own step.
    groups: list[tuple[set[Var], set[Var]]] = []
    for var in outputs:
        if var in sources and var not in sums:
            met = [group for group in groups if group[0] & sources[var]]
            groups = [group for group in groups if group not in met]
            groups.append(
                (set(sources[var]).union(*(x for x, _ in met)), {var}.union(*(x for _, x in met)))
            )

    search = _GradientSearch(program, sums)
    found = [(search.gradient_before(frontier), members) for frontier, members in groups]
    return {var: gradient for gradient, members in found if gradient for var in members}


class _GradientSearch:
    """Goes back from some sums of rows, through the scalings that an optimizer starts with."""

    def __init__(self, program: Program, sums: set[Var]) -> None:
        self._sums = sums
        eqns = live_eqns(program)
        self._makers = {var: (time, eqn) for time, eqn in enumerate(eqns) for var in eqn.outvars}
        self._num_users: dict[Var, int] = {}
        for eqn in eqns:
            for var in set(variables(eqn.invars)):
                self._num_users[var] = self._num_users.get(var, 0) + 1

    def gradient_before(self, frontier: set[Var]) -> Var | None:
        """The earliest sum that all of `frontier` come from, and that more than one thing reads."""
        gradient = None
        while True:
            latest = max(frontier, key=lambda var: self._makers[var][0])
            if len(frontier) == 1 and (gradient is None or self._num_users[latest] > 1):
                gradient = latest
            operands = self._scaled_operands(latest)
            if not operands:
                return gradient
            frontier = frontier - {latest} | operands

    def _scaled_operands(self, var: Var) -> set[Var]:
        _, eqn = self._makers[var]
        if (
            eqn.primitive.name not in (*ELEMENTWISE, *compat.PLACEMENTS, "cond")
            or eqn.primitive.name == "add_any"
        ):
            return set()
        operands = [x for x in eqn.invars if not isinstance(x, Literal) and x in self._sums]
        return set(operands) if all(shape_of(x) == shape_of(var) for x in operands) else set()


def forward_part(program: Program) -> Program:
    """All that does not come from a backward pass. Its results are what the rest takes from it."""
    late: set[Var] = set()
    eqns, results = [], list(program.outvars)
    for eqn in live_eqns(program):
        if compat.is_transposed(eqn) or not late.isdisjoint(variables(eqn.invars)):
            late.update(eqn.outvars)
            results += eqn.invars
        else:
            eqns.append(eqn)
            if _has_backward_pass(eqn):
                late.update(eqn.outvars)
    made = {var for eqn in eqns for var in eqn.outvars}
    return program._replace(eqns=eqns, outvars=[var for var in variables(results) if var in made])


def _has_backward_pass(eqn: Eqn) -> bool:
    inside = (each for jaxpr in jaxprs_in_params(eqn.params) for each in jaxpr.eqns)
    return any(compat.is_transposed(each) or _has_backward_pass(each) for each in inside)


def written_by_rows(program: Program, news: Collection[Var]) -> set[Var]:
    """Those of `news` that the step itself makes by writing rows of an input, as `lazy` does."""
    makers = {var: eqn for eqn in program.eqns for var in eqn.outvars}

    def is_written_by_rows(new: Var) -> bool:
        shape = shape_of(new)
        unvisited, seen = [new], {new}
        while unvisited:
            if eqn := makers.get(unvisited.pop()):
                if _computes_all_of(eqn, {shape}):
                    return False
                operands = {var for var in variables(eqn.invars) if shape_of(var) == shape}
                unvisited += operands - seen
                seen |= operands
        return True

    return set(filter(is_written_by_rows, news))


def _computes_all_of(eqn: Eqn, shapes: set[tuple[int, ...]]) -> bool:
    """Whether `eqn`, or one inside it, does arithmetic on a whole array with one of `shapes`."""
    if eqn.primitive.name in ELEMENTWISE:
        return shape_of(eqn.outvars[0]) in shapes
    for body in map(compat.program_of, jaxprs_in_params(eqn.params)):
        if eqn.primitive.name == "shard_map":
            blocks = zip(eqn.invars, body.invars, strict=True)
            shapes = {shape_of(block) for whole, block in blocks if shape_of(whole) in shapes}
        if any(_computes_all_of(inner, shapes) for inner in live_eqns(body)):
            return True
    return False


def free_variables(eqns: Sequence[Eqn], outvars: Sequence[Any]) -> list[Var]:
    """The values that `eqns` and `outvars` take from elsewhere."""
    made = {var for eqn in eqns for var in eqn.outvars}
    used = variables([*(atom for eqn in eqns for atom in eqn.invars), *outvars])
    return [var for var in dict.fromkeys(used) if var not in made]


# Cutting.


class Stages(NamedTuple):
    """Three programs. Each takes inputs of the step and results of those before it."""

    before: Program
    update: Program
    after: Program
    """Its results are those of the step."""


def whole(program: Program) -> Stages:
    """The stages of a program that steps no table by rows."""
    return _stages(program, [], [], [])


def at_gradients(
    origins: AbstractValues[Origin], gradients: Collection[Var], tables: Collection[Var]
) -> Stages:
    """The stages of a program that makes the new `tables`, and their state, from `gradients`."""
    eqns = live_eqns(origins.program)
    # An equation is late if it must wait for a finished gradient.
    sums = set(gradients)
    late: set[Any] = set()
    late_eqns: list[Eqn] = []
    for eqn in eqns:
        operands = variables(eqn.invars)
        is_after_an_effect = eqn.effects and any(each.effects for each in late_eqns)
        if not late.isdisjoint(operands) or is_after_an_effect or _ends_a_sum(eqn, sums, origins):
            late.update(eqn.outvars)
            late_eqns.append(eqn)
        elif not sums.isdisjoint(operands):
            sums.update(var for var in eqn.outvars if origins.of_variables[var].sparsity)

    # The update has each late operation on a value as tall as a table, up to the new tables.
    heavy = set()
    tall = set(sums)
    for eqn in late_eqns:
        if operands := [var for var in variables(eqn.invars) if var in tall]:
            heavy.add(eqn)
            results = (var for var in eqn.outvars if var not in tables)
            tall.update(filter(like_rows_test(operands), results))

    # It also has what those need of the late values, and the early ones that it does again.
    update: list[Eqn] = []
    needed = set(tables)
    is_tall = like_rows_test(gradients)
    for eqn in reversed(eqns):
        wanted = [var for var in eqn.outvars if var in needed and var not in gradients]
        if eqn in heavy or (wanted and (wanted[0] in late or _is_redone(eqn, wanted, is_tall))):
            update.append(eqn)
            needed.update(variables(eqn.invars))
    return _stages(origins.program, late_eqns, update[::-1], tables)


def at_loop(program: Program, loop: Eqn) -> Stages:
    """The stages of a program whose tables are stepped inside `loop`."""
    late = set(loop.outvars)
    late_eqns = [loop]
    eqns = live_eqns(program)
    for eqn in eqns[eqns.index(loop) + 1 :]:
        if eqn.effects or not late.isdisjoint(variables(eqn.invars)):
            late.update(eqn.outvars)
            late_eqns.append(eqn)
    return _stages(program, late_eqns, [loop], loop.outvars)


def _ends_a_sum(eqn: Eqn, sums: set[Var], origins: AbstractValues[Origin]) -> bool:
    """Whether `eqn` does something to a gradient that leaves no sum of rows."""
    positions = {i for i, atom in enumerate(eqn.invars) if variables([atom]) and atom in sums}
    if not positions:
        return False
    is_sparse = [origin.sparsity is not None for origin in origins.of(eqn.invars)]
    groups = linear_groups(eqn)
    return not any(positions <= set(group) and all(is_sparse[i] for i in group) for group in groups)


def _is_redone(eqn: Eqn, wanted: Sequence[Var], is_tall: Callable[[Var], bool]) -> bool:
    """Whether the update computes an early value, such as `0.9 * momentum`, for its own rows."""
    is_scalar = not any(var.aval.shape for var in (*eqn.invars, *eqn.outvars))
    # The scalars come along so that a constant among them is seen to be one.
    return (
        (is_scalar or any(map(is_tall, wanted)))
        and is_known(eqn)
        and eqn.primitive.name not in READS
        and not eqn.effects
    )


def _stages(
    program: Program, late: Sequence[Eqn], update: Sequence[Eqn], tables: Collection[Var]
) -> Stages:
    """The three programs, given the `late` equations and those of the `update`."""
    in_update, is_late = set(update), set(late)
    after = _part(program, [eqn for eqn in late if eqn not in in_update], program.outvars)

    made_late = {var for eqn in update if eqn in is_late for var in eqn.outvars}
    results = dict.fromkeys([*tables, *(var for var in after.invars if var in made_late)])
    middle = _part(program, update, list(results))

    early = [eqn for eqn in live_eqns(program) if eqn not in is_late]
    made_early = {var for eqn in early for var in eqn.outvars}
    wanted = dict.fromkeys(var for var in (*middle.invars, *after.invars) if var in made_early)
    return Stages(_part(program, early, list(wanted)), middle, after)


def _part(program: Program, eqns: Sequence[Eqn], outvars: Sequence[Any]) -> Program:
    """The program that computes `outvars` by `eqns`, and takes all else as inputs."""
    eqns = live_eqns(program._replace(eqns=eqns, outvars=outvars))
    constants = dict(zip(program.constvars, program.consts, strict=True))
    free = free_variables(eqns, outvars)
    constvars = [var for var in free if var in constants]
    invars = [var for var in free if var not in constants]
    return Program(constvars, [constants[var] for var in constvars], invars, eqns, outvars)
