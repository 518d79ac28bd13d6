"""The stage that steps the tables: on the touched rows, each of which first catches up.

Catching up and stepping are one row program. The step is then added to the table's history. Tables
whose idle steps have the same numbers, as under one optimizer, share a history.
"""

import contextlib
import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.sharding import all_auto, partitioned, spec_of, vary_like
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.interpreter import built, interpret, trace
from jaxonehot._jit import step_history as ledgers
from jaxonehot._jit import transitions
from jaxonehot._jit.counters import Counters
from jaxonehot._jit.idle_steps import Idle, by_class_of_row, read_idle_step, scalars_in
from jaxonehot._jit.pending import Deferral, History, IdleRule, fitted_to
from jaxonehot._jit.storage import PendingInputs, evaluate_stored
from jaxonehot._jit.symbolic import Facts
from jaxonehot._kernels import IndexedSlices, barrier
from jaxonehot._optimizers.plan import UpdatePlan, in_layout, row_owners
from jaxonehot._optimizers.planner import read_update
from jaxonehot._optimizers.rounding import Seed
from jaxonehot._optimizers.row_steps import Refusal
from jaxonehot._optimizers.tracing import SparseInput, TracedUpdate
from jaxonehot._rowsparse import RowLayout, RowSparse


class Group(NamedTuple):
    """A table and its state, which one gradient steps by rows."""

    arrays: dict[Var, Var]
    """For each array that is stepped, its value before and after."""
    num_ids: int
    deferral: Deferral | None = None
    behind: tuple[Var, ...] = ()
    """Those of `arrays` that take part in the idle steps, in the order that `deferral` counts."""
    counters: frozenset[Var] = frozenset()
    """The inputs of the whole step that its idle steps trust to count on without a jump."""
    history: int = -1
    """The number of its history, if it has a `deferral`."""
    place: int = -1
    """Its number among the tables of that history."""


Values = dict[Var, Any]


