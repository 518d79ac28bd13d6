"""The pass that turns a product with a one-hot matrix into a lookup.

An operation that leaves the class axis alone commutes with the product. So a matrix is known by
what it gives when multiplied with a table, and each such operation is applied to that instead.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive

from jaxonehot._core.ids import PAD, id_dtype
from jaxonehot._encoding import OneHot
from jaxonehot._encoding.tag import tag_p
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import Symbolic, built, conform, interpret, plain_step
from jaxonehot._transforms.control_flow import ENTER

_one_hot_p = Primitive("one_hot")
"""Stands for the equations of `jax.nn.one_hot` while this pass runs; it is never bound."""


@dataclasses.dataclass(frozen=True)
class Hot(Symbolic):
    """A one-hot or multi-hot matrix, with its classes on `axis`."""

    times: Callable[[Array], Array]
    """Its product with a matrix `(classes, width)`, with the width where the classes were."""
    dense: Callable[[], Array]
    axis: int
    slicer: Callable[[Array], "Hot"] | None = None
    """Gives one entry of axis 0, for `scan`."""

    def build(self) -> Array:
        return self.dense()


def has_one_hots(program: Program) -> bool:
    """Whether this pass has anything to do."""
    return any(map(_is_or_holds_source, _with_sources(program).eqns))


def rewrite(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, some of them still unbuilt."""
    return interpret(_with_sources(program), args, _step)


def _is_or_holds_source(eqn: Eqn) -> bool:
    if eqn.primitive.name in ENTER:
        return any(map(has_one_hots, compat.bodies(eqn)))
    return eqn.primitive in (tag_p, _one_hot_p)


def _step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if any(isinstance(arg, Hot) for arg in args) or _is_or_holds_source(eqn):
        if name in ENTER:
            return ENTER[name](eqn, args, rewrite)
        result = _RULES[name](eqn, *args) if name in _RULES else None
        if result is not None:
            return [result]
    return plain_step(eqn, args)


def _with_sources(program: Program) -> Program:
    """Make each one-hot matrix depend on its ids alone, so that its dense form is dead code."""
    makers = {id(var): eqn for eqn in program.eqns for var in eqn.outvars}

    def as_source(eqn: Eqn) -> Eqn:
        if eqn.primitive is tag_p:
            return eqn.replace(invars=eqn.invars[1:])
        ids = _compared_ids(eqn, makers)
        return eqn if ids is None else eqn.replace(primitive=_one_hot_p, invars=[ids])

    return program._replace(eqns=list(map(as_source, program.eqns)))


def _compared_ids(eqn: Eqn, makers: dict[int, Eqn]) -> Any:
    """The `ids` of `(ids[..., None] == arange(n)).astype(...)`, if that is what `eqn` ends."""
    if eqn.primitive.name != "convert_element_type":
        return None
    equal, shape = makers.get(id(eqn.invars[0])), eqn.outvars[0].aval.shape
    if equal is None or equal.primitive.name != "eq" or not shape:
        return None
    for ids, classes in (equal.invars, equal.invars[::-1]):
        # A count that wraps round in the ids' dtype gives several ones, and keeps that meaning.
        fits = jnp.issubdtype(ids.aval.dtype, jnp.integer)
        fits = fits and 0 < shape[-1] <= jnp.iinfo(ids.aval.dtype).max
        if fits and ids.aval.shape[-1:] in ((), (1,)) and _counts(classes, shape[-1], makers):
            return ids
    return None


def _counts(var: Any, count: int, makers: dict[int, Eqn]) -> bool:
    """Whether `var` is `arange(count)` along its last axis."""
    eqn, last = makers.get(id(var)), var.aval.ndim - 1
    if eqn is None or var.aval.shape[-1:] != (count,):
        return False
    if eqn.primitive.name == "iota":
        return eqn.params["dimension"] == last
    keeps_last = tuple(eqn.params.get("broadcast_dimensions", ()))[-1:] == (last,)
    return (keeps_last or eqn.primitive.name == "pvary") and _counts(eqn.invars[0], count, makers)


def _source(x: Any, aval: Any, lift: Callable[..., Any] | None = None) -> Hot:
    """The encoding `x`. `lift` wraps a function of it in the `vmap`s that it is under."""
    apply = (lambda fun: fun(x)) if lift is None else lift
    slicer = None
    if lift is None and aval.ndim > 1 and not aval.sharding.mesh.explicit_axes:
        one = jax.core.ShapedArray(aval.shape[1:], aval.dtype)
        slicer = lambda i: _source(x[i], one)
    return Hot(
        lambda table: apply(lambda x: x @ table),
        lambda: conform(apply(lambda x: x.todense(aval.dtype)), aval),
        aval.ndim - 1,
        slicer,
    )


