"""Tables with other index axes than 0, as plain tables.

A stack of shape `(26, 1000, 8)` is stepped as a table of 26,000 rows, and so is its state. The
reshapes cost nothing. The optimizer must not see them, since a rule may go by a leaf's shape or
axes. So its update is traced at the real shapes, and each equation is then run on the flat rows.
One that mixes those rows is left as it is, and `ownership.py` refuses it.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from jaxonehot._core.ids import id_dtype
from jaxonehot._core.sharding import partitioned, spec_of
from jaxonehot._core.trees import partition
from jaxonehot._jaxpr import compat
from jaxonehot._jaxpr.compat import Eqn
from jaxonehot._jaxpr.custom_derivatives import has_own_derivative
from jaxonehot._jaxpr.inlining import inline
from jaxonehot._jaxpr.interpreter import built, interpret, trace
from jaxonehot._jaxpr.row_rules import REDUCTIONS
from jaxonehot._jaxpr.row_wise import shape_of
from jaxonehot._kernels import fence
from jaxonehot._optimizers.ownership import Refusal
from jaxonehot._optimizers.trees import (
    Tree,
    UpdateFunction,
    arrays_by_path,
    leaf_name,
    parameter_of,
    replaced,
)
from jaxonehot._rowsparse import Layout, RowSparse, is_row_sparse
from jaxonehot._transforms.direct.moving import Mover, Table
from jaxonehot._transforms.direct.pending import Pending
from jaxonehot._transforms.direct.row_moves import Picks
from jaxonehot._transforms.direct.rows import Rows, row_axes_of

Shape = tuple[int, ...]


def lead_of(gradient: RowSparse) -> Shape:
    """The sizes of the axes up to the last index axis. Their entries are the rows to step."""
    return gradient._layout.leading.index_shape


class Flattening:
    """The leading axes that are made one in each array of an update. Most updates have none.

    Args:
        leads: For the path of each table to flatten, the sizes of those axes.
        tables: A tree with the tables' shapes: the parameters or their gradients.
        state: The optimizer's state. What it keeps for each row of such a table is flattened too.
    """

    def __init__(self, leads: Mapping[KeyPath, Shape], tables: Tree, state: Tree) -> None:
        self.of_tables = {path: lead for path, lead in leads.items() if len(lead) > 1}
        self.of_state: dict[KeyPath, Shape] = {}
        if not self.of_tables:
            return
        parameters = arrays_by_path(tables)
        for state_path, leaf in arrays_by_path(state).items():
            path = parameter_of(state_path, leaf, parameters)
            if path in self.of_tables and leaf.ndim >= len(self.of_tables[path]):
                self.of_state[state_path] = self.of_tables[path]

    @classmethod
    def for_gradients(cls, grads: Tree, state: Tree) -> "Flattening":
        gradients = arrays_by_path(grads).items()
        leads = {path: lead_of(grad) for path, grad in gradients if isinstance(grad, RowSparse)}
        return cls(leads, grads, state)

    def __bool__(self) -> bool:
        return bool(self.of_tables)

    def around(self, update: UpdateFunction) -> UpdateFunction:
        """`update`, for flattened arguments and results."""
        return functools.partial(_update_flat, self, update)

    @contextlib.contextmanager
    def explaining_refusals(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            rows = [f"{leaf_name(path)}: {lead}" for path, lead in self.of_tables.items()]
            raise Refusal(
                f"{refusal} Here a row is what lies at one index into all of a table's first axes "
                f"({', '.join(rows)}). For rowwise_adagrad, call init(params, grads)."
            ) from None


def flattened(tree: Tree, leads: Mapping[KeyPath, Shape]) -> Tree:
    """`tree`, with the leading axes of the leaves at these paths made one."""

    def flatten(leaf: Any, count: int) -> Any:
        if isinstance(leaf, RowSparse):
            return leaf._refined(leaf._layout.with_axes(range(count)))._flattened()
        spec = spec_of(leaf)
        shape = (math.prod(leaf.shape[:count]), *leaf.shape[count:])
        return _reshaped(leaf, shape, (spec[0], *spec[count:]))

    leaves = arrays_by_path(tree)
    new = {path: flatten(leaves[path], len(lead)) for path, lead in leads.items() if path in leaves}
    return replaced(tree, new)


def flattened_for_writing(*pairs: tuple[Tree, Mapping[KeyPath, Shape]]) -> list[Tree]:
    """`flattened` for each tree and its leads, behind one fence.

    Without it, XLA may fuse a reshape with a copy of the table, which it then cannot drop. Give
    the gradients too, so that the fence comes after the lookups.
    """
    trees = [flattened(tree, leads) for tree, leads in pairs]
    chosen = [
        [(path, leaf) for path, leaf in arrays_by_path(tree).items() if path in leads]
        for tree, (_, leads) in zip(trees, pairs, strict=True)
    ]
    fenced = fence([[leaf for _, leaf in items] for items in chosen])
    return [
        replaced(tree, dict(zip((path for path, _ in items), leaves, strict=True)))
        for tree, items, leaves in zip(trees, chosen, fenced, strict=True)
    ]


def restored(tree: Tree, leads: Mapping[KeyPath, Shape], like: Tree = None) -> Tree:
    """The inverse of `flattened`. On an Explicit mesh, arrays are laid out as those of `like`."""
    models = arrays_by_path(like)

    def restore(path: KeyPath, leaf: Any, lead: Shape) -> Any:
        shape = (*lead, *leaf.shape[1:])
        if isinstance(leaf, RowSparse):
            return leaf._reshaped(Layout(shape, tuple(range(len(lead)))))
        if path in models and not is_row_sparse(models[path]):
            return _reshaped(leaf, shape, spec_of(models[path]), on_mesh_of=models[path])
        first, *others = spec_of(leaf)
        return _reshaped(leaf, shape, (first, *[None] * (len(lead) - 1), *others))

    leaves = arrays_by_path(tree)
    new = {
        path: restore(path, leaves[path], lead) for path, lead in leads.items() if path in leaves
    }
    return replaced(tree, new)


def _reshaped(array: Array, shape: Shape, spec: tuple[Any, ...], on_mesh_of: Any = None) -> Array:
    """An array that no device splits may have lost its mesh, which `on_mesh_of` gives back."""
    reshape = lambda array, _: jnp.reshape(array, shape)
    return partitioned(reshape, array, on_mesh_of, out_specs=lambda: jax.P(*spec))


# Running the update on flat rows.


class _Flat(Table):
    """An array whose `lead` axes are held as one."""

    def __init__(self, flat: Array, lead: Shape, mover: Mover) -> None:
        super().__init__(flat, len(lead) - 1, mover)
        self.lead = lead
        self.aval = jax.core.ShapedArray((*lead, *flat.shape[1:]), flat.dtype)

    def build(self) -> Array:
        return self.array.reshape(self.aval.shape)

    def entries(self, picks: Picks, is_read: Array | None, rows: Rows) -> Array:
        if rows.given is None:
            return super().entries(picks, is_read, rows)
        places, own_rows = rows.given
        is_own_row = len(places) == len(picks) == len(self.lead) and all(
            axis in picks and (picks[axis] is place or self.lead[axis] == 1)
            for axis, place in enumerate(places)
        )
        if is_own_row and id(self) in own_rows:
            return own_rows[id(self)]
        return super().entries(picks, is_read, rows)


def _flats_in(value: Any) -> dict[int, _Flat]:
    """The flat arrays that `value` is computed from, by their `id`."""
    found = {}
    seen = set()
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, _Flat):
            found[id(value)] = value
        elif isinstance(value, Pending) and row_axes_of(value) and id(value) not in seen:
            seen.add(id(value))
            stack += value.args
    return found


def _lead_in(value: Any) -> Shape | None:
    """The leading axes of `value`, if they are those of all the tables that it comes from."""
    leads = {flat.lead for flat in _flats_in(value).values()}
    if len(leads) != 1:
        return None
    (lead,) = leads
    is_in_place = value.aval.shape[: len(lead)] == lead and row_axes_of(value) == {len(lead) - 1}
    return lead if is_in_place else None


def _as_flat(value: Any, lead: Shape) -> Array:
    """`value` with its `lead` axes made one, computed row by row."""
    if isinstance(value, _Flat) and value.lead == lead:
        return value.array
    layout = Layout(lead, tuple(range(len(lead))))
    flats = {key: flat.array for key, flat in _flats_in(value).items() if flat.lead == lead}

    def row(row_id: Array, *own_rows: Array) -> Array:
        places = layout.places(row_id)
        given = places, dict(zip(flats, own_rows, strict=True))
        return Rows(given).at(value, dict(enumerate(places)), None)

    return jax.vmap(row)(jnp.arange(layout.height, dtype=id_dtype(layout.height)), *flats.values())


def _step(mover: Mover, eqn: Eqn, args: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if args and isinstance(table := args[0], _Flat):
        count = len(table.lead)
        if name in REDUCTIONS and set(range(count)) <= set(eqn.params["axes"]):
            within_a_row = [axis - count + 1 for axis in eqn.params["axes"] if axis >= count]
            return compat.bind(eqn, [table.array], axes=(0, *within_a_row))
        if name == "reshape" and eqn.params["dimensions"] is None:
            shape = eqn.outvars[0].aval.shape
            if shape[:count] != table.lead:
                return [table.array.reshape(shape)]  # A norm may ravel its table.

    results = list(mover.step(eqn, args))
    for number, result in enumerate(results):
        if lead := _lead_in(result):
            results[number] = _Flat(_as_flat(result, lead), lead, mover)
    return results


def _update_flat(
    flattening: Flattening,
    update: UpdateFunction,
    grads: Tree,
    state: Tree,
    params: Tree,
    **extra: Any,
) -> tuple[Tree, Tree]:
    tables = flattening.of_tables
    all_leads = set(tables.values())
    mover = Mover({size for lead in all_leads for size in lead})

    def held(tree: Tree, leads: Mapping[KeyPath, Shape]) -> Tree:
        leaves: dict[KeyPath, Any] = arrays_by_path(tree)
        paths = leads.keys() & leaves.keys()
        return replaced(tree, {path: _Flat(leaves[path], leads[path], mover) for path in paths})

    def may_hold_rows(eqn: Eqn) -> bool:
        shapes = [shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)]
        has_rows = any(shape[: len(lead)] == lead for shape in shapes for lead in all_leads)
        return has_rows and not has_own_derivative(eqn)

    arguments = held(grads, tables), held(state, flattening.of_state), held(params, tables)
    flats, combine_arguments = partition(arguments, lambda leaf: isinstance(leaf, _Flat))
    real_update = lambda *arrays: update(*combine_arguments(arrays), **extra)
    program, combine_results = trace(real_update, *(flat.build() for flat in flats))
    results = interpret(inline(program, may_hold_rows), flats, functools.partial(_step, mover))

    def released(tree: Tree, leads: Mapping[KeyPath, Shape]) -> Tree:
        release = lambda path, x: _as_flat(x, leads[path]) if path in leads else built(x)
        return jax.tree.map_with_path(release, tree)

    updates, new_state = combine_results(results)
    return released(updates, tables), released(new_state, flattening.of_state)
