"""Finding the equations that make a one-hot matrix from ids, in the forms that are certain.

There are two: the mark that an encoding puts on its dense form, and the equations of
`jax.nn.one_hot`, which are `(ids[..., None] == arange(n)).astype(dtype)`.
"""

from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxonehot._encoding.tag import tag_p
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn, Program
from jaxonehot._jaxpr.rebuilding import can_rebuild

one_hot_p = Primitive("one_hot")
"""Stands for the equations of `jax.nn.one_hot` while a pass runs. It is never bound."""

Makers = dict[int, Eqn]
"""For the `id` of each variable, the equation that makes it."""


def has_one_hots(program: Program) -> bool:
    return any(map(makes_one_hot, from_their_ids(program).eqns))


def makes_one_hot(eqn: Eqn) -> bool:
    """Whether an equation of `from_their_ids` makes a one-hot matrix, itself or in a body."""
    if can_rebuild(eqn):
        return any(map(has_one_hots, compat.bodies(eqn)))
    return eqn.primitive in (tag_p, one_hot_p)


def from_their_ids(program: Program) -> Program:
    """Make each one-hot matrix depend on its ids alone, so that its dense form is dead code."""
    makers = {id(var): eqn for eqn in program.eqns for var in eqn.outvars}

    def rewritten(eqn: Eqn) -> Eqn:
        if eqn.primitive is tag_p:
            return eqn.replace(invars=eqn.invars[1:])
        ids = _ids_of_one_hot(eqn, makers)
        return eqn if ids is None else eqn.replace(primitive=one_hot_p, invars=[ids])

    return program._replace(eqns=list(map(rewritten, program.eqns)))


def _ids_of_one_hot(eqn: Eqn, makers: Makers) -> Any:
    """The variable that holds the ids, if `eqn` is the last equation of a `jax.nn.one_hot`."""
    if eqn.primitive.name != "convert_element_type" or not eqn.outvars[0].aval.shape:
        return None
    comparison = makers.get(id(eqn.invars[0]))
    if comparison is None or comparison.primitive.name != "eq":
        return None
    num_classes = eqn.outvars[0].aval.shape[-1]
    for ids, classes in (comparison.invars, comparison.invars[::-1]):
        if _are_ids(ids.aval, num_classes) and _is_arange(classes, num_classes, makers):
            return ids
    return None


def _are_ids(aval: Any, num_classes: int) -> bool:
    if not jnp.issubdtype(aval.dtype, jnp.integer) or aval.shape[-1:] not in ((), (1,)):
        return False
    # A count that wraps round in the ids' dtype gives several ones, and keeps that meaning.
    return 0 < num_classes <= jnp.iinfo(aval.dtype).max


def _is_arange(var: Any, count: int, makers: Makers) -> bool:
    """Whether `var` is `arange(count)` along its last axis."""
    eqn = makers.get(id(var))
    if eqn is None or var.aval.shape[-1:] != (count,):
        return False
    last_axis = var.aval.ndim - 1
    if eqn.primitive.name == "iota":
        return eqn.params["dimension"] == last_axis
    keeps_last_axis = tuple(eqn.params.get("broadcast_dimensions", ()))[-1:] == (last_axis,)
    if keeps_last_axis or eqn.primitive.name == "pvary":
        return _is_arange(eqn.invars[0], count, makers)
    return False