class Update:
    """The update `program`, which takes `gradients` in these layouts.

    Args:
        program: Its first results replace some of its inputs, as `replaced` says.
        gradients: For each gradient, its layout and how many ids it has.
        replaced: For new values, the old ones.
        names: What to call some of the inputs.
        looked_up: The inputs that the loss looks up.
        counters: Those of the whole step.

    Raises:
        Refusal: If a table cannot go by rows. Its `table` is that of `gradients`.
    """

    def __init__(
        self,
        program: Program,
        gradients: Mapping[Var, tuple[RowLayout, int]],
        replaced: Mapping[Var, Var],
        names: Mapping[Var, str],
        looked_up: Collection[Var],
        counters: Counters,
    ) -> None:
        self._inputs = list(program.invars)
        self._outputs = list(program.outvars)
        self._position_of = position_of = {var: n for n, var in enumerate(self._inputs)}
        self._positions = [position_of[var] for var in gradients]
        self._layouts = [layout for layout, _ in gradients.values()]
        self._replaced = [position_of.get(replaced.get(var)) for var in self._outputs]  # type: ignore[arg-type]
        self._names = [names.get(var, "a value of the step") for var in self._inputs]
        self._looked_up = {position_of[var] for var in looked_up if var in position_of}
        self._counters = list(map(counters.get, self._inputs))

        with _left_to_the_partitioner(program) as self._program:
            self._plan = plan = self._read(self._program)
            self._layouts = [plan.layouts[table.gradient] for table in plan.tables]
            scalars = scalars_in(plan, self._counters)
            self._idles = [self._idle_steps(plan, n, scalars) for n in range(len(gradients))]
            counts = [count for _, count in gradients.values()]
            self.groups = [self._group(plan, number, count) for number, count in enumerate(counts)]
        self._sharers = self._share_histories()
        """For each history, the numbers of its groups."""

    def _read(self, program: Program) -> UpdatePlan:
        pairs = zip(self._layouts, self._positions, strict=True)
        sparse = [SparseInput("the table", layout, position, None) for layout, position in pairs]
        traced = TracedUpdate(program, [], sparse, {}, self._replaced, list)
        try:
            return read_update(traced)
        except Refusal as refusal:
            refusal.table = None if refusal.position is None else self._inputs[refusal.position]
            raise

    def _idle_steps(
        self, plan: UpdatePlan, number: int, scalars: Mapping[Var, Facts]
    ) -> list[Idle]:
        """The idle steps of a table that do anything: none, one, or one for each class of row."""

        def read(its_plan: UpdatePlan) -> Idle:
            known = scalars if its_plan is plan else scalars_in(its_plan, self._counters)
            table = its_plan.tables[number]
            return read_idle_step(its_plan, table, known, self._names, self._looked_up)

        if not plan.tables[number].program.writes:
            return []
        try:
            try:
                idles = [read(plan)]
            except Refusal:
                update = inline(self._program, lambda eqn: True)
                classes = by_class_of_row(update, self._layouts[number].index_shape)
                if not classes:
                    raise
                idles = [read(self._read(each))._replace(rows=rows) for each, rows in classes]
        except Refusal as refusal:
            refusal.table = self._inputs[self._positions[number]]
            raise
        return [idle for idle in idles if not idle.step.does_nothing]

    def _group(self, plan: UpdatePlan, number: int, num_ids: int) -> Group:
        outputs = plan.tables[number].written_outputs
        arrays = {self._inputs[self._replaced[each]]: self._outputs[each] for each in outputs}  # type: ignore[index]
        if not (idles := self._idles[number]):
            return Group(arrays, num_ids)
        behind = [x for idle in idles for x in idle.variables if x is not None]
        behind = list(dict.fromkeys(behind))
        rules = [
            IdleRule(
                idle.step.form,
                tuple(None if x is None else behind.index(x) for x in idle.variables),
                idle.step.steady_eps,
                None if idle.rows is None else np.packbits(idle.rows).tobytes(),
            )
            for idle in idles
        ]
        layout = self._layouts[number]
        deferral = Deferral(tuple(rules), layout.index_shape, ledgers.lap_for(layout.height))
        counters = frozenset().union(*(idle.step.counters for idle in idles))
        return Group(arrays, num_ids, deferral, tuple(self._inputs[x] for x in behind), counters)

    def _share_histories(self) -> list[list[int]]:
        """Give each deferred group its place in a history, and the longest lap of any in that."""
        alike: dict[Hashable, list[int]] = {}
        for number, (group, idles) in enumerate(zip(self.groups, self._idles, strict=True)):
            if idles:
                key = wide_dtype(group.behind[0].aval.dtype), *(idle.step.key for idle in idles)  # type: ignore[attr-defined]
                alike.setdefault(key, []).append(number)
        for history, numbers in enumerate(alike.values()):
            lap = max(self._deferral(number).lap for number in numbers)
            for place, number in enumerate(numbers):
                deferral = self._deferral(number)._replace(lap=lap)
                group = self.groups[number]
                self.groups[number] = group._replace(
                    deferral=deferral, history=history, place=place
                )
        return list(alike.values())

    def run(
        self, values: Values, stored: Values, histories: Sequence[History], seed: Seed | None
    ) -> tuple[Values, list[History]]:
        """The results, of which the tables are as they are stored, and the new histories.

        `stored` has the arrays of the groups, and `values` the other inputs.
        """
        inputs = [stored[var] if var in stored else built(values[var]) for var in self._inputs]
        owners = list(map(row_owners, inputs))

        def out_specs() -> Any:
            of_outputs = [jax.P(*var.aval.sharding.spec) for var in self._outputs]
            return of_outputs, jax.tree.map(lambda x: jax.P(*spec_of(x)), list(histories))

        run = lambda *operands: self._run(owners, *operands)
        outputs, histories = partitioned(run, inputs, list(histories), seed, out_specs=out_specs)
        return dict(zip(self._outputs, outputs, strict=True)), list(histories)

    def _run(
        self, owners: list[Any], inputs: list[Any], histories: list[History], seed: Seed | None
    ) -> tuple[list[Array], list[History]]:
        inputs = list(inputs)
        for position, layout in zip(self._positions, self._layouts, strict=True):
            inputs[position] = in_layout(inputs[position], layout)

        owing = self._owing(histories)
        all_steps = [
            [_numbers(idle, inputs, owners, owing, history) for idle in self._idles[numbers[0]]]
            for history, numbers in zip(histories, self._sharers, strict=True)
        ]
        ticks = []
        for history, numbers, steps in zip(histories, self._sharers, all_steps, strict=True):
            deferral = self._deferral(numbers[0])
            if deferral.has_unsteady_eps:
                history = self._refit(numbers, history, steps, inputs)
            ticks.append(tick := _Tick(history, deferral, steps))
            for number in numbers:
                position = self._positions[number]
                inputs[position] = tick.with_sweep(inputs[position])

        owing = self._owing([tick.history for tick in ticks], ticks)
        outputs, stamps = evaluate_stored(self._plan, inputs, owners, owing, seed)
        stamps_of = dict(zip(owing, stamps, strict=True))
        return outputs, [
            tick.after([stamps_of[self._positions[number]] for number in numbers])
            for tick, numbers in zip(ticks, self._sharers, strict=True)
        ]

    def _refit(
        self,
        numbers: list[int],
        history: History,
        steps: Sequence[transitions.IdleNumbers],
        inputs: list[Any],
    ) -> History:
        """`history`, fitted to the `eps` of this step. The arrays in `inputs` are replaced too."""
        pairs = zip(self._deferral(numbers[0]).rules, steps, strict=True)
        drift = next(step.drift for rule, step in pairs if step.drift and rule.eps is None)
        positions = [self._positions[number] for number in numbers]
        # XLA would copy a table for a lookup that came after its rows have caught up.
        eps, parts = barrier((drift.eps / drift.slope, [inputs[each]._parts for each in positions]))
        for position, its_parts in zip(positions, parts, strict=True):
            inputs[position] = _like(inputs[position], its_parts)

        places = list(map(self._behind, numbers))
        old = [[inputs[place] for place in each] for each in places]
        history, new = fitted_to(eps, list(map(self._deferral, numbers)), history, old)
        for place, array in zip(itertools.chain(*places), itertools.chain(*new), strict=True):
            inputs[place] = array
        return history

    def _deferral(self, number: int) -> Deferral:
        deferral = self.groups[number].deferral
        assert deferral is not None
        return deferral

    def _behind(self, number: int) -> list[int]:
        """The positions of the arrays of a group that are behind."""
        return [self._position_of[var] for var in self.groups[number].behind]

    def _owing(
        self, histories: Sequence[History], ticks: Sequence["_Tick"] = ()
    ) -> dict[int, PendingInputs]:
        """What is behind, by the position of its gradient."""
        return {
            self._positions[number]: PendingInputs(
                group.deferral,
                self._behind(number),
                histories[group.history].debts(group.place),
                ticks[group.history].then if ticks else None,
            )
            for number, group in enumerate(self.groups)
            if group.deferral
        }


