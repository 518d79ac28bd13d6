"""A rule runs in the widest dtype of its gradient, its state and its table.

Optax leaves this to promotion, one operation at a time. So Adam squares a float16 gradient in
float16, and gets 0 for `2**-10`, before the result meets its float32 state.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    parameter_of,
    result_types,
)
from jaxonehot._rowsparse import is_row_sparse

Dtypes = Mapping[KeyPath, np.dtype]


class _Leaf(NamedTuple):
    """The dtypes that meet in the update of one parameter."""

    gradient: np.dtype
    table: np.dtype
    state: Dtypes
    is_sparse: bool

    @property
    def widest(self) -> np.dtype:
        return _widest(self.gradient, self.table, *self.state.values())


class Widening:
    """The casts that one call of an update needs. Most calls need none."""

    def __init__(self, grads: Tree, state: Tree, params: Tree) -> None:
        leaves = _leaves(grads, state, params)
        self._mixed = {
            path: leaf
            for path, leaf in leaves.items()
            if not leaf.gradient == leaf.table == leaf.widest
        }
        self._widest = {path: leaf.widest for path, leaf in leaves.items()}
        self._knows_table_dtype = params is not None

    def widen(self, grads: Tree) -> Tree:
        """A sparse gradient must be widened before it is merged, or its sums would be rounded."""
        return _cast(grads, self._widest)

    def around(self, update: UpdateFunction) -> UpdateFunction:
        """`update`, for gradients from `widen`. The state keeps the dtypes that it always has."""
        if not self._mixed:
            return update

        def widened(grads: Tree, state: Tree, params: Tree, **extra: Any) -> tuple[Tree, Tree]:
            wide_params = _cast(params, self._widest)
            updates, new_state = update(grads, self._widen_state(state), wide_params, **extra)

            given = _cast(grads, {path: leaf.gradient for path, leaf in self._mixed.items()})
            try:
                plain_updates, plain_state = result_types(update, given, state, params, **extra)
            except TypeError:
                # A `cond` in the rule refuses mixed dtypes, so it has none of its own to keep.
                plain_updates, plain_state = given, state
            updates = _cast(updates, self._dense_update_dtypes(plain_updates))
            return updates, _cast(new_state, _float_dtypes(plain_state))

        return widened

    def narrow(self, updates: Tree) -> Tree:
        """Take the state's dtype off each sparse update, or adding it would widen its table.

        The rows that it stores stay wide, so a `RowSparse` adds exactly to any table. Only when it
        is made dense does it need the table's dtype, which only the parameters can tell.
        """
        dtypes = {}
        for path, leaf in self._mixed.items():
            if leaf.is_sparse and self._knows_table_dtype:
                dtypes[path] = _widest(leaf.gradient, leaf.table)
            elif leaf.is_sparse:
                dtypes[path] = leaf.gradient
        return _cast(updates, dtypes)

    def _widen_state(self, state: Tree) -> Tree:
        """State of the table's dtype widens with the table. Any other was asked for by name."""
        dtypes = {}
        for leaf in self._mixed.values():
            for path, dtype in leaf.state.items():
                if dtype == leaf.table:
                    dtypes[path] = leaf.widest
        return _cast(state, dtypes)

    def _dense_update_dtypes(self, plain_updates: Tree) -> Dtypes:
        """A dense update has the dtype that the rule gives it by itself, or its table's."""
        dtypes = {}
        for path, dtype in _float_dtypes(plain_updates).items():
            if path in self._mixed and not self._mixed[path].is_sparse:
                dtypes[path] = _widest(dtype, self._mixed[path].table)
        return dtypes


def _leaves(grads: Tree, state: Tree, params: Tree) -> dict[KeyPath, _Leaf]:
    gradients = arrays_by_path(grads)
    state_arrays = arrays_by_path(state)
    state_of: dict[KeyPath, dict[KeyPath, np.dtype]] = {path: {} for path in gradients}
    for state_path, dtype in _float_dtypes(state).items():
        path = parameter_of(state_path, state_arrays[state_path], gradients)
        if path is not None:
            state_of[path][state_path] = dtype

    tables = _float_dtypes(params)
    leaves = {}
    for path, dtype in _float_dtypes(grads).items():
        gradient = gradients[path]
        table = tables.get(path)
        if table is None:
            # Optax makes state in its table's dtype unless told otherwise, so the narrowest tells.
            copies = [
                state_dtype
                for state_path, state_dtype in state_of[path].items()
                if state_arrays[state_path].shape == gradient.shape
            ]
            table = _widest(dtype, min(copies, key=lambda each: each.itemsize, default=dtype))
        leaves[path] = _Leaf(dtype, table, state_of[path], is_row_sparse(gradient))
    return leaves


def _float_dtypes(tree: Tree) -> dict[KeyPath, np.dtype]:
    return {
        path: jax.dtypes.canonicalize_dtype(leaf.dtype)
        for path, leaf in arrays_by_path(tree).items()
        if jnp.issubdtype(leaf.dtype, jnp.floating)
    }


def _widest(*dtypes: np.dtype) -> np.dtype:
    size = max(dtype.itemsize for dtype in dtypes)
    widest = {dtype for dtype in dtypes if dtype.itemsize == size}
    if len(widest) > 1:
        return np.dtype(np.float32)  # Neither of float16 and bfloat16 holds the other.
    return widest.pop()


def _cast(tree: Tree, dtypes: Dtypes) -> Tree:
    def cast(path: KeyPath, leaf: Any) -> Any:
        if path in dtypes and hasattr(leaf, "astype") and leaf.dtype != dtypes[path]:
            return leaf.astype(dtypes[path])
        return leaf

    if not dtypes:
        return tree
    return jax.tree.map_with_path(cast, tree, is_leaf=is_row_sparse)
