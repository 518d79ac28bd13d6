"""The idle steps that a table and its state have put off, and the values that they have now.

With a momentum of 0.5 and a rate of 1, take a row that was last updated at time 3. At time 5,

    as stored       table = 1.0      momentum = 0.8
    caught up       table = 0.4      momentum = 0.2

`caught_up` computes the second line, and all else here calls it: for whole arrays, in place, or for
just the rows that a lookup reads.
"""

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
from jaxonehot._jit import step_history
from jaxonehot._jit.transitions import TABLE, TransitionLayout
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
    """What is static about the idle steps of one class of rows."""

    layout: TransitionLayout
    variables: tuple[int | None, ...]
    """For each variable of `layout`, its number among the deferred arrays, if it is one."""
    eps: float | None = None
    """Adam's, if it is steady. The curves of a history serve no other."""
    rows: bytes | None = None
    """A packed bit for each row, which says if it is of this class. None stands for all rows."""


class DeferredSpec(NamedTuple):
    """What is static about a table's deferred arrays. Equal specs can go on from one history."""

    rules: tuple[IdleRule, ...]
    index_shape: tuple[int, ...]
    period: int

    @property
    def height(self) -> int:
        return math.prod(self.index_shape)

    @property
    def has_unsteady_eps(self) -> bool:
        return any(rule.layout.adam and rule.eps is None for rule in self.rules)

    def of_one_row(self) -> "DeferredSpec":
        """Without what `caught_up` ignores, so that tables of any height can share its trace."""
        return DeferredSpec(tuple(rule._replace(rows=None) for rule in self.rules), (), self.period)

    def start(self, table: Array) -> "StepHistory":
        """The history of no steps, which no table has joined yet."""
        dtype = wide_dtype(table.dtype)
        empty = tuple(step_history.start(rule.layout, self.period, dtype) for rule in self.rules)
        eps = jnp.full((), jnp.nan, dtype) if self.has_unsteady_eps else None
        return StepHistory((), jnp.zeros((), jnp.int32), empty, eps)

    def last_updates_at(self, now: Array, table: Array) -> Array:
        """The last updates of a table that is up to date, on its devices."""
        return one_for_each_row(table, len(self.index_shape), 0, jnp.int32) + now

    def masks(self) -> list[np.ndarray | None]:
        """For each rule, the rows that it is for."""
        unpacked = lambda rows: np.unpackbits(np.frombuffer(rows, np.uint8), count=self.height)
        return [
            rule.rows and unpacked(rule.rows).astype(bool).reshape(self.index_shape)  # type: ignore[misc]
            for rule in self.rules
        ]


class PendingSteps(NamedTuple):
    """One table's share of a `StepHistory`, or that of some of its rows."""

    last_updates: Array
    now: Array
    entries: tuple[Array, ...]


class StepHistory(NamedTuple):
    """The idle steps of some tables, which have the same numbers for all of them."""

    last_updates: tuple[Array, ...]
    """For each row of each table, the time up to which it has been stepped."""
    now: Array
    entries: tuple[Array, ...]
    """For each rule, its composed transitions, as `step_history.py` lays them out."""
    eps: Array | None
    """If Adam's is not steady, the one that the curves were fitted to. It is NaN until then."""

    def pending(self, place: int) -> PendingSteps:
        return PendingSteps(self.last_updates[place], self.now, self.entries)


def caught_up(
    spec: DeferredSpec, pending: PendingSteps, masks: Sequence[Any], old: Sequence[Array]
) -> list[Array]:
    """The present values of the `old` rows, in float32 or wider. It takes one row, or all."""
    old = [rows.astype(wide_dtype(rows.dtype)) for rows in old]
    new = list(old)
    for (layout, variables, *_), entries, mask in zip(
        spec.rules, pending.entries, masks, strict=True
    ):
        numbers = {variable: n for variable, n in enumerate(variables) if n is not None}
        given = {variable: old[number] for variable, number in numbers.items()}
        results = step_history.applied_since(
            entries, layout, spec.period, pending.now, pending.last_updates, given
        )
        for variable, result in results.items():
            number = numbers[variable]
            if variable == TABLE:
                result = given[TABLE] + result
            result = result.astype(old[number].dtype)
            if mask is not None:
                is_in_class = lax.expand_dims(mask, range(mask.ndim, result.ndim))
                result = jnp.where(is_in_class, result, new[number])
            new[number] = result
    return new


