"""Choosing which tables of a step go by rows, and running its three stages.

The program is first cut at every gradient that might step a table by rows. A gradient that turns
out to be dense, too costly or refused by the optimizer gets a `Verdict`, and the program is cut
again without it. If none is left, the tables may still be stepped inside a loop.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import AbstractValues
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.interpreter import built, live_eqns, variables
from jaxonehot._jaxpr.row_rules import size_of
from jaxonehot._jaxpr.sources import Site
from jaxonehot._jit import stages
from jaxonehot._jit.counters import Counters, counters_in_loop
from jaxonehot._jit.loops import LoopStage
from jaxonehot._jit.pending import StepHistory, UpToDateView
from jaxonehot._jit.reading import ReadingProgram, SparseGradient
from jaxonehot._jit.stages import (
    body_of,
    carries_of,
    forward_part,
    gradients_of,
    has_same_type,
    written_by_rows,
)
from jaxonehot._jit.update import TableGroup, UpdateStage, Values
from jaxonehot._kernels import barrier
from jaxonehot._optimizers.rounding import Seed
from jaxonehot._optimizers.row_steps import Refusal
from jaxonehot._rowsparse import todense
from jaxonehot._sparsify.sparsity import Origin, of_known_array, origins_in
from jaxonehot._sparsify.use_analysis import uses_in
from jaxonehot._sparsify.uses import LOSS, Use


class Cost(NamedTuple):
    """The cost of a step by rows, in entries of a dense step.

    A dense step streams through its table, so it costs the table's entries. A step by rows must
    find each id's row, and each entry costs more, since it is reached at random. Both grow alike
    with the arrays of the optimizer's state, so those are left out. The numbers are from a CPU, for
    ids that seldom repeat, and `benchmarks/crossover.py` checks them.
    """

    fixed: int
    for_each_id: int
    for_each_entry: int
    """For each entry of each id's row."""

    def is_less_than_dense(self, height: int, width: int, num_ids: int) -> bool:
        by_rows = self.fixed + num_ids * (self.for_each_id + self.for_each_entry * width)
        return by_rows <= height * width


BY_ROWS = Cost(fixed=2**16, for_each_id=40, for_each_entry=3)

DEFERRED = Cost(fixed=2**18, for_each_id=200, for_each_entry=6)
"""Each step also extends a history, and each row catches up as it is read and as it is stepped."""


SMALLEST_TABLE = BY_ROWS.fixed
"""Unless it is asked for, no array with fewer entries goes by rows."""


class ReplacedLeaf(NamedTuple):
    """An input of a step that a result of it replaces."""

    name: str
    request: bool | None
    """Its entry of `sparse=`."""


class Verdict(NamedTuple):
    """Why a leaf that is looked up is stepped whole, or is read whole."""

    reason: str
    site: Site | None = None
    is_a_loss: bool = True
    """If not, that is the cheaper way or the one that was asked for."""

    def __str__(self) -> str:
        return self.reason if self.site is None else f"{self.reason}: {self.site}"


_DECLINED = Verdict("sparse=False asks for that", is_a_loss=False)
_DENSE = Verdict("its gradient is made dense")
_NO_GRADIENT = Verdict("it is not stepped once, by one sparse gradient")


class _Cut(NamedTuple):
    programs: stages.Stages
    before: ReadingProgram
    update: UpdateStage | LoopStage | None


def flattened(program: Program) -> Program:
    """`program` with no calls. It will not be differentiated, so it needs no custom rules."""
    names = (*compat.CALLS, *compat.CUSTOM_CALLS)
    return inline(program, lambda eqn: compat.operation_name(eqn) in names)


def _too_costly(cost: Cost, gradient: SparseGradient) -> Verdict | None:
    layout, num_ids = gradient
    if cost.is_less_than_dense(layout.height, math.prod(layout.row_shape), num_ids):
        return None
    reason = f"that is cheaper, for {num_ids:,} ids in {layout.height:,} rows"
    return Verdict(reason, is_a_loss=False)


