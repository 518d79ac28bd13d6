"""An optimizer's rule for one row of a table, as data.

This is momentum on rows of width 4, as `tx.step` runs it. The tables are the momentum and the
weights, in that order:

    jaxpr:   id:i32[] gradient:f32[4] old:f32[4]
                 decayed = mul 0.9 old
                 momentum = add gradient decayed
                 change = mul -0.1 momentum
             -> momentum, change
    reads:   (0,)
    writes:  (Write(table=0, adds=False), Write(table=1, adds=True))

The jaxpr is flat, but for what carries a derivative rule, and the body of a user's `lax.map`.
The kernel `update_rows` takes a `TableUpdate` for each table, and gives an `Updated`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxonehot._core.arrays import expand, wide_dtype
from jaxonehot._core.sharding import vary_like
from jaxonehot._jaxpr.compat import CALLS, CUSTOM_CALLS, Eqn, Program, is_staged, program_of
from jaxonehot._jaxpr.control_flow import inline
from jaxonehot._jaxpr.interpreter import interpret, live_eqns, plain_step, variables
from jaxonehot._kernels.indexed_slices import IndexedSlices, Unmerged


class Write(NamedTuple):
    """Where one new row of a row program goes."""

    table: int
    adds: bool
    """Whether it is added to the old row, which then need not be read, or replaces it."""


@dataclasses.dataclass(frozen=True, eq=False)
class RowProgram:
    """A jaxpr on one row, and the tables that its operands come from and its new rows go to."""

    jaxpr: Program
    """It takes a row's id, its gradient, an old row for each of `reads`, and then the values that
    all rows share, such as a rate. It gives a row for each of `writes`, and then perhaps one
    result for the caller. For `update_rows`, that has the shape and dtype of the gradient."""
    reads: tuple[int, ...] = ()
    writes: tuple[Write, ...] = ()

    @classmethod
    def trace(
        cls,
        on_one_row: Callable[..., list[Array]],
        operands: Sequence[Any],
        reads: Sequence[int] = (),
        writes: Sequence[Write] = (),
    ) -> "RowProgram":
        """The program of a function. Only the shapes and dtypes of `operands` matter."""
        types = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
        jaxpr = program_of(jax.make_jaxpr(on_one_row)(*types))
        return cls(jaxpr, tuple(reads), tuple(writes))

    @classmethod
    def identity(cls, rows: Array, writes: Sequence[Write] = ()) -> "RowProgram":
        """The program that gives the merged gradient as it is, for a gradient with such `rows`."""
        row = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
        return cls.trace(lambda _, row: [row], [jax.ShapeDtypeStruct((), "int32"), row], (), writes)

    @property
    def has_result(self) -> bool:
        return len(self.jaxpr.outvars) > len(self.writes)

    def without_calls(self, keep_derivatives: bool = True) -> "RowProgram":
        """The same program with its calls inlined, and with no equation that nothing needs.

        A call that carries a custom derivative stays, unless `keep_derivatives` is false.
        """
        names = CALLS if keep_derivatives else (*CALLS, *CUSTOM_CALLS)
        is_call = lambda eqn: eqn.primitive.name in names
        jaxpr = self.jaxpr
        if any(map(is_call, jaxpr.eqns)):
            jaxpr = inline(jaxpr, is_call)
        return dataclasses.replace(self, jaxpr=jaxpr._replace(eqns=live_eqns(jaxpr)))

    def on_one_row(self, *operands: Array) -> list[Array]:
        return interpret(self.jaxpr, operands, _step)

    def on_rows(
        self, ids: Array, gradient: Array, old: Sequence[Array], shared: Sequence[Array]
    ) -> list[Array]:
        """The results for many rows. All but the `shared` operands have a leading axis of rows."""
        # Outside `jit`, a program that is not used again would not repay its compiling.
        run = self._traced_once if is_staged() else functools.partial(_on_rows, self.jaxpr)
        return run([ids, gradient, *old], list(shared))

    @functools.cached_property
    def _traced_once(self) -> Callable[..., list[Array]]:
        """Like tables share one program, and each back end runs it for each of them."""
        return jax.jit(functools.partial(_on_rows, self.jaxpr))

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether it only scales the gradient, so that repeated ids may be stepped one by one."""
        if self.reads or not all(write.adds for write in self.writes):
            return False
        scaled = {self.jaxpr.invars[1]}
        for eqn in self.jaxpr.eqns:
            if eqn.primitive.name not in ("mul", "neg"):
                return False
            if sum(operand in scaled for operand in variables(eqn.invars)) != 1:
                return False
            scaled.update(eqn.outvars)
        # A 16-bit row must be rounded once, however often its id repeats.
        is_wide = all(var.aval.dtype == wide_dtype(var.aval.dtype) for var in scaled)
        return is_wide and scaled.issuperset(variables(self.jaxpr.outvars))


