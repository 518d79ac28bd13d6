"""Running a normal form, with its lookups handed to the kernels.

XLA computes `(weights * table[ids]).sum(1)` by storing a row for each id, where the pooling kernel
stores none. So the kernel gives the value, by `with_value`. The original equations still run and
give the derivative, in the form that the backward rules know. Their own results are then unused,
and XLA removes them. That also keeps it from converting a whole bfloat16 table, as some versions
do for a lookup inside a loop.

In a table that is split between devices, a large lookup is sent to the owners of its rows instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxonehot._core.arrays import expand, wide_dtype
from jaxonehot._core.derivatives import with_value
from jaxonehot._core.ids import checked_p
from jaxonehot._core.sharding import Axes, owners_of, partitioned
from jaxonehot._core.trees import is_tracer
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.analysis import KEEPING_VALUES
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.gather_spec import gather_spec_of, ids_shape, indices_of, reads_whole_rows
from jaxonehot._jaxpr.interpreter import Symbolic, all_built, built, interpret, plain_step
from jaxonehot._jaxpr.rebuilding import can_rebuild, rebuild
from jaxonehot._kernels import (
    Entries,
    beats_a_gather,
    is_worth_exchanging,
    pool,
    pool_p,
    read_rows,
    split_operands,
)

_READS = ("gather", "dynamic_slice")


class _WeightedLookup(NamedTuple):
    """A value that is `weights * table[ids]`. None of these arrays has a derivative."""

    table: Array
    ids: Array
    """Rows of the table, or its height where the gather gives `fill` instead."""
    fill: Any
    weights: Array | None = None


def run(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`."""
    if compat.is_staged() and has_split_rows(program):
        return run_on_owners(program, args)
    lookups: dict[Any, _WeightedLookup] = {}

    def step(eqn: Eqn, operands: list[Any]) -> Sequence[Any]:
        if read := _read_for_the_kernels(eqn):
            lookup = lookups[eqn.outvars[0]] = _lookup_made_by(eqn, read, operands)
            return [with_value(eager_step(eqn, operands)[0], _rows(lookup))]
        if _holds_a_lookup(eqn):
            return rebuild(eqn, operands, lambda _, body, inputs: run(body, inputs))

        # Follow each lookup through its weights and casts, until a sum makes bags of it.
        results = eager_step(eqn, operands)
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, Literal) or atom not in lookups:
                continue
            if _sums_rows(eqn, lookups[atom]):
                sums = _sums(lookups[atom], eqn.params["axes"])
                return [with_value(results[0], sums.astype(results[0].dtype))]
            if changed := _lookup_after(eqn, operands, position, lookups[atom]):
                lookups[eqn.outvars[0]] = changed
        return results

    return interpret(program, args, step if compat.is_staged() else eager_step)


# Recognising lookups.


def _read_for_the_kernels(eqn: Eqn) -> Eqn | None:
    """The equation with which `eqn` looks rows up, if the kernels would do that sooner."""
    read = _read_of_first_operand(eqn)
    if read is None or not reads_whole_rows(read) or read.invars[1].aval.dtype != jnp.int32:
        return None
    aval = read.invars[0].aval
    table: Any = jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=aval.sharding)
    num_ids = math.prod(ids_shape(read))
    return read if beats_a_gather(table, num_ids) else None


def _holds_a_lookup(eqn: Eqn) -> bool:
    """Whether a call, a branch or a loop is worth rebuilding. A `shard_map` is left as it is."""
    if not can_rebuild(eqn) or eqn.primitive.name == "shard_map":
        return False
    inner = (each for body in compat.bodies(eqn) for each in body.eqns)
    return any(_read_for_the_kernels(each) or _holds_a_lookup(each) for each in inner)


def _lookup_made_by(eqn: Eqn, read: Eqn, operands: list[Any]) -> _WeightedLookup:
    table, *starts = operands
    if read is not eqn:
        # The read is inside a call, whose body first computes the indices.
        starts = interpret(compat.bodies(eqn)[0]._replace(outvars=read.invars[1:]), operands)
    fills = read.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    fill = read.params["fill_value"] if fills else None
    return _WeightedLookup(lax.stop_gradient(table), ids_of(read, [table, *starts]), fill)


def _read_of_first_operand(eqn: Eqn) -> Eqn | None:
    """`eqn` if it is a read, or the read that it ends in if it is a call, as `jnp.take` is."""
    if eqn.primitive.name in _READS:
        return eqn
    if eqn.primitive.name not in compat.CALLS or eqn.effects:
        return None
    (body,) = compat.bodies(eqn)
    if not body.eqns or not body.invars or list(body.outvars) != list(body.eqns[-1].outvars):
        return None
    last = body.eqns[-1]
    is_such_a_read = last.primitive.name in _READS and last.invars[0] is body.invars[0]
    return last if is_such_a_read else None


