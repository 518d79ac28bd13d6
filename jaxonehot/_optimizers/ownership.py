"""Which values of an update are rows of which table, and whether some rows can be done alone.

The guarantee is that a touched row gets exactly its dense step. So each equation on a table's
values must treat every row alone, or be a statistic of the gradient, whose other rows are zero.

An equation that treats rows alone ties the row axes of its operands to that of its results. A table
owns every axis that is tied to its gradient's axis 0. In

    mask = iota >= 2
    new_momentum = 0.9 * momentum + gradient * mask

it owns `momentum`, both products and `new_momentum`. It does not own `mask`, which is free: no
changing input goes into it, so any number of tables may take rows of it.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from jax.extend.core import Literal, Var

from jaxonehot._jaxpr.authors import functions_that_made
from jaxonehot._jaxpr.compat import Eqn, Program, operation_name
from jaxonehot._jaxpr.custom_derivatives import row_wise
from jaxonehot._jaxpr.interpreter import variables
from jaxonehot._jaxpr.row_rules import REDUCTIONS, is_known
from jaxonehot._jaxpr.row_wise import RowWise, shape_of
from jaxonehot._optimizers.zeros import zero_with

_USED_BY = {
    "add_noise": "noisy_sgd",
    "clip_by_block_rms": "adafactor",
    "scale_by_factored_rms": "adafactor",
    "scale_by_param_block_rms": "adafactor",
    "scale_by_lbfgs": "lbfgs",
    "scale_by_zoom_linesearch": "lbfgs",
    "scale_by_sm3": "sm3",
    "scale_by_trust_ratio": "lamb, lars and fromage",
}
"""A chain does not record its name, so these say which optimizers hold each of Optax's parts."""


class Refusal(ValueError):
    """An update needs rows that its gradient does not touch."""


class Rows(NamedTuple):
    """A value of the update, seen as rows that lie along one of its axes."""

    var: Var
    axis: int


class RowStep(NamedTuple):
    """An equation that treats each row alone, with the rows of its results along `axis`."""

    eqn: Eqn
    axis: int
    rule: RowWise

    @property
    def results(self) -> list[Rows]:
        return [Rows(var, self.axis) for var in self.eqn.outvars]

    @property
    def operands(self) -> list[Any]:
        """For each operand its `Rows`, or the variable or literal itself if all rows share it."""
        pairs = zip(self.eqn.invars, self.rule.operand_axes, strict=True)
        return [atom if axis is None else Rows(atom, axis) for atom, axis in pairs]

    @property
    def row_operands(self) -> list[Rows]:
        return [operand for operand in self.operands if isinstance(operand, Rows)]


