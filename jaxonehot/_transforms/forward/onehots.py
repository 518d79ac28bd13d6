"""The pass that turns a product with a one-hot matrix into a lookup.

An operation that leaves the class axis alone commutes with the product:

    one_hot(ids).mean(1) @ table  ==  (one_hot(ids) @ table).mean(1)

So a matrix is known by what it gives when multiplied with a table, and each such operation is
applied to that instead.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxonehot._core.ids import PAD, id_dtype, is_class
from jaxonehot._encoding import OneHot
from jaxonehot._encoding.base import Encoding
from jaxonehot._encoding.tag import tag_p
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.interpreter import Symbolic, built, conform, interpret, plain_step
from jaxonehot._jaxpr.rebuilding import can_rebuild, rebuild
from jaxonehot._transforms.forward.spellings import from_their_ids, makes_one_hot, one_hot_p


@dataclasses.dataclass(frozen=True)
class OneHotMatrix(Symbolic):
    """A one-hot or multi-hot array that has not been built."""

    times: Callable[[Array], Array]
    """Its product with a matrix `(classes, width)`, with the width where the classes were."""
    dense: Callable[[], Array]
    class_axis: int
    slicer: Callable[[Array], "OneHotMatrix"] | None = None

    def build(self) -> Array:
        return self.dense()


def rewrite(program: Program, args: Sequence[Any]) -> list[Any]:
    """The results of `program`, some of them still unbuilt."""
    return interpret(from_their_ids(program), args, _step)


def _step(eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    if not (any(isinstance(arg, OneHotMatrix) for arg in args) or makes_one_hot(eqn)):
        return plain_step(eqn, args)
    if can_rebuild(eqn):
        return rebuild(eqn, args, lambda _, body, inputs: rewrite(body, inputs))
    rule = _RULES.get(eqn.primitive.name)
    result = rule(eqn, *args) if rule else None
    return plain_step(eqn, args) if result is None else [result]


# Where matrices come from.


def _matrix_of(x: Encoding, aval: Any) -> OneHotMatrix:
    """The dense form of `x`, which has the type `aval`."""
    slicer = None
    if aval.ndim > 1 and not aval.sharding.mesh.explicit_axes:
        entry_type = jax.core.ShapedArray(aval.shape[1:], aval.dtype)
        slicer = lambda number: _matrix_of(_entry(x, number), entry_type)
    dense = lambda: conform(x.todense(aval.dtype), aval)
    return OneHotMatrix(lambda table: x @ table, dense, aval.ndim - 1, slicer)


def _entry(x: Encoding, number: Array) -> Encoding:
    if len(x):
        return x[number]
    # A `scan` of no turns traces its body all the same, and any entry of the right shape will do.
    return OneHot(jnp.full(x.shape[1:-1], PAD), x.num_classes, check=False)


def _tagged(eqn: Eqn, *args: Any) -> OneHotMatrix:
    aval = eqn.outvars[0].aval
    treedef = eqn.params["treedef"]
    leaves = [jnp.asarray(built(arg)) for arg in args]
    if not eqn.params["mapped"]:
        return _matrix_of(treedef.unflatten(leaves), aval)

    for_each = lambda fun: on_tagged_encoding(eqn, leaves, fun)
    times = lambda table: for_each(lambda x: x @ table)
    dense = lambda: conform(for_each(lambda x: x.todense(aval.dtype)), aval)
    return OneHotMatrix(times, dense, aval.ndim - 1)


def on_tagged_encoding(tag: Eqn, leaves: Sequence[Any], fun: Callable[[Encoding], Any]) -> Any:
    """`fun` of the encoding with these `leaves`, inside the `vmap`s that it was densified in."""
    mapped_fun = lambda *leaves: fun(tag.params["treedef"].unflatten(leaves))
    for has_axis in reversed(tag.params["mapped"]):
        mapped_fun = jax.vmap(mapped_fun, tuple(0 if flag else None for flag in has_axis))
    return mapped_fun(*map(jnp.asarray, leaves))


def _one_hot(eqn: Eqn, ids: Any) -> OneHotMatrix:
    aval = eqn.outvars[0].aval
    *batch_shape, num_classes = aval.shape
    ids = jnp.asarray(built(ids))
    # For `jax.nn.one_hot` any id out of range is a row of zeros.
    ids = jnp.where(is_class(ids, num_classes), ids.astype(id_dtype(num_classes)), PAD)
    if ids.ndim:
        ids = ids[..., 0]
    if ids.shape != tuple(batch_shape):
        ids = jnp.broadcast_to(ids, batch_shape)
    return _matrix_of(OneHot(ids, num_classes, check=False), aval)


# Operations that commute with the product.


def _moved_past(
    eqn: Eqn, args: Sequence[Any], on_product: Callable[[Array], Array], class_axis: int
) -> OneHotMatrix:
    """The result of `eqn`, which does to the matrix in `args` what `on_product` does after it."""
    matrix = next(arg for arg in args if isinstance(arg, OneHotMatrix))
    times = lambda table: on_product(matrix.times(table))
    return OneHotMatrix(times, lambda: plain_step(eqn, args)[0], class_axis)


def _retyped(eqn: Eqn, matrix: OneHotMatrix) -> OneHotMatrix | None:
    before = eqn.invars[0].aval.dtype
    after = eqn.outvars[0].aval.dtype
    rounds = not (jnp.issubdtype(after, jnp.inexact) or jnp.can_cast(before, after))
    may_drop_imaginary_part = jnp.issubdtype(before, jnp.complexfloating) and after != before
    if rounds or may_drop_imaginary_part:
        return None
    result = _moved_past(eqn, [matrix], lambda product: product, matrix.class_axis)
    slicer = matrix.slicer
    if slicer is None or eqn.primitive.name != "convert_element_type":
        return result

    def cast_entry(number: Array) -> OneHotMatrix:
        entry = slicer(number)
        return OneHotMatrix(entry.times, lambda: entry.dense().astype(after), entry.class_axis)

    return dataclasses.replace(result, slicer=cast_entry)


def _transpose(eqn: Eqn, matrix: OneHotMatrix) -> OneHotMatrix:
    order = tuple(eqn.params["permutation"])
    transpose = lambda product: product.transpose(order)
    return _moved_past(eqn, [matrix], transpose, order.index(matrix.class_axis))


def _reshape(eqn: Eqn, matrix: OneHotMatrix) -> OneHotMatrix | None:
    before = eqn.invars[0].aval.shape
    after = eqn.outvars[0].aval.shape
    classes_stay_last = matrix.class_axis == len(before) - 1 and after[-1:] == before[-1:]
    also_transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if not classes_stay_last or also_transposes:
        return None
    reshape = lambda product: product.reshape(*after[:-1], product.shape[-1])
    return _moved_past(eqn, [matrix], reshape, len(after) - 1)


def _broadcast(eqn: Eqn, matrix: OneHotMatrix) -> OneHotMatrix | None:
    places = eqn.params["broadcast_dimensions"]
    shape = eqn.outvars[0].aval.shape
    class_axis = int(places[matrix.class_axis])
    if shape[class_axis] != eqn.invars[0].aval.shape[matrix.class_axis]:
        return None

    def broadcast(product: Array) -> Array:
        width = product.shape[matrix.class_axis]
        new_shape = (*shape[:class_axis], width, *shape[class_axis + 1 :])
        return lax.broadcast_in_dim(product, new_shape, places)

    return _moved_past(eqn, [matrix], broadcast, class_axis)


def _sum(eqn: Eqn, matrix: OneHotMatrix) -> OneHotMatrix | None:
    axes = tuple(eqn.params["axes"])
    if matrix.class_axis in axes:
        return None
    class_axis = matrix.class_axis - sum(axis < matrix.class_axis for axis in axes)
    return _moved_past(eqn, [matrix], lambda product: product.sum(axes), class_axis)


def _scaled(eqn: Eqn, *args: Any) -> OneHotMatrix | None:
    matrix, factor = args
    if eqn.primitive.name == "mul" and isinstance(factor, OneHotMatrix):
        factor, matrix = args
    if not isinstance(matrix, OneHotMatrix) or isinstance(factor, OneHotMatrix):
        return None
    axis = matrix.class_axis
    differs_by_class = jnp.shape(factor)[axis : axis + 1] not in ((), (1,))
    if differs_by_class or not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return None
    scale = jnp.divide if eqn.primitive.name == "div" else jnp.multiply
    return _moved_past(eqn, args, lambda product: scale(product, factor), axis)


# The product itself.


def _dot(eqn: Eqn, *args: Any) -> Array | None:
    contracted, (batched, _) = eqn.params["dimension_numbers"]
    aval = eqn.outvars[0].aval
    if batched or aval.dtype == jnp.bool_:
        return None
    for side, other_side in ((0, 1), (1, 0)):
        matrix = args[side]
        if not isinstance(matrix, OneHotMatrix) or tuple(contracted[side]) != (matrix.class_axis,):
            continue
        (row_axis,) = contracted[other_side]
        table = jnp.moveaxis(built(args[other_side]), row_axis, 0).astype(aval.dtype)
        product = matrix.times(table.reshape(len(table), math.prod(table.shape[1:])))
        # The result has the free axes of the left operand first.
        product = jnp.moveaxis(product, matrix.class_axis, -1 if side == 0 else 0)
        return conform(product.reshape(aval.shape), aval)
    return None


_RULES: dict[str, Callable[..., OneHotMatrix | Array | None]] = {
    tag_p.name: _tagged,
    one_hot_p.name: _one_hot,
    **dict.fromkeys(["convert_element_type", "copy", "pvary"], _retyped),
    "transpose": _transpose,
    **dict.fromkeys(["reshape", "squeeze"], _reshape),
    "broadcast_in_dim": _broadcast,
    "reduce_sum": _sum,
    **dict.fromkeys(["mul", "div"], _scaled),
    "dot_general": _dot,
}
"""A rule returns None when the class axis is involved, and the matrix is then built."""