class _Tick:
    """One step of a history: the numbers of its idle step, for each rule of `deferral`."""

    def __init__(
        self, history: History, deferral: Deferral, steps: Sequence[transitions.IdleNumbers]
    ) -> None:
        self.history = history
        self._deferral = deferral
        self._steps = steps
        self._ticks = functools.reduce(jnp.logical_or, [step.does_anything for step in steps])
        self.then = jnp.where(self._ticks, (history.now + 1) % deferral.lap, history.now)
        """The time after it. A step that does nothing to idle rows takes none."""

    def with_sweep(self, gradient: RowSparse) -> RowSparse:
        """`gradient`, which also touches the rows whose turn it is to catch up."""
        layout = gradient._layout
        ids = ledgers.swept_ids(self.history.now, self._deferral.lap, layout.height)
        ids = jnp.where(self._ticks, ids, layout.height)
        zeros = jnp.zeros((1, *layout.row_shape), gradient.dtype)
        return gradient + _like(gradient, [IndexedSlices(ids[None], zeros)])

    def after(self, stamps: Sequence[Array]) -> History:
        """The history after the step, which has read it and written these `stamps`."""
        history, (rules, _, lap) = self.history, self._deferral
        changes = [
            ledgers.change_by(step, ledger, rule.form, lap, history.now, self._ticks)
            for step, ledger, rule in zip(self._steps, history.ledgers, rules, strict=True)
        ]
        # Unless XLA can see that the step's reads of a ledger come first, it copies the ledger.
        stamps, changes = barrier(vary_like((stamps, changes), stamps))
        new = map(ledgers.Change.written_to, changes, history.ledgers)
        return History(tuple(stamps), self.then, tuple(new), history.eps)


def _numbers(
    idle: Idle,
    inputs: list[Any],
    owners: list[Any],
    owing: Mapping[int, PendingInputs],
    history: History,
) -> transitions.IdleNumbers:
    """The numbers of an idle step at this call, from the rates and the counts that it is given."""
    plan = idle.plan._replace(tables=[], dense_outputs=dict(enumerate(idle.shared)))
    shared, _ = evaluate_stored(plan, inputs, owners, owing)
    return idle.step.numbers(shared, history.ledgers[0].dtype)


def _like(gradient: RowSparse, parts: Sequence[IndexedSlices]) -> RowSparse:
    layout = gradient._layout
    return RowSparse._of(parts, layout.shape, gradient.dtype, axes=layout.axes)


@contextlib.contextmanager
def _left_to_the_partitioner(program: Program) -> Any:
    """`program` without the layouts of an Explicit mesh, and the context that it then runs in."""
    meshes = (var.aval.sharding.mesh for var in program.invars)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        yield program
        return

    def step(eqn: Eqn, args: list[Any]) -> list[Any]:
        if eqn.primitive.name in compat.PLACEMENTS:
            return args
        with jax.sharding.use_abstract_mesh(all_auto(mesh)):
            return compat.bind_on_part(eqn, args)

    flat = inline(program, lambda eqn: True)
    anywhere = jax.NamedSharding(all_auto(mesh), jax.P())
    types = [
        jax.ShapeDtypeStruct(
            x.aval.shape, x.aval.dtype, sharding=anywhere, weak_type=x.aval.weak_type
        )
        for x in program.invars
    ]
    with jax.sharding.use_abstract_mesh(all_auto(mesh)):
        yield trace(lambda *args: list(map(jnp.asarray, interpret(flat, args, step))), *types)[0]
