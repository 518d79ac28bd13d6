"""The arrays that the backward pass does not build."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.arrays import expand
from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import on_every_device, partitioned, vary_like
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.interpreter import Symbolic, built, conform, plain_step
from jaxonehot._jaxpr.rebuilding import Sums
from jaxonehot._kernels import Contribution
from jaxonehot._rowsparse import Layout, RowSparse

Parts = tuple[Contribution, ...]


@dataclasses.dataclass(frozen=True)
class SumOfRows(Symbolic):
    """A table-shaped cotangent. A cast changes `aval` alone, so its rows are rounded only once."""

    parts: Parts
    aval: Any
    axes: tuple[int, ...] = (0,)
    """The index axes of all the parts."""

    is_sum = True

    def as_row_sparse(self) -> RowSparse:
        return RowSparse._of(self.parts, self.aval.shape, self.aval.dtype, axes=self.axes)

    def build(self) -> Array:
        return conform(self.as_row_sparse().todense(), self.aval)


def parts_of(value: Any, axes: tuple[int, ...]) -> Parts:
    """The parts of a value that is known to be sparse. If it is an array, it is all zeros.

    They are given the index `axes`, which include their own.
    """
    if not isinstance(value, SumOfRows):
        return ()
    if value.axes == axes or not value.parts:
        return value.parts
    layout = Layout(value.aval.shape, value.axes)
    return replicated(lambda parts: layout.refined(parts, layout.with_axes(axes)), value.parts)


def replicated(fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(*args)` on any mesh, with all of the result on every device.

    Every device gets all the ids and rows, which is all that the devices need exchange.
    """
    return on_every_device(partitioned(fun, *args, out_specs=jax.P))


@dataclasses.dataclass(frozen=True)
class RowSums(Sums):
    """How a `SumOfRows` with these index `axes` leaves a branch, a loop or a `shard_map`."""

    axes: tuple[int, ...]

    def terms(self, value: Any) -> Parts:
        return parts_of(value, self.axes)

    def value(self, terms: Parts, aval: Any) -> SumOfRows:
        return SumOfRows(tuple(terms), aval, self.axes)

    def nothing(self, layout: Parts, aval: Any) -> Parts:
        def full(like: Any, fill: int = 0) -> Array:
            return conform(jnp.full(like.shape, fill, like.dtype), like)

        no_id = Layout(aval.shape, self.axes).height
        return tuple(
            jax.tree.map(full, part)._replace(ids=full(part.ids, no_id)) for part in layout
        )

    def of_stack(self, stacked: Parts) -> Parts:
        return tuple(part.summed() for part in stacked)

    def of_block(self, value: SumOfRows, axes: Any) -> Parts:
        block_height = value.aval.shape[0]
        height = block_height * lax.axis_size(axes)
        number = lax.axis_index(axes)
        first_row = number.astype(id_dtype(height)) * block_height
        parts = []
        for part in value.parts:
            ids = jnp.where(part.ids < block_height, part.ids + first_row, height)
            parts.append(part.as_block(number)._replace(ids=ids))
        return vary_like(tuple(parts), parts)

    def on_every_device(self, terms: Parts) -> Parts:
        if not terms:
            return terms
        return replicated(lambda parts: parts, terms)


@dataclasses.dataclass(frozen=True)
class Repeated(Symbolic):
    """The array `base * scale`, where both have its rank but some axes of size 1.

    The gradient of `table[ids].sum(1)` repeats one row for all the ids of a bag. Kept like this,
    that row is stored once.
    """

    base: Array
    scale: Array | None
    dense: Callable[[], Array]

    def build(self) -> Array:
        return self.dense()


def as_repeated(eqn: Eqn, args: list[Any]) -> Repeated | None:
    """The result of `eqn`, if it is a broadcast or a broadcast's product with weights."""
    name = eqn.primitive.name
    dense = lambda: plain_step(eqn, args)[0]
    is_unscaled = lambda x: isinstance(x, Repeated) and x.scale is None

    if name == "broadcast_in_dim":
        source = args[0].base if is_unscaled(args[0]) else built(args[0])
        old_axes = tuple(eqn.params["broadcast_dimensions"])
        new_axes = [axis for axis in range(eqn.outvars[0].aval.ndim) if axis not in old_axes]
        return Repeated(lax.expand_dims(source, new_axes), None, dense)

    if name == "mul" and len({var.aval.dtype for var in (*eqn.invars, *eqn.outvars)}) == 1:
        for one, other in (args, args[::-1]):
            if is_unscaled(one) and not isinstance(other, SumOfRows):
                scale = expand(jnp.asarray(built(other)), eqn.outvars[0].aval.ndim)
                return Repeated(one.base, scale, dense)
    return None
