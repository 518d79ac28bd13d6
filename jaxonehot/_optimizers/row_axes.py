"""Which values of an update are rows of which table, and whether some rows can be done alone.

The guarantee is that a touched row gets exactly its dense step. So each equation on a table's
values must treat every row alone, or be a statistic of the gradient, whose other rows are zero.

An equation that treats rows alone *ties* the row axes of its operands to that of its results. A
table *owns* every axis that is tied to an index axis of its gradient. In

    mask = iota >= 2
    new_momentum = 0.9 * momentum + gradient * mask

it owns `momentum`, both products and `new_momentum`. It does not own `mask`, which is *free*: no
changing input goes into it, so any number of tables may take rows of it.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from jax.extend.core import Literal, Var

from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import fill_of_result, read_if_cheap
from jaxonehot._jaxpr.compat import Eqn, Program, operation_name
from jaxonehot._jaxpr.custom_derivatives import row_wise
from jaxonehot._jaxpr.interpreter import variables
from jaxonehot._jaxpr.primitives import REDUCTIONS, is_known
from jaxonehot._jaxpr.row_rules import RowWise, shape_of
from jaxonehot._jaxpr.sources import functions_that_made
from jaxonehot._optimizers.row_steps import Refusal, Rows, RowStep
from jaxonehot._rowsparse import RowLayout
from jaxonehot._sparsify.constants import known_fill


class SparseTable(NamedTuple):
    """A table with a sparse gradient."""

    name: str
    layout: RowLayout
    """The layout in which it is stepped. Its index axes lead."""

    @property
    def axes(self) -> tuple[int, ...]:
        """The index axes to follow. Along one of size 1, a row cannot be told from a broadcast."""
        shape, axes = self.layout
        return tuple(axis for axis in axes if shape[axis] != 1) or (0,)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.layout.shape[axis] for axis in self.axes)


class _Axis(NamedTuple):
    """One axis of one value."""

    var: Var
    axis: int


class _Owner(NamedTuple):
    """One index axis of one table."""

    table: Var
    number: int
    """Its position among the table's `axes`."""


