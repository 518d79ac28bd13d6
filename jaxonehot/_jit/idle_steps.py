"""Reading what an update does to the rows that its gradient does not touch.

The update's row program is run on symbols, with a zero gradient. For SGD with momentum that gives

    momentum += -0.1 * momentum
    table    += -rate * 0.9 * momentum

Such an *idle step* can be put off if it is linear in the table and its state. On top of that it may
move the table by one decaying moment over the root of another, as Adam does. Anything else is
refused, with the reason.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Var
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr.compat import Eqn, Program, operation_name
from jaxonehot._jaxpr.interpreter import interpret, live_eqns, trace, variables
from jaxonehot._jaxpr.row_rules import shape_of, size_of
from jaxonehot._jit import symbolic, transitions
from jaxonehot._jit.symbolic import (
    MINUS_ONE,
    ONE,
    ZERO,
    Inverse,
    Old,
    Opaque,
    Quotient,
    Scalar,
    ScalarFacts,
    Sum,
    Unit,
    Value,
    facts_in,
)
from jaxonehot._jit.transitions import TABLE, AdamCurves, Place, TransitionLayout
from jaxonehot._optimizers.plan import TablePlan, UpdatePlan
from jaxonehot._optimizers.row_axes import SparseTable, culprit
from jaxonehot._optimizers.row_steps import Refusal

THE_TABLE = -1
"""In a sum from `symbolic.py`, the other variables are positions among the arrays of the state."""

_STATIC_ARGS = 'With optax.inject_hyperparams, pass static_args=("b1", "b2", "eps_root").'


class IdleStep(NamedTuple):
    """What a zero gradient does to a row of one table."""

    layout: TransitionLayout
    state_leaves: tuple[int, ...]
    """For each variable after the table, its position among the arrays of the state."""
    changes: Mapping[Place, Scalar]
    """The difference of its matrix from the identity."""
    adam: tuple[Sequence[Scalar], Scalar, Scalar] | None
    """The fields of a `transitions.AdamStep`."""

    @property
    def does_nothing(self) -> bool:
        return not self.layout.places

    @property
    def key(self) -> Hashable:
        """Steps with equal keys have the same layout and the same numbers at every call."""
        adam = self.adam and (*self.adam[0], *self.adam[1:])
        return self.layout, frozenset(self.changes.items()), adam

    @property
    def steady_eps(self) -> float | None:
        """Adam's `eps`, if it is a constant and the scale of `v` follows the counters alone."""
        if self.adam is None:
            return None
        _, slope, eps = self.adam
        options = list(eps.options or ())
        return options[0] if len(options) == 1 and slope.facts.counters is not None else None

    @property
    def counters(self) -> frozenset[Var]:
        """Those that must not jump, for `steady_eps` to hold."""
        if self.adam is None or self.steady_eps is None:
            return frozenset()
        _, slope, _ = self.adam
        return slope.facts.counters or frozenset()

    def numbers(self, shared: Sequence[Array], dtype: DTypeLike) -> transitions.IdleNumbers:
        compute = lambda scalar: jnp.asarray(scalar.compute(shared), dtype)
        changes = {place: compute(self.changes.get(place, ZERO)) for place in self.layout.places}
        if self.adam is None:
            return transitions.IdleNumbers(changes, None)
        weights, slope, eps = self.adam
        return transitions.IdleNumbers(
            changes, transitions.AdamStep(list(map(compute, weights)), compute(slope), compute(eps))
        )