def _on_rows(jaxpr: Program, rows: list[Array], shared: list[Array]) -> list[Array]:
    return jax.vmap(lambda *row: interpret(jaxpr, [*row, *shared], _step))(*rows)


def _step(eqn: Eqn, operands: list[Any]) -> list[Array]:
    """Inside `shard_map`, the operands of a primitive must differ between the same devices."""
    return plain_step(eqn, vary_like(operands, operands))


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TableUpdate:
    """A row program, and all that it needs to run on the rows that one gradient touches.

    `plan_update` makes one. `skips_merge`, `places` and `chunk` bind every back end, so that the
    results of all of them have the same shapes.
    """

    program: RowProgram = dataclasses.field(metadata=_STATIC)
    height: int = dataclasses.field(metadata=_STATIC)
    gradient: tuple[IndexedSlices, ...]
    """It is not merged, so that a back end can merge it and run the program in one pass."""
    tables: list[Array]
    """Each array of `height` rows that the program reads or writes: the weights and their state."""
    shared: list[Array]
    """The last operands of the program, which are the same for all rows."""
    merged: tuple[Array, Array] | None
    """What `merge_for_update` gave, if the caller needed that anyway."""

    skips_merge: bool = dataclasses.field(metadata=_STATIC)
    """Whether the copies of an id are stepped one by one."""
    places: int = dataclasses.field(metadata=_STATIC)
    """How many places the merged gradient has."""
    chunk: int = dataclasses.field(metadata=_STATIC)
    """Unless it is 0, `places` is a multiple of it and the spare ones come last."""
    owners: tuple[Any, ...] = dataclasses.field(default=(), metadata=_STATIC)
    """The mesh axes that split the rows of all the `tables`, if that is known. No back end need
    heed it, since `update_rows` then gives it one device's blocks. The `ids` that come back
    may then be empty, unless the program has a result."""

    @property
    def unmerged(self) -> Unmerged:
        return Unmerged(self.gradient, self.height, self.places, self.chunk > 0)

    def with_written(self, written: list[Array]) -> "TableUpdate":
        """The same update, with a new table for each of the program's `writes`."""
        tables = list(self.tables)
        for write, table in zip(self.program.writes, written, strict=True):
            tables[write.table] = table
        return dataclasses.replace(self, tables=tables)


class Updated(NamedTuple):
    """The result of a `TableUpdate`."""

    written: list[Array]
    """The new table for each of the program's `writes`."""
    ids: Array
    """The rows that were stepped. They are distinct, unless the update `skips_merge`."""
    result: Array | None
    """The program's result for each of `ids`, if it has one. A spare row may hold anything."""


class Total(NamedTuple):
    """The sum of a function of a gradient's merged rows, such as its squared norm."""

    value: Array
    num_rows: Array
    """How many distinct rows it is the sum of."""


def total_of_merged(
    gradient: Unmerged, merged: tuple[Array, Array], shared: list[Array], *, terms: RowProgram
) -> Total:
    """The `total` kernel of a back end that has the merged rows anyway."""
    ids, rows = merged
    (values,) = terms.on_rows(ids, rows, [], shared)
    is_row = ids < gradient.height
    values = jnp.where(expand(is_row, values.ndim), values, 0)
    return Total(values.sum(dtype=values.dtype), is_row.sum(dtype=ids.dtype))
