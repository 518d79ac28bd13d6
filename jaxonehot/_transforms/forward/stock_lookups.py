"""The pass that lets the kernels compute `table[ids]` and `(weights * table[ids]).sum(1)`.

It changes values only in how they are computed. Each equation still runs, and gives the derivative
as before. Its own result is then unused, so XLA never stores a row for each id.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxonehot._core.arrays import expand
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import interpret
from jaxonehot._kernels import Entries, beats_a_gather, pool, read_rows
from jaxonehot._transforms.forward.eager import eager_step


class _Lookup(NamedTuple):
    """A value that is `weights * table[ids]`. None of these arrays has a derivative."""

    table: Array
    ids: Array
    """Rows of the table, or its height where the gather gives `fill` instead."""
    fill: Any
    weights: Array | None = None


def rewrite(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`."""
    lookups: dict[Any, _Lookup] = {}

    def step(eqn: Eqn, operands: list[Any]) -> Sequence[Any]:
        results = eager_step(eqn, operands)
        if lookup := _lookup_made_by(eqn, operands):
            lookups[eqn.outvars[0]] = lookup
            return [_with_value(results[0], _rows(lookup))]

        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, Literal) or atom not in lookups:
                continue
            if _sums_rows(eqn, lookups[atom]):
                sums = _sums(lookups[atom], eqn.params["axes"])
                return [_with_value(results[0], sums.astype(results[0].dtype))]
            if lookup := _lookup_after(eqn, operands, position, lookups[atom]):
                lookups[eqn.outvars[0]] = lookup
        return results

    return interpret(program, args, step if compat.is_staged() else eager_step)


@jax.custom_jvp
def _with_value(original: Array, value: Array) -> Array:
    """`value`, with the derivative of `original`, which it equals."""
    return value


@_with_value.defjvp
def _with_value_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _with_value(*primals), tangents[0]


# Recognising lookups.


def _lookup_made_by(eqn: Eqn, operands: list[Any]) -> _Lookup | None:
    gather = _gather_of_first_operand(eqn)
    if gather is None or not _reads_whole_rows(gather):
        return None
    table = operands[0]
    if not beats_a_gather(table, gather.invars[1].aval.size):
        return None

    if gather is eqn:
        indices = operands[1]
    else:
        (indices,) = interpret(compat.bodies(eqn)[0]._replace(outvars=gather.invars[1:]), operands)
    ids = jnp.asarray(indices)[..., 0]
    clipped = jnp.clip(ids, 0, len(table) - 1)
    if gather.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _Lookup(lax.stop_gradient(table), clipped, fill=None)
    ids = jnp.where(ids == clipped, ids, len(table))
    return _Lookup(lax.stop_gradient(table), ids, gather.params["fill_value"])


def _gather_of_first_operand(eqn: Eqn) -> Eqn | None:
    """`eqn` if it is a gather, or the gather that it ends in if it is a call, as `jnp.take` is."""
    if eqn.primitive.name == "gather":
        return eqn
    if eqn.primitive.name not in compat.CALLS or eqn.effects:
        return None
    (body,) = compat.bodies(eqn)
    if not body.eqns or not body.invars or list(body.outvars) != list(body.eqns[-1].outvars):
        return None
    last = body.eqns[-1]
    is_such_a_gather = last.primitive.name == "gather" and last.invars[0] is body.invars[0]
    return last if is_such_a_gather else None


def _reads_whole_rows(gather: Eqn) -> bool:
    table, indices = (atom.aval for atom in gather.invars)
    row_axes = tuple(range(indices.ndim - 1, gather.outvars[0].aval.ndim))
    is_plain = gather.params["dimension_numbers"] == lax.GatherDimensionNumbers(
        row_axes, (0,), (0,)
    )
    takes_all_of_a_row = tuple(gather.params["slice_sizes"][1:]) == table.shape[1:]
    return is_plain and takes_all_of_a_row and indices.dtype == jnp.int32


def _lookup_after(eqn: Eqn, operands: list[Any], position: int, lookup: _Lookup) -> _Lookup | None:
    """What `eqn` makes of a lookup, if it only widens it or gives each row a weight."""
    before = eqn.invars[position].aval
    after = eqn.outvars[0].aval if eqn.outvars else None
    if after is None or getattr(after, "dtype", None) != wide_dtype(lookup.table.dtype):
        return None
    if eqn.primitive.name == "convert_element_type":
        return lookup
    if eqn.primitive.name != "mul" or lookup.weights is not None or before.shape != after.shape:
        return None

    factor = jnp.asarray(operands[1 - position])
    if math.prod(factor.shape[lookup.ids.ndim :]) != 1:
        return None
    weights = lax.stop_gradient(factor).astype(after.dtype)
    weights = weights.reshape(weights.shape[: lookup.ids.ndim])
    return lookup._replace(weights=jnp.broadcast_to(weights, lookup.ids.shape))


def _sums_rows(eqn: Eqn, lookup: _Lookup) -> bool:
    if eqn.primitive.name != "reduce_sum":
        return False
    return max(eqn.params["axes"], default=lookup.ids.ndim) < lookup.ids.ndim


# Computing them.


def _rows(lookup: _Lookup) -> Array:
    rows = read_rows(lookup.table, lookup.ids)
    if lookup.fill is None:
        return rows
    is_row = expand(lookup.ids < len(lookup.table), rows.ndim)
    return jnp.where(is_row, rows, jnp.asarray(lookup.fill, rows.dtype))


def _sums(lookup: _Lookup, axes: Sequence[int]) -> Array:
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
