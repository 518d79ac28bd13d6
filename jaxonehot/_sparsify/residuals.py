"""Results of a body that are as tall as a table, and leave it as a recipe for making them again.

JAX hands what a backward pass needs from one `scan`, `cond` or `shard_map` to another:

    _, hots = scan(lambda h, i: (f(h, one_hot(i) @ W), one_hot(i)), h, ids)     forward
    scan(lambda total, hot, g: total + hot.T @ g, zeros, (hots, gs))            backward

Each lazy value remembers how the rewrite made it. So `one_hot(i)` leaves the first loop as its
*ingredient* `i`, and its `Recipe` makes a one-hot of that in each turn of the second.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.sharding import vary_like
from jaxonehot._core.trees import is_tracer
from jaxonehot._encoding.array_methods import tag_p
from jaxonehot._jaxpr import compat, tracers
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.control_flow import HigherOrder, OperandKind
from jaxonehot._jaxpr.interpreter import (
    EqnHandler,
    ShardMapOperand,
    Symbolic,
    built,
    conform,
    interpret,
)
from jaxonehot._jaxpr.rebuilding import BranchResidual, KeptSums, blocks_of, rebuild
from jaxonehot._jaxpr.row_rules import size_of
from jaxonehot._sparsify import one_hots
from jaxonehot._sparsify.constants import as_inspected, known, known_fill
from jaxonehot._sparsify.one_hot_patterns import densified
from jaxonehot._sparsify.pushdown import entry_of_stack, hold, lazily
from jaxonehot._sparsify.sparsity import Origin
from jaxonehot._sparsify.sums import SumOfRows
from jaxonehot._sparsify.thunks import DelayedEqn, Lazy, Producer, Thunk, type_of, type_of_entry
from jaxonehot._sparsify.uses import Use


def may_leave_unbuilt(outer: HigherOrder, position: int, origin: Origin, use: Use) -> bool:
    """Whether a result of a body may leave it as a recipe.

    That is worthwhile for a one-hot that a product follows, and for what is only looked up.
    """
    name = outer.eqn.primitive.name
    if name not in ("scan", "cond", "shard_map") or not size_of(outer.eqn.outvars[position]):
        return False
    if position in dict(outer.carries).values() or outer.eqn.params.get("branches_platforms"):
        return False
    if name == "cond" and _varying(outer.eqn.invars[0]) - _varying(outer.eqn.outvars[position]):
        return False  # A choice outside the branches would have another type.
    if use.as_rows and origin.sparsity:
        return False  # It leaves as a sum of rows.
    if name == "shard_map" and outer.eqn.effects:
        return False  # Its recipe is to run it again.
    if use.is_inspected and (origin.class_axes or origin.is_fixed):
        return True

    # With a gradient, the rows of a branch that is not taken would count as touched.
    if use.has_gradient or not use.is_only_looked_up:
        return False
    return name != "scan" or all(x.axes != {0} and not x.is_plain for x in use.lookups)


def _varying(var: Any) -> frozenset[Any]:
    return var.aval.manual_axis_type.varying


# Recipes.


def remember(eqn: Eqn, args: list[Any], results: Sequence[Any], step: EqnHandler) -> None:
    """Note in each lazy result that `step` made it from `args`."""
    if eqn.primitive is tag_p:
        # The marked matrix is no ingredient, since the other operands say what it is.
        args, step = args[1:], functools.partial(_of_encoding, step)
    for number, result in enumerate(results):
        if isinstance(result, Lazy) and not isinstance(result, SumOfRows):
            result.producer = Producer(functools.partial(_result, step, eqn, number), args)


def _result(step: EqnHandler, eqn: Eqn, number: int, args: list[Any]) -> Any:
    with eqn.ctx.manager:
        return step(eqn, args)[number]


def _of_encoding(step: EqnHandler, eqn: Eqn, leaves: list[Any]) -> Sequence[Any]:
    return step(eqn, [Thunk(DelayedEqn(eqn, leaves, densified)), *leaves])


class Recipe(NamedTuple):
    """How to make a value from the inputs of its body, and from arrays that the body computed."""

    inputs: list[int]
    """The positions of the inputs that it takes."""
    steps: list[Producer]
    """Their arguments are positions in one list: the inputs, the ingredients, earlier results."""

    def run(self, inputs: Sequence[Any], ingredients: Sequence[Array]) -> Any:
        values = [*inputs, *ingredients]
        for step in self.steps:
            values.append(step.make([values[place] for place in step.args]))
        return values[-1]


_AS_IT_IS = Recipe([], [])
"""The value is its own ingredient."""


def _recipe_of(value: Any, inputs: Mapping[int, Any]) -> tuple[Recipe, list[Array]]:
    """The recipe of a result, and its ingredients. `inputs` can be had outside the body too.

    The walk goes back from `value` through what made it, and stops at inputs and at plain arrays.
    """
    if not isinstance(value, Lazy):
        return _AS_IT_IS, [value]
    positions = {id(x): position for position, x in inputs.items()}
    taken: list[Any] = []
    ingredients: list[Any] = []
    made: list[tuple[Any, Producer]] = []
    seen = set()

    def visit(x: Any) -> None:
        if id(x) in seen:
            return
        seen.add(id(x))
        if id(x) in positions:
            taken.append(x)
        elif isinstance(x, Lazy) and x.producer and not _is_activation(x):
            for arg in x.producer.args:
                visit(arg)
            made.append((x, x.producer))
        elif isinstance(x, Lazy) or is_tracer(x):
            ingredients.append(x)
        else:
            made.append((x, Producer(lambda args: x, [])))

    visit(value)
    # A recipe saves nothing if its ingredients are as large as the value.
    if sum(map(size_of, ingredients)) >= size_of(value):
        return _AS_IT_IS, [built(value)]
    ordered = [*taken, *ingredients, *(x for x, _ in made)]
    places = {id(x): place for place, x in enumerate(ordered)}
    steps = [Producer(make, [places[id(arg)] for arg in args]) for _, (make, args) in made]
    return Recipe([positions[id(x)] for x in taken], steps), list(map(built, ingredients))


def _is_activation(value: Lazy) -> bool:
    """Whether the body needed all of these numbers anyway. To make them again would be waste."""
    is_built = isinstance(value, Thunk) and value.delayed.has_run
    return is_built and jnp.issubdtype(value.aval.dtype, jnp.inexact) and known(value) is None


# Leaving a body.


def rebuild_with_recipes(
    outer: HigherOrder,
    args: list[Any],
    steps: list[EqnHandler],
    sums: KeptSums,
    unbuilt: list[int],
) -> list[Any]:
    """`rebuild`, with one handler for each body. The results at `unbuilt` may stay lazy."""
    name = outer.eqn.primitive.name
    operands = [x.stack if isinstance(x, ScannedTables) else x for x in args]
    recipes: dict[tuple[int, int], Recipe] = {}

    def run(number: int, body: Program, inputs: list[Any]) -> list[Any]:
        if name == "cond":
            inputs = [_in_branch(x, operands[0], number) for x in inputs]
        results = interpret(body, inputs, steps[number])
        from_outside = {
            position: x
            for position, x in enumerate(inputs)
            if isinstance(x, Lazy)
            or outer.inputs[position] in (OperandKind.SHARED, OperandKind.SHARDED)
        }
        for position in unbuilt:
            recipe, ingredients = _recipe_of(results[position], from_outside)
            recipes[position, number] = recipe
            if name == "shard_map":
                results[position] = ingredients if recipe is _AS_IT_IS else []
            elif name == "cond":
                results[position] = BranchResidual(ingredients)
            else:
                results[position] = ingredients
        return results

    def arrived(position: int, left: Any) -> Any:
        """The result at `position` outside the equation, from the arrays that `left` its body."""
        each = [recipes[position, number] for number in range(len(steps))]
        inputs = [[operands[outer.first_input + i] for i in recipe.inputs] for recipe in each]
        if name == "cond":
            return _remembered(functools.partial(_out_of_cond, each), operands[0], inputs, left)
        if each[0] is _AS_IT_IS:
            return left[0]
        if name == "scan":
            make = functools.partial(_out_of_scan, outer, position, each[0])
            return _remembered(make, inputs[0], left)
        return _remembered(functools.partial(_ShardedResidual, outer, position, steps[0]), operands)

    results = enumerate(rebuild(outer.eqn, args, run, sums))
    return [arrived(position, x) if position in unbuilt else x for position, x in results]


def _remembered(make: Callable[..., Any], *trees: Any) -> Any:
    """`make(*trees)`, which can in turn leave the body that it is made in."""
    leaves, treedef = jax.tree.flatten(trees)
    result = make(*trees)
    if isinstance(result, Lazy):
        result.producer = Producer(
            lambda leaves: make(*jax.tree.unflatten(treedef, leaves)), leaves
        )
    return result


def _matching(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """A rule by which one-hots stay one-hots, constants stay known, and the rest waits."""
    if results := one_hots.step(eqn, args, is_inspected=True):
        return results
    inspected = as_inspected(eqn, args)
    return [inspected] if inspected else hold(eqn, args)


# Loops.


class ScannedTables(Symbolic):
    """A stack of tables on its way into a `scan` over it."""

    def __init__(self, stack: Lazy) -> None:
        self.stack = stack
        self.slicer = functools.partial(_entry, stack)

    def build(self) -> Array:
        return self.stack.build()


class StackedResidual(Lazy):
    """The results of all turns of a loop. `entry` makes that of one turn."""

    def __init__(self, aval: Any, entry: Callable[[Array], Any]) -> None:
        self.aval = aval
        self.home = tracers.current_trace()
        self.slicer = self._entry = entry

    @functools.cached_property
    def _array(self) -> Array:
        with tracers.in_trace(self.home):
            turns = jnp.arange(self.aval.shape[0])
            return conform(lax.map(lambda turn: built(self._entry(turn)), turns), self.aval)

    def build(self) -> Array:
        return self._array


def _entry(stack: Any, turn: Array) -> Any:
    """`stack[turn]`, which stays lazy if the stack is."""
    if not isinstance(stack, Lazy):
        return lax.dynamic_index_in_dim(stack, turn, keepdims=False)
    if (fill := known_fill(stack)) is not None:
        aval = type_of_entry(stack.aval)
        return lazily(lambda: conform(jnp.full(aval.shape, fill), aval), step=_matching)
    return stack.slicer(turn) if stack.slicer else entry_of_stack(stack, turn)


def _out_of_scan(
    outer: HigherOrder, position: int, recipe: Recipe, inputs: list[Any], ingredients: list[Array]
) -> StackedResidual:
    is_stacked = [outer.inputs[each] is OperandKind.STACKED for each in recipe.inputs]

    def entry(turn: Array) -> Any:
        of_turn = [
            _entry(x, turn) if flag else x for x, flag in zip(inputs, is_stacked, strict=True)
        ]
        return recipe.run(of_turn, [_entry(x, turn) for x in ingredients])

    return StackedResidual(outer.eqn.outvars[position].aval, entry)


# Branches.


def _out_of_cond(
    recipes: list[Recipe], index: Any, inputs: list[list[Any]], ingredients: list[list[Array]]
) -> Any:
    """A choice between the recipes of all branches, which runs on the rows that are read."""
    taken = built(index)
    cases = []
    for number, recipe in enumerate(recipes):
        guarded = [_guarded(x, taken == number) if recipe.steps else x for x in inputs[number]]
        cases.append(recipe.run(guarded, ingredients[number]))
    result = _chosen(taken, cases)
    if isinstance(result, Lazy):
        result.branches = index, lambda n: recipes[n].run(inputs[n], ingredients[n])
    return result


def _in_branch(value: Any, index: Any, number: int) -> Any:
    """In a `cond` on the same index as the one that `value` left, there is nothing to choose."""
    if isinstance(value, Lazy) and value.branches and value.branches[0] is index:
        return value.branches[1](number)
    return value


def _guarded(value: Any, is_taken: Array) -> Any:
    """`value`, with no gradient from a branch that is not taken, where it could be NaN."""
    if not jnp.issubdtype(type_of(value).dtype, jnp.inexact):
        return value
    guard = lambda x, is_taken: _select(is_taken, [lax.stop_gradient(x), x])
    return lazily(guard, value, is_taken, step=_matching)


def _chosen(index: Array, cases: list[Any]) -> Any:
    """`cases[index]`, which waits. Stacks are chosen between one turn at a time."""
    for case in cases:
        if isinstance(case, StackedResidual):
            return StackedResidual(
                case.aval, lambda turn: _chosen(index, [_entry(x, turn) for x in cases])
            )
    return lazily(_select, index, cases, step=_matching)


def _select(index: Array, cases: list[Array]) -> Array:
    operands = [index, *cases]
    return lax.select_n(*vary_like(operands, operands))


# Maps over devices.


class _ShardedResidual(Thunk):
    """A result of a `shard_map`. A later one takes its operands instead, and makes it again."""

    def __init__(
        self, outer: HigherOrder, position: int, step: EqnHandler, operands: list[Any]
    ) -> None:
        super().__init__(DelayedEqn(outer.eqn, operands), position)
        self.holds_table = False  # No lookup can be pushed through it.
        (body,) = outer.bodies
        self._body = body._replace(outvars=[body.outvars[position]])
        self._step = step

    def in_blocks(self, eqn: Eqn, position: int) -> ShardMapOperand:
        ours, theirs = self.eqn.params, eqn.params
        is_same_map = all(
            ours[key] == theirs[key] for key in ("mesh", "newly_manual_axes", "check_vma")
        )
        is_same_split = ours["out_specs"][self.number] == theirs["in_specs"][position]
        is_same_type = self._body.outvars[0].aval == compat.bodies(eqn)[0].invars[position].aval
        if not (is_same_map and is_same_split and is_same_type):
            return super().in_blocks(eqn, position)
        operands = blocks_of(self.eqn, self.args)
        remake = lambda blocks: interpret(self._body, operands.inside(blocks), self._step)[0]
        return operands._replace(inside=remake)
