"""The mean or sum of a loss over examples, with the examples split between devices.

The parameters are left where they are, and the layout of each step to XLA's partitioner. A
`shard_map` would have to be told their layout, which a trace on an Auto mesh cannot see, and would
otherwise copy a sharded table to every device.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.sharding import all_auto, device_count, explicit_mesh, vary_over
from jaxonehot._core.trees import Combine, is_array, partition
from jaxonehot._devices.leaves import common_length, has_axes, is_structured, named_leaves
from jaxonehot._devices.meshes import (
    AnyMesh,
    AxisName,
    checked_axes,
    checked_mesh,
    placement_of,
)
from jaxonehot._encoding.base import Encoding
from jaxonehot._jaxpr.compat import is_staged
from jaxonehot._rowsparse import is_row_sparse

Loss = Callable[..., Any]
Reduction = Literal["mean", "sum"]


def data_parallel(
    example_loss: Loss,
    mesh: Mesh | None = None,
    *,
    axis_name: AxisName | None = None,
    has_aux: bool = False,
    reduction: Reduction = "mean",
) -> Loss:
    """`loss(params, batch)`: the mean of `example_loss(params, example)`, on all of a mesh.

    The loss and its gradient are those of one device, for any batch size; the mean of no examples
    is 0. `params` may hold tables from `shard_rows`, and under `joh.grad` a table's gradient stays
    a `RowSparse`. Any further arguments of `loss`, by position or keyword, go whole to every
    example. Like `jax.jit`, it traces `example_loss` once for each shape.

    Args:
        example_loss: Returns a scalar. An example is `batch` without axis 0 of each array; scalars
            and leaves that are no arrays go to every example.
        mesh: By default that of `jax.set_mesh`, else that of the arguments, else all devices.
            Inside `jax.shard_map` the batch is one device's share, and the mean is over all shares.
        axis_name: The mesh axis, or tuple of axes, that splits the batch. By default all do.
        has_aux: Whether `example_loss` returns `(scalar, aux)`. So does `loss` then, with each
            array of `aux` stacked over the examples, as by `jax.vmap`.
        reduction: "mean" or "sum".

    >>> loss = joh.data_parallel(lambda w, x: w * x, jax.make_mesh((2,), ("x",)))
    >>> value, gradient = jax.value_and_grad(loss)(2.0, jnp.array([1.0, 2.0, 6.0]))
    >>> float(value), float(gradient)
    (6.0, 3.0)
    """
    if not callable(example_loss):
        raise TypeError(f"data_parallel needs example_loss(params, example), got {example_loss!r}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(
            f"reduction must be 'mean' or 'sum', got {reduction!r}. "
            "For the loss of each example, return it as the aux of has_aux=True."
        )
    if mesh is not None:
        _axes(checked_mesh(mesh, "data_parallel"), axis_name)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def over_examples(arrays: list[Array], rest: _Rest, mesh: AnyMesh) -> tuple[Array, Any]:
        def run(arrays: list[Array]) -> tuple[Array, Any]:
            params, batch, args, kwargs = rest.combine(arrays)
            one = lambda example: _pair(example_loss(params, example, *args, **kwargs), has_aux)
            return _reduced(one, batch, mesh, axis_name, reduction)

        return _left_to_the_partitioner(run, arrays, mesh)

    def loss(params: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        _check_batch(batch)
        arrays, rest = _Rest.split((params, batch, args, kwargs))
        chosen = _default_mesh(arrays) if mesh is None else _least_strict(mesh, arrays)
        value, aux = over_examples([_onto(chosen, x) for x in arrays], rest, chosen)
        return (value, aux) if has_aux else value

    return loss


@dataclasses.dataclass(frozen=True)
class _Rest:
    """A pytree without its arrays, as a static argument of `jax.jit`."""

    combine: Combine = dataclasses.field(compare=False)
    structure: Any
    constants: tuple[tuple[type, Any] | None, ...]

    @classmethod
    def split(cls, tree: Any) -> tuple[list[Any], "_Rest"]:
        leaves, structure = jax.tree.flatten(tree)
        flags = [is_array(leaf) for leaf in leaves]
        arrays, combine = partition(tree, flags)
        # With each constant goes its type, since `1 == 1.0 == True`.
        constants = [None if flag else (type(x), x) for x, flag in zip(leaves, flags, strict=True)]
        return arrays, cls(combine, structure, tuple(constants))


def _axes(mesh: AnyMesh, axis_name: AxisName | None) -> tuple[Any, ...]:
    return checked_axes(mesh, mesh.axis_names if axis_name is None else axis_name, "data_parallel")


def _check_batch(batch: Any) -> None:
    for name, leaf in named_leaves(batch, "batch"):
        if is_row_sparse(leaf) and not leaf._batch:
            raise TypeError(
                f"{name} is a RowSparse, whose rows are not stored as examples. "
                f"Pass {name}.todense(), or a MultiHot for sparse features."
            )
    if common_length(batch, 0, "batch") is None:
        raise ValueError(f"The batch needs an array with its examples on axis 0, got {batch!r}.")


def _default_mesh(arrays: list[Any]) -> AnyMesh:
    if not (context := jax.sharding.get_abstract_mesh()).empty:
        return context
    for array in arrays:
        sharding = placement_of(array) or jax.typeof(array).sharding
        if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty:
            return sharding.mesh
    return jax.make_mesh((jax.device_count(),), ("examples",), axis_types=(AxisType.Auto,))


def _least_strict(mesh: Mesh, arrays: list[Any]) -> Mesh:
    """`mesh`, made Auto for a caller who has no use for its Explicit axes.

    Outside `jit` and `jax.set_mesh`, `jax.grad` fails on a result with an Explicit type.
    """
    in_use = explicit_mesh(arrays) or not jax.sharding.get_abstract_mesh().empty
    if in_use or is_staged():
        return mesh
    return all_auto(mesh)


def _onto(mesh: AnyMesh, array: Any) -> Any:
    """JAX refuses to move an array that was put on other devices, so that is done here."""
    sharding = placement_of(array)
    if not (sharding and isinstance(mesh, Mesh)) or jax.sharding.get_abstract_mesh().manual_axes:
        return array
    if mesh.is_multi_process or _can_meet(getattr(sharding, "mesh", None), mesh):
        return array
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P()))


def _can_meet(other: AnyMesh | None, mesh: Mesh) -> bool:
    """Whether one program takes arrays on both meshes, so that a sharded table need not move."""
    if not isinstance(other, Mesh) or other.explicit_axes or mesh.explicit_axes:
        return other == mesh
    return list(other.devices.flat) == list(mesh.devices.flat)


def _left_to_the_partitioner(fun: Callable[[Any], Any], arrays: Any, mesh: AnyMesh) -> Any:
    """`fun(arrays)`, traced with the Explicit axes of `mesh` made Auto."""
    context = jax.sharding.get_abstract_mesh()
    context = context if context.manual_axes else mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(context):
        if context.explicit_axes:
            fun = jax.sharding.auto_axes(fun, axes=context.explicit_axes, out_sharding=jax.P())
        return fun(arrays)


def _reduced(
    loss: Loss, batch: Any, mesh: AnyMesh, axis_name: AxisName | None, reduction: Reduction
) -> tuple[Array, Any]:
    """The mean or sum of the first result of `loss(example)`, and the stack of its second."""
    context, axes = jax.sharding.get_abstract_mesh(), _axes(mesh, axis_name)
    manual = tuple(axis for axis in axes if axis in context.manual_axes)
    axes = tuple(axis for axis in axes if axis not in manual)
    arrays, restore = partition(batch, has_axes, is_structured)
    length = arrays[0].shape[0]
    spare = -length % device_count(mesh, axes)
    arrays = [_filled(x, spare) if spare else x for x in arrays]
    mesh = mesh.update(axis_types=context.axis_types)
    if axes:
        arrays = lax.with_sharding_constraint(arrays, jax.NamedSharding(mesh, jax.P(axes)))
    losses, aux = jax.vmap(lambda arrays: loss(restore(arrays)))(arrays)
    # The last example and its copies share one weight. A weight of 0 would turn an infinite loss
    # or gradient into NaN.
    wide = losses.astype(wide_dtype(losses.dtype))
    if spare:
        wide = wide / jnp.where(jnp.arange(length + spare) < length - 1, 1, 1 + spare)
        aux = jax.tree.map(lambda x: x[:length], aux, is_leaf=lambda x: isinstance(x, Encoding))
    value = wide.sum() / max(length, 1) if reduction == "mean" else wide.sum()
    if manual:
        over_shares = lax.pmean if reduction == "mean" else lax.psum
        value = over_shares(vary_over(value, frozenset(manual)), manual)
    if axes:
        value = lax.with_sharding_constraint(value, jax.NamedSharding(mesh, jax.P()))
    return value.astype(losses.dtype), aux


def _filled(x: Any, spare: int) -> Any:
    """`x` with `spare` more copies of its last example. Zeros might lie outside a loss's domain."""
    if isinstance(x, Encoding):
        return x[np.minimum(np.arange(len(x) + spare), len(x) - 1)]

    def fill(array: Array) -> Array:
        if jnp.issubdtype(array.dtype, jax.dtypes.extended):  # Random keys cannot be padded.
            return jnp.concatenate([array, jnp.repeat(array[-1:], spare, 0)])
        # Unlike a concatenation, a pad leaves each example on the device that it is on.
        widths = [(0, spare, 0)] + [(0, 0, 0)] * (array.ndim - 1)
        longer = lax.pad(array, jnp.zeros((), array.dtype), widths)
        is_real = lax.broadcasted_iota(jnp.int32, longer.shape, 0) < len(array)
        return jnp.where(is_real, longer, array[-1:])

    return jax.tree.map(fill, x)


def _pair(result: Any, has_aux: bool) -> tuple[Array, Any]:
    if not has_aux:
        return _scalar(result), None
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux example_loss must return (scalar, aux), got {result!r}.")
    return _scalar(result[0]), result[1]


def _scalar(value: Any) -> Array:
    is_number = is_array(value) or isinstance(value, int | float | complex)
    if not is_number or jnp.shape(value):
        got = f"shape {jnp.shape(value)}" if is_number else f"a {type(value).__name__}"
        raise TypeError(
            f"example_loss must return one scalar for one example, got {got}. "
            "Reduce it with .sum() or .mean(), or to return more beside it pass has_aux=True."
        )
    return jnp.asarray(value, jnp.result_type(value, float))