def _tagged(eqn: Eqn, *leaves: Any) -> Hot:
    treedef, mapped = eqn.params["treedef"], eqn.params["mapped"]
    leaves = tuple(jnp.asarray(built(leaf)) for leaf in leaves)

    def lift(fun: Callable[[Any], Array]) -> Array:
        lifted = lambda *leaves: fun(treedef.unflatten(leaves))
        for flags in reversed(mapped):
            lifted = jax.vmap(lifted, in_axes=tuple(0 if flag else None for flag in flags))
        return lifted(*leaves)

    return _source(treedef.unflatten(leaves), eqn.outvars[0].aval, lift if mapped else None)


def _one_hot(eqn: Eqn, ids: Any) -> Hot:
    aval, ids = eqn.outvars[0].aval, jnp.asarray(built(ids))
    count = aval.shape[-1]
    # For `jax.nn.one_hot` any id out of range is a row of zeros.
    ids = jnp.where((ids >= 0) & (ids < count), ids.astype(id_dtype(count)), PAD)
    ids = ids[..., 0] if ids.ndim else ids
    if ids.shape != aval.shape[:-1]:
        ids = jnp.broadcast_to(ids, aval.shape[:-1])
    return _source(OneHot(ids, count, check=False), aval)


def _then(eqn: Eqn, args: Any, hot: Hot, after: Callable[[Array], Array], axis: int) -> Hot:
    return Hot(lambda table: after(hot.times(table)), lambda: plain_step(eqn, args)[0], axis)


def _retyped(eqn: Eqn, hot: Hot) -> Hot | None:
    before, after = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if not (jnp.issubdtype(after, jnp.inexact) or jnp.can_cast(before, after)):
        return None
    if jnp.issubdtype(before, jnp.complexfloating) and after != before:
        return None
    same = _then(eqn, [hot], hot, lambda y: y, hot.axis)
    if hot.slicer is None or eqn.primitive.name != "convert_element_type":
        return same
    slicer = hot.slicer

    def cast_slice(i: Array) -> Hot:
        one = slicer(i)
        return Hot(one.times, lambda: one.dense().astype(after), one.axis)

    return dataclasses.replace(same, slicer=cast_slice)


def _transpose(eqn: Eqn, hot: Hot) -> Hot:
    order = tuple(eqn.params["permutation"])
    return _then(eqn, [hot], hot, lambda y: y.transpose(order), order.index(hot.axis))


def _reshape(eqn: Eqn, hot: Hot) -> Hot | None:
    old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if hot.axis != len(old) - 1 or new[-1:] != old[-1:]:
        return None
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        return None
    return _then(eqn, [hot], hot, lambda y: y.reshape(*new[:-1], y.shape[-1]), len(new) - 1)


def _broadcast(eqn: Eqn, hot: Hot) -> Hot | None:
    kept, shape = eqn.params["broadcast_dimensions"], eqn.outvars[0].aval.shape
    axis = int(kept[hot.axis])
    if shape[axis] != eqn.invars[0].aval.shape[hot.axis]:
        return None

    def after(y: Array) -> Array:
        return lax.broadcast_in_dim(y, (*shape[:axis], y.shape[hot.axis], *shape[axis + 1 :]), kept)

    return _then(eqn, [hot], hot, after, axis)


def _sum(eqn: Eqn, hot: Hot) -> Hot | None:
    axes = tuple(eqn.params["axes"])
    if hot.axis in axes:
        return None
    return _then(eqn, [hot], hot, lambda y: y.sum(axes), hot.axis - sum(a < hot.axis for a in axes))


def _scale(eqn: Eqn, *args: Any) -> Hot | None:
    hot, factor = args if isinstance(args[0], Hot) or eqn.primitive.name == "div" else args[::-1]
    if not isinstance(hot, Hot) or isinstance(factor, Hot):
        return None
    if jnp.shape(factor)[hot.axis : hot.axis + 1] not in ((), (1,)):
        return None
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return None
    scale = jnp.divide if eqn.primitive.name == "div" else jnp.multiply
    return _then(eqn, args, hot, lambda y: scale(y, factor), hot.axis)


def _dot(eqn: Eqn, *args: Any) -> Array | None:
    contracted, batched = eqn.params["dimension_numbers"]
    sides = [i for i, x in enumerate(args) if isinstance(x, Hot) and (*contracted[i],) == (x.axis,)]
    aval = eqn.outvars[0].aval
    if not sides or batched[0] or aval.dtype == jnp.bool_:
        return None
    hot, other = args[sides[0]], 1 - sides[0]
    table = jnp.moveaxis(built(args[other]), contracted[other][0], 0).astype(aval.dtype)
    free = table.shape[1:]
    product = hot.times(table.reshape(len(table), math.prod(free)))
    product = jnp.moveaxis(product, hot.axis, -1 if other else 0)
    return conform(product.reshape(aval.shape), aval)


_RULES: dict[str, Callable[..., Any]] = {
    tag_p.name: _tagged,
    _one_hot_p.name: _one_hot,
    **dict.fromkeys(["convert_element_type", "copy", "pvary"], _retyped),
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "broadcast_in_dim": _broadcast,
    "reduce_sum": _sum,
    "mul": _scale,
    "div": _scale,
    "dot_general": _dot,
}
"""A rule returns None when the class axis is involved, and the matrix is then built."""
