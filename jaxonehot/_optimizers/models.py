"""Parameters that are a whole Equinox model, of which only the float arrays are trained."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxonehot._core.dtypes import wide_dtype
from jaxonehot._core.frameworks import split
from jaxonehot._kernels import all_ids, all_rows, scatter_into_zeros
from jaxonehot._optimizers.trees import Tree, UpdateFunction, is_none_or_row_sparse
from jaxonehot._rowsparse import RowSparse, is_row_sparse
from jaxonehot._rowsparse.sealed import SealedLeaf


def trainable(params: Tree) -> Tree:
    """The parameters to keep state for.

    Optax makes state for any number, so a tree of numbers gets the state that it would get there.
    A model that holds more, such as an activation or a random key, gets state for its float arrays.
    """
    model = split(params)
    if not model.is_equinox or all(map(_is_numeric, jax.tree.leaves(params))):
        return params
    return model.parameters


def _is_numeric(leaf: object) -> bool:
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
        return type(tree) is type(grads) and layout == jax.tree.structure(tree, is_slot)

    def trimmed(tree: Tree) -> Tree:
        return where_trained(grads, tree) if is_like_model(tree) else tree

    layout: object = jax.tree.structure(grads, is_slot)
    return jax.tree.map(trimmed, state, is_leaf=is_like_model)


def as_leaves(updates: Tree, knows_dtypes: bool) -> Tree:
    """`eqx.apply_updates` takes no `RowSparse`. Under `jit`, adding these to a model builds none.

    XLA spares building an array only if it has its table's dtype. Unless the caller `knows_dtypes`,
    a 16-bit update may be for a float32 table.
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
    """A reshape after the scatter would keep XLA from folding it into the table."""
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