def _lookup_after(
    eqn: Eqn, operands: list[Any], position: int, lookup: _WeightedLookup
) -> _WeightedLookup | None:
    """What `eqn` makes of a lookup, if it only squeezes it, widens it or weights each row."""
    if eqn.primitive.name == "squeeze" and _are_of_ids(eqn.params["dimensions"], lookup):
        squeezed = lambda per_id: lax.squeeze(per_id, eqn.params["dimensions"])
        ids, weights = jax.tree.map(squeezed, (lookup.ids, lookup.weights))
        return lookup._replace(ids=ids, weights=weights)

    before = eqn.invars[position].aval
    after = eqn.outvars[0].aval if eqn.outvars else None
    if after is None or getattr(after, "dtype", None) != wide_dtype(lookup.table.dtype):
        return None
    if eqn.primitive.name == "convert_element_type":
        return lookup
    if eqn.primitive.name != "mul" or lookup.weights is not None or before.shape != after.shape:
        return None

    factor = jnp.asarray(operands[1 - position])
    # A weight is one number for each id, and not one for each entry of its row.
    if math.prod(factor.shape[lookup.ids.ndim :]) != 1:
        return None
    weights = lax.stop_gradient(factor).astype(after.dtype)
    weights = weights.reshape(weights.shape[: lookup.ids.ndim])
    return lookup._replace(weights=jnp.broadcast_to(weights, lookup.ids.shape))


def _sums_rows(eqn: Eqn, lookup: _WeightedLookup) -> bool:
    return eqn.primitive.name == "reduce_sum" and _are_of_ids(eqn.params["axes"], lookup)


def _are_of_ids(axes: Sequence[int], lookup: _WeightedLookup) -> bool:
    return max(axes, default=lookup.ids.ndim) < lookup.ids.ndim


# Computing them.


def _rows(lookup: _WeightedLookup) -> Array:
    """The value of a lookup without weights."""
    rows = read_rows(lookup.table, lookup.ids)
    if lookup.fill is None:
        return rows
    is_row = expand(lookup.ids < len(lookup.table), rows.ndim)
    return jnp.where(is_row, rows, jnp.asarray(lookup.fill, rows.dtype))


def _sums(lookup: _WeightedLookup, axes: Sequence[int]) -> Array:
    """The value of a lookup that is summed over some `axes` of its ids."""

    def in_bags(per_id: Array) -> Array:
        kept = per_id.ndim - len(axes)
        return lax.collapse(jnp.moveaxis(per_id, axes, range(kept, per_id.ndim)), kept)

    entries = jax.tree.map(in_bags, Entries(lookup.ids, lookup.weights))
    sums = pool(lookup.table, entries)
    if lookup.fill is None:
        return sums
    # The fill is often NaN. Unless an id is out of range it must meet no arithmetic, or `checkify`
    # would report it.
    fill = jnp.asarray(lookup.fill, lookup.table.dtype).astype(sums.dtype)
    is_row = entries.ids < len(lookup.table)
    missing = jnp.where(is_row, 0, fill)
    if entries.weights is not None:
        missing *= jnp.where(is_row, 0, entries.weights)
    return sums + expand(missing.sum(-1), sums.ndim)


# Lookups in a split table. Only an Explicit mesh shows who owns its rows, and `data_parallel` and
# our own functions make the mesh Auto. So a table is followed from where its type shows its owners
# to where it is looked up.

KEEPS_ROWS = (*KEEPING_VALUES, *compat.PLACEMENTS)
"""Primitives that stand between a table and its lookup, and leave each row where it is."""

PoolFrom = Callable[[Any, Entries, int | None], Array]
"""From a table, some bags and the `num_bags` of ragged ones, their sums."""


class _SplitArray(Symbolic):
    """An array and its `owners`, which its type does not show on an Auto mesh."""

    def __init__(self, array: Array, owners: Axes) -> None:
        self.array = array
        self.owners = owners

    def build(self) -> Array:
        return self.array


def has_split_rows(program: Program) -> bool:
    atoms = (atom for eqn in program.eqns for atom in eqn.invars)
    return any(isinstance(x.aval, jax.core.ShapedArray) and owners_of(x.aval) for x in atoms)