_entry_caught_up = jax.jit(caught_up, static_argnums=0)
"""Tables with one rule share its trace, and its code until XLA inlines that."""


def all_caught_up(
    spec: DeferredSpec, pending: PendingSteps, old: Sequence[Array], masks: Sequence[Any] = ()
) -> list[Array]:
    """The present values of whole arrays on any mesh, or of blocks of them with their `masks`."""

    def run(pending: PendingSteps, old: Sequence[Array]) -> list[Array]:
        return caught_up(spec, pending, masks or spec.masks(), old)

    return partitioned(run, pending, old, out_specs=lambda: [jax.P(*spec_of(x)) for x in old])


def caught_up_in_place(
    spec: DeferredSpec, pending: PendingSteps, old: list[Array], only_if: Array | bool = True
) -> list[Array]:
    """The present values in the arrays' own dtypes, a piece at a time so as to need no memory.

    `only_if` sets the length of that loop, since XLA would copy the arrays for a `cond`.
    """
    height, num_axes = spec.height, len(spec.index_shape)
    count = min(max(_ENTRIES_AT_ONCE // max(old[0].size // height, 8), 1), height)
    rows_of = lambda array: lax.collapse(jnp.asarray(array), 0, num_axes)

    def run(pending: PendingSteps, old: list[Array]) -> list[Array]:
        def piece(number: Array, tables: list[Array]) -> list[Array]:
            first = number.astype(id_dtype(height)) * count
            ids = first + jnp.minimum(jnp.arange(count, dtype=first.dtype), height - first)
            read = lambda array: read_rows(rows_of(array), ids)
            last_updates, masks = jax.tree.map(read, (pending.last_updates, spec.masks()))
            rows = [read_rows(table, ids) for table in tables]
            new = caught_up(spec, pending._replace(last_updates=last_updates), masks, rows)
            pairs = zip(tables, barrier(new), strict=True)
            return [write_rows(table, ids, rows.astype(table.dtype)) for table, rows in pairs]

        new = lax.fori_loop(0, only_if * -(-height // count), piece, list(map(rows_of, old)))
        return [table.reshape(like.shape) for table, like in zip(new, old, strict=True)]

    return partitioned(run, pending, old, out_specs=lambda: [jax.P(*spec_of(x)) for x in old])


def fitted_to(
    eps: Array, specs: Sequence[DeferredSpec], history: StepHistory, arrays: Sequence[list[Array]]
) -> tuple[StepHistory, list[list[Array]]]:
    """A curve serves one `eps`, give or take a fifth. For another, all rows first catch up."""
    assert history.eps is not None
    has_moved = jnp.abs(eps - history.eps) > 0.2 * history.eps
    arrays = [
        caught_up_in_place(spec, history.pending(place), arrays[place], has_moved)
        for place, spec in enumerate(specs)
    ]
    # This loop runs once or not at all. For a `cond`, XLA would copy the arrays.
    now = lambda state: (~state[0], tuple(jnp.full_like(x, history.now) for x in state[1]))
    _, last_updates = lax.while_loop(lambda state: state[0], now, (has_moved, history.last_updates))
    eps = jnp.where(has_moved | jnp.isnan(history.eps), eps, history.eps)
    return history._replace(last_updates=last_updates, eps=eps), arrays


@functools.lru_cache(maxsize=64)
def _reading_program(
    spec: DeferredSpec | None, number: int, dtype: Any, types: tuple[Any, ...], structure: Any
) -> RowProgram:
    """The row program that gives the present row of array `number`, and writes nothing."""

    def on_one_row(row_id: Array, gradient: Array, *operands: Array) -> list[Array]:
        (rows, last_update, masks), (now, entries) = structure.unflatten(operands)
        if spec:
            masks = jax.tree.map(lambda mask: mask != 0, masks)
            rows = caught_up(spec, PendingSteps(last_update, now, entries), masks, rows)
        return [rows[number].astype(dtype)]

    first = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct(types[number].shape, dtype)
    num_reads = structure.children()[0].num_leaves
    return RowProgram.trace(on_one_row, [*first, *types], range(num_reads))


class UpToDateView(Lazy):
    """Deferred array `number` as the step sees it: up to date, and of type `aval`.

    A lookup brings just the rows that it reads up to date, and writes nothing. With nothing
    `pending`, the array only has fewer bits than the step computes in.
    """

    holds_table = True

    def __init__(
        self,
        arrays: Sequence[Array],
        number: int,
        aval: Any,
        spec: DeferredSpec | None = None,
        pending: PendingSteps | None = None,
        masks: Sequence[Any] = (),
    ) -> None:
        self.arrays = arrays
        self.number = number
        self.aval = aval
        self.spec = spec
        self.pending = pending
        self.masks = masks or (spec.masks() if spec else ())
        self.home = tracers.current_trace()

    def build(self) -> Array:
        arrays = self.arrays
        if self.spec and self.pending:
            arrays = all_caught_up(self.spec, self.pending, arrays, self.masks)
        return arrays[self.number].astype(self.aval.dtype)

    def in_blocks(self, eqn: Eqn, position: int) -> ShardMapOperand:
        aval = compat.bodies(eqn)[0].invars[position].aval
        return self._blocks(eqn.params["in_specs"][position], lambda _: aval)

    def on_owners(self, owners: Axes) -> ShardMapOperand:
        type_of = lambda block: jax.typeof(block).update(dtype=self.aval.dtype)
        return self._blocks(jax.P(owners), type_of)

    def _blocks(self, partition: jax.P, type_of: Callable[[Array], Any]) -> ShardMapOperand:
        """Each device gets its blocks of the arrays and last updates, and the whole history."""
        of_rows = jax.P(*partition[: len(self.spec.index_shape)]) if self.spec else jax.P()
        return ShardMapOperand(
            (self.arrays, self.pending, self.masks),
            (partition, self.pending and PendingSteps(of_rows, jax.P(), jax.P()), of_rows),  # type: ignore[arg-type]
            lambda blocks: UpToDateView(
                blocks[0], self.number, type_of(blocks[0][self.number]), self.spec, *blocks[1:]
            ),
        )

    def distinct_rows(self, ids: Array) -> tuple[Array, Array] | None:
        """Catch up once for each distinct id, in a kernel. It is None if a gather is better."""
        if not beats_a_gather(self.arrays[self.number], ids.size):
            return None
        if self.spec and len(self.spec.index_shape) > 1:
            return None  # The kernel's ids count along one axis only.
        per_row, shared = self._kernel_operands()
        program = self._row_program(per_row, shared)
        return compute_rows(program, jax.tree.leaves(per_row), jax.tree.leaves(shared), ids)

    def _kernel_operands(self) -> tuple[Any, Any]:
        """The arrays that have a row for each id, and those that all rows share."""
        if not (self.spec and self.pending):
            return (self.arrays, None, ()), (None, ())
        masks = [mask if mask is None else jnp.asarray(mask, jnp.int32) for mask in self.masks]
        flat_entries = [each.ravel() for each in self.pending.entries]
        return (self.arrays, self.pending.last_updates, masks), (self.pending.now, flat_entries)

    def _row_program(self, per_row: Any, shared: Any) -> RowProgram:
        """It depends on the types of one row alone, so tables of any height share it."""
        row_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), per_row)
        types, structure = jax.tree.flatten((row_types, jax.eval_shape(lambda: shared)))
        spec = self.spec and self.spec.of_one_row()
        return _reading_program(spec, self.number, self.aval.dtype, tuple(types), structure)

    def entry(self, at: Callable[[Any, Picks], Array], picks: Picks) -> Array:
        rows = [at(array, picks) for array in self.arrays]
        if self.spec and self.pending:
            of_row = {axis: picks[axis] for axis in picks if axis < self.pending.last_updates.ndim}
            pending = self.pending._replace(last_updates=at(self.pending.last_updates, of_row))
            masks = [x if x is None else at(jnp.asarray(x), of_row) for x in self.masks]
            run = functools.partial(_entry_caught_up, self.spec.of_one_row())
            rows = partitioned(run, pending, masks, rows, out_specs=jax.P)
        return rows[self.number].astype(self.aval.dtype)