class IdleStepReader(NamedTuple):
    """Turns the sums that `symbolic.py` gives for one table into an `IdleStep`."""

    name: str
    state: Sequence[tuple[KeyPath | str, Any]]
    """The path or the name of each array of the state, and that array or its type."""
    shape: tuple[int, ...]

    def _name_of(self, variable: int) -> str:
        return "the table" if variable == THE_TABLE else self._path_of(variable)

    def _path_of(self, variable: int) -> str:
        path = self.state[variable][0]
        return path if isinstance(path, str) else f"state{keystr(path)}"

    def refuse(self, eqn: Eqn | None, reason: str, advice: str = "") -> NoReturn:
        reason = f"{reason}. {advice}".strip().removesuffix(".")
        refusal = Refusal(f"The idle steps of {self.name} cannot be put off: {reason}.")
        refusal.reason = f"the idle steps of {culprit(eqn)} cannot be put off: {reason}"
        refusal.eqn = eqn
        raise refusal

    def change_of(self, variable: int, result: Value, adds: bool) -> Sum:
        """What a step adds to `variable`, given the `result` that is added to it or replaces it."""
        if isinstance(result, Opaque):
            self._refuse_opaque(variable, result)
        if adds:
            return result
        return symbolic.added(result, {Old(variable): MINUS_ONE})

    def _refuse_opaque(self, variable: int, value: Opaque) -> NoReturn:
        reason = f"with a zero gradient, what it does to {self._name_of(variable)} has no "
        reason += "closed form"
        if value.cause is not None:
            reason += f" (`{operation_name(value.cause)}`)"
        if value.cause and value.cause.primitive.name == "sqrt" and Unit() in value.terms:
            advice = f"Adam's eps_root must be a constant 0. {_STATIC_ARGS}"
        elif Old(THE_TABLE) in value.terms:
            advice = "If an L2 term comes before this rule, decouple it, as optax.adamw does."
        else:
            advice = ""
        self.refuse(value.cause, reason, advice)

    def idle_step(self, changes: Mapping[int, Sum]) -> IdleStep:
        """The step that adds these `changes` to its variables."""
        linear = {}
        quotient: Quotient | None = None
        weights = {}
        for target, change in changes.items():
            for term, factor in change.items():
                if isinstance(term, Old):
                    linear[target, term.variable] = factor
                elif isinstance(term, Quotient) and quotient in (None, term):
                    quotient = term
                    weights[target] = factor
                else:
                    name = self._name_of(target)
                    self.refuse(None, f"with a zero gradient, its change to {name} is not linear")

        # Only the arrays that take part are numbered, so that the others stay plain arrays.
        involved = {variable for place in linear for variable in place}
        if quotient:
            involved.update([*weights, quotient.variable, quotient.inverse.variable])
        state = tuple(sorted(involved - {THE_TABLE}))
        for variable in state:
            _, leaf = self.state[variable]
            if leaf.shape != self.shape or not jnp.issubdtype(leaf.dtype, jnp.floating):
                name = self._name_of(variable)
                self.refuse(None, f"{name} takes part, and has no float for each of the table's")
        numbers = {variable: number for number, variable in enumerate([THE_TABLE, *state])}
        linear = {(numbers[target], numbers[source]): x for (target, source), x in linear.items()}

        step = IdleStep(TransitionLayout(_closure(list(linear)), None), state, linear, None)
        if quotient:
            weights = {numbers[target]: weight for target, weight in weights.items()}
            m, v = numbers[quotient.variable], numbers[quotient.inverse.variable]
            step = self._with_adam(step, weights, m, v, quotient.inverse)
        if step.layout.width > transitions.WIDTH:
            self.refuse(None, f"it couples too many arrays of state, {len(state)} in all")
        return step

    def _with_adam(
        self, step: IdleStep, weights: Mapping[int, Scalar], m: int, v: int, inverse: Inverse
    ) -> IdleStep:
        """The step that also moves some variables by `weights` times `m / (sqrt(v) + eps)`."""
        coupled = [(target, source) for target, source in step.layout.places if target != source]
        targets = sorted({*weights, *(target for target, source in coupled if source in weights)})
        if m == v or {m, v} & {*targets, *(target for target, _ in coupled)}:
            self.refuse(None, "it divides by the root of a moment, and one does more than decay")
        if min(inverse.eps.options or [0]) < 0:
            self.refuse(None, "its eps is negative")

        b1 = self._decay(step.changes.get((m, m), ZERO), max)
        b2 = self._decay(step.changes.get((v, v), ZERO), min)
        sampling = transitions.choose_sampling(b1, b2)
        if sampling is None:
            self.refuse(
                None,
                f"with b1={b1:.6g} and b2={b2:.6g}, its momentum moves an idle row for too long",
                "Any b1 <= b2 works up to b1=0.99.",
            )
        layout = step.layout._replace(adam=AdamCurves(m, v, sampling, tuple(targets)))
        numbers = [weights.get(target, ZERO) for target in targets], inverse.slope, inverse.eps
        return step._replace(layout=layout, adam=numbers)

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


class PlannedIdleStep(NamedTuple):
    """The idle step of one class of a table's rows, and where its numbers come from."""

    step: IdleStep
    variables: tuple[int | None, ...]
    """For each variable of the step that takes part, its position among the update's inputs."""
    plan: UpdatePlan
    shared: Sequence[Var]
    """The values of the plan's prelude from which the step's numbers are computed."""
    rows: np.ndarray | None = None
    """Which rows are of this class, unless all are."""


def scalars_in(plan: UpdatePlan, counters: Sequence[Var | None] = ()) -> dict[Var, ScalarFacts]:
    """What is known of the values that rows share. `counters` has that of each input, if any."""
    pairs = zip(plan.prelude.invars, counters, strict=False)
    return facts_in(plan.prelude, plan.statistics, {var: x for var, x in pairs if x})