def run_on_owners(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, in which some table is split between devices."""
    return all_built(interpret(program, args, _step))


def _step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """The handler of `run_on_owners`."""
    all_owners = [_owners(atom, arg) for atom, arg in zip(eqn.invars, args, strict=True)]
    if any(all_owners) and can_rebuild(eqn) and eqn.primitive.name != "shard_map":
        return rebuild(eqn, args, lambda _, body, inputs: interpret(body, inputs, _step))
    owners = all_owners[0] if all_owners else ()
    if not owners:
        return eager_step(eqn, args)

    if not is_for_owners(eqn, owners):
        results = eager_step(eqn, args)
        if eqn.primitive.name in KEEPS_ROWS and not eqn.outvars[0].aval.sharding.mesh.explicit_axes:
            return [_SplitArray(results[0], owners)]
        return results
    if eqn.primitive is pool_p:
        return compat.bind(eqn, all_built(args), owners=owners)

    # The gather still gives the derivative, in the form in which the backward rules know it.
    from_owners = lambda table, entries, num_bags: pool(table, entries, num_bags, owners=owners)
    rows = looked_up(eqn, lax.stop_gradient(built(args[0])), args[1:], from_owners)
    return [with_value(plain_step(eqn, args)[0], rows)]


def _owners(atom: Any, value: Any) -> Axes:
    if isinstance(value, _SplitArray):
        return value.owners
    return owners_of(atom.aval) if isinstance(atom.aval, jax.core.ShapedArray) else ()


def takes_whole_rows(eqn: Eqn) -> bool:
    """Whether `eqn` pools or gathers whole rows of one table."""
    if eqn.primitive is pool_p:
        return not eqn.params["mapped"]
    return eqn.primitive.name == "gather" and eqn.invars[0].aval.ndim > 0 and reads_whole_rows(eqn)


def ids_of(read: Eqn, operands: Sequence[Any]) -> Array:
    """The rows that a read of whole rows takes, with the table's height where it gives its fill."""
    height = read.invars[0].aval.shape[0]
    ids = indices_of(read, operands)[..., 0].reshape(ids_shape(read))
    clipped = jnp.clip(ids, 0, height - 1)
    if read.params.get("mode") != lax.GatherScatterMode.FILL_OR_DROP:
        return clipped
    return jnp.where(ids == clipped, ids, height)


def is_for_owners(eqn: Eqn, owners: Axes) -> bool:
    """Whether `eqn` looks up whole rows of floats, and so many that their ids are best sent."""
    if not takes_whole_rows(eqn):
        return False
    num_ids = eqn.invars[1].aval.size if eqn.primitive is pool_p else math.prod(ids_shape(eqn))
    table = eqn.invars[0].aval
    if not (jnp.issubdtype(table.dtype, jnp.inexact) and table.size):
        return False
    return is_worth_exchanging(num_ids, table.shape[0], owners, table.sharding.mesh)


def looked_up(eqn: Eqn, table: Any, others: Sequence[Any], pool_from: PoolFrom) -> Array:
    """The result of a lookup that `is_for_owners`, by `pool_from`. `table` is a pytree."""
    result = eqn.outvars[0].aval

    def of_bags(table: Any, *others: Array) -> Array:
        return pool_from(*split_operands([table, *others], eqn.params), eqn.params["num_bags"])

    def of_ids(table: Any, indices: Array) -> Array:
        windows = gather_spec_of(eqn)
        assert windows is not None
        starts, is_in_bounds = windows.starts(indices)
        rows = pool_from(table, Entries(starts[0][..., None]), None).astype(result.dtype)
        if windows.mode == lax.GatherScatterMode.FILL_OR_DROP:
            fill = jnp.asarray(eqn.params["fill_value"], result.dtype)
            rows = jnp.where(expand(is_in_bounds, rows.ndim), rows, fill)
        return rows.reshape(result.shape)

    mesh = eqn.invars[0].aval.sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            table = jax.sharding.reshard(table, jax.NamedSharding(mesh, jax.P()))
        operands = table, *map(jnp.asarray, all_built(others))
        fun = of_bags if eqn.primitive is pool_p else of_ids
        return partitioned(fun, *operands, out_specs=lambda: result.sharding.spec)


# What acts at once when a loss is replayed outside `jit`: moves, and checks of ids.


def eager_step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """`plain_step`, except where the equation was staged and would have done more if it had run."""
    if eqn.primitive is checked_p and not compat.is_staged():
        args = all_built(args)
        if not any(map(is_tracer, args)):
            # The ids are known after all, so a bad one raises.
            interpret(compat.bodies(eqn)[0], args, _raising_step)
    if eqn.primitive.name == "device_put":
        # Called anew, a move notes where its array is now, and sends the gradient back there.
        return list(map(jax.device_put, all_built(args), eqn.params["devices"]))
    return plain_step(eqn, args)


def _raising_step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    """A `checkify.debug_check` does nothing outside `checkify`, so it becomes a plain check."""
    if eqn.primitive.name == "check":
        return compat.bind(eqn, args, debug=False)
    return plain_step(eqn, args)
