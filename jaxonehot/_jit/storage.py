"""Running a plan on arrays as they are stored: with pending steps, or in fewer bits.

The plan was read from the dense update, so its row programs take rows that are wide and up to date.
Each is wrapped, and the tables that share one share the wrapped one too:

    rows as stored -> catch up -> widen -> the dense program -> round at random -> rows as stored

A deferred table also gets the time of this update written for each row that is stepped.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxonehot._core.sharding import Axes
from jaxonehot._jit.pending import DeferredSpec, PendingSteps, caught_up
from jaxonehot._kernels import RowProgram, Write
from jaxonehot._kernels.rounding import row_rounded_at_random
from jaxonehot._optimizers.plan import Source, TablePlan, UpdatePlan, evaluate
from jaxonehot._optimizers.rounding import Seed, split_seed
from jaxonehot._optimizers.row_steps import Rows


class DeferredInputs(NamedTuple):
    """A table's deferred arrays, among the inputs of a plan."""

    spec: DeferredSpec
    positions: Sequence[int]
    pending: PendingSteps
    then: Array | None = None
    """The new last update of the rows that are stepped, if the plan steps any."""


def evaluate_stored(
    plan: UpdatePlan,
    inputs: Sequence[Any],
    owners: Sequence[Axes],
    deferred_inputs: Mapping[int, DeferredInputs],
    seed: Seed | None = None,
) -> tuple[list[Any], list[Array]]:
    """The outputs of `plan`, and the new last updates of each of its deferred tables.

    `deferred_inputs` knows those by the positions of their gradients.
    """
    stored = _StoredPlan(plan, inputs, owners, deferred_inputs, seed)
    outputs: list[Any] = evaluate(stored.plan, stored.inputs, stored.owners)
    return outputs[: stored.num_plan_outputs], outputs[stored.num_plan_outputs :]


class _Operands(NamedTuple):
    """What a wrapped program takes after the row's id and gradient. The first three are rows."""

    sources: tuple[Any, ...]
    """For each source of the dense program, its row as stored. It is None if it is not read."""
    last_update: Any
    masks: tuple[Any, ...]
    shared: tuple[Any, ...]
    """Those of the dense program."""
    now: Any
    entries: tuple[Any, ...]
    then: Any
    seeds: tuple[Any, ...]
    """For each write of the dense program, a seed if the row is to be rounded."""


