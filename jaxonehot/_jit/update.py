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
from jaxonehot._jit import step_history, transitions
from jaxonehot._jit.counters import Counters
from jaxonehot._jit.idle_steps import PlannedIdleStep, by_class_of_row, read_idle_step, scalars_in
from jaxonehot._jit.pending import DeferredSpec, IdleRule, StepHistory, fitted_to
from jaxonehot._jit.storage import DeferredInputs, evaluate_stored
from jaxonehot._jit.symbolic import ScalarFacts
from jaxonehot._kernels import IndexedSlices, barrier
from jaxonehot._optimizers.plan import UpdatePlan, in_layout, row_owners
from jaxonehot._optimizers.planner import read_update
from jaxonehot._optimizers.rounding import Seed
from jaxonehot._optimizers.row_steps import Refusal
from jaxonehot._optimizers.tracing import SparseInput, TracedUpdate
from jaxonehot._rowsparse import RowLayout, RowSparse


class TableGroup(NamedTuple):
    """A table and its state, which one gradient steps by rows."""

    arrays: dict[Var, Var]
    """For each array that is stepped, its value before and after."""
    num_ids: int
    spec: DeferredSpec | None = None
    """It is None if the idle steps do nothing."""
    deferred: tuple[Var, ...] = ()
    """Those of `arrays` that take part in the idle steps, in the order that `spec` counts."""
    counters: frozenset[Var] = frozenset()
    """The inputs of the whole step that its idle steps trust to count on without a jump."""
    history: int = -1
    """The number of its history, if it has a `spec`."""
    place: int = -1
    """Its number among the tables of that history."""


Values = dict[Var, Any]


class UpdateStage:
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
        self, plan: UpdatePlan, number: int, scalars: Mapping[Var, ScalarFacts]
    ) -> list[PlannedIdleStep]:
        """The idle steps of a table that do anything: none, one, or one for each class of row."""

        def read(its_plan: UpdatePlan) -> PlannedIdleStep:
            known = scalars if its_plan is plan else scalars_in(its_plan, self._counters)
            table = its_plan.tables[number]
            return read_idle_step(its_plan, table, known, self._names, self._looked_up)

        if not plan.tables[number].program.writes:
            return []
        try:
            try:
                idles = [read(plan)]
            except Refusal:
                # A mask of frozen rows is opaque, but it is a constant within each class of rows.
                update = inline(self._program, lambda eqn: True)
                classes = by_class_of_row(update, self._layouts[number].index_shape)
                if not classes:
                    raise
                idles = [read(self._read(each))._replace(rows=rows) for each, rows in classes]
        except Refusal as refusal:
            refusal.table = self._inputs[self._positions[number]]
            raise
        return [idle for idle in idles if not idle.step.does_nothing]

    def _group(self, plan: UpdatePlan, number: int, num_ids: int) -> TableGroup:
        outputs = plan.tables[number].written_outputs
        arrays = {self._inputs[self._replaced[each]]: self._outputs[each] for each in outputs}  # type: ignore[index]
        if not (idles := self._idles[number]):
            return TableGroup(arrays, num_ids)
        deferred = [x for idle in idles for x in idle.variables if x is not None]
        deferred = list(dict.fromkeys(deferred))
        rules = [
            IdleRule(
                idle.step.layout,
                tuple(None if x is None else deferred.index(x) for x in idle.variables),
                idle.step.steady_eps,
                None if idle.rows is None else np.packbits(idle.rows).tobytes(),
            )
            for idle in idles
        ]
        layout = self._layouts[number]
        period = step_history.period_for(layout.height)
        spec = DeferredSpec(tuple(rules), layout.index_shape, period)
        counters = frozenset().union(*(idle.step.counters for idle in idles))
        return TableGroup(arrays, num_ids, spec, tuple(self._inputs[x] for x in deferred), counters)

    def _share_histories(self) -> list[list[int]]:
        """Give each deferred group its place in a history, and the longest period of any there."""
        alike: dict[Hashable, list[int]] = {}
        for number, (group, idles) in enumerate(zip(self.groups, self._idles, strict=True)):
            if idles:
                key = wide_dtype(group.deferred[0].aval.dtype), *(idle.step.key for idle in idles)  # type: ignore[attr-defined]
                alike.setdefault(key, []).append(number)
        for history, numbers in enumerate(alike.values()):
            period = max(self._spec_of_group(number).period for number in numbers)
            for place, number in enumerate(numbers):
                spec = self._spec_of_group(number)._replace(period=period)
                group = self.groups[number]
                self.groups[number] = group._replace(spec=spec, history=history, place=place)
        return list(alike.values())

    def run(
        self, values: Values, stored: Values, histories: Sequence[StepHistory], seed: Seed | None
    ) -> tuple[Values, list[StepHistory]]:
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
        self, owners: list[Any], inputs: list[Any], histories: list[StepHistory], seed: Seed | None
    ) -> tuple[list[Array], list[StepHistory]]:
        inputs = list(inputs)
        for position, layout in zip(self._positions, self._layouts, strict=True):
            inputs[position] = in_layout(inputs[position], layout)

        deferred_inputs = self._deferred_inputs(histories)
        # The tables of a history have the same idle step, so the first of them gives its numbers.
        all_steps = [
            [
                _numbers(idle, inputs, owners, deferred_inputs, history)
                for idle in self._idles[numbers[0]]
            ]
            for history, numbers in zip(histories, self._sharers, strict=True)
        ]
        history_steps = []
        for history, numbers, steps in zip(histories, self._sharers, all_steps, strict=True):
            spec = self._spec_of_group(numbers[0])
            if spec.has_unsteady_eps:
                history = self._refit(numbers, history, steps, inputs)
            history_step = _HistoryStep(history, spec, steps)
            history_steps.append(history_step)
            for number in numbers:
                position = self._positions[number]
                inputs[position] = history_step.with_sweep(inputs[position])

        # A refit may have changed the histories.
        histories = [each.history for each in history_steps]
        deferred_inputs = self._deferred_inputs(histories, history_steps)
        outputs, last_updates = evaluate_stored(self._plan, inputs, owners, deferred_inputs, seed)
        last_updates_of = dict(zip(deferred_inputs, last_updates, strict=True))
        return outputs, [
            history_step.after([last_updates_of[self._positions[number]] for number in numbers])
            for history_step, numbers in zip(history_steps, self._sharers, strict=True)
        ]

    def _refit(
        self,
        numbers: list[int],
        history: StepHistory,
        steps: Sequence[transitions.IdleNumbers],
        inputs: list[Any],
    ) -> StepHistory:
        """`history`, fitted to the `eps` of this step. The arrays in `inputs` are replaced too."""
        pairs = zip(self._spec_of_group(numbers[0]).rules, steps, strict=True)
        adam = next(step.adam for rule, step in pairs if step.adam and rule.eps is None)
        positions = [self._positions[number] for number in numbers]
        # XLA would copy a table for a lookup that came after its rows have caught up.
        eps, parts = barrier((adam.eps / adam.slope, [inputs[each]._parts for each in positions]))
        for position, its_parts in zip(positions, parts, strict=True):
            inputs[position] = _like(inputs[position], its_parts)

        places = list(map(self._deferred_positions, numbers))
        old = [[inputs[place] for place in each] for each in places]
        history, new = fitted_to(eps, list(map(self._spec_of_group, numbers)), history, old)
        for place, array in zip(itertools.chain(*places), itertools.chain(*new), strict=True):
            inputs[place] = array
        return history

    def _spec_of_group(self, number: int) -> DeferredSpec:
        spec = self.groups[number].spec
        assert spec is not None
        return spec

    def _deferred_positions(self, number: int) -> list[int]:
        """The positions of the arrays of a group that are deferred."""
        return [self._position_of[var] for var in self.groups[number].deferred]

    def _deferred_inputs(
        self, histories: Sequence[StepHistory], history_steps: Sequence["_HistoryStep"] = ()
    ) -> dict[int, DeferredInputs]:
        """Each table's deferred arrays, by the position of its gradient."""
        return {
            self._positions[number]: DeferredInputs(
                group.spec,
                self._deferred_positions(number),
                histories[group.history].pending(group.place),
                history_steps[group.history].then if history_steps else None,
            )
            for number, group in enumerate(self.groups)
            if group.spec
        }