class RowAxes:
    """The table that owns each value of an update. A table is known by its gradient's variable.

    Args:
        update: The dense update, with its calls inlined.
        tables: The tables with a sparse gradient.
        links: Pairs of values that share their index axes, if their sizes agree, such as a piece of
            state before and after. The inputs among them are the ones that change.

    Raises:
        Refusal: If some equation needs rows that a gradient does not touch.
    """

    def __init__(
        self, update: Program, tables: Mapping[Var, SparseTable], links: Sequence[tuple[Var, Var]]
    ) -> None:
        self.tables = tables
        self._update = update
        self._makers = {var: eqn for eqn in update.eqns for var in eqn.outvars}
        self._zeros: dict[Var, set[Var]] = {}
        """For each table that has needed it, the values that are zero in its untouched rows."""
        self._sizes = {size for table in tables.values() for size in table.sizes}
        self._rules: dict[_Axis, RowWise] = {}
        """For each axis of a result along which its equation treats rows alone, how it does."""
        self._free: set[_Axis] = set()
        self._parents: dict[_Axis, _Axis] = {}
        """A union-find forest, in which axes that are tied have the same root."""

        self._owners = {
            _Axis(gradient, axis): _Owner(gradient, number)
            for gradient, table in tables.items()
            for number, axis in enumerate(table.axes)
        }
        """The index axes of the gradients. Each stays the root of all that is tied to it."""

        # All axes must be tied before any is checked: a piece of state may be used long before the
        # equation that shows whose it is.
        changing = {*tables, *(var for link in links for var in link)}
        given = [var for var in [*update.constvars, *update.invars] if var not in changing]
        for var in [*given, *self._small_constants()]:
            self._free.update(self._possible_axes(var))
        for eqn in update.eqns:
            self._tie_operands_to_results(eqn)
        depth = max((len(table.layout.axes) for table in tables.values()), default=0)
        for first, second in links:
            self._tie_link(first, second, depth)
        for eqn in update.eqns:
            self._check(eqn)

    def tables_of(self, atom: Any) -> list[Var]:
        """The tables that own an axis of `atom`."""
        return [owner.table for owner in self._owned_axes(atom).values()]

    def has_rows_in_place(self, table: Var, *atoms: Any) -> bool:
        """Whether `table` owns just its own index axes, taking all of `atoms` together."""
        found = {pair for atom in atoms for pair in self._owned_axes(atom).items()}
        return found == set(self._owned_axes(table).items())

    def maker(self, atom: Any) -> Eqn | None:
        """The equation that computes `atom`. An input or a constant has none."""
        return None if isinstance(atom, Literal) else self._makers.get(atom)

    def step_that_makes(self, rows: Rows) -> RowStep | None:
        """The step that computes `rows`, or None if they must be read from an array."""
        rules = [
            None if axis is None else self._rules.get(_Axis(rows.var, axis)) for axis in rows.axes
        ]
        if rules.count(None) > rows.axes.count(None):
            return None
        return RowStep(self._makers[rows.var], rows.axes, tuple(rules))

    def counts_its_entries(self, var: Var) -> bool:
        """Whether `var` is a reshaped `arange`, one row of which follows from that row's id."""
        reshape = self.maker(var)
        if reshape is None or reshape.primitive.name != "reshape" or reshape.params["dimensions"]:
            return False
        iota = self.maker(reshape.invars[0])
        return iota is not None and iota.primitive.name == "iota" and len(iota.params["shape"]) == 1

    def reduced_rows(self, eqn: Eqn) -> Rows | None:
        """The rows of a table that `eqn` reduces over, if it is such a statistic."""
        if eqn.primitive.name not in REDUCTIONS:
            return None
        (terms,) = eqn.invars
        owned = self._owned_axes(terms)
        if owned.keys().isdisjoint(eqn.params["axes"]):
            return None
        return Rows(terms, tuple(sorted(owned, key=lambda axis: owned[axis].number)))

    def ancestry(self, results: Iterable[Rows]) -> tuple[list[RowStep], list[Rows]]:
        """The steps that compute `results`, in order, and the rows that they start from."""
        steps: list[RowStep] = []
        sources: list[Rows] = []
        done: set[Rows] = set()
        # An update can be deeper than Python may recurse.
        stack = list(results)
        while stack:
            rows = stack[-1]
            if rows in done:
                stack.pop()
            elif (step := self.step_that_makes(rows)) is None:
                sources.append(rows)
                done.add(rows)
            elif waiting := [operand for operand in step.row_operands if operand not in done]:
                stack += waiting
            else:
                steps.append(step)
                done.update(step.results)
        return steps, sources

    def refuse(self, table: Var, eqn: Eqn | None, reason: str) -> NoReturn:
        name, layout = self.tables[table]
        if eqn is not None:
            reason += f" (`{operation_name(eqn)}`)"
        message = (
            f"lazy cannot run {culprit(eqn)} on the touched rows of {name} alone: "
            f"it {reason}. Give the table a rule that treats each row alone, with "
            "optax.partition, and put any clipping by norm first in the chain. Or ask grad for a "
            "dense gradient, with sparse=False."
        )
        if len(layout.axes) > 1:
            message += f" {what_a_row_is(name, layout)}"
        refusal = Refusal(message)
        refusal.table = table
        refusal.position = self._update.invars.index(table)
        refusal.reason = f"{culprit(eqn)} {reason}"
        refusal.eqn = eqn
        raise refusal

    def _possible_axes(self, var: Var) -> list[_Axis]:
        """The axes of `var` that are as long as an index axis of some table."""
        return [_Axis(var, axis) for axis, size in enumerate(shape_of(var)) if size in self._sizes]

    def _owned_axes(self, atom: Any) -> dict[int, _Owner]:
        if isinstance(atom, Literal):
            return {}
        roots = {each.axis: self._root(each) for each in self._possible_axes(atom)}
        return {axis: self._owners[root] for axis, root in roots.items() if root in self._owners}

    def _small_constants(self) -> list[Var]:
        """What holds at most one number for each row and depends on no input, as a `linspace` does.

        However it is computed, it is as good as a constant that the optimizer closes over.
        """
        height = max((table.layout.height for table in self.tables.values()), default=0)
        varying = set(self._update.invars)
        constants = []
        for eqn in self._update.eqns:
            if not varying.isdisjoint(variables(eqn.invars)):
                varying.update(eqn.outvars)
                continue
            for var in eqn.outvars:
                if math.prod(shape_of(var)) <= height or self.counts_its_entries(var):
                    constants.append(var)
        return constants

    def _tie_operands_to_results(self, eqn: Eqn) -> None:
        if not eqn.outvars:
            return
        for _, axis in self._possible_axes(eqn.outvars[0]):
            rule = row_wise(eqn, axis)
            if rule is None:
                continue
            results = [_Axis(var, axis) for var in eqn.outvars]
            pairs = zip(eqn.invars, rule.operand_axes, strict=True)
            operands = [_Axis(atom, its_axis) for atom, its_axis in pairs if its_axis is not None]
            tied = [operand for operand in operands if operand not in self._free]
            if not tied:
                self._free.update(results)
            elif self._free.isdisjoint(results):
                self._tie([*tied, *results], eqn)
            else:
                continue  # A small constant that is made from a larger one is computed whole.
            self._rules.update(dict.fromkeys(results, rule))

    def _tie_link(self, first: Var, second: Var, depth: int) -> None:
        for axis in range(min(depth, len(shape_of(first)))):
            has_same_sizes = shape_of(first)[: axis + 1] == shape_of(second)[: axis + 1]
            if has_same_sizes and _Axis(second, axis) not in self._free:
                self._tie([_Axis(first, axis), _Axis(second, axis)], self.maker(second))

    def _tie(self, axes: Collection[_Axis], eqn: Eqn | None) -> None:
        roots = set(map(self._root, axes))
        owned = roots & self._owners.keys()
        if len(owned) > 1:
            first, second, *_ = (axis.var for axis in self._owners if axis in owned)
            whose = "" if first is second else ", its own and another table's"
            self.refuse(first, eqn, f"mixes different rows{whose}")
        root = (owned or roots).pop()
        self._parents.update(dict.fromkeys(roots - {root}, root))

    def _root(self, axis: _Axis) -> _Axis:
        path = []
        while axis in self._parents:
            path.append(axis)
            axis = self._parents[axis]
        self._parents.update(dict.fromkeys(path, axis))
        return axis

    def _check(self, eqn: Eqn) -> None:
        """Refuse `eqn` unless it is a statistic, or keeps each owned axis of its operands."""
        if reduced := self.reduced_rows(eqn):
            self._check_statistic(eqn, reduced)
            return

        results = [
            (owner, self._rules.get(_Axis(var, axis)))
            for var in eqn.outvars
            for axis, owner in self._owned_axes(var).items()
        ]
        # If an owner comes twice, its first rule is kept, and the last loop refuses the other.
        rules = dict(reversed(results))
        for position, atom in enumerate(eqn.invars):
            for axis, owner in self._owned_axes(atom).items():
                rule = rules.get(owner)
                if rule is None and not is_known(eqn):
                    self.refuse(owner.table, eqn, "uses an operation that is unknown to lazy")
                if rule is None or rule.operand_axes[position] != axis:
                    self.refuse(owner.table, eqn, "mixes different rows")
        for owner, rule in results:
            if rule is None:
                self.refuse(owner.table, eqn, "computes something the size of the whole table")
            if rule is not rules[owner] or owner.table is not results[0][0].table:
                self.refuse(owner.table, eqn, "mixes different rows")

    def _check_statistic(self, eqn: Eqn, reduced: Rows) -> None:
        owned = self._owned_axes(reduced.var)
        table = self.tables_of(reduced.var)[0]
        has_each_axis_once = Counter(owned.values()) == Counter(self._owned_axes(table).values())
        if not (has_each_axis_once and owned.keys() <= set(eqn.params["axes"])):
            self.refuse(table, eqn, "mixes different rows")
        # All the rows that are not touched must give the same term. They do if the term depends on
        # the gradient alone, or else if it is zero wherever the gradient is.
        steps, sources = self.ancestry([reduced])
        gradient = Rows(table, self.tables[table].axes)
        if sources == [gradient] and not any(step.needs_id for step in steps):
            return
        if table not in self._zeros:
            by_row = [eqn for eqn in self._update.eqns if not self.reduced_rows(eqn)]
            self._zeros[table] = _zero_with(table, self._update._replace(eqns=by_row))
        if reduced.var not in self._zeros[table]:
            self.refuse(table, eqn, "takes a statistic of the whole table, its state or its update")


