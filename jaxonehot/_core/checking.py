"""Checks of traced values, which cost nothing unless `checkify` is there to report them.

A bare `checkify.debug_check` is an effect. An effect takes every call of a jitted function off
JAX's fast path, and this one can neither be serialized by `jax.export` nor lowered for platforms
that JAX does not know. So the check is kept in a parameter of a primitive that is the identity.

Up to JAX 0.12.1, `checkify` takes any primitive with a `call_jaxpr` for a call, and runs that
jaxpr. Later versions refuse such a primitive, and have no public way to give `checkify` a rule.
There the parameter has another name, and `checkify` passes over it.

The checked array passes through the primitive, or JAX would drop it as unused under `grad`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import checkify
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir


class _Checked(Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        if "subfuns" not in params:
            return super().bind(*args, **params)
        # This is `checkify`, which hands over the jaxpr with its checks turned into values.
        (body,) = params["subfuns"]
        return body.call_wrapped(*args)


checked_p = _Checked("jaxonehot_checked")
checked_p.multiple_results = True


def checked(array: Array, check: Callable[[Array], object]) -> Array:
    """`array`, on which `checkify` runs `check`, a function that calls `checkify.debug_check`."""

    def body(array: Array) -> Array:
        check(array)
        return array

    parameter = "call_jaxpr" if checkify_runs_checks() else "jaxpr"
    (array,) = checked_p.bind(array, **{parameter: jax.make_jaxpr(body)(array)})
    return array


@functools.cache
def checkify_runs_checks() -> bool:
    """Whether this JAX's `checkify` looks inside a call that it has no rule for."""

    def call(x: Array) -> Any:
        return checked_p.bind(x, call_jaxpr=jax.make_jaxpr(lambda x: x)(x))

    try:
        jax.eval_shape(checkify.checkify(call), 0)
    except NotImplementedError:
        return False
    return True


def _identity(array: Any, **params: Any) -> list[Any]:
    return [array]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return checked_p.bind(*arrays, **params), list(tangents)


def _batch(batch: Any, arrays: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
    (array,) = arrays
    (axis,) = axes
    if axis is None:
        return checked_p.bind(array, **params), [None]
    if not array.size:
        return [array], [axis]  # JAX's check would raise for an empty batch.
    (body,) = params.values()
    return [checked(array, jax.vmap(jaxpr_as_fun(body), axis))], [axis]


checked_p.def_impl(_identity)
checked_p.def_abstract_eval(_identity)
ad.primitive_jvps[checked_p] = _jvp
batching.fancy_primitive_batchers[checked_p] = _batch
mlir.register_lowering(checked_p, lambda context, array, **params: [array])