class StagedStep:
    """A `flattened` program, some of whose results replace `leaves` among its inputs.

    Attributes:
        groups: The tables that go by rows, each with its state.
        verdicts: For the inputs that are looked up and cost all of themselves, why.
        looked_up: The leaves that rows are picked from.
        written_by_rows: The leaves of which the program, as it stands, changes only some rows.
    """

    def __init__(
        self,
        program: Program,
        leaves: Mapping[Var, ReplacedLeaf],
        replaced: Mapping[Var, Var],
        counters: Counters,
    ) -> None:
        self.program = program
        self.leaves = leaves
        self._replaced = replaced
        self._counters = counters
        self.verdicts: dict[Var, Verdict] = {}
        self.looked_up: list[Var] = []
        self._read_by_the_loss: dict[Var, Site | None] = {}

        cut = None
        if any(leaf.request or size_of(var) >= SMALLEST_TABLE for var, leaf in leaves.items()):
            forward = forward_part(program)
            uses = uses_in(origins_in(forward, of_known_array), [LOSS] * len(forward.outvars))
            self.looked_up = [var for var in leaves if uses.of([var])[0].has_ids]
            origins = origins_in(program, of_known_array)
            cut = self._cut_at_gradients(origins) or self._cut_at_a_loop()
        if cut is None:
            everything = stages.whole(program)
            cut = _Cut(everything, ReadingProgram(everything.before), None)
        self._stages, self._before, self._update = cut
        self.groups: list[TableGroup] = self._update.groups if self._update else []
        self._group_of = {var: group for group in self.groups for var in group.arrays}
        # These leave the step as they are stored, so the last stage need not bring them up to date.
        self._stored = {x for group in self.groups for x in group.arrays.values() if x in replaced}
        results = [atom for atom in program.outvars if not self._is_stored(atom)]
        self._after = ReadingProgram(self._stages.after._replace(outvars=results))
        news = written_by_rows(program, replaced) if self.looked_up else ()
        self.written_by_rows = {replaced[new] for new in news}
        if not self.written_by_rows.isdisjoint(self.looked_up):
            # Such a step has its gradients from `grad`, which reports the dense ones itself.
            self.looked_up = [var for var in self.looked_up if var in self.verdicts]
        for var in self.looked_up:
            self._set_verdict(var, uses.of([var])[0])

    @functools.cached_property
    def whole_reads(self) -> dict[Var, Site | None]:
        """The values of which more than some rows are needed, but for a table's own update."""
        reads: dict[Var, Site | None] = dict.fromkeys(self._stages.update.invars)
        if isinstance(self._update, LoopStage):
            reads = self._update.whole_reads
        reads = {var: site for var, site in reads.items() if var not in self._group_of}
        return reads | self._after.survey.whole_reads | self._before.survey.whole_reads

    def is_read(self, var: Var) -> bool:
        return any(var in stage.invars for stage in self._stages)

    def _is_stored(self, result: Any) -> bool:
        return bool(variables([result])) and result in self._stored

    # Choosing.

    def _cut_at_gradients(self, origins: AbstractValues[Origin]) -> _Cut | None:
        """Cut the program at each gradient by which a table can be stepped, and gains by it."""
        picked = set(self.looked_up)
        gradient_of = self._gradients_to_try(origins)
        survey = None
        while gradient_of:
            gradients = dict.fromkeys(gradient_of.values())
            cut = stages.at_gradients(origins, gradients, gradient_of)
            before = ReadingProgram(cut.before, gradients)
            if survey is None or not gradients.keys() <= survey.gradients.keys():
                survey = before.survey
                self._read_by_the_loss = survey.whole_reads | self._read_by_the_loss
            found = survey.gradients
            # Reading the update takes long, so the cheap tests come first.
            verdicts = {x: self._cannot_gain(x, found.get(x), cut, gradient_of) for x in gradients}
            if not any(verdicts.values()):
                update, verdicts = self._try_update(cut.update, {x: found[x] for x in gradients})
                if not any(verdicts.values()):
                    return _Cut(cut, before, update)
            for gradient, verdict in verdicts.items():
                news = [new for new, each in gradient_of.items() if verdict and each is gradient]
                olds = [self._replaced[new] for new in news]
                gradient_of = {new: x for new, x in gradient_of.items() if new not in news}
                if verdict is _DENSE and picked.isdisjoint(olds):
                    # The loss looks none of them up. A classifier's kernel has such a gradient.
                    self._set_tables(olds, [])
                elif verdict:
                    self.verdicts |= dict.fromkeys(olds, verdict)
        return None

    def _gradients_to_try(self, origins: AbstractValues[Origin]) -> dict[Var, Var]:
        """For the new values of large tables and of their state, the gradient that steps them."""
        gradient_of = gradients_of(origins, self._replaced)
        to_try: dict[Var, Var] = {}
        for gradient in dict.fromkeys(gradient_of.values()):
            news = [new for new, each in gradient_of.items() if each is gradient]
            olds = sorted(map(self._replaced.__getitem__, news), key=self.program.invars.index)
            looked_up = [var for var in olds if var in self.looked_up]
            if not looked_up and origins.of([gradient])[0].is_zero:
                continue
            self._set_tables(olds, (looked_up or olds)[:1])
            if size_of(gradient) >= SMALLEST_TABLE or any(self.leaves[x].request for x in olds):
                to_try |= dict.fromkeys(news, gradient)
        return to_try

    def _set_tables(self, among: Collection[Var], tables: Sequence[Var]) -> None:
        """Of the leaves `among`, count only `tables` as looked up."""
        self.looked_up = [var for var in self.looked_up if var not in among] + list(tables)

    def _try_update(
        self, program: Program, gradients: Mapping[Var, SparseGradient]
    ) -> tuple[UpdateStage | None, dict[Var, Verdict | None]]:
        """The update by these gradients, and what speaks against each."""
        names = {var: leaf.name for var, leaf in self.leaves.items()}
        try:
            update = UpdateStage(
                program, gradients, self._replaced, names, self.looked_up, self._counters
            )
        except Refusal as refusal:
            verdict = Verdict(refusal.reason, refusal.eqn and Site(refusal.eqn))
            return None, dict.fromkeys([refusal.table] if refusal.table else gradients, verdict)
        verdicts = map(self._cannot_defer, update.groups, gradients.values())
        return update, dict(zip(gradients, verdicts, strict=True))

    def _cannot_gain(
        self,
        var: Var,
        gradient: SparseGradient | None,
        cut: stages.Stages,
        gradient_of: Mapping[Var, Var],
    ) -> Verdict | None:
        """Why the gradient `var` should not go by rows, whatever the optimizer does with it."""
        olds: Any = {new: self._replaced[new] for new, each in gradient_of.items() if each is var}
        requests = {self.leaves[old].request for old in olds.values()}
        if False in requests:
            return _DECLINED
        for new, old in olds.items():
            if not has_same_type(new, old):
                name = self.leaves[old].name
                return Verdict(f"{name} is {old.aval.dtype}, and is returned as {new.aval.dtype}")
        if var not in cut.before.outvars:
            return Verdict("its gradient is taken after another table has been stepped")
        if gradient is None:
            return _DENSE
        return None if True in requests else _too_costly(BY_ROWS, gradient)

    def _cannot_defer(self, group: TableGroup, gradient: SparseGradient) -> Verdict | None:
        """Why the idle steps of a group should not be put off."""
        if not group.deferred:
            return None
        is_requested = any(self.leaves[var].request for var in group.arrays)
        if not is_requested and (verdict := _too_costly(DEFERRED, gradient)):
            return verdict
        if any(var.aval.dtype.itemsize < 4 for var in group.deferred):  # type: ignore[attr-defined]
            return Verdict("a 16-bit array rounds each idle step. Pass stochastic_rounding=key")
        return None

    def _cut_at_a_loop(self) -> _Cut | None:
        """Cut the program at the first loop whose body steps some of its leaves by rows."""
        for eqn in live_eqns(self.program):
            carries = [(eqn.invars[c.operand], eqn.outvars[c.result]) for c in carries_of(eqn)]
            olds = {
                number: old
                for number, (old, _) in enumerate(carries)
                if variables([old]) and old in self.leaves
            }
            if not olds or len(set(olds.values())) < len(olds):
                continue
            loop = self._loop(eqn, olds)
            self.verdicts |= loop.verdicts
            if loop.looked_up:
                self._set_tables(olds.values(), loop.looked_up)
            # A table with pending steps must leave the step as it leaves the loop.
            pairs = [pair for group in loop.groups for pair in group.arrays.items()]
            if pairs and all(self._replaced.get(new) is old for old, new in pairs):
                cut = stages.at_loop(self.program, eqn)
                return _Cut(cut, ReadingProgram(cut.before), loop)
        return None

    def _loop(self, eqn: Eqn, olds: Mapping[int, Var]) -> LoopStage:
        """The stage for a loop, in which `olds` has the leaf that starts each of some carries."""
        body, operands = body_of(eqn)
        body = flattened(body)
        first = carries_of(eqn)[0].operand - (len(eqn.invars) - len(operands))
        leaves = {body.invars[first + number]: self.leaves[old] for number, old in olds.items()}
        pairs = [(body.outvars[number], body.invars[first + number]) for number in olds]
        is_new = lambda var: (
            variables([var]) and var not in body.invars and list(body.outvars).count(var) == 1
        )
        replaced = {new: old for new, old in pairs if is_new(new)}
        return LoopStage(
            eqn, StagedStep(body, leaves, replaced, counters_in_loop(eqn, body, self._counters))
        )

    def _set_verdict(self, var: Var, use: Use) -> None:
        """Say why a leaf that is looked up costs all of itself, if it does."""
        verdict = self.verdicts.get(var)
        if self.leaves[var].request is False:
            verdict = _DECLINED
        elif group := self._group_of.get(var):
            sites = (self.whole_reads.get(each) for pair in group.arrays.items() for each in pair)
            if site := next(filter(None, sites), None):
                verdict = Verdict("all of it or its state is read", site)
        elif verdict is None or verdict is _DENSE:
            culprit = use.blame or use.largest_read
            site = self._read_by_the_loss.get(var) or (culprit.site if culprit else None)
            verdict = (verdict or _NO_GRADIENT)._replace(site=site)
        elif verdict.is_a_loss and (site := self._read_by_the_loss.get(var)):
            verdict = Verdict(f"{verdict}. All of it is also read", site)
        if verdict:
            self.verdicts[var] = verdict

    # Running.

    def as_seen(
        self, stored: Values, histories: Sequence[StepHistory], new: bool = False
    ) -> Values:
        """`stored`, with the groups' arrays as the program sees them: wide and up to date."""
        values = dict(stored)
        for group in self.groups:
            key = lambda var, group=group: group.arrays[var] if new else var
            for var in map(key, group.arrays):
                if stored[var].dtype != var.aval.dtype:
                    values[var] = UpToDateView([stored[var]], 0, var.aval)
            arrays = [stored[key(var)] for var in group.deferred]
            for number, var in enumerate(map(key, group.deferred)):
                pending = histories[group.history].pending(group.place)
                values[var] = UpToDateView(arrays, number, var.aval, group.spec, pending)
        return values

    def run(
        self, inputs: Sequence[Any], histories: Sequence[StepHistory], seed: Seed | None
    ) -> tuple[list[Any], list[StepHistory]]:
        """The results and the new histories, which the groups know by their numbers.

        The arrays of the groups come and go as they are stored. Any other input may be lazy.
        """
        given = dict(zip(self.program.invars, inputs, strict=True))
        values = self.as_seen(given, histories)
        before, update, after = self._stages
        results = self._before.run([values[var] for var in before.invars])
        stored: Values = {}
        if self._update:
            # Unless XLA can see that all reads of a table come before its write, it copies it.
            results = barrier(list(map(built, results)))
        values |= zip(before.outvars, results, strict=True)
        if self._update:
            values |= zip(update.constvars, update.consts, strict=True)
            olds = {var: given[var] for group in self.groups for var in group.arrays}
            stored, histories = self._update.run(values, olds, histories, seed)
            values |= self.as_seen(stored, histories, new=True)

        computed = iter(self._after.run([todense(values[var]) for var in after.invars]))
        outputs = [
            stored[x] if self._is_stored(x) else next(computed) for x in self.program.outvars
        ]
        return outputs, list(histories)
