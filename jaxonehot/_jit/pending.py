"""The idle steps that a table and its state have put off, and the values that they have now."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import Axes, partitioned, spec_of
from jaxonehot._jaxpr import compat, tracers
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import ShardMapOperand
from jaxonehot._jaxpr.move_rules import Picks
from jaxonehot._jit import step_history as ledgers
from jaxonehot._jit.transitions import TABLE, TransitionShape
from jaxonehot._kernels import (
    RowProgram,
    barrier,
    beats_a_gather,
    compute_rows,
    read_rows,
    write_rows,
)
from jaxonehot._optimizers.trees import one_for_each_row
from jaxonehot._sparsify.thunks import Lazy

_ENTRIES_AT_ONCE = 2**17


class IdleRule(NamedTuple):
    """The form of the idle steps of one class of rows."""

    form: TransitionShape
    variables: tuple[int | None, ...]
    """For each variable of `form`, its number among the arrays that are behind, if it is one."""
    eps: float | None = None
    """Adam's, if it is steady. The curves of a history serve no other."""
    rows: bytes | None = None
    """A packed bit for each row, which says if it is of this class. None stands for all rows."""


class Deferral(NamedTuple):
    """What is static about some arrays that are behind. Equal ones can go on from one `History`."""

    rules: tuple[IdleRule, ...]
    index_shape: tuple[int, ...]
    lap: int

    @property
    def height(self) -> int:
        return math.prod(self.index_shape)

    @property
    def has_unsteady_eps(self) -> bool:
        return any(rule.form.drift and rule.eps is None for rule in self.rules)

    def of_one_row(self) -> "Deferral":
        """Without what `caught_up` ignores, so that tables of any height can share its trace."""
        return Deferral(tuple(rule._replace(rows=None) for rule in self.rules), (), self.lap)

    def start(self, table: Array) -> "History":
        """The history of no steps, which no table has joined yet."""
        dtype = wide_dtype(table.dtype)
        empty = tuple(ledgers.start(rule.form, self.lap, dtype) for rule in self.rules)
        eps = jnp.full((), jnp.nan, dtype) if self.has_unsteady_eps else None
        return History((), jnp.zeros((), jnp.int32), empty, eps)

    def stamps_at(self, now: Array, table: Array) -> Array:
        """Those of a table that is up to date, on its devices."""
        return one_for_each_row(table, len(self.index_shape), 0, jnp.int32) + now

    def masks(self) -> list[np.ndarray | None]:
        """For each rule, the rows that it is for."""
        unpacked = lambda rows: np.unpackbits(np.frombuffer(rows, np.uint8), count=self.height)
        return [
            rule.rows and unpacked(rule.rows).astype(bool).reshape(self.index_shape)  # type: ignore[misc]
            for rule in self.rules
        ]


class PendingSteps(NamedTuple):
    """One table's share of a `History`, or that of some of its rows."""

    stamps: Array
    now: Array
    ledgers: tuple[Array, ...]


class History(NamedTuple):
    """The idle steps of some tables, which have the same numbers for all of them."""

    stamps: tuple[Array, ...]
    """For each row of each table, the time up to which it has been stepped."""
    now: Array
    ledgers: tuple[Array, ...]
    """One for each rule."""
    eps: Array | None
    """If Adam's is not steady, the one that the curves were fitted to. It is NaN until then."""

    def debts(self, place: int) -> PendingSteps:
        return PendingSteps(self.stamps[place], self.now, self.ledgers)


def caught_up(
    deferral: Deferral, debts: PendingSteps, masks: Sequence[Any], old: Sequence[Array]
) -> list[Array]:
    """The present values of the `old` rows, in float32 or wider. It takes one row, or all."""
    old = [rows.astype(wide_dtype(rows.dtype)) for rows in old]
    new = list(old)
    for (form, variables, *_), ledger, mask in zip(
        deferral.rules, debts.ledgers, masks, strict=True
    ):
        numbers = {variable: n for variable, n in enumerate(variables) if n is not None}
        given = {variable: old[number] for variable, number in numbers.items()}
        results = ledgers.paid(ledger, form, deferral.lap, debts.now, debts.stamps, given)
        for variable, result in results.items():
            number = numbers[variable]
            result = (given[TABLE] + result if variable == TABLE else result).astype(
                old[number].dtype
            )
            if mask is not None:
                result = jnp.where(
                    lax.expand_dims(mask, range(mask.ndim, result.ndim)), result, new[number]
                )
            new[number] = result
    return new