class Ownership:
    """The table that owns each value of an update. A table is known by its gradient's variable.

    Args:
        update: The dense update, with its calls inlined.
        names: What to call each table in an error.
        links: Pairs of values that share their axis 0, if their heights agree, such as a piece of
            state before and after. The inputs among them are the ones that change.

    Raises:
        Refusal: If some equation needs rows that a gradient does not touch.
    """

    def __init__(
        self, update: Program, names: Mapping[Var, str], links: Sequence[tuple[Var, Var]]
    ) -> None:
        self._names = names
        self._update = update
        self._zeros: dict[Var, set[Var]] = {}
        self._heights = {shape_of(gradient)[0] for gradient in names}
        self._steps: dict[Rows, RowStep] = {}
        self._free: set[Rows] = set()
        self._parents: dict[Rows, Rows] = {}
        """A union-find forest, in which axes that are tied have the same root."""

        changing = {*names, *(var for link in links for var in link)}
        for var in [*update.constvars, *update.invars]:
            if var not in changing:
                self._free.update(self._possible_rows(var))
        self._free.update(self._constant_vectors(update))
        for eqn in update.eqns:
            self._tie_operands_to_results(eqn)
        for first, second in links:
            self._tie_link(Rows(first, 0), Rows(second, 0))

        self._tables: dict[Rows, Var] = {}
        for gradient in names:
            root = self._root(Rows(gradient, 0))
            if root in self._tables:
                self.refuse(gradient, None, "combines its rows with those of another table")
            self._tables[root] = gradient
        for eqn in update.eqns:
            self._check(eqn)

    def owner(self, rows: Rows) -> Var | None:
        return self._tables.get(self._root(rows))

    def owned_rows(self, atom: Any) -> list[Rows]:
        """The axes of `atom` that some table owns. There is at most one, if nothing was refused."""
        if isinstance(atom, Literal):
            return []
        return [rows for rows in self._possible_rows(atom) if self.owner(rows) is not None]

    def step_that_makes(self, rows: Rows) -> RowStep | None:
        """None for an input or a constant, whose rows are read from an array."""
        return self._steps.get(rows)

    def reduced_rows(self, eqn: Eqn) -> Rows | None:
        """The rows of a table that `eqn` reduces over, if it is such a statistic."""
        if eqn.primitive.name not in REDUCTIONS:
            return None
        owned = self.owned_rows(eqn.invars[0])
        return next((rows for rows in owned if rows.axis in eqn.params["axes"]), None)

    def ancestry(self, results: Iterable[Rows]) -> tuple[list[RowStep], list[Rows]]:
        """The steps that compute `results`, in order, and the rows that they start from."""
        steps: list[RowStep] = []
        sources: list[Rows] = []
        done: set[Rows] = set()
        stack = list(results)
        while stack:
            rows = stack[-1]
            step = self.step_that_makes(rows)
            if rows in done:
                stack.pop()
            elif step is None:
                sources.append(rows)
                done.add(rows)
            elif waiting := [operand for operand in step.row_operands if operand not in done]:
                stack += waiting
            else:
                steps.append(step)
                done.update(step.results)
        return steps, sources

    def refuse(self, table: Var | None, eqn: Eqn | None, reason: str) -> NoReturn:
        assert table is not None
        if eqn is not None:
            reason += f" (`{operation_name(eqn)}`)"
        raise Refusal(
            f"lazy cannot run {culprit(eqn)} on the touched rows of {self._names[table]} alone: "
            f"it {reason}. Give the table a rule that treats each row alone, with "
            "optax.partition, and put any clipping by norm first in the chain. Or ask grad for a "
            "dense gradient, with sparse=False."
        )

    def _possible_rows(self, var: Var) -> list[Rows]:
        shape = shape_of(var)
        return [Rows(var, axis) for axis, size in enumerate(shape) if size in self._heights]

    def _constant_vectors(self, update: Program) -> list[Rows]:
        """What holds one number for each row and depends on no input, as a `linspace` does.

        However it is computed, it is as good as a constant that the optimizer closes over.
        """
        varying = set(update.invars)
        vectors = []
        for eqn in update.eqns:
            if not varying.isdisjoint(variables(eqn.invars)):
                varying.update(eqn.outvars)
                continue
            for var in eqn.outvars:
                shape = shape_of(var)
                possible = self._possible_rows(var)
                vectors += [rows for rows in possible if shape[rows.axis] == math.prod(shape)]
        return vectors

    def _tie_operands_to_results(self, eqn: Eqn) -> None:
        if not eqn.outvars:
            return
        for _, axis in self._possible_rows(eqn.outvars[0]):
            rule = row_wise(eqn, axis)
            if rule is None:
                continue
            step = RowStep(eqn, axis, rule)
            self._steps.update(dict.fromkeys(step.results, step))
            tied = [operand for operand in step.row_operands if operand not in self._free]
            if not tied:
                self._free.update(step.results)
            elif self._free.isdisjoint(step.results):
                self._tie([*tied, *step.results])
            else:
                # A constant vector made from a larger constant. It is computed whole, and read.
                for result in step.results:
                    del self._steps[result]

    def _tie_link(self, first: Rows, second: Rows) -> None:
        has_same_height = shape_of(first.var)[:1] == shape_of(second.var)[:1]
        if has_same_height and second not in self._free:
            self._tie([first, second])

    def _tie(self, all_rows: Collection[Rows]) -> None:
        root, *others = map(self._root, all_rows)
        for other in others:
            if other != root:
                self._parents[other] = root

    def _root(self, rows: Rows) -> Rows:
        path = []
        while rows in self._parents:
            path.append(rows)
            rows = self._parents[rows]
        self._parents.update(dict.fromkeys(path, rows))
        return rows

    def _check(self, eqn: Eqn) -> None:
        if reduced := self.reduced_rows(eqn):
            self._check_statistic(eqn, reduced)
            return

        results = [rows for var in eqn.outvars for rows in self.owned_rows(var)]
        steps = [self.step_that_makes(rows) for rows in results]
        step = next(iter(steps), None)
        for position, atom in enumerate(eqn.invars):
            for rows in self.owned_rows(atom):
                if step is None and not is_known(eqn):
                    self.refuse(self.owner(rows), eqn, "uses an operation that is unknown to lazy")
                if step is None or step.rule.operand_axes[position] != rows.axis:
                    self.refuse(self.owner(rows), eqn, "mixes different rows")
        for rows, its_step in zip(results, steps, strict=True):
            if its_step is None:
                self.refuse(self.owner(rows), eqn, "computes something the size of the whole table")
            if its_step is not step:
                self.refuse(self.owner(rows), eqn, "mixes different rows")

    def _check_statistic(self, eqn: Eqn, reduced: Rows) -> None:
        table = self.owner(reduced)
        if len(self.owned_rows(reduced.var)) > 1:
            self.refuse(table, eqn, "mixes different rows")
        assert table is not None
        # All the rows that are not touched must give the same term. They do if nothing tells them
        # apart, or if it is zero whatever does.
        steps, sources = self.ancestry([reduced])
        if sources == [(table, 0)] and not any(step.rule.needs_id for step in steps):
            return
        if table not in self._zeros:
            by_row = [eqn for eqn in self._update.eqns if not self.reduced_rows(eqn)]
            self._zeros[table] = zero_with(table, self._update._replace(eqns=by_row))
        if reduced.var not in self._zeros[table]:
            self.refuse(table, eqn, "takes a statistic of the whole table, its state or its update")


def culprit(eqn: Eqn | None) -> str:
    """The part of the optimizer that made `eqn`."""
    names = [] if eqn is None else functions_that_made(eqn)
    # In Optax, each part is a function that returns a local function called `update_fn`.
    update_functions = [name for name in names if "update" in name.partition("<locals>")[2]]
    name = next(iter(update_functions or names), "this optimizer")
    part = name.split(".<locals>")[0]
    if part == "with_extra_args_support":
        return "this optimizer"  # It wraps one of our own rules, whose frames are left out.
    if part in _USED_BY:
        return f"{part} (a part of {_USED_BY[part]})"
    return part