class _StoredPlan:
    """`plan` with its row programs wrapped, and with more inputs for what those take."""

    def __init__(
        self,
        plan: UpdatePlan,
        inputs: Sequence[Any],
        owners: Sequence[Axes],
        deferred_inputs: Mapping[int, DeferredInputs],
        seed: Seed | None,
    ) -> None:
        self.inputs = list(inputs)
        self.owners = list(owners)
        self._invars = list(plan.prelude.invars)
        self._given = dict(zip(self._invars, inputs, strict=True))
        self._deferred_inputs = {
            self._invars[position]: each for position, each in deferred_inputs.items()
        }
        self._seed = seed
        # This cache must not outlive the trace, since a row program may hold a tracer.
        self._wrapped = functools.cache(_wrapped)

        self.num_plan_outputs = len(plan.dense_outputs)
        self.num_plan_outputs += sum(len(table.written_outputs) for table in plan.tables)
        self._num_outputs = self.num_plan_outputs
        tables = list(map(self._table, plan.tables))

        # A statistic, such as a norm, may read rows too, so its row program is also wrapped.
        statistics, eqns = dict(plan.statistics), []
        for eqn in plan.prelude.eqns:
            statistic = statistics.get(eqn.outvars[0]) if eqn.outvars else None
            if statistic and statistic.sources:
                shared: Any = eqn.invars[len(statistic.sources) :]
                dense = TablePlan(*statistic[:3], shared, written_outputs=[], update_output=None)
                _, terms, sources, shared, *_ = self._table(dense)
                statistics[eqn.outvars[0]] = statistic._replace(terms=terms, sources=sources)
                eqn = eqn.replace(invars=[*(source.var for source in sources), *shared])
            eqns.append(eqn)
        prelude = plan.prelude._replace(invars=self._invars, eqns=eqns)
        self.plan = plan._replace(prelude=prelude, statistics=statistics, tables=tables)

    def _input(self, value: Any, owners: Axes = ()) -> Var:
        """Give the plan one more input."""
        self.inputs.append(value)
        self.owners.append(owners)
        self._invars.append(Var(jax.typeof(value)))
        return self._invars[-1]

    def _table(self, table: TablePlan) -> TablePlan:
        """`table` with its program wrapped, unless all that it reads is wide and up to date."""
        program = table.program
        deferred_inputs = self._deferred_inputs.get(table.gradient)
        positions = deferred_inputs.positions if deferred_inputs else ()
        deferred = [self._invars[position] for position in positions]
        sources = list(map(self._as_stored, table.sources))
        narrow = [n for n, source in enumerate(sources) if source != table.sources[n]]
        if not narrow and not any(source.var in deferred for source in sources):
            return table

        # A row of any of the deferred arrays is brought up to date from all of them.
        like = next((source for source in sources if source.var in deferred), None)
        if like is None:
            deferred_inputs, deferred = None, []
        for var in deferred:
            if like and all(source.var is not var for source in sources):
                sources.append(self._as_stored(like._replace(var=var)))
        numbers = tuple([source.var for source in sources].index(var) for var in deferred)

        seeds = []
        for write, output in zip(program.writes, table.written_outputs, strict=True):
            is_rounded = write.table in narrow and self._seed is not None
            seeds.append(self._input(split_seed(self._seed, output)) if is_rounded else None)  # type: ignore[arg-type]

        is_read = {*program.reads, *numbers, *narrow}
        rows = tuple(source if n in is_read else None for n, source in enumerate(sources))
        operands = _Operands(rows, None, (), tuple(table.shared), None, (), None, tuple(seeds))
        outputs = list(table.written_outputs)
        if deferred_inputs:
            operands = self._with_pending(operands, deferred_inputs, is_stepped=bool(outputs))
            # The arrays that are written come first.
            sources.insert(len(outputs) or len(sources), operands.last_update)
            sources += filter(None, operands.masks)
            if outputs:
                outputs.append(self._num_outputs)
                self._num_outputs += 1

        is_source = lambda x: isinstance(x, Source)
        leaves = jax.tree.leaves(operands, is_source)
        reads = tuple(sources.index(leaf) for leaf in leaves if is_source(leaf))
        types = jax.tree.map(_type_for_one_row, operands, is_leaf=is_source)
        spec = deferred_inputs and deferred_inputs.spec.of_one_row()
        wrapped = self._wrapped(program, spec, numbers, types, reads)
        shared = leaves[len(reads) :]
        return table._replace(
            program=wrapped, sources=sources, shared=shared, written_outputs=outputs
        )

    def _as_stored(self, source: Source) -> Source:
        given = self._given.get(source.var)
        return source if given is None else source._replace(dtype=given.dtype)

    def _with_pending(
        self, operands: _Operands, deferred_inputs: DeferredInputs, is_stepped: bool
    ) -> _Operands:
        def source(array: Any) -> Source:
            var = self._input(array, self.owners[deferred_inputs.positions[0]])
            return Source(var, tuple(range(array.ndim)), array.dtype)

        last_updates, now, entries = deferred_inputs.pending
        masks = [
            mask if mask is None else jnp.asarray(mask) for mask in deferred_inputs.spec.masks()
        ]
        return operands._replace(
            last_update=source(last_updates),
            masks=jax.tree.map(source, tuple(masks)),
            now=self._input(now),
            entries=tuple(self._input(each.ravel()) for each in entries),
            then=self._input(deferred_inputs.then) if is_stepped else None,
        )


def _type_for_one_row(operand: Source | Var) -> jax.ShapeDtypeStruct:
    if not isinstance(operand, Source):
        aval: Any = operand.aval
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    return jax.ShapeDtypeStruct(Rows(operand.var, operand.axes).row_shape, operand.dtype)


def _wrapped(
    program: RowProgram,
    spec: DeferredSpec | None,
    deferred: tuple[int, ...],
    types: _Operands,
    reads: tuple[int, ...],
) -> RowProgram:
    """`program` for rows as they are stored. `deferred` has the numbers of some of its sources."""
    # A row that catches up or is rounded changes by more than what the dense program adds to it.
    writes = [
        write._replace(adds=False) if write.table in deferred or seed is not None else write
        for write, seed in zip(program.writes, types.seeds, strict=True)
    ]
    if types.then is not None:
        writes.append(Write(len(writes), adds=False))
    structure: Any
    leaves, structure = jax.tree.flatten(types)

    def on_one_row(row_id: Array, gradient: Array, *leaves: Array) -> list[Array]:
        given: _Operands = structure.unflatten(leaves)
        rows = list(given.sources)
        if spec:
            pending = PendingSteps(given.last_update, given.now, given.entries)
            current = caught_up(spec, pending, given.masks, [rows[n] for n in deferred])
            for number, row in zip(deferred, current, strict=True):
                rows[number] = row

        pairs = zip(program.reads, program.jaxpr.invars[2:], strict=False)
        old = [rows[number].astype(var.aval.dtype) for number, var in pairs]  # type: ignore[attr-defined]
        results = list(map(jnp.asarray, program.on_one_row(row_id, gradient, *old, *given.shared)))
        for number, (write, seed) in enumerate(zip(program.writes, given.seeds, strict=True)):
            new = results[number]
            if write.adds and not writes[number].adds:
                new = rows[write.table].astype(new.dtype) + new
            if seed is not None:
                new = row_rounded_at_random(new, given.sources[write.table].dtype, seed, row_id)
            results[number] = new
        return results if given.then is None else [*results, given.then]

    first = [var.aval for var in program.jaxpr.invars[:2]]
    return RowProgram.trace(on_one_row, [*first, *leaves], reads, writes).without_calls()
