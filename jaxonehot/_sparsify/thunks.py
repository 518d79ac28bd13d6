"""Values that the rewrite holds back, and computes only if something needs all of them.

In `(2 * table)[ids]`, the table is a `LookupTable` and the product is a `Thunk`: an equation with
its operands, not yet run. The lookup asks `pushdown.py` for some entries of that thunk, and so the
whole product is never computed. Any other use calls `build`, which runs the equation once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxonehot._core.sharding import Axes
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr import tracers
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.control_flow import has_bodies
from jaxonehot._jaxpr.interpreter import (
    EqnHandler,
    ShardMapOperand,
    Symbolic,
    as_part_of,
    built,
    plain_step,
)
from jaxonehot._jaxpr.move_rules import Picks
from jaxonehot._jaxpr.primitives import record_of

LONGEST_CHAIN = 80
"""No more equations than this wait on each other, since running them takes Python's stack."""


class Producer(NamedTuple):
    """How a value was made: it is `make(args)`. The function closes over no array of a body."""

    make: Callable[[list[Any]], Any]
    args: list[Any]


class Lazy(Symbolic):
    """A value of the rewrite that is not a plain array."""

    aval: Any
    home: Any = None
    """The trace that it must be built in, if that may be another than the current one."""
    depth = 0
    """The length of the longest chain of thunks that it waits for."""
    holds_table = False
    """Whether it is made from a table, so that a lookup in it is worth pushing down."""
    is_costly = False
    """Whether a row of it takes more than a few operations on each entry."""
    producer: Producer | None = None
    """How to make it again outside its body, as `residuals.py` does."""
    branches: tuple[Any, Callable[[int], Any]] | None = None
    """If it is a result of a `cond`, the index of that, and a function from branch to value."""

    def in_blocks(self, eqn: Eqn, position: int) -> ShardMapOperand:
        blocks = super().in_blocks(eqn, position)
        return blocks._replace(inside=LookupTable) if self.holds_table else blocks

    def on_owners(self, owners: Axes) -> ShardMapOperand | None:
        """How the devices that own its rows can compute them, if it has its own way."""
        return None

    def distinct_rows(self, ids: Array) -> tuple[Array, Array] | None:
        """A short table with the rows at `ids`, and their places in it, if it has a quick way."""
        return None

    def entry(self, at: Callable[[Any, Picks], Array], picks: Picks) -> Array | None:
        """This value indexed by `picks`, if it has its own way. `at` indexes any other value."""
        return None


class LookupTable(Lazy):
    """An array that is looked up, and that the rewrite pushes lookups down to."""

    holds_table = True

    def __init__(self, array: Any) -> None:
        self.array = array
        self.aval = jax.typeof(array)
        self.home = tracers.current_trace()

    def build(self) -> Array:
        return self.array


def holds_table(value: Any) -> bool:
    return isinstance(value, Lazy) and value.holds_table


def type_of(value: Any) -> Any:
    return value.aval if isinstance(value, Lazy) else jax.typeof(value)


def type_of_entry(stack: Any) -> Any:
    """From the type of an array, that of one entry along axis 0."""
    sharding = stack.sharding.update(spec=jax.P(*stack.sharding.spec[1:]))
    return stack.update(shape=stack.shape[1:], sharding=sharding)


class DelayedEqn:
    """An equation and its operands. It runs at most once, when its results are first needed.

    `fixed_axes` is handed on to each `EntryRequest` for those results.
    """

    def __init__(
        self,
        eqn: Eqn,
        args: list[Any],
        run: EqnHandler = plain_step,
        fixed_axes: frozenset[int] = frozenset(),
    ) -> None:
        self.eqn = eqn
        self.args = args
        self.fixed_axes = fixed_axes
        self._run = run

        # What a loop does to a value from outside alone, such as slicing it, is done outside.
        lazy = [arg for arg in args if isinstance(arg, Lazy)]
        if len(lazy) == 1 and lazy[0].home is not None and not any(map(is_tracer, args)):
            self.home = lazy[0].home
        else:
            self.home = tracers.current_trace()

    @functools.cached_property
    def results(self) -> Sequence[Any]:
        # Whoever asks may be inside a loop or a `vmap`, and the results must outlive that.
        with tracers.in_trace(self.home), as_part_of(self.eqn):
            return self._run(self.eqn, self.args)

    @property
    def has_run(self) -> bool:
        return "results" in vars(self)


class Thunk(Lazy):
    """One result of an `DelayedEqn`."""

    def __init__(self, delayed: DelayedEqn, number: int = 0) -> None:
        self.delayed = delayed
        self.number = number
        self.eqn = eqn = delayed.eqn
        self.args = delayed.args
        self.aval = eqn.outvars[number].aval
        self.home = delayed.home

        lazy = [arg for arg in self.args if isinstance(arg, Lazy)]
        self.depth = 1 + max((arg.depth for arg in lazy), default=0)
        self.holds_table = any(arg.holds_table for arg in lazy)
        is_cheap = record_of(eqn).move is not None or (has_bodies(eqn) and len(eqn.invars) == 1)
        self.is_costly = not is_cheap or any(arg.is_costly for arg in lazy)

    def build(self) -> Array:
        return built(self.delayed.results[self.number])


def thunks_of(delayed: DelayedEqn) -> list[Thunk]:
    return [Thunk(delayed, number) for number in range(len(delayed.eqn.outvars))]


def can_wait(eqn: Eqn, args: Sequence[Any] = ()) -> bool:
    """Whether `eqn` only computes arrays of numbers."""
    if eqn.effects or any(isinstance(x, Lazy) and x.depth >= LONGEST_CHAIN for x in args):
        return False
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return False
    return not any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in avals)


def is_empty(eqn: Eqn) -> bool:
    """Whether a result of `eqn` has no entries."""
    return any(0 in var.aval.shape for var in eqn.outvars)