# Following a constant through a program.

Fill = np.ndarray | None
"""The one number that a value is full of, if that is known."""

_REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split")

_KEEPING_ZEROS: dict[str, Callable[[list[bool]], bool]] = {
    **dict.fromkeys(["concatenate", "pad", "square", "conj", "real", "imag", *REDUCTIONS], all),
    "dot_general": any,
    "scatter-mul": lambda is_zero: is_zero[0],
    "dynamic_update_slice": lambda is_zero: is_zero[0] and is_zero[1],
    **dict.fromkeys(["scatter", "scatter-add"], lambda is_zero: is_zero[0] and is_zero[2]),
}
"""From which operands are zero, whether the results are."""


def _zero_with(gradient: Any, program: Program) -> set[Var]:
    """The values of `program` that are zero wherever `gradient` is. No equation may mix rows.

    A norm of such a value needs only the touched rows. One is `jnp.where(mask, gradient, 0) ** 2`,
    although the mask differs from row to row, since each operation on the way keeps a zero.
    Values that are not known are taken to be finite, and divisors among them not to be zero.
    """
    fills: dict[Var, Fill] = {gradient: np.zeros((), gradient.aval.dtype)}
    for var, constant in zip(program.constvars, program.consts, strict=True):
        numbers = read_if_cheap(constant)
        if numbers is not None and not numbers.any():
            fills[var] = np.zeros((), numbers.dtype)
    for eqn in program.eqns:
        fills.update(dict.fromkeys(eqn.outvars, fill_after(eqn, fills)))
    return {var for var, fill in fills.items() if _is_zero(fill)}


