"""Trees of gradients, in which a `RowSparse` is one leaf, and the state that mirrors them.

Leaves are matched by their paths. Optax keeps trees like the parameters inside its state, so the
moment at `state[0].mu["table"]` is known to belong to the parameter at `["table"]`.
"""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from jaxonehot._core.arrays import wide_dtype
from jaxonehot._core.models import split
from jaxonehot._core.sharding import free_devices
from jaxonehot._core.trees import Combine, is_array, is_tracer, partition
from jaxonehot._jaxpr.interpreter import trace
from jaxonehot._kernels import all_ids, all_rows, scatter_into_zeros
from jaxonehot._rowsparse import RowSparse, is_row_sparse
from jaxonehot._rowsparse.opaque import SealedLeaf

Tree = Any
"""A pytree: of gradients, of parameters or of an optimizer's state."""

UpdateFunction = Callable[..., tuple[Tree, Tree]]
"""Optax's `update`: from gradients, state, parameters and keywords, the updates and new state."""


def _is_array_or_gradient(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, RowSparse | jax.ShapeDtypeStruct)


def is_none_or_row_sparse(leaf: object) -> bool:
    return leaf is None or is_row_sparse(leaf)


def partition_arrays(tree: Tree) -> tuple[list[Array | RowSparse], Combine]:
    """The arrays of `tree`, and a function that puts others in their places."""
    return partition(tree, _is_array_or_gradient, is_row_sparse)


def arrays_by_path(tree: Tree) -> dict[KeyPath, Array | RowSparse]:
    leaves = jax.tree.leaves_with_path(tree, is_row_sparse)
    return {path: leaf for path, leaf in leaves if _is_array_or_gradient(leaf)}


def sparse_by_path(tree: Tree) -> dict[KeyPath, RowSparse]:
    leaves = jax.tree.leaves_with_path(tree, is_row_sparse)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, RowSparse)}


def replaced(tree: Tree, new: Mapping[KeyPath, Any]) -> Tree:
    """`tree`, with other leaves at some paths."""
    choose = lambda path, leaf: new.get(path, leaf)
    return jax.tree.map_with_path(choose, tree, is_leaf=is_row_sparse)


def leaf_name(path: KeyPath) -> str:
    """What to call a parameter in a message."""
    return keystr(path) or "the table"


def parameter_of(
    path: KeyPath, state_leaf: Array | RowSparse, parameters: Mapping[KeyPath, Any]
) -> KeyPath | None:
    """The path of the parameter that a leaf of the state is kept for, or None.

    That leaf's path ends with the parameter's. It has the parameter's shape, or else holds less
    for each row.
    """
    shape = state_leaf.shape
    for start in range(len(path) + 1):
        ending = path[start:]
        if ending not in parameters:
            continue
        full_shape = parameters[ending].shape
        if shape == full_shape or (shape and shape == full_shape[: len(shape)]):
            return ending
    return None


