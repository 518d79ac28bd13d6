"""A function that has been traced for one kind of call, and the compiled programs that run it."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from jaxonehot._jaxpr.compat import Program
from jaxonehot._jaxpr.interpreter import built, interpret, live_eqns, trace, variables
from jaxonehot._jaxpr.row_rules import shape_of, size_of
from jaxonehot._jit.arguments import Call, Skeleton, name_of, taken_apart, type_of
from jaxonehot._jit.counters import Counters, ReturnedCount, counters_in
from jaxonehot._jit.deferred_table import DeferredArrays, DeferredTable, ReadFlag, is_deferred
from jaxonehot._jit.pending import DeferredSpec, StepHistory, UpToDateView
from jaxonehot._jit.stages import free_variables, has_same_type, replacements
from jaxonehot._jit.step import SMALLEST_TABLE, ReplacedLeaf, StagedStep, flattened
from jaxonehot._kernels.rounding import rounded_at_random
from jaxonehot._optimizers.precision import is_narrow
from jaxonehot._optimizers.rounding import Seed, split_seed
from jaxonehot._optimizers.tracing import is_tracing_a_step


class CallChoices(NamedTuple):
    """What the user has chosen for one kind of call. The lists have an entry for each array."""

    requests: Sequence[bool | None]
    donated: Sequence[bool]
    rounds_at_random: bool
    out_shardings: Any
    jit_options: Mapping[str, Any]


class DeferredPositions(NamedTuple):
    """Where a step takes the deferred arrays of one table."""

    spec: DeferredSpec
    positions: tuple[int, ...]
    """Those of its arrays among the inputs."""
    counters: tuple[int, ...]
    """The positions of the counters that must have the values that the last call returned."""


class DeferredLookups(NamedTuple):
    """Deferred tables of another step, which this function only looks up."""

    specs: tuple[DeferredSpec, ...]
    places: tuple[tuple[int, int, int], ...]
    """For each, its position among the inputs, the number of its record, and its number in that."""


_NO_LOOKUPS = DeferredLookups((), ())


class Traced:
    """`fun`, for calls like `call`.

    What the compiled program takes has a *position*: first each array of the call, and then each
    history. What it gives has a *number*: first each value that it computes, and then each history.
    """

    def __init__(self, fun: Callable[..., Any], call: Call, choices: CallChoices) -> None:
        self._choices = choices
        self.names = [name_of(fun, path) for path in call.skeleton.paths()]
        self.types = list(map(type_of, call.arrays))
        program, replaced = self._trace(fun, call)
        self._position_of = {var: position for position, var in enumerate(program.invars)}
        self._results = list(program.outvars)
        self._tables = self._possible_tables(program, call)

        unchanged = self._unchanged_tables(program)
        self._choose_donations(program, replaced, unchanged)
        program = _without_results(program, unchanged)
        self._numbers = {id(atom): number for number, atom in enumerate(program.outvars)}

        counters = counters_in(program)
        self.step = StagedStep(program, self._leaves(replaced), replaced, counters)
        groups = self.step.groups
        self.stepped = {self._position_of[var] for group in groups for var in group.arrays}
        """The positions of the arrays that are stepped by rows."""
        self._sharers = self._tables_of_each_history()
        self._lay_out_operands(replaced)
        self._lay_out_results()
        self._next_counts = self._results_that_count_on(counters)

        copied = (position for position in self.stepped if not self._donated[position])
        self.copied = sorted(copied, key=lambda position: (choices.donated[position], position))
        """Those of `stepped` that XLA must copy, starting with any that the user did not donate."""
        self.is_plain = self._is_plain(call)
        """Whether `jax.jit` can take such a call and its results as they are, at no loss."""
        self.has_run = False
        self._compiled = jax.jit(
            self._run,
            static_argnums=0,
            donate_argnums=1,
            out_shardings=self._out_shardings(),
            **choices.jit_options,
        )

    def _trace(self, fun: Callable[..., Any], call: Call) -> tuple[Program, dict[Var, Var]]:
        """The program of `fun`, and the input that each of some results replaces."""
        paths = call.skeleton.paths()
        program, self._skeleton = _traced(fun, call, self.types)
        self._dtypes = [atom.aval.dtype for atom in program.outvars]
        replaced = self._replacements(program, paths)
        narrow = {x for new, x in replaced.items() if has_same_type(new, x) and is_narrow(x.aval)}
        if not (self._choices.rounds_at_random and narrow):
            return program, replaced

        # Only a trace shows which 16-bit arrays are replaced. A second one takes those in float32.
        pairs = zip(program.invars, self.types, strict=True)
        wide = [x.update(dtype=jnp.dtype("float32")) if var in narrow else x for var, x in pairs]
        program = _without_last_casts(_traced(fun, call, wide)[0])
        return program, self._replacements(program, paths)

    def _possible_tables(self, program: Program, call: Call) -> list[Var]:
        inputs = zip(program.invars, call.arrays, self._choices.requests, strict=True)
        return [
            var
            for var, array, request in inputs
            if request or is_deferred(array) or size_of(var) >= SMALLEST_TABLE
        ]

    def _unchanged_tables(self, program: Program) -> set[Var]:
        """The tables that are returned as they are. They skip the program, and so stay deferred."""
        if self._choices.out_shardings is not None:
            return set()
        return set(self._tables).intersection(variables(program.outvars))

    def _choose_donations(
        self, program: Program, replaced: Mapping[Var, Var], unchanged: set[Var]
    ) -> None:
        """Donate what the user does, but for the `unchanged` tables that must outlive the call."""
        outputs = zip(program.outvars, self._skeleton.paths(), strict=True)
        returned = set(variables(atom for atom, (part, *_) in outputs if part.idx == 0))
        # The other outputs are NNX states. A replaced table is in those only as an old value.
        kept = unchanged - (set(replaced.values()) - returned)
        donations = list(zip(program.invars, self._choices.donated, strict=True))
        self._copies = {var for var, is_donated in donations if var in returned and not is_donated}
        self._donated = [is_donated and var not in kept for var, is_donated in donations]

    def _leaves(self, replaced: Mapping[Var, Var]) -> dict[Var, ReplacedLeaf]:
        leaves = {}
        for old in replaced.values():
            position = self._position_of[old]
            leaves[old] = ReplacedLeaf(self.names[position], self._choices.requests[position])
        return leaves

    def _is_plain(self, call: Call) -> bool:
        has_statics = any(call.skeleton.statics) or any(self._skeleton.statics)
        if call.graph or has_statics or self._passed_on or self.stepped:
            return False
        # `jax.jit` brings every deferred table up to date, even one that is not read at all.
        return all(var in self.step.leaves or var in self.step.whole_reads for var in self._tables)

    def _tables_of_each_history(self) -> list[list[DeferredPositions]]:
        sharers: dict[int, list[DeferredPositions]] = {}
        for group in self.step.groups:
            if group.spec:
                positions = tuple(self._position_of[var] for var in group.deferred)
                counters = tuple(sorted(self._position_of[var] for var in group.counters))
                table = DeferredPositions(group.spec, positions, counters)
                sharers.setdefault(group.history, []).append(table)
        return list(sharers.values())

    def _lay_out_operands(self, replaced: Mapping[Var, Var]) -> None:
        """Work out once which operands are donated and in what order, so that a call need not."""
        program = self.step.program
        used = set(free_variables(program.eqns, program.outvars))
        self._used = [position for position, var in enumerate(program.invars) if var in used]
        self._replacing = {
            self._position_of[old]: self._numbers[id(new)] for new, old in replaced.items()
        }
        for history, tables in enumerate(self._sharers):
            for _, positions, _ in tables:
                # Each of these is brought up to date from all of them, so all are donated or none.
                is_donated = all(self._donated[position] for position in positions)
                for position in positions:
                    self._donated[position] = is_donated
            self._used.append(len(self._donated))
            self._replacing[len(self._donated)] = len(self._numbers) + history
            self._donated.append(all(self._donated[table.positions[0]] for table in tables))

        # JAX gives each donated array to the first result of its type. So what a step replaces
        # comes first, and its replacements come in the same order.
        donated = [position for position in self._used if self._donated[position]]
        self._given_away = sorted(donated, key=lambda position: position not in self._replacing)
        self._lent = [position for position in self._used if not self._donated[position]]
        first = [self._replacing[position] for position in donated if position in self._replacing]
        count = len(self._numbers) + len(self._sharers)
        self._order = list(dict.fromkeys([*first, *range(count)]))

    def _lay_out_results(self) -> None:
        """Find each result among the outputs. Those that skip the program follow its own."""
        index_of = {number: index for index, number in enumerate(self._order)}
        self._index_of_new = {position: index_of[n] for position, n in self._replacing.items()}
        self._passed_on: list[Var] = []
        self._index_of_result = []
        for atom in self._results:
            if id(atom) in self._numbers:
                self._index_of_result.append(index_of[self._numbers[id(atom)]])
            else:
                self._index_of_result.append(len(self._order) + len(self._passed_on))
                self._passed_on.append(atom)

    def _results_that_count_on(self, counters: Counters) -> dict[int, list[int]]:
        """For the position of each counter that a table relies on, their indices in the outputs."""
        indices: dict[int, list[int]] = {
            position: [] for tables in self._sharers for x in tables for position in x.counters
        }
        for atom, index in zip(self._results, self._index_of_result, strict=True):
            counter = counters.get(atom) if variables([atom]) else None
            if counter and self._position_of[counter] in indices:
                indices[self._position_of[counter]].append(index)
        return indices

    def _replacements(self, program: Program, paths: Sequence[Any]) -> dict[Var, Var]:
        has_rows = lambda atom: variables([atom]) and shape_of(atom)
        inputs = {
            var: path for var, path in zip(program.invars, paths, strict=True) if has_rows(var)
        }
        pairs = zip(program.outvars, self._skeleton.paths(), strict=True)
        outputs = {var: path for var, path in pairs if has_rows(var) and var not in inputs}
        return replacements(program, inputs, outputs)

    # On the host.

    def __call__(self, call: Call, seed: Any, read_flag: ReadFlag) -> Any:
        outputs, copies = self._compiled(*self._operands(call.arrays), seed)
        for var in self._passed_on:
            outputs.append(self._as_result(var, call.arrays[self._position_of[var]]))
        counts = {
            position: ReturnedCount([outputs[index] for index in indices], copies[position])
            for position, indices in self._next_counts.items()
        }
        index_of = self._index_of_new
        for position, tables in enumerate(self._sharers, len(self.types)):
            history = outputs[index_of[position]]
            for place, (spec, positions, counters) in enumerate(tables):
                arrays = [outputs[index_of[each]] for each in positions]
                its_counts = [counts[each] for each in counters]
                record = DeferredArrays(spec, arrays, history, place, its_counts, read_flag)
                for number, each in enumerate(positions):
                    outputs[index_of[each]] = DeferredTable(record, number)
        results = [outputs[index] for index in self._index_of_result]
        return call.finished(*self._skeleton.filled(results))

    def _as_result(self, var: Var, given: Any) -> Any:
        if isinstance(given, Array) and var in self._copies:
            return jnp.copy(given)  # The caller may donate one of the two, and keep the other.
        return given if isinstance(given, DeferredTable | Array) else jnp.asarray(given)

    def lower(self, call: Call, seed: Any) -> jax.stages.Lowered:
        return self._compiled.lower(*self._operands(call.arrays, is_abstract=True), seed)

    def _operands(self, arrays: Sequence[Any], is_abstract: bool = False) -> tuple[Any, ...]:
        """The arguments of `_run`, but for the seed."""
        values = list(arrays)
        for tables in self._sharers:
            values.append(_resumed_history(tables, values, is_abstract))

        lookups = _NO_LOOKUPS
        records: list[Any] = []
        if DeferredTable in map(type, values):
            lookups, records = self._take_lookups(values)
        given_away = [values[position] for position in self._given_away]
        return lookups, given_away, [values[position] for position in self._lent], records

    def _take_lookups(self, values: list[Any]) -> tuple[DeferredLookups, list[Any]]:
        """Take out of `values` the deferred tables that are only looked up. The others catch up."""
        records: dict[DeferredArrays, int] = {}
        places = []
        for position in self._used:
            value = values[position]
            if is_deferred(value) and self._is_only_looked_up(position, value):
                number = records.setdefault(value._record, len(records))
                places.append((position, number, value._number))
                values[position] = None
            else:
                values[position] = _plain(value)
        lookups = DeferredLookups(tuple(record.spec for record in records), tuple(places))
        return lookups, [(record.arrays, record.pending) for record in records]

    def _is_only_looked_up(self, position: int, table: DeferredTable) -> bool:
        if position in self.stepped or table._number in table._record.current:
            return False
        var = self.step.program.invars[position]
        return var.aval.dtype == table.dtype and var not in self.step.whole_reads

    # In the compiled program.

    def _run(
        self,
        lookups: DeferredLookups,
        given_away: Sequence[Any],
        lent: Sequence[Any],
        records: Sequence[Any],
        seed: Seed | None,
    ) -> tuple[list[Any], dict[int, Array]]:
        """The outputs, and the `values` of a `ReturnedCount` for each of `_next_counts`."""
        invars = self.step.program.invars
        values = dict(zip([*self._given_away, *self._lent], [*given_away, *lent], strict=True))
        histories = [values.pop(len(invars) + number) for number in range(len(self._sharers))]
        for position, value in values.items():
            if value is None or position in self.stepped:
                continue
            if jax.typeof(value).dtype != invars[position].aval.dtype:
                values[position] = UpToDateView([value], 0, invars[position].aval)
        for position, record, number in lookups.places:
            arrays, pending = records[record]
            values[position] = UpToDateView(
                arrays, number, invars[position].aval, lookups.specs[record], pending
            )

        inputs = [values.get(position) for position in range(len(invars))]
        outputs, histories = self.step.run(inputs, histories, seed)

        replacements = set(self._replacing.values())
        dtypes = {id(atom): dtype for atom, dtype in zip(self._results, self._dtypes, strict=True)}
        for key, number in self._numbers.items():
            result = jnp.asarray(built(outputs[number]))
            if result.dtype != dtypes[key] and number in replacements and seed is not None:
                result = rounded_at_random(result, dtypes[key], split_seed(seed, -3 - number))
            outputs[number] = result if result.dtype == dtypes[key] else result.astype(dtypes[key])
        outputs = self._in_order([*outputs, *histories])
        return outputs, {
            position: jnp.stack([outputs[index] for index in indices])
            for position, indices in self._next_counts.items()
        }

    def _in_order(self, by_number: Sequence[Any]) -> list[Any]:
        return [by_number[number] for number in self._order]

    def _out_shardings(self) -> Any:
        if self._choices.out_shardings is None:
            return None
        shardings = self._skeleton.broadcast((self._choices.out_shardings, None))
        chosen = {id(atom): each for atom, each in zip(self._results, shardings, strict=True)}
        of_histories = [None] * len(self._sharers)
        return self._in_order([chosen[key] for key in self._numbers] + of_histories), None


def _traced(fun: Callable[..., Any], call: Call, types: Sequence[Any]) -> tuple[Program, Skeleton]:
    skeletons = []

    def on_arrays(*arrays: Array) -> list[Array]:
        results, skeleton = taken_apart(call.run(fun, arrays))
        skeletons.append(skeleton)
        return list(map(jnp.asarray, results))

    context = contextvars.copy_context()
    context.run(is_tracing_a_step.set, True)
    program, _ = context.run(trace, on_arrays, *types)
    return _with_distinct_results(flattened(program)), skeletons[0]


def _without_results(program: Program, dropped: set[Var]) -> Program:
    """`program` with each result once, but for the `dropped` ones."""
    results = {id(x): x for x in program.outvars if dropped.isdisjoint(variables([x]))}
    program = program._replace(outvars=list(results.values()))
    return program._replace(eqns=live_eqns(program))


def _with_distinct_results(program: Program) -> Program:
    """A value that is returned twice is copied, as under `jax.jit`, so both can be donated."""
    keys = list(map(id, program.outvars))
    first = {key: number for number, key in reversed(list(enumerate(keys)))}
    if len(first) == len(keys):
        return program

    def run(*args: Any) -> list[Array]:
        results = enumerate(map(jnp.asarray, interpret(program, args)))
        return [x if first[keys[n]] == n else jnp.copy(x) for n, x in results]

    return flattened(trace(run, *(var.aval for var in program.invars))[0])


def _without_last_casts(program: Program) -> Program:
    """An optimizer may round its state to a dtype that it names. That is ours to do."""
    casts = {
        eqn.outvars[0]: eqn.invars[0]
        for eqn in program.eqns
        if eqn.primitive.name == "convert_element_type" and is_narrow(eqn.outvars[0].aval)
    }
    wide = lambda atom: casts.get(atom, atom) if variables([atom]) else atom
    return program._replace(outvars=list(map(wide, program.outvars)))


def _resumed_history(
    tables: Sequence[DeferredPositions], values: list[Any], is_abstract: bool
) -> StepHistory:
    """The history from which `tables` go on. In `values`, their arrays become the stored ones."""
    records = [_record_of(table, values) for table in tables]
    history = next((record.history for record in records if record), None)
    is_in_place = history is not None and len(history.last_updates) == len(tables)
    for place, (table, record) in enumerate(zip(tables, records, strict=True)):
        if record and record.history is history:
            arrays = record.arrays
            is_in_place &= record.place == place
        else:
            arrays = [_plain(values[position]) for position in table.positions]
            records[place], is_in_place = None, False
        for position, array in zip(table.positions, arrays, strict=True):
            values[position] = array
    if history and is_in_place:
        return history

    join = functools.partial(_joined, [table.spec for table in tables])
    last_updates = [record.pending.last_updates if record else None for record in records]
    arguments = history, last_updates, [values[table.positions[0]] for table in tables]
    return jax.eval_shape(join, *arguments) if is_abstract else join(*arguments)


def _joined(
    specs: Sequence[DeferredSpec],
    history: StepHistory | None,
    last_updates: Sequence[Array | None],
    tables: Sequence[Any],
) -> StepHistory:
    """A history for `tables`. Those with `last_updates` are of `history`. The rest are current."""
    if history is None:
        history = specs[0].start(jnp.asarray(tables[0]))
    else:
        # A table that is not given to the step may still need it, so a copy is what is donated.
        history = jax.tree.map(jnp.copy, history._replace(last_updates=()))
    return history._replace(
        last_updates=tuple(
            spec.last_updates_at(history.now, jnp.asarray(table)) if own is None else own
            for spec, own, table in zip(specs, last_updates, tables, strict=True)
        )
    )


def _record_of(table: DeferredPositions, values: Sequence[Any]) -> DeferredArrays | None:
    """The record whose arrays are those of `table`, in its order, if the step can go on from it."""
    first = values[table.positions[0]]
    if type(first) is not DeferredTable or first._record.spec != table.spec:
        return None
    record = first._record
    for number, position in enumerate(table.positions):
        each = values[position]
        if type(each) is not DeferredTable or each._record is not record or each._number != number:
            return None
    if len(record.arrays) != len(table.positions) or _has_jumped(table, record, values):
        return None
    return record


def _has_jumped(table: DeferredPositions, record: DeferredArrays, values: Sequence[Any]) -> bool:
    """Whether a counter does not go on from where the step that made `record` left it."""
    if len(record.counts) != len(table.counters):
        return True
    pairs = zip(record.counts, table.counters, strict=True)
    return not all(count.is_given_back(values[position]) for count, position in pairs)


def _plain(value: Any) -> Any:
    return value._array() if is_deferred(value) else value
