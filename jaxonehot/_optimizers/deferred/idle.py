"""Reading what an optimizer does to the rows that a gradient does not touch."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._optimizers.deferred import algebra, drift, spans
from jaxonehot._optimizers.deferred.algebra import Old, Opaque, Quotient, Sum, Unit, Value
from jaxonehot._optimizers.deferred.scalars import MINUS_ONE, ONE, ZERO, Scalar, options_in
from jaxonehot._optimizers.deferred.spans import TABLE, Drift, Form, Place
from jaxonehot._optimizers.evaluation import evaluate
from jaxonehot._optimizers.ownership import Refusal, culprit
from jaxonehot._optimizers.plan import Plan, TablePlan
from jaxonehot._optimizers.reading import read_update
from jaxonehot._optimizers.tracing import Arguments, TracedUpdate, trace_update
from jaxonehot._optimizers.trees import Tree, UpdateFunction, arrays_by_path, leaf_name
from jaxonehot._optimizers.widening import Widening
from jaxonehot._rowsparse import is_row_sparse

_WAYS_OUT = (
    "Ask grad for a dense gradient, with sparse=False, or give the table another rule with "
    "optax.partition. Or use jaxonehot.lazy, which leaves idle rows alone."
)
_STATIC_ARGS = 'With optax.inject_hyperparams, pass static_args=("b1", "b2", "eps_root").'


class IdleStep(NamedTuple):
    """What a zero gradient does to a row of one table."""

    form: Form
    state_leaves: tuple[int, ...]
    """For each variable after the table, its position among the arrays of the state."""
    changes: Mapping[Place, Scalar]
    drift: tuple[Scalar, Scalar, Scalar] | None
    """The fields of a `drift.Step`."""

    @property
    def does_nothing(self) -> bool:
        return not self.form.places

    def has_form_of(self, other: "IdleStep") -> bool:
        return (self.form, self.state_leaves) == (other.form, other.state_leaves)

    def numbers(self, shared: Sequence[Array], dtype: DTypeLike) -> spans.Step:
        compute = lambda scalar: jnp.asarray(scalar.compute(shared), dtype)
        changes = {place: compute(self.changes.get(place, ZERO)) for place in self.form.places}
        if self.drift is None:
            return spans.Step(changes, None)
        return spans.Step(changes, drift.Step(*map(compute, self.drift)))


class Reading:
    """An optimizer's update, traced once for the idle steps of all its sparse gradients.

    The arguments may be abstract, unless `shared_values` is wanted.
    """

    def __init__(self, update: UpdateFunction, arguments: Arguments) -> None:
        grads, state, params, _ = arguments
        widening = Widening(grads, state, params)
        wide_update = widening.around(update)

        def dense_update(arguments: Arguments) -> tuple[Tree, Tree]:
            return wide_update(*arguments[:3], **arguments.extra)

        arguments = arguments._replace(grads=widening.widen(grads))
        self._traced = trace_update(dense_update, arguments, applies=False)
        self._state_paths = list(arrays_by_path(state))
        self._first_of_state = len(arrays_by_path(grads))
        paths = [path for path, grad in arrays_by_path(grads).items() if is_row_sparse(grad)]
        self._inputs = dict(zip(paths, self._traced.sparse_inputs, strict=True))

    def of_all(self) -> tuple[dict[KeyPath, IdleStep], Callable[[], dict[KeyPath, list[Array]]]]:
        """Each table's idle step, and a function that computes its shared operands.

        Raises:
            Refusal: If any of them cannot be deferred.
        """
        plan = read_update(self._traced)
        tables = dict(zip(self._inputs, plan.tables, strict=True))
        steps = {path: self._idle_step(plan, table, path) for path, table in tables.items()}
        return steps, lambda: _shared_values(self._traced, plan, tables)

    def of_those_that_can_be_deferred(self) -> dict[KeyPath, IdleStep]:
        """The others can owe nothing, since `update` refuses a sparse gradient for them."""
        try:
            return self.of_all()[0]
        except Refusal:
            pass  # Some leaf has a rule for dense gradients, so each must be asked alone.
        steps = {}
        for path, sparse_input in self._inputs.items():
            try:
                plan = read_update(self._traced._replace(sparse_inputs=[sparse_input]))
                steps[path] = self._idle_step(plan, plan.tables[0], path)
            except Refusal:
                continue
        return steps

    def _idle_step(self, plan: Plan, table: TablePlan, path: KeyPath) -> IdleStep:
        # Here a variable is known by its position among the inputs. The table may not be one.
        sparse_input = self._inputs[path]
        the_table = -1 if sparse_input.table is None else sparse_input.table
        positions = {var: position for position, var in enumerate(plan.prelude.invars)}
        sources = [positions.get(source.var) for source in table.sources]
        written = [sources[write.table] for write in table.program.writes]

        names = {the_table: "the table"}
        for position in written:
            assert position is not None
            names[position] = f"state{keystr(self._state_paths[position - self._first_of_state])}"
        reader = _TableReader(leaf_name(path), the_table, names)
        dtype = self._traced.inputs[sparse_input.gradient].dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            reader.refuse(None, f"its gradient is {dtype}, and only real tables are deferred")

        rows: list[Value] = []
        for number in table.program.reads:
            position = sources[number]
            is_variable = position in names and table.sources[number].axis == 0
            rows.append({Old(position): ONE} if position is not None and is_variable else Opaque())
        operands = [Opaque(), {}, *rows, *_shared_operands(plan, table)]
        results = algebra.evaluate(table.program.jaxpr, operands)

        changes = {}
        for position, write, result in zip(written, table.program.writes, results, strict=False):
            assert position is not None
            changes[position] = reader.change_of(position, result, write.adds)
        if table.program.has_result:
            changes[the_table] = reader.change_of(the_table, results[-1], adds=True)
        step = reader.idle_step(changes)

        leaves = tuple(position - self._first_of_state for position in step.state_leaves)
        shape = self._traced.inputs[sparse_input.gradient].shape
        for position in step.state_leaves:
            leaf = self._traced.inputs[position]
            if leaf.shape != shape or not jnp.issubdtype(leaf.dtype, jnp.floating):
                reader.refuse(None, f"{names[position]} takes part, and is not shaped as the table")
        return step._replace(state_leaves=leaves)


def _shared_operands(plan: Plan, table: TablePlan) -> list[Value]:
    options = options_in(plan.prelude)
    operands: list[Value] = []
    for position, var in enumerate(table.shared):
        aval: Any = var.aval
        if aval.size == 1:
            operands.append(algebra.constant(Scalar.operand(position, options.get(var))))
        else:
            operands.append(Opaque())
    return operands


def _shared_values(
    traced: TracedUpdate, plan: Plan, tables: Mapping[KeyPath, TablePlan]
) -> dict[KeyPath, list[Array]]:
    wanted = dict(enumerate(var for table in tables.values() for var in table.shared))
    values: Any = iter(evaluate(plan._replace(tables=[], dense_outputs=wanted), traced.inputs))
    return {path: [next(values) for _ in table.shared] for path, table in tables.items()}


class _TableReader(NamedTuple):
    """Turns the sums that `algebra` gives for one table into an `IdleStep`."""

    name: str
    table: int
    variable_names: Mapping[int, str]

    def refuse(self, eqn: Eqn | None, reason: str, advice: str = "") -> NoReturn:
        raise Refusal(
            f"deferred cannot put off the idle steps of {culprit(eqn)} for {self.name}: {reason}. "
            f"{advice} {_WAYS_OUT}".replace("  ", " ")
        )

    def change_of(self, variable: int, result: Value, adds: bool) -> Sum:
        """What a step adds to `variable`, given the `result` that is added to it or replaces it."""
        if isinstance(result, Opaque):
            self._refuse_opaque(variable, result)
        if adds:
            return result
        return algebra.added(result, {Old(variable): MINUS_ONE})

    def _refuse_opaque(self, variable: int, value: Opaque) -> NoReturn:
        reason = f"with a zero gradient, what it does to {self.variable_names[variable]} has no "
        reason += "closed form"
        if value.cause is not None:
            reason += f" (`{value.cause.primitive.name}`)"
        if value.cause and value.cause.primitive.name == "sqrt" and Unit() in value.terms:
            advice = f"Adam's eps_root must be a constant 0. {_STATIC_ARGS}"
        elif Old(self.table) in value.terms:
            advice = "If an L2 term comes before this rule, decouple it, as optax.adamw does."
        else:
            advice = ""
        self.refuse(value.cause, reason, advice)

    def idle_step(self, changes: Mapping[int, Sum]) -> IdleStep:
        linear = {}
        quotients = []
        for target, change in changes.items():
            for term, factor in change.items():
                if isinstance(term, Old):
                    linear[target, term.variable] = factor
                elif isinstance(term, Quotient) and target == self.table and not quotients:
                    quotients.append((term, factor))
                else:
                    name = self.variable_names[target]
                    self.refuse(None, f"with a zero gradient, its change to {name} is not linear")

        involved = {variable for place in linear for variable in place}
        for term, _ in quotients:
            involved.update([term.variable, term.inverse.variable])
        state = tuple(sorted(involved - {self.table}))
        numbers = {variable: number for number, variable in enumerate([self.table, *state])}
        linear = {(numbers[target], numbers[source]): x for (target, source), x in linear.items()}

        step = IdleStep(Form(_closure(list(linear)), None), state, linear, None)
        for term, weight in quotients:
            form = self._with_drift(step, numbers[term.variable], numbers[term.inverse.variable])
            step = step._replace(form=form, drift=(weight, term.inverse.slope, term.inverse.eps))
        if step.form.width > spans.WIDTH:
            self.refuse(None, f"it couples too many arrays of state, {len(state)} in all")
        return step

    def _with_drift(self, step: IdleStep, m: int, v: int) -> Form:
        """The form of a step that also moves the table by `m / (sqrt(v) + eps)`."""
        coupled = [(target, source) for target, source in step.form.places if target != source]
        is_coupled = any(target in (m, v) or source == TABLE for target, source in coupled)
        if is_coupled or len({TABLE, m, v}) < 3:
            self.refuse(
                None, "it divides by the root of a moment, but its moments do not just decay"
            )

        b1 = self._decay(step.changes.get((m, m), ZERO), max)
        b2 = self._decay(step.changes.get((v, v), ZERO), min)
        sampling = drift.choose_sampling(b1, b2)
        if sampling is None:
            self.refuse(
                None,
                f"with b1={b1:.6g} and b2={b2:.6g}, its momentum moves an idle row for too long",
                "Any b1 <= b2 works up to b1=0.99.",
            )
        return step.form._replace(drift=Drift(m, v, sampling))

    def _decay(self, change: Scalar, worst: Callable[..., float]) -> float:
        """The factor of a moment. An option of 1 is that of a step which is skipped."""
        if change.options is None:
            self.refuse(None, "the decay of a moment is known only as it runs", _STATIC_ARGS)
        return worst([abs(1 + option) for option in change.options if option], default=1.0)


def _closure(places: Sequence[Place]) -> tuple[Place, ...]:
    """`places`, and all those that products of matrices with them can fill."""
    closed = set(places)
    while True:
        pairs = itertools.product(closed, closed)
        reached = {(target, source) for (target, one), (other, source) in pairs if one == other}
        if reached <= closed:
            return tuple(sorted(closed))
        closed |= reached
