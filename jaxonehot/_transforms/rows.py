"""The symbolic values of the backward pass, and the rule for each primitive that keeps rows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot import _kernels
from jaxonehot._core.arrays import expand
from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import on_every_device, partitioned, vary_over
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import Symbolic, built, conform, plain_step
from jaxonehot._kernels import Contribution
from jaxonehot._rowsparse import RowSparse
from jaxonehot._transforms.facts import UNCHANGED
from jaxonehot._transforms.windows import Windows, indices_of, windows_of

Parts = tuple[Contribution, ...]


@dataclasses.dataclass(frozen=True)
class Sparse(Symbolic):
    """A table-shaped sum of rows. A cast changes `aval` alone, so rows are rounded only once."""

    parts: Parts
    aval: Any

    def finished(self) -> RowSparse:
        return RowSparse._of(self.parts, self.aval.shape, self.aval.dtype)

    def build(self) -> Array:
        return conform(self.finished().todense(), self.aval)


@dataclasses.dataclass(frozen=True)
class Spread(Symbolic):
    """`base * scale`, both of the full rank but with axes of size 1: the gradient of a sum."""

    base: Array
    scale: Array | None
    dense: Callable[[], Array]

    def build(self) -> Array:
        return self.dense()


def spread(eqn: Eqn, args: list[Any]) -> Spread | None:
    """Keep a broadcast, and its product with weights, from being spelled out for each id."""
    name = eqn.primitive.name
    if name not in ("broadcast_in_dim", "mul"):
        return None
    aval = eqn.outvars[0].aval
    dense = lambda: plain_step(eqn, args)[0]
    if name == "broadcast_in_dim":
        source, places = args[0], tuple(eqn.params["broadcast_dimensions"])
        new = [axis for axis in range(aval.ndim) if axis not in places]
        if isinstance(source, Spread) and source.scale is None:
            return Spread(lax.expand_dims(source.base, new), None, dense)
        return Spread(lax.expand_dims(built(source), new), None, dense)
    if eqn.invars[0].aval.dtype == eqn.invars[1].aval.dtype == aval.dtype:
        for one, other in (args, args[::-1]):
            if isinstance(one, Spread) and one.scale is None and not isinstance(other, Sparse):
                scale = jnp.asarray(built(other))
                return Spread(one.base, expand(scale, aval.ndim), dense)
    return None


def _on_any_mesh(fun: Callable[..., Any], *args: Any) -> Any:
    """Every device gets all the ids and rows, which is all that the devices need exchange."""
    return on_every_device(partitioned(fun, *args, out_specs=jax.P))


def replicated(parts: Parts) -> Parts:
    return _on_any_mesh(lambda parts: parts, parts) if parts else parts


def _window_rows(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    windows = windows_of(eqn)
    assert windows is not None
    position = {"scatter-add": 2, "dynamic_update_slice": 1, "pad": 0}[eqn.primitive.name]
    updates, shape = args[position], eqn.invars[position].aval.shape
    indices = indices_of(
        eqn, [None if i in (0, position) else built(x) for i, x in enumerate(args)]
    )
    if windows.sizes[1:] != windows.shape[1:]:
        part = _on_any_mesh(lambda *xs: _partial_rows(windows, *xs), indices, built(updates))
        return (*carried[0], part)
    base, scale = _factors(windows, updates)
    part = _on_any_mesh(lambda *xs: _whole_rows(windows, shape, *xs), indices, base, scale)
    return (*carried[0], part)


def _factors(windows: Windows, updates: Any) -> tuple[Array, Array | None]:
    if isinstance(updates, Spread):
        scale = updates.scale
        if scale is None or all(scale.shape[axis] == 1 for axis in windows.numbers.offset_dims):
            return updates.base, scale
    return jnp.asarray(built(updates)), None


def _ids(windows: Windows, columns: list[Array], counts: Array) -> Array:
    return jnp.where(counts[..., None], windows.rows(columns), windows.shape[0])


def _whole_rows(
    windows: Windows, shape: tuple[int, ...], indices: Array, base: Array, scale: Array | None
) -> Contribution:
    """The updates of `shape` are `base * scale`. Axes that `base` is constant along form bags."""
    window = list(windows.numbers.offset_dims)
    batch = [axis for axis in range(len(shape)) if axis not in window]
    inner = [axis for axis in batch if base.shape[axis] < shape[axis] and windows.sizes[0] == 1]
    outer = [axis for axis in batch if axis not in inner]
    size = math.prod(shape[a] for a in outer) * windows.sizes[0], math.prod(shape[a] for a in inner)
    order = [batch.index(axis) for axis in outer + inner]

    def in_bags(x: Array) -> Array:
        return x.transpose(*order, len(order)).reshape(size)

    ids = _ids(windows, *windows.starts(indices))
    if scale is not None:
        scale = in_bags(jnp.broadcast_to(lax.squeeze(scale, window)[..., None], ids.shape))
    rows = jnp.broadcast_to(base, [1 if a in inner else n for a, n in enumerate(shape)])
    rows = rows.transpose(outer + inner + window).reshape(size[0], *windows.shape[1:])
    return Contribution(in_bags(ids), rows, scale)


def _partial_rows(windows: Windows, indices: Array, updates: Array) -> Contribution:
    """Windows that cover part of a row: scatter them into rows of their own, or into the table."""
    columns, counts = windows.starts(indices)
    ids, height = _ids(windows, columns, counts).ravel(), windows.shape[0]
    if ids.size <= height:
        indices = windows.in_own_rows(columns, counts)
    else:
        ids = _kernels.write_rows(jnp.full(height, height, ids.dtype), ids, ids)
    zeros = jnp.zeros((ids.size, *windows.shape[1:]), wide_dtype(updates.dtype))
    numbers = lax.ScatterDimensionNumbers(*windows.numbers)
    updates = updates.astype(zeros.dtype)
    return Contribution.of(
        ids, lax.scatter_add(zeros, indices, updates, numbers, mode=windows.mode)
    )


def _elementwise(parts: Parts, other: Any, combine: Callable[[Array, Array], Array]) -> Parts:
    """`combine(rows, other)`, where `other` broadcasts against the table."""

    def one(part: Contribution, other: Array) -> Contribution:
        part = part.astype(wide_dtype(part.rows.dtype))
        if other.shape[:1] in ((), (1,)):
            return part._replace(rows=combine(part.rows, other))
        return Contribution.of(
            part.ids, combine(part.row_per_id(), _kernels.read_rows_clipped(other, part.ids))
        )

    return tuple(_on_any_mesh(one, part, jnp.asarray(built(other))) for part in parts)


def _mul(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    is_first = isinstance(args[0], Sparse) and args[0].parts is carried[0]
    return _elementwise(carried[0], args[1 if is_first else 0], jnp.multiply)


def _select(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    def case(number: int) -> Parts:
        keep = lambda rows, which: jnp.where(which == number, rows, 0)
        return _elementwise(carried[number], args[0], keep)

    return sum(map(case, range(len(carried))), ())


def _each_row(fun: Callable[[Array], Array]) -> Callable[..., Parts]:
    return lambda eqn, args, carried: tuple(
        Contribution.of(p.ids, fun(p.row_per_id())) for p in carried[0]
    )


def _reshape(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    row = eqn.outvars[0].aval.shape[1:]
    return tuple(part._replace(rows=part.rows.reshape(len(part.rows), *row)) for part in carried[0])


def _unchanged(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if jnp.issubdtype(before.dtype, jnp.complexfloating) > jnp.issubdtype(
        after.dtype, jnp.complexfloating
    ):
        return _each_row(jnp.real)(eqn, args, carried)
    if before.sharding.mesh != after.sharding.mesh and not after.sharding.mesh.empty:
        return jax.sharding.reshard(carried[0], jax.NamedSharding(after.sharding.mesh, jax.P()))
    return carried[0]


def _psum(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    """A sum over devices joins their ids and rows."""
    axes = tuple(eqn.params["axes"])
    parts = tuple(part.as_block(lax.axis_index(axes)) for part in carried[0])
    if eqn.primitive.name == "psum":
        return lax.all_gather(parts, axes, tiled=True)
    return lax.all_gather(vary_over(parts, frozenset(axes)), axes, tiled=True, to="invarying")


def _unpool(eqn: Eqn, args: list[Any], carried: list[Parts]) -> Parts:
    rows, entries = _kernels.split_operands([jnp.asarray(built(x)) for x in args], eqn.params)
    return (_on_any_mesh(Contribution.of_bags, entries, rows),)


def offset_by_shard(value: Sparse, axes: Any) -> Parts:
    """The parts of one device's block of a table that is split over `axes`, with global ids."""
    local = value.aval.shape[0]
    height = local * lax.axis_size(axes)
    first = lax.axis_index(axes).astype(id_dtype(height)) * local
    blocks = (part.as_block(lax.axis_index(axes)) for part in value.parts)
    return tuple(p._replace(ids=jnp.where(p.ids < local, p.ids + first, height)) for p in blocks)


def apply(eqn: Eqn, args: list[Any], carriers: Sequence[int]) -> Sparse:
    """The result of `eqn`, whose operands at `carriers` are `Sparse`, or zero."""
    carried = [args[p].parts if isinstance(args[p], Sparse) else () for p in carriers]
    return Sparse(_RULES[eqn.primitive.name](eqn, args, carried), eqn.outvars[0].aval)


_RULES: dict[str, Callable[[Eqn, list[Any], list[Parts]], Parts]] = {
    **dict.fromkeys(UNCHANGED, _unchanged),
    **dict.fromkeys(["add_any", "add"], lambda eqn, args, carried: sum(carried, ())),
    **dict.fromkeys(["scatter-add", "dynamic_update_slice", "pad"], _window_rows),
    **dict.fromkeys(["psum", "psum_invariant"], _psum),
    "neg": lambda eqn, args, carried: _elementwise(carried[0], -1, jnp.multiply),
    _kernels.unpool_p.name: _unpool,
    "real": _each_row(jnp.real),
    "conj": _each_row(jnp.conj),
    "mul": _mul,
    "div": lambda eqn, args, carried: _elementwise(carried[0], args[1], jnp.divide),
    "select_n": _select,
    "reshape": _reshape,
}
