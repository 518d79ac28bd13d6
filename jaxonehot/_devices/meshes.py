"""`data_parallel` and `shard_rows`: a batch, and a table, split between the devices of a mesh.

`data_parallel` leaves the parameters where they are, and the sharding of each operation to XLA's
partitioner. A `shard_map` would have to be told how the parameters are sharded, which a trace on an
Auto mesh cannot see, and would otherwise copy a sharded table to every device.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxonehot._components.flat_arrays import require_no_wrap
from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.sharding import (
    all_auto,
    check_height,
    device_count,
    explicit_mesh,
    spec_of,
    vary_over,
)
from jaxonehot._core.trees import Combine, is_array, partition
from jaxonehot._devices.scatter_gather import (
    common_length,
    has_axes,
    is_structured,
    named_leaves,
    placement_of,
)
from jaxonehot._encoding.base import Encoding
from jaxonehot._jaxpr.compat import is_staged
from jaxonehot._rowsparse import is_row_sparse

AnyMesh = Mesh | AbstractMesh
AxisName = Hashable | tuple[Hashable, ...]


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
    a `RowSparse`. Stock layers that are given a `OneHot` stay lookups.

    Any further arguments of `loss`, by position or keyword, go whole to every example. Arrays among
    them can be differentiated, and other values are static. Like `jax.jit`, it traces
    `example_loss` once for each shape. Outside `jit`, an array that lies on other devices is copied
    whole to each device of the mesh.

    Copies of the last example fill up an uneven batch and share that example's weight, so they add
    no NaN and touch no other row. The flat entries of a ragged `MultiHot` are split between the
    devices, which also pass one row for each bag to a neighbour. `x.padded()` avoids that.

    Args:
        example_loss: Returns a scalar. An example is `batch` without axis 0 of each array; scalars
            and leaves that are no arrays go to every example. Put random keys in the batch, one for
            each example.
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
        _batch_axes(_checked_mesh(mesh, "data_parallel"), axis_name)

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def over_examples(arrays: list[Array], rest: _StaticPart, mesh: AnyMesh) -> tuple[Array, Any]:
        def run(arrays: list[Array]) -> tuple[Array, Any]:
            params, batch, args, kwargs = rest.combine(arrays)
            one = lambda example: _loss_and_aux(
                example_loss(params, example, *args, **kwargs), has_aux
            )
            return _reduce_examples(one, batch, mesh, axis_name, reduction)

        return _with_auto_axes(run, arrays, mesh)

    def loss(params: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        _check_batch(batch)
        arrays, rest = _StaticPart.split((params, batch, args, kwargs))
        chosen = _default_mesh(arrays) if mesh is None else _auto_unless_needed(mesh, arrays)
        value, aux = over_examples([_moved_to_mesh(chosen, x) for x in arrays], rest, chosen)
        return (value, aux) if has_aux else value

    return loss


def shard_rows(table: Any, mesh: Mesh, axis_name: AxisName, *, pad: bool = False) -> Array:
    """`table`, with an equal block of consecutive rows on each device along `axis_name`.

    The result is an ordinary `jax.Array`. Lookups, `pool`, `grad` and `lazy` work on it as they
    are, and an optimizer's `init` splits its state the same way.

    On an Explicit mesh each id goes only to the device that owns its row. In these cases every
    device gets all the ids instead. The results are the same, but memory and traffic grow with the
    whole batch:

    - There are under 4,096 ids in all, or two devices. It is the cheaper way there.
    - The mesh is Auto, or an optimizer has its own `custom_jvp` or `lax.map`. The old rows of the
      optimizer's state are then all-reduced too.
    - The lookup is outside `joh.grad`, `sparsify` and `joh.jit`. So evaluate under `joh.jit`.
    - The table is quantized, or the lookup takes part of a row or goes along another axis than 0.
    - A function of the table comes first, as in `softplus(table)[ids]`. Look up first, and then
      transform the rows. Inside `data_parallel` a cast does no harm.
    - `accumulate` holds each micro-batch whole. Sum the micro-batches inside one step instead.
    - The gradient leaves `jit`, which merges it. Take the gradient and step in one `jit`.
    - A whole step is differentiated, as for its learning rate. Reverse mode cannot go through the
      exchange, which is a loop of unknown length.

    These also cost more:

    - `update` sends rows back, and `apply_updates` sends them out again. Prefer `step` or
      `joh.jit`. A norm of the gradient, as for clipping, also sends it once more.
    - Each table has its own rounds of exchange, and on a GPU the host waits for each round. Join
      tables of one width, with offset ids.
    - A stack of tables that is split along its rows, and not along its first or last axis, is
      exchanged whole at each step. Split it by feature, or use one table with offset ids.
    - Along a mesh axis that does not split the table, each replica needs the others' gradients.
    - A table that is also used whole, as in a tied softmax or an L2 term, gets a dense gradient.
      `sparse=True` makes that an error, and `sampled_cross_entropy` only looks rows up.

    A table of over `2**31` rows is refused, even with 64-bit ids, since XLA's partitioner may hold
    each block's first row in 32 bits. JAX's own `table[ids]` has no such check. Split such a table
    into several, or look its blocks up in your own `shard_map`.

    Args:
        table: An array. Of a NumPy array or memory map, each process reads its own rows only. A
            `jax.ShapeDtypeStruct` gives another, to compile for or to restore a checkpoint into.
            It may also be traced, so that `jax.jit` creates each block on its own device.
        mesh: The devices. Along its other axes the table is repeated.
        axis_name: A mesh axis, or a tuple of them.
        pad: Whether to append rows of zeros if the devices do not divide the row count. The table
            then has more classes, so build its `OneHot`s with `len(table)`.

    >>> table = joh.shard_rows(jnp.ones((7, 3)), jax.make_mesh((4,), ("x",)), "x", pad=True)
    >>> table.shape, table.addressable_shards[0].data.shape
    ((8, 3), (2, 3))
    """
    axes = _checked_axes(_checked_mesh(mesh, "shard_rows"), axis_name, "shard_rows")
    shape = _padded_shape(table, device_count(mesh, axes), pad)
    check_height(shape[0], mesh.size)
    sharding = NamedSharding(mesh, jax.P(axes))
    if manual := jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            f"shard_rows cannot be called inside a shard_map, here over {manual}. Call it outside, "
            f"and pass the table in with in_specs={sharding.spec}."
        )
    if isinstance(table, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, table.dtype, sharding=sharding)  # type: ignore[return-value]
    if isinstance(table, np.ndarray):
        return jax.make_array_from_callback(
            shape, sharding, functools.partial(_block, table, shape[0])
        )
    return _from_device(table, shape[0], sharding)


@dataclasses.dataclass(frozen=True)
class _StaticPart:
    """A pytree without its arrays, as a static argument of `jax.jit`."""

    combine: Combine = dataclasses.field(compare=False)
    structure: Any
    constants: tuple[tuple[type, Any] | None, ...]

    @classmethod
    def split(cls, tree: Any) -> tuple[list[Any], "_StaticPart"]:
        leaves, structure = jax.tree.flatten(tree)
        flags = [is_array(leaf) for leaf in leaves]
        arrays, combine = partition(tree, flags)
        # With each constant goes its type, since `1 == 1.0 == True`.
        constants = [None if flag else (type(x), x) for x, flag in zip(leaves, flags, strict=True)]
        return arrays, cls(combine, structure, tuple(constants))


def _checked_mesh(mesh: Any, caller: str) -> AnyMesh:
    """`mesh`, once it is sure to be a mesh with devices."""
    example = 'jax.make_mesh((jax.device_count(),), ("x",))'
    if not isinstance(mesh, AnyMesh):
        raise TypeError(f"{caller} needs a mesh, as from {example}, got {mesh!r}.")
    if mesh.empty or not mesh.size:
        raise ValueError(f"{caller} got a mesh with no devices. Make one with {example}.")
    return mesh


def _checked_axes(mesh: AnyMesh, axis_name: AxisName, caller: str) -> tuple[Any, ...]:
    """One name or several as a tuple, once they are sure to be axes of `mesh`."""
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if not names or len(set(names)) < len(names) or not set(names) <= set(mesh.axis_names):
        raise ValueError(
            f"{caller} got axis_name={axis_name!r}, but the mesh has the axes {mesh.axis_names}. "
            "Name one of them, or several in a tuple, each once."
        )
    return names


def _batch_axes(mesh: AnyMesh, axis_name: AxisName | None) -> tuple[Any, ...]:
    return _checked_axes(mesh, mesh.axis_names if axis_name is None else axis_name, "data_parallel")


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
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            return sharding.mesh
    return jax.make_mesh((jax.device_count(),), ("examples",), axis_types=(AxisType.Auto,))


def _auto_unless_needed(mesh: Mesh, arrays: list[Any]) -> Mesh:
    """`mesh`, made Auto for a caller who has no use for its Explicit axes.

    Outside `jit` and `jax.set_mesh`, `jax.grad` fails on a result with an Explicit type.
    """
    in_use = explicit_mesh(arrays) or not jax.sharding.get_abstract_mesh().empty
    if in_use or is_staged():
        return mesh
    return all_auto(mesh)


def _moved_to_mesh(mesh: AnyMesh, array: Any) -> Any:
    """JAX refuses to move an array that was put on other devices, so that is done here."""
    sharding = placement_of(array)
    if not (sharding and isinstance(mesh, Mesh)) or jax.sharding.get_abstract_mesh().manual_axes:
        return array
    if mesh.is_multi_process or _can_share_program(getattr(sharding, "mesh", None), mesh):
        return array
    return jax.device_put(array, NamedSharding(mesh, jax.P()))


def _can_share_program(other: AnyMesh | None, mesh: Mesh) -> bool:
    """Whether one program takes arrays on both meshes, so that a sharded table need not move."""
    if not isinstance(other, Mesh) or other.explicit_axes or mesh.explicit_axes:
        return other == mesh
    return list(other.devices.flat) == list(mesh.devices.flat)


def _with_auto_axes(fun: Callable[[Any], Any], arrays: Any, mesh: AnyMesh) -> Any:
    """`fun(arrays)`, traced with the Explicit axes of `mesh` made Auto."""
    context = jax.sharding.get_abstract_mesh()
    context = context if context.manual_axes else mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(context):
        if context.explicit_axes:
            fun = jax.sharding.auto_axes(fun, axes=context.explicit_axes, out_sharding=jax.P())
        return fun(arrays)


def _reduce_examples(
    loss: Loss, batch: Any, mesh: AnyMesh, axis_name: AxisName | None, reduction: Reduction
) -> tuple[Array, Any]:
    """The mean or sum of the first result of `loss(example)`, and the stack of its second."""
    context, axes = jax.sharding.get_abstract_mesh(), _batch_axes(mesh, axis_name)
    # Inside a `shard_map` the batch is already split along the manual axes.
    manual = tuple(axis for axis in axes if axis in context.manual_axes)
    axes = tuple(axis for axis in axes if axis not in manual)
    arrays, restore = partition(batch, has_axes, is_structured)
    length = arrays[0].shape[0]
    spare = -length % device_count(mesh, axes)
    arrays = [_padded_with_last(x, spare) if spare else x for x in arrays]
    mesh = mesh.update(axis_types=context.axis_types)  # Its Explicit axes are Auto by now.
    if axes:
        arrays = lax.with_sharding_constraint(arrays, NamedSharding(mesh, jax.P(axes)))
    losses, aux = jax.vmap(lambda arrays: loss(restore(arrays)))(arrays)
    wide = losses.astype(wide_dtype(losses.dtype))
    if spare:
        # The last example and its copies share one weight. A weight of 0 would turn an infinite
        # loss or gradient into NaN.
        wide = wide / jnp.where(jnp.arange(length + spare) < length - 1, 1, 1 + spare)
        aux = jax.tree.map(lambda x: x[:length], aux, is_leaf=lambda x: isinstance(x, Encoding))
    value = wide.sum() / max(length, 1) if reduction == "mean" else wide.sum()
    if manual:
        over_shares = lax.pmean if reduction == "mean" else lax.psum
        value = over_shares(vary_over(value, frozenset(manual)), manual)
    if axes:
        value = lax.with_sharding_constraint(value, NamedSharding(mesh, jax.P()))
    return value.astype(losses.dtype), aux


def _padded_with_last(x: Any, spare: int) -> Any:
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


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Array, Any]:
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


def _padded_shape(table: Any, shards: int, pad: bool) -> tuple[int, ...]:
    if not isinstance(table, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        raise TypeError(
            f"shard_rows needs one array, got a {type(table).__name__}. Call it on each table "
            "of a model, and on param[...] for an NNX variable."
        )
    if not table.shape:
        raise ValueError("shard_rows needs a table with a row axis, got a scalar.")
    height, *row = table.shape
    padded = height + -height % shards
    if padded > height and not pad:
        raise ValueError(
            f"{height:,} rows do not divide between {shards} devices. Pass pad=True to append "
            f"rows of zeros, or create the table with {padded:,} rows."
        )
    return padded, *row


def _block(table: np.ndarray, height: int, index: Any) -> np.ndarray:
    """One device's rows of a host table that is padded to `height`. No other row is read."""
    block = np.asarray(table[index])
    require_no_wrap(block, "The table")
    missing = len(range(*index[0].indices(height))) - len(block)
    return _with_zeros(np, block, missing) if missing else block


def _with_zeros(xp: Any, table: Any, count: int) -> Any:
    return xp.pad(table, [(0, count)] + [(0, 0)] * (table.ndim - 1))


def _from_device(table: Array, height: int, sharding: NamedSharding) -> Array:
    """`shard_rows` of a JAX array, which may be traced."""
    if height > len(table):
        if any(spec_of(table)[:1]):  # An Explicit mesh refuses to pad a sharded axis.
            table = jax.sharding.reshard(table, jax.typeof(table).sharding.update(spec=jax.P()))
        table = _with_zeros(jnp, table, height - len(table))
    if placement_of(table):
        return jax.device_put(table, sharding)
    if jax.typeof(table).sharding.mesh.empty and jax.sharding.get_abstract_mesh().empty:
        # The constraint tells `jit` which devices to compile for; `reshard` puts them in the type.
        auto = sharding.update(mesh=all_auto(sharding.mesh))
        table = lax.with_sharding_constraint(table, auto)
        table = jax.sharding.reshard(table, auto.update(spec=jax.P()))
    if set(jax.tree.leaves(tuple(sharding.spec))) <= set(sharding.mesh.explicit_axes):
        return jax.sharding.reshard(table, sharding)
    return lax.with_sharding_constraint(table, sharding)