def fills_of(eqn: Eqn, fills: Mapping[Var, Fill]) -> list[Fill]:
    """The fill of each operand of `eqn`, given those of some variables."""
    return [known_fill(x.val) if isinstance(x, Literal) else fills.get(x) for x in eqn.invars]


def fill_after(eqn: Eqn, fills: Mapping[Var, Fill]) -> Fill:
    """The fill of the results of `eqn`, given those of some variables."""
    operands = fills_of(eqn, fills)
    name = eqn.primitive.name
    if name in (*_REARRANGING, *compat.PLACEMENTS):
        return operands[0]
    if name == "integer_pow" and eqn.params["y"] > 0:
        name = "square"
    if name not in _KEEPING_ZEROS:
        return fill_of_result(eqn, operands)
    is_zero = _KEEPING_ZEROS[name](list(map(_is_zero, operands)))
    return np.zeros((), eqn.outvars[0].aval.dtype) if is_zero else None


def _is_zero(fill: Fill) -> bool:
    return fill is not None and not fill


# The wording of errors.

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


def what_a_row_is(name: str, layout: RowLayout) -> str:
    """A sentence for an error about a table with several index axes."""
    return (
        "Here a row is what lies at one index into all of a table's first axes "
        f"({name}: {layout.index_shape})."
    )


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