def read_idle_step(
    plan: UpdatePlan,
    table: TablePlan,
    scalars: Mapping[Var, ScalarFacts],
    names: Sequence[str],
    looked_up: Collection[int],
) -> PlannedIdleStep:
    """The idle step of a table, in an update whose inputs have these `names`.

    Raises:
        Refusal: If its idle steps have no closed form.
    """
    inputs = plan.prelude.invars
    written = [inputs.index(table.sources[write.table].var) for write in table.program.writes]
    main = next((position for position in written if position in looked_up), written[0])
    numbers = {inputs[each]: THE_TABLE if each == main else each for each in written}
    state = [(name, var.aval) for name, var in zip(names, inputs, strict=True)]
    reader = IdleStepReader(names[main], state, shape_of(inputs[main]))
    step = idle_step_of(plan, table, scalars, numbers, reader)
    if not step.does_nothing and not jnp.issubdtype(inputs[main].aval.dtype, jnp.floating):
        reader.refuse(None, f"the table is {inputs[main].aval.dtype}, and not real")

    # Under RMSProp only the state has pending steps, and the table stays a plain array.
    takes_part = step.layout.adam or any(TABLE in place for place in step.layout.places)
    return PlannedIdleStep(
        step, (main if takes_part else None, *step.state_leaves), plan, table.shared
    )


def idle_step_of(
    plan: UpdatePlan,
    table: TablePlan,
    scalars: Mapping[Var, ScalarFacts],
    numbers: Mapping[Var, int],
    reader: IdleStepReader,
) -> IdleStep:
    """Run a table's row program on symbols, of which `numbers` gives one to each variable."""
    program = table.program
    axes = SparseTable(reader.name, plan.layouts[table.gradient]).axes
    rows: list[Value] = []
    for source in (table.sources[number] for number in program.reads):
        is_variable = source.var in numbers and source.axes == axes
        rows.append({Old(numbers[source.var]): ONE} if is_variable else Opaque())
    row_id, zero_gradient = Opaque(), symbolic.constant(ZERO)
    shared = [
        symbolic.constant(Scalar.operand(position, scalars[var])) if size_of(var) == 1 else Opaque()
        for position, var in enumerate(table.shared)
    ]
    results = symbolic.evaluate(program.jaxpr, [row_id, zero_gradient, *rows, *shared])

    changes = {}
    for write, result in zip(program.writes, results, strict=False):
        variable = numbers[table.sources[write.table].var]
        changes[variable] = reader.change_of(variable, result, write.adds)
    if program.has_result and THE_TABLE not in changes:
        # An optimizer by itself gives the table's update, and leaves the adding to its caller.
        changes[THE_TABLE] = reader.change_of(THE_TABLE, results[-1], adds=True)
    return reader.idle_step(changes)


# Frozen rows.


def by_class_of_row(
    update: Program, index_shape: tuple[int, ...]
) -> list[tuple[Program, np.ndarray]]:
    """If fixed masks part the rows in two, each class's rows and the update as it is for them.

    With `mask = arange(n) >= 2`, the update `mask * step` is `0 * step` for the first two rows,
    and `1 * step` for the others.
    """
    masks = _fixed_values(update, index_shape)
    if not masks or any(map(is_tracer, update.consts)):
        return []
    with jax.core.eval_context():
        values = interpret(update._replace(invars=[], outvars=masks), [])
    height = int(np.prod(index_shape))
    rows = [np.asarray(value).reshape(height, -1) for value in values]
    is_like = lambda row: np.logical_and.reduce([(each == each[row, 0]).all(1) for each in rows])

    first = is_like(0)
    other = int(np.argmin(first))
    if first.all() or not first[0] or not (first | is_like(other)).all():
        return []
    fills = lambda row: {var: each[row, 0] for var, each in zip(masks, rows, strict=True)}
    return [(_with_fills(update, fills(0)), first), (_with_fills(update, fills(other)), ~first)]


def _fixed_values(update: Program, index_shape: tuple[int, ...]) -> list[Var]:
    """The values with an entry for each row that depend on no input, and meet one that does."""
    varying = set(update.invars)
    met = {}
    for eqn in live_eqns(update):
        operands = variables(eqn.invars)
        if not varying.isdisjoint(operands):
            varying.update(eqn.outvars)
            met.update(dict.fromkeys(var for var in operands if var not in varying))
    return [var for var in met if shape_of(var)[: len(index_shape)] == index_shape]


def _with_fills(update: Program, fills: Mapping[Var, Any]) -> Program:
    """`update`, with each of some values full of one number."""
    is_kept = lambda eqn: fills.keys().isdisjoint(eqn.outvars)
    constants = [
        pair for pair in zip(update.constvars, update.consts, strict=True) if pair[0] not in fills
    ]
    opened = Program(
        [var for var, _ in constants],
        [value for _, value in constants],
        [*update.invars, *fills],
        list(filter(is_kept, update.eqns)),
        update.outvars,
    )

    def run(*args: Any) -> list[Any]:
        full = [jnp.full(shape_of(var), fill, var.aval.dtype) for var, fill in fills.items()]  # type: ignore[attr-defined]
        return list(map(jnp.asarray, interpret(opened, [*args, *full])))

    return trace(run, *(var.aval for var in update.invars))[0]
