"""Tracing an optimizer's update as if its gradients were dense, and naming what goes in and out."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, Var

from jaxonehot._core.sharding import vary_over, varying_axes
from jaxonehot._jaxpr.compat import Program
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    leaf_name,
    partition_arrays,
)
from jaxonehot._rowsparse import RowLayout, RowSparse

is_tracing_an_update = contextvars.ContextVar("is_tracing", default=False)
"""Whether an enclosing `lazy` is tracing the update, which then sees its tables as dense."""

is_tracing_a_step = contextvars.ContextVar("is_tracing_a_step", default=False)
"""Whether `jit` is tracing a step. It will find the rows of a dense gradient, or report it."""


class Arguments(NamedTuple):
    """What an update is called with."""

    grads: Tree
    state: Tree
    params: Tree
    extra: dict[str, Any]


class DenseOptimizer(NamedTuple):
    """An optimizer for dense gradients. Its `update` takes the parameters, and any keywords."""

    init: Callable[[Tree], Tree]
    update: UpdateFunction


DenseUpdate = Callable[[Arguments], tuple[Tree, Tree]]
"""Gives the updates, or else the new parameters, and the new state."""


class SparseInput(NamedTuple):
    """Where an update takes a sparse gradient, and the table that it is the gradient of."""

    name: str
    layout: RowLayout
    gradient: int
    table: int | None
    """None if the update is not given the parameters."""


class TracedUpdate(NamedTuple):
    """The program of a dense update. The other fields know its inputs by their positions."""

    program: Program
    inputs: Sequence[Array | RowSparse]
    sparse_inputs: Sequence[SparseInput]
    leaf_names: Mapping[int, str]
    """For each gradient and each parameter, what to call that parameter."""
    replaced: Sequence[int | None]
    """For each output, the input that it replaces, if any. An update replaces its gradient."""
    combine_outputs: Callable[[Sequence[Any]], Tree]


def trace_update(update: DenseUpdate, arguments: Arguments, applies: bool) -> TracedUpdate:
    """Trace `update`, whose first result is the new parameters if it `applies` its updates."""
    inputs, combine_inputs = partition_arrays(arguments)
    on_arrays = lambda *arrays: update(combine_inputs(arrays))
    context = contextvars.copy_context()
    context.run(is_tracing_an_update.set, True)
    program, combine_outputs = context.run(trace, on_arrays, *map(_as_dense, inputs))

    # Each input has a place: the name of its argument, and its path in there.
    places = [
        (name, path)
        for name, argument in arguments._asdict().items()
        for path in arrays_by_path(argument)
    ]
    position_of = {place: position for position, place in enumerate(places)}

    sparse_inputs = []
    leaf_names = {}
    for position, (name, path) in enumerate(places):
        if isinstance(gradient := inputs[position], RowSparse):
            table = position_of.get(("params", path))
            sparse_inputs.append(SparseInput(leaf_name(path), gradient._layout, position, table))
        if name in ("grads", "params"):
            leaf_names[position] = leaf_name(path)

    replaced = []
    replaced_arguments = "params" if applies else "grads", "state"
    for name, result in zip(replaced_arguments, combine_outputs(program.outvars), strict=True):
        for path, leaf in jax.tree.leaves_with_path(result):
            if isinstance(leaf, Var | Literal):
                replaced.append(position_of.get((name, path)))

    return TracedUpdate(program, inputs, sparse_inputs, leaf_names, replaced, combine_outputs)


def _as_dense(value: Array | RowSparse) -> Any:
    """What to trace the update with: for a sparse gradient, the type of its dense self."""
    if not isinstance(value, RowSparse):
        return value
    if axes := varying_axes(value):
        scalar = vary_over(jnp.zeros((), value.dtype), axes)
        return jax.typeof(scalar).update(shape=value.shape)
    return jax.ShapeDtypeStruct(value.shape, value.dtype)