class _HistoryStep:
    """One step of a history: the numbers of its idle step, for each rule of `spec`."""

    def __init__(
        self, history: StepHistory, spec: DeferredSpec, steps: Sequence[transitions.IdleNumbers]
    ) -> None:
        self.history = history
        self._spec = spec
        self._steps = steps
        self._advances = functools.reduce(jnp.logical_or, [step.does_anything for step in steps])
        self.then = jnp.where(self._advances, (history.now + 1) % spec.period, history.now)
        """The time after it. A step that does nothing to idle rows takes none."""

    def with_sweep(self, gradient: RowSparse) -> RowSparse:
        """`gradient`, which also touches the rows whose turn it is to catch up."""
        layout = gradient._layout
        ids = step_history.swept_ids(self.history.now, self._spec.period, layout.height)
        ids = jnp.where(self._advances, ids, layout.height)
        zeros = jnp.zeros((1, *layout.row_shape), gradient.dtype)
        return gradient + _like(gradient, [IndexedSlices(ids[None], zeros)])

    def after(self, last_updates: Sequence[Array]) -> StepHistory:
        """The history after the step, which has read it and written these `last_updates`."""
        history, (rules, _, period) = self.history, self._spec
        changes = [
            step_history.writes_of_step(
                step, entries, rule.layout, period, history.now, self._advances
            )
            for step, entries, rule in zip(self._steps, history.entries, rules, strict=True)
        ]
        # Unless XLA can see that the step's reads of the entries come first, it copies them.
        last_updates, changes = barrier(vary_like((last_updates, changes), last_updates))
        new = map(step_history.EntryWrites.written_to, changes, history.entries)
        return StepHistory(tuple(last_updates), self.then, tuple(new), history.eps)


def _numbers(
    idle: PlannedIdleStep,
    inputs: list[Any],
    owners: list[Any],
    deferred_inputs: Mapping[int, DeferredInputs],
    history: StepHistory,
) -> transitions.IdleNumbers:
    """The numbers of an idle step at this call, from the rates and the counts that it is given."""
    plan = idle.plan._replace(tables=[], dense_outputs=dict(enumerate(idle.shared)))
    shared, _ = evaluate_stored(plan, inputs, owners, deferred_inputs)
    return idle.step.numbers(shared, history.entries[0].dtype)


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