def map_to_many(fun: Callable[..., Any], count: int, grads: Tree, *others: Tree) -> list[Tree]:
    """`jax.tree.map` of a function with `count` results, as `count` trees.

    The function is also called where `grads` has None, with whatever `others` have there.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(grads, is_none_or_row_sparse)
    results = list(map(fun, leaves, *map(structure.flatten_up_to, others)))
    return [structure.unflatten(result[i] for result in results) for i in range(count)]


def result_types(fun: Callable[..., Tree], *args: Any, **kwargs: Any) -> Tree:
    """`jax.eval_shape`, for arguments and results that may hold things other than arrays."""
    program, combine = trace(lambda: fun(*args, **kwargs))
    return combine([jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in program.outvars])


# Parameters that are a whole Equinox model, of which only the float arrays are trained.


def trainable(params: Tree) -> Tree:
    """The parameters to keep state for.

    Optax makes state for any number, so a tree of numbers gets the state that it would get there.
    A model that holds more, such as an activation or a random key, gets state for its float arrays.
    """
    model = split(params)
    if not model.is_equinox or all(map(_is_number_or_array, jax.tree.leaves(params))):
        return params
    return model.parameters


def _is_number_or_array(leaf: object) -> bool:
    if hasattr(leaf, "dtype"):
        return not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, numbers.Number)


def where_trained(grads: Tree, tree: Tree) -> Tree:
    """`tree`, which is like the parameters, with None wherever the gradient is None."""
    keep = lambda grad, leaf: None if grad is None else leaf
    return jax.tree.map(keep, grads, tree, is_leaf=is_none_or_row_sparse)


def with_the_rest(trained: Tree, full: Tree) -> Tree:
    """`trained`, with what `full` has wherever it has None."""
    newest = lambda new, old: old if new is None else new
    return jax.tree.map(newest, trained, full, is_leaf=is_none_or_row_sparse)


def on_trained_state(update: UpdateFunction) -> UpdateFunction:
    """`update`, passing by the state that is kept for those arrays of a model with no gradient.

    `eqx.filter(model, eqx.is_array)` keeps integer arrays, so `init` makes state for them. Most
    of Optax's rules fail on that state.
    """

    def wrapped(grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
        trained = _trained_state(grads, state) if split(grads).is_equinox else state
        if len(jax.tree.leaves(trained)) == len(jax.tree.leaves(state)):
            return update(grads, state, params, **extra)
        updates, new_state = update(grads, trained, params, **extra)
        return updates, with_the_rest(new_state, state)

    return wrapped


def _trained_state(grads: Tree, state: Tree) -> Tree:
    """`state`, with `where_trained` applied to each of its parts that is a tree like the model."""

    def is_slot(leaf: object) -> bool:
        return is_none_or_row_sparse(leaf) or isinstance(leaf, optax.MaskedNode)

    def is_like_model(tree: Tree) -> bool:
        return type(tree) is type(grads) and structure == jax.tree.structure(tree, is_slot)

    def trimmed(tree: Tree) -> Tree:
        return where_trained(grads, tree) if is_like_model(tree) else tree

    structure: object = jax.tree.structure(grads, is_slot)
    return jax.tree.map(trimmed, state, is_leaf=is_like_model)


def for_apply_updates(updates: Tree, knows_dtypes: bool) -> Tree:
    """`updates` in a form that `eqx.apply_updates` takes, which a `RowSparse` is not.

    Each becomes a scatter into zeros. Under `jit`, XLA folds that into the table that it is added
    to, but only if the two have one dtype. Unless the caller `knows_dtypes`, a 16-bit update may be
    for a float32 table, so it is sealed instead.
    """

    def as_leaf(update: Any) -> Any:
        if not isinstance(update, RowSparse):
            return update
        if not knows_dtypes and update.dtype != wide_dtype(update.dtype):
            return SealedLeaf(update)
        if update.index_axes != (0,):
            return update._each(_scattered_at_places)
        if update.dtype == wide_dtype(update.dtype):
            return update.todense()
        # `todense` would add 16-bit rows in float32 and cast the sum, which XLA must then build.
        return update._each(_scattered)

    return jax.tree.map(as_leaf, updates, is_leaf=is_row_sparse)


def _scattered_at_places(update: RowSparse) -> Array:
    """The dense update for several index axes. A reshape would keep XLA from folding it."""
    if not update._distinct:
        update = update.coalesce()
    update = update._refined(update._layout.leading)
    places = update._layout.places(all_ids(update._parts))
    rows = all_rows(update._parts).astype(update.dtype)
    return jnp.zeros(update.shape, update.dtype).at[tuple(places)].add(rows, mode="drop")


def _scattered(update: RowSparse) -> Array:
    if not update._distinct:
        update = update.coalesce()
    parts = update._parts
    return scatter_into_zeros(all_ids(parts), all_rows(parts), update.shape[0], update.dtype)


# Sharding an optimizer's state as its parameters are sharded.


def sharded_like(state: Tree, params: Tree) -> Tree:
    """`state`, with each array for a parameter, or for its rows, sharded as that parameter is.

    Under `jit`, `zeros_like` forgets where its argument is, and every device would get all of a
    sharded table's state. Outside `jit` there is nothing to do.
    """
    on_a_mesh = {
        path: param
        for path, param in jax.tree.leaves_with_path(params)
        if is_tracer(param) and free_devices(param) > 1 and param.size > 0
    }
    if not on_a_mesh:
        return state

    def place(state_path: KeyPath, leaf: Array) -> Array:
        if not (is_array(leaf) and leaf.ndim > 0 and jnp.issubdtype(leaf.dtype, jnp.number)):
            return leaf
        path = parameter_of(state_path, leaf, on_a_mesh)
        if path is None:
            return leaf
        return _sharded_like(leaf, on_a_mesh[path])

    return jax.tree.map_with_path(place, state)


def _sharded_like(leaf: Array, param: Array) -> Array:
    """`leaf`, plus zeros that are computed from `param`, so that XLA lays the two out alike.

    `shard_alike` would say this directly, but JAX 0.11.2 and later lack it.
    """
    # Without the barrier, XLA's GPU compiler drops the zeros before it chooses the layouts.
    never = lax.optimization_barrier(jnp.array(False))
    within_a_row = tuple(range(leaf.ndim, param.ndim))
    zeros = (param.astype(bool) & never).any(axis=within_a_row)
    return leaf + zeros.astype(leaf.dtype)


def one_for_each_row(
    table: Array, num_index_axes: int, value: float, dtype: DTypeLike | None = None
) -> Array:
    """An array of `value`, by default real, that is split over devices as the table's rows are."""
    if dtype is None:
        dtype = jnp.finfo(wide_dtype(jnp.result_type(table, float))).dtype
    shape = table.shape[:num_index_axes]
    if not is_tracer(table):
        sharding = table.sharding
        if isinstance(sharding, jax.NamedSharding):
            of_rows = sharding.update(spec=jax.P(*tuple(sharding.spec)[:num_index_axes]))
            return jnp.full(shape, value, dtype, device=of_rows)
        if len(sharding.device_set) == 1:
            return jnp.full(shape, value, dtype, device=sharding if table.committed else None)

    # An empty sum reads nothing, and passes the placement of the rows on. `jnp.full_like` drops
    # that on JAX 0.11.2.
    empty = table[..., None][..., :0].real.astype(dtype)
    zeros = empty.sum(tuple(range(len(shape), empty.ndim)), dtype)
    return zeros + jnp.asarray(value, dtype)
