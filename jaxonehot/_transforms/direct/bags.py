"""The pass that follows a one-hot, however it is spelled, to a product, and makes that a lookup.

The operations that make the dense array are held back. They run only if something else needs it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxonehot._encoding import MultiHot
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import built, conform, interpret, plain_step
from jaxonehot._jaxpr.rebuilding import can_rebuild
from jaxonehot._transforms.direct.hot import Hot
from jaxonehot._transforms.direct.hot_rules import RULES
from jaxonehot._transforms.direct.hot_sources import SOURCES
from jaxonehot._transforms.direct.known import ON_THE_HOST, Plain, may_be_known
from jaxonehot._transforms.direct.pending import Application, Pending, can_wait, entered, slicer_of
from jaxonehot._transforms.direct.sparse_products import SPARSE_PRODUCTS, sparse_product


class _Unbuilt(Pending):
    """An array that is also known as a `Hot`."""

    def __init__(self, application: Application, number: int, hot: Hot) -> None:
        super().__init__(application, number)
        self.hot = hot

    @property
    def slicer(self) -> Callable[[Array], Any] | None:  # type: ignore[override]
        return slicer_of(self, _step) if self.hot.class_axis else None


def rewrite(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, some of them still unbuilt."""
    return interpret(program, args, _step)


def has_work(program: Program) -> bool:
    """Whether any equation of `program` may make a one-hot."""
    return any(map(_may_make_one_hot, program.eqns))


def _may_make_one_hot(eqn: Eqn) -> bool:
    if can_rebuild(eqn):
        return any(map(has_work, compat.bodies(eqn)))
    return eqn.primitive.name in (*SOURCES, *SPARSE_PRODUCTS)


def _step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    hots = [arg.hot if isinstance(arg, _Unbuilt) else None for arg in args]
    if can_rebuild(eqn) and (any(hots) or _may_make_one_hot(eqn)):
        return entered(eqn, args, _step)
    if not can_wait(eqn, args):
        return plain_step(eqn, args)
    if name in SPARSE_PRODUCTS:
        return sparse_product(eqn, args)
    if name == "dot_general":
        return _dot(eqn, args, hots) or plain_step(eqn, args)

    results: Sequence[Any] | None = None
    if any(hots) and name in RULES:
        results = RULES[name](eqn, args, hots)
    elif name in SOURCES and (hot := SOURCES[name](eqn, args)):
        results = [hot]
    if results is not None:
        results = [x.with_wrapped_sums() if isinstance(x, Hot) else x for x in results]
    if results is not None and not any(x is None for x in results):
        application = Application(eqn, args)
        return [
            _Unbuilt(application, number, x) if isinstance(x, Hot) else conform(x, var.aval)
            for number, (x, var) in enumerate(zip(results, eqn.outvars, strict=True))
        ]

    is_constant = name in ON_THE_HOST and all(map(may_be_known, args))
    if is_constant or name in ("iota", "broadcast_in_dim", "concatenate"):
        return [Plain(Application(eqn, args))]
    return plain_step(eqn, args)


def _dot(eqn: Eqn, args: list[Any], hots: list[Hot | None]) -> list[Array] | None:
    """A product that sums over the classes. Along its other paired axes, tables are stacked."""
    aval = eqn.outvars[0].aval
    contracted, batched = eqn.params["dimension_numbers"]
    for side, hot in enumerate(hots):
        if hot and hot.class_axis in contracted[side] and not hot.background:
            break
    else:
        return None
    if not jnp.issubdtype(aval.dtype, jnp.inexact):
        return None

    partners = dict(zip(batched[side], batched[1 - side], strict=True))
    partners.update(zip(contracted[side], contracted[1 - side], strict=True))
    row_axis = partners.pop(hot.class_axis)
    stacked = len(partners)
    table = jnp.asarray(built(args[1 - side]))
    table = jnp.moveaxis(table, [*partners.values(), row_axis], range(stacked + 1))
    width = math.prod(table.shape[stacked + 1 :])
    table = table.reshape(*table.shape[: stacked + 1], width).astype(aval.dtype)

    hot = hot.spread(eqn.invars[side].aval.shape)
    in_bags = [axis - (axis > hot.class_axis) for axis in partners]
    ids, values = (jnp.moveaxis(x, in_bags, range(stacked)) for x in (hot.ids, hot.values))

    def times(ids: Array, values: Array, table: Array) -> Array:
        return _times(hot._replace(ids=ids, values=values), table, eqn.params["precision"])

    for _ in range(stacked):
        times = jax.vmap(times)
    num_batched = len(batched[side])
    product = times(ids, values.astype(aval.dtype), table).sum(tuple(range(num_batched, stacked)))
    if side:
        product = jnp.moveaxis(product, -1, num_batched)  # The left operand's free axes come first.
    return [conform(product.reshape(aval.shape), aval)]


def _times(hot: Hot, table: Array, precision: Any) -> Array:
    """Bags that are `spread`, times a matrix."""
    is_looked_up = np.ones(hot.width, bool)
    terms = []
    for first_entry, first_class, size in hot.blocks:
        is_looked_up[first_entry : first_entry + size] = False
        numbers = hot.values[..., first_entry : first_entry + size]
        rows = table[first_class : first_class + size]
        terms.append(jnp.matmul(numbers, rows, precision=precision))
    ids, values = (x[..., is_looked_up] if terms else x for x in (hot.ids, hot.values))
    return sum(terms, MultiHot(ids, len(table), values, check=False) @ table)