_entry_caught_up = jax.jit(caught_up, static_argnums=0)
"""Tables with one rule share its trace, and its code until XLA inlines that."""


def all_caught_up(
    deferral: Deferral, debts: PendingSteps, old: Sequence[Array], masks: Sequence[Any] = ()
) -> list[Array]:
    """The present values of whole arrays on any mesh, or of blocks of them with their `masks`."""

    def run(debts: PendingSteps, old: Sequence[Array]) -> list[Array]:
        return caught_up(deferral, debts, masks or deferral.masks(), old)

    return partitioned(run, debts, old, out_specs=lambda: [jax.P(*spec_of(x)) for x in old])


def caught_up_in_place(
    deferral: Deferral, debts: PendingSteps, old: list[Array], only_if: Array | bool = True
) -> list[Array]:
    """The present values in the arrays' own dtypes, a piece at a time so as to need no memory.

    `only_if` sets the length of that loop, since XLA would copy the arrays for a `cond`.
    """
    height, num_axes = deferral.height, len(deferral.index_shape)
    count = min(max(_ENTRIES_AT_ONCE // max(old[0].size // height, 8), 1), height)
    rows_of = lambda array: lax.collapse(jnp.asarray(array), 0, num_axes)

    def run(debts: PendingSteps, old: list[Array]) -> list[Array]:
        def piece(number: Array, tables: list[Array]) -> list[Array]:
            first = number.astype(id_dtype(height)) * count
            ids = first + jnp.minimum(jnp.arange(count, dtype=first.dtype), height - first)
            read = lambda array: read_rows(rows_of(array), ids)
            stamps, masks = jax.tree.map(read, (debts.stamps, deferral.masks()))
            rows = [read_rows(table, ids) for table in tables]
            new = caught_up(deferral, debts._replace(stamps=stamps), masks, rows)
            pairs = zip(tables, barrier(new), strict=True)
            return [write_rows(table, ids, rows.astype(table.dtype)) for table, rows in pairs]

        new = lax.fori_loop(0, only_if * -(-height // count), piece, list(map(rows_of, old)))
        return [table.reshape(like.shape) for table, like in zip(new, old, strict=True)]

    return partitioned(run, debts, old, out_specs=lambda: [jax.P(*spec_of(x)) for x in old])


def fitted_to(
    eps: Array, deferrals: Sequence[Deferral], history: History, arrays: Sequence[list[Array]]
) -> tuple[History, list[list[Array]]]:
    """A curve serves one `eps`, give or take a fifth. For another, all rows first catch up."""
    assert history.eps is not None
    has_moved = jnp.abs(eps - history.eps) > 0.2 * history.eps
    arrays = [
        caught_up_in_place(deferral, history.debts(place), arrays[place], has_moved)
        for place, deferral in enumerate(deferrals)
    ]
    # This loop runs once or not at all.
    now = lambda state: (~state[0], tuple(jnp.full_like(x, history.now) for x in state[1]))
    _, stamps = lax.while_loop(lambda state: state[0], now, (has_moved, history.stamps))
    eps = jnp.where(has_moved | jnp.isnan(history.eps), eps, history.eps)
    return history._replace(stamps=stamps, eps=eps), arrays


@functools.lru_cache(maxsize=64)
def _reading_program(
    deferral: Deferral | None, number: int, dtype: Any, types: tuple[Any, ...], structure: Any
) -> RowProgram:
    """The row program that gives the present row of array `number`, and writes nothing."""

    def on_one_row(row_id: Array, gradient: Array, *operands: Array) -> list[Array]:
        (rows, stamp, masks), (now, ledgers) = structure.unflatten(operands)
        if deferral:
            masks = jax.tree.map(lambda mask: mask != 0, masks)
            rows = caught_up(deferral, PendingSteps(stamp, now, ledgers), masks, rows)
        return [rows[number].astype(dtype)]

    first = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct(types[number].shape, dtype)
    num_reads = structure.children()[0].num_leaves
    return RowProgram.trace(on_one_row, [*first, *types], range(num_reads))


class Stored(Lazy):
    """Array `number` of some that are behind, as the step sees it: up to date, and of type `aval`.

    A lookup brings just the rows that it reads up to date, and writes nothing. With no `debts`,
    the array only has fewer bits than the step computes in.
    """

    holds_table = True

    def __init__(
        self,
        arrays: Sequence[Array],
        number: int,
        aval: Any,
        deferral: Deferral | None = None,
        debts: PendingSteps | None = None,
        masks: Sequence[Any] = (),
    ) -> None:
        self.arrays = arrays
        self.number = number
        self.aval = aval
        self.deferral = deferral
        self.debts = debts
        self.masks = masks or (deferral.masks() if deferral else ())
        self.home = tracers.current_trace()

    def build(self) -> Array:
        arrays = self.arrays
        if self.deferral and self.debts:
            arrays = all_caught_up(self.deferral, self.debts, arrays, self.masks)
        return arrays[self.number].astype(self.aval.dtype)

    def in_blocks(self, eqn: Eqn, position: int) -> ShardMapOperand:
        aval = compat.bodies(eqn)[0].invars[position].aval
        return self._blocks(eqn.params["in_specs"][position], lambda _: aval)

    def on_owners(self, owners: Axes) -> ShardMapOperand:
        type_of = lambda block: jax.typeof(block).update(dtype=self.aval.dtype)
        return self._blocks(jax.P(owners), type_of)

    def _blocks(self, spec: jax.P, type_of: Callable[[Array], Any]) -> ShardMapOperand:
        """Each device gets its blocks of the arrays and of the stamps, and all the spans."""
        of_rows = jax.P(*spec[: len(self.deferral.index_shape)]) if self.deferral else jax.P()
        return ShardMapOperand(
            (self.arrays, self.debts, self.masks),
            (spec, self.debts and PendingSteps(of_rows, jax.P(), jax.P()), of_rows),  # type: ignore[arg-type]
            lambda blocks: Stored(
                blocks[0], self.number, type_of(blocks[0][self.number]), self.deferral, *blocks[1:]
            ),
        )

    def distinct_rows(self, ids: Array) -> tuple[Array, Array] | None:
        if not beats_a_gather(self.arrays[self.number], ids.size):
            return None
        own: Any = self.arrays, None, ()
        shared: Any = None, ()
        if self.deferral and self.debts:
            if len(self.deferral.index_shape) > 1:
                return None
            masks = [mask if mask is None else jnp.asarray(mask, jnp.int32) for mask in self.masks]
            own = self.arrays, self.debts.stamps, masks
            shared = self.debts.now, [ledger.ravel() for ledger in self.debts.ledgers]
        of_row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), own)
        types, structure = jax.tree.flatten((of_row, jax.eval_shape(lambda: shared)))
        deferral = self.deferral and self.deferral.of_one_row()
        program = _reading_program(deferral, self.number, self.aval.dtype, tuple(types), structure)
        return compute_rows(program, jax.tree.leaves(own), jax.tree.leaves(shared), ids)

    def entry(self, at: Callable[[Any, Picks], Array], picks: Picks) -> Array:
        rows = [at(array, picks) for array in self.arrays]
        if self.deferral and self.debts:
            of_row = {axis: picks[axis] for axis in picks if axis < self.debts.stamps.ndim}
            debts = self.debts._replace(stamps=at(self.debts.stamps, of_row))
            masks = [x if x is None else at(jnp.asarray(x), of_row) for x in self.masks]
            run = functools.partial(_entry_caught_up, self.deferral.of_one_row())
            rows = partitioned(run, debts, masks, rows, out_specs=jax.P)
        return rows[self.number].astype(self.aval.dtype)
